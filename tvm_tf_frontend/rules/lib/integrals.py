"""Special functions that are defined by integrals, of the numbers inside a kernel. They give float64."""

import math

import numpy as np

from ...emit import kernel, maths
from ...emit.kernel import Local
from ...emit.maths import Complex, Scalar, absolute, exp, log, where
from .special import BERNOULLI, fit, sum_series

# An asymptotic series in 1 / x reaches full precision from here up, within as many terms.
_ASYMPTOTIC = 40
# Below this, the power series of Fresnel's integrals loses at most two digits.
_FRESNEL_SERIES = 2.5
# Beyond this, TensorFlow gives Fresnel's integrals their limits.
_FRESNEL_LIMIT = 36974


def dawson(x: Scalar) -> Scalar:
    square, value = x * x, Local(0, "float64")
    with kernel.when(square < _ASYMPTOTIC):
        value.value = sum_series(lambda k: square * (2 * k - 1) / (k * (2 * k + 1))) * exp(-square) * x
    with kernel.otherwise():
        value.value = sum_series(lambda k: (k - 0.5) / square, most=_ASYMPTOTIC) * 0.5 / x
    return where(x <= -1e9, -value.value, value.value)  # TensorFlow loses the sign out there


def exponential(given: Scalar) -> Scalar:
    """Ei(x), or NaN below 0. As in TensorFlow, it overflows where exp(x) does in the given dtype."""
    x, value = given.astype("float64"), Local(math.nan, "float64")
    with kernel.when((x >= 0) & (x < _ASYMPTOTIC)):
        value.value = sum_series(lambda k: x * k / ((k + 1) * (k + 1))) * x + np.euler_gamma + log(x)
    with kernel.when(x >= _ASYMPTOTIC):
        value.value = sum_series(lambda k: k / x, most=_ASYMPTOTIC) / x * exp(given)
    return value.value


def fresnel(given: Scalar) -> Complex:
    """C(x) + i S(x). The phase is rounded to the given dtype, as in TensorFlow: far out, that shows."""
    x = given.astype("float64")
    size, phase = absolute(x), x * x * (math.pi / 2)
    terms = [(-1) ** (k // 2) / (math.factorial(k) * (2 * k + 1)) for k in reversed(range(52))]
    near = Complex(*(maths.polynomial(phase * phase, terms[n::2]) for n in (1, 0)))
    near = Complex(near.real, near.imag * phase) * size

    t = 2 * _FRESNEL_SERIES**2 / (x * x) - 1
    amplitude = Complex(*(maths.polynomial(t, fit(part, 22)) for part in _FRESNEL_AMPLITUDE))
    rounded = (given * given * (math.pi / 2)).astype("float64")
    tail = Complex(maths.cos(rounded), maths.sin(rounded)) * amplitude / (size * math.pi)
    value = where(size < _FRESNEL_SERIES, near, (0.5 + 0.5j) - where(size > _FRESNEL_LIMIT, 0, tail))
    return where(x < 0, -value, value)


def _fresnel_amplitude(t: float) -> complex:
    """What remains of the integral past x, over exp(i phase) / (pi x). Along a ray on which it decays."""
    nodes, weights = _LAGUERRE
    phase = math.pi * _FRESNEL_SERIES**2 / (t + 1)
    return 1j * complex(np.sum(weights / np.sqrt(1 + 1j * nodes / phase)))


_LAGUERRE = np.polynomial.laguerre.laggauss(30)
_FRESNEL_AMPLITUDE = (lambda t: _fresnel_amplitude(t).real, lambda t: _fresnel_amplitude(t).imag)


def spence(x: Scalar) -> Scalar:
    """The dilogarithm of 1 - x. Its series in log(x) serves [1/2, 1], and identities lead there."""
    y, logarithm = where(x > 1, 1 / x, x), absolute(log(x))
    is_reflected = y < 0.5
    u = where(is_reflected, -maths.log1p(-y), logarithm)
    weights = [number / math.factorial(2 * k + 1) for k, number in enumerate(BERNOULLI, 1)]
    series = u * (maths.polynomial(u * u, [*reversed(weights), 1]) - u * 0.25)
    value = where(is_reflected, math.pi**2 / 6 - where(x == 0, 0, logarithm * u) - series, series)
    return where(x > 1, -0.5 * logarithm * logarithm - value, value)
