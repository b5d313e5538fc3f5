"""Claims, fencing, retention and fallback."""

import math
import shutil

import pytest

import shardpoint
from shardpoint.errors import DamagedError, RemovedError, ReplacedError, StorageError, UsageError
from shardpoint.format.records import Best, CheckpointEntry, Folder, Record, storable
from shardpoint.format.sealed import seal
from shardpoint.runs import garbage
from shardpoint.runs.commit import commit
from shardpoint.runs.locations import locate
from shardpoint.runs.log import read_log, record_path
from shardpoint.runs.resume import resume
from shardpoint.runs.retention import Retention
from shardpoint.runs.writer import Writer
from shardpoint.stores.store import Store, open_store
from tests.support.arrays import Reader, flip, save, start, upload
from tests.support.backends import Memory, intercepted


def steps(url, options=None):
    return [info.step for info in shardpoint.checkpoints(url, storage_options=options)]


def run_with(url, *saved, options=None, **keep):
    writer, _ = start(url, options, **keep)
    return writer, [save(writer, step) for step in saved]


def test_the_last_ones_are_kept_and_the_rest_deleted(place):
    url, options = place
    writer, _ = run_with(url, 1, 2, 3, 4, options=options, last=2)
    assert steps(url, options) == [3, 4]
    assert writer.store.names() == ["checkpoint", "log/", "step-000000003-a1-r4/", "step-000000004-a1-r5/"]
    assert start(url, options)[1] == 4


def test_a_replaced_writer_commits_and_removes_nothing(place):
    url, options = place
    older, _ = run_with(url, 1, options=options, last=1)
    pending = upload(older, 2)
    newer, _ = start(url, options, last=1)
    save(newer, 5)
    for attempt in (lambda: commit(older, *pending), lambda: save(older, 3), lambda: older.finish(3)):
        with pytest.raises(ReplacedError, match="another writer"):
            attempt()
    older.tidy()
    assert start(url, options)[1] == 5


@pytest.mark.parametrize("last", [1, 3])
def test_a_commit_between_the_check_and_the_claim_is_the_one_that_resumes(tmp_path, last):
    older, _ = run_with(tmp_path, 1, last=last)
    pending = [upload(older, 2)]

    class Overtaken(Reader):
        def check(self, bundle, folder):
            super().check(bundle, folder)
            if pending:
                commit(older, *pending.pop())
                older.tidy()

    reader = Overtaken()
    assert resume(Writer(open_store(tmp_path), Retention()), reader).step == reader.arrays["n"] == 2


@pytest.mark.parametrize("arrives", ["at once", "late"])
def test_a_commit_in_doubt_is_committed_once(tmp_path, arrives):
    lost = []

    def around(name, args, call):
        if name == "create" and args[0] == record_path(2):
            if not lost:
                lost.append(call)
                raise ConnectionError(arrives == "at once" and call())
            if arrives == "late":
                lost.pop()()
        return call()

    writer, _ = start(intercepted(open_store(tmp_path), around))
    with pytest.raises(StorageError):
        save(writer, 1)
    save(writer, 2)
    assert steps(tmp_path) == [1, 2]
    assert read_log(writer.store).number == 3


@pytest.mark.parametrize("name", ["run", "run/", "run2", "run[1]", "me@host", "a b é", "r*n", "100%", "q?x#y", "x@12"])
def test_names_are_literal_and_nothing_foreign_is_touched(place, name):
    url, options = place
    around = open_store(url, options)
    foreign = ["run1/step-000000001-a1-r2/state.index", "run22/x", f"{name.rstrip('/')}/step-000000001-a0-r1/notes.txt"]
    writer, _ = run_with(f"{url}/{name}", 1, options=options, last=1)
    for path in foreign:
        around.write(path, b"mine")
    writer, _ = run_with(f"{url}/{name}", 2, options=options, last=1)
    garbage.collect(writer.store, garbage.find_garbage(writer.store, read_log(writer.store)))
    assert shardpoint.open_checkpoint(f"{url}/{name}", storage_options=options)["n"][...] == 2
    assert [around.read(path) for path in foreign] == [b"mine"] * 3


