"""What disks and object stores really do."""

import errno
import os
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shardpoint
from shardpoint.errors import DamagedError, StorageError, UsageError
from shardpoint.runs import garbage
from shardpoint.runs.log import read_log
from shardpoint.runs.reader import open_folder
from shardpoint.stores import s3
from shardpoint.stores.remote import FsspecBackend
from shardpoint.stores.store import Store, open_store
from tests.support.arrays import save, start
from tests.support.proxy import FAULTS, Proxy
from tests.support.servers import free_port


def test_fifty_saves_through_a_faulty_network_all_verify(bucket):
    rng = random.Random(1)
    with Proxy(bucket, lambda request: rng.choice(FAULTS) if rng.random() < 0.08 else None) as proxy:
        store = open_store(bucket.url, {**proxy.options, "request_timeout": 0.5})
        store._deadline = 60  # a request's own timeout is short only to keep the stalls short
        writer, _ = start(store, last=50)
        for step in range(50):
            save(writer, step, {"x": np.full(50_000, step)})
        for step, kept in enumerate(read_log(store).lineage()):
            assert (open_folder(store, kept.folder).read("x") == step).all()
    direct = open_store(bucket.url, bucket.options)
    view = read_log(direct)
    assert (view.number, [kept.step for kept in view.lineage()]) == (51, list(range(50)))
    assert not any(open_folder(direct, kept.folder).verify(lambda count: None) for kept in view.lineage())
    assert all(proxy.seen[fault] for fault in FAULTS)


@pytest.mark.parametrize("fault", ["stall", "500"])
def test_a_lasting_outage_is_an_error_that_names_the_file(bucket, fault):
    with Proxy(bucket) as proxy:
        store = open_store(bucket.url, {**proxy.options, "request_timeout": 0.3})
        proxy.choose = lambda request: fault
        for call in (lambda: store.write("x", b"1"), lambda: store.read_range("x", 0, 1)):
            with pytest.raises(StorageError, match=f"{bucket.url}/x"):
                call()


def test_a_store_that_throttles_from_the_start_is_busy_and_not_mistyped(bucket, monkeypatch):
    monkeypatch.setattr("shardpoint.stores.store._FIRST_CONTACT_SECONDS", 0)
    with Proxy(bucket) as proxy:
        proxy.choose = lambda request: "throttle" if proxy.seen["throttle"] < 4 else None
        assert open_store(bucket.url, proxy.options).names() == []
        proxy.choose = lambda request: "reset"
        with pytest.raises(StorageError):
            open_store(bucket.url, proxy.options).names()
    assert proxy.seen["throttle"] == 4


def test_a_store_that_cannot_be_used_is_never_a_new_run(bucket, tmp_path):
    (tmp_path / "file").touch()
    with Proxy(bucket, lambda request: "deny" if "list-type" in request.path else None) as proxy:
        cases = [
            (bucket.url, proxy.options, "cannot list .*AccessDenied"),
            ("s3://no-such-bucket/run", bucket.options, "bucket does not exist"),
            (bucket.url, {**bucket.options, "secret": "wrong"}, "signature"),
            (bucket.url, {"endpoint_url": bucket.endpoint}, "credentials"),
            (
                bucket.url,
                {**bucket.options, "endpoint_url": f"http://127.0.0.1:{free_port()}", "request_timeout": 0.2},
                "connect",
            ),
            (tmp_path / "file" / "run", {}, "Not a directory"),
        ]
        for url, options, cause in cases:
            with pytest.raises(StorageError, match=cause):
                start(url, options)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_takes_no_more_is_named_and_loses_nothing(tmp_path, monkeypatch, code):
    writer, _ = start(tmp_path, last=1)
    save(writer, 1)

    def fail(descriptor):
        raise OSError(code, os.strerror(code))

    with monkeypatch.context() as patch, pytest.raises(StorageError, match=os.strerror(code)):
        patch.setattr(os, "fsync", fail)
        save(writer, 2)
    assert start(tmp_path)[1] == 1
    assert not list(tmp_path.rglob("*.tmp"))


def test_files_and_folders_are_synced_before_the_record(tmp_path, monkeypatch):
    writer, _ = start(tmp_path)
    synced, fsync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda descriptor: (synced.append(os.fstat(descriptor).st_ino), fsync(descriptor)))
    folder = tmp_path / save(writer, 1).folder
    record = synced.index((tmp_path / "log/000000000002.json").stat().st_ino)
    assert {path.stat().st_ino for path in (tmp_path, folder, *folder.iterdir())} <= set(synced[:record])
    assert (tmp_path / "log").stat().st_ino == synced[record + 1]


def test_one_of_many_creates_wins(place):
    store = open_store(*place)
    with ThreadPoolExecutor(6) as pool:
        for race in range(15):
            won = list(pool.map(lambda n, race=race: store.create(f"race/{race}", bytes([n])), range(6)))
            assert sum(won) == 1
            assert store.read(f"race/{race}") == bytes([won.index(True)])


