"""Tensors as integers on a grid: the two nodes that convert, and the patterns that keep tensors narrow."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...symbolic import algebra as ix
from ...symbolic.algebra import Expr, Index
from ..ir import nests, scalar
from ..ir.graph import Concat, Constant, FakeQuantise, Map, Node, Reshape, compute, read
from ..passes.patterns import Pass, Readers
from ..passes.rewrite import channel_step
from .weights import constant

TOP = 255
# Adding it leaves the nearest integer in a float32's low bits.
_ROUNDER = 2.0**23


@dataclass(frozen=True, eq=False)
class Grid:
    """Level q stands for `(q - zero) * scale`. Each is one number, or one for each place on the last axis.

    For uint8 there is one `zero`, a level, so that padding is exact.
    """

    scale: np.ndarray
    zero: Any

    @property
    def ends(self) -> tuple[np.ndarray, np.ndarray]:
        """Those values beyond which all round to the first level, or to the last."""
        return (0.49 - self.zero) * self.scale, (TOP - 0.49 - self.zero) * self.scale

    def __repr__(self) -> str:
        return f"Grid({self.scale.size} scales up to {self.scale.max():.3g}, zero {np.mean(self.zero):.4g})"


@dataclass(eq=False, repr=False)
class Quantise(Node):
    """The nearest level, as uint8. NaN becomes level 0."""

    grid: Grid


@dataclass(eq=False, repr=False)
class Dequantise(Node):
    """The values of levels, or of a product's sums, as float32."""

    grid: Grid


def dequantise(levels: Node, grid: Grid) -> Dequantise:
    return Dequantise(levels.shape, "float32", (levels,), grid)


def round_trip(x: Node, grid: Grid) -> Dequantise:
    """The values on a grid of bytes: on this one, unless they are on one already."""
    if isinstance(x, Dequantise) and is_narrow(x):
        return x
    return dequantise(_quantise(x, grid), grid)


def is_narrow(x: Node) -> bool:
    return isinstance(x, Dequantise) and x.inputs[0].dtype == "uint8"


def _quantise(x: Node, grid: Grid) -> Node:
    if not isinstance(x, Concat) or x.steps[-1] != 1:
        return Quantise(x.shape, "uint8", (x,), grid)

    def part_of(part: Node, start: Any) -> Node:
        scale = grid.scale if grid.scale.size == 1 else grid.scale[start : start + part.shape[-1]]
        return _quantise(part, Grid(scale, grid.zero))

    parts = (part_of(part, offsets[-1]) for part, offsets in zip(x.inputs, x.offsets, strict=True))
    return replace(x, dtype="uint8", inputs=tuple(parts))


def trained_grid(node: Node, readers: Readers) -> Node | None:
    """The range that training has found for a tensor is its grid."""
    if not isinstance(node, FakeQuantise) or not node.first <= 0 <= node.last <= node.first + TOP:
        return None
    x, high = node.inputs[0], node.last * node.step
    if node.last < node.first + TOP:
        x = compute(x.shape, lambda *i: scalar.apply("min", read(node.inputs[0], i), high))
    return dequantise(
        Quantise(x.shape, "uint8", (x,), grid := Grid(np.array([node.step]), -node.first)), grid
    )


# Moving a Dequantise later


def sink(node: Node, readers: Readers) -> Node | None:
    """The same values, with the work done on the levels or folded into the grid."""
    if not node.inputs or not any(isinstance(x, Dequantise) for x in node.inputs):
        return None
    if (step := channel_step(node)) and isinstance(source := step[1], Dequantise) and not is_narrow(source):
        return _folded(step[0], source, step[2])
    grids = [x.grid for x in node.inputs if isinstance(x, Dequantise) and is_narrow(x)]
    if len(grids) < len(node.inputs):
        return None
    if isinstance(node, Concat):
        return _joined(node, grids)
    (source, *others), grid = node.inputs, grids[0]
    if others or (grid.scale.size > 1 and node.shape[-1:] != source.shape[-1:]):
        return None
    if isinstance(node, Reshape):
        return dequantise(replace(node, dtype="uint8", inputs=source.inputs), grid)
    if (clamp := _clamp(node)) and _is_idle(clamp, grid):
        return source
    body = _on_levels(node.body, grid, nests.positions(node.shape)[-1:]) if isinstance(node, Map) else None
    return None if body is None else dequantise(Map(node.shape, "uint8", source.inputs, body), grid)


