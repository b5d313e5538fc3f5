"""Noticing that a program's learning rate has been edited, which a restore would undo."""

import logging

import keras

from shardpoint.adapters import private
from shardpoint.adapters.handles import read_replica
from shardpoint.objects.walk import ObjectGraph

logger = logging.getLogger("shardpoint")

Rates = dict[str, float]  # by the path of each optimizer


def learning_rates(live: ObjectGraph, restored_too: bool = True) -> Rates:
    variables = live.variables()
    return {
        live.paths[number]: float(read_replica(variables[rate].parts[0].replicas[0]))
        for number, node in enumerate(live.graph.nodes)
        if node.is_optimizer
        and not isinstance(live.objects[number], keras.optimizers.LossScaleOptimizer)
        and (rate := node.children.get("_learning_rate", -1)) in variables
        and (restored_too or private.restored_at(live.objects[rate]) < 0)
    }


def warn_of_edits(given: Rates, began_with: Rates, restored: Rates, advice: str) -> None:
    """A stored rate that a callback has lowered is no edit: the program still gives what the run began with."""
    for name, rate in given.items():
        if rate not in (began_with.get(name), restored.get(name, rate)):
            logger.warning(
                "the stored learning rate of %s, %g, wins over the program's %g. To use the program's, assign it %s",
                name, restored[name], rate, advice,
            )  # fmt: skip
