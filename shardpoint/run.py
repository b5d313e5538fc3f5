"""The object that a training function is given."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import keras
import numpy as np
import tensorflow as tf

from shardpoint.adapters import tpu
from shardpoint.data import tfrecords
from shardpoint.data.kinds import require_batch_size, source_of, yields_batches
from shardpoint.data.source import Batch, Transform, distribute, rows
from shardpoint.errors import UsageError
from shardpoint.fit.calls import FitCalls
from shardpoint.fit.inputs import Arguments
from shardpoint.fit.local_keras import LocalKeras
from shardpoint.format.manifest import Layout
from shardpoint.loop import elastic, statistics
from shardpoint.loop.boundary import Leave, sums
from shardpoint.loop.core import Core
from shardpoint.objects.pages import Trimmer
from shardpoint.objects.walk import walk
from shardpoint.plan.logs import Sums, added
from shardpoint.protocol.messages import Returned
from shardpoint.protocol.worker import ENDLESS, Peers, Settings, is_in_job_copy
from shardpoint.restoring.status import RestoreStatus
from shardpoint.runs import exports
from shardpoint.saving import saved_model
from shardpoint.stores.store import Options, open_store
from shardpoint.stores.urls import Url, local_path
from shardpoint.updates import optimizers
from shardpoint.updates.parts import Parts
from shardpoint.updates.sharded_slots import Slots, shard_optimizer
from shardpoint.updates.sharded_variables import ShardedVariables, of_users

logger = logging.getLogger("shardpoint")

T = TypeVar("T")


class Run:
    """One worker's view of a run. `shardpoint run` makes it, and passes it to the training function.

    Attributes:
        strategy: The tf.distribute strategy. Make models and optimizers in its scope.
        rank: This worker's number, from 0.
        world_size: The number of workers. It may differ after a restart.
        seed: The config's seed.
        total_steps: The config's `steps`, or None.
        id: Text that is the same on all workers and over all restarts of this run, and differs between runs.
    """

    def __init__(self, strategy: Any, peers: Peers, settings: Settings) -> None:
        # The coordinator knows only the chips that a worker has, and some TPU chips have two cores.
        layout = Layout(workers=settings.layout.workers, devices=len(strategy.extended.worker_devices))
        settings = dataclasses.replace(settings, layout=layout)
        if tpu.is_tpu(strategy):
            tpu.accept_lambdas(strategy)
        self.strategy = strategy
        self.id = settings.run_id
        self.rank = peers.rank
        self.world_size = settings.layout.workers
        self.seed = settings.seed
        self.total_steps = None if settings.steps == ENDLESS else settings.steps
        self._core = Core(strategy, peers, settings)
        self._loop, self._settings = self._core.loop, settings
        self._fits = FitCalls(self._core, self.log)
        self._sharded = ShardedVariables(strategy, self._core.rank, settings.seed)
        self._has_own_loop = False
        self._rng: tuple[int, np.random.Generator] | None = None

    @property
    def resumed(self) -> bool:
        """Whether this run has earlier state to restore. It is known before `track`, and is false for a warm start."""
        return self._core.resumed

    @property
    def step(self) -> int:
        """The number of finished steps, over all restarts. A step finishes when the loop asks for the next."""
        return self._loop.progress.step

    @property
    def epoch(self) -> int:
        """The number of finished passes over the examples."""
        progress = self._loop.progress
        return progress.position // progress.examples if progress.examples else progress.passes or 0

    @property
    def rng(self) -> np.random.Generator:
        """This worker's own random numbers. They depend on the seed, the rank and the step alone."""
        if self._rng is None or self._rng[0] != self.step:
            self._rng = self.step, np.random.default_rng([self.seed, self.rank, self.step])
        return self._rng[1]

    def track(self, **objects: Any) -> RestoreStatus:
        """Says what is saved, and restores it if the run resumes. Call it before the loop.

        Args:
            **objects: Models, optimizers, variables, iterators, a shardpoint.State, or lists and dicts of them. Each
                name becomes the start of a path in the checkpoint.

        Returns:
            A status that tells what was restored.
        """
        if not self._is_between_loops() or not objects or objects.keys() & self._core.root.keys():
            raise UsageError("call run.track before the loop, with at least one object, and with each name once")
        if self._loop.has_begun:
            self._core.restored.start_over()
        self._core.track(objects)
        return RestoreStatus(self._core.root, self._core.restored.restore)

    def _is_between_loops(self) -> bool:
        return not self._has_own_loop and self._loop.has_ended == self._loop.has_begun

    def steps(self) -> Iterator[int]:
        """The loop, for a function that draws its own batches. It yields `run.step` until the run's steps are done."""
        self._claim_loop()
        self._core.streams.begin(self.step)
        return self._loop.steps()

    def batches(
        self, examples: Any, batch_size: int | None = None, map: Transform | None = None, shuffle: bool | str = True
    ) -> Iterator[Any]:
        """The loop. It yields this worker's share of each global batch, ready for `strategy.run`.

        Args:
            examples: Arrays, a table, shardpoint.TFRecords or shardpoint.Parquet; or a source of whole batches, such
                as a tf.data.Dataset.
            batch_size: The examples in a step, on all workers together. Leave it out for a source of batches.
            map: A function of an example and a seed, which runs in a thread ahead of the loop.
            shuffle: True, False or "blocks". The order follows from the config's seed alone.
        """
        core, loop = self._core, self._loop
        self._claim_loop()
        if not yields_batches(examples):
            elastic.warn_of_small_batch(require_batch_size(batch_size, core.rank.layout.replicas), self._settings)
        source = source_of(examples, batch_size, map, shuffle, core.consumer())
        if source.state:
            core.keep_own({"input": source.state})
            if core.restored.progress:
                core.restored.take_in()
        loop.progress = source.adopt(loop.progress)
        batches = core.read(source) if loop.steps_left else iter(())
        core.streams.begin(self.step)
        return self._shares(batches)

    def _shares(self, batches: Iterator[Batch]) -> Iterator[Any]:
        """A short last batch may leave a replica no example, from which BatchNormalization would learn NaN."""
        for _ in self._loop.steps():
            for _ in self._core.skipped(batches):
                pass
            batch, held = next(batches), []
            self._loop.after = batch.after
            if empty := [device for device, size in enumerate(batch.sizes) if not size]:
                live = walk(self._core.root)
                held = statistics.hold(live, statistics.of_normalization(live), empty)
            shares = [one if size else rows(one, 0, 0) for one, size in zip(batch.shares, batch.sizes, strict=True)]
            yield distribute(self.strategy, shares)
            statistics.put_back(held)

    def _claim_loop(self) -> None:
        if self._has_own_loop or self._fits.count:
            raise UsageError(
                "a run has one loop, which spans all epochs, or else calls of run.fit alone. For validation, use "
                "run.evaluate"
            )
        if not self._core.root:
            raise UsageError("call run.track(model=..., optimizer=...) before the loop, or nothing would be saved")
        self._fits.require_all_calls()
        self._has_own_loop = self._loop.has_begun = True
        if self.total_steps is None and self._loop.steps_left and not self.rank:
            logger.info("The config has no steps, so the loop goes on until a break or run.stop()")

    def minimize(
        self, optimizer: Any, losses: Any, variables: Sequence[Any], *, tape: Any, weights: Any = None
    ) -> None:
        """Makes one update by the mean loss of the global batch. Call it in the function that `strategy.run` calls.

        It sums the replicas' gradients before any clipping or check of the loss scale, so the update is the same on any
        number of workers.

        Args:
            optimizer: A Keras 3 or tf-keras optimizer.
            losses: This replica's loss for each example or token, not yet reduced.
            variables: The variables to train.
            tape: The tf.GradientTape under which the losses were computed.
            weights: The weight of each loss in the mean. With fewer axes than the losses, they are of the examples if
                their shape allows it.
        """
        optimizers.minimize(optimizer, losses, variables, tape, weights)

    def shard_optimizer(self, optimizer: T) -> T:
        """Makes an optimizer hold only this worker's part of each slot, and returns it.

        Args:
            optimizer: A Keras 3 optimizer that is not built yet. From now on only `minimize` and `fit` can apply it.
        """
        shard_optimizer(optimizer)
        self._loop.trimmer = Trimmer()
        return optimizer

    def part(self, n: int) -> slice:
        """The slice of `range(n)` that is this worker's. The last workers may have less, or nothing.

        Args:
            n: The length of the axis that is divided among the workers.
        """
        return self._sharded.part(n)

    def sharded_variable(
        self,
        shape: Sequence[int],
        *,
        axis: int = 0,
        initializer: Any = "glorot_uniform",
        dtype: Any = "float32",
        trainable: bool = True,
    ) -> Any:
        """Makes a Keras variable that holds only this worker's part of a tensor.

        Every worker must make the same ones, in the same order. Only `minimize` and `fit` can train it.

        Args:
            shape: The shape of the whole tensor.
            axis: The axis along which this worker holds `part(shape[axis])`.
            initializer: A constant, uniform, normal, Glorot, He or LeCun one. The first value of the whole tensor
                follows from the seed, whatever the number of workers or the axis.
            dtype: The type of its elements.
            trainable: Whether optimizers update it.
        """
        return self._sharded.make(shape, axis, initializer, dtype, trainable)

    def log(self, **values: Any) -> None:
        """Records metrics for this step, without waiting for the device. Call it outside tf.function.

        Args:
            **values: Numbers, tensors, or what `strategy.run` returned. The mean of all elements over all replicas is
                recorded.
        """
        if not tf.executing_eagerly():
            raise UsageError("call run.log outside tf.function, with what the step returns")
        for name, value in values.items():
            if isinstance(value, tf.Variable | keras.Variable):
                value = tf.convert_to_tensor(value)
            parts = (
                self.strategy.experimental_local_results(value)
                if isinstance(value, tf.distribute.DistributedValues)
                else [value]
            )
            parts = [part if tf.is_tensor(part) else np.array(part) for part in parts]
            if any(part.dtype == tf.string if tf.is_tensor(part) else part.dtype.kind in "OSU" for part in parts):
                raise UsageError(f"run.log takes numbers and tensors, and {name} is a {type(value).__name__}")
            self._loop.logged[name] = parts

    def evaluate(
        self, function: Callable[[Any], Any], examples: Any, batch_size: int | None = None, map: Transform | None = None
    ) -> Any:
        """Runs a function on each example once, spread over all replicas. Every worker must call it.

        Args:
            function: It takes a replica's batch, and returns a tensor or a dict of tensors. A scalar counts as the mean
                of its batch. Pass a tf.function for speed. On a TPU it is always traced.
            examples: As for `batches`.
            batch_size: As for `batches`.
            map: As for `batches`.

        Returns:
            The mean over all examples, or a dict of such means. It is the same on every worker.
        """
        core, totals = self._core, list[Sums]()
        if self.world_size > 1:
            core.meet()
        if isinstance(examples, tf.data.Dataset) and examples.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise UsageError("the data never ends, so it has no mean. Evaluate a part of it, with .take(n)")
        source = source_of(examples, batch_size, map, False, core.consumer())
        on_replicas = tpu.runner(self.strategy, function)
        with core.with_mean_statistics(core.root):
            for batch in core.evaluating(source.one_pass()):
                results = on_replicas(distribute(self.strategy, batch.shares))
                for result, size in zip(self.strategy.experimental_local_results(results), batch.sizes, strict=True):
                    named = result if isinstance(result, Mapping) else {"": result}
                    totals.append(sums({name: [_per_example(value, size)] for name, value in named.items()}))
        self._loop.best_metric.is_due = self._loop.has_begun
        found: dict[str, Any] = core.average(added(totals))
        return found.get("", found)

    def every(self, n: int) -> bool:
        """Whether the step under way is the nth, the 2nth, and so on.

        Args:
            n: The period, in steps.
        """
        return (self.step + 1) % n == 0

    def save(self) -> None:
        """Asks for a checkpoint after this step. If only some workers ask, all save, but perhaps a step later."""
        self._loop.wants_save = True

    def stop(self) -> None:
        """Ends the loop after this step, and so finishes the run. If only some workers ask, it may be a step later."""
        self._loop.wants_stop = True

    def fit(
        self,
        model: Any,
        examples: Any = None,
        y: Any = None,
        *,
        x: Any = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        callbacks: Sequence[Any] | None = None,
        validation_split: float | None = 0.0,
        validation_data: Any = None,
        shuffle: bool | str = True,
        class_weight: Mapping[Any, float] | None = None,
        sample_weight: Any = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: int | Sequence[int] = 1,
        map: Transform | None = None,
        validation_map: Transform | None = None,
    ) -> Any:
        """Does what `model.fit` does, on all workers, and resumes where it was. It tracks the model and the callbacks.

        The arguments y, validation_split, class_weight, sample_weight, initial_epoch, steps_per_epoch,
        validation_steps, validation_batch_size, validation_freq and callbacks mean what they do in Keras.

        Args:
            model: A Keras 3 model that was made and compiled in `strategy.scope()`. It is tracked as "model".
            examples: Anything that `batches` takes. Without y, a tuple is (x, y) or (x, y, sample_weight).
            x: Another name for examples.
            epochs: As in Keras. Without it the config's `steps` end the call, and a batch may span two epochs. With
                neither, there is one epoch.
            batch_size: The examples in a step, on all workers together. It is ignored for a source of batches.
            verbose: Whether worker 0 prints a line for each epoch. "auto" does where epochs is given.
            validation_data: Of the same kinds as examples.
            shuffle: True, False or "blocks".
            map: A function of a training example and a seed.
            validation_map: The same for validation examples. A map without it is warned of.

        Returns:
            Keras's History.
        """
        if not self._is_between_loops():
            raise UsageError("a run has one loop at a time. run.fit may only follow another that has returned")
        if examples is not None and x is not None:
            raise UsageError("x is another name for run.fit's examples, so give one of them")
        given = Arguments(
            examples=x if examples is None else examples,
            y=y,
            epochs=1 if epochs is None and self.total_steps is None else epochs,
            batch_size=batch_size,
            verbose=verbose,
            callbacks=callbacks,
            validation_split=validation_split,
            validation_data=validation_data,
            shuffle=shuffle,
            class_weight=class_weight,
            sample_weight=sample_weight,
            initial_epoch=initial_epoch,
            steps_per_epoch=steps_per_epoch,
            validation_steps=validation_steps,
            validation_batch_size=validation_batch_size,
            validation_freq=validation_freq,
            map=map,
            validation_map=validation_map,
        )
        return self._fits.call(model, given)

    def export(self, root: Any, url: Url, signatures: Any = None, *, storage_options: Options = None) -> None:
        """Writes a SavedModel with one plain variable for each distributed one. Every worker must call it.

        Args:
            root: The model or tf.Module.
            url: A folder in any store. A relative path is relative to the config. An earlier export there is replaced.
            signatures: As for tf.saved_model.save.
            storage_options: For fsspec. By default they are the checkpoint's, if the scheme is the same.
        """
        path = local_path(url, self._settings.folder)
        if path and is_in_job_copy(path):
            raise UsageError(
                f"{url} lies in the job's temporary copy, which Ray deletes. Export to a bucket or a shared disk"
            )
        if storage_options is None and str(url).partition("://")[0] == self._settings.url.partition("://")[0]:
            storage_options = self._settings.storage_options
        self._core.loop.require_finite()
        self._core.meet()
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._core.with_mean_statistics(root))
            live = walk(root)
            # A layer may be unable to run on its part alone. Only reading a sync-on-read variable needs the others.
            can_stay_out = of_users(live.objects) and not any(map(_is_summed_on_read, live.objects))
            stack.enter_context(self._sharded.as_whole(live))
            if not (self.rank and can_stay_out):
                folder = stack.enter_context(saved_model.written(root, signatures))
            if self.rank == 0:
                exports.publish(folder, open_store(path or url, storage_options))
        self._core.meet()  # so that it is there when any worker goes on


