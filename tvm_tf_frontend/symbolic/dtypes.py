"""Dtypes, by TensorFlow's names, and how each is stored and computed with."""

from functools import cache

import ml_dtypes
import numpy as np

INTEGERS = frozenset(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
HALVES = frozenset({"float16", "bfloat16"})
FLOATS = HALVES | {"float32", "float64"}
COMPLEX = frozenset({"complex64", "complex128"})
NUMERIC = INTEGERS | FLOATS | COMPLEX | {"bool"}
# What an input, an output or a variable may hold.
COMPILED = NUMERIC | {"string"}
# A graph's names for integers that stand for the levels of a range. Past the graph they are `plain`.
QUANTISED = frozenset({"qint8", "quint8", "qint16", "quint16", "qint32"})
# What a tensor may be if its elements are to be symbols.
SYMBOLIC = frozenset({"int32", "int64", "bool"})


def is_float(dtype: str) -> bool:
    return dtype in FLOATS


def plain(dtype: str) -> str:
    """The dtype in which compiled code holds a graph's tensor."""
    return dtype[1:] if dtype in QUANTISED else str(dtype)


@cache
def to_numpy(dtype: str) -> np.dtype:
    return np.dtype({"bfloat16": ml_dtypes.bfloat16, "string": object}.get(dtype, dtype))


@cache
def from_numpy(dtype: np.dtype) -> str:
    return "string" if dtype.kind in "OSU" else dtype.name


def real(dtype: str) -> str:
    """The dtype of each part of a complex number. TVM holds these as a last axis of 2."""
    return {"complex64": "float32", "complex128": "float64"}.get(dtype, dtype)


def complex_of(dtype: str) -> str:
    return "complex128" if dtype == "float64" else "complex64"


def working(dtype: str) -> str:
    """What to compute in: sums of halves lose too much."""
    return "float32" if dtype in HALVES else dtype


def item_size(dtype: str) -> int:
    return to_numpy(dtype).itemsize


def bits(dtype: str) -> int:
    return 8 * item_size(dtype)


def extremes(dtype: str) -> tuple[float, float]:
    """The least and the greatest value, infinities included."""
    if dtype in INTEGERS:
        return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    return (False, True) if dtype == "bool" else (-np.inf, np.inf)


def finite_extremes(dtype: str) -> tuple[float, float]:
    if dtype in FLOATS:
        largest = float(ml_dtypes.finfo(to_numpy(dtype)).max)
        return -largest, largest
    return extremes(dtype)
