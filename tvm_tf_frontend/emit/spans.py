"""Tensors whose elements differ in length: strings, and the variants that hold a ragged tensor's rows.

Each element is a span of a heap, as in runtime/strings.py. Whatever only moves elements moves the spans, with
the code that serves for int64, and leaves the heap alone.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, wraps
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np
from tvm import relax

from ..errors import UnsupportedError
from ..runtime import strings
from ..runtime.strings import HEAP_LIMIT, LENGTH_MASK, SPAN_BITS, TOO_LONG
from . import dims, kernel
from .dims import Dim, Symbol
from .rows import Rows, Sink, collect
from .text import Text, span
from .values import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Spans(Tensor):
    spans: Tensor
    # For strings, a vector of uint8. For a ragged tensor's rows, its values or the rows of its next level.
    heap: Tensor
    # Whether the heap holds just the elements, in order, and is packed itself.
    is_packed: bool = False

    @cached_property
    def constant(self) -> np.ndarray | None:
        if self.dtype != "string" or self.spans.constant is None or self.heap.constant is None:
            return None
        return strings.unpack(self.spans.constant, self.heap.constant)

    def sources(self) -> Iterator[Symbol | relax.Var]:
        yield from (*self.spans.sources(), *self.heap.sources())

    def __getitem__(self, indices: Any) -> Text:
        return Text.of(self.heap, self.spans[indices])

    def get(self, indices: Sequence[Any], default: Any) -> Text:
        return Text.of(self.heap, self.spans.get(indices, default))

    def at(self, spans: Tensor, *, is_packed: bool = False) -> "Spans":
        """Other elements of the same heap."""
        return replace(self, shape=spans.shape, spans=spans, is_packed=is_packed)


def over(heap: Tensor, spans: Tensor, dtype: str = "string", *, is_packed: bool = False) -> Spans:
    return Spans(dtype, spans.shape, spans=spans, heap=heap, is_packed=is_packed)


def constant(b: Any, array: np.ndarray) -> Spans:
    try:
        spans, heap = strings.pack(array)
    except OverflowError as error:
        raise UnsupportedError(str(error)) from None
    return over(b.constant(heap), b.constant(spans), is_packed=True)


def empty(b: Any, spans: Tensor) -> Spans:
    """Empty strings, for spans that are all 0."""
    return over(b.constant([], "uint8"), spans, is_packed=True)


def lengths(b: Any, x: Spans) -> Tensor:
    return b.map(lambda span: span & LENGTH_MASK, x.spans, name="lengths")


def split(b: Any, heap: Tensor, splits: Tensor, dtype: str = "string") -> Spans:
    """The vector of the parts of a heap that lie between int64 splits, which cover it."""
    b.require(heap.shape[0] < HEAP_LIMIT, TOO_LONG if dtype == "string" else "there are too many values")
    spans = b.compute(
        [splits.size - 1], "int64", lambda i: span(splits[i], splits[i + 1] - splits[i]), name="spans"
    )
    return over(heap, spans, dtype, is_packed=not isinstance(heap, Spans) or heap.is_packed)


def with_lengths(b: Any, heap: Tensor, sizes: Tensor, dtype: str) -> Spans:
    """Elements that follow each other in the heap, and cover it."""
    rows = Rows.of(b, b.reshape(sizes, [sizes.size]))
    return b.reshape(split(b, heap, rows.splits, dtype), sizes.shape)


def build(b: Any, shape: Sequence[Dim], write: Callable[[Any, Sink], None]) -> Spans:
    """The strings that `write(i, sink)` writes, where `i` counts them in row-major order."""
    rows = collect(b, b.size(dims.product(shape)), ["uint8"], write)
    return b.reshape(split(b, rows.columns[0], rows.splits), shape)


def transform(b: Any, x: Tensor, write: Callable[[Any, Sink], None]) -> Spans:
    """For each element, the string that `write(element, sink)` writes."""
    flat = b.reshape(x, [x.size])
    return build(b, x.shape, lambda i, sink: write(flat[i], sink))


def pack(b: Any, x: Tensor) -> Any:
    if not isinstance(x, Spans) or x.is_packed:
        return x
    flat = b.reshape(x, [x.size])
    rows = Rows.of(b, lengths(b, flat))
    heap = pack(b, _copy(b, x.heap, flat.spans, rows))
    return b.reshape(split(b, heap, rows.splits, x.dtype), x.shape)


def on_one_heap(b: Any, operands: Sequence[Spans]) -> list[Spans]:
    """The same tensors. Joined heaps leave out what no element uses, or a loop would pile it up."""
    first = next((x for x in operands if x.heap.shape[0] != 0), operands[0])
    if all(x.heap is first.heap or (x.heap.shape[0] == 0 and x.dtype == "string") for x in operands):
        return [x if x.heap is first.heap else first.at(x.spans) for x in operands]
    packed = [pack(b, x) for x in operands]
    heap = b.concat([x.heap for x in packed], 0)
    b.require(heap.shape[0] < HEAP_LIMIT, TOO_LONG)
    starts = accumulate((x.heap.shape[0] for x in packed), initial=0)
    return [
        over(heap, _shifted(b, x.spans, start), x.dtype) for x, start in zip(packed, starts, strict=False)
    ]


def moves(function: Function) -> Function:
    """Let `function(b, ...)` take Spans, also in lists. Its result has only their elements, or zeros."""

    @wraps(function)
    def on_spans(b: Any, *arguments: Any, **keywords: Any) -> Any:
        groups = [x if isinstance(x, list | tuple) else (x,) for x in arguments]
        given = [x for group in groups for x in group if isinstance(x, Spans)]
        if not given:
            return function(b, *arguments, **keywords)
        shared = dict(zip(given, on_one_heap(b, given), strict=True))

        def plain(x: Any) -> Any:
            if isinstance(x, list | tuple):
                return [*map(plain, x)]
            return shared[x].spans if isinstance(x, Spans) else x

        like, result = shared[given[0]], function(b, *map(plain, arguments), **keywords)
        return like if result is like.spans else like.at(result)

    return on_spans  # type: ignore[return-value]


def keeps_order(function: Function) -> Function:
    """As `moves`, for `function(b, x, ...)` that only gives `x` another shape."""

    @wraps(function)
    def on_spans(b: Any, x: Tensor, *arguments: Any, **keywords: Any) -> Any:
        if not isinstance(x, Spans):
            return function(b, x, *arguments, **keywords)
        spans = function(b, x.spans, *arguments, **keywords)
        return x if spans is x.spans else x.at(spans, is_packed=x.is_packed)

    return on_spans  # type: ignore[return-value]


def _copy(b: Any, heap: Tensor, spans: Tensor, rows: Rows) -> Tensor:
    if isinstance(heap, Spans):
        return heap.at(_copy(b, heap.spans, spans, rows))
    with b.kernel("pack", spans.shape) as k:
        out = k.output([rows.total, *heap.shape[1:]], heap.dtype)
        source, start = Text.of(heap, spans[k.index]), kernel.kept(rows.splits[k.index])
        with kernel.loops([source.length, *heap.shape[1:]]) as (row, *inner):
            out[start + row, *inner] = heap[source.start + row, *inner]
    return out.tensor


def _shifted(b: Any, spans: Tensor, start: Any) -> Tensor:
    if start == 0:
        return spans
    # As a tensor, since the builder would take this product for a size that overflows.
    return b.map(lambda old, by: old + (by << SPAN_BITS), spans, b.constant(start, "int64"), name="shift")
