"""SavedModels in any store. TensorFlow writes and reads them in a local folder."""

import atexit
import contextlib
import functools
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from shardpoint.adapters import keras_objects, private
from shardpoint.errors import DamagedError, UsageError
from shardpoint.group.rank import rank_of
from shardpoint.objects.walk import ObjectGraph, walk
from shardpoint.runs import exports
from shardpoint.stores.store import Options, open_store
from shardpoint.stores.urls import Url


def export_saved_model(root: object, url: Url, signatures: object = None, *, storage_options: Options = None) -> None:
    """Writes a SavedModel with one plain variable for each distributed one. In a run, use `run.export`.

    Args:
        root: The model or tf.Module.
        url: A folder in any store. An earlier export there is replaced.
        signatures: As for tf.saved_model.save.
        storage_options: For fsspec.
    """
    if rank_of(walk(root)).layout.workers > 1:
        raise UsageError("this serves one process, and the strategy has several workers. Export from a checkpoint")
    store = open_store(url, storage_options)
    with written(root, signatures) as folder:
        exports.publish(folder, store)


def load_saved_model(url: Url, *, storage_options: Options = None) -> Any:
    """Does what tf.saved_model.load does, from any store. That runs the model's graph, so load only what you trust.

    Args:
        url: The SavedModel's folder.
        storage_options: For fsspec.
    """
    store = open_store(url, storage_options)
    folder = tempfile.mkdtemp(prefix="shardpoint-model-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)  # assets are read, and exported again, by path
    exports.fetch(store, folder)
    try:
        return tf.saved_model.load(folder)
    except (tf.errors.DataLossError, OSError) as error:
        raise DamagedError(f"the SavedModel at {store.url} is damaged: {error}") from error
    finally:
        shutil.rmtree(f"{folder}/variables", ignore_errors=True)


@contextlib.contextmanager
def written(root: object, signatures: object) -> Iterator[str]:
    """Gives a temporary folder that holds the export. Under a multi-worker strategy every worker must call this."""
    if not isinstance(root, private.Trackable):
        raise UsageError(f"a SavedModel is made from a model or a tf.Module, not from a {type(root).__name__}")
    live = walk(root)
    with tempfile.TemporaryDirectory(prefix="shardpoint-export-") as folder:
        with contextlib.ExitStack() as changes:
            for thing in live.objects:
                if isinstance(thing, keras.Variable):
                    # Keras would export a second variable and store that one, leaving a server's own unrestored.
                    changes.enter_context(private.exporting_as(thing, keras_objects.backend_variable(thing)))
                elif thing is root:
                    changes.enter_context(private.exporting_children(root, functools.partial(_root_children, live)))
                elif isinstance(thing, keras.Model):
                    changes.enter_context(private.exporting_children(thing, _without_optimizer))
            is_default = signatures is None and isinstance(root, keras.Model) and root.built
            tf.saved_model.save(root, folder, _with_input_names(root) if is_default else signatures)
        yield folder


def _with_input_names(model: keras.Model) -> tf.types.experimental.ConcreteFunction:
    """Keras's own default signature calls the inputs `inputs`, `inputs_1` and so on, whatever their names are."""
    default = keras_objects.default_signature(model)
    specs = keras.tree.flatten_with_path(default.input_signature)
    given = keras_objects.input_names(model) or [""] * len(specs)

    def named(number: int) -> tf.TensorSpec:
        path, spec = specs[number]
        name = (
            "_".join(str(part) for part in path[1:]) if any(isinstance(part, str) for part in path) else given[number]
        )
        return tf.TensorSpec(spec.shape, spec.dtype, name or "inputs" + f"_{number}" * bool(number))

    def serve(*inputs: tf.Tensor) -> object:
        return default(*keras.tree.pack_sequence_as(default.input_signature, inputs))

    return tf.function(serve, autograph=False).get_concrete_function(*map(named, range(len(specs))))


def _without_optimizer(children: dict[str, object]) -> dict[str, object]:
    return {name: child for name, child in children.items() if name != "optimizer"}


def _root_children(live: ObjectGraph, children: dict[str, object]) -> dict[str, object]:
    """Adds what Keras 3 hides and a function may use; and to one of its models, what fine-tuning needs."""
    root = live.objects[0]
    hidden = live.graph.below([0]) - live.graph.seen_by_tensorflow()
    hidden -= live.graph.below(n for n, thing in enumerate(live.objects) if isinstance(thing, keras.metrics.Metric))
    variables = [live.objects[node] for node in sorted(hidden) if isinstance(live.objects[node], keras.Variable)]
    added: dict[str, object] = {"_keras_variables": variables} if variables else {}
    if isinstance(root, keras.Model):
        if not root.built:
            raise UsageError(f"the model {root.name} is not built. Call it once before you export it")
        children = _without_optimizer(children)
        added |= {"variables": list(root.variables), "trainable_variables": list(root.trainable_variables)}
        added["__call__"] = call = tf.function(lambda inputs, training=False: root(inputs, training=training))
        for training in (False, True):
            call.get_concrete_function(*keras_objects.default_signature(root).input_signature, training=training)
    return {**added, **children}
