"""Products with batches of tridiagonal matrices, and solving for them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from ..emit import Builder, Tensor, exact, kernel, maths
from ..emit.kernel import Local, fold, loop, repeat_while, when
from ..emit.maths import Complex, where
from ..symbolic import dtypes
from .lib import matrices
from .lib.matrices import View, magnitude
from .registry import rule

_ABOVE, _MAIN, _BELOW = range(3)


@dataclass(frozen=True)
class _Eliminated:
    """An upper triangular system. Each row of `bands` has a pivot and the two elements after it."""

    bands: Tensor
    rhs: Tensor


@rule("TridiagonalMatMul")
def tridiagonal_matmul(b: Builder, above: Tensor, main: Tensor, below: Tensor, x: Tensor) -> Tensor:
    matrices.require_matrices(b, x)
    *batch, size, _ = x.shape
    message = "each diagonal must be one row, with an element for each row of the right-hand side"
    above, main, below = (b.with_shape(band, [*batch, 1, size], message) for band in (above, main, below))

    def element(*index: Any) -> Any:
        *at, i, j = index
        before = where(i > 0, below[*at, 0, i] * x.get([*at, i - 1, j], 0), 0)
        after = where(i < size - 1, above[*at, 0, i] * x.get([*at, i + 1, j], 0), 0)
        return main[*at, 0, i] * x[index] + before + after

    return b.compute(x.shape, x.dtype, element)


@rule("TridiagonalSolve")
def tridiagonal_solve(
    b: Builder, diagonals: Tensor, rhs: Tensor, *, partial_pivoting: bool, perturb_singular: bool
) -> Tensor:
    b.require(partial_pivoting or not perturb_singular, "perturb_singular needs partial_pivoting")
    matrices.require_matrices(b, rhs)
    *batch, size, width = rhs.shape
    message = "there must be three diagonals, with an element for each row of the right-hand side"
    diagonals = b.with_shape(diagonals, [*batch, 3, size], message)
    system = _eliminate(b, diagonals, rhs, pivoting=partial_pivoting, scaled=perturb_singular)
    with b.kernel("tridiagonal_substitute", batch) as k:
        bands, x = View(k, system.bands), View.copy(k, system.rhs)
        is_singular = Local(0, "int32")
        nudge = _perturbation(View(k, diagonals), bands) if perturb_singular else None
        with loop(size) as step:
            i = size - 1 - step
            for distance in (1, 2) if partial_pivoting else (1,):
                with when(step >= distance), loop(width) as j:
                    x[i, j] -= bands[i, distance] * x[i + distance, j]
            pivot = bands[i, 0] if nudge is None else _perturbed(bands[i, 0], nudge, x, i)
            is_singular.value = where(pivot == 0, 1, is_singular.value)
            with loop(width) as j:
                x[i, j] /= pivot
        with when(is_singular.value > 0), loop(size) as i, loop(width) as j:
            x[i, j] = matrices.failure(rhs.dtype)
    return x.tensor


def _eliminate(b: Builder, diagonals: Tensor, rhs: Tensor, *, pivoting: bool, scaled: bool) -> _Eliminated:
    """Gaussian elimination. With `scaled`, pivots are compared relative to the sums of their rows."""
    *batch, size, width = rhs.shape
    with b.kernel("tridiagonal_eliminate", batch) as k:
        given, bands, x = View(k, diagonals), View.new(k, [size, 3], rhs.dtype), View.copy(k, rhs)
        with loop(size) as i:
            bands[i, 0], bands[i, 1], bands[i, 2] = (
                given[_MAIN, i],
                where(i < size - 1, given[_ABOVE, i], 0),
                0,
            )
        weight = Local(0, dtypes.real(rhs.dtype))
        with loop(size - 1) as i:
            upper: Sequence[Any] = [bands[i, n] for n in range(3)]
            lower: Sequence[Any] = [given[_BELOW, i + 1], bands[i + 1, 0], bands[i + 1, 1]]
            swap = _should_swap(upper, lower, i, weight if scaled else None) if pivoting else False
            upper, lower = zip(
                *(_swapped_if(swap, *pair) for pair in zip(upper, lower, strict=True)), strict=True
            )
            factor = kernel.kept(where(lower[0] == 0, 0, lower[0] / upper[0]))
            # Without pivoting TensorFlow divides the other element. The last bit decides what is singular.
            taken = _product(factor, upper[1]) if pivoting else _product(lower[0], upper[1] / upper[0])
            bands[i, 0], bands[i, 1], bands[i, 2] = upper
            bands[i + 1, 0], bands[i + 1, 1] = lower[1] - taken, lower[2] - factor * upper[2]
            with loop(width) as j:
                top, bottom = _swapped_if(swap, x[i, j], x[i + 1, j])
                x[i, j], x[i + 1, j] = top, bottom - factor * top
    return _Eliminated(bands.tensor, x.tensor)


def _should_swap(upper: Sequence[Any], lower: Sequence[Any], i: Any, weight: Local | None) -> Any:
    """Whether the lower row has the better pivot. `weight` carries the sum of the row that is left over."""
    if weight is None:
        return ~(magnitude(upper[0]) >= magnitude(lower[0]))
    upper_sum = kernel.kept(where(i == 0, sum(map(magnitude, upper)), weight.value))
    lower_sum = kernel.kept(sum(map(magnitude, lower)))
    upper_share = where(upper[0] == 0, 0, magnitude(upper[0]) / upper_sum)
    swap = (lower[0] != 0) & ~(magnitude(lower[0]) / lower_sum <= upper_share)
    weight.value = where(swap, upper_sum, lower_sum)
    return swap


def _swapped_if(condition: Any, x: Any, y: Any) -> tuple[Any, Any]:
    return kernel.kept(where(condition, y, x)), kernel.kept(where(condition, x, y))


def _product(x: Any, y: Any) -> Any:
    return x * y if isinstance(x, Complex) else exact.product(x, y)


def _perturbation(given: View, bands: View) -> Any:
    """A rounding error of the largest element. TensorFlow looks at the first row as given, and skips one."""
    size, dtype = bands.shape[0], dtypes.real(bands.dtype)

    def larger(most: Any, i: Any) -> Any:
        row = [where(i == size - 2, 0, bands[i, n]) for n in range(3)]
        row += [where((i == 0) & (size > 1), given[n, i], 0) for n in (_MAIN, _ABOVE)]
        return reduce(lambda x, y: kernel.kept(maths.maximum(x, magnitude(y))), row, most)

    largest = fold([size], maths.scalar(0, dtype), larger)
    return maths.maximum(largest * matrices.epsilon(dtype), matrices.smallest_normal(dtype))


def _perturbed(pivot: Any, nudge: Any, x: View, row: Any) -> Any:
    """The pivot, moved away from 0 until dividing the row by it cannot overflow."""
    # A pivot is too small below `largest` times the smallest normal number, and below that number itself.
    one = maths.scalar(1, nudge.dtype)
    largest = fold(
        [x.shape[1]], one, lambda most, j: where(magnitude(x[row, j]) > most, magnitude(x[row, j]), most)
    )
    least = maths.minimum(largest * matrices.smallest_normal(nudge.dtype), 1)
    moved, step = Local(pivot), Local(maths.copysign(nudge, matrices.real(pivot)))
    with repeat_while(lambda: magnitude(moved.value) < least):
        moved.value, step.value = moved.value + step.value, step.value * 2
    return moved.value
