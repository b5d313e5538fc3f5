"""What every cloud's backend must do, and what is particular to each."""

import json
import random

import numpy as np
import pytest

from shardpoint.errors import DamagedError, MissingError, StorageError, UsageError
from shardpoint.runs import garbage
from shardpoint.runs.log import read_log
from shardpoint.runs.reader import open_folder
from shardpoint.stores.store import open_store
from tests.support.arrays import save, start
from tests.support.proxy import Proxy


@pytest.fixture(params=["bucket", "container", "gcs_bucket"], ids=["s3", "azure", "gcs"])
def cloud(request):
    return request.getfixturevalue(request.param)


def test_the_contract_of_a_store(place):
    store = open_store(f"{place[0]}/a run+1%20é", place[1])
    data = random.Random(0).randbytes(300_000) + b"\r\n--\r\n\n"
    assert store.names() == store.names("x") == []
    for name, content in {"x/data": memoryview(data), "x/deep/empty": b"", "xy": b"1"}.items():
        store.write(name, content)
    assert (store.names(), store.names("x")) == (["x/", "xy"], ["data", "deep/"])
    assert (store.read("x/data"), store.read("x/deep/empty"), store.read_range("x/data", 7, 9)) == (
        data,
        b"",
        data[7:16],
    )
    for offset in (len(data) - 1, len(data), len(data) + 9):
        with pytest.raises(DamagedError, match="cut short"):
            store.read_range("x/data", offset, 4)

    before = store.version("xy")
    assert (store.create("xy", b"2"), store.version("xy")) == (False, before)
    store.write("xy", b"22")
    assert store.version("xy") != before

    for path in ("x/", "x/deep/empty", "x/deep/", "never there", "never there/"):
        store.delete(path)
    assert store.names("x") == ["data"]
    for call in (store.size, store.version, lambda path: store.read_range(path, 0, 1)):
        with pytest.raises(MissingError):
            call("x/deep/empty")


def test_a_missing_bucket_is_never_a_new_run(cloud):
    absent = type(cloud)("no-such-bucket", cloud.endpoint)
    with pytest.raises(StorageError, match="cannot list"):
        start(f"{absent.url}/run", absent.options)


def test_a_run_asks_for_objects_and_nothing_of_the_bucket(cloud):
    def of_the_bucket(request):
        path, _, query = request.path.partition("?")
        return "deny" if path.rstrip("/").endswith(cloud.name) and "list" not in query else None

    with Proxy(cloud, of_the_bucket) as proxy:
        writer, _ = start(f"{cloud.url}/run", proxy.options, last=1)
        for step in (1, 2):
            save(writer, step)
        assert start(f"{cloud.url}/run", proxy.options)[1] == 2
    assert not proxy.seen["deny"]


def test_an_upload_that_is_damaged_on_its_way_is_refused_and_sent_again(cloud):
    with Proxy(cloud) as proxy:
        proxy.choose = lambda r: "flip a bit" if r.command in ("PUT", "POST") and not proxy.seen["flip a bit"] else None
        store = open_store(cloud.url, proxy.options)
        store.write("x", bytes(100_000))
        assert (proxy.seen["flip a bit"], store.read("x")) == (1, bytes(100_000))


def test_each_try_is_one_request_so_that_throttling_is_recognised(cloud):
    with Proxy(cloud, lambda request: "throttle") as proxy:
        backend = open_store(cloud.url, proxy.options).backend
        calls = [("names", ""), ("size", "x"), ("write", "x", b"1"), ("read_range", "x", 0, 1), ("delete", "x")]
        for count, (name, *arguments) in enumerate(calls, 1):
            with pytest.raises(Exception, match=r".") as caught:
                getattr(backend, name)(*arguments)
            assert (backend.throttled(caught.value), proxy.seen["throttle"]) == (True, count)


@pytest.mark.parametrize("kind", ["container", "gcs_bucket"])
def test_saves_through_a_faulty_network_all_verify(request, kind):
    cloud, rng = request.getfixturevalue(kind), random.Random(1)
    faults = ["throttle", "500", "reset", "drop reply", "cut reply", *["unauthorized", "gone"] * (kind == "gcs_bucket")]
    with Proxy(cloud, lambda _: rng.choice(faults) if rng.random() < 0.2 else None) as proxy:
        writer, _ = start(f"{cloud.url}/run", proxy.options, last=12)
        for step in range(12):
            save(writer, step, {"x": np.full(50_000, step)})
        for step, entry in enumerate(read_log(writer.store).lineage()):
            assert (open_folder(writer.store, entry.folder).read("x") == step).all()
    assert (step, all(proxy.seen[fault] for fault in faults)) == (11, True)


def test_azure_removes_the_folders_of_a_hierarchical_namespace_and_no_file_of_that_name(container):
    """Azurite has no such namespace. It shows a folder as this marked blob."""
    container.client.upload_blob("folder", b"", metadata={"hdi_isfolder": "true"})
    container.client.upload_blob("file", b"")
    store = open_store(container.url, container.options)
    store.delete("folder/")
    store.delete("file/")
    assert store.names() == ["file"]


def test_gcs_removes_the_folders_of_a_hierarchical_namespace(gcs_bucket):
    deleted = []

    def hierarchical(request):
        if "/folders/" in request.path:
            deleted.append((request.command, request.path.rpartition("/")[2]))
            return b""
        return b'{"hierarchicalNamespace": {"enabled": true}}' if "storageLayout" in request.path else None

    with Proxy(gcs_bucket, hierarchical) as proxy:
        writer, _ = start(f"{gcs_bucket.url}/run", proxy.options, last=1)
        first, _ = (save(writer, step) for step in (1, 2))
    assert deleted == [("DELETE", f"run%2F{first.folder}%2F")]


def test_a_zonal_bucket_is_read_and_never_written(gcs_bucket):
    entry = save(start(gcs_bucket.url, gcs_bucket.options)[0], 1)
    zonal = json.dumps({"locationType": "zone"}).encode()
    with Proxy(gcs_bucket, lambda request: zonal if "storageLayout" in request.path else None) as proxy:
        assert not open_folder(open_store(gcs_bucket.url, proxy.options), entry.folder).verify(lambda size: None)
        with pytest.raises(UsageError, match="zonal bucket"):
            start(gcs_bucket.url, proxy.options)


def test_s3_waits_for_a_reply_as_long_as_request_timeout_says(bucket):
    store = open_store(bucket.url, {**bucket.options, "request_timeout": 77})
    store.names()
    assert store.backend.fs.s3.meta.config.read_timeout == 77


def test_an_s3_express_bucket_is_asked_for_a_session(bucket):
    paths = []
    with Proxy(bucket, lambda request: paths.append(request.path) or "deny") as proxy, pytest.raises(StorageError):
        open_store("s3://fast--use1-az4--x-s3/run", proxy.options).names()
    assert paths[0].endswith("?session")


def test_garbage_is_collected_without_the_right_to_list_uploads(bucket, caplog):
    writer, _ = start(bucket.url, bucket.options)
    writer.store.write("step-000000001-a1-r1/state.index", b"left over")
    with Proxy(bucket, lambda request: "deny" if "uploads" in request.path else None) as proxy:
        store = open_store(bucket.url, proxy.options)
        garbage.collect(store, garbage.find_garbage(store, read_log(store)))
    assert "step-000000001-a1-r1/" not in writer.store.names()
    assert "cannot list the unfinished uploads" in caplog.text
