"""Ops on quantised tensors. Each tensor holds integer levels, and comes with the two ends of its range."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ..emit import Builder, Dim, Tensor, dims, exact, kernel, maths
from ..emit.movement import replaced
from ..errors import GraphError, UnsupportedError
from ..symbolic import dtypes
from .lib import convolution, ranges, windows
from .lib.windows import Layout, Slide, Window
from .pooling import max_pool
from .registry import rule

Ints = Sequence[int]

# Weights are shifted by this from uint8 to int8: integer dot products multiply unsigned by signed bytes.
_SHIFT = 128


@rule(
    "QuantizeV2",
    limits="NaN gives level 0, where TensorFlow's varies; if the size of `axis` is unknown and turns out to "
    "be 1, the ranges stay vectors",
)
def quantize(
    b: Builder,
    x: Tensor,
    low: Tensor,
    high: Tensor,
    *,
    T: str,
    mode: str,
    round_mode: str,
    narrow_range: bool,
    axis: int,
    ensure_minimum_range: float,
) -> list[Tensor]:
    b.require(round_mode != "HALF_TO_EVEN" or mode == "SCALED", "only mode SCALED can round HALF_TO_EVEN")
    low, high = _channel_ranges(b, x, low, high, axis, mode)
    _require(b, lambda least, most: ~(most < least), low, high, message="min_range must not exceed max_range")
    low, high = ranges.derive(b, partial(ranges.widened, least_width=ensure_minimum_range), low, high)
    if mode == "SCALED":
        first, last = map(int, dtypes.extremes(T))
        fit = partial(ranges.symmetric_scale, first=first + narrow_range, last=last)
        low, high, scale = ranges.derive(b, fit, low, high)
        rounded = maths.round_half_even if round_mode == "HALF_TO_EVEN" else exact.round_half_away

        def level(value: Any, least: Any, most: Any, factor: Any) -> Any:
            return _whole(rounded(maths.maximum(maths.minimum(value, most), least) * factor), T)

        levels = b.map(level, x, low, high, scale, dtype=T)
    elif mode == "MIN_COMBINED":
        (scale,) = ranges.derive(b, lambda least, most: [ranges.levels_per_unit(least, most, T)], low, high)
        levels = b.map(partial(_min_combined_level, T), x, low, high, scale, dtype=T)
    else:
        levels = _quantize_min_first(b, x, low, high, T)
    # TensorFlow's kernel takes a single channel for none.
    shape = () if low.size == 1 else (low.size,)
    return [levels, b.reshape(low, shape), b.reshape(high, shape)]


def _min_combined_level(dtype: str, value: Any, low: Any, high: Any, scale: Any) -> Any:
    above = ranges.rounded_product(maths.clamp(value, low, high) - low, scale)
    first = dtypes.extremes(dtype)[0]
    return _whole(exact.round_half_away(above + first) if first else above + 0.5, dtype)


def _whole(x: Any, dtype: str) -> Any:
    """As in TensorFlow, the top of an int32 range wraps: float32 rounds it up to 2^31."""
    return maths.where(maths.is_nan(x), 0, x).astype("int64" if dtype == "int32" else "int32").astype(dtype)


def _quantize_min_first(b: Builder, x: Tensor, low: Tensor, high: Tensor, dtype: str) -> Tensor:
    first, last = dtypes.extremes(dtype)
    last = min(last, 2**31 - 128)  # the greatest float32 that an int32 holds

    def level(value: Any, scale: Any, offset: Any) -> Any:
        bounded = maths.clamp(exact.round_half_away(value * scale) - offset, first, last)
        return maths.where(maths.is_nan(bounded), 0, bounded).astype(dtype)

    return b.map(level, x, *ranges.derive(b, partial(ranges.to_levels, dtype=dtype), low, high), dtype=dtype)


@rule("Dequantize")
def dequantize(
    b: Builder, x: Tensor, low: Tensor, high: Tensor, *, mode: str, narrow_range: bool, axis: int, dtype: str
) -> Tensor:
    b.require(dtype == "float32" or mode == "MIN_COMBINED", "only mode MIN_COMBINED can give bfloat16")
    low, high = _channel_ranges(b, x, low, high, axis, mode)
    if mode == "MIN_FIRST":
        return _dequantize_min_first(b, x, low, high)
    first, last = map(int, dtypes.extremes(x.dtype))
    if mode == "SCALED":
        fit = partial(ranges.symmetric_step, first=first + narrow_range, last=last)
        (step,) = ranges.derive(b, lambda *ends: [fit(*ends)], low, high)

        def scaled(level: Any, size: Any) -> Any:
            rounded = level.astype(dtype)
            # With one range, TensorFlow takes the float back to an int32, where 2^31 wraps.
            wraps = x.dtype == "int32" and (rounded == 2.0**31) & dims.equal(step.size, 1)
            return maths.where(wraps, -rounded, rounded) * size

        return b.map(scaled, x, step, dtype=dtype)

    def value(level: Any, size: Any, least: Any) -> Any:
        return ranges.rounded_product(level.astype("float32") - first, size) + least

    (step,) = ranges.derive(b, lambda least, most: [ranges.step(least, most, x.dtype)], low, high)
    return b.map(value, x, step, low, dtype=dtype)


def _dequantize_min_first(b: Builder, x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    def value(level: Any, step: Any, offset: Any) -> Any:
        return ranges.rounded_product(level.astype("float32"), step) + offset

    line = ranges.derive(b, partial(ranges.from_levels, dtype=x.dtype), low, high)
    return b.map(value, x, *line, dtype="float32")


@rule("QuantizeAndDequantizeV4Grad")
def quantize_and_dequantize_grad(
    b: Builder, gradient: Tensor, x: Tensor, low: Tensor, high: Tensor, *, axis: int
) -> list[Tensor]:
    def passed(g: Any, value: Any, least: Any, most: Any) -> Any:
        return g * ((value >= least) & (value <= most)).astype(g.dtype)

    gradient = b.with_shape(gradient, x.shape, "the gradient must have the input's shape")
    zeros = b.full(low.shape, 0, x.dtype)
    return [b.map(passed, gradient, x, *_channel_ranges(b, x, low, high, axis)), zeros, zeros]


@rule("RequantizationRange")
def requantization_range(b: Builder, x: Tensor, low: Tensor, high: Tensor) -> list[Tensor]:
    _require_dtypes([x.dtype], ["int32"])
    return ranges.derive(b, ranges.used_range, b.reduce("min", x), b.reduce("max", x), *_ends(b, low, high))


@rule("Requantize", limits="not to qint8, which only oneDNN's kernel gives")
def requantize(
    b: Builder, x: Tensor, low: Tensor, high: Tensor, new_low: Tensor, new_high: Tensor, *, out_type: str
) -> list[Tensor]:
    _require_dtypes([x.dtype, out_type], ["int32", "uint8"])
    low, high, new_low, new_high = _ends(b, low, high, new_low, new_high)
    message = "requested_output_min must exceed neither 0 nor requested_output_max"
    _require(b, lambda least, most: (least <= 0) & (least <= most), new_low, new_high, message=message)

    def level(old: Any, multiplier: Any, offset: Any) -> Any:
        wide = old.astype("float32").astype("int64")  # TensorFlow reads a qint32 by way of a float
        return maths.clamp(((wide * multiplier >> 32) + offset) >> ranges.FRACTION_BITS, 0, 255)

    line = ranges.derive(b, ranges.fixed_point, low, high, new_low, new_high)
    return [b.map(level, x, *line, dtype=out_type), new_low, new_high]


@rule("QuantizedRelu", "QuantizedRelu6")
def relu(b: Builder, x: Tensor, low: Tensor, high: Tensor, *, out_type: str) -> list[Tensor]:
    _require_dtypes([x.dtype, out_type], ["uint8", "uint8"], ["int32", "int32"])
    bounds, clamp = ([0, 6], maths.clamp) if b.node_op == "QuantizedRelu6" else ([0], maths.maximum)

    def levels(least: Any, most: Any) -> list[Any]:
        return [ranges.nearest_level(bound, least, most, x.dtype) for bound in bounds]

    ends = _ends(b, low, high)
    return [b.map(clamp, x, *ranges.derive(b, levels, *ends)), *ends]


@rule("QuantizedBiasAdd")
def bias_add(
    b: Builder,
    x: Tensor,
    bias: Tensor,
    low: Tensor,
    high: Tensor,
    bias_low: Tensor,
    bias_high: Tensor,
    *,
    out_type: str,
) -> list[Tensor]:
    _require_dtypes([x.dtype, bias.dtype, out_type], ["uint8", "uint8", "int32"], ["int8", "int8", "int32"])
    b.require(x.rank >= 2, "the input must have rank 2 or more")
    bias = b.with_shape(bias, x.shape[-1:], "there must be a bias for each element of the last axis")
    ends = _ends(b, low, high, bias_low, bias_high)
    low, high = ranges.derive(b, ranges.of_sum, *ends)
    (zero,) = ranges.derive(b, lambda least, most: [ranges.nearest_level(0, least, most, "int32")], low, high)
    x, bias = (
        _quantize_min_first(b, _dequantize_min_first(b, *operand), low, high, "int32")
        for operand in ((x, *ends[:2]), (bias, *ends[2:]))
    )
    # For a range of no width the sum wraps, which TVM leaves undefined in int32.
    total = b.map(lambda *terms: sum(term.astype("int64") for term in terms), x, bias, zero)
    return [total, low, high]


@rule("QuantizedMaxPool")
def quantized_max_pool(
    b: Builder, x: Tensor, low: Tensor, high: Tensor, *, ksize: Ints, strides: Ints, padding: str
) -> list[Tensor]:
    _require_dtypes([x.dtype], ["uint8"], ["int8"])
    pooled = max_pool(b, x, ksize=ksize, strides=strides, padding=padding, data_format="NHWC")
    return [pooled, *_ends(b, low, high)]


@rule("QuantizedAvgPool")
def avg_pool(
    b: Builder, x: Tensor, low: Tensor, high: Tensor, *, ksize: Ints, strides: Ints, padding: str
) -> list[Tensor]:
    _require_dtypes([x.dtype], ["uint8"], ["int8"])
    b.require_rank(x, 4, what="the input")
    taps, steps = Layout().spatial(b, ksize, 4, "ksize"), Layout().spatial(b, strides, 4, "strides")
    window = windows.slide(b, x.shape[1:-1], taps, steps, padding)

    def mean(n: Any, *at: Any) -> Any:
        def add(total: Any, *position: Any) -> Any:
            return total + x[(n, *position, at[-1])].astype("int32")

        total = windows.fold_window(window, at[:-1], maths.scalar(0, "int32"), add)
        return maths.truncating_divide(total, maths.scalar(windows.population(window, at[:-1]), "int32"))

    return [b.compute(windows.output_shape(x, window), x.dtype, mean), *_ends(b, low, high)]


# Products


@rule("QuantizedMatMul")
def mat_mul(
    b: Builder,
    x: Tensor,
    weights: Tensor,
    low: Tensor,
    high: Tensor,
    weights_low: Tensor,
    weights_high: Tensor,
    *,
    Toutput: str,
    transpose_a: bool,
    transpose_b: bool,
) -> list[Tensor]:
    _require_dtypes([x.dtype, weights.dtype, Toutput], ["uint8", "uint8", "int32"])
    b.require_rank(x, 2, what="a")
    b.require_rank(weights, 2, what="b")
    ends = _ends(b, low, high, weights_low, weights_high)
    _require(b, operator.lt, *ends[:2], message="max_a must be larger than min_a")
    _require(b, operator.lt, *ends[2:], message="max_b must be larger than min_b")
    zero, weights_zero = ranges.derive(b, _zero_points, *ends)
    left = b.cast(b.transpose(x, [1, 0]) if transpose_a else x, "int32")
    right = _shifted(b, weights, [1, 0] if transpose_b else [0, 1])
    product = b.matmul(left, right)
    sums = _centred(b, product, lambda: b.reduce("sum", left, [1], keep_dims=True), right, zero, weights_zero)
    return [sums, *ranges.derive(b, ranges.of_product, *ends)]


@rule("QuantizedConv2D", limits="not with a qint8 filter, which only oneDNN's kernel takes")
def conv2d(
    b: Builder,
    x: Tensor,
    filters: Tensor,
    low: Tensor,
    high: Tensor,
    filter_low: Tensor,
    filter_high: Tensor,
    *,
    out_type: str,
    strides: Ints,
    padding: str,
    dilations: Ints,
) -> list[Tensor]:
    _require_dtypes([x.dtype, filters.dtype, out_type], ["uint8", "uint8", "int32"])
    b.require_rank(x, 4, what="the input")
    b.require_rank(filters, 4, what="the filter")
    steps = Layout().spatial(b, strides, 4, "strides")
    b.require(steps[0] == steps[1], "the strides of rows and columns must be equal")
    b.require(list(dilations) == [1] * 4, "dilations must be 1")
    b.require(dims.all_of(size > 0 for size in filters.shape), "the filter must not be empty")
    x = b.with_shape(x, [None, None, None, filters.shape[2]], "the input must have the filter's channels")
    ends = _ends(b, low, high, filter_low, filter_high)
    zero, filter_zero = ranges.derive(b, _zero_points, *ends)
    slides = windows.slide(b, x.shape[1:-1], filters.shape[:2], steps, padding)
    b.require(dims.all_of(axis.count > 0 for axis in slides), "the result must have rows and columns")
    window = [_placed(b, axis, padding) for axis in slides]
    image, inner = _padded(b, x, window, zero)
    left, right = b.cast(image, "int32"), _shifted(b, filters, range(4))
    product = convolution.convolve(b, left, right, inner, 1)
    sums = _centred(b, product, lambda: _window_sums(b, left, inner), right, zero, filter_zero)
    if image is not x:
        mended = partial(_mend_padding, b, sums, right, window, zero, filter_zero)
        (sums,) = b.branch(b.integer(zero) < 0, lambda: [mended()], lambda: [sums])
    return [sums, *ranges.derive(b, ranges.of_product, *ends)]


def _zero_points(low: Any, high: Any, weights_low: Any, weights_high: Any) -> list[Any]:
    """That of the input, and that of the shifted weights."""
    zero = ranges.level_of(0, low, high, "uint8")
    weights_zero = ranges.level_of(0, weights_low, weights_high, "uint8") - _SHIFT
    return [zero.astype("int32"), weights_zero.astype("int32")]


def _shifted(b: Builder, weights: Tensor, order: Sequence[int]) -> Tensor:
    """The weights, transposed, as int32 values in int8's range."""
    if weights.constant is not None:
        return b.constant(weights.constant.transpose(order).astype("int32", order="C") - _SHIFT)
    signed = b.map(
        lambda w: w.astype("int32") - _SHIFT, b.transpose(weights, order), dtype="int8", name="shift"
    )
    return b.cast(signed, "int32")


