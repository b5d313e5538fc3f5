"""Choosing the way in which each op of a step runs.

Any choice gives the step's own result, since a tensor is gathered, summed or cut wherever the next op needs another
layout. The choices here decide only what that costs.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from shardpoint.split import arithmetic, control, lengths
from shardpoint.split.inference import SHAPE_READERS
from shardpoint.split.layouts import ANY, PARTIAL, PRIVATE, WHOLE, Layout, Split, Way, whole_way
from shardpoint.split.lengths import Length
from shardpoint.split.program import LOOPS, PYTHON, Node, Program, Value

HEAVY = {*arithmetic.PRODUCTS, *arithmetic.CONVOLUTIONS, "CudnnRNN", "CudnnRNNV3", "ResourceGather", "OneHot"}
# The ops that are linear in one input, with its place.
_LINEAR = {
    **dict.fromkeys(("Reshape", "Transpose", "Squeeze", "ExpandDims", "Neg", "Sum", "Mean", "BiasAddGrad"), 0),
    **dict.fromkeys(("Slice", "StridedSlice", "Unpack", "SplitV", "ReverseV2", "RealDiv", "DivNoNan", "Cast"), 0),
    "Pad": 0,
    "Split": 1,
    "StridedSliceGrad": 4,
}


class StuckError(Exception):
    """A list of tensors would have to change its layout, which only a tensor can."""


@dataclass
class Plan:
    program: Program
    layouts: dict[Value, Layout]
    results: list[Layout] = field(default_factory=list)
    ways: dict[Node, Way] = field(default_factory=dict)

    def changes(self) -> list[tuple[Node | None, Value, Layout]]:
        """Gives each tensor that is needed in another layout than its own, with the op that needs it."""
        needs: list[tuple[Node | None, Value, Layout]] = [
            (node, *pair) for node, way in self.ways.items() for pair in zip(node.inputs, way.inputs, strict=True)
        ]
        needs += [(None, *pair) for pair in zip(self.program.outputs, self.results, strict=True)]
        return [(node, value, wanted) for node, value, wanted in needs if wanted not in (ANY, self.layouts[value])]

    def needs_peers(self, value: Value, wanted: Layout) -> bool:
        """Tells whether a replica needs the others to get a tensor in a layout."""
        if wanted in (ANY, self.layouts[value]):
            return False
        if not value.is_list and PRIVATE not in (wanted, self.layouts[value]):
            return self.layouts[value] is not WHOLE
        node, way = remaking(value, wanted)
        return any([self.needs_peers(*pair) for pair in zip(node.inputs, way.inputs, strict=True)])  # noqa: C419

    def is_local(self) -> bool:
        changes = [self.needs_peers(value, wanted) for _, value, wanted in self.changes()]
        return not any(changes) and not any(way.needs_peers for way in self.ways.values())


def remaking(value: Value, wanted: Layout) -> tuple[Node, Way]:
    """A list cannot be cut or gathered, but the op that made it can make it again in another layout."""
    node = value.node
    if node is None or node.rule is None or not value.is_list:
        raise StuckError
    way = node.rule.from_output(node.outputs.index(value), wanted) if isinstance(wanted, Split) else whole_way(node)
    if way is None or wanted not in way.outputs:
        raise StuckError
    return node, way


@dataclass(frozen=True)
class Planner:
    counts: Sequence[Length]  # the sizes of the batch's parts
    replicas: int
    is_compiled: bool = False
    splits_lists: bool = True
    is_inner: bool = False  # whether it plans a loop's body or a branch, in which replicas cannot meet

    def plan(self, program: Program, inputs: Sequence[Layout]) -> Plan:
        """Plans a step, whose results are whole."""
        try:
            plan = self.finish(self.forward(program, inputs), [WHOLE] * len(program.outputs))
            plan.is_local()
        except StuckError:
            assert self.splits_lists
            return Planner(self.counts, self.replicas, self.is_compiled, splits_lists=False).plan(program, inputs)
        return plan

    def forward(self, program: Program, inputs: Sequence[Layout]) -> Plan:
        """Lets each op follow the layouts of its inputs."""
        plan = Plan(program, dict(zip(program.inputs, inputs, strict=True)))
        for node in program.nodes:
            plan.ways[node] = way = self._choose(node, [plan.layouts[value] for value in node.inputs])
            plan.layouts.update(zip(node.outputs, way.outputs, strict=True))
        return plan

    def finish(self, plan: Plan, results: Sequence[Layout]) -> Plan:
        """Splits each op that would make a whole tensor of which every reader takes only the replica's rows."""
        plan.results = list(results)
        wanted: dict[Value, set[Layout]] = defaultdict(set)
        for value, layout in zip(plan.program.outputs, results, strict=True):
            wanted[value].add(layout)
        for node in reversed(plan.program.nodes):
            needs = [wanted[value] - {ANY} for value in node.outputs]
            if self._may_split(node) and all(layout is WHOLE for layout in plan.ways[node].outputs):
                splits = [(n, one) for n, of_one in enumerate(needs) for one in of_one if isinstance(one, Split)]
                way = node.rule.from_output(*splits[0]) if splits else None
                if way and all(of_one <= {made} for of_one, made in zip(needs, way.outputs, strict=True)):
                    plan.ways[node] = way
                    plan.layouts.update(zip(node.outputs, way.outputs, strict=True))
            for value, layout in zip(node.inputs, plan.ways[node].inputs, strict=True):
                wanted[value].add(layout)
        return plan

    def _may_split(self, node: Node) -> bool:
        if not node.rule or node.special or (self.is_compiled and node.type in arithmetic.PHILOX):
            return False  # XLA draws its numbers in another way
        return self.splits_lists or not ("Cudnn" in node.type or any(v.is_list for v in (*node.inputs, *node.outputs)))

    def _choose(self, node: Node, given: list[Layout]) -> Way:
        if node.special:
            return node.special.way(given)  # type: ignore[no-any-return]
        if node.type in SHAPE_READERS or (node.type in ("ZerosLike", "OnesLike") and given == [PARTIAL]):
            return Way([ANY] * len(given), [WHOLE] * len(node.outputs))
        if not node.is_ordered or not (way := _with_effects(node)):
            way = self._with_inner(node, given) if node.inner else self._as_partial(node, given)
        return way or self._as_split(node, given) or whole_way(node)

    def _with_inner(self, node: Node, given: list[Layout]) -> Way | None:
        if not self.splits_lists or not self.counts:
            return None
        inner = Planner(self.counts, self.replicas, self.is_compiled, is_inner=True)
        try:
            found = (inner._loop if node.type in LOOPS else inner._branches)(node, given)
            is_local = found and all(plan.is_local() for plan in found[2])
        except StuckError:
            return None
        if not found or not is_local or all(one is WHOLE for plan in found[2] for one in plan.layouts.values()):
            return None
        make = control.loop if node.type in LOOPS else control.branches
        return Way(found[0], found[1], make=functools.partial(make, found[2]))

    def _loop(self, node: Node, given: list[Layout]) -> tuple[list[Layout], list[Layout], list[Plan]] | None:
        """A variable of the loop that begins whole takes the layout that the body gives it."""
        (condition, body), layouts = node.inner, [WHOLE if one is PARTIAL else one for one in given]
        while True:
            plan = self.forward(body, layouts)
            made = [plan.layouts[value] for value in body.outputs]
            following = [after if before is WHOLE else before for before, after in zip(layouts, made, strict=True)]
            if following == layouts:
                break
            layouts = following
        if not all(map(_can_take, node.inputs, layouts)) or not all(map(_can_take, body.outputs, layouts)):
            return None
        return layouts, layouts, [self.finish(self.forward(condition, layouts), [WHOLE]), self.finish(plan, layouts)]

    def _branches(self, node: Node, given: list[Layout]) -> tuple[list[Layout], list[Layout], list[Plan]] | None:
        layouts = [WHOLE, *(WHOLE if one is PARTIAL else one for one in given[1:])]
        plans = [self.forward(branch, layouts[1:]) for branch in node.inner]
        made = ([plan.layouts[value] for value in plan.program.outputs] for plan in plans)
        results = [b if a is WHOLE else a for a, b in zip(*made, strict=True)]
        if len(results) != len(node.outputs) or not all(all(map(_can_take, b.outputs, results)) for b in node.inner):
            return None
        return layouts, results, [self.finish(plan, results) for plan in plans]

    def _as_partial(self, node: Node, given: list[Layout]) -> Way | None:
        """A sum over the replicas is put off while it can be, so that it joins the sum of the gradients."""
        places = [place for place, layout in enumerate(given) if layout is PARTIAL]
        if not places or not all(layout in (PARTIAL, WHOLE) for layout in given):
            return None
        source, result = node.inputs[places[0]], node.outputs[0] if node.outputs else None
        if result is None or not (source.dtype.is_floating and result.dtype.is_floating):
            return None
        if node.type in ("AddN", "AddV2", "Sub", "Pack", "ConcatV2"):
            terms = [value.dtype.is_floating for value in node.inputs]
            is_worth_it = node.type == "AddN" or self.is_inner or len(places) == sum(terms)
            return Way([PARTIAL if is_term else WHOLE for is_term in terms], [PARTIAL]) if is_worth_it else None
        if node.type in ("Mul", *arithmetic.PRODUCTS):
            most = _elements(source) / (1 if node.type == "Mul" else 2)
            is_linear = len(places) == 1 and (self.is_inner or _elements(result) <= most)
        else:
            is_linear = places == [_LINEAR.get(node.type)] and result.dtype.size >= source.dtype.size
        return Way(given, [PARTIAL] * len(node.outputs)) if is_linear else None

    def _as_split(self, node: Node, given: list[Layout]) -> Way | None:
        if not self._may_split(node):
            return None
        splits = [(place, layout) for place, layout in enumerate(given) if isinstance(layout, Split)]
        if not splits and node.type in HEAVY:
            splits = [(n, one) for n, value in enumerate(node.inputs) if value.is_data for one in self._splits(value)]
        ways: list[Way] = [way for place, split in splits if (way := node.rule.from_input(place, split))]

        def gathered(way: Way) -> int:
            triples = zip(node.inputs, given, way.inputs, strict=True)
            return sum(_elements(value) for value, has, wanted in triples if isinstance(has, Split) and has != wanted)

        return min(ways, key=gathered, default=None)

    def _splits(self, value: Value) -> list[Split]:
        """Gives the ways to split a whole tensor by its first axis."""
        length = value.sizes[0] if value.sizes and self.counts else None
        own = [length] if isinstance(length, int) and length >= self.replicas else []
        return [split for count in (*self.counts, *own) if (split := Split(0, count)).fits(length)]


