"""The real log code under two writers, a reader, a collector, rollbacks, lost replies and damaged records."""

import contextlib

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from shardpoint.errors import DamagedError, RemovedError, ReplacedError, StorageError
from shardpoint.format.records import Record
from shardpoint.format.sealed import unseal
from shardpoint.runs import garbage
from shardpoint.runs.commit import commit
from shardpoint.runs.log import read_log, record_path
from shardpoint.runs.reader import open_folder
from shardpoint.runs.retention import Retention
from shardpoint.runs.writer import Writer
from shardpoint.stores.store import Store
from tests.support.arrays import upload, with_table
from tests.support.backends import Memory, intercepted

who = st.sampled_from([0, 1])
networks = st.sampled_from([None, None, None, "reply lost", "request delayed"])


class Run(RuleBasedStateMachine):
    """`written` is the truth: each record as it was created, before any damage."""

    def __init__(self):
        super().__init__()
        self.memory, self.written, self.damaged = Memory(), [], set()
        self.store = Store(self.memory, "memory")
        self.writers, self.uploaded = [None, None], [None, None]
        self.network, self.delayed, self.garbage, self.reading = None, [], None, None
        self.step = 0

    def _around(self, owner, name, args, call):
        if name != "create" or not args[0].endswith(".json"):
            return call()

        def arrive():
            if args[0] in self.memory.files:
                raise FileExistsError(args[0])
            call()
            record = unseal(args[1], Record)
            assert record.number == len(self.written) + 1, "a gap in the log"
            assert not owner.numbers or owner.numbers[-1] == record.number - 1, "a replaced writer wrote a record"
            owner.numbers.append(record.number)
            self.written.append(record)

        network, self.network = self.network, None
        if network == "request delayed":
            self.delayed.append(arrive)
        else:
            arrive()
        if network:
            raise ConnectionError(network)
        return None

    @contextlib.contextmanager
    def _over(self, network):
        self.network = network
        with contextlib.suppress(StorageError, ReplacedError):
            yield
        self.network = None

    def _claimed(self, n):
        return self.writers[n] is not None and self.writers[n].has_claimed

    @initialize()
    def begin(self):
        self.start(0, None)
        self.save(0, None)

    @rule(n=who, network=networks)
    def start(self, n, network):
        writer = Writer(intercepted(self.store, lambda *call: self._around(writer, *call)), Retention(last=2))
        writer.numbers = []
        self.writers[n], self.uploaded[n] = writer, None
        with self._over(network):
            writer.claim()

    @rule(n=who, network=networks)
    def upload(self, n, network):
        self.uploaded[n] = None
        if self._claimed(n):
            self.step += 1
            with self._over(network):
                self.uploaded[n] = upload(self.writers[n], self.step, with_table(self.step), workers=1)

    @rule(n=who, network=networks)
    def commit(self, n, network):
        pending, self.uploaded[n] = self.uploaded[n], None
        if pending:
            with self._over(network):
                commit(self.writers[n], *pending)
                assert any(pending[0] == kept.folder for record in self.written for kept in record.checkpoints)

    @rule(n=who, network=networks)
    def save(self, n, network):
        self.upload(n, None)
        self.commit(n, network)

    @rule(n=who)
    def tidy(self, n):
        if self._claimed(n):
            self.writers[n].tidy()

    @rule(n=who, network=networks, drop=st.booleans())
    def roll_back(self, n, network, drop):
        if self._claimed(n):
            self.uploaded[n] = None
            with self._over(network):
                self.writers[n].renew()
                for oldest in self.writers[n].record.lineage()[:1]:
                    self.writers[n].move_head(oldest)
                if drop:
                    self.writers[n].drop_abandoned()

    @rule()
    def deliver_a_delayed_request(self):
        if self.delayed:
            with contextlib.suppress(FileExistsError):
                self.delayed.pop(0)()

    @rule(at_once=st.booleans())
    def collect(self, at_once):
        """It may look long before it deletes."""
        if self.garbage is None or at_once:
            self.garbage = garbage.find_garbage(self.store, read_log(self.store))
            if not at_once:
                return
        garbage.collect(self.store, self.garbage)
        self.garbage = None

    @rule()
    def damage_the_newest_record(self):
        if len(self.written) > 1:
            self.damaged.add(len(self.written))
            self.memory.files[record_path(len(self.written))] = b"damaged"

    @rule()
    def read(self):
        """It opens a checkpoint, and reads it any time later."""
        if self.reading:
            with contextlib.suppress(RemovedError, *[DamagedError] * bool(self.damaged)):
                assert self.reading.read("n") == self.reading.manifest.progress.step
        with contextlib.suppress(*[DamagedError] * bool(self.damaged)):
            for head in read_log(self.store).lineage()[-1:]:
                self.reading = open_folder(self.store, head.folder)

    @invariant()
    def no_live_checkpoint_is_lost(self):
        """Live is what was committed, and what no record that knew of it has omitted."""
        live = {}
        for record in self.written:
            listed = {kept.folder: kept for kept in record.checkpoints}
            live = {name: kept for name, kept in live.items() if name in listed or kept.record in record.spared}
            live |= {name: kept for name, kept in listed.items() if kept.record == record.number}
        for name, kept in live.items():
            try:
                reader = open_folder(self.store, name)
                assert (reader.read("n"), reader.read("frozen")[-1]) == (kept.step, 499)
            except (DamagedError, RemovedError) as error:
                raise AssertionError(f"{name} is lost") from error


def check(examples):
    run_state_machine_as_test(
        Run,
        settings=settings(
            max_examples=examples, stateful_step_count=40, phases=[Phase.generate], report_multiple_bugs=False
        ),
    )


@pytest.mark.parametrize("examples", [120, pytest.param(2000, marks=pytest.mark.soak)])
def test_no_live_checkpoint_is_ever_lost(examples):
    check(examples)


def collect_what_may_yet_be_committed(patch):
    rule = garbage.is_garbage
    patch.setattr(garbage, "is_garbage", lambda folder, view: rule(folder, view) or folder.record > view.number)


def collect_the_folder_of_a_damaged_record(patch):
    patch.setattr("shardpoint.runs.log.View.spared", lambda view: [])


def take_any_record_for_ones_own(patch):
    patch.setattr(Writer, "_holds", lambda writer, path, data: True)


def take_the_next_free_number(patch):
    def append(writer, kind, **changes):
        writer._append(writer.record, read_log(writer.store).number + 1, kind, **changes)

    patch.setattr(Writer, "_next", append)


@pytest.mark.parametrize(
    "loosen",
    [
        collect_what_may_yet_be_committed,
        collect_the_folder_of_a_damaged_record,
        take_any_record_for_ones_own,
        take_the_next_free_number,
    ],
)
def test_a_looser_rule_is_caught(monkeypatch, loosen):
    loosen(monkeypatch)
    with pytest.raises(AssertionError):
        check(1000)
