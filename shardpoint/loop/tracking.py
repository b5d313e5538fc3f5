"""The objects that a run saves. The root is a dict of those that the program tracks, and those that its loop adds."""

import contextlib
from collections.abc import Iterator, Mapping

import keras

from shardpoint.adapters.datasets import is_distributed_iterator, savable_iterator
from shardpoint.adapters.keras_objects import Holder
from shardpoint.adapters.keras_preprocessing import Vocabulary
from shardpoint.callbacks.rates import Rates, apply_edits, learning_rates
from shardpoint.errors import DivergedError, UsageError
from shardpoint.format.graph import OWN_STATE
from shardpoint.format.values import encode
from shardpoint.group.workers import Group
from shardpoint.loop import elastic
from shardpoint.loop.boundary import Loop, Stage
from shardpoint.loop.joining import Joining
from shardpoint.loop.position import Position
from shardpoint.loop.restoring import Restored, Roots
from shardpoint.loop.seeds import fold_seeds
from shardpoint.objects.randomness import python_held
from shardpoint.objects.walk import ObjectGraph, walk
from shardpoint.protocol.config import Config
from shardpoint.restoring.status import RestoreStatus
from shardpoint.saving.capture import check_savable


class Tracker:
    """Only this class changes the two dicts. The other parts of a worker read them."""

    def __init__(
        self,
        roots: Roots,
        config: Config,
        group: Group,
        position: Position,
        restored: Restored,
        loop: Loop,
        joining: Joining,
        first_rates: Rates,
    ) -> None:
        """`first_rates` outlasts the attempt. It has the learning rates that the program gave before its first loop."""
        self.root, self.tracked = roots
        self._joining, self._first_rates = joining, first_rates
        self._config, self._group, self._position, self._restored, self._loop = config, group, position, restored, loop
        self._edits: Rates = {}
        self._tracked_rates: Rates = {}  # as they were when they were tracked, until a call of run.fit takes them

    def track(self, objects: Mapping[str, object]) -> RestoreStatus:
        if not self._loop.stage.may_begin_loop or not objects or objects.keys() & self.root.keys():
            raise UsageError("call run.track before the loop, with at least one object, and with each name once")
        if self._loop.stage.has_begun:
            self._restored.start_over()
        objects = {
            name: savable_iterator(one) if is_distributed_iterator(one) else one for name, one in objects.items()
        }
        self._joining.require_as_restored()
        live = walk({**self.root, **objects})
        given = {name: rate for name, rate in self._unrestored_rates(live).items() if name not in self._tracked_rates}
        self._tracked_rates |= given
        with self.taking_in(live):
            elastic.warn_of_iterators(live, self._config)
            self.tracked.update(objects)
            self.root.update(objects)
            if self._loop.stage is Stage.NEW:
                self._loop.resume(live)
            else:
                self._restored.take_in()
        if not self._position.progress.ended_fits:  # or they are of an earlier call than the restored one
            self.note_rates(given, live)
        self._joining.after_track()
        return RestoreStatus(self.root, self._restored.restore)

    def track_again(self) -> None:
        """Has a survivor do what a newcomer does, which is to track the program's objects if it has any."""
        objects = dict(self.tracked)
        self.root.clear()
        self.tracked.clear()
        if objects:
            self.track(objects)

    def _unrestored_rates(self, live: ObjectGraph) -> Rates:
        """A survivor's optimizers have the rates that training has left them."""
        if self._joining.is_survivor:
            return {name: self._first_rates[name] for name in learning_rates(live).keys() & self._first_rates.keys()}
        rates = learning_rates(live, restored_too=False)
        self._first_rates |= rates | self._first_rates
        return rates

    def reset_metrics(self, model: keras.Model) -> None:
        """Keras cannot reset a variable that a step has yet to make, which would then get its stored value."""
        with self._group.strategy.scope():
            model.reset_metrics()
        if self._restored.restore:
            self._restored.restore.leave_as_made(self.root, model.metrics)

    def track_input(self, state: object) -> None:
        """Adds the state of the data that a loop of the program's own reads."""
        self.root[OWN_STATE] = Holder({"input": state})
        if self._restored.progress:
            self._restored.take_in()

    def track_fit(self, model: keras.Model, callbacks: object, state: object, shapes: object) -> None:
        """Replaces what the last call of run.fit added to the root. `state` is that of the data."""
        self.root.clear()
        self.root.update(self.tracked)
        if not self.tracked or id(model) not in walk(self.tracked).numbers:
            self.root["fitted_model" if "model" in self.tracked else "model"] = model
        if "callbacks" in self.tracked:
            raise UsageError("run.fit tracks its callbacks under that name, so give run.track another")
        self.root["callbacks"] = callbacks
        reached = walk(self.root).numbers
        metrics = {str(n): metric for n, metric in enumerate(model.metrics) if id(metric) not in reached}
        own = {"input": state, "shapes": shapes, "metrics": metrics and Holder(metrics)}
        self.root[OWN_STATE] = Holder({name: thing for name, thing in own.items() if thing})

    def keep_own(self, name: str, holder: Holder | None) -> None:
        """Adds to the run's own state something that is restored apart from the root. None drops it."""
        own = self.root.setdefault(OWN_STATE, Holder())
        assert isinstance(own, Holder)
        own.children = {key: one for key, one in {**own.children, name: holder}.items() if one is not None}

    @contextlib.contextmanager
    def taking_in(self, live: ObjectGraph) -> Iterator[None]:
        """Checks objects that are new in the root, before and after the block restores them."""
        check_savable(live, self._group.rank)
        with python_held():
            yield
        fold_seeds(live, self._group.rank)
        self._require_same_vocabularies(live)

    def _require_same_vocabularies(self, live: ObjectGraph) -> None:
        """The order of a Python set of strings differs from process to process. Newcomers restore the survivors'."""
        found = {node: one for node, one in live.resources.items() if isinstance(one, Vocabulary)}
        if found and self._group.rank.layout.workers > 1 and not self._joining.has_survivors:
            prints = self._group.gather([encode(one.read()["tokens"]).crc for one in found.values()])
            for node, same in zip(found, (prints == prints[0]).all(axis=0), strict=True):
                if not same:
                    raise DivergedError(
                        f"{live.label(node)} differs between the workers, so they would train other rows for one "
                        "token. Sort it, or adapt it on the same data"
                    )

    def given_rates(self, live: ObjectGraph, is_first_call: bool) -> Rates:
        """Gives the learning rates that the program has set for a call of run.fit."""
        tracked, self._tracked_rates = self._tracked_rates, {}
        return {**(self._unrestored_rates(live) if is_first_call else learning_rates(live)), **tracked}

    def take_edits(self) -> Rates:
        edits, self._edits = self._edits, {}
        return edits

    def note_rates(self, given: Rates, live: ObjectGraph, is_known: bool = True) -> None:
        """Without `is_known`, the program's rates may follow from restored ones, and so prove no edit."""
        if self._restored.restore:
            began_with = self._position.progress.rates or {}
            self._edits |= apply_edits(
                live, given, {name: rate for name, rate in began_with.items() if is_known or given.get(name) == rate}
            )
        self._position.note_first_rates(given)
