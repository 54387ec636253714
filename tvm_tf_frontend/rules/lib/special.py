"""Special functions of the numbers inside a kernel. They take and give float64.

`erfinv` and `ndtri` take float32 too.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from statistics import NormalDist
from typing import Any

import numpy as np

from ...emit import kernel, maths
from ...emit.kernel import Local
from ...emit.maths import Scalar, absolute, call, exp, log, where

_EPSILON = 2e-16
_TINY = 1e-300
_MOST_TERMS = 100_000
# B2, B4, ...
BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510, 43867 / 798)
# From here up, the expansions in Bernoulli numbers reach full precision.
_ASYMPTOTIC = 10


def erfinv(y: Scalar) -> Scalar:
    return _inverse_erf(y, 1 - absolute(y))


def ndtri(p: Scalar) -> Scalar:
    return _inverse_erf(2 * p - 1, 2 * maths.minimum(p, 1 - p)) * math.sqrt(2)


def _inverse_erf(y: Scalar, tail: Scalar) -> Scalar:
    """`tail` is 1 - |y|, which the caller may know to more digits. Two steps of Halley's from a guess."""
    if y.dtype == "float32":
        return _narrow_inverse_erf(y, tail)
    size = absolute(y)
    central = size < 0.5
    series = size * maths.polynomial(size * size * math.pi, [7 / 480, 1 / 12, 1]) * (math.sqrt(math.pi) / 2)
    t = maths.sqrt(-2 * log(tail * 0.5))  # Abramowitz and Stegun, 26.2.23
    ratio = maths.polynomial(t, [0.010328, 0.802853, 2.515517]) / maths.polynomial(
        t, [0.001308, 0.189269, 1.432788, 1]
    )
    x = where(central, series, (t - ratio) * math.sqrt(0.5))
    for _ in range(2):
        excess = where(central, maths.erf(x) - size, tail - call("erfc", x))
        step = excess / exp(-(x * x)) * (math.sqrt(math.pi) / 2)
        x = x - step / (1 + x * step)
    return maths.copysign(where(tail == 0, math.inf, x), y)


def _narrow_inverse_erf(y: Scalar, tail: Scalar) -> Scalar:
    """Its ratio to y is smooth in w = -log(1 - y²), and far out nearly the root of w."""
    w = -log(tail * (2 - tail))
    root = maths.sqrt(maths.maximum(w, 5))
    central = maths.polynomial(w * 0.4 - 1, fit(_central_ratio, 9))
    outer = maths.polynomial(5.5 / root - 1.5, fit(_outer_ratio, 10)) * root
    return y * where(tail == 0, math.inf, where(w < 5, central, outer))


def _erfinv_over_y(w: float) -> float:
    y = math.sqrt(-math.expm1(-w))
    return -NormalDist().inv_cdf(math.exp(-w) / (1 + y) / 2) / math.sqrt(2) / y


def _central_ratio(t: float) -> float:
    return _erfinv_over_y((t + 1) / 0.4)


def _outer_ratio(t: float) -> float:
    root = 5.5 / (t + 1.5)
    return _erfinv_over_y(root**2) / root


@cache
def fit(function: Callable[[float], float], degree: int) -> list[float]:
    """A polynomial's coefficients on [-1, 1], highest power first."""
    series = np.polynomial.chebyshev.chebinterpolate(np.vectorize(function), degree)
    return np.polynomial.chebyshev.cheb2poly(series)[::-1].tolist()


def digamma(x: Scalar) -> Scalar:
    positive = where(x < 0, 1 - x, x)
    far = positive + _ASYMPTOTIC
    weights = [number / (2 * k) for k, number in enumerate(BERNOULLI, 1)]
    value = log(far) - 0.5 / far - maths.polynomial(1 / (far * far), [*reversed(weights), 0])
    value = value - sum(1 / (positive + k) for k in range(_ASYMPTOTIC))
    fraction = x - maths.round_half_even(x)
    reflected = where(fraction == 0, math.nan, value - math.pi / call("tan", fraction * math.pi))
    return where(x < 0, reflected, where(x == 0, -math.inf, value))


def zeta(x: Scalar, q: Scalar) -> Scalar:
    """Hurwitz's, by Euler-Maclaurin summation."""
    pole = (q <= 0) & _is_integer(q)
    count = where(pole | ~maths.is_finite(q), 0, _ASYMPTOTIC + maths.ceil(maths.maximum(-q, 0)))
    head = kernel.sum_over([count], "float64", lambda k: call("pow", q + k, -x))
    far = q + count
    rising, correction = x / far, far / (x - 1) + 0.5
    for k, number in enumerate(BERNOULLI, 1):
        correction = correction + rising * (number / math.factorial(2 * k))
        rising = rising * (x + (2 * k - 1)) * (x + 2 * k) / (far * far)
    last = call("pow", far, -x)
    value = where(
        pole, where(_is_integer(x * 0.5), math.inf, math.nan), head + where(last == 0, 0, last * correction)
    )
    return where(x == 1, math.inf, where(x < 1, math.nan, value))


def polygamma(n: Scalar, x: Scalar) -> Scalar:
    higher = where(_is_integer(n * 0.5), -1, 1) * call("tgamma", n + 1) * zeta(n + 1, x)
    is_undefined = (n < 0) | ~_is_integer(n) | ((n == 0) & (x == 0))
    return where(is_undefined, math.nan, where(n == 0, digamma(x), higher))


def igamma(a: Scalar, x: Scalar) -> Scalar:
    is_lower, share = _gamma_share(a, x)
    return where((x == 0) | ((a == math.inf) & (x == a)), 0, where(is_lower, share, 1 - share))


