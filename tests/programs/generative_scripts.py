"""Keras scripts for generative models, and for steps that make several updates or look at their gradients."""

import keras
import tensorflow as tf
from keras import layers, optimizers

from .method_parts import IMAGES, LABELS, ROWS, Trainer, adam, compiled, entropy, follow, frozen, method, net, state


class Adversaries(keras.Model):
    def __init__(self, generator, critic):
        super().__init__()
        self.generator, self.critic, self.seeds = generator, critic, keras.random.SeedGenerator(3)
        self.of_generator, self.of_critic = adam(), optimizers.SGD(0.05)
        self.compile()

    def fakes(self, real):
        return self.generator(keras.random.normal((tf.shape(real)[0], 3), seed=self.seeds), training=True)

    def descend(self, optimizer, model, loss_of):
        with tf.GradientTape() as tape:
            loss = loss_of()
        optimizer.apply_gradients(
            zip(tape.gradient(loss, model.trainable_weights), model.trainable_weights, strict=True)
        )
        return loss


@method(IMAGES)
def dcgan_with_spectral_normalization():
    class Gan(Adversaries):
        def train_step(self, real):
            def critic_loss():
                labels = tf.concat([tf.ones((n, 1)), tf.zeros((n, 1))], 0)
                labels += 0.05 * tf.random.uniform(tf.shape(labels))
                return crossed(labels, self.critic(tf.concat([real, self.fakes(real)], 0), training=True))

            n, crossed = tf.shape(real)[0], keras.losses.BinaryCrossentropy(from_logits=True)
            first = self.descend(self.of_critic, self.critic, critic_loss)
            fooled = lambda: crossed(tf.ones((n, 1)), self.critic(self.fakes(real)))  # noqa: E731
            return {"critic": first, "generator": self.descend(self.of_generator, self.generator, fooled)}

    grow = [layers.Reshape((4, 4, 2)), layers.BatchNormalization(), layers.Conv2DTranspose(2, 3, 2, "same")]
    judge = [layers.SpectralNormalization(layers.Conv2D(2, 3, 2)), layers.LeakyReLU(), layers.Flatten()]
    generator = keras.Sequential([keras.Input((3,)), layers.Dense(32, use_bias=False), *grow])
    return Gan(generator, keras.Sequential([keras.Input((8, 8, 2)), *judge, layers.Dense(1)]))


@method(ROWS)
def wgan_with_a_gradient_penalty():
    class Gan(Adversaries):
        def train_step(self, real):
            def critic_loss():
                fake = self.fakes(real)
                mixed = real + keras.random.uniform((tf.shape(real)[0], 1), seed=self.seeds) * (fake - real)
                with tf.GradientTape() as tape:
                    tape.watch(mixed)
                    scores = self.critic(mixed)
                penalty = tf.reduce_mean((tf.norm(tape.gradient(scores, mixed), axis=1) - 1) ** 2)
                return tf.reduce_mean(self.critic(fake)) - tf.reduce_mean(self.critic(real)) + penalty

            losses = [self.descend(self.of_critic, self.critic, critic_loss) for _ in range(2)]
            self.descend(self.of_generator, self.generator, lambda: -tf.reduce_mean(self.critic(self.fakes(real))))
            return {"critic": losses[-1]}

    return Gan(net(3, 6), net(6, 1))


@method(IMAGES)
def diffusion():
    def unet():
        images, times = keras.Input((8, 8, 2)), keras.Input((1, 1, 1))
        first = layers.Conv2D(4, 3, padding="same")(layers.Concatenate()([images, layers.UpSampling2D(8)(times)]))
        low = layers.Conv2D(4, 1, activation="swish")(layers.AveragePooling2D(2)(layers.GroupNormalization(2)(first)))
        joined = layers.Add()([first, layers.UpSampling2D(2, interpolation="bilinear")(low)])
        return keras.Model([images, times], layers.Conv2D(2, 1)(joined))

    def loss(model, images):
        times, noise = keras.random.uniform((tf.shape(images)[0], 1, 1, 1)), keras.random.normal(tf.shape(images))
        return tf.reduce_mean((model.net([tf.cos(times) * images + tf.sin(times) * noise, times]) - noise) ** 2)

    return Trainer(loss, lambda model: follow(model.average, model.net), net=unet(), average=frozen(unet()))


