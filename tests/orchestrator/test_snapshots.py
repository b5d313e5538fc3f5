import pickle

from hypothesis import given
from hypothesis import strategies as st

from shardpoint.training.protocol import StepDone
from shardpoint_orchestrator.machine.pace import Pace
from shardpoint_orchestrator.runtime.snapshots import Holder, Snapshots, cover
from shardpoint_workers.keeper import Held
from shardpoint_workers.messages import SnapshotTaken
from tests.support.arrays import reports_of, state


def test_the_newest_whole_snapshot_is_chosen_even_from_another_nodes_copy():
    snapshots = Snapshots(2)
    for step, ranks in ((1, (0, 1)), (2, (0, 1)), (3, (0,))):
        shares, _ = reports_of(state(step), step, 2)
        for rank in ranks:
            offsets = {(rank, 0): 0, **({(1, 0): 99} if (step, rank) == (1, 0) else {})}
            lasting = pickle.dumps((shares[rank].outline, shares[rank].items)) if step == 1 else None
            snapshots.add(
                rank, SnapshotTaken(step, f"1/{rank}/{step}", step, offsets, pickle.dumps(shares[rank]), lasting)
            )

    def newest(*buffers, preferred=()):
        found = snapshots.newest([Holder(None, "node", {name: Held(stamp, "") for name, stamp in buffers})], preferred)
        return found and found.source.step

    first = [("1/0/1", 1), ("1/0/2", 2), ("1/0/3", 3)]
    assert newest(*first, ("1/1/2", 2)) == 2
    assert newest(*first, ("1/1/2", 0)) == 1  # being overwritten
    assert newest(*first) == 1
    assert newest(("1/1/1", 1), ("1/1/2", 2)) is None
    assert newest(*first, ("1/1/2", 2), preferred=[1]) == 1
    snapshots.add(1, SnapshotTaken(3, "1/1/3", 3, {(1, 0): 0}, pickle.dumps(shares[1]), None, is_stopped=True))
    assert newest(*first, ("1/1/2", 2), ("1/1/3", 3)) == 2  # one from after a break does not go with one from before


@given(st.lists(st.sampled_from("abcd"), min_size=1, max_size=9))
def test_workers_are_covered_from_other_nodes(nodes):
    covers = cover(nodes)
    assert all(other is None or nodes[other] != nodes[rank] for rank, other in enumerate(covers))
    if 2 * max(map(nodes.count, nodes)) <= len(nodes):
        assert sorted(covers) == list(range(len(nodes)))


def test_auto_keeps_snapshots_within_two_percent():
    for cost, least, most in ((0.001, 1, 1), (0.5, 26, 50)):
        pace = Pace()
        for step in range(200):
            pace.observe([StepDone(step, {}, 1.0, cost * (step % pace.period == 0), 0.0)])
        assert least <= pace.period <= most
