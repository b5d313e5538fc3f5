"""What a process makes once for a call of run.fit, and uses in each of its attempts. A standby makes it ahead."""

import dataclasses
from typing import Any

import keras

from shardpoint.adapters import keras_steps, tf_keras_models
from shardpoint.data.kinds import is_function, is_ray_data
from shardpoint.data.per_worker import PerWorker
from shardpoint.data.pydataset import Hooks
from shardpoint.data.source import Consumer, Source
from shardpoint.errors import UsageError
from shardpoint.fit.callbacks import Callbacks
from shardpoint.fit.inputs import Arguments, sources
from shardpoint.fit.share_step import ShareStep
from shardpoint.fit.steps import Step, StepContext
from shardpoint.fit.whole_step import WholeStep
from shardpoint.format.manifest import Layout
from shardpoint.updates.sharded_variables import of_users


class Prepared:
    """`number` counts the calls before this one."""

    def __init__(self, context: StepContext, given: Arguments, seed: int, number: int) -> None:
        self.model, self.given, self.outside, self.number = (model := context.model), given, context.outside, number
        if not tf_keras_models.is_compiled(model):
            raise UsageError("run.fit takes a Keras or tf-keras model that was compiled in run.strategy.scope()")
        if model.optimizer is None and not keras_steps.has_own(model, "train_step"):
            raise UsageError("run.fit takes a model that was compiled with an optimizer")
        self._context, self._seed = context, seed + number
        # Its layers join them with collectives, so it works on shares.
        self._has_parts = isinstance(model, keras.Model) and bool(of_users(model.weights))
        self._whole_steps: dict[str, WholeStep] = {}
        self._made: dict[object, Any] = {}
        self._first_shares: dict[
            Layout, list[Any]
        ] = {}  # the shapes of the data's first batch, when that was first read
        self._callbacks: Callbacks | None = None
        self.hooks = Hooks(given.examples, self._seed)
        self.validation_hooks = Hooks(given.validation_data, self._seed, is_validation=True)
        self.is_built = False

    def callbacks(self) -> Callbacks:
        """Every worker must call it once in each attempt, as the workers compare theirs."""
        found = Callbacks(self.given.callbacks, self.given.examples, self._context.group)
        self._callbacks = self._callbacks or found
        self._callbacks.follow(found)
        return self._callbacks

    def consumer(self, consumer: Consumer, has_epoch_hooks: bool) -> Consumer:
        own = {"seed": self._seed, "takes_unequal_parts": not self._has_parts, "is_fit": True, "made": self._made}
        return dataclasses.replace(consumer, **own, has_epoch_hooks=has_epoch_hooks)  # type: ignore[arg-type]

    def step(self, name: str, source: object) -> Step:
        """Gives the step for an attempt."""
        if isinstance(source, PerWorker) and tf_keras_models.is_model(self.model):
            raise UsageError("for a tf-keras model, give run.fit one dataset of global batches, and not a function")
        if self._has_parts or isinstance(source, PerWorker):
            return ShareStep(self._context, name)
        if name in self._whole_steps:
            self._whole_steps[name].begin_attempt()
        else:
            self._whole_steps[name] = WholeStep(self._context, name)
        return self._whole_steps[name]

    def build(self, step: Step, source: Source) -> None:
        """Workers that did not start together each build alone, if they can. A survivor's data has moved on."""
        group = self._context.group
        if not (group.is_apart and isinstance(step, WholeStep)) or is_ray_data(self.given.examples):
            step.build(source.first())
        elif not self.is_built:
            with group.rehearsing():
                step.build(source.first())
        if isinstance(step, WholeStep):
            step.choose_first_trace()
        else:
            step.shapes.chosen = list(self._first_shares.setdefault(group.rank.layout, list(step.shapes.chosen)))
        self.is_built = True

    def rehearse(self, consumer: Consumer) -> str:
        """Builds the model and traces its step, as far as that needs no peers. It says where it has stopped."""
        given, group = self.given, self._context.group
        if self._has_parts or self.model.run_eagerly or is_function(given.examples) or is_ray_data(given.examples):
            return "the function calls run.fit, whose step cannot be traced ahead for this model or data"
        if given.validation_data is not None:
            given = dataclasses.replace(given, validation_data=None, validation_split=None)
        source, _ = sources(self.model, given, self.consumer(consumer, has_epoch_hooks=False))
        if group.ties.obstacle:
            return f"the function calls run.fit, as {group.ties.obstacle}"
        self._context.streams.install()
        self._whole_steps["train_step"] = step = WholeStep(self._context, "train_step")
        step.rehearse(source.first())
        self.is_built = True
        return "the step of run.fit is traced"
