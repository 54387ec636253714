"""Connectionist temporal classification: its loss, and decoding. Logits are [time, batch, classes]."""

from collections.abc import Callable
from typing import Any

from ..emit import Builder, Tensor, indexing, kernel, maths
from .activations import softmax
from .lib import beam_search, ctc_loss, ragged, sparse
from .registry import rule


@rule("CTCGreedyDecoder")
def greedy_decoder(
    b: Builder, logits: Tensor, lengths: Tensor, *, merge_repeated: bool, blank_index: int
) -> list[Tensor]:
    lengths = _checked_lengths(b, logits, lengths)
    time, batch, classes = logits.shape
    b.require((classes > blank_index) & (classes >= -blank_index), "blank_index is out of range")
    blank = blank_index + classes if blank_index < 0 else blank_index

    with b.kernel("greedy_labels", [batch]) as k:
        (n,) = k.index
        labels, counts = k.output([batch, time], "int64"), k.output([batch], "int64")
        costs = k.output([batch, 1], logits.dtype)
        count, previous, cost = kernel.Local(0), kernel.Local(-1), kernel.Local(0, logits.dtype)
        with kernel.loop(lengths[n]) as t:
            best, highest = kernel.Local(0), kernel.Local(logits[t, n, 0])
            with kernel.loop(classes) as c:
                wins = logits[t, n, c] > highest.value
                best.value = maths.where(wins, c, best.value)
                highest.value = maths.where(wins, logits[t, n, c], highest.value)
            label = best.value
            cost.value -= highest.value
            with kernel.when((label != blank) & ~((label == previous.value) & merge_repeated)):
                labels[n, count.value] = label
                count.value += 1
            previous.value = label
        counts[n], costs[n, 0] = count.value, cost.value

    return [*_as_sparse(b, counts.tensor, lambda n, j: labels.tensor[n, j]), costs.tensor]


@rule("CTCBeamSearchDecoder")
def beam_search_decoder(
    b: Builder, logits: Tensor, lengths: Tensor, *, beam_width: int, top_paths: int, merge_repeated: bool
) -> list[Tensor]:
    lengths = _checked_lengths(b, logits, lengths)
    b.require(top_paths <= beam_width, "top_paths must not exceed beam_width")
    paths = beam_search.search(b, logits, lengths, beam_width, top_paths, merge_repeated)

    def decoded(path: int) -> list[Tensor]:
        counts = b.row(paths.lengths, path, axis=1)
        return _as_sparse(b, counts, lambda n, j: paths.reversed_labels[n, path, counts[n] - 1 - j])

    indices, values, shapes = zip(*map(decoded, range(top_paths)), strict=True)
    return [*indices, *values, *shapes, paths.log_probabilities]


def _checked_lengths(b: Builder, logits: Tensor, lengths: Tensor) -> Tensor:
    b.require_rank(logits, 3, what="the inputs")
    b.require(logits.size > 0, "the inputs must not be empty")
    time, batch, _ = logits.shape
    lengths = b.with_shape(lengths, [batch], "there must be a length for each sequence")
    b.require_all(b.map(lambda n: n <= time, lengths, dtype="bool"), "a length exceeds the inputs' steps")
    return lengths


def _as_sparse(b: Builder, counts: Tensor, label: Callable[[Any, Any], Any]) -> list[Tensor]:
    """The sparse matrix whose row `n` has `label(n, j)` for each `j` below `counts[n]`."""
    splits = ragged.splits_from_lengths(b, counts)
    rows = ragged.row_ids(b, splits, indexing.last_size(b, splits))

    def place(i: Any) -> list[Any]:
        return [rows[i], i - splits[rows[i]]]

    return [
        b.compute([rows.size, 2], "int64", lambda i, axis: maths.pick(axis, place(i))),
        b.compute(rows.shape, "int64", lambda i: label(*place(i))),
        b.constant([counts.size, indexing.largest(b, counts, 0)], "int64"),
    ]


