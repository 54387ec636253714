"""Factorisations of batches of square matrices, and what follows from them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..emit import Builder, Tensor, dims, kernel, maths
from ..emit.kernel import Local, loop, when
from ..emit.maths import Complex
from ..symbolic import dtypes
from .lib import complex_maths
from .registry import rule

# Columns of a right-hand side that one thread solves for together. LLVM would not vectorise a short strip.
_STRIP = 128


@dataclass(frozen=True)
class _Factors:
    """Row `i` of L @ U is row `order[i]` of the matrix. L has a unit diagonal, and shares `both` with U."""

    both: Tensor
    order: Tensor
    # Of the permutation: 1 or -1.
    sign: Tensor


@rule("Cholesky")
def cholesky(b: Builder, matrices: Tensor) -> Tensor:
    """Reads only the lower triangle, and fills it with NaN if the matrix is not positive definite."""
    x = _square(b, matrices)
    *batch, size, _ = x.shape
    with b.kernel("cholesky", batch) as k:
        # The transpose, in which a finished column is subtracted from another along memory.
        out, at = k.output(x.shape, x.dtype), k.index
        failed = Local(0, "int32")
        with loop(size) as j:
            with loop(size) as i:
                out[*at, j, i] = maths.where(i < j, 0, x[*at, i, j])
            with loop(j) as n:
                factor = _conjugate(out[*at, n, j])
                with loop(size - j) as i:
                    out[*at, j, j + i] -= factor * out[*at, n, j + i]
            square = _real(out[*at, j, j])
            failed.value = maths.where(square <= 0, 1, failed.value)
            out[*at, j, j] = pivot = Local(maths.sqrt(square)).value
            with loop(size - 1 - j) as i:
                out[*at, j, j + 1 + i] /= pivot
        with when(failed.value > 0), loop(size) as j, loop(size - j) as i:
            out[*at, j, j + i] = complex(np.nan, np.nan) if x.dtype in dtypes.COMPLEX else np.nan
    return b.move_axis(out.tensor, -1, -2)


@rule("Lu")
def lu(b: Builder, matrices: Tensor, *, output_idx_type: str) -> list[Tensor]:
    factors = _factorise(b, _square(b, matrices))
    _require_invertible(b, factors)
    return [factors.both, b.cast(factors.order, output_idx_type)]


@rule("MatrixInverse")
def matrix_inverse(b: Builder, matrices: Tensor, *, adjoint: bool) -> Tensor:
    x = b.widen(_square(b, matrices))
    factors = _factorise(b, b.adjoint(x) if adjoint else x)
    _require_invertible(b, factors)
    permutation = b.compute(x.shape, x.dtype, lambda *i: factors.order[i[:-1]] == i[-1])
    return b.cast(_solve_permuted(b, factors, permutation), matrices.dtype)


@rule("MatrixSolve")
def matrix_solve(b: Builder, matrices: Tensor, rhs: Tensor, *, adjoint: bool) -> Tensor:
    x = b.widen(_square(b, matrices))
    y = b.widen(b.with_shape(rhs, [*x.shape[:-1], None], "the right-hand side must have the matrices' rows"))
    factors = _factorise(b, b.adjoint(x) if adjoint else x)
    _require_invertible(b, factors, unless=dims.equal(y.size, 0))
    permuted = b.compute(y.shape, y.dtype, lambda *i: y[*i[:-2], factors.order[i[:-1]], i[-1]])
    return b.cast(_solve_permuted(b, factors, permuted), rhs.dtype)


@rule("MatrixTriangularSolve")
def matrix_triangular_solve(
    b: Builder, matrices: Tensor, rhs: Tensor, *, lower: bool, adjoint: bool
) -> Tensor:
    x = b.widen(_square(b, matrices))
    b.require(rhs.rank >= 2, "the right-hand side must have at least two axes")
    size = b.unify(x.shape[-1], rhs.shape[-2], "the right-hand side must have the matrices' rows")
    batch = b.broadcast_shapes(x.shape[:-2], rhs.shape[:-2])
    x = b.broadcast_to(b.adjoint(x) if adjoint else x, [*batch, size, size])
    y = b.broadcast_to(b.widen(rhs), [*batch, size, rhs.shape[-1]])
    return b.cast(_substitute(b, x, y, lower=lower != adjoint), rhs.dtype)


@rule("MatrixDeterminant")
def matrix_determinant(b: Builder, matrices: Tensor) -> Tensor:
    sign, logarithm = _log_determinant(b, matrices)
    return b.map(lambda s, value: s * maths.exp(value), sign, logarithm, dtype=matrices.dtype)


@rule("LogMatrixDeterminant")
def log_matrix_determinant(b: Builder, matrices: Tensor) -> list[Tensor]:
    return [b.cast(x, matrices.dtype) for x in _log_determinant(b, matrices)]


def _log_determinant(b: Builder, matrices: Tensor) -> tuple[Tensor, Tensor]:
    """The sign, and the logarithm of the magnitude."""
    factors = _factorise(b, b.widen(_square(b, matrices)))
    pivots = _pivots(b, factors)
    signs = b.reduce("prod", b.map(complex_maths.sign, pivots), [-1])
    logarithms = b.map(lambda pivot: maths.log(_magnitude(pivot).astype("float64")), pivots, dtype="float64")
    return b.multiply(signs, factors.sign), b.reduce("sum", logarithms, [-1])


def _factorise(b: Builder, x: Tensor) -> _Factors:
    """Gaussian elimination with partial pivoting."""
    *batch, size, _ = x.shape
    with b.kernel("lu", batch) as k:
        both, order, sign = (
            k.output(x.shape, x.dtype),
            k.output([*batch, size], "int64"),
            k.output(batch, x.dtype),
        )
        at = k.index
        sign[at] = 1
        with loop(size) as i:
            order[*at, i] = i
            with loop(size) as j:
                both[*at, i, j] = x[*at, i, j]
        with loop(size) as i:

            def larger(best: Any, n: Any) -> Any:
                return maths.where(
                    _magnitude(both[*at, i + n, i]) > _magnitude(both[*at, best, i]), i + n, best
                )

            chosen = kernel.fold([size - i], i, larger)
            with when(chosen != i):
                sign[at] = -sign[at]
                order[*at, i], order[*at, chosen] = order[*at, chosen], order[*at, i]
                with loop(size) as j:
                    both[*at, i, j], both[*at, chosen, j] = both[*at, chosen, j], both[*at, i, j]
            pivot, remaining = both[*at, i, i], size - 1 - i
            with loop(remaining) as below:
                row = i + 1 + below
                factor = both[*at, row, i] / maths.where(pivot == 0, 1, pivot)
                both[*at, row, i] = factor
                with loop(remaining) as j:
                    both[*at, row, i + 1 + j] -= factor * both[*at, i, i + 1 + j]
    return _Factors(both.tensor, order.tensor, sign.tensor)


def _solve_permuted(b: Builder, factors: _Factors, rhs: Tensor) -> Tensor:
    return _substitute(b, factors.both, _substitute(b, factors.both, rhs, lower=True, unit=True), lower=False)


def _substitute(b: Builder, triangles: Tensor, rhs: Tensor, *, lower: bool, unit: bool = False) -> Tensor:
    """Solve a strip of columns at a time. Only the one triangle is read, and with `unit` not its diagonal."""
    *batch, size, width = rhs.shape

    with b.kernel("substitute", [*batch, dims.ceil_divide(width, _STRIP)]) as k:
        out, (*at, strip) = k.output(rhs.shape, rhs.dtype), k.index
        # Apart from `out`, or LLVM could not tell that the two do not overlap, and would not vectorise.
        rest = k.output([*batch, width], rhs.dtype)
        first, columns = strip * _STRIP, width
        if not dims.proves(width <= _STRIP):
            columns = maths.minimum(width - first, _STRIP)
        with loop(size) as step:
            row = (*at, step if lower else size - 1 - step)
            with loop(columns) as j:
                rest[*at, first + j] = rhs[*row, first + j]
            with loop(step) as n, loop(columns) as j:
                solved = n if lower else size - step + n
                rest[*at, first + j] -= triangles[*row, solved] * out[*at, solved, first + j]
            with loop(columns) as j:
                value = rest[*at, first + j]
                out[*row, first + j] = value if unit else value / triangles[*row, row[-1]]
    return out.tensor


def _pivots(b: Builder, factors: _Factors) -> Tensor:
    both = factors.both
    return b.compute(both.shape[:-1], both.dtype, lambda *i: both[*i, i[-1]], name="pivots")


def _require_invertible(b: Builder, factors: _Factors, unless: dims.Dim = False) -> None:
    fine = b.map(lambda pivot: (pivot != 0) | maths.scalar(unless, "bool"), _pivots(b, factors), dtype="bool")
    b.require_all(fine, "a matrix is not invertible")


def _square(b: Builder, x: Tensor) -> Tensor:
    b.require(x.rank >= 2, f"the matrices must have at least two axes, but have shape {list(x.shape)}")
    size = b.unify(x.shape[-2], x.shape[-1], "the matrices must be square")
    return b.with_shape(x, [*x.shape[:-2], size, size])


def _magnitude(x: Any) -> Any:
    return complex_maths.absolute(x) if isinstance(x, Complex) else maths.absolute(x)


def _conjugate(x: Any) -> Any:
    return x.conjugate() if isinstance(x, Complex) else x


def _real(x: Any) -> Any:
    return x.real if isinstance(x, Complex) else x
