"""Advice on the errors that a script meets on its way to becoming a training function."""

import re

_HINTS = {
    r"Mixing different tf\.distribute\.Strategy|was not created in the distribution strategy": (
        "Make the model and the optimizer, and compile, inside `with run.strategy.scope():`"
    ),
    r"Attempt to convert a value \(PerReplica": "Keras's own model.fit fails on several workers. Use run.fit",
}


def with_hint(traceback: str) -> str:
    return "\n".join([traceback, *(hint for sign, hint in _HINTS.items() if re.search(sign, traceback))])
