"""Which files of a config's folder go with a job. Anyone who can run code on the cluster can read them."""

import logging
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from pathspec import GitIgnoreSpec

from shardpoint.errors import UsageError
from shardpoint_orchestrator import output

logger = logging.getLogger("shardpoint")

MAX_BYTES = 100_000_000
_NAMED = 12
_NEVER = GitIgnoreSpec.from_lines([".git", ".gitignore", ".rayignore", ".venv", "venv", "__pycache__"])
_KEY_FILES = GitIgnoreSpec.from_lines([
    "*.pem", "*.key", "*.p8", "*.p12", "*.pfx", "*.jks", "*.keystore", "*.ppk", "*.kdbx", "id_rsa*", "id_dsa*",
    "id_ecdsa*", "id_ed25519*", "*.env", "credentials", "credentials.json", "*accesskeys.csv", "client_secret*.json",
    "kaggle.json", "secrets.json", "secrets.toml", "secrets.y*ml", "kubeconfig", "*.tfstate*", "*.tfvars", "!*/",
])  # fmt: skip
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY( BLOCK)?-----")  # also in a service account's JSON
_KEY_BYTES = 64 << 10

Rules = list[tuple[Path, GitIgnoreSpec]]  # each with the folder that it is relative to


class _Selection:
    def __init__(self, top: Path, includes: list[str]) -> None:
        self._top, self._real_top, self._includes = top, top.resolve(), GitIgnoreSpec.from_lines(includes)
        self._each = [GitIgnoreSpec.from_lines([rule]) for rule in includes]
        self._allowed: set[Path] = set()  # what would be left out as a danger, and was included all the same
        self._named = tuple(rule.lstrip("/") for rule in includes)
        self.left_out: list[str] = []

    def files(self, folder: Path, rules: Rules, above: frozenset[Path], is_left_out: bool = False) -> Iterator[Path]:
        """Links are followed, but not round in a circle."""
        if (folder / ".gitignore").is_file():
            lines = (folder / ".gitignore").read_text("utf-8-sig", "replace").splitlines()
            rules = [*rules, (folder, GitIgnoreSpec.from_lines(lines))]
        above |= {folder.resolve()}
        for path in sorted(folder.iterdir()):
            name = _name(path, self._top)
            if _NEVER.match_file(name) or path.resolve() in above:
                continue
            stays = is_left_out or any(spec.match_file(_name(path, base)) for base, spec in rules)
            is_included = self._includes.match_file(name)
            stays &= not is_included
            if not stays and (reason := self._danger(path)):
                if is_included and (folder in self._allowed or self._is_named(path)):
                    self._allowed.add(path)
                else:
                    stays = True
                    self.left_out.append(f"{name} ({reason})")
            if path.is_file() and not stays:
                yield path
            elif path.is_dir() and (not stays or any(rule.startswith(name) for rule in self._named)):
                yield from self.files(path, rules, above, stays)

    def _is_named(self, path: Path) -> bool:
        """Tells whether a rule matches the path itself, and not just an ordinary folder that it lies in."""
        own, parent = _name(path, self._top), _name(path.parent, self._top)
        return any(
            rule.match_file(own) and not (path.parent != self._top and rule.match_file(parent)) for rule in self._each
        )

    def _danger(self, path: Path) -> str | None:
        target = path.resolve()
        if not target.is_relative_to(self._real_top):
            return "a link out of the folder"
        if any(part.startswith(".") for part in (path.name, *target.relative_to(self._real_top).parts)):
            return "hidden"
        is_named = any(_KEY_FILES.match_file(one.name.lower()) for one in (path, target))
        return "a key file" if path.is_file() and (is_named or _holds_key(path)) else None


def _name(path: Path, base: Path) -> str:
    return path.relative_to(base).as_posix() + "/" * path.is_dir()


def _holds_key(path: Path) -> bool:
    return path.suffix != ".py" and path.stat().st_size <= _KEY_BYTES and bool(_PRIVATE_KEY.search(path.read_bytes()))


def stage(folder: Path, needed: list[Path], excludes: list[str], includes: list[str], staged: Path) -> None:
    """Copies what goes with the job. The `needed` files go whatever the rules say."""
    includes = [rule.removeprefix("./") for rule in includes]
    selection = _Selection(folder, includes)
    paths = {*selection.files(folder, [(folder, GitIgnoreSpec.from_lines(excludes))], frozenset()), *needed}
    for rule in (rule for rule in includes if not rule.startswith("!")):
        if not any(GitIgnoreSpec.from_lines([rule]).match_files(os.path.relpath(path, folder) for path in paths)):
            raise UsageError(f"job.includes has {rule}, which matches no file in {folder} that can be uploaded")
    _require_room(folder, paths)
    if left_out := selection.left_out:
        more = f", and {len(left_out) - _NAMED} more" * (len(left_out) > _NAMED)
        logger.info("Not uploaded: %s%s. To upload one, list it in job.includes", ", ".join(left_out[:_NAMED]), more)
    for path in paths:
        target = staged / path.relative_to(folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, target)


def _require_room(folder: Path, paths: set[Path]) -> None:
    sizes: Counter[str] = Counter()
    for path in paths:
        sizes[path.relative_to(folder).parts[0]] += path.stat().st_size
    if sizes.total() > MAX_BYTES:
        largest = ", ".join(f"{name} ({output.size(size)})" for name, size in sizes.most_common(3))
        raise UsageError(
            f"{folder} holds {output.size(sizes.total())}, and a job takes {output.size(MAX_BYTES)}. "
            f"The largest: {largest}. List them in job.excludes, and read data from a store"
        )
