"""Shapes as loop nests: flat addresses, and reshaping a nest to suit the addresses inside it."""

import math
from collections.abc import Sequence
from typing import Any

from ...symbolic import algebra as ix
from ...symbolic.algebra import Expr, Index, Shape
from . import dims, scalar

_SHORTEST_RUN = 8


def positions(shape: Sequence[Index], name: str = "out") -> tuple[Index, ...]:
    """The indices of one element of a tensor. Every tensor of this shape uses the same axes."""
    return tuple(0 if size == 1 else ix.axis((name, k), size) for k, size in enumerate(shape))


def axes_among(indices: Sequence[Index]) -> list[Expr]:
    return [index for index in indices if isinstance(index, Expr)]


def at(shape: Sequence[Index], indices: Sequence[Index], name: str = "out") -> dict[Expr, Index]:
    """The substitution that picks one element."""
    pairs = zip(positions(shape, name), indices, strict=True)
    return {axis: index for axis, index in pairs if isinstance(axis, Expr)}


def flatten(indices: Sequence[Index], shape: Sequence[Index]) -> Index:
    address: Index = 0
    for index, size in zip(indices, shape, strict=True):
        address = address * size + index
    return address


def unflatten(address: Index, shape: Sequence[Index]) -> tuple[Index, ...]:
    indices: list[Index] = []
    for k in reversed(range(len(shape))):
        outermost = all(size == 1 for size in shape[:k])
        above = 0 if outermost else address if shape[k] == 1 else address // shape[k]
        indices.append(0 if shape[k] == 1 else address - above * shape[k])
        address = above
    return tuple(reversed(indices))


def reindex(indices: Sequence[Index], shape: Shape, other: Shape) -> tuple[Index, ...]:
    """Where the same element is after a reshape. Axes that the reshape leaves alone keep their indices."""
    old = [(index, size) for index, size in zip(indices, shape, strict=True) if size != 1]
    new = [size for size in other if size != 1]
    front: list[Index] = []
    back: list[Index] = []
    while old and new and old[0][1] == new[0]:
        front.append(old.pop(0)[0])
        del new[0]
    while old and new and old[-1][1] == new[-1]:
        back.insert(0, old.pop()[0])
        del new[-1]
    middle = unflatten(flatten([index for index, _ in old], [size for _, size in old]), new)
    found = iter([*front, *middle, *back])
    return tuple(0 if size == 1 else next(found) for size in other)


def invert(address: Index, axes: Sequence[Expr], position: Index, size: Index) -> dict[Expr, Index] | None:
    """The axes' values at which `address` is `position`, if it visits each of `size` places exactly once."""
    by_stride = {ix.stride(address, axis): axis for axis in axes}
    ordered: list[Expr] = []
    step: Index = 1
    while step in by_stride:
        ordered.insert(0, by_stride.pop(step))
        step = step * ix.extent(ordered[0])
    shape = [ix.extent(axis) for axis in ordered]
    if len(ordered) != len(axes) or not dims.same(step, size) or flatten(ordered, shape) != address:
        return None
    return dict(zip(ordered, unflatten(position, shape), strict=True))


def split(axes: Sequence[Expr], values: Sequence[Index]) -> tuple[list[Expr], list[Any]]:
    """Split every axis that is divided by a factor of its extent, so that the division goes.

    Where the two only share a large factor, the division leaves the inner part, which can be vectorised.
    """
    axes, values = list(axes), list(values)
    while found := next(filter(None, (_split_point(value, axes) for value in ix.walk(*values))), None):
        whole, outer, inner = found
        axes[axes.index(whole) : axes.index(whole) + 1] = [outer, inner]
        values = _substituted(values, {whole: outer * ix.extent(inner) + inner})
    return axes, values


def merge(axes: Sequence[Expr], values: Sequence[Index]) -> tuple[list[Expr], list[Any]]:
    """Join neighbouring axes wherever the values use them only as the digits of one number."""
    axes, values = list(axes), _substituted(values, {})
    for k in reversed(range(1, len(axes))):
        outer, inner = axes[k - 1 : k + 1]
        both = ix.fresh_axis(ix.extent(outer) * ix.extent(inner))
        joined = _substituted(values, {outer: 0, inner: both})
        if _substituted(joined, {both: outer * ix.extent(inner) + inner}) == values:
            axes[k - 1 : k + 1], values = [both], joined
    return axes, values


def _split_point(value: Expr, axes: Sequence[Expr]) -> tuple[Expr, Expr, Expr] | None:
    if value.op != "index_div":
        return None
    numerator, divisor = value.args
    for whole in axes:
        step = ix.stride(numerator, whole)
        inner = None if step is None else ix.exact_quotient(divisor, step)
        if isinstance(inner, int) and isinstance(size := ix.extent(whole), int) and size % (inner or 1):
            inner = common if (common := math.gcd(size, inner)) >= _SHORTEST_RUN else None
        outer = None if inner is None else ix.exact_quotient(ix.extent(whole), inner)
        if inner is not None and outer is not None and not {inner, outer} & {0, 1}:
            return whole, ix.fresh_axis(outer), ix.fresh_axis(inner)
    return None


def _substituted(values: Sequence[Index], mapping: dict[Expr, Index]) -> list[Any]:
    done = scalar.substitutions(values, mapping)
    return [done.get(value, value) for value in values]
