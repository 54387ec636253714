"""c/ttf.h for ctypes, and loading a library that exports it."""

import ctypes
import itertools
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import CFUNCTYPE, POINTER, Structure, c_char_p, c_int, c_int32, c_int64, c_uint64, c_void_p

from ...errors import Error, LoadError, RunError, UsageError


class DLTensor(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("dtype", c_int32),
        ("shape", POINTER(c_int64)),
        ("strides", c_void_p),
        ("byte_offset", c_uint64),
    )


class ManagedTensor(Structure):
    _fields_ = (
        ("version", c_uint64),
        ("context", c_void_p),
        ("deleter", CFUNCTYPE(None, c_void_p)),
        ("flags", c_uint64),
        ("tensor", DLTensor),
    )


class Options(Structure):
    _fields_ = (
        ("threads", c_int),
        ("memory_limit", c_uint64),
        ("path", c_char_p),
        ("pool", c_void_p),
        ("manifest", c_char_p),
        ("weights", POINTER(c_void_p)),
    )


IsCancelled = CFUNCTYPE(c_int, c_void_p)
RunCluster = CFUNCTYPE(
    None, c_void_p, c_int64, POINTER(DLTensor), c_int, POINTER(POINTER(DLTensor)), POINTER(c_int)
)
Forget = CFUNCTYPE(None, c_void_p, c_void_p)


class Fallback(Structure):
    _fields_ = (("run", RunCluster), ("forget", Forget))


class Request(Structure):
    _fields_ = (
        ("model", c_void_p),
        ("signature", c_char_p),
        ("inputs", POINTER(DLTensor)),
        ("outputs", POINTER(c_void_p)),
        ("input_count", c_int),
        ("output_count", c_int),
        ("buffers", POINTER(c_void_p)),
        ("timeout", ctypes.c_double),
        ("is_cancelled", IsCancelled),
        ("fallback", POINTER(Fallback)),
        ("context", c_void_p),
        ("profile", POINTER(c_int64)),
    )


_ERRORS = {1: UsageError, 2: LoadError}
_libraries_opened = itertools.count(1)


@contextmanager
def as_file(code: bytes) -> Iterator[str]:
    """A path for dlopen to code in memory, which no later change to a file can reach."""
    with open(os.memfd_create("model"), "wb") as file:
        file.write(code)
        file.flush()
        # dlopen answers a path that it has seen with the old library, and descriptors get reused.
        # So spell the path differently each time: a count in binary, written with "/" and "./".
        detour = f"{next(_libraries_opened):b}".replace("0", "/").replace("1", "./")
        # Each copy of this loader has its own count, and its own address.
        owner = f"{id(_libraries_opened):b}".replace("0", "/").replace("1", "./")
        yield f"/proc/self/{owner}fd/{detour}{file.fileno()}"


class Code:
    """A loaded library. It is unloaded once nothing refers to it."""

    def __init__(self, code: bytes) -> None:
        try:
            with as_file(code) as path:
                self.functions = ctypes.CDLL(path)
        except OSError as error:
            raise LoadError(f"The system cannot load the model's code: {error}") from error
        self.functions.ttf_error.restype = c_char_p
        self.functions.ttf_lend_pool.restype = c_void_p
        self.functions.ttf_close.restype = None
        # At exit, a daemon thread may still be in it.
        weakref.finalize(self, ctypes.CDLL(None).dlclose, c_void_p(self.functions._handle)).atexit = False

    def error(self, status: int) -> Error:
        return _ERRORS.get(status, RunError)(self.functions.ttf_error().decode(errors="replace"))

    def check(self, status: int) -> None:
        if status:
            raise self.error(status)
