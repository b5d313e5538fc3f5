"""Single histories, in which the test says what happens when."""

from itertools import pairwise

import pytest

from shardpoint.errors import StorageError, UsageError
from shardpoint.protocol.messages import Moment
from shardpoint_orchestrator.machine import commands as c
from shardpoint_orchestrator.machine import events as e
from shardpoint_orchestrator.machine.rules.pace import Pace
from shardpoint_orchestrator.machine.step import step
from tests.orchestrator.machine.scripted import Scripted
from tests.orchestrator.machine.workers import Program


def test_restarts_back_off_and_then_the_newest_snapshot_is_saved():
    world = Scripted(least=1)
    world.trains()
    while not world.exit:
        if world.workers:
            world.workers[0].die()
        world.advance()
    pauses = [later - earlier for (earlier, _), (later, _) in pairwise(world.starts[1:])]
    assert [least <= pause < least + 1 for pause, least in zip(pauses, (1, 2, 4, 8), strict=True)] == [True] * 4
    assert "after 5 restarts with no progress" in str(world.exit.error)
    assert world.exit.saved == world.head.moment.step == 4


def test_a_node_that_keeps_failing_is_replaced_but_used_while_there_is_no_other():
    world = Scripted()
    world.trains()
    for attempt in (2, 3):
        world.workers[1].die()
        world.until(lambda attempt=attempt: world.attempt == attempt)
    assert world.place.avoid == {"node 1"}
    world.trains(2, attempt=3)
    world.add_node()
    world.trains(2, attempt=4)
    assert world.starts[-1][1] == ["node 0", world.nodes[-1]]


@pytest.mark.parametrize("outage", ["store fails", "store freezes"])
def test_growing_and_draining_lose_no_step_while_the_store_is_away(outage):
    world = Scripted(Program(1000, is_sharded=True), least=2, most=3, snapshot_every=50, outage_timeout=600.0)
    world.remove_node("node 2")
    world.trains(2)
    world.suffer(outage)
    world.add_node()
    world.trains(3, attempt=2)
    world.suffer("drain node", target=1, seconds=30.0)
    world.trains(2, attempt=3)
    assert [start.source for start in world.told(c.Started)] == ["new", "snapshot", "snapshot"]
    assert not world.told(c.WentBack | c.Recovering)


def test_rows_on_a_draining_node_are_copied_before_it_goes():
    world = Scripted(Program(1000, is_sharded=True), outage_timeout=600.0)
    world.trains()
    world.suffer("store fails")
    world.suffer("drain node", target=3, seconds=3.0)  # its successor comes long after it has gone
    world.trains(2, attempt=2)
    assert world.told(c.Started)[-1].source == "snapshot"
    assert not world.told(c.WentBack)


def test_a_run_that_waits_for_nodes_saves_its_snapshot_and_gives_up_in_the_end():
    world = Scripted()
    world.trains()
    world.remove_node("node 1")
    world.until(lambda: world.head)
    assert "too few workers within workers.return_timeout" in str(world.ends().error)


def test_a_best_step_whose_save_is_cut_short_is_saved_without_going_back():
    world = Scripted(Program(1000, scores_at=5))
    world.trains()
    world.suffer("writes block", seconds=3.0)
    world.until(lambda: world.state.progress.last == 8)
    world.workers[0].die()
    world.trains(attempt=2)
    world.until(lambda: world.head)
    assert (world.observer.commits[0], world.told(c.Started)[-1].progress.step) == (5, 8)


def test_a_signal_after_a_break_waits_for_the_save_that_follows_if_no_snapshot_has_the_steps():
    world = Scripted(Program(1000, breaks_at=5), snapshot_every="never")
    world.until(lambda: world.state.group and len(world.state.loops.exited) == 2)
    world.suffer("signal")
    assert (world.ends().outcome, world.head.moment) == ("interrupted", Moment(5, 1000))


@pytest.mark.parametrize("snapshot_every", [1, "never"])
def test_an_upload_may_take_longer_than_any_other_wait(snapshot_every):
    world = Scripted(Program(6, scores_at=4), every=3, snapshot_every=snapshot_every)
    world.size = 5e6 * 2 * world.policy.start_limit
    assert (world.ends().outcome, world.observer.commits, world.attempt) == ("finished", [3, 4, 6], 1)


def test_a_commit_that_seemed_to_fail_and_arrived_ends_the_outage():
    world = Scripted(every=100)
    world.refusal = StorageError("the reply was lost")
    world.until(lambda: world.state.progress.last == 199)
    world.suffer("store fails", seconds=2.0)
    world.until(lambda: len(world.observer.commits) == 2)
    assert world.observer.commits[0] == 100


@pytest.mark.parametrize("snapshot_every", [1, "never"])
def test_a_commit_that_no_retry_can_mend_ends_the_run(snapshot_every):
    world = Scripted(every=3, snapshot_every=snapshot_every)
    world.refusal = UsageError("the record is too large")
    assert str(world.ends().error) == "the record is too large"
    assert world.now < 10


