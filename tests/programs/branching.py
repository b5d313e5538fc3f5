"""A custom loop in which each example reaches other weights, and each replica runs only what its examples need."""

import json
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from . import contrastive

X = np.random.default_rng(0).normal(size=(6, 3)).astype("float32")
# For each step, the branch of each of three pairs of examples. Branch 3 reaches no weight.
ROUTES = [(0, 0, 1), (2, 1, 0), (2, 2, 2), (0, 3, 3), (2, 4, 2), (1, 1, 1)]


def make(layers=keras.layers):
    first, second, never = (layers.Dense(2, kernel_initializer="ones") for _ in range(3))
    table = layers.Embedding(4, 2, embeddings_initializer="ones")
    first(X), second(X), never(X), table(np.arange(2))
    branches = [
        first,
        lambda x: second(2 * x),
        lambda x: table(tf.cast(x[:, 0] > 0, tf.int32)) * x[:, 1:],
        lambda x: x[:, :2],
        lambda x: tf.pad(x, [[0, 0], [0, 1]]) @ table.embeddings,
    ]
    return branches, [weight for layer in (first, second, never, table) for weight in layer.weights]


def plain(optimizer, layers=keras.layers):
    branches, weights = make(layers)
    optimizer.build(weights) if hasattr(optimizer, "build") else None
    for route in ROUTES:
        with tf.GradientTape() as tape:
            outputs = [branches[branch](x) for branch, x in zip(route, tf.split(X, 3), strict=True)]
            loss = getattr(optimizer, "scale_loss", tf.identity)(tf.reduce_mean(tf.concat(outputs, 0) ** 2))
        pairs = zip(tape.gradient(loss, weights), weights, strict=True)
        optimizer.apply_gradients([pair for pair in pairs if pair[0] is not None])
    if getattr(optimizer, "use_ema", False):
        optimizer.finalize_variable_values(weights)
    return [weight.numpy() for weight in weights]


def on_three_replicas(run, make_optimizer, is_traced, layers=keras.layers, passes_reached=False):
    with run.strategy.scope():
        (branches, weights), optimizer = make(layers), make_optimizer()
        optimizer.build(weights) if passes_reached else None
    run.track(weights=weights, optimizer=optimizer)
    devices = 3 // run.world_size

    def replica_step(x, route):
        replica = tf.get_static_value(tf.distribute.get_replica_context().replica_id_in_sync_group)
        with tf.GradientTape() as tape:
            losses = branches[route[replica % devices]](x) ** 2
        reached = [weights[:2], weights[2:4], weights[6:], [], weights[6:]][route[replica % devices]]
        run.minimize(optimizer, losses, reached if passes_reached else weights, tape=tape)

    def step(x, route):
        run.strategy.run(replica_step, (x, route))

    step = tf.function(step) if is_traced else step
    for x in run.batches(X, 6, shuffle=False):
        step(x, ROUTES[run.step][run.rank * devices :][:devices])  # so each worker traces again at other steps
    if getattr(optimizer, "use_ema", False):
        optimizer.finalize_variable_values(weights)
    return [weight.numpy() for weight in weights]


def decaying():
    return keras.optimizers.AdamW(0.1, weight_decay=0.5)


def train(run, out, name):
    is_traced = name != "eager"
    weights = contrastive.on_replicas(run, True) if name == "gathering" else on_three_replicas(run, decaying, is_traced)
    Path(out, f"weights-{run.rank}.json").write_text(json.dumps([weight.tolist() for weight in weights]))
