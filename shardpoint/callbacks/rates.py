"""Letting an edited learning rate win over the stored one. One that a callback has lowered is no edit."""

import logging
from collections.abc import Mapping

import keras
import numpy as np
import tensorflow as tf

from shardpoint.adapters import keras_objects, private
from shardpoint.adapters.handles import assign, read_replica
from shardpoint.objects.resources import Variable
from shardpoint.objects.walk import ObjectGraph

logger = logging.getLogger("shardpoint")

Rates = dict[str, float]  # by the path of each optimizer


def _rate_nodes(live: ObjectGraph) -> dict[str, int]:
    return {
        live.paths[number]: rate
        for number, node in enumerate(live.graph.nodes)
        if (node.is_optimizer or keras_objects.is_tf_keras(type(live.objects[number]), "OptimizerV2"))
        and not isinstance(live.objects[number], keras.optimizers.LossScaleOptimizer)
        and isinstance(
            live.resources.get(rate := node.children.get("_learning_rate", node.children.get("learning_rate", -1))),
            Variable,
        )
    }


def learning_rates(live: ObjectGraph, restored_too: bool = True) -> Rates:
    variables = live.variables()
    return {
        name: float(read_replica(variables[rate].parts[0].replicas[0]))
        for name, rate in _rate_nodes(live).items()
        if restored_too or private.restored_at(live.objects[rate]) < 0
    }


def set_rates(live: ObjectGraph, rates: Rates) -> None:
    for name, node in _rate_nodes(live).items():
        if name in rates:
            variable = live.variables()[node]
            assign(variable.parts[0].replicas, tf.constant(rates[name], variable.dtype))


def edited(given: Rates, began_with: Mapping[str, float]) -> Rates:
    return {name: rate for name, rate in given.items() if rate != began_with.get(name, rate)}


def apply_edits(live: ObjectGraph, given: Rates, began_with: Mapping[str, float]) -> Rates:
    """Takes the rates that the program gives now, and those that it gave at the save. It gives the edits."""
    restored, edits = learning_rates(live), edited(given, began_with)
    set_rates(live, edits)
    for name, rate in edited(given, restored).items():
        if name in edits:
            logger.info("The learning rate of %s was edited, so %g replaces the stored %g", name, rate, restored[name])
        elif name not in began_with:
            logger.warning(
                "the checkpoint does not say which learning rate %s began with, so the stored %g is used, and not the "
                "program's %g. An edit wins from the next save on", name, restored[name], rate,
            )  # fmt: skip
    return edits


def is_among(value: object, rates: Rates) -> bool:
    """Tells whether an attribute of a callback is a copy of one of these rates."""
    is_number = isinstance(value, float | np.floating | np.ndarray | tf.Tensor) and np.shape(value) == ()
    return is_number and any(np.asarray(value) == np.asarray(rate, np.float32) for rate in rates.values())
