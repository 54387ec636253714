"""Ops that reorder, repeat or pad a tensor's elements by a fixed pattern."""

from collections.abc import Sequence
from typing import Any

from ..emit import Builder, Dim, Tensor, dims, maths, operands
from ..emit.movement import replaced
from ..errors import UnsupportedError
from .registry import rule


@rule("Transpose")
def transpose(b: Builder, x: Tensor, perm: Tensor) -> Tensor:
    order: list[Any] = [
        dims.select(axis < 0, axis + x.rank, axis) for axis in operands.vector(b, perm, x.rank, "perm")
    ]
    if dims.is_static(order):
        return b.transpose(x, order)
    # Converting once for each permutation would take too many cases.
    hits = [[dims.equal(source, axis) for source in order] for axis in range(x.rank)]
    b.require(dims.all_of(map(dims.any_of, hits)), "perm is not a permutation of the axes")
    shape = [_dot(column, x.shape) for column in zip(*hits, strict=True)]
    return b.compute(shape, x.dtype, lambda *i: x[[_dot(row, i) for row in hits]])


@rule("ConjugateTranspose")
def conjugate_transpose(b: Builder, x: Tensor, perm: Tensor) -> Tensor:
    return b.conjugate(transpose(b, x, perm))


def _dot(flags: Sequence[Dim], values: Sequence[Any]) -> Any:
    return sum(value * flag for flag, value in zip(flags, values, strict=True))


def _total_by_axis(b: Builder, axes: Tensor, rank: int, amounts: Tensor) -> list[Dim]:
    """For each axis, the sum of the amounts listed with it. Not even the list's length need be known."""
    axes, amounts = (b.reshape(x, [axes.size]) for x in (axes, amounts))
    valid = b.map(lambda axis: (axis >= -rank) & (axis < rank), axes, dtype="bool")
    b.require_all(valid, f"an axis is out of range for rank {rank}")
    shares = b.compute(
        [rank, axes.size], "int64", lambda a, i: maths.where(axes[i] % rank == a, amounts[i], 0)
    )
    return b.ints(b.reduce("sum", shares, [1]))


@rule("ReverseV2")
def reverse_v2(b: Builder, x: Tensor, axis: Tensor) -> Tensor:
    if x.rank == 0:
        return x
    b.require_rank(axis, 1, what="axis")
    counts = _total_by_axis(b, axis, x.rank, b.full(axis.shape, 1, "int64"))
    b.require(dims.all_of(count <= 1 for count in counts), "an axis is listed more than once")
    return _flip(b, x, counts)


@rule("Reverse")
def reverse(b: Builder, x: Tensor, flags: Tensor) -> Tensor:
    return _flip(b, x, operands.vector(b, flags, x.rank, "dims")) if x.rank else x


def _flip(b: Builder, x: Tensor, flags: Sequence[Dim]) -> Tensor:
    begin = [flag * (size - 1) for flag, size in zip(flags, x.shape, strict=True)]
    return b.slice(x, begin, x.shape, [1 - 2 * flag for flag in flags])


@rule("ReverseSequence")
def reverse_sequence(b: Builder, x: Tensor, lengths: Tensor, *, seq_dim: int, batch_dim: int) -> Tensor:
    b.require(
        seq_dim != batch_dim and 0 <= seq_dim < x.rank and 0 <= batch_dim < x.rank,
        f"seq_dim and batch_dim must be different axes in [0, {x.rank})",
    )
    b.unify_shapes(lengths.shape, [x.shape[batch_dim]], "there must be one length for each sequence")
    b.require_in_range(lengths, x.shape[seq_dim] + 1, "a sequence length")

    def element(*i: Any) -> Any:
        length, step = lengths[i[batch_dim]], i[seq_dim]
        return x[replaced(i, seq_dim, maths.where(step < length, length - 1 - step, step))]

    return b.compute(x.shape, x.dtype, element)


@rule("Roll")
def roll(b: Builder, x: Tensor, shift: Tensor, axis: Tensor) -> Tensor:
    b.require(x.rank >= 1, "the input must have rank at least 1")
    b.require_rank(shift, 0, 1, what="shift")
    b.unify_shapes(shift.shape, axis.shape, "shift and axis must have the same shape")
    totals = _total_by_axis(b, axis, x.rank, shift)
    offsets = [
        total if total == 0 else b.size(total % dims.maximum(size, 1))
        for total, size in zip(totals, x.shape, strict=True)
    ]

    def source(i: Any, offset: Dim, size: Dim) -> Any:
        return i if offset == 0 else maths.where(i < offset, i + size, i) - offset

    return b.compute(x.shape, x.dtype, lambda *i: x[list(map(source, i, offsets, x.shape))])