def test_what_a_killed_write_left_goes_with_its_folder(tmp_path):
    writer, (first,) = run_with(tmp_path, 1, last=1)
    for name in ("state.index", "notes.txt"):
        (tmp_path / first.folder / f".{name}.0123abcd.tmp").touch()
    save(writer, 2)
    assert [path.name for path in (tmp_path / first.folder).iterdir()] == [".notes.txt.0123abcd.tmp"]


def test_a_copied_run_resumes(tmp_path, bucket):
    run_with(tmp_path / "a", 1, 2)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    shutil.rmtree(tmp_path / "a")
    bucket.fs.put(str(tmp_path / "b"), f"{bucket.name}/c", recursive=True)
    assert start(tmp_path / "b")[1] == start(f"{bucket.url}/c", bucket.options)[1] == 2


def test_a_rollback_abandons_what_came_after(tmp_path):
    run_with(tmp_path, 9, 10, 100, last=2)
    writer, found = start(tmp_path, step=10, last=2)
    save(writer, 20)
    second = save(writer, 20)
    assert (found, steps(tmp_path)) == (10, [10, 20])
    assert writer.record.lineage()[-1].folder == second.folder
    flip(tmp_path / second.folder / "state.data-00000-of-00003")
    assert start(tmp_path)[1] == 10
    assert start(tmp_path, step=100)[1] == 100
    assert steps(tmp_path) == [10, 100]


def test_the_best_stays_best_over_a_restart(tmp_path):
    keep = {"last": 1, "best": Best(metric="loss")}
    save(start(tmp_path, **keep)[0], 1, metrics={"loss": 0.1})
    writer, _ = start(tmp_path, **keep)
    for step, loss in enumerate([0.5, math.nan, 0.1, 0.2, 0.3, 0.4, 0.5], 2):
        save(writer, step, metrics=storable({"loss": loss}))
    assert steps(tmp_path) == [1, 8]
    assert locate(f"{tmp_path}@best").reader.read("n") == 1


def test_keeping_one_of_each_period(tmp_path):
    run_with(tmp_path, 40, 100, 130, 207, 260, 290, last=1, every=100)
    assert steps(tmp_path) == [100, 207, 290]


def test_the_last_finite_checkpoint_is_kept(tmp_path, caplog):
    writer, _ = run_with(tmp_path, 1, 2, last=1)
    for step in (3, 4):
        save(writer, step, non_finite=["w"])
    assert steps(tmp_path) == [2, 4]
    assert caplog.text.count("w holds NaN") == 1


@pytest.mark.parametrize(
    "harm", [flip, lambda path: path.write_bytes(path.read_bytes()[:-9]), lambda path: path.unlink()]
)
@pytest.mark.parametrize(
    "name", ["state.data-00001-of-00003", "state.data-00002-of-00003", "state.index", "manifest.json"]
)
def test_damage_is_named_and_the_one_before_is_used(tmp_path, caplog, name, harm):
    _, (first, second) = run_with(tmp_path, 1, 2)
    harm(tmp_path / second.folder / name)
    assert start(tmp_path)[1] == 1
    assert f"{second.folder}/{name}" in caplog.text
    harm(tmp_path / first.folder / name)
    with pytest.raises(DamagedError, match="no good checkpoint"):
        start(tmp_path)


def test_a_damaged_record_keeps_its_number_and_its_folder(tmp_path, caplog):
    _, (_, second) = run_with(tmp_path, 1, 2)
    flip(tmp_path / record_path(3), 60)
    writer, found = start(tmp_path, last=1)
    assert (found, writer.record.number) == (1, 4)
    assert record_path(3) in caplog.text
    save(writer, 3)
    assert garbage.find_garbage(writer.store, read_log(writer.store)).folders == []
    assert locate(tmp_path / second.folder).reader.read("n") == 2


