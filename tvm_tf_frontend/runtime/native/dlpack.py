"""Between NumPy's arrays and DLPack's structs, without copies."""

from collections.abc import Sequence
from ctypes import c_int64
from functools import cache
from typing import Any

import numpy as np

from .abi import Code, DLTensor, ManagedTensor

_CPU = 1
_CODES = {"i": 0, "u": 1, "f": 2, "V": 4, "c": 5, "b": 6}  # NumPy takes bfloat16 for a void
# The dtype of a value that only TensorFlow can read.
HANDLE = 3 | 64 << 8 | 1 << 16


@cache
def _encoded(dtype: np.dtype) -> int:
    return _CODES[dtype.kind] | 8 * dtype.itemsize << 8 | 1 << 16


def describe(array: np.ndarray) -> DLTensor:
    """The array must be contiguous, and outlive its description."""
    shape = (c_int64 * array.ndim)(*array.shape)
    return DLTensor(array.ctypes.data, _CPU, 0, array.ndim, _encoded(array.dtype), shape)


def handle(number: int) -> DLTensor:
    return DLTensor(number, dtype=HANDLE)


class _Memory:
    """What NumPy can view."""

    def __init__(self, address: int, shape: Sequence[int], dtype: np.dtype) -> None:
        data = address, False
        self.__array_interface__ = {"version": 3, "data": data, "shape": tuple(shape), "typestr": dtype.str}


def _as_array(memory: _Memory, dtype: np.dtype) -> np.ndarray:
    array = np.asarray(memory)
    return array.view(dtype) if dtype.kind == "V" else array


def view(tensor: DLTensor, dtype: np.dtype) -> np.ndarray:
    """Of a tensor that `fallback` is lent. A complex `dtype` takes up the last axis."""
    shape = tensor.shape[: tensor.ndim - (dtype.kind == "c")]
    return _as_array(_Memory(tensor.data, shape, dtype), dtype)


class Output(_Memory):
    """Owns a result of the C API, and keeps the code of its deleter loaded."""

    def __init__(self, address: int, code: Code) -> None:
        self._address, self._code = address, code
        self._managed = ManagedTensor.from_address(address)
        self.tensor: Any = self._managed.tensor

    def array(self, dtype: np.dtype) -> np.ndarray:
        super().__init__(self.tensor.data, self.tensor.shape[: self.tensor.ndim], dtype)
        return _as_array(self, dtype)

    def __del__(self) -> None:
        self._managed.deleter(self._address)
