"""Integers that are known only at run time, as rules see them: sizes, offsets and conditions on them.

A `Dim` is an index of symbolic/algebra.py: an int or a `Sym`, and arithmetic works alike on both. `==` says
whether two dims are *provably* equal; `equal` is the run-time question. Comparisons give a bool where bounds
decide them, and else a `Sym` that is 0 or 1.
"""

import itertools
import re
from collections.abc import Iterable
from functools import reduce
from typing import Any

from tvm import tirx

from ..symbolic import algebra as ix
from ..symbolic.algebra import Expr as Sym
from ..symbolic.algebra import Index as Dim
from ..symbolic.algebra import ceil_div as ceil_divide
from ..symbolic.algebra import equal, maximum, minimum, product, select

__all__ = ["Dim", "Sym", "ceil_divide", "equal", "maximum", "minimum", "product", "select"]

_serials = itertools.count(1)
# TVM walks a dim as a tree, so one that is built from itself again and again must not grow without bound.
_MOST_LEAVES = 64


class Symbol:
    """A variable in Relax's shapes. It is never negative, since Relax assumes so."""

    def __init__(self, name: str, *, is_size: bool = True) -> None:
        self.name = name
        self.is_size = is_size  # False for a loop counter or a value read from a tensor
        self.serial = next(_serials)
        self.var = tirx.Var(_identifier(name), "int64")
        self.dim = ix.symbol(self, is_size=True)

    def __repr__(self) -> str:
        return self.name


def _identifier(name: str) -> str:
    """TVM copies a symbol's name into CUDA source."""
    name = re.sub(r"\W", "_", name, flags=re.ASCII)
    return f"n_{name}" if name[:1].isdigit() else name


def symbols(values: Iterable[Any]) -> list[Symbol]:
    """Those that the values mention, the oldest first."""
    unknown = [value for value in values if isinstance(value, Sym)]
    if not unknown:
        return []
    return sorted((atom.data for atom in ix.symbols_in(*unknown)), key=lambda symbol: symbol.serial)


def is_static(values: Iterable[Any]) -> bool:
    return not any(isinstance(value, Sym) for value in values)


def proves(condition: Dim) -> bool:
    """Whether a condition is certain to hold."""
    return not isinstance(condition, Sym) and bool(condition)


def negate(condition: Dim) -> Dim:
    return 1 - condition if isinstance(condition, Sym) else not condition


def all_of(conditions: Iterable[Dim]) -> Dim:
    return reduce(minimum, [True, *conditions])


def any_of(conditions: Iterable[Dim]) -> Dim:
    return reduce(maximum, [False, *conditions])


def clamp(value: Dim, low: Dim, high: Dim) -> Dim:
    return minimum(maximum(value, low), high)


def is_short(dim: Dim) -> bool:
    return _leaves(dim) <= _MOST_LEAVES


def is_simple(dim: Dim) -> bool:
    """Whether a dim may stand in a Relax shape as it is: short, and plainly not negative."""
    if not isinstance(dim, Sym):
        return dim >= 0
    return is_short(dim) and all(
        coefficient > 0 and all(atom.op == "size" or _is_simple_quotient(atom) for atom in atoms)
        for atoms, coefficient in ix.terms(dim).items()
    )


def _is_simple_quotient(atom: Sym) -> bool:
    return atom.op == "index_div" and is_simple(atom.args[0]) and isinstance(atom.args[1], int)


def _leaves(dim: Dim) -> int:
    atoms = itertools.chain.from_iterable(ix.terms(dim))
    return sum(sum(map(_leaves, atom.args)) or 1 for atom in atoms)
