"""Callbacks resume exactly, under run.fit and with KerasCallback, or they are refused."""

import array
import collections
import contextlib
import csv
import dataclasses
import datetime
import enum
import pathlib
import random
import re
import shutil
import threading

import keras
import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import shardpoint
from tests.programs.stored import stored_callback
from tests.support.alone import train
from tests.support.servers import ROOT
from tests.support.tensorflow import tf

X = np.random.default_rng(0).normal(size=(16, 4)).astype(np.float32)
GIVEN = {"epochs": 4, "batch_size": 8, "shuffle": False, "verbose": 0, "validation_data": (X, -X[:, :1])}
Pair = collections.namedtuple("Pair", "a b")
Mood = enum.Enum("Mood", "LOW HIGH")


@dataclasses.dataclass(frozen=True)
class Best:
    epoch: int
    weights: tuple


def compiled(rate=0.1):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, kernel_initializer="ones")])
    model.compile(keras.optimizers.SGD(rate), "mse")
    return model


def plain(url, make):
    compiled().fit(X, X[:, :1], callbacks=(callbacks := make()), **GIVEN)
    return callbacks


def under_run_fit(url, make, rates=(0.1, 0.1)):
    def function(run):
        with run.strategy.scope():
            model = compiled(rate)
        made.append(make())
        run.fit(model, X, X[:, :1], callbacks=made[-1], **GIVEN)

    made = []
    for steps, rate in zip((5, None), rates, strict=True):  # noqa: B007
        train(function, url, steps, replicas=2)
    return made[-1]


def with_keras_callback(url, make, rates=(0.1, 0.1)):
    for stop, rate in zip((2, None), rates, strict=True):
        callbacks = make()
        saving = shardpoint.KerasCallback(url)

        def crash(epoch, logs, stop=stop, saving=saving):
            if epoch == stop:
                saving.on_train_end()
                raise KeyboardInterrupt

        with contextlib.suppress(KeyboardInterrupt):
            crashing = keras.callbacks.LambdaCallback(on_epoch_begin=crash)
            compiled(rate).fit(X, X[:, :1], callbacks=[crashing, saving, *callbacks], **GIVEN)
    return callbacks


WAYS = pytest.mark.parametrize("resumed", [under_run_fit, with_keras_callback])


class Hoarder(keras.callbacks.Callback):
    def __init__(self, shared):
        super().__init__()
        self.shared, self.start, self.calls = shared, np.zeros(20), 0
        self.latest, self.counts = self.start, collections.defaultdict(lambda: collections.defaultdict(int))
        self.window, self.variable, self.mean = collections.deque(maxlen=3), tf.Variable(0), keras.metrics.Mean()
        self.streams = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)

    def on_train_begin(self, logs):
        self.by_epoch, self.calls = {}, 2

    def on_epoch_end(self, epoch, logs):
        self.shared += epoch
        self.latest, self.calls = self.latest + 1, self.calls - 1
        self.counts[epoch % 2][epoch] += 1
        self.window.append(np.float32(epoch))
        self.variable.assign_add(epoch)
        self.mean.update_state(epoch)
        self.by_epoch[epoch, "key"] = [
            *(stream.random() for stream in self.streams),
            *(Pair({1, 2}, b"\xff"), Best(epoch, (np.ones((9, 9), ml_dtypes.bfloat16), None)), Mood.HIGH, float("inf")),
            *(pathlib.Path("a"), datetime.timedelta(epoch), tf.constant(["a"]), collections.Counter("aab"), 1j),
            np.array(["a", None]),
        ]

    def described(self):
        counts = {key: dict(inner) for key, inner in self.counts.items()}
        numbers = int(self.variable), float(self.mean.result()), self.calls
        return repr([self.start, self.latest, counts, self.window, numbers, self.by_epoch])


