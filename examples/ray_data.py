"""A classifier on Ray Data, which augments the digits that scikit-learn ships (UCI, E. Alpaydin) on the spare CPUs."""

from typing import Any

import keras
import numpy as np
import ray.data
from numpy.typing import NDArray
from sklearn.datasets import load_digits

import shardpoint

Columns = dict[str, NDArray[Any]]


def add_noise(batch: Columns) -> Columns:
    """It keeps the rows in their order and the labels as they are, so a resume can find its place.

    The shuffled labels seed the noise, which is then new in each epoch and the same after a resume.
    """
    return {
        **batch,
        "image": batch["image"] + np.random.default_rng(batch["label"]).normal(0, 0.1, batch["image"].shape),
    }


def as_pair(row: Columns, seed: int) -> tuple[NDArray[Any], NDArray[Any]]:
    return row["image"], row["label"]


def train(run: shardpoint.Run, epochs: int = 5) -> None:
    digits = load_digits()
    rows = [{"image": image / 16, "label": label} for image, label in zip(digits.images, digits.target, strict=True)]
    training = ray.data.from_items(rows[:1500]).random_shuffle().map_batches(add_noise, batch_size=500)
    validation = ray.data.from_items(rows[1500:])
    with run.strategy.scope():
        layers = [keras.Input((8, 8)), keras.layers.Flatten(), keras.layers.Dense(64, "relu"), keras.layers.Dense(10)]
        model = keras.Sequential(layers)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.Adam(0.01), loss, metrics=["accuracy"])
    run.fit(
        model, training, batch_size=60, epochs=epochs, map=as_pair, validation_data=validation, validation_map=as_pair
    )
