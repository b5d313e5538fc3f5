"""Keras scripts that use its own train_step."""

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from keras import callbacks, layers, losses, metrics, ops, optimizers

from .script_parts import CLASSES, FLAGS, TOKENS, WEIGHTS, X, Y, dataset, mlp, simple

simple(
    "class_weights",
    lambda: mlp(3, "softmax"),
    lambda: {"loss": "sparse_categorical_crossentropy", "metrics": ["accuracy"], "weighted_metrics": ["accuracy"]},
    lambda: (X, CLASSES),
    lambda: {"class_weight": {0: 3.0, 1: 0.5}, "validation_split": 0.2},
)
simple(
    "sample_weights",
    lambda: mlp(1, "sigmoid"),
    lambda: {
        "loss": losses.BinaryCrossentropy(reduction="mean_with_sample_weight"),
        "metrics": [metrics.AUC(name="auc"), metrics.F1Score(threshold=0.5), metrics.Precision(name="precision")],
    },
    lambda: (X.astype("float64"), FLAGS),
    lambda: {"sample_weight": WEIGHTS, "validation_data": (X[:10], FLAGS[:10], WEIGHTS[:10])},
)
simple(
    "summed_loss_and_regularizers",
    lambda: mlp(kernel_regularizer="l2", activity_regularizer="l1"),
    lambda: {"loss": losses.Huber(reduction="sum"), "optimizer": optimizers.SGD(0.01)},
    given=lambda: {"validation_data": (X[:9], Y[:9])},
)
simple("unreduced_loss", compiled=lambda: {"loss": losses.MeanSquaredError(reduction=None), "optimizer": "sgd"})
simple(
    "validation_options",
    compiled=lambda: {"metrics": [metrics.RootMeanSquaredError(), metrics.R2Score()]},
    given=lambda: {
        "epochs": 6,
        "initial_epoch": 2,
        "validation_data": [X, -Y],
        "validation_freq": 2,
        "validation_steps": 2,
        "validation_batch_size": 5,
    },
)
simple(
    "steps_per_epoch",
    given=lambda: {"steps_per_epoch": 2, "epochs": 5, "validation_data": (X, Y), "validation_freq": [1, 4]},
)
simple("batch_size_from_steps", given=lambda: {"steps_per_epoch": 4, "batch_size": None})
simple(
    "clipping_and_decay",
    compiled=lambda: {
        "optimizer": optimizers.AdamW(
            optimizers.schedules.CosineDecay(0.02, 12), 0.1, global_clipnorm=0.1, epsilon=1e-3
        )
    },
)
simple("accumulation", compiled=lambda: {"optimizer": optimizers.SGD(0.1, gradient_accumulation_steps=2)})
simple("loss_scale", compiled=lambda: {"optimizer": optimizers.LossScaleOptimizer(optimizers.SGD(0.1), 8.0, 3)})
simple(
    "averaged_weights",
    compiled=lambda: {"optimizer": optimizers.SGD(0.1, use_ema=True, ema_momentum=0.8)},
    given=lambda: {"validation_data": (X, Y), "callbacks": [callbacks.SwapEMAWeights(swap_on_epoch=True)]},
)
simple(
    "constraint_and_xla", lambda: mlp(kernel_constraint=keras.constraints.MaxNorm(0.8)), lambda: {"jit_compile": True}
)
simple("eager", compiled=lambda: {"run_eagerly": True}, given=lambda: {"epochs": 2})
simple(
    "plateau_and_early_stop",
    given=lambda: {
        "epochs": 9,
        "validation_data": (X, -Y),
        "callbacks": [
            callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
            callbacks.ReduceLROnPlateau(factor=0.5, patience=1, min_delta=0.1, cooldown=1),
            callbacks.EarlyStopping(patience=3, min_delta=0.01, restore_best_weights=True, start_from_epoch=1),
            callbacks.TerminateOnNaN(),
        ],
    },
)
simple(
    "tf_data",
    lambda: mlp(3, "softmax"),
    lambda: {"loss": "sparse_categorical_crossentropy", "metrics": ["accuracy"]},
    lambda: (dataset(X, CLASSES),),
    lambda: {"validation_data": dataset(X[:9], CLASSES[:9]), "class_weight": {1: 2.0, 2: 0.5}},
)
simple("repeated_tf_data", data=lambda: (dataset(X, Y).repeat(),), given=lambda: {"steps_per_epoch": 4})
simple(
    "generator",
    data=lambda: (
        tf.data.Dataset.from_generator(
            lambda: zip(X, Y, strict=True), output_signature=(tf.TensorSpec([4]), tf.TensorSpec([1]))
        ).batch(8),
    ),
)
FRAME = pd.DataFrame(np.hstack([X, Y]), columns=list("abcdy")).sample(frac=1, random_state=0)
simple("pandas", data=lambda: (FRAME[list("abcd")], FRAME["y"]), given=lambda: {"validation_split": 0.25})


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 5

    def __getitem__(self, index):
        return X[8 * index : 8 * index + 8], Y[8 * index : 8 * index + 8]


