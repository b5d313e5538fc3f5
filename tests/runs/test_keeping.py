"""Nothing that was kept on purpose goes unless the user says so."""

import shutil

import keras
import numpy as np
import pytest

import shardpoint
from shardpoint.protocol.config import KeepBest
from shardpoint.runs.log import read_log
from shardpoint.stores.store import open_store
from tests.support.servers import ROOT
from tests.support.tensorflow import tf


def saved(url, steps, **keep):
    root = {"v": tf.Variable(0.0)}
    with shardpoint.Checkpointer(url, **keep) as checkpointer:
        checkpointer.restore(root, partial=True)
        for step in steps:
            checkpointer.save(step, root, {"loss": abs(step - 3)})
    return [info.step for info in shardpoint.checkpoints(url)]


def test_settings_that_are_left_out_stay_until_they_are_turned_off(tmp_path):
    assert saved(tmp_path, range(1, 13), keep_last=4, keep_every=5, keep_best="loss") == [3, 5, 9, 10, 11, 12]
    assert saved(tmp_path, range(13, 21)) == [3, 5, 10, 15, 17, 18, 19, 20]
    assert saved(tmp_path, [21], keep_last=1) == [3, 5, 10, 15, 20, 21]
    assert saved(tmp_path, [22], keep_every=False) == [3, 22]
    assert saved(tmp_path, [23], keep_best=False) == [23]


@pytest.mark.parametrize("keep", [{}, {"keep_last": 2}], ids=["nothing", "last"])
def test_a_stored_run_whose_log_has_no_settings_keeps_what_it_had(tmp_path, keep):
    shutil.copytree(ROOT / "tests/stored/format-1-many", tmp_path / "run")
    saved(tmp_path / "run", [41], **keep)
    assert saved(tmp_path / "run", range(42, 47))[:41] == [*range(1, 41), 45 if keep else 44]
    assert saved(tmp_path / "run", [47], keep_last=1, keep_every=20) == [7, 20, 40, 47]


KERAS_METRICS = [
    *(kind(0.5) for kind in keras.metrics.SensitivityAtSpecificity.__base__.__subclasses__()),
    *(getattr(keras.metrics, name)() for name in ("FBetaScore", "PearsonCorrelation", "AUC", "KLDivergence")),
    *(keras.metrics.RootMeanSquaredError(), keras.metrics.MeanIoU(2), keras.metrics.TopKCategoricalAccuracy()),
]


def test_a_name_gives_the_direction_of_kerass_metric_and_no_other_name_gives_any(tmp_path):
    for metric in KERAS_METRICS:
        assert KeepBest(metric=f"val_{metric.name}").mode == {"up": "max", "down": "min"}[metric._direction]
    for name in ("correlation", "bleu", "one_minus_accuracy", "error_at_recall"):
        with pytest.raises(shardpoint.UsageError, match=f"whether a higher or a lower {name} is better"):
            shardpoint.Checkpointer(tmp_path, keep_best=name)


@pytest.mark.parametrize("logged", ["b_fit", "val_a_accuracy"])
def test_keras_callback_takes_the_direction_from_the_models_metric(tmp_path, logged):
    given = keras.Input((1,))
    model = keras.Model(given, [keras.layers.Dense(1, name=name)(given) for name in "ab"])
    model.compile("sgd", "mse", metrics=[["accuracy"], [keras.metrics.R2Score(name="fit")]])
    x = np.arange(4.0)[:, None]
    saving = shardpoint.KerasCallback(tmp_path, keep_best=logged)
    model.fit(x, [x, x], validation_data=(x, [x, x]), callbacks=[saving], verbose=0)
    assert read_log(open_store(tmp_path)).record.best.mode == "max"