def igammac(a: Scalar, x: Scalar) -> Scalar:
    is_lower, share = _gamma_share(a, x)
    return where(is_lower, 1 - share, share)


def _gamma_share(a: Scalar, x: Scalar) -> tuple[Scalar, Scalar]:
    """The lower or the upper regularised incomplete gamma function, whichever converges faster."""
    is_lower, total = x < a + 1, Local(0, "float64")
    with kernel.when(is_lower):
        total.value = sum_series(lambda k: x / (a + k)) / a
    with kernel.otherwise():
        total.value = 1 / _continued_fraction(x + 1 - a, lambda k: (k * (a - k), x + 1 - a + 2 * k))
    share = where((x == math.inf) | (a == math.inf), 0, total.value * exp(a * log(x) - x - call("lgamma", a)))
    return is_lower, where((a > 0) & (x >= 0), share, math.nan)


def betainc(a: Scalar, b: Scalar, x: Scalar) -> Scalar:
    mirror = x > (a + 1) / (a + b + 2)  # the fraction converges fast only below this
    p, q, y = where(mirror, b, a), where(mirror, a, b), where(mirror, 1 - x, x)

    def term(k: Scalar) -> tuple[Any, Any]:
        m = maths.floor(k * 0.5)
        return where(k == 2 * m, m * (q - m), -(p + m) * (p + q + m)) * y / ((p + k - 1) * (p + k)), 1

    log_beta = call("lgamma", a) + call("lgamma", b) - call("lgamma", a + b)
    share = exp(a * log(x) + b * maths.log1p(-x) - log_beta) / p
    share = share / _continued_fraction(maths.scalar(1, "float64"), term)
    value = where(x == 0, 0, where(x == 1, 1, where(mirror, 1 - share, share)))
    undefined = (a < 0) | (b < 0) | (x < 0) | (x > 1) | ((a == 0) & (b == 0))
    return where(undefined, math.nan, where(a == 0, 1, where(b == 0, 0, value)))


def scaled_bessel_i(order: int, x: Scalar) -> Scalar:
    """I(x) / exp(|x|), of order 0 or 1."""
    size, value = absolute(x), Local(0, "float64")
    with kernel.when(size < 20):
        series = sum_series(lambda k: size * size / (4 * k * (k + order)))
        value.value = series * exp(-size) * (size * 0.5 if order else 1)
    with kernel.otherwise():
        series = sum_series(lambda k: ((2 * k - 1) * (2 * k - 1) - 4 * order) / (8 * k * size), most=40)
        value.value = series / maths.sqrt(size * (2 * math.pi))
    return maths.copysign(value.value, x) if order else value.value


def bessel_k(order: int, x: Scalar, *, scaled: bool = False) -> Scalar:
    """K(x), of order 0 or 1. If `scaled`, times exp(x)."""
    harmonic = [sum(1 / n for n in range(1, k + 1)) for k in range(16)]
    weights = {k: 1 / (math.factorial(k) * math.factorial(k + order)) for k in reversed(range(14))}
    offsets = [weight * (harmonic[k] + harmonic[k + order]) / 2 for k, weight in weights.items()]
    quarter = x * x * 0.25
    series = maths.polynomial(quarter, [*weights.values()]) * (log(x) + (np.euler_gamma - math.log(2)))
    series = series - maths.polynomial(quarter, offsets)
    near = 1 / x + x * 0.5 * series if order else -series
    far = maths.polynomial(4 / x - 1, fit(_FAR_BESSEL_K[order], 22)) / maths.sqrt(x)
    near, far = (near * exp(x), far) if scaled else (near, far * exp(-x))
    return where(x <= 0, math.inf, where(x <= 2, near, far))  # TensorFlow gives infinity below 0 too


def _far_bessel_k(order: int, t: float) -> float:
    """K(x) exp(x) sqrt(x) at x = 4 / (t + 1): a Gaussian integral, by the trapezoidal rule."""
    u = np.arange(-35, 36) * 0.2
    ratio = u * u * (t + 1) / 4
    return 0.2 * float(np.sum(np.exp(-u * u) * (1 + ratio) ** order / np.sqrt(2 + ratio)))


_FAR_BESSEL_K = [partial(_far_bessel_k, order) for order in (0, 1)]


def sum_series(ratio: Callable[[Scalar], Scalar], most: int = _MOST_TERMS) -> Scalar:
    """1 + r(1) + r(1) r(2) + ..."""
    total, term, k = (Local(1, "float64") for _ in range(3))
    with kernel.repeat_while(lambda: (absolute(term.value) > total.value * _EPSILON) & (k.value < most)):
        term.value = term.value * ratio(k.value)
        total.value = total.value + term.value
        k.value = k.value + 1
    return total.value


def _continued_fraction(first: Scalar, term: Callable[[Scalar], tuple[Any, Any]]) -> Scalar:
    """first + a1 / (b1 + a2 / (b2 + ...)), where `term(k)` gives a and b. By Lentz's method."""

    def nonzero(x: Scalar) -> Scalar:
        return where(absolute(x) < _TINY, _TINY, x)

    value, numerators = Local(nonzero(first)), Local(nonzero(first))
    denominators, change, k = Local(0, "float64"), Local(0, "float64"), Local(1, "float64")
    with kernel.repeat_while(lambda: (absolute(change.value - 1) > 2 * _EPSILON) & (k.value < _MOST_TERMS)):
        a, b = term(k.value)
        denominators.value = 1 / nonzero(b + a * denominators.value)
        numerators.value = nonzero(b + a / numerators.value)
        change.value = numerators.value * denominators.value
        value.value = value.value * change.value
        k.value = k.value + 1
    return value.value


def _is_integer(x: Scalar) -> Scalar:
    return x == maths.floor(x)
