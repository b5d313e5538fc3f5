import ast
import inspect
import re
from pathlib import Path

from shardpoint_orchestrator.machine import state


def writers():
    """Gives each part of the state that a function of the machine assigns, with that function's file."""
    for path in Path(state.__file__).parent.rglob("*.py"):
        for function in ast.parse(path.read_text()).body:
            for node in () if getattr(function, "name", "") in ("step", "begin_attempt") else ast.walk(function):
                if isinstance(getattr(node, "ctx", None), ast.Store) and ast.unparse(node).startswith("turn."):
                    yield node.attr, path.name


def test_each_part_of_the_state_is_written_by_the_one_module_that_its_comment_names():
    assert set(writers()) == set(re.findall(r"^    (\w+): .*# (\w+\.py)$", inspect.getsource(state.State), re.M))
