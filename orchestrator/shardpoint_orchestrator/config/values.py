"""Python values as the items of a config, for `shardpoint.launch`."""

import os
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import numpy as np

from shardpoint.errors import UsageError
from shardpoint_orchestrator.config.yaml_tree import Item


def item_of(value: Any, origin: str, key: str = "") -> Item:
    """NumPy's numbers and arrays count as Python's, since tuners draw them."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, Mapping):
        children = {str(name): item_of(one, origin, f"{key}.{name}".lstrip(".")) for name, one in value.items()}
        return Item(children, origin)
    if isinstance(value, list | tuple):
        return Item([item_of(one, origin, key) for one in value], origin)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif isinstance(value, timedelta):
        value = f"{value.total_seconds():f}s"
    if value is not None and type(value) not in (bool, int, float, str):
        raise UsageError(f"{origin}: {key}: a {type(value).__name__} cannot stand in a config")
    return Item(value, origin, str(value))
