"""What is particular to the callbacks that Keras and tf-keras ship."""

import inspect
from typing import Any

import keras
from keras.src.utils import file_utils

from shardpoint.adapters.keras_objects import per_class

# By the name of a class. These attributes are no state: a resumed callback sets them up by itself.
_PLUMBING = {
    "Callback": ("model", "_model", "params", "validation_data"),
    "MonitorCallback": ("monitor_op", "min_delta"),  # the first use of monitor_op gives min_delta its sign
    "CSVLogger": ("writer", "csv_file", "append_header"),
    "ProgbarLogger": (
        "progbar",
        "target",
        "epochs",
        "verbose",
        "seen",
        "_called_in_fit",
        "_train_step",
        "_test_step",
        "_predict_step",
    ),
    "OrbaxCheckpoint": ("checkpointer", "_async_futures"),
    "ModelCheckpoint": ("_write_filepath", "_options"),
    "TensorBoard": (
        *("_writers", "_summary_module", "_prev_summary_state", "_called_in_fit", "_batch_start_time"),
        *("_is_tracing", "_profiler_started", "_batch_trace_context", "_log_write_dir", "_train_dir", "_val_dir"),
        *("_train_step", "_val_step", "_should_write_train_graph"),
    ),
}
_DESTINATIONS = {
    "ModelCheckpoint": "filepath",
    "CSVLogger": "filename",
    "TensorBoard": "log_dir",
    "OrbaxCheckpoint": "directory",
    "RemoteMonitor": "root",
    "ProgbarLogger": "verbose",
}
_PACKAGES = ("keras.", "tf_keras.")
WRITTEN = "the text of its file"  # stands among a CSVLogger's attributes


@per_class
def _stock_names(kind: type) -> tuple[str, ...]:
    """Gives the names of those of its classes that Keras or tf-keras ships."""
    return tuple(parent.__name__ for parent in kind.__mro__ if parent.__module__.startswith(_PACKAGES))


def is_a(thing: object, *names: str) -> bool:
    return not set(names).isdisjoint(_stock_names(type(thing)))


def is_state(callback: keras.callbacks.Callback, attribute: str) -> bool:
    """Where one of Keras's own writes is no state, or a checkpoint could have it write anywhere."""
    kind = type(callback)
    if any(attribute in _PLUMBING.get(name, ()) for name in _stock_names(kind)):
        return False
    not_saved = getattr(callback, "not_saved", ())
    listed = [attribute] if not_saved is True else [not_saved] if isinstance(not_saved, str) else not_saved or ()
    place = _DESTINATIONS.get(kind.__name__) if kind.__module__.startswith(_PACKAGES) else None
    return attribute not in (*listed, "not_saved", place)


def destination(callback: keras.callbacks.Callback) -> str | None:
    names = (name for name in _stock_names(type(callback)) if name in _DESTINATIONS)
    return next((f"{name} {getattr(callback, _DESTINATIONS[name])}" for name in names), None)


def overrides(callback: keras.callbacks.Callback, *hooks: str) -> bool:
    return any(not getattr(getattr(callback, hook), "_is_default", False) for hook in hooks)


def overrides_by_program(callback: keras.callbacks.Callback, *hooks: str) -> bool:
    """Leaves out the hooks that Keras ships, which touch no data."""
    return any(not str(getattr(getattr(callback, hook), "__module__", "")).startswith(_PACKAGES) for hook in hooks)


def attributes(callback: keras.callbacks.Callback) -> dict[str, object]:
    found = {name: value for name, value in vars(callback).items() if is_state(callback, name)}
    if is_a(callback, "CSVLogger") and callback.keys is not None and file_utils.exists(callback.filename):
        with file_utils.File(callback.filename, "rb") as file:
            found[WRITTEN] = file.read()
    return found


def write_again(logger: keras.callbacks.CSVLogger, written: bytes) -> None:
    """Gives a CSVLogger's file the epochs that it had at the save, no more and no fewer."""
    is_open = getattr(logger, "csv_file", None) is not None and not getattr(logger.csv_file, "closed", False)
    if is_open:
        logger.csv_file.close()
    if is_open or not file_utils.exists(logger.filename):  # a call that has ended may share it with a later one
        with file_utils.File(logger.filename, "wb") as file:
            file.write(written)
    if is_open:
        logger.csv_file, logger.append_header = file_utils.File(logger.filename, "a"), not written
        logger.writer = None  # which writes to the file that was closed


def list_of(callback: keras.callbacks.Callback) -> Any:
    """Gives the CallbackList that is calling a hook of this callback, if one is. Keras does not tell it."""
    frame = inspect.currentframe()
    while frame:
        caller: Any = frame.f_locals.get("self")
        if is_a(caller, "CallbackList") and any(one is callback for one in caller.callbacks):
            return caller
        frame = frame.f_back
    return None


def move_last(callback: keras.callbacks.Callback, listed: Any) -> list[keras.callbacks.Callback]:
    """Has a callback run after the others, which it gives, and between two steps and not on a thread beside them."""
    others = [one for one in listed.callbacks if one is not callback]
    listed.callbacks = [*others, callback]  # a new list, as Keras is going through the old one
    listed._async_train = False
    return others
