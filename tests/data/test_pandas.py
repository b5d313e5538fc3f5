"""pandas objects are taken by position, whatever their index says."""

import keras
import numpy as np
import pandas as pd
import pytest

from shardpoint.errors import UsageError
from tests.support.alone import train
from tests.support.tensorflow import tf

WHOLE = pd.DataFrame({"n": np.arange(20), "half": np.arange(20) / 2, "odd": np.arange(20) % 2 == 1})
FRAMES = {
    "shuffled": WHOLE.sample(frac=1, random_state=0),
    "filtered": WHOLE[WHOLE["n"] % 3 > 0],
    "repeated labels": pd.concat([WHOLE[:10], WHOLE[10:].reset_index(drop=True)]),
}


@pytest.mark.parametrize("name", FRAMES)
def test_a_series_and_a_frame_stay_paired_with_an_array(tmp_path, name):
    frame = FRAMES[name].assign(text=FRAMES[name]["n"].astype(str))

    def function(run):
        run.track(weight=tf.Variable(0))
        for array, series, columns in run.batches((frame["n"].to_numpy(), frame["n"], frame), len(frame)):
            assert sorted(array.numpy()) == sorted(frame["n"])
            assert list(series) == list(array) == list(columns["n"]) == [int(text) for text in columns["text"].numpy()]
            assert list(columns["half"].numpy() * 2) == list(array.numpy())

    train(function, tmp_path, 2)


def test_fit_takes_a_frame_as_keras_does(tmp_path):
    def model():
        made = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, kernel_initializer="ones")])
        made.compile(keras.optimizers.SGD(0.001), "mse")
        return made

    frame = FRAMES["shuffled"]
    numbers = frame.astype(np.float32), frame["half"]
    expected = model().fit(*numbers, batch_size=20, epochs=3, validation_data=numbers, verbose=0).history

    def function(run):
        with run.strategy.scope():
            compiled = model()
        with pytest.raises(UsageError, match="one array of numbers"):
            run.fit(compiled, (frame.assign(text="a"), frame["half"]))
        data = frame, frame["half"]
        history = run.fit(compiled, data, batch_size=20, validation_data=data).history
        assert history == {name: pytest.approx(values, rel=1e-4) for name, values in expected.items()}

    train(function, tmp_path, 3, replicas=2)
