"""Stable sorting and binary search. NaN sorts as greater than every number."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from . import dims, dtypes, indexing, kernel, maths
from .builder import Builder
from .dims import Dim
from .kernel import Local
from .scan import scan
from .values import Tensor

# Up to this many of the first in order are found sooner by insertion than by sorting everything.
_FEW = 64

# Inside a kernel: whether, in this row, the item at one position must come before that at another.
Precedes = Callable[[Any, Any, Any], Any]


def argsort(b: Builder, x: Tensor, *, descending: bool = False, count: Dim | None = None) -> Tensor:
    """The int64 positions that put the last axis in order, equal elements staying in theirs.

    With `count`, which must not exceed the length, only the first so many.

    A full sort's kernel is described as `{"op": "sort", "descending": descending}`. Its one input is
    [rows, n], never of halves; its outputs are the positions [rows, n] and scratch space [rows, 2, n].
    """
    *batch, length = x.shape
    count = length if count is None else b.size(count)
    if 0 in (*x.shape, count):
        return b.full([*batch, count], 0, "int64")
    keys = b.reshape(b.widen(x), [dims.product(batch), length])

    def precedes(row: Any, i: Any, j: Any) -> Any:
        return less(keys[row, j], keys[row, i]) if descending else less(keys[row, i], keys[row, j])

    if count != length and dims.proves(count <= _FEW):
        order = _first_few(b, keys, count, precedes)
    else:
        order = _merge_sort(b, keys, keys.shape, precedes, {"op": "sort", "descending": descending})
        order = b.slice_axis(order, 1, 0, count)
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

    return b.reshape(_merge_sort(b, x, [1, height], precedes), [height])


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


def _merge_sort(
    b: Builder,
    keys: Tensor,
    shape: Sequence[Dim],
    precedes: Precedes,
    description: Mapping[str, Any] | None = None,
) -> Tensor:
    """Bottom-up: each pass merges runs from one side of the scratch space into the other."""
    rows, length = shape
    if 0 in shape:
        return b.full(shape, 0, "int64")
    with b.kernel("sort", [rows], description) as k:
        if 0 not in keys.shape:
            k.take(keys)
        (row,) = k.index
        order, runs = k.output(shape, "int64"), k.output([rows, 2, length], "int64")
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
                merge(
                    source,
                    start,
                    maths.minimum(start + size, length),
                    maths.minimum(start + 2 * size, length),
                )
            side.value, run.value = 1 - source, 2 * size
        with kernel.loop(length) as i:
            order[row, i] = runs[row, side.value, i]
    return order.tensor


def _first_few(b: Builder, keys: Tensor, count: Dim, precedes: Precedes) -> Tensor:
    """Keep the best so far in order. Most elements lose to the last of them at once."""
    rows, length = keys.shape
    with b.kernel("first_few", [rows]) as k:
        (row,) = k.index
        best = k.output([rows, count], "int64")
        with kernel.loop(count) as i:
            best[row, i] = 0
        with kernel.when(count > 0), kernel.loop(length) as i:
            slot = Local(maths.minimum(i, count))

            def moves_up() -> Any:
                return (slot.value > 0) & precedes(row, i, best[row, maths.maximum(slot.value - 1, 0)])

            with kernel.repeat_while(moves_up):
                with kernel.when(slot.value < count):
                    best[row, slot.value] = best[row, slot.value - 1]
                slot.value -= 1
            with kernel.when(slot.value < count):
                best[row, slot.value] = i
    return best.tensor


def greatest_as_heap(b: Builder, x: Tensor, count: Dim) -> Tensor:
    """The positions of the `count` greatest along the last axis, in the order of TensorFlow's heap.

    That is what its TopK gives when not `sorted`. `count` must be less than the length.
    """
    *batch, length = x.shape
    with b.kernel("top_heap", batch) as k:
        heap = k.output([*batch, count + 1], "int64")

        def at(slot: Any) -> Any:
            return heap[[*k.index, slot]]

        def is_worse(i: Any, j: Any) -> Any:
            p, q = x[[*k.index, i]], x[[*k.index, j]]
            return less(p, q) | (~less(q, p) & (i > j))

        def sink(item: Any, start: Any, size: Any) -> None:
            slot, end = Local(start, "int64"), Local(size, "int64")
            with kernel.repeat_while(lambda: 2 * slot.value + 1 < end.value):
                left = 2 * slot.value + 1
                right = maths.minimum(left + 1, end.value - 1)
                child = maths.where(is_worse(at(right), at(left)), right, left)
                with kernel.when(is_worse(at(child), item)):
                    heap[[*k.index, slot.value]] = at(child)
                    slot.value = child
                with kernel.otherwise():
                    end.value = 0
            heap[[*k.index, slot.value]] = item

        def append(item: Any) -> None:
            slot = Local(count - 1, "int64")

            def parent() -> Any:
                return maths.maximum(slot.value - 1, 0) >> 1

            with kernel.repeat_while(lambda: (slot.value > 0) & is_worse(item, at(parent()))):
                heap[[*k.index, slot.value]] = at(parent())
                slot.value = parent()
            heap[[*k.index, slot.value]] = item

        with kernel.loop(count + 1) as i:
            heap[[*k.index, i]] = i
        with kernel.loop(count + 1) as i:
            sink(at(count - i), count - i, count + 1)
        sink(at(count), 0, count)
        with kernel.loop(length - count - 1) as i, kernel.when(is_worse(at(0), count + 1 + i) & (count > 0)):
            sink(at(count - 1), 0, count - 1)
            append(count + 1 + i)
    return b.slice_axis(heap.tensor, len(batch), 0, count)
