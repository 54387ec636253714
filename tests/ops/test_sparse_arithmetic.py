import numpy as np
import pytest
import tensorflow as tf

from .harness import fixed, floats, ints, raw, seed, table
from .sweeps import random_indices, spoiled, sweep

seed(__name__)
f32, i32, i64 = np.float32, np.int32, np.int64
ORDERED = i64([[0, 1], [0, 3], [2, 0], [3, 1], [3, 2]])
SHUFFLED = ORDERED[[2, 4, 1, 3, 0]]
SHAPE = fixed([5, 4], "int64")
NONE = ints(0, 2, dtype="int64")


def add(x, y, threshold=0, x_indices=ORDERED, y_indices=ORDERED[1:4], y_shape=SHAPE.value, **options):
    first = {"a_indices": x_indices, "a_values": x, "a_shape": SHAPE.value}
    second = {"b_indices": y_indices, "b_values": y, "b_shape": y_shape}
    return raw("SparseAdd", **first, **second, thresh=np.array(threshold, x.real.dtype), **options)


def reduce_max(values, axes, indices=SHUFFLED, shape=SHAPE, **options):
    parts = {"input_indices": indices, "input_values": values, "input_shape": shape}
    return raw("SparseReduceMax", **parts, reduction_axes=axes, **options)


def softmax(values, indices=SHUFFLED, shape=SHAPE.value, **options):
    return raw("SparseSoftmax", sp_indices=indices, sp_values=values, sp_shape=shape, **options)


CASES = [
    add(f32([0.1, 2, 3, 4, 5]), f32([-2.25, np.nan, -3.5]), 0.5),
]

MORE = [
    add(np.int8([1, -100, 100, 4, 0]), np.int8([-28, 100, -4]), 100, label="wraps"),
    add(floats(5, dtype="complex64"), floats(3, dtype="complex64"), 2),
    add(ints(5), ints(5), 0, SHUFFLED, ORDERED, label="unordered"),
    add(floats(0), floats(3), 9, NONE, label="one-empty"),
    add(floats(0), floats(0), 0, NONE, NONE, label="empty"),
    add(floats(5), floats(3), y_shape=i64([5, 5]), raises=True),
    add(floats(4), floats(3), raises=True),
    reduce_max(f32([-1, 2, -3, 4, -np.inf]), [1]),
    reduce_max(ints(5, high=0, dtype="int8"), [0, -1], keep_dims=True),
    reduce_max(floats(5, dtype="bfloat16"), i32(0)),
    reduce_max(floats(0), [], NONE, label="empty"),
    reduce_max(floats(5), [2], raises=True),
    reduce_max(floats(5), [1], shape=fixed([3, 4], "int64"), raises=True),
    reduce_max(floats(5), [0, 1], shape=fixed([2**40, 2**40], "int64"), raises=True),
    softmax(floats(5, low=100, high=104)),
    softmax(f32([-np.inf, 1, np.nan, -np.inf, 2]), label="special"),
    softmax(floats(5, dtype="float16")),
    softmax(floats(0), NONE, label="empty"),
    softmax(floats(2), i64([[0], [1]]), i64([2]), raises=True),
    softmax(floats(5), shape=i64([5, -4]), raises=True),
]

test_op = table(CASES)
test_more = pytest.mark.slow(table(MORE))


@pytest.mark.slow
def test_random_sums_and_softmaxes_of_any_rank():
    def build(x_indices, x, y_indices, y, shape):
        first = {"a_indices": x_indices, "a_values": x, "a_shape": shape}
        total = tf.raw_ops.SparseAdd(
            **first, b_indices=y_indices, b_values=y, b_shape=shape, thresh=np.float64(1)
        )
        return total, tf.raw_ops.SparseSoftmax(sp_indices=x_indices[::-1], sp_values=x, sp_shape=shape)

    def sample(shape):
        x, y = random_indices(rng, shape), spoiled(rng, random_indices(rng, shape))
        return x, rng.normal(size=len(x)), y, rng.normal(size=len(y)), spoiled(rng, shape)

    rng = np.random.default_rng(0)
    sweep(build, (sample(rng.integers(0, 6, rng.integers(1, 5))) for _ in range(300)))
