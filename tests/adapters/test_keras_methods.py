"""The private methods of Keras that we replace or hook. A release that renames or bypasses one fails here first."""

import contextlib

import keras
import pytest

from shardpoint.adapters import keras_objects, keras_optimizers, patches
from tests.support.tensorflow import mirrored, tf


@contextlib.contextmanager
def counting(thing, method):
    calls = []
    with patches._replacing(
        thing, method, lambda stock: lambda *args, **more: (calls.append(1), stock(*args, **more))[1]
    ):
        yield calls


@pytest.mark.parametrize("method", ["_all_reduce_sum_gradients", "_backend_apply_gradients", "_backend_update_step"])
def test_an_update_goes_through_the_method_that_we_replace(method):
    optimizer = keras.optimizers.SGD()
    with counting(optimizer, method) as calls:
        optimizer.apply([tf.constant(1.0)], [keras.Variable(1.0)])
    assert calls == [1]


@pytest.mark.parametrize(("is_replaced", "expected"), [(False, -2), (True, -1)])
def test_the_replacement_bypasses_the_sum_over_replicas(is_replaced, expected):
    strategy = mirrored(2)
    with strategy.scope():
        weight, optimizer = keras.Variable(0.0), keras.optimizers.SGD(1.0)
        optimizer.build([weight])
    replaced = keras_optimizers.taking_summed_gradients(optimizer)
    with replaced if is_replaced else contextlib.nullcontext():
        strategy.run(lambda: optimizer.apply([tf.constant(1.0)], [weight]))
    assert float(weight.numpy()) == expected


@pytest.mark.parametrize(
    "method",
    [
        "_get_variable_index",
        "_clip_gradients",
        "_apply_weight_decay",
        "_backend_reset_gradient_accumulators",
        "_backend_increment_gradient_accumulators",
        "_update_model_variables_moving_average",
    ],
)
def test_keras_accumulates_with_the_methods_that_we_call_in_its_place(method):
    optimizer = keras.optimizers.SGD(gradient_accumulation_steps=2, use_ema=True, ema_overwrite_frequency=1)
    weight = keras.Variable(1.0)
    with counting(optimizer, method) as calls:
        for _ in range(2):
            optimizer.apply([tf.constant(1.0)], [weight])
    assert calls


def test_a_layer_and_a_variable_are_made_by_the_methods_that_a_restore_hooks():
    layer = keras.layers.Dense(1)
    with counting(layer, keras_objects.build_method(layer).names[0]) as calls:
        layer(tf.ones((1, 1)))
    assert calls == [1]
    with contextlib.ExitStack() as stack:
        with keras.StatelessScope():
            variable = keras.Variable("ones", shape=(1,))
            assert keras_objects.is_unborn(variable)
            calls = stack.enter_context(counting(variable, *patches.Patch.VARIABLE_MADE.names))
        assert calls == [1]
