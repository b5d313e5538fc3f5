"""A large table is stored as a base and the rows that differ from it, and always comes back bit for bit."""

import json

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import shardpoint
from shardpoint.format.dtypes import DTYPES
from shardpoint.format.manifest import Layout, Progress
from shardpoint.format.placement import Sharded
from shardpoint.format.records import Folder
from shardpoint.group.rank import Rank
from shardpoint.objects.resources import Shard, mark
from shardpoint.objects.walk import walk
from shardpoint.plan import changes
from shardpoint.plan.changes import RowChanges
from shardpoint.plan.reports import Sent, assemble
from shardpoint.plan.rules import Rules
from shardpoint.restoring.restore import Restore
from shardpoint.runs.locations import locate
from shardpoint.saving.capture import Plan
from shardpoint.saving.copying import NotFiniteSnapshotError, take_snapshot
from shardpoint.saving.sequence import Save
from shardpoint.saving.snapshot import PrivateBuffer
from shardpoint.saving.steady import Steady
from shardpoint.saving.upload import files_of, upload
from tests.programs.stored import stored_changed_rows
from tests.support.arrays import flip, start
from tests.support.cli import shardpoint as command
from tests.support.servers import ROOT
from tests.support.tensorflow import tf

KEY, SHAPE = "table/.ATTRIBUTES/VARIABLE_VALUE", (20_000, 32)


class Saves:
    def __init__(self, url, options=None, **keep):
        self.url, self.options, self.random = str(url), options, np.random.default_rng(0)
        self.table = tf.Variable(self.random.random(SHAPE, np.float32))
        self.checkpointer = shardpoint.Checkpointer(url, changed_rows=True, storage_options=options, **keep)
        self.values, self.written = {}, []

    def __call__(self, count=1, share=0.01):
        for _ in range(count):
            rows = self.random.choice(SHAPE[0], int(share * SHAPE[0]), replace=False)
            self.table.scatter_add(tf.IndexedSlices(tf.ones((len(rows), SHAPE[1])), rows))
            step = len(self.values) + 1
            self.values[step] = self.table.numpy()
            self.checkpointer.save(step, {"table": self.table})
            self.checkpointer.wait()
            newest = shardpoint.checkpoints(self.url, storage_options=self.options)[-1]
            self.written.append(newest.written / self.values[step].nbytes)
        return newest


def format_of(checkpoint):
    with open(checkpoint.prefix.removesuffix("state") + "manifest.json") as manifest:
        return json.load(manifest)["format"]


def test_ten_saves_send_one_base_to_a_bucket(bucket):
    saves = Saves(bucket.url, bucket.options)
    saves(10)
    assert sum(saves.written) / 10 < 0.15
    table = tf.Variable(tf.zeros(SHAPE))
    shardpoint.restore({"table": table}, bucket.url, storage_options=bucket.options).assert_consumed()
    assert table.numpy().tobytes() == saves.values[10].tobytes()


def test_a_new_base_is_written_when_the_changes_have_grown(tmp_path):
    saves = Saves(tmp_path)
    sizes = [saves(share=0.1).size / saves.values[1].nbytes for _ in range(10)]
    assert sizes[:5] == sorted(sizes[:5])
    assert sizes[-1] < 1.3 < max(sizes) < 1.5


def test_a_tensor_that_changes_whole_stays_plain(tmp_path):
    saves = Saves(tmp_path)
    assert [format_of(saves(share=1)) for _ in range(3)] == [1] * 3
    assert max(saves.written) < 1.01


def test_tensorflow_fails_on_it_and_every_tool_reads_it(tmp_path):
    saves = Saves(tmp_path / "run")
    prefix, expected = saves(3).prefix, saves.values[3]
    with pytest.raises(tf.errors.NotFoundError):
        tf.train.load_variable(prefix, KEY)
    with pytest.raises(tf.errors.NotFoundError):
        tf.train.Checkpoint(table=tf.Variable(tf.zeros(SHAPE))).restore(prefix).expect_partial()
    stored = shardpoint.open_checkpoint(saves.url)
    assert not [key for key in stored if key.startswith(".SHARDPOINT")]
    assert (stored[KEY][7:15_000:3, 5:9] == expected[7:15_000:3, 5:9]).all()
    command("verify", saves.url)
    command("copy", saves.url, tmp_path / "copy")
    command("export", saves.url, tmp_path / "weights")
    assert "changed rows" in command("inspect", saves.url).stdout
    (copied,) = shardpoint.checkpoints(tmp_path / "copy")
    assert format_of(copied) == 1
    assert (tf.train.load_variable(copied.prefix, KEY) == expected).all()
    assert (safetensors.numpy.load_file(tmp_path / "weights.safetensors")["table"] == expected).all()
    command("diff", saves.url, tmp_path / "copy")
    command("diff", saves.url, f"{saves.url}@2", code=3)


@pytest.mark.parametrize("file", [0, 1], ids=["base", "changes"])
def test_damage_is_found_and_spares_the_checkpoint_before(tmp_path, file):
    saves = Saves(tmp_path)
    saves(5)
    newest = max(filter(lambda path: Folder.parse(path.name), tmp_path.iterdir()))
    flip(next(newest.glob(f"state.data-0000{file}-*")))
    assert locate(saves.url).reader.verify(lambda size: None)
    table = tf.Variable(tf.zeros(SHAPE))
    assert shardpoint.Checkpointer(tmp_path).restore({"table": table}).step == 4
    assert (table.numpy() == saves.values[4]).all()


