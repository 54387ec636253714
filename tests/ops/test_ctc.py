import itertools

import numpy as np
import pytest
import tensorflow as tf

import tvm_tf_frontend as ttf

from .harness import case, floats, raw, seed, table
from .sweeps import compiled, spoiled, sweep

seed(__name__)
i32, i64 = np.int32, np.int64
LOSS_ATTRIBUTES = ["preprocess_collapse_repeated", "ctc_merge_repeated", "ignore_longer_outputs_than_inputs"]


def search(logits, lengths, width, paths=1, **options):
    operands = {"inputs": logits, "sequence_length": i32(lengths)}
    return raw("CTCBeamSearchDecoder", **operands, beam_width=width, top_paths=paths, **options)


def sparse(rows):
    indices = [[n, j] for n, row in enumerate(rows) for j in range(len(row))]
    return i64(indices).reshape(-1, 2), i32([label for row in rows for label in row])


def ctc(op, logits, indices, labels, lengths, **attributes):
    return op(
        inputs=logits, labels_indices=indices, labels_values=labels, sequence_length=lengths, **attributes
    )


def loss(logits, rows, lengths, label="", raises=False, **attributes):
    def build(*operands):
        return ctc(tf.raw_ops.CTCLoss, *operands, **attributes)

    return case("CTCLoss", build, logits, *sparse(rows), i32(lengths), label=label, raises=raises)


def v2(*operands, **attributes):
    return ctc(tf.raw_ops.CTCLossV2, *operands, **attributes)


def loss_v2(logits, rows, lengths):
    def reference(logits, *_):
        """CTCLossV2 has no CPU kernel. CTCLoss has its blank last, and takes a lone blank for no labels."""
        moved = [[label - 1 for label in row] or [last] for row in rows]
        value, gradient = ctc(tf.raw_ops.CTCLoss, tf.roll(logits, -1, 2), *sparse(moved), lengths)
        return value, tf.roll(gradient, 1, 2)

    last = logits.shape[2] - 1
    return case("CTCLossV2", v2, logits, *sparse(rows), i32(lengths), reference=reference)


CASES = [
    search(floats(7, 3, 4), [7, 2, 5], 4, 2),
    loss(floats(6, 3, 4), [[0, 0, 2], [1, 3], [2, 2]], [6, 4, 2]),
]

MORE = [
    search(np.zeros([4, 1, 5], "float64"), [4], 40, 3, merge_repeated=False, label="ties"),
    search(floats(3, 3, 1), [3, 0, -1], 1, label="only-blanks"),
    search(floats(3, 1, 3), [3], 2, 3, raises=True),
    search(floats(3, 1, 3), [1], 9, 4, raises=True),
    search(floats(3, 1, 3), [4], 2, raises=True),
    search(floats(3, 0, 3), [], 2, raises=True),
    raw("CTCGreedyDecoder", inputs=floats(3, 0, 3), sequence_length=i32([]), raises=True),
    loss(floats(5, 2, 3, dtype="float64"), [[1, 1, 0], [0]], [5, 1], preprocess_collapse_repeated=True),
    loss(floats(3, 3, 3), [[1, 0, 1], [0], [1]], [2, 0, 3], ignore_longer_outputs_than_inputs=True),
    loss(np.float32([[[-95, 0, 0]]]), [[0]], [1], label="underflow"),
    loss(floats(3, 2, 3), [[1], []], [3, 3], raises=True),
    loss(floats(3, 1, 3), [[2, 1]], [3], raises=True),
    loss(floats(3, 1, 3), [[1, 2, 2]], [2], raises=True),
    loss(floats(0, 1, 3), [[1]], [0], raises=True, ignore_longer_outputs_than_inputs=True),
    loss_v2(floats(6, 3, 4), [[1, 1, 3], [], [2, 3]], [6, 4, 2]),
]

test_op = table(CASES)
test_more = pytest.mark.slow(table(MORE))


def random_logits(rng, dtype, longest, most_classes):
    """Smooth or peaked, and some with many ties, with impossible classes or with a NaN."""
    shape = rng.integers(1, [longest, 4, most_classes])
    logits, style = rng.normal(size=shape) * rng.choice([0.3, 1, 4]), rng.integers(10)
    if style < 4:
        logits = logits.round()
    if 2 < style < 7:
        logits[(rng.random(shape) < 0.55) & (logits < logits.max(-1, keepdims=True))] = -np.inf
    if style == 9 and rng.random() < 0.3:
        logits.flat[rng.integers(logits.size)] = np.nan
    return logits.astype(dtype)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "width", "paths", "merge"),
    [("float32", 1, 1, True), ("float32", 5, 3, False), ("float64", 20, 2, True), ("float32", 100, 4, False)],
)
def test_random_searches(dtype, width, paths, merge):
    def build(logits, lengths):
        attributes = {"beam_width": width, "top_paths": paths, "merge_repeated": merge}
        return tf.raw_ops.CTCBeamSearchDecoder(inputs=logits, sequence_length=lengths, **attributes)

    def sample(logits):
        time, batch, _ = logits.shape
        return logits, spoiled(rng, rng.integers(time // 2, time + 1, batch, "int32"))

    rng = np.random.default_rng(width)
    sweep(build, (sample(random_logits(rng, dtype, 25, 9)) for _ in range(600)))


@pytest.mark.slow
@pytest.mark.parametrize("flags", list(itertools.product([False, True], repeat=3)))
def test_random_losses(flags):
    def build(*operands):
        return ctc(tf.raw_ops.CTCLoss, *operands, **dict(zip(LOSS_ATTRIBUTES, flags, strict=True)))

    def sample(logits):
        time, batch, classes = logits.shape
        counts = rng.integers(1, time // 2 + 2, batch)
        indices, labels = sparse([rng.integers(max(classes - 1, 1), size=count) for count in counts])
        lengths = rng.integers(time // 2, time + 1, batch, "int32")
        return logits, spoiled(rng, indices), spoiled(rng, labels), spoiled(rng, lengths)

    rng = np.random.default_rng(flags)
    dtype = ["float32", "float64"][sum(flags) % 2]
    # TensorFlow rounds terms of a float64 loss to float32, which can turn the softmax's last bit into theirs.
    tolerance = 2**-22 if dtype == "float64" else None
    sweep(build, (sample(random_logits(rng, dtype, 10, 6)) for _ in range(300)), tolerance)


@pytest.mark.slow
def test_loss_v2_refuses_what_cudnn_leaves_undefined():
    logits, lengths = floats(2, 1, 3), i32([2])
    ours, _ = compiled(v2, logits, *sparse([[1]]), lengths)
    for labels, message in [([0], "blank"), ([3], "out of range"), ([1, 1], "too few steps")]:
        with pytest.raises(ttf.RunError, match=message):
            ours(logits, *sparse([labels]), lengths)
    with pytest.raises(ttf.GraphError, match="default"):
        compiled(lambda *x: v2(*x, ctc_merge_repeated=False), logits, *sparse([[1]]), lengths)
