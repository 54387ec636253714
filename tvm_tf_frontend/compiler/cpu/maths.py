"""Functions that LLVM would call one lane at a time, or that TIR lacks, in plain arithmetic.

Their relative error is below 6e-7, or in float64 6e-16. They keep NaN, infinity and the sign of zero.
The rough ones, for results that are then rounded to a byte, are within 2e-4.
"""

import math
from collections.abc import Callable
from functools import cache, partial

import numpy as np

from ...symbolic import algebra as ix
from ...symbolic import dtypes
from ...symbolic.algebra import Expr
from ..ir import scalar
from ..ir.scalar import apply, call, const, reinterpret, select

add, sub, mul, div, fma, less = (partial(apply, op) for op in ("add", "sub", "mul", "div", "fma", "lt"))

# What LLVM has an instruction, or a short sequence, for.
INSTRUCTIONS = {
    name: f"llvm.{name}" for name in ("fabs", "floor", "ceil", "trunc", "nearbyint", "copysign", "sqrt")
}
INSTRUCTIONS["popcount"] = "llvm.ctpop"

_LOG2 = math.log(2)
_LOG2_HIGH = 0.693359375  # few enough bits that its product with an exponent is exact
_WIDE_LOG2 = 0.6931471803691238, 1.9082149292705877e-10  # likewise, and the rest
_LEAST_EXPONENT = -87.33654
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
_WIDE_ROUNDER = 1.5 * 2**52
_INVERSE_PI = 0x517CC1B727220A94FE13ABE8FA9A6EE06DB14ACC9E21C820FF28  # times 2**208


def expand(root: Expr) -> Expr:
    done: dict[Expr, Expr] = {}
    for value in ix.walk(root):
        args = tuple(done.get(arg, arg) for arg in ix.children(value))
        if _is_logistic(value):
            power = value.args[1].args[0]
            new = _LOGISTICS[power.data](done.get(power.args[0], power.args[0]))
        else:
            new = value if args == ix.children(value) else scalar.as_value(scalar.rebuild(value, args))
            new = _expand_one(new)
        done[value] = new
    return done[root]


def calls_library(root: Expr) -> bool:
    return any(x.op == "call" and x.data not in INSTRUCTIONS for x in ix.walk(expand(root)))


def _expand_one(value: Expr) -> Expr:
    if value.op == "cast":
        return _cast(value.args[0], value.dtype)
    if value.op in ("floordiv", "floormod"):
        return _floor_division(value.op, *value.args)
    if value.op != "call":
        return value
    x = value.args[0]
    if value.data == "isnan":
        return apply("not", apply("eq", x, x))
    if value.data == "pow" and value.args[1].op == "const" and value.args[1].data in (1, 2, 3):
        return {1: x, 2: mul(x, x), 3: mul(mul(x, x), x)}[value.args[1].data]
    function = {"float32": _FLOAT32, "float64": _FLOAT64}.get(value.dtype, {}).get(value.data)
    return function(*value.args) if function else value


def _cast(x: Expr, dtype: str) -> Expr:
    if dtype == "bool":
        return apply("not", apply("eq", x, 0))
    if x.dtype == "bfloat16":
        return reinterpret(apply("shl", scalar.cast(reinterpret(x, "uint16"), "uint32"), 16), "float32")
    if dtype == "bfloat16":
        bits = reinterpret(x, "uint32")
        rounded = apply("shr", add(add(bits, apply("and", apply("shr", bits, 16), 1)), 0x7FFF), 16)
        return reinterpret(
            scalar.cast(select(apply("eq", x, x), rounded, const(0x7FC0, "uint32")), "uint16"), dtype
        )
    return scalar.cast(x, dtype)


