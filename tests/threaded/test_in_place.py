"""Survivors with the real loop: when they go on, and when all are restarted because they could not be exact."""

import pytest

from tests.support import cli
from tests.support.threaded import ThreadedProject

SETTINGS = {"steps": 12, "recovery": {"snapshot_every": 1}}


def counted(run):
    return [(note["total"], note["count"]) for note in run.last("end")]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    run = ThreadedProject(tmp_path_factory.mktemp("undisturbed"), "adding", **SETTINGS)
    run.run()
    return counted(run)[0]


@pytest.mark.parametrize("habit", [None, "barrier", "rank", "tracked twice", "equal untracked"])
def test_survivors_go_back_with_their_state_and_their_data(project, undisturbed, habit):
    run = project("adding", params={"habit": habit}, workers={"count": 3}, **SETTINGS)
    run.order({3: ["die", 1], 6: ["die", 0], 9: ["die", 1]})
    assert run.run().count("of which 2 kept running") == 3
    assert (counted(run), len(run.nodes.workers)) == ([undisturbed] * 3, 6)
    assert [start["survivors"] for start in cli.as_json("report", run.url)["starts"]] == [0, 2, 2, 2]


@pytest.mark.parametrize(
    ("habit", "reason"),
    [
        ("no block", "the loop has no run.recoverable() block"),
        ("evaluation", "the workers exchange values before their loop"),
        ("evaluation if resumed", "the workers exchange values before their loop"),
        ("change after track", "the function changes starts after run.track has restored it"),
        ("unequal untracked", "is not tracked, and differs by worker"),
        ("late variable", "the variable late was made after the first step"),
        ("break", "the program left its loop in a step that was interrupted"),
        ("generator", "a generator of the data may have state that cannot be put back"),
    ],
)
def test_all_are_restarted_where_a_survivor_could_differ_from_a_newcomer(project, undisturbed, habit, reason):
    run = project("adding", params={"habit": habit}, **SETTINGS)
    run.order({5: ["die", 1]})
    log = run.run()
    assert any(line.startswith("Restarting all workers, as") and reason in line for line in log.splitlines()), log
    assert (counted(run), log.count("Recovering")) == ([undisturbed] * 2, 1)
    assert reason in cli.shardpoint("report", run.url).stdout


@pytest.mark.parametrize(
    ("habit", "shrunk", "grown"), [(None, 2, 2), ("rank", 1, 2), ("count", 0, 0), ("replicas", 0, 0)]
)
def test_those_that_fit_their_new_place_go_on_through_a_resize(project, habit, shrunk, grown):
    workers = {"count": {"min": 2, "max": 3}}
    run = project("adding", params={"habit": habit}, workers=workers, **{**SETTINGS, "steps": 10**6})
    run.order({"seconds a step": 0.02})

    def trains_on(count):
        since = len(run.notes("step"))
        run.until(lambda: sum(note["workers"] == count for note in run.notes("step")[since:]) > 4 * count, "steps")

    with run.running():
        trains_on(3)
        run.nodes.remove(1)
        trains_on(2)
        run.nodes.add()
        trains_on(3)
        run.signal_group()
        run.exits(75)
    assert [start["survivors"] for start in cli.as_json("report", run.url)["starts"]] == [0, shrunk, grown]
    steps = run.checkpoints()[-1].step + 1
    run.run(f"steps={steps}")
    assert counted(run)[0] == (sum(number % 120 for number in range(12 * steps)), steps)


def test_a_survivor_waits_for_what_it_was_reading_ahead(project, undisturbed):
    """An op that runs while the next group is formed can crash the process."""
    run = project("adding", params={"habit": "slow input"}, **SETTINGS)
    run.order({4: ["die", 1]})
    log = run.run()
    assert "of which 1 kept running" in log and "overlap" not in log and counted(run) == [undisturbed] * 2


def test_the_block_belongs_inside_the_loop(project):
    run = project("adding", params={"habit": "block outside"}, workers={"count": 1}, **SETTINGS)
    assert "use run.recoverable() inside the loop" in run.run(code=2)


def test_survivors_that_drift_from_a_newcomer_are_all_restarted_from_state_that_is_sound(project, undisturbed):
    """The program adds a count of its own to a variable, and that count starts afresh in a new process."""
    run = project("adding", params={"habit": "python count"}, checkpoint={"every": 4}, **SETTINGS)
    run.order({5: ["die", 1], 10: ["die", 1], "seconds a step": 0.05})
    log = run.run()
    assert (
        log.index("kept running")
        < log.index("as survivors and newcomers differ")
        < log.index("differ from newcomers before")
    )
    assert counted(run) == [undisturbed] * 2
