"""Saying what a plan could not split, and what that costs."""

import math
from collections.abc import Mapping

from shardpoint.split.layouts import WHOLE, Split
from shardpoint.split.lengths import Length, Number, Symbolic
from shardpoint.split.planning import HEAVY, Plan
from shardpoint.split.program import Node, Value

_NAMED = 3


def unsplit(plan: Plan, totals: Mapping[Length, int]) -> str | None:
    """Gives None if each replica computes only its own examples. `totals` has the value of each count."""
    sizes = {count.names[0]: total for count, total in totals.items() if isinstance(count, Symbolic)}

    def length(size: Number) -> int:
        return (
            size.factor * math.prod(sizes.get(name, 1) for name in size.names)
            if isinstance(size, Symbolic)
            else size or 1
        )

    def elements(value: Value) -> int:
        return math.prod(map(length, value.sizes or ()))

    def work(node: Node) -> float:
        """For a product of matrices this is the number of multiplications. A loop counts as one pass."""
        heavy = (one for one in node.with_inner() if one.type in HEAVY and any(v.is_data for v in one.inputs))
        return sum(math.sqrt(math.prod(map(elements, (*one.inputs, *one.outputs[:1])))) for one in heavy)

    gathered = {value: node for node, value, _ in reversed(plan.changes()) if isinstance(plan.layouts[value], Split)}
    is_whole = {
        node: all(one is WHOLE for one in (*way.inputs, *way.outputs)) and not way.make
        for node, way in plan.ways.items()
    }
    repeated = {node: cost for node, whole in is_whole.items() if whole and (cost := work(node))}
    if not gathered and not repeated:
        return None
    causes = [gathered[value] for value in sorted(gathered, key=elements, reverse=True)]
    names = list(dict.fromkeys(map(_name, (*causes, *sorted(repeated, key=repeated.__getitem__, reverse=True)))))
    listed = ", ".join(names[:_NAMED]) + f" and {len(names) - _NAMED} more" * (len(names) > _NAMED)
    size = sum(elements(value) * value.dtype.size for value in gathered if value.is_number)
    share = sum(repeated.values()) / (sum(map(work, plan.ways)) or 1)
    return (
        f"These ops need the whole batch: {listed}. So each step gathers {size / 1000:,.1f} kB, and every replica "
        f"repeats about {share:.0%} of its products and convolutions"
    )


def _name(node: Node | None) -> str:
    if node is None:
        return "the logs"
    if node.special and not node.outputs:
        return "the update"
    scopes = [scope for scope in node.op.name.split("/")[:-1] if scope != "gradient_tape"]
    return f"{node.type} in {'/'.join(scopes[:3])}" if scopes else node.type
