"""Hash tables of numbers: one that is built while converting, and one that a kernel fills."""

import itertools
from typing import Any

import numpy as np

from ...emit import Builder, Tensor, kernel, maths
from ...emit.kernel import Local
from ...symbolic import dtypes

# Odd, so that no two keys have one hash, and below 2**63, as TVM's literals are.
_MULTIPLIERS = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D)
# Slots for each key. Cuckoo hashing needs more than two.
_CUCKOO_SLOTS = 2.25
_MOST_EVICTIONS = 1000
_PROBING_SLOTS = 4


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


def number_distinct(b: Builder, x: Tensor, dtype: str) -> tuple[Tensor, Tensor]:
    """Where each distinct value of a real vector first occurs, and for each element which of those it is.

    NaN equals nothing. The table is probed linearly, and holds positions in `x`.
    """
    b.require(x.size < 2**31, "the input has too many elements")
    capacity = _PROBING_SLOTS * x.size + 1
    # In a pass of its own, which is vectorised, and leaves the probes little to wait for.
    homes = b.map(lambda value: _scaled(_mix(_bits(value)) >> 32, capacity), x, dtype="int64", name="hash")
    with b.kernel("number_distinct") as k:
        firsts, numbers = k.output(x.shape, "int64"), k.output(x.shape, dtype)
        count, table, found = k.output([1], "int64"), k.output([capacity], "int32"), Local(0)
        with kernel.loop(capacity) as i:
            table[i] = -1
        with kernel.loop(x.size) as i:
            slot = Local(homes[i])

            def holds_another() -> Any:
                holder = table[slot.value]
                return (holder >= 0) & (x[maths.maximum(holder, 0)] != x[i])

            with kernel.repeat_while(holds_another):
                slot.value = maths.where(slot.value + 1 < capacity, slot.value + 1, 0)
            holder = table[slot.value]
            with kernel.when(holder >= 0):
                numbers[i] = numbers[holder]
            with kernel.otherwise():
                table[slot.value] = maths.where(maths.is_nan(x[i]), -1, i)  # or NaNs would make one long run
                firsts[found.value], numbers[i] = i, found.value
                found.value += 1
        count[0] = found.value
    return b.slice(firsts.tensor, [0], b.sizes(count.tensor)), numbers.tensor


def _bits(value: Any) -> Any:
    """The same for equal values, so for both zeros."""
    if value.is_float:
        value = maths.where(value == 0, 0, maths.reinterpret(value, f"int{dtypes.bits(value.dtype)}"))
    return value.astype("uint64")


def _mix(bits: Any) -> Any:
    for multiplier in _MULTIPLIERS:
        bits = (bits ^ (bits >> 32)) * multiplier
    return bits ^ (bits >> 32)


def _scaled(word: Any, capacity: Any) -> Any:
    """32 random bits as a slot, without a division."""
    factor = maths.scalar(capacity, "uint64") if isinstance(word, maths.Scalar) else capacity
    return ((word * factor) >> 32).astype("int64")
