"""Deciding whether training may go on while a snapshot still holds tensors in an accelerator's memory.

The next update copies each variable that is still held, so the device needs room for those twice.
"""

import functools
from collections import Counter
from collections.abc import Iterable

import tensorflow as tf

from shardpoint.adapters import private
from shardpoint.objects.tensors import is_on_host

_USABLE_SHARE = 0.8  # of a device's memory. An allocator cannot use all of it for large tensors


def bytes_on_devices(tensors: Iterable[tf.Tensor]) -> Counter[str]:
    """Sums the sizes of the tensors that are not on the host, by device."""
    sizes = Counter[str]()
    for tensor in (tensor for tensor in tensors if not is_on_host(tensor)):
        sizes[tensor.backing_device] += tensor.shape.num_elements() * tensor.dtype.size
    return sizes


def has_room(sizes: Counter[str]) -> bool:
    """Tells whether each device has so many bytes to spare, on top of the most that it has ever used."""
    return all(size <= _spare_bytes(device) for device, size in sizes.items())


def _spare_bytes(device: str) -> float:
    """Only a GPU has any. TensorFlow does not tell a TPU's memory, and no XLA device can fetch beside training.

    There, two threads that run the same op at once may each get the slice that the other asked for.
    """
    spec = tf.DeviceSpec.from_string(device)
    if spec.device_type != "GPU":
        return 0.0
    name = f"GPU:{spec.device_index}"
    limit, peak = _limits().get(f"/device:{name}", 0), tf.config.experimental.get_memory_info(name)["peak"]
    return float(_USABLE_SHARE * limit - peak)


_limits = functools.cache(private.memory_limits)
