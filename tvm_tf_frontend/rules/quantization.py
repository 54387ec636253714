"""Simulated quantisation: floats rounded to the values that a few bits can hold."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from .. import dialect
from ..emit import Builder, Tensor, exact, kernel, maths
from ..emit.movement import replaced
from ..errors import GraphError
from ..symbolic import dtypes
from .registry import rule


class Levels(NamedTuple):
    """Inside a kernel: a range, nudged so that zero is one of its levels."""

    low: Any
    high: Any
    step: Any
    inverse_step: Any

    @classmethod
    def spanning(cls, low: Any, high: Any, num_bits: int, narrow_range: bool) -> "Levels":
        first, last = int(narrow_range), 2**num_bits - 1
        step = kernel.kept(exact.quotient(high - low, last - first))
        zero = kernel.kept(exact.round_half_away(kernel.kept(maths.clamp(first - low / step, first, last))))
        return cls((first - zero) * step, (last - zero) * step, step, (last - first) / (high - low))

    def nearest(self, x: Any, *, divide: bool) -> Any:
        zero = maths.floor(exact.product(-self.low, self.inverse_step) + 0.5)
        offset = _clamped(x, self.low, self.high) - self.low
        level = offset / self.step if divide else exact.product(offset, self.inverse_step)
        return maths.floor(level - zero + 0.5) * self.step


def _clamped(x: Any, low: Any, high: Any) -> Any:
    """Where the bounds have crossed, `low` wins. One that is NaN reaches the result through the step."""
    return exact.greater(exact.lesser(x, high), low)


@rule("FakeQuantWithMinMaxArgs")
def fake_quant_args(
    b: Builder, x: Tensor, *, min: float, max: float, num_bits: int, narrow_range: bool
) -> Tensor:
    return fake_quant(b, x, *_range_of(b, min, max), num_bits=num_bits, narrow_range=narrow_range)


@rule("FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
def fake_quant(
    b: Builder, x: Tensor, low: Tensor, high: Tensor, *, num_bits: int, narrow_range: bool
) -> Tensor:
    def quantise(value: Any, unset: Any, *levels: Any) -> Any:
        # This one kernel of TensorFlow's divides by the step, which breaks some ties the other way.
        return maths.where(unset, 0, Levels(*levels).nearest(value, divide=b.node_op.endswith("Vars")))

    levels = _tabulate_levels(b, x, low, high, num_bits, narrow_range)
    grid = None
    if (ends := _fixed_range(x, low, high)) is not None:
        steps = 2**num_bits - 1 - narrow_range
        step = (ends[1] - ends[0]) / steps
        zero = min(max(math.floor(0.5 - ends[0] / step), 0), steps)
        grid = dialect.FakeQuantise(step, -zero, steps - zero)
    return b.map(quantise, x, *levels, composite=grid)


def _fixed_range(x: Tensor, low: Tensor, high: Tensor) -> tuple[float, float] | None:
    """The one range of a float32 activation, if it is known. `precision="int8"` takes its scale from it."""
    if low.constant is None or high.constant is None or low.rank or high.rank:
        return None
    ends = float(low.constant), float(high.constant)
    is_activation = x.dtype == "float32" and x.rank > 0 and x.constant is None
    return ends if is_activation and 1e-30 < ends[1] - ends[0] < 1e30 else None


@rule("FakeQuantWithMinMaxArgsGradient")
def fake_quant_args_grad(
    b: Builder, gradient: Tensor, x: Tensor, *, min: float, max: float, num_bits: int, narrow_range: bool
) -> Tensor:
    return fake_quant_grad(
        b, gradient, x, *_range_of(b, min, max), num_bits=num_bits, narrow_range=narrow_range
    )[0]


@rule("FakeQuantWithMinMaxVarsGradient", "FakeQuantWithMinMaxVarsPerChannelGradient")
def fake_quant_grad(
    b: Builder, gradient: Tensor, x: Tensor, low: Tensor, high: Tensor, *, num_bits: int, narrow_range: bool
) -> list[Tensor]:
    gradient = b.with_shape(gradient, x.shape, "the gradient must have the input's shape")
    bounds = _tabulate_levels(b, x, low, high, num_bits, narrow_range)[:3]

    def passed(test: Callable[..., Any]) -> Tensor:
        return b.map(lambda g, *operands: g * test(*operands).astype(g.dtype), gradient, x, *bounds)

    within = passed(lambda value, unset, least, most: unset | ((value >= least) & (value <= most)))
    below = passed(lambda value, unset, least, most: ~unset & (value < least))
    above = passed(lambda value, unset, least, most: ~unset & (value > most))
    return [within, *(b.reduce("sum", part, range(x.rank - low.rank)) for part in (below, above))]


def _range_of(b: Builder, low: float, high: float) -> tuple[Tensor, Tensor]:
    b.require(low < high, "min must be less than max")
    return b.constant(low, "float32"), b.constant(high, "float32")


def _tabulate_levels(
    b: Builder, x: Tensor, low: Tensor, high: Tensor, num_bits: int, narrow_range: bool
) -> list[Tensor]:
    """For each range: whether it is still [0, 0], and the fields of its Levels."""
    b.require(2 <= num_bits <= 16, "num_bits must be in [2, 16]")
    shape = x.shape[-1:] if "PerChannel" in b.node_op else ()
    low, high = (b.with_shape(end, shape, "min and max have the wrong shape") for end in (low, high))

    with b.kernel("quantisation_levels", shape) as k:
        unset, fields = k.output(shape, "bool"), [k.output(shape, "float32") for _ in Levels._fields]
        least, most = low[k.index], high[k.index]
        unset[k.index] = (least == 0) & (most == 0)
        for field, value in zip(fields, Levels.spanning(least, most, num_bits, narrow_range), strict=True):
            field[k.index] = value
    return [output.tensor for output in (unset, *fields)]


@rule("QuantizeAndDequantizeV2", "QuantizeAndDequantizeV4")
def quantize_and_dequantize(
    b: Builder,
    x: Tensor,
    low: Tensor,
    high: Tensor,
    *,
    signed_input: bool,
    num_bits: int,
    range_given: bool,
    round_mode: str,
    narrow_range: bool,
    axis: int,
) -> Tensor:
    bits = b.constant(num_bits, "int32")
    return _round_trip(b, x, low, high, bits, signed_input, range_given, round_mode, narrow_range, axis)


@rule("QuantizeAndDequantizeV3")
def quantize_and_dequantize_v3(
    b: Builder,
    x: Tensor,
    low: Tensor,
    high: Tensor,
    bits: Tensor,
    *,
    signed_input: bool,
    range_given: bool,
    narrow_range: bool,
    axis: int,
) -> Tensor:
    return _round_trip(b, x, low, high, bits, signed_input, range_given, "HALF_TO_EVEN", narrow_range, axis)


def _round_trip(
    b: Builder,
    x: Tensor,
    low: Tensor,
    high: Tensor,
    bits: Tensor,
    signed: bool,
    range_given: bool,
    round_mode: str,
    narrow_range: bool,
    axis: int,
) -> Tensor:
    count = b.integer(bits)
    b.require((count > 0) & (count < 63 - signed), "num_bits is out of range")
    if not -1 <= axis < x.rank:
        raise GraphError(f"axis {axis} is out of range for rank {x.rank}")
    ends = _fixed_range(x, low, high) if range_given else None
    if range_given:
        low, high = (_along(b, end, x, axis) for end in (low, high))
        _require_ordered(b, low, high, axis)
    else:
        others = [each for each in range(x.rank) if each != axis]
        low, high = (b.reduce(kind, x, others, keep_dims=True) for kind in ("min", "max"))

    wide = dtypes.working(x.dtype)
    with b.kernel("quantisation_range", low.shape) as k:
        fields = [k.output(low.shape, wide) for _ in range(4)]
        levels = 1 << maths.scalar(count - signed)
        first, last = (
            kernel.kept(maths.scalar(n, wide)) for n in (narrow_range - levels if signed else 0, levels - 1)
        )
        for field, value in zip(fields, _fit(low[k.index], high[k.index], first, last), strict=True):
            field[k.index] = value

    def quantise(value: Any, least: Any, most: Any, scale: Any, step: Any) -> Any:
        level = exact.product(_clamped(value, least, most) if range_given else value, scale)
        return step * (maths.floor(level + 0.5) if round_mode == "HALF_UP" else maths.round_half_even(level))

    grid = None
    if ends and isinstance(count, int):
        top = 2 ** (count - signed)
        least, most = narrow_range - top if signed else 0, top - 1
        step = max((end / level for end, level in zip(ends, (least, most), strict=True) if level), default=0)
        grid = dialect.FakeQuantise(step, least, most) if step > 0 and count <= 8 else None
    return b.map(quantise, x, *(field.tensor for field in fields), composite=grid)


def _fit(low: Any, high: Any, first: Any, last: Any) -> list[Any]:
    """The least range with levels from `first` to `last` that covers this one; its scale; its step."""
    largest = dtypes.finite_extremes(low.dtype)[1]
    low_scale, high_scale = (
        kernel.kept(maths.where(level * end > 0, exact.quotient(level, end), largest))
        for level, end in ((first, low), (last, high))
    )
    by_low = low_scale < high_scale
    step = kernel.kept(maths.where(by_low, low / first, high / last))
    ends = maths.where(by_low, low, first * step), maths.where(by_low, last * step, high)
    return [*ends, maths.where(by_low, low_scale, high_scale), step]


def _along(b: Builder, end: Tensor, x: Tensor, axis: int) -> Tensor:
    """One end of a range, shaped to broadcast against `x`."""
    message = "input_min and input_max have the wrong shape"
    if axis == -1:
        return b.with_shape(end, [], message)
    return b.reshape(b.with_shape(end, [x.shape[axis]], message), replaced([1] * x.rank, axis, x.shape[axis]))


def _require_ordered(b: Builder, low: Tensor, high: Tensor, axis: int) -> None:
    message = "input_min must not exceed input_max"
    if low.constant is not None and high.constant is not None:
        b.require(axis != -1 or bool(low.constant <= high.constant), message)
    elif axis == -1:  # TensorFlow checks no range of a channel
        b.require_all(b.map(lambda least, most: least <= most, low, high, dtype="bool"), message)
