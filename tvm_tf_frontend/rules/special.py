"""Special functions."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from ..emit import Builder, Tensor, maths
from .lib import integrals, special
from .registry import rule


def _bessel_i(order: int, x: Any) -> Any:
    return special.scaled_bessel_i(order, x) * maths.exp(maths.absolute(x))


def _bessel_j(order: int, x: Any) -> Any:
    return maths.where(maths.is_inf(x), math.nan, maths.call(f"j{order}", x))


def _bessel_y(order: int, x: Any) -> Any:
    # TensorFlow gives -inf below 0 too.
    return maths.where(x == math.inf, math.nan, maths.call(f"y{order}", maths.maximum(x, 0)))


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Digamma": special.digamma,
    "Zeta": special.zeta,
    "Polygamma": special.polygamma,
    "Igamma": special.igamma,
    "Igammac": special.igammac,
    "Dawsn": integrals.dawson,
    "Spence": integrals.spence,
    **{f"BesselI{order}": partial(_bessel_i, order) for order in (0, 1)},
    **{f"BesselI{order}e": partial(special.scaled_bessel_i, order) for order in (0, 1)},
    **{f"BesselK{order}": partial(special.bessel_k, order) for order in (0, 1)},
    **{f"BesselK{order}e": partial(special.bessel_k, order, scaled=True) for order in (0, 1)},
    **{f"BesselJ{order}": partial(_bessel_j, order) for order in (0, 1)},
    **{f"BesselY{order}": partial(_bessel_y, order) for order in (0, 1)},
}


def _in_float64(function: Callable[..., Any]) -> Callable[..., Tensor]:
    def convert(b: Builder, *operands: Tensor) -> Tensor:
        return b.map(lambda *values: function(*(value.astype("float64") for value in values)), *operands)

    return convert


for _op, _function in _FUNCTIONS.items():
    rule(_op)(_in_float64(_function))


@rule("Erfinv")
def erfinv(b: Builder, x: Tensor) -> Tensor:
    return b.map(special.erfinv, x)


@rule("Ndtri")
def ndtri(b: Builder, x: Tensor) -> Tensor:
    return b.map(special.ndtri, x)


@rule("Expint")
def expint(b: Builder, x: Tensor) -> Tensor:
    return b.map(integrals.exponential, x)


@rule("FresnelCos")
def fresnel_cos(b: Builder, x: Tensor) -> Tensor:
    return b.map(lambda value: integrals.fresnel(value).real, x)


@rule("FresnelSin")
def fresnel_sin(b: Builder, x: Tensor) -> Tensor:
    return b.map(lambda value: integrals.fresnel(value).imag, x)


@rule("Betainc")
def betainc(b: Builder, *operands: Tensor) -> Tensor:
    """Only scalars broadcast."""
    shape = reduce(b.unify_shapes, [x.shape for x in operands if x.rank] or [()])
    return _in_float64(special.betainc)(b, *(b.with_shape(x, shape) if x.rank else x for x in operands))
