"""Windows of an image, laid out as channels or searched for their greatest sum with a filter."""

from collections.abc import Sequence
from typing import Any

from ..emit import Builder, Tensor, dims, indexing, kernel, maths
from ..symbolic import dtypes
from .lib import windows
from .lib.windows import Layout, Window
from .registry import rule

Ints = Sequence[int]


@rule("ExtractImagePatches", "ExtractVolumePatches")
def extract_patches(
    b: Builder, x: Tensor, *, ksizes: Ints, strides: Ints, padding: str, rates: Ints = ()
) -> Tensor:
    b.require_rank(x, 4 if b.node_op == "ExtractImagePatches" else 5, what="the input")
    taps = Layout().spatial(b, ksizes, x.rank, "ksizes")
    window = _window(b, x, taps, strides, rates or [1] * x.rank, padding)
    x, window = windows.centred_volume(b, x, window, padding)

    def element(n: Any, *at: Any) -> Any:
        *tap, channel = maths.unravel(at[-1], [*taps, x.shape[-1]])
        return x.get([n, *windows.positions(window, at[:-1], tap), channel], 0)

    return b.compute(windows.output_shape(x, window, dims.product(taps) * x.shape[-1]), x.dtype, element)


@rule("Dilation2D")
def dilation(b: Builder, x: Tensor, filters: Tensor, *, strides: Ints, rates: Ints, padding: str) -> Tensor:
    return _dilate(b, x, filters, _dilation_window(b, x, filters, strides, rates, padding))[0]


@rule("Dilation2DBackpropInput", "Dilation2DBackpropFilter")
def dilation_grad(
    b: Builder, x: Tensor, filters: Tensor, gradient: Tensor, *, strides: Ints, rates: Ints, padding: str
) -> Tensor:
    window = _dilation_window(b, x, filters, strides, rates, padding)
    _, winners = _dilate(b, x, filters, window)
    gradient = b.with_shape(
        gradient, winners.shape, "out_backprop must have the shape of the dilation's result"
    )
    of_filter = b.node_op == "Dilation2DBackpropFilter"

    def place(n: Any, i: Any, j: Any, channel: Any) -> Any:
        winner = winners[n, i, j, channel]
        tap = maths.unravel(maths.maximum(winner, 0), filters.shape[:2])
        if of_filter:
            return maths.ravel([*tap, channel], filters.shape)
        pixel = [maths.maximum(at, 0) for at in windows.positions(window, (i, j), tap)]
        return maths.where(
            indexing.is_inside(pixel, x.shape[1:3]), maths.ravel([n, *pixel, channel], x.shape), -1
        )

    target = filters if of_filter else x
    places = b.compute(winners.shape, "int64", place, name="dilation_sources")
    return b.reshape(
        indexing.scatter(b, "add", b.full([target.size], 0, x.dtype), places, gradient), target.shape
    )


def _dilate(b: Builder, x: Tensor, filters: Tensor, window: Window) -> tuple[Tensor, Tensor]:
    """Each window's first greatest sum, and the flat position in the filter that gave it, or -1."""
    shape = windows.output_shape(x, window)
    with b.kernel("dilation", shape) as k:
        values, winners = k.output(shape, x.dtype), k.output(shape, "int64")
        n, *at, channel = k.index
        best, winner = kernel.Local(dtypes.finite_extremes(x.dtype)[0], x.dtype), kernel.Local(-1)
        with kernel.loops(filters.shape[:2]) as tap:
            pixel = windows.positions(window, at, tap)
            with kernel.when(indexing.is_inside(pixel, x.shape[1:3])):
                total = maths.round_to(x[(n, *pixel, channel)] + filters[(*tap, channel)], x.dtype)
                with kernel.when(total > best.value):
                    best.value, winner.value = total, maths.ravel(tap, filters.shape[:2])
        values[k.index], winners[k.index] = best.value, winner.value
    return values.tensor, winners.tensor


def _dilation_window(
    b: Builder, x: Tensor, filters: Tensor, strides: Ints, rates: Ints, padding: str
) -> Window:
    b.require_rank(x, 4, what="the input")
    b.require_rank(filters, 3, what="the filter")
    b.unify(x.shape[-1], filters.shape[-1], "the input and the filter must have the same channels")
    return _window(b, x, filters.shape[:2], strides, rates, padding)


def _window(b: Builder, x: Tensor, taps: Sequence[Any], strides: Ints, rates: Ints, padding: str) -> Window:
    steps, dilations = (
        Layout().spatial(b, strides, x.rank, "strides"),
        Layout().spatial(b, rates, x.rank, "rates"),
    )
    return windows.slide(b, x.shape[1:-1], taps, steps, padding, dilations)