class Workers:
    """Holds each worker's variable for one array, which is replicated or has an axis to be sharded along."""

    def __init__(self, array, count, axis, rows=RowChanges.IN_CHECKPOINTS):
        self.ranks = [Rank(number, Layout(workers=count, devices=1)) for number in range(count)]
        self.steady, self.parts, self.watched = [Steady(rows) for _ in self.ranks], [], ()
        for rank in self.ranks:
            placement = Sharded(array.shape, axis or 0, 1 if axis is None else count)
            box = placement.box(0 if axis is None else rank.number)
            index = tuple(slice(first, first + length) for first, length in zip(*box, strict=True))
            self.parts.append((tf.Variable(array[index]), index))
            if axis is not None:
                mark(self.parts[-1][0], Shard(placement, box))

    def snapshots(self, array, step, is_checkpoint=True):
        for (variable, index), rank, steady in zip(self.parts, self.ranks, self.steady, strict=True):
            variable.assign(array[index])
            capture = Plan(walk({"table": variable}), rank).capture(False)
            capture.must_be_finite = self.watched
            yield take_snapshot(capture, Progress(step=step), PrivateBuffer(), steady, is_checkpoint)

    def save(self, writer, array, step):
        snapshots = list(self.snapshots(array, step))
        save = Save(writer, assemble([one.report for one in snapshots]))
        sent = [upload(writer.store, files_of(*pair)) for pair in zip(snapshots, save.targets, strict=True)]
        save.commit({}, Sent.total(sent))
        return snapshots

    def assert_restores(self, url, array):
        for (variable, index), rank in zip(self.parts, self.ranks, strict=True):
            root = {"table": variable}
            Restore(root, walk(root), locate(url).reader, rank, Rules()).load()
            assert variable.numpy().tobytes() == array[index].tobytes()


@settings(max_examples=30)
@given(data=st.data())
def test_random_changes_come_back_on_other_workers(tmp_path_factory, data):
    def layout():
        return data.draw(st.integers(1, 4)), data.draw(st.sampled_from([None, *range(len(shape))]))

    url, random = str(tmp_path_factory.mktemp("run")), np.random.default_rng(data.draw(st.integers(0, 99)))
    shape = data.draw(st.sampled_from([(150_001,), (9_001, 17), (5_003, 8, 6), (401, 1_030)]))
    dtype = DTYPES[data.draw(st.sampled_from(["float32", "bfloat16", "int8", "float64"]))].numpy
    array, rows = random.integers(0, 100, shape).astype(dtype), data.draw(st.sampled_from(list(RowChanges)[1:]))
    writer, savers = start(url)[0], Workers(array, *layout(), rows)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(changes, "_LEAST_UNASKED_BYTES", 0)
        for step, share in enumerate(
            data.draw(st.lists(st.sampled_from([0, 1e-5, 0.01, 0.2, 0.9]), min_size=4, max_size=6))
        ):
            raw = array.view(np.uint8).reshape(shape[0], -1)
            changed = random.integers(shape[0], size=int(np.ceil(share * shape[0])))
            raw[changed, random.integers(raw.shape[1], size=len(changed))] ^= 0x80  # which may give -0.0 or NaN
            savers.save(writer, array, step)
            Workers(np.zeros_like(array), *layout()).assert_restores(url, array)
            assert rows is RowChanges.IN_CHECKPOINTS or format_of(shardpoint.checkpoints(url)[-1]) == 1


def test_without_the_setting_only_snapshots_have_changed_rows(tmp_path):
    array = np.random.default_rng(0).random((70_000, 32), np.float32)
    workers, (writer, _) = Workers(array, 1, None, RowChanges.IN_SNAPSHOTS), start(tmp_path)
    for step in range(6):
        array[step::500] += 1
        (snapshot,) = workers.save(writer, array, step)
    assert len(snapshot.memory) < array.nbytes / 50
    assert snapshot.report.unchanged_row_bytes > 0.9 * array.nbytes
    assert (tf.train.load_variable(shardpoint.checkpoints(tmp_path)[-1].prefix, KEY) == array).all()
    for step in range(6, 10):  # Once it has stopped changing, its file is reused.
        workers.save(writer, array, step)
    assert shardpoint.checkpoints(tmp_path)[-1].written < array.nbytes / 50


def test_nan_counts_in_a_changed_row_and_not_in_a_row_of_the_base_that_has_changed():
    array = np.zeros(SHAPE, np.float32)
    workers = Workers(array, 1, None)
    array[5] = np.nan
    assert next(workers.snapshots(array, 1)).report.non_finite
    array[5], workers.watched = 0, [KEY]
    assert not next(workers.snapshots(array, 2)).report.non_finite
    array[7] = np.inf
    with pytest.raises(NotFiniteSnapshotError):
        next(workers.snapshots(array, 3))


def test_a_stored_run_of_format_2_opens(tmp_path):
    stored, expected = ROOT / "tests/stored/format-2-rows", stored_changed_rows(tmp_path)
    for step in (2, 3):
        table = tf.Variable(tf.zeros((4500, 4)))
        shardpoint.restore({"table": table}, f"{stored}@{step}")
        np.testing.assert_array_equal(table, expected[step])
