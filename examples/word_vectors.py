"""Skip-gram word vectors with negative sampling, in tables whose rows are spread over the workers."""

import re
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import shardpoint
from examples.text import english, windows

REACH = 2  # words on each side that count as context
NEGATIVES = 4


def train(
    run: shardpoint.Run, export_url: str, width: int = 32, learning_rate: float = 0.01, batch_size: int = 512
) -> None:
    vocabulary, ids = np.unique(re.findall(r"[a-z]+", english().lower()), return_inverse=True)
    with run.strategy.scope():
        words = shardpoint.ShardedEmbedding(run, len(vocabulary), width, name="words")
        contexts = shardpoint.ShardedEmbedding(run, len(vocabulary), width, name="contexts")
        optimizer = keras.optimizers.Adam(learning_rate)
    run.track(words=words, contexts=contexts, optimizer=optimizer)

    def with_negatives(window: Any, seed: int) -> tuple[Any, Any]:
        negatives = ids[np.random.default_rng(seed).integers(len(ids), size=NEGATIVES)]
        return window[REACH], np.concatenate([np.delete(window, REACH), negatives])

    def replica_step(batch: Any) -> Any:
        centres, others = batch
        is_context = tf.constant([1.0] * 2 * REACH + [0.0] * NEGATIVES)
        with tf.GradientTape() as tape:
            scores = tf.einsum("bw,bow->bo", words(centres), contexts(others))
            losses = tf.nn.sigmoid_cross_entropy_with_logits(tf.broadcast_to(is_context, tf.shape(scores)), scores)
        run.minimize(optimizer, losses, words.trainable_variables + contexts.trainable_variables, tape=tape)
        return losses

    step = tf.function(lambda batch: run.strategy.run(replica_step, args=(batch,)))
    for batch in run.batches(windows(ids, 2 * REACH + 1, stride=1), batch_size, map=with_negatives):
        with run.recoverable():
            run.log(loss=step(batch))

    served = tf.Module()
    served.words, served.vocabulary = words, tf.Variable(vocabulary.tolist(), trainable=False)
    served.embed = tf.function(lambda ids: words(ids), input_signature=[tf.TensorSpec([None], tf.int64)])
    run.export(served, export_url, signatures=served.embed)
