"""Measuring, cutting and joining strings. A part of a string shares its bytes."""

from collections.abc import Callable, Sequence
from typing import Any

from ..emit import Builder, Tensor, dims, faults, indexing, kernel, maths, sorting, spans
from ..emit.kernel import Local, kept
from ..emit.rows import Sink, collect
from ..emit.spans import Spans
from ..emit.text import Text, is_space
from ..tf.values import encode_text
from .lib import ragged, utf
from .registry import rule


@rule("StringLength", strings=True)
def length(b: Builder, x: Tensor, *, unit: str) -> Tensor:
    def characters(text: Text) -> Any:
        return kernel.sum_over(
            [text.length], "int32", lambda k: (~utf.is_trail(text.byte(k))).astype("int32")
        )

    return b.map(characters if unit == "UTF8_CHAR" else lambda text: text.length, x, dtype="int32")


@rule("StringStrip", strings=True)
def strip(b: Builder, x: Spans) -> Tensor:
    return x.at(b.map(lambda text: text.stripped().span, x, dtype="int64"))


@rule("Substr", strings=True)
def substr(b: Builder, x: Spans, starts: Tensor, counts: Tensor, *, unit: str) -> Tensor:
    b.unify_shapes(starts.shape, counts.shape, "pos and len must have the same shape")
    shape = b.broadcast_shapes(x.shape, starts.shape)
    operands = (x, starts, b.with_shape(counts, starts.shape))
    texts, firsts, sizes = (
        b.reshape(b.broadcast_to(each, shape), [dims.product(shape)]) for each in operands
    )

    def part(i: Any, checks: faults.Faults) -> Any:
        text, bounds = texts[i], _character_bounds if unit == "UTF8_CHAR" else _byte_bounds
        start, end, is_inside = bounds(text, kept(firsts[i].astype("int64")), kept(sizes[i].astype("int64")))
        checks.require(is_inside, "pos is out of range for a string")
        return maths.where(is_inside, text.part(start, end).span, 0)

    return b.reshape(x.at(faults.checked(b, texts.size, "int64", part)), shape)


def _byte_bounds(text: Text, first: Any, count: Any) -> tuple[Any, Any, Any]:
    start = maths.where(first < 0, first + text.length, first)
    end = maths.where((count < 0) | (count > text.length - start), text.length, start + count)
    return start, end, (start >= 0) & (start <= text.length)


def _character_bounds(text: Text, first: Any, count: Any) -> tuple[Any, Any, Any]:
    def move(at: Any, steps: Any, step: int) -> tuple[Any, Any]:
        """Where so many characters end, and whether there were as many."""
        position, left = Local(at, "int64"), Local(steps)
        edge = text.length if step > 0 else 0
        with kernel.repeat_while(lambda: (left.value > 0) & (position.value != edge)):
            position.value = maths.maximum(text.skip(position.value + step, utf.is_trail, step), 0)
            left.value -= 1
        return position.value, left.value == 0

    start, end, is_inside = Local(0), Local(0), Local(0)
    with kernel.when(first >= 0):
        start.value, is_inside.value = move(0, first, 1)
        end.value, _ = move(start.value, count, 1)
    with kernel.otherwise():
        beyond = maths.maximum(-first - count, 0)
        end.value, is_inside.value = move(text.length, beyond, -1)
        start.value, has_start = move(end.value, -first - beyond, -1)
        is_inside.value &= has_start
    return start.value, end.value, is_inside.value > 0


# Splitting


@rule("StringSplit", strings=True)
def split(b: Builder, x: Spans, delimiters: Tensor, *, skip_empty: bool) -> list[Tensor]:
    def tokens(text: Text, delimiters: Text, add: Callable[[Any, Any], None]) -> None:
        def is_delimiter(byte: Any) -> Any:
            return delimiters.skip(0, lambda other: other != byte) < delimiters.length

        with kernel.when(delimiters.length == 0), kernel.loop(text.length) as k:
            add(k, k + 1)
        with kernel.when((delimiters.length > 0) & (text.length > 0)):
            _between_gaps(text, is_delimiter, add, skip_empty=skip_empty)

    return _split(b, x, delimiters, tokens)