@WAYS
def test_state_of_any_ordinary_type_comes_back_as_it_was(tmp_path, caplog, resumed):
    def make():
        shared.append(np.zeros(30))
        return [Hoarder(shared[-1])]

    shared = []
    assert resumed(tmp_path, make)[0].described() == plain(tmp_path, make)[0].described()
    assert [array[0] for array in shared[1:]] == [6, 6]
    assert "callback" not in caplog.text


@WAYS
def test_tables_come_back_and_lines_to_the_outside_are_left_alone(tmp_path, resumed):
    class Tabulating(keras.callbacks.Callback):
        not_saved = ("numbers",)

        def __init__(self):
            super().__init__()
            self.table, self.constant, self.numbers = pd.DataFrame({"a": [], "b": []}), re.compile("a"), iter(range(9))
            self.given, self.sparse = [self.table], scipy.sparse.csr_matrix(X)

        def on_epoch_end(self, epoch, logs):
            self.table.loc[epoch] = [epoch / 2, f"epoch {epoch}"]
            self.series = pd.Series([1, epoch], pd.to_datetime(["2020", "2021"]), name="n")
            self.lock, self.bar = threading.Lock(), keras.utils.Progbar(3)
            self.view, self.largest = keras.Model(self.model.inputs, self.model.outputs), self.sparse.max()

    found, expected = (way(tmp_path, lambda: [Tabulating()])[0] for way in (resumed, plain))
    pd.testing.assert_frame_equal(found.given[0], expected.table)
    pd.testing.assert_series_equal(found.series, expected.series)


@WAYS
@pytest.mark.parametrize(
    ("first", "change", "message"),
    [
        (lambda: iter(range(9)), next, "a changing range_iterator"),
        (lambda: array.array("i"), lambda held: held.append(1) or held, "a changing array"),
        (lambda: None, lambda held: held or keras.metrics.Mean(), "a Mean with 2 variables that was not there"),
    ],
    ids=["iterator", "library", "late"],
)
def test_what_cannot_be_brought_back_is_refused_before_any_save(tmp_path, resumed, first, change, message):
    class Keeping(keras.callbacks.Callback):
        def on_train_begin(self, logs):
            self.held = first()

        def on_train_batch_end(self, batch, logs):
            self.held = change(self.held)

    with pytest.raises(shardpoint.UsageError, match=f"held of the callback Keeping holds {message}.*not_saved"):
        resumed(tmp_path, lambda: [Keeping()])
    assert shardpoint.checkpoints(tmp_path) == []


def events(folder):
    from tensorflow.python.summary.summary_iterator import summary_iterator

    found = (event for path in folder.rglob("*tfevents*") for event in summary_iterator(str(path)))
    return {(value.tag.rpartition("/")[2], event.step) for event in found for value in event.summary.value}


@WAYS
@pytest.mark.parametrize("append", [False, True])
def test_callbacks_that_write_leave_the_files_of_an_uninterrupted_fit(tmp_path, caplog, resumed, append):
    def files(way):
        folder = tmp_path / way.__name__
        folder.mkdir()
        way(
            tmp_path / "run",
            lambda: [
                keras.callbacks.CSVLogger(folder / "log.csv", ";", append),
                keras.callbacks.ModelCheckpoint(folder / "best-{epoch}.keras", "loss", save_best_only=True, mode="max"),
                keras.callbacks.ModelCheckpoint(
                    folder / "{epoch}-{batch}.weights.h5", save_weights_only=True, save_freq=3
                ),
                keras.callbacks.TensorBoard(
                    folder / "board", histogram_freq=2, write_steps_per_second=True, update_freq=2
                ),
                keras.callbacks.ProgbarLogger(),
            ],
        )
        with open(folder / "log.csv") as file:
            rows = list(csv.reader(file, delimiter=";"))
        return sorted(path.name for path in folder.iterdir()), events(folder), rows[0], np.array(rows[1:], float)

    *found, numbers = files(resumed)
    *expected, expected_numbers = files(plain)
    assert found == expected
    np.testing.assert_allclose(numbers, expected_numbers, rtol=1e-5)
    assert "callback" not in caplog.text


