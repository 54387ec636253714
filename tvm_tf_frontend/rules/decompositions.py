"""Orthogonal decompositions of batches of matrices.

They are computed in double precision, with the thresholds that Eigen has for the op's own dtype. So they take
Eigen's steps, which decide the signs of the vectors, without adding rounding errors that could change a step.
"""

from collections.abc import Sequence
from typing import Any

from ..emit import Builder, Dim, Tensor, dims, maths
from .lib import householder, matrices, rotations
from .lib.matrices import conjugate, epsilon, in_double, magnitude, real, smallest_normal
from .registry import rule

# From this many columns on, Eigen divides and conquers in place of Jacobi's method.
_JACOBI_COLUMNS = 16


@rule("Qr", limits="past a column that depends on those before it, Q and R are valid but not TensorFlow's")
def qr(b: Builder, x: Tensor, *, full_matrices: bool) -> list[Tensor]:
    matrices.require_matrices(b, x)
    *batch, rows, columns = x.shape
    inner = rows if full_matrices else b.size(dims.minimum(rows, columns))
    factors = householder.triangularise(b, in_double(b, x), smallest_normal(x.dtype))
    identity = b.compute([*batch, rows, inner], factors.r.dtype, lambda *i: i[-2] == i[-1])
    q, r = householder.multiply(b, factors.q, identity), b.slice_axis(factors.r, x.rank - 2, 0, inner)
    return [b.cast(q, x.dtype), b.cast(r, x.dtype)]


@rule(
    "SelfAdjointEigV2",
    limits="a vector's sign differs where rounding errors decide TensorFlow's, which is rare in small "
    "matrices and common in large float32 ones; a repeated value may get another basis; "
    "infinity or NaN raises",
)
def self_adjoint_eig(b: Builder, operand: Tensor, *, compute_v: bool) -> list[Tensor]:
    """Reads only the lower triangle."""
    x = matrices.square(b, operand)
    size = x.shape[-1]

    def mirrored(*index: Any) -> Any:
        *at, i, j = index
        lower = x[*at, maths.maximum(i, j), maths.minimum(i, j)]
        return maths.where(i == j, real(lower), maths.where(i > j, lower, conjugate(lower)))

    hermitian = in_double(b, b.compute(x.shape, x.dtype, mirrored))
    scale = _scale(b, hermitian)
    is_trivial = dims.equal(size, 1)
    is_valid = b.map(lambda s: maths.is_finite(s) | maths.scalar(is_trivial, "bool"), scale, dtype="bool")
    b.require_all(is_valid, "the matrices must be finite")
    scale = b.map(lambda s: maths.where(is_trivial, 1, s), scale)
    scaled = b.map(lambda value, s: value / s, hermitian, scale)
    q, band = householder.tridiagonalise(b, scaled, smallest_normal(x.dtype))
    values, vectors = rotations.tridiagonal_eigenpairs(b, band, epsilon(x.dtype), with_vectors=compute_v)
    values = _rescaled(b, values, scale, x.dtype)
    if not compute_v:
        return [values, _unused(b, x)]
    return [values, b.cast(_expand(b, q, vectors, size), x.dtype)]