@rule("Tile")
def tile(b: Builder, x: Tensor, multiples: Tensor) -> Tensor:
    counts = operands.vector(b, multiples, x.rank, "multiples")
    if all(count == 1 for count in counts):
        return x
    # Each axis becomes (copy, position), so that no index needs a division.
    split = operands.sizes(b, [n for pair in zip(counts, x.shape, strict=True) for n in pair])
    copies = b.compute(split, x.dtype, lambda *i: x[i[1::2]])
    return b.reshape(copies, [count * size for count, size in zip(split[::2], x.shape, strict=True)])


@rule("BroadcastTo", limits=operands.KNOWN_LENGTH)
def broadcast_to(b: Builder, x: Tensor, shape: Tensor) -> Tensor:
    return b.broadcast_to(x, operands.shape(b, shape))


@rule("Pad", "PadV2")
def pad(b: Builder, x: Tensor, paddings: Tensor, value: Tensor | None = None) -> Tensor:
    if value is not None:
        b.require_rank(value, 0, what="constant_values")
    widths = _widths(b, paddings, x.rank)
    _padded_shape(b, x.shape, widths)
    return b.pad(x, widths, 0 if value is None else value)


def _widths(b: Builder, paddings: Tensor, count: int, what: str = "paddings") -> list[tuple[Dim, Dim]]:
    widths = operands.pairs(b, paddings, count, what)
    b.require(dims.all_of((p >= 0) & (q >= 0) for p, q in widths), f"{what} must not be negative")
    return [(b.size(before), b.size(after)) for before, after in widths]


def _padded_shape(b: Builder, shape: Sequence[Dim], widths: Sequence[tuple[Dim, Dim]]) -> list[Dim]:
    return operands.sizes(b, [size + sum(pair) for size, pair in zip(shape, widths, strict=True)])


def _require_mirrorable(b: Builder, shape: Sequence[Dim], widths: Sequence[Sequence[Dim]], edge: int) -> None:
    b.require(
        dims.all_of(width <= size - edge for size, pair in zip(shape, widths, strict=True) for width in pair),
        f"paddings must be {'less than' if edge else 'at most'} the dimension's size",
    )


@rule("MirrorPad")
def mirror_pad(b: Builder, x: Tensor, paddings: Tensor, *, mode: str) -> Tensor:
    widths, edge = _widths(b, paddings, x.rank), int(mode == "REFLECT")
    _require_mirrorable(b, x.shape, widths, edge)

    def source(i: Any, size: Dim, pair: tuple[Dim, Dim]) -> Any:
        if pair == (0, 0):
            return i
        j = i - pair[0]
        return maths.minimum(maths.maximum(j, edge - 1 - j), 2 * size - 1 - edge - j)

    shape = _padded_shape(b, x.shape, widths)
    return b.compute(shape, x.dtype, lambda *i: x[list(map(source, i, x.shape, widths))])


@rule("MirrorPadGrad")
def mirror_pad_grad(b: Builder, x: Tensor, paddings: Tensor, *, mode: str) -> Tensor:
    widths, edge = _widths(b, paddings, x.rank), int(mode == "REFLECT")
    shape = [b.size(size - sum(pair)) for size, pair in zip(x.shape, widths, strict=True)]
    _require_mirrorable(b, shape, widths, edge)
    for axis, pair in enumerate(widths):
        if pair != (0, 0):
            x = _fold_margins(b, x, axis, pair[0], shape[axis], edge)
    return x


def _fold_margins(b: Builder, x: Tensor, axis: int, before: Dim, size: Dim, edge: int) -> Tensor:
    """Add what lies on either side of `size` elements to the element that it mirrors."""

    def element(*i: Any) -> Any:
        j = i[axis]
        low = maths.where(j >= edge, before - 1 + edge - j, -1)
        high = maths.where(j < size - edge, before + 2 * size - 1 - edge - j, -1)
        inner = x[replaced(i, axis, j + before)]
        return inner + x.get(replaced(i, axis, low), 0) + x.get(replaced(i, axis, high), 0)

    return b.compute(replaced(x.shape, axis, size), x.dtype, element)


def _channels_last(b: Builder, x: Tensor, data_format: str) -> Tensor:
    if data_format not in ("NHWC", "NCHW"):
        raise UnsupportedError(f"data_format {data_format} is not supported")
    b.require_rank(x, 4, what="the input")
    return x if data_format == "NHWC" else b.move_axis(x, 1, 3)


