"""One save at a time, by the workers or from a snapshot by its keepers; and what happens while the store is away."""

from dataclasses import replace

from shardpoint.errors import DamagedError, DivergedError, ReplacedError, ShardpointError, StorageError
from shardpoint.format.records import CheckpointEntry
from shardpoint.plan.reports import Sent
from shardpoint.protocol.messages import Moment, Offer, SaveEnded, Uploaded
from shardpoint_orchestrator.machine.commands import Begin, Commit, Finish, Probe, Saved, Say, Upload
from shardpoint_orchestrator.machine.events import Begun, KeeperUploaded
from shardpoint_orchestrator.machine.rules import stopping
from shardpoint_orchestrator.machine.state import (
    Asked,
    Call,
    Committing,
    Idle,
    Kept,
    Outage,
    Save,
    State,
    Stopping,
    Training,
    Trouble,
    Uploading,
)
from shardpoint_orchestrator.machine.turn import Turn, span, with_item

_PROBE_SECONDS = 0.5
_RETRY_SECONDS = 1.0
_SLOWEST_RATE = 2e6  # bytes a second. A slower upload is overdue, though it still counts if it ends


def is_under_way(state: State) -> bool:
    """Whether a save is in flight that there is no reason to doubt."""
    return isinstance(state.save, Asked | Uploading | Committing) and not state.save.save.is_overdue


def is_away(state: State) -> bool:
    is_free = isinstance(state.save, Idle) and not (state.call and state.call.is_overdue)
    return not (is_free or is_under_way(state))


def can_begin(state: State) -> bool:
    return isinstance(state.save, Idle) and state.call is None and state.now >= state.save.deadline


def to_upload(state: State) -> Kept | None:
    """The oldest snapshot that must become a checkpoint and has not."""
    return next(filter(state.must_upload, state.kept), None) if state.has_chosen else None


def offered(turn: Turn, rank: int, offer: Offer) -> None:
    group = turn.group
    turn.set_group(offers=with_item(group.offers, rank, offer))
    if group.offers_due is None:
        expect_offers(turn)


def expect_offers(turn: Turn) -> None:
    turn.set_group(offers_due=turn.now + turn.policy.start_limit)


def advance(turn: Turn) -> None:
    _drop_if_orphaned(turn)
    _watch_deadlines(turn)
    state, group = turn.state, turn.state.group
    if isinstance(state.save, Outage) and state.call is None and turn.now >= state.save.deadline:
        turn.ask_store(Probe())
    if state.kept and can_begin(turn.state) and (kept := to_upload(state)):
        _begin(
            turn,
            Save(turn.number(), kept.moment, turn.now, None, kept.snapshot),
            Begin(kept.moment, snapshot=kept.opened.assembled),
        )
    if group and group.offers_due is not None and None not in group.offers:
        _take_offers(turn, [offer for offer in group.offers if offer])


def _take_offers(turn: Turn, offers: list[Offer]) -> None:
    state, moment = turn.state, offers[0].moment
    is_skipped = is_away(state) or state.holds(moment) or any(offer.report is None for offer in offers)
    if not is_skipped and not (can_begin(state) and to_upload(state) is None):
        return
    turn.set_group(offers=(None,) * len(offers), offers_due=None)
    if any(offer.moment != moment for offer in offers):
        turn.fail(DivergedError("the workers saved at different steps"))
    elif is_skipped:  # training must not wait for the store
        turn.set(owed=moment)
        turn.send(SaveEnded())
    else:
        save = Save(turn.number(), moment, turn.now, turn.group.attempt, None)
        _begin(turn, save, Begin(moment, tuple(offer.report for offer in offers)))


def _begin(turn: Turn, save: Save, request: Begin) -> None:
    owed = max(save.moment, turn.state.owed or save.moment)
    turn.set(save=Asked(turn.ask_store(request), save))
    turn.set(saved_at=turn.now, owed=owed)


def _has_workers(state: State, save: Save) -> bool:
    return state.group is not None and state.group.attempt == save.attempt


