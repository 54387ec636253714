"""Kernels for matrix products, and for convolutions as products whose left operand is never built."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ...symbolic import algebra as ix
from ...symbolic import dtypes
from ...symbolic.algebra import Expr, Index
from ..ir import graph, nests, scalar
from ..ir.graph import Constant, Conv, MatMul, Node, Product
from ..options import Options
from ..passes import fuse
from ..quantise import weights as narrow_weights
from . import maps, operands
from .maps import Work
from .operands import Operand, parameters
from .routine import THREADS
from .syntax import type_of
from .values import Arguments, Values, index_type

_TENSOR_CORES = {"float16": "Float16", "tf32": "Tf32"}
# Two for each multiprocessor of a large GPU.
_ENOUGH_TILES = 256
_SHORTEST_PART = 256
# The most terms in one step of a main loop.
_DEEPEST = 64
# The terms of a long sum that are added one after another.
_RUN = 2048

# Gives the element of the right operand at some indices.
Weights = Callable[[Sequence[Index]], Expr]


@dataclass(frozen=True)
class _Product:
    """The sum of `left * right` over k is the `fuse.result` in `work`, whose axes are batch, m and n."""

    work: Work
    left: Operand
    right: Operand
    # That of the sums.
    dtype: str

    @property
    def axes(self) -> tuple[Expr, ...]:
        return *self.work.axes, self.left.k


class _Tiling(NamedTuple):
    template: str
    height: int
    width: int
    threads: int


def generate(anchor: Product, work: Work, options: Options) -> Iterator[tuple[str, Arguments]]:
    """The routines for an anchor and its epilogue, in order, each with a label."""
    decoded = _decoded(anchor)
    if _is_thin(anchor):
        yield from maps.generate(_with_result(work, _as_reduction(anchor, decoded)))
        return
    cores = _TENSOR_CORES.get(options.precision) if uses_tensor_cores(anchor) else None
    dtype, right = "float16" if cores == "Float16" else anchor.dtype, anchor.inputs[1]
    if decoded:
        # Each weight is used many times, so it is widened once, beforehand.
        at = nests.positions(right.shape)
        widening, load = maps.stored(nests.axes_among(at), scalar.cast(decoded(at), dtype))
        yield from maps.generate(widening)
        right = graph.reshape(load.data, right.shape)
    product = _as_product(anchor, work, _in_halves(right) if cores == "Float16" else right, dtype)
    label = type(anchor).__name__.lower()
    if (parts := _parts(product)) == 1:
        yield label, _routine(product, cores, options.tune)
    else:
        pieces, total = _split(product, parts)
        yield label, _routine(pieces, cores, options.tune)
        yield from maps.generate(_with_result(product.work, total))


def uses_tensor_cores(anchor: Product) -> bool:
    """If the precision allows them."""
    return anchor.dtype == "float32" and not _is_thin(anchor)


def _decoded(anchor: Product) -> Weights | None:
    """If the weights are stored narrow."""
    right = anchor.inputs[1]
    matrix = graph.reshape(right, (ix.product(right.shape[:-1]), right.shape[-1]))
    if not (found := anchor.storage and narrow_weights.narrow(matrix, right.shape[-2], anchor.storage)):
        return None

    def element(at: Sequence[Index]) -> Expr:
        *terms, column = _broadcast(right, at)
        value = narrow_weights.table_element(found, column, nests.flatten(terms, right.shape[:-1]))
        return scalar.replace_loads(value, lambda load: _read(load.data, load.args))

    return element


def _with_result(work: Work, value: Expr) -> Work:
    return replace(work, body=scalar.substitute(work.body, {fuse.result(value.dtype): value}))


def _is_thin(anchor: Product) -> bool:
    """Whether tiles would be mostly padding, as for a vector or a depthwise convolution."""
    if isinstance(anchor, Conv):
        rows, columns = ix.product(anchor.shape[:-1]), anchor.shape[-1] // anchor.groups
    else:
        rows, columns = (
            anchor.size // anchor.shape[-1] if _shares_right(anchor) else anchor.shape[-2],
            anchor.shape[-1],
        )
    return min(ix.estimate(rows), ix.estimate(columns)) <= 4


def _shares_right(anchor: Product) -> bool:
    return all(size == 1 for size in anchor.inputs[1].shape[:-2])


def _broadcast(node: Node, indices: Sequence[Index]) -> list[Index]:
    return [0 if size == 1 else index for index, size in zip(indices, node.shape, strict=True)]


def _read(node: Node, indices: Sequence[Index]) -> Expr:
    return scalar.load(
        graph.storage(node), [nests.flatten(_broadcast(node, indices), node.shape)], node.dtype
    )


def _summed_shape(anchor: Product) -> Sequence[Index]:
    return anchor.inputs[1].shape[:-1] if isinstance(anchor, Conv) else anchor.inputs[0].shape[-1:]


def _factors(
    anchor: Product, at: Sequence[Index], summed: Sequence[Index], weights: Weights
) -> tuple[Expr, Expr]:
    """The two factors of one term of the result `at` some indices."""
    x = anchor.inputs[0]
    if isinstance(anchor, MatMul):
        return _read(x, [*at[:-1], *summed]), weights([*at[:-2], *summed, at[-1]])
    assert isinstance(anchor, Conv)
    geometry = zip(at[1:-1], summed[:-1], anchor.strides, anchor.dilations, anchor.padding, strict=True)
    places = [i * stride + tap * dilation - before for i, tap, stride, dilation, (before, _) in geometry]
    padded = [k for k, widths in enumerate(anchor.padding) if any(widths)]
    inside = scalar.inside([places[k] for k in padded], [x.shape[k + 1] for k in padded])
    group = at[-1] // (anchor.shape[-1] // anchor.groups) if anchor.groups > 1 else 0
    pixel = _read(x, [at[0], *places, group * anchor.inputs[1].shape[-2] + summed[-1]])
    return scalar.guard(inside, pixel, scalar.const(0, x.dtype)), weights([*summed, at[-1]])


def _as_reduction(anchor: Product, decoded: Weights | None) -> Expr:
    summed = nests.positions(_summed_shape(anchor), "summed")
    factors = _factors(
        anchor, nests.positions(anchor.shape), summed, decoded or partial(_read, anchor.inputs[1])
    )
    return scalar.reduce("sum", scalar.apply("mul", *factors), nests.axes_among(summed))


def _as_product(anchor: Product, work: Work, weights: Node, dtype: str) -> _Product:
    """With operands of `dtype`."""
    shape, groups = anchor.shape, anchor.groups if isinstance(anchor, Conv) else 1
    batched = 0 if isinstance(anchor, Conv) or _shares_right(anchor) else len(shape) - 2
    sizes = (groups * ix.product(shape[:batched]), ix.product(shape[batched:-1]), shape[-1] // groups)
    batch, m, n, k = map(ix.fresh_axis, (*sizes, ix.product(_summed_shape(anchor))))
    channel = batch * ix.extent(n) + n if groups > 1 else n
    at = (*nests.unflatten(batch, shape[:batched]), *nests.unflatten(m, shape[batched:-1]), channel)
    factors = _factors(anchor, at, nests.unflatten(k, _summed_shape(anchor)), partial(_read, weights))
    left, right = (scalar.cast(factor, dtype) for factor in factors)
    body, address = (scalar.substitute(value, nests.at(shape, at)) for value in (work.body, work.address))
    epilogue = replace(work, axes=(batch, m, n), body=scalar.as_value(body), address=address)
    return _Product(
        epilogue,
        Operand(left, batch, m, k, _summed_shape(anchor)[-1]),
        Operand(right, batch, n, k, ix.extent(n)),
        anchor.dtype,
    )


def _in_halves(weights: Node) -> Node:
    """Constant weights are rounded now, which halves their size and the time to load them."""
    if not isinstance(weights, Constant):
        return weights

    def rounded(array: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return array.astype("float16")

    halves = weights.derive("float16", weights.shape, rounded)
    halves.dtype = "float16"
    return halves


def _tiles(product: _Product, height: int, width: int) -> int:
    batches, m, n = (ix.estimate(ix.extent(axis)) for axis in product.work.axes)
    return batches * ix.ceil_div(m, height) * ix.ceil_div(n, width)


def _parts(product: _Product) -> int:
    """Into how many pieces to cut the sums, if there are too few tiles to fill the GPU."""
    if not all(isinstance(ix.extent(axis), int) for axis in product.axes):
        return 1
    wanted = _ENOUGH_TILES // max(_tiles(product, 64, 64), 1)
    length = ix.estimate(ix.extent(product.left.k))
    most = max(1, min(wanted, length // _SHORTEST_PART, 16))
    # Equal pieces need no test of where the sum ends.
    return next((parts for parts in range(most, most // 2, -1) if length % (parts * _DEEPEST) == 0), most)


def _split(product: _Product, parts: int) -> tuple[_Product, Expr]:
    """The product that has the pieces as further batches, and their sum. Unlike atomics, it is repeatable."""
    batch, m, n, k = product.axes
    both = ix.fresh_axis(parts * ix.extent(batch))
    step = ix.fresh_axis(ix.ceil_div(ix.extent(k), _DEEPEST * parts) * _DEEPEST)
    position = both // ix.extent(batch) * ix.extent(step) + step

    def piece_of(operand: Operand) -> Operand:
        element = scalar.substitute(operand.element, {batch: both % ix.extent(batch), k: position})
        element = scalar.guard(scalar.lt(position, ix.extent(k)), element, scalar.const(0, element.dtype))
        return replace(operand, element=element, batch=both, k=step)

    work, piece = maps.stored([both, m, n], fuse.result(product.dtype))
    part = ix.fresh_axis(parts)
    total = scalar.reduce("sum", scalar.substitute(piece, {both: part * ix.extent(batch) + batch}), [part])
    return _Product(work, piece_of(product.left), piece_of(product.right), product.dtype), total


def _tilings(product: _Product, cores: str | None) -> list[_Tiling]:
    """The likeliest to be fastest first. All add the terms in one order, so the choice changes no result."""
    m, n = (ix.estimate(ix.extent(axis), 128) for axis in product.work.axes[1:])
    may_be_large = min(m, n) >= 128 and dtypes.item_size(product.dtype) <= 4
    shapes = [(64, 64), *[(128, 64), (128, 128)] * may_be_large, *[(32, 64)] * (m > 32 and not cores)]
    if may_be_large and _tiles(product, 128, 128) >= _ENOUGH_TILES:
        shapes.sort(reverse=True)
    if cores:
        # Deeper steps save barriers, as far as shared memory and the registers for single elements allow.
        is_streamed = min(product.left.vector, product.right.vector) > 1
        steps = {(h, w): 1 if not is_streamed else 4 if h == 64 else 2 for h, w in shapes}
        return [
            _Tiling(f"tensor_core_product<{cores}, {h}, {w}, {steps[h, w]}>", h, w, 2 * h) for h, w in shapes
        ]
    shapes = [(_fitted(height, m), _fitted(width, n)) for height, width in shapes]
    is_long = not ix.surely_nonnegative(4 * _RUN - ix.extent(product.left.k))
    run = _RUN * (is_long and dtypes.is_float(product.dtype))
    return [
        _Tiling(f"tiled_product<{type_of(product.dtype)}, {h}, {w}, {run}>", h, w, THREADS) for h, w in shapes
    ]


def _fitted(side: int, extent: int) -> int:
    return next((size for size in (16, 32) if extent <= size), side)


def _routine(product: _Product, cores: str | None, is_tuned: bool) -> Arguments:
    work = product.work
    arguments = Arguments([product.left.element, product.right.element, work.body], work.output)
    tilings = _tilings(product, cores)
    # To time a kernel is to run it several times.
    is_tuned &= graph.storage(work.output) not in map(graph.storage, arguments.inputs)
    with arguments.routine.fastest():
        for tiling in tilings if is_tuned else tilings[:1]:
            _kernel(product, tiling, arguments)
    return arguments


def _kernel(product: _Product, tiling: _Tiling, arguments: Arguments) -> None:
    work, sizes = product.work, [ix.extent(axis) for axis in product.axes]
    counts = [*map(arguments.count, sizes)]
    blocks = f"{counts[0]} * ceil_div({counts[1]}, {tiling.height}) * ceil_div({counts[2]}, {tiling.width})"
    with arguments.routine.kernel(blocks, tiling.threads) as code:
        operands.declare("left", product.left, arguments, code)
        operands.declare("right", product.right, arguments, code)
        values, names = Values(arguments, code), dict(zip(work.axes, ("batch", "m", "n"), strict=True))
        values.known.update({**names, fuse.result(product.dtype): "sum"})
        with values.block(f"const auto store = [&]({parameters(names)}, {type_of(product.dtype)} sum)", ";"):
            values.store(work.address, work.offset, work.body)
        index, term = type_of(index_type(ix.product(sizes[:3]), *sizes[:3])), type_of(index_type(sizes[3]))
        extents = f"Extents<{index}, {term}>{{{', '.join(counts)}}}"
        code.line(f"{tiling.template}({extents}, left, right, store);")
