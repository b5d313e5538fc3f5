"""A history is a config, a program and some faults. Running one checks what must hold whatever happens."""

from typing import NamedTuple

from hypothesis import strategies as st

from shardpoint.format.records import Best
from shardpoint.plan.snapshots import Held, whole_snapshots
from shardpoint.protocol.messages import Moment
from shardpoint.runs.retention import Retention
from shardpoint_orchestrator.machine import commands as c
from shardpoint_orchestrator.machine import events as e
from shardpoint_orchestrator.machine.state import Ended, Policy
from tests.orchestrator.machine.succession import kill_coordinator
from tests.orchestrator.machine.workers import Content, Program
from tests.orchestrator.machine.world import World

LONGEST_STILLSTAND = 250.0  # seconds without a new step once the faults have stopped: the longest deadlines in a row


class Fault(NamedTuple):
    after: int  # so many more events of the machine
    kind: str
    target: int = 0
    seconds: float = 3.0


class History(NamedTuple):
    policy: Policy
    program: Program
    faults: tuple[Fault, ...] = ()
    seed: int = 0


def policy(least=2, most=None, every=3, snapshot_every=1, has_checkpoints=False, **changes):
    settings = {"standby": True, "max_restarts": 5, "start_timeout": 15.0, "return_timeout": 30.0, **changes}
    return Policy(
        **{"hang_timeout": 10.0, "outage_timeout": 20.0, **settings},
        least=least,
        most=most or least,
        save_steps=every if isinstance(every, int) else None,
        save_seconds=None if isinstance(every, int) else every,
        snapshot_every=snapshot_every,
        retention=Retention(best=Best(metric="loss")),
        has_checkpoints=has_checkpoints,
    )


def inject(world, fault):
    until = world.now + fault.seconds

    def pick(things):
        things = list(things)
        return things[fault.target % len(things) :][:1] if things else []

    match fault.kind:
        case "fail regroup":
            world.refuses = True
        case "kill worker":
            for worker in pick(world.workers or world.spared):
                worker.die()
        case "freeze worker":
            for worker in pick(world.workers or world.spared):
                worker.frozen_until = until
        case "hang" | "raise" | "flake":
            for worker in pick(world.workers or world.spared):
                setattr(worker, f"{fault.kind}s", True)
        case "kill keeper":
            for number in pick(world.holders):
                world.do_ReplaceKeeper(c.ReplaceKeeper(number))
        case "freeze keeper":
            for keeper in pick(world.holders.values()):
                keeper.silent_until = until
        case "lose node":
            for node in pick(world.nodes):
                world.remove_node(node)
                world.after(fault.seconds, world.add_node)
        case "drain node":
            for node in pick(world.nodes):
                world.draining |= {node}
                world.post("cluster", e.Draining(world.draining), can_be_lost=False)
                world.after(fault.seconds, world.remove_node, node)
                world.after(fault.seconds * fault.target, world.add_node)
        case "add node":
            world.add_node()
        case "pause coordinator":
            world.paused_until = max(world.paused_until, until)
        case "slow network":
            world.slow_until = until
        case "lose messages":
            world.lost_messages = fault.target + 1
        case "store fails":
            world.store_fails_until = until
        case "store freezes":
            world.store_frozen_until = until
        case "writes block":
            world.blocked.update(dict.fromkeys(pick(world.nodes), until))
        case "large state":
            world.size = 5e6 * min(fault.seconds * 2, 25)
        case "signal":
            world.post("signal", e.Request(reason=None if fault.target else "asked"), can_be_lost=False)
        case "ask to save":
            world.post(
                "signal", e.SaveWanted(f"request {world.handled}.{len(world.observer.faults)}"), can_be_lost=False
            )
        case "kill coordinator":
            world.observer.bereaved(world, keeps_snapshots=fault.target < 2 and fault.seconds < 40)
            kill_coordinator(world, orphans_last=fault.seconds < 40, another_writer=fault.target == 2)
        case _:
            raise ValueError(fault.kind)


STORE_FAULTS = {"store fails", "store freezes", "writes block"}
KEEPER_FAULTS = {"kill keeper", "freeze keeper", "lose node", "drain node", "lose messages", "slow network"}
HARMLESS = {"large state", "pause coordinator", "add node", "ask to save", "fail regroup"}
WORKER_FAULTS = {"kill worker", "freeze worker", "hang", "flake", "kill coordinator"}
KINDS = sorted({"raise", "signal", *WORKER_FAULTS, *STORE_FAULTS, *KEEPER_FAULTS, *HARMLESS})


