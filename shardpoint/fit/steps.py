"""A model's train_step and test_step on all replicas, and the logs that they give for the global batch."""

import contextlib
import functools
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from shardpoint.adapters import keras_local, keras_objects, keras_steps, private
from shardpoint.adapters.handles import read_replica
from shardpoint.adapters.patches import Function, Patch
from shardpoint.data.source import Batch, distribute, each, rows
from shardpoint.fit.coupling import coupling
from shardpoint.fit.shares import Corrections, Shares
from shardpoint.format.dtypes import Nest
from shardpoint.group.collectives import outside_scope
from shardpoint.group.workers import Group
from shardpoint.loop import statistics
from shardpoint.objects.walk import ObjectGraph, walk

logger = logging.getLogger("shardpoint")

Logs = dict[str, Any]
Result = tuple[tf.Tensor, keras.Metric, str | None]  # a value, the metric that gave it, and its key in a dict

_COPIES = 4


class Step:
    """Runs a model's train_step or test_step on all replicas."""

    def __init__(
        self,
        model: keras.Model,
        name: str,
        tracked: Mapping[str, object],
        group: Group,
        shares: Shares,
        is_one_batch: bool,
    ) -> None:
        self.is_own = keras_steps.has_own(model, name)
        self.usual = 0  # the size of the first global batch
        self._model, self._name, self._tracked, self._shares = model, name, tracked, shares
        self._group, self._strategy, self._rank = group, group.strategy, group.rank
        is_stock = name == "train_step" and not self.is_own
        self._corrections = Corrections(model, shares, group.rank.layout.replicas, is_one_batch, is_stock)
        self._step, wants_autograph = keras_steps.python_step(model, name)
        self._traced: Callable[[], Any] = lambda: tf.function(
            self._on_replicas, autograph=wants_autograph, reduce_retracing=True, jit_compile=bool(model.jit_compile)
        )
        self._function: Any = None
        self._sources: dict[
            str, tuple[keras.Metric, str | None]
        ] = {}  # of each log that is a metric's result, with its key
        self._outputs: tuple[Logs, tf.Tensor] = {}, None
        self._is_checked = False

    def build(self, batch: Batch, resumes: bool) -> None:
        """Makes all variables before the restore, so that all of it is checked at once."""
        self.usual = batch.total
        if self.is_own:
            self._traced().get_concrete_function(distribute(self._strategy, batch.shares))
        else:
            x, y, _ = keras.utils.unpack_x_y_sample_weight(batch.shares[0])
            with self._strategy.scope():
                keras_steps.build_compiled(self._model, x, y, may_skip_call=resumes)
        for variable in (variable for metric in self._model.metrics for variable in metric.variables):
            if self._rank.layout.replicas > 1 and not keras_local.is_distributed(variable):
                keras_local.distribute_total(variable, self._strategy)

    def __call__(self, batch: Batch) -> tf.Tensor:
        """Gives, for each replica, what makes the step's own loss when averaged. It does not wait for the device."""
        if self._function is None:
            self._corrections.summed_losses = self._find_summed_losses(batch.shares[0])
            self._function = self._on_replicas if self._model.run_eagerly else self._traced()
        self._shares.tell(batch, self.usual)
        held = []
        if not all(batch.sizes):  # a stand-in must leave no trace
            live, empty = self._live(), [device for device, size in enumerate(batch.sizes) if not size]
            held = statistics.hold(live, statistics.of_metrics(live) + statistics.of_normalization(live), empty)
        self._outputs = self._function(distribute(self._strategy, batch.shares))
        statistics.put_back(held)
        return self._outputs[1]

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def _live(self) -> ObjectGraph:
        return walk({"model": self._model, "metrics": list(self._model.metrics), "tracked": dict(self._tracked)})

    def _on_replicas(self, data: Nest) -> tuple[Logs, tf.Tensor]:
        with tf.init_scope():
            things = self._live().objects
        optimizers = [thing for thing in things if isinstance(thing, keras.optimizers.Optimizer)]
        metrics = [thing for thing in things if isinstance(thing, keras.metrics.Metric)]
        with self._corrections.applied(optimizers, self.usual), _recording_results(metrics) as results:
            return self._strategy.run(lambda data: self._on_replica(data, results), args=(data,))  # type: ignore[no-any-return]

    def _on_replica(self, data: Nest, results: dict[int, Result]) -> tuple[Logs, tf.Tensor]:
        outputs: tuple[Logs, tf.Tensor] = self._weighted(self._step(data), data, results)
        return outputs

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def _weighted(self, logs: Logs | None, data: Nest, results: dict[int, Result]) -> tuple[Logs, tf.Tensor]:
        logs, weight = _flat(logs or {}), self._shares.own().weight
        self._sources = {name: results[id(value)][1:] for name, value in logs.items() if id(value) in results}
        own = {name: value for name, value in logs.items() if name not in self._sources}
        loss = self._corrections.loss(own.get("loss"))
        self._check(data)
        if arrays := [name for name, value in own.items() if len(getattr(value, "shape", ()))]:
            logger.warning("%s returns an array as %s, and run.fit logs its mean", self._name, ", ".join(arrays))

        def weighted(value: tf.Tensor) -> tf.Tensor:
            return tf.math.multiply_no_nan(tf.reduce_mean(tf.cast(value, tf.float32)), weight)

        step_loss = None if loss is None else weighted(loss) * self._rank.layout.replicas
        return {name: weighted(value) for name, value in own.items()}, step_loss

    def _check(self, data: Nest) -> None:
        corrections = self._corrections
        if corrections.differentiated and not self._is_checked and not tf.executing_eagerly():
            self._is_checked, graph = True, tf.compat.v1.get_default_graph()
            batch = [part for part in tf.nest.flatten(data, expand_composites=True) if tf.is_symbolic_tensor(part)]
            losses = [loss for loss in corrections.differentiated if loss.graph is graph]
            if found := coupling(losses, batch, {one.op for one in corrections.exact if tf.is_symbolic_tensor(one)}):
                logger.warning(
                    "the loss has %s. Each replica computes it on its own share and the gradients are averaged, so on "
                    "several replicas it differs from model.fit's. A mean over the examples would not", found,
                )  # fmt: skip

    def _find_summed_losses(self, share: Nest) -> dict[int, list[bool]]:
        """What add_loss gets may be a sum or a mean over the examples. Only a sum grows when they are repeated."""
        if self._rank.layout.replicas == 1 or self.is_own or not keras_steps.may_add_losses(self._model):
            return {}
        x = rows(keras.utils.unpack_x_y_sample_weight(share)[0], 0, 8)
        once, repeated = (outside_scope(functools.partial(self._added_losses, x, n)) for n in (1, _COPIES))
        sums = self._group.totals([np.array([once[layer], repeated[layer]]) for layer in once])
        return {layer: (b > 2 * a).tolist() for layer, (a, b) in zip(once, sums, strict=True) if a.all()}

    def _added_losses(self, x: Nest, copies: int) -> dict[int, list[float]]:
        found: dict[int, list[float]] = defaultdict(list)

        def note(_: Function, layer: keras.Layer, loss: tf.Tensor) -> None:
            found[id(layer)] += [abs(float(tf.reduce_sum(one))) for one in tf.nest.flatten(loss)]

        with keras.StatelessScope(), Patch.ADD_LOSS.around(note):
            keras_steps.call(
                self._model, each(lambda part: tf.concat([part] * copies, 0), x), self._name == "train_step"
            )
        return found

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
            if at_end and (self._function is None or results.keys() == {*logs, *self._sources}):
                return dict(keras_steps.plain_logs(results))
            found = {id(metric): metric.result() for metric in {id(m): m for m, _ in self._sources.values()}.values()}
        logs |= {name: found[id(m)] if key is None else found[id(m)][key] for name, (m, key) in self._sources.items()}
        return dict(keras_steps.plain_logs(logs))


def _flat(logs: Logs) -> Logs:
    nested = (_flat(value) if isinstance(value, dict) else {name: value} for name, value in logs.items())
    return {name: value for part in nested for name, value in part.items()}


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
