"""Finding attention by its indices, so that it does not matter how a graph has reshaped and transposed it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ...symbolic import algebra as ix
from ...symbolic.algebra import Expr, Index
from .. import tracing
from ..ir import dims, graph, nests, scalar
from ..ir.graph import AssumeShape, Constant, Map, MatMul, Node, Reshape, Softmax, read
from ..passes.fuse import result
from ..passes.patterns import Pass, Readers
from . import maths
from .attention import Attention, key_axis, term_axis

# With fewer queries most lanes would be idle, and with fewer keys all the scores fit the cache.
_FEWEST_QUERIES, _FEWEST_KEYS = 32, 192
_WIDEST, _DEEPEST = 512, 32
_ZERO, _ONE = (scalar.const(x, "float32") for x in (0, 1))


def _attention(node: Node, readers: Readers) -> Node | None:
    if not _is_float_product(node):
        return None
    left, right = node.inputs
    if found := _weighted_values(node, left, right, readers):
        return found
    swapped = replace(node, shape=_swapped(node.shape))
    found = _weighted_values(swapped, _transposed(right), _transposed(left), readers)
    return found and _transposed(found)


def _weighted_values(node: Node, weights: Node, values: Node, readers: Readers) -> Attention | None:
    """The product of two nodes, if the first is a softmax along its rows."""
    *batch, row, _ = nests.positions(node.shape)
    rows, (length, columns) = node.shape[-2], values.shape[-2:]
    is_long = (
        ix.estimate(rows, _FEWEST_QUERIES) >= _FEWEST_QUERIES
        and ix.estimate(length, _FEWEST_KEYS) >= _FEWEST_KEYS
    )
    if not is_long or not _is_narrow(columns) or isinstance(values, Constant):
        return None
    assert isinstance(row, Expr)
    key = key_axis(length)
    weight = _inlined(weights, [*_broadcast(batch, weights), row, key], {row, key})
    probability = _only_load(weight, lambda x: isinstance(x, Softmax) and not x.is_logarithm, readers)
    if probability is None or not _is_along(probability, probability.data.axis, key):
        return None
    score = _inlined(probability.data.inputs[0], probability.args, {row, key})
    product = _only_load(score, _is_float_product, readers)
    if product is None:
        return None
    operands = _queries_and_keys(product, row, key)
    masks = _masks(weight, probability)
    if not operands or not masks or any(map(maths.calls_library, (score, *masks))):
        tracing.missed(node.names, "is not fused with its softmax", "that is not of the usual form")
        return None
    query, first_key = operands
    inputs = [first_key.data, values]

    def flat(load: Expr) -> Expr:
        inputs.extend([load.data] * (load.data not in inputs))
        return scalar.load(inputs.index(load.data), [nests.flatten(load.args, load.data.shape)], load.dtype)

    score = scalar.substitute(score, {product: result("float32")})
    bodies = [scalar.replace_loads(body, flat) for body in (query, score, *masks)]
    starts = (
        nests.flatten(first_key.args, first_key.data.shape),
        nests.flatten([*_broadcast(batch, values), 0, 0], values.shape),
    )
    return Attention(
        node.shape, node.dtype, tuple(inputs), length, first_key.data.shape[-1], *starts, *bodies
    )


def _queries_and_keys(product: Expr, row: Expr, key: Expr) -> tuple[Expr, Expr] | None:
    """Loads of a query's term, and of the first key from a tensor [..., key, term]."""
    (left, right), (*batch, i, j) = product.data.inputs, product.args
    if _is_along(product, -2, key):
        queries, keys, position = _transposed(right), left, j
    elif _is_along(product, -1, key):
        queries, keys, position = left, _transposed(right), i
    else:
        return None
    first = scalar.load(keys, [*_broadcast(batch, keys), 0, 0], keys.dtype)
    if row in first.axes or not _is_narrow(keys.shape[-1]):
        return None
    return read(queries, [*_broadcast(batch, queries), position, term_axis(keys.shape[-1])]), first


def _masks(weight: Expr, probability: Expr) -> tuple[Expr, Expr] | None:
    """If the weight is a probability times a factor where it is kept, and else 0: those two."""
    is_kept = scalar.TRUE
    if weight.op == "select" and weight.args[2] is _ZERO:
        is_kept, weight = weight.args[:2]
    others = [x for x in weight.args if x is not probability] if weight.op == "mul" else []
    factor = _ONE if weight is probability else others[0] if len(others) == 1 else None
    return None if factor is None or probability in scalar.loads(factor, is_kept) else (factor, is_kept)


def _inlined(node: Node, at: Sequence[Index], axes: set[Expr], depth: int = 0) -> Expr:
    """An element, with each map written out that would hold a number for every query and key."""
    load = read(node, at)
    if depth == _DEEPEST or not axes <= load.axes:
        return load
    if isinstance(node, Reshape):
        source = node.inputs[0]
        at = at if isinstance(node, AssumeShape) else nests.reindex(at, node.shape, source.shape)
        return _inlined(source, at, axes, depth + 1)
    if not isinstance(node, Map) or any(x.op == "reduce" for x in ix.walk(node.body)):
        return load
    return scalar.replace_loads(
        graph.element_of(node, at), lambda x: _inlined(x.data, x.args, axes, depth + 1)
    )


def _only_load(body: Expr, is_wanted: Callable[[Any], bool], readers: Readers) -> Expr | None:
    """Of a node that nothing else needs."""
    found = [load for load in scalar.loads(body) if load.dtype == "float32" and is_wanted(load.data)]
    return found[0] if len(found) == 1 and readers[found[0].data] == 1 else None


def _is_along(load: Expr, axis: int, key: Expr) -> bool:
    """Whether the keys are that whole axis of a tensor, and no other."""
    others = [*load.args]
    is_whole = others.pop(axis) is key and dims.same(load.data.shape[axis], ix.extent(key))
    return is_whole and not any(key in ix.axes_in(index) for index in others)


def _is_float_product(node: Node) -> bool:
    return isinstance(node, MatMul) and all(
        x.dtype == "float32" and 0 not in x.shape for x in (node, *node.inputs)
    )


def _is_narrow(size: Index) -> bool:
    return isinstance(size, int) and 1 < size <= _WIDEST


def _broadcast(batch: Sequence[Index], node: Node) -> list[Index]:
    return [0 if size == 1 else i for i, size in zip(batch, node.shape, strict=False)]


def _swapped(items: Sequence[Any]) -> tuple[Any, ...]:
    return (*items[:-2], items[-1], items[-2])


def _transposed(node: Node) -> Node:
    return graph.transpose(node, _swapped(range(len(node.shape))))


PASS = Pass("attention", [_attention])
