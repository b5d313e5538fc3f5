"""How a program's objects stand to a checkpoint: what matches, what is missing, and what does not fit."""

import functools
import weakref
from collections.abc import Collection
from dataclasses import dataclass, field

import keras
import tensorflow as tf

from shardpoint.adapters import keras_objects, private
from shardpoint.errors import MismatchError
from shardpoint.format.graph import SAVE_COUNTER
from shardpoint.objects.resources import is_dispensable
from shardpoint.objects.walk import ObjectGraph
from shardpoint.plan.matching import Match, never_stepped
from shardpoint.plan.rules import Rules, resolve
from shardpoint.restoring import false_matches
from shardpoint.restoring.growth import Growth
from shardpoint.restoring.loading import Loader, LoadTask
from shardpoint.restoring.matchers import matcher_for
from shardpoint.runs.reader import CheckpointReader

_SHOWN = 8
_NOT_SAVED = (
    "\nTensorFlow does not save the layers that a Keras 3 model holds in a list or a dict. If it saved their weights "
    "with an optimizer, build that before you restore. To keep their present values, pass partial=True."
)


def listing(lines: list[str]) -> str:
    more = f"\n  and {len(lines) - _SHOWN} more" if len(lines) > _SHOWN else ""
    return "".join(f"\n  {line}" for line in lines[:_SHOWN]) + more


@dataclass
class MatchResult:
    live: ObjectGraph
    match: Match
    start: int | None  # the stored node that the walk's first object stands for
    within: str  # that object's path
    tasks: dict[int, tuple[int, LoadTask]] = field(default_factory=dict)  # by live node, with the stored one
    missing: list[int] = field(default_factory=list)  # live nodes that need a stored value, and have none
    excused: list[int] = field(default_factory=list)  # those that have none, and need none
    omitted: set[int] = field(default_factory=set)  # the live nodes that TensorFlow would not have saved, if it did

    def label(self, node: int) -> str:
        return self.live.label(node, self.within)


