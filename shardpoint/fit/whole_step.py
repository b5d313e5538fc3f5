"""A model's train_step or test_step on the whole batch, as model.fit runs it, with its work divided among replicas."""

import contextlib
import functools
import logging
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar, cast

import keras
import tensorflow as tf
from crc32c import crc32c

from shardpoint.adapters import graphs, keras_optimizers, keras_steps, private, tf_keras_models, tpu
from shardpoint.adapters.handles import assign, read_replica
from shardpoint.adapters.patches import Function, Patch
from shardpoint.data.source import Batch
from shardpoint.errors import DivergedError
from shardpoint.fit import whole_batch
from shardpoint.fit.normalization import by_replica
from shardpoint.fit.shapes import ByShapes
from shardpoint.fit.steps import Logs, StepContext, flat_logs
from shardpoint.fit.traces import Trace, Traces
from shardpoint.format.dtypes import Nest
from shardpoint.objects.resources import shard_of
from shardpoint.split import cost
from shardpoint.split.function import SplitFunction
from shardpoint.split.tracing import Alone
from shardpoint.updates import deferred

logger = logging.getLogger("shardpoint")

T = TypeVar("T")
Outputs = tuple[Logs, list[tf.Tensor]]  # the logs, and the step's own loss if it has one


class WholeStep:
    def __init__(self, context: StepContext, name: str) -> None:
        self._context, self._model, self._group, self._name = context, context.model, context.group, name
        self._step, self._wants_autograph = keras_steps.python_step(self._model, name)
        self._alone = Alone(self._group.strategy, self._copy_to_other_devices)
        # A TPU compiles each shape anew, so there nothing is gained by leaving lengths open.
        self.shapes = self._traces = Traces(self._trace, relaxes=not tpu.is_tpu(self._group.strategy))
        self._plain_traces: dict[str, tf.types.experimental.ConcreteFunction] = {}
        self._by_shapes = ByShapes[Any]()
        self._agreed: dict[Hashable, SplitFunction] = {}  # by trace and inputs: those that the workers have compared
        self._logs: Logs | None = None
        self._first_spec: Nest = None
        is_tf_keras = tf_keras_models.is_model(self._model)
        self._seeds = tf_keras_models.Seeds(context.seed + (name == "test_step")) if is_tf_keras else None
        self._layout, self._is_built = context.joining.layout, False

    def begin_attempt(self) -> None:
        """Keeps the traces that hold for this attempt too. Only a survivor's can show that an earlier one is right."""
        joining, was_plain = self._context.joining, vars(self).pop("_is_plain", None)
        is_same, self._layout = joining.layout == self._layout, joining.layout
        is_bound = self._group.ties.is_in_traces or self._context.keeps_statistics_apart or was_plain != self._is_plain
        keeps, streams = joining.has_survivors and (is_same or not is_bound), self._context.streams.variables()
        self._traces.begin_attempt(lambda trace: keeps and not trace.has_seeds(streams), keeps_splits=is_same)
        self._by_shapes, self._agreed, self._logs = ByShapes(), {}, None

    @functools.cached_property
    def _is_plain(self) -> bool:
        """Tells whether the step needs no other replica, so that it can run just as it was traced."""
        if self._group.rank.layout.replicas > 1 or tpu.is_tpu(self._group.strategy) or self._seeds:
            return False
        things = self._context.live().objects
        return not any(
            keras_optimizers.is_sharded(one) or (isinstance(one, keras.Variable) and shard_of(one)) for one in things
        )

    def _function(self, python: Callable[[Nest], Any], jit_compile: bool = False) -> Any:
        return tf.function(lambda data: python(data), autograph=False, jit_compile=jit_compile or None)

    def build(self, batch: Batch) -> None:
        """Makes all variables before the restore, so that all of it is checked at once. It changes none."""
        model = self._model

        def build_stock(data: Nest) -> None:
            with self._alone.entered(), keras.StatelessScope() if model.run_eagerly else contextlib.nullcontext():
                keras_steps.build_compiled(model, *keras.utils.unpack_x_y_sample_weight(data)[:2])

        is_own = keras_steps.has_own(model, self._name)
        first = (whole_batch.whole if model.run_eagerly else whole_batch.arguments)(batch, self._group)
        if self._is_built:
            return
        if not model.run_eagerly:
            self._first_spec = first.spec
            self._function(self._on_whole if is_own else build_stock).get_concrete_function(first.spec)
        elif not is_own:
            build_stock(first)
        elif self._seeds:
            with self._alone.entered():
                tf_keras_models.build_eagerly(model, first)
        if not is_own and not model.optimizer.built:
            self._alone.apart(lambda: model.optimizer.build(model.trainable_variables))
        vars(self).pop("_is_plain", None)
        self._is_built = True

    def choose_first_trace(self) -> None:
        """Has every attempt begin with the trace that the run began with, since traces round differently.

        Every worker must call it.
        """
        own = [crc32c(repr(self._first_spec).encode())]
        if (self._group.gather(own) == own).all() and self._first_spec is not None:
            self._traces.choose(self._first_spec)

    def rehearse(self, batch: Batch) -> None:
        """Builds and traces, without peers."""
        self.build(batch)
        if not self._is_plain:
            given = whole_batch.arguments(batch, self._group)
            self._split_of(self._traces.of(given.spec), given)[0].trace()

    def _trace(self, spec: Nest) -> Trace:
        self._alone.deferred = {}
        return Trace(self._function(self._on_whole).get_concrete_function(spec), self._alone.deferred)

    def find_outside(self, batch: Batch) -> None:
        if not self._model.run_eagerly:
            spec = whole_batch.arguments(batch, self._group).spec
            if not self._context.outside.used:
                self._context.outside.find(self._trace(spec).function, self._context.live())

    def _noted(self, traced: T) -> T:
        if self._name == "train_step" and not self._by_shapes.found:
            self._context.outside.find(traced, self._context.live())
        self._context.outside.before_call(traced)
        return traced

    def begin(self) -> None:
        self._context.equal.take(self._context.live())

    def __call__(self, batch: Batch) -> tf.Tensor:
        """Gives the step's own loss. It does not wait for the device."""
        if self._model.run_eagerly:
            self._logs, losses = self._eagerly(batch)
        elif self._is_plain:
            self._logs, losses = self._plain(batch)
        else:
            given = whole_batch.arguments(batch, self._group)
            self._logs, losses = self._split(given)(given.tensors, given.totals)
        return losses[0] if losses else None

    def _plain(self, batch: Batch) -> Outputs:
        def find() -> tf.types.experimental.ConcreteFunction:
            spec = self._traces.choose(whole_batch.arguments(batch, self._group).spec)
            if repr(spec) not in self._plain_traces:
                function = self._function(self._on_whole, jit_compile=bool(self._model.jit_compile))
                self._plain_traces[repr(spec)] = function.get_concrete_function(spec)
            return self._noted(self._plain_traces[repr(spec)])

        tensors = [one for one in tf.nest.flatten(batch.shares[0], expand_composites=True) if one is not None]
        return graphs.call(self._by_shapes.get(batch.shares[0], find), tensors)  # type: ignore[no-any-return]

    def _eagerly(self, batch: Batch) -> Outputs:
        outputs = self._on_whole(whole_batch.whole(batch, self._group))
        self._copy_to_other_devices()
        if self._logs is None and self._group.rank.layout.replicas > 1:
            self._context.equal.take(self._context.live(), has_stepped=True)
            self._say("With run_eagerly nothing is split. So every worker computes the whole batch, and adds no speed")
        return outputs

    def _copy_to_other_devices(self) -> None:
        """An eager step changes only the first of a worker's replicas."""
        for variable in self._context.live().variables().values() if self._group.rank.layout.devices > 1 else ():
            for part in variable.parts:
                assign(part.replicas[1:], read_replica(part.replicas[0]))

    def _split(self, given: whole_batch.Arguments) -> SplitFunction:
        def find() -> SplitFunction:
            if (key := (repr(self._traces.choose(given.spec)), given.inputs)) not in self._agreed:
                self._agreed[key] = self._agree(given)
            return self._agreed[key]

        return cast(SplitFunction, self._by_shapes.get(given.spec, find, also=given.inputs))

    def _split_of(self, trace: Trace, given: whole_batch.Arguments) -> tuple[SplitFunction, int]:
        if given.inputs not in trace.splits:
            strategy, model = self._group.strategy, self._model
            compiles = bool(model.jit_compile or keras_steps.asks_for_jit(model)) and not tpu.is_tpu(strategy)
            function = SplitFunction(trace.function, trace.deferred, given.inputs, strategy, compiles)
            trace.splits[given.inputs] = function, trace.checksum(self._optimizers())
        return trace.splits[given.inputs]

    def _optimizers(self) -> list[keras.Optimizer]:
        things = self._context.live().objects
        return [one for one in things if isinstance(one, keras.Optimizer) or tf_keras_models.is_optimizer(one)]

    def _agree(self, given: whole_batch.Arguments) -> SplitFunction:
        """If the workers' traces differ and one is from an earlier attempt, they all trace again."""
        for afresh in (False, True):
            trace = self._traces.of(given.spec, afresh)
            function, checksum = self._split_of(trace, given)
            own = [function.plan.program.fingerprint() + function.compiles, checksum, trace.is_earlier]
            prints, checksums, are_earlier = self._group.gather(own).T
            if not are_earlier.any() or len({*zip(prints, checksums, strict=True)}) == 1:
                break
        if len(differing := (prints != prints[0]).nonzero()[0]):
            raise DivergedError.among(
                (0, int(differing[0])),
                f"{self._name} is not the same program on workers 0 and {differing[0]}. It has a shape, a constant or "
                "a branch that depends on the worker, such as one made from run.rank or from random numbers without "
                "a seed. Every worker must compute the same",
            )
        traced = self._noted(trace.function)
        used = [private.container_of(variable.handle) or variable for variable in traced.variables]
        self._context.equal.take(self._context.live(used))
        totals = {count: given.totals[group] for group, count in function.counts.items()}
        if totals and self._name == "train_step" and (line := cost.unsplit(function.plan, totals)):
            self._say(line)
        return function

    def _say(self, line: str) -> None:
        if not self._group.rank.number and not self._context.said:
            self._context.said.append(line)
            logger.info("%s", line)

    def _on_whole(self, data: Nest) -> Outputs:
        with tf.init_scope():
            optimizers, is_plain = self._optimizers(), self._is_plain
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._alone.entered())
            stack.enter_context(deferred.updating(self._alone, optimizers, is_plain))
            if self._context.keeps_statistics_apart and not is_plain:
                stack.enter_context(by_replica(self._alone))
            if self._seeds:
                stack.enter_context(self._seeds.installed())
                stack.enter_context(tf_keras_models.as_compiled(self._model))
                stack.enter_context(tf_keras_models.unfused())
            losses = stack.enter_context(self._noting_loss())
            step = keras_steps.with_autograph(self._step) if self._wants_autograph else self._step
            logs = {name: tf.convert_to_tensor(one) for name, one in flat_logs(step(data)).items() if one is not None}
            found = losses[-1:] or [logs[name] for name in logs.keys() & {"loss"}]
            return logs, [tf.reduce_mean(tf.cast(loss, tf.float32)) for loss in found]

    @contextlib.contextmanager
    def _noting_loss(self) -> Iterator[list[tf.Tensor]]:
        """The logs have the epoch's mean so far. The step's own loss is what that mean is given."""
        losses: list[tf.Tensor] = []

        def update(stock: Function, metric: keras.Metric, values: tf.Tensor, sample_weight: tf.Tensor = None) -> object:
            if metric.name == "loss" and self._alone.can_defer:
                losses.append(values)
            return stock(metric, values, keras_steps.weight_in_mean(self._model, metric, sample_weight))

        def of_tf_keras(stock: Function, values: tf.Tensor, sample_weight: tf.Tensor = None) -> object:
            losses.extend([values] * self._alone.can_defer)
            return stock(values, sample_weight)

        with contextlib.ExitStack() as stack:
            stack.enter_context(Patch.MEAN.around(update))
            for metric in (one for one in self._model.metrics if self._seeds and one.name == "loss"):
                stack.enter_context(Patch.MEAN.around(of_tf_keras, on=metric))
            yield losses

    def logs(self, at_end: bool = False) -> Logs:
        """Gives Keras's logs of the last batch or the epoch."""
        if at_end:
            results = flat_logs(self._model.get_metrics_result())
            # After a restore, an epoch may end with a skipped batch, before any step has shown what it logs.
            if self._logs is None or results.keys() == self._logs.keys():
                return dict(keras_steps.plain_logs(results))
        return dict(keras_steps.plain_logs(self._logs or {}))
