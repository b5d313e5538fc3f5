"""A Run in the tests' own process: a group of one worker, on the real save and restore paths."""

import contextvars

from shardpoint.format.manifest import PREFIX, Layout
from shardpoint.plan.reports import assemble
from shardpoint.runs.commit import commit, destinations
from shardpoint.runs.reader import open_folder
from shardpoint.runs.retention import Retention
from shardpoint.runs.writer import Writer
from shardpoint.stores.store import open_store
from shardpoint.training.protocol import LOAD, Check, Decision, InStore, Proceed, Settings, StepDone, Topic, means
from shardpoint.training.run import Run, enter
from tests.support.tensorflow import mirrored, tf


class Alone:
    rank = 0

    def __init__(self, url):
        self.writer, self.logs = Writer(open_store(url), Retention(last=99)), []
        self.writer.claim()
        self._orders = [Proceed(False, None, False, None)]
        for head in self.writer.record.lineage()[-1:]:
            catalog = open_folder(self.writer.store, head.folder).catalog
            self._orders = [
                Check(catalog, InStore(url, {}, f"{head.folder}/{PREFIX}")),
                LOAD,
                Proceed(True, catalog.manifest.progress, True, None),
            ]

    def gather(self, topic, payload):
        match topic:
            case Topic.RESTORE:
                if payload:
                    raise payload
                return self._orders.pop(0)
            case Topic.MEET:
                return Decision(payload.save, payload.stop)
            case Topic.MEAN:
                return means([payload])
            case Topic.SHARES:
                self._save = self.writer.begin(payload.progress.step), assemble([payload])
                return destinations(self._save[1], self._save[0], 1)[0]
            case Topic.UPLOADED:
                return commit(self.writer, *self._save, {}, payload)
        return None

    def tell(self, message):
        if isinstance(sent := message(), StepDone) and sent.logs:
            self.logs.append(means([sent.logs]))

    def must_sync(self, step, wanted):
        return wanted

    def buffers(self):
        return []


def train(function, url, steps, replicas=1):
    """Gives what was logged."""
    peers = Alone(str(url))
    run = Run(mirrored(replicas), peers, Settings(Layout(workers=1, devices=replicas), str(url), {}, steps))
    try:
        contextvars.copy_context().run(enter, run, function, {})
    finally:
        tf.random.set_seed(None)
    return peers.logs
