"""A worker's entry into an attempt, and the checks that workers which did not start together are alike.

No check changes anything to make them so. If one fails, all workers are restarted before any step has counted.
"""

import contextlib
import json
from collections.abc import Hashable

from shardpoint.adapters import cluster, private
from shardpoint.group.workers import Group
from shardpoint.loop.restoring import Restored, Roots, fingerprints
from shardpoint.loop.seeds import GlobalStreams
from shardpoint.loop.variables import StrategyVariables
from shardpoint.loop.writes import Writes
from shardpoint.objects.walk import ObjectGraph, walk
from shardpoint.protocol.messages import Standing
from shardpoint.protocol.worker import Peers, Process


class Joining:
    """A process has one, for all its attempts.

    Attributes:
        is_survivor: Whether it has stayed from the attempt before, until its first step in this one.
        has_survivors: Whether any worker has, for as long.
        layout: It changes when traces for the replicas are no longer of use.
        loop_obstacle: Why the loop that is under way cannot go on in place, or empty text.
    """

    def __init__(
        self,
        process: Process,
        group: Group,
        roots: Roots,
        streams: GlobalStreams,
        writes: Writes,
        variables: StrategyVariables,
    ) -> None:
        self._process, self._group, self._roots = process, group, roots
        self._streams, self._writes, self._variables = streams, writes, variables
        self._apart = contextlib.ExitStack()
        self.is_survivor = self.has_survivors = self.has_stepped = self._is_connected = False
        self._streams_were_alike = False
        self._after_track: dict[str, list[int]] = {}
        self.layout: Hashable = (group.rank.number, group.rank.layout, ())
        self.loop_obstacle = ""
        if process.is_standby:
            self._stay_apart()

    def _stay_apart(self) -> None:
        if not self._group.is_apart:
            self._group.is_apart = True
            self._apart.enter_context(private.without_broadcast(self._group.strategy))

    def close(self) -> None:
        self._apart.close()

    def begin_attempt(self, peers: Peers) -> None:
        self._peers = peers
        survivors, self._is_connected, self.has_stepped = peers.settings.survivors, False, False
        self.is_survivor, self.has_survivors = peers.rank in survivors, bool(survivors)
        if not peers.settings.is_together:
            self._stay_apart()

    def connect(self) -> None:
        """Every worker must call it before its first collective, where none of its ops is running."""
        if not self._is_connected:
            self._is_connected, rank, before = True, self._group.rank, self.layout
            with self._group.ties.running(is_ours=True):
                self.layout = (rank.number, rank.layout, self._process.connect())
            if self._group.is_apart:
                cluster.forget_traces(all_of_them=self.layout != before)

    def require(self, holds: object, reason: str) -> None:
        if not holds:
            self._process.give_up(reason)

    def after_track(self) -> None:
        if self.has_survivors and not self.is_survivor:
            self._after_track = fingerprints(walk(self._roots.tracked))

    def require_as_restored(self) -> None:
        """A newcomer does the code after run.track again, which the survivors did before all their steps."""
        before, self._after_track = self._after_track, {}
        now = fingerprints(walk(self._roots.tracked)) if before else {}
        changed = [name for name in now if before.get(name, now[name]) != now[name]]
        self.require(not changed, f"the function changes {min(changed, default='')} after run.track has restored it")

    def begin_loop(self, step: int, is_over: bool) -> None:
        if self.has_survivors:
            self.require(step and not is_over, "the state to go on from is not within the loop")
        if self.is_survivor:
            self._streams.rewind()

    def before_first_step(self) -> None:
        """Python's and NumPy's streams must stay equal on all workers, if they were."""
        ties = self._group.ties
        if not ties.has_looped or self.has_survivors:
            with ties.running(is_ours=True):
                prints, were_alike = self._group.gather([self._streams.first_print, self._streams_were_alike]).T
            self._streams_were_alike = len(set(prints)) == 1
            reason = "the newcomers have drawn other random numbers before the loop than the survivors"
            self.require(self._streams_were_alike or not were_alike.any(), reason)
        ties.has_looped = True

    def after_first_step(self, live: ObjectGraph | None, restored: Restored) -> None:
        """A loop that has no step to do calls it too."""
        if self.has_survivors and restored.restore and (untaken := restored.restore.untaken()):
            self._process.give_up(f"a newcomer's first step does not make {untaken[0]}")
        if self._group.is_apart:
            self._require_same_untracked(
                live or walk(self._roots.everything), min(self._peers.settings.survivors, default=0)
            )
        self._apart.close()
        self._group.is_apart = self.is_survivor = self.has_survivors = False
        self._variables.note_first_step()
        self.has_stepped = True
        self.tell_standing()

    def tell_standing(self) -> None:
        if self.has_stepped:
            self._peers.send(self.standing())

    def _require_same_untracked(self, live: ObjectGraph, leader: int) -> None:
        """Nobody has sent these variables worker 0's first value."""
        own = self._variables.untracked_prints(live) if self._group.rank.layout.workers > 1 else {}
        of_all = [set(json.loads(one)) for one in self._group.gather_bytes(json.dumps([*own]).encode())]
        odd = own.keys() - of_all[leader]
        name = own[min(odd)] if odd else "a variable"
        self.require(all(one <= of_all[leader] for one in of_all), f"{name} is not tracked, and differs by worker")

    def end_loop(self) -> None:
        """Nothing goes back from here on, so a failure restarts all workers."""
        self.loop_obstacle = "the loop has ended"
        self.tell_standing()

    def standing(self) -> Standing:
        obstacle = self._group.ties.obstacle or self.loop_obstacle
        if not obstacle and (name := self._writes.unsaved):
            obstacle = f"the loop has changed {name}, which is not saved"
        elif not obstacle and (name := self._variables.made_late()):
            obstacle = f"the variable {name} was made after the first step"
        return self._group.ties.standing(self._group.rank, obstacle)
