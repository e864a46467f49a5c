"""Between users' arrays and the library's tensors, which are dense, aligned and little-endian."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from . import _core

Array = npt.NDArray[Any]

# NumPy gives each of these values a byte. Tensors pack them, low bits first.
_PACKED_BITS = {"int4": 4, "uint4": 4, "float4_e2m1fn": 4, "int2": 2, "uint2": 2}

_FLOAT_TYPES = {
    "float32": "float32",
    "f32": "float32",
    "bfloat16": "bfloat16",
    "bf16": "bfloat16",
    "float16": "float16",
    "f16": "float16",
}

_UNSIGNED = {2: np.uint16, 4: np.uint32}

_DLPACK_TYPES = {
    0: "int{bits}",
    1: "uint{bits}",
    2: "float{bits}",
    4: "bfloat16",
    5: "complex{bits}",
    6: "bool",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if hasattr(np, name + "_" if name == "bool" else name):
        return np.dtype(name)
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype


@functools.cache
def dtype_name(dtype: np.dtype[Any]) -> str:
    """NumPy takes microseconds to spell it."""
    return dtype.name


def float_dtype(dtype: object, what: str) -> np.dtype[Any]:
    """One of the three types that quantizers work in, from a name or from NumPy's or PyTorch's type."""
    name = str(dtype).removeprefix("torch.")
    if isinstance(dtype, type):
        name = dtype_name(np.dtype(dtype))
    if name not in _FLOAT_TYPES:
        raise _core.Error(f"{what} must be float32, bfloat16 or float16; found {name}")
    return numpy_dtype(_FLOAT_TYPES[name])


def _from_dlpack(value: object, *, writable: bool = False) -> Array:
    try:
        elements, code = (_core.import_writable_dlpack if writable else _core.import_dlpack)(value)
    except TypeError:
        verb = "write" if writable else "read"
        raise _core.Error(
            f"cannot {verb} this array through DLPack; it must be in the CPU's memory"
        ) from None
    if code not in _DLPACK_TYPES:
        raise _core.Error(f"arrays of DLPack's type {code} are not supported")
    return elements.view(numpy_dtype(_DLPACK_TYPES[code].format(bits=8 * elements.itemsize)))


def _from_python(value: object, dtype: str | None) -> Array:
    """Lists and numbers have no type of their own, so they take the input's if their values allow."""
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise _core.Error(str(error)) from None
    if dtype is None or array.dtype.kind not in "biuf":
        return array
    with np.errstate(invalid="ignore"):
        converted = array.astype(numpy_dtype(dtype))
    return converted if "float" in dtype or np.array_equal(converted, array) else array


def _pack(codes: Array, bits: int) -> Array:
    low_bits = np.unpackbits(codes[:, np.newaxis], axis=1, count=bits, bitorder="little")
    return np.packbits(low_bits, bitorder="little")


def _unpack(packed: Array, bits: int, count: int) -> Array:
    low_bits = np.unpackbits(packed, count=count * bits, bitorder="little").reshape(count, bits)
    return np.packbits(low_bits, axis=1, bitorder="little")


def as_array(value: object, declared_dtype: str | None = None) -> Array:
    """Shares an array's memory."""
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
    elif hasattr(value, "__dlpack__"):
        array = _from_dlpack(value)
    else:
        array = _from_python(value, declared_dtype)
    if array.dtype.kind in "OSUT":
        raise _core.Error(f"expected an array of numbers, found one of {array.dtype.name}")
    return array


def as_floats(value: object) -> Array:
    """Lists and float64, NumPy's default, become float32."""
    array = as_array(value, "float32")
    return array.astype(np.float32) if dtype_name(array.dtype) == "float64" else array


def as_writable(value: object, what: str) -> Array:
    if isinstance(value, np.ndarray):
        if not value.flags.writeable:
            raise _core.Error(f"{what} is read-only; pass an array that can be written")
        return np.asarray(value)
    if not hasattr(value, "__dlpack__"):
        raise _core.Error(f"{what} must be a NumPy or DLPack array; found {type(value).__name__}")
    return _from_dlpack(value, writable=True)


def is_dense(array: Array) -> bool:
    """Whether a tensor can share its memory."""
    return array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative


def to_view(value: object) -> _core.TensorView:
    """Floats with any strides, read in place."""
    array = as_floats(value)
    name = dtype_name(array.dtype)
    if name not in _FLOAT_TYPES:
        raise _core.Error(f"expected an array of float32, bfloat16 or float16; found one of {name}")
    if not array.dtype.isnative or not array.view(_UNSIGNED[array.itemsize]).flags.aligned:
        array = array.astype(numpy_dtype(name), order="C")
    return _core.TensorView(name, array.view(_UNSIGNED[array.itemsize]))


def _shown_tensor(value: object) -> _core.Tensor | None:
    """The tensor that `to_array` made this very array of. Any view of it has an array for its base."""
    if type(value) is not np.ndarray or not isinstance(tensor := value.base, _core.Tensor):
        return None
    return tensor if list(value.shape) == tensor.shape and value.dtype == numpy_dtype(tensor.dtype) else None


def to_tensor(value: object, declared_dtype: str | None = None) -> _core.Tensor:
    """Shares the array's memory where its layout allows."""
    if (tensor := _shown_tensor(value)) is not None:
        return tensor  # by which a session knows its own cache
    array = as_array(value, declared_dtype)
    name = dtype_name(array.dtype)
    if not is_dense(array):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    codes = array.ravel().view(np.uint8)
    return _core.Tensor(
        name, array.shape, _pack(codes, _PACKED_BITS[name]) if name in _PACKED_BITS else codes
    )


def to_tensors(arrays: object, declared_dtypes: Mapping[str, str]) -> dict[str, _core.Tensor]:
    if not isinstance(arrays, Mapping) or not all(isinstance(name, str) for name in arrays):
        raise TypeError(f"expected a dict of arrays by input name, found {type(arrays).__name__}")
    tensors = {}
    for name, value in arrays.items():
        try:
            tensors[name] = to_tensor(value, declared_dtypes.get(name))
        except _core.Error as error:
            raise _core.Error(f'input "{name}": {error}') from None
    return tensors


def to_array(tensor: _core.Tensor) -> Array:
    name, shape = tensor.dtype, tensor.shape
    if name in _PACKED_BITS:
        return (
            _unpack(tensor.bytes, _PACKED_BITS[name], math.prod(shape)).view(numpy_dtype(name)).reshape(shape)
        )
    # Before Python 3.12, the buffer protocol has no type.
    return np.ndarray(shape, numpy_dtype(name), tensor, 0, tensor.strides)  # type: ignore[arg-type]
