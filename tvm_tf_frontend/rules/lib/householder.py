"""Reducing batches of matrices by Householder reflections, with Eigen's choice of signs.

Matrices are float64 or complex128. `tiny` is the squared norm up to which a column is left as it is.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from ...emit import Builder, Dim, Tensor, dims, maths
from ...emit.kernel import Kernel, kept, loop, sum_over, when
from ...emit.maths import Complex, where
from .matrices import View, between, conjugate, position_of_best, real, squared_magnitude


@dataclass(frozen=True)
class Reflections:
    """Reflection `i` is `I - tau v v*`, where `v` starts at position `i + shift`. Q undoes them all."""

    vectors: View
    taus: View
    shift: int

    @classmethod
    def new(cls, k: Kernel, count: Dim, length: Dim, dtype: str, shift: int = 0) -> "Reflections":
        count = dims.maximum(count, 0)
        return cls(View.new(k, [count, length], dtype), View.new(k, [count], dtype), shift)

    def add(self, i: Any, element: Callable[[Any], Any], tiny: float) -> Any:
        """Make reflection `i` zero all but the head of a vector. Returns the new head, which is real."""
        first, length = i + self.shift, self.vectors.shape[1]
        head = element(first)
        tail = sum_over([length - first - 1], "float64", lambda j: squared_magnitude(element(first + 1 + j)))
        is_reduced = tail <= tiny
        if isinstance(head, Complex):
            is_reduced &= squared_magnitude(head.imag) <= tiny
        norm = maths.sqrt(squared_magnitude(head) + tail)
        beta = kept(where(is_reduced, real(head), where(real(head) >= 0, -norm, norm)))
        self.taus[i] = where(is_reduced, 0, conjugate((beta - head) / beta))
        self.vectors[i, first] = 1
        with between(first + 1, length) as j:
            self.vectors[i, j] = where(is_reduced, 0, element(j) / (head - beta))
        return beta

    def reflect_columns(self, i: Any, matrix: View, start: Any, sums: View, *, undo: bool = False) -> None:
        """Reflect the columns from `start` on. The scratch row `sums` lets each loop run along memory."""
        rows, columns = matrix.shape
        tau = conjugate(self.taus[i]) if undo else self.taus[i]
        with when(tau != 0):
            with between(start, columns) as j:
                sums[j] = 0
            with between(i + self.shift, rows) as row:
                weight = conjugate(self.vectors[i, row])
                with between(start, columns) as j:
                    sums[j] += weight * matrix[row, j]
            with between(i + self.shift, rows) as row:
                weight = kept(tau * self.vectors[i, row])
                with between(start, columns) as j:
                    matrix[row, j] -= weight * sums[j]

    def reflect_rows(self, i: Any, matrix: View, start: Any) -> None:
        """Multiply the rows from `start` on by the reflection's adjoint."""
        rows, columns = matrix.shape
        first = i + self.shift
        with between(start, rows) as row:
            dot = sum_over(
                [columns - first], matrix.dtype, lambda j: matrix[row, first + j] * self.vectors[i, first + j]
            )
            weight = kept(dot * conjugate(self.taus[i]))
            with between(first, columns) as j:
                matrix[row, j] -= weight * conjugate(self.vectors[i, j])


@dataclass(frozen=True)
class Qr:
    """Column `j` of the matrix is column `positions[j]` of Q @ R. R has the matrix's shape."""

    q: Reflections
    r: Tensor
    positions: Tensor


@dataclass(frozen=True)
class Band:
    """A real diagonal, and the one next to it, which ends with a zero so as to be equally long."""

    diagonal: Tensor
    off_diagonal: Tensor


def multiply(b: Builder, q: Reflections, x: Tensor, *, adjoint: bool = False) -> Tensor:
    """Q @ x, or Q* @ x."""
    with b.kernel("reflect", x.shape[:-2]) as k:
        q = replace(q, vectors=View(k, q.vectors.tensor), taus=View(k, q.taus.tensor))
        out, sums = View.copy(k, x), View.new(k, x.shape[-1:], x.dtype)
        (count,) = q.taus.shape
        with loop(count) as step:
            q.reflect_columns(step if adjoint else count - 1 - step, out, 0, sums, undo=not adjoint)
    return out.tensor


