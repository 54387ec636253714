"""The patterns that pay on every target."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...symbolic import algebra as ix
from ...symbolic.algebra import Expr, Index
from .. import tracing
from ..importer import ops
from ..ir import dims, graph, nests, scalar
from ..ir.graph import (
    AssumeShape,
    Concat,
    Constant,
    Conv,
    ConvTranspose,
    Map,
    MatMul,
    Node,
    Reshape,
    compute,
    read,
)
from ..quantise import encoding
from ..quantise.weights import is_narrowable
from . import subsampling
from .patterns import Pass, Readers

# For `_is_harmless`: the range of scales and of a channel's weights, and the size of a shift over theirs.
_WIDEST, _LARGEST_SHIFT = 2.0**24, 32


def shared_passes() -> list[Pass]:
    return [
        Pass("canonicalise", [_rename_dims, _drop_copy, _sink_transpose, subsampling.split_stride]),
        Pass("fold", [_drop_copy, _fold_row, _fold_padding, _fold_affine, _split_phases]),
        Pass("subsample", [subsampling.hoist_stride, subsampling.join_stride]),
    ]


def empty_product(node: Node, readers: Readers) -> Node | None:
    """A product with no terms or no results, which no backend has a kernel for."""
    is_empty = isinstance(node, MatMul | Conv) and any(0 in x.shape for x in (node, *node.inputs))
    return compute(node.shape, lambda *_: scalar.const(0, node.dtype)) if is_empty else None


def _rename_dims(node: Node, readers: Readers) -> Node | None:
    """Compute a tensor with the dims that its readers know it by, so that they can be fused with it."""
    if not isinstance(node, AssumeShape) or readers[source := node.inputs[0]] != 1:
        return None
    if any(a != b and int in (type(a), type(b)) for a, b in zip(node.shape, source.shape, strict=True)):
        return None
    if isinstance(source, Map):
        renamed = compute(node.shape, lambda *i: graph.element_of(source, i))
        return replace(renamed, names=source.names)
    return replace(source, shape=node.shape) if isinstance(source, Conv) else None


def _drop_copy(node: Node, readers: Readers) -> Node | None:
    """A reshape of a reshape, or a view that moves nothing."""
    if isinstance(node, Reshape) and isinstance(node.inputs[0], Reshape | Constant):
        return graph.reshape(node.inputs[0], node.shape)
    if (
        isinstance(node, Map)
        and graph.is_view(node)
        and dims.same(node.size, (source := node.inputs[0]).size)
    ):
        here = nests.flatten(nests.positions(node.shape), node.shape)
        if nests.flatten(node.body.args, source.shape) == here:
            return graph.reshape(source, node.shape)
    return None


def _fold_row(node: Node, readers: Readers) -> Node | None:
    """A fixed row of a table, as a decoder's first token has, must not keep a second copy of it all."""
    if not (isinstance(node, Map) and graph.is_view(node) and isinstance(table := node.inputs[0], Constant)):
        return None
    row, width = node.body.args[:-1], table.shape[-1:]
    is_fixed = all(isinstance(i, int) and 0 <= i < n for i, n in zip(row, table.shape, strict=False))
    is_whole = node.body.args[-1:] == nests.positions(node.shape)[-1:] and node.shape[-1:] == width
    if not (is_fixed and is_whole and width == (node.size,)):
        return None
    return table.derive(("row", row, node.shape), node.shape, lambda x: x[row].reshape(node.shape))


def _order(node: Node) -> list[int] | None:
    """The permutation, if the node is a transpose."""
    if not isinstance(node, Map) or not graph.is_view(node) or len(node.body.args) != len(node.shape):
        return None
    unused = dict(enumerate(zip(node.body.args, node.inputs[0].shape, strict=True)))
    order = []
    for wanted in zip(nests.positions(node.shape), node.shape, strict=True):
        order.append(next((k for k, pair in unused.items() if pair == wanted), -1))
        unused.pop(order[-1], None)
    return None if unused else order


