"""How far one result is from TensorFlow's."""

import math
from dataclasses import dataclass

import numpy as np

from .reports import Report


@dataclass(frozen=True)
class Tolerance:
    """None leaves it to the dtype."""

    rtol: float | None = None
    atol: float | None = None

    def of(self, dtype: np.dtype) -> tuple[float, float]:
        rtol, atol = (2e-2, 1e-2) if dtype.itemsize == 2 else (1e-3, 1e-4)
        return rtol if self.rtol is None else self.rtol, atol if self.atol is None else self.atol


def compare(expected: np.ndarray, actual: np.ndarray, tolerance: Tolerance) -> Report:
    """`problem` is None where they agree. Integers, booleans and strings must be equal."""
    actual = np.asarray(actual)
    report: Report = {"max_abs_error": None, "max_rel_error": None}
    if actual.shape != expected.shape:
        return report | {"problem": f"shape {list(actual.shape)}, not {list(expected.shape)}"}
    if actual.dtype != expected.dtype:
        return report | {"problem": f"dtype {actual.dtype}, not {expected.dtype}"}
    if expected.dtype.kind in "biuO":
        wrong = np.asarray(actual != expected)
        if not wrong.any():
            report = {"max_abs_error": 0.0, "max_rel_error": 0.0}
    else:
        wrong, report = _compare_floats(expected, actual, *tolerance.of(expected.dtype))
    if not wrong.any():
        return report | {"problem": None}
    first = tuple(int(index) for index in np.argwhere(wrong)[0])
    where = f"at {list(first)}, {actual[first]!s} for {expected[first]!s}"
    return report | {"problem": f"{int(wrong.sum()):,} of {wrong.size:,} values differ: {where}"}


def _compare_floats(
    expected: np.ndarray, actual: np.ndarray, rtol: float, atol: float
) -> tuple[np.ndarray, Report]:
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    expected, actual = expected.astype(wide), actual.astype(wide)
    finite = np.isfinite(expected) & np.isfinite(actual)
    largest = float(np.abs(expected[finite]).max(initial=0))
    with np.errstate(over="ignore"):
        error = float(np.abs(expected[finite] - actual[finite]).max(initial=0))
        # A sum that nearly cancels is only as exact as its terms, so `atol` grows with the tensor.
        close = np.isclose(actual, expected, rtol, atol * max(1, largest), equal_nan=True)
    relative = error / largest if largest else 0.0 if error == 0 else math.inf
    errors = {"max_abs_error": error, "max_rel_error": relative}
    return ~np.asarray(close), {key: value if math.isfinite(value) else None for key, value in errors.items()}
