"""Ops that cut tensors apart and join them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from .. import dialect
from ..emit import Builder, Dim, Tensor, dims, maths, operands
from ..emit.dims import Sym
from ..graph.ir import Shape
from ..symbolic import dtypes
from .registry import rule

# A bound or stride this large is as good as infinite, and sums of such do not overflow.
_ENDLESS = 2**61


@rule("Pack")
def pack(b: Builder, values: list[Tensor], *, axis: int) -> Tensor:
    for value in values:
        b.require_rank(value, values[0].rank, what="every operand")
    return b.stack(values, b.axis(axis, values[0].rank + 1))


@rule("Unpack")
def unpack(b: Builder, value: Tensor, *, num: int, axis: int) -> list[Tensor]:
    axis = b.axis(axis, value.rank)
    b.unify(value.shape[axis], num, "the size of the axis must equal `num`")
    return [b.row(value, index, axis) for index in range(num)]


@rule("ConcatV2")
def concat_v2(b: Builder, values: list[Tensor], axis: Tensor) -> Tensor:
    return b.concat(values, b.axis(axis, values[0].rank))


@rule("Concat")
def concat(b: Builder, axis: Tensor, values: list[Tensor]) -> Tensor:
    return concat_v2(b, values, axis)


@rule("ParallelConcat")
def parallel_concat(b: Builder, values: list[Tensor], *, shape: Shape) -> Tensor:
    return b.concat(values, b.axis(0, values[0].rank))


@rule("Split")
def split(b: Builder, axis: Tensor, value: Tensor, *, num_split: int) -> list[Tensor]:
    along = b.axis(axis, value.rank)
    size = value.shape[along] // num_split
    b.unify(size * num_split, value.shape[along], f"the axis must divide into {num_split} equal parts")
    return [b.slice_axis(value, along, part * size, size) for part in range(num_split)]


@rule("SplitV")
def split_v(b: Builder, value: Tensor, size_splits: Tensor, axis: Tensor, *, num_split: int) -> list[Tensor]:
    along = b.axis(axis, value.rank)
    given = operands.vector(b, size_splits, num_split, "size_splits")
    wild = [dims.equal(size, -1) for size in given]
    b.require(sum(wild) <= 1, "only one size may be -1")
    rest = value.shape[along] - sum(given) - 1
    sizes = [b.size(dims.select(w, rest, size)) for w, size in zip(wild, given, strict=True)]
    fits = dims.all_of(size <= value.shape[along] for size in sizes)  # or their sum might wrap
    b.require(fits & dims.equal(sum(sizes), value.shape[along]), "the sizes must add up to that of the axis")
    starts = [0, *accumulate(sizes[:-1])]
    return [b.slice_axis(value, along, start, size) for start, size in zip(starts, sizes, strict=True)]


@rule("Slice")
def slice_(b: Builder, x: Tensor, begin: Tensor, size: Tensor) -> Tensor:
    starts, given = operands.vector(b, begin, x.rank, "begin"), operands.vector(b, size, x.rank, "size")
    sizes = []
    for axis, (start, size_, limit) in enumerate(zip(starts, given, x.shape, strict=True)):
        sizes.append(dims.select(dims.equal(size_, -1), limit - start, size_))
        b.require(
            dims.all_of([start >= 0, sizes[-1] >= 0, sizes[-1] <= limit - start]),
            f"begin and size reach outside dimension {axis}",
        )
    return b.slice(x, starts, sizes)


@dataclass
class Window:
    """The elements `begin + i * steps` for `i` in `sizes`, seen as a tensor of `shape`."""

    begin: list[Dim] = field(default_factory=list)
    steps: list[Dim] = field(default_factory=list)
    sizes: list[Dim] = field(default_factory=list)
    shape: list[Dim] = field(default_factory=list)

    def add_axis(self, begin: Dim, step: Dim, size: Dim, *, kept: bool = True) -> None:
        self.begin.append(begin)
        self.steps.append(step)
        self.sizes.append(size)
        self.shape.extend([size] * kept)


def strided_window(b: Builder, shape: Sequence[Dim], spec: Sequence[Tensor], masks: Sequence[int]) -> Window:
    """`spec` is begin, end and strides; `masks` is begin, end, ellipsis, new axis and shrink."""
    begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_mask = masks
    b.require(ellipsis_mask & (ellipsis_mask - 1) == 0, "a slice may have only one ellipsis")
    fewest = (ellipsis_mask | new_axis_mask | shrink_mask).bit_length()
    most = len(shape) + (ellipsis_mask | new_axis_mask).bit_count()
    count = operands.common_length(b, spec, range(min(max(fewest, 1), most), most + 1), "begin")
    begin, end, strides = (operands.vector(b, x, count, "each of begin, end and strides") for x in spec)
    indexed = sum(not (ellipsis_mask | new_axis_mask) >> n & 1 for n in range(count))
    b.require(indexed <= len(shape), f"{indexed} indices are too many for rank {len(shape)}")

    window, limits = Window(), iter(shape)
    for n in range(count):
        if ellipsis_mask >> n & 1:
            for _ in range(len(shape) - indexed):
                window.add_axis(0, 1, next(limits))
        elif new_axis_mask >> n & 1:
            window.shape.append(1)
        elif shrink_mask >> n & 1:
            b.require(strides[n] > 0, "a single index must have a positive stride")
            window.add_axis(_single_index(b, begin[n], next(limits), len(window.begin)), 1, 1, kept=False)
        else:
            start, stop = None if begin_mask >> n & 1 else begin[n], None if end_mask >> n & 1 else end[n]
            window.add_axis(*_range_of(b, _tamed(start), _tamed(stop), _tamed(strides[n]), next(limits)))
    for limit in limits:
        window.add_axis(0, 1, limit)
    return window


def _tamed(value: Dim | None) -> Any:
    return max(-_ENDLESS, min(value, _ENDLESS)) if isinstance(value, int) else value


def _single_index(b: Builder, index: Dim, limit: Dim, axis: int) -> Dim:
    shown = "the slice index" if isinstance(index, Sym) else f"slice index {index}"
    b.require((index >= -limit) & (index < limit), f"{shown} of dimension {axis} is out of bounds")
    return dims.select(index < 0, index + limit, index)


def _range_of(b: Builder, start: Dim | None, stop: Dim | None, step: Dim, limit: Dim) -> tuple[Dim, Dim, Dim]:
    """Python's `slice.indices`, as (first, step, size). Only what could change the size is clamped."""
    b.require(dims.negate(dims.equal(step, 0)), "a stride must not be zero")

    def bound(value: Dim | None, default: Dim, low: Dim | None = None, high: Dim | None = None) -> Dim:
        if value is None or (value == _ENDLESS and high is not None):
            return default
        from_end = value + limit if low is None else dims.maximum(value + limit, low)
        return dims.select(value < 0, from_end, value if high is None else dims.minimum(value, high))

    forward = step > 0
    first = dims.select(forward, bound(start, 0, low=0), bound(start, limit - 1, high=limit - 1))
    end = dims.select(forward, bound(stop, limit, high=limit), bound(stop, -1, low=-1))
    if isinstance(step, Sym):  # named, so that the expressions below stay small
        first = b.size(dims.maximum(first + 1, 0)) - 1
    span = dims.maximum(dims.select(forward, end - first, first - end), 0)
    return first, step, b.size(dims.ceil_divide(span, dims.maximum(dims.maximum(step, -step), 1)))


