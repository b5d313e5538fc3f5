"""Asking the keepers what they hold, choosing the snapshots that are worth keeping, and letting go of the rest."""

from itertools import cycle

from shardpoint.errors import DivergedError, ShardpointError
from shardpoint.plan.snapshots import COPY, Held, Whole, whole_snapshots
from shardpoint.protocol.messages import Moment
from shardpoint_orchestrator.machine import commands as c
from shardpoint_orchestrator.machine import phases
from shardpoint_orchestrator.machine import state as s
from shardpoint_orchestrator.machine.events import Opened, SnapshotOpened, SnapshotsFound
from shardpoint_orchestrator.machine.rules import progress, requests
from shardpoint_orchestrator.machine.turn import Turn

_POLL_SECONDS = 0.2
_KEEPER_SECONDS = 5.0  # for a keeper to answer, if a snapshot is whole without it
_LAST_KEEPER_SECONDS = 30.0  # and if none is
_OPEN_SECONDS = 120.0


def _ask(turn: Turn) -> None:
    keepers = frozenset(_keepers(turn))
    listing = s.Listing(turn.next_number(), turn.now, keepers)
    turn.snapshots = turn.snapshots._replace(listing=listing)
    turn.do(c.ListSnapshots(listing.number, keepers, turn.group.attempt - 1 if turn.group else turn.cluster.attempts))


def poll(turn: Turn) -> None:
    """Brings the running group's `whole` up to date, soon."""
    if turn.snapshots.listing is None and turn.now - turn.snapshots.listed_at > _POLL_SECONDS:
        _ask(turn)


def found(turn: Turn, event: SnapshotsFound) -> None:
    listing = turn.snapshots.listing
    if listing and listing.number == event.number and event.keeper in listing.missing:
        holdings = (*listing.holdings, *(Held(event.keeper, part) for part in event.parts))
        turn.snapshots = turn.snapshots._replace(
            listing=listing._replace(missing=listing.missing - {event.keeper}, holdings=holdings)
        )


def lose_orphan(turn: Turn, keeper: int) -> None:
    turn.snapshots = turn.snapshots._replace(
        orphans=tuple(one for one in turn.snapshots.orphans if one.keeper != keeper)
    )


def workers_ended(turn: Turn) -> None:
    """What they have left in the keepers must now be looked at."""
    has_chosen = not (turn.progress.trained or turn.policy.inheritance)
    turn.snapshots = turn.snapshots._replace(
        listing=None, has_chosen=has_chosen, has_room=True, whole=None, listed_at=-1.0
    )


def inherit(turn: Turn) -> None:
    kept = tuple(one._replace(can_upload=True) for one in turn.snapshots.kept)
    turn.snapshots = turn.snapshots._replace(has_inherited=True, kept=kept)
    requests.owe(turn, kept[-1].moment if kept else None)


def disinherit(turn: Turn) -> None:
    turn.snapshots = turn.snapshots._replace(orphans=(), kept=(), listing=None, has_chosen=True)


def mark_unusable(turn: Turn, snapshot: Whole) -> None:
    turn.snapshots = turn.snapshots._replace(listing=None, unusable=(*turn.snapshots.unusable, snapshot))


def forget_unusable(turn: Turn) -> None:
    turn.snapshots = turn.snapshots._replace(unusable=())


def give_up_upload(turn: Turn, snapshot: Whole | None) -> None:
    kept = tuple(one._replace(can_upload=False) if one.snapshot == snapshot else one for one in turn.snapshots.kept)
    turn.snapshots = turn.snapshots._replace(kept=kept)


def is_held(state: s.State, kept: s.Kept) -> bool:
    return _keepers(state) >= kept.snapshot.keepers


def no_room(turn: Turn, rank: int, reason: str) -> None:
    if not turn.takes_snapshots:
        return
    turn.snapshots = turn.snapshots._replace(has_room=False)
    turn.warn(
        f"no snapshots in memory ({reason}), for {turn.name(rank)}. A failure will go back to the last checkpoint",
        once=True,
    )


