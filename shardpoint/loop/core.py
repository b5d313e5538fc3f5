"""The parts of a Run that its loops share: the tracked objects, their restore, and the step boundary."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from shardpoint.adapters.datasets import is_distributed_iterator, savable_iterator
from shardpoint.adapters.keras_objects import Holder
from shardpoint.adapters.keras_preprocessing import Vocabulary
from shardpoint.callbacks.rates import Rates, learning_rates, warn_of_edits
from shardpoint.data.source import Batch, Consumer, Source
from shardpoint.errors import DivergedError
from shardpoint.format.graph import OWN_STATE
from shardpoint.format.manifest import Progress
from shardpoint.format.values import encode
from shardpoint.group.collectives import gatherer
from shardpoint.group.rank import Rank
from shardpoint.loop import elastic, statistics
from shardpoint.loop.boundary import Leave, Loop
from shardpoint.loop.nan_check import NanCheck
from shardpoint.loop.postponed import Postponed
from shardpoint.loop.restoring import Restored
from shardpoint.loop.saving import Saving
from shardpoint.loop.seeds import GlobalStreams, fold_seeds
from shardpoint.objects.randomness import python_held
from shardpoint.objects.walk import ObjectGraph, walk
from shardpoint.plan.logs import Sums
from shardpoint.protocol.messages import Average, Evaluating, Means, Skipped
from shardpoint.protocol.worker import Peers, Settings
from shardpoint.saving.capture import check_savable
from shardpoint.stores.store import open_store


class Core:
    def __init__(self, strategy: Any, peers: Peers, settings: Settings) -> None:
        self.strategy, self.peers, self.settings = strategy, peers, settings
        self.rank = Rank(peers.rank, settings.layout, settings.covers[peers.rank] if settings.covers else None)
        self.store = open_store(settings.url, settings.storage_options)
        self.tracked: dict[str, Any] = {}  # by the program
        self.root: dict[str, Any] = {}  # those, and what its loop adds
        self.restored = Restored(self.root, self.tracked, self.rank, settings)
        self.nan_check = NanCheck(self.root, is_on=settings.on_nan != "continue")
        self.saving = Saving(self.root, self.rank, peers, settings, self.store, self.nan_check)
        progress = Progress(step=0, seed=settings.seed, params=settings.params)
        self.loop = Loop(progress, peers, settings, self.saving, self.restored, self.nan_check)
        self.exits = contextlib.ExitStack()  # closed when the function has ended
        self.streams = GlobalStreams(strategy, self.rank, self.exits)
        self.resumed = settings.resumes
        self.postponed = Postponed(strategy, self.rank)
        self._has_asked = False

    def consumer(self, seed_offset: int = 0) -> Consumer:
        seed, afresh = self.settings.seed + seed_offset, self.settings.afresh
        return Consumer(self.strategy, self.rank, seed, afresh=afresh, may_resize=bool(self.settings.grows_to))

    def keep_own(self, state: Mapping[str, Any]) -> None:
        """Sets what the run keeps beside the program's objects."""
        self.root.pop(OWN_STATE, None)
        if found := {name: thing for name, thing in state.items() if thing is not None}:
            self.root[OWN_STATE] = Holder(found)

    def ask_for_state(self, live: ObjectGraph) -> bool:
        """The first call restores the root, if there is something to resume. Gives whether this was the first."""
        if self._has_asked:
            return False
        self._has_asked = True
        order = self.restored.follow_orders(live, self.strategy, self.peers, self.store)
        self.postponed.end()
        progress = self.restored.progress
        self.resumed = progress is not None
        if progress:
            assert self.restored.restore is not None
            self.saving.start_from(self.restored.restore.reader.catalog)
            self.loop.progress = progress
            self.loop.update(seed=self.settings.seed, params=self.settings.params)
        self.nan_check.suspects = order.suspects
        self.loop.update(skips=list(order.skips))
        return True

    @contextlib.contextmanager
    def taking_in(self, live: ObjectGraph) -> Iterator[None]:
        """Round the restore of objects that are new in the root."""
        check_savable(live, self.rank)
        with python_held():
            yield
        fold_seeds(live, self.rank)
        self._require_same_vocabularies(live)

    def _require_same_vocabularies(self, live: ObjectGraph) -> None:
        """The order of a Python set of strings differs from process to process."""
        found = {node: one for node, one in live.resources.items() if isinstance(one, Vocabulary)}
        if found and self.rank.layout.workers > 1:
            prints = gatherer(self.strategy, self.rank)([encode(one.read()["tokens"]).crc for one in found.values()])
            for node, same in zip(found, (prints == prints[0]).all(axis=0), strict=True):
                if not same:
                    raise DivergedError(
                        f"{live.label(node)} differs between the workers, so they would train other rows for one "
                        "token. Sort it, or adapt it on the same data"
                    )

    def note_rates(self, given: Rates, live: ObjectGraph) -> None:
        began_with, now = self.loop.progress.rates or {}, learning_rates(live)
        if not self.rank.number:
            warn_of_edits(given, began_with, now, "after run.track")
        in_force = {name: rate for name, rate in given.items() if now[name] == rate}
        self.loop.update(rates={**began_with, **in_force} or None)

    def track(self, objects: Mapping[str, Any]) -> None:
        objects = {
            name: savable_iterator(one) if is_distributed_iterator(one) else one for name, one in objects.items()
        }
        live = walk({**self.root, **objects})
        given = learning_rates(live, restored_too=False)
        with self.taking_in(live):
            elastic.warn_of_iterators(live, self.settings)
            self.tracked.update(objects)
            self.root.update(objects)
            if not self.ask_for_state(live):
                self.restored.take_in()
        self.note_rates(given, live)

    def average(self, totals: Sums) -> dict[str, float]:
        if self.loop.has_left:
            raise Leave
        means: Means = self.peers.ask(Average(totals))
        return means.values

    def meet(self) -> None:
        """Before collectives that the program asks for. A worker that stays away is then named, and not waited for."""
        self.average({})

    def with_mean_statistics(self, root: Any) -> contextlib.AbstractContextManager[None]:
        if self.rank.layout.replicas == 1:
            return contextlib.nullcontext()
        return statistics.averaged(walk(root), self.strategy, self.rank)

    def read(self, source: Source) -> Iterator[Batch]:
        """The batches of the loop, with those that it must skip."""
        progress, self.loop.has_batches = self.loop.progress, True
        return source.read(progress, self.loop.steps_left + sum(step > progress.step for step in progress.skips))

    def skipped(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Takes the batches that must not be trained on before the step under way."""
        step = self.loop.progress.step + 1
        for batch in itertools.islice(batches, self.loop.progress.skips.count(step)):
            if not self.rank.number:
                self.peers.send(Skipped(step, batch.describe()))
            yield batch

    def evaluating(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        for batch in batches:
            self.peers.tell(Evaluating)
            yield batch
