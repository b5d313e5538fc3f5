"""What is particular to a tf-keras model in `run.fit`. tf-keras need not be installed, so this never imports it."""

import contextlib
import itertools
import sys
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from shardpoint.adapters.keras_objects import is_tf_keras
from shardpoint.adapters.patches import Function, Patch, Scope


def is_model(thing: object) -> bool:
    return is_tf_keras(type(thing), "Model")


def is_optimizer(thing: object) -> bool:
    return any(is_tf_keras(type(thing), name) for name in ("_BaseOptimizer", "OptimizerV2", "BaseLossScaleOptimizer"))


def is_compiled(model: Any) -> bool:
    return bool(model._is_compiled if is_model(model) else isinstance(model, keras.Model) and model.compiled)


def model_class() -> type:
    return sys.modules["tf_keras"].Model  # type: ignore[no-any-return]


def counters(model: Any) -> list[tf.Variable]:
    """Gives the variables in which `evaluate` and `predict` count their batches. They are no state."""
    return [model._train_counter, model._test_counter, model._predict_counter]


@contextlib.contextmanager
def without_strategy(model: Any) -> Iterator[None]:
    strategy, vars(model)["_distribution_strategy"] = model._distribution_strategy, None
    try:
        yield
    finally:
        vars(model)["_distribution_strategy"] = strategy


def as_compiled(model: Any) -> Scope:
    """In `fit`, a layer is as trainable as it was at `compile`."""
    scope: Scope = sys.modules["tf_keras.src.engine.training_utils"].RespectCompiledTrainableState(model)
    return scope


def has_stock_step(model: Any) -> bool:
    return is_model(model) and type(model).train_step is model_class().train_step  # type: ignore[attr-defined]


def build_eagerly(model: Any, data: object) -> None:
    """Makes the weights and the metrics of a model with the stock step, by a test step that is then forgotten."""
    if has_stock_step(model):
        model_class().test_step(model, data)  # type: ignore[attr-defined]
        model.reset_metrics()


def build_for(model: Any, spec: object) -> None:
    """Makes the weights by tracing a call on a batch of training data."""
    unpack = sys.modules["tf_keras"].utils.unpack_x_y_sample_weight
    tf.function(lambda data: model(unpack(data)[0], training=False), autograph=False).get_concrete_function(spec)


def make_rates(optimizer: object) -> None:
    """A legacy optimizer makes the variable of its learning rate only when that is first read."""
    if is_tf_keras(type(inner := getattr(optimizer, "inner_optimizer", optimizer)), "OptimizerV2"):
        inner._create_hypers()  # type: ignore[attr-defined]


def unfused() -> Scope:
    """Its normalization layers use one op for their moments and their result, which needs the whole batch."""
    return Patch.FUSED_NORM.around(_normalized)


def _normalized(
    stock: Function,
    x: tf.Tensor,
    scale: tf.Tensor,
    offset: tf.Tensor,
    mean: tf.Tensor,
    variance: tf.Tensor,
    *,
    epsilon: float,
    exponential_avg_factor: tf.Tensor,
    data_format: str,
    is_training: bool,
    name: str | None,
) -> tuple[tf.Tensor, ...]:
    """Gives what the fused op gives. Its moving variance is the unbiased one."""
    values, channel = tf.cast(x, tf.float32), 1 if data_format.startswith("NC") else x.shape.rank - 1
    axes = [axis for axis in range(x.shape.rank) if axis != channel]

    def along_channels(vector: tf.Tensor) -> tf.Tensor:
        return tf.reshape(vector, [-1 if axis == channel else 1 for axis in range(x.shape.rank)])

    used = tf.nn.moments(values, axes) if is_training else (mean, variance)
    factors = (along_channels(tf.convert_to_tensor(one)) for one in (*used, offset, scale))
    result = tf.cast(tf.nn.batch_normalization(values, *factors, epsilon), x.dtype)
    if not is_training:
        return result, mean, variance, None, None, None
    count = tf.cast(tf.reduce_prod(tf.gather(tf.shape(x), axes)), tf.float32)
    now = used[0], used[1] * count / tf.maximum(count - 1, 1)
    if tf.is_tensor(weight := exponential_avg_factor) or weight not in (None, 1):
        now = (1 - weight) * mean + weight * now[0], (1 - weight) * variance + weight * now[1]
    return result, *now, None, None, None


class Seeds:
    """By default a random layer draws from a stream inside its op, which nothing can save. It gets a generator."""

    def __init__(self, seed: int) -> None:
        self._seeds = itertools.count(seed * 1_000_003 + 1)

    def installed(self) -> Scope:
        def begin(stock: Function, stream: Any) -> None:
            if stream._rng_type == stream.RNG_LEGACY_STATEFUL:
                stream._rng_type, stream._built = stream.RNG_STATEFUL, False
                stream._seed = next(self._seeds) if stream._seed is None else stream._seed
            stock(stream)

        return Patch.TF_KERAS_RANDOM.around(begin, on=sys.modules["tf_keras.src.backend"].RandomGenerator)


def as_pydataset(data: Any) -> Any:
    """Gives a PyDataset for a Sequence, and anything else as it is. The two share their attributes."""
    if not is_tf_keras(type(data), "Sequence"):
        return data
    begun: list[bool] = []

    class Batches(keras.utils.PyDataset):  # type: ignore[misc]
        workers, use_multiprocessing, max_queue_size = 1, False, 10

        def __len__(self) -> int:
            return len(data)

        def __getitem__(self, index: int) -> object:
            return data[index]

    class WithHook(Batches):
        """Unlike Keras 3, tf-keras calls the hook only after an epoch."""

        def on_epoch_begin(self) -> None:
            begun[:] = [True]

        def on_epoch_end(self) -> None:
            if begun and begun.pop():
                data.on_epoch_end()

    batches = object.__new__(Batches if data.on_epoch_end.__module__.startswith("tf_keras") else WithHook)
    batches.__dict__ = vars(data)
    return batches


def start_at(model: Any, epoch: int | None) -> None:
    """Has the `fit` that is beginning start at an epoch, in the way that BackupAndRestore does."""

    class Start:
        def maybe_load_initial_counters_from_ckpt(self, *args: object, **kwargs: object) -> tuple[int | None, int]:
            vars(model)["_training_state"] = None
            return epoch, 0

    vars(model)["_training_state"] = None if epoch is None else Start()
