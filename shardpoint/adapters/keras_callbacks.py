"""What is particular to the callbacks that Keras ships."""

import inspect

import keras
from keras.src.callbacks.monitor_callback import MonitorCallback
from keras.src.utils import file_utils

_stock = keras.callbacks

# Attributes that are no state: a resumed callback sets them up by itself.
_PLUMBING = {
    _stock.Callback: ("_model", "params", "validation_data"),
    MonitorCallback: ("monitor_op", "min_delta"),  # the first use of monitor_op gives min_delta its sign
    _stock.CSVLogger: ("writer", "csv_file", "append_header"),
    _stock.ProgbarLogger: ("progbar", "target", "epochs", "verbose", "seen", "_called_in_fit"),
    _stock.OrbaxCheckpoint: ("checkpointer", "_async_futures"),
    _stock.TensorBoard: (
        *("_writers", "_summary_module", "_prev_summary_state", "_called_in_fit", "_batch_start_time"),
        *("_is_tracing", "_profiler_started", "_batch_trace_context", "_log_write_dir", "_train_dir", "_val_dir"),
    ),
}
_DESTINATIONS = {
    _stock.ModelCheckpoint: "filepath",
    _stock.CSVLogger: "filename",
    _stock.TensorBoard: "log_dir",
    _stock.OrbaxCheckpoint: "directory",
    _stock.RemoteMonitor: "root",
    _stock.ProgbarLogger: "verbose",
}
WRITTEN = "the text of its file"  # stands among a CSVLogger's attributes


def is_state(callback: keras.callbacks.Callback, attribute: str) -> bool:
    """Where one of Keras's own writes is no state, or a checkpoint could have it write anywhere."""
    if any(attribute in names for kind, names in _PLUMBING.items() if isinstance(callback, kind)):
        return False
    not_saved = getattr(callback, "not_saved", ())
    listed = [attribute] if not_saved is True else [not_saved] if isinstance(not_saved, str) else not_saved or ()
    return attribute not in (*listed, "not_saved", _DESTINATIONS.get(type(callback)))


def destination(callback: keras.callbacks.Callback) -> str | None:
    found = (
        f"{kind.__name__} {getattr(callback, n)}" for kind, n in _DESTINATIONS.items() if isinstance(callback, kind)
    )
    return next(found, None)


def overrides(callback: keras.callbacks.Callback, *hooks: str) -> bool:
    return any(not getattr(getattr(callback, hook), "_is_default", False) for hook in hooks)


def overrides_by_program(callback: keras.callbacks.Callback, *hooks: str) -> bool:
    """Leaves out the hooks that Keras ships, which touch no data."""
    return any(not str(getattr(getattr(callback, hook), "__module__", "")).startswith("keras.") for hook in hooks)


def attributes(callback: keras.callbacks.Callback) -> dict[str, object]:
    found = {name: value for name, value in vars(callback).items() if is_state(callback, name)}
    if isinstance(callback, _stock.CSVLogger) and callback.keys is not None and file_utils.exists(callback.filename):
        with file_utils.File(callback.filename, "rb") as file:
            found[WRITTEN] = file.read()
    return found


def write_again(logger: keras.callbacks.CSVLogger, written: bytes) -> None:
    """Gives a CSVLogger's file the epochs that it had at the save, no more and no fewer."""
    is_open = logger.csv_file is not None and not logger.csv_file.closed
    if is_open:
        logger.csv_file.close()
    if is_open or not file_utils.exists(logger.filename):  # a call that has ended may share it with a later one
        with file_utils.File(logger.filename, "wb") as file:
            file.write(written)
    if is_open:
        logger.csv_file, logger.append_header = file_utils.File(logger.filename, "a"), not written
        logger.writer = None  # which writes to the file that was closed


def move_last(callback: keras.callbacks.Callback) -> list[keras.callbacks.Callback]:
    """Has a callback run after the others of its call of `fit`, and gives those. Call it from `set_model`.

    Keras does not tell a callback of the others.
    """
    frame = inspect.currentframe()
    while frame:
        caller = frame.f_locals.get("self")
        if isinstance(caller, _stock.CallbackList) and any(one is callback for one in caller.callbacks):
            others = [one for one in caller.callbacks if one is not callback]
            caller.callbacks = [*others, callback]  # a new list, as Keras is going through the old one
            return others
        frame = frame.f_back
    return []