@pytest.mark.parametrize(
    "harm",
    [
        lambda run: shutil.rmtree(run / "log"),
        lambda run: next(run.glob("step-*")).rename(run / "step-000000001-a1-r4"),
        lambda run: flip(run / record_path(2), 60),
    ],
)
def test_checkpoints_that_no_record_lists_are_never_a_new_run(tmp_path, harm):
    run_with(tmp_path, 1)
    harm(tmp_path)
    for _ in range(2):
        with pytest.raises(DamagedError, match="shardpoint copy"):
            start(tmp_path)


def test_a_failed_read_is_not_damage(tmp_path):
    run_with(tmp_path, 1, 2)

    def around(name, args, call):
        if name == "open" and "data" in args[0]:
            raise PermissionError(13, "Permission denied")
        return call()

    with pytest.raises(StorageError, match="Permission denied"):
        start(intercepted(open_store(tmp_path), around))
    assert steps(tmp_path) == [1, 2]


def test_a_checkpoint_removed_under_a_reader_is_called_removed(place):
    url, options = place
    writer, _ = run_with(url, 1, options=options, last=1)
    prefix = shardpoint.checkpoints(url, storage_options=options)[0].prefix
    opened = [shardpoint.open_checkpoint(location, storage_options=options) for location in (url, prefix)]
    save(writer, 2)
    for checkpoint in opened:
        with pytest.raises(RemovedError):
            checkpoint["w"][...]
    assert shardpoint.open_checkpoint(url, storage_options=options)["n"][...] == 2


def test_following_a_run_to_its_end(tmp_path):
    writer, _ = run_with(tmp_path, 1, 2)
    following = shardpoint.follow(tmp_path, poll_seconds=0.01)
    assert next(following).step == 2
    save(writer, 3)
    save(writer, 4)
    writer.finish(4)
    assert [info.step for info in following] == [3, 4]


def test_following_gives_up_on_a_silent_run_but_not_on_a_slow_caller(tmp_path):
    writer, _ = run_with(tmp_path, 1)
    following = shardpoint.follow(tmp_path, poll_seconds=3600, timeout=0)
    assert next(following).step == 1
    save(writer, 2)
    assert next(following).step == 2
    with pytest.raises(shardpoint.ShardpointError, match="no new checkpoint for 0 s"):
        next(following)
    with pytest.raises(TimeoutError):
        next(shardpoint.follow(tmp_path / "none", poll_seconds=3600, timeout=0.05))


def test_tensorflows_own_folder_is_never_a_new_run(tmp_path):
    (tmp_path / "ckpt-3.index").touch()
    with pytest.raises(UsageError, match="init_from"):
        start(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["ckpt-3.index"]


def test_a_long_log_costs_few_requests_and_small_records():
    memory, calls = Memory(), []
    numbers = range(100, 100_001, 100)
    listed = [
        CheckpointEntry(
            folder=str(Folder(n * 1000, 1, n)),
            parent=n - 100 or None,
            time=1 << 31,
            size=1 << 40,
            workers=512,
            metrics={"val_loss": 1 / n},
        )
        for n in numbers
    ]
    memory.files = {record_path(n): b"old" for n in range(1, 100_040)} | {f"{kept.folder}/x": b"" for kept in listed}
    memory.files[record_path(100_040)] = seal(
        Record(number=100_040, kind="claim", token="", head=100_000, checkpoints=listed)
    )
    store = intercepted(Store(memory, "memory"), lambda name, args, call: (calls.append(name), call())[1])
    writer = Writer(store, Retention(every=1, best=Best(metric="val_loss")))
    for action in (lambda: read_log(store), writer.claim, lambda: save(writer, 10**9, metrics={"val_loss": 0.5})):
        calls.clear()
        action()
        assert len(calls) <= 36 + 2 * 31 * (action == writer.claim)  # a claim writes the 31 pages, twice each
    assert len(writer.record.checkpoints) == 1001
    assert len(memory.files[record_path(100_042)]) < 10_000
