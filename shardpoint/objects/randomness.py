"""The global random streams of Python and NumPy."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np


@contextlib.contextmanager
def python_held() -> Iterator[None]:
    """What is drawn meanwhile does not move them."""
    states = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


@contextlib.contextmanager
def python_seeded(seed: int) -> Iterator[None]:
    with python_held():
        random.seed(seed)
        np.random.seed(seed)
        yield
