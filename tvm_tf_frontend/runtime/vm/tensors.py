"""Between NumPy's arrays and TVM's tensors, without copies."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import ml_dtypes  # noqa: F401 - teaches NumPy the name "bfloat16"
import numpy as np
import tvm_ffi

from . import libraries

# A cache line. TVM's kernels assume it, and may crash on less.
ALIGNMENT = 64
# What NumPy's arrays have, and all that the kernels of a model that borrows its inputs assume.
NUMPY_ALIGNMENT = 16

ONLY_IN_NUMPY = ("complex64", "complex128", "string")
_PARTS = {"complex64": "float32", "complex128": "float64"}
_dtype = cache(tvm_ffi.dtype)
_create_view = libraries.function("runtime.TVMTensorCreateView")
_allocate = libraries.function("runtime.TVMTensorAllocWithScope")
copy = libraries.function("runtime.TVMTensorCopyFromTo")


@dataclass(frozen=True)
class Strings:
    """A string tensor, as the VM carries it: an array of `bytes` objects that TVM does not look into."""

    array: np.ndarray


def numpy_dtype(dtype: str) -> np.dtype:
    return np.dtype(object if dtype == "string" else dtype)


def aligned_bytes(size: int) -> np.ndarray:
    memory = np.empty(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + size]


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
        return Strings(array)
    return copied(as_tensor(np.require(array, requirements=["C", "W"])), device)


def to_numpy(value: tvm_ffi.Tensor | Strings, dtype: str | None = None) -> np.ndarray:
    """A copy of anything that the VM returns."""
    if isinstance(value, Strings):
        return value.array.copy()
    return as_array(copied(value, libraries.CPU), dtype)
