"""Convolution and its two gradients, in one to three spatial axes.

Images have channels last. Filters are `[*taps, channels of a group, outputs]`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from tvm import relax

from ...emit import dims, kernel, maths
from ...emit.arithmetic import accumulator
from ...emit.builder import Builder
from ...emit.dims import Dim, Sym
from ...emit.values import Tensor
from ...symbolic import dtypes
from . import windows
from .windows import Slide, Window

# An axis that makes a 1-D convolution a 2-D one.
_UNIT = Slide(size=1, taps=1, stride=1, dilation=1, before=0, after=0, count=1)


def with_groups(
    b: Builder, channels: Dim, filter_shape: Sequence[Dim], use: Callable[[Dim], Tensor]
) -> Tensor:
    """`use(groups)`. Where their number is unknown, the usual single group still gets its fast path."""
    *_, depth, outputs = filter_shape
    b.require(dims.all_of(size > 0 for size in filter_shape), "the filter must not be empty")

    def grouped() -> Tensor:
        b.require(
            dims.all_of([channels > 0, dims.equal(channels % depth, 0)]),
            "the input's channels must be a multiple of the filter's",
        )
        groups = b.size(channels // depth)
        b.require(dims.equal(outputs % groups, 0), "the filter's outputs must be a multiple of the groups")
        return use(groups)

    return b.branch(dims.equal(channels, depth), lambda: [use(1)], lambda: [grouped()])[0]


def convolve(b: Builder, x: Tensor, filters: Tensor, window: Window, groups: Dim) -> Tensor:
    shape = windows.output_shape(x, window, filters.shape[-1])
    if 0 in shape or 0 in x.shape:
        return b.full(shape, 0, x.dtype)
    if len(window) < 2:
        result = convolve(b, b.expand_dims(x, 1), b.expand_dims(filters, 0), [_UNIT, *window], groups)
        return b.reshape(result, shape)
    if isinstance(groups, Sym):
        return _convolve_directly(b, x, filters, window, groups)
    image, filters = b.factors(x, filters)
    image = b.with_shape(image, [None] * (x.rank - 1) + [filters.shape[-2] * groups])
    padded, padding = windows.pad_for_relax(b, image, window, 0)
    letters = "DHW"[-len(window) :]
    call = getattr(relax.op.nn, f"conv{len(window)}d")(
        b.expr(padded),
        b.expr(filters),
        strides=[axis.stride for axis in window],
        padding=padding,
        dilation=[axis.dilation for axis in window],
        groups=groups,
        data_layout=f"N{letters}C",
        kernel_layout=f"{letters}IO",
        out_dtype=accumulator(image.dtype),
    )
    dtype = dtypes.working(image.dtype)
    if dims.is_static([*padded.shape, *filters.shape, *shape]):
        # Relax is slow to infer a convolution's type, and does so anyway when the module is tidied.
        call = relax.Call(call.op, call.args, call.attrs, ret_ty=b.tensor_type(shape, dtype))
    return b.cast(b.op(call, shape, dtype), x.dtype)


def _convolve_directly(b: Builder, x: Tensor, filters: Tensor, window: Window, groups: Dim) -> Tensor:
    """For a number of groups that is known only at run time, which Relax's operator cannot take."""
    *_, depth, outputs = filters.shape

    def element(n: Any, *at: Any) -> Any:
        first = at[-1] // (outputs // groups) * depth

        def term(*tap: Any) -> Any:
            place = windows.positions(window, at[:-1], tap[:-1])
            return x.get([n, *place, first + tap[-1]], 0) * filters[(*tap, at[-1])]

        return kernel.sum_over(filters.shape[:-1], x.dtype, term)

    return b.compute(windows.output_shape(x, window, outputs), x.dtype, element, name="grouped_convolution")


def input_gradient(b: Builder, gradient: Tensor, filters: Tensor, window: Window, groups: Dim) -> Tensor:
    """The transposed convolution. `window` is that of the forward one."""
    shape = [gradient.shape[0], *(axis.size for axis in window), filters.shape[-2] * groups]
    if 0 in shape or 0 in gradient.shape:
        return b.full(shape, 0, gradient.dtype)
    strided = any(axis.stride != 1 for axis in window)
    if strided and groups == 1 and len(window) > 1 and dims.is_static(windows.taps(window)):
        return b.cast(_transposed(b, b.widen(gradient), b.widen(filters), window), gradient.dtype)
    image, reverse = _reversed(b, gradient, window)
    return convolve(b, image, _flipped(b, filters, groups), reverse, groups)


