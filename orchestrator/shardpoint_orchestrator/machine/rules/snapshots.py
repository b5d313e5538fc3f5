"""Asking the keepers what they hold, choosing the snapshots that are worth keeping, and letting go of the rest."""

from itertools import cycle

from shardpoint.errors import DivergedError, ShardpointError
from shardpoint.plan.snapshots import COPY, Held, Whole, whole_snapshots
from shardpoint.protocol.messages import Moment
from shardpoint_orchestrator.machine.commands import (
    CopySnapshot,
    ListSnapshots,
    OpenSnapshot,
    ReleaseSnapshots,
    ReplaceKeeper,
)
from shardpoint_orchestrator.machine.events import Opened, SnapshotOpened, SnapshotsFound
from shardpoint_orchestrator.machine.rules import failures
from shardpoint_orchestrator.machine.state import (
    Kept,
    Listing,
    Placing,
    Restoring,
    Starting,
    State,
    Stopping,
    moment_of,
)
from shardpoint_orchestrator.machine.turn import Turn

_POLL_SECONDS = 0.2
_KEEPER_SECONDS = 5.0  # for a keeper to answer, if a snapshot is whole without it
_LAST_KEEPER_SECONDS = 30.0  # and if none is
_OPEN_SECONDS = 120.0


def _ask(turn: Turn) -> None:
    state = turn.state
    keepers = frozenset(_keepers(state))
    listing = Listing(turn.number(), turn.now, keepers)
    turn.set(listing=listing)
    turn.do(ListSnapshots(listing.number, keepers, state.group.attempt - 1 if state.group else state.attempts))


def poll(turn: Turn) -> None:
    """Brings the running group's `whole` up to date, soon."""
    if turn.state.listing is None and turn.now - turn.group.listed_at > _POLL_SECONDS:
        _ask(turn)


def found(turn: Turn, event: SnapshotsFound) -> None:
    listing = turn.state.listing
    if listing and listing.number == event.number and event.keeper in listing.missing:
        holdings = (*listing.holdings, *(Held(event.keeper, part) for part in event.parts))
        turn.set(listing=listing._replace(missing=listing.missing - {event.keeper}, holdings=holdings))


def lose_heir(turn: Turn, keeper: int) -> None:
    turn.set(heirs=tuple(one for one in turn.state.heirs if one.keeper != keeper))


def no_room(turn: Turn, rank: int, reason: str) -> None:
    if not turn.group.takes_snapshots:
        return
    turn.set_group(takes_snapshots=False)
    turn.warn(
        f"no snapshots in memory ({reason}), for {turn.name(rank)}. A failure will go back to the last checkpoint",
        once=True,
    )


def advance(turn: Turn) -> None:
    state = turn.state
    if state.listing:
        _follow_listing(turn, state.listing)
    elif not state.has_chosen:
        _ask(turn)
    elif state.kept:
        _look_after_kept(turn)
    state = turn.state
    if state.has_chosen and state.trained:
        before = state.group.attempt if state.group else state.attempts + 1
        release = ReleaseSnapshots(before, frozenset(kept.snapshot.id for kept in state.kept))
        if release != state.released:
            turn.set(released=release)
            turn.do(release)


def _follow_listing(turn: Turn, listing: Listing) -> None:
    state, waited = turn.state, turn.now - listing.began
    if listing.opening:
        if waited > _OPEN_SECONDS:
            _reject(turn, listing.opening[0], "the processes that hold it did not answer in time")
        return
    if listing.missing and waited < _KEEPER_SECONDS and _keepers(state) >= listing.missing:
        return
    silent = listing.missing & _keepers(state)
    if state.group:
        if not silent or waited >= _KEEPER_SECONDS:
            ours = [one for one in _whole(state, listing) if one.id.attempt == state.group.attempt]
            turn.set_group(whole=moment_of(ours[0]) if ours else None, listed_at=listing.began)
            turn.set(listing=None)
    elif not silent or waited >= (_KEEPER_SECONDS if _candidates(state, listing) else _LAST_KEEPER_SECONDS):
        for keeper in sorted(silent):
            turn.do(ReplaceKeeper(keeper))
            lose_heir(turn, keeper)
        if listing.missing:
            turn.set(listing=listing._replace(missing=frozenset()))
        _choose(turn)


def _keepers(state: State) -> set[int]:
    return {one.keeper for one in state.holders}


def _whole(state: State, listing: Listing) -> list[Whole]:
    is_draining = {one.keeper: one.node in state.draining for one in state.holders}
    alive = [held for held in listing.holdings if held.keeper in is_draining]
    return whole_snapshots(
        sorted(alive, key=lambda held: (is_draining[held.keeper], held.part.name.endswith(COPY), held))
    )


def _candidates(state: State, listing: Listing) -> list[Whole]:
    """Newest first. One from before the last restore may hold steps that have since been done otherwise."""
    kept = {kept.snapshot.id for kept in state.kept}
    floor = max(filter(None, (state.head.moment, state.in_doubt)), default=Moment(0))
    whole = [one for one in _whole(state, listing) if moment_of(one) >= floor and one not in state.unusable]
    if state.trained or not (state.policy.inheritance and state.heirs):
        return [one for one in whole if one.id.attempt == state.trained or one.id in kept]
    later = [one for one in whole if moment_of(one) >= state.policy.inheritance.floor]
    return sorted(later, key=lambda one: -one.id.attempt)


