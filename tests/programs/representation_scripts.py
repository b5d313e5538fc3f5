"""Keras scripts for self-supervised learning, metric learning, retrieval and distillation."""

import keras
import tensorflow as tf
from keras import layers

from .method_parts import IMAGES, LABELS, ROWS, WORDS, Trainer, entropy, follow, frozen, method, net, state, unit


def views(model, x):
    return [x + 0.1 * model.normal(tf.shape(x)) for _ in range(2)]


@method(ROWS)
def simclr():
    def loss(model, x):
        z, n = unit(model.encoder(tf.concat(views(model, x), 0), training=True)), tf.shape(x)[0]
        scores = tf.matmul(z, z, transpose_b=True) / 0.5 - 1e4 * tf.eye(2 * n)
        return entropy(tf.roll(tf.range(2 * n), n, 0), scores)

    return Trainer(loss, encoder=net(6, 4, layers.BatchNormalization()))


@method(ROWS)
def moco():
    def loss(model, x):
        a, b = views(model, x)
        query, key = unit(model.encoder(a)), unit(model.keys(b))
        scores = tf.concat([tf.reduce_sum(query * key, 1, True), tf.matmul(query, model.queue, transpose_b=True)], 1)
        model.queue.assign(tf.concat([key, model.queue], 0)[:12])
        return entropy(tf.zeros(tf.shape(x)[0], tf.int32), scores / 0.5)

    parts = {"encoder": net(6, 4), "keys": frozen(net(6, 4)), "queue": state(12, 4, initializer="random_normal")}
    return Trainer(loss, lambda model: follow(model.keys, model.encoder), **parts)


@method(ROWS)
def barlow_twins():
    def loss(model, x):
        a, b = (model.encoder(view) for view in views(model, x))
        a, b = ((z - tf.reduce_mean(z, 0)) / tf.math.reduce_std(z, 0) for z in (a, b))
        correlation = tf.matmul(a, b, transpose_a=True) / tf.cast(tf.shape(x)[0], tf.float32)
        return tf.reduce_sum(tf.square(correlation - tf.eye(3)))

    return Trainer(loss, encoder=net(6, 3))


@method(ROWS)
def swav_with_a_centre():
    def loss(model, x):
        a, b = (model.encoder(view) for view in views(model, x))
        codes = tf.exp(tf.stop_gradient(b) - model.centre)
        for _ in range(3):
            codes /= tf.reduce_sum(codes, 0, keepdims=True)
            codes /= tf.reduce_sum(codes, 1, keepdims=True)
        model.centre.assign(0.9 * model.centre + 0.1 * tf.reduce_mean(b, 0))
        return -tf.reduce_mean(tf.reduce_sum(codes * tf.nn.log_softmax(a), 1))

    return Trainer(loss, encoder=net(6, 4), centre=state(4))


@method(IMAGES)
def masked_autoencoder():
    def loss(model, images):
        patches = tf.image.extract_patches(images, [1, 4, 4, 1], [1, 4, 4, 1], [1] * 4, "VALID")
        patches = tf.reshape(patches, [tf.shape(images)[0], 4, 32])
        order = tf.argsort(model.uniform(tf.shape(patches)[:2]))
        seen = tf.gather(model.embed(patches) + model.places(tf.range(4)), order[:, :2], batch_dims=1)
        asked = model.places(order[:, 2:])
        return tf.reduce_mean(
            (model.out(model.attend(asked, seen)) - tf.gather(patches, order[:, 2:], batch_dims=1)) ** 2
        )

    attend = layers.MultiHeadAttention(2, 2)
    return Trainer(loss, embed=layers.Dense(4), places=layers.Embedding(4, 4), attend=attend, out=layers.Dense(32))


@method(ROWS, LABELS)
def hardest_triplets():
    def loss(model, data):
        z, labels = model.encoder(data[0]), data[1]
        distances, same = tf.reduce_sum((z[:, None] - z[None]) ** 2, -1), labels[:, None] == labels[None]
        far, near = tf.reduce_max(tf.where(same, distances, 0), 1), tf.reduce_min(tf.where(same, 99.0, distances), 1)
        return tf.reduce_mean(tf.math.top_k(tf.nn.softplus(far - near), 3).values)

    return Trainer(loss, encoder=net(6, 3))


@method(ROWS, LABELS)
def centre_loss():
    def loss(model, data):
        z, labels = model.encoder(data[0]), data[1]
        offsets = z - tf.gather(model.centres.value, labels)
        model.centres.value.scatter_nd_add(labels[:, None], 0.1 * tf.stop_gradient(offsets))
        return entropy(labels, model.head(z)) + tf.reduce_sum(offsets**2) / 8

    return Trainer(loss, encoder=net(6, 4), head=layers.Dense(3), centres=state(3, 4))


@method(IMAGES, WORDS)
def clip():
    def loss(model, data):
        scores = tf.exp(model.scale) * tf.einsum("ad,bd->ab", unit(model.images(data[0])), unit(model.texts(data[1])))
        places = tf.range(tf.shape(scores)[0])
        return entropy(places, scores) + entropy(places, tf.transpose(scores))

    images = keras.Sequential([layers.Conv2D(3, 3, 2, activation="tanh"), layers.GlobalAveragePooling2D()])
    texts = keras.Sequential([layers.Embedding(11, 3, mask_zero=True), layers.GlobalAveragePooling1D()])
    return Trainer(loss, images=images, texts=texts, scale=lambda model: model.add_weight((), "ones"))


@method(WORDS[:, 0], WORDS[:, 1])
def two_towers_with_counted_items():
    def loss(model, data):
        users, items = data
        model.counts.assign_add(tf.math.unsorted_segment_sum(tf.ones_like(items, tf.float32), items, 11))
        scores = tf.matmul(model.users(users), model.items(items), transpose_b=True)
        return entropy(tf.range(tf.size(users)), scores - tf.math.log(tf.gather(model.counts.value, items)))

    return Trainer(loss, users=layers.Embedding(11, 3), items=layers.Embedding(11, 3), counts=state(11))


@method(ROWS, LABELS)
def distillation_with_mixup():
    def loss(model, data):
        share = model.uniform(())
        x = share * data[0] + (1 - share) * keras.random.shuffle(data[0], seed=model.seeds)
        soft = tf.nn.softmax(model.teacher(x) / 2)
        return keras.losses.KLDivergence()(soft, tf.nn.softmax(model.student(x, training=True) / 2))

    return Trainer(loss, teacher=frozen(net(6, 3)), student=net(6, 3, layers.Dropout(0.3)))


def labelled_beside_unlabelled():
    slices = tf.data.Dataset.from_tensor_slices
    return (tf.data.Dataset.zip((slices(ROWS).batch(9), slices((ROWS[:11], LABELS[:11])).batch(4))),)


@method(labelled_beside_unlabelled)
def fixmatch():
    def loss(model, data):
        bare, (x, labels) = data
        guessed = tf.nn.softmax(model.net(bare))
        is_sure = tf.reduce_max(guessed, 1) > 0.4
        noisy = model.net(bare + model.normal(tf.shape(bare)), training=True)
        each = keras.losses.sparse_categorical_crossentropy(tf.argmax(guessed, 1), noisy, from_logits=True)
        return entropy(labels, model.net(x, training=True)) + tf.reduce_sum(tf.boolean_mask(each, is_sure)) / 9

    return Trainer(loss, net=net(6, 3, layers.BatchNormalization()))
