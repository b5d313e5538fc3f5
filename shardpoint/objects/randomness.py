"""The random streams of Python and NumPy that a program has given no seed."""

import contextlib
import functools
import random
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np


class Unseeded:
    """Has `np.random.default_rng()` take its seed from the run's, and not from the system.

    A split that it makes is then the same on all workers and after each restart. A loop turns that off.
    """

    def __init__(self) -> None:
        self.is_on = True
        self.generators: list[np.random.Generator] = []
        self._stock = np.random.default_rng

    def install(self, of_run: int) -> None:
        @functools.wraps(self._stock)
        def default_rng(seed: Any = None) -> np.random.Generator:
            if seed is not None or not self.is_on or threading.current_thread() is not thread:
                return self._stock(seed)
            self.generators.append(self._stock([of_run, 1, len(self.generators)]))
            return self.generators[-1]

        thread, self.is_on, self.generators = threading.current_thread(), True, []
        np.random.default_rng = default_rng

    def reseed(self, *parts: int) -> None:
        """Gives each generator that it has seeded another stream."""
        for generator in self.generators:
            generator.bit_generator.state = self._stock([int(generator.integers(1 << 62)), *parts]).bit_generator.state


unseeded = Unseeded()  # one for the process, like the function that it replaces


def python_mark() -> Callable[[], None]:
    """Gives a function that puts them back to where they are now."""
    states = random.getstate(), np.random.get_state()
    others = [(one.bit_generator, one.bit_generator.state) for one in unseeded.generators]

    def put_back() -> None:
        random.setstate(states[0])
        np.random.set_state(states[1])
        for bit_generator, state in others:
            bit_generator.state = state

    return put_back


@contextlib.contextmanager
def python_held() -> Iterator[None]:
    """What is drawn meanwhile does not move them."""
    put_back = python_mark()
    try:
        yield
    finally:
        put_back()


@contextlib.contextmanager
def python_seeded(seed: int) -> Iterator[None]:
    with python_held():
        random.seed(seed)
        np.random.seed(seed)
        yield


def python_state() -> list[Any]:
    """Gives the state of the global streams, as JSON can hold it."""
    kind, words, *rest = np.random.get_state()
    return [random.getstate(), [kind, np.asarray(words).tolist(), *rest], len(unseeded.generators)]


def set_python_state(state: list[Any]) -> None:
    (version, words, gauss), of_numpy, _ = state
    random.setstate((version, tuple(words), gauss))
    np.random.set_state(tuple(of_numpy))


@contextlib.contextmanager
def with_python_state(state: list[Any]) -> Iterator[None]:
    """Within the block, all that has no seed of its own draws as it would in the process that gave the state."""
    before = unseeded.is_on, unseeded.generators
    with python_held():
        set_python_state(state)
        unseeded.is_on, unseeded.generators = True, [np.random.default_rng(0)] * state[2]
        try:
            yield
        finally:
            unseeded.is_on, unseeded.generators = before
