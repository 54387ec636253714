"""The ranges of quantised tensors, and the scales and zero points that follow from them.

The formulas round as TensorFlow's kernels do, step by step, since the last bit decides a level. Each takes
either NumPy's arrays or a kernel's values, so that constant ranges give constants.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...emit import exact, kernel, maths
from ...emit.builder import Builder
from ...emit.values import Tensor
from ...symbolic import dtypes

_FLOAT_MAX = dtypes.finite_extremes("float32")[1]
# Requantize works in fixed point, with this many bits after the point.
FRACTION_BITS = 16


def derive(b: Builder, formula: Callable[..., Sequence[Any]], *operands: Tensor) -> list[Tensor]:
    """Each result of an elementwise formula of tensors of one shape. Constants give constants."""
    shape = operands[0].shape
    arrays = [x.constant for x in operands if x.constant is not None]
    if len(arrays) == len(operands):
        with np.errstate(all="ignore"):
            results = formula(*map(np.atleast_1d, arrays))
        return [b.constant(result.reshape(shape)) for result in results]
    with b.kernel("quantised_range", shape) as k:
        values = formula(*(kernel.kept(x[k.index]) for x in operands))
        outputs = [k.output(shape, value.dtype) for value in values]
        for output, value in zip(outputs, values, strict=True):
            output[k.index] = value
    return [output.tensor for output in outputs]


def rounded_product(a: Any, b: Any) -> Any:
    """Inside a kernel: `a * b`, rounded before it is added to anything.

    LLVM undoes `exact.product` where it can tell that there is no NaN, as for an integer times a constant.
    It cannot tell that a float this large is whole.
    """
    result = a * b
    return maths.where(result > 2.0**52, maths.floor(result), result)


def steps(dtype: str) -> int:
    """How many steps there are from the lowest level to the highest."""
    return 2 ** dtypes.bits(dtype) - 1


def widened(low: Any, high: Any, least_width: float) -> tuple[Any, Any]:
    """The range that QuantizeV2 uses: it holds zero, and is not too narrow."""
    largest = _greater(_greater(low, -low), _greater(high, -high))
    low = _lesser(0, low)
    return low, _greater(0, _greater(high, low + _product(_greater(1, largest), least_width)))


def levels_per_unit(low: Any, high: Any, dtype: str) -> Any:
    return _single(_quotient(steps(dtype), _double(high - low)))


def step(low: Any, high: Any, dtype: str) -> Any:
    return _quotient(high - low, steps(dtype))


def symmetric_scale(low: Any, high: Any, first: int, last: int) -> tuple[Any, Any, Any]:
    """For mode SCALED: the range of the levels from `first` to `last`, and the levels per unit."""
    scale = _lesser(
        *(
            _where(_product(end, level) > 0, _quotient(level, end), _FLOAT_MAX)
            for level, end in ((first, low), (last, high))
        )
    )
    return _quotient(first, scale), _quotient(last, scale), scale


def symmetric_step(low: Any, high: Any, first: int, last: int) -> Any:
    """For mode SCALED. Unsigned levels say nothing of `low`."""
    return _greater(_quotient(low, first), _quotient(high, last)) if first < 0 else _quotient(high, last)


def to_levels(low: Any, high: Any, dtype: str) -> tuple[Any, Any]:
    """For mode MIN_FIRST: the scale and the offset in `level = round(x * scale) - offset`."""
    scale = _where(low == high, 0, levels_per_unit(low, high, dtype))
    return scale, _round(_product(low, scale)) - dtypes.extremes(dtype)[0]


def from_levels(low: Any, high: Any, dtype: str) -> tuple[Any, Any]:
    """For mode MIN_FIRST: the step and the offset in `x = level * step + offset`."""
    size = _single(_quotient(_double(high - low), steps(dtype)))
    start = _where(low == high, low, _product(_round(_quotient(low, size)), size))
    return size, start - _product(size, dtypes.extremes(dtype)[0])


def level_of(value: float, low: Any, high: Any, dtype: str) -> Any:
    """As an int64, which `dtype` may not hold."""
    scale = _quotient(steps(dtype) + 1, _width(low, high, dtype))
    above = _round(_product(scale, value)) - _round(_product(_double(low), scale))
    return _to_int64(_where(low == high, 0, above)) + dtypes.extremes(dtype)[0]


def nearest_level(value: float, low: Any, high: Any, dtype: str) -> Any:
    first, last = dtypes.extremes(dtype)
    return _lesser(_greater(level_of(value, low, high, dtype), first), last).astype(dtype)


def used_range(least: Any, most: Any, low: Any, high: Any) -> tuple[Any, Any]:
    """The values of two int32 levels, which TensorFlow reads as float32. The first is at most zero."""
    size = _quotient(_width(low, high, "int32"), 2**32)
    start = _double(_product(_round(_quotient(low, _single(size))), _single(size)))
    bottom, top = (
        _where(low == high, low, _single(start + _product(_double(_single(level)) + 2.0**31, size)))
        for level in (least, most)
    )
    return _lesser(0, bottom), top


def of_product(low: Any, high: Any, other_low: Any, other_high: Any) -> tuple[Any, Any]:
    """The range of an int32 sum of products of bytes."""
    size = _product(step(low, high, "uint8"), step(other_low, other_high, "uint8"))
    return _product(size, -(2.0**31)), _product(size, 2.0**31)


def of_sum(low: Any, high: Any, other_low: Any, other_high: Any) -> tuple[Any, Any]:
    """The range of an int32 sum of two bytes: symmetric, with 17 bits to spare."""
    end = _product(_greater(high, _greater(-low, _greater(other_high, -other_low))), 2.0**17)
    return -end, end


def fixed_point(low: Any, high: Any, new_low: Any, new_high: Any) -> tuple[Any, Any]:
    """From int32 to uint8: the two in `level = (level * multiplier >> 32) + offset >> FRACTION_BITS`."""
    one, width = 2**FRACTION_BITS, _double(new_high - new_low)

    def per_width(x: Any) -> Any:
        return _where(width == 0, 0, _quotient(x, width))

    multiplier = _to_int64(per_width(_product(_double(high - low), 255 * one)))
    middle = _product(_product(low + high, 0.5), _single(per_width(255)))
    start = _round(per_width(_product(_double(new_low), 255 * one)))
    return multiplier, _to_int64(_product(middle, one)) - _to_int64(start) + one // 2


def _width(low: Any, high: Any, dtype: str) -> Any:
    """In float64, with one more step than the range has."""
    return _product(_double(high - low), (steps(dtype) + 1) / steps(dtype))


# Arithmetic on either kind of value


def _in_kernel(*values: Any) -> bool:
    return any(isinstance(value, maths.Scalar) for value in values)


def _where(condition: Any, a: Any, b: Any) -> Any:
    return kernel.kept(maths.where(condition, a, b)) if _in_kernel(condition) else np.where(condition, a, b)


def _product(a: Any, b: Any) -> Any:
    return kernel.kept(rounded_product(a, b)) if _in_kernel(a, b) else a * b


def _quotient(a: Any, b: Any) -> Any:
    return kernel.kept(exact.quotient(a, b)) if _in_kernel(a, b) else a / b


def _round(x: Any) -> Any:
    """Halves go away from zero."""
    if _in_kernel(x):
        return kernel.kept(exact.round_half_away(x))
    whole = np.trunc(x)
    return np.where(abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _lesser(a: Any, b: Any) -> Any:
    return _where(b < a, b, a)


def _greater(a: Any, b: Any) -> Any:
    return _where(a < b, b, a)


def _single(x: Any) -> Any:
    return x.astype("float32")


def _double(x: Any) -> Any:
    return x.astype("float64")


def _to_int64(x: Any) -> Any:
    """What does not fit becomes the lowest, as on x86. LLVM leaves that undefined."""
    return _where((x > -(2.0**63)) & (x < 2.0**63), x, -(2.0**63)).astype("int64")