def _floor_division(op: str, a: Expr, b: Expr) -> Expr:
    if dtypes.is_float(a.dtype):
        whole = call("floor", div(a, b))
        return whole if op == "floordiv" else sub(a, mul(whole, b))
    whole, rest = div(a, b), apply("mod", a, b)
    if a.dtype.startswith("u"):
        return whole if op == "floordiv" else rest
    rounded_up = apply("and", apply("ne", rest, 0), less(apply("xor", rest, b), 0))
    return (
        select(rounded_up, sub(whole, 1), whole)
        if op == "floordiv"
        else select(rounded_up, add(rest, b), rest)
    )


def _is_logistic(value: Expr) -> bool:
    """Whether it is 1 / (exp(x) + 1)."""
    one = const(1, "float32")
    if value.op != "div" or value.args[0] is not one or value.args[1].op != "add":
        return False
    power, other = value.args[1].args
    return other is one and power.op == "call" and power.data in _LOGISTICS


@cache
def _fit(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """A polynomial's coefficients, highest power first."""
    fitted = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, [low, high])
    return [float(c) for c in fitted.convert(kind=np.polynomial.Polynomial).coef[::-1]]


def _polynomial(x: Expr, coefficients: list[float]) -> Expr:
    result = const(coefficients[0], x.dtype)
    for coefficient in coefficients[1:]:
        result = fma(result, x, coefficient)
    return result


def _clamp(x: Expr, low: float, high: float) -> Expr:
    return apply("min", high, apply("max", low, x))  # with x last, NaN survives


def _exp_tail(r: float) -> float:
    return sum(r**k / math.factorial(k + 2) for k in range(12))


def _exp_parts(x: Expr, degree: int) -> tuple[Expr, Expr]:
    """exp(x) is the first times 2 to the power n. The second has n + 127 in its low bits."""
    shifted = fma(x, 1 / _LOG2, _ROUNDER + 127)
    n = sub(shifted, _ROUNDER + 127)
    r = fma(n, _LOG2_HIGH - _LOG2, fma(n, -_LOG2_HIGH, x))
    return _polynomial(r, [*_fit(_exp_tail, -0.35, 0.35, degree - 2), 1, 1]), reinterpret(shifted, "int32")


def _power_of_two(biased: Expr) -> Expr:
    return reinterpret(apply("shl", biased, 23), "float32")


def _exp(x: Expr) -> Expr:
    """Subnormal results are flushed to zero, as in TensorFlow: each would cost a hundred cycles."""
    fraction, bits = _exp_parts(_clamp(x, _LEAST_EXPONENT, 89), 6)
    # The power of two is applied in two halves, so that infinity comes out by itself.
    both = add(bits, 127 - 0x4B400000)
    half = apply("shr", both, 1)
    result = mul(mul(fraction, _power_of_two(half)), _power_of_two(sub(both, half)))
    return select(less(x, _LEAST_EXPONENT), const(0, "float32"), result)


def _logistic(x: Expr) -> Expr:
    fraction, bits = _exp_parts(_clamp(x, -87, 88.7), 6)
    return div(1, fma(fraction, _power_of_two(bits), 1))


def _expm1(x: Expr) -> Expr:
    near_zero = mul(x, fma(x, _polynomial(x, _fit(_exp_tail, -0.5, 0.5, 5)), 1))
    return select(less(call("fabs", x), 0.5), near_zero, sub(_exp(x), 1))


def _tanh(x: Expr) -> Expr:
    """A minimax ratio of polynomials up to 9.1. By 12 it has passed 1, so that the limits are exact."""
    x = _clamp(x, -12, 12)
    above = _polynomial(mul(x, x), [1.3242897e-08, 2.05341151e-05, 0.00349129163, 0.133775007, 1])
    below = _polynomial(mul(x, x), [7.73247801e-07, 0.000327842308, 0.0258609187, 0.46710821, 1])
    return _clamp(div(mul(x, above), below), -1, 1)


def _erf_over_x(square: float) -> float:
    return math.erf(square**0.5) / square**0.5


def _log2_erfc(offset: float) -> float:
    return math.log2(math.erfc(offset + 2))


