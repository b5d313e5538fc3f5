"""Keras scripts with a train_step of their own."""

import keras
import tensorflow as tf
from keras import layers, losses, metrics, optimizers

from .script_parts import X, mlp, simple


class Vae(keras.Model):
    """Its noise comes with the data, so that it is the same on any layout."""

    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = layers.Dense(4), layers.Dense(4)
        self.total, self.kl = metrics.Mean(name="total_loss"), metrics.Mean(name="kl_loss")

    @property
    def metrics(self):
        return [self.total, self.kl]

    def measure(self, x, noise):
        mean, log_variance = tf.split(self.encoder(x), 2, axis=1)
        error = tf.square(self.decoder(mean + tf.exp(log_variance / 2) * noise) - x)
        kl = tf.reduce_mean(tf.reduce_sum(tf.square(mean) + tf.exp(log_variance) - log_variance - 1, axis=1)) / 2
        loss = tf.reduce_mean(tf.reduce_sum(error, axis=1)) + kl
        self.total.update_state(loss)
        self.kl.update_state(kl)
        return loss, {"loss": self.total.result(), "kl_loss": self.kl.result()}

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss, logs = self.measure(*data)
        self.optimizer.apply_gradients(
            zip(tape.gradient(loss, self.trainable_weights), self.trainable_weights, strict=True)
        )
        return logs

    def test_step(self, data):
        loss, logs = self.measure(*data)
        return {**logs, "last": loss}


simple(
    "vae",
    Vae,
    lambda: {"loss": None},
    lambda: (X, X[::-1, :2]),
    lambda: {"validation_data": (X[:11], X[:11, 2:])},
)


class Gan(keras.Model):
    def __init__(self):
        super().__init__()
        self.generator, self.critic = mlp(4), mlp(1)

    def compile(self, **_):
        super().compile()
        self.g_optimizer, self.d_optimizer = optimizers.Adam(0.01, epsilon=1e-3), optimizers.SGD(0.1, clipnorm=0.3)
        self.loss_fn = losses.BinaryCrossentropy(from_logits=True)

    @tf.function
    def train_step(self, data):
        real, noise = data
        ones = tf.ones((tf.shape(real)[0], 1))
        with tf.GradientTape() as tape:
            both = tf.concat([real, self.generator(noise)], 0)
            d_loss = self.loss_fn(tf.concat([ones, 0 * ones], 0), self.critic(both))
        self.d_optimizer.apply(tape.gradient(d_loss, self.critic.trainable_weights), self.critic.trainable_weights)
        with tf.GradientTape() as tape:
            g_loss = self.loss_fn(ones, self.critic(self.generator(noise)))
        weights = self.generator.trainable_weights
        self.g_optimizer.apply(tape.gradient(g_loss, weights), weights)
        return {"d_loss": d_loss, "g_loss": g_loss}


simple("gan", Gan, data=lambda: (X, X[::-1] * 2))


class OwnStep(keras.Sequential):
    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            predicted = self(x, training=True)
            each = losses.mean_squared_error(y, predicted) / 8
            loss = self.compute_loss(y=y, y_pred=predicted)
        self.optimizer.apply(tape.gradient(each, self.trainable_variables), self.trainable_variables)
        for metric in self.metrics:
            metric.update_state(loss) if metric.name == "loss" else metric.update_state(y, predicted)
        return {metric.name: metric.result() for metric in self.metrics}


simple(
    "own_step_on_each_examples_loss", lambda: OwnStep([layers.Dense(3), layers.Dense(1)]), lambda: {"metrics": ["mae"]}
)
