"""Looking for the training function without running any of its module, which would import TensorFlow."""

import ast
import contextlib
import importlib.util
import symtable
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path

from shardpoint.errors import suggestion


def doubt_about(reference: str, folder: Path) -> str | None:
    """Says why `module:function` seems not to exist. Only workers can be sure, as they may have other packages."""
    module, _, name = reference.partition(":")
    spec = _find(module, folder)
    if spec is None:
        return f"there is no module {module} in {folder} or among the packages that are installed here"
    if not isinstance(spec.loader, SourceFileLoader):
        is_folder = spec.origin is None
        return f"{module} is a folder with no __init__.py, so it has no function {name}" if is_folder else None
    try:
        tree = ast.parse(Path(spec.loader.path).read_bytes(), spec.loader.path)
        symbols = symtable.symtable(ast.unparse(tree), spec.loader.path, "exec").get_symbols()
    except (OSError, SyntaxError, ValueError) as error:
        return f"{spec.origin} cannot be imported: {error}"
    names = {symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()}
    imports_all = any(isinstance(node, ast.alias) and node.name == "*" for node in ast.walk(tree))
    if names & {name, "__getattr__"} or imports_all:
        return None
    functions = (node.name for node in tree.body if isinstance(node, ast.FunctionDef))
    return f"{spec.origin} has no function {name}. {suggestion(name, functions)}"


def _find(module: str, folder: Path) -> ModuleSpec | None:
    """Finds a module part by part, since importlib would import the packages on the way."""
    first, *rest = module.split(".")
    sys.path.insert(0, str(folder))
    try:
        spec = None
        with contextlib.suppress(ValueError):  # for __main__
            spec = importlib.util.find_spec(first)
        for part in rest:
            within = list(spec.submodule_search_locations or ()) if spec else []
            spec = PathFinder.find_spec(part, within)
        return spec
    finally:
        sys.path.remove(str(folder))
