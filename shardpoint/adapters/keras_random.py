"""Keras's global seed generator, of which each thread would make its own."""

from collections.abc import Callable
from typing import Any

from keras.src.random import seed_generator

from shardpoint.adapters import private


def drawing_from(choose: Callable[[], Any]) -> Any:
    """Meanwhile keras.random takes its seeds from the chosen generator, wherever it is given none."""
    return private.replacing(seed_generator, "global_seed_generator", lambda _: choose)