def _let_training_go_on(turn: Turn, save: Save) -> None:
    if _has_workers(turn.state, save) and not save.is_overdue:
        turn.send(SaveEnded())


def _drop_if_orphaned(turn: Turn) -> None:
    """The folder of an upload that is given up is never used again, so what is still being written does no harm."""
    state, uploading = turn.state, turn.state.save
    if not isinstance(uploading, Uploading):
        return
    save = uploading.save
    if save.snapshot is None:
        if not _has_workers(state, save):
            turn.set(save=Idle(turn.now))
    elif uploading.missing - {one.keeper for one in state.holders} or (
        save.is_overdue and isinstance(state.phase, Training)
    ):
        _lose_snapshot(turn, save)


def _lose_snapshot(turn: Turn, save: Save) -> None:
    state = turn.state
    kept = tuple(one._replace(can_upload=False) if one.snapshot == save.snapshot else one for one in state.kept)
    turn.set(save=Idle(turn.now), kept=kept)


def worker_uploaded(turn: Turn, rank: int, outcome: Uploaded) -> None:
    uploading = turn.state.save
    is_ours = isinstance(uploading, Uploading) and _has_workers(turn.state, uploading.save)
    if is_ours and isinstance(uploading, Uploading) and uploading.save.moment == outcome.moment:
        _uploaded(turn, uploading, rank, outcome)


def stalled(turn: Turn, rank: int, moment: Moment) -> None:
    """Training must not wait for an upload from a host that the store does not answer."""
    uploading = turn.state.save
    if isinstance(uploading, Uploading) and is_under_way(turn.state) and uploading.save.moment == moment:
        _give_up_waiting(turn, uploading)
        cause = f"{turn.name(rank)} gets no answer from the store, and has not written its files of step {moment.step}"
        _trouble(turn, cause, cause)


def _give_up_waiting(turn: Turn, current: Asked | Uploading | Committing) -> None:
    _let_training_go_on(turn, current.save)
    turn.set(save=replace(current, save=current.save._replace(is_overdue=True)))


def keeper_uploaded(turn: Turn, event: KeeperUploaded) -> None:
    uploading = turn.state.save
    if isinstance(uploading, Uploading) and uploading.save.number == event.number:
        _uploaded(turn, uploading, event.keeper, event.outcome)


def _who(turn: Turn, save: Save, uploader: int) -> str:
    if save.snapshot is None:
        return turn.name(uploader)
    hosts = {one.keeper: one.host for one in turn.state.holders}
    return f"the snapshot keeper on {hosts.get(uploader, 'a lost node')}"


def _uploaded(turn: Turn, uploading: Uploading, uploader: int, outcome: Uploaded) -> None:
    save = uploading.save
    if outcome.error:
        outcome = replace(outcome, error=type(outcome.error)(f"{_who(turn, save, uploader)}: {outcome.error}"))
    uploading = replace(uploading, missing=uploading.missing - {uploader}, outcomes=(*uploading.outcomes, outcome))
    turn.set(save=uploading)
    if uploading.missing:
        return
    error = next((one.error for one in uploading.outcomes if one.error), None)
    if isinstance(error, DamagedError) and save.snapshot:
        turn.warn(f"the snapshot of step {save.moment.step} could not be saved: {error}")
        _lose_snapshot(turn, save)
    elif error:
        _let_training_go_on(turn, save)
        failed(turn, error)
    else:
        sent = Sent.total([one.sent for one in uploading.outcomes])
        score = dict(turn.state.scores).get(save.moment.step, {})
        deadline = turn.ask_store(Commit(uploading.handle, save.moment, score, sent))
        turn.set(save=Committing(deadline, save), in_doubt=save.moment)


