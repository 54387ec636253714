"""Diagonalising batches of real float64 matrices by plane rotations.

The matrices come scaled, so that their largest elements are about 1. Vectors are returned as rows, along
which a rotation then runs. `tolerance` is the machine epsilon of the op's own dtype.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ...emit import Builder, Dim, Tensor, maths
from ...emit.kernel import Kernel, Local, fold, kept, loop, loops, otherwise, repeat_while, when
from ...emit.maths import Scalar, absolute, where
from .householder import Band
from .matrices import View, between, epsilon, position_of_best, smallest_normal

_STEPS_PER_VALUE = 30
# Jacobi's method converges quadratically: this many sweeps leave nothing but rounding errors.
_MOST_SWEEPS = 60
_EPSILON, _TINY = epsilon("float64"), smallest_normal("float64")


@dataclass(frozen=True)
class _Rotation:
    cosine: Scalar
    sine: Scalar

    def __call__(self, x: Any, y: Any) -> tuple[Any, Any]:
        return self.cosine * x + self.sine * y, self.cosine * y - self.sine * x

    def turn_rows(self, matrix: View, p: Any, q: Any) -> None:
        with loop(matrix.shape[1]) as j:
            matrix[p, j], matrix[q, j] = self(matrix[p, j], matrix[q, j])

    def turn_columns(self, matrix: View, p: Any, q: Any) -> None:
        with loop(matrix.shape[0]) as i:
            matrix[i, p], matrix[i, q] = self(matrix[i, p], matrix[i, q])


def _givens(x: Scalar, y: Scalar) -> tuple[_Rotation, Scalar]:
    """The rotation that takes (x, y) to (length, 0), and that length."""
    length = kept(maths.call("hypot", x, y))
    return _Rotation(kept(where(length == 0, 1, x / length)), kept(where(length == 0, 0, y / length))), length


def tridiagonal_eigenpairs(b: Builder, band: Band, tolerance: float, *, with_vectors: bool) -> list[Tensor]:
    """Ascending eigenvalues and their vectors, by the implicit QR algorithm.

    A step may negate vectors, so their signs are Eigen's only if the shifts and the deflation are too.
    """
    *batch, size = band.diagonal.shape
    with b.kernel("tridiagonal_qr", batch) as k:
        d, e = View.copy(k, band.diagonal), View.copy(k, band.off_diagonal)
        vectors = _identity(k, size, with_vectors)
        converged = _iterate(
            k,
            e,
            lambda i: tolerance * maths.sqrt(absolute(d[i]) + absolute(d[i + 1])),
            lambda start, end: _tridiagonal_step(d, e, vectors, start, end),
        )
        _sort(d, [vectors], operator.lt)
    b.require_all(converged.tensor, "the eigenvalues did not converge")
    return [d.tensor, vectors.tensor]


def _tridiagonal_step(d: View, e: View, vectors: View, start: Scalar, end: Scalar) -> None:
    x, bulge = Local(d[start] - _wilkinson_shift(d[end - 1], e[end - 1], d[end])), Local(e[start])
    with between(start, end) as i, when(bulge.value != 0):
        rotation, length = _givens(x.value, bulge.value)
        with when(i > start):
            e[i - 1] = length
        (top_left, bottom_left), (top_right, bottom_right) = rotation(d[i], e[i]), rotation(e[i], d[i + 1])
        d[i] = rotation(top_left, top_right)[0]
        e[i], d[i + 1] = rotation(bottom_left, bottom_right)
        x.value, bulge.value = e[i], rotation.sine * e[i + 1]
        e[i + 1] *= rotation.cosine
        rotation.turn_rows(vectors, i, i + 1)


def bidiagonal_svd(b: Builder, band: Band, *, with_vectors: bool) -> list[Tensor]:
    """Descending singular values, and the left and right vectors, by Golub and Kahan's method."""
    *batch, size = band.diagonal.shape
    with b.kernel("golub_kahan", batch) as k:
        d, e = View.copy(k, band.diagonal), View.copy(k, band.off_diagonal)
        left, right = (_identity(k, size, with_vectors) for _ in range(2))

        def step(start: Scalar, end: Scalar) -> None:
            zero = fold(
                [end - start], end, lambda at, i: where(absolute(d[start + i]) < _EPSILON, start + i, at)
            )
            with when(zero < end):
                _clear_row(d, e, left, zero, end)
            with otherwise():
                _bidiagonal_step(d, e, left, right, start, end)

        converged = _iterate(k, e, lambda i: _EPSILON * (1 + absolute(d[i]) + absolute(d[i + 1])), step)
        _order_singular_values(d, left, right)
    b.require_all(converged.tensor, "the singular values did not converge")
    return [d.tensor, left.tensor, right.tensor]


def _bidiagonal_step(d: View, e: View, left: View, right: View, start: Scalar, end: Scalar) -> None:
    """One implicit QR step on B* @ B."""
    above = where(end - 1 > start, e[maths.maximum(end - 2, 0)], 0)
    before, beside, last = d[end - 1], e[end - 1], d[end]
    shift = _wilkinson_shift(before * before + above * above, before * beside, last * last + beside * beside)
    x, bulge = Local(d[start] * d[start] - shift), Local(d[start] * e[start])
    with between(start, end) as i:
        rotation, length = _givens(x.value, bulge.value)
        with when(i > start):
            e[i - 1] = length
        rotation.turn_rows(right, i, i + 1)
        (top_left, top_right), below = rotation(d[i], e[i]), d[i + 1]
        bottom_left, bottom_right = rotation.sine * below, rotation.cosine * below
        rotation, d[i] = _givens(top_left, bottom_left)
        rotation.turn_rows(left, i, i + 1)
        e[i], d[i + 1] = rotation(top_right, bottom_right)
        x.value, bulge.value = e[i], rotation.sine * e[i + 1]
        e[i + 1] *= rotation.cosine


