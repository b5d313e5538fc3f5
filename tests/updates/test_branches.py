"""run.minimize makes plain Keras's update when the replicas reach different weights."""

import keras
import numpy as np
import pytest
import tf_keras

from shardpoint.errors import UsageError
from tests.programs import branching
from tests.support.alone import train
from tests.support.tensorflow import tf

OPTIMIZERS = {
    "decay": branching.decaying,
    "average": lambda: keras.optimizers.SGD(0.1, 0.5, use_ema=True, ema_momentum=0.5, ema_overwrite_frequency=4),
    "scaled": lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1, 0.5)),
    "tf-keras": lambda: tf_keras.optimizers.Adam(0.1, jit_compile=False),
    "tf-keras, legacy": lambda: tf_keras.optimizers.legacy.RMSprop(0.1),
}


@pytest.mark.parametrize(
    ("name", "is_traced", "passes_reached"),
    [
        ("decay", False, False),
        ("decay", True, True),
        *(pytest.param(name, True, False, marks=[pytest.mark.soak] * (name != "tf-keras")) for name in OPTIMIZERS),
    ],
)
def test_replicas_may_take_different_branches(tmp_path, name, is_traced, passes_reached):
    layers, make = tf_keras.layers if "tf-keras" in name else keras.layers, OPTIMIZERS[name]
    found = []
    train(
        lambda run: found.extend(branching.on_three_replicas(run, make, is_traced, layers, passes_reached)),
        tmp_path,
        len(branching.ROUTES),
        replicas=3,
    )
    for weight, expected in zip(found, branching.plain(make(), layers), strict=True):
        np.testing.assert_allclose(weight, expected, atol=2e-5)


@pytest.mark.parametrize("is_traced", [False, True])
def test_a_loss_that_no_replica_can_differentiate_is_refused(tmp_path, is_traced):
    def function(run):
        with run.strategy.scope():
            weight, optimizer = keras.Variable(1.0), keras.optimizers.SGD()
        run.track(weight=weight, optimizer=optimizer)

        def step(x):
            with tf.GradientTape() as tape:
                losses = x * 2
            run.minimize(optimizer, losses, [weight], tape=tape)

        for x in run.batches(branching.X, 6):
            (tf.function if is_traced else lambda f: f)(lambda x: run.strategy.run(step, (x,)))(x)

    with pytest.raises(
        tf.errors.InvalidArgumentError if is_traced else UsageError, match="depend on none of the variables"
    ):
        train(function, tmp_path, 1, replicas=2)
