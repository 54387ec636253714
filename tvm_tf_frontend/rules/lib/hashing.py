"""Hash tables of numbers."""

import itertools
from typing import Any

import numpy as np

from ...emit import maths

# Odd, so that no two keys have one hash, and below 2**63, as TVM's literals are.
_MULTIPLIERS = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D)
# Slots for each key. Cuckoo hashing needs more than two.
_CUCKOO_SLOTS = 2.25
_MOST_EVICTIONS = 1000


def cuckoo_slots(keys: Any, capacity: Any) -> list[Any]:
    """The two slots in which an integer may be. For NumPy's arrays and a kernel's values alike."""
    # Salted with the capacity, so that keys that collide in one table do not in a larger one.
    mixed = _mix(keys.astype("uint64") ^ capacity)
    return [_scaled(half, capacity) for half in (mixed >> 32, mixed & 0xFFFFFFFF)]


def cuckoo_table(keys: np.ndarray) -> np.ndarray:
    """For each slot, the position of its key among these distinct ones. A free slot repeats the first."""
    capacities = (int(keys.size * _CUCKOO_SLOTS * 1.05**n) + n for n in itertools.count())
    tables = (_place(keys, capacity) for capacity in capacities)
    return next(table for table in tables if table is not None)


def _place(keys: np.ndarray, capacity: int) -> np.ndarray | None:
    """All keys without a slot take one at once, and those that lose theirs try their other."""
    wanted, other = cuckoo_slots(keys, capacity)
    table, homeless = np.full(capacity, -1), np.arange(keys.size)
    for _ in range(_MOST_EVICTIONS):
        if not homeless.size:
            return np.maximum(table, 0)
        slots = wanted[homeless]
        evicted = table[slots]
        table[slots] = homeless
        won = table[slots] == homeless
        homeless = np.concatenate([homeless[~won], evicted[won & (evicted >= 0)]])
        wanted[homeless], other[homeless] = other[homeless], wanted[homeless]
    return None


def _mix(bits: Any) -> Any:
    for multiplier in _MULTIPLIERS:
        bits = (bits ^ (bits >> 32)) * multiplier
    return bits ^ (bits >> 32)


def _scaled(word: Any, capacity: Any) -> Any:
    """32 random bits as a slot, without a division."""
    factor = maths.scalar(capacity, "uint64") if isinstance(word, maths.Scalar) else capacity
    return ((word * factor) >> 32).astype("int64")
