"""Ops that report a tensor's shape, or change it and leave the elements in their order."""

from collections.abc import Sequence
from itertools import accumulate

from ..emit import Builder, Dim, Tensor, dims, maths, operands
from ..emit.dims import Sym
from ..emit.indexing import positions_of
from ..emit.movement import replaced
from .registry import rule

_LARGEST_RANK = 8
# convert/ranks.py then gives these rules operands whose sizes are known.
_UNLESS_SETTLED = "unless a later op settles the rank"


@rule("Shape")
def shape(b: Builder, x: Tensor, *, out_type: str) -> Tensor:
    return b.integers(x.shape, out_type)


@rule("ShapeN")
def shape_n(b: Builder, xs: list[Tensor], *, out_type: str) -> list[Tensor]:
    return [shape(b, x, out_type=out_type) for x in xs]


@rule("Size")
def size(b: Builder, x: Tensor, *, out_type: str) -> Tensor:
    return b.integers(x.size, out_type)


@rule("Rank")
def rank(b: Builder, x: Tensor) -> Tensor:
    return b.constant(x.rank, "int32")


@rule(
    "Reshape",
    limits=f"{operands.KNOWN_LENGTH}, {_UNLESS_SETTLED}; with a -1, two unknown sizes must not both be 0",
)
def reshape(b: Builder, x: Tensor, shape: Tensor) -> Tensor:
    b.require_rank(shape, 0, 1, what="the shape")
    # No value depends on these, so the commonest use of Shape costs no check.
    sizes = b.ints(shape, any_size=True)
    if -1 in sizes:
        axis = sizes.index(-1)
        b.require(sizes.count(-1) == 1, "only one size may be -1")
        given = operands.sizes(b, replaced(sizes, axis, 1))
        return b.reshape(x, replaced(given, axis, _missing_size(b, x, given)))
    wild = [dims.equal(size, -1) for size in sizes]
    b.require(sum(wild) <= 1, "only one size may be -1")
    given = operands.sizes(b, [dims.select(w, 1, size) for w, size in zip(wild, sizes, strict=True)])
    missing = _missing_size(b, x, given)
    return b.reshape(x, [dims.select(w, missing, size) for w, size in zip(wild, given, strict=True)])


def _missing_size(b: Builder, x: Tensor, given: Sequence[Dim]) -> Dim:
    rest = dims.product(given)
    if dims.proves(rest > 0) or (0 not in (rest, x.size) and x.size // rest * rest == x.size):
        missing = x.size // rest
        # Dims that cancel stay plain symbols, which is worth refusing this one case.
        b.require(
            dims.any_of([rest > 0, missing > 0]), "-1 cannot be worked out when two unknown sizes are 0"
        )
        return missing
    # Where a given size is 0, TensorFlow leaves the zeros on both sides out of the division.
    total = dims.select(rest > 0, x.size, dims.product(dims.maximum(size, 1) for size in x.shape))
    return total // dims.product(dims.maximum(size, 1) for size in given)


@rule("ExpandDims")
def expand_dims(b: Builder, x: Tensor, axis: Tensor) -> Tensor:
    return b.expand_dims(x, b.axis(axis, x.rank + 1))


@rule("Squeeze", limits=f"without `axis`, an unknown dimension must not turn out to be 1, {_UNLESS_SETTLED}")
def squeeze(b: Builder, x: Tensor, *, squeeze_dims: Sequence[int]) -> Tensor:
    axes = {b.axis(axis, x.rank) for axis in squeeze_dims}
    for axis in axes:
        b.unify(x.shape[axis], 1, f"dimension {axis} must be 1 to be squeezed")
    if not axes:
        axes = {axis for axis, size in enumerate(x.shape) if size == 1}
        b.require(
            dims.all_of(dims.negate(dims.equal(size, 1)) for size in x.shape if isinstance(size, Sym)),
            "a dimension that was unknown is 1, which changes the result's rank; "
            "compile with this `shape`, or give the op its `axis`",
        )
    return b.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


@rule("ConcatOffset")
def concat_offset(b: Builder, axis: Tensor, shapes: list[Tensor]) -> list[Tensor]:
    length = operands.common_length(b, shapes, range(1, _LARGEST_RANK + 1), "the shapes")
    b.require(length > 0, "the shapes must not be empty")
    along = b.axis(axis, length)
    sizes = [operands.vector(b, shape, length, "each shape") for shape in shapes]
    for other in sizes[1:]:
        b.unify_shapes(sizes[0], replaced(other, along, None), "shapes must match off the axis")
    starts = [0, *accumulate(size[along] for size in sizes[:-1])]
    return [b.constant(replaced([0] * length, along, start), shapes[0].dtype) for start in starts]


@rule("BroadcastArgs")
def broadcast_args(b: Builder, s0: Tensor, s1: Tensor) -> Tensor:
    p, q = _aligned(b, s0, s1)
    if p.known is not None and q.known is not None:
        return b.constant(list(b.broadcast_shapes(b.ints(p), b.ints(q))), p.dtype)
    return b.map(lambda m, n: maths.where(m == 1, n, m), p, q)


@rule("BroadcastGradientArgs")
def broadcast_gradient_args(b: Builder, s0: Tensor, s1: Tensor) -> list[Tensor]:
    """The axes to sum each gradient over: all where its operand has size 1, unless the shapes are equal."""
    p, q = _aligned(b, s0, s1)
    differ = b.reduce("any", b.map(lambda m, n: m != n, p, q, dtype="bool"))
    ranks_differ = dims.negate(dims.equal(s0.size, s1.size))
    masks = [b.map(lambda n, d: (n == 1) & (d | ranks_differ), x, differ, dtype="bool") for x in (p, q)]
    return [b.cast(positions_of(b, mask), s0.dtype) for mask in masks]


def _aligned(b: Builder, s0: Tensor, s1: Tensor) -> list[Tensor]:
    """Two shapes with ones put before the shorter, checked to broadcast."""
    for shape in (s0, s1):
        b.require_rank(shape, 1, what="each shape")
    length = b.size(dims.maximum(s0.size, s1.size))
    p, q = (b.compute([length], s.dtype, lambda i, s=s: s.get([i + s.size - length], 1)) for s in (s0, s1))
    fits = b.map(lambda m, n: (m == n) | (m == 1) | (n == 1), p, q, dtype="bool")
    b.require_all(fits, "the shapes are incompatible")
    return [p, q]
