"""The object that a training function is given."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import keras
import numpy as np
import tensorflow as tf

from shardpoint.data.source import Transform
from shardpoint.errors import UsageError
from shardpoint.fit.inputs import Arguments
from shardpoint.format.dtypes import Nest
from shardpoint.group.rank import Rank
from shardpoint.group.rows import gather_rows
from shardpoint.recovery import Recovery
from shardpoint.restoring.status import RestoreStatus
from shardpoint.split.tracing import Alone
from shardpoint.stores.store import Options
from shardpoint.stores.urls import Url
from shardpoint.updates import optimizers
from shardpoint.updates.sharded_slots import shard_optimizer

T = TypeVar("T")


class Run:
    """Is one worker's view of a run. `shardpoint run` makes it, and passes it to the training function.

    Attributes:
        strategy: The tf.distribute strategy. Make models and optimizers in its scope.
        seed: The config's seed.
        total_steps: The config's `steps`, or None.
        id: Text that is the same on all workers and over all restarts of this run, and differs between runs.
    """

    def __init__(self, recovery: Recovery) -> None:
        self._recovery, self._lasting, self._attempt = recovery, recovery.lasting, recovery.attempt
        self._group, settings = recovery.lasting.group, recovery.lasting.settings
        self.strategy: tf.distribute.Strategy = self._group.strategy
        self.id, self.seed, self.total_steps = settings.run_id, settings.config.seed, settings.config.steps
        self._rng: tuple[object, np.random.Generator] | None = None

    @property
    def rank(self) -> int:
        """Gives this worker's number, from 0. If it is read only within the loop, a resize may change it there."""
        self._recovery.learn("reads run.rank", rank=True)
        return self._group.rank.number

    @property
    def world_size(self) -> int:
        """Gives the number of workers. If it is read only within the loop, a resize may change it there."""
        self._recovery.learn("reads run.world_size", count=True)
        return self._group.rank.layout.workers

    def _own_part(self) -> Rank:
        """Gives this worker's place, for making a part of something sharded. It can then go on in no other."""
        self._recovery.learn("makes something sharded", count=True)
        self._group.ties.hold_part()
        return self._group.rank

    @property
    def resumed(self) -> bool:
        """Tells whether this run has earlier state to restore. It is known before `track`. A warm start has none."""
        position = self._recovery.position
        return position is None or position.is_resumed

    @property
    def step(self) -> int:
        """Gives the number of finished steps, over all restarts. A step finishes when the loop asks for the next."""
        return position.shown[0] if (position := self._recovery.position) else 0

    @property
    def epoch(self) -> int:
        """Gives the number of finished passes over the examples."""
        return position.shown[1] if (position := self._recovery.position) else 0

    @property
    def rng(self) -> np.random.Generator:
        """Gives this worker's own random numbers. They depend on the seed, the rank and the step alone."""
        rank, when = self.rank, (self._recovery.position, self.step)  # a step may be done again in another attempt
        if self._rng is None or self._rng[0] != when:
            self._recovery.lasting.group.ties.has_own_numbers = True
            self._rng = when, np.random.default_rng([self.seed, rank, self.step])
        return self._rng[1]

    def track(self, **objects: object) -> RestoreStatus:
        """Says what is saved, and restores it if the run resumes. Call it before the loop.

        Args:
            **objects: Models, optimizers, variables, iterators, a shardpoint.State, or lists and dicts of them. Each
                name becomes the start of a path in the checkpoint.

        Returns:
            A status that tells what was restored.
        """
        with self._recovery.connected("the function calls run.track") as attempt:
            return attempt.tracker.track(objects)

    def steps(self) -> Iterator[int]:
        """Is the loop of a function that draws its own batches, and yields `run.step` until the steps are done."""
        return self._recovery.loop("the function calls run.steps", lambda attempt: attempt.custom.steps())

    def batches(
        self, examples: object, batch_size: int | None = None, map: Transform | None = None, shuffle: bool | str = True
    ) -> Iterator[Nest]:
        """Is the loop, and yields this worker's share of each global batch, ready for `strategy.run`.

        Args:
            examples: Arrays, a table, shardpoint.TFRecords, shardpoint.Parquet or a ray.data.Dataset; or a source of
                whole batches, such as a tf.data.Dataset.
            batch_size: The examples in a step, on all workers together. Leave it out for a source of batches.
            map: A function of an example and a seed, which runs in threads ahead of the loop.
            shuffle: True, False or "blocks". The order follows from the config's seed alone.
        """
        made: dict[object, Any] = {}
        return self._recovery.loop(
            "the function calls run.batches",
            lambda attempt: attempt.custom.batches(examples, batch_size, map, shuffle, made),
        )

    def recoverable(self) -> contextlib.AbstractContextManager[None]:
        """Lets this worker outlast the loss of another. Put the whole body of a custom loop into this block.

        If a worker is lost, the block ends early, and the loop goes on from the restored step. So it must change
        nothing that later steps depend on, other than what is tracked.
        """
        return self._recovery.recoverable()

    def minimize(
        self,
        optimizer: keras.Optimizer,
        losses: tf.Tensor,
        variables: Sequence[keras.Variable],
        *,
        tape: tf.GradientTape,
        weights: tf.Tensor | None = None,
    ) -> None:
        """Makes one update by the mean loss of the global batch. Call it in the function that `strategy.run` calls.

        It sums the replicas' gradients before any clipping or check of the loss scale, so the update is the same on any
        number of workers. The replicas may have taken different branches, and so have reached different variables.

        Args:
            optimizer: A Keras 3 or tf-keras optimizer.
            losses: This replica's loss for each example or token, not yet reduced.
            variables: The variables to train.
            tape: The tf.GradientTape under which the losses were computed.
            weights: The weight of each loss in the mean. With fewer axes than the losses, they are of the examples if
                their shape allows it.
        """
        optimizers.minimize(self._lasting.branches, optimizer, losses, variables, tape, weights)

    def all_gather(self, tensor: tf.Tensor) -> tf.Tensor:
        """Gives the rows of all replicas, in the order of the batch. Every replica must call it, within `strategy.run`.

        Gradients flow through it, scaled as `minimize` needs them. In a step of `fit`, which sees the whole batch
        already, it gives the tensor as it is.

        Args:
            tensor: This replica's rows. The replicas may have different numbers of them, or none.
        """
        return tensor if Alone.current else gather_rows(tensor)

    def barrier(self) -> None:
        """Returns when every worker has called it. Call it outside tf.function and `strategy.run`."""
        if tf.inside_function() or (tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()):
            raise UsageError("call run.barrier outside tf.function and run.strategy.run")
        self._attempt("the function calls run.barrier").loop.barrier()

    def shard_optimizer(self, optimizer: T) -> T:
        """Makes an optimizer hold only this worker's part of each slot, and returns it.

        Args:
            optimizer: A Keras 3 optimizer that is not built yet. From now on only `minimize` and `fit` can apply it.
        """
        self._own_part()
        shard_optimizer(optimizer)
        self._lasting.trimmer.is_on = True
        return optimizer

    def part(self, n: int) -> slice:
        """Gives the slice of `range(n)` that is this worker's. The last workers may have less, or nothing.

        Args:
            n: The length of the axis that is divided among the workers.
        """
        self._own_part()
        return self._lasting.sharded.part(n)

    def sharded_variable(
        self,
        shape: Sequence[int],
        *,
        axis: int = 0,
        initializer: str | keras.Initializer = "glorot_uniform",
        dtype: str = "float32",
        trainable: bool = True,
    ) -> keras.Variable:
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
        self._own_part()
        return self._lasting.sharded.make(shape, axis, initializer, dtype, trainable)

    def log(self, **values: tf.Tensor) -> None:
        """Records metrics for this step, without waiting for the device. Call it outside tf.function.

        Args:
            **values: Numbers, tensors, or what `strategy.run` returned. The mean of all elements over all replicas is
                recorded.
        """
        self._attempt("the function calls run.log").logs.add(**values)

    def evaluate(
        self,
        function: Callable[[Nest], Nest],
        examples: object,
        batch_size: int | None = None,
        map: Transform | None = None,
    ) -> Any:
        """Runs a function on each example once, spread over all replicas. Every worker must call it.

        Args:
            function: It takes a replica's batch, and returns a tensor or a dict of tensors. A scalar counts as the mean
                of its batch, also if it is given to a Mean. Pass a tf.function for speed. On a TPU it is always traced.
            examples: As for `batches`.
            batch_size: As for `batches`.
            map: As for `batches`.

        Returns:
            The mean over all examples, or a dict of such means. It is the same on every worker.
        """
        return self._attempt("the function calls run.evaluate").custom.evaluate(function, examples, batch_size, map)

    def every(self, n: int) -> bool:
        """Tells whether the step under way is the nth, the 2nth, and so on.

        Args:
            n: The period, in steps.
        """
        return (self.step + 1) % n == 0

    def save(self) -> None:
        """Asks for a checkpoint after this step. If only some workers ask, all save, but perhaps a step later."""
        self._attempt("the function calls run.save").loop.ask_to_save()

    def stop(self) -> None:
        """Ends the loop after this step, and so finishes the run. If only some workers ask, it may be a step later."""
        self._attempt("the function calls run.stop").loop.ask_to_stop()

    def fit(
        self,
        model: keras.Model,
        examples: object = None,
        y: Nest = None,
        *,
        x: Nest = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        callbacks: Sequence[keras.callbacks.Callback] | None = None,
        validation_split: float | None = 0.0,
        validation_data: Nest = None,
        shuffle: bool | str = True,
        class_weight: Mapping[Any, float] | None = None,
        sample_weight: Nest = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: int | Sequence[int] = 1,
        map: Transform | None = None,
        validation_map: Transform | None = None,
        per_replica_statistics: bool = False,
    ) -> keras.callbacks.History:
        """Does what `model.fit` does, on all workers, and resumes where it was. It tracks the model and the callbacks.

        The arguments y, validation_split, class_weight, sample_weight, initial_epoch, steps_per_epoch,
        validation_steps, validation_batch_size, validation_freq and callbacks mean what they do in Keras.

        Args:
            model: A Keras 3 model that was made and compiled in `strategy.scope()`. It is tracked as "model".
            examples: Anything that `batches` takes. Without y, a tuple is (x, y) or (x, y, sample_weight).
            x: Another name for examples.
            epochs: As in Keras. Without it the config's `steps` end the call. With neither, there is one epoch.
            batch_size: The examples in a step, on all workers together. It is ignored for a source of batches.
            verbose: Whether worker 0 prints a line for each epoch.
            validation_data: Of the same kinds as examples.
            shuffle: True, False or "blocks".
            map: A function of a training example and a seed.
            validation_map: The same for validation examples. With `map`, those need one.
            per_replica_statistics: Whether BatchNormalization uses the moments of each replica's share, and not those
                of the whole batch. That is faster, but the result then depends on the number of replicas.

        Returns:
            Keras's History.
        """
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
            per_replica_statistics=per_replica_statistics,
        )
        return self._recovery.fit(model, given)

    def export(self, root: object, url: Url, signatures: object = None, *, storage_options: Options = None) -> None:
        """Writes a SavedModel with one plain variable for each distributed one. Every worker must call it.

        Args:
            root: The model or tf.Module.
            url: A folder in any store. A relative path is relative to the config. An earlier export there is replaced.
            signatures: As for tf.saved_model.save.
            storage_options: For fsspec. By default they are the checkpoint's, if the scheme is the same.
        """
        self._attempt("the function calls run.export").exporter.export(root, url, signatures, storage_options)
