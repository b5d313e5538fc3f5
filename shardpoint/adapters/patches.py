"""The one table of all that Shardpoint replaces in TensorFlow and Keras, and the one way of replacing it."""

import contextlib
import enum
import functools
import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf
from keras.src.layers.preprocessing.index_lookup import IndexLookup
from keras.src.losses import loss as losses
from keras.src.random import seed_generator
from tensorflow.python.distribute import values
from tensorflow.python.distribute.collective_all_reduce_strategy import CollectiveAllReduceExtended as Extended
from tensorflow.python.distribute.cross_device_utils import CollectiveKeys, CollectiveReplicaLauncher
from tensorflow.python.eager.context import Context
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction
from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function as Traceable
from tensorflow.python.framework import random_seed
from tensorflow.python.ops import gen_dataset_ops, gen_experimental_dataset_ops, gen_math_ops, gen_nn_ops, script_ops
from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable, ResourceVariable
from tensorflow.python.trackable.base import Trackable

Function = Callable[..., Any]
Wrap = Callable[[Any], object]  # from what stands there to its replacement
Scope = contextlib.AbstractContextManager[None]

_Layer, _Optimizer = keras.layers.Layer, keras.optimizers.Optimizer
_lock = threading.RLock()
# By the id of an object and a name: what it had, whether that was its own, and the wraps that are in force.
_in_force: dict[tuple[int, str], tuple[object, bool, list[Wrap]]] = {}


def require(owner: object, name: str) -> None:
    """Raises if a release has dropped or renamed something, as its replacement would silently never be used."""
    makers = (getattr(vars(kind).get("__init__"), "__code__", None) for kind in getattr(owner, "__mro__", ()))
    if not (hasattr(owner, name) or any(code and name in code.co_names for code in makers)):
        raise AttributeError(f"{owner!r} has no {name}, which Shardpoint replaces. Install the versions that it names")


def _stages_in(module: object) -> str:
    return " ".join(name for name in vars(module) if re.fullmatch(r"[a-z].*_dataset(_v\d)?", name))


