"""The CUDA streams of other libraries' tensors. A stream is its address, and the default one is 0."""

import ctypes
import sys
from collections.abc import Iterable
from functools import cache
from typing import Any

from ...errors import RunError

# DLPack's numbers.
_CUDA, DEFAULT, OF_THREAD, UNORDERED = 2, 1, 2, -1

contents = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
is_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_CurrentStream = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int32, ctypes.c_void_p)


class ExchangeApi(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("earlier", ctypes.c_void_p),
        ("others", ctypes.c_void_p * 4),
        ("current_work_stream", _CurrentStream),
    )


def _exchange_api(value: Any) -> ExchangeApi | None:
    capsule, name = getattr(type(value), "__dlpack_c_exchange_api__", None), b"dlpack_exchange_api"
    address = contents(capsule, name) if is_capsule(capsule, name) else None
    while address and ExchangeApi.from_address(address).major != 1:
        address = ExchangeApi.from_address(address).earlier
    return ExchangeApi.from_address(address) if address else None


def of_caller(values: Iterable[Any], device: int) -> int:
    """The stream that the library of a tensor on the GPU now works on, if it says.

    TVM's comes first, since its tensors alone ignore the stream that `__dlpack__` is given.
    """
    tvm_ffi, apis = sys.modules.get("tvm_ffi"), []
    for value in values:
        if not hasattr(value, "__dlpack_device__") or tuple(value.__dlpack_device__()) != (_CUDA, device):
            continue
        if tvm_ffi and isinstance(value, tvm_ffi.Tensor):
            return tvm_ffi.get_raw_stream(value.device) or 0
        apis.append(_exchange_api(value))
    stream = ctypes.c_void_p()
    if api := next(filter(None, apis), None):
        api.current_work_stream(_CUDA, device, ctypes.byref(stream))
    return stream.value or 0


def export(value: Any, stream: int) -> Any:
    """A capsule whose tensor is ready for work on the stream."""
    try:
        return value.__dlpack__(stream=stream or DEFAULT)
    except (RuntimeError, TypeError) as error:
        if "stream" not in str(error):
            raise
    return value.__dlpack__()  # TensorFlow takes no stream, and waits for its GPU instead.


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def wait_for(stream: int) -> None:
    """For code that can only work on the default stream."""
    if stream > DEFAULT and (code := _driver().cuStreamSynchronize(ctypes.c_void_p(stream))):
        raise RunError(f"Waiting for the caller's stream failed with CUDA error {code}.")
