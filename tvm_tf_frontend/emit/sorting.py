"""Stable sorting and binary search. NaN sorts as greater than every number."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .. import dialect
from ..symbolic import dtypes
from . import dims, indexing, kernel, maths, radix
from .builder import Builder
from .dims import Dim
from .kernel import Local, Output
from .scan import scan
from .values import Tensor

# Inside a kernel: whether, in this row, the item at one position must come before that at another.
Precedes = Callable[[Any, Any, Any], Any]


def argsort(
    b: Builder, x: Tensor, *, descending: bool = False, count: Dim | None = None, ordered: bool = True
) -> Tensor:
    """The int64 positions that put the last axis in order, equal elements staying in theirs.

    With `count`, which must not exceed the length, only the first so many. Unless `ordered`, those
    come in the order of TensorFlow's TopK without `sorted`.
    """
    *batch, length = x.shape
    count = length if count is None else b.size(count)
    if 0 in (*x.shape, count):
        return b.full([*batch, count], 0, "int64")
    keys = b.reshape(b.widen(x), [dims.product(batch), length])

    def precedes(row: Any, i: Any, j: Any) -> Any:
        return less(keys[row, j], keys[row, i]) if descending else less(keys[row, i], keys[row, j])

    if count != length:
        order = _select(b, keys, count, precedes, ordered=ordered)
    else:
        order = _sort(b, keys, keys.shape, precedes, dialect.Sort(descending))
    return b.reshape(order, [*batch, count])


def argsort_rows(b: Builder, x: Tensor) -> Tensor:
    """The int64 positions that put the rows of a matrix in lexicographic order, stably."""
    height, width = x.shape
    if width == 1 and x.dtype not in dtypes.COMPLEX:
        return argsort(b, b.reshape(x, [height]))

    def precedes(_: Any, i: Any, j: Any) -> Any:
        column, verdict = Local(0), Local(0)
        with kernel.repeat_while(lambda: (column.value < width) & (verdict.value == 0)):
            p, q = x[i, column.value], x[j, column.value]
            verdict.value = less(p, q).astype("int64") - less(q, p).astype("int64")
            column.value += 1
        return verdict.value > 0

    return b.reshape(_sort(b, x, [1, height], precedes), [height])


def argsort_strings(b: Builder, x: Any) -> Tensor:
    """The int64 positions that put a vector of strings in the order of their bytes."""
    return b.reshape(_sort(b, x.spans, [1, x.size], lambda _, i, j: x[i] < x[j]), x.shape)


def first_occurrences(b: Builder, x: Tensor) -> Tensor:
    """For each row of a matrix, the position of the first row that equals it. NaN equals nothing."""
    height, width = x.shape
    order = argsort_rows(b, x)

    def start_of_run(i: Any) -> Any:
        this, previous = order[i], order[maths.maximum(i - 1, 0)]
        changes = kernel.sum_over([width], "int64", lambda j: (x[this, j] != x[previous, j]).astype("int64"))
        return maths.where(changes > 0, i, 0)

    starts = scan(b, "max", b.compute([height], "int64", start_of_run, name="run_starts"), 0)
    return indexing.scatter(b, "update", order, order, indexing.take(b, order, starts))


def less(p: Any, q: Any) -> Any:
    """Inside a kernel: a total order, which complex numbers follow by their real parts first."""
    if isinstance(p, maths.Complex):
        return less(p.real, q.real) | (~less(q.real, p.real) & less(p.imag, q.imag))
    return (p < q) | (maths.is_nan(q) & ~maths.is_nan(p)) if p.is_float else p < q


def partition_point(length: Any, is_before: Callable[[Any], Any]) -> Any:
    """Inside a kernel: the first position in [0, length] that is not `is_before`, by bisection."""
    low, remaining = Local(0), Local(length, "int64")
    with kernel.repeat_while(lambda: remaining.value > 0):
        half = remaining.value >> 1
        middle = low.value + half
        before = Local(is_before(middle), "int32").value > 0
        low.value = maths.where(before, middle + 1, low.value)
        remaining.value = maths.where(before, remaining.value - half - 1, half)
    return low.value


def _sort(
    b: Builder, keys: Tensor, shape: Sequence[Dim], precedes: Precedes, composite: dialect.Sort | None = None
) -> Tensor:
    """With a composite the keys are one number each, so that they may be sorted by their digits."""
    rows, length = shape
    if 0 in shape:
        return b.full(shape, 0, "int64")
    with b.kernel("sort", [rows], composite) as k:
        if 0 not in keys.shape:
            k.take(keys)
        (row,) = k.index
        order, scratch = k.output(shape, "int64"), k.output([rows, 2, length], "int64")
        by_digits = radix.suits(keys.dtype, length) if composite else False
        if composite and not dims.proves(dims.negate(by_digits)):
            with kernel.when(by_digits):
                radix.sort(keys, row, order, scratch, descending=composite.descending)
        if not dims.proves(by_digits):
            with kernel.when(dims.negate(by_digits)):
                _merge_sort(row, order, scratch, precedes)
    return order.tensor


def _merge_sort(row: Any, order: Output, runs: Output, precedes: Precedes) -> None:
    """Bottom-up: each pass merges runs from one side of the scratch space into the other."""
    length = order.shape[1]
    with kernel.loop(length) as i:
        runs[row, 0, i] = i

    def merge(source: Any, start: Any, middle: Any, end: Any) -> None:
        left, right = Local(start), Local(middle)
        with kernel.loop(end - start) as i:
            p, q = left.value, right.value
            first, second = runs[row, source, p], runs[row, source, maths.minimum(q, end - 1)]
            overtakes = Local((p >= middle) | ((q < end) & precedes(row, second, first)), "int64").value
            runs[row, 1 - source, start + i] = maths.where(overtakes > 0, second, first)
            left.value, right.value = p + 1 - overtakes, q + overtakes

    side, run = Local(0), Local(1)
    with kernel.repeat_while(lambda: run.value < length):
        source, size = side.value, run.value
        with kernel.loop((length + 2 * size - 1) // (2 * size)) as pair:
            start = pair * 2 * size
            merge(source, start, maths.minimum(start + size, length), maths.minimum(start + 2 * size, length))
        side.value, run.value = 1 - source, 2 * size
    with kernel.loop(length) as i:
        order[row, i] = runs[row, side.value, i]


def _select(b: Builder, keys: Tensor, count: Dim, precedes: Precedes, *, ordered: bool) -> Tensor:
    """The first `count` in O(n log count), step for step as TensorFlow's TopK finds them."""
    rows, length = keys.shape
    with b.kernel("select", [rows]) as k:
        heap = _Heap(k.output([rows, count + 1], "int64"), k.index[0], precedes)
        seen = maths.minimum(count + 1, length)
        with kernel.loop(seen) as i:
            heap[i] = i
        with kernel.loop(seen) as i:
            heap.sink(heap[seen - 1 - i], seen - 1 - i, seen)
        with kernel.when(count < length):
            heap.pop(count + 1)
        others = maths.where(count > 0, length - seen, 0)
        with kernel.loop(others) as i, kernel.when(precedes(heap.row, seen + i, heap[0])):
            heap.pop(count)
            heap.push(seen + i, count - 1)
        with kernel.when(ordered or dims.equal(count, length)), kernel.loop(count) as i:
            last = heap[0]
            heap.pop(count - i)
            heap[count - i - 1] = last
    return b.slice_axis(heap.slots.tensor, 1, 0, count)


