"""Noting how each stage of a pipeline was made, and making a run's own copy of the pipeline from those notes.

TensorFlow gives a shuffle the next seed of the process, and each iterator the next order of the shuffle. So a preview
on one worker would change that worker's order. The copy has worker 0's seeds, and nothing but the run reads it.
"""

import collections
import contextlib
import contextvars
import functools
import inspect
import itertools
import json
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from shardpoint.adapters import dataset_ops
from shardpoint.adapters.dataset_ops import Arguments
from shardpoint.adapters.patches import Function, Patch, around_each
from shardpoint.data.tfdata import caches, draws
from shardpoint.data.tfdata.draws import Salts
from shardpoint.group.strategy import place_in_config
from shardpoint.group.workers import Group

_is_making = contextvars.ContextVar("is_making", default=False)  # a stage that is ours, and needs no note
_is_per_worker = contextvars.ContextVar("is_per_worker", default=False)

# These open their input when they come to it, as often as they like, or never again.
_OPENING_LATE = ("repeat", "concatenate", "cache", "snapshot")

Generator = tuple[int, tuple[int, ...]]  # the id of its state, and that state's value


@dataclass(eq=False)
class _Stage:
    make: Function
    arguments: Arguments
    is_own: bool  # whether it was made as part of a worker's own pipeline
    generators: list[Generator | None] | None = None  # by captured input, if the stage's function draws
    salts: Salts | None = None  # with which the program's own pipeline draws
    cache: caches.CacheFiles | None = None
    readings: int = 0  # the iterators that were made of it
    seed: int | None = None  # of the first source that copied it, so that a later one goes on with its passes
    copies: dict[object, tf.Tensor] = field(default_factory=dict)

    def is_a(self, kind: str) -> bool:
        return bool(self.make.__name__.startswith(f"{kind}_dataset"))

    def inputs(self) -> list["_Stage"]:
        values = (one for value in self.arguments.values() for one in (value if isinstance(value, list) else [value]))
        return list(filter(None, map(_stage_of, values)))

    def made(self, changes: Arguments, salts: Salts | None) -> tf.Tensor:
        token, arguments = _is_making.set(True), self.arguments | changes
        try:
            return draws.keyed_stage(self.make, arguments, salts) if salts else self.make(**arguments)
        finally:
            _is_making.reset(token)


_copied = weakref.WeakSet[_Stage]()


def forget_copies() -> None:
    """Has every pipeline start from its first pass again, as it would in a new process."""
    for stage in _copied:
        stage.copies.clear()


class _Salting:
    """Gives stages their salts, by the order in which it meets them.

    Generators that were in the same state draw alike, as they do in Keras. One that two stages use does not.
    """

    def __init__(self) -> None:
        self._stages, self._states = itertools.count(), dict[object, int]()
        self._uses = collections.Counter[int]()

    def salts(self, stage: _Stage, seed: int, rank: int = 0) -> Salts:
        found: list[tuple[int, ...] | None] = []
        for place, generator in enumerate(stage.generators or ()):
            if generator:
                self._uses[generator[0]] += 1
                state = self._states.setdefault(generator[1], len(self._states))
            found.append(generator and (place, state, self._uses[generator[0]]))
        return Salts(seed % (1 << 40) << 20 | rank, (next(self._stages),), tuple(found))


@contextlib.contextmanager
def noted() -> Iterator[None]:
    """Within the block, each new stage is noted, draws by keys, and caches in files of this worker's own."""
    note = functools.partial(_note, _Salting())
    with around_each({Patch.STAGES: note, Patch.MORE_STAGES: note, Patch.OP_SEED: dataset_ops.note_given_seed}):
        yield


@contextlib.contextmanager
def per_worker() -> Iterator[None]:
    """Says that the block makes a worker's own pipeline."""
    token = _is_per_worker.set(True)
    try:
        yield
    finally:
        _is_per_worker.reset(token)


def _note(salting: _Salting, stock: Function, *args: object, **kwargs: object) -> object:
    if _is_making.get() or not tf.executing_eagerly():
        return stock(*args, **kwargs)
    stage = _Stage(stock, dict(inspect.signature(stock).bind(*args, **kwargs).arguments), _is_per_worker.get())
    if stock.__name__ in ("make_iterator", "reduce_dataset"):
        for read in _upstream(stage.inputs()):
            read.readings += 1
        return stock(*args, **kwargs)
    if function := draws.drawing_function(stage.arguments):
        found = draws.generators_of(function)
        stage.generators = [None if one is None else (id(one), tuple(one.numpy().tolist())) for one in found]
        stage.salts = salting.salts(stage, dataset_ops.global_seed() or 0)
    path = stage.is_a("cache") and os.fsdecode(stage.arguments["filename"].numpy())
    if path and (stage.is_own or not caches.is_complete(path)):
        stage.cache = caches.CacheFiles(path, *place_in_config())
        stage.arguments["filename"] = stage.cache.prefix
    handle = stage.made({}, stage.salts)
    if isinstance(handle, tf.Tensor) and handle.dtype == tf.variant:
        handle.stage = stage
    return handle


def _stage_of(value: object) -> _Stage | None:
    return getattr(value, "stage", None) if isinstance(value, tf.Tensor) else None


def _is_known(stage: _Stage) -> bool:
    """Tells whether all of its inputs were noted, which one that a tf.function has made is not."""
    given = (value for name, value in stage.arguments.items() if name.startswith("input_dataset"))
    return all(_stage_of(one) for value in given for one in (value if isinstance(value, list) else [value]))


