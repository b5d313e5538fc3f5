"""Comparing a disturbed run with an undisturbed one, and naming the likely cause of a difference."""

import contextlib
import json
import re
from typing import Any

from shardpoint.errors import MissingError
from shardpoint.format.graph import ATTRIBUTES, OWN_STATE
from shardpoint.format.replicas import EXTRA
from shardpoint.protocol.config import Config
from shardpoint.runs.comparing import Difference, compared_keys, differences
from shardpoint.runs.log import read_log
from shardpoint.runs.reader import CheckpointReader, open_folder
from shardpoint.stores.store import Store

_ROUNDING = 0.1  # of what a stage changes in a tensor. Sums in another order stay far below that.
_NO_WEIGHT = re.compile("optimizer|metric|tracker|seed")
_NO_EFFECT = re.compile(f"metrics|{OWN_STATE}/shapes/")  # on the weights, beyond rounding
_UNREPEATABLE = (
    "Likely cause: the program depends on something that no seed fixes, such as the time, os.urandom, the order of a "
    "folder's files, threads that race or random numbers in Ray Data's tasks"
)
_UNTRACKED = (
    "Likely cause: the loop draws from tf.random, np.random or random, whose streams are not saved, or it reads an "
    "iterator, a list or an array that is not tracked. Draw from run.rng, a keras.random.SeedGenerator or a "
    "tf.random.Generator, take batches from run.batches, and give other state to run.track"
)
_SCALED = (
    "Likely cause: the update depends on the number of workers, as when each replica takes its own mean, or the batch "
    "size or the rate is multiplied by run.world_size. Give run.minimize a loss for each example"
)


def _reader(store: Store, step: int) -> CheckpointReader | None:
    folders = [entry.folder for entry in read_log(store).lineage() if entry.step == step]
    return open_folder(store, folders[-1]) if folders else None


def _notes(store: Store, step: int) -> dict[str, Any]:
    with contextlib.suppress(MissingError):  # A loop's last step may have none.
        return dict(json.loads(store.read(f"notes/{step}.json")))
    return {"numbers": {}}


def _variables(a: CheckpointReader | None, b: CheckpointReader | None) -> dict[str, Difference]:
    """Gives those that differ, the weights first. Other state may hold buffers and timings."""
    if a is None or b is None:
        return {}
    names = {key: (a if key in a.tensors else b).catalog.name(key) for key in compared_keys(a, b)}
    found = (
        one for one in differences(a, b, names, lambda size: None) if one.key.endswith(f"{ATTRIBUTES}VARIABLE_VALUE")
    )
    own = (one for one in found if not _is_of_one_worker(one.key))
    return {one.key: one for one in sorted(own, key=lambda one: bool(_NO_WEIGHT.search(one.key)))}


def _is_of_one_worker(key: str) -> bool:
    return key.startswith((f"{EXTRA}replicas/", f"{EXTRA}worker-"))


def _first(plain: Store, other: Store, step: int, stage: int, is_exact: bool) -> str | None:
    """Unless it `is_exact`, most of the tensors that the stage changes must differ by more than rounding does."""
    ours, theirs = _reader(plain, step), _reader(other, step)
    if ours and not theirs:
        return f"The disturbed run ended before step {step}"
    found = list(_variables(ours, theirs).values())
    if ours and not is_exact:
        changes = _variables(_reader(plain, step - stage) or _reader(plain, step + stage), ours)
        limits = {key: _ROUNDING * (one.max_difference or 0.0) for key, one in changes.items()}
        found = [one for one in found if one.kind != "values" or (one.max_difference or 0.0) > limits.get(one.key, 0.0)]
        counts = [one for one in found if one.kind != "values" or "int" in ours.tensors[one.key].dtype]
        found = found if 2 * len(found) > len(changes) else counts
    for one in found[:1]:
        size = f"by up to {one.max_difference:.3g}" if one.max_difference else one.kind
        return f"{one.name} differs at step {step} ({size})" + f", and so do {len(found) - 1} more" * (len(found) > 1)
    return None


def _python_numbers(plain: Store, other: Store, step: int) -> tuple[list[str], list[str]]:
    """Gives the counters that have lost their count, and the other numbers that change and differ."""
    earlier, before, now = (_notes(plain, at)["numbers"] for at in (step - 2, step - 1, step))
    theirs, counters, others = _notes(other, step)["numbers"], list[str](), list[str]()
    for name, value in now.items():
        if name in before and name in theirs and before[name] != value != theirs[name]:
            last = value - before[name]
            counts = isinstance(value, int) and before[name] - earlier.get(name, before[name] - last) == last
            (counters if counts else others).append(f"{name} is {theirs[name]:.6g} and should be {value:.6g}")
    return counters, others


def _explained(plain: Store, other: Store, step: int, tensor: str | None, otherwise: str) -> str | None:
    counters, others = _python_numbers(plain, other, step)
    if not (tensor or counters):
        return None
    cure = "which is not saved. Use run.step, or keep it in a shardpoint.State that you give to run.track"
    if counters:
        cause = f"Likely cause: {counters[0]}. It is a plain Python variable, {cure}"
    else:
        cause = (
            otherwise
            + f". These Python numbers differ too, as a cause or a result: {'; '.join(others[:5])}" * bool(others)
        )
    return f"{tensor or f'No tensor differs by step {step}, but a later step may go wrong'}.\n{cause}"


def after_kill(plain: Store, other: Store, stage: int, is_exact: bool) -> str | None:
    if tensor := _first(plain, other, stage, stage, is_exact) if _reader(other, stage) else None:
        return f"Even before the kill, {tensor}.\n{_UNREPEATABLE}"
    tensor = _first(plain, other, 2 * stage, stage, is_exact)
    return _explained(plain, other, 2 * stage, tensor and f"After the kill, {tensor}", _UNTRACKED)


def after_resume(plain: Store, other: Store, stage: int, is_resized: bool) -> str | None:
    tensor = _first(plain, other, 3 * stage, stage, is_exact=False)
    if is_resized:  # Python's numbers may then count a worker's own share.
        return tensor and f"After the resize, {tensor}.\n{_SCALED}"
    return _explained(plain, other, 3 * stage, tensor and f"After the resume, {tensor}", _UNTRACKED)


def depends_on_workers(plain: Store, other: Store, stage: int, config: Config) -> str | None:
    """Says why another number of workers rightly gives other values, if it does."""
    readers = [one for store in (plain, other) if (one := _reader(store, 3 * stage))]
    places = [one.manifest.progress for one in readers if one.manifest]
    if config.recovery.afresh_on_resize:
        return "some of its state then starts afresh"
    if _notes(plain, 2 * stage).get("has_own_numbers"):
        return "each worker draws its own numbers from run.rng"
    if any(_is_of_one_worker(key) and not _NO_EFFECT.search(key) for one in readers for key in one.tensors):
        return "each replica has state of its own, such as a seed for dropout or its own statistics"
    if len({one.order for one in places}) > 1:
        return "each worker has a pipeline of its own"
    if any(one.examples is None and one.passes is None for one in places):
        return "the loop makes its own batches, which may differ by worker"
    return None
