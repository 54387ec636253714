"""The best few of a stream of items, inside a kernel, with ties broken as in TensorFlow.

Which of two equal items TensorFlow keeps, and which it puts first, follows from the heap and the introsort
of GCC's C++ library. So these move items as those do, and another heap or a stable sort would not serve.
"""

from collections.abc import Callable
from typing import Any

from ...emit import kernel, maths
from ...emit.kernel import Kernel, Local, LocalArray
from .scratch import Scratch

NOTHING = -1

# The items are in no order, or have the worst one first, or form a heap with the worst at its root.
_UNORDERED, _WORST_FIRST, _HEAP = range(3)
# Introsort leaves ranges up to this length to a last pass of insertion sort.
_SHORT = 16


class TopN:
    """Integer items, ranked by a `score` that is looked up at each comparison and so may change."""

    def __init__(self, k: Kernel, capacity: int, score: Callable[[Any], Any]) -> None:
        self.items, self._capacity, self._score = Scratch(k, [capacity + 1], "int64"), capacity, score
        self.size, self._state = Local(0), Local(_UNORDERED)

    def clear(self) -> None:
        self.size.value, self._state.value = 0, _UNORDERED

    def append(self, item: Any) -> None:
        """Add an item for which there is room."""
        self.items[self.size.value] = item
        self.size.value += 1

    def push(self, item: Any, limit: int) -> Any:
        """Add an item, and past `limit` drop the worst. Returns what was dropped, or NOTHING."""
        dropped = Local(NOTHING)
        with kernel.when(self.size.value < limit):
            self.append(item)
        with kernel.otherwise():
            dropped.value = item
            was_heap = self._state.value == _HEAP
            with kernel.when(~was_heap):
                self.items[limit], self._state.value = item, _HEAP
                self._make_heap(0, limit + 1)
            with kernel.when(~was_heap | self._beats(item, self.items[0])):
                dropped.value = self.items[0]
                self._pop_heap(0, maths.where(was_heap, limit, limit + 1))
                with kernel.when(was_heap):
                    self._sift_up(0, item, limit - 1, 0)
        return dropped.value

    def worst(self) -> Any:
        """The item with the lowest score. There must be no room left."""
        with kernel.when(self._state.value == _UNORDERED):
            slot = kernel.fold(
                [self.size.value], 0, lambda low, i: maths.where(self._slot_beats(low, i), i, low)
            )
            self._swap(0, slot)
            self._state.value = _WORST_FIRST
        return self.items[0]

    def narrow(self, limit: int) -> None:
        """Keep only the best `limit`. A push writes no slot that is still to be read."""
        count = self.size.value
        self.clear()
        with kernel.loop(count) as i:
            self.push(self.items[i], limit)

    def sort(self) -> None:
        """Put the best first. Nothing may be added afterwards, until `clear`."""
        size = self.size.value
        with kernel.when(self._state.value == _HEAP):
            self._sort_heap(0, size)
        with kernel.otherwise():
            if self._capacity > _SHORT:
                self._partition_long_ranges(size)
            self._insertion_sort(size)

    def _beats(self, item: Any, other: Any) -> Any:
        return self._score(item) > self._score(other)

    def _slot_beats(self, slot: Any, other: Any) -> Any:
        return self._beats(self.items[slot], self.items[other])

    def _swap(self, i: Any, j: Any) -> None:
        self.items[i], self.items[j] = self.items[j], self.items[i]

    # A heap of `size` items from the slot `base` on. Its positions count from there.

    def _make_heap(self, base: Any, size: Any) -> None:
        with kernel.loop(size // 2) as i:
            top = size // 2 - 1 - i
            self._sift_down(base, self.items[base + top], top, size)

    def _pop_heap(self, base: Any, size: Any) -> None:
        """Move the root to the last slot, which leaves the heap."""
        item = self.items[base + size - 1]
        self.items[base + size - 1] = self.items[base]
        self._sift_down(base, item, 0, size - 1)

    def _sort_heap(self, base: Any, size: Any) -> None:
        with kernel.loop(size - 1) as i:
            self._pop_heap(base, size - i)

    def _sift_down(self, base: Any, item: Any, top: Any, size: Any) -> None:
        """Bottom-up: the hole at `top` sinks to a leaf, and the item rises from there."""
        hole = Local(top, "int64")
        with kernel.repeat_while(lambda: 2 * hole.value + 1 < size):
            left = 2 * hole.value + 1
            right = maths.minimum(left + 1, size - 1)
            child = maths.where(self._slot_beats(base + right, base + left), left, right)
            self.items[base + hole.value], hole.value = self.items[base + child], child
        self._sift_up(base, item, hole.value, top)

    def _sift_up(self, base: Any, item: Any, start: Any, top: Any) -> None:
        hole = Local(start, "int64")

        def parent() -> Any:
            return maths.maximum(hole.value - 1, 0) >> 1

        with kernel.repeat_while(lambda: (hole.value > top) & self._beats(self.items[base + parent()], item)):
            self.items[base + hole.value], hole.value = self.items[base + parent()], parent()
        self.items[base + hole.value] = item

    # Introsort

    def _partition_long_ranges(self, size: Any) -> None:
        """Quicksort down to short ranges. One that is still long at twice the usual depth is heapsorted."""
        bits = self._capacity.bit_length()
        starts, ends, depths = (LocalArray(2 * bits + 1, "int64") for _ in range(3))
        log2 = kernel.sum_over([bits], "int64", lambda bit: (size >> (bit + 1) > 0).astype("int64"))
        starts[0], ends[0], depths[0] = 0, size, 2 * log2
        pending = Local(1)
        with kernel.repeat_while(lambda: pending.value > 0):
            top = pending.value - 1
            start, end, depth = starts[top], ends[top], depths[top]
            pending.value = top
            with kernel.when(end - start > _SHORT):
                with kernel.when(depth > 0):
                    cut = self._partition(start, end)
                    ends[top], depths[top] = cut, depth - 1
                    starts[top + 1], ends[top + 1], depths[top + 1] = cut, end, depth - 1
                    pending.value = top + 2
                with kernel.otherwise():
                    self._make_heap(start, end - start)
                    self._sort_heap(start, end - start)

    def _partition(self, start: Any, end: Any) -> Any:
        """Hoare's, about the median of three, which goes first. Returns where the worse part starts."""
        self._swap(start, self._median(start + 1, start + (end - start) // 2, end - 1))
        low, high = Local(start), Local(end)
        with kernel.repeat_while(lambda: low.value < high.value):
            low.value, high.value = low.value + 1, high.value - 1
            with kernel.repeat_while(lambda: (low.value < end - 1) & self._slot_beats(low.value, start)):
                low.value += 1
            with kernel.repeat_while(lambda: self._slot_beats(start, high.value)):
                high.value -= 1
            with kernel.when(low.value < high.value):
                self._swap(low.value, high.value)
        return low.value

    def _median(self, i: Any, j: Any, k: Any) -> Any:
        i_j, j_k, i_k = self._slot_beats(i, j), self._slot_beats(j, k), self._slot_beats(i, k)
        return maths.where(
            i_j, maths.where(j_k, j, maths.where(i_k, k, i)), maths.where(i_k, i, maths.where(j_k, k, j))
        )

    def _insertion_sort(self, size: Any) -> None:
        with kernel.loop(size) as i:
            item, hole = self.items[i], Local(i)

            def previous() -> Any:
                return self.items[maths.maximum(hole.value - 1, 0)]

            with kernel.repeat_while(lambda: (hole.value > 0) & self._beats(item, previous())):
                self.items[hole.value] = previous()
                hole.value -= 1
            self.items[hole.value] = item
