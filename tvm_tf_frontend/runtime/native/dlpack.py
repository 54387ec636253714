"""Between NumPy's arrays and DLPack's structs, without copies."""

from collections.abc import Sequence
from ctypes import c_char_p, c_int64, c_void_p, cast, string_at
from functools import cache
from typing import Any

import numpy as np

from .. import strings
from .abi import Code, DLTensor, ManagedTensor

_CPU = 1
_CODES = {"i": 0, "u": 1, "f": 2, "V": 4, "c": 5, "b": 6}  # NumPy takes bfloat16 for a void
# The dtype of a value that only TensorFlow can read.
HANDLE = 3 | 64 << 8 | 1 << 16
# That of a `ttf_string`, which is an address and a length.
STRING = 3 | 128 << 8 | 1 << 16


@cache
def _encoded(dtype: np.dtype) -> int:
    return _CODES[dtype.kind] | 8 * dtype.itemsize << 8 | 1 << 16


class Strings:
    """An array of `bytes`, copied to one of `ttf_string`s."""

    dtype = np.dtype(object)

    def __init__(self, array: np.ndarray) -> None:
        self.shape, self.items = array.shape, np.empty((array.size, 2), np.int64)
        self._addresses, self._lengths = self.items.T
        self.fill(array)

    def fill(self, array: np.ndarray) -> None:
        items = array.ravel().tolist()
        self.data = b"".join(items)
        address = cast(c_char_p(self.data), c_void_p).value or 0
        if len(items) == 1:  # NumPy would take ten times as long.
            self._addresses[0], self._lengths[0] = address, len(self.data)
        else:
            self._lengths[:] = lengths = strings.lengths_of(items)
            self._addresses[:] = lengths.cumsum() - lengths + address


def describable(array: np.ndarray) -> Any:
    return Strings(array) if array.dtype == object else array


def describe(array: np.ndarray | Strings) -> DLTensor:
    """The array must be contiguous, and outlive its description."""
    data, dtype = (array.items, STRING) if isinstance(array, Strings) else (array, _encoded(array.dtype))
    rank = len(array.shape)
    return DLTensor(data.ctypes.data, _CPU, 0, rank, dtype, (c_int64 * rank)(*array.shape))


def handle(number: int) -> DLTensor:
    return DLTensor(number, dtype=HANDLE)


class Memory:
    """What NumPy can view."""

    def __init__(self, address: int, shape: Sequence[int], dtype: np.dtype) -> None:
        data = address, False
        self.__array_interface__ = {"version": 3, "data": data, "shape": tuple(shape), "typestr": dtype.str}


def _as_array(memory: Memory, dtype: np.dtype) -> np.ndarray:
    array = np.asarray(memory)
    return array.view(dtype) if dtype.kind == "V" else array


def view(tensor: DLTensor, dtype: np.dtype) -> np.ndarray:
    """Of a tensor that `fallback` is lent. A complex `dtype` takes up the last axis. Strings are copied."""
    if tensor.dtype == STRING:
        return _copied_strings(tensor)
    shape = tensor.shape[: tensor.ndim - (dtype.kind == "c")]
    return _as_array(Memory(tensor.data, shape, dtype), dtype)


def _copied_strings(tensor: DLTensor) -> np.ndarray:
    """The runtime puts them one after another."""
    items = np.asarray(Memory(tensor.data, [*tensor.shape[: tensor.ndim], 2], np.dtype(np.int64)))
    addresses, lengths = items[..., 0], items[..., 1]
    first = int(addresses.flat[0]) if items.size else 0
    return strings.cut(string_at(first, int(lengths.sum())), np.asarray(addresses - first), lengths)


class Output(Memory):
    """Owns a result of the C API, and keeps the code of its deleter loaded."""

    def __init__(self, address: int, code: Code) -> None:
        self._address, self._code = address, code
        self._managed = ManagedTensor.from_address(address)
        self.tensor: Any = self._managed.tensor

    def array(self, dtype: np.dtype) -> np.ndarray:
        if self.tensor.dtype == STRING:
            return _copied_strings(self.tensor)
        super().__init__(self.tensor.data, self.tensor.shape[: self.tensor.ndim], dtype)
        return _as_array(self, dtype)

    def __del__(self) -> None:
        self._managed.deleter(self._address)
