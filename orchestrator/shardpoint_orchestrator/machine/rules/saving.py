"""One save at a time, by the workers or from a snapshot by its keepers; and what happens while the store is away."""

from dataclasses import replace

from shardpoint.errors import DamagedError, DivergedError, ReplacedError, ShardpointError, StorageError
from shardpoint.format.records import CheckpointEntry
from shardpoint.plan.reports import Sent
from shardpoint.protocol.messages import Moment, Offer, SaveEnded, Uploaded
from shardpoint_orchestrator.machine import phases
from shardpoint_orchestrator.machine import state as s
from shardpoint_orchestrator.machine.commands import Begin, Commit, Finish, Probe, Saved, Say, Upload
from shardpoint_orchestrator.machine.events import Begun, KeeperUploaded
from shardpoint_orchestrator.machine.rules import failures, requests, snapshots, stopping, store, workers
from shardpoint_orchestrator.machine.turn import Turn, span, with_item

_PROBE_SECONDS = 0.5
_RETRY_SECONDS = 1.0
_SLOWEST_RATE = 2e6  # bytes a second. A slower upload is overdue, though it still counts if it ends


def _is_away(state: s.State) -> bool:
    is_free = isinstance(state.saves.current, s.Idle) and not (state.store.call and state.store.call.is_overdue)
    return not (is_free or state.is_saving)


def _become(turn: Turn, current: s.SaveState) -> None:
    turn.saves = turn.saves._replace(current=current)


def store_works(turn: Turn) -> None:
    turn.saves = turn.saves._replace(in_doubt=None, trouble=None)


def space_out(turn: Turn, seconds: float) -> None:
    turn.saves = turn.saves._replace(interval=seconds)


def to_upload(state: s.State) -> s.Kept | None:
    return next(filter(state.must_upload, state.snapshots.kept), None) if state.snapshots.has_chosen else None


def offered(turn: Turn, rank: int, offer: Offer) -> None:
    turn.offers = turn.offers._replace(made=with_item(turn.offers.made, rank, offer))
    if turn.offers.due is None:
        expect_offers(turn)


def expect_offers(turn: Turn) -> None:
    turn.offers = turn.offers._replace(due=turn.now + turn.policy.start_limit)


def expect_no_offers(turn: Turn) -> None:
    if turn.offers.due is not None:
        turn.offers = turn.offers._replace(due=None)


def advance(turn: Turn) -> None:
    _drop_if_orphaned(turn)
    _watch_deadlines(turn)
    group = turn.group
    if isinstance(turn.saves.current, s.Outage) and turn.store.call is None and turn.now >= turn.saves.current.deadline:
        store.ask(turn, Probe())
    if turn.snapshots.kept and turn.can_begin_save and (kept := to_upload(turn)):
        save = s.Save(turn.next_number(), kept.moment, turn.now, None, kept.snapshot)
        _begin(turn, save, Begin(kept.moment, snapshot=kept.opened.assembled))
    if group and turn.offers.due is not None and None not in turn.offers.made:
        _take_offers(turn, [offer for offer in turn.offers.made if offer])


def _take_offers(turn: Turn, offers: list[Offer]) -> None:
    moment = offers[0].moment
    is_skipped = _is_away(turn) or turn.holds(moment) or any(offer.report is None for offer in offers)
    if not is_skipped and not (turn.can_begin_save and to_upload(turn) is None):
        return
    turn.offers = s.Offers((None,) * len(offers))
    if any(offer.moment != moment for offer in offers):
        failures.differ(turn, DivergedError("the workers saved at different steps"))
    elif is_skipped:  # training must not wait for the store
        requests.owe(turn, moment)
        workers.send(turn, SaveEnded())
    else:
        save = s.Save(turn.next_number(), moment, turn.now, turn.running.attempt, None)
        _begin(turn, save, Begin(moment, tuple(offer.report for offer in offers)))


