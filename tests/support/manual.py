"""The pages of the manual, and the samples in them."""

import re

import keras
import pandas as pd
import pytest

from tests.support.servers import ROOT
from tests.support.tensorflow import tf

PAGES = {path.name: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}


def page(name):
    return PAGES.get(name, ROOT / "docs" / name).read_text()


def samples(name, language):
    return re.findall(rf"```{language}\n(.*?)```", page(name), re.DOTALL)


TESTED_APART = ("import mlflow", "import wandb", "shardpoint.launch", "TensorflowTrainer")
PYTHON = [
    pytest.param(sample, id=f"{name}-{number}")
    for name in PAGES
    for number, sample in enumerate(samples(name, "python"))
    if not any(word in sample for word in TESTED_APART)
]


def write_inputs(folder):
    """The files that the samples take for granted."""
    (folder / "data").mkdir()
    pd.DataFrame({"label": range(64)}).to_parquet(folder / "data/rows.parquet")
    with tf.io.TFRecordWriter(str(folder / "data/one.tfrecord")) as writer:
        for number in range(64):
            writer.write(b"%d" % number)
    base = keras.Sequential([keras.Input((200,)), keras.layers.Dense(200)])
    base.save_weights(folder / "pretrained.weights.h5")
