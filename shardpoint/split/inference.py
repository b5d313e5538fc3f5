"""Finding each op's rule, and what is known of each tensor before the step runs."""

import contextlib
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from shardpoint.split import arithmetic, lengths, lists, movement, numbers
from shardpoint.split.lists import Facts
from shardpoint.split.program import LOOPS, Node, NotKnownError, Program, Value

_RULES = {**arithmetic.RULES, **movement.RULES}
SHAPE_READERS = ("Shape", "ShapeN", "Size", "Rank", "TensorListLength", "TensorListElementShape", "OptionalHasValue")


def infer(program: Program) -> None:
    """The program's inputs must have been described."""
    for node in program.nodes:
        is_data = node.type not in SHAPE_READERS and any(value.is_data for value in node.inputs)
        is_random = any(word in node.type for word in ("Random", "TruncatedNormal", "Multinomial"))
        for value, facts in zip(node.outputs, _facts_of_outputs(node), strict=False):
            describe(value, facts)
            value.is_data = is_data or is_random
            value.is_shared = value.dtype == tf.resource and any(one.is_shared for one in node.inputs)
        with contextlib.suppress(NotKnownError):
            numbers.work_out(node)


def describe(value: Value, facts: Facts) -> None:
    """Gives a value the facts, and whatever else TensorFlow knows of its shape."""
    sizes, static = facts.sizes, value.static
    if not value.is_list:
        if static.rank is not None and (sizes is None or len(sizes) != static.rank):
            sizes = (None,) * static.rank
        told = static.as_list() if static.rank is not None else [None] * len(sizes or ())
        best = (a if b is None or lengths.grows_with_batch(a) else b for a, b in zip(sizes or (), told, strict=True))
        sizes = None if sizes is None else tuple(lengths.unknown() if size is None else size for size in best)
    value.sizes, value.is_blank, value.summed_axes = sizes, facts.is_blank and value.is_list, None
    is_known = facts.numbers is not None and sizes is not None
    value.numbers = np.array(facts.numbers, object).reshape([-1] * len(sizes or ())) if is_known else None


def _facts_of_outputs(node: Node) -> Sequence[Facts]:
    node.rule = None
    if node.inner:
        return _of_loop(node) if node.type in LOOPS else _of_branches(node)
    if any(value.is_list for value in (*node.inputs, *node.outputs)):
        if all(value.is_list or value.is_number for value in (*node.inputs, *node.outputs)):
            node.rule = lists.rule_of(node)
        return lists.facts_of_outputs(node) if node.rule else [Facts()] * len(node.outputs)
    if node.type in _RULES:
        with contextlib.suppress(NotKnownError):
            rule = _RULES[node.type](node)
            facts = [Facts(None if sizes is None else tuple(sizes)) for sizes in rule.sizes()]
            node.rule = rule if all(value.is_number for value in node.outputs) else None  # text cannot be gathered
            return facts
    return [Facts()] * len(node.outputs)


def _call(program: Program, arguments: Sequence[Value], facts: Sequence[Facts]) -> list[Facts]:
    is_data = any(value.is_data for value in arguments)
    for place, (value, argument, known) in enumerate(zip(program.inputs, arguments, facts, strict=True)):
        describe(value, known)
        is_carried = len(program.outputs) == len(arguments) and program.outputs[place] is not value
        value.is_data, value.is_shared = argument.is_data or (is_carried and is_data), argument.is_shared
    infer(program)
    return list(map(Facts.of, program.outputs))


def _of_loop(node: Node) -> list[Facts]:
    """Keeps only what holds in every pass. Each pass gives new names to the lengths that it does not know."""
    condition, body = node.inner
    facts = list(map(Facts.of, node.inputs))
    while (common := [a | b for a, b in zip(facts, _call(body, node.inputs, facts), strict=True)]) != facts:
        facts = common
    _call(condition, node.inputs, facts)
    return facts


def _of_branches(node: Node) -> list[Facts]:
    arguments = node.inputs[1:]
    first, second = (_call(branch, arguments, list(map(Facts.of, arguments))) for branch in node.inner)
    return [a | b for a, b in zip(first, second, strict=False)]
