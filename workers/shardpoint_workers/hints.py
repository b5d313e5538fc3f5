"""Advice on the errors that a script meets on its way to becoming a training function."""

import re

_HINTS = {
    r"Mixing different tf\.distribute\.Strategy|was not created in the distribution strategy": (
        "Make the model and the optimizer, and compile, inside `with run.strategy.scope():`"
    ),
    r"Attempt to convert a value \(PerReplica": "Keras's own model.fit fails on several workers. Use run.fit",
    r"all-reduce does not support datatype": "On a GPU, cast int32 to int64 and bfloat16 to float32 before you reduce",
}


def with_hint(traceback: str) -> str:
    return "\n".join([traceback, *(hint for sign, hint in _HINTS.items() if re.search(sign, traceback))])
