"""float64 literals that are exact in plain TVM's CUDA too.

TVM prints one with 15 decimals, so 1e-20 becomes 0. Such a literal is written as its bits instead, and our
compiler reads it back.
"""

import math
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx


def prints_exactly(value: float) -> bool:
    return not math.isfinite(value) or float(f"{value:.15f}") == value


def has_inexact(body: tirx.Stmt) -> bool:
    found: list[Any] = []
    tvm_ffi.structural_walk(body, (tirx.FloatImm, found.append))
    return any(map(_is_inexact, found))


def as_bits(body: tirx.Stmt) -> tirx.Stmt:
    def written(x: tirx.FloatImm) -> Any:
        if not _is_inexact(x):
            return x
        return tirx.reinterpret("float64", tirx.const(int(np.float64(x.value).view("uint64")), "uint64"))

    return tvm_ffi.structural_map(body, (tirx.FloatImm, written))


def from_bits(function: tirx.PrimFunc) -> tirx.PrimFunc:
    def read(call: Any) -> Any:
        is_cast = is_reinterpret(call) and str(call.ty.dtype) == "float64"
        if not is_cast or not isinstance(bits := call.args[0], tirx.IntImm):
            return call
        return tirx.FloatImm("float64", float(np.uint64(bits.value).view("float64")))

    return tvm_ffi.structural_map(function, (tvm.ir.Call, read))


def is_reinterpret(value: Any) -> bool:
    return isinstance(value, tvm.ir.Call) and getattr(value.op, "name", "").endswith(".reinterpret")


def _is_inexact(x: tirx.FloatImm) -> bool:
    return str(x.ty.dtype) == "float64" and not prints_exactly(x.value)
