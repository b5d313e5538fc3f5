"""Keras scripts that do what few do, in their steps, their callbacks or their data."""

import keras
import numpy as np
import tensorflow as tf
from keras import callbacks, layers, metrics, optimizers

from .generative_scripts import gradients, with_step
from .method_parts import LABELS, ROWS, WORDS, Trainer, compiled, entropy, method, net, state


@method(ROWS, LABELS)
def updates_only_when_the_loss_is_high():
    @tf.function
    def step(model, data):
        loss, found = gradients(model, data)
        if loss > 1.1:
            model.optimizer.apply(found, model.trainable_weights)
        return {"cost": loss}

    model = compiled(with_step(step))
    model.optimizer.build(model.trainable_weights)
    return model


@method(ROWS, LABELS)
def inner_steps_in_a_loop_and_a_nested_function():
    @tf.function
    def once(model, data):
        loss, found = gradients(model, data)
        model.optimizer.apply(found, model.trainable_weights)
        return loss

    def step(model, data):
        once(model, data)
        return {"cost": tf.while_loop(lambda _: True, lambda _: [once(model, data)], [0.0], maximum_iterations=2)[0]}

    return compiled(with_step(step, layers.BatchNormalization()))


@method(ROWS, LABELS)
def eager_step_with_numpy():
    def step(model, data):
        loss, found = gradients(model, data)
        scale = 1 / max(np.abs(one.numpy()).max() for one in found) / (1 + int(model.optimizer.iterations))
        model.optimizer.apply([one * scale for one in found], model.trainable_weights)
        return {"cost": float(loss), "rate": float(model.optimizer.learning_rate), "rows": len(data[1])}

    return compiled(with_step(step, layers.BatchNormalization(), layers.Dropout(0.2)), run_eagerly=True)


@method(ROWS, LABELS)
def global_random_numbers():
    def loss(model, data):
        noisy = data[0] + keras.random.normal(tf.shape(data[0])) / 3
        return entropy(data[1], model.net(keras.random.dropout(noisy, 0.2)))

    return Trainer(loss, net=net(6, 3))


@method(ROWS, LABELS)
def plain_variables_and_a_generator():
    def loss(model, data):
        model.seen.assign_add(tf.shape(data[0], tf.int64)[0])
        model.classes.scatter_nd_add(data[1][:, None], tf.ones_like(data[1], tf.float32))
        weights = tf.gather(tf.cast(model.seen, tf.float32) / (1 + model.classes), data[1])
        noisy = data[0] + model.noise.normal(tf.shape(data[0])) / 3
        return tf.reduce_mean(weights * tf.nn.sparse_softmax_cross_entropy_with_logits(data[1], model.net(noisy)))

    seen, classes = tf.Variable(0, False, dtype=tf.int64), tf.Variable(tf.zeros(3), False)
    return Trainer(loss, net=net(6, 3), seen=seen, classes=classes, noise=tf.random.Generator.from_seed(3))


@method(ROWS)
def a_large_memory_bank():
    def loss(model, rows):
        found = model.net(rows)
        closest = tf.reduce_max(found @ tf.transpose(model.bank), 1)
        model.bank.assign(tf.concat([found, model.bank], 0)[:6000])
        return tf.reduce_mean((closest - 1) ** 2)

    return Trainer(loss, net=net(6, 3), bank=state(6000, 3, initializer="random_normal"))


class Peak(metrics.Metric):
    """Keeps a maximum and the last value, which no sum of replicas gives."""

    def __init__(self):
        super().__init__(name="peak")
        self.most, self.last = (self.add_variable((), "zeros") for _ in range(2))

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.most.assign(tf.maximum(self.most, tf.reduce_max(y_pred)))
        self.last.assign(y_pred[-1, 0])

    def result(self):
        return self.most + self.last


@method(ROWS, np.eye(3)[LABELS], validation_split=0.3)
def metrics_of_every_kind():
    counted = [
        Peak(),
        metrics.F1Score("macro"),
        metrics.AUC(name="auc"),
        metrics.R2Score(),
        metrics.PearsonCorrelation(axis=0),
    ]
    counted += [metrics.OneHotMeanIoU(3, "iou"), metrics.Precision(top_k=1, name="first")]
    return compiled(net(6, 3, activation="softmax"), "categorical_crossentropy", metrics=counted)


def sparse_rows():
    rows = tf.sparse.from_dense(np.maximum(ROWS, 0))
    return (tf.data.Dataset.from_tensor_slices((rows, LABELS)).batch(8),)


@method(sparse_rows)
def sparse_inputs():
    model = keras.Sequential([keras.Input((6,), sparse=True), layers.Dense(3, "softmax")])
    return compiled(model, "sparse_categorical_crossentropy")


@method({"word": WORDS[:, 0].astype(str).astype(object), "size": ROWS[:, :1]}, ROWS[:, 1])
def features_by_name():
    word, size = keras.Input((), dtype="string", name="word"), keras.Input((1,), name="size")
    words = layers.Embedding(9, 2)(layers.StringLookup(vocabulary=list("12345678"))(word))
    hashed = layers.CategoryEncoding(4, "one_hot")(layers.Hashing(4)(word))
    bins = layers.Discretization([-1.0, 0.0], output_mode="one_hot")(size)
    joined = layers.Concatenate()([words, hashed, bins, layers.Normalization(mean=1, variance=2)(size)])
    return compiled(keras.Model({"word": word, "size": size}, layers.Dense(1)(joined)), "mse")


class Annealing(callbacks.Callback):
    """Changes a variable that the step reads, and runs the model in training mode, which moves its statistics."""

    def on_epoch_end(self, epoch, logs=None):
        self.model.heat.assign(epoch + 2.0)
        logs["probe"] = float(tf.reduce_sum(self.model.net(ROWS[:4], training=True)))

    def on_train_batch_end(self, batch, logs=None):
        self.model.heat.assign_add(logs["loss"] / 10)


@method(ROWS, LABELS, callbacks=[Annealing()])
def a_callback_that_steers_the_step():
    def loss(model, data):
        return entropy(data[1], model.net(data[0], training=True) / model.heat)

    middle = layers.BatchNormalization(), layers.Dropout(0.2)
    return Trainer(loss, net=net(6, 3, *middle), heat=state(initializer="ones"))


@method(WORDS, LABELS)
def tied_tables_and_recomputed_activations():
    def loss(model, data):
        hidden = tf.recompute_grad(lambda x: tf.tanh(x) * x)(model.table(data[0]))
        return entropy(data[0][:, ::-1], hidden @ tf.transpose(model.table.embeddings))

    model = Trainer(loss, table=layers.Embedding(11, 3))
    return compiled(model, optimizer=optimizers.Lamb(0.01))


@method(ROWS, LABELS)
def gradients_of_each_example():
    def step(model, data):
        with tf.GradientTape() as tape:
            each = tf.nn.sparse_softmax_cross_entropy_with_logits(data[1], model(data[0]))
        found = tape.jacobian(each, [weight.value for weight in model.trainable_weights])
        clipped = [tf.reduce_mean(tf.clip_by_value(one, -0.1, 0.1), 0) for one in found]
        model.optimizer.apply(clipped, model.trainable_weights)
        return {"cost": tf.reduce_mean(each)}

    return compiled(with_step(step))