def _erf(x: Expr) -> Expr:
    size = apply("min", 4, call("fabs", x))
    exponent = _polynomial(sub(size, 2), _fit(_log2_erfc, -1, 2, 8))
    shifted = add(exponent, _ROUNDER + 127)
    fraction = _polynomial(
        sub(exponent, sub(shifted, _ROUNDER + 127)), [-c for c in _fit(math.exp2, -0.5, 0.5, 5)]
    )
    far = call("copysign", fma(fraction, _power_of_two(reinterpret(shifted, "int32")), 1), x)
    return select(less(size, 1), mul(x, _polynomial(mul(x, x), _fit(_erf_over_x, 0, 1, 6))), far)


def _scaled_erfc(offset: float) -> float:
    t = offset + 0.5
    x = 2 / t - 2
    return math.erfc(x) * math.exp(x * x) / t


def _erfc(x: Expr) -> Expr:
    size = apply("min", 10.1, call("fabs", x))
    t = div(2, add(size, 2))
    # The square is split, so that its leading part is exact.
    high = reinterpret(apply("and", reinterpret(size, "int32"), -(1 << 12)), "float32")
    low = mul(sub(high, size), add(high, size))
    gauss = mul(_exp(mul(high, mul(high, -1))), _polynomial(low, [1 / 24, 1 / 6, 0.5, 1, 1]))
    tail = mul(gauss, mul(t, _polynomial(sub(t, 0.5), _fit(_scaled_erfc, -0.336, 0.5, 10))))
    return select(less(x, 0), sub(2, tail), tail)


def _log_tail(f: float) -> float:
    return sum((-f) ** k / (k + 3) for k in range(60))


def _log(x: Expr) -> Expr:
    subnormal = less(x, 2.0**-126)
    bits = reinterpret(select(subnormal, mul(x, 2.0**23), x), "int32")
    # Split x into 2 ** n times a number between the square roots of a half and of two.
    exponent = apply("shr", sub(bits, 0x3F3504F3), 23)
    f = sub(reinterpret(sub(bits, apply("shl", exponent, 23)), "float32"), 1)
    n = sub(scalar.cast(exponent, "float32"), select(subnormal, const(23, "float32"), const(0, "float32")))
    tail = mul(mul(f, f), _polynomial(f, [*_fit(_log_tail, -0.293, 0.415, 8), -0.5]))
    result = fma(n, _LOG2_HIGH, add(fma(n, _LOG2 - _LOG2_HIGH, tail), f))
    special = select(
        apply("eq", x, 0), const(-math.inf, "float32"), select(less(x, 0), const(math.nan, "float32"), x)
    )
    return select(apply("and", less(0, x), less(x, math.inf)), result, special)


def _log1p(x: Expr) -> Expr:
    # The ratio undoes the rounding of 1 + x.
    rounded = add(x, 1)
    exact = apply("or", apply("eq", rounded, 1), apply("eq", x, math.inf))
    return select(exact, x, mul(_log(rounded), div(x, sub(rounded, 1))))


def _atanh(x: Expr) -> Expr:
    size = call("fabs", x)
    return call("copysign", mul(_log1p(div(add(size, size), sub(1, size))), 0.5), x)


def _hypot(x: Expr, y: Expr) -> Expr:
    """In float64 no square overflows. An infinity wins even over NaN."""
    a, b = (scalar.cast(side, "float64") for side in (x, y))
    is_infinite = apply("or", *(apply("eq", call("fabs", side), math.inf) for side in (x, y)))
    length = scalar.cast(call("sqrt", fma(a, a, mul(b, b))), "float32")
    return select(is_infinite, const(math.inf, "float32"), length)


def _digits_of_inverse_pi() -> list[float]:
    """Its binary digits, in parts so short that each one's product with a float32 is exact in a float64."""
    return [((_INVERSE_PI >> (208 - end)) % 2**26) / 2**end for end in range(26, 209, 26)]


