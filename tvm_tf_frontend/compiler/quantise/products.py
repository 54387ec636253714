"""A float32 product with constant weights as a product of integers."""

from dataclasses import replace
from typing import Any

import numpy as np

from ...symbolic import algebra as ix
from ...symbolic.algebra import Expr
from ..importer.ops import broadcast, reduction
from ..ir import dims, graph, scalar
from ..ir.graph import Constant, Conv, MatMul, Node, Product
from ..ir.scalar import apply
from ..passes.patterns import Readers
from . import encoding, grids, integers
from .encoding import Encoded
from .grids import Dequantise, Grid
from .weights import constant, is_narrowable

# With fewer weights than this, quantising the operand costs more than it saves.
_FEWEST = 128
# With fewer terms or columns, a rotation would take a good part of the product's time.
_FEWEST_ROTATED = 256
# Orthogonal. Its rows all have the same sum, so a mean that all terms share does not become an outlier.
_HADAMARD = np.kron(*[0.5 - np.eye(4, dtype="float32")] * 2)


def is_quantisable(node: Node) -> bool:
    if not isinstance(node, Product) or node.dtype != "float32" or not isinstance(node.inputs[1], Constant):
        return False
    weights, terms = node.inputs[1], integers.terms_of(node)
    is_one_matrix = weights.size == terms * weights.shape[-1]
    is_sized = ix.estimate(weights.size) >= _FEWEST and ix.estimate(terms) <= integers.MOST_TERMS
    return is_one_matrix and is_sized and 0 not in node.shape and bool(np.isfinite(weights.value()).all())


def is_depthwise(node: Node) -> bool:
    return isinstance(node, Conv) and node.groups != 1 and node.inputs[1].shape[-2] == 1


def weights_to_the_right(node: Node, readers: Readers) -> Node | None:
    """Only a right operand is stored narrow."""
    if (
        not isinstance(node, MatMul)
        or not is_narrowable(node.inputs[0])
        or isinstance(node.inputs[1], Constant)
    ):
        return None
    rank = len(node.shape)
    order = [*range(rank - 2), rank - 1, rank - 2]
    inputs = tuple(graph.transpose(x, order) for x in reversed(node.inputs))
    return graph.transpose(replace(node, shape=tuple(node.shape[k] for k in order), inputs=inputs), order)


def with_static_scales(product: Product, x: Dequantise, mean: np.ndarray | None) -> Node:
    """The scales of `x` go into the weights. With its `mean`, their rounding errors leave no bias."""
    weights = _matrix(product)
    scale = x.grid.scale
    # A scale that all channels share need not move weights off a grid that they are on.
    common = scale.max()
    shares = _by_term(product, scale / common).astype("float32")
    rounded = _to_int8(product, weights * shares)
    assert rounded.scale is not None
    unit = rounded.scale[0].astype("float64") * common
    zero = x.grid.zero * rounded.levels.sum(0, "int64")
    if mean is not None:
        errors = rounded.values() / shares - weights
        zero = zero + (errors * _by_term(product, mean).astype("float32")).sum(0) / unit
    sums = _integer_product(product, x.inputs[0], rounded)
    if isinstance(sums, Conv):
        sums.fill = x.grid.zero
    return grids.dequantise(sums, Grid(unit, zero))


def with_dynamic_scales(product: Product) -> Node:
    """Each row of the operand gets a grid of its own at run time. For a convolution, each image does."""
    x, matrix = product.inputs[0], _matrix(product)
    if _is_worth_rotating(product, matrix):
        x, matrix = _rotated(x), (_HADAMARD @ matrix.reshape(len(_HADAMARD), -1)).reshape(matrix.shape)
    rounded = _to_int8(product, matrix)
    assert rounded.scale is not None
    axes = range(1, len(x.shape)) if isinstance(product, Conv) else [len(x.shape) - 1]
    low, high = (reduction(kind, x, axes) for kind in ("min", "max"))
    step = broadcast(_step, low.shape, low, high)
    zero = broadcast(_zero, low.shape, low, step)
    if isinstance(product, Conv):
        x, product = _padded(product), replace(product, padding=((0, 0),) * len(product.padding))
    inverse = broadcast(lambda s: apply("div", 1, s), step.shape, step)
    levels = broadcast(lambda *terms: grids.saturate(apply("fma", *terms)), x.shape, x, inverse, zero)
    sums = _integer_product(product, levels, rounded)
    offsets, scale = constant(-rounded.levels.sum(0, "int64").astype("float32")), constant(rounded.scale[0])

    def value(total: Expr, zero: Expr, offset: Expr, step: Expr, scale: Expr) -> Expr:
        centred = apply("fma", zero, offset, scalar.cast(total, "float32"))
        return apply("mul", apply("mul", centred, step), scale)

    return broadcast(value, product.shape, sums, zero, offsets, step, scale)


def _is_worth_rotating(product: Product, matrix: np.ndarray) -> bool:
    """Rotating both operands keeps their product, and turns an outlier into 16 of a quarter its size."""
    is_large = min(matrix.shape) >= _FEWEST_ROTATED and len(matrix) % len(_HADAMARD) == 0
    return isinstance(product, MatMul) and is_large and encoding.exact_int8(matrix) is None


def _rotated(x: Node) -> Node:
    """Terms that lie far apart are mixed, so that a vector's lanes never meet."""
    shape = (ix.product(x.shape[:-1]), len(_HADAMARD), x.shape[-1] // len(_HADAMARD))
    mixed = MatMul(shape, x.dtype, (constant(_HADAMARD[None]), graph.reshape(x, shape)))
    return graph.reshape(mixed, x.shape)


def _step(low: Expr, high: Expr) -> Expr:
    """The grid holds 0. With the tensor's value last, a NaN gets through to the results."""
    width = apply(
        "sub", *(apply("div", apply(op, 0, end), grids.TOP) for op, end in (("max", high), ("min", low)))
    )
    return apply("max", 1e-37, width)


def _zero(low: Expr, step: Expr) -> Expr:
    return scalar.call("nearbyint", apply("div", apply("max", 0, apply("mul", low, -1)), step))


def _padded(conv: Conv) -> Node:
    image, widths = conv.inputs[0], [(0, 0), *conv.padding, (0, 0)]
    shape = [
        dims.size(size + before + after) for size, (before, after) in zip(image.shape, widths, strict=True)
    ]
    return graph.window(image, [-before for before, _ in widths], shape)


def _matrix(product: Product) -> np.ndarray:
    weights: Any = product.inputs[1]
    return weights.value().reshape(-1, weights.shape[-1])


def _by_term(product: Product, channels: np.ndarray) -> np.ndarray:
    """A number for each channel of the operand, so that it broadcasts against the matrix of weights."""
    if channels.size == 1:
        return channels
    shape: Any = product.inputs[1].shape
    groups = product.groups if isinstance(product, Conv) else 1
    by_group = channels.reshape(groups, -1).T
    each = by_group if groups == 1 else by_group.repeat(shape[-1] // groups, 1)
    return np.tile(each, (ix.estimate(integers.terms_of(product)) // shape[-2], 1))


def _to_int8(product: Product, matrix: np.ndarray) -> Encoded:
    """The same on every target, so that all give the same sums."""
    rounding = encoding.with_headroom if integers.may_have_headroom(product) else encoding.to_int8
    return encoding.exact_int8(matrix) or rounding(matrix)


def _integer_product(product: Product, levels: Node, rounded: Encoded) -> Product:
    weights = constant(rounded.levels.reshape(product.inputs[1].shape))  # type: ignore[arg-type]
    return replace(product, dtype="int32", inputs=(levels, weights))
