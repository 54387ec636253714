import numpy as np
import pytest
import tensorflow as tf

from .harness import case, fixed, floats, ints, raw, seed, table
from .layouts import channels_first

seed(__name__)

K1, K2, K3, K32 = [1, 1, 1, 1], [1, 2, 2, 1], [1, 3, 3, 1], [1, 3, 2, 1]
CUBE, CUBE_STEPS = [1, 3, 2, 3, 1], [1, 2, 1, 2, 1]
EXPLICIT = {"padding": "EXPLICIT", "explicit_paddings": [0, 0, 1, 2, 2, 0, 0, 0]}
SPECIAL = np.float32([np.nan, 1, 2, np.nan, -np.inf, -np.inf, np.inf, 0]).reshape(1, 1, 8, 1).repeat(9, 3)


def pool(op, x, ksize=K3, strides=K2, padding="SAME", **options):
    operand = {"value" if op == "AvgPool" else "input": x}
    return raw(op, **operand, ksize=ksize, strides=strides, padding=padding, **options)


def gradient(op, x, *operands, ksize=K3, strides=K2, padding="SAME", **attributes):
    """The gradient that TensorFlow derives for a pool."""

    def build(x, *fed):
        sizes = dict(zip(["ksize", "strides"], fed or (ksize, strides), strict=True))
        operand = {"value" if op == "AvgPoolGrad" else "input": x}
        y = getattr(tf.raw_ops, op.replace("Grad", ""))(**operand, **sizes, padding=padding, **attributes)
        return tf.gradients(y, x, grad_ys=y * y + 1)

    return case(op, build, x, *operands)


def through_argmax(x):
    y, _ = tf.nn.max_pool_with_argmax(x, K3, K2, "SAME")
    return tf.gradients(y, x, y)


def ties(*shape):
    return ints(*shape, low=0, high=3, dtype="float32")


def random_geometry(rng):
    ksize, strides = [1, *rng.integers(1, 5, 2).tolist(), 1], [1, *rng.integers(1, 5, 2).tolist(), 1]
    padding = ["SAME", "VALID"][rng.integers(2)]

    def build(x):
        pools = [pool(x, ksize, strides, padding) for pool in (tf.nn.max_pool2d, tf.nn.avg_pool2d)]
        return [pools, tf.gradients(pools, x, pools)]

    return case("MaxPool", build, floats(2, *rng.integers(4, 10, 2), 2))


CASES = [
    *(
        pool(op, floats(2, 7, 6, 3), *geometry)
        for op in ("MaxPool", "AvgPool")
        for geometry in [(K3, K2), (K2, K2), (K32, K1), (K2, K32), (K32, K2, "VALID"), ([1, 9, 8, 1], K2)]
    ),
    pool("MaxPool", floats(1, 6, 5, 2), **EXPLICIT),
    pool("MaxPool", floats(1, 2, 3, 6), [1, 1, 1, 3], [1, 1, 1, 3], label="channels"),
    pool("MaxPool", SPECIAL, [1, 1, 2, 1], [1, 1, 2, 1], label="special"),
    pool("MaxPool", floats(1, 1, 5, 2), [1, 4, 4, 1], K1, "VALID", raises=True),
    pool("MaxPoolV2", floats(1, 7, 6, 2), fixed(K32), fixed(K2)),
    pool("MaxPoolWithArgmax", ties(2, 5, 6, 3)),
    gradient("MaxPoolGrad", ties(2, 7, 6, 2)),
    gradient("AvgPoolGrad", floats(2, 7, 6, 2)),
    channels_first("MaxPool", {"input": floats(2, 7, 6, 3)}, ksize=K32, strides=K2, padding="SAME"),
]

_rng = np.random.default_rng(0)
SWEEP = [
    *(pool(op, floats(0, 4, 4, 2), label="empty") for op in ("MaxPool", "AvgPool")),
    *(pool(op, floats(1, 4, 5, 2, dtype="float16"), label="half") for op in ("MaxPool", "AvgPool")),
    *(pool(op, floats(1, 4, 5, 2, dtype="float64"), label="float64") for op in ("MaxPool", "AvgPool")),
    *(pool("MaxPool", ints(1, 4, 5, 2, dtype=dtype), label=dtype) for dtype in ("int8", "uint8", "int64")),
    pool("MaxPoolV2", floats(1, 7, 6, 2)),
    pool("MaxPoolV2", floats(1, 7, 6, 2), fixed(K3), fixed(K32), "VALID"),
    pool("MaxPoolV2", floats(1, 7, 6, 2), fixed(K3), fixed([1, 0, 1, 1]), raises=True),
    *(
        pool(op, floats(1, 5, 4, 6, 2), CUBE, CUBE_STEPS, padding)
        for op in ("MaxPool3D", "AvgPool3D")
        for padding in ("SAME", "VALID")
    ),
    pool("MaxPoolWithArgmax", floats(2, 5, 6, 3), K2, K1, "VALID", include_batch_in_index=True),
    case("MaxPoolGradWithArgmax", through_argmax, floats(2, 5, 4, 2)),
    gradient("MaxPoolGrad", floats(1, 7, 6, 2), ksize=K2, strides=K32, padding="VALID"),
    gradient("MaxPoolGrad", floats(1, 6, 5, 2), **EXPLICIT),
    # Windows that span each pixel once, and then all but the last row.
    gradient("MaxPoolGrad", ties(2, 7, 8, 3), ksize=K3, strides=K3),
    gradient("AvgPoolGrad", floats(2, 7, 8, 3), ksize=K3, strides=K3),
    gradient("MaxPool3DGrad", ties(1, 4, 5, 6, 2), ksize=[1, 2, 2, 2, 1], strides=[1, 2, 2, 2, 1]),
    gradient("MaxPoolGrad", floats(1, 7, 6, 2), ksize=K2, strides=K2, padding="VALID"),
    gradient("MaxPoolGradV2", floats(1, 7, 6, 2), fixed(K32), fixed(K2)),
    gradient("MaxPool3DGrad", ties(1, 5, 4, 6, 2), ksize=CUBE, strides=CUBE_STEPS),
    gradient("AvgPoolGrad", floats(1, 7, 6, 2), ksize=K2, strides=K32, padding="VALID"),
    gradient("AvgPool3DGrad", floats(1, 5, 4, 6, 2), ksize=CUBE, strides=CUBE_STEPS),
    channels_first("AvgPool", {"value": floats(2, 7, 6, 3)}, ksize=K3, strides=K32, padding="VALID"),
    *(random_geometry(_rng) for _ in range(16)),
    channels_first(
        "AvgPool3D", {"input": floats(1, 5, 4, 6, 2)}, ksize=CUBE, strides=CUBE_STEPS, padding="SAME"
    ),
    channels_first(
        "AvgPoolGrad",
        {"grad": floats(2, 3, 3, 2)},
        orig_input_shape=[2, 7, 6, 2],
        ksize=K3,
        strides=K32,
        padding="SAME",
    ),
    pool("MaxPool", floats(1, 4, 5, 2, dtype="bfloat16")),
]

test_op = table(CASES)
test_sweep = pytest.mark.slow(table(SWEEP))
