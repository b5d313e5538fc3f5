"""Finding the user's training function, and checking the config's params against it."""

import contextlib
import importlib
import inspect
import linecache
import os
import pickle
import sys
import types
import typing
from collections.abc import Callable, Collection
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from shardpoint.errors import ConfigKeyError, suggestion

_SIMPLE = {int, float, bool, str, type(None)}


def load_function(reference: str, folder: str) -> Callable[..., Any]:
    module_name, _, name = reference.partition(":")
    if sys.path[0] != folder:
        sys.path.insert(0, folder)
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise ConfigKeyError.at(
            ("train",),
            f"there is no module {module_name} in {folder} or among the installed packages. If this node does "
            "not share that folder, use `shardpoint submit`",
        ) from None
    function = getattr(module, name, None)
    if not callable(function):
        functions = (key for key, value in vars(module).items() if inspect.isfunction(value))
        raise ConfigKeyError.at(("train",), f"{module.__file__} has no function {name}. {suggestion(name, functions)}")
    return function  # type: ignore[no-any-return]


def unpickled(data: bytes, folder: str, files: Collection[str]) -> Callable[..., Any]:
    """Gives a function that `launch` has sent by value. Those of the `files` that are on no disk are cells."""
    sys.path.insert(0, folder)
    for path in (path for path in files if not os.path.exists(path)):  # AutoGraph reads a function's source.
        linecache.updatecache(name if (name := os.path.basename(path)).startswith("<") else path)
    return pickle.loads(data)  # type: ignore[no-any-return]


def bind_params(function: Callable[..., Any], params: dict[str, object]) -> dict[str, object]:
    """Gives the params as the function wants them: "100" or 1e2 for an int is 100."""
    parameters = list(inspect.signature(function).parameters.values())
    if not parameters:
        raise ConfigKeyError.at(("train",), "the function must take the run as its first argument")
    named = {p.name: p for p in parameters[1:] if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    for name in params:
        if name not in named and not takes_any:
            raise ConfigKeyError.at(
                ("params", name), f"the training function does not take it. {suggestion(name, named)}"
            )
    for name, parameter in named.items():
        if name not in params and parameter.default is parameter.empty:
            raise ConfigKeyError.at(("params",), f"the training function needs {name}")
    hints: dict[str, Any] = {}
    with contextlib.suppress(NameError, TypeError):
        hints = typing.get_type_hints(function)
    return {name: _converted(name, value, hints.get(name), named.get(name)) for name, value in params.items()}


def _converted(name: str, value: object, hint: object, parameter: inspect.Parameter | None) -> object:
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    is_declared = hint is not None and set(typing.get_args(hint) if is_union else [hint]) <= _SIMPLE
    kind: Any = hint if is_declared else type(parameter.default) if hint is None and parameter else None
    if value is None or not (is_declared or kind in (int, float, bool)):
        return value
    try:
        return TypeAdapter(kind, config=ConfigDict(coerce_numbers_to_str=True)).validate_python(value)
    except ValidationError as error:
        if is_declared:
            raise ConfigKeyError.at(("params", name), error.errors()[0]["msg"]) from None
        return value  # a default only hints at the type