class Patch(enum.Enum):
    """Each entry has an owner, the names that are replaced in it, the file of tests/ that tests that, and a reason."""

    # fmt: off
    # Starting a worker.
    SET_UP = (Context, "ensure_initialized _initialize_physical_devices", "workers/test_ahead",
              "A standby must pause its import before TensorFlow starts without a strategy.")
    THREADS = (Context, "intra_op_parallelism_threads inter_op_parallelism_threads", "workers/test_ahead",
               "It must also pause before the module sets these.")
    ENVIRONMENT = (type(os.environ), "__getitem__", "workers/test_ahead",
                   "It must also pause before the program reads TF_CONFIG, which tells it its rank.")
    LOCAL_DEVICES = (Extended, "_initialize_local_devices", "adapters/test_private",
                     "The strategy would use one of a worker's CPU devices.")
    COORDINATION = (Context, "configure_coordination_service", "end_to_end/test_in_place",
                    "That service ties a process to its first peers.")
    HEALTH = (Extended, "_enable_check_health", "end_to_end/test_in_place", "So does that check.")
    FIRST_VALUE = (Extended, "_get_variable_creator_initial_value", "end_to_end/test_accelerators",
                   "Worker 0's first value is not always wanted, and one in bfloat16 cannot be sent.")
    GATHER = (CollectiveReplicaLauncher, "_all_gather", "end_to_end/test_many_workers",
              "TensorFlow gathers in the order of its ring, and not of the replicas. It crashes on no rows.")
    TPU_RUN = (tf.distribute.TPUStrategy, "run", "adapters/test_tpu",
               "It names an op after the calling function, which fails for a lambda.")
    GLOBAL_SEEDS = (seed_generator, "global_seed_generator", "loop/test_seeds",
                    "Each thread would make its own generator, with the same numbers on every worker.")
    # Going on with other peers.
    KEY = (CollectiveKeys, "get_instance_key", "end_to_end/test_in_place",
           "A late message of the group before must match no collective.")
    COLLECTIVE = (CollectiveReplicaLauncher, "_next_instance_key", "end_to_end/test_in_place",
                  "A newcomer cannot take part in a collective that the survivors have passed.")
    FIRST_TRACE = (Traceable, "_initialize", "end_to_end/test_in_place", "A trace has the group's size, and seeds.")
    MAKE_VARIABLE = (Extended, "_create_variable", "threaded/test_in_place",
                     "A newcomer must have the same variables as the survivors.")
    REPLICAS = (tf.distribute.Strategy, "num_replicas_in_sync", "threaded/test_in_place",
                "A program that has read it cannot go on with another number of workers.")
    DISTRIBUTE = (Extended, "_call_for_each_replica _experimental_distribute_dataset "
                  "_distribute_datasets_from_function _experimental_distribute_values_from_function",
                  "threaded/test_in_place", "These also tell it its rank.")
    # tf.data.
    STAGES = (gen_dataset_ops, f"{_stages_in(gen_dataset_ops)} make_iterator", "data/test_draws",
              "A stage's random draws must follow from its elements' places, and its seeds be those of worker 0.")
    MORE_STAGES = (gen_experimental_dataset_ops, _stages_in(gen_experimental_dataset_ops), "data/test_draws",
                   "The same holds for these.")
    OP_SEED = (random_seed, "get_seed", "data/test_draws", "An op does not show whether the program gave it its seed.")
    # Saving, restoring and exporting.
    PYTHON_OP = (script_ops.FuncRegistry, "__call__", "saving/test_unchanged",
                 "tf.numpy_function can write to memory that a snapshot is still copying.")
    INITIALIZE = (keras.Variable, "_initialize_with_initializer", "loop/test_postponed",
                  "A resume skips large first values, and replicas cannot make a variable inside a trace.")
    VALUE = (keras.Variable, "_value", "loop/test_postponed",
             "A first value that was skipped must be drawn before anything uses the variable.")
    PICKLE = (keras.Variable, "__reduce_ex__", "loop/test_postponed",
              "It must also be drawn before the variable is copied.")
    VARIABLE_MADE = (keras.Variable, "_deferred_initialize", "restoring/test_keras",
                     "A variable of a symbolic build can be restored only once it has memory.")
    LAYER_BUILT = (_Layer, "_post_build", "restoring/test_keras",
                   "A layer's weights can be restored only once it has made them.")
    LAYER_CALL = (_Layer, "call", "restoring/test_keras",
                  "Keras swallows the errors of a symbolic build, and so those of a restore that it sets off.")
    BUILD = (_Optimizer, "build", "restoring/test_keras",
             "The same holds for slots. An optimizer must also be able to update a sharded variable's part.")
    TF_KERAS_BUILD = (None, "_build", "restoring/test_keras",
                      "The same holds for what tf-keras builds with this method.")
    LOOK_UP = (IndexLookup, "call", "restoring/test_right_or_refused",
               "Data that a layer has converted would not fit the vocabulary that a resume gives it.")
    DISCRETIZE = (keras.layers.Discretization, "call", "restoring/test_right_or_refused", "The same holds for bins.")
    EXPORTED_CHILDREN = (Trackable, "_trackable_children", "saving/test_saved_model",
                         "A SavedModel would have the optimizer, and lack what Keras 3 hides.")
    EXPORTED_VARIABLE = (keras.Variable, "_export_to_saved_model_graph", "saving/test_saved_model",
                         "Keras would store a second variable, and leave a server's own unrestored.")
    # Knowing what a step has written.
    VARIABLE_WRITE = (BaseResourceVariable, "assign assign_add assign_sub scatter_add scatter_sub scatter_mul "
                      "scatter_div scatter_min scatter_max scatter_update batch_scatter_update scatter_nd_add "
                      "scatter_nd_sub scatter_nd_min scatter_nd_max scatter_nd_update _strided_slice_assign",
                      "loop/test_writes", "A variable that a step writes must be one that the run saves.")
    PLAIN_WRITE = (ResourceVariable, "assign assign_add assign_sub", "loop/test_writes", "It has its own of these.")
    DRAW = (tf.random.Generator, "skip", "loop/test_writes", "A generator writes its state with an op of its own.")
    FUNCTION_CALL = (ConcreteFunction, "_call_flat", "loop/test_writes", "A traced function writes without Python.")
    # Keras's own methods, on one worker alone.
    MODEL_METHODS = (keras.Model, "evaluate predict test_on_batch predict_on_batch save save_weights export",
                     "fit/test_against_keras", "They fail on several workers, or wait for the others.")
    SYMBOLIC_BUILD = (keras.Model, "_maybe_symbolic_build", "fit/test_against_keras",
                      "What those methods build must still be made in the strategy's scope.")
    LOAD_WEIGHTS = (keras.Model, "load_weights", "end_to_end/test_whole_tables",
                    "A file has the whole of a sharded variable, and a worker has a part.")
    GET_WEIGHTS = (_Layer, "get_weights", "end_to_end/test_whole_tables", "It must give the whole.")
    SET_WEIGHTS = (_Layer, "set_weights", "end_to_end/test_whole_tables", "It must take the whole.")
    DIRECT_WRITE = (Extended, "_update", "end_to_end/test_whole_tables",
                    "A worker must not hand another a part that it has assigned since.")
    # An update by the gradient of the whole batch.
    GRADIENT_SUM = (_Optimizer, "_all_reduce_sum_gradients", "adapters/test_keras_methods",
                    "Keras sums over the replicas only after it has clipped, and checked the loss scale.")
    BACKEND_APPLY = (_Optimizer, "_backend_apply_gradients", "test_run",
                     "Keras branches inside the replicas, where a branch may not call across them.")
    AGGREGATION = (values, "apply_aggregation_replica_context", "updates/test_xla_on_gpus",
                   "Assigning a variable takes a merge_call, which XLA refuses.")
    DENSIFY = (gen_math_ops, "unsorted_segment_sum", "objects/test_on_accelerators",
               "A GPU adds repeated rows in no fixed order, so replicas would differ.")
    SCATTER = (_Optimizer, "assign_add assign_sub", "objects/test_on_accelerators", "The same holds when it scatters.")
    TF_KERAS_MERGE = (None, "_deduplicate_sparse_grad", "objects/test_on_accelerators", "It holds for tf-keras too.")
    LEGACY_MERGE = (None, "_resource_apply_sparse_duplicate_indices", "objects/test_on_accelerators",
                    "It also holds for the legacy optimizers of tf-keras.")
    CHECK_FINITE = (keras.optimizers.LossScaleOptimizer, "check_finite", "end_to_end/test_sharding",
                    "It must see every row, and the boxes of all workers.")
    # Sharded optimizers.
    ADD_VARIABLE = (_Optimizer, "add_variable", "updates/test_sharding",
                    "A slot has the shape of a box, and needs no first value from worker 0.")
    ADD_SLOT = (_Optimizer, "add_variable_from_reference", "updates/test_sharding", "A slot must know its box.")
    CLIP = (_Optimizer, "_clip_gradients", "end_to_end/test_sharding",
            "A norm is of the whole gradient, and a sparse one need not become dense.")
    UPDATE_ONE = (_Optimizer, "update_step", "end_to_end/test_sharding",
                  "A worker updates only its box of a weight, and only the gradient's rows of a table.")
    UPDATE_ALL = (_Optimizer, "_backend_update_step", "end_to_end/test_sharding", "The boxes are then gathered.")
    AVERAGE = (_Optimizer, "_update_model_variables_moving_average", "end_to_end/test_sharding",
               "The moving average is of a box too.")
    OVERWRITE = (_Optimizer, "_overwrite_model_variables_with_average_value", "end_to_end/test_sharding",
                 "Its boxes must be gathered before it replaces the weights.")
    SAVE_SLOTS = (_Optimizer, "save_own_variables", "end_to_end/test_sharding", "Keras would take a box for a slot.")
    # A step of run.fit.
    APPLY = (_Optimizer, "apply", "fit/test_against_keras", "The replicas must sum their terms of each gradient first.")
    OPTIMIZER_STRATEGY = (keras.optimizers.Optimizer, "_distribution_strategy", "fit/test_methods",
                          "In a step that is traced for the whole batch, there is no strategy.")
    SCATTER_ND = (values.DistributedVariable, "scatter_nd_add scatter_nd_sub scatter_nd_update batch_scatter_update",
                  "fit/test_methods", "A distributed variable lacks these methods of a plain one.")
    MEAN = (keras.metrics.Mean, "update_state", "fit/test_fit", "Only this is given the loss of a single step.")
    NORMALIZATION = (keras.layers.BatchNormalization, "call", "fit/test_fit", "A replica may use its own moments.")
    NUMBER = (keras.Variable, "__int__ __float__", "fit/test_fit", "A distributed variable is no number to Python.")
    TF_KERAS_APPLY = (None, "apply_gradients", "fit/test_tf_keras", "It stands for APPLY in tf-keras.")
    TF_KERAS_RANDOM = (None, "_maybe_init", "fit/test_tf_keras", "A random layer's stream must be in a variable.")
    FUSED_NORM = (gen_nn_ops, "fused_batch_norm_v3", "fit/test_tf_keras", "That op cannot be split among replicas.")
    TF_KERAS_METHODS = (None, "evaluate predict test_on_batch predict_on_batch", "fit/test_tf_keras",
                        "They would wait for the other workers, and count only the first replica's examples.")
    TRAIN_FUNCTION = (None, "train_function", "test_keras_callback", "A plain fit cannot begin within an epoch.")
    # A step of run.fit on each replica's share.
    SCALE_LOSS = (_Optimizer, "scale_loss", "fit/test_shares", "Keras's own step weights its loss here.")
    LOSS_SCALING = (losses, "scale_loss_for_distribution unscale_loss_for_distribution", "fit/test_shares",
                    "Keras takes all shares to be equal.")
    REDUCTION = (losses, "reduce_weighted_values", "fit/test_shares", "Sums and masks span the whole batch.")
    RESULT = (keras.metrics.Metric, "result", "fit/test_shares", "A logged result must be taken anew.")
    # fmt: on

    def __init__(self, owner: object, names: str, test: str, reason: str) -> None:
        """tf-keras need not be installed, so its entries have no owner, and are checked when they are used."""
        self.owner, self.names, self.test = owner, names.split(), f"tests/{test}.py"
        for name in self.names if owner else ():
            require(owner, name)

    @contextlib.contextmanager
    def wrapped(self, wrap: Wrap, on: object = None) -> Iterator[None]:
        """Patches the owner, or one object, within the block and for all threads. Blocks may overlap."""
        with contextlib.ExitStack() as stack:
            for name in self.names:
                stack.enter_context(_replacing(self.owner if on is None else on, name, wrap))
            yield

    def around(self, call: Function, on: object = None) -> Scope:
        """Has `call` take each call within the block, with the stock function as its first argument."""

        def wrap(stock: Function) -> object:
            function = functools.wraps(stock)(lambda *args, **kwargs: call(stock, *args, **kwargs))
            return tf.autograph.experimental.do_not_convert(function)

        return self.wrapped(wrap, on)

    def keep(self, wrap: Wrap, on: object = None) -> None:
        """Puts the patch in force from now on."""
        target = self.owner if on is None else on
        for name in self.names:
            _put(target, name, wrap(getattr(target, name)))


@contextlib.contextmanager
def around_each(calls: Mapping[Patch, Function], on: object = None) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for patch, call in calls.items():
            stack.enter_context(patch.around(call, on))
        yield


def _put(target: object, name: str, value: object) -> None:
    """Goes past Keras's and TensorFlow's tracking of an object's attributes."""
    setattr(target, name, value) if isinstance(target, type) else vars(target).update({name: value})


@contextlib.contextmanager
def _replacing(target: object, name: str, wrap: Wrap) -> Iterator[None]:
    def compose() -> None:
        _put(target, name, functools.reduce(lambda inner, outer: outer(inner), wraps, stock))

    with _lock:
        require(target, name)
        key = id(target), name
        stock, is_own, wraps = _in_force.setdefault(key, (getattr(target, name, None), name in vars(target), []))
        wraps.append(wrap)
        compose()
    try:
        yield
    finally:
        with _lock:
            wraps.remove(wrap)
            if wraps or is_own:
                compose()
            else:
                delattr(target, name) if isinstance(target, type) else vars(target).pop(name)
            if not wraps:
                del _in_force[key]