def _clear_row(d: View, e: View, left: View, row: Scalar, end: Scalar) -> None:
    """Zero a row whose diagonal element is negligible, at which a QR step would stall."""
    bulge = Local(e[row])
    d[row], e[row] = 0, 0
    with between(row + 1, end + 1) as i:
        rotation, d[i] = _givens(d[i], bulge.value)
        rotation.turn_rows(left, i, row)
        bulge.value = -rotation.sine * e[i]
        e[i] *= rotation.cosine


def _iterate(
    k: Kernel, off_diagonal: View, negligible: Callable[[Any], Any], step: Callable[[Any, Any], None]
) -> View:
    """Apply `step` to the last unreduced block until there is none. Returns whether that came about."""
    (size,) = off_diagonal.shape
    start, end, steps = Local(0), Local(1), Local(0)
    with repeat_while(lambda: (end.value > 0) & (steps.value <= _STEPS_PER_VALUE * size)):
        split, end.value = Local(0), 0
        with loop(size - 1) as i:
            with when(absolute(off_diagonal[i]) <= negligible(i) + _TINY):
                off_diagonal[i], split.value = 0, i + 1
            with otherwise():
                start.value, end.value = split.value, i + 1
        with when(end.value > 0):
            step(start.value, end.value)
        steps.value += 1
    converged = View.new(k, [], "bool")
    converged[()] = end.value == 0
    return converged


def _wilkinson_shift(first: Scalar, beside: Scalar, last: Scalar) -> Scalar:
    """The eigenvalue of a symmetric 2 by 2 matrix that is nearer to its last element."""
    half_gap = kept((first - last) * 0.5)
    radius = maths.call("hypot", half_gap, beside)
    return last - beside * (beside / (half_gap + where(half_gap < 0, -radius, radius)))


def jacobi_svd(b: Builder, x: Tensor, tolerance: float) -> list[Tensor]:
    """As `bidiagonal_svd`, for square matrices. The two-sided rotations are Eigen's, and so are the signs."""
    *batch, size, _ = x.shape
    with b.kernel("jacobi", batch) as k:
        work, values = View.copy(k, x), View.new(k, [size], x.dtype)
        left, right = (_identity(k, size) for _ in range(2))
        largest = Local(fold([size], maths.scalar(0, x.dtype), lambda most, i: _larger(most, work[i, i])))
        sweeps, turned = Local(0), Local(1)
        with repeat_while(lambda: (turned.value > 0) & (sweeps.value < _MOST_SWEEPS)):
            sweeps.value, turned.value = sweeps.value + 1, 0
            with loop(size) as p, loop(p) as q:
                threshold = maths.maximum(2 * tolerance * largest.value, _TINY)
                with when(_larger(work[p, q], work[q, p]) > threshold):
                    _diagonalise_pair(work, left, right, p, q)
                    largest.value, turned.value = _larger(largest.value, _larger(work[p, p], work[q, q])), 1
        with loop(size) as i:
            values[i] = work[i, i]
        _order_singular_values(values, left, right)
    return [values.tensor, left.tensor, right.tensor]


def _diagonalise_pair(work: View, left: View, right: View, p: Scalar, q: Scalar) -> None:
    """Rotate the rows to make a 2 by 2 block symmetric, and then both sides to make it diagonal."""
    trace, skew = work[p, p] + work[q, q], work[q, p] - work[p, q]
    symmetrise, _ = _givens(where(skew == 0, 1, where(skew < 0, -trace, trace)), absolute(skew))
    (first, _), (beside, last) = (map(kept, symmetrise(work[p, j], work[q, j])) for j in (p, q))
    half_gap = kept((first - last) * 0.5)
    columns, _ = _givens(
        absolute(half_gap) + maths.call("hypot", half_gap, beside), where(half_gap > 0, beside, -beside)
    )
    rows = _Rotation(
        kept(symmetrise.cosine * columns.cosine - symmetrise.sine * columns.sine),
        kept(symmetrise.sine * columns.cosine + symmetrise.cosine * columns.sine),
    )
    rows.turn_rows(work, p, q)
    rows.turn_rows(left, p, q)
    columns.turn_columns(work, p, q)
    columns.turn_rows(right, p, q)


def _larger(x: Scalar, y: Scalar) -> Scalar:
    return maths.maximum(absolute(x), absolute(y))


def _identity(k: Kernel, size: Dim, is_wanted: bool = True) -> View:
    """The vectors to start from. Unwanted ones have no elements, so that rotating them costs nothing."""
    vectors = View.new(k, [size, size if is_wanted else 0], "float64")
    with loops(vectors.shape) as (i, j):
        vectors[i, j] = i == j
    return vectors


def _order_singular_values(values: View, left: View, right: View) -> None:
    with loop(values.shape[0]) as i:
        with when(values[i] < 0), loop(left.shape[1]) as j:
            left[i, j] = -left[i, j]
        values[i] = absolute(values[i])
    _sort(values, [left, right], operator.gt)


def _sort(values: View, bases: Sequence[View], comes_first: Callable[[Any, Any], Any]) -> None:
    """A selection sort, which orders the vectors of equal values as Eigen does."""
    with loop(values.shape[0]) as i:
        chosen = position_of_best(values, i, comes_first)
        values[i], values[chosen] = values[chosen], values[i]
        for vectors in bases:
            with loop(vectors.shape[1]) as j:
                vectors[i, j], vectors[chosen, j] = vectors[chosen, j], vectors[i, j]