@rule(
    "Svd",
    limits="vectors are TensorFlow's only up to sign or phase if they are complex, if the matrix has 16 "
    "columns or more, or if their value is zero; a repeated value may get another basis",
)
def svd(b: Builder, x: Tensor, *, compute_uv: bool, full_matrices: bool) -> list[Tensor]:
    matrices.require_matrices(b, x)
    *batch, rows, columns = x.shape
    long, short = b.size(dims.maximum(rows, columns)), b.size(dims.minimum(rows, columns))
    is_wide = rows < columns
    scale = _scale(b, wide := in_double(b, x))
    scaled = b.map(lambda value, s: maths.where(maths.is_finite(s), value / s, 0), wide, scale)
    (tall,) = b.branch(is_wide, lambda: [b.adjoint(scaled)], lambda: [scaled])
    tall = b.with_shape(tall, [*batch, long, short])
    if not compute_uv:
        _, band, _ = householder.bidiagonalise(b, tall, smallest_normal(tall.dtype))
        values = rotations.bidiagonal_svd(b, band, with_vectors=False)[0]
        return [_rescaled(b, values, scale, x.dtype, checked=True), _unused(b, x), _unused(b, x)]

    width = long if full_matrices else short
    # Jacobi's method is there for its signs. Rounding errors decide the phases of its complex vectors.
    values, *bases = b.branch(
        tall.dtype == "float64" and columns < _JACOBI_COLUMNS,
        lambda: _by_jacobi(b, tall, width, is_wide, x.dtype),
        lambda: _by_bidiagonal(b, tall, width),
    )
    results = [_rescaled(b, b.with_shape(values, [*batch, short]), scale, x.dtype, checked=True)]
    for basis, size in zip(_swapped_if(b, is_wide, bases), (rows, columns), strict=True):
        shaped = b.with_shape(basis, [*batch, size, size if full_matrices else short])
        results.append(
            b.map(lambda value, s: _unless_invalid(value, s, x.dtype), shaped, scale, dtype=x.dtype)
        )
    return results


def _by_bidiagonal(b: Builder, tall: Tensor, width: Dim) -> list[Tensor]:
    """The singular values, `width` left vectors, and the right vectors."""
    q, band, p = householder.bidiagonalise(b, tall, smallest_normal(tall.dtype))
    values, left, right = rotations.bidiagonal_svd(b, band, with_vectors=True)
    return [values, _expand(b, q, left, width), _expand(b, p, right, tall.shape[-1])]


def _by_jacobi(b: Builder, tall: Tensor, width: Dim, is_transposed: Dim, dtype: str) -> list[Tensor]:
    """As `_by_bidiagonal`. Jacobi's signs depend on the side, so a transposition is undone for it."""
    *batch, rows, size = tall.shape
    is_square = dims.equal(rows, size)
    factors = householder.triangularise(b, tall, smallest_normal(dtype), pivoting=True, unless=is_square)
    r, shape = factors.r, [*batch, size, size]
    core = b.compute(shape, r.dtype, lambda *i: maths.where(is_transposed, r[*i[:-2], i[-1], i[-2]], r[i]))
    values, *bases = rotations.jacobi_svd(b, core, epsilon(dtype))
    left, right = _swapped_if(b, is_transposed, bases)
    unpivoted = b.compute(shape, r.dtype, lambda *i: right[*i[:-2], i[-1], factors.positions[i[:-1]]])
    return [values, _expand(b, factors.q, left, width), unpivoted]


def _expand(b: Builder, q: householder.Reflections, vectors: Tensor, width: Dim) -> Tensor:
    """Q times the matrix whose columns are the rows of `vectors`, filled out with the identity."""

    def element(*index: Any) -> Any:
        *at, i, j = index
        return vectors.get([*at, j, i], i == j)

    columns = b.compute([*vectors.shape[:-2], q.vectors.shape[1], width], q.vectors.dtype, element)
    return householder.multiply(b, q, columns)


def _swapped_if(b: Builder, condition: Dim, pair: Sequence[Tensor]) -> list[Tensor]:
    return b.branch(condition, lambda: pair[::-1], lambda: pair)


def _scale(b: Builder, x: Tensor) -> Tensor:
    """The largest magnitude in each matrix, or 1 if it has none above 0."""
    largest = b.reduce("max", b.map(magnitude, x, dtype="float64"), [-2, -1], keep_dims=True)
    return b.map(lambda value: maths.where(value <= 0, 1, value), largest)


def _rescaled(b: Builder, values: Tensor, scale: Tensor, dtype: str, *, checked: bool = False) -> Tensor:
    def element(*i: Any) -> Any:
        s = scale[*i[:-1], 0, 0]
        return _unless_invalid(values[i] * s, s, dtype) if checked else values[i] * s

    return b.compute(values.shape, dtype, element)


def _unless_invalid(value: Any, scale: Any, dtype: str) -> Any:
    return maths.where(maths.is_finite(scale), value, matrices.failure(dtype))


def _unused(b: Builder, x: Tensor) -> Tensor:
    """An output that was not asked for. TensorFlow's is an uninitialised scalar."""
    return b.constant(0, x.dtype)