def _is_summed_on_read(thing: Any) -> bool:
    return isinstance(thing, tf.Variable) and thing.synchronization == tf.VariableSynchronization.ON_READ


def _per_example(value: Any, size: int) -> Any:
    """A scalar is taken for the mean of its batch. An empty share's stand-in does not count."""
    return value if np.ndim(value) and size else np.full(size, value if size else 0)


def enter(run: Run, function: Callable[..., Any], params: dict[str, Any]) -> None:
    """Runs a training function to its end, or to a signal or a resize."""
    keras.utils.set_random_seed(run.seed)
    core = run._core
    tfrecords.current_run.set((core.store, core.rank))
    try:
        with core.exits:
            core.exits.enter_context(Slots(core.rank).installed())
            if run.resumed:
                core.exits.enter_context(core.postponed.installed())
            parts = Parts(core.strategy, core.peers)
            if core.rank.layout.workers > 1:
                core.exits.enter_context(parts.installed())
            if core.rank.layout.replicas > 1:
                core.exits.enter_context(LocalKeras(parts, core.meet).installed())
            function(run, **params)
        run._fits.require_all_calls()
        if not run._loop.has_begun:
            raise UsageError("the training function returned without a loop over run.batches or run.steps, or run.fit")
        if not run._loop.has_left:
            run._loop.close()
    except Leave:
        pass
    except BaseException:
        with contextlib.suppress(Exception):
            core.saving.finish_snapshot()  # it may be the last, and become the checkpoint
        run._loop.explain_failure()
        raise
    core.peers.ask(Returned())
