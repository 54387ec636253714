"""Choosing an algorithm for each product and convolution, and laying out its weights."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from ...symbolic import algebra as ix
from ...symbolic.algebra import Expr, Index
from .. import tracing
from ..importer.ops import broadcast
from ..ir import dims, graph, nests, scalar
from ..ir.graph import Constant, Conv, MatMul, Node, Product, compute, read
from ..options import Options
from ..passes.patterns import Pass, Pattern, Readers
from ..passes.rewrite import empty_product
from ..quantise import integers, weights
from . import depthwise, products, split_k, tying, winograd
from .dots import Dot
from .machine import Cpu
from .products import Contraction
from .schedule import Halo

# Fewer weights than this may as well be stored in several layouts.
_FEWEST_SHARED = 1 << 17


def passes(machine: Cpu, options: Options) -> list[Pass]:
    fastest = [partial(_winograd, machine=machine)] * options.winograd
    convolutions: list[Pattern] = [
        partial(_depthwise, machine=machine),
        *fastest,
        partial(_convolution, machine=machine),
    ]
    patterns: list[Pattern] = [
        empty_product,
        split_k.split_k,
        partial(_matmul, machine=machine),
        *convolutions,
    ]
    return [
        Pass("operands", [partial(_dot_operand, machine=machine)]),
        Pass("lower", patterns),
        *tying.passes(),
    ]


def _dot(product: Product, machine: Cpu) -> Dot | None:
    if not integers.is_integer_product(product):
        return None
    return machine.dot(has_headroom=machine.dots[0].short is not None and integers.has_headroom(product))


def _dot_operand(node: Node, readers: Readers, machine: Cpu) -> Node | None:
    """The left operand of a product of integers, in the dtype that this CPU's instruction takes."""
    if not isinstance(node, Product) or (dot := _dot(node, machine)) is None:
        return None
    if (left := node.inputs[0]).dtype == (wanted := dot.left):
        return None
    if wanted == "int16":
        return replace(node, inputs=(graph.cast(left, wanted), node.inputs[1]))
    shift = 128 if wanted == "uint8" else -128
    flipped = broadcast(lambda x: scalar.apply("xor", scalar.reinterpret(x, wanted), shift), left.shape, left)
    sums = replace(node, inputs=(flipped, node.inputs[1]))
    if isinstance(sums, Conv):
        sums.fill += shift

    def corrected(total: Expr, column_sum: Expr) -> Expr:
        return scalar.apply("sub", total, scalar.apply("mul", column_sum, shift))

    return broadcast(corrected, node.shape, sums, integers.column_sums(node))


def _matmul(node: Node, readers: Readers, machine: Cpu) -> Node | None:
    if not isinstance(node, MatMul):
        return None
    a, b = node.inputs
    *batch, row, _ = nests.positions(node.shape)
    depth = a.shape[-1:]
    (term,) = nests.positions(depth, "depth")
    a_batch, b_batch = (
        [0 if size == 1 else i for i, size in zip(batch, x.shape, strict=False)] for x in (a, b)
    )
    dot = _dot(node, machine)
    a, left = products.look_through(
        a, [*a_batch, row, term], nests.axes_among([term]), contiguous=dot is not None
    )
    matrices = graph.reshape(b, (ix.product(b.shape[:-2]), 1, *b.shape[-2:]))
    work = Contraction(
        node.shape, node.dtype, depth, a, left, matrices, nests.flatten(b_batch, b.shape[:-2]), dot
    )
    is_shared = isinstance(b, Constant) and ix.estimate(b.size) >= _FEWEST_SHARED
    return products.lower(replace(work, is_shared=is_shared), node.storage, machine)


def _winograd(conv: Node, readers: Readers, machine: Cpu) -> Node | None:
    fast = winograd.lower(conv, machine) if isinstance(conv, Conv) else None
    if fast is None:
        return None
    assert isinstance(conv, Conv)
    channels, columns = conv.inputs[1].shape[2:]
    if products.narrow_matrices(graph.reshape(conv.inputs[1], (1, 3, 3 * channels, columns)), conv.storage):
        tracing.missed(conv.names, "does not use Winograd", "its weights are narrow")
        return None
    return fast