@dataclass
class _Heap:
    """Inside a kernel: a binary heap of positions, whose root is the last of them in order."""

    slots: Output
    row: Any
    precedes: Precedes

    def __getitem__(self, slot: Any) -> Any:
        return self.slots[self.row, slot]

    def __setitem__(self, slot: Any, item: Any) -> None:
        self.slots[self.row, slot] = item

    def follows(self, i: Any, j: Any) -> Any:
        return self.precedes(self.row, j, i) | (~self.precedes(self.row, i, j) & (i > j))

    def pop(self, size: Any) -> None:
        self.sink(self[size - 1], 0, size - 1)

    def push(self, item: Any, size: Any) -> None:
        slot = Local(size, "int64")

        def parent() -> Any:
            return maths.maximum(slot.value - 1, 0) >> 1

        with kernel.repeat_while(lambda: (slot.value > 0) & self.follows(item, self[parent()])):
            self[slot.value] = self[parent()]
            slot.value = parent()
        self[slot.value] = item

    def sink(self, item: Any, start: Any, size: Any) -> None:
        """Put `item` in the slot `start`, or as far below it as it belongs."""
        slot, end = Local(start, "int64"), Local(size, "int64")
        with kernel.repeat_while(lambda: 2 * slot.value + 1 < end.value):
            left = 2 * slot.value + 1
            right = maths.minimum(left + 1, end.value - 1)
            child = maths.where(self.follows(self[right], self[left]), right, left)
            with kernel.when(self.follows(self[child], item)):
                self[slot.value] = self[child]
                slot.value = child
            with kernel.otherwise():
                end.value = 0
        self[slot.value] = item