def _upstream(ends: Iterable[_Stage]) -> list[_Stage]:
    """Gives these stages and all that lead to them, each after its inputs."""
    found, waiting = dict[_Stage, None](), list(ends)[::-1]
    while waiting:
        if unseen := [one for one in waiting[-1].inputs() if one not in found]:
            waiting += unseen[::-1]
        else:
            found[waiting.pop()] = None
    return list(found)


def _before(stages: list[_Stage], *kinds: str) -> set[_Stage]:
    """Gives the stages that lead to one of these kinds."""
    return set(_upstream(one for stage in stages if any(map(stage.is_a, kinds)) for one in stage.inputs()))


class Copier:
    """Makes the run's copies of one pipeline. All workers must make their Copier together.

    Attributes:
        has_keys: Whether a stage draws by keys, which are new for each iterator.
        has_late_keys: Whether such a stage's iterators are made in the middle of a pass.
        has_cache_files: Whether it has a cache that is not in memory.
        reseeded: The number of stages that take new seeds for each iterator, less those that a cache hides.
        is_sharded: Whether the workers take different shards of it.
        has_own_order: Whether reading it moves a random stream of the program's own stages, which cannot be put back.
    """

    def __init__(self, dataset: tf.data.Dataset, group: Group, seed: int, is_common: bool) -> None:
        self._dataset, self._must_order = dataset, dataset.options().deterministic is False
        self._stages = stages = _upstream(filter(None, [_stage_of(dataset_ops.handle_of(dataset))]))
        keyed, seeded = [one for one in stages if one.salts], [one for one in stages if "seed2" in one.arguments]
        cached, shared = _before(stages, "cache"), set(stages) if is_common else _before(stages, "shard")
        self.has_keys, self.has_late_keys = bool(keyed), not _before(stages, *_OPENING_LATE).isdisjoint(keyed)
        self.has_cache_files = any(one.is_a("cache") and bool(one.arguments["filename"] != "") for one in stages)
        self.reseeded = len({*keyed, *(one for one in seeded if "seed_generator" in one.arguments)} - cached)
        own = {
            "seeds": [{name: int(stage.arguments[name]) for name in ("seed", "seed2")} for stage in seeded],
            "cached": [
                (one.salts, one.readings, [int(one.arguments.get(name, 0)) for name in ("seed", "seed2")])
                for one in (*keyed, *seeded)
                if one in cached
            ],
            "shards": [int(stage.arguments["index"]) for stage in stages if stage.is_a("shard")],
        }
        notes = [json.loads(one) for one in group.gather_bytes(json.dumps(own).encode())]
        self.is_sharded = any(one["shards"] != notes[0]["shards"] for one in notes)
        self._seeds: dict[_Stage, Mapping[str, object]] = dict(
            zip(seeded, notes[group.rank.number]["seeds"], strict=True)
        )
        firsts = zip(seeded, notes[0]["seeds"], strict=False)
        self._seeds |= {stage: seeds for stage, seeds in firsts if stage in shared or not stage.is_own}
        # What a cache freezes, such as a split, must be what the program itself gets from it, if all workers get that.
        is_alike = all(one["cached"] == notes[0]["cached"] for one in notes) and not any(
            map(self._is_unordered, cached)
        )
        self._kept = cached if is_alike else set()
        self.has_own_order = not self._kept.isdisjoint([*keyed, *seeded]) or not (
            stages and all(map(_is_known, stages))
        )
        _copied.update(stages)
        salting, self._salts = _Salting(), dict[_Stage, Salts | None]()
        for stage in keyed:
            stage.seed = seed if stage.seed is None else stage.seed
            rank = 0 if stage in shared else group.rank.number
            self._salts[stage] = salting.salts(stage, stage.seed, rank)

    def _is_unordered(self, stage: _Stage) -> bool:
        return stage.arguments.get("deterministic") in ("false", *["default"] * self._must_order)

    def lasting(self) -> tf.data.Dataset:
        """Gives the copy to train on. Later sources get the same stages, with what they have cached and shuffled."""
        return self._copy(is_trial=False)

    def trial(self) -> tf.data.Dataset:
        """Gives a new copy without caches, which can be read with no effect on the other."""
        return self._copy(is_trial=True)

    def _copy(self, is_trial: bool) -> tf.data.Dataset:
        copies: dict[_Stage | None, tf.Tensor] = {}  # of the stages that differ, and of all that follow them

        def copied(value: Any) -> Any:
            return list(map(copied, value)) if isinstance(value, list) else copies.get(_stage_of(value), value)

        for stage in (stage for stage in self._stages if is_trial or stage not in self._kept):
            changes, salts = dict(self._seeds.get(stage, {})), self._salts.get(stage)
            changes |= {"deterministic": "true"} if self._is_unordered(stage) else {}
            inputs = [copies[one] for one in stage.inputs() if one in copies]
            arguments = {name: copied(value) for name, value in stage.arguments.items()}
            if is_trial and stage.is_a("cache"):
                copies[stage] = arguments["input_dataset"]
            elif inputs or changes or salts:
                made, key = {} if is_trial else stage.copies, (*map(id, inputs), *changes.items(), salts)
                if key not in made:
                    made[key] = stage.made(arguments | changes, salts)
                copies[stage] = made[key]
        return dataset_ops.with_handle(self._dataset, copied(dataset_ops.handle_of(self._dataset)))
