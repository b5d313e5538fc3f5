"""Warnings, at the start of a run that may be resized, of what would make the first resize fail."""

import logging

import tensorflow as tf

from shardpoint.format.graph import ATTRIBUTES
from shardpoint.objects.resources import Hooked, Variable
from shardpoint.objects.walk import ObjectGraph
from shardpoint.plan.rules import resolve
from shardpoint.protocol.config import Config, resize_warning

logger = logging.getLogger("shardpoint")


def _bound_to_workers(live: ObjectGraph, config: Config) -> dict[int, bool]:
    """Gives the nodes that a resize refuses if they differ by worker, each with whether it refuses them even if not."""
    if not config.workers.may_resize:
        return {}
    afresh = live.graph.below(node for path in config.recovery.afresh_on_resize for node in resolve(live.graph, path))
    owners = {
        node: resource.trackable if isinstance(resource, Hooked) else None
        for node, resource in live.resources.items()
        if node not in afresh and not isinstance(resource, Variable) and not getattr(resource, "is_portable", False)
    }
    return {node: isinstance(one, tf.data.Iterator) for node, one in owners.items()}


def refused_if_differing(live: ObjectGraph, config: Config) -> dict[str, str]:
    """Names, by the start of their keys. Only the coordinator can see whether they differ."""
    bound = _bound_to_workers(live, config)
    return {live.key_paths[node] + ATTRIBUTES: live.label(node) for node, is_refused in bound.items() if not is_refused}


def warn_of_iterators(live: ObjectGraph, config: Config) -> None:
    for node, is_refused in _bound_to_workers(live, config).items():
        if is_refused:
            logger.warning("%s", resize_warning(f"{live.label(node)} is each worker's own", live.label(node)))


def warn_of_small_batch(batch_size: int, devices: int, config: Config) -> None:
    most = config.workers.count.max * devices
    if config.workers.may_resize and batch_size < most:
        logger.warning(
            "a batch of %d is too small for %d replicas, so the run will fail when it grows to that. Lower "
            "workers.count.max to %d, or raise batch_size",
            batch_size, most, batch_size // devices,
        )  # fmt: skip
