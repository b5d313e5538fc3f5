"""The real machine against simulated workers, keepers and a store. `histories.py` has what must hold."""

import inspect
import re
from collections import Counter

import pytest
from hypothesis import Phase, given, seed, settings

from shardpoint_orchestrator.machine import step
from shardpoint_orchestrator.machine.rules import (
    failures,
    not_finite,
    requests,
    restoring,
    snapshots,
    stopping,
    survivors,
    training,
)
from shardpoint_orchestrator.machine.turn import Turn
from tests.orchestrator.machine.histories import Fault, History, histories, policy, run
from tests.orchestrator.machine.workers import Program
from tests.support.manual import samples

QUICK = 2_500


def simulate(count, number=0, phases=tuple(Phase)):
    outcomes = Counter()

    @seed(number)
    @settings(max_examples=count, phases=phases, report_multiple_bugs=False)
    @given(histories())
    def check(history):
        outcomes[run(history).exit.outcome] += 1

    check()
    return outcomes


def drawn_transitions():
    """For each arrow of the manual's diagram, the changes of phase that it stands for."""
    diagram = samples("architecture.md", "mermaid")[-1]
    inside = set(re.findall(r"(\w+) --> (\w+)", re.findall(r"state Attempt {(.*?)}", diagram, re.DOTALL)[0]))
    phases = {"Attempt": {phase for arrow in inside for phase in arrow}}
    return [
        {(one, end) for one in phases.get(start, [start])} for start, end in re.findall(r"(\w+) --> (\w+)", diagram)
    ]


def test_no_history_breaks_a_promise_and_the_manual_draws_every_change_of_phase(monkeypatch):
    def noting(turn, name, value):
        if name == "phase" and hasattr(turn, name):
            seen.add((type(turn.phase).__name__, type(value).__name__))
        vars(turn)[name] = value

    seen = set()
    monkeypatch.setattr(Turn, "__setattr__", noting)
    outcomes, drawn = simulate(QUICK), drawn_transitions()
    assert {(start, end) for start, end in seen if start != end} - set().union(*drawn) == set()
    assert [arrow for arrow in drawn if not arrow & seen] == []
    assert outcomes.total() >= QUICK
    assert min(outcomes[outcome] for outcome in ("finished", "interrupted", "failed")) > 50


def test_the_wait_for_nodes_begins_once_the_survivors_have_halted():
    faults = Fault(9, "hang", 0, 0.5), Fault(40, "drain node", 2, 12.0)
    assert run(History(policy(1, every=2), Program(4, 0.4, stays="anywhere"), faults)).exit.outcome == "finished"


def test_a_failed_run_whose_save_waits_for_a_frozen_worker_saves_from_the_keepers():
    faults = Fault(6, "freeze worker", 0, 12.0), Fault(48, "raise", 1), Fault(10, "freeze worker", 0, 12.0)
    settings = policy(2, every=2, snapshot_every=2, has_checkpoints=True, outage_timeout=4.0)
    end = run(History(settings, Program(4, 0.4, scores_at=2, stays="anywhere"), faults, seed=2)).exit
    assert (end.outcome, end.saved) == ("failed", 2)


@pytest.mark.soak
@pytest.mark.parametrize("number", range(1, 21))
def test_nor_do_200_000(number):
    assert simulate(10_000, number).total() >= 10_000


BREAKS = {
    "the loop ends without a save": (training, "if turn.holds(moment):", "if True:"),
    "workers save before a step": (training, "if not parked.can_save:", "if False:"),
    "no phase has a deadline": (failures, "elif turn.now > phase.deadline:", "elif False:"),
    "going back is not reported": (restoring, "turn.emit(WentBack(", "(WentBack("),
    "a bad end saves nothing": (stopping, "and not unsaved and", "and"),
    "a pause counts against the workers": (step, "_LONGEST_GAP = 1.0", "_LONGEST_GAP = 1e9"),
    "the oldest snapshot is chosen": (snapshots, "*candidates[:1], *", "*candidates[-1:], *"),
    "a request is answered by any checkpoint": (requests, "turn.holds(Moment(one[1]))", "turn.store.head.moment"),
    "a rollback skips two batches": (not_finite, "found.step), found.step))", "found.step), *[found.step] * 2))"),
    "a survivor is given any place": (survivors, " if one.standing.fits(to.rank, to.workers)]", "]"),
    "survivors are not waited for": (snapshots, "if turn.survivors.have_halted:", "if True:"),
    "another writer goes unnoticed": (restoring, "result.is_next and ", ""),
}


RARE = ("a pause counts against the workers", "a survivor is given any place", "workers save before a step")


@pytest.mark.parametrize("name", [pytest.param(one, marks=[pytest.mark.soak] * (one in RARE)) for one in BREAKS])
def test_the_simulation_catches_a_machine_that_is_broken_on_purpose(name):
    """Any promise may be the first to break: Hypothesis draws other histories when other modules are loaded."""
    module, right, wrong = BREAKS[name]
    source, intact = inspect.getsource(module), {one: dict(vars(one)) for one in (module, step)}
    assert source.count(right) == 1
    try:
        exec(source.replace(right, wrong), vars(module))
        if module is not step:
            exec(inspect.getsource(step), vars(step))  # its tables hold the rules' functions
        with pytest.raises(AssertionError):
            simulate(10 * QUICK, phases=[Phase.generate])
    finally:
        for one, names in intact.items():
            vars(one).update(names)
