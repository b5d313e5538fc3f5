"""A function of the whole batch, traced once as it stands and then run by all replicas together."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from shardpoint.adapters import graphs, tpu
from shardpoint.format.dtypes import Nest
from shardpoint.split import inference, lengths, program
from shardpoint.split.layouts import WHOLE, Layout, Split
from shardpoint.split.lengths import Length
from shardpoint.split.lists import Facts
from shardpoint.split.planning import Planner
from shardpoint.split.replica import Integer, Replica
from shardpoint.split.tracing import Deferred, distributed_variable


class Input(NamedTuple):
    """Describes one of the tensors that the function's arguments consist of."""

    group: int | None  # Those of one group have as many rows, and enough to be split.
    is_share: bool  # whether each replica is given only its rows


class SplitFunction:
    def __init__(
        self,
        traced: tf.types.experimental.ConcreteFunction,
        deferred: Mapping[tf.Operation, Deferred],
        inputs: Sequence[Input],
        strategy: tf.distribute.Strategy,
        compiles: bool,
    ) -> None:
        self._traced, self._strategy, self.compiles = traced, strategy, compiles
        self._program = program.read(traced.graph, deferred)
        self.counts = self._describe(inputs)
        layouts: list[Layout] = [WHOLE] * len(self._program.inputs)
        for place, one in enumerate(inputs):
            if one.is_share and one.group is not None:
                layouts[place] = Split(0, self.counts[one.group])
        inference.infer(self._program)
        is_compiled = compiles or tpu.is_tpu(strategy)
        planner = Planner(list(self.counts.values()), strategy.num_replicas_in_sync, is_compiled)
        self.plan = planner.plan(self._program, layouts)
        self._specs = list(map(_spec, self._program.inputs[: len(inputs)], layouts))
        self._function: tf.types.experimental.ConcreteFunction | None = None

    def _describe(self, inputs: Sequence[Input]) -> dict[int, Length]:
        """Says what is known of the program's inputs, and gives the number of rows in each group."""
        values, counts = self._program.inputs, dict[int, Length]()
        for value, one in zip(values, inputs, strict=False):
            if one.group is not None and not isinstance(counts.get(one.group), int):
                counts[one.group] = (value.static.rank and value.static[0]) or counts.get(
                    one.group, lengths.batch_size()
                )
        for value, one in zip(values, inputs, strict=False):
            has_rows = one.group is not None and value.static.rank
            sizes = (counts[one.group or 0], *[None] * (value.static.rank - 1)) if has_rows else None
            inference.describe(value, Facts(sizes))
            value.is_data = True
        has_devices = len(self._strategy.extended.worker_devices) > 1 and not tpu.is_tpu(self._strategy)
        for value, captured in zip(values[len(inputs) :], self._traced.captured_inputs, strict=True):
            inference.describe(value, Facts())
            value.is_shared = has_devices and value.dtype == tf.resource and distributed_variable(captured) is None
        return counts

    def __call__(self, arguments: Sequence[Sequence[tf.Tensor]], totals: Sequence[int]) -> Nest:
        """Takes the tensors for each of this worker's replicas, and the rows of each group. It does not wait."""
        sizes = [tf.constant(totals[n]) for n, count in self.counts.items() if not isinstance(count, int)]
        return graphs.structured(self._traced, graphs.call(self.trace(), [*itertools.chain(*arguments), *sizes]))

    def trace(self) -> tf.types.experimental.ConcreteFunction:
        """Traces the replicas' copy, once. That needs no peers."""
        if self._function is None:
            sizes = [tf.TensorSpec((), tf.int32) for count in self.counts.values() if not isinstance(count, int)]
            own = [self._specs] * len(self._strategy.extended.worker_devices)
            self._function = tf.function(self._on_replicas, autograph=False).get_concrete_function(own, sizes)
        return self._function

    def _on_replicas(self, arguments: list[list[tf.Tensor]], sizes: list[tf.Tensor]) -> list[tf.Tensor]:
        strategy, captured = self._strategy, self._traced.captured_inputs
        unknown = (count for count in self.counts.values() if not isinstance(count, int))
        totals: dict[Length, Integer] = dict(zip(unknown, sizes, strict=True))
        done_once: dict[program.Node, tuple[list[tf.Tensor], list[tf.Tensor]]] = {}

        def on_replica(own: list[tf.Tensor]) -> list[tf.Tensor]:
            variables = map(distributed_variable, captured)
            held = [
                one if variable is None else variable.handle for one, variable in zip(captured, variables, strict=True)
            ]
            replica = Replica(totals, done_once, self.compiles)
            return replica.run(self.plan, [*own, *map(tf.convert_to_tensor, held)])

        own = strategy.experimental_distribute_values_from_function(
            lambda context: arguments[context.replica_id_in_sync_group % len(arguments)]
        )
        results = strategy.run(tf.autograph.experimental.do_not_convert(on_replica), args=(own,))
        return [strategy.experimental_local_results(result)[0] for result in results]


def _spec(value: program.Value, layout: Layout) -> tf.TensorSpec:
    return tf.TensorSpec([None, *value.static[1:]] if isinstance(layout, Split) else value.static, value.dtype)