def _begin(turn: Turn, save: s.Save, request: Begin) -> None:
    turn.saves = turn.saves._replace(current=s.Asked(store.ask(turn, request), save), began_at=turn.now)
    requests.owe(turn, max(save.moment, turn.wanted.owed or save.moment))


def _has_workers(state: s.State, save: s.Save) -> bool:
    return state.group is not None and state.group.attempt == save.attempt


def _let_training_go_on(turn: Turn, save: s.Save) -> None:
    if _has_workers(turn, save) and not save.is_overdue:
        workers.send(turn, SaveEnded())


def _drop_if_orphaned(turn: Turn) -> None:
    """The folder of an upload that is given up is never used again, so what is still being written does no harm."""
    uploading = turn.saves.current
    if not isinstance(uploading, s.Uploading):
        return
    save = uploading.save
    if save.snapshot is None:
        if not _has_workers(turn, save):
            _become(turn, s.Idle(turn.now))
    elif uploading.missing - {one.keeper for one in turn.holders} or (
        save.is_overdue and isinstance(turn.phase, s.Training)
    ):
        _lose_snapshot(turn, save)


def _lose_snapshot(turn: Turn, save: s.Save) -> None:
    snapshots.give_up_upload(turn, save.snapshot)
    _become(turn, s.Idle(turn.now))


def worker_uploaded(turn: Turn, rank: int, outcome: Uploaded) -> None:
    uploading = turn.saves.current
    is_ours = isinstance(uploading, s.Uploading) and _has_workers(turn, uploading.save)
    if is_ours and isinstance(uploading, s.Uploading) and uploading.save.moment == outcome.moment:
        _uploaded(turn, uploading, rank, outcome)


def stalled(turn: Turn, rank: int, moment: Moment) -> None:
    """Training must not wait for an upload from a host that the store does not answer."""
    uploading = turn.saves.current
    if isinstance(uploading, s.Uploading) and turn.is_saving and uploading.save.moment == moment:
        _give_up_waiting(turn, uploading)
        cause = f"{turn.name(rank)} gets no answer from the store, and has not written its files of step {moment.step}"
        _trouble(turn, cause, cause)


def _give_up_waiting(turn: Turn, current: s.Asked | s.Uploading | s.Committing) -> None:
    _let_training_go_on(turn, current.save)
    _become(turn, replace(current, save=current.save._replace(is_overdue=True)))


def keeper_uploaded(turn: Turn, event: KeeperUploaded) -> None:
    uploading = turn.saves.current
    if isinstance(uploading, s.Uploading) and uploading.save.number == event.number:
        _uploaded(turn, uploading, event.keeper, event.outcome)


def _who(turn: Turn, save: s.Save, uploader: int) -> str:
    if save.snapshot is None:
        return turn.name(uploader)
    hosts = {one.keeper: one.host for one in turn.holders}
    return f"the snapshot keeper on {hosts.get(uploader, 'a lost node')}"


def _uploaded(turn: Turn, uploading: s.Uploading, uploader: int, outcome: Uploaded) -> None:
    save = uploading.save
    if outcome.error:
        outcome = replace(outcome, error=outcome.error.reworded(f"{_who(turn, save, uploader)}: {outcome.error}"))
    uploading = replace(uploading, missing=uploading.missing - {uploader}, outcomes=(*uploading.outcomes, outcome))
    _become(turn, uploading)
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
        score = dict(turn.wanted.scores).get(save.moment.step, {})
        deadline = store.ask(turn, Commit(uploading.handle, save.moment, score, sent))
        turn.saves = turn.saves._replace(current=s.Committing(deadline, save), in_doubt=save.moment)


def store_replied(turn: Turn, call: s.Call, result: object) -> None:
    save = turn.saves.current.save if isinstance(turn.saves.current, s.Asked | s.Committing) else None
    if save and not isinstance(result, Begun):
        _let_training_go_on(turn, save)
    if isinstance(result, ShardpointError):
        failed(turn, result)
        return
    doubted, turn.saves = turn.saves.in_doubt, turn.saves._replace(current=s.Idle(turn.now), in_doubt=None)
    if doubted and isinstance(call.request, Probe) and turn.holds(doubted):
        _committed(turn, doubted)  # the record of a commit that seemed to fail has arrived after all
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
        _become(turn, s.Idle(turn.now + _RETRY_SECONDS))


