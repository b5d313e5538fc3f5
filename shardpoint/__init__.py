"""Checkpoints for distributed TensorFlow training. Each name is imported on first use, and TensorFlow with it."""

import importlib
from typing import TYPE_CHECKING, Any

from shardpoint.errors import (
    DamagedError,
    DivergedError,
    MismatchError,
    NotFiniteError,
    RemovedError,
    ReplacedError,
    ShardpointError,
    StorageError,
    TimedOutError,
    TrainingError,
    UsageError,
)

if TYPE_CHECKING:
    from shardpoint.checkpointer import Checkpointer, restore
    from shardpoint.data.formats.parquet import Parquet
    from shardpoint.data.formats.tfrecords import TFRecords
    from shardpoint.keras_callback import KerasCallback
    from shardpoint.objects.python_state import State
    from shardpoint.run import Run
    from shardpoint.runs.reading import checkpoints, follow, open_checkpoint
    from shardpoint.saving.saved_model import export_saved_model, load_saved_model
    from shardpoint.updates.embedding import ShardedEmbedding
    from shardpoint.updates.rows import LazyAdam
    from shardpoint_orchestrator.embedded.caller import launch

__all__ = [
    "Checkpointer",
    "DamagedError",
    "DivergedError",
    "KerasCallback",
    "LazyAdam",
    "MismatchError",
    "NotFiniteError",
    "Parquet",
    "RemovedError",
    "ReplacedError",
    "Run",
    "ShardedEmbedding",
    "ShardpointError",
    "State",
    "StorageError",
    "TFRecords",
    "TimedOutError",
    "TrainingError",
    "UsageError",
    "checkpoints",
    "export_saved_model",
    "follow",
    "launch",
    "load_saved_model",
    "open_checkpoint",
    "restore",
]

_MODULES = {
    ".checkpointer": ("Checkpointer", "restore"),
    ".objects.python_state": ("State",),
    ".saving.saved_model": ("export_saved_model", "load_saved_model"),
    ".runs.reading": ("checkpoints", "follow", "open_checkpoint"),
    ".keras_callback": ("KerasCallback",),
    ".updates.embedding": ("ShardedEmbedding",),
    ".updates.rows": ("LazyAdam",),
    ".run": ("Run",),
    ".data.formats.parquet": ("Parquet",),
    ".data.formats.tfrecords": ("TFRecords",),
    "shardpoint_orchestrator.embedded.caller": ("launch",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(importlib.import_module(module, __name__), name)
        raise AttributeError(f"module 'shardpoint' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
