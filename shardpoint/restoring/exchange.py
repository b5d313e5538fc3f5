"""Reading replicated bytes once among all workers, who then pass them round."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from shardpoint.errors import PeerError
from shardpoint.format.dtypes import Array
from shardpoint.plan.reads import Read, rounds
from shardpoint.runs.reader import CheckpointReader

ROUND_BYTES = 64 << 20
MIN_BYTES = 4 << 20  # below this, a request each is quicker than a collective


@dataclass(frozen=True)
class Exchange:
    rank: int
    workers: int
    add_up: Callable[[Array], Array]  # the sum of an int64 vector over all workers

    def run(self, reader: CheckpointReader, reads: list[Read]) -> None:
        """Every worker calls this with the same reads, and all succeed or all fail."""
        for group in rounds(reads, ROUND_BYTES):
            ends = list(accumulate(len(read.target) for read in group))
            words = np.zeros(-(-ends[-1] // 8) + 1, np.int64)  # the last one counts failures
            spans = [(end - len(read.target), end) for read, end in zip(group, ends, strict=True)]
            mine = [
                read._replace(target=words.view(np.uint8)[start:end].data)
                for read, (start, end) in zip(group, spans, strict=True)
                if (start + end) * self.workers // (2 * ends[-1] + 1) == self.rank
            ]
            total = self._add_up_after(functools.partial(reader.run, mine), words)
            for read, (start, end) in zip(group, spans, strict=True):
                read.target[:] = total.view(np.uint8)[start:end].data

    def together(self, work: Callable[[], None]) -> None:
        """Runs each worker's own reads. If one fails all do, so none goes on into a collective alone."""
        self._add_up_after(work, np.zeros(1, np.int64))

    def _add_up_after(self, work: Callable[[], None], words: Array) -> Array:
        try:
            work()
        except Exception:
            self.add_up(np.ones_like(words))  # or the others would wait for ever
            raise
        total = self.add_up(words)
        if total[-1]:
            raise PeerError("another worker could not read its part of the checkpoint")
        return total
