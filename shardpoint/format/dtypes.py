"""TensorFlow's data types, by its names for them."""

import importlib
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Nest = Any  # tensors or arrays, perhaps in tuples and dicts
Shape = tuple[int, ...]


class DType(NamedTuple):
    number: int
    kind: Any  # NumPy's, or the name of one of ml_dtypes'
    sliceable: bool  # whether stock TensorFlow can read it from slices

    @property
    def numpy(self) -> np.dtype[Any]:
        """ml_dtypes is imported only for a value of one of its types: that takes longer than all of `list`."""
        kind = getattr(importlib.import_module("ml_dtypes"), self.kind) if isinstance(self.kind, str) else self.kind
        dtype: np.dtype[Any] = np.dtype(kind)
        return dtype

    @property
    def itemsize(self) -> int:
        return (2 if self.kind == "bfloat16" else 1) if isinstance(self.kind, str) else self.numpy.itemsize


def _table(*rows: tuple[str, int, Any, bool]) -> dict[str, DType]:
    return {name: DType(number, kind, sliceable) for name, number, kind, sliceable in rows}


DTYPES = _table(
    ("float32", 1, np.float32, True),
    ("float64", 2, np.float64, True),
    ("int32", 3, np.int32, True),
    ("uint8", 4, np.uint8, True),
    ("int16", 5, np.int16, True),
    ("int8", 6, np.int8, True),
    ("string", 7, object, False),
    ("complex64", 8, np.complex64, True),
    ("int64", 9, np.int64, True),
    ("bool", 10, np.bool_, True),
    ("qint8", 11, np.int8, True),
    ("quint8", 12, np.uint8, True),
    ("qint32", 13, np.int32, True),
    ("bfloat16", 14, "bfloat16", True),
    ("qint16", 15, np.int16, False),
    ("quint16", 16, np.uint16, False),
    ("uint16", 17, np.uint16, False),
    ("complex128", 18, np.complex128, True),
    ("float16", 19, np.float16, False),
    ("variant", 21, object, False),
    ("uint32", 22, np.uint32, False),
    ("uint64", 23, np.uint64, False),
    ("float8_e5m2", 24, "float8_e5m2", False),
    ("float8_e4m3fn", 25, "float8_e4m3fn", False),
    ("float8_e4m3fnuz", 26, "float8_e4m3fnuz", False),
    ("float8_e4m3b11fnuz", 27, "float8_e4m3b11fnuz", False),
    ("float8_e5m2fnuz", 28, "float8_e5m2fnuz", False),
    ("int4", 29, "int4", False),
    ("uint4", 30, "uint4", False),
    ("int2", 31, "int2", False),
    ("uint2", 32, "uint2", False),
    ("float4_e2m1fn", 33, "float4_e2m1fn", False),
)
NAMES = {dtype.number: name for name, dtype in DTYPES.items()}
ENCODED = frozenset({"string", "variant"})  # held as arrays of bytes objects; all others are stored as they lie


def is_real(dtype: str) -> bool:
    return "float" in dtype


def raw_bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def all_finite(data: Array, dtype: str) -> bool:
    """Tells whether the raw bytes hold neither NaN nor infinity. Two reductions; no temporary of the data's size."""
    if not is_real(dtype) or not data.size:
        return True
    numpy = DTYPES[dtype].numpy
    if numpy.itemsize == 2:  # NumPy has no fast arithmetic on these, but their bits order as integers do
        infinity = int(np.array(np.inf, numpy).view(np.int16))
        return bool(data.view(np.int16).max() < infinity and data.view(np.uint16).max() < 0x8000 + infinity)
    values = data.view(numpy)
    with np.errstate(invalid="ignore"):
        return bool(np.isfinite(values.max()) and np.isfinite(values.min()))
