"""A Run in the tests' own process: a group of one worker, on the real save and restore paths."""

import contextvars
import threading

from shardpoint.data.source import Consumer
from shardpoint.entry import enter
from shardpoint.errors import NotFiniteError
from shardpoint.format.manifest import PREFIX, Layout
from shardpoint.format.records import storable
from shardpoint.group.rank import Rank
from shardpoint.group.ties import Ties
from shardpoint.group.workers import Group
from shardpoint.plan.logs import means
from shardpoint.protocol import messages as m
from shardpoint.protocol.config import Config
from shardpoint.protocol.worker import Settings, Ticket
from shardpoint.runs.reader import open_folder
from shardpoint.runs.retention import Retention
from shardpoint.runs.writer import Writer
from shardpoint.saving.sequence import Assembler, Save
from shardpoint.stores.store import open_store
from shardpoint_workers.ray_data.feed import Feed
from tests.support.tensorflow import mirrored, tf


class OneAttempt:
    """Is the peers and the process of a worker that has one attempt, from its start."""

    is_halted = is_standby = False

    def enter(self, function, strategy, settings):
        self.settings, self.expected = settings, (self.rank, settings)
        enter(function, strategy, self, Ties())

    def peers(self, where):
        return self

    def connect(self):
        return ()

    def suspect_peer(self, error):
        return False

    def give_up(self, reason):
        raise AssertionError(reason)

    def answer_with(self, answer):
        pass

    def keep_files(self, is_last=False):
        pass

    def buffers(self):
        return []


class Alone(OneAttempt):
    rank = 0

    def __init__(self, url):
        self.writer, self.logs, self._head = Writer(open_store(url), Retention(last=99)), [], None
        self.writer.claim()
        self.feed = Feed(list)
        self._orders = [m.Proceed(False, None, None)]
        for head in self.writer.record.lineage()[-1:]:
            catalog = open_folder(self.writer.store, head.folder).catalog
            progress = catalog.manifest.progress
            check = m.Check(catalog, m.InStore(url, {}, f"{head.folder}/{PREFIX}"))
            self._orders = [check, m.Load(), m.Proceed(True, progress, None, tuple(progress.skips))]
            self._head = m.Moment.of(progress)

    def ask(self, request):
        match request:
            case m.Ready(failure):
                if failure:
                    raise failure
                return self._orders.pop(0)
            case m.SyncRequest():
                return m.Decision(request.save, request.stop)
            case m.Average(sums):
                return m.Means(means([sums]))
            case m.Parked(moment):
                return m.GoOn(leave=False) if self._head == moment else m.SaveNow()
            case m.NotFinite():
                raise NotFiniteError(request)
        return None

    def send(self, message):
        match message:
            case m.Offer(_, report):
                self._save, self._metrics = (
                    Save(self.writer, Assembler("error").assemble([report])),
                    means([report.logs]),
                )
                self._ticket.files.set_result(m.WriteFiles(self._save.targets[0], self.writer.record.number))
            case m.Uploaded(moment, sent, None):
                self._save.commit(storable(self._metrics), sent)
                self._head = moment
                self._ticket.ended.set()
            case m.StepDone(_, logs) | m.LoggedAfterLoop(_, logs) if logs:
                self.logs.append(means([logs]))

    def tell(self, message):
        self.send(message())

    def must_sync(self, step, wanted):
        return wanted

    def new_ticket(self):
        self._ticket = Ticket()
        return self._ticket


def lone_consumer():
    return Consumer(Group(mirrored(1), Rank(0, Layout(workers=1, devices=1))), seed=0)


def train(function, url, steps=None, replicas=1, strategy=None, folder="", checkpoint=(), **config):
    """Gives what was logged. The further arguments are keys of the config."""
    peers, earlier = Alone(str(url)), set(threading.enumerate())
    config = Config(train="a:b", steps=steps, checkpoint={"url": str(url), **dict(checkpoint)}, **config)
    settings = Settings(config, folder=folder, resumes=bool(peers.writer.record.lineage()))
    try:
        contextvars.copy_context().run(peers.enter, function, strategy or mirrored(replicas), settings)
    finally:
        for thread in set(threading.enumerate()) - earlier:  # a coordinator too lets a save that is under way end
            if thread.name == "shardpoint-save":
                thread.join()
        tf.random.set_seed(None)
    return peers.logs
