"""The object that a training function is given."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from shardpoint.data import examples as batches
from shardpoint.data import tfrecords
from shardpoint.data.examples import Examples, Transform
from shardpoint.errors import UsageError
from shardpoint.format.manifest import Progress
from shardpoint.objects import saved_model
from shardpoint.objects.rank import Rank
from shardpoint.objects.walk import walk
from shardpoint.plan.logs import Sums, added
from shardpoint.restoring.status import RestoreStatus
from shardpoint.runs import exports
from shardpoint.saving.capture import check_savable
from shardpoint.stores.store import Options, Url, local_path, open_store
from shardpoint.training import elastic, optimizers
from shardpoint.training.embedding import ShardedEmbedding
from shardpoint.training.fit import Fit
from shardpoint.training.loop import Leave, Loop, sums
from shardpoint.training.messages import Average, Evaluating, Means, Returned
from shardpoint.training.protocol import Peers, Settings, is_in_job_copy
from shardpoint.training.restoring import Restored
from shardpoint.training.saving import Saving
from shardpoint.training.seeds import fold_seeds

logger = logging.getLogger("shardpoint")


class Run:
    """One worker's view of a run. `shardpoint run` makes it; a program never does."""

    def __init__(self, strategy: Any, peers: Peers, settings: Settings) -> None:
        self.strategy = strategy
        self.rank = peers.rank
        self.world_size = settings.layout.workers
        self.seed = settings.seed
        self.total_steps = settings.steps
        self.resumed = settings.resumes
        self._peers, self._settings = peers, settings
        self._rank = Rank(peers.rank, settings.layout, settings.covers[peers.rank] if settings.covers else None)
        self._store = open_store(settings.url, settings.storage_options)
        self._root: dict[str, Any] = {}
        self._restored = Restored(self._root, self._rank)
        self._saving = Saving(self._root, self._rank, peers, settings, self._store)
        self._loop = Loop(
            Progress(step=0, seed=self.seed, params=settings.params), peers, settings, self._saving, self._restored
        )

    @property
    def step(self) -> int:
        """Finished steps. A step finishes when the next is asked for."""
        return self._loop.progress.step

    @property
    def epoch(self) -> int:
        """Finished passes over the examples of `batches`."""
        progress = self._loop.progress
        return progress.position // progress.examples if progress.examples else 0

    def track(self, **objects: Any) -> RestoreStatus:
        """Says what is saved, and restores it where there is something to resume."""
        if self._loop.has_begun or not objects or objects.keys() & self._root.keys():
            raise UsageError("call run.track before the loop, with at least one object, and with each name once")
        live = walk({**self._root, **objects})
        check_savable(live, self._rank)
        elastic.warn_of_iterators(live, self._settings)
        is_first = not self._root
        self._root.update(objects)
        if is_first:
            self._resume(live)
        elif self._restored.restore:
            self._restored.restore.extend(self._root)
        fold_seeds(live, self._rank)
        return RestoreStatus(self._root, self._restored.restore)

    def _resume(self, live: Any) -> None:
        self._restored.follow_orders(live, self.strategy, self._peers, self._settings, self._store)
        progress = self._restored.progress
        self.resumed = progress is not None
        if progress:
            self._loop.progress = progress.model_copy(update={"seed": self.seed, "params": self._settings.params})

    def _average(self, totals: Sums) -> dict[str, float]:
        if self._loop.has_left:
            raise Leave
        means: Means = self._peers.ask(Average(totals))
        return means.values

    def steps(self) -> Iterator[int]:
        """The loop without data. It yields `run.step`."""
        self._require_no_loop()
        return self._loop.steps(batch_size=0)

    def batches(self, examples: Any, batch_size: int, map: Transform | None = None) -> Iterator[Any]:
        """The loop: this worker's share of each global batch, shuffled from the seed alone."""
        self._require_no_loop()
        source, progress = Examples(examples), self._loop.progress
        self._require_batch_size(batch_size, least=self._rank.layout.replicas)
        elastic.warn_of_small_batch(batch_size, self._settings)
        for name, before, now in (
            ("batch size", progress.batch_size, batch_size),
            ("number of examples", progress.examples, source.length),
        ):
            if before not in (None, now) and self.rank == 0:
                logger.warning(
                    "the %s was %d and is now %d. The new one wins, from example %d on; go back to %d to see the "
                    "batches of an uninterrupted run", name, before, now, progress.position, before,
                )  # fmt: skip
        self._loop.progress = progress.model_copy(update={"examples": source.length, "batch_size": int(batch_size)})
        positions = range(
            progress.position, progress.position + (self.total_steps - self.step) * batch_size, batch_size
        )
        shares = batches.shuffled(source, positions, self.seed, self._rank, map)
        return (batches.distribute(self.strategy, next(shares)) for _ in self._loop.steps(int(batch_size)))

    def _require_no_loop(self) -> None:
        if not self._root:
            raise UsageError("call run.track(model=..., optimizer=...) before the loop, or nothing would be saved")
        if self._loop.has_begun:
            raise UsageError("a run has one loop, which spans all epochs. For validation, use run.evaluate")
        self._loop.has_begun = True

    def _require_batch_size(self, batch_size: int, least: int) -> None:
        if not isinstance(batch_size, int | np.integer) or batch_size < least:
            raise UsageError(
                f"batch_size is of all replicas together: a whole number of at least {least}, not {batch_size!r}"
            )

    def minimize(
        self, optimizer: Any, losses: Any, variables: Sequence[Any], *, tape: Any, weights: Any = None
    ) -> None:
        """One update by the mean of `losses` over the global batch, weighted by `weights`. Call it in each replica."""
        optimizers.minimize(optimizer, losses, variables, tape, weights)

    def log(self, **values: Any) -> None:
        """Records the mean of all elements over all replicas, for this step. It does not wait for the device."""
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
        self, function: Callable[[Any], Any], examples: Any, batch_size: int, map: Transform | None = None
    ) -> Any:
        """The mean over all examples of what `function` returns for a replica's batch: a tensor, or a dict of them."""
        totals: list[Sums] = []
        for batch, sizes in self._in_order(examples, batch_size, map):
            results = self.strategy.experimental_local_results(self.strategy.run(function, args=(batch,)))
            for result, size in zip(results, sizes, strict=True):
                named = result if isinstance(result, Mapping) else {"": result}
                totals.append(sums({name: [_per_example(value, size)] for name, value in named.items()}))
        found: dict[str, Any] = self._average(added(totals))
        return found.get("", found)

    def _in_order(self, examples: Any, batch_size: int, transform: Transform | None) -> Iterator[tuple[Any, list[int]]]:
        self._require_batch_size(batch_size, least=1)
        for shares, sizes in batches.in_order(Examples(examples), batch_size, self.seed, self._rank, transform):
            self._peers.tell(Evaluating)
            yield batches.distribute(self.strategy, shares), sizes

    def every(self, n: int) -> bool:
        """Whether the step under way is the nth, the 2nth, and so on."""
        return (self.step + 1) % n == 0

    def save(self) -> None:
        """A checkpoint after this step."""
        self._loop.wants_save = True

    def stop(self) -> None:
        """The loop ends after this step, and the run finishes."""
        self._loop.wants_stop = True

    def fit(
        self,
        model: Any,
        examples: Any,
        *,
        batch_size: int = 32,
        validation_data: Any = None,
        callbacks: Sequence[Any] = (),
        map: Transform | None = None,
        validation_map: Transform | None = None,
    ) -> Any:
        """The loop for a compiled Keras model. It tracks the model and the callbacks, and returns a History."""
        fit = Fit(self, model, callbacks or ())
        if map and validation_data is not None and not validation_map and self.rank == 0:
            logger.warning(
                "map is not applied to validation_data. If it prepares examples, pass it as validation_map too. If it "
                "only augments them, validation_map=lambda example, seed: example says so"
            )
        examples, validation_data = batches.frames_as_arrays(examples), batches.frames_as_arrays(validation_data)
        fit.build(batches.distribute(self.strategy, [Examples(examples).batch(np.zeros(1, int), map, [0])]))
        is_tracked = bool(self._root) and id(model) in walk(self._root).numbers
        self.track(callbacks=fit.state, **({} if is_tracked else {"model": model}))
        loop = self.batches(examples, batch_size, map)
        length = self._loop.progress.examples or 1
        fit.begin(length, batch_size, self.total_steps)
        for batch in loop:
            within = self._loop.progress.position % length
            fit.step(batch, self.epoch, within // batch_size)
            if within + batch_size >= length:
                fit.end_epoch(
                    self.epoch,
                    None if validation_data is None else self._validation(validation_data, batch_size, validation_map),
                )
            fit.end_step()
        return fit.end()

    def _validation(self, examples: Any, batch_size: int, transform: Transform | None) -> Iterator[tuple[Any, Any]]:
        for batch, sizes in self._in_order(examples, batch_size, transform):
            yield batch, batches.distribute(self.strategy, list(sizes))

    def export(self, root: Any, url: Url, signatures: Any = None, *, storage_options: Options = None) -> None:
        """Writes a SavedModel with one variable for each distributed one. Every worker must call it."""
        path = local_path(url, self._settings.folder)
        if path and is_in_job_copy(path):
            raise UsageError(
                f"{url} lies in the job's temporary copy, which Ray deletes. Export to a bucket or a shared disk"
            )
        if storage_options is None and str(url).partition("://")[0] == self._settings.url.partition("://")[0]:
            storage_options = self._settings.storage_options
        self._average({})  # a worker that stays away is then named, and not waited for in a collective
        with contextlib.ExitStack() as stack:
            for table in walk(root).objects:
                if isinstance(table, ShardedEmbedding):
                    stack.enter_context(table._as_one_table())
            folder = stack.enter_context(saved_model.written(root, signatures))
            if self.rank == 0:
                exports.publish(folder, open_store(path or url, storage_options))
        self._average({})  # so that it is there when any worker goes on


def _per_example(value: Any, size: int) -> Any:
    """A scalar is taken for the mean of its batch. An empty share's stand-in does not count."""
    return value if np.ndim(value) and size else np.full(size, value if size else 0)


def enter(run: Run, function: Callable[..., Any], params: dict[str, Any]) -> None:
    """Runs a training function to its end, or to a signal or a resize."""
    keras.utils.set_random_seed(run.seed)
    tfrecords.current_run.set((run._store, run.rank))
    try:
        function(run, **params)
        if not run._loop.has_begun:
            raise UsageError("the training function returned without a loop over run.batches or run.steps, or run.fit")
        if not run._loop.has_left:
            run._loop.close()
    except Leave:
        pass
    except BaseException:
        with contextlib.suppress(Exception):
            run._saving.finish_snapshot()  # it may be the last, and become the checkpoint
        raise
    run._peers.ask(Returned())
