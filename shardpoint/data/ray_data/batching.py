"""Cutting the windows of a Ray dataset into global batches, and saying where a run stands after each."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardpoint.data.ray_data.windows import Window
from shardpoint.data.shuffle import shuffled
from shardpoint.format.dtypes import Array

_PLACE_BITS = 40  # of a place: one number that stands for a pass and a position in it


class Step(NamedTuple):
    total: int  # examples in the global batch
    ends_pass: bool
    passes: int  # that are finished after it
    position: int
    prints: list[int]


class Stretch(NamedTuple):
    """Holds the rows of some batches in a row, or one worker's part of them."""

    rows: pa.Table
    order: Array  # in which the batches take them
    places: Array  # in that order
    steps: list[Step]


class Batching(NamedTuple):
    size: int
    seed: int | None  # of the shuffle within a window, if there is one
    joined: Callable[[list[pa.Table]], pa.Table]

    def stretches(
        self, windows_by_pass: Iterator[Iterator[Window]], passes: int, start: int, most: int | None, spans_passes: bool
    ) -> Iterator[Stretch]:
        """Begins at a position of the pass that follows so many. Rows that fill no batch wait for the next window."""
        left, left_places, done = list[pa.Table](), np.zeros(0, np.int64), passes
        for number, windows in enumerate(windows_by_pass, passes):
            for window in windows:
                count, skipped = len(window.rows), max(start - window.start, 0) * (number == passes)
                label = f"window/{self.seed}/{number}/{window.start}"
                own = (np.arange(count) if self.seed is None else shuffled(label, count))[skipped:]
                rows = self.joined([*left, window.rows])
                order = np.concatenate([np.arange(len(left_places)), own + len(left_places)])
                places = np.append(left_places, np.arange(skipped, count) + window.start + (number << _PLACE_BITS))
                stops = list(range(self.size, len(order) + 1, self.size))
                stops += [len(order)] * (window.is_last and not spans_passes and bool(len(order) % self.size))
                steps = []
                for first, stop in itertools.pairwise([0, *stops[:most]]):
                    is_end = window.is_last and stop == len(order)
                    position = 0 if is_end else int(places[stop - 1]) % (1 << _PLACE_BITS) + 1
                    steps.append(Step(stop - first, number + is_end > done, number + is_end, position, window.prints))
                    done = number + is_end
                if steps:
                    yield Stretch(rows, order, places, steps)
                if most is not None and not (most := most - len(steps)):
                    return
                used = stops[-1] if stops else 0
                left, left_places = [rows.take(order[used:])] if used < len(order) else [], places[used:]
            if not spans_passes:
                return


def describe(place: int) -> str:
    passes, row = divmod(int(place), 1 << _PLACE_BITS)
    return f"row {row} of pass {passes + 1} over the Ray dataset"