def triangularise(b: Builder, x: Tensor, tiny: float, *, pivoting: bool = False, unless: Dim = False) -> Qr:
    """The QR decomposition. Where `unless` holds, Q is the identity and R the matrix."""
    *batch, rows, columns = x.shape
    with b.kernel("triangularise", batch) as k:
        q = Reflections.new(k, dims.select(unless, 0, dims.minimum(rows, columns)), rows, x.dtype)
        r, sums = View.copy(k, x), View.new(k, [columns], x.dtype)
        order, positions = (View.new(k, [columns], "int64") for _ in range(2))
        with loop(columns) as j:
            order[j] = j
        with loop(q.taus.shape[0]) as i:
            if pivoting:
                _pivot(r, i, order, View.new(k, [columns], "float64"))
            r[i, i] = q.add(i, lambda row: r[row, i], tiny)
            with between(i + 1, rows) as row:
                r[row, i] = 0
            q.reflect_columns(i, r, i + 1, sums)
        with loop(columns) as j:
            positions[order[j]] = j
    return Qr(q, r.tensor, positions.tensor)


def _pivot(matrix: View, i: Any, order: View, norms: View) -> None:
    """Swap column `i` with the one whose part from row `i` down is longest."""
    rows, columns = matrix.shape
    with between(i, columns) as j:
        norms[j] = 0
    with between(i, rows) as row, between(i, columns) as j:
        norms[j] += squared_magnitude(matrix[row, j])
    chosen = position_of_best(norms, i, operator.gt)
    order[i], order[chosen] = order[chosen], order[i]
    with loop(rows) as row:
        matrix[row, i], matrix[row, chosen] = matrix[row, chosen], matrix[row, i]


def tridiagonalise(b: Builder, x: Tensor, tiny: float) -> tuple[Reflections, Band]:
    """A Hermitian matrix as Q @ T @ Q*."""
    *batch, size, _ = x.shape
    with b.kernel("tridiagonalise", batch) as k:
        q = Reflections.new(k, size - 1, size, x.dtype, shift=1)
        work, sums = View.copy(k, x), View.new(k, [size], x.dtype)
        diagonal, off_diagonal = (View.new(k, [size], "float64") for _ in range(2))
        with loop(size) as i:
            diagonal[i], off_diagonal[i] = real(work[i, i]), 0
            with when(i < size - 1):
                off_diagonal[i] = q.add(i, lambda row: work[row, i], tiny)
                q.reflect_columns(i, work, i + 1, sums)
                q.reflect_rows(i, work, i + 1)
    return q, Band(diagonal.tensor, off_diagonal.tensor)


def bidiagonalise(b: Builder, x: Tensor, tiny: float) -> tuple[Reflections, Band, Reflections]:
    """A matrix with no more columns than rows as Q @ B @ P*, where B is upper bidiagonal."""
    *batch, rows, columns = x.shape
    with b.kernel("bidiagonalise", batch) as k:
        q = Reflections.new(k, columns, rows, x.dtype)
        p = Reflections.new(k, columns - 1, columns, x.dtype, shift=1)
        work, sums = View.copy(k, x), View.new(k, [columns], x.dtype)
        diagonal, off_diagonal = (View.new(k, [columns], "float64") for _ in range(2))
        with loop(columns) as i:
            diagonal[i], off_diagonal[i] = q.add(i, lambda row: work[row, i], tiny), 0
            q.reflect_columns(i, work, i + 1, sums)
            with when(i < columns - 1):
                off_diagonal[i] = p.add(i, lambda j: conjugate(work[i, j]), tiny)
                p.reflect_rows(i, work, i + 1)
    return q, Band(diagonal.tensor, off_diagonal.tensor), p
