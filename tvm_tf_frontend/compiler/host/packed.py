"""Calling a kernel by TVM's packed convention, which describes each tensor in full."""

from collections.abc import Sequence
from typing import Any

import tvm_ffi
from tvm import tirx

from ..cpu.tir import Value
from .frame import HostFunction, pointer

# A TVMFFIAny: a type index and a payload.
Argument = tuple[int, Any]
_NONE, _INT, _DLTENSOR = 0, 1, 7
_DLTENSOR_WORDS = 6


def number(value: Value) -> Argument:
    return _INT, value


def tensor(code: HostFunction, elements: Value, shape: Sequence[Value], dtype: str, device: int) -> Argument:
    dims, described, kind = code.words(len(shape)), code.words(_DLTENSOR_WORDS), tvm_ffi.dtype(dtype)
    rank_and_dtype = len(shape) | kind.type_code << 32 | kind.bits << 40 | kind.lanes << 48
    code.set(dims, *shape)
    code.set(described, elements, device, rank_and_dtype, dims.address, 0, 0)
    return _DLTENSOR, described.address


def call(code: HostFunction, name: str, arguments: Sequence[Argument]) -> Value:
    """The integer that it returns, if any."""
    given, result = code.words(2 * len(arguments)), code.words(2)
    code.set(given, *(word for argument in arguments for word in argument))
    code.set(result, _NONE, 0)
    count = tirx.IntImm("int32", len(arguments))
    code.check(f"__tvm_ffi_{name}", pointer(0), pointer(given.address), count, pointer(result.address))
    return result(1)
