"""The one place where the strategy is chosen."""

import json
import os
from typing import Any

import tensorflow as tf

from shardpoint.adapters import private
from shardpoint.errors import UsageError
from shardpoint_workers.messages import Assignment


def visible_devices(assignment: Assignment) -> dict[str, str]:
    """The environment that shows TensorFlow this worker's accelerators, and no others."""
    environment = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, assignment.accelerators.get("GPU", [])))}
    if assignment.devices.tpus:
        environment["TPU_VISIBLE_CHIPS"] = ",".join(map(str, assignment.accelerators.get("TPU", [])))
    return environment


def make_strategy(assignment: Assignment) -> Any:
    """Must come before TensorFlow's first op in this process."""
    devices = assignment.devices
    os.environ.update(visible_devices(assignment))
    os.environ.pop("TF_CONFIG", None)
    if devices.threads:
        tf.config.threading.set_intra_op_parallelism_threads(devices.threads)
    if devices.tpus:
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu="local")
        tf.config.experimental_connect_to_cluster(resolver)
        tf.tpu.experimental.initialize_tpu_system(resolver)
        return tf.distribute.TPUStrategy(resolver)
    if len(assignment.addresses) > 1:
        task = {"type": "worker", "index": assignment.rank}
        os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": assignment.addresses}, "task": task})
    found = len(tf.config.list_physical_devices("GPU"))
    if found != devices.gpus:
        raise UsageError(
            f"Ray gave this worker {devices.gpus} GPUs, and TensorFlow can use {found}. Install tensorflow[and-cuda] "
            "on every node, and check the driver"
        )
    kinds = tf.distribute.experimental.CommunicationImplementation
    options = tf.distribute.experimental.CommunicationOptions(implementation=kinds.NCCL if devices.gpus else kinds.RING)
    if devices.cpu_devices > 1:
        logical = [tf.config.LogicalDeviceConfiguration()] * devices.cpu_devices
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], logical)

    with private.cpu_replicas(devices.cpu_devices):
        return tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)