def _centred(
    b: Builder,
    product: Tensor,
    row_sums: Callable[[], Tensor],
    weights: Tensor,
    zero: Tensor,
    weights_zero: Tensor,
) -> Tensor:
    """Sums of `(x - zero) * (w - weights_zero)`, from those of `x * w`."""
    if weights_zero.constant != 0:
        product = b.subtract(product, b.multiply(row_sums(), weights_zero))
    if zero.constant != 0:
        columns = _centred_sums(b, weights, range(weights.rank - 1), weights_zero)
        product = b.subtract(product, _apply(b, operator.mul, columns, zero))
    return product


def _centred_sums(b: Builder, weights: Tensor, axes: Sequence[int], zero: Tensor) -> Tensor:
    """Sums of `w - zero`."""
    count: Any = dims.product(weights.shape[axis] for axis in axes)
    if weights.constant is None:
        sums = b.reduce("sum", weights, axes)
    else:
        sums = b.constant(weights.constant.sum(tuple(axes), "int32"))
    return _apply(b, lambda total, level: (total - level * count).astype("int32"), sums, zero)


def _apply(b: Builder, function: Callable[[Any, Any], Any], x: Tensor, y: Tensor) -> Tensor:
    """As `b.map`, but constants give a constant."""
    if x.constant is None or y.constant is None:
        return b.map(function, x, y)
    return b.constant(function(x.constant, y.constant[None]))


