"""The first value of one box of a variable, which is the same however the variable is cut."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from shardpoint.adapters import keras_objects
from shardpoint.errors import UsageError
from shardpoint.format.dtypes import Array, Shape
from shardpoint.format.slices import Slice

Draw = Callable[[np.random.Generator, Shape], Array]

_TILE_ELEMENTS = 1 << 18  # drawn from one seed
_TRUNCATED_DEVIATION = 0.87962566103423978  # of a standard normal that is cut off at 2


def fill(out: Array, box: Slice, shape: Shape, initializer: keras.Initializer, seeds: list[int]) -> None:
    """`seeds` serve unless the initializer has been given its own."""
    kinds = keras.initializers
    if type(initializer) in (kinds.Zeros, kinds.Ones, kinds.Constant):
        value = getattr(initializer, "value", isinstance(initializer, kinds.Ones))
        out[...] = np.broadcast_to(value, shape)[box.index_in(Slice.whole(shape))]
        return
    draw, given = _distribution(initializer, shape), initializer.get_config()["seed"]
    seeds = [given % (1 << 64)] if isinstance(given, int) else seeds
    for tile, common in _tiles(Slice.whole(shape), box):
        drawn = draw(np.random.default_rng([*seeds, *tile.start]), tile.shape)
        out[common.index_in(box)] = drawn[common.index_in(tile)]


def _tiles(tile: Slice, box: Slice) -> Iterator[tuple[Slice, Slice]]:
    if (common := tile.overlap(box)) is None:
        return
    if tile.size <= _TILE_ELEMENTS:
        yield tile, common
        return
    length = max(tile.shape)
    axis, half = tile.shape.index(length), length // 2
    yield from _tiles(tile.along(axis, 0, half), box)
    yield from _tiles(tile.along(axis, half, length - half), box)


def _distribution(given: Any, shape: Shape) -> Draw:
    kinds, call = keras.initializers, type(given).__call__
    if call is kinds.RandomUniform.__call__:
        return _uniform(given.minval, given.maxval)
    if call is kinds.RandomNormal.__call__:
        return _normal(given.mean, given.stddev, math.inf)
    if call is kinds.TruncatedNormal.__call__:
        return _normal(given.mean, given.stddev, 2.0)
    if call is not kinds.VarianceScaling.__call__:
        raise UsageError(
            f"the initializer {getattr(given, '__name__', type(given).__name__)} can make only a whole tensor. Use a "
            "constant, uniform, normal, Glorot, He or LeCun one, or assign each worker's part afterwards"
        )
    fan_in, fan_out = keras_objects.fans(given, shape)
    fan = {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}[given.mode]
    deviation = math.sqrt(given.scale / max(fan, 1))
    if given.distribution == "uniform":
        return _uniform(-math.sqrt(3) * deviation, math.sqrt(3) * deviation)
    if given.distribution == "truncated_normal":
        return _normal(0.0, deviation / _TRUNCATED_DEVIATION, 2.0)
    return _normal(0.0, deviation, math.inf)


def _uniform(low: float, high: float) -> Draw:
    return lambda generator, shape: generator.uniform(low, high, shape)


def _normal(mean: float, deviation: float, limit: float) -> Draw:
    def draw(generator: np.random.Generator, shape: Shape) -> Array:
        values = generator.standard_normal(shape)
        while (outside := np.abs(values) > limit).any():
            values[outside] = generator.standard_normal(outside.sum())
        return mean + deviation * values

    return draw
