"""Max and average pooling, and their gradients."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tvm import relax

from ..emit import Builder, Dim, Tensor, dims, indexing, kernel, maths
from ..symbolic import dtypes
from .lib import windows
from .lib.windows import Layout, Window
from .registry import rule

Ints = Sequence[int]


@rule("MaxPool")
@rule(
    "MaxPool3D",
    limits="a window with NaN, or under plain tvm.compile one of only -inf, may give another value",
)
def max_pool(
    b: Builder,
    x: Tensor,
    *,
    ksize: Sequence[Dim],
    strides: Sequence[Dim],
    padding: str,
    data_format: str,
    explicit_paddings: Ints = (),
) -> Tensor:
    layout = Layout(data_format)
    x = _image(b, x, layout)
    *others, depth = layout.arrange(ksize, x.rank, "ksize")

    def over_space() -> list[Tensor]:
        window = _window(b, x.shape, layout, ksize, strides, padding, explicit_paddings)
        return [_max_pool(b, *windows.centred_volume(b, x, window, padding))]

    def over_channels() -> list[Tensor]:
        step = layout.arrange(strides, x.rank, "strides")[-1]
        b.require(
            dims.all_of([depth > 0, dims.equal(step, depth), *(dims.equal(size, 1) for size in others)]),
            "a pool over channels must pool nothing else, and have a stride of its own size",
        )
        return [b.reduce("max", b.reshape(x, [*x.shape[:-1], x.shape[-1] // depth, depth]), [-1])]

    return layout.leave(b, b.branch(dims.equal(depth, 1), over_space, over_channels)[0])


@rule("MaxPoolV2")
def max_pool_v2(
    b: Builder, x: Tensor, ksize: Tensor, strides: Tensor, *, padding: str, data_format: str
) -> Tensor:
    return max_pool(
        b, x, ksize=_four(b, ksize), strides=_four(b, strides), padding=padding, data_format=data_format
    )


def _max_pool(b: Builder, x: Tensor, window: Window) -> Tensor:
    """In 2-D, TensorFlow starts from the lowest finite value and keeps what is greater: never NaN or -inf."""
    planar = len(window) == 2
    lowest = (dtypes.finite_extremes if planar else dtypes.extremes)(x.dtype)[0]

    def greater(so_far: Any, value: Any) -> Any:
        return maths.where(value > so_far, value, so_far)

    def element(n: Any, *at: Any) -> Any:
        start = maths.scalar(lowest, x.dtype)
        return windows.fold_window(window, at[:-1], start, lambda m, *i: greater(m, x[(n, *i, at[-1])]))

    if not _suits_relax(x, window):
        return b.compute(windows.output_shape(x, window), x.dtype, element)
    wide = b.widen(x)
    if planar and x.dtype in dtypes.FLOATS:
        wide = b.map(partial(greater, lowest), wide, name="drop_nan")
    return b.cast(_relax_pool(b, "max", wide, window, lowest), x.dtype)


@rule("AvgPool", "AvgPool3D")
def avg_pool(b: Builder, x: Tensor, *, ksize: Ints, strides: Ints, padding: str, data_format: str) -> Tensor:
    layout = Layout(data_format)
    x = _image(b, x, layout)
    x, window = windows.centred_volume(b, x, _window(b, x.shape, layout, ksize, strides, padding), padding)
    if not _suits_relax(x, window):
        return layout.leave(b, b.full(windows.output_shape(x, window), 0, x.dtype))
    mean = _relax_pool(b, "avg", b.widen(x), window, 0)
    if not windows.has_static_padding(window):  # the padding was counted
        area = dims.product(windows.taps(window))
        padded = mean
        mean = b.compute(
            mean.shape, mean.dtype, lambda *i: padded[i] * area / windows.population(window, i[1:-1])
        )
    return layout.leave(b, b.cast(mean, x.dtype))


def _suits_relax(x: Tensor, window: Window) -> bool:
    static = all(dims.is_static([axis.taps, axis.stride]) for axis in window)
    return static and 0 not in x.shape and 0 not in windows.counts(window)


def _relax_pool(b: Builder, kind: str, x: Tensor, window: Window, fill: float) -> Tensor:
    padded, padding = windows.pad_for_relax(b, x, window, fill)
    call = getattr(relax.op.nn, f"{kind}_pool{len(window)}d")(
        b.expr(padded),
        pool_size=windows.taps(window),
        strides=[axis.stride for axis in window],
        padding=padding,
        count_include_pad=False,
        layout="N" + "DHW"[-len(window) :] + "C",
    )
    return b.op(call, windows.output_shape(x, window), x.dtype)


@rule("MaxPoolWithArgmax")
def max_pool_with_argmax(
    b: Builder,
    x: Tensor,
    *,
    ksize: Ints,
    strides: Ints,
    padding: str,
    Targmax: str,
    include_batch_in_index: bool,
) -> list[Tensor]:
    x = _image(b, x, Layout())
    b.require(x.size > 0, "the input must not be empty")
    largest, places = _winners(b, x, _window(b, x.shape, Layout(), ksize, strides, padding))
    image_size = dims.product(x.shape[1:]) if include_batch_in_index else 0
    flat = b.compute(places.shape, Targmax, lambda *i: i[0] * image_size + places[i] * x.shape[-1] + i[-1])
    return [largest, flat]


def _winners(b: Builder, x: Tensor, window: Window) -> tuple[Tensor, Tensor]:
    """Each window's first greatest element, and its flat position among the pixels."""
    shape = windows.output_shape(x, window)
    with b.kernel("max_pool_winners", shape) as k:
        values, places = k.output(shape, x.dtype), k.output(shape, "int64")
        n, *at, channel = k.index
        best = kernel.Local(dtypes.finite_extremes(x.dtype)[0], x.dtype)

        def step(place: Any, *position: Any) -> Any:
            value, so_far = x[(n, *position, channel)], best.value
            wins = (so_far < value) | (place < 0)
            best.value = maths.where(wins, value, so_far)
            return maths.where(wins, maths.ravel(position, x.shape[1:-1]), place)

        places[k.index] = windows.fold_window(window, at, -1, step)
        values[k.index] = best.value
    return values.tensor, places.tensor