def _placed(b: Builder, axis: Slide, padding: str) -> Slide:
    """Where a stride leaves pixels over, this kernel, unlike Conv2D's, skips about half of them first."""
    if dims.proves(axis.stride <= 2):
        return axis
    left_over = axis.size - (axis.count - 1) * axis.stride - axis.span
    skipped = b.size(dims.maximum(left_over - (padding == "VALID"), 0) // 2)
    return replace(axis, before=axis.before - skipped)


def _padded(b: Builder, x: Tensor, window: Window, zero: Tensor) -> tuple[Tensor, Window]:
    """The image, padded with the low byte of its zero point, and a window that needs no padding."""
    if all(axis.before == axis.after == 0 for axis in window):
        return x, window

    def element(n: Any, *at: Any) -> Any:
        position = (i - axis.before for i, axis in zip(at, window, strict=False))
        return x.get([n, *position, at[-1]], zero[()].astype(x.dtype))

    sizes = [b.size(axis.count * axis.stride + dims.maximum(axis.span - axis.stride, 0)) for axis in window]
    inner = [replace(axis, size=n, before=0, after=0) for axis, n in zip(window, sizes, strict=True)]
    return b.compute([x.shape[0], *sizes, x.shape[-1]], x.dtype, element, name="pad"), inner


def _window_sums(b: Builder, image: Tensor, window: Window) -> Tensor:
    pixels = b.reduce("sum", image, [-1])

    def element(n: Any, *at: Any) -> Any:
        def term(*tap: Any) -> Any:
            return pixels[(n, *windows.positions(window, at[:-1], tap))]

        return kernel.sum_over(windows.taps(window), "int32", term)

    return b.compute(windows.output_shape(image, window, 1), "int32", element, name="window_sums")


def _mend_padding(
    b: Builder, sums: Tensor, filters: Tensor, window: Window, zero: Tensor, filter_zero: Tensor
) -> Tensor:
    """TensorFlow pads with all of a negative zero point, but with only the low byte of one above 255."""
    taps = _centred_sums(b, filters, [2], filter_zero)

    def element(n: Any, *at: Any) -> Any:
        def term(*tap: Any) -> Any:
            places = zip(windows.positions(window, at[:-1], tap), window, strict=True)
            row_outside, column_outside = ((i < 0) | (i >= axis.size) for i, axis in places)
            return maths.where(row_outside | column_outside, taps[(*tap, at[-1])], 0)

        return sums[(n, *at)] + (zero[()] & ~255) * kernel.sum_over(windows.taps(window), "int32", term)

    return b.compute(sums.shape, "int32", element, name="mend_padding")


# Operands


def _require_dtypes(given: list[str], *allowed: list[str]) -> None:
    def shown(names: list[str]) -> str:
        return ", ".join(f"q{name}" for name in names)

    if given not in allowed:
        options = " or ".join(f"({shown(names)})" for names in allowed)
        raise UnsupportedError(
            f"its dtypes are ({shown(given)}), but TensorFlow's own kernel takes {options}"
        )


def _require(b: Builder, test: Callable[[Any, Any], Any], low: Tensor, high: Tensor, *, message: str) -> None:
    (holds,) = ranges.derive(b, lambda least, most: [test(least, most)], low, high)
    b.require_all(holds, message)


def _ends(b: Builder, *ends: Tensor) -> list[Tensor]:
    """Ends of ranges, as scalars."""
    return [_fitted(b, end, (), "min and max must be scalars") for end in ends]


def _channel_ranges(
    b: Builder, x: Tensor, low: Tensor, high: Tensor, axis: int, mode: str = ""
) -> list[Tensor]:
    """The ends of one range, or of one for each index of `axis`, shaped to broadcast against `x`."""
    if not -1 <= axis < x.rank:
        raise GraphError(f"axis {axis} is out of range for rank {x.rank}")
    if axis == -1:
        return _ends(b, low, high)
    if mode == "MIN_FIRST":
        b.require(
            dims.equal(x.shape[axis], 1), "mode MIN_FIRST takes only one range, not one for each channel"
        )
    shape = replaced([1] * x.rank, axis, x.shape[axis])
    return [_fitted(b, end, shape, "min and max must have the size of `axis`") for end in (low, high)]


def _fitted(b: Builder, end: Tensor, shape: Sequence[Dim], message: str) -> Tensor:
    b.require(dims.equal(end.size, dims.product(shape)), message)
    return b.reshape(end, shape)
