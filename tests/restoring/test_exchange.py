"""Workers that each read a part of a replicated tensor, and pass the parts round."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from shardpoint.errors import DamagedError, PeerError
from shardpoint.format.slices import Slice
from shardpoint.plan.reads import ReadItem
from shardpoint.restoring.exchange import Exchange
from shardpoint.runs.reader import open_folder
from tests.support.arrays import flip, save, start

ARRAY = np.arange(1, 2_000_002)


def share_a_read(store, folder, workers, rows):
    """For each worker: how many elements it read itself, or the kind of its error."""
    barrier, parts = threading.Barrier(workers, timeout=60), {}

    def work(rank):
        def add_up(words):
            parts[rank] = words
            barrier.wait()
            return sum(parts.values())

        bundle, out = open_folder(store, folder), np.empty_like(ARRAY[rows])
        want, exchange = (ReadItem("x", Slice((rows.start,), out.shape)), out), Exchange(rank, workers, add_up)
        try:
            bundle.fill([want], lambda reads: exchange.run(bundle, reads))
        except (DamagedError, PeerError) as error:
            return type(error)
        assert (out == ARRAY[rows]).all()
        return np.count_nonzero(parts[rank])

    with ThreadPoolExecutor(workers) as pool:
        return list(pool.map(work, range(workers)))


def test_what_one_worker_wrote_is_read_by_all(tmp_path):
    writer, _ = start(tmp_path)
    folder = save(writer, 1, {"x": ARRAY}, workers=1).folder
    counts = share_a_read(writer.store, folder, 7, slice(1234, 1_999_000))
    assert sum(counts) == 1_999_000 - 1234
    assert max(counts) < 1.5 * sum(counts) / 7


def test_where_one_worker_meets_damage_all_fail(tmp_path):
    writer, _ = start(tmp_path)
    folder = save(writer, 1, {"x": ARRAY}, workers=3).folder
    flip(tmp_path / folder / "state.data-00001-of-00004", 2_500_000)
    assert share_a_read(writer.store, folder, 3, slice(0, None)) == [PeerError, DamagedError, PeerError]