class Ledger:
    """Holds what one restore has matched and loaded so far. It keeps none of the program's objects alive."""

    def __init__(
        self, live: ObjectGraph, reader: CheckpointReader, loader: Loader, rules: Rules, afresh: Collection[str]
    ) -> None:
        self.uid = private.next_uid()
        self.matcher = matcher_for(reader, live, rules)
        self.graph = self.matcher.graph
        self.loaded: set[int] = set()  # stored nodes
        self.consumed: set[int] = set()  # those, and the ones whose variable another value reached first
        self.bound: dict[int, weakref.ref[private.Trackable]] = {}
        self._reader, self._loader, self._afresh = reader, loader, afresh
        self._is_renamed = bool(rules.rename)
        self.growth = Growth(self.graph, reader, loader) if rules.grow else None
        self._stored_names = functools.cache(functools.partial(false_matches.names_in, self.graph, reader.catalog))
        self._excused: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
        self._counter = self.graph.nodes[0].children.get(SAVE_COUNTER)

    def name(self, stored: int) -> str:
        key = next(iter(self.graph.nodes[stored].values.values()), "")
        known = self._reader.catalog.name(key)
        return known if known != key else self.matcher.path(stored) or key

    def stored_values(self) -> list[int]:
        left_out = self.graph.own_state() | {self._counter}
        return [number for number, node in enumerate(self.graph.nodes) if node.values and number not in left_out]

    def partner(self, stored: int) -> private.Trackable:
        return self.bound[stored]() if stored in self.bound else None

    def matched_anything(self) -> bool:
        return bool(self.bound.keys() - {0, self._counter})

    def excuse(self, live: ObjectGraph, nodes: Collection[int]) -> None:
        """These need no stored value, nor does what they go on to make."""
        things = (live.objects[node] for node in nodes)
        self._excused.update(
            {id(thing): thing for thing in things if isinstance(thing, (private.Trackable, *keras_objects.UNTRACKABLE))}
        )

    def is_excused(self, thing: object) -> bool:
        return id(thing) in self._excused

    def is_done(self, matched: MatchResult, node: int) -> bool:
        if private.restored_at(matched.live.objects[node]) >= self.uid:
            return True
        return not self.matcher.by_name and node in matched.tasks and matched.tasks[node][0] in self.loaded

    def compare(self, live: ObjectGraph, start: int | None, is_deferred: bool, within: str = "") -> MatchResult:

        def is_taken(stored: int, node: int) -> bool:
            return stored in self.bound and self.bound[stored]() is not live.objects[node]

        matched = MatchResult(live, self.matcher.pair(live, start, is_taken, is_deferred), start, within)
        for stored, node in matched.match.pairs:
            if node in live.resources and node not in matched.tasks and stored in self.matcher.wanted:
                task = self.matcher.task(stored, live, node)
                if task:
                    matched.tasks[node] = stored, task
        kept = self.growth.adjust(live, matched.match.pairs, matched.tasks, matched.label) if self.growth else []
        self.consumed |= {stored for stored, node in matched.match.pairs if node in kept}
        for node in live.graph.below(node for path in self._afresh for node in resolve(live.graph, path)):
            if node in matched.tasks and self._loader.is_bound_to_layout(matched.tasks[node][1]):
                self.excuse(live, [node])
                del matched.tasks[node]
        if self._reader.is_foreign:
            matched.omitted = self._omitted(live)
        matched.omitted |= {n for n in live.resources.keys() - matched.tasks.keys() if is_dispensable(live.objects[n])}
        matched.omitted |= {*live.graph.own_state(), *kept} - matched.tasks.keys()
        unmatched = live.resources.keys() - matched.tasks.keys() - {live.graph.nodes[0].children.get(SAVE_COUNTER)}
        if unmatched:
            expected = self.matcher.expected(live) if start == 0 else unmatched
            needed = expected - matched.omitted - self._new_slots(matched, is_deferred)
            for node in sorted(unmatched):
                is_needed = node in needed and not self.is_excused(live.objects[node])
                (matched.missing if is_needed else matched.excused).append(node)
        return matched

    def _omitted(self, live: ObjectGraph) -> set[int]:
        """Of what TensorFlow does not save, all may start afresh but a layer's weights. Safetensors have only those."""
        seen = set() if self._reader.catalog.safetensors else live.graph.seen_by_tensorflow()
        hidden, variables = set(range(len(live.objects))) - seen, live.variables()
        kinds = (keras.metrics.Metric, keras.random.SeedGenerator, tf.random.Generator)
        afresh = live.graph.below(node for node, thing in enumerate(live.objects) if isinstance(thing, kinds))
        return hidden & (afresh | live.graph.below_optimizers() | (live.resources.keys() - variables.keys()))

    def _new_slots(self, matched: MatchResult, is_deferred: bool) -> set[int]:
        live, slots = matched.live, set()
        for stored, node in matched.match.pairs:
            optimizer = live.graph.nodes[node]
            if (optimizer.is_optimizer or optimizer.slots) and never_stepped(self.graph, stored):
                counter = optimizer.children.get("_iterations")
                if is_deferred or counter is None or not live.objects[counter].numpy():
                    slots |= {
                        n for n in live.graph.below([node]) if is_deferred or private.restored_at(live.objects[n]) < 0
                    }
        return slots

    def check(self, matched: MatchResult, strict: bool) -> None:
        problems = []
        for optimizer, node, owner, weight in matched.match.conflicts:
            if self.graph.below([optimizer]) & self.matcher.wanted:
                problems.append(
                    f"{matched.label(node)} has slots for {matched.label(weight)} where the stored ones are for "
                    f"{self.name(owner)}. Train the same weights in the same order, or leave the optimizer out"
                )
        misfits = {}
        for node, (_, task) in matched.tasks.items():
            if self.is_done(matched, node):
                continue
            if self._loader.is_bound_to_layout(task):
                problems.append(
                    f"{matched.label(node)} is each worker's own, and was saved by another number of workers. Resume "
                    f"on that number, or start it afresh with recovery.afresh_on_resize: [{matched.label(node)}]"
                )
            elif problem := self._loader.problem(task):
                misfits[node] = problem
        if not misfits:
            problems += self._false_matches(matched)
        if strict:
            misfits.update(dict.fromkeys(matched.missing, "has no stored value"))
        if problems or misfits:
            slots = matched.live.graph.below_optimizers()
            problems += [f"{matched.label(node)} {misfits[node]}" for node in sorted(misfits, key=slots.__contains__)]
            raise self.mismatch(matched, problems)

    def _false_matches(self, matched: MatchResult) -> list[str]:
        live, catalog, label = matched.live, self._reader.catalog, matched.label
        due = {node: task for node, task in matched.tasks.items() if not self.is_done(matched, node)}
        found = list(false_matches.stale_preprocessing(live, due, self._loader, label))
        if due and not self.matcher.by_name:
            wanted = [pair for pair in matched.match.pairs if pair[0] in self.matcher.wanted]
            found += false_matches.newly_tied(wanted, due, self.graph, catalog, label)
        if due and self.matcher.by_place and not self._is_renamed:
            found += false_matches.swapped_layers(live, matched.tasks, self._stored_names, label)
        if due and catalog.safetensors:
            found += false_matches.other_tokens_than_exported(live, due, catalog, label)
        return found

    def mismatch(self, matched: MatchResult, problems: list[str]) -> MismatchError:
        used = self.consumed | {stored for stored, _ in matched.tasks.values()}
        unused = [self.name(node) for node in self.stored_values() if node not in used]
        seen = set() if matched.start is None else matched.live.graph.seen_by_tensorflow()
        return MismatchError(
            f"the program does not fit {self._reader.files.url}:{listing(problems)}"
            + (f"\nStored, and not matched:{listing(unused)}" if unused and matched.missing else "")
            + _NOT_SAVED
            * (self._reader.is_foreign and not self.matcher.by_name and not seen.issuperset(matched.missing))
            + ("" if self.loaded else "\nNo variable was changed.")
        )

    def refuse_no_match(self, matched: MatchResult) -> None:
        """Even a partial restore means to restore something."""
        values = self.matcher.wanted - {self._counter}
        reached = self.graph.below(stored for stored, _ in matched.match.pairs if stored)
        may_grow = keras_objects.build_method(matched.live.objects[0]) or (
            self.matcher.by_name and any(map(keras_objects.build_method, matched.live.objects))
        )
        has_reached = any(self.graph.nodes[node].values for node in reached - {self._counter})
        if values and matched.missing and not has_reached and not may_grow:
            raise self.mismatch(
                matched, [f"nothing matches, such as {matched.label(node)}" for node in matched.missing]
            )

    def record(self, matched: MatchResult, loaded: Collection[int]) -> None:
        live = matched.live
        for node in loaded:
            private.mark_restored(live.objects[node], self.uid)
            self.loaded.add(matched.tasks[node][0])
        for stored, node in matched.match.pairs:
            if isinstance(live.objects[node], private.Trackable) and self.partner(stored) is None:
                self.bound[stored] = weakref.ref(live.objects[node])
            if node in matched.tasks:
                self.consumed.add(stored)
        self.excuse(live, matched.omitted)
