"""The geometry of sliding windows, for convolutions, pools and patches. Tensors have channels last."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...emit import dims, kernel, maths
from ...emit.builder import Builder
from ...emit.dims import Dim
from ...emit.values import Tensor
from ...errors import GraphError, GraphWarning, UnsupportedError

# "SAME", "VALID", or (before, after) for each axis.
Padding = str | Sequence[Sequence[Dim]]
_CENTRED = (
    "its windows are much shorter than their stride, and TensorFlow's kernels disagree on their place. "
    "They are centred here, as without oneDNN; VALID starts them at the edge"
)


@dataclass(frozen=True)
class Slide:
    """A window's movement along one axis. `after` may exceed what the last window reaches."""

    size: Dim
    taps: Dim
    stride: Dim
    dilation: Dim
    before: Dim
    after: Dim
    count: Dim

    @property
    def span(self) -> Dim:
        return (self.taps - 1) * self.dilation + 1

    def position(self, window: Any, tap: Any = 0) -> Any:
        """Where a tap of a window falls in the unpadded input."""
        return window * self.stride + tap * self.dilation - self.before


Window = Sequence[Slide]


@dataclass(frozen=True)
class Layout:
    """An op's `data_format`, and the way to and from channels last."""

    data_format: str = "NHWC"

    def __post_init__(self) -> None:
        if "VECT" in self.data_format:
            raise UnsupportedError(f"data_format {self.data_format} is not supported; use NHWC or NCHW")

    @property
    def channels_first(self) -> bool:
        return self.data_format.startswith("NC")

    def enter(self, b: Builder, x: Tensor) -> Tensor:
        return b.move_axis(x, 1, -1) if self.channels_first else x

    def leave(self, b: Builder, x: Tensor) -> Tensor:
        return b.move_axis(x, -1, 1) if self.channels_first else x

    def arrange(self, items: Sequence[Any], rank: int, what: str) -> list[Any]:
        """A list with an item for each axis, as it would be with channels last."""
        if len(items) != rank:
            raise GraphError(f"{what} must have {rank} elements, but has {len(items)}")
        return [items[0], *items[2:], items[1]] if self.channels_first else list(items)

    def spatial(self, b: Builder, items: Sequence[Dim], rank: int, what: str) -> list[Dim]:
        """Of window sizes, strides or dilations for all axes, those of the spatial ones."""
        batch, *spatial, channels = self.arrange(items, rank, what)
        b.require(
            dims.all_of([dims.equal(batch, 1), dims.equal(channels, 1)]),
            f"{what} must be 1 for the batch and the channels",
        )
        return spatial

    def padding(self, padding: str, explicit: Sequence[int], rank: int) -> Padding:
        if padding != "EXPLICIT":
            return padding
        pairs = list(zip(explicit[::2], explicit[1::2], strict=False))
        batch, *spatial, channels = self.arrange(pairs, rank, "explicit_paddings, as pairs,")
        if any(batch) or any(channels) or min(explicit) < 0:
            raise GraphError("explicit_paddings must not be negative, nor pad the batch or the channels")
        return spatial


def slide(
    b: Builder,
    sizes: Sequence[Dim],
    taps: Sequence[Dim],
    strides: Sequence[Dim],
    padding: Padding,
    dilations: Sequence[Dim] | None = None,
) -> list[Slide]:
    """How a window moves over these spatial sizes."""
    dilations = dilations or [1] * len(sizes)
    b.require(
        dims.all_of(n > 0 for n in (*taps, *strides, *dilations)),
        "window sizes, strides and dilations must be positive",
    )
    # Each gets a symbol of its own: LLVM chokes on nested divisions of long expressions.
    given = zip(sizes, *(map(b.size, each) for each in (taps, strides, dilations)), strict=True)
    axes = [Slide(size, n, stride, dilation, 0, 0, 0) for size, n, stride, dilation in given]
    if padding == "SAME":
        return [_same(b, axis) for axis in axes]
    widths: Any = [(0, 0)] * len(axes) if padding == "VALID" else padding
    return [_padded_by(b, axis, *pair) for axis, pair in zip(axes, widths, strict=True)]


