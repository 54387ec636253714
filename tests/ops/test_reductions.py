import itertools

import numpy as np
import pytest
import tensorflow as tf

from .harness import bools, case, fixed, floats, ints, raw, seed, table
from .numeric import kernel_dtypes, values

seed(__name__)

NUMERIC = ("Sum", "Mean", "Prod", "Max", "Min", "EuclideanNorm")
SCANS = ("Cumsum", "Cumprod", "CumulativeLogsumexp")
NAN, INF = np.nan, np.inf
AWKWARD = np.float32([[1, NAN, 3], [NAN, 1, 0], [NAN] * 3, [-INF] * 3, [INF] * 3, [2, 5, 5], [2, 2, INF]])


def of_sizes(x):
    sizes = tf.shape(x)
    totals = [tf.reduce_prod(sizes), tf.reduce_sum(sizes), tf.reduce_max(sizes), tf.argmax(sizes)]
    return [*totals, tf.math.cumprod(sizes, exclusive=True, reverse=True), tf.cumsum(sizes)]


def unbroadcast(x, y):
    """As the gradient of a broadcasting op is written: the axes, and so the rank, depend on the sizes."""
    axes = tf.raw_ops.BroadcastGradientArgs(s0=tf.shape(x), s1=tf.shape(y))
    return [tf.reshape(-tf.reduce_sum(x * y, a), tf.shape(z)) for a, z in zip(axes, (x, y), strict=True)]


CASES = [
    *(raw(op, input=floats(2, 3, 4), axis=[0, -1]) for op in NUMERIC),
    *(raw(op, input=floats(3, 0), axis=1, keep_dims=True, label="empty") for op in NUMERIC),
    *(raw(op, input=AWKWARD, axis=1, label="nan") for op in ("Sum", "Max", "Min")),
    raw("ArgMax", input=ints(4, 3, low=0, high=3), dimension=1, output_type="int32", label="ties"),
    raw("Mean", input=np.int8([100] * 4), axis=0, label="int8"),
    raw("Mean", input=ints(2, 0), axis=1, label="no-integers"),
    raw("Sum", input=floats(0, 3), axis=1, label="no-rows"),
    case("Sum", lambda x: tf.reduce_sum(x, tf.constant([], tf.int32)), floats(2), label="no-axes"),
    case("Sum", lambda x: tf.cast(tf.reduce_sum(x), "float32"), np.ones(300, "float16"), label="float16"),
    *(raw(op, input=bools(9, 2), axis=1) for op in ("All", "Any")),
    *(raw(op, input=bools(0), axis=0, label="empty") for op in ("All", "Any")),
    raw("Sum", input=floats(2, 3, 4), axis=fixed(-2), label="fed"),
    raw("Prod", input=floats(2, 3), axis=fixed([1, 0]), label="fed"),
    raw("Mean", input=floats(2, 3, 4), axis=np.int32([2, 0]), keep_dims=True, label="any-number"),
    raw("Sum", input=floats(2, 3), axis=fixed([2]), raises=True),
    raw("Sum", input=floats(2, 3), axis=fixed([1, -1]), raises=True),
    case("Prod", of_sizes, floats(2, 5, 3), label="sizes"),
    case("Sum", unbroadcast, floats(2, 1, 4), floats(3, 1), label="unbroadcast"),
    raw("L2Loss", t=floats(2, 3)),
    *(raw(op, input=AWKWARD, dimension=-1) for op in ("ArgMax", "ArgMin")),
    raw("ArgMin", input=floats(40, dtype="float16"), dimension=0),
    raw("ArgMax", input=bools(3, 4), dimension=0),
    raw("ArgMax", input=floats(0, 4), dimension=1, label="empty"),
    raw("ArgMax", input=floats(2, 0), dimension=1, raises=True),
    *(
        raw("Cumsum", x=floats(2, 5, 3), axis=1, exclusive=exclusive, reverse=reverse)
        for exclusive, reverse in itertools.product((False, True), repeat=2)
    ),
    raw("Cumsum", x=np.ones(3000, "float16"), axis=0, label="saturates"),
    raw("Cumsum", x=floats(2, 0), axis=1, label="empty"),
    raw("Cumsum", x=floats(2), axis=fixed(1), raises=True),
    raw("Cumprod", x=floats(4, dtype="complex64"), axis=0, exclusive=True),
    raw("CumulativeLogsumexp", x=floats(3, 4) * 100, axis=0, reverse=True),
    raw("CumulativeLogsumexp", x=np.float32([-INF, -INF, 1, NAN, INF, INF, 1]), axis=0, exclusive=True),
]

SWEEP = [
    *(raw(op, input=ints(3, 4), axis=0, label="int32") for op in ("Mean", "Max", "EuclideanNorm")),
    *(raw(op, input=floats(3, 2, dtype="complex64"), axis=0, label="complex") for op in ("Prod", "Mean")),
    raw("Max", input=floats(2, 3, 4), axis=fixed([2, 1], "int64"), label="fed"),
    raw("Mean", input=ints(2, 3, 4), axis=fixed([0, 2]), label="fed"),
    raw("ArgMax", input=ints(4, 3, 2, low=0, high=3), dimension=fixed(1), output_type="int32"),
    raw("Cumsum", x=ints(3, 4), axis=fixed(-1), label="fed"),
    *(raw(op, input=values(d, 3, 2), axis=1, label=d) for op in NUMERIC for d in kernel_dtypes(op)),
    *(raw("ArgMin", input=values(d, 3, 4), dimension=1, label=d) for d in kernel_dtypes("ArgMin")),
    *(raw(op, x=values(d, 2, 3), axis=1, label=d) for op in SCANS for d in kernel_dtypes(op)),
    *(raw("L2Loss", t=values(d, 3), label=d) for d in kernel_dtypes("L2Loss")),
    raw("Mean", input=floats(3, 0, dtype="complex64"), axis=1, label="no-complex-numbers"),
]

test_op = table(CASES)
test_sweep = pytest.mark.slow(table(SWEEP))