@method(ROWS)
def vq_vae_with_averaged_codes():
    def loss(model, x):
        z = model.encoder(x)
        chosen = tf.one_hot(tf.argmin(tf.reduce_sum((z[:, None] - model.codes[None]) ** 2, -1), 1), 4)
        coded = chosen @ model.codes
        model.uses.assign(0.8 * model.uses + 0.2 * tf.reduce_sum(chosen, 0))
        model.codes.assign(0.8 * model.codes + 0.2 * tf.matmul(chosen, z, True) / (model.uses[:, None] + 1))
        rebuilt = model.decoder(z + tf.stop_gradient(coded - z))
        return tf.reduce_mean((rebuilt - x) ** 2) + tf.reduce_mean((z - coded) ** 2)

    codes = state(4, 3, initializer="glorot_uniform")
    return Trainer(loss, encoder=net(6, 3), decoder=net(3, 6), codes=codes, uses=state(4))


@method(ROWS)
def normalizing_flow():
    def loss(model, x):
        kept, moved = tf.split(x @ model.mix, 2, 1)
        scale, shift = tf.split(model.net(kept), 2, 1)
        z = tf.concat([kept, moved * tf.exp(tf.tanh(scale)) + shift], 1)
        each = tf.reduce_sum(z**2, 1) / 2 - tf.reduce_sum(tf.tanh(scale), 1)
        return tf.reduce_mean(each) - tf.math.log(tf.abs(tf.linalg.det(model.mix)))

    return Trainer(loss, net=net(3, 6), mix=lambda model: model.add_weight((6, 6), "orthogonal"))


@method(ROWS[:, :1])
def physics_informed():
    def loss(model, t):
        with tf.GradientTape() as outer:
            outer.watch(t)
            with tf.GradientTape() as inner:
                inner.watch(t)
                place = model.net(t)
            speed = inner.gradient(place, t)
        return tf.reduce_mean((outer.gradient(speed, t) + place) ** 2) + (model.net(tf.zeros((1, 1)))[0, 0] - 1) ** 2

    return Trainer(loss, net=net(1, 1))


def with_step(step, *middle):
    kind = type("Own", (keras.Sequential,), {"train_step": step})
    return kind([keras.Input((6,)), layers.Dense(5, "tanh"), *middle, layers.Dense(3)])


def gradients(model, data):
    with tf.GradientTape() as tape:
        loss = entropy(data[1], model(data[0], training=True))
    return loss, tape.gradient(loss, model.trainable_weights)


@method(ROWS, LABELS)
def sharpness_aware_with_clipping():
    def step(model, data):
        loss, first = gradients(model, data)
        moves, norm = tf.clip_by_global_norm(first, 0.05)
        for weight, move in zip(model.trainable_weights, moves, strict=True):
            weight.assign_add(move)
        second = [tf.clip_by_value(one, -0.1, 0.1) for one in gradients(model, data)[1]]
        for weight, move in zip(model.trainable_weights, moves, strict=True):
            weight.assign_sub(move)
        model.optimizer.apply(second, model.trainable_weights)
        return {"cost": loss, "norm": norm, "first_row": model(data[0])[0]}

    return compiled(with_step(step, layers.Dropout(0.2)))


@method(ROWS, LABELS)
def accumulation_by_hand():
    @tf.function
    def step(model, data):
        loss, found = gradients(model, data)
        for total, gradient in zip(model.totals, found, strict=True):
            total.assign_add(gradient)
        model.count.assign_add(1)
        if model.count % 2 == 0:
            model.optimizer.apply([total * 0.5 for total in model.totals], model.trainable_weights)
            for total in model.totals:
                total.assign(tf.zeros_like(total))
        return {"cost": loss}

    model = compiled(with_step(step))
    model.count = tf.Variable(0, trainable=False)
    model.totals = [tf.Variable(tf.zeros(weight.shape), trainable=False) for weight in model.trainable_weights]
    return model


@method(ROWS, LABELS)
def adversarial_training():
    def loss(model, data):
        x, labels = data
        with tf.GradientTape() as tape:
            tape.watch(x)
            clean = entropy(labels, model.net(x))
        return clean + entropy(labels, model.net(x + 0.1 * tf.stop_gradient(tf.tanh(50 * tape.gradient(clean, x)))))

    return Trainer(loss, net=net(6, 3))


@method(ROWS, LABELS)
def policy_gradient_with_normalized_advantages():
    def loss(model, data):
        logits = model.policy(data[0])
        actions = keras.random.categorical(logits, 1, seed=model.seeds)[:, 0]
        rewards = tf.numpy_function(lambda a, b: (a == b) + b.astype("float32") / 9, [actions, data[1]], tf.float32)
        advantages = tf.reshape(rewards, [-1]) - tf.reduce_mean(rewards)
        chosen = tf.gather(tf.nn.log_softmax(logits), actions, batch_dims=1)
        return -tf.reduce_mean(chosen * advantages / (tf.math.reduce_std(advantages) + 0.1))

    return Trainer(loss, policy=net(6, 3))