@rule("StringSplitV2", strings=True)
def split_v2(b: Builder, x: Spans, separator: Tensor, *, maxsplit: int) -> list[Tensor]:
    def at_all_spaces(text: Text, add: Callable[[Any, Any], None]) -> None:
        _between_gaps(text, is_space, add, skip_empty=True)

    def at_first_spaces(text: Text, add: Callable[[Any, Any], None]) -> None:
        start, count = Local(text.skip(0, is_space)), Local(0)
        with kernel.repeat_while(lambda: (start.value < text.length) & (count.value != maxsplit)):
            add(start.value, end := text.skip(start.value, lambda byte: ~is_space(byte)))
            start.value, count.value = text.skip(end, is_space), count.value + 1
        with kernel.when(count.value == maxsplit):
            add(start.value, text.length)

    def at_separators(text: Text, separator: Text, add: Callable[[Any, Any], None]) -> None:
        start, count, lead = Local(0), Local(0), separator[0]

        def cut(at: Any) -> None:
            may_cut = (at >= start.value) & (count.value != maxsplit)
            with kernel.when(may_cut), kernel.when(text.has(at, separator)):
                add(start.value, at)
                start.value, count.value = at + separator.length, count.value + 1

        text.find_all(lambda byte: byte == lead, cut)
        add(start.value, text.length)

    def tokens(text: Text, separator: Text, add: Callable[[Any, Any], None]) -> None:
        with kernel.when((separator.length == 0) & (maxsplit != 0)):
            (at_all_spaces if maxsplit < 0 else at_first_spaces)(text, add)
        with kernel.otherwise():
            at_separators(text, separator, add)

    return _split(b, x, separator, tokens)


def _between_gaps(
    text: Text, is_gap: Callable[[Any], Any], add: Callable[[Any, Any], None], *, skip_empty: bool
) -> None:
    start = Local(0)

    def cut(at: Any) -> None:
        with kernel.when((at > start.value) | (not skip_empty)):
            add(start.value, at)
        start.value = at + 1

    text.find_all(is_gap, cut)
    cut(text.length)


def _split(b: Builder, x: Spans, separator: Tensor, tokens: Callable[..., None]) -> list[Tensor]:
    b.require_rank(x, 1, what="the input")
    b.require_rank(separator, 0, what="the separator")

    def row(i: Any, sink: Sink) -> None:
        text = x[i]
        tokens(text, separator[()], lambda start, end: sink.add(text.part(start, end).span))

    rows = collect(b, x.size, ["int64"], row)
    return ragged.as_sparse(b, rows, x.at(rows.columns[0]))


# Joining


@rule("StringJoin", strings=True)
def join(b: Builder, parts: list[Tensor], *, separator: str) -> Tensor:
    shape = next((x.shape for x in parts if x.rank), ())
    shaped = [
        b.with_shape(x, shape, "the inputs must be scalars or have one shape") if x.rank else x for x in parts
    ]
    flat = [b.reshape(x, [x.size]) if x.rank else x for x in shaped]

    def write(i: Any, sink: Sink) -> None:
        for k, x in enumerate(flat):
            sink.write(encode_text(separator) if k else b"")
            sink.write(x[[i] * x.rank])

    return spans.build(b, shape, write)


