"""The temporary runs of a drill. Each has three stages, of which the first is undisturbed."""

import contextlib
import copy
import dataclasses
import io
import secrets
import tempfile
from collections.abc import Iterator

from shardpoint.errors import DivergedError, MismatchError, NotFiniteError, ShardpointError, TrainingError, UsageError
from shardpoint.protocol.config import Config
from shardpoint.protocol.worker import Trial
from shardpoint.stores.store import Store, open_store
from shardpoint_orchestrator import output
from shardpoint_orchestrator.config.file import ConfigFile
from shardpoint_orchestrator.config.values import item_of
from shardpoint_orchestrator.drill import findings
from shardpoint_orchestrator.embedded.caller import run_file
from shardpoint_orchestrator.runtime.cluster import connection

_STAGE_STEPS = 3


class _Run:
    def __init__(self, file: ConfigFile, config: Config, url: str, stage: int) -> None:
        options = config.checkpoint.options_for(url)
        self.store, self._file = open_store(url, options), dataclasses.replace(file, tree=copy.deepcopy(file.tree))
        self._put({"checkpoint.url": url, "checkpoint.every": stage, "checkpoint.keep.last": 100, "resume": "auto"})
        self._put({"recovery.standby": False, "recovery.snapshot_every": 1, "recovery.keep_snapshots": "0s"})
        if source := config.init_from:  # whose options would otherwise follow the temporary run's
            self._put({"init_from": {**source.model_dump(mode="json"), "storage_options": config.init_from_options}})
        if not options:
            self._put({"checkpoint.storage_options": {}})

    def _put(self, values: dict[str, object]) -> None:
        for key, value in values.items():
            self._file.put(key, item_of(value, "the drill"))

    def train(self, workers: int, trial: Trial) -> int:
        """Gives the step at which it has ended."""
        self._put({"workers.count": workers})
        unread = io.StringIO()
        return run_file(dataclasses.replace(self._file, trial=trial), None, (unread, unread)).step


def drill(file: ConfigFile) -> bool:
    """Tells whether the program has passed."""
    written = file.check_unexpanded()
    is_private = connection.is_private() and "RAY_ADDRESS" not in written.get("job", {}).get("env_vars", {})
    if is_private and "init_from" not in written:  # It then needs neither the store nor that store's variables.
        file.put("checkpoint.url", item_of("unused", "the drill"))
        file.put("checkpoint.storage_options", item_of({}, "the drill"))
    config = file.resolve()
    with _scratch(config, is_private) as url:
        count, stage = _first_count(config), _STAGE_STEPS
        output.say(f"Training {3 * stage} steps undisturbed, on {output.workers(count)}")
        length = (plain := _Run(file, config, f"{url}/plain", stage)).train(count, Trial(leave_after=3 * stage))
        if length < 3:
            raise UsageError(f"a drill needs a program of at least 3 steps, and this one ended at step {length}")
        if length < 3 * stage:
            stage = 1
            (plain := _Run(file, config, f"{url}/short", stage)).train(count, Trial(leave_after=3))
        try:
            finding = _disturb(plain.store, _Run(file, config, f"{url}/disturbed", stage), config, stage)
        except (DivergedError, MismatchError, TrainingError, UsageError, NotFiniteError) as error:
            finding = f"The run could not go on: {error}"
    output.say(finding or "The program resumes to the same result")
    return finding is None


def _disturb(plain: Store, run: _Run, config: Config, stage: int) -> str | None:
    count, kill_after = _first_count(config), stage + (stage > 1)
    has_accelerators = bool(config.workers.gpus or config.workers.tpus)
    output.say(f"Training again, with every worker killed after step {kill_after}")
    run.train(count, Trial(kill_after, leave_after=2 * stage))
    if finding := findings.after_kill(plain, run.store, stage, is_exact=not has_accelerators):
        return finding
    other = count + 1 if count < config.workers.count.max else count - 1 or (1 if has_accelerators else 2)
    output.say(f"Resuming that run from its checkpoint of step {2 * stage}, on {output.workers(other)}")
    try:
        run.train(other, Trial(leave_after=3 * stage))
    except ShardpointError as error:
        if config.workers.may_resize or other == count:
            return f"The run could not go on with {output.workers(other)}: {error}"
        output.say(
            f"It needs its {output.workers(count)}, which is all that the config asks for. With {other}: {error}"
        )
        run.train(other := count, Trial(leave_after=3 * stage))
    if other != count and (reason := findings.depends_on_workers(plain, run.store, stage, config)):
        output.say(f"It trains on. Its values are not compared after the resize, as {reason}")
        return None
    return findings.after_resume(plain, run.store, stage, is_resized=other != count)


def _first_count(config: Config) -> int:
    """A run that may grow is not tried at its largest."""
    return min(max(config.workers.count.min, 2), config.workers.count.max)


@contextlib.contextmanager
def _scratch(config: Config, is_private: bool) -> Iterator[str]:
    """The nodes of a shared cluster all reach the place beside the run."""
    if is_private:
        with tempfile.TemporaryDirectory(prefix="shardpoint-drill-") as folder:
            yield folder
        return
    url = f"{config.checkpoint.url.rstrip('/')}-drill-{secrets.token_hex(4)}"
    try:
        yield url
    finally:
        parent, _, name = url.rpartition("/")
        _remove(open_store(parent, config.checkpoint.storage_options), name)


def _remove(store: Store, folder: str) -> None:
    for name in store.names(folder):
        _remove(store, f"{folder}/{name[:-1]}") if name.endswith("/") else store.delete(f"{folder}/{name}")
    store.delete(f"{folder}/")
