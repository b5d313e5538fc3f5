"""Tracing as TensorFlow does for devices that are not here: XLA on several GPUs, and TPUs."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import tensorflow as tf
from tensorflow.python.distribute import collective_all_reduce_strategy, mirrored_run
from tensorflow.python.eager.polymorphic_function import atomic_function


def replacing(owner, name, wrap):
    return mock.patch.object(owner, name, wrap(getattr(owner, name)))


@contextlib.contextmanager
def xla_on_gpus():
    """A function with jit_compile is traced without merge_call. Its graph then runs uncompiled, on the CPUs."""

    def uncompiled(stock):
        def make(name, graph, attrs, *args, **kwargs):
            return stock(name, graph, {k: v for k, v in attrs.items() if k != "_XlaMustCompile"}, *args, **kwargs)

        return make

    with (
        replacing(collective_all_reduce_strategy, "_is_gpu_device", lambda _: lambda device: True),
        replacing(mirrored_run, "_is_gpu_device", lambda _: lambda device: True),
        replacing(atomic_function, "from_func_graph", uncompiled),
    ):
        yield


class Resolver(tf.distribute.cluster_resolver.SimpleClusterResolver):
    def __init__(self, cores):
        super().__init__(tf.train.ClusterSpec({}))
        self._cores = cores

    def get_tpu_system_metadata(self):
        names = (f"/job:localhost/replica:0/task:0/device:TPU:{core}" for core in range(self._cores))
        devices = [SimpleNamespace(name=name) for name in names]
        return SimpleNamespace(devices=devices, num_cores=self._cores, num_hosts=1, num_of_cores_per_host=self._cores)


@contextlib.contextmanager
def tpus(cores):
    """Gives a real TPUStrategy, and the graphs that it replicates. Those are not run, and give ones instead."""
    graphs = []

    def skipping(stock):
        def call(function, *args):
            if not any(
                op.type == "TPUReplicateMetadata" for graph in _graphs(function) for op in graph.get_operations()
            ):
                return stock(function, *args)
            graphs.append(function.graph)
            return [tf.ones([n or 1 for n in one.shape], one.dtype) for one in function.graph.outputs]

        return call

    strategy = tf.distribute.TPUStrategy(Resolver(cores))
    strategy._enable_packed_variable_in_eager_mode = False
    with replacing(atomic_function.AtomicFunction, "call_flat", skipping):
        yield strategy, graphs


def _graphs(function):
    return [function.graph, *(graph for child in function.children for graph in _graphs(child))]