@rule("MaxPoolGrad")
def max_pool_grad(
    b: Builder,
    x: Tensor,
    y: Tensor,
    gradient: Tensor,
    *,
    ksize: Sequence[Dim],
    strides: Sequence[Dim],
    padding: str,
    data_format: str,
    explicit_paddings: Ints = (),
) -> Tensor:
    layout = Layout(data_format)
    x = _image(b, x, layout)
    window = _window(b, x.shape, layout, ksize, strides, padding, explicit_paddings)
    _, gradient = (_pooled(b, each, layout, x.shape, window) for each in (y, gradient))
    _, places = _winners(b, x, window)

    def element(n: Any, *position: Any) -> Any:
        *pixel, channel = position

        def share(*at: Any) -> Any:
            won = places[(n, *at, channel)] == maths.ravel(pixel, x.shape[1:-1])
            return maths.where(won, gradient[(n, *at, channel)], 0)

        return windows.sum_over_windows(window, pixel, x.dtype, share)

    return layout.leave(b, b.compute(x.shape, x.dtype, element))


@rule("MaxPoolGradV2")
def max_pool_grad_v2(
    b: Builder,
    x: Tensor,
    y: Tensor,
    gradient: Tensor,
    ksize: Tensor,
    strides: Tensor,
    *,
    padding: str,
    data_format: str,
) -> Tensor:
    sizes, steps = _four(b, ksize), _four(b, strides)
    return max_pool_grad(
        b, x, y, gradient, ksize=sizes, strides=steps, padding=padding, data_format=data_format
    )


