"""Single histories of workers that go on in place."""

import pytest

from shardpoint.protocol.messages import Average
from shardpoint_orchestrator.machine import commands as c
from shardpoint_orchestrator.machine.state import FirstStep, Restoring, Starting
from tests.orchestrator.machine.scripted import Scripted
from tests.orchestrator.machine.workers import Program

IN_A_REGROUP = {
    "halting": lambda world: world.spared,
    **{
        phase.__name__: lambda world, phase=phase: world.attempt == 2 and isinstance(world.state.phase, phase)
        for phase in (Starting, Restoring, FirstStep)
    },
}


def training(stays="anywhere", **settings):
    world = Scripted(Program(1000, stays=stays), **{"least": 3, "hang_timeout": 600.0, **settings})
    world.trains()
    world.first = [worker.process for worker in world.workers]
    return world


def stayed(world):
    """Gives the rank that each worker had at first, or None for a newcomer."""
    return [world.first.index(one.process) if one.process in world.first else None for one in world.workers]


def reasons(world):
    return [notice.reason for notice in world.told(c.Restarting)]


@pytest.mark.parametrize("fault", ["kill worker", "freeze worker"])
@pytest.mark.parametrize("rank", [0, 2])
def test_only_the_lost_worker_is_replaced(fault, rank):
    world = training()
    began = world.now
    world.suffer(fault, rank)
    world.trains(attempt=2)
    assert stayed(world) == [None if one == rank else one for one in range(3)]
    assert (world.told(c.Started)[-1].survivors, reasons(world)) == (2, [])
    assert world.now - began < (15 if fault == "freeze worker" else 3)


@pytest.mark.parametrize("when", IN_A_REGROUP)
@pytest.mark.parametrize(
    ("victim", "expected"), [(0, [None, None, 2]), (1, [0, None, 2])], ids=["survivor", "newcomer"]
)
def test_a_second_failure_in_a_regroup_costs_no_other_survivor(when, victim, expected):
    world = training()
    world.workers[1].die()
    world.until(lambda: IN_A_REGROUP[when](world))
    for worker in (one for one in world.workers or world.spared if one.rank == victim):
        worker.die()
    world.trains(attempt=2)
    assert stayed(world) == expected


def test_a_survivor_that_does_not_answer_is_replaced_after_its_deadline():
    world = training()
    world.workers[2].hangs, began = True, world.now
    world.workers[1].die()
    world.trains(attempt=2)
    assert stayed(world) == [0, None, None]
    assert 10 < world.now - began < 15


@pytest.mark.parametrize("when", ["Restoring", "FirstStep"])
def test_a_regroup_that_hangs_costs_only_its_deadline(when):
    world = training()
    world.workers[1].die()
    world.until(lambda: IN_A_REGROUP[when](world))
    world.workers[0].hangs, began = True, world.now
    world.trains(attempt=3)
    assert (stayed(world), len(world.told(c.Recovering))) == ([None] * 3, 1)
    assert "passed its deadline" in reasons(world)[0]
    assert world.now - began < 40


def test_a_regroup_that_is_refused_is_no_failure():
    world = training(max_restarts=1)
    world.refuses = True
    world.workers[1].die()
    world.trains(attempt=3)
    assert (stayed(world), reasons(world)) == ([None] * 3, ["it cannot go back"])


@pytest.mark.parametrize("when", IN_A_REGROUP)
def test_a_stop_in_a_regroup_saves_the_newest_snapshot(when):
    world = training()
    done = world.state.progress.last
    world.workers[1].die()
    world.until(lambda: IN_A_REGROUP[when](world))
    world.suffer("signal")
    assert (world.ends().outcome, world.spared) == ("interrupted", [])
    assert world.head.moment.step >= done


@pytest.mark.parametrize("when", IN_A_REGROUP)
def test_a_resize_in_a_regroup_follows_it(when):
    world = training(least=2, most=3)
    world.workers[1].die()
    world.until(lambda: IN_A_REGROUP[when](world))
    world.suffer("drain node", 2)
    world.until(lambda: len(world.workers) == 2 and not world.state.is_regrouping)
    assert stayed(world) == [0, None]


@pytest.mark.parametrize(
    ("stays", "expected"), [("anywhere", [0, 2]), ("at its rank", [0, None]), ("among as many", [None, None])]
)
def test_those_that_fit_go_on_when_a_node_goes_and_another_comes(stays, expected):
    world = training(stays, least=2, most=3)
    world.remove_node("node 1")
    world.trains(2, attempt=2)
    assert stayed(world) == expected
    world.first = [worker.process for worker in world.workers]
    world.add_node()
    world.trains(3, attempt=3)
    assert stayed(world) == ([None] * 3 if stays == "among as many" else [0, 1, None])
    assert len(reasons(world)) == 2 * (stays == "among as many")


def test_a_node_that_replaces_another_takes_its_rank():
    world = training("at its rank")
    world.suffer("lose node", 0, seconds=3.0)
    world.trains(attempt=2)
    assert stayed(world) == [None, 1, 2]


def test_an_exception_restarts_all_workers():
    world = training()
    world.suffer("flake", 1)
    world.trains(attempt=2)
    assert (stayed(world), reasons(world)) == (
        [None] * 3,
        ["the function of worker 1 on node 1 has raised an exception"],
    )


def test_a_standby_expects_the_place_beside_it_and_an_added_one_its_own():
    world = training(least=2, most=3)
    world.remove_node("node 1")
    world.trains(2, attempt=2)
    world.add_node()
    world.until(lambda: len(world.place.ahead) == 3)
    assert [one[1:] for one in sorted(world.place.ahead)] == [(0, 0, 2), (2, 1, 2), (3, 2, 3)]


def test_survivors_and_a_newcomer_that_wait_in_different_places_are_restarted_for_good():
    world = training()
    world.workers[1].die()
    world.trains(attempt=2)
    world.workers[1].hangs, began = True, world.now
    world.workers[0].send(Average({}))
    world.trains(attempt=3)
    assert (stayed(world), reasons(world)) == ([None] * 3, ["survivors and newcomers differ"])
    assert world.now - began < 45
    world.workers[1].die()
    world.trains(attempt=4)
    assert world.told(c.Started)[-1].survivors == 0
