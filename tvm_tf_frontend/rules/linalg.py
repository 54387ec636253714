"""Triangular factors of batches of matrices, and from them solutions, inverses and determinants."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..emit import Builder, Tensor, dims, kernel, maths
from ..emit.kernel import Local, loop, when
from ..symbolic import dtypes
from .lib import complex_maths, householder
from .lib.matrices import (
    conjugate,
    epsilon,
    in_double,
    magnitude,
    real,
    require_matrices,
    smallest_normal,
    square,
)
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
    """Reads the lower triangle. If that is not positive definite, it becomes NaN, or 0 if it is complex."""
    return _cholesky(b, square(b, matrices))[0]


def _cholesky(b: Builder, x: Tensor) -> tuple[Tensor, Tensor]:
    """The lower factor, and whether the matrix is positive definite."""
    *batch, size, _ = x.shape
    with b.kernel("cholesky", batch) as k:
        # The transpose, in which a finished column is subtracted from another along memory.
        out, at = k.output(x.shape, x.dtype), k.index
        is_definite, failed = k.output(batch, "bool"), Local(0, "int32")
        with loop(size) as j:
            with loop(size) as i:
                out[*at, j, i] = maths.where(i < j, 0, x[*at, i, j])
            with loop(j) as n:
                factor = conjugate(out[*at, n, j])
                with loop(size - j) as i:
                    out[*at, j, j + i] -= factor * out[*at, n, j + i]
            diagonal = real(out[*at, j, j])
            failed.value = maths.where(diagonal <= 0, 1, failed.value)
            out[*at, j, j] = pivot = Local(maths.sqrt(diagonal)).value
            with loop(size - 1 - j) as i:
                out[*at, j, j + 1 + i] /= pivot
        with when(failed.value > 0), loop(size) as j, loop(size - j) as i:
            out[*at, j, j + i] = 0 if x.dtype in dtypes.COMPLEX else np.nan
        is_definite[at] = failed.value == 0
    return b.move_axis(out.tensor, -1, -2), is_definite.tensor


@rule("Lu")
def lu(b: Builder, matrices: Tensor, *, output_idx_type: str) -> list[Tensor]:
    factors = _factorise(b, square(b, matrices))
    _require_invertible(b, factors)
    return [factors.both, b.cast(factors.order, output_idx_type)]


@rule("MatrixInverse")
def matrix_inverse(b: Builder, matrices: Tensor, *, adjoint: bool) -> Tensor:
    x = b.widen(square(b, matrices))
    factors = _factorise(b, b.adjoint(x) if adjoint else x)
    _require_invertible(b, factors)
    permutation = b.compute(x.shape, x.dtype, lambda *i: factors.order[i[:-1]] == i[-1])
    return b.cast(_solve_permuted(b, factors, permutation), matrices.dtype)


@rule("MatrixSolve")
def matrix_solve(b: Builder, matrices: Tensor, rhs: Tensor, *, adjoint: bool) -> Tensor:
    x = b.widen(square(b, matrices))
    y = b.widen(b.with_shape(rhs, [*x.shape[:-1], None], "the right-hand side must have the matrices' rows"))
    factors = _factorise(b, b.adjoint(x) if adjoint else x)
    _require_invertible(b, factors, unless=dims.equal(y.size, 0))
    permuted = b.compute(y.shape, y.dtype, lambda *i: y[*i[:-2], factors.order[i[:-1]], i[-1]])
    return b.cast(_solve_permuted(b, factors, permuted), rhs.dtype)


@rule("MatrixTriangularSolve")
def matrix_triangular_solve(
    b: Builder, matrices: Tensor, rhs: Tensor, *, lower: bool, adjoint: bool
) -> Tensor:
    x = b.widen(square(b, matrices))
    b.require(rhs.rank >= 2, "the right-hand side must have at least two axes")
    size = b.unify(x.shape[-1], rhs.shape[-2], "the right-hand side must have the matrices' rows")
    batch = b.broadcast_shapes(x.shape[:-2], rhs.shape[:-2])
    x = b.broadcast_to(b.adjoint(x) if adjoint else x, [*batch, size, size])
    y = b.broadcast_to(b.widen(rhs), [*batch, size, rhs.shape[-1]])
    return b.cast(_substitute(b, x, y, lower=lower != adjoint), rhs.dtype)


@rule("MatrixSolveLs", limits="without `fast`, infinity or NaN in a matrix raises")
def matrix_solve_ls(b: Builder, x: Tensor, rhs: Tensor, regulariser: Tensor, *, fast: bool) -> Tensor:
    require_matrices(b, x)
    *batch, rows, columns = x.shape
    rhs = b.with_shape(rhs, [*batch, rows, None], "the right-hand side must have the matrices' rows")
    b.require_rank(regulariser, 0, what="l2_regularizer")
    b.require_all(b.map(lambda l2: l2 >= 0, regulariser, dtype="bool"), "l2_regularizer must not be negative")
    if not fast:
        return _minimum_norm_solution(b, x, rhs)
    adjoint = b.adjoint(x)
    (solution,) = b.branch(
        rows >= columns,
        lambda: [_solve_gramian(b, b.matmul(adjoint, x), regulariser, b.matmul(adjoint, rhs))],
        lambda: [b.matmul(adjoint, _solve_gramian(b, b.matmul(x, adjoint), regulariser, rhs))],
    )
    return b.with_shape(solution, [*batch, columns, rhs.shape[-1]])


def _solve_gramian(b: Builder, gramian: Tensor, regulariser: Tensor, rhs: Tensor) -> Tensor:
    def regularised(*i: Any) -> Any:
        return gramian[i] + maths.where(i[-2] == i[-1], regulariser[()], 0).astype(gramian.dtype)

    lower, is_definite = _cholesky(b, b.compute(gramian.shape, gramian.dtype, regularised))
    is_empty = dims.equal(rhs.size, 0)
    b.require_all(
        b.map(lambda fine: fine | maths.scalar(is_empty, "bool"), is_definite),
        "a matrix is rank deficient or ill conditioned; set fast=False or a larger l2_regularizer",
    )
    return _substitute(b, b.adjoint(lower), _substitute(b, lower, rhs, lower=True), lower=False)


def _minimum_norm_solution(b: Builder, matrices: Tensor, rhs: Tensor) -> Tensor:
    """By a complete orthogonal decomposition: a pivoted QR, and then a QR of the rows within the rank."""
    x = in_double(b, matrices)
    b.require_all(
        b.map(lambda z: maths.is_finite(magnitude(z)), x, dtype="bool"), "the matrices must be finite"
    )
    *batch, rows, columns = x.shape
    size, width, tiny = b.size(dims.minimum(rows, columns)), rhs.shape[-1], smallest_normal(x.dtype)
    first = householder.triangularise(b, x, tiny, pivoting=True)
    tolerance = 4 * epsilon(matrices.dtype)  # times the size, this is Eigen's threshold

    def is_within_rank(*i: Any) -> Any:
        # Pivoting leaves the diagonal in descending order.
        return magnitude(first.r[*i, i[-1]]) > magnitude(first.r[*i[:-1], 0, 0]) * tolerance * size

    within = b.compute([*batch, size], "bool", is_within_rank)

    def truncated_adjoint(source: Tensor, length: dims.Dim, *, diagonal: int = 0) -> Tensor:
        def element(*index: Any) -> Any:
            *at, i, j = index
            return maths.where(within[*at, j], conjugate(source[*at, j, i]), maths.where(i == j, diagonal, 0))

        return b.compute([*batch, length, size], x.dtype, element)

    second = householder.triangularise(b, truncated_adjoint(first.r, columns), tiny)
    projected = householder.multiply(b, first.q, in_double(b, rhs), adjoint=True)
    reachable = b.compute(
        [*batch, size, width], x.dtype, lambda *i: maths.where(within[i[:-1]], projected[i], 0)
    )
    solved = _substitute(b, truncated_adjoint(second.r, size, diagonal=1), reachable, lower=True)
    shape = [*batch, columns, width]
    pivoted = householder.multiply(b, second.q, b.compute(shape, x.dtype, lambda *i: solved.get(i, 0)))
    return b.compute(shape, rhs.dtype, lambda *i: pivoted[*i[:-2], first.positions[i[:-1]], i[-1]])


@rule("MatrixDeterminant")
def matrix_determinant(b: Builder, matrices: Tensor) -> Tensor:
    sign, logarithm = _log_determinant(b, matrices)
    return b.map(lambda s, value: s * maths.exp(value), sign, logarithm, dtype=matrices.dtype)


@rule("LogMatrixDeterminant")
def log_matrix_determinant(b: Builder, matrices: Tensor) -> list[Tensor]:
    return [b.cast(x, matrices.dtype) for x in _log_determinant(b, matrices)]


def _log_determinant(b: Builder, matrices: Tensor) -> tuple[Tensor, Tensor]:
    """The sign, and the logarithm of the magnitude."""
    factors = _factorise(b, b.widen(square(b, matrices)))
    pivots = _pivots(b, factors)
    signs = b.reduce("prod", b.map(complex_maths.sign, pivots), [-1])
    logarithms = b.map(lambda pivot: maths.log(magnitude(pivot).astype("float64")), pivots, dtype="float64")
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
                    magnitude(both[*at, i + n, i]) > magnitude(both[*at, best, i]), i + n, best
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