def _padded_by(b: Builder, axis: Slide, before: Dim, after: Dim) -> Slide:
    """TensorFlow's division truncates toward zero, so less than a stride of negative room is no error."""
    room = axis.size + before + after - axis.span + axis.stride
    # Relax's operators round down, and would count -1 windows. Padding makes up the room that they lack,
    # but not for an unknown size: every call would pay for a copy, to spare an empty result an error.
    lacking = -room if dims.is_static([room, axis.stride]) and -axis.stride < room < 0 else 0
    b.require(room + lacking >= 0, "the window is larger than the padded input")
    return replace(axis, before=before, after=after + lacking, count=b.size((room + lacking) // axis.stride))


def _same(b: Builder, axis: Slide) -> Slide:
    def before(left_over: Dim) -> Dim:
        return dims.maximum(axis.span - 1 - left_over, 0) // 2

    count = dims.ceil_divide(axis.size, axis.stride)
    left_over = (axis.size - 1) % axis.stride
    if dims.is_static([left_over, axis.span]):
        total = dims.maximum(axis.span - 1 - left_over, 0)
        return replace(axis, before=total // 2, after=total - total // 2, count=b.size(count))
    # The size may not matter: it does not for a window of 2, whatever the stride.
    start = before(0) if before(0) == before(axis.stride - 1) else b.size(before(left_over))
    return replace(axis, before=start, after=axis.span - 1 - start, count=b.size(count))


def centred_volume(b: Builder, x: Tensor, window: Window, padding: str) -> tuple[Tensor, Window]:
    """What a forward op slides over. With SAME in three dimensions, Eigen lets the padding go negative: so
    windows that are much shorter than their stride are centred, where elsewhere they start at the edge.
    """
    if len(window) != 3 or padding != "SAME" or any(axis.dilation != 1 for axis in window):
        return x, window
    cuts = [_negative_padding(b, axis) for axis in window]
    if any(cut != 0 for cut in cuts):
        warnings.warn(b.locate(_CENTRED), GraphWarning, stacklevel=1)
    axes = [replace(axis, size=b.size(axis.size - cut)) for axis, cut in zip(window, cuts, strict=True)]
    return b.slice(x, [0, *cuts, 0], [x.shape[0], *(axis.size for axis in axes), x.shape[-1]]), axes


def _negative_padding(b: Builder, axis: Slide) -> Dim:
    if dims.proves(axis.stride < axis.taps + 2):
        return 0
    last_stretch = dims.minimum((axis.size - 1) % axis.stride + 1, axis.size)
    return b.size(dims.maximum(last_stretch - axis.taps, 0) // 2)


def counts(window: Window) -> list[Dim]:
    return [axis.count for axis in window]


def taps(window: Window) -> list[Dim]:
    return [axis.taps for axis in window]


def output_shape(x: Tensor, window: Window, channels: Dim | None = None) -> list[Dim]:
    return [x.shape[0], *counts(window), x.shape[-1] if channels is None else channels]


def positions(window: Window, at: Sequence[Any], tap: Sequence[Any]) -> list[Any]:
    return [axis.position(i, j) for axis, i, j in zip(window, at, tap, strict=True)]


def has_static_padding(window: Window) -> bool:
    return all(dims.is_static([axis.before, axis.after]) for axis in window)


def pad_for_relax(b: Builder, x: Tensor, window: Window, fill: Any) -> tuple[Tensor, list[Dim]]:
    """An operand and a `padding` attribute, which cannot hold what depends on an unknown size."""
    if has_static_padding(window):
        return x, [axis.before for axis in window] + [axis.after for axis in window]

    def element(n: Any, *at: Any) -> Any:
        return x.get([n, *(i - axis.before for i, axis in zip(at, window, strict=False)), at[-1]], fill)

    sizes = [axis.count * axis.stride + dims.maximum(axis.span - axis.stride, 0) for axis in window]
    return b.compute([x.shape[0], *sizes, x.shape[-1]], x.dtype, element, name="pad"), [0, 0] * len(window)


def fold_window(window: Window, at: Sequence[Any], initial: Any, step: Callable[..., Any]) -> Any:
    """Inside a kernel: `step(total, *position)` over the part of an undilated window that is no padding."""
    return _fold_ranges([inside(axis, i) for axis, i in zip(window, at, strict=True)], initial, step)


def inside(axis: Slide, window: Any) -> tuple[Any, Any]:
    """Inside a kernel: the start and the end of an undilated window, without its padding."""
    start = axis.position(window)
    return maths.maximum(start, 0), maths.minimum(start + axis.taps, axis.size)


def population(window: Window, at: Sequence[Any]) -> Any:
    """Inside a kernel: how many elements of a window are not padding."""
    ranges = [inside(axis, i) for axis, i in zip(window, at, strict=True)]
    return dims.product(end - start for start, end in ranges)


def sum_over_windows(window: Window, position: Sequence[Any], dtype: str, term: Callable[..., Any]) -> Any:
    """Inside a kernel: the sum of `term(*at)` over the windows that span a position of the input."""
    if all(map(_tiles, window)):  # there is just one, and a kernel without a loop can be fused
        only = term(*((i + axis.before) // axis.stride for axis, i in zip(window, position, strict=True)))
        return maths.where(only == 0, maths.scalar(0, dtype), only)  # a sum is never -0
    ranges = [
        (
            maths.maximum((i + axis.before - axis.span) // axis.stride + 1, 0),
            maths.minimum((i + axis.before) // axis.stride + 1, axis.count),
        )
        for axis, i in zip(window, position, strict=True)
    ]
    return _fold_ranges(ranges, maths.scalar(0, dtype), lambda total, *at: total + term(*at))


def _tiles(axis: Slide) -> bool:
    """Whether the windows are known to span each position once."""
    is_known = dims.is_static([axis.size, axis.span, axis.stride, axis.before, axis.count])
    return is_known and axis.span == axis.stride and axis.count * axis.stride >= axis.before + axis.size


def _fold_ranges(ranges: Sequence[tuple[Any, Any]], initial: Any, step: Callable[..., Any]) -> Any:
    def shifted(total: Any, *offsets: Any) -> Any:
        return step(total, *(start + j for (start, _), j in zip(ranges, offsets, strict=True)))

    return kernel.fold([end - start for start, end in ranges], initial, shifted)