@rule("CTCLoss")
def loss(
    b: Builder,
    logits: Tensor,
    indices: Tensor,
    labels: Tensor,
    lengths: Tensor,
    *,
    preprocess_collapse_repeated: bool,
    ctc_merge_repeated: bool,
    ignore_longer_outputs_than_inputs: bool,
) -> list[Tensor]:
    """The last class is the blank. Labels from there up are padding, but count against the steps."""
    lengths, rows = _checked_loss_operands(b, logits, indices, labels, lengths)
    batch, blank = lengths.size, logits.shape[2] - 1
    counts = indexing.count_rows(b, rows, batch)
    b.require_all(b.map(lambda count: count > 0, counts, dtype="bool"), "a sequence has no labels")
    fits = b.map(lambda count, length: count <= length, counts, lengths, dtype="bool")
    if ignore_longer_outputs_than_inputs:
        lengths = b.where(fits, lengths, 0)
    else:
        b.require_all(fits, "a sequence has more labels than steps")

    def is_valid(i: Any) -> Any:
        follows_padding = (rows[i] == rows.get([i - 1], -1)) & (labels.get([i - 1], 0) >= blank)
        return (labels[i] >= blank) | ((labels[i] >= 0) & ~follows_padding)

    def is_kept(i: Any) -> Any:
        return (labels[i] < blank) & ~(_is_repeat(rows, labels, i) & preprocess_collapse_repeated)

    b.require_all(b.compute(labels.shape, "bool", is_valid), "a label is negative, or follows a blank")
    kept = indexing.positions_of(b, b.compute(labels.shape, "bool", is_kept))
    splits = ragged.splits_from_lengths(b, indexing.count_rows(b, indexing.take(b, rows, kept), batch))
    return ctc_loss.loss_and_gradient(
        b, softmax(b, logits), lengths, indexing.take(b, labels, kept), splits, blank, ctc_merge_repeated
    )


@rule("CTCLossV2", limits="labels that are out of order, out of range, or too many for their steps raise")
def loss_v2(
    b: Builder,
    logits: Tensor,
    indices: Tensor,
    labels: Tensor,
    lengths: Tensor,
    *,
    preprocess_collapse_repeated: bool,
    ctc_merge_repeated: bool,
    ignore_longer_outputs_than_inputs: bool,
) -> list[Tensor]:
    """TensorFlow's only kernel calls cuDNN, whose blank is the first class."""
    b.require(
        ctc_merge_repeated and not (preprocess_collapse_repeated or ignore_longer_outputs_than_inputs),
        "each attribute must have its default value; CTCLoss takes the others",
    )
    lengths, rows = _checked_loss_operands(b, logits, indices, labels, lengths)
    in_range = b.map(lambda label: (label > 0) & (label < logits.shape[2]), labels, dtype="bool")
    b.require_all(in_range, "a label is the blank, which is 0, or out of range")
    # A repeat takes a step more, for the blank before it.
    steps = b.compute(labels.shape, "int64", lambda i: maths.where(_is_repeat(rows, labels, i), 2, 1))
    needed = indexing.scatter(b, "add", b.full(lengths.shape, 0, "int64"), rows, steps)
    fits = b.map(lambda count, length: count <= length, needed, lengths, dtype="bool")
    b.require_all(fits, "a sequence has too few steps for its labels")
    splits = ragged.splits_from_lengths(b, indexing.count_rows(b, rows, lengths.size))
    return ctc_loss.loss_and_gradient(b, softmax(b, logits), lengths, labels, splits, 0, merge_repeated=True)


def _checked_loss_operands(
    b: Builder, logits: Tensor, indices: Tensor, labels: Tensor, lengths: Tensor
) -> tuple[Tensor, Tensor]:
    """The lengths, and the sequence that each label belongs to."""
    lengths = _checked_lengths(b, logits, lengths)
    b.require_rank(labels, 1, what="the labels")
    indices = b.with_shape(indices, [labels.size, 2], "there must be one index of length 2 for each label")
    for x, what in ((lengths, "a length"), (indices, "an index")):
        b.require_all(b.map(lambda value: value >= 0, x, dtype="bool"), f"{what} is negative")
    sparse.require_ordered(b, indices)
    rows = b.row(indices, 0, axis=1)
    b.require_in_range(rows, lengths.size, "a label's sequence")
    return lengths, rows


def _is_repeat(rows: Tensor, labels: Tensor, i: Any) -> Any:
    return (rows[i] == rows.get([i - 1], -1)) & (labels[i] == labels.get([i - 1], 0))