@rule("DepthToSpace", limits="not NCHW_VECT_C")
def depth_to_space(b: Builder, x: Tensor, *, block_size: int, data_format: str) -> Tensor:
    x = _channels_last(b, x, data_format)
    n, h, w, depth = x.shape
    c = depth // block_size**2
    b.unify(c * block_size**2, depth, "the depth must be a multiple of block_size squared")
    blocks = b.transpose(b.reshape(x, [n, h, w, block_size, block_size * c]), [0, 1, 3, 2, 4])
    y = b.reshape(blocks, [n, h * block_size, w * block_size, c])
    return y if data_format == "NHWC" else b.move_axis(y, 3, 1)


@rule("SpaceToDepth", limits="not NCHW_VECT_C")
def space_to_depth(b: Builder, x: Tensor, *, block_size: int, data_format: str) -> Tensor:
    x = _channels_last(b, x, data_format)
    n, height, width, c = x.shape
    h, w = (_blocks_in(b, size, block_size, "the height and width") for size in (height, width))
    blocks = b.transpose(b.reshape(x, [n, h, block_size, w, block_size * c]), [0, 1, 3, 2, 4])
    y = b.reshape(blocks, [n, h, w, block_size**2 * c])
    return y if data_format == "NHWC" else b.move_axis(y, 3, 1)


def _blocks_in(b: Builder, size: Dim, block: Dim, what: str) -> Dim:
    b.require(dims.equal(size % block, 0), f"{what} must be divisible by the block size")
    return b.size(size // block)


def _block_shape(b: Builder, x: Tensor, block_shape: Tensor, margins: Tensor) -> list[Dim]:
    count = operands.common_length(b, [block_shape, margins], range(1, x.rank), "block_shape")
    b.require(count < x.rank, f"the input must have rank at least {count + 1}")
    block = operands.vector(b, block_shape, count, "block_shape")
    b.require(dims.all_of(size > 0 for size in block), "block sizes must be positive")
    return operands.sizes(b, block)


@rule("SpaceToBatchND")
def space_to_batch_nd(b: Builder, x: Tensor, block_shape: Tensor, paddings: Tensor) -> Tensor:
    block = _block_shape(b, x, block_shape, paddings)
    widths, end = _widths(b, paddings, len(block)), len(block) + 1
    padded = _padded_shape(b, x.shape[1:end], widths)
    grid = [_blocks_in(b, size, step, "padded sizes") for size, step in zip(padded, block, strict=True)]

    def element(*i: Any) -> Any:
        phase, (n, *cell), rest = i[: len(block)], i[len(block) : 2 * end - 1], i[2 * end - 1 :]
        at = [j * step + p - w[0] for j, step, p, w in zip(cell, block, phase, widths, strict=True)]
        return x.get([n, *at, *rest], 0)

    y = b.compute([*block, x.shape[0], *grid, *x.shape[end:]], x.dtype, element)
    return b.reshape(y, [dims.product(y.shape[:end]), *y.shape[end:]])


@rule("BatchToSpaceND")
def batch_to_space_nd(b: Builder, x: Tensor, block_shape: Tensor, crops: Tensor) -> Tensor:
    block = _block_shape(b, x, block_shape, crops)
    widths, end = _widths(b, crops, len(block), "crops"), len(block) + 1
    batch = _blocks_in(b, x.shape[0], dims.product(block), "the batch")
    space = [size * step - sum(w) for size, step, w in zip(x.shape[1:end], block, widths, strict=True)]
    b.require(dims.all_of(size >= 0 for size in space), "the crops must not exceed the image")

    def element(n: Any, *i: Any) -> Any:
        at = [j + w[0] for j, w in zip(i, widths, strict=False)]
        phase = maths.ravel([j % step for j, step in zip(at, block, strict=True)], block)
        return x[[phase * batch + n, *(j // step for j, step in zip(at, block, strict=True)), *i[end - 1 :]]]

    return b.compute([batch, *space, *x.shape[end:]], x.dtype, element)


@rule("SpaceToBatch")
def space_to_batch(b: Builder, x: Tensor, paddings: Tensor, *, block_size: int) -> Tensor:
    b.require_rank(x, 4, what="the input")
    return space_to_batch_nd(b, x, b.constant([block_size] * 2, "int64"), paddings)


@rule("BatchToSpace")
def batch_to_space(b: Builder, x: Tensor, crops: Tensor, *, block_size: int) -> Tensor:
    b.require_rank(x, 4, what="the input")
    return batch_to_space_nd(b, x, b.constant([block_size] * 2, "int64"), crops)