def advance(turn: Turn) -> None:
    if turn.snapshots.listing:
        _follow_listing(turn, turn.snapshots.listing)
    elif not turn.snapshots.has_chosen:
        if turn.survivors.have_halted:  # until then they may still write
            _ask(turn)
    elif turn.snapshots.kept:
        _look_after_kept(turn)
    if turn.snapshots.has_chosen and turn.progress.trained:
        before = turn.group.attempt if turn.group else turn.cluster.attempts + 1
        release = c.ReleaseSnapshots(before, frozenset(kept.snapshot.id for kept in turn.snapshots.kept))
        if release != turn.snapshots.released:
            turn.snapshots = turn.snapshots._replace(released=release)
            turn.do(release)


def _follow_listing(turn: Turn, listing: s.Listing) -> None:
    waited = turn.now - listing.began
    if listing.opening:
        if waited > _OPEN_SECONDS:
            _reject(turn, listing.opening[0], "the processes that hold it did not answer in time")
        return
    if listing.missing and waited < _KEEPER_SECONDS and _keepers(turn) >= listing.missing:
        return
    silent = listing.missing & _keepers(turn)
    if turn.group:
        if not silent or waited >= _KEEPER_SECONDS:
            ours = [one for one in _whole(turn, listing) if one.id.attempt == turn.group.attempt]
            whole = s.moment_of(ours[0]) if ours else None
            turn.snapshots = turn.snapshots._replace(listing=None, whole=whole, listed_at=listing.began)
    elif not silent or waited >= (_KEEPER_SECONDS if _candidates(turn, listing) else _LAST_KEEPER_SECONDS):
        for keeper in sorted(silent):
            turn.do(c.ReplaceKeeper(keeper))
            lose_orphan(turn, keeper)
        if listing.missing:
            turn.snapshots = turn.snapshots._replace(listing=listing._replace(missing=frozenset()))
        _choose(turn)


def _keepers(state: s.State) -> set[int]:
    return {one.keeper for one in state.holders}


def _whole(state: s.State, listing: s.Listing) -> list[Whole]:
    is_draining = {one.keeper: one.node in state.cluster.draining for one in state.holders}
    alive = [held for held in listing.holdings if held.keeper in is_draining]
    return whole_snapshots(
        sorted(alive, key=lambda held: (is_draining[held.keeper], held.part.name.endswith(COPY), held))
    )


def _candidates(state: s.State, listing: s.Listing) -> list[Whole]:
    """Gives the newest first. One from before the last restore may hold steps that have since been done otherwise."""
    kept = {kept.snapshot.id for kept in state.snapshots.kept}
    floor = max(filter(None, (state.store.head.moment, state.saves.in_doubt)), default=Moment(0))
    whole = [one for one in _whole(state, listing) if s.moment_of(one) >= floor and one not in state.snapshots.unusable]
    if state.progress.trained or not (state.policy.inheritance and state.snapshots.orphans):
        return [one for one in whole if one.id.attempt == state.progress.trained or one.id in kept]
    later = [one for one in whole if s.moment_of(one) >= state.policy.inheritance.floor]
    return sorted(later, key=lambda one: -one.id.attempt)


def _choose(turn: Turn) -> None:
    listing = turn.snapshots.listing
    assert listing is not None
    candidates, scored = _candidates(turn, listing), dict(turn.wanted.scores)
    chosen = (*candidates[:1], *(one for one in candidates[1:] if one.id.step in scored))
    if chosen:
        turn.snapshots = turn.snapshots._replace(listing=listing._replace(began=turn.now, opening=chosen, opened=()))
        for snapshot in chosen:
            turn.do(c.OpenSnapshot(snapshot))
    elif not turn.saves.in_doubt:  # else the head may turn out to be older than a snapshot
        _warn_if_incomplete(turn, listing)
        _keep(turn, listing, ())


def _warn_if_incomplete(turn: Turn, listing: s.Listing) -> None:
    inheritance = turn.policy.inheritance
    newest = max((held.part.snapshot.step for held in listing.holdings), default=0)
    if inheritance and not turn.progress.trained and not turn.snapshots.unusable and newest >= inheritance.floor.step:
        turn.warn(
            f"the snapshot of step {newest} that the last coordinator left lacks a part, and is not used", once=True
        )