simple("py_dataset", data=lambda: (Batches(),), given=lambda: {"validation_data": Batches(), "batch_size": None})


def root_of_mean(y, predicted):
    return ops.sqrt(ops.mean(ops.square(y - predicted)) + 1e-3)


class Largest(metrics.Metric):
    def __init__(self):
        super().__init__(name="largest")
        self.value = self.add_variable((), "zeros")

    def update_state(self, y, predicted, sample_weight=None):
        self.value.assign(ops.maximum(self.value, ops.max(ops.abs(y - predicted))))

    def result(self):
        return self.value + 0


simple(
    "loss_and_metrics_of_the_whole_batch",
    compiled=lambda: {"loss": root_of_mean, "metrics": [root_of_mean, Largest()]},
    given=lambda: {"validation_data": (X[:17], Y[:17])},
)


class Penalties(layers.Layer):
    def call(self, x, training=False):
        self.add_loss(0.01 * ops.sum(ops.square(x)))
        self.add_loss(0.1 * ops.mean(ops.abs(x)))
        if training:
            self.add_loss(0.01 * ops.square(x[:, 0]))
        return x


simple("add_loss", lambda: mlp(1, None, Penalties()), given=lambda: {"validation_data": (X[:9], Y[:9])})


def tagger():
    embedding = layers.Embedding(9, 3, mask_zero=True)
    return keras.Sequential(
        [keras.Input((5,), dtype="int64"), embedding, layers.GRU(3, return_sequences=True), layers.Dense(2)]
    )


simple(
    "masked_sequences",
    tagger,
    lambda: {"loss": losses.SparseCategoricalCrossentropy(from_logits=True), "metrics": ["accuracy"]},
    lambda: (TOKENS, TOKENS % 2),
    lambda: {"validation_data": (TOKENS[:9], TOKENS[:9] % 2), "sample_weight": WEIGHTS[:, None] * np.ones(5)},
)


def two_heads(named):
    a, b = keras.Input((4,), name="a"), keras.Input((1,), name="b")
    hidden = layers.Dense(4, "tanh")(layers.Concatenate()([a, b]))
    value, kind = layers.Dense(1, name="value")(hidden), layers.Dense(3, "softmax", name="kind")(hidden)
    return (
        keras.Model({"a": a, "b": b}, {"value": value, "kind": kind}) if named else keras.Model([a, b], [value, kind])
    )


simple(
    "several_outputs",
    lambda: two_heads(named=False),
    lambda: {
        "loss": ["mse", "sparse_categorical_crossentropy"],
        "loss_weights": [1.0, 0.3],
        "metrics": ["mae", "accuracy"],
    },
    lambda: ([X, FLAGS], [Y, CLASSES]),
    lambda: {"validation_data": ([X[:11], FLAGS[:11]], [Y[:11], CLASSES[:11]])},
)
simple(
    "named_outputs",
    lambda: two_heads(named=True),
    lambda: {"loss": {"value": "mae", "kind": "sparse_categorical_crossentropy"}, "metrics": {"kind": ["accuracy"]}},
    lambda: ({"a": X, "b": FLAGS}, {"value": Y, "kind": CLASSES}),
    lambda: {"sample_weight": {"value": WEIGHTS, "kind": WEIGHTS[::-1]}},
)


class Recorder(callbacks.Callback):
    """It puts what its batch hooks got into the History, and stops in the middle of an epoch."""

    def on_train_begin(self, logs):
        self.seen, self.tested = {}, 0.0

    def on_train_batch_end(self, batch, logs):
        self.seen[len(self.seen)] = (batch, logs["loss"], logs["mae"])
        self.model.stop_training = len(self.seen) == 12

    def on_test_batch_end(self, batch, logs):
        self.tested += logs["mae"] / 10

    def on_epoch_end(self, epoch, logs):
        logs.update(seen=np.mean([self.seen[step] for step in range(len(self.seen))]), tested=self.tested)


simple(
    "batch_hooks",
    compiled=lambda: {"metrics": ["mae"]},
    given=lambda: {"callbacks": [Recorder()], "validation_data": (X[:17], Y[:17])},
)
