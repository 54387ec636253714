"""Narrow weights as float32, in registers."""

from collections.abc import Sequence
from typing import NamedTuple

from ...symbolic.algebra import Index
from ..ir import scalar
from . import maths, tir
from .code import Memory
from .evaluate import Code
from .tir import Value

# Roughly, for one vector, by storage.
INSTRUCTIONS = {"float16": 1, "bfloat16": 2, "int8": 2, "int4": 4}


class Scales(NamedTuple):
    """A group's, for each vector of a tile. A weight is `(level - zero) * scale`."""

    scale: Sequence[Value]
    zero: Sequence[Value] | None = None

    @classmethod
    def load(cls, code: Code, memories: Sequence[Memory], starts: Sequence[Index], lanes: int) -> "Scales":
        return cls(
            *([widened(code, code.load(x, k, lanes), x.dtype, lanes) for k in starts] for x in memories)
        )


def widened(code: Code, value: Value, dtype: str, count: int) -> Value:
    """float16 must be finite."""
    lanes = code.lanes(count)
    narrow = code.variable(value, dtype, lanes)
    if dtype == "float16" and not code.machine.has_halves:
        # LLVM would call a function for each lane. This moves the bits into place, and mends the exponent.
        moved = scalar.apply("shl", scalar.cast(scalar.reinterpret(narrow, "int16"), "int32"), 13)
        wide = maths.mul(scalar.reinterpret(scalar.apply("and", moved, ~0x70000000), "float32"), 2.0**112)
    else:
        wide = maths.expand(scalar.cast(narrow, "float32"))
    return code.hold(code.value(wide, lanes), "float32", count)


def nibbles(words: Value, term: int, lanes: int) -> Value:
    """One of the eight int4 in each word, the lowest first."""
    value = tir.reinterpret(words, tir.vector_type("int32", lanes))
    for op, bits in (("shl", 28 - 4 * term), ("shr", 28)):
        value = tir.BINARY[op](value, tir.constant(bits, "int32", lanes))
    return tir.cast(value, "float32", lanes)


def scaled(code: Code, levels: list[Value], scales: Scales | None, lanes: int) -> list[Value]:
    if scales and scales.zero:
        levels = [*map(tir.BINARY["sub"], levels, scales.zero)]
    if scales:
        levels = [*map(tir.BINARY["mul"], levels, scales.scale)]
    return [code.hold(value, "float32", lanes) for value in levels]
