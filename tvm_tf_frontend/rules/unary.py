"""Functions of one element."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from tvm import relax

from ..emit import Builder, Tensor, maths
from ..symbolic import dtypes
from .lib import complex_maths
from .registry import rule


@dataclass(frozen=True)
class _Function:
    real: Callable[[Any], Any]
    # Where `real` does not serve complex numbers as well.
    complex: Callable[[Any], Any] | None = None
    # Where Relax has an operator that gives the same on floats.
    relax_op: Callable[..., relax.Expr] | None = None


def _libm(name: str) -> _Function:
    """From C's library: TVM's own formulas for these lose precision, or NaN."""
    return _Function(partial(maths.call, name), getattr(complex_maths, name, None))


def _reciprocal(x: Any) -> Any:
    return 1 / x


def _round(x: Any) -> Any:
    return maths.round_half_even(x) if x.is_float else x


_FUNCTIONS = {
    "Abs": _Function(maths.absolute, relax_op=relax.op.abs),
    "Neg": _Function(operator.neg),
    "Sign": _Function(complex_maths.sign),
    "Floor": _Function(maths.floor, relax_op=relax.op.floor),
    "Ceil": _Function(maths.ceil, relax_op=relax.op.ceil),
    "Round": _Function(_round),
    "Rint": _Function(_round),
    "Reciprocal": _Function(_reciprocal),
    "Inv": _Function(_reciprocal),
    "Sqrt": _Function(maths.sqrt, complex_maths.sqrt, relax.op.sqrt),
    "Rsqrt": _Function(lambda x: 1 / maths.sqrt(x), complex_maths.rsqrt, relax.op.rsqrt),
    "Exp": _Function(maths.exp, complex_maths.exp, relax.op.exp),
    "Log": _Function(maths.log, complex_maths.log, relax.op.log),
    "Sigmoid": _Function(maths.sigmoid, complex_maths.sigmoid, relax.op.sigmoid),
    "Sin": _Function(maths.sin, complex_maths.sin, relax.op.sin),
    "Cos": _Function(maths.cos, complex_maths.cos, relax.op.cos),
    **{
        op: _libm(op.lower())
        for op in (
            *("Expm1", "Log1p", "Erf", "Erfc", "Lgamma", "Tan", "Asin", "Acos", "Atan"),
            *("Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
        )
    },
}


def _rule_for(function: _Function) -> Callable[[Builder, Tensor], Tensor]:
    def convert(b: Builder, x: Tensor) -> Tensor:
        if x.dtype in dtypes.COMPLEX:
            return b.map(function.complex or function.real, x)
        if function.relax_op and x.dtype in dtypes.FLOATS:
            return b.elementwise(function.relax_op, function.real, x)
        return b.map(function.real, x)

    return convert


for _op, _function in _FUNCTIONS.items():
    rule(_op)(_rule_for(_function))


@rule("Square")
def square(b: Builder, x: Tensor) -> Tensor:
    return b.elementwise(lambda value: relax.op.multiply(value, value), lambda value: value * value, x)


@rule("IsNan")
def is_nan(b: Builder, x: Tensor) -> Tensor:
    return b.map(maths.is_nan, x, dtype="bool")


@rule("IsInf")
def is_inf(b: Builder, x: Tensor) -> Tensor:
    return b.map(maths.is_inf, x, dtype="bool")


@rule("IsFinite")
def is_finite(b: Builder, x: Tensor) -> Tensor:
    return b.map(maths.is_finite, x, dtype="bool")


@rule("Real")
def real(b: Builder, z: Tensor) -> Tensor:
    return b.map(lambda value: value.real, z, dtype=dtypes.real(z.dtype))


@rule("Imag")
def imag(b: Builder, z: Tensor) -> Tensor:
    return b.map(lambda value: value.imag, z, dtype=dtypes.real(z.dtype))


@rule("ComplexAbs")
def complex_abs(b: Builder, z: Tensor) -> Tensor:
    return b.map(complex_maths.absolute, z, dtype=dtypes.real(z.dtype))


@rule("Angle")
def angle(b: Builder, z: Tensor) -> Tensor:
    return b.map(complex_maths.angle, z, dtype=dtypes.real(z.dtype))


@rule("Conj")
def conj(b: Builder, z: Tensor) -> Tensor:
    return b.conjugate(z)


# Gradients, in terms of the function's result `y`.


def _gradient(b: Builder, y: Tensor, dy: Tensor, slope: Callable[[Any], Any]) -> Tensor:
    return b.map(lambda value, d: d * slope(value), y, b.reshape(dy, y.shape))


def _singular_gradient(b: Builder, y: Tensor, dy: Tensor, slope: Callable[[Any], Any]) -> Tensor:
    """Zero wherever `dy` is, even where the slope is infinite. Only these kernels conjugate `y`."""
    return b.map(
        lambda value, d: maths.where(d == 0, 0, d * slope(value)), b.conjugate(y), b.reshape(dy, y.shape)
    )


@rule("TanhGrad")
def tanh_grad(b: Builder, y: Tensor, dy: Tensor) -> Tensor:
    return _gradient(b, y, dy, lambda value: 1 - value * value)


@rule("SigmoidGrad")
def sigmoid_grad(b: Builder, y: Tensor, dy: Tensor) -> Tensor:
    return _gradient(b, y, dy, lambda value: value * (1 - value))


@rule("SqrtGrad")
def sqrt_grad(b: Builder, y: Tensor, dy: Tensor) -> Tensor:
    return _singular_gradient(b, y, dy, lambda value: 0.5 / value)


@rule("RsqrtGrad")
def rsqrt_grad(b: Builder, y: Tensor, dy: Tensor) -> Tensor:
    """In halves, TensorFlow rounds each of its three products, which adds up to more than one rounding."""

    def element(value: Any, d: Any) -> Any:
        first, second = (maths.round_to(x * value, y.dtype) for x in (d, value))
        return maths.where(d == 0, 0, -0.5 * first * second)

    return b.map(element, b.conjugate(y), b.reshape(dy, y.shape))


@rule("ReciprocalGrad", "InvGrad")
def reciprocal_grad(b: Builder, y: Tensor, dy: Tensor) -> Tensor:
    return _singular_gradient(b, y, dy, lambda value: -(value * value))
