"""A matrix of weights in fewer bits: rounded to them on request, or found to fit them already."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ...symbolic import dtypes

# Fewer weights than this save nothing worth having.
FEWEST = 1024
# By storage.
_LEVELS = {"int4": (-8, 7), "int8": (-128, 127)}
# The groups that other tools quantise in, or divisors of theirs.
_COMMON_GROUPS = (128, 64, 32)
# How far float32's own rounding may have moved a weight off its grid, as a share of its group's largest.
_ROUNDING = 2.0**-21
_SAMPLE = 4


@dataclass(frozen=True)
class Encoded:
    """Weights [..., terms, columns]. As integers they are `(levels - zero) * scale`, and else `levels`."""

    storage: str
    levels: np.ndarray
    # [..., groups, columns]: each serves as many neighbouring terms. No `zero` is 0.
    scale: np.ndarray | None = None
    zero: np.ndarray | None = None

    @property
    def group(self) -> int:
        return self.levels.shape[-2] // (1 if self.scale is None else self.scale.shape[-2])

    def values(self) -> np.ndarray:
        wide = self.levels.astype("float32")
        if self.scale is None:
            return wide
        grouped = _grouped(wide, self.group) - (0 if self.zero is None else self.zero[..., None, :])
        return (grouped * self.scale[..., None, :].astype("float32")).reshape(wide.shape)


def encode(weights: np.ndarray, run: int, storage: str | None) -> Encoded | None:
    """As they are if they fit few bits, or else rounded to `storage`. No group spans two runs of terms."""
    found = exact(weights, run)
    if found and (storage is None or _bits(found.storage) <= _bits(storage)):
        return found
    return rounded(weights, run, storage) if storage else None


def _bits(storage: str) -> int:
    return 4 if storage == "int4" else dtypes.bits(storage)


def _grouped(weights: np.ndarray, group: int) -> np.ndarray:
    return weights.reshape(*weights.shape[:-2], -1, group, weights.shape[-1])


# Rounding


def survive(weights: np.ndarray, storage: str) -> bool:
    """Whether all are finite, and would still be."""
    largest = max(-weights.min(), weights.max())
    return bool(largest <= dtypes.finite_extremes("float16" if storage == "float16" else "bfloat16")[1])


def rounded(weights: np.ndarray, run: int, storage: str) -> Encoded | None:
    if not survive(weights, storage):
        return None
    if storage == "float16":
        return Encoded(storage, weights.astype(storage))
    group = _int4_group(run) if storage == "int4" else None
    return _to_int4(weights, group) if group else to_int8(weights)


def to_int8(weights: np.ndarray) -> Encoded:
    scale = _usable(np.abs(weights).max(-2, keepdims=True) / np.float32(127))
    return Encoded("int8", np.rint(weights / scale).astype("int8"), scale)


def with_headroom(weights: np.ndarray) -> Encoded:
    """As int8, a little coarser. Rounding adds at most 2 to a sum of four, which then stays within 128."""
    scale = _usable(short_sums(weights)[None] / np.float32(125.99))
    return Encoded("int8", np.rint(weights / scale).astype("int8"), scale)


def short_sums(weights: np.ndarray) -> np.ndarray:
    """For each column, the greatest size that the weights of one sign reach in a sum that x86 holds in int16.

    Without VNNI, it sums terms 0, 1, 4 and 5 of every eight in one int16, and 2, 3, 6 and 7 in another.
    """
    fours = weights.reshape(-1, 2, 2, 2, weights.shape[-1])
    return (np.abs(fours).sum((1, 3)) + np.abs(fours.sum((1, 3)))).max((0, 1)) / 2


def _to_int4(weights: np.ndarray, group: int) -> Encoded:
    """The weight of greatest size is level -8 whatever its sign, so that all 16 levels are used."""
    groups = _grouped(weights, group)
    low, high = groups.min(-2), groups.max(-2)
    scale = _usable(np.where(-low > high, low, high) / np.float32(-8)).astype(dtypes.to_numpy("bfloat16"))
    levels = np.rint(groups / scale[..., None, :].astype("float32")).clip(*_LEVELS["int4"])
    return Encoded("int4", levels.astype("int8").reshape(weights.shape), scale)


def _int4_group(run: int) -> int | None:
    """Near 32 terms. A group takes whole words of eight levels, and a scale of 16 bits."""
    bits = {size: (-(-size // 8) * 32 + 16) / size for size in range(8, 65) if run % size == 0}
    fitting = [size for size in bits if bits[size] <= 4.9] or [size for size in bits if bits[size] < 7]
    return min(fitting, key=lambda size: abs(size - 32), default=None)


def _usable(scale: np.ndarray) -> np.ndarray:
    """Weights too small for a normal scale become 0."""
    return np.where(np.abs(scale) < np.finfo("float32").tiny, np.float32(1), scale)


# Finding


def exact(weights: np.ndarray, run: int) -> Encoded | None:
    """The narrowest form that changes no weight by more than float32's rounding does."""
    for storage, group in _candidates(weights.shape[-2], run):
        if _on_grid(weights[..., :_SAMPLE], storage, group) and (found := _on_grid(weights, storage, group)):
            return found
    half = as_halves(weights)
    return None if half is None else Encoded(dtypes.from_numpy(half.dtype), half)