def _convolution(conv: Node, readers: Readers, machine: Cpu) -> Node | None:
    if not isinstance(conv, Conv):
        return None
    image, filters = conv.inputs
    *window, channels, _ = filters.shape
    rank, groups = len(window), conv.groups
    sizes = [
        dims.size(size + before + after)
        for size, (before, after) in zip(image.shape[1:], conv.padding, strict=False)
    ]
    starts = [0, *(-before for before, _ in conv.padding), 0]
    image = graph.window(image, starts, [image.shape[0], *sizes, image.shape[-1]], conv.fill)
    columns = conv.shape[-1] // groups
    shape = conv.shape if groups == 1 else (conv.shape[0], groups, *conv.shape[1:-1], columns)
    n, *places, _ = nests.positions(shape)
    group = places.pop(0) if groups > 1 else 0

    def address(terms: Sequence[Index]) -> Index:
        pixel = [
            i * s + t * d for i, s, t, d in zip(places, conv.strides, terms, conv.dilations, strict=False)
        ]
        return nests.flatten([n, *pixel, group * channels + terms[-1]], image.shape)

    # The run takes in as many axes of the window as lie one after another in the image.
    for outer in range(rank + 1):
        inner = (*window[outer:], channels)
        depth = (*window[:outer], ix.product(inner))
        *taps, term = nests.positions(depth, "depth")
        left = address([*taps, *nests.unflatten(term, inner)])
        stride = 1 if isinstance(term, int) else ix.stride(left, term)
        if stride == 1 or (stride is not None and not integers.is_integer_product(conv)):
            break
    matrices = graph.reshape(filters, (ix.product(depth[:-1]), depth[-1], groups, columns))
    work = Contraction(
        shape,
        conv.dtype,
        depth,
        image,
        left,
        graph.transpose(matrices, (2, 0, 1, 3)),
        group,
        _dot(conv, machine),
    )
    if groups == 1 and rank == 2 and isinstance(window[0], int):
        work = replace(work, rows_read=Halo(conv.strides[0], 0, (window[0] - 1) * conv.dilations[0]))
    product = products.lower(work, conv.storage, machine)
    if groups == 1:
        return product
    return graph.reshape(graph.transpose(product, (0, *range(2, rank + 2), 1, rank + 2)), conv.shape)


def _depthwise(conv: Node, readers: Readers, machine: Cpu) -> Node | None:
    if not isinstance(conv, Conv):
        return None
    image, filters = conv.inputs
    *window, channels, columns = filters.shape
    if channels != 1 or conv.groups == 1 or not all(isinstance(size, int) for size in filters.shape):
        return None
    multiplier = columns // conv.groups
    if ix.estimate(multiplier) >= 16:
        return None
    if multiplier != 1:
        source = image
        image = compute((*image.shape[:-1], columns), lambda *i: read(source, [*i[:-1], i[-1] // multiplier]))
    filters = weights.decoded(filters, conv.storage)
    if len(window) > 2 or ix.estimate(window[-1]) > 16:
        return _window_sum(conv, image, filters)
    flat = (1,) * (2 - len(window))
    image = graph.reshape(image, (image.shape[0], *flat, *image.shape[1:]))
    margins = (0,) * len(flat) + tuple(before for before, _ in conv.padding)
    filters = graph.reshape(filters, (*flat, *window, columns))
    shape, strides, dilations = (
        (conv.shape[0], *flat, *conv.shape[1:]),
        flat + conv.strides,
        flat + conv.dilations,
    )
    height = filters.shape[0]
    if integers.is_integer_product(conv):
        filters = depthwise.interleaved(filters, machine.dot().terms)
    lowered = depthwise.Depthwise(
        shape, conv.dtype, (image, filters), height, strides, dilations, margins, conv.fill
    )
    return graph.reshape(lowered, conv.shape)


def _window_sum(conv: Conv, image: Node, filters: Node) -> Node:
    """A depthwise convolution as a reduction, for windows that are too large to hold in registers."""
    taps = nests.positions(filters.shape[:-2], "reduced")

    def element(n: Index, *rest: Index) -> Expr:
        steps = zip(rest, conv.strides, taps, conv.dilations, conv.padding, strict=False)
        pixel = [i * stride + tap * dilation - before for i, stride, tap, dilation, (before, _) in steps]
        value = graph.read_or(image, [n, *pixel, rest[-1]], scalar.const(conv.fill, image.dtype))
        factors = (scalar.cast(x, conv.dtype) for x in (value, read(filters, [*taps, 0, rest[-1]])))
        return scalar.reduce("sum", scalar.apply("mul", *factors), nests.axes_among(taps))

    return compute(conv.shape, element)