def _committed(turn: Turn, moment: Moment) -> None:
    if turn.saves.trouble:
        turn.emit(Say("Saves work again"))
    store_works(turn)
    requests.keep_scores(turn, lambda step: step > moment.step)
    if turn.wanted.owed and turn.wanted.owed <= moment:
        requests.owe(turn, None)


def _upload(turn: Turn, save: s.Save, begun: Begun) -> None:
    if save.snapshot:
        command = Upload(save.number, begun.save, save.moment)
        uploaders = frozenset(held.keeper for held in save.snapshot.data)
        save = save._replace(is_overdue=False)
    elif _has_workers(turn, save) and not save.is_overdue:
        command = Upload(save.number, begun.save, save.moment, save.attempt, workers.next_sequence(turn))
        uploaders = frozenset(range(len(turn.running.reservations)))
    else:
        return
    deadline = turn.now + turn.policy.store_patience + begun.size / _SLOWEST_RATE
    _become(turn, s.Uploading(deadline, save, begun.save, uploaders))
    turn.do(command)


def failed(turn: Turn, error: ShardpointError) -> None:
    if isinstance(error, StorageError):
        _become(turn, s.Outage(turn.now + _PROBE_SECONDS))
        _trouble(turn, f"a save failed: {error}", str(error))
        return
    is_hopeless = isinstance(error, DivergedError | ReplacedError) or isinstance(turn.phase, s.Stopping)
    turn.saves = turn.saves._replace(current=s.Idle(turn.now), in_doubt=None)
    if isinstance(error, DivergedError) and failures.restarts_instead(turn, error):
        return
    phases.become_failing(turn, error)
    if is_hopeless:  # a snapshot would fare no better
        stopping.leave(turn)


def _trouble(turn: Turn, news: str, cause: str) -> None:
    if turn.is_failing:  # a run that has failed tries once
        turn.warn(news)
        stopping.leave(turn)
    if turn.saves.trouble is None:
        meanwhile = "Training goes on" if isinstance(turn.phase, s.Training) else "The run waits"
        turn.warn(f"{news}. {meanwhile} for up to {span(turn.policy.outage_timeout)} while it is tried again")
    turn.saves = turn.saves._replace(
        trouble=s.Trouble(turn.saves.trouble.since if turn.saves.trouble else turn.now, cause)
    )


def _watch_deadlines(turn: Turn) -> None:
    current, cause = turn.saves.current, None
    if store.has_just_become_overdue(turn):
        cause = f"the store has not answered the coordinator for {turn.policy.store_patience:.0f} s"
    if isinstance(current, s.Asked | s.Uploading | s.Committing) and turn.is_saving and turn.now > current.deadline:
        save = current.save
        _give_up_waiting(turn, current)
        if isinstance(current, s.Uploading):
            names = ", ".join(_who(turn, save, uploader) for uploader in sorted(current.missing)[:8])
            has = "has not written its" if len(current.missing) == 1 else "have not written their"
            cause = f"{names} {has} files of step {save.moment.step} in {turn.now - save.began:.0f} s"
            if turn.is_failing and save.snapshot is None:  # A worker may be at fault, so the keepers get their try.
                turn.warn(cause)
                return
    if cause:
        _trouble(turn, cause, cause)
    phase, limit = turn.phase, turn.policy.outage_timeout
    if turn.saves.trouble and turn.now - turn.saves.trouble.since > limit and _is_away(turn) and not turn.is_failing:
        text = f"saves have failed for longer than recovery.outage_timeout ({span(limit)}): {turn.saves.trouble.cause}"
        phases.become_failing(turn, StorageError(text))
        if isinstance(phase, s.Stopping):
            stopping.leave(turn)
