"""Decoding the output of a network trained with connectionist temporal classification."""

from typing import Any

from ..emit import Builder, Tensor, indexing, kernel, maths
from .registry import rule


@rule("CTCGreedyDecoder")
def greedy_decoder(
    b: Builder, logits: Tensor, lengths: Tensor, *, merge_repeated: bool, blank_index: int
) -> list[Tensor]:
    b.require_rank(logits, 3, what="the inputs")
    time, batch, classes = logits.shape
    b.require(time > 0, "the inputs must have at least one step")
    b.require((classes > blank_index) & (classes >= -blank_index), "blank_index is out of range")
    lengths = b.with_shape(lengths, [batch], "there must be a length for each sequence")
    b.require_all(b.map(lambda n: n <= time, lengths, dtype="bool"), "a length exceeds the inputs' steps")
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

    filled = b.compute(
        [batch * time], "bool", lambda flat: flat % time < counts.tensor[flat // time], name="decoded"
    )
    places = indexing.positions_of(b, filled)

    def place(i: Any) -> list[Any]:
        return maths.unravel(places[i], [batch, time])

    return [
        b.compute([places.size, 2], "int64", lambda i, axis: maths.pick(axis, place(i))),
        b.compute(places.shape, "int64", lambda i: labels.tensor[place(i)]),
        b.constant([batch, indexing.largest(b, counts.tensor, 0)], "int64"),
        costs.tensor,
    ]
