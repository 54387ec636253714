"""Products of 8-bit integers, which sum in int32."""

from dataclasses import replace
from typing import Any

import numpy as np

from ...symbolic import algebra as ix
from ..importer.ops import reduction
from ..ir import graph, nests, scalar
from ..ir.graph import Constant, Conv, Map, Node, Product, Reshape, compute, read
from ..passes.patterns import Readers
from . import encoding
from .weights import constant

# No sum of this many products overflows.
MOST_TERMS = 2**31 // (255 * 128)


def is_integer_product(node: Node) -> bool:
    return isinstance(node, Product) and (node.dtype, node.inputs[1].dtype) == ("int32", "int8")


def terms_of(product: Product) -> ix.Index:
    shape = product.inputs[1].shape
    return ix.product(shape[:-1]) if isinstance(product, Conv) else shape[-2]


def may_have_headroom(product: Product) -> bool:
    """Whether its sum is of whole blocks of eight terms, and its columns fill most of a vector."""
    *_, channels, columns = product.inputs[1].shape
    groups = product.groups if isinstance(product, Conv) else 1
    return (
        isinstance(product.inputs[1], Constant) and channels % 8 == 0 and ix.estimate(columns) >= 12 * groups
    )


def has_headroom(product: Product) -> bool:
    """Whether its weights are such that no four terms' sum can overflow int16."""
    weights: Any = product.inputs[1]
    if not may_have_headroom(product):
        return False
    return bool(
        encoding.short_sums(weights.value().reshape(-1, weights.shape[-1]).astype("int16")).max() <= 128
    )


def column_sums(product: Product) -> Node:
    """Of the right operand, in int32. They broadcast against the result."""
    right = product.inputs[1]
    axes = tuple(range(len(right.shape) - 1)) if isinstance(product, Conv) else (len(right.shape) - 2,)
    if isinstance(right, Constant):
        return constant(right.value().sum(axes, "int32", keepdims=True))
    return reduction("sum", graph.cast(right, "int32"), axes)


def narrow_operands(node: Node, readers: Readers) -> Node | None:
    """A product of bytes that the graph has widened, as a product of those bytes."""
    if not isinstance(node, Product) or node.dtype not in ("int32", "float32") or is_integer_product(node):
        return None
    if any(0 in x.shape for x in node.inputs):
        return None
    # int32 wraps as TensorFlow's does, but float32 would not.
    if node.dtype == "float32" and ix.estimate(terms_of(node), MOST_TERMS + 1) > MOST_TERMS:
        return None
    left = _unwidened(node.inputs[0], ("uint8", "int8"))
    right = left and _unwidened(node.inputs[1], ("int8",))
    if left is None or right is None:
        return None
    return graph.cast(replace(node, dtype="int32", inputs=(left, right)), node.dtype)


def _unwidened(node: Node, wanted: tuple[str, ...]) -> Node | None:
    if isinstance(node, Constant):
        with np.errstate(invalid="ignore"):
            narrow = node.value().astype("int8")
        return constant(narrow) if (narrow == node.value()).all() else None
    if node.dtype in wanted:
        return node
    if not isinstance(node, Reshape | Map) or len(node.inputs) != 1:
        return None
    if isinstance(node, Reshape):
        source = _unwidened(node.inputs[0], wanted)
        return source and graph.reshape(source, node.shape)
    load = node.body
    while load.op == "cast" and load.dtype in ("int16", "int32", "int64", "float32"):
        load = load.args[0]
    if (
        load.op != "load"
        or scalar.loads(*load.args)
        or (source := _unwidened(node.inputs[0], wanted)) is None
    ):
        return None
    if source.shape == node.shape and load.args == nests.positions(node.shape):
        return source
    return compute(node.shape, lambda *_: read(source, load.args))