def _reduce_small(x: Expr, phase: float) -> tuple[Expr, Expr]:
    """x / pi + phase, as its distance from the nearest integer, and that integer. All are float64."""
    high, *low = _digits_of_inverse_pi()
    turns = mul(x, high)
    whole = sub(add(add(turns, phase) if phase else turns, _WIDE_ROUNDER), _WIDE_ROUNDER)
    return fma(x, sum(low), sub(turns, sub(whole, phase) if phase else whole)), whole


def _reduce_large(x: Expr, phase: float) -> tuple[Expr, Expr]:
    """The same but for an even integer, at any size: Payne and Hanek's reduction."""
    rest, whole = const(phase, "float64"), const(0, "float64")
    for digits in _digits_of_inverse_pi():
        pairs = mul(x, digits / 2)
        rest = fma(sub(pairs, call("nearbyint", pairs)), 2, rest)
        nearest = call("nearbyint", rest)
        rest, whole = sub(rest, nearest), add(whole, nearest)
    return rest, whole


def _angle(rest: Expr, whole: Expr) -> Expr:
    """The float32 between -pi / 2 and pi / 2 that has the sine of pi * (whole + rest)."""
    sign = apply("shl", reinterpret(add(whole, _WIDE_ROUNDER), "int64"), 63)
    signed = apply("xor", reinterpret(mul(rest, math.pi), "int64"), sign)
    return scalar.cast(reinterpret(signed, "float64"), "float32")


def _sin_over_x(square: float) -> float:
    return (math.sin(square**0.5) / square**0.5 - 1) / square


def _sin(x: Expr, phase: float = 0) -> Expr:
    """Of x + pi * phase."""
    wide = scalar.cast(x, "float64")
    small, large = (_angle(*reduce(wide, phase)) for reduce in (_reduce_small, _reduce_large))
    angle = scalar.guard(less(2**20, call("fabs", x)), large, small)
    return mul(angle, _polynomial(mul(angle, angle), [*_fit(_sin_over_x, 0, 2.7, 4), 1]))


def _cos(x: Expr) -> Expr:
    return _sin(x, 0.5)


def _atan_over_x(square: float) -> float:
    return (math.atan(square**0.5) / square**0.5 - 1) / square


def _first_quadrant(y: Expr, x: Expr) -> Expr:
    """The angle of a point, for x and y that are not negative, and not both zero or both infinite."""
    is_steep = less(x, y)
    slope = div(select(is_steep, x, y), select(is_steep, y, x))
    angle = mul(slope, _polynomial(mul(slope, slope), [*_fit(_atan_over_x, 0, 1, 7), 1]))
    return select(is_steep, sub(math.pi / 2, angle), angle)


def _atan(x: Expr) -> Expr:
    return call("copysign", _first_quadrant(call("fabs", x), const(1, "float32")), x)


def _atan2(y: Expr, x: Expr) -> Expr:
    height, width = call("fabs", y), call("fabs", x)
    diagonal = select(apply("eq", y, 0), height, const(math.pi / 4, "float32"))
    angle = select(apply("eq", height, width), diagonal, _first_quadrant(height, width))
    return call("copysign", select(less(reinterpret(x, "int32"), 0), sub(math.pi, angle), angle), y)


def _asin_over_x(square: float) -> float:
    return (math.asin(square**0.5) / square**0.5 - 1) / square


def _small_asin(x: Expr) -> tuple[Expr, Expr]:
    """Whether |x| is above a half. If so, half of acos(|x|), and else asin(|x|)."""
    size = call("fabs", x)
    is_large = less(0.5, size)
    square = select(is_large, fma(size, -0.5, 0.5), mul(x, x))
    sine = select(is_large, call("sqrt", square), size)
    return is_large, mul(sine, _polynomial(square, [*_fit(_asin_over_x, 0, 0.25, 4), 1]))


def _asin(x: Expr) -> Expr:
    is_large, angle = _small_asin(x)
    return call("copysign", select(is_large, fma(angle, -2, math.pi / 2), angle), x)