@rule("MaxPoolGradWithArgmax")
def max_pool_grad_with_argmax(
    b: Builder,
    x: Tensor,
    gradient: Tensor,
    places: Tensor,
    *,
    ksize: Ints,
    strides: Ints,
    padding: str,
    include_batch_in_index: bool,
) -> Tensor:
    window = _window(b, _image(b, x, Layout()).shape, Layout(), ksize, strides, padding)
    gradient, places = (_pooled(b, each, Layout(), x.shape, window) for each in (gradient, places))
    image_size = 0 if include_batch_in_index else dims.product(x.shape[1:])
    flat = b.compute(places.shape, "int64", lambda *i: i[0] * image_size + places[i])
    b.require_in_range(flat, x.size, "an element of argmax")
    return b.reshape(indexing.scatter(b, "add", b.full([x.size], 0, x.dtype), flat, gradient), x.shape)


@rule("MaxPool3DGrad")
def max_pool_3d_grad(
    b: Builder,
    x: Tensor,
    y: Tensor,
    gradient: Tensor,
    *,
    ksize: Ints,
    strides: Ints,
    padding: str,
    data_format: str,
) -> Tensor:
    """Unlike in two dimensions, every element that is close to its window's greatest gets the gradient."""
    layout = Layout(data_format)
    x = _image(b, x, layout)
    window = _window(b, x.shape, layout, ksize, strides, padding)
    y, gradient = (_pooled(b, each, layout, x.shape, window) for each in (y, gradient))

    def element(n: Any, *position: Any) -> Any:
        def share(*at: Any) -> Any:
            close = maths.absolute(x[(n, *position)] - y[(n, *at, position[-1])]) < 1e-5
            return maths.where(close, gradient[(n, *at, position[-1])], 0)

        return windows.sum_over_windows(window, position[:-1], gradient.dtype, share)

    return layout.leave(b, b.compute(x.shape, gradient.dtype, element))


@rule("AvgPoolGrad", "AvgPool3DGrad")
def avg_pool_grad(
    b: Builder, sizes: Tensor, gradient: Tensor, *, ksize: Ints, strides: Ints, padding: str, data_format: str
) -> Tensor:
    layout, rank = Layout(data_format), len(data_format)
    listed = b.ints(b.with_shape(sizes, [rank], f"orig_input_shape must have {rank} elements"))
    shape = [b.size(size) for size in layout.arrange(listed, rank, "orig_input_shape")]
    window = _window(b, shape, layout, ksize, strides, padding)
    gradient = _pooled(b, gradient, layout, shape, window)
    shares = b.compute(
        gradient.shape,
        dtypes.working(gradient.dtype),
        lambda *i: gradient[i] / windows.population(window, i[1:-1]),
    )

    def element(n: Any, *i: Any) -> Any:
        return windows.sum_over_windows(window, i[:-1], shares.dtype, lambda *at: shares[(n, *at, i[-1])])

    return layout.leave(b, b.compute(shape, gradient.dtype, element))


def _image(b: Builder, x: Tensor, layout: Layout) -> Tensor:
    b.require_rank(x, len(layout.data_format), what="the input")
    return layout.enter(b, x)


def _pooled(b: Builder, y: Tensor, layout: Layout, shape: Sequence[Dim], window: Window) -> Tensor:
    """An operand that must have the shape that pooling gives."""
    wanted = [shape[0], *windows.counts(window), shape[-1]]
    return b.with_shape(_image(b, y, layout), wanted, "an operand must have the shape of the pool's result")


def _window(
    b: Builder,
    shape: Sequence[Dim],
    layout: Layout,
    ksize: Sequence[Dim],
    strides: Sequence[Dim],
    padding: str,
    explicit_paddings: Ints = (),
) -> Window:
    rank = len(shape)
    taps, steps = layout.spatial(b, ksize, rank, "ksize"), layout.spatial(b, strides, rank, "strides")
    return windows.slide(b, shape[1:-1], taps, steps, layout.padding(padding, explicit_paddings, rank))


def _four(b: Builder, vector: Tensor) -> list[Dim]:
    return b.ints(b.with_shape(vector, [4], "ksize and strides must have 4 elements"))
