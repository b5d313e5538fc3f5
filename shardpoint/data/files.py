"""Finding the files of a data set, and noticing that they have changed."""

import contextlib
import functools
import itertools
import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from crc32c import crc32c
from fsspec.utils import glob_translate

from shardpoint.errors import MissingError, UsageError
from shardpoint.format.names import without_credentials
from shardpoint.stores.store import Options, Store, open_store
from shardpoint.stores.threads import REMOTE_THREADS, in_parallel
from shardpoint.stores.urls import Url, local_path, split_url

_NAMED = 5


class File(NamedTuple):
    store: Store
    name: str  # below the folder that was given, or below the part of a pattern that has no *
    version: str

    @property
    def url(self) -> str:
        return self.store.url_of(self.name)


def find(urls: Url | Iterable[Url], storage_options: Options) -> list[File]:
    """Takes files, folders and patterns, and keeps their order. The files of each are sorted by their paths."""
    store_at = functools.cache(lambda folder: open_store(folder, storage_options))
    given = [urls] if isinstance(urls, str | os.PathLike) else list(urls)
    found = [one for some in in_parallel(lambda url: _named_by(url, store_at), given, REMOTE_THREADS) for one in some]
    if not found:
        raise UsageError("a data set needs at least one file")
    return list(in_parallel(lambda one: File(*one, one[0].version(one[1])), found, REMOTE_THREADS))


def _named_by(url: Url, store_at: Callable[[str], Store]) -> list[tuple[Store, str]]:
    path = local_path(url)
    text = path or os.fspath(url).rstrip("/")
    if "*" in text:
        root = text[: text.rindex("/", 0, text.index("*"))]
        store, pattern = store_at(root or "/"), text[len(root) + 1 :]
    else:
        folder, name = split_url(url)
        if not (os.path.isdir(path) if path else folder.endswith("/") or _has_no_bytes(store_at(folder), name)):
            return [(store_at(folder), name)]
        store, pattern = store_at(text), "*"
    if names := _matching(store, pattern.split("/")):
        return [(store, name) for name in names]
    if not path and "*" not in text and not folder.endswith("/") and store_at(folder).exists(name):
        return [(store_at(folder), name)]
    raise UsageError(f"no file matches {store.url_of(pattern)}" if "*" in text else f"there is no file in {store.url}")


def _has_no_bytes(store: Store, name: str) -> bool:
    """In a bucket, a folder is absent or empty."""
    with contextlib.suppress(MissingError):
        return not store.size(name)
    return True


def _matching(store: Store, parts: list[str]) -> list[str]:
    """Gives the files that the pattern matches, and those in the folders that it matches.

    fsspec's own walk would skip linked folders, and take a folder that it may not list for an empty one.
    """
    literal = [part if part == "**" else re.sub(r"\*+", "*", re.sub(r"[\[?]", r"[\g<0>]", part)) for part in parts]
    fixed = [re.compile(glob_translate(part)) for part in itertools.takewhile("**".__ne__, literal)]
    whole = [re.compile(glob_translate("/".join([*literal, *rest]))) for rest in ([], ["**"])]
    found, folders = list[str](), [""]
    for depth in itertools.count():
        listed = in_parallel(lambda folder: store.names(folder.rstrip("/")), folders, REMOTE_THREADS)
        if logs := [folder for folder, names in zip(folders, listed, strict=True) if "_delta_log/" in names]:
            raise UsageError(
                f"{store.url_of(logs[0])} is a Delta table, whose files also hold rows that were deleted or replaced. "
                "Pass the files of its current version, as DeltaTable(url).file_uris() gives them"
            )
        asked = parts[depth if depth < len(fixed) else -1][:1] * (depth < len(parts))  # as _* does for hidden files
        paths = [
            folder + name
            for folder, names in zip(folders, listed, strict=True)
            for name in names
            if (not _is_hidden(name) or name[0] == asked in (".", "_"))
            and (depth >= len(fixed) or fixed[depth].match(name.rstrip("/")))
        ]
        found += (path for path in paths if not path.endswith("/") and any(one.match(path) for one in whole))
        if not (folders := [path for path in paths if path.endswith("/")]):
            break
    return sorted(found)


def _is_hidden(name: str) -> bool:
    """Spark and Hadoop leave such files beside the data. A partition's name may begin with an underscore too."""
    return name.startswith(".") or (name.startswith("_") and "=" not in name) or name.endswith("_$folder$")


def listing(files: Sequence[File]) -> str:
    """It is stored, so the URLs lose their user, password and query, which may be secrets."""
    return "\n".join(f"{crc32c(file.version.encode()):08x} {without_credentials(file.url)}" for file in files)


def names(listing: str) -> list[str]:
    return [line.rpartition("/")[2] for line in listing.split("\n")]


def changes(before: str, now: str) -> str:
    """Describes how two listings differ, or gives empty text."""
    old, new = ({line[9:]: line[:8] for line in text.split("\n")} for text in (before, now))
    found = [f"{url} has changed" for url in new if old.get(url, new[url]) != new[url]]
    found += [f"{url} is new" for url in new if url not in old] + [f"{url} is gone" for url in old if url not in new]
    if not found and before != now:
        return "they are in another order"
    return "; ".join(found[:_NAMED]) + f"; and {len(found) - _NAMED} more" * (len(found) > _NAMED)
