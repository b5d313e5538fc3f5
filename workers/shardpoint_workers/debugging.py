"""`shardpoint run --debug`: the function as one worker, in this process and on its main thread."""

import os
from collections.abc import Callable

import keras
import tensorflow as tf

from shardpoint.adapters.keras_preprocessing import noting_conversions
from shardpoint.data.tfdata import stages
from shardpoint.group.strategy import make_strategy
from shardpoint.objects.randomness import unseeded
from shardpoint.protocol.messages import Check
from shardpoint.protocol.worker import Settings
from shardpoint.runs.writer import Writer
from shardpoint.stores.store import open_store
from shardpoint_workers.alone import Alone
from shardpoint_workers.function import bind_params, load_function


def debug(settings: Settings, start: Check | None, on_log: Callable[[int, dict[str, float]], object]) -> None:
    """The settings name an empty folder for the checkpoints. With GPUs in the config, it takes all here."""
    config = settings.config
    if not config.workers.gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    gpus = tf.config.list_physical_devices("GPU")
    workers = config.workers.model_copy(update={"gpus": len(gpus)})
    strategy = make_strategy(config.model_copy(update={"workers": workers}), 0, "", None)
    keras.utils.set_random_seed(config.seed)
    unseeded.install(config.seed)
    with stages.noted(), noting_conversions():
        function = load_function(config.train, settings.folder)
    params = bind_params(function, config.params)
    writer = Writer(open_store(config.checkpoint.url), config.checkpoint.keep.retention())
    writer.claim()
    Alone(writer, start, on_log).enter(lambda run: function(run, **params), strategy, settings)
