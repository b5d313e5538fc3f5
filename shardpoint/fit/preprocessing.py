"""The preprocessor of a keras-hub model, which that model's own `fit` maps over its data."""

import functools
import threading
from collections.abc import Callable

import keras
import tensorflow as tf

from shardpoint.adapters import graphs, keras_preprocessing, private
from shardpoint.adapters.dataset_ops import Traced
from shardpoint.data.tfdata import draws
from shardpoint.fit.shapes import Shapes, spec_of
from shardpoint.format.dtypes import Nest

_Keyed = Callable[[list[tf.Tensor], tuple[int, ...]], Nest]


class Preprocessor:
    """It is traced, as in tf.data, since a tokenizer that runs eagerly traces its own loop again for each batch.

    Its random numbers, such as the masks of a masked language model, follow from a key.
    """

    def __init__(self, preprocess: Callable[..., Nest]) -> None:
        self._preprocess, self._lock = preprocess, threading.Lock()
        self._shapes, self._traces = Shapes(relaxes=True), dict[str, _Keyed]()
        keras_preprocessing.retracing[self] = self._traces

    def __call__(self, share: Nest, key: tuple[int, ...]) -> Nest:
        with self._lock:
            spec = self._shapes.choose(tf.nest.map_structure(_with_any_rows, share))
            call = self._traces[repr(spec)] = self._traces.get(repr(spec)) or self._trace(spec)
        with tf.device(private.HOST):  # on every thread, or TensorFlow would prepare the graph for each
            return call([one for one in tf.nest.flatten(share, expand_composites=True) if one is not None], key)

    def _trace(self, spec: Nest) -> _Keyed:
        function = tf.function(lambda share: self._preprocess(*keras.utils.unpack_x_y_sample_weight(share)))
        traced = function.get_concrete_function(spec)
        if not draws.needs_keys(traced):
            return lambda tensors, key: graphs.call(traced, tensors)
        return functools.partial(_by_key, traced, draws.keyed_function(traced))


def _by_key(traced: Traced, keyed: Traced, tensors: list[tf.Tensor], key: tuple[int, ...]) -> Nest:
    results = iter(graphs.call(keyed, [draws.key_of(*key), *tensors, *traced.captured_inputs]))
    like = traced.structured_outputs
    return tf.nest.map_structure(lambda one: one if one is None else next(results), like, expand_composites=True)


def _with_any_rows(part: Nest) -> tf.TypeSpec | None:
    if isinstance(part, tf.Tensor) and part.shape.rank:
        return tf.TensorSpec([None, *part.shape[1:]], part.dtype)
    return spec_of(part)