def test_a_csv_file_loses_the_epochs_that_are_done_again(tmp_path):
    def make():
        if (path := tmp_path / "log.csv").exists():
            path.write_text(path.read_text() + "2,0,0\n")  # written after the last save
        return [keras.callbacks.CSVLogger(tmp_path / "log.csv", append=True)]

    under_run_fit(tmp_path / "run", make)
    assert list(pd.read_csv(tmp_path / "log.csv")["epoch"]) == [0, 1, 2, 3]


@WAYS
@pytest.mark.parametrize("rate", [0.1, 0.2])
def test_an_edited_learning_rate_wins_and_a_lowered_one_stays(tmp_path, caplog, resumed, rate):
    def make():
        return [keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=1, min_delta=99)]

    caplog.set_level("INFO", "shardpoint")
    (lowering,) = resumed(tmp_path, make, rates=(0.1, rate))
    assert lowering.model.optimizer.learning_rate.numpy() == pytest.approx(rate / (8 if rate == 0.1 else 4))
    assert ("was edited, so 0.2 replaces the stored 0.05" in caplog.text) == (rate == 0.2)


@WAYS
@pytest.mark.parametrize("rate", [0.125, 0.25])
def test_a_schedule_that_has_read_the_rate_goes_on_from_an_edited_one(tmp_path, resumed, rate):
    class Decaying(keras.callbacks.Callback):
        def on_train_begin(self, logs):
            self.base = float(self.model.optimizer.learning_rate.numpy())

        def on_epoch_begin(self, epoch, logs):
            self.model.optimizer.learning_rate = self.base / (1 + epoch)

    (decaying,) = resumed(tmp_path, lambda: [Decaying()], rates=(0.125, rate))
    assert decaying.model.optimizer.learning_rate.numpy() == rate / 4


def test_what_on_train_begin_assigns_does_not_undo_a_resume(tmp_path):
    class Resetting(keras.callbacks.Callback):
        def on_train_begin(self, logs):
            self.model.set_weights([2 * weight for weight in self.model.get_weights()])

    found, expected = (way(tmp_path, lambda: [Resetting()])[0].model.get_weights() for way in (under_run_fit, plain))
    np.testing.assert_allclose(found[0], expected[0], atol=1e-5)


def test_a_stored_callback_that_was_listed_keeps_its_state_among_others_of_its_class(tmp_path):
    shutil.copytree(ROOT / "tests/stored/format-1-callback", tmp_path / "stored")
    found, expected = (stored_callback(tmp_path / name, 5)[1] for name in ("stored", "whole"))
    assert (found.wait, found.best) == (expected.wait, expected.best) == (4, 1.0)


def test_backup_and_restore_is_left_out(tmp_path, caplog):
    caplog.set_level("INFO", "shardpoint")
    under_run_fit(tmp_path / "run", lambda: [keras.callbacks.BackupAndRestore(tmp_path / "backup")])
    assert "BackupAndRestore is left out" in caplog.text
    assert not (tmp_path / "backup").exists()


@pytest.mark.parametrize("left_out", [(), ["bar"]])
def test_what_an_epoch_began_with_is_there_after_a_resume_within_it(tmp_path, left_out):
    class Showing(keras.callbacks.Callback):
        not_saved, epochs, batches = left_out, 0, 0

        def on_epoch_begin(self, epoch, logs):
            self.bar, self.epochs = keras.utils.Progbar(2, verbose=0), self.epochs + 1

        def on_train_batch_end(self, batch, logs):
            self.bar.update(batch + 1)
            self.batches += 1

    class Locking(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs):
            if not hasattr(self, "lock"):
                self.lock = threading.Lock()
            assert not self.lock.locked()

    showing, _ = under_run_fit(tmp_path, lambda: [Showing(), Locking()])
    assert (showing.epochs, showing.batches) == (4, 8)