@rule("ReduceJoin", strings=True)
def reduce_join(b: Builder, x: Tensor, axes: Tensor, *, keep_dims: bool, separator: str) -> Tensor:
    joined = b.axes(axes, x.rank)
    b.require(len(set(joined)) == len(joined), "an axis is listed twice")
    others = [axis for axis in range(x.rank) if axis not in joined]
    # The axis that is listed first varies fastest.
    sizes = [dims.product(x.shape[axis] for axis in group) for group in (others, joined)]
    rows = b.reshape(b.transpose(x, [*others, *reversed(joined)]), sizes)

    def write(i: Any, sink: Sink) -> None:
        with kernel.loop(sizes[1]) as k:
            with kernel.when(k > 0):
                sink.write(encode_text(separator))
            sink.write(rows[i, k])

    shape = [
        1 if axis in joined else size for axis, size in enumerate(x.shape) if keep_dims or axis in others
    ]
    return spans.build(b, shape, write)


@rule("UnsortedSegmentJoin", strings=True)
def segment_join(b: Builder, x: Tensor, ids: Tensor, segments: Tensor, *, separator: str) -> Tensor:
    b.require_rank(segments, 0, what="num_segments")
    b.require(ids.rank > 0, "segment_ids must have rank at least 1")
    b.unify_shapes(x.shape[: ids.rank], ids.shape, "the shape of the inputs must start with that of the ids")
    count, inner = b.size(b.integer(segments)), x.shape[ids.rank :]
    b.require_in_range(ids, count, "a segment id")
    ids, width = b.reshape(ids, [ids.size]), dims.product(inner)
    rows, order = b.reshape(x, [ids.size, width]), sorting.argsort(b, ids)
    splits = ragged.splits_from_lengths(b, indexing.count_rows(b, ids, count))

    def write(i: Any, sink: Sink) -> None:
        segment, column = map(kept, maths.unravel(i, [count, width]))
        with kernel.loop(splits[segment + 1] - splits[segment]) as k:
            with kernel.when(sink.length > 0):  # so empty strings at the start leave no separator
                sink.write(encode_text(separator))
            sink.write(rows[order[splits[segment] + k], column])

    return spans.build(b, [count, *inner], write)


@rule("StringNGrams", strings=True)
def ngrams(
    b: Builder,
    tokens: Tensor,
    splits: Tensor,
    *,
    separator: str,
    ngram_widths: Sequence[int],
    left_pad: str,
    right_pad: str,
    pad_width: int,
    preserve_short_sequences: bool,
) -> list[Tensor]:
    b.require(min(ngram_widths, default=1) > 0, "ngram_widths must be positive")
    tokens = b.reshape(tokens, [tokens.size])
    edges = ragged.checked_splits(b, b.reshape(splits, [splits.size]), tokens.size)

    def windows(row: Any, sink: Sink) -> None:
        """Each n-gram's row, its first token and its width. Padding lies outside the row."""
        count = kept(edges[row + 1] - edges[row])
        for width in ngram_widths:
            padding = width - 1 if pad_width < 0 else min(pad_width, width - 1)
            with kernel.when(tokens.size > 0), kernel.loop(count + 2 * padding - width + 1) as k:
                sink.add(row, edges[row] + k - padding, width)
        if preserve_short_sequences:
            with kernel.when((sink.length == 0) & (count > 0)):
                sink.faults.require(pad_width >= 0, "pad_width must not be negative without ngram_widths")
                sink.add(row, edges[row] - pad_width, count + 2 * pad_width)

    grams = collect(b, edges.size - 1, ["int64"] * 3, windows)
    rows, firsts, widths = grams.columns

    def write(i: Any, sink: Sink) -> None:
        start, end = kept(edges[rows[i]]), kept(edges[rows[i] + 1])
        with kernel.loop(widths[i]) as k:
            at = kept(firsts[i] + k)
            for is_due, text in ((k > 0, separator), (at < start, left_pad), (at >= end, right_pad)):
                with kernel.when(is_due):
                    sink.write(encode_text(text))
            with kernel.when((at >= start) & (at < end)):
                sink.write(tokens[at])

    return [spans.build(b, [grams.total], write), b.reshape(b.cast(grams.splits, splits.dtype), splits.shape)]