def with_window(b: Builder, base: Tensor, window: Window, values: Tensor) -> Tensor:
    """`base`, with `values` in the window."""
    b.unify_shapes(values.shape, window.shape, "the values must have the shape of the slice")
    values = b.reshape(values, window.sizes)

    def element(*i: Any) -> Any:
        offsets = [j - first for j, first in zip(i, window.begin, strict=True)]
        # An element between two steps is sent out of range.
        at = [
            offset if step == 1 else maths.where(offset % step == 0, offset // step, -1)
            for offset, step in zip(offsets, window.steps, strict=True)
        ]
        return values.get(at, base[i])

    is_box = all(step == 1 for step in window.steps) and base.dtype not in dtypes.COMPLEX
    return b.compute(base.shape, base.dtype, element, composite=dialect.Overwrite() if is_box else None)


@rule("StridedSlice")
def strided_slice(
    b: Builder,
    x: Tensor,
    *spec: Tensor,
    begin_mask: int,
    end_mask: int,
    ellipsis_mask: int,
    new_axis_mask: int,
    shrink_axis_mask: int,
) -> Tensor:
    masks = begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask
    window = strided_window(b, x.shape, spec, masks)
    return b.reshape(b.slice(x, window.begin, window.sizes, window.steps), window.shape)


@rule("TensorStridedSliceUpdate")
def tensor_strided_slice_update(
    b: Builder,
    x: Tensor,
    begin: Tensor,
    end: Tensor,
    strides: Tensor,
    value: Tensor,
    *,
    begin_mask: int,
    end_mask: int,
    ellipsis_mask: int,
    new_axis_mask: int,
    shrink_axis_mask: int,
) -> Tensor:
    masks = begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask
    window = strided_window(b, x.shape, (begin, end, strides), masks)
    extra = max(value.rank - len(window.shape), 0)  # leading ones broadcast away
    value = b.reshape(value, value.shape[extra:])
    return with_window(b, x, window, b.broadcast_to(value, window.shape))


@rule("StridedSliceGrad")
def strided_slice_grad(
    b: Builder,
    shape: Tensor,
    begin: Tensor,
    end: Tensor,
    strides: Tensor,
    dy: Tensor,
    *,
    begin_mask: int,
    end_mask: int,
    ellipsis_mask: int,
    new_axis_mask: int,
    shrink_axis_mask: int,
) -> Tensor:
    masks = begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask
    if not dims.is_static(shape.shape):
        shape = b.with_shape(shape, [dy.rank + shrink_axis_mask.bit_count() - new_axis_mask.bit_count()])
    zeros = b.full(operands.shape(b, shape), 0, dy.dtype)
    return with_window(b, zeros, strided_window(b, zeros.shape, (begin, end, strides), masks), dy)


def _clamped_window(b: Builder, x: Tensor, starts: Tensor, sizes: Sequence[Dim]) -> Window:
    """XLA moves a window that would reach outside until it does not."""
    window = Window()
    for start, size, limit in zip(
        operands.vector(b, starts, x.rank, "the indices"), sizes, x.shape, strict=True
    ):
        b.require((size >= 0) & (size <= limit), "the slice must fit in the operand")
        window.add_axis(0 if size == limit else b.size(dims.clamp(start, 0, limit - size)), 1, size)
    return window


@rule("XlaDynamicSlice")
def xla_dynamic_slice(b: Builder, x: Tensor, starts: Tensor, sizes: Tensor) -> Tensor:
    window = _clamped_window(b, x, starts, operands.vector(b, sizes, x.rank, "the sizes"))
    return b.slice(x, window.begin, window.sizes)


@rule("XlaDynamicUpdateSlice")
def xla_dynamic_update_slice(b: Builder, x: Tensor, update: Tensor, starts: Tensor) -> Tensor:
    b.require_rank(update, x.rank, what="the update")
    return with_window(b, x, _clamped_window(b, x, starts, update.shape), update)