def _sink_transpose(node: Node, readers: Readers) -> Node | None:
    """Work on a transposed tensor before transposing it, until two transposes meet and cancel."""
    if not isinstance(node, Map | Concat):
        return None
    large = [x for x in node.inputs if isinstance(node, Concat) or sum(size != 1 for size in x.shape) > 2]
    orders = [_order(x) for x in large]
    if not orders or (order := orders[0]) is None or orders.count(order) < len(orders):
        return None
    if len(order) != len(node.shape):
        return None
    back = [order.index(k) for k in range(len(order))]

    def undone(items: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(items[k] for k in back)

    if isinstance(node, Concat):
        sources, offsets = tuple(x.inputs[0] for x in large), tuple(map(undone, node.offsets))
        return graph.transpose(
            Concat(undone(node.shape), node.dtype, sources, offsets, undone(node.steps)), order
        )

    def through(load: Expr) -> Expr:
        return read(load.data.inputs[0], undone(load.args)) if load.data in large else load

    if _order(node) is not None:
        joined = compute(node.shape, lambda *i: scalar.replace_loads(graph.element_of(node, i), through))
        return _drop_copy(joined, readers) or joined
    moved = compute(
        undone(node.shape),
        lambda *i: scalar.replace_loads(graph.element_of(node, [i[k] for k in order]), through),
    )
    return graph.transpose(moved, order)


def _fold_padding(node: Node, readers: Readers) -> Node | None:
    """Zeros put around an image become the padding of the convolution that reads it."""
    if not isinstance(node, Conv) or node.fill or (widths := zero_padding(node.inputs[0])) is None:
        return None
    if not all(isinstance(w, int) and w >= 0 for pair in widths for w in pair) or any(widths[0] + widths[-1]):
        return None
    (source,) = node.inputs[0].inputs
    padding = tuple((a + c, b + d) for (a, b), (c, d) in zip(node.padding, widths[1:-1], strict=True))
    return replace(node, inputs=(source, node.inputs[1]), padding=padding)


def zero_padding(pad: Node) -> list[tuple[Index, Index]] | None:
    """How many zeros a node puts before and after each axis of its input, if that is all that it does."""
    if not isinstance(pad, Map) or pad.body.op != "guard" or len(pad.inputs) != 1:
        return None
    (condition, load, fill), (source,) = pad.body.args, pad.inputs
    if load.op != "load" or len(load.args) != len(pad.shape) or fill is not scalar.const(0, pad.dtype):
        return None
    starts = [index - i for index, i in zip(load.args, nests.positions(pad.shape), strict=True)]
    widths = [
        (-b, dims.expand(new + b - old)) for b, new, old in zip(starts, pad.shape, source.shape, strict=True)
    ]
    padded = [k for k, pair in enumerate(widths) if pair != (0, 0)]
    needed = scalar.inside([load.args[k] for k in padded], [source.shape[k] for k in padded])
    return widths if condition in (needed, scalar.inside(load.args, source.shape)) else None


def _fold_affine(node: Node, readers: Readers) -> Node | None:
    """Scales and shifts of each channel, such as batch norm, become part of the weights and of one bias."""
    if (step := channel_step(node)) is None or readers[step[1]] != 1:
        return None
    op, product, factor = step
    shift = np.zeros(1)
    if (earlier := channel_step(product)) and earlier[0] == "add" and readers[earlier[1]] <= 1:
        _, product, shift = earlier
    elif op == "add":
        return None
    if not isinstance(product, Conv | ConvTranspose | MatMul) or not isinstance(
        weights := product.inputs[1], Constant
    ):
        return None
    if 0 in weights.shape or not _is_harmless(weights.value(), shift, factor if op == "mul" else np.ones(1)):
        tracing.missed(node.names, "is not folded into the weights", "that might change the result")
        return None
    if op == "mul" and is_narrowable(weights) and encoding.as_halves(weights.value()) is not None:
        tracing.missed(node.names, "is not folded into the weights", "they would no longer fit 16 bits")
        return None
    if op == "mul":
        scaled = Constant(
            weights.shape, weights.dtype, (), lambda: weights.value() * factor.astype(weights.dtype)
        )
        product = replace(product, inputs=(product.inputs[0], scaled))
    shift = shift * factor if op == "mul" else shift + factor
    if not shift.any():
        return product
    bias = graph.constant(shift.astype(node.dtype), node.dtype)
    return ops.broadcast(lambda x, b: scalar.apply("add", x, b), node.shape, product, bias)


def _is_harmless(weights: np.ndarray, shift: np.ndarray, scale: np.ndarray) -> bool:
    """Whether `(x @ weights + shift) * scale` may be regrouped, at the cost of a few roundings.

    The shift must not dwarf a channel's weights, since what follows may cancel it. The scale must leave the
    weights, and the products of any likely `x`, far from both ends of the floats' range.
    """
    columns = weights.reshape(-1, weights.shape[-1])
    with np.errstate(all="ignore"):
        norms, size = np.sqrt(np.einsum("kn,kn->n", columns, columns)), np.abs(scale)
        in_range = [(x > 1 / _WIDEST) & (x < _WIDEST) for x in (size, norms, norms * size)]
    return all(map(np.all, [*in_range, np.abs(shift) <= _LARGEST_SHIFT * norms]))


def channel_step(node: Node) -> tuple[str, Node, np.ndarray] | None:
    """("add" or "mul", x, a number for each channel), if the node is that."""
    if not isinstance(node, Map) or node.dtype not in ("float32", "float64") or not node.shape:
        return None
    op, here = node.body.op, nests.positions(node.shape)
    if op not in ("add", "sub", "mul", "div"):
        return None
    for x, other in [node.body.args] + ([node.body.args[::-1]] if op in ("add", "mul") else []):
        if x.op != "load" or x.args != here or node.inputs[x.data].shape != node.shape:
            continue
        if other.op == "const":
            values = np.array([other.data])
        elif other.op == "load" and isinstance(table := node.inputs[other.data], Constant):
            if table.size != node.shape[-1] or nests.flatten(other.args, table.shape) != here[-1]:
                continue
            values = table.value().astype("float64").ravel()
        else:
            continue
        with np.errstate(all="ignore"):
            values = -values if op == "sub" else 1 / values if op == "div" else values
        return "add" if op in ("add", "sub") else "mul", node.inputs[x.data], values
    return None


def _split_phases(node: Node, readers: Readers) -> Node | None:
    """A transposed convolution as plain ones: one for each remainder of an output's place by the strides."""
    if not isinstance(node, ConvTranspose):
        return None
    phases = list(np.ndindex(*node.strides))
    parts = tuple(_phase(node, phase) for phase in phases)
    if len(parts) == 1:
        return parts[0]
    offsets = tuple((0, *map(int, phase), 0) for phase in phases)
    return Concat(node.shape, node.dtype, parts, offsets, (1, *node.strides, 1))


def _phase(node: ConvTranspose, phase: Sequence[int]) -> Node:
    x, weights = node.inputs
    sizes = [
        dims.size(ix.ceil_div(n - int(p), s))
        for n, p, s in zip(node.shape[1:], phase, node.strides, strict=False)
    ]
    shape = (node.shape[0], *sizes, node.shape[-1])
    taps, starts, dilations, extents = [], [], [], []
    for k, (stride, dilation, crop) in enumerate(zip(node.strides, node.dilations, node.crops, strict=True)):
        count: Any = weights.shape[k]
        # Output `phase + q * stride` takes tap t from input `q + reach[t]`.
        reach = {t: (int(phase[k]) + crop - t * dilation) / stride for t in reversed(range(count))}
        found = [(t, int(distance)) for t, distance in reach.items() if distance.is_integer()]
        if not found or 0 in shape:
            return compute(shape, lambda *_: scalar.const(0, node.dtype))
        taps.append([t for t, _ in found])
        starts.append(found[0][1])
        dilations.append(found[1][1] - found[0][1] if len(found) > 1 else 1)
        extents.append(dims.size(sizes[k] + found[-1][1] - found[0][1]))
    image = graph.window(x, [0, *starts, 0], [x.shape[0], *extents, x.shape[-1]])
    rank = len(taps)
    return Conv(
        shape,
        node.dtype,
        (image, _pick_taps(weights, taps)),
        (1,) * rank,
        tuple(dilations),
        ((0, 0),) * rank,
        1,
    )


def _pick_taps(weights: Node, taps: list[list[int]]) -> Node:
    shape = (*map(len, taps), *weights.shape[-2:])
    if isinstance(weights, Constant):
        return weights.derive(("taps", str(taps)), shape, lambda array: array[np.ix_(*taps)])

    def element(*indices: Index) -> Expr:
        picked = [t[0] + i * (t[1] - t[0] if len(t) > 1 else 0) for t, i in zip(taps, indices, strict=False)]
        return read(weights, [*picked, *indices[-2:]])

    return compute(shape, element)