def _acos(x: Expr) -> Expr:
    is_large, angle = _small_asin(x)
    of_size = select(is_large, add(angle, angle), sub(math.pi / 2, angle))
    return select(less(x, 0), sub(math.pi, of_size), of_size)


def _wide_round(x: Expr, factor: float) -> Expr:
    return sub(fma(x, factor, _WIDE_ROUNDER), _WIDE_ROUNDER)


def _wide_power_of_two(n: Expr) -> Expr:
    return reinterpret(apply("shl", reinterpret(add(n, _WIDE_ROUNDER + 1023), "int64"), 52), "float64")


def _wide_exp_parts(x: Expr) -> tuple[Expr, Expr]:
    """q and n such that exp(x) is 1 + q times 2 to the power n."""
    n = _wide_round(x, 1 / _LOG2)
    r = fma(n, -_WIDE_LOG2[1], fma(n, -_WIDE_LOG2[0], x))
    return fma(mul(r, r), _polynomial(r, [1 / math.factorial(k) for k in range(13, 1, -1)]), r), n


def _wide_exp(x: Expr) -> Expr:
    q, n = _wide_exp_parts(_clamp(x, -746, 710))
    half = _wide_round(n, 0.5)
    return mul(mul(add(q, 1), _wide_power_of_two(half)), _wide_power_of_two(sub(n, half)))


def _wide_tanh(x: Expr) -> Expr:
    q, n = _wide_exp_parts(mul(apply("min", 20, call("fabs", x)), 2))
    expm1 = fma(q, _wide_power_of_two(n), sub(_wide_power_of_two(n), 1))
    return call("copysign", div(expm1, add(expm1, 2)), x)


def _exp2_tail(r: float) -> float:
    return _LOG2 + _LOG2**2 * r * _exp_tail(_LOG2 * r)


def _rough_power(x: Expr, y: Expr | float) -> tuple[Expr, Expr]:
    """Two factors of 2 to the power `x * y`, which must lie within float32's exponents."""
    shifted = fma(x, y, _ROUNDER + 127)
    rest = fma(x, y, sub(_ROUNDER + 127, shifted))
    fraction = _polynomial(rest, [*_fit(_exp2_tail, -0.54, 0.54, 2), 1])
    return fraction, _power_of_two(reinterpret(shifted, "int32"))


def _rough_logistic(x: Expr) -> Expr:
    return div(1, fma(*_rough_power(_clamp(x, -87, 88.7), 1 / _LOG2), 1))


def _log2_erfc_over_x(x: float) -> float:
    return math.log2(math.erfc(x)) / x


def _rough_erfc(x: Expr) -> Expr:
    size = apply("min", 7, call("fabs", x))
    tail = mul(*_rough_power(size, _polynomial(size, _fit(_log2_erfc_over_x, 0, 1.6, 3))))
    return select(less(x, 0), sub(2, tail), tail)


_LOGISTICS = {"exp": _logistic, "rough_exp": _rough_logistic}
_FLOAT32: dict[str, Callable[..., Expr]] = {
    "rough_exp": _exp,
    "rough_erfc": _rough_erfc,
    "rough_erf": lambda x: sub(1, _rough_erfc(x)),
    "rough_tanh": lambda x: fma(_rough_logistic(add(x, x)), -2, 1),
    "exp": _exp,
    "expm1": _expm1,
    "tanh": _tanh,
    "erf": _erf,
    "erfc": _erfc,
    "log": _log,
    "log1p": _log1p,
    "atanh": _atanh,
    "hypot": _hypot,
    "sin": _sin,
    "cos": _cos,
    "tan": lambda x: div(_sin(x), _cos(x)),
    "atan": _atan,
    "atan2": _atan2,
    "asin": _asin,
    "acos": _acos,
}
_FLOAT64: dict[str, Callable[..., Expr]] = {"exp": _wide_exp, "tanh": _wide_tanh}