def _transposed(b: Builder, x: Tensor, filters: Tensor, window: Window) -> Tensor:
    rank = len(window)
    # TVM would allocate a negative size.
    b.require(dims.all_of(axis.count > 0 for axis in window), "an image without pixels is not supported")
    befores, afters = zip(*map(_crops, window), strict=True)
    sizes = [
        (axis.count - 1) * axis.stride + axis.span - before - after
        for axis, before, after in zip(window, befores, afters, strict=True)
    ]
    # TVM can compile this operator only with channels first.
    call = getattr(relax.op.nn, f"conv{rank}d_transpose")(
        b.expr(b.move_axis(x, -1, 1)),
        b.expr(b.transpose(filters, [rank + 1, rank, *range(rank)])),
        strides=[axis.stride for axis in window],
        padding=[*befores, *(max(after, 0) for after in afters)],
        output_padding=[max(-after, 0) for after in afters],
        dilation=[axis.dilation for axis in window],
    )
    batch, channels = x.shape[0], filters.shape[-2]
    result = b.move_axis(b.op(call, [batch, channels, *sizes], x.dtype), 1, -1)
    starts = [axis.before - before for axis, before in zip(window, befores, strict=True)]
    return b.slice(result, [0, *starts, 0], [batch, *(axis.size for axis in window), channels])


def _crops(axis: Slide) -> tuple[Any, Any]:
    """What the operator itself can cut from each end of its result. A negative amount extends it."""
    after = (axis.count - 1) * axis.stride + axis.span - axis.before - axis.size
    if dims.proves(axis.before < axis.span) and dims.is_static([axis.before, after]) and after < axis.span:
        return axis.before, after
    return 0, 1 - axis.stride


def _reversed(b: Builder, gradient: Tensor, window: Window) -> tuple[Tensor, Window]:
    """An image and a window of stride 1 whose convolution is the transposed one."""
    reverse = [
        replace(
            axis,
            size=axis.count,
            count=axis.size,
            stride=1,
            before=axis.span - 1 - axis.before,
            after=axis.span - 1 - axis.after,
        )
        for axis in window
    ]
    paddings = [width for axis in reverse for width in (axis.before, axis.after)]
    if all(axis.stride == 1 for axis in window) and all(dims.proves(width >= 0) for width in paddings):
        return gradient, reverse

    sizes = [b.size(axis.size + axis.span - 1) for axis in window]
    image = spread(b, gradient, sizes, [axis.before for axis in reverse], [axis.stride for axis in window])
    return image, [replace(axis, size=n, before=0, after=0) for axis, n in zip(reverse, sizes, strict=True)]


def spread(
    b: Builder, x: Tensor, sizes: Sequence[Dim], starts: Sequence[Dim], steps: Sequence[Dim]
) -> Tensor:
    """An image of zeros with the pixels of `x` at `starts + i * steps`, as far as they fit."""

    def source(i: Any, start: Dim, step: Dim) -> Any:
        return maths.where((i - start) % step == 0, (i - start) // step, -1)

    return b.compute(
        [x.shape[0], *sizes, x.shape[-1]],
        x.dtype,
        lambda n, *at: x.get([n, *map(source, at[:-1], starts, steps), at[-1]], 0),
        name="spread",
    )


def _flipped(b: Builder, filters: Tensor, groups: Dim) -> Tensor:
    """The filter with its taps reversed, and its inputs and outputs exchanged within each group."""
    *taps, depth, outputs = filters.shape
    width = outputs // groups
    shape = [*taps, width, groups * depth]
    if filters.constant is not None and isinstance(groups, int):
        array: Any = np.flip(filters.constant, tuple(range(len(taps))))
        return b.constant(array.reshape(*taps, depth, groups, width).swapaxes(-1, -3).reshape(shape))

    def element(*at: Any) -> Any:
        *tap, i, j = at
        opposite = [n - 1 - t for n, t in zip(taps, tap, strict=True)]
        return filters[(*opposite, j % depth, j // depth * width + i)]

    return b.compute(shape, filters.dtype, element, name="flip")


def filter_gradient(
    b: Builder, x: Tensor, gradient: Tensor, window: Window, depth: Dim, groups: Dim
) -> Tensor:
    """For a filter that reads `depth` channels in each group: a matrix product for each group."""
    taps, width = windows.taps(window), gradient.shape[-1] // groups
    pixels, wide = gradient.shape[:-1], dtypes.working(x.dtype)
    rows = b.size(dims.product(pixels))

    # Not by reshapes: TVM's own takes minutes to compile when many dims are unknown.
    def patch(group: Any, row: Any, column: Any) -> Any:
        (n, *at), (*tap, channel) = maths.unravel(row, pixels), maths.unravel(column, [*taps, depth])
        return x.get([n, *windows.positions(window, at, tap), group * depth + channel], 0)

    def output(group: Any, row: Any, column: Any) -> Any:
        return gradient[(*maths.unravel(row, pixels), group * width + column)]

    patches = b.compute([groups, rows, dims.product(taps) * depth], wide, patch, name="patches")
    outputs = b.compute([groups, rows, width], wide, output, name="group")
    products = b.matmul(b.transpose(patches, [0, 2, 1]), outputs)
    return b.compute(
        [*taps, depth, gradient.shape[-1]],
        x.dtype,
        lambda *i: products[i[-1] // width, maths.ravel(i[:-1], [*taps, depth]), i[-1] % width],
        name="ungroup",
    )
