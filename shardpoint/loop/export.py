"""Exporting a SavedModel from all workers of a run."""

import contextlib

import tensorflow as tf

from shardpoint.group.workers import Group
from shardpoint.loop import statistics
from shardpoint.loop.boundary import Loop
from shardpoint.objects.walk import walk
from shardpoint.protocol.worker import Settings
from shardpoint.runs import exports
from shardpoint.saving import saved_model
from shardpoint.stores.store import Options, open_store
from shardpoint.stores.urls import Url, local_path
from shardpoint.updates.sharded_variables import ShardedVariables, of_users


class Exporter:
    def __init__(self, settings: Settings, group: Group, loop: Loop, sharded: ShardedVariables) -> None:
        self._settings, self._group, self._loop, self._sharded = settings, group, loop, sharded

    def export(self, root: object, url: Url, signatures: object, options: Options) -> None:
        if self._settings.trial:
            url, options = f"{self._settings.config.checkpoint.url}/export", None
        path, is_first = local_path(url, self._settings.folder), not self._group.rank.number
        options = self._settings.config.checkpoint.options_for(str(url)) if options is None else options
        self._loop.require_finite()
        self._loop.meet()
        with statistics.averaged(root, self._group), contextlib.ExitStack() as stack:
            live = walk(root)
            # A layer may be unable to run on its part alone. Only reading a sync-on-read variable needs the others.
            can_stay_out = of_users(live.objects) and not any(map(_is_summed_on_read, live.objects))
            stack.enter_context(self._sharded.as_whole(live))
            if is_first or not can_stay_out:
                folder = stack.enter_context(saved_model.written(root, signatures))
            if is_first:
                exports.publish(folder, open_store(path or url, options))
        self._loop.meet()  # so that it is there when any worker goes on


def _is_summed_on_read(thing: object) -> bool:
    return isinstance(thing, tf.Variable) and thing.synchronization == tf.VariableSynchronization.ON_READ
