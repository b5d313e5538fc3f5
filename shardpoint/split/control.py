"""Making the ops that a replica cannot just copy: split loops and branches, and what must happen only once."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from shardpoint.split.program import Node


def loop(plans: Sequence[Any], replica: Any, node: Node, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    condition, body = plans
    places = [n for n, value in enumerate(body.program.inputs) if body.program.outputs[n] is not value]

    def with_constants(changing: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        by_place = dict(zip(places, changing, strict=True))
        return [by_place.get(place, tensor) for place, tensor in enumerate(inputs)]

    def one_pass(*changing: tf.Tensor) -> list[tf.Tensor]:
        results = replica.run(body, with_constants(changing))
        return [results[place] for place in places]

    ended = tf.while_loop(
        lambda *changing: replica.run(condition, with_constants(changing))[0],
        one_pass,
        [inputs[place] for place in places],
        shape_invariants=[tf.TensorShape(None)] * len(places),
        parallel_iterations=node.attr("parallel_iterations"),
    )
    return with_constants(ended)


def branches(plans: Sequence[Any], replica: Any, node: Node, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    first, second = plans
    chosen, *arguments = inputs
    found = tf.cond(chosen, lambda: replica.run(first, arguments), lambda: replica.run(second, arguments))
    return list(tf.nest.flatten(found))


def once_in_worker(replica: Any, node: Node, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    """The worker's first replica runs the op, and the others take its results and what it wrote to variables."""
    if node not in replica.done_once:
        replica.done_once[node] = inputs, replica.copy(node, inputs)
    first, outputs = replica.done_once[node]
    for value, source, own in zip(node.inputs, first, inputs, strict=True):
        if value.dtype == tf.resource and source is not own:
            dtype = replica.dtype_of_variable(own)
            tf.raw_ops.AssignVariableOp(resource=own, value=tf.raw_ops.ReadVariableOp(resource=source, dtype=dtype))
    return list(outputs)


def of_first_replica(replica: Any, node: Node, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    pairs = zip(node.outputs, once_in_worker(replica, node, inputs), strict=True)
    return [replica.as_partial(tensor) if value.is_number else tensor for value, tensor in pairs]