def _choose(turn: Turn) -> None:
    """The newest, and any of a best step whose save was cut short."""
    state, listing = turn.state, turn.state.listing
    assert listing is not None
    candidates, scored = _candidates(state, listing), dict(state.scores)
    chosen = (*candidates[:1], *(one for one in candidates[1:] if one.id.step in scored))
    if chosen:
        turn.set(listing=listing._replace(began=turn.now, opening=chosen, opened=()))
        for snapshot in chosen:
            turn.do(OpenSnapshot(snapshot))
    elif not state.in_doubt:  # else the head may turn out to be older than a snapshot
        _mourn(turn, listing)
        _keep(turn, listing, ())


def _mourn(turn: Turn, listing: Listing) -> None:
    state, inheritance = turn.state, turn.policy.inheritance
    newest = max((held.part.snapshot.step for held in listing.holdings), default=0)
    if inheritance and not state.trained and not state.unusable and newest >= inheritance.floor.step:
        turn.warn(
            f"the snapshot of step {newest} that the last coordinator left lacks a part, and is not used", once=True
        )


def opened(turn: Turn, event: SnapshotOpened) -> None:
    listing = turn.state.listing
    if listing is None or event.snapshot not in listing.opening:
        return
    if not isinstance(event.result, Opened):
        _failed_to_open(turn, event.snapshot, event.result)
        return
    opening = tuple(one for one in listing.opening if one != event.snapshot)
    kept = Kept(event.snapshot, event.result, can_upload=bool(turn.state.trained or turn.state.has_inherited))
    listing = listing._replace(opening=opening, opened=(*listing.opened, kept))
    turn.set(listing=listing)
    if not opening:
        _keep(turn, listing, tuple(sorted(listing.opened, key=lambda kept: kept.snapshot.id)))


def _failed_to_open(turn: Turn, snapshot: Whole, error: ShardpointError) -> None:
    if (
        isinstance(error, DivergedError) and turn.state.trained
    ):  # older snapshots are no better, and a recovery would hide the fault
        turn.set(listing=None, has_chosen=True, kept=(), why_older="the replicas differ")
        turn.fail(error)
    else:
        _reject(turn, snapshot, str(error))


def _reject(turn: Turn, snapshot: Whole, reason: str) -> None:
    turn.warn(f"the snapshot of step {snapshot.id.step} is unusable: {reason}")
    turn.set(listing=None, unusable=(*turn.state.unusable, snapshot))


def _keep(turn: Turn, listing: Listing, kept: tuple[Kept, ...]) -> None:
    state, every = turn.state, turn.policy.save_steps
    # Workers report steps with a delay, and their snapshots may tell of later ones.
    steps = [held.part.snapshot.step for held in listing.holdings if held.part.snapshot.attempt == state.trained]
    last, owed = max([state.last, *steps]), None
    if kept:
        newest, saved = kept[-1].moment, state.head.moment.step if state.head.moment else 0
        if state.owed or (every and newest.step // every > saved // every):
            owed = newest
    scores = tuple(item for item in state.scores if any(one.moment.step == item[0] for one in kept))
    turn.set(listing=None, has_chosen=True, kept=kept, owed=owed, scores=scores, last=last, copied=frozenset())
    turn.set(why_older=_why_older(state, kept, steps))


def _why_older(state: State, kept: tuple[Kept, ...], steps: list[int]) -> str:
    if state.is_spoilt:
        return "that is the newest state that is finite and was kept"
    if state.policy.snapshot_every == "never":
        return "snapshots are off"
    if state.unusable:
        return "a snapshot in memory was unusable"
    if kept:
        return "that is the newest snapshot that every worker completed"
    if steps and not state.holds(Moment(max(steps))):
        return "no newer snapshot is whole, since a part of it was lost or never completed"
    return "no newer snapshot is left in memory"


def _look_after_kept(turn: Turn) -> None:
    state, phase = turn.state, turn.state.phase
    newest, group = state.kept[-1], state.group
    if isinstance(phase, Placing | Starting | Restoring) or group is None:
        if _keepers(state) >= newest.snapshot.keepers:
            _evacuate(turn, newest.snapshot)
        elif group is None:
            turn.set(has_chosen=False)
        else:
            failures.lose(turn, f"a process that held a part of the snapshot of step {newest.moment.step} was lost")
        return
    is_passed = state.head.moment is not None and state.head.moment > newest.moment

    def is_needed(kept: Kept) -> bool:
        return state.must_upload(kept) or (kept is newest and not is_passed and group.whole is None)

    if not all(map(is_needed, state.kept)):
        turn.set(kept=tuple(filter(is_needed, state.kept)))
    elif group.whole is None and group.period and not isinstance(phase, Stopping) and state.last > newest.moment.step:
        poll(turn)


def _evacuate(turn: Turn, snapshot: Whole) -> None:
    """Copies the parts that lie on draining nodes, which may be gone before they are restored or uploaded."""
    state = turn.state
    if not state.draining:
        return
    safe = [one.keeper for one in state.cluster.ready if one.node not in state.draining]
    parts = {held for held in (*snapshot.descriptions, *snapshot.data) if held.keeper not in safe} - state.copied
    if safe and parts:
        turn.set(copied=state.copied | parts)
        for held, keeper in zip(sorted(parts), cycle(safe)):
            turn.do(CopySnapshot(held, keeper))
