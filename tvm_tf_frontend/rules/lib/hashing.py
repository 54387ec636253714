"""Hash tables: a cuckoo table of integers, and linear probing for any keys, which a kernel can fill."""

import itertools
import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from ...emit import Builder, Tensor, kernel, maths
from ...emit.kernel import Local
from ...emit.spans import Spans
from ...emit.text import Text
from ...symbolic import dtypes
from ...tf.text import murmur_hashes
from . import fingerprints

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


def probing_table(keys: np.ndarray) -> np.ndarray:
    """The slots for these distinct keys, which are elements or rows. Each holds a position, or -1."""
    capacity = _PROBING_SLOTS * len(keys) + 1
    bits = (murmur_hashes(keys) if keys.dtype == object else keys).astype("uint64")
    homes = _home(bits.T if keys.ndim > 1 else [bits], capacity)
    order, steps = np.argsort(homes, kind="stable"), np.arange(len(keys))
    # In order of their homes, each key takes its own or else the slot after the one before.
    slots = steps + np.maximum.accumulate(homes[order] - steps)
    table, fits = np.full(capacity, -1, np.int32), slots < capacity
    table[slots[fits]] = order[fits]
    table[np.flatnonzero(table < 0)[: (~fits).sum()]] = order[~fits]
    return table


def key_at(keys: Tensor, position: Any) -> list[Any]:
    """Inside a kernel: the parts of a key, which is an element of a vector or a row of a matrix."""
    inner: Any = keys.shape[1:]
    return [keys[position, *at] for at in np.ndindex(*inner)]


def probe(keys: Tensor, table: Any, query: Sequence[Any]) -> Any:
    """Inside a kernel: the position of a key, or -1. A damaged table is safe."""
    return _search(keys, table, query, _home([*map(_bits, query)], table.shape[0]))[1]


def probe_all(b: Builder, keys: Tensor, table: Tensor, queries: Tensor) -> Tensor:
    """The position of each query among the keys, or -1."""
    homes = _homes(b, queries, table.size)

    def search(i: Any) -> Any:
        return _search(keys, table, key_at(queries, i), homes[i])[1]

    if not isinstance(keys, Spans) or keys.rank > 1:
        return b.compute(homes.shape, "int64", search, name="probe")
    # Most keys are at home. Fetched in passes without branches, their misses of the cache overlap.
    holders = b.map(lambda at: maths.where(table[at] < keys.size, table[at], -1), homes, dtype="int64")
    held = keys.at(b.map(lambda holder: keys.spans.get([holder], 0), holders))

    def position(i: Any) -> Any:
        found = Local(holders[i])
        with kernel.when((found.value >= 0) & (held[i] != queries[i])):
            found.value = search(i)
        return found.value

    return b.compute(homes.shape, "int64", position, name="probe")


def number_distinct(b: Builder, x: Tensor, dtype: str) -> tuple[Tensor, Tensor]:
    """Where each distinct key first occurs, and for each key which of those it is. NaN equals nothing."""
    return index_distinct(b, x, dtype)[:2]


def index_distinct(b: Builder, x: Tensor, dtype: str) -> tuple[Tensor, Tensor, Tensor]:
    """As `number_distinct`, and the table of those first positions."""
    length = x.shape[0]
    b.require(length < 2**32 // _PROBING_SLOTS, "the input has too many elements")
    capacity = _PROBING_SLOTS * length + 1
    homes = _homes(b, x, capacity)
    with b.kernel("number_distinct") as k:
        firsts, numbers = k.output([length], "int64"), k.output([length], dtype)
        count, table, found = k.output([1], "int64"), k.output([capacity], "int32"), Local(0)
        with kernel.loop(capacity) as i:
            table[i] = -1
        with kernel.loop(length) as i:
            key = key_at(x, i)
            slot, holder = _search(x, table, key, homes[i])
            with kernel.when(holder >= 0):
                numbers[i] = numbers[holder]
            with kernel.otherwise():
                is_nan = maths.is_nan(key[0]) if x.dtype in dtypes.FLOATS else False
                table[slot] = maths.where(is_nan, -1, i)  # or NaNs would make one long run
                firsts[found.value], numbers[i] = i, found.value
                found.value += 1
        count[0] = found.value
    return b.slice(firsts.tensor, [0], b.sizes(count.tensor)), numbers.tensor, table.tensor


def _search(keys: Tensor, table: Any, query: Sequence[Any], home: Any) -> tuple[Any, Any]:
    """Linear probing: the slot that holds the key or is free for it, and what that holds."""
    (capacity,), slot, found = table.shape, Local(home), Local(-1)
    left = Local(capacity, "int64")
    with kernel.repeat_while(lambda: left.value > 0):
        holder = kernel.kept(table[slot.value].astype("int64"))
        is_held = (holder >= 0) & (holder < keys.shape[0])
        with kernel.when(is_held):
            is_same = reduce(operator.and_, map(operator.eq, key_at(keys, holder), query))
            found.value = maths.where(is_same, holder, -1)
        with kernel.when(is_held & (found.value < 0)):
            slot.value, left.value = maths.where(slot.value + 1 < capacity, slot.value + 1, 0), left.value - 1
        with kernel.otherwise():
            left.value = 0
    return slot.value, found.value


def _homes(b: Builder, keys: Tensor, capacity: Any) -> Tensor:
    """In a pass of its own, which is vectorised for numbers, and leaves the probes little to wait for."""
    return b.compute(
        keys.shape[:1], "int64", lambda i: _home([*map(_bits, key_at(keys, i))], capacity), name="hash"
    )


def _home(parts: Any, capacity: Any) -> Any:
    """A key's first slot, from the bits of its parts."""
    mixed = reduce(lambda earlier, bits: _mix(earlier ^ bits), parts[1:], _mix(parts[0]))
    return _scaled(mixed >> 32, capacity)


def _bits(value: Any) -> Any:
    """The same for equal values, so for both zeros."""
    if isinstance(value, Text):
        return kernel.kept(fingerprints.murmur(value) & 0xFFFFFFFF)
    if value.is_float:
        value = maths.where(value == 0, 0, maths.reinterpret(value, f"int{dtypes.bits(value.dtype)}"))
    return value.astype("uint64")


def _mix(bits: Any) -> Any:
    if isinstance(bits, maths.Scalar):
        kernel.wrap_words()
    for multiplier in _MULTIPLIERS:
        bits = (bits ^ (bits >> 32)) * multiplier
    return bits ^ (bits >> 32)


def _scaled(word: Any, capacity: Any) -> Any:
    """32 random bits as a slot, without a division."""
    factor = maths.scalar(capacity, "uint64") if isinstance(word, maths.Scalar) else capacity
    return ((word * factor) >> 32).astype("int64")
