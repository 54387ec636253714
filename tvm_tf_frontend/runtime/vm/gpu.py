"""The VM on a GPU. It works on the default stream, since its own copies use no other."""

import ctypes
import os
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import tvm_ffi

from ...errors import LoadError, RunError
from ..arrays import numpy_dtype
from ..machine import FORKED
from ..native import dlpack, streams
from ..native.gpu import GpuTensor, tensor_in
from . import libraries, tensors

_RELAXED = 2  # cudaStreamCaptureModeRelaxed
_SMALLEST_BLOCK, _MOST_ON_OTHER_STREAMS = 256, 32
# All models share it: while one captures a CUDA graph, CUDA refuses the allocations and copies of others.
_turn = threading.RLock()
# The blocks of freed results, by GPU and size, each with the stream that may still read it, or None for any.
_free: dict[tuple[int, int], list[tuple[tvm_ffi.Tensor, int | None]]] = defaultdict(list)


@cache
def _cuda() -> tuple[ctypes.CDLL, int]:
    """The runtime that TVM uses, and the process in which it started."""
    return ctypes.CDLL(libraries.CUDA_RUNTIME), os.getpid()


def is_forked() -> bool:
    return _cuda()[1] != os.getpid()


def keep_for_ever(value: object) -> None:
    """TVM ends the process if it cannot free a tensor, as it cannot after a fork."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


keep_for_ever(_free)


def check_device(number: int) -> None:
    count = ctypes.c_int()
    _cuda()[0].cudaGetDeviceCount(ctypes.byref(count))
    if number >= count.value:
        raise LoadError(f"There is no GPU {number} here: the last is GPU {count.value - 1}.")


@contextmanager
def chosen(device: tvm_ffi.Device) -> Iterator[None]:
    """The thread gets its own GPU and stream back. Meanwhile it spoils nobody's capture of a graph."""
    if is_forked():
        raise RunError(FORKED)
    cuda, before, mode = _cuda()[0], ctypes.c_int(), ctypes.c_int(_RELAXED)
    cuda.cudaGetDevice(ctypes.byref(before))
    cuda.cudaSetDevice(device.index)
    cuda.cudaThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    try:
        # Kernels of earlier releases take GPU 0's stream on any GPU.
        with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", 0), 0), tvm_ffi.use_raw_stream(device, 0):
            yield
    finally:
        cuda.cudaThreadExchangeStreamCaptureMode(ctypes.byref(mode))
        cuda.cudaSetDevice(before)


class Turn:
    """A model's turn to use its GPU."""

    def __init__(self, device: tvm_ffi.Device) -> None:
        self._device, self._entered = device, list[Any]()

    def __enter__(self) -> None:
        choice = chosen(self._device)
        choice.__enter__()  # It comes first, since after a fork the lock may be held for ever.
        try:
            _turn.acquire()
        except BaseException:
            choice.__exit__(None, None, None)
            raise
        self._entered.append(choice)

    def __exit__(self, *_: object) -> None:
        choice = self._entered.pop()
        _turn.release()
        choice.__exit__(None, None, None)


def _block(device: tvm_ffi.Device, size: int, stream: int) -> tvm_ffi.Tensor:
    """The call has waited for `stream`. To free a block is to wait for every other."""
    free = _free[device.index, size]
    # Results that are freed meanwhile only append to the list.
    for index in reversed(range(len(free))):
        if free[index][1] in (0, stream):
            return free.pop(index)[0]
        if free[index][1] is None:
            del free[index]
    del free[:-_MOST_ON_OTHER_STREAMS]
    return tensors.allocate(size, device)


class _Result(dlpack.Memory):
    """A copy of a tensor in a pooled block. Freeing it asks nothing of CUDA, so it is safe at any time."""

    def __init__(self, value: tvm_ffi.Tensor, stream: int) -> None:
        size = max(_SMALLEST_BLOCK, 1 << (tensors.size_in_bytes(value) - 1).bit_length())
        self._block = _block(value.device, size, stream)
        self._home = _free[value.device.index, size]
        self._reader: int | None = None if stream == streams.OF_THREAD else stream
        self._view = tensors.view(self._block, value.shape, str(value.dtype))
        if value.numel():
            tensors.copy(value, self._view)
        self._capsule = self._view.__dlpack__()
        self.tensor = tensor_in(self._capsule)

    def array(self, dtype: np.dtype) -> np.ndarray:
        super().__init__(self.tensor.data, self._view.shape, dtype)
        return np.asarray(self)

    def download(self, dtype: np.dtype) -> np.ndarray:
        with Turn(self._view.device):
            return tensors.to_numpy(self._view)

    def share(self, stream: int) -> None:
        if stream not in (streams.DEFAULT, self._reader):
            self._reader = None

    def __del__(self) -> None:
        if "_reader" in vars(self):
            self._home.append((self._block, self._reader))


def result(value: tvm_ffi.Tensor, dtype: str, stream: int) -> GpuTensor:
    return GpuTensor(_Result(value, stream), numpy_dtype(dtype))
