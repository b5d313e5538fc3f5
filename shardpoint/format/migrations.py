"""Turning what earlier releases stored into today's form, as it is read. No other module knows the old forms."""

import io
import json
import re
from typing import Any

import numpy as np

from shardpoint.format.manifest import Manifest, digests
from shardpoint.format.names import without_credentials

_DETAIL = re.compile(r" \(((?:[^()]|\([^()]*\))*)\)$")


def manifest(stored: Manifest) -> Manifest:
    """An old manifest has its params and URLs as they were written, and a key's detail only at the end of its name."""
    progress = stored.progress
    changes: dict[str, object] = {"params": {}, "param_digests": progress.param_digests or digests(progress.params)}
    changes["files"] = progress.files and without_credentials(progress.files)
    stored = stored.model_copy(update={"progress": progress.model_copy(update=changes)})
    if stored.details is not None:
        return stored
    details = {key: found[1] for key, name in stored.names.items() if (found := _DETAIL.search(name))}
    return stored.model_copy(update={"details": details})


def callback_state(values: bytes, arrays: bytes) -> tuple[list[Any], bytes]:
    """Gives the entries and the small arrays that shardpoint/callbacks/state.py describes.

    An old entry has one size in place of `places`. The oldest form is a JSON object of plain values by callback and
    attribute, beside an .npz file of their lists of arrays.
    """
    stored = json.loads(values)
    if isinstance(stored, list):
        return [[*entry, [[0, places]] if isinstance(places, int) else places] for *entry, places in stored], arrays
    listed: dict[tuple[str, str], list[Any]] = {}
    with np.load(io.BytesIO(arrays), allow_pickle=False) as file:
        for key in file.files:
            callback, attribute, _ = key.split("/")
            listed.setdefault((callback, attribute), []).append(file[key])
    entries = [[callback, name, _tree(value), []] for callback, own in stored.items() for name, value in own.items()]
    entries += [[*key, _tree(own), [[0, array.nbytes] for array in own]] for key, own in listed.items()]
    return entries, b"".join(array.tobytes() for own in listed.values() for array in own)


def _tree(value: object) -> object:
    if isinstance(value, np.ndarray):
        return ["array", False, [value.dtype.str, value.shape, 0]]
    if isinstance(value, dict):
        return ["dict", False, list(value), list(map(_tree, value.values())), "dict", None]
    return ["list", False, list(map(_tree, value))] if isinstance(value, list) else value
