"""Keras scripts for well-known kinds of model. Those in ORDINARY must run without gathering anything."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, losses, ops

from .method_parts import IMAGES, LABELS, LENGTHS, ROWS, WORDS, N, Trainer, compiled, entropy, method, net

ORDINARY = ("image_classifier", "language_model", "language_model_with_its_own_step", "recurrent_tagger", "wavenet")
ORDINARY += ("padded_batches", "text_classifier")
LOGITS = {"from_logits": True}


def classifier(*parts, **options):
    loss = losses.SparseCategoricalCrossentropy(**LOGITS)
    return compiled(keras.Sequential(list(parts)), loss, metrics=["accuracy"], **options)


@method(IMAGES, LABELS, validation_data=(IMAGES[:7], LABELS[:7]))
def image_classifier():
    return classifier(
        keras.Input((8, 8, 2)),
        *(layers.RandomFlip(), layers.RandomRotation(0.1), layers.GaussianNoise(0.1)),
        *(layers.Conv2D(3, 3, use_bias=False), layers.BatchNormalization(), layers.ReLU(), layers.MaxPooling2D()),
        *(layers.SeparableConv2D(3, 2), layers.SpatialDropout2D(0.2), layers.Flatten(), layers.Dense(3)),
    )


class Block(layers.Layer):
    """Adds learned positions, and attends to earlier tokens."""

    def __init__(self):
        super().__init__()
        self.places, self.attend = layers.Embedding(6, 4), layers.MultiHeadAttention(2, 2, dropout=0.1)
        self.norm, self.drop, self.supports_masking = layers.LayerNormalization(), layers.Dropout(0.1), True

    def call(self, x, training=False):
        x = x + self.places(ops.arange(ops.shape(x)[1]))
        return self.norm(x + self.drop(self.attend(x, x, use_causal_mask=True, training=training), training=training))


def transformer():
    return keras.Input((None,), dtype="int64"), layers.Embedding(11, 4, mask_zero=True), Block(), layers.Dense(11)


@method(WORDS[:, :-1], WORDS[:, 1:])
def language_model():
    return classifier(*transformer())


@method(WORDS)
def language_model_with_its_own_step():
    def loss(model, words):
        each = tf.nn.sparse_softmax_cross_entropy_with_logits(words[:, 1:], model.net(words[:, :-1], training=True))
        counted = tf.cast(words[:, 1:] > 0, tf.float32)
        return tf.reduce_sum(each * counted) / tf.reduce_sum(counted)

    return Trainer(loss, net=keras.Sequential(list(transformer())))


def bucketed():
    rows = tf.data.Dataset.from_tensor_slices((WORDS, LENGTHS)).map(lambda row, n: (row[: n - 1], row[1:n]))
    return (rows.bucket_by_sequence_length(lambda x, _: tf.size(x), [4, 5], [7, 4, 3]),)


@method(bucketed)
def padded_batches():
    return classifier(*transformer())


@method(WORDS, WORDS % 3)
def recurrent_tagger():
    recurrent = layers.Bidirectional(layers.LSTM(3, return_sequences=True, dropout=0.2))
    embedding, norm = layers.Embedding(11, 3, mask_zero=True), layers.BatchNormalization()
    return classifier(keras.Input((6,), dtype="int64"), embedding, norm, recurrent, layers.Dense(3))


@method(ROWS[:16, :, None], ROWS[:16, :1])
def stateful_forecaster():
    parts = [keras.Input(batch_shape=(8, 6, 1)), layers.GRU(3, stateful=True), layers.Dense(1)]
    return compiled(keras.Sequential(parts), "mse")


@method(ROWS[..., None], WORDS % 3)
def wavenet():
    dilated = (layers.Conv1D(3, 2, padding="causal", dilation_rate=rate, activation="tanh") for rate in (1, 2))
    return classifier(keras.Input((6, 1)), *dilated)


TEXTS = [" ".join("abcdefghijk"[word] for word in row if word) for row in WORDS]


@method(lambda: (tf.constant(TEXTS), LABELS))
def text_classifier():
    words = layers.TextVectorization(vocabulary=list("abcdefghijk"), output_sequence_length=6)
    pooled = layers.Embedding(13, 3), layers.GlobalAveragePooling1D()
    return classifier(keras.Input((), dtype="string"), words, *pooled, layers.Dense(3))


@method(ROWS, WORDS[:, :2] % 3 + 1)
def speech_with_ctc():
    frames = [keras.Input((6,)), layers.Reshape((6, 1)), layers.Conv1D(4, 2, padding="same"), layers.Dense(4)]
    return compiled(keras.Sequential(frames), losses.CTC())


class Experts(layers.Layer):
    """Sends each example to one expert, which takes only the first three of a batch."""

    def __init__(self):
        super().__init__()
        self.gate, self.experts = layers.Dense(3, "softmax"), [layers.Dense(5, "tanh") for _ in range(3)]

    def call(self, x):
        scores = self.gate(x)
        chosen = tf.one_hot(tf.argmax(scores, 1), 3)
        self.add_loss(3 * tf.reduce_sum(tf.reduce_mean(scores, 0) * tf.reduce_mean(chosen, 0)))
        taken = chosen * tf.cast(tf.cumsum(chosen, 0) <= 3, tf.float32) * scores
        return tf.einsum("be,bed->bd", taken, tf.stack([expert(x) for expert in self.experts], 1))


@method(ROWS, LABELS)
def mixture_of_experts():
    return classifier(keras.Input((6,)), Experts(), layers.Dense(3))


def graphs():
    def batches():
        random = np.random.default_rng(0)
        for nodes, edges in ((9, 14), (7, 11), (10, 20)):
            yield ROWS[:nodes], random.integers(0, nodes, (edges, 2)), np.arange(nodes) % 2, LABELS[:2], np.int32(2)

    shapes = {"float32": [(None, 6)], "int64": [(None, 2), (None,), (None,)], "int32": [()]}
    specs = tuple(tf.TensorSpec(shape, dtype) for dtype, of_one in shapes.items() for shape in of_one)
    dataset = tf.data.Dataset.from_generator(batches, output_signature=specs).map(lambda *parts: (parts,))
    # Where Keras 3.15 runs into the end of the data, it still counts that step in its metrics and its optimizer.
    return (dataset.apply(tf.data.experimental.assert_cardinality(3)),)


@method(graphs)
def graph_network():
    def loss(model, data):
        nodes, edges, owners, labels, count = data[0]
        for layer in model.rounds:
            sent = layer(tf.concat([tf.gather(nodes, edges[:, end]) for end in range(2)], 1))
            nodes += tf.math.unsorted_segment_mean(sent, edges[:, 0], tf.shape(nodes)[0])
        return entropy(labels, model.head(tf.math.unsorted_segment_sum(nodes, owners, count)))

    return Trainer(loss, rounds=[net(12, 6), net(12, 6)], head=layers.Dense(3))


@method(lambda: (tf.data.Dataset.from_tensor_slices((tf.RaggedTensor.from_tensor(WORDS, LENGTHS), LABELS)).batch(8),))
def bags_of_ragged_ids():
    def loss(model, data):
        return entropy(data[1], tf.reduce_mean(tf.ragged.map_flat_values(model.table, data[0]), 1))

    return Trainer(loss, table=layers.Embedding(11, 3))


@method(ROWS, np.arange(N) * 5 % N / N)
def survival_analysis():
    def partial_likelihood(times, risks):
        risks = tf.gather(risks[:, 0], tf.argsort(tf.reshape(times, [-1]), direction="DESCENDING"))
        return tf.reduce_mean(tf.math.cumulative_logsumexp(risks) - risks)

    return compiled(net(6, 1), partial_likelihood)


class Sometimes(layers.Layer):
    """Skips its layer for a whole batch, at random."""

    def __init__(self):
        super().__init__()
        self.dense, self.seeds = layers.Dense(6, "tanh"), keras.random.SeedGenerator(5)

    def build(self, shape):
        self.dense.build(shape)

    def call(self, x):
        return ops.cond(keras.random.uniform((), seed=self.seeds) < 0.6, lambda: x + self.dense(x), lambda: x)


@method(ROWS, LABELS)
def stochastic_depth():
    return classifier(keras.Input((6,)), layers.Dense(6), Sometimes(), layers.Dense(3))


@method(ROWS, LABELS)
def compiled_with_dropout():
    parts = layers.Dense(6), layers.BatchNormalization(), layers.Dropout(0.3), layers.Dense(3)
    return classifier(keras.Input((6,)), *parts, jit_compile=True)
