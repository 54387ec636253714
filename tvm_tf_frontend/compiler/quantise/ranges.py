"""What calibration learns of a tensor, and the grid that follows from it."""

from functools import cached_property

import numpy as np

from .grids import TOP, Grid

# A channel's scale goes with this power of its range. At 1 the weights that it is folded into would lose
# what the activations gain, and a channel would have no room for what calibration has not shown it.
_SMOOTHING = 0.5
_SMALLEST_SHARE = 1 / 16


class Range:
    """Of each channel, over all the values seen so far."""

    def __init__(self, values: np.ndarray) -> None:
        self.low, self.high, self.total = (np.zeros(values.shape[-1]) for _ in range(3))
        self.count = 0

    def add(self, values: np.ndarray) -> None:
        rows = values.reshape(-1, values.shape[-1])
        self.low, self.high = np.minimum(self.low, rows.min(0)), np.maximum(self.high, rows.max(0))
        self.total += rows.sum(0, "float64")
        self.count += len(rows)

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.low).all() and np.isfinite(self.high).all())

    @property
    def mean(self) -> np.ndarray:
        return self.total / self.count

    @cached_property
    def grid(self) -> Grid | None:
        """None if every value was 0, or nearly, which says nothing of the range."""
        sizes = np.maximum(-self.low, self.high)
        if sizes.max() < 1e-20:
            return None
        shares = np.maximum((sizes / sizes.max()) ** _SMOOTHING, _SMALLEST_SHARE)
        low, high = (self.low / shares).min(), (self.high / shares).max()
        zero = int(np.clip(round(-low / (high - low) * TOP), low < 0, TOP - (high > 0)))
        step = max(-low / max(zero, 1), high / max(TOP - zero, 1))
        return Grid(shares * step, zero)
