"""One restore of one checkpoint: it loads what exists, and waits for what the program has yet to make."""

import contextlib
import functools
import logging
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Iterator

import keras
import tensorflow as tf

from shardpoint.adapters import keras_objects, keras_preprocessing, private
from shardpoint.adapters.patches import Patch
from shardpoint.format.graph import UNBUILT, VARIABLE_VALUE
from shardpoint.format.placement import Placement
from shardpoint.group.rank import Rank
from shardpoint.objects.resources import placement_of
from shardpoint.objects.walk import ObjectGraph, walk, walk_from
from shardpoint.plan.rules import Rules
from shardpoint.restoring import deferred
from shardpoint.restoring.exchange import Exchange
from shardpoint.restoring.later_slots import expected_placements
from shardpoint.restoring.ledger import Ledger, MatchResult, listing
from shardpoint.restoring.loading import Loader
from shardpoint.runs.reader import CheckpointReader

logger = logging.getLogger("shardpoint")


@contextlib.contextmanager
def _eagerly() -> Iterator[None]:
    """Hooks run wherever a variable is made: in a trace, on a replica's device."""
    with tf.init_scope(), tf.device(private.HOST):
        yield


class Restore:
    def __init__(
        self,
        root: object,
        live: ObjectGraph,
        reader: CheckpointReader,
        rank: Rank,
        rules: Rules,
        afresh: Collection[str] = (),
        loader: Loader | None = None,
    ) -> None:
        """Checks that the two fit, and changes nothing."""
        self.reader, self.rules, self.rank = reader, rules, rank
        self.strict = not rules.partial
        self.cancelled = False
        self.loader = loader or Loader(reader, rank, rules.grow)
        self.ledger = Ledger(live, reader, self.loader, rules, afresh)
        self.uid = self.ledger.uid
        nodes = enumerate(self.ledger.graph.nodes)
        self._slots = [(number, *key, slot) for number, node in nodes for key, slot in node.slots.items()]
        matched = self.ledger.compare(live, 0, is_deferred=False)
        self.ledger.check(matched, self.strict)
        self.ledger.refuse_no_match(matched)
        self._first = [(matched, root)]
        self._outdated: set[int] = set()  # stored nodes. See `leave_as_made`

    def load(self, hold_the_rest: bool = False, exchange: Exchange | None = None) -> None:
        """Assigns each value as it is read. After damage, the variables hold a part of the checkpoint."""
        matched, root = self._first.pop()
        with _eagerly():
            self._load(matched, exchange, in_place=self.strict)
            if hold_the_rest:
                self._hold_the_rest(matched, exchange)
            self._wait_for_more(matched, root)

    def load_before_fallback(self, replaceable: Callable[[], Container[str]], overwritten: dict[str, object]) -> None:
        """Verifies everything before it assigns anything, so that damage leaves no trace.

        A large state has no room for that. There, the variables with `replaceable` keys, which an older checkpoint
        would overwrite again, are assigned as they are read. Those are added to `overwritten`, by their labels.
        """
        matched, root = self._first.pop()
        tasks = {node: matched.tasks[node][1] for node in self._due(matched)}
        with _eagerly():
            if self.loader.is_large(tasks.values()):
                keys, variables = replaceable(), matched.live.variables()
                early = [node for node, task in tasks.items() if node in variables and task.key in keys]
                overwritten |= {matched.label(node): matched.live.objects[node] for node in early}
                self.loader.load([tasks[node] for node in early], in_place=self.strict)
                self.ledger.record(matched, early)
            self._hold_the_rest(matched, None)
            self._load(matched)
            self._wait_for_more(matched, root)

    def _hold_the_rest(self, matched: MatchResult, exchange: Exchange | None) -> None:
        expected = expected_placements(self.ledger.graph, self.reader.catalog, matched, self.rank.layout.workers)
        self.loader.hold_the_rest(exchange, expected)

    def extend(self, root: object) -> None:
        """Takes in objects that were added to the root."""
        with _eagerly():
            self._advance(self.ledger.compare(walk(root), 0, is_deferred=False), self.strict, root)

    def supersedes(self, older: "Restore") -> bool:
        plain = not (self.rules.selective or older.rules.selective)
        return older is self or (plain and self.reader.tensors.keys() >= older.reader.tensors.keys())

    def settle(self, root: object, complete: bool, lossless: bool = False) -> ObjectGraph:
        """Makes sure that the first save loses nothing that is still waiting. Variables made after it are new.

        With `complete`, every variable must have been restored by now; with `lossless`, every stored value must have
        been taken. Gives the objects as they now are.
        """
        ledger = self.ledger
        matched = ledger.compare(walk(root), 0, is_deferred=True)
        variables = matched.live.variables()
        holders = [(stored, node) for stored, node in matched.match.pairs if node not in variables]
        has_built = False
        for stored, node in holders:
            optimizer = private.unwrapped(matched.live.objects[node])
            weights = [ledger.partner(owner) for owner in ledger.graph.owners(stored).values()]
            if weights and all(w is not None for w in weights) and keras_objects.build_method(optimizer):
                keras_objects.build_optimizer(optimizer, weights)
                has_built = True
        problems, own_state = [], matched.live.graph.own_state()  # a part of which is restored apart
        for stored, node in holders if self.strict else ():
            thing = private.unwrapped(matched.live.objects[node])
            empty = keras_objects.is_optimizer(thing) or (keras_objects.is_layer(thing) and not thing.weights)
            if empty and keras_objects.build_method(thing) and ledger.graph.below([stored]) & self._waiting():
                problems.append(f"{matched.label(node)} is not built yet, so a save would drop its stored values")
        if complete and self.strict:
            problems += [f"{matched.label(node)} has no stored value" for node in matched.missing]
        if self.strict:
            problems += [
                f"{matched.label(node)} never got its stored value. Make it before the restore, and of the same shape"
                for node in matched.tasks
                if not (ledger.is_done(matched, node) or node in own_state)
            ]
        unused = self.untaken() if self.strict else []
        if unused and lossless and not problems:
            problems = [
                f"{name} is not made yet, so a save would drop its stored value. Make it before the loop, or call "
                "expect_partial() on what run.track returns"
                for name in unused
            ]
        if problems:
            raise ledger.mismatch(matched, problems)
        if unused:
            logger.warning(
                "nothing took these stored values, and new checkpoints will not have them:%s", listing(unused)
            )
        self.strict = False
        return walk(root) if has_built else matched.live

    def untaken(self) -> list[str]:
        return [self.ledger.name(node) for node in sorted(self._waiting() & set(self.ledger.stored_values()))]

    def leave_as_made(self, root: object, things: Iterable[object]) -> None:
        """The variables that these objects have yet to make keep their first values, and not the stored ones."""
        if self.untaken():
            matched, ids = self.ledger.compare(walk(root), 0, is_deferred=True), set(map(id, things))
            owners = (stored for stored, node in matched.match.pairs if id(matched.live.objects[node]) in ids)
            self._outdated |= self.ledger.graph.below(owners) & self._waiting()

    def _waiting(self) -> set[int]:
        return self.ledger.matcher.wanted - self.ledger.consumed

    def _advance(self, matched: MatchResult, strict: bool, root: object) -> None:
        self.ledger.check(matched, strict)
        self._load(matched)
        self._wait_for_more(matched, root)

    def _due(self, matched: MatchResult) -> list[int]:
        objects = matched.live.objects
        return [
            n for n in matched.tasks if not (self.ledger.is_done(matched, n) or keras_objects.is_unborn(objects[n]))
        ]

    def _load(self, matched: MatchResult, exchange: Exchange | None = None, in_place: bool = False) -> None:
        due = self._due(matched)
        tasks = (matched.tasks[node] for node in due)
        self.loader.load([task for stored, task in tasks if stored not in self._outdated], exchange, in_place)
        self.ledger.record(matched, due)
        for thing in matched.live.objects:
            if keras_preprocessing.derives_constants(type(thing)):
                keras_preprocessing.derive_constants(thing)

    def _wait_for_more(self, matched: MatchResult, root: object) -> None:
        """Leaves a hook wherever a variable may yet appear. `root` is what the walk of `matched` began at."""
        live, graph = matched.live, self.ledger.graph
        firsts = {node: stored for stored, node in reversed(matched.match.pairs)}

        def arrival(stored: int | None, node: int, name: str = "") -> Callable[[object, bool], None]:
            return functools.partial(
                self._arrived, stored, "/".join(filter(None, [matched.within, live.paths[node], name]))
            )

        # TensorFlow knows the layers of a Sequential only by what that makes of them, once it is built.
        unbuilt = (n for n, one in enumerate(live.objects) if isinstance(one, keras.Sequential) and not one.built)
        in_sequence = live.graph.below(live.graph.nodes[node].children.get("layers", node) for node in unbuilt)
        optimizers = []
        for node, wrapper in enumerate(live.objects):
            thing = private.unwrapped(wrapper)
            method = keras_objects.build_method(thing)
            if method and keras_objects.is_optimizer(thing):
                optimizers.append(node)
                deferred.after_call(
                    thing, method, self, functools.partial(self._optimizer_built, root, matched.start, matched.within)
                )
                self._carry_loss_scale(thing, firsts.get(node))
            elif method and (node in firsts or node not in in_sequence):
                deferred.after_call(thing, method, self, arrival(firsts.get(node), node))
            elif node in matched.tasks and keras_objects.is_unborn(thing):
                derived = [
                    weakref.ref(layer) for layer in live.objects if keras_preprocessing.derives_constants(type(layer))
                ]
                stored, task = matched.tasks[node]
                born = functools.partial(self._born, stored, placement_of(task.resource), derived)
                deferred.after_call(thing, Patch.VARIABLE_MADE, self, born)
            if self.ledger.matcher.by_name and node not in live.resources and isinstance(thing, private.Trackable):
                deferred.on_child(thing, None, self, arrival(None, node))
        positional = live.graph.below(optimizers)  # their slots wait until all are made, and the owners can be checked
        for stored, node in matched.match.pairs:
            if isinstance(live.objects[node], private.Trackable) and node not in positional:
                for name, child in graph.nodes[stored].children.items():
                    if name not in live.graph.nodes[node].children and child in self._leads_to_values:
                        deferred.on_child(live.objects[node], name, self, arrival(child, node, name))
        self._make_slots()

    @functools.cached_property
    def _leads_to_values(self) -> set[int]:
        parents = defaultdict(list)
        for number, node in enumerate(self.ledger.graph.nodes):
            for child in (*node.children.values(), *node.slots.values()):
                parents[child].append(number)
        found, fresh = set(), self.ledger.matcher.wanted
        while fresh:
            found |= fresh
            fresh = {parent for child in fresh for parent in parents[child]} - found
        return found

    def _arrived(self, stored: int | None, within: str, thing: object, last: bool) -> None:
        ledger = self.ledger
        with _eagerly():
            live = walk_from(thing, {})
            was_unbuilt = stored is not None and UNBUILT in ledger.graph.nodes[stored].children
            matched = ledger.compare(live, stored, is_deferred=True, within=within)
            if was_unbuilt or ledger.is_excused(thing):
                ledger.excuse(live, range(len(live.objects)))
                matched.missing = []
            self._advance_deferred(matched, last, thing)

    def _optimizer_built(self, root: object, start: int | None, within: str, _: object, last: bool) -> None:
        with _eagerly():
            live = walk_from(root, {}) if within else walk(root)
            matched = self.ledger.compare(live, start, is_deferred=True, within=within)
            slots = live.graph.below_optimizers()
            matched.missing = [node for node in matched.missing if node in slots]
            self._advance_deferred(matched, last, root)

    def _advance_deferred(self, matched: MatchResult, last: bool, root: object) -> None:
        """Another restore may have a value where this one has none."""
        matched.missing = [node for node in matched.missing if private.restored_at(matched.live.objects[node]) < 0]
        self._advance(matched, self.strict and last and not self.rules.include, root)

    def _born(
        self,
        stored: int,
        placement: Placement,
        derived: list[weakref.ref[keras.Layer]],
        variable: keras.Variable,
        _: bool,
    ) -> None:
        with _eagerly():
            live = walk_from(variable, {})
            live.variables()[0].placement = placement
            task = self.ledger.matcher.task(stored, live, 0)
            if task and private.restored_at(variable) <= self.uid:
                if stored not in self._outdated:
                    self.loader.load([task])
                private.mark_restored(variable, self.uid)
                self.ledger.loaded.add(stored)
            for layer in filter(None, (reference() for reference in derived)):
                keras_preprocessing.derive_constants(layer)

    def _carry_loss_scale(self, optimizer: keras.Optimizer, stored: int | None) -> None:
        """Keras 3 scales the first loss before it builds the variable that holds the scale."""
        graph = self.ledger.graph
        scale = None if stored is None else graph.nodes[stored].children.get("dynamic_scale")
        if isinstance(optimizer, keras.optimizers.LossScaleOptimizer) and scale in self.ledger.matcher.wanted:
            optimizer.initial_scale = self.loader.scalar(graph.nodes[scale].values[VARIABLE_VALUE])

    def _make_slots(self) -> None:
        ledger = self.ledger
        ready = [slot for slot in self._slots if slot[0] in ledger.bound and slot[1] in ledger.bound]
        self._slots = [slot for slot in self._slots if slot[0] not in ledger.bound or slot[1] not in ledger.bound]
        for optimizer, owner, name, slot in ready:
            if slot in ledger.matcher.wanted and slot not in ledger.consumed and ledger.partner(owner) is not None:
                tensor = self.reader.tensors[ledger.graph.nodes[slot].values[VARIABLE_VALUE]]
                arrived = functools.partial(self._slot_made, slot)
                has_grown = ledger.growth and ledger.growth.rows_of_slot(slot)  # then it needs its own first values
                zeros = None if has_grown else functools.partial(tf.zeros, tensor.shape, tensor.dtype)
                position = private.Position(self.uid, arrived, zeros)
                private.make_slot(ledger.partner(optimizer), ledger.partner(owner), name, position)

    def _slot_made(self, stored: int, slot: tf.Variable) -> None:
        if not self.cancelled:
            if private.restored_at(slot) == self.uid:  # TensorFlow took the zeros that it was made with for its value
                private.mark_restored(slot, -1)
            self._arrived(stored, self.ledger.matcher.path(stored), slot, last=True)
