"""Telling from the workers' stacks who is waited for, and showing equal stacks once."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardpoint_orchestrator.config.secrets import redactor
from shardpoint_orchestrator.control.heartbeats import StackGroup, Stacks
from shardpoint_workers.frames import Frame, Stack

_OF_TRAINING = re.compile(r"/shardpoint_workers/training\.py$")
# A worker waits for the others while TensorFlow runs an op, and while it waits for the coordinator.
_RUNS_OPS = re.compile(r"/tensorflow/python/(eager/(execute|context)|ops/gen_\w+|framework/ops)\.py$")
_ASKS = re.compile(r"/shardpoint_workers/(mailbox|lines|ray_data/feed)\.py$|/shardpoint/loop/saving\.py$")
_READS = re.compile(r"/shardpoint/data/")
_HELPS = re.compile(r"/tensorflow/python/ops/script_ops\.py$|/shardpoint/data/|/concurrent/futures/thread\.py$")
_MOST_NAMED, _MOST_FRAMES = 8, 40


class Place(NamedTuple):
    training: Stack = ()  # empty if the worker has not answered
    others: tuple[Stack, ...] = ()  # the threads that are in the program's code

    @classmethod
    def of(cls, threads: Sequence[Stack]) -> "Place":
        training = next((one for one in threads if _has(_OF_TRAINING, one)), ())
        return cls(training, tuple(sorted({one for one in threads if one != training and _own(one)})))

    @property
    def _inner(self) -> Stack:
        """Gives the frames of libraries that the program has called."""
        return self.training[: next((n for n, one in enumerate(self.training) if one.is_own), None)]

    @property
    def _runs_ops(self) -> bool:
        return _has(_RUNS_OPS, self._inner[:1])

    @property
    def _helper(self) -> Stack:
        """Gives the thread in which the program's code makes a batch or runs as an op, if training waits for that."""
        may_wait = self._runs_ops or _has(_READS, self._inner)
        return next((one for one in self.others if may_wait and _has(_HELPS, one)), ())

    @property
    def is_waiting(self) -> bool:
        is_reading = self._runs_ops and any("iterator" in one.function for one in self._inner[:1])
        return not (self._helper or is_reading) and (self._runs_ops or _has(_ASKS, self._inner))

    def __str__(self) -> str:
        frame = _own(self._helper or self.training)
        if not self.training:
            return "does not answer"
        inside = f", inside {self._inner[0].function}" if self._inner and not self._helper else ""
        is_reading = _has(_READS, self._inner) and not self._helper
        where = f"{frame.function} at {frame.file}:{frame.line}{inside}" if frame else str(self.training[0])
        source = f": {frame.source}" if frame and frame.source else ""
        return f"{'waits for input' if is_reading else 'is'} in {where}{source}"


def _has(pattern: re.Pattern[str], stack: Stack) -> bool:
    return any(pattern.search(frame.file) for frame in stack)


def _own(stack: Stack) -> Frame | None:
    return next((frame for frame in stack if frame.is_own), None)


def _verdict(places: Mapping[int, Place], hosts: Sequence[str]) -> str:
    late = [rank for rank, place in places.items() if not place.is_waiting]
    named = late or list(places)
    if len(places) > 1 and len(named) == len(places) and len({str(places[rank]) for rank in named}) == 1:
        return f"Every worker {places[named[0]]}"
    lines = [f"Worker {rank} on {hosts[rank]} {places[rank]}" for rank in named[:_MOST_NAMED]]
    if 0 < len(late) < len(places):
        more = f" and {len(late) - _MOST_NAMED} more" * (len(late) > _MOST_NAMED)
        return f"The others wait for {', '.join(f'worker {rank}' for rank in late[:_MOST_NAMED])}{more}. " + "\n".join(
            lines
        )
    return "\n".join(lines)


def describe(threads: Mapping[int, Sequence[Stack]], hosts: Sequence[str]) -> Stacks:
    """Takes each worker's threads by its rank."""
    places, groups = {rank: Place.of(own) for rank, own in threads.items()}, defaultdict[Place, list[int]](list)
    for rank, place in places.items():
        groups[place].append(rank)

    def shown(stack: Stack) -> list[dict[str, object]]:
        own = [frame for frame in stack if frame.is_own]
        inner = stack[: stack.index(own[0])] if own else stack
        return [redactor.data(frame._asdict()) for frame in (*own[:_MOST_FRAMES], *inner[:_MOST_FRAMES])]

    return Stacks(
        verdict=redactor.text(_verdict(places, hosts)) if places else "",
        groups=[
            StackGroup(workers=ranks, threads=[shown(one) for one in (place.training, *place.others) if one])
            for place, ranks in sorted(groups.items(), key=lambda item: (item[0].is_waiting, len(item[1])))
        ],
    )
