"""A model's train_step or test_step on each replica's share, for a program whose author divides the work.

That is one with a pipeline on each worker, or with layers that join the parts of sharded variables.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from shardpoint.adapters import keras_local, keras_objects, keras_steps, private, tpu
from shardpoint.adapters.handles import read_replica
from shardpoint.adapters.patches import Function, Patch
from shardpoint.data.source import Batch, distribute
from shardpoint.fit.shapes import ByShapes, Shapes, spec_of
from shardpoint.fit.shares import Corrections, Shares
from shardpoint.fit.steps import Logs, StepContext, flat_logs
from shardpoint.format.dtypes import Nest
from shardpoint.loop import statistics

Result = tuple[tf.Tensor, keras.Metric, str | None]  # a value, the metric that gave it, and its key in a dict


class ShareStep:
    def __init__(self, context: StepContext, name: str) -> None:
        model, group = context.model, context.group
        self._context, self._model, self._live, self._is_own = (
            context,
            model,
            context.live,
            keras_steps.has_own(model, name),
        )
        self._group, self._strategy, self._rank = group, group.strategy, group.rank
        self._shares, is_stock = Shares(group.strategy), name == "train_step" and not self._is_own
        self._corrections = Corrections(model, self._shares, group.rank.layout.replicas, is_stock)
        self._step, self._wants_autograph = keras_steps.python_step(model, name)
        self.shapes = Shapes(relaxes=not tpu.is_tpu(group.strategy))
        self._functions: dict[str, Any] = {}  # by the spec of the shares
        self._by_shapes = ByShapes[Any]()
        self._has_run = False
        self._sources: dict[str, tuple[keras.Metric, str | None]] = {}  # of each log that is a metric's result
        self._outputs: tuple[Logs, tf.Tensor] = {}, None

    def _spec_for(self, batch: Batch) -> Nest:
        return self.shapes.choose(tf.nest.map_structure(spec_of, batch.shares))

    def _traced(self, spec: Nest) -> Any:
        """Gives a function that takes the parts of the shares."""

        @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
        def distributed(parts: tuple[Nest, ...]) -> Nest:
            given = iter(parts)
            shares = tf.nest.map_structure(lambda one: None if one is None else next(given), spec)
            return distribute(self._strategy, shares)

        def on_shares(*parts: Nest) -> tuple[Logs, tf.Tensor]:
            return self._on_replicas(distributed(parts))

        compiles = self._model.jit_compile and self._rank.layout.replicas == 1 and not tpu.is_tpu(self._strategy)
        return tf.function(on_shares, _parts(spec), autograph=self._wants_autograph, jit_compile=bool(compiles))

    def build(self, batch: Batch) -> None:
        model, spec = self._model, self._spec_for(batch)
        if self._is_own:
            self._traced(spec).get_concrete_function()
        else:
            x, y, _ = keras.utils.unpack_x_y_sample_weight(batch.shares[0])
            with self._strategy.scope():
                keras_steps.build_compiled(model, x, y, training=False)
                if not model.optimizer.built:
                    model.optimizer.build(model.trainable_variables)
        self._distribute_totals()

    def find_outside(self, batch: Batch) -> None:
        """It adopts none, since they may differ by replica. One that it changes is refused."""

    def begin(self) -> None:
        self._context.equal.release()
        self._distribute_totals()

    def _distribute_totals(self) -> None:
        for variable in (variable for metric in self._model.metrics for variable in metric.variables):
            if self._rank.layout.replicas > 1 and not keras_local.is_distributed(variable):
                keras_local.distribute_total(variable, self._strategy)

    def __call__(self, batch: Batch) -> tf.Tensor:
        """Gives, for each replica, what makes the step's own loss when averaged. It does not wait for the device."""
        self._shares.tell(batch)
        held = []
        if not all(batch.sizes):  # a stand-in must leave no trace
            live, empty = self._live(), [device for device, size in enumerate(batch.sizes) if not size]
            held = statistics.hold(live, statistics.of_metrics(live) + statistics.of_normalization(live), empty)
        self._outputs = self._run(batch)
        statistics.put_back(held)
        return self._outputs[1]

    def _run(self, batch: Batch) -> Any:
        def find() -> Any:
            if repr(spec := self._spec_for(batch)) not in self._functions:
                self._functions[repr(spec)] = self._traced(spec)
            return self._functions[repr(spec)]

        self._has_run = True
        if self._model.run_eagerly:
            return self._on_replicas(distribute(self._strategy, batch.shares))
        return self._by_shapes.get(batch.shares, find)(*_parts(batch.shares))

    def _on_replicas(self, data: Nest) -> tuple[Logs, tf.Tensor]:
        with tf.init_scope():
            things = self._live().objects
        optimizers = [thing for thing in things if isinstance(thing, keras.optimizers.Optimizer)]
        metrics = [thing for thing in things if isinstance(thing, keras.metrics.Metric)]
        with self._corrections.applied(optimizers), _recording_results(metrics) as results:
            return self._strategy.run(lambda data: self._on_replica(data, results), args=(data,))  # type: ignore[no-any-return]

    def _on_replica(self, data: Nest, results: dict[int, Result]) -> tuple[Logs, tf.Tensor]:
        outputs: tuple[Logs, tf.Tensor] = self._weighted(self._step(data), results)
        return outputs

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def _weighted(self, logs: Logs | None, results: dict[int, Result]) -> tuple[Logs, tf.Tensor]:
        logs, weight = flat_logs(logs), self._shares.own().weight
        self._sources = {name: results[id(value)][1:] for name, value in logs.items() if id(value) in results}
        own = {name: value for name, value in logs.items() if name not in self._sources}
        loss = self._corrections.loss(own.get("loss"))

        def weighted(value: tf.Tensor) -> tf.Tensor:
            return tf.math.multiply_no_nan(tf.reduce_mean(tf.cast(value, tf.float32)), weight)

        step_loss = None if loss is None else weighted(loss) * self._rank.layout.replicas
        return {name: weighted(value) for name, value in own.items()}, step_loss

    def logs(self, at_end: bool = False) -> Logs:
        """Gives Keras's logs of the last batch or the epoch. Every worker must call it, and gets the same."""
        metrics = [*self._model.metrics, *(metric for metric, _ in self._sources.values())]
        variables = {id(one): one for metric in metrics for one in metric.variables if keras_local.is_distributed(one)}
        replicas = (private.components(keras_objects.backend_variable(one)) for one in variables.values())
        parts = [list(map(read_replica, own)) for own in replicas]
        parts += map(self._strategy.experimental_local_results, self._outputs[0].values())
        own = [np.sum([private.host_view(part) for part in group], axis=0, dtype=np.float64) for group in parts]
        summed = self._group.totals(own)
        logs = {name: np.float32(v) for name, v in zip(self._outputs[0], summed[len(variables) :], strict=True)}
        values = [(one, total.astype(one.dtype)) for one, total in zip(variables.values(), summed, strict=False)]
        with keras.StatelessScope(state_mapping=values):
            results = self._model.get_metrics_result() if at_end else {}
            # After a restore, an epoch may end with a skipped batch, before any step has shown what it logs.
            if at_end and (not self._has_run or results.keys() == {*logs, *self._sources}):
                return dict(keras_steps.plain_logs(results))
            found = {id(metric): metric.result() for metric in {id(m): m for m, _ in self._sources.values()}.values()}
        logs |= {name: found[id(m)] if key is None else found[id(m)][key] for name, (m, key) in self._sources.items()}
        return dict(keras_steps.plain_logs(logs))


def _parts(shares: Nest) -> list[Nest]:
    return [one for one in tf.nest.flatten(shares) if one is not None]


@contextlib.contextmanager
def _recording_results(metrics: list[keras.Metric]) -> Iterator[dict[int, Result]]:
    """Collects each value that a metric gives within the block, by its id."""
    results: dict[int, Result] = {}

    def result(metric: keras.Metric, stock: Function) -> object:
        found = stock()
        for key, value in found.items() if isinstance(found, dict) else [(None, found)]:
            results[id(value)] = value, metric, key
        return found

    with contextlib.ExitStack() as stack:
        for metric in metrics:
            stack.enter_context(Patch.RESULT.around(functools.partial(result, metric), on=metric))
        yield results