class Observer:
    """Knows the truth, and holds the machine to it."""

    def __init__(self):
        self.notices, self.kinds, self.faults, self.commits = [], set(), [], []
        self.done = 0  # the step that all workers have finished or restored
        self.progressed_at = 0.0
        self.furthest = -1
        self.went_back = None
        self.best_whole = None  # the newest snapshot that was whole when the last workers were ended
        self.asked = {}  # the requests to save that have no answer yet, each with the step that it needs

    def _note_whole(self, world):
        holdings = [Held(n, part) for n, keeper in world.keepers.items() for part, _ in keeper.parts.values()]
        whole = [Moment(*one.id[:3]) for one in whole_snapshots(holdings) if one.id.attempt == world.attempt]
        self.best_whole = whole[0] if whole else self.best_whole

    def bereaved(self, world, keeps_snapshots):
        """The next coordinator cannot know how far this one came, so it owes no word of going back."""
        if world.workers:
            self._note_whole(world)
        self.best_whole = self.best_whole if keeps_snapshots else None
        self.done, self.went_back, self.asked = 0, None, {}

    def stepped(self, world, event, commands):
        state = world.state
        assert isinstance(state.phase, Ended) or state.phase.deadline < state.now + 1000, "a wait has no deadline"
        if world.workers and any(isinstance(command, c.KillWorkers) for command in commands):
            self._note_whole(world)
        if isinstance(event, e.SaveWanted) and not world.exit:
            self.asked[event.name] = state.progress.last

    def told(self, world, notice):
        self.notices.append(notice)
        if isinstance(notice, c.WentBack):
            assert notice.reason, "it went back and gave no reason"
            self.went_back = notice
        elif isinstance(notice, c.Answered):
            needed = self.asked.pop(notice.name, 0)
            assert world.head.moment.step >= notice.step >= needed, "a request was answered with too old a checkpoint"
        elif isinstance(notice, c.Started):
            step = notice.progress.step if notice.progress else 0
            # A step whose report died with its workers is lost unawares, but the run says which snapshot it took.
            known = world.state.progress.last if notice.source == "snapshot" else self.done
            if step < max(known, self.done - 1 if not self.kinds & KEEPER_FAULTS else 0):
                assert self.went_back and self.went_back.step == step, "it went back to older state without a word"
            if not self.kinds & KEEPER_FAULTS and self.best_whole:
                assert step >= self.best_whole.step, "it passed over a whole snapshot"
            self.done, self.went_back, self.best_whole = step, None, None
            self.asked = {name: min(needed, step) for name, needed in self.asked.items()}

    def restored(self, world, worker, content):
        assert content is None or content.is_complete, "it restored state that lacks variables"
        assert content is None or content.is_finite, "it restored NaN"
        assert content is None or content.era == world.era, "it restored a snapshot from before another writer"
        assert content is not None or world.head is None, "it began anew though there is a checkpoint"

    def finished_step(self, world, worker):
        if worker not in world.workers:  # a survivor, whose attempt has ended under way
            return
        self.done = max(self.done, min(one.finite_moment.step for one in world.workers))
        if self.done > self.furthest:
            self.furthest, self.progressed_at = self.done, world.now

    def committing(self, world, content):
        assert content.is_complete, "a checkpoint lacks the variables that the first step makes"
        assert content.is_finite, "a checkpoint holds NaN"
        assert content.era == world.era, "a snapshot from before another writer became the head"
        assert world.head is None or content.moment > world.head.moment, "a commit replaces a newer checkpoint"
        self.commits.append(content.moment.step)


def run(history):
    observer, program = Observer(), history.program
    head = Content(Moment(1), 1) if history.policy.has_checkpoints else None
    world = World(history.policy, program, head, history.seed, observer)
    faults, due, calm_at = list(history.faults), 0, 0.0
    while not world.exit:
        world.advance()
        while faults and world.handled >= due + faults[0].after and not world.exit:
            fault, due = faults.pop(0), world.handled
            inject(world, fault)
            observer.kinds.add(fault.kind)
            observer.faults.append(fault)
            calm_at = max(calm_at, world.now + fault.seconds * 3)
        assert world.now < max(calm_at, observer.progressed_at) + LONGEST_STILLSTAND, "it neither ends nor trains on"
    _check_end(world, observer)
    return world


