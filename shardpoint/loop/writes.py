"""What a loop writes. That tells whether a step has made its update, and whether all of its state is saved."""

import contextlib
import gc
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeAlias

import tensorflow as tf

from shardpoint.adapters import graphs, private
from shardpoint.adapters.handles import read_replica
from shardpoint.adapters.patches import Function, Patch, around_each
from shardpoint.errors import UsageError
from shardpoint.format.dtypes import ENCODED
from shardpoint.format.values import encode
from shardpoint.loop.seeds import GlobalStreams
from shardpoint.objects.resources import LooseVariable, PythonValue
from shardpoint.objects.tensors import fingerprint, to_value
from shardpoint.objects.walk import ObjectGraph, walk

Traced: TypeAlias = tf.types.experimental.ConcreteFunction
Adopt = Callable[[tf.Variable], bool]  # has a replica's variable saved if it can, and tells whether it is


class Writes:
    """It notes each write by the loop's own code. A pipeline's threads are not among that.

    A variable that is written is watched, and counts as state once its value differs between two steps.
    """

    def __init__(self, root: object, strategy: tf.distribute.Strategy, streams: GlobalStreams, refuses: bool) -> None:
        self._root, self._strategy, self._streams, self._refuses = root, strategy, streams, refuses
        self._thread: threading.Thread | None = None  # of the loop that is under way
        self._known: weakref.WeakValueDictionary[int, tf.Variable] = weakref.WeakValueDictionary()
        self._ignored: weakref.WeakValueDictionary[int, tf.Variable] = weakref.WeakValueDictionary()
        self._watched: dict[int, tuple[weakref.ref[tf.Variable], int | None]] = {}  # each with its first fingerprint
        self._functions: weakref.WeakKeyDictionary[Traced, bool] = weakref.WeakKeyDictionary()  # whether it updates
        self._adopt: Adopt = lambda variable: False
        self._has_weights = self._has_updated = self._is_evaluating = False
        self._values: list[PythonValue] = []
        self._values_before: list[object] = []
        self.unsaved: str | None = None  # names a variable that a loop has changed, and that no restore puts back
        self.watches_totals = False  # A metric that only a validation updates is reset for it, and so is no state.

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        def write(stock: Function, owner: object, *args: object, **kwargs: object) -> object:
            if self._is_observing():
                self._note(
                    written := private.replicas_of(owner.state if isinstance(owner, tf.random.Generator) else owner)
                )
                self._has_updated |= self._learns(written[0])
            return stock(owner, *args, **kwargs)

        def calling(stock: Function) -> Function:
            def call(function: Traced, *args: object, **kwargs: object) -> object:
                if self._is_observing():
                    self.before_call(function)
                return stock(function, *args, **kwargs)

            return call

        writing = dict.fromkeys((Patch.VARIABLE_WRITE, Patch.PLAIN_WRITE, Patch.DRAW), write)
        with around_each(writing), Patch.FUNCTION_CALL.wrapped(calling):
            yield

    def _is_observing(self) -> bool:
        is_ours = self._thread is threading.current_thread() or tf.distribute.get_strategy() is self._strategy
        return self._thread is not None and is_ours and bool(tf.executing_eagerly())

    def begin(self, adopt: Adopt | None) -> None:
        """Without `adopt`, the loop is a custom one."""
        self._thread, self._adopt = threading.current_thread(), adopt or (lambda variable: False)
        self._known = weakref.WeakValueDictionary(held_by(live := walk(self._root)))
        self._functions, self.watches_totals = weakref.WeakKeyDictionary(), adopt is None
        self._has_weights = any(variable.trainable for variable in self._known.values())
        self._values = [one for one in live.resources.values() if isinstance(one, PythonValue) and not self._known]

    def ignore(self, variables: Iterable[tf.Variable]) -> None:
        self._ignored.update({id(replica): replica for one in variables for replica in private.replicas_of(one)})

    def begin_step(self) -> None:
        self._has_updated, self._values_before = False, self._python_values()

    def _python_values(self) -> list[object]:
        return [value.state.serialize() for value in self._values]

    def has_updated(self) -> bool:
        """Tells whether the step under way has used its batch, by writing a weight, or an array in a traced function.

        Where a program has no weights, any variable counts, and where it has no variables, its Python values do.
        """
        return self._has_updated or self._python_values() != self._values_before

    def end(self) -> None:
        self._settle(self._changed())
        for key in self._changed():
            self._note_unsaved(key)
        self._thread, self._watched = None, {}

    def _note_unsaved(self, key: int) -> None:
        if (variable := self._watched[key][0]()) is not None:
            self.unsaved = private.variable_name(variable)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        self._is_evaluating = True
        try:
            yield
        finally:
            self._is_evaluating = False

    def before_call(self, function: Traced) -> None:
        updates = self._functions.get(function)
        if updates is None:
            self._note(written := graphs.variables_written(function))
            self._functions[function] = updates = any(self._learns(one) or _is_array(one) for one in written)
        self._has_updated |= updates

    def _learns(self, variable: tf.Variable) -> bool:
        return bool(variable.trainable) or not (self._has_weights or is_total(variable))

    def _note(self, variables: Iterable[tf.Variable]) -> None:
        for variable in (one for one in variables if id(one) not in self._ignored):
            if self._is_evaluating and is_total(variable):
                self._watched.pop(id(variable), None)
            elif id(variable) not in self._known and (self.watches_totals or not is_total(variable)):
                self._known[id(variable)] = variable
                self._watched[id(variable)] = weakref.ref(variable), print_of(variable)

    def check(self) -> None:
        """Raises if a watched variable has changed, and is neither tracked by now nor can be adopted."""
        changed = self._changed()
        if not changed:
            return
        self._settle(changed)
        if any(key in self._watched for key in changed):
            gc.collect()  # one that the program has dropped is no state
        for variable in (one for key in self._changed() if (one := self._watched[key][0]()) is not None):
            raise UsageError(
                f"the loop has changed the variable {private.variable_name(variable)}, {variable.dtype.name}"
                f"{list(variable.shape or ())}, which is not saved and so would start afresh after a failure. Pass it, "
                "or the layer, optimizer, metric or generator that holds it, to run.track. If it may start afresh, set "
                "recovery.on_untracked to afresh"
            )

    def _settle(self, changed: list[int]) -> None:
        """Stops watching those that are saved, or that may start afresh."""
        held = {*held_by(walk(self._root)), *map(id, self._streams.variables())} if changed else set()
        for key in changed:
            if key in held or self._adopt(self._watched[key][0]()):
                del self._watched[key]
            elif not self._refuses:
                self._note_unsaved(key)
                del self._watched[key]

    def _changed(self) -> list[int]:
        found = []
        for key, (reference, first) in list(self._watched.items()):
            if (variable := reference()) is None:
                del self._watched[key]
            elif first is None:  # the function that wrote it also made it
                self._watched[key] = reference, print_of(variable)
            elif print_of(variable) != first:
                found.append(key)
        return found


def is_total(variable: tf.Variable) -> bool:
    is_on_read = variable.synchronization == tf.VariableSynchronization.ON_READ
    return bool(is_on_read and variable.aggregation != tf.VariableAggregation.MEAN)


def _is_array(variable: tf.Variable) -> bool:
    """Tells a sum of gradients or a statistic from a seed, a counter or a learning rate."""
    return bool(variable.dtype.is_floating and variable.shape.rank and not is_total(variable))


def held_by(live: ObjectGraph) -> Mapping[int, tf.Variable]:
    """Gives every replica of every variable, by its id."""
    found = [
        one for resource in live.resources.values() if isinstance(resource, LooseVariable) for one in resource.replicas
    ]
    found += (one for variable in live.variables().values() for part in variable.parts for one in part.replicas)
    return {id(one): one for one in found}


def print_of(variable: tf.Variable) -> int | None:
    try:
        value = read_replica(variable)
    except (tf.errors.FailedPreconditionError, tf.errors.NotFoundError):
        return None
    return encode(to_value(value)).crc if value.dtype.name in ENCODED else fingerprint(value)
