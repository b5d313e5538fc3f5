"""Pairing the nodes of a stored object graph with those of a live one, by structure."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from shardpoint.format.graph import ALL_SLOTS, OWNERS, Graph

Taken = Callable[[int, int], bool]


@dataclass
class Match:
    pairs: list[tuple[int, int]] = field(default_factory=list)  # stored and live; a live node's first pair counts
    conflicts: list[tuple[int, int, int, int]] = field(default_factory=list)  # optimizers, then the weights they train


def match(stored: Graph, live: Graph, start: int, is_taken: Taken, late: bool) -> Match:
    """Walks both graphs from the stored node `start` and the live root.

    `is_taken` says whether a stored node was paired before, with another object than that of a live node.
    `late` says that the program is already running, so that weights may have been used.
    """
    return _Matcher(stored, live, is_taken, late).run(start)


def never_stepped(stored: Graph, optimizer: int) -> bool:
    node = stored.nodes[optimizer]
    if not node.is_optimizer:
        return not node.slots
    listed = stored.nodes[node.children[ALL_SLOTS]].children.values()
    return not stored.owners(optimizer) and set(listed) <= set(node.children.values())


class _Matcher:
    def __init__(self, stored: Graph, live: Graph, is_taken: Taken, late: bool) -> None:
        self._stored, self._live, self._is_taken, self._late = stored, live, is_taken, late
        self._bound: dict[int, int] = {}
        self._paired: set[int] = set()
        self._queue: deque[tuple[int, int]] = deque()
        self._result = Match()

    def run(self, start: int) -> Match:
        self._pair(start, 0)
        optimizers = []
        while self._queue:
            ours, theirs = self._queue.popleft()
            node, other = self._stored.nodes[ours], self._live.nodes[theirs]
            positional = node.is_optimizer and other.is_optimizer
            if positional:
                optimizers.append((ours, theirs))
            for name, child in node.children.items():
                if name in other.children and not (positional and name in (OWNERS, ALL_SLOTS)):
                    self._pair(child, other.children[name])
        for ours, theirs in optimizers:
            self._pair_owners(ours, theirs)
            self._pair_unnamed_slots(ours, theirs)
        for ours, theirs in list(self._result.pairs):
            for (owner, name), slot in self._stored.nodes[ours].slots.items():
                found = self._live.nodes[theirs].slots.get((self._bound.get(owner, -1), name))
                if found is not None:
                    self._pair(slot, found)
        return self._result

    def _pair(self, ours: int, theirs: int) -> None:
        holds_values = bool(self._stored.nodes[ours].values)
        if ours in self._bound or (holds_values and self._is_taken(ours, theirs)):
            return
        self._bound[ours] = theirs
        self._paired.add(theirs)
        self._result.pairs.append((ours, theirs))
        self._queue.append((ours, theirs))

    def _pair_owners(self, ours: int, theirs: int) -> None:
        """Weights match through the model. An optimizer's list serves only for those that one side has nowhere else."""
        stored_owners = self._stored.owners(ours)
        unpaired = [
            (stored_owners[position], weight)
            for position, weight in self._live.owners(theirs).items()
            if position in stored_owners and self._bound.get(stored_owners[position]) != weight
        ]
        in_stored_model, in_live_model = (self._stored.below([0]), self._live.below([0])) if unpaired else ((), ())
        for owner, weight in unpaired:
            taken = owner in self._bound or weight in self._paired or self._is_taken(owner, weight)
            if taken or (owner in in_stored_model and weight in in_live_model):
                self._result.conflicts.append((ours, theirs, owner, weight))
                return
            if not (self._late and owner in in_stored_model):
                self._pair(owner, weight)

    def _pair_unnamed_slots(self, ours: int, theirs: int) -> None:
        """The list of all slots shifts with the optimizer's options, so it serves only for those with no other name."""
        stored_slots, live_slots = _unnamed(self._stored, ours), _unnamed(self._live, theirs)
        for slot, found in zip(stored_slots, live_slots, strict=False):
            self._pair(slot, found)


def _unnamed(graph: Graph, optimizer: int) -> list[int]:
    node = graph.nodes[optimizer]
    named = graph.below(child for name, child in node.links() if name != ALL_SLOTS and name not in node.extra)
    return [slot for slot in graph.nodes[node.children[ALL_SLOTS]].children.values() if slot not in named]
