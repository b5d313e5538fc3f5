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
    from shardpoint.data.parquet import Parquet
    from shardpoint.data.tfrecords import TFRecords
    from shardpoint.objects.python_state import State
    from shardpoint.objects.saved_model import export_saved_model, load_saved_model
    from shardpoint.runs.reading import checkpoints, follow, open_checkpoint
    from shardpoint.training.callback import KerasCallback
    from shardpoint.training.embedding import ShardedEmbedding
    from shardpoint.training.run import Run
    from shardpoint_orchestrator.embedded.caller import launch

__all__ = [
    "Checkpointer",
    "DamagedError",
    "DivergedError",
    "KerasCallback",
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
    ".objects.saved_model": ("export_saved_model", "load_saved_model"),
    ".runs.reading": ("checkpoints", "follow", "open_checkpoint"),
    ".training.callback": ("KerasCallback",),
    ".training.embedding": ("ShardedEmbedding",),
    ".training.run": ("Run",),
    ".data.parquet": ("Parquet",),
    ".data.tfrecords": ("TFRecords",),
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
