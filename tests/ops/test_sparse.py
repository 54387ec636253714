import numpy as np
import pytest
import tensorflow as tf

from .harness import fixed, floats, ints, raw, seed, table
from .sweeps import random_indices, spoiled, sweep

seed(__name__)
f32, i32, i64 = np.float32, np.int32, np.int64
ORDERED = i64([[0, 1], [0, 3], [2, 0], [3, 2]])
SHUFFLED = ORDERED[[2, 1, 3, 0]]
SHAPE = fixed([5, 4], "int64")
NONE = ints(0, 2, dtype="int64")


def matmul(dense, indices=SHUFFLED, **options):
    values = floats(len(indices), dtype=dense.dtype.name)
    return raw(
        "SparseTensorDenseMatMul", a_indices=indices, a_values=values, a_shape=SHAPE.value, b=dense, **options
    )


def split(axis, parts, indices=SHUFFLED, shape=SHAPE.value, dtype="float32", **options):
    values = floats(len(indices), dtype=dtype)
    return raw(
        "SparseSplit", split_dim=axis, indices=indices, values=values, shape=shape, num_split=parts, **options
    )


def slice_grad(sliced, indices=ORDERED, dtype="float32", **options):
    operands = {"input_indices": indices, "input_start": i64([0, 1]), "output_indices": sliced}
    return raw("SparseSliceGrad", backprop_val_grad=floats(len(sliced), dtype=dtype), **operands, **options)


CASES = [
    raw(
        "SparseToDense",
        sparse_indices=ORDERED,
        output_shape=SHAPE,
        sparse_values=floats(4),
        default_value=f32(7),
    ),
    raw("SparseReshape", input_indices=SHUFFLED, input_shape=SHAPE.value, new_shape=i64([2, -1, 2])),
    raw(
        "SparseFillEmptyRows",
        indices=SHUFFLED,
        values=floats(4),
        dense_shape=SHAPE.value,
        default_value=f32(7),
    ),
    raw("SparseFillEmptyRowsGrad", reverse_index_map=i64([3, 0]), grad_values=floats(5)),
    raw("SparseTensorDenseAdd", a_indices=SHUFFLED, a_values=floats(4), a_shape=SHAPE.value, b=floats(5, 4)),
    matmul(floats(4, 3)),
    raw("SparseReorder", input_indices=SHUFFLED, input_values=floats(4), input_shape=SHAPE.value),
    raw(
        "SparseSlice",
        indices=ORDERED,
        values=floats(4),
        shape=SHAPE.value,
        start=i64([0, 1]),
        size=i64([9, 2]),
    ),
    raw(
        "SparseConcat",
        indices=[ORDERED, ORDERED[:2]],
        values=[ints(4), ints(2)],
        shapes=[SHAPE, SHAPE],
        concat_dim=-1,
    ),
    raw("SparseDenseCwiseAdd", sp_indices=ORDERED, sp_values=floats(4), sp_shape=SHAPE, dense=floats(4)),
    raw("SparseDenseCwiseMul", sp_indices=ORDERED, sp_values=floats(4), sp_shape=SHAPE, dense=floats(5, 1)),
    raw(
        "SparseReduceSum",
        input_indices=SHUFFLED,
        input_values=floats(4),
        input_shape=SHAPE,
        reduction_axes=[-1],
    ),
]

MORE = [
    raw(
        "SparseToDense",
        sparse_indices=i32([3, 1]),
        output_shape=i32([5]),
        sparse_values=True,
        default_value=False,
        validate_indices=False,
    ),
    raw("SparseToDense", sparse_indices=i32(2), output_shape=[3], sparse_values=ints(), default_value=0),
    raw(
        "SparseToDense",
        sparse_indices=SHUFFLED,
        output_shape=SHAPE,
        sparse_values=1,
        default_value=0,
        raises=True,
    ),
    raw(
        "SparseToDense",
        sparse_indices=ORDERED,
        output_shape=[5, 3],
        sparse_values=1,
        default_value=0,
        raises=True,
    ),
    raw("SparseReshape", input_indices=i64([[0, 7], [2, 1]]), input_shape=[9, 4], new_shape=[9, -1]),
    raw("SparseReshape", input_indices=i64([[0, 7], [-2, 1]]), input_shape=[9, 4], new_shape=[4, 9]),
    raw("SparseReshape", input_indices=i64([[0, 7]]), input_shape=[0, 4], new_shape=[0, 4]),
    raw("SparseReshape", input_indices=NONE, input_shape=i64([-9, -4]), new_shape=[36], raises=True),
    raw("SparseReshape", input_indices=NONE, input_shape=[0, 4], new_shape=[-1], label="empty"),
    raw("SparseReshape", input_indices=ORDERED, input_shape=SHAPE, new_shape=i64([3, -1]), raises=True),
    raw(
        "SparseFillEmptyRows",
        indices=NONE,
        values=ints(0),
        dense_shape=[2, 3],
        default_value=1,
        label="empty",
    ),
    raw(
        "SparseFillEmptyRows",
        indices=ORDERED,
        values=ints(4),
        dense_shape=[3, 4],
        default_value=1,
        raises=True,
    ),
    matmul(floats(3, 5, dtype="complex64"), adjoint_a=True, adjoint_b=True),
    matmul(floats(4, 3), NONE, label="empty"),
    matmul(floats(4, 3), i64([[5, 0]]), raises=True),
    split(0, 3),
    split(i64(-1), 2, dtype="complex64"),
    split(1, 1, NONE, label="empty"),
    split(1, 5, raises=True),
    split(i64(2), 2, raises=True),
    split(0, 2, shape=i64([5, 3]), raises=True),
    slice_grad(i64([[0, 0], [3, 1]])),
    slice_grad(i64([[0, 2]]), dtype="complex64"),
    slice_grad(NONE, label="empty-slice"),
    slice_grad(NONE, NONE, label="empty"),
    slice_grad(i64([[3, 1], [0, 0]]), raises=True),
    raw(
        "SparseSlice",
        indices=np.int64([[0]]),
        values=floats(1),
        shape=[2],
        start=[0],
        size=np.int64([-1]),
        raises=True,
    ),
]

test_op = table(CASES)
test_more = pytest.mark.slow(table(MORE))


@pytest.mark.slow
def test_random_splits_and_slice_gradients_of_any_rank():
    def build(indices, values, shape, axis, start):
        parts = {"indices": indices, "values": values, "shape": shape}
        sliced = tf.raw_ops.SparseSlice(**parts, start=start, size=start + 2).output_values
        return tf.raw_ops.SparseSplit(split_dim=axis, **parts, num_split=3), tf.gradients(
            sliced, values, sliced
        )

    def sample(shape):
        indices, rank = rng.permutation(random_indices(rng, shape)), len(shape)
        axis = spoiled(rng, np.asarray(rng.integers(-rank, rank)))
        return spoiled(rng, indices), rng.normal(size=len(indices)), shape, axis, rng.integers(0, 3, rank)

    rng = np.random.default_rng(0)
    sweep(build, (sample(rng.integers(2, 9, rng.integers(1, 4))) for _ in range(300)))
