"""What calibration learns of a tensor, and the grid that follows from it."""

from functools import cached_property

import numpy as np

from .grids import TOP, Grid

# A channel's share of the largest range is at least the square root of what was seen, and at least this.
# Otherwise the weights that its scale is folded into would lose what the activations gain.
_SMALLEST_SHARE = 1 / 16


class Range:
    """Of each channel, over all the values seen so far."""

    def __init__(self, values: np.ndarray) -> None:
        self.low, self.high, self.total, self.peaks = (np.zeros(values.shape[-1]) for _ in range(4))
        self.count = self.calls = 0

    def add(self, values: np.ndarray) -> None:
        rows = values.reshape(-1, values.shape[-1])
        low, high = rows.min(0), rows.max(0)
        self.low, self.high = np.minimum(self.low, low), np.maximum(self.high, high)
        self.total += rows.sum(0, "float64")
        self.peaks += np.maximum(-low, high)
        self.count, self.calls = self.count + len(rows), self.calls + 1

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
        seen, feared = sizes / sizes.max(), self._feared(sizes) / sizes.max()
        shares = np.maximum(np.sqrt(seen), feared).clip(_SMALLEST_SHARE, 1)
        low, high = (self.low / shares).min(), (self.high / shares).max()
        zero = int(np.clip(round(-low / (high - low) * TOP), low < 0, TOP - (high > 0)))
        step = max(-low / max(zero, 1), high / max(TOP - zero, 1))
        return Grid(shares * step, zero)

    def _feared(self, sizes: np.ndarray) -> np.ndarray:
        """On other inputs, any channel may exceed its usual peak by as much as some channel has on these.

        So a steady outlier leaves the others fine scales, and one that comes and goes does not.
        """
        usual = self.peaks / (self.calls + 1)  # the fewer the samples, the less is taken to be usual
        return usual + (sizes - usual).max()
