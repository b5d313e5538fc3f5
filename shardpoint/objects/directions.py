"""Whether more or less of a Keras metric is better, which each of Keras's own knows."""

import re

import keras

from shardpoint.adapters import keras_steps
from shardpoint.errors import UsageError
from shardpoint.format.manifest import Mode
from shardpoint.plan.modes import known_mode


def mode_of(logged: str, model: keras.Model | None, setting: str) -> Mode:
    """Gives the direction of what is logged under a name, or raises an error that asks for `setting`."""
    outputs = "|".join(map(re.escape, getattr(model, "output_names", None) or ()))
    found = re.fullmatch(rf"(?:val_)?(?:(?:{outputs})_)?(?:weighted_)?(.*)", logged, re.DOTALL)
    assert found is not None
    metrics = [] if model is None else keras_steps.all_metrics(model)
    for name in (logged, logged.removeprefix("val_"), found[1], re.sub(r"_\d+$", "", found[1])):
        modes = {keras_steps.direction(metric) for metric in metrics if metric.name == name}
        if len(modes) == 1 and (mode := modes.pop()):
            return mode
    if mode := known_mode(found[1]):
        return mode
    raise UsageError(
        f"it is not known whether a higher or a lower {logged} is better, as it is no loss and no metric of Keras's "
        f"with a direction. Set {setting} to min or max"
    )
