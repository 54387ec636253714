import numpy as np
import pytest
import tensorflow as tf

from .harness import bools, case, floats, ints, raw, seed, table
from .numeric import EXTREMES, PAIRS, kernel_dtypes, values

seed(__name__)

COMPARISONS = ("Less", "LessEqual", "Greater", "GreaterEqual", "Equal", "NotEqual")
BITWISE = ("BitwiseAnd", "BitwiseOr", "BitwiseXor", "LeftShift", "RightShift")


def against_itself(x):
    return [x < x, x <= x, tf.equal(x, x), tf.not_equal(x, x), x >= tf.identity(x)]


def lenient(x):
    pair = tf.constant([1.0, 2.0])
    x = tf.ensure_shape(x, [3])
    return [op(x=x, y=pair, incompatible_shape_error=False) for op in (tf.raw_ops.Equal, tf.raw_ops.NotEqual)]


CASES = [
    *(raw(op, x=PAIRS[0], y=PAIRS[1]) for op in COMPARISONS),
    case("LessEqual", against_itself, EXTREMES, label="itself"),
    case("LogicalNot", lambda x, y: tf.logical_not(x < y), *PAIRS, label="of-nan"),
    raw("Less", x=ints(6, high=256, dtype="uint8"), y=np.uint8(128)),
    raw("Equal", x=bools(4, 1), y=bools(4)),
    raw("NotEqual", x=np.complex64([1, 1j, 1 + 1j]), y=np.complex64(1j)),
    raw("NotEqual", x=ints(6, high=0, low=-2), y=ints(1, low=-2, high=0), incompatible_shape_error=False),
    case("Equal", lenient, floats(3), label="incompatible"),
    raw("Equal", x=floats(2), y=floats(3), raises=True),
    raw(
        "ApproximateEqual",
        x=np.float32([1, 1, np.nan, np.inf]),
        y=np.float32([1 + 2e-6, 1.1, np.nan, np.inf]),
    ),
    case(
        "ApproximateEqual",
        lambda x, y: tf.raw_ops.ApproximateEqual(x=x, y=y, tolerance=0.5),
        np.float32([1, 1, 1]),
        np.float32([1.25, 1.5, 1.75]),
    ),
    raw("Bucketize", input=EXTREMES, boundaries=[-1, 0, 0, 0.5, 3]),
    raw("Bucketize", input=ints(2, 9, dtype="int64"), boundaries=[-1.5, 0.5, 2, 4]),
    raw("Bucketize", input=floats(3, dtype="float64"), boundaries=[]),
    raw("Select", condition=bools(2, 3), x=floats(2, 3), y=floats(2, 3)),
    raw("Select", condition=np.array([True, False, False]), x=floats(3, 3), y=floats(3, 3), label="rows"),
    raw("Select", condition=np.False_, x=ints(2, 3), y=ints(2, 3), label="scalar"),
    raw("Select", condition=EXTREMES > 0, x=floats(12), y=EXTREMES, label="hides-nan"),
    raw("Select", condition=bools(2), x=floats(2, 2, dtype="complex64"), y=floats(2, 2, dtype="complex64")),
    case("Select", lambda c, x: tf.raw_ops.Select(condition=c, x=[[1.0]], y=x), bools(1, 1), floats(1, 1)),
    raw("Select", condition=bools(2), x=floats(2), y=floats(1), raises=True),
    raw("Select", condition=bools(3), x=floats(2, 3), y=floats(2, 3), raises=True),
    raw("Select", condition=bools(1, 3), x=floats(2, 3), y=floats(2, 3), raises=True),
    raw("SelectV2", condition=bools(3), t=floats(2, 1), e=floats(4, 1, 1)),
    raw("SelectV2", condition=bools(2, 3), t=bools(3), e=bools()),
    raw("SelectV2", condition=bools(0, 1), t=floats(3), e=floats(), label="empty"),
    raw("SelectV2", condition=[[False], [False]], t=floats(3), e=floats(), label="constant"),
    raw("SelectV2", condition=[[False], [True]], t=floats(3), e=floats(), label="mixed"),
    raw("SelectV2", condition=bools(2), t=floats(3), e=floats(), raises=True),
    *(
        raw(op, x=np.array([[True], [False]]), y=np.array([True, False]))
        for op in ("LogicalAnd", "LogicalOr")
    ),
    *(raw(op, x=ints(4, 1, low=-99, high=99, dtype="int8"), y=np.int8([-1, 0, 3, 7, 9])) for op in BITWISE),
    raw("RightShift", x=np.uint32([2**32 - 1]), y=np.uint32([1, 40])),
    raw("Invert", x=ints(4, dtype="uint16")),
    *(raw("PopulationCount", x=ints(5, dtype=dtype)) for dtype in ("int8", "int64")),
]

SWEEP = [
    *(
        raw(op, x=values(dtype, 4, 1), y=values(dtype, 5), label=dtype)
        for op in (*COMPARISONS, *BITWISE)
        for dtype in kernel_dtypes(op)
    ),
    *(raw(op, x=values(d, 5), label=d) for op in ("Invert", "PopulationCount") for d in kernel_dtypes(op)),
    *(
        raw("SelectV2", condition=bools(5), t=values(d, 5), e=values(d, 2, 1), label=d)
        for d in kernel_dtypes("SelectV2")
    ),
]

test_op = table(CASES)
test_sweep = pytest.mark.slow(table(SWEEP))
