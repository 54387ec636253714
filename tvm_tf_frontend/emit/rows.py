"""Kernels that make rows of any length. Such a kernel runs twice: to measure the rows, and to write them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from . import kernel, maths
from .dims import Dim
from .faults import Faults
from .kernel import Local, Output
from .text import Text
from .values import Tensor

# No memory holds as many, and the sum of two does not overflow.
MOST = 2**60


@dataclass(frozen=True)
class Rows:
    # Row `r` has the positions from `splits[r]` up to `splits[r + 1]`.
    splits: Tensor
    total: Dim
    widest: Dim
    # What was written to the rows: vectors of `total` elements.
    columns: tuple[Tensor, ...] = ()

    @classmethod
    def of(cls, b: Any, lengths: Tensor, faults: Faults | None = None) -> "Rows":
        """From an int64 vector. With `faults`, a negative length is the code of one, which is raised."""
        with b.kernel("row_splits") as k:
            splits, summary = k.output([lengths.size + 1], "int64"), k.output([3], "int64")
            total, widest, fault = Local(0), Local(0), Local(0)
            splits[0] = 0
            with kernel.loop(lengths.size) as i:
                total.value = maths.minimum(total.value + maths.maximum(lengths[i], 0), MOST)
                widest.value = maths.maximum(widest.value, lengths[i])
                fault.value = maths.maximum(fault.value, -lengths[i])
                splits[i + 1] = total.value
            summary[0], summary[1], summary[2] = total.value, widest.value, fault.value
        *sizes, code = b.sizes(summary.tensor)
        if faults:
            faults.report(b, code)
        return cls(splits.tensor, *sizes)


class Sink:
    """Inside a kernel: the end of a row. Without columns it only counts."""

    def __init__(self, faults: Faults, columns: Sequence[Output] = (), start: Any = 0) -> None:
        self.faults, self._columns = faults, columns
        self._start = kernel.kept(maths.scalar(start, "int64"))
        self._end = Local(self._start)

    @property
    def length(self) -> Any:
        return self._end.value - self._start

    def add(self, *values: Any) -> None:
        """One value for each column."""
        end = self._end.value
        for column, value in zip(self._columns, values, strict=False):
            column[end] = value
        self._end.value = end + 1

    def add_many(self, count: Any, value: Callable[[Any], Any]) -> None:
        """`value(0)`, `value(1)` and so on, to the only column. A negative count adds none."""
        end = self._end.value
        for column in self._columns:
            with kernel.loop(count) as i:
                column[end + i] = value(i)
        self._end.value = end + maths.maximum(count, 0)

    def write(self, text: Text | bytes) -> None:
        if isinstance(text, Text):
            self.add_many(text.length, text.byte)
        else:
            for byte in text:
                self.add(byte)


def collect(b: Any, count: Dim, dtypes: Sequence[str], produce: Callable[[Any, Sink], None]) -> Rows:
    """The rows that `produce(row, sink)` adds to. It may check its input with `sink.faults`."""
    faults = Faults()

    def measure(row: Any) -> Any:
        produce(row, sink := Sink(faults.begin()))
        return maths.where(faults.code > 0, -faults.code, sink.length)

    rows = Rows.of(b, b.compute([count], "int64", measure, name=f"measure_{b.node_op}"), faults)
    with b.kernel(b.node_op, [count]) as k:
        columns = [k.output([rows.total], dtype) for dtype in dtypes]
        produce(k.index[0], Sink(faults.begin(), columns, rows.splits[k.index]))
    return replace(rows, columns=tuple(column.tensor for column in columns))
