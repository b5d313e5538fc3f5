"""What the epochs of run.fit need of a step, whether it sees the whole batch or one share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import keras
import tensorflow as tf

from shardpoint.data.source import Batch
from shardpoint.fit.outside import Outside
from shardpoint.fit.shapes import Shapes
from shardpoint.group.workers import Group
from shardpoint.loop.equal import EqualReplicas
from shardpoint.loop.joining import Joining
from shardpoint.loop.seeds import GlobalStreams
from shardpoint.objects.walk import ObjectGraph, walk

Logs = dict[str, Any]


@dataclass(frozen=True)
class StepContext:
    model: keras.Model
    tracked: Mapping[str, object]
    group: Group
    equal: EqualReplicas
    keeps_statistics_apart: bool
    outside: Outside
    joining: Joining
    streams: GlobalStreams
    seed: int  # of this call of run.fit
    said: list[str] = field(default_factory=list)  # what the run has said of its speed

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def live(self, others: Sequence[object] = ()) -> ObjectGraph:
        metrics = list(self.model.metrics)
        return walk({"model": self.model, "metrics": metrics, "tracked": dict(self.tracked), "others": list(others)})


class Step(Protocol):
    """Runs a model's train_step or test_step. Every worker must make the same calls."""

    @property
    def shapes(self) -> Shapes: ...

    def build(self, batch: Batch) -> None:
        """Makes the variables that the step needs, and changes none."""

    def find_outside(self, batch: Batch) -> None:
        """Finds the variables that it uses and nothing tracks, before it has run. That costs a trace."""

    def begin(self) -> None:
        """Prepares the variables for this step, after a restore or after another step has run."""

    def __call__(self, batch: Batch) -> tf.Tensor:
        """Gives the step's own loss, if it has one. It does not wait for the device."""

    def logs(self, at_end: bool = False) -> Logs:
        """Gives Keras's logs of the last batch or the epoch, which are the same on every worker."""


def flat_logs(logs: Logs | None) -> Logs:
    nested = (flat_logs(value) if isinstance(value, dict) else {name: value} for name, value in (logs or {}).items())
    return {name: value for part in nested for name, value in part.items()}
