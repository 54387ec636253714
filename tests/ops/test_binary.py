import numpy as np
import pytest
import tensorflow as tf
from tvm import tirx

import tvm_tf_frontend as ttf

from .harness import assert_same, case, floats, ints, raw, run_cases, seed, table
from .numeric import EXTREMES, PAIRS, kernel_dtypes, values

seed(__name__)

DIVISIONS = ("Div", "FloorDiv", "FloorMod", "Mod", "TruncateDiv", "TruncateMod")
OPS = (
    *("Add", "AddV2", "Sub", "Mul", "RealDiv", "Maximum", "Minimum", "SquaredDifference", "Pow", "Atan2"),
    *("DivNoNan", "MulNoNan", "Xdivy", "Xlogy", "Xlog1py", *DIVISIONS),
)
DIVIDENDS, DIVISORS = np.int32([[-7], [7], [0], [6], [-(2**31) + 1]]), np.int32([2, -2, 1, -1, 3])


def with_constant(op, constant, x, *, first=False):
    function = getattr(tf.raw_ops, op)

    def build(value):
        return function(x=constant, y=value) if first else function(x=value, y=constant)

    return case(op, build, x, label=f"{constant}-{'first' if first else 'second'}")


def of_sizes(x):
    m, n = tf.unstack(tf.shape(x))
    results = [m + n, m - n, m * n, -m // n, -m % n, tf.truncatediv(-m, n), tf.truncatemod(m, n), m**2]
    return tf.stack([*results, tf.maximum(m, n), tf.minimum(m, n), tf.abs(n - m), tf.sign(n - m)])


CASES = [
    *(raw(op, x=PAIRS[0], y=PAIRS[1], label="extremes") for op in OPS),
    *(raw(op, x=DIVIDENDS, y=DIVISORS, label="int32") for op in DIVISIONS),
    raw("FloorDiv", x=np.int32([-(2**31)]), y=np.int32([-1]), label="overflow"),
    raw("FloorMod", x=ints(6, high=256, dtype="uint8"), y=ints(6, low=1, high=256, dtype="uint8")),
    raw("Div", x=ints(0), y=np.int32([0]), label="unused-zero"),
    *(raw(op, x=ints(2), y=np.int32([1, 0]), raises=True) for op in ("Div", "FloorDiv", "FloorMod", "Mod")),
    case("FloorDiv", lambda x: x // 0, ints(2), raises=True),
    case("FloorDiv", of_sizes, floats(7, 3), label="sizes"),
    raw("AddV2", x=floats(2, 1, 3), y=floats(4, 1), label="broadcast"),
    # With unknown dims: operands that turn out to have the result's shape or one element, and others.
    *(
        raw("Sub", x=floats(*x), y=floats(*y), label=f"{x}-{y}")
        for x, y in [
            ((37, 11, 3), (37, 11, 3)),
            ((1, 1, 1), (37, 11, 3)),
            ((37, 1, 3), (37, 1, 3)),
            ((1, 11, 3), (11, 3)),
            ((3, 3, 3), (3, 1, 3)),
            ((3, 1), (1, 3)),
        ]
    ),
    raw("AddV2", x=floats(0, 1), y=floats(3), label="empty"),
    raw("AddV2", x=floats(2), y=floats(3), raises=True),
    raw("Mul", x=ints(4, high=128, dtype="int8"), y=ints(high=128, dtype="int8"), label="wraps"),
    raw("Sub", x=floats(3, dtype="bfloat16"), y=floats(dtype="bfloat16"), label="bfloat16"),
    raw("Mul", x=floats(3, dtype="complex64"), y=floats(2, 1, dtype="complex64"), label="complex64"),
    case("Sub", lambda x: x - x, EXTREMES, label="itself"),
    case("RealDiv", lambda x: x / x, EXTREMES, label="itself"),
    *(with_constant(op, 0.0, EXTREMES) for op in ("Mul", "RealDiv", "Maximum", "DivNoNan", "FloorMod")),
    with_constant("RealDiv", 0.0, EXTREMES, first=True),
    *(with_constant("Pow", power, EXTREMES) for power in (0.0, 2.0, 3.0, -1.0, 0.5, -0.5, 1.5)),
    with_constant("Pow", 5, ints(4)),
    raw("Pow", x=ints(5, 1), y=np.int32([0, 1, 2, 7, 33]), label="int32"),
    raw("Pow", x=ints(2), y=np.int32([1, -1]), raises=True),
    raw("AddN", inputs=[floats(2, 3), floats(2, 3), floats(2, 3)]),
    raw("AddN", inputs=[ints(2)]),
    raw("AddN", inputs=[floats(1), floats(2)], raises=True),
    raw("AccumulateNV2", inputs=[floats(2), floats(2)], shape=[2]),
    raw("ClipByValue", t=EXTREMES, clip_value_min=np.float32(-1), clip_value_max=np.float32(2)),
    raw("ClipByValue", t=floats(9), clip_value_min=floats(9), clip_value_max=floats(9)),
    raw("ClipByValue", t=floats(3), clip_value_min=np.float32(np.nan), clip_value_max=floats(3)),
    raw("ClipByValue", t=floats(9, dtype="complex64"), clip_value_min=-1 + 0j, clip_value_max=0.5 + 1j),
    raw("ClipByValue", t=ints(9), clip_value_min=ints(9), clip_value_max=ints()),
    raw("ClipByValue", t=floats(3), clip_value_min=floats(1), clip_value_max=floats(), raises=True),
    raw("NextAfter", x1=PAIRS[0], x2=PAIRS[1], tolerance=1e-30),
    raw("Complex", real=floats(2, 1), imag=floats(3)),
    raw("Cross", a=floats(2, 3), b=floats(2, 3)),
    raw("Cross", a=floats(2), b=floats(2), raises=True),
]

SWEEP = [
    *(
        raw(op, x=floats(3, dtype="complex64"), y=floats(2, 1, dtype="complex64"), label="complex")
        for op in ("Mul", "RealDiv", "Pow", "SquaredDifference", "Xlogy")
    ),
    *(
        raw(op, x=values(dtype, 3, 1), y=values(dtype, 5, low=1, high=3), label=dtype)
        for op in OPS
        for dtype in kernel_dtypes(op)
    ),
    *(raw("AddN", inputs=[values(d, 3), values(d, 3)], label=d) for d in kernel_dtypes("AddN")),
    *(raw("Cross", a=values(d, 3), b=values(d, 3), label=d) for d in kernel_dtypes("Cross")),
]

test_op = table(CASES)
test_sweep = pytest.mark.slow(table(SWEEP))


@pytest.mark.parametrize("unknown", [False, True])
def test_any_shapes_that_broadcast(unknown):
    rng = np.random.default_rng(3)

    def draw():
        full = rng.choice([0, 1, 2, 3, 5], 4, p=[0.05, 0.15, 0.3, 0.3, 0.2])
        shapes = [np.where(rng.random(4) < 0.4, 1, full)[rng.integers(5) :] for _ in range(3)]
        operands = (rng.standard_normal(shape, "float32") for shape in shapes)
        return case("SelectV2", lambda x, y, z: tf.where(x < y, y * z, x - z), *operands)

    for outcome in run_cases([draw() for _ in range(8)], "llvm", unknown):
        assert_same(*outcome)


def test_arithmetic_on_sizes_needs_no_kernel():
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder("float32", [None, None, 6])
        sizes = tf.shape(x)
        rows = tf.math.cumprod(sizes)[1] * tf.truncatediv(sizes[2], 2)
        tf.reshape(x, [rows, tf.maximum(sizes[2] % 4, 1) ** 1])
    module, _ = ttf.from_tensorflow(graph)
    assert not any(isinstance(function, tirx.PrimFunc) for function in module.functions.values())