@pytest.mark.parametrize(
    ("variables", "options"),
    [
        ({"AWS_REGION": "eu-west-3"}, {}),
        ({"AWS_DEFAULT_REGION": "eu-west-3"}, {}),
        ({"AWS_REGION": "us-west-1"}, {"client_kwargs": {"region_name": "eu-west-3"}}),
    ],
)
def test_requests_are_signed_for_the_region_that_is_given(bucket, monkeypatch, variables, options):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert "%2Feu-west-3%2Fs3" in open_store(bucket.url, {**bucket.options, **options}).backend._sign("file")


@pytest.mark.parametrize("fencing", [True, False])
def test_a_mount_that_can_neither_link_nor_rename_is_refused_with_the_url_that_helps(tmp_path, monkeypatch, fencing):
    def refuse(source, target):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(os, "link", refuse)
    monkeypatch.setattr(os, "replace", refuse)
    with pytest.raises(UsageError, match="give the bucket's own URL") as refusal:
        start(tmp_path, fencing=fencing)
    assert "fencing" not in str(refusal.value)


def test_a_mount_without_hard_links_is_refused_with_the_setting_that_helps(tmp_path, monkeypatch):
    def link(source, target):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", link)
    with pytest.raises(UsageError, match="fencing to off"):
        start(tmp_path)
    save(start(tmp_path, fencing=False)[0], 1)
    assert start(tmp_path, fencing=False)[1] == 1


@pytest.mark.parametrize("fault", ["ignore condition", "unimplemented"])
def test_a_look_alike_without_create_if_absent_is_refused(bucket, fault):
    with Proxy(bucket, lambda request: fault if "If-None-Match" in request.headers else None) as proxy:
        with pytest.raises(UsageError, match="fencing to off"):
            start(bucket.url, proxy.options)
        save(start(bucket.url, proxy.options, fencing=False)[0], 1)


def test_a_look_alike_that_rejects_checksum_headers_works(bucket, monkeypatch):
    monkeypatch.setattr(s3, "PART_BYTES", 5 << 20)
    with Proxy(
        bucket, lambda request: "unimplemented" if "x-amz-checksum" in str(request.headers).lower() else None
    ) as proxy:
        save(start(bucket.url, proxy.options)[0], 1)
        open_store(bucket.url, proxy.options).write("large", bytes(6 << 20))
    assert start(bucket.url, bucket.options)[1] == 1
    assert bucket.fs.size(f"{bucket.name}/large") == 6 << 20


def test_a_large_file_goes_up_in_parts_and_an_abandoned_upload_is_collected(bucket, monkeypatch):
    monkeypatch.setattr(s3, "PART_BYTES", 5 << 20)
    writer, _ = start(f"{bucket.url}/run", bucket.options)
    array = np.arange(1_500_000)
    kept = save(writer, 1, {"x": array}, workers=1)
    assert (open_folder(writer.store, kept.folder).read("x") == array).all()
    assert writer.store.version(f"{kept.folder}/state.data-00000-of-00002").endswith('-3"')
    keys = [f"run/step-000000001-a1-r{record}/state.data-00000-of-00002" for record in (1, 3)]
    for key in [*keys, "another/step-000000001-a1-r1/x"]:
        bucket.fs.call_s3("create_multipart_upload", Bucket=bucket.name, Key=key)
    garbage.collect(writer.store, garbage.find_garbage(writer.store, read_log(writer.store)))
    assert {upload["Key"] for upload in bucket.fs.list_multipart_uploads(bucket.name)} == {
        keys[1],
        "another/step-000000001-a1-r1/x",
    }


def test_over_a_thousand_keys(bucket):
    save(start(bucket.url, bucket.options)[0], 1)
    bucket.fs.pipe({f"{bucket.name}/a-{number}": b"" for number in range(1005)}, batch_size=16)
    writer, step = start(bucket.url, bucket.options)
    assert (step, len(writer.store.names())) == (1, 1008)


@pytest.mark.parametrize("kind", ["signed", "client", "any fsspec store", "memory"])
def test_each_way_of_reaching_a_store_saves_and_tells_a_short_file(bucket, kind):
    store = {
        "signed": lambda: open_store(bucket.url, bucket.options),
        "client": lambda: open_store(bucket.url, {**bucket.options, "config_kwargs": {"read_timeout": 9}}),
        "any fsspec store": lambda: Store(FsspecBackend(f"{bucket.url}/run", bucket.options, 30), bucket.url),
        "memory": lambda: open_store(f"memory://{bucket.name}"),
    }[kind]()
    writer, _ = start(store, last=1)
    for step in (1, 2):
        save(writer, step)
    assert start(store)[1] == 2
    assert len(store.names()) == 3
    store.write("short", b"12345")
    for offset in (3, 5, 9):
        with pytest.raises(DamagedError, match="cut short"):
            store.read_range("short", offset, 4)


def test_a_missing_extra_is_named(monkeypatch):
    def lacking(*args, **kwargs):
        raise ImportError

    monkeypatch.setattr("fsspec.url_to_fs", lacking)
    with pytest.raises(UsageError, match=r"\[azure\] extra"):
        shardpoint.checkpoints("az://container/run")
