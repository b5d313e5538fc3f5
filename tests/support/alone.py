"""A Run in the tests' own process: a group of one worker, on the real save and restore paths."""

import contextvars
import threading

from shardpoint.data.source import Consumer
from shardpoint.format.manifest import PREFIX, Layout
from shardpoint.group.rank import Rank
from shardpoint.group.workers import Group
from shardpoint.protocol import messages as m
from shardpoint.protocol.config import Config
from shardpoint.protocol.worker import Settings
from shardpoint.runs.reader import open_folder
from shardpoint.runs.retention import Retention
from shardpoint.runs.writer import Writer
from shardpoint.stores.store import open_store
from shardpoint_workers.alone import Alone
from tests.support.tensorflow import mirrored, tf


def lone_consumer():
    return Consumer(Group(mirrored(1), Rank(0, Layout(workers=1, devices=1))), seed=0)


def train(function, url, steps=None, replicas=1, strategy=None, folder="", checkpoint=(), **config):
    """Gives what was logged. The further arguments are keys of the config."""
    writer, start, logs = Writer(open_store(url), Retention(last=99)), None, []
    writer.claim()
    for head in writer.record.lineage()[-1:]:
        start = m.Check(
            open_folder(writer.store, head.folder).catalog, m.InStore(str(url), {}, f"{head.folder}/{PREFIX}")
        )
    peers, earlier = Alone(writer, start, lambda step, values: logs.append(values)), set(threading.enumerate())
    config = Config(train="a:b", steps=steps, checkpoint={"url": str(url), **dict(checkpoint)}, **config)
    settings = Settings(config, folder=folder, resumes=start is not None)
    try:
        contextvars.copy_context().run(peers.enter, function, strategy or mirrored(replicas), settings)
    finally:
        for thread in set(threading.enumerate()) - earlier:  # a coordinator too lets a save that is under way end
            if thread.name == "shardpoint-save":
                thread.join()
        tf.random.set_seed(None)
    return logs
