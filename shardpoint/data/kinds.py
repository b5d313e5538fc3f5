"""Which source serves what a program passes as examples."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from shardpoint.data.examples import Examples
from shardpoint.data.global_batches import GlobalBatches
from shardpoint.data.indexed import Indexed
from shardpoint.data.per_worker import PerWorker
from shardpoint.data.pipeline import CommonBookmark, Pipeline
from shardpoint.data.pydataset import Items
from shardpoint.data.source import Consumer, Source, Transform
from shardpoint.data.tables import is_a
from shardpoint.errors import UsageError


def is_ray_data(examples: object) -> bool:
    if is_a(examples, "ray.data", "DataIterator"):
        raise UsageError(
            "pass the ray.data.Dataset itself, and not an iterator or a shard of it. Shardpoint shares it out"
        )
    return is_a(examples, "ray.data", "Dataset")


def is_function(examples: object) -> bool:
    return callable(examples) and not hasattr(examples, "__getitem__")


def yields_batches(examples: object) -> bool:
    if isinstance(examples, Iterator):
        raise UsageError(
            "a generator or an iterator cannot start again after a failure. Wrap the function that makes it: "
            "tf.data.Dataset.from_generator(function, output_signature=...)"
        )
    if isinstance(examples, tf.distribute.DistributedDataset):
        raise UsageError("pass the tf.data.Dataset itself, or the function that makes it. Shardpoint distributes it")
    return is_function(examples) or isinstance(examples, tf.data.Dataset | keras.utils.PyDataset)


def require_batch_size(batch_size: object, least: int) -> int:
    if not isinstance(batch_size, int | np.integer) or batch_size < least:
        raise UsageError(
            f"batch_size is of all replicas together: a whole number of at least {least}, not {batch_size!r}"
        )
    return int(batch_size)


def source_of(
    examples: Any,
    batch_size: int | None,
    transform: Transform | None,
    shuffle: Any,
    consumer: Consumer,
) -> Source:
    if shuffle not in (True, False, "blocks"):
        raise UsageError(f'shuffle is True, False or "blocks", not {shuffle!r}')
    if is_ray_data(examples):
        from shardpoint.data.ray_data.dataset import RayData  # which needs pyarrow

        return RayData(examples, require_batch_size(batch_size, 1), transform, bool(shuffle), consumer)
    if not yields_batches(examples):
        examples = examples if isinstance(examples, Examples) else Examples(examples)
        order = shuffle if shuffle == "blocks" else bool(shuffle)
        return Indexed(examples, require_batch_size(batch_size, 1), transform, order, consumer)
    if batch_size is not None or transform is not None:
        raise UsageError(
            f"a {type(examples).__name__} yields batches, so leave out batch_size and map, and do both in it. For a "
            "tf.data.Dataset, use its .map and .batch"
        )
    if isinstance(examples, tf.data.Dataset):
        return GlobalBatches(Pipeline(examples, consumer, CommonBookmark()), consumer)
    if isinstance(examples, keras.utils.PyDataset):
        return GlobalBatches(Items(examples, bool(shuffle), consumer), consumer)
    return PerWorker(examples, consumer)
