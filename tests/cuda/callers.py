"""What other libraries do with CUDA around a model's calls, on the emulator."""

import ctypes
import gc
import threading
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_void_p

import numpy as np
import tvm

from tvm_tf_frontend.runtime.native import gpu

from . import emulator

_ANY_DIRECTION, _DOES_NOT_BLOCK, _GLOBAL = 4, 1, 0


def cuda(name, *arguments):
    runtime = emulator.runtime()
    runtime.cudaGetErrorString.restype = ctypes.c_char_p
    assert not (code := runtime[name](*arguments)), runtime.cudaGetErrorString(code)


def new_stream():
    """One that takes no turns with the default stream."""
    cuda("cudaStreamCreateWithFlags", byref(stream := c_void_p()), _DOES_NOT_BLOCK)
    return stream.value


def this_device():
    cuda("cudaGetDevice", byref(device := c_int()))
    return device.value


@contextmanager
def on_device(number):
    before = this_device()
    cuda("cudaSetDevice", number)
    try:
        yield
    finally:
        cuda("cudaSetDevice", before)


def on_gpu(array, device=0):
    with on_device(device):
        return tvm.runtime.tensor(array, tvm.cuda(device))


def copy(target, source, size, stream):
    addresses = c_void_p(target), c_void_p(source)
    cuda("cudaMemcpyAsync", *addresses, c_size_t(size), _ANY_DIRECTION, c_void_p(stream))


def unfinished(array, stream):
    """A tensor that holds zeros until the stream has run."""
    tensor = on_gpu(np.zeros_like(array))
    copy(tensor.data_ptr(), array.ctypes.data, array.nbytes, stream)
    return tensor


def read_later(result, stream):
    """Queues a copy of a result and lets go of it, as a consumer does. Gives a way to get the copy."""
    target, capsule = on_gpu(np.zeros(result.shape, result.dtype)), result.__dlpack__(stream=stream)
    copy(target.data_ptr(), gpu.tensor_in(capsule).data, target.numel() * result.dtype.itemsize, stream)

    def finish():
        cuda("cudaStreamSynchronize", c_void_p(stream))
        return target.numpy()

    return finish


class Ordering:
    """A tensor whose library has a stream of its own, and makes the one that it is told of wait for it."""

    def __init__(self, array):
        self._stream = new_stream()
        self._tensor = unfinished(array, self._stream)

    def __dlpack_device__(self):
        return gpu.CUDA

    def __dlpack__(self, *, stream):
        cuda("cudaEventCreate", byref(event := c_void_p()))
        cuda("cudaEventRecord", event, c_void_p(self._stream))
        cuda("cudaStreamWaitEvent", c_void_p(stream), event, 0)
        return self._tensor.__dlpack__()


@contextmanager
def captured(stream):
    """In the mode that restricts every thread. It fails at the end if anything has spoilt the capture."""
    cuda("cudaStreamBeginCapture", c_void_p(stream), _GLOBAL)
    gc.disable()  # TVM would end the process over another test's garbage.
    try:
        yield
    finally:
        gc.enable()
        cuda("cudaStreamEndCapture", c_void_p(stream), byref(c_void_p()))


def on_another_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]
