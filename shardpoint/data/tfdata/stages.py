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
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from shardpoint.adapters import dataset_ops
from shardpoint.adapters.dataset_ops import Arguments
from shardpoint.adapters.patches import Function, Patch, around_each
from shardpoint.data.tfdata import caches, draws
from shardpoint.data.tfdata.draws import Salts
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
    seed: int | None = None  # of the first source that copied it, so that a later one goes on with its passes
    copies: dict[object, tf.Tensor] = field(default_factory=dict)

    def is_a(self, kind: str) -> bool:
        return bool(self.make.__name__.startswith(f"{kind}_dataset"))

    def made(self, changes: Arguments, salts: Salts | None) -> tf.Tensor:
        token, arguments = _is_making.set(True), self.arguments | changes
        try:
            return draws.keyed_stage(self.make, arguments, salts) if salts else self.make(**arguments)
        finally:
            _is_making.reset(token)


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
    functions = draws.functions_in(stage.arguments)
    if "input_dataset" in stage.arguments and not stage.is_a("reduce") and any(map(draws.draws, functions.values())):
        found = draws.generators_of(next(iter(functions.values())))
        stage.generators = [None if one is None else (id(one), tuple(one.numpy().tolist())) for one in found]
        stage.salts = salting.salts(stage, dataset_ops.global_seed() or 0)
    path = stage.is_a("cache") and os.fsdecode(stage.arguments["filename"].numpy())
    if path and (stage.is_own or not caches.is_complete(path)):
        stage.cache = caches.CacheFiles(path, *dataset_ops.place_among_workers())
        stage.arguments["filename"] = stage.cache.prefix
    handle = stage.made({}, stage.salts)
    if isinstance(handle, tf.Tensor) and handle.dtype == tf.variant:
        handle.stage = stage
    return handle


def _stage_of(value: object) -> _Stage | None:
    return getattr(value, "stage", None) if isinstance(value, tf.Tensor) else None


def _upstream(handle: tf.Tensor, found: dict[_Stage, None]) -> dict[_Stage, None]:
    """Adds the stages that lead to this one, each after its inputs."""
    if (stage := _stage_of(handle)) and stage not in found:
        for value in stage.arguments.values():
            for one in value if isinstance(value, list | tuple) else [value]:
                _upstream(one, found)
        found[stage] = None
    return found


def _before(stages: list[_Stage], *kinds: str) -> set[_Stage]:
    """Gives the stages that lead to one of these kinds."""
    ends = (stage for stage in stages if any(map(stage.is_a, kinds)))
    return {one for end in ends for value in end.arguments.values() for one in _upstream(value, {})}


class Copier:
    """Makes the run's copies of one pipeline. All workers must make their Copier together.

    Attributes:
        has_keys: Whether a stage draws by keys, which are new for each iterator.
        has_late_keys: Whether such a stage's iterators are made in the middle of a pass.
        has_cache_files: Whether it has a cache that is not in memory.
        reseeded: The number of stages that take new seeds for each iterator, less those that a cache hides.
        is_sharded: Whether the workers take different shards of it.
    """

    def __init__(self, dataset: tf.data.Dataset, group: Group, seed: int, is_common: bool) -> None:
        self._dataset, self._must_order = dataset, dataset.options().deterministic is False
        stages = list(_upstream(dataset_ops.handle_of(dataset), {}))
        keyed, seeded = [one for one in stages if one.salts], [one for one in stages if "seed2" in one.arguments]
        cached, shared = _before(stages, "cache"), set(stages) if is_common else _before(stages, "shard")
        self.has_keys, self.has_late_keys = bool(keyed), not _before(stages, *_OPENING_LATE).isdisjoint(keyed)
        self.has_cache_files = any(one.is_a("cache") and bool(one.arguments["filename"] != "") for one in stages)
        self.reseeded = len({*keyed, *(one for one in seeded if "seed_generator" in one.arguments)} - cached)
        own = {
            "seeds": [{name: int(stage.arguments[name]) for name in ("seed", "seed2")} for stage in seeded],
            "salts": [stage.salts for stage in keyed if stage in cached],
            "shards": [int(stage.arguments["index"]) for stage in stages if stage.is_a("shard")],
        }
        notes = [json.loads(one) for one in group.gather_bytes(json.dumps(own).encode())]
        self.is_sharded = any(one["shards"] != notes[0]["shards"] for one in notes)
        self._seeds: dict[_Stage, Mapping[str, object]] = dict(
            zip(seeded, notes[group.rank.number]["seeds"], strict=True)
        )
        firsts = zip(seeded, notes[0]["seeds"], strict=False)
        self._seeds |= {stage: seeds for stage, seeds in firsts if stage in shared or not stage.is_own}
        # Draws that a cache freezes, such as a split, must be those that the program gets when it reads the pipeline.
        kept = cached & shared if all(one["salts"] == notes[0]["salts"] for one in notes) else set()
        salting, self._salts = _Salting(), dict[_Stage, Salts | None]()
        for stage in keyed:
            stage.seed = seed if stage.seed is None else stage.seed
            rank = 0 if stage in shared else group.rank.number
            self._salts[stage] = stage.salts if stage in kept else salting.salts(stage, stage.seed, rank)

    def lasting(self) -> tf.data.Dataset:
        """Gives the copy to train on. Later sources get the same stages, with what they have cached and shuffled."""
        return dataset_ops.with_handle(self._dataset, self._copy(dataset_ops.handle_of(self._dataset), None))

    def trial(self) -> tf.data.Dataset:
        """Gives a new copy without caches, which can be read with no effect on the other."""
        return dataset_ops.with_handle(self._dataset, self._copy(dataset_ops.handle_of(self._dataset), {}))

    def _copy(self, value: object, trials: dict[object, tf.Tensor] | None) -> object:
        if isinstance(value, list | tuple) and any(map(_stage_of, value)):
            listed = [self._copy(one, trials) for one in value]
            return value if all(new is old for new, old in zip(listed, value, strict=True)) else listed
        if not (stage := _stage_of(value)):
            return value
        inputs: dict[str, Any] = {name: self._copy(one, trials) for name, one in stage.arguments.items()}
        if trials is not None and stage.is_a("cache"):
            return inputs["input_dataset"]
        inputs = {name: one for name, one in inputs.items() if one is not stage.arguments[name]}
        changes, salts = dict(self._seeds.get(stage, {})), self._salts.get(stage)
        if stage.arguments.get("deterministic") in ("false", *["default"] * self._must_order):
            changes["deterministic"] = "true"
        if not (inputs or changes or salts):
            return value
        key = (*map(id, tf.nest.flatten(inputs)), *changes.items(), salts)
        copies, place = (stage.copies, key) if trials is None else (trials, (stage, key))
        if place not in copies:
            copies[place] = stage.made(inputs | changes, salts)
        return copies[place]