def opened(turn: Turn, event: SnapshotOpened) -> None:
    listing = turn.snapshots.listing
    if listing is None or event.snapshot not in listing.opening:
        return
    if not isinstance(event.result, Opened):
        _failed_to_open(turn, event.snapshot, event.result)
        return
    opening = tuple(one for one in listing.opening if one != event.snapshot)
    kept = s.Kept(event.snapshot, event.result, can_upload=bool(turn.progress.trained or turn.snapshots.has_inherited))
    listing = listing._replace(opening=opening, opened=(*listing.opened, kept))
    turn.snapshots = turn.snapshots._replace(listing=listing)
    if not opening:
        _keep(turn, listing, tuple(sorted(listing.opened, key=lambda kept: kept.snapshot.id)))


def _failed_to_open(turn: Turn, snapshot: Whole, error: ShardpointError) -> None:
    # Where replicas differ, older snapshots are no better, and a recovery would hide the fault.
    if isinstance(error, DivergedError) and turn.progress.trained and not progress.may_have_drifted(turn):
        turn.snapshots = turn.snapshots._replace(
            listing=None, has_chosen=True, kept=(), why_older="the replicas differ"
        )
        phases.become_failing(turn, error)
    else:
        _reject(turn, snapshot, str(error))


def _reject(turn: Turn, snapshot: Whole, reason: str) -> None:
    turn.warn(f"the snapshot of step {snapshot.id.step} is unusable: {reason}")
    mark_unusable(turn, snapshot)


def _keep(turn: Turn, listing: s.Listing, kept: tuple[s.Kept, ...]) -> None:
    every = turn.policy.save_steps
    steps = [
        held.part.snapshot.step for held in listing.holdings if held.part.snapshot.attempt == turn.progress.trained
    ]
    owed = None
    if kept:
        newest, saved = kept[-1].moment, turn.store.head.moment.step if turn.store.head.moment else 0
        if turn.wanted.owed or (every and newest.step // every > saved // every):
            owed = newest
    requests.owe(turn, owed)
    requests.keep_scores(turn, lambda step: any(one.moment.step == step for one in kept))
    progress.found_snapshot(turn, max(steps, default=0))
    why = _why_older(turn, kept, steps)
    turn.snapshots = turn.snapshots._replace(
        listing=None, has_chosen=True, kept=kept, copied=frozenset(), why_older=why
    )


def _why_older(state: s.State, kept: tuple[s.Kept, ...], steps: list[int]) -> str:
    if state.nan.has_ended_attempt:
        return "that is the newest state that is finite and was kept"
    if state.policy.snapshot_every == "never":
        return "snapshots are off"
    if state.snapshots.unusable:
        return "a snapshot in memory was unusable"
    if kept:
        return "that is the newest snapshot that every worker completed"
    if steps and not state.holds(Moment(max(steps))):
        return "no newer snapshot is whole, since a part of it was lost or never completed"
    return "no newer snapshot is left in memory"


def _look_after_kept(turn: Turn) -> None:
    phase = turn.phase
    newest, group = turn.snapshots.kept[-1], turn.group
    if isinstance(phase, s.Placing | s.Starting | s.Restoring) or group is None:
        if is_held(turn, newest):
            _evacuate(turn, newest.snapshot)
        elif group is None:
            turn.snapshots = turn.snapshots._replace(has_chosen=False)
        return
    is_passed = turn.store.head.moment is not None and turn.store.head.moment > newest.moment

    def is_needed(kept: s.Kept) -> bool:
        return turn.must_upload(kept) or (kept is newest and not is_passed and turn.snapshots.whole is None)

    if not all(map(is_needed, turn.snapshots.kept)):
        turn.snapshots = turn.snapshots._replace(kept=tuple(filter(is_needed, turn.snapshots.kept)))
    elif (
        turn.snapshots.whole is None
        and turn.loops.period
        and not isinstance(phase, s.Stopping)
        and turn.progress.last > newest.moment.step
    ):
        poll(turn)


def _evacuate(turn: Turn, snapshot: Whole) -> None:
    """Copies the parts that lie on draining nodes, which may be gone before they are restored or uploaded."""
    if not turn.cluster.draining:
        return
    safe = [one.keeper for one in turn.cluster.reservations.ready if one.node not in turn.cluster.draining]
    parts = {
        held for held in (*snapshot.descriptions, *snapshot.data) if held.keeper not in safe
    } - turn.snapshots.copied
    if safe and parts:
        turn.snapshots = turn.snapshots._replace(copied=turn.snapshots.copied | parts)
        for held, keeper in zip(sorted(parts), cycle(safe)):
            turn.do(c.CopySnapshot(held, keeper))
