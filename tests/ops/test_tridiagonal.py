import numpy as np
import pytest

from .harness import floats, raw, seed, table

seed(__name__)

# Singular at the first pivot, singular at the last, and regular only with pivoting.
SINGULAR = np.float32(
    [
        [[1, 1, 0], [0, 2, 3], [0, 0, 1]],
        [[1, 1, 0], [1, 2, 1], [0, 1, 1]],
        [[1, 2, 0], [0, 0, 3], [0, 1, 1]],
    ]
)


def diagonals(*batch, size, needs_pivoting=False, dtype="float32"):
    """Well conditioned. The corners that lie outside the matrix hold NaN, which must not be read."""
    x = floats(*batch, 3, size, dtype=dtype)
    if needs_pivoting:
        x[..., 0, 0::2] += 7
        x[..., 2, 1::2] += 7
    else:
        x[..., 1, :] += 5
    x[..., 0, -1:] = x[..., 2, :1] = np.nan
    return x


def multiply(x, rhs, **options):
    bands = dict(zip(("superdiag", "maindiag", "subdiag"), np.split(x, 3, axis=-2), strict=True))
    return raw("TridiagonalMatMul", **bands, rhs=rhs, **options)


def solve(x, columns=2, **options):
    rhs = floats(*x.shape[:-2], x.shape[-1], columns, dtype=x.dtype.name)
    return raw("TridiagonalSolve", diagonals=x, rhs=rhs, **options)


MODES = {"pivoting": {}, "thomas": {"partial_pivoting": False}, "perturbing": {"perturb_singular": True}}

CASES = [
    multiply(diagonals(2, size=4), floats(2, 4, 3)),
    solve(diagonals(2, size=6, needs_pivoting=True)),
]

SWEEP = [
    multiply(diagonals(size=3, dtype="complex128"), floats(3, 2, dtype="complex128")),
    multiply(diagonals(size=1), floats(1, 2), label="scalar"),
    multiply(diagonals(0, size=2), floats(0, 2, 2), label="empty"),
    multiply(diagonals(size=3), floats(4, 2), raises=True),
    multiply(diagonals(1, size=3), floats(2, 3, 2), raises=True),
    *(solve(SINGULAR, label=f"singular-{name}", **mode) for name, mode in MODES.items()),
    *(
        solve(diagonals(size=5, dtype="complex64"), label=f"complex-{name}", **mode)
        for name, mode in MODES.items()
    ),
    *(
        solve(np.float32([[[1], [0], [1]], [[1], [4], [1]]]), label=f"scalars-{name}", **mode)
        for name, mode in MODES.items()
    ),
    solve(floats(3, 3, 9, dtype="float64"), perturb_singular=True, label="scaled-pivots"),
    solve(SINGULAR.astype("complex64"), label="complex-singular"),
    solve(diagonals(size=0), label="empty"),
    solve(floats(2, 4), raises=True),
    solve(floats(3, 4), partial_pivoting=False, perturb_singular=True, raises=True),
    raw("TridiagonalSolve", diagonals=floats(3, 4), rhs=floats(5, 1), raises=True),
]

test_op = table(CASES)
test_sweep = pytest.mark.slow(table(SWEEP))