def _with_effects(node: Node) -> Way | None:
    """Python, and a random op without a seed, may give each worker another result. The first replica's then counts."""
    every = node.with_inner()
    if any(one.type in PYTHON or _has_no_seed(one) for one in every):
        outputs = [PARTIAL if value.is_number else WHOLE for value in node.outputs]
        return Way([WHOLE] * len(node.inputs), outputs, make=control.of_first_replica, needs_peers=True)
    if any(value.is_shared for value in node.inputs) and node.type != "LookupTableFindV2":
        return whole_way(node)._replace(make=control.once_in_worker, needs_peers=True)
    return None


def _has_no_seed(node: Node) -> bool:
    return (
        node.is_ordered
        and "seed2" in node.op.node_def.attr
        and not (node.attr("seed") or node.attr("seed2"))
        and ("Cudnn" not in node.type)
    )


def _can_take(value: Value, layout: Layout) -> bool:
    if isinstance(layout, Split) and not value.is_list:
        return value.sizes is not None and layout.axis < len(value.sizes) and layout.fits(value.sizes[layout.axis])
    return layout is not PARTIAL or value.is_number


def _elements(value: Value) -> int:
    """Gives a rough count, in which a length that is not known is 32."""
    known = (lengths.unknown() if size is None else size for size in value.sizes or ())
    return math.prod(n if isinstance(n, int) else n.factor * 32 ** len(n.names) for n in known)