def _check_end(world, observer):
    end, kinds, head = world.exit, observer.kinds, world.head and world.head.moment
    assert not (world.workers or world.spared), "it left its workers running"
    assert (end.outcome == "failed") == (end.error is not None)
    is_poisoned = world.program.poison is not None
    if end.outcome == "finished":
        assert not observer.asked, "a request to save has no answer"
        assert world.head.skips == (world.program.poison,) * is_poisoned, "it skipped other batches than the poisoned"
        last = world.program.end
        # After a restore at the very step of a `break`, there is nothing new to save.
        assert head == last or (head == Moment(last.step) and last.step == world.program.breaks_at), (
            "exit 0 without the last step"
        )
        assert world.is_finished, "exit 0 without the record of the finish"
    elif end.outcome == "interrupted":
        assert "signal" in kinds
        is_told = observer.went_back is not None or kinds & (WORKER_FAULTS | KEEPER_FAULTS)
        assert (head.step if head else 0) >= observer.done or is_told, "exit 75 with steps unsaved, and no word of it"
    if kinds <= HARMLESS and not is_poisoned:
        assert end.outcome == "finished", "it failed for no reason"
        assert not any(isinstance(notice, c.Recovering | c.WentBack) for notice in observer.notices), "a false alarm"
    has_resumed = world.state.progress.trained  # a start that has not leaves a dead coordinator's snapshots to the next
    if end.outcome != "finished" and observer.best_whole and has_resumed and not kinds & (STORE_FAULTS | KEEPER_FAULTS):
        assert head and head >= observer.best_whole, "the newest whole snapshot did not become a checkpoint"
    if end.outcome == "failed" and has_resumed and (world.policy.rolls_back or not is_poisoned):
        assert not _is_survivable(world.policy, observer, is_poisoned), f"it gave up: {end.error}"
    if end.outcome == "finished" and world.program.scores_at and not kinds & (STORE_FAULTS | KEEPER_FAULTS):
        step = world.program.scores_at
        assert step in observer.commits or kinds & WORKER_FAULTS, "the best step is unsaved"


def _is_survivable(policy, observer, is_poisoned):
    """Whether the faults were too few and too short to use up any limit."""
    outage = sum(fault.seconds + 2 for fault in observer.faults if fault.kind in {*STORE_FAULTS, "freeze keeper"})
    nodes = [fault for fault in observer.faults if fault.kind in ("lose node", "drain node")]
    return (
        "raise" not in observer.kinds
        and len(observer.faults) + is_poisoned < policy.max_restarts
        and not observer.kinds & {"slow network", "lose messages"}
        and outage < policy.outage_timeout
        and sum(2 * fault.seconds + 1 for fault in nodes) < policy.return_timeout
    )


@st.composite
def histories(draw):
    """Few draws, each of which is cheap: Hypothesis would otherwise cost more than the machine does."""
    (least, most), every, snapshots, resumes, restarts, outage = draw(_POLICIES)
    poison, nan_lag, rolls_back = draw(_NANS)
    changes = {"max_restarts": restarts, "outage_timeout": outage, "rolls_back": rolls_back}
    program = draw(_PROGRAMS)._replace(poison=poison, nan_lag=nan_lag, stays=draw(_STAYS))
    faults = tuple(Fault(after, *kind) for after, kind in draw(_FAULTS))
    return History(policy(least, most, every, snapshots, resumes, **changes), program, faults, draw(_SEEDS))


def _product(*choices):
    combinations = [()]
    for choice in choices:
        combinations = [(*before, one) for before in combinations for one in choice]
    return combinations


_POLICIES = st.sampled_from(
    _product(
        [(1, 1), (2, 2), (1, 2), (2, 3)],
        [2, 3, 1.0, 600.0],
        [1, 2, "auto", "never"],
        [False, True],
        [5, 1],
        [20.0, 4.0],
    )
)
_PROGRAMS = st.sampled_from(
    [
        Program(steps, 0.4, *ending, scores_at, is_sharded, first_loop)
        for steps, ending, scores_at, is_sharded, first_loop in _product(
            [4, 7], [(None, None), (3, None), (None, 3)], [None, 2], [False, True], [None, 2]
        )
    ]
)
_NANS = st.sampled_from([*[(None, 0, False)] * 12, *_product([2, 3], [0, 2], [True, True, False])])
_FAULTS = st.lists(
    st.tuples(st.integers(0, 70), st.sampled_from(_product(KINDS, [0, 1, 2], [0.5, 3.0, 12.0, 40.0]))),
    min_size=1,
    max_size=6,
)
_STAYS = st.sampled_from(["anywhere", "anywhere", "at its rank", "among as many", "nowhere"])
_SEEDS = st.integers(0, 1 << 16)
