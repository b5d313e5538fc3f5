"""The private parts of a Keras variable that say when it gets its first value, and when anything looks at it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras

from shardpoint.adapters import private


def initializing(
    wrap: Callable[[Callable[[Any, Any], None], Any, Any], None],
) -> contextlib.AbstractContextManager[None]:
    """`wrap` takes the stock method, the variable and its initializer."""

    def wrapper(stock: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
        return lambda variable, initializer: wrap(stock, variable, initializer)

    return private.replacing(keras.Variable, "_initialize_with_initializer", wrapper)


@contextlib.contextmanager
def before_any_use(call: Callable[[Any], None]) -> Iterator[None]:
    """Meanwhile each Keras variable is handed to `call` before it is read, written, copied or asked for its handle."""

    def get(variable: Any) -> Any:
        call(variable)
        try:
            return vars(variable)["_value"]
        except KeyError:
            raise AttributeError("_value") from None

    def copying(stock: Any) -> Any:
        def reduce(variable: Any, protocol: int) -> Any:
            call(variable)
            return stock(variable, protocol)

        return reduce

    keras.Variable._value = property(get, lambda variable, value: vars(variable).update(_value=value))
    try:
        with private.replacing(keras.Variable, "__reduce_ex__", copying):
            yield
    finally:
        del keras.Variable._value


def seed_of(initializer: Any) -> int | None:
    """Of one of Keras's own random initializers, which then gives the same numbers whenever it is called."""
    seed = getattr(initializer, "seed", None)
    return seed if type(initializer).__module__.startswith("keras.") and isinstance(seed, int) else None
