"""A small transformer that predicts the next byte of English; and the same body, fine-tuned under a new head."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

import shardpoint
from examples.text import english, windows

CONTEXT = 48


class Positions(keras.layers.Layer):  # type: ignore[misc]
    def build(self, shape: tuple[int, ...]) -> None:
        self.table = self.add_weight(shape=shape[1:], initializer="random_normal", name="table")

    def call(self, x: Any) -> Any:
        return x + self.table


def transformer(width: int, depth: int, dropout: float) -> Any:
    tokens = keras.Input((CONTEXT,), dtype="int32")
    x = Positions()(keras.layers.Embedding(256, width)(tokens))
    for _ in range(depth):
        normal = keras.layers.LayerNormalization()(x)
        attended = keras.layers.MultiHeadAttention(4, width // 4)(normal, normal, use_causal_mask=True)
        x += keras.layers.Dropout(dropout)(attended)
        hidden = keras.layers.Dense(4 * width, "relu")(keras.layers.LayerNormalization()(x))
        x += keras.layers.Dropout(dropout)(keras.layers.Dense(width)(hidden))
    return keras.Model(tokens, keras.layers.LayerNormalization()(x), name="body")


def _text() -> Any:
    return np.frombuffer(english().encode(), np.uint8).astype(np.int32)


def _loop(run: shardpoint.Run, body: Any, head: Any, optimizer: Any, examples: Any, batch_size: int) -> None:
    def replica_step(batch: Any) -> Any:
        tokens, targets = batch
        with tf.GradientTape() as tape:
            logits = head(body(tokens, training=True))
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(targets, logits)
        run.minimize(optimizer, losses, body.trainable_variables + head.trainable_variables, tape=tape)
        return losses

    step = tf.function(lambda batch: run.strategy.run(replica_step, args=(batch,)))
    for batch in run.batches(examples, batch_size):
        with run.recoverable():
            run.log(loss=step(batch))


def train(
    run: shardpoint.Run,
    learning_rate: float = 2e-3,
    batch_size: int = 48,
    width: int = 64,
    depth: int = 2,
    dropout: float = 0.1,
) -> None:
    with run.strategy.scope():
        body, head = transformer(width, depth, dropout), keras.layers.Dense(256, name="next_byte")
        head.build((None, CONTEXT, width))
        optimizer = keras.optimizers.Adam(learning_rate, global_clipnorm=1.0)
        optimizer.build(body.trainable_variables + head.trainable_variables)  # or the first step is traced twice
    run.track(body=body, head=head, optimizer=optimizer)
    text = windows(_text(), CONTEXT + 1, stride=16)
    _loop(run, body, head, optimizer, (text[:, :-1], text[:, 1:]), batch_size)


def finetune(
    run: shardpoint.Run, learning_rate: float = 5e-4, batch_size: int = 48, width: int = 64, depth: int = 2
) -> None:
    """Tells at each byte whether a word ends there."""
    with run.strategy.scope():
        body, head = transformer(width, depth, dropout=0.1), keras.layers.Dense(2, name="word_end")
        head.build((None, CONTEXT, width))
        optimizer = keras.optimizers.Adam(learning_rate)
        optimizer.build(body.trainable_variables + head.trainable_variables)
    run.track(body=body, head=head, optimizer=optimizer)
    text = windows(_text(), CONTEXT + 1, stride=16)
    _loop(run, body, head, optimizer, (text[:, :-1], (text[:, 1:] == ord(" ")).astype(np.int32)), batch_size)
