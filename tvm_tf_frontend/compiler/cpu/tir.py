"""Single TIR operations on scalars and vectors, in the forms that LLVM's code generator takes as they are."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
import tvm
from tvm import tirx
from tvm.target import codegen

Value = Any  # a TIR expression

BINARY = {
    "add": tirx.Add, "sub": tirx.Sub, "mul": tirx.Mul, "div": tirx.Div, "mod": tirx.Mod,
    "min": tirx.Min, "max": tirx.Max, "index_min": tirx.Min, "index_max": tirx.Max,
    "eq": tirx.EQ, "ne": tirx.NE, "lt": tirx.LT, "le": tirx.LE,
    "and": tirx.BitwiseAnd, "or": tirx.BitwiseOr, "xor": tirx.BitwiseXor,
    "shl": tirx.LShift, "shr": tirx.RShift,
}  # fmt: skip
LOGICAL = {"and": tirx.And, "or": tirx.Or, "xor": tirx.NE}
# The integers whose arithmetic is done in another type, in order to wrap.
WRAPPED = {"int32": "int64", "uint32": "int64", "int64": "int128", "uint64": "int128"}


def vector_type(dtype: str, count: int = 1) -> str:
    """bfloat16 is only ever moved, as its bits."""
    element = "uint16" if dtype == "bfloat16" else dtype
    return element if count == 1 else f"{element}x{count}"


def memory_type(dtype: str, count: int = 1) -> str:
    return vector_type("int8" if dtype == "bool" else dtype, count)


def constant(value: Any, dtype: str, count: int = 1) -> Value:
    if dtype == "bfloat16":
        value, dtype = int(np.array(value, ml_dtypes.bfloat16).view("uint16")), "uint16"
    if "float" in dtype:
        with np.errstate(over="ignore"):
            return splat(tirx.FloatImm(dtype, float(np.array(value, dtype))), count)
    return splat(tirx.IntImm(dtype, int(value)), count)


def splat(value: Value, count: int) -> Value:
    return value if count == 1 else tirx.Broadcast(value, _immediate(count, "int32"))


def ramp(start: Value, count: int) -> Value:
    return start if count == 1 else tirx.Ramp(start, _immediate(1, "int64"), _immediate(count, "int32"))


def shuffle(vectors: Sequence[Value], picks: Sequence[int]) -> Value:
    return tirx.Shuffle(list(vectors), [_immediate(pick, "int32") for pick in picks])


def intrinsic(name: str, dtype: str, *args: Value) -> Value:
    return call("tirx.call_llvm_pure_intrin", dtype, _intrinsic_id(name), *args)


def effect(name: str, *args: Value) -> tirx.Stmt:
    """An intrinsic that has no result."""
    return tirx.Evaluate(call("tirx.call_llvm_intrin", "void", _intrinsic_id(name), *args))


def prefetch(pointer: Value) -> tirx.Stmt:
    """For reading, into the level 2 cache."""
    options = (_immediate(number, "int32") for number in (0, 2, 1))
    return effect("llvm.prefetch", pointer, *options)


def cast(value: Value, dtype: str, count: int = 1) -> Value:
    kind = vector_type(dtype, count)
    return value if str(value.ty.dtype) == kind else tirx.Cast(kind, value)


def reinterpret(value: Value, dtype: str) -> Value:
    return call("tirx.reinterpret", dtype, value)


def opaque(index: Value) -> Value:
    """The same int64, of which LLVM's optimiser knows nothing. It costs no instruction."""
    laundered = intrinsic("llvm.launder.invariant.group", "handle", reinterpret(index, "handle"))
    return reinterpret(laundered, "int64")


def arithmetic(op: str, a: Value, b: Value, dtype: str, count: int = 1) -> Value:
    """A binary operation on tensors' values. Integers wrap.

    TVM tells LLVM that no sum or product of 32 bits or more overflows, signed or not. So it is done in twice
    the width, where that is true, and LLVM narrows it again.
    """
    if op not in ("add", "sub", "mul") or dtype not in WRAPPED:
        return BINARY[op](a, b)
    wide = vector_type(WRAPPED[dtype], count)
    wide = "u" + wide if op == "mul" and dtype.startswith("u") else wide
    return tirx.Cast(vector_type(dtype, count), BINARY[op](tirx.Cast(wide, a), tirx.Cast(wide, b)))


def multiply_add(a: Value, b: Value, c: Value, dtype: str, count: int) -> Value:
    if "float" not in dtype:
        return arithmetic("add", arithmetic("mul", a, b, dtype, count), c, dtype, count)
    return intrinsic("llvm.fmuladd", vector_type(dtype, count), a, b, c)


def to_memory(value: Value, dtype: str, count: int) -> Value:
    return tirx.Cast(memory_type(dtype, count), value) if dtype == "bool" else value


def from_memory(value: Value, dtype: str, count: int) -> Value:
    return tirx.NE(value, constant(0, "int8", count)) if dtype == "bool" else value


def floor_divide(a: Value, b: Value, count: int) -> Value:
    zero = constant(0, "int64", count)
    rest = tirx.Mod(a, b)
    rounded_up = tirx.And(tirx.NE(rest, zero), tirx.LT(tirx.BitwiseXor(rest, b), zero))
    return tirx.Sub(tirx.Div(a, b), tirx.Cast(vector_type("int64", count), rounded_up))


def call(op: str, dtype: str, *args: Value) -> Value:
    return _new_call(_type(dtype), _operator(op), args, None, (), None)


# The Python constructor takes five times as long, over imports and conversions.
_new_call = tvm.get_global_func("ir.Call")
_operator = cache(tvm.ir.Op.get)


@cache
def _type(dtype: str) -> tvm.ir.Type:
    return tvm.ir.PointerType(tvm.ir.PrimType("void")) if dtype == "handle" else tvm.ir.PrimType(dtype)


@cache
def _immediate(number: int, dtype: str) -> Value:
    """For the few small numbers that describe vectors."""
    return tirx.IntImm(dtype, number)


@cache
def _intrinsic_id(name: str) -> Value:
    return tirx.IntImm("uint32", codegen.llvm_lookup_intrinsic_id(name))
