"""How far one result is from TensorFlow's."""

import math
from dataclasses import dataclass

import numpy as np

from .options import LEAST_SNR
from .reports import Report


@dataclass(frozen=True)
class Tolerance:
    """None leaves it to the dtype."""

    rtol: float | None = None
    atol: float | None = None
    # In decibels. A quantised model is judged by this alone.
    least_snr: float = LEAST_SNR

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


def compare_quantised(expected: np.ndarray, actual: np.ndarray, tolerance: Tolerance) -> Report:
    """Adds `snr_db`, None if it is not finite, and `top1`: the share of rows or labels that agree."""
    report = compare(expected, actual := np.asarray(actual), tolerance) | {"snr_db": None, "top1": None}
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype) or not expected.size:
        return report
    if expected.dtype.kind in "biuO":
        share = float(np.mean(actual == expected))
        return report | {"top1": share, "problem": report["problem"] if share < 0.5 else None}
    expected, actual = (
        x.astype(np.complex128 if x.dtype.kind == "c" else np.float64) for x in (expected, actual)
    )
    if expected.dtype.kind == "f" and expected.ndim and expected.shape[-1] > 1:
        report["top1"] = float(np.mean(actual.argmax(-1) == expected.argmax(-1)))
    finite = np.isfinite(expected)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return report
    with np.errstate(all="ignore"):
        signal, noise = (np.linalg.norm(x[finite]) for x in (expected, actual - expected))
        snr = math.inf if noise == 0 else float(20 * np.log10(signal / noise))
    problem = None if snr >= tolerance.least_snr else f"below {tolerance.least_snr:g} dB"
    return report | {"snr_db": finite_or_none(snr), "problem": problem}


def finite_or_none(value: float) -> float | None:
    """JSON has no infinity."""
    return value if math.isfinite(value) else None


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
    return ~np.asarray(close), {key: finite_or_none(value) for key, value in errors.items()}
