from hypothesis import given
from hypothesis import strategies as st

from shardpoint.plan.snapshots import Held, Part, SnapshotId, cover, whole_snapshots


def held(keeper, step, rank, data, stopped_before=0, attempt=1):
    return Held(keeper, Part(SnapshotId(step, stopped_before, False, attempt), f"{rank}/{step}/{data}", 2, rank, data))


def steps(*holdings):
    return [whole.id.step for whole in whole_snapshots(holdings)]


def test_a_snapshot_is_whole_with_every_workers_report_and_files():
    first = [held(0, step, 0, (0,)) for step in (1, 2, 3)]
    assert steps(*first, held(1, 1, 1, (1,)), held(1, 2, 1, (1,))) == [2, 1]
    assert steps(*first) == []
    assert steps(*first, held(1, 3, 1, (1,), stopped_before=9)) == []  # from after a break, and so other values
    assert steps(*first, held(1, 3, 1, (1,), attempt=2)) == []


def test_a_cover_serves_only_with_the_covered_workers_report_and_only_if_its_own_buffer_is_gone():
    covering, report, own = held(0, 1, 0, (0, 1)), held(0, 1, 1, ()), held(1, 1, 1, (1,))
    assert steps(covering) == steps(held(0, 1, 0, (0,)), report) == []
    assert whole_snapshots([covering, report])[0][1:] == ((covering, report), (covering, covering))
    assert whole_snapshots([covering, report, own])[0][1:] == ((covering, own), (covering, own))


@given(st.lists(st.sampled_from("abcd"), min_size=1, max_size=9))
def test_workers_are_covered_from_other_nodes(nodes):
    covers = cover(nodes)
    assert all(other is None or nodes[other] != nodes[rank] for rank, other in enumerate(covers))
    if 2 * max(map(nodes.count, nodes)) <= len(nodes):
        assert sorted(covers) == list(range(len(nodes)))
