import random

import keras
import numpy as np

import shardpoint
from tests.support.alone import train
from tests.support.tensorflow import tf


def test_no_global_stream_repeats_after_a_resume_or_between_replicas(tmp_path):
    def function(run):
        run.track(state=shardpoint.State())
        step = tf.function(lambda: run.strategy.run(lambda: [tf.random.normal([]), keras.random.normal([])]))
        for _ in run.steps():
            drawn.extend(map(float, tf.nest.flatten(run.strategy.experimental_local_results(step()))))
            drawn.extend(map(float, (tf.random.normal([]), keras.random.normal([]), random.random(), np.random.rand())))
            own.append([run.rng.random(), run.rng.random()])

    drawn, own = [], []
    for steps in (2, 4, 6):
        train(function, tmp_path / "resumed", steps, replicas=2)
    assert len(set(drawn)) == len(drawn) == 6 * 8
    train(function, tmp_path / "whole", 6)
    assert own[:6] == own[6:]
    assert len(np.unique(own)) == 12
