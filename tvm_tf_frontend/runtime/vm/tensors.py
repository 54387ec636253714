"""Between NumPy's arrays and TVM's tensors, without copies."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import ml_dtypes  # noqa: F401 - teaches NumPy the name "bfloat16"
import numpy as np
import tvm_ffi

from .. import strings
from ..arrays import ONLY_IN_NUMPY
from ..native.gpu import capsule_of
from . import libraries

_PARTS = {"complex64": "float32", "complex128": "float64"}
_dtype = cache(tvm_ffi.dtype)
_create_view = libraries.function("runtime.TVMTensorCreateView")
_allocate = libraries.function("runtime.TVMTensorAllocWithScope")
copy = libraries.function("runtime.TVMTensorCopyFromTo")


def size_in_bytes(tensor: tvm_ffi.Tensor) -> int:
    return tensor.numel() * tensor.dtype.itemsize


def view(tensor: tvm_ffi.Tensor, shape: Sequence[int], dtype: str) -> tvm_ffi.Tensor:
    """The start of `tensor`'s memory as another tensor. A complex one is real, with a last axis of 2."""
    if dtype in _PARTS:
        shape, dtype = (*shape, 2), _PARTS[dtype]
    return _create_view(tensor, tuple(shape), _dtype(dtype), 0)


def allocate(size: int, device: tvm_ffi.Device) -> tvm_ffi.Tensor:
    return _allocate((size,), _dtype("uint8"), device, None)


def copied(tensor: tvm_ffi.Tensor, device: tvm_ffi.Device) -> tvm_ffi.Tensor:
    result = _allocate(tensor.shape, tensor.dtype, device, None)
    if tensor.numel():
        copy(tensor, result)
    return result


def as_tensor(array: np.ndarray) -> tvm_ffi.Tensor:
    """A view of a writeable, contiguous array. It goes as bytes, since NumPy exports no bfloat16."""
    memory = tvm_ffi.from_dlpack(array.reshape(-1).view(np.uint8))
    return view(memory, array.shape, array.dtype.name)


def as_array(tensor: tvm_ffi.Tensor, dtype: str | None = None) -> np.ndarray:
    """A view of a tensor in main memory. A complex `dtype` takes up the last axis."""
    shape = tensor.shape[:-1] if dtype in _PARTS else tensor.shape
    memory = np.from_dlpack(view(tensor, [size_in_bytes(tensor)], "uint8"))
    return memory.view(dtype or str(tensor.dtype)).reshape(shape)


def from_numpy(array: np.ndarray, device: tvm_ffi.Device = libraries.CPU) -> Any:
    """A copy of any array, as the VM takes it."""
    if array.dtype == object:
        return tvm_ffi.Array([from_numpy(part, device) for part in strings.pack(array)])
    return copied(as_tensor(np.require(array, requirements=["C", "W"])), device)


def to_numpy(value: tvm_ffi.Tensor | tvm_ffi.Array, dtype: str | None = None) -> np.ndarray:
    """A copy of anything that the VM returns."""
    if isinstance(value, tvm_ffi.Array):
        return strings.unpack(*map(to_numpy, value))
    return as_array(copied(value, libraries.CPU), dtype)


def from_dlpack(value: Any) -> np.ndarray:
    return as_array(tvm_ffi.from_dlpack(value))


def borrowed(value: Any, dtype: str, device: tvm_ffi.Device, stream: int) -> tvm_ffi.Tensor:
    """A DLPack tensor on a GPU."""
    if dtype in ONLY_IN_NUMPY:
        raise ValueError("is on a GPU. TVM has no such dtype, so pass it as a NumPy array")
    tensor = tvm_ffi.from_dlpack(capsule_of(value, device.index, stream))
    if not tensor.is_contiguous():
        raise ValueError("is not contiguous, as a tensor on a GPU has to be")
    if str(tensor.dtype) != dtype:
        raise ValueError(f"is {tensor.dtype}")
    return tensor