def store_replied(turn: Turn, call: Call, result: object) -> None:
    state = turn.state
    save = state.save.save if isinstance(state.save, Asked | Committing) else None
    if save and not isinstance(result, Begun):
        _let_training_go_on(turn, save)
    if isinstance(result, ShardpointError):
        failed(turn, result)
        return
    turn.set(in_doubt=None, save=Idle(turn.now))
    if state.in_doubt and isinstance(call.request, Probe) and state.holds(state.in_doubt):
        _committed(turn, state.in_doubt)  # the record of a commit that seemed to fail has arrived after all
    if isinstance(result, Begun):
        assert save is not None
        _upload(turn, save, result)
    elif isinstance(result, CheckpointEntry):
        assert save is not None
        _committed(turn, save.moment)
        turn.emit(Saved(result, turn.now - save.began))
    elif isinstance(call.request, Finish):
        stopping.leave(turn)
    else:
        turn.set(save=Idle(turn.now + _RETRY_SECONDS))


def _committed(turn: Turn, moment: Moment) -> None:
    state = turn.state
    if state.trouble:
        turn.emit(Say("Saves work again"))
    scores = tuple(item for item in state.scores if item[0] > moment.step)
    turn.set(trouble=None, scores=scores, owed=None if state.owed and state.owed <= moment else state.owed)


def _upload(turn: Turn, save: Save, begun: Begun) -> None:
    if save.snapshot:
        command = Upload(save.number, begun.save, save.moment)
        uploaders = frozenset(held.keeper for held in save.snapshot.data)
        save = save._replace(is_overdue=False)
    elif _has_workers(turn.state, save) and not save.is_overdue:
        command = Upload(save.number, begun.save, save.moment, save.attempt, turn.next_sequence())
        uploaders = frozenset(range(len(turn.group.reservations)))
    else:
        return
    deadline = turn.now + turn.policy.store_patience + begun.size / _SLOWEST_RATE
    turn.set(save=Uploading(deadline, save, begun.save, uploaders))
    turn.do(command)


def failed(turn: Turn, error: ShardpointError) -> None:
    if isinstance(error, StorageError):
        turn.set(save=Outage(turn.now + _PROBE_SECONDS))
        _trouble(turn, f"a save failed: {error}", str(error))
        return
    is_hopeless = isinstance(error, DivergedError | ReplacedError) or isinstance(turn.state.phase, Stopping)
    turn.set(save=Idle(turn.now), in_doubt=None)
    turn.fail(error)
    if is_hopeless:  # a snapshot would fare no better
        stopping.leave(turn)


def _trouble(turn: Turn, news: str, cause: str) -> None:
    state, phase = turn.state, turn.state.phase
    if isinstance(phase, Stopping) and phase.error:  # a run that has failed tries once
        turn.warn(news)
        stopping.leave(turn)
        return
    if state.trouble is None:
        meanwhile = "Training goes on" if isinstance(phase, Training) else "The run waits"
        turn.warn(f"{news}. {meanwhile} for up to {span(turn.policy.outage_timeout)} while it is tried again")
    turn.set(trouble=Trouble(state.trouble.since if state.trouble else turn.now, cause))


def _watch_deadlines(turn: Turn) -> None:
    state, call, current = turn.state, turn.state.call, turn.state.save
    cause = None
    if call and not call.is_overdue and turn.now > call.deadline:
        turn.set(call=call._replace(is_overdue=True))
        cause = f"the store has not answered the coordinator for {turn.policy.store_patience:.0f} s"
    if isinstance(current, Asked | Uploading | Committing) and is_under_way(state) and turn.now > current.deadline:
        save = current.save
        _give_up_waiting(turn, current)
        if isinstance(current, Uploading):
            names = ", ".join(_who(turn, save, uploader) for uploader in sorted(current.missing)[:8])
            has = "has not written its" if len(current.missing) == 1 else "have not written their"
            cause = f"{names} {has} files of step {save.moment.step} in {turn.now - save.began:.0f} s"
    if cause:
        _trouble(turn, cause, cause)
    state, phase, limit = turn.state, turn.state.phase, turn.policy.outage_timeout
    is_failing = isinstance(phase, Stopping) and phase.error is not None
    if state.trouble and turn.now - state.trouble.since > limit and is_away(state) and not is_failing:
        text = f"saves have failed for longer than recovery.outage_timeout ({span(limit)}): {state.trouble.cause}"
        turn.fail(StorageError(text))
        if isinstance(phase, Stopping):
            stopping.leave(turn)
