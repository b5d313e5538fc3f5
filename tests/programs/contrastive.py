"""A custom loop whose loss compares each example with all others of the batch."""

import keras
import numpy as np
import tensorflow as tf

X = np.random.default_rng(0).normal(size=(9, 3)).astype("float32")


def losses_of(layer, x, gather):
    with tf.GradientTape() as tape:
        tape.watch(x)
        own = layer(x)
        spread = tf.reduce_logsumexp(own @ tf.transpose(gather(own)), 1) + tf.reduce_sum(own * gather(own)[-1], 1)
    return spread + tf.reduce_sum(tape.gradient(spread, x) ** 2, 1)


def parts():
    layer = keras.layers.Dense(2, "tanh", kernel_initializer=keras.initializers.RandomNormal(0, 0.5, seed=1))
    layer.build(X.shape)
    return layer, keras.optimizers.SGD(0.1)


def plain():
    layer, optimizer = parts()
    for x in (X[:7], X[7:]):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(losses_of(layer, tf.constant(x), tf.identity))
        optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)
    return layer.get_weights()


def on_replicas(run, is_traced):
    """On three replicas the shares are uneven, and then one is empty."""
    with run.strategy.scope():
        layer, optimizer = parts()
    run.track(layer=layer, optimizer=optimizer)

    def replica_step(x):
        with tf.GradientTape() as tape:
            losses = losses_of(layer, x, run.all_gather)
        run.minimize(optimizer, losses, layer.weights, tape=tape)

    def step(x):
        run.strategy.run(replica_step, (x,))

    step = tf.function(step) if is_traced else step
    for x in run.batches(tf.data.Dataset.from_tensor_slices(X).batch(7)):
        step(x)
        run.barrier()
    return layer.get_weights()
