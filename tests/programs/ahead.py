"""A module that works at its top level, and writes down when."""

import json
import os
import time
from pathlib import Path

import keras
import tensorflow as tf

from .notes import Notes

BEGAN = time.time()
keras.mixed_precision.set_global_policy("float64")  # which Keras keeps by thread
Path(__file__).parent.with_name(f"imported-{os.getpid()}").touch()
if Path(__file__).parent.with_name("op").exists():
    CONSTANT = tf.constant(1.0) + 1
INDEX = json.loads(os.environ["TF_CONFIG"])["task"]["index"]
ENDED = time.time()


def train(run, out):
    notes = Notes(run, out)
    with run.strategy.scope():
        frozen, trained = tf.Variable(tf.range(1e6), trainable=False), tf.Variable(0.0)
    run.track(frozen=frozen, trained=trained)
    notes.write("start", began=BEGAN, ended=ENDED, index=INDEX, policy=keras.mixed_precision.global_policy().name)
    for _ in run.steps():
        notes.obey()
        run.strategy.reduce("SUM", run.strategy.run(lambda: tf.constant(1.0)), axis=None)  # keeps the workers in step
        trained.assign_add(frozen[-1] - 999_998)
    notes.write("end", value=float(trained.numpy()))