def _folded(op: str, sums: Dequantise, numbers: np.ndarray) -> Node | None:
    scale, zero = sums.grid.scale, sums.grid.zero
    if not np.isfinite(numbers).all() or (op == "mul" and not numbers.all()):
        return None
    return replace(
        sums,
        grid=Grid(scale * numbers, zero) if op == "mul" else Grid(scale, zero - numbers / scale),
        names=(),
    )


def _joined(node: Concat, grids: Sequence[Grid]) -> Node | None:
    if len({grid.zero for grid in grids}) > 1 or not isinstance(node.shape[-1], int) or node.steps[-1] != 1:
        return None
    scale = np.zeros(node.shape[-1])
    for part, offsets, grid in zip(node.inputs, node.offsets, grids, strict=True):
        channels = scale[offsets[-1] :][: part.shape[-1]]
        if channels.any() and (channels != grid.scale).any():
            return None
        channels[:] = grid.scale
    levels = replace(node, dtype="uint8", inputs=tuple(x.inputs[0] for x in node.inputs))
    return dequantise(levels, Grid(scale, grids[0].zero))


def _on_levels(value: Expr, grid: Grid, channel: Sequence[Index]) -> Expr | None:
    """An expression that only picks among elements, on their levels."""
    if value.op == "load":
        keeps_scale = grid.scale.size == 1 or value.args[-1:] == tuple(channel)
        return scalar.load(value.data, value.args, "uint8") if keeps_scale else None
    if value.op == "const":
        return scalar.const(grid.zero, "uint8") if value.data == 0 else None
    if (
        value.op == "reduce"
        and value.data == "max"
        and all(isinstance(ix.extent(x), int) for x in value.args[1:])
    ):
        body = value.args[0]
        # Padding never wins a maximum.
        if body.op == "guard" and body.args[2].op == "const" and body.args[2].data < -1e38:
            inner = _on_levels(body.args[1], grid, channel)
            picked = None if inner is None else scalar.guard(body.args[0], inner, scalar.const(0, "uint8"))
        else:
            picked = _on_levels(body, grid, channel)
        return None if picked is None else scalar.reduce("max", picked, value.args[1:])
    if value.op == "guard" and not scalar.loads(value.args[0]):
        a, b = (_on_levels(x, grid, channel) for x in value.args[1:])
        return None if a is None or b is None else scalar.guard(value.args[0], a, b)
    return None


def _clamp(node: Node) -> tuple[float, float] | None:
    """The bounds, if the node only clamps its input to constants."""
    if not isinstance(node, Map) or len(node.inputs) != 1 or node.inputs[0].shape != node.shape:
        return None
    value, low, high = node.body, -np.inf, np.inf
    while (
        value.op == "select" and value.args[0].op == "lt" and set(value.args[0].args) == set(value.args[1:])
    ):
        (smaller, _), chosen = value.args[0].args, value.args[1]
        bound, value = sorted(value.args[1:], key=lambda x: x.op != "const")
        if bound.op != "const":
            return None
        low, high = (low, min(high, bound.data)) if chosen is smaller else (max(low, bound.data), high)
    is_whole = value.op == "load" and value.args == nests.positions(node.shape)
    return (low, high) if is_whole and low < high else None


def _is_idle(clamp: tuple[float, float], grid: Grid) -> bool:
    return bool(clamp[0] <= grid.ends[0].min() and grid.ends[1].max() <= clamp[1])