def test_a_message_from_an_older_attempt_or_sent_twice_changes_nothing():
    world = Scripted()
    world.trains()
    world.workers[0].die()
    world.trains(attempt=2)
    state = step(world.state, e.Tick(), world.now)[0]
    for event in (e.WorkerLost(1, 0, "late"), e.FromWorker(1, 0, 10**6, ()), e.FromWorker(2, 0, 1, ())):
        assert step(state, event, world.now) == (state, [])


def test_auto_keeps_snapshots_within_two_percent():
    for cost, least, most in ((0.001, 1, 1), (0.5, 26, 50)):
        pace = Pace()
        for number in range(200):
            pace = pace.after(1.0, cost * (number % pace.period == 0))
        assert least <= pace.period <= most


def test_auto_does_not_judge_by_the_first_snapshots_which_copy_a_frozen_base():
    pace = Pace()
    for cost in (0.1, 0.5, 0.3, 0.01, 0.01, 0.01):
        pace = pace.after(1.0, cost)
        assert pace.period == 1


def test_a_second_loop_is_watched_and_stopped_as_the_first_is():
    world = Scripted(Program(1000, first_loop_ends_at=2))
    world.trains()
    world.suffer("signal")
    assert world.ends().saved == world.observer.done > 3


def test_a_request_gets_its_save_though_one_that_the_head_holds_was_still_owed():
    world = Scripted(every=300)
    world.until(lambda: world.head and world.state.progress.last == 305)
    world.state.wanted = world.state.wanted._replace(owed=world.head.moment)
    world.suffer("ask to save")
    world.until(lambda: world.told(c.Answered))
    assert 305 <= world.head.moment.step < 400


@pytest.mark.parametrize("is_whole", [False, True])
def test_a_dead_coordinators_snapshot_that_lacks_a_part_is_given_up_with_a_warning(is_whole):
    world = Scripted(Program(1000, is_sharded=True))
    world.trains()
    if not is_whole:
        next(iter(world.keepers.values())).parts.clear()
    world.suffer("kill coordinator", seconds=1.0)
    world.observer.kinds.add("kill keeper")
    world.until(lambda: len(world.told(c.Started)) == 2)
    assert world.told(c.Started)[-1].source == ("snapshot" if is_whole else "new")
    assert any("lacks a part" in notice.text for notice in world.told(c.Say)) != is_whole


def standing_still(**settings):
    world = Scripted(hang_timeout=600.0, **settings)
    world.trains()
    for worker in world.workers:
        worker.hangs = True
    return world


@pytest.mark.parametrize(("seconds", "restarts"), [(8, 0), (25, 1)])
def test_a_cut_between_two_hosts_that_outlasts_peer_timeout_is_named(seconds, restarts):
    world = standing_still(least=3, most=3)
    world.cut, began = {"node 1", "node 2"}, world.now
    world.after(seconds, world.cut.clear)
    world.until(lambda: world.now > began + 60)
    causes = [one.cause for one in world.told(c.Recovering)]
    assert len(causes) == restarts
    assert all("worker 1 on node 1 cannot reach worker 2 on node 2 at node 2:20000 (timed out)" in c for c in causes)


def test_a_run_that_stands_still_says_for_what_it_waits_twice_a_minute():
    world = standing_still()
    began = world.now
    world.until(lambda: world.now > began + 121)
    first, *said = (one.text for one in world.told(c.Say))
    step, found = world.state.progress.last + 1, "Every worker is somewhere"
    assert first == f"step {step} has taken 5 s so far, and the last took 0.4 s. {found}" and len(said) == 4
    assert all(text.endswith(f"worker 1 on node 1 to finish step {step}. {found}") for text in said)


def test_a_start_that_lacks_workers_takes_over_and_claims_only_after_the_earlier_command_has_left():
    world = Scripted(start_timeout=60.0)
    world.takeover_seconds = 40.0
    world.remove_node("node 1")
    world.after(10, world.add_node)
    world.trains()
    assert 40 < world.starts[0][0] < 43
    assert "the earlier command of this run to save" in world.told(c.Say)[0].text


def test_a_silent_head_brings_a_save_and_training_goes_on():
    world = Scripted()
    world.trains()
    world.post("cluster", e.HeadSilent())
    world.until(lambda: world.head and world.state.progress.last > world.head.moment.step)
    assert (world.head.moment.step < 20, world.attempt) == (True, 1)


def test_a_gap_in_a_workers_messages_is_a_failure_of_that_worker():
    world = Scripted()
    world.trains()
    after_a_gap = e.FromWorker(world.attempt, 1, world.state.group.sequences[1] + 2, ())
    state, commands = step(world.state, after_a_gap, world.now)
    assert state.group is None
    assert "a message from worker 1" in str(commands)


def test_nothing_happens_once_the_command_has_ended():
    world = Scripted(Program(5))
    world.ends()
    for event in (e.Tick(), e.Request(), e.Request(StorageError("too late"))):
        assert step(world.state, event, world.now + 1) == (world.state, [])


def test_a_step_that_hangs_is_reported_with_where_the_workers_are():
    world = standing_still()
    world.until(lambda: world.told(c.Recovering))
    assert world.told(c.Recovering)[0].cause.endswith(". Every worker is somewhere")
