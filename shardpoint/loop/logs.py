"""The metrics that a worker's program logs in each step."""

import difflib
import functools
import logging
from collections.abc import Callable, Collection, Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from shardpoint.errors import UsageError, suggestion
from shardpoint.group.workers import Group
from shardpoint.plan.logs import Sums

logger = logging.getLogger("shardpoint")

LazySums = Callable[[], Sums]  # calling it waits for the device


def sums(logged: Mapping[str, Sequence[ArrayLike]]) -> Sums:
    arrays = {name: [np.asarray(value, np.float64) for value in values] for name, values in logged.items()}
    return {name: (sum(float(a.sum()) for a in parts), sum(a.size for a in parts)) for name, parts in arrays.items()}


class StepLogs:
    def __init__(self, group: Group, best_metric: str | None) -> None:
        self.of_last_step: LazySums = dict
        self._strategy, self._gather, self._best_metric = group.strategy, group.gather, best_metric
        self._compares = bool(best_metric) and group.rank.layout.workers > 1  # until all have logged it in one step
        self._has_run_program = True
        self._logged: dict[str, list[tf.Tensor]] = {}
        self._awaited = None if group.rank.number else best_metric  # until it has been logged, or warned of
        self._seen: set[str] = set()
        self._has_validated = False

    def add(self, **values: tf.Tensor | float) -> None:
        if not tf.executing_eagerly():
            raise UsageError("call run.log outside tf.function, with what the step returns")
        for name, value in values.items():
            if isinstance(value, tf.Variable | keras.Variable):
                value = tf.convert_to_tensor(value)
            is_distributed = isinstance(value, tf.distribute.DistributedValues)
            given = self._strategy.experimental_local_results(value) if is_distributed else [value]
            parts: list[tf.Tensor] = [part if tf.is_tensor(part) else np.array(part) for part in given]
            if any(part.dtype == tf.string if tf.is_tensor(part) else part.dtype.kind in "OSU" for part in parts):
                raise UsageError(f"run.log takes numbers and tensors, and {name} is a {type(value).__name__}")
            self._logged[name] = parts

    def note_validation(self) -> None:
        """A step that validates probably logs every metric that the program ever does."""
        self._has_validated = True

    def note_program(self, has_run: bool) -> None:
        """Says whether any of the program's Python code, which may log on one worker alone, has run in this step."""
        self._has_run_program = has_run

    def is_scored(self, score: Sums) -> bool:
        """Tells whether any worker has logged the metric of `keep.best` in this step. Every worker must call it.

        The others would otherwise train on before they heard of it, and a later step would be saved.
        """
        if not (self._compares and self._has_run_program):
            return bool(score)
        scored = self._gather([bool(score)])
        self._compares = not scored.all()
        return bool(scored.any())

    def end_step(self) -> Sums:
        """Gives the metric of `keep.best`, if the step has logged it."""
        logged, self._logged = self._logged, {}
        self._look_for_best_metric(logged)
        self.of_last_step, self._has_validated = functools.cache(lambda: sums(logged)), False
        return sums({self._best_metric: logged[self._best_metric]}) if self._best_metric in logged else {}

    def forget_score(self) -> None:
        """The metric of `keep.best` is that of the last step's weights, and not of what has replaced them."""
        before = self.of_last_step
        self.of_last_step = lambda: {name: one for name, one in before().items() if name != self._best_metric}

    def end_function(self) -> Sums:
        """Gives what was logged after the last step, and counts it among that step's metrics."""
        before, after = self.of_last_step, sums(self._logged)
        self.of_last_step = lambda: {**before(), **after}
        return after

    def _look_for_best_metric(self, names: Collection[str]) -> None:
        awaited = self._awaited
        if awaited in names:
            self._awaited = None
        elif awaited and (self._has_validated or not self._seen.issuperset(names)):
            self._seen.update(names)
            others = [name for name in self._seen if not awaited.endswith(f"_{name}")]  # val_accuracy is no typo
            if self._has_validated or difflib.get_close_matches(awaited, others, cutoff=0.85):
                logger.warning(
                    "checkpoint.keep.best.metric is %s, which has not been logged so far. No best checkpoint is kept "
                    "until it is. %s", awaited, suggestion(awaited, sorted(self._seen)),
                )  # fmt: skip
                self._awaited = None