# Taking the nodes apart


def saturate(x: Expr) -> Expr:
    """The nearest uint8."""
    within = scalar.apply("min", scalar.apply("max", x, 0), TOP)
    return scalar.cast(scalar.reinterpret(scalar.apply("add", within, _ROUNDER), "int32"), "uint8")


def _expand_quantise(node: Node, readers: Readers) -> Node | None:
    """All the scales and shifts on the way from the sums to the levels become one multiply-add a term."""
    if not isinstance(node, Quantise):
        return None
    (x,), names = node.inputs, node.names
    while (clamp := _clamp(x)) and _is_idle(clamp, node.grid):
        x, names = x.inputs[0], (*x.names, *names)
    terms, shift = _linear(x, 1 / node.grid.scale, readers)
    names = tuple(dict.fromkeys([*(name for _, _, own in terms for name in own), *names]))
    pairs = [(source, factor) for source, factor, _ in terms]
    return replace(_affine(node.shape, pairs, shift + node.grid.zero, saturate), names=names)


def _linear(x: Node, factor: Any, readers: Readers) -> tuple[list[tuple[Node, Any, tuple[str, ...]]], Any]:
    """`x * factor` as (tensor, factor, the bindings passed on the way) for each term, and a constant."""
    if isinstance(x, Dequantise):
        return [
            (x.inputs[0], x.grid.scale * factor, () if is_narrow(x) else x.names)
        ], -x.grid.zero * x.grid.scale * factor
    if readers[x] == 1 and (step := channel_step(x)) and np.isfinite(step[2]).all():
        op, source, numbers = step
        terms, shift = _linear(source, factor * numbers if op == "mul" else factor, readers)
        shift = shift if op == "mul" else shift + numbers * factor
    elif readers[x] == 1 and _is_sum(x):
        (first, a), (second, b) = (_linear(source, factor, readers) for source in x.inputs)
        terms, shift = first + second, a + b
    else:
        return [(x, factor, ())], 0
    return [(source, own, (*names, *x.names)) for source, own, names in terms], shift


def _is_sum(x: Node) -> bool:
    if not isinstance(x, Map) or x.body.op != "add" or len(x.inputs) != 2:
        return False
    here = nests.positions(x.shape)
    is_whole = all(source.shape == x.shape and not isinstance(source, Constant) for source in x.inputs)
    return is_whole and all(load.op == "load" and load.args == here for load in x.body.args)


def _expand_dequantise(node: Node, readers: Readers) -> Node | None:
    if not isinstance(node, Dequantise):
        return None
    grid, (levels,) = node.grid, node.inputs
    if not is_narrow(node):
        return _affine(node.shape, [(levels, grid.scale)], -grid.zero * grid.scale)
    scale = _by_channel(grid.scale)

    def value(*i: Index) -> Expr:
        """Zero stays exactly 0."""
        steps = scalar.cast(read(levels, i), "float32")
        return scalar.apply(
            "mul", scalar.apply("sub", steps, grid.zero) if grid.zero else steps, read(scale, i[-1:])
        )

    return compute(node.shape, value)


def _affine(shape: ix.Shape, terms: Sequence[tuple[Node, Any]], shift: Any, finish: Any = lambda x: x) -> Map:
    factors, offset = [_by_channel(factor) for _, factor in terms], _by_channel(shift)

    def element(*i: Index) -> Expr:
        total = read(offset, i[-1:])
        for (source, _), factor in zip(terms, factors, strict=True):
            total = scalar.apply("fma", scalar.cast(read(source, i), "float32"), read(factor, i[-1:]), total)
        return finish(total)

    return compute(shape, element)


def _by_channel(numbers: Any) -> Constant:
    return constant(np.array(numbers, "float32", ndmin=1))


EXPANSION = [Pass("quantisers", [_expand_quantise]), Pass("dequantisers", [_expand_dequantise])]