def exact_int8(weights: np.ndarray) -> Encoded | None:
    """With one scale for each column and no zero, as a product of integers needs."""
    terms = weights.shape[-2]
    found = _on_grid(weights[..., :_SAMPLE], "int8", terms) and _on_grid(weights, "int8", terms)
    return found if found and found.zero is None else None


def as_halves(weights: np.ndarray) -> np.ndarray | None:
    """In float16 or bfloat16, if they are all finite and one holds them exactly."""
    sample = weights[(0,) * (weights.ndim - 1)]
    for dtype in map(dtypes.to_numpy, ("float16", "bfloat16")):
        with np.errstate(all="ignore"):
            if (sample.astype(dtype) == sample).all() and ((half := weights.astype(dtype)) == weights).all():
                return half if np.isfinite(weights).all() else None
    return None


def _candidates(terms: int, run: int) -> Iterator[tuple[str, int]]:
    if terms >= 16:
        yield from (
            ("int4", group) for group in dict.fromkeys((run, *_COMMON_GROUPS)) if _divides(group, run)
        )
        yield "int8", terms


def _divides(group: int, run: int) -> bool:
    return group >= 16 and run % group == 0


def _on_grid(weights: np.ndarray, storage: str, group: int) -> Encoded | None:
    first, last = _LEVELS[storage]
    groups = _grouped(weights, group)
    with np.errstate(all="ignore"):
        low, step, slack = _spacing(groups, last - first)
        counts = np.rint((groups - low) / step)
        if not (counts.max() <= last - first and (np.abs(counts * step + low - groups) <= slack).all()):
            return None
    # The level of the least weight, if 0 is level 0.
    least = low / step
    least = np.where(np.abs(least - np.rint(least)) * step <= slack, np.rint(least), least)
    is_centred = (
        (least == np.rint(least)) & (least >= first) & (least + counts.max(-2, keepdims=True) <= last)
    )
    start = np.where(is_centred, least, first)
    scale, zero = (x.squeeze(-2).astype("float32") for x in (step, start - least))
    levels = (counts + start).astype("int8").reshape(weights.shape)
    return Encoded(storage, levels, scale, None if is_centred.all() else zero)


def _spacing(groups: np.ndarray, most_steps: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each group's least weight, its step if it is on a grid, and how far a weight may be off that."""
    ordered = np.sort(groups, -2)
    low, high = (ordered[..., [k], :].astype("float64") for k in (0, -1))
    size = np.maximum(-low, high)
    gaps = np.diff(ordered, axis=-2)
    gap = np.where(gaps > 2 * _ROUNDING * size, gaps, np.inf).min(-2, keepdims=True)
    steps = np.minimum(np.rint((high - low) / gap), most_steps)
    return low, np.where(steps > 0, (high - low) / steps, np.where(size > 0, size, 1)), _ROUNDING * size
