"""Running a program's step as one process would, although its variables belong to a strategy."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import ClassVar, NamedTuple, TypeVar

import tensorflow as tf

from shardpoint.adapters import graphs, private
from shardpoint.split.layouts import WHOLE, Layout, Way

T = TypeVar("T")


class Deferred(NamedTuple):
    """Is a part of a step that each replica does in its own way, such as an update by a sharded optimizer."""

    layouts: Callable[[list[Layout]], tuple[list[Layout], list[Layout]]]  # from its inputs' to those it takes and gives
    run: Callable[[list[tf.Tensor], list[Layout]], list[tf.Tensor]]

    def way(self, given: list[Layout]) -> Way:
        inputs, outputs = self.layouts(given)
        return Way(inputs, outputs, make=lambda replica, node, tensors: self.run(tensors, inputs), needs_peers=True)


class Alone:
    """Within `entered`, there is no strategy, and each distributed variable is this worker's first replica of it."""

    current: ClassVar["Alone | None"] = None

    def __init__(self, strategy: tf.distribute.Strategy, before_replicas: Callable[[], None] = lambda: None) -> None:
        """`before_replicas` is called before the replicas do what an eager step has deferred to them."""
        self.strategy, self._before_replicas = strategy, before_replicas
        self.deferred: dict[tf.Operation, Deferred] = {}
        self._graph: tf.Graph | None = None

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        self._graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
        Alone.current = self
        try:
            with graphs.without_strategy(), tf.variable_creator_scope(self._create):
                yield
        finally:
            Alone.current = None

    def apart(self, work: Callable[[], T]) -> T:
        """Does the work eagerly and in the strategy's scope. All that `entered` does holds for one thread."""

        def in_scope() -> T:
            with self.strategy.scope():
                return work()

        current, Alone.current = Alone.current, None
        try:
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(in_scope).result()
        finally:
            Alone.current = current

    def _create(self, following: Callable[..., tf.Variable], **arguments: object) -> tf.Variable:
        """A variable that the step makes, as a layer does at its first call, belongs to the strategy as well."""
        first = arguments["initial_value"]
        if tf.is_symbolic_tensor(first) and (first := tf.get_static_value(first)) is None:
            return following(**arguments)
        return self.apart(lambda: graphs.make_variable({**arguments, "initial_value": first}))

    @property
    def can_defer(self) -> bool:
        """Replicas cannot meet inside a loop, a branch or a nested tf.function."""
        return bool(self._graph is (None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()))

    def defer(self, deferred: Deferred, inputs: Sequence[tf.Tensor], stand_in: tf.Tensor = None) -> tf.Tensor:
        """`stand_in` has the shape and dtype of the result, if there is one. Its op takes exactly `inputs`."""
        if self._graph:
            self.deferred[(tf.identity_n(inputs)[0] if stand_in is None else stand_in).op] = deferred
            return stand_in

        def on_replicas() -> tf.Tensor:
            self._before_replicas()
            results = self.strategy.run(lambda: deferred.run(list(inputs), [WHOLE] * len(inputs)))
            return self.strategy.experimental_local_results(results[0])[0] if results else None

        return self.apart(on_replicas)


def distributed_variable(handle: tf.Tensor) -> tf.Variable | None:
    """Gives the variable that a captured tensor is the first replica's handle of, if there is one."""
    return private.container_of(handle) if handle.dtype == tf.resource else None
