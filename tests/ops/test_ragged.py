from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf

import tvm_tf_frontend as ttf

from .harness import floats, ints, raw, seed, table

seed(__name__)
f32, i32, i64 = np.float32, np.int32, np.int64
OUTER, INNER = i64([0, 2, 2, 3]), i64([0, 1, 4, 6])


def gather(splits, values, indices, **options):
    rank = len(splits) + indices.ndim - 1
    return raw(
        "RaggedGather", params_nested_splits=splits, params_dense_values=values, indices=indices,
        OUTPUT_RAGGED_RANK=rank, **options,
    )  # fmt: skip


def to_tensor(shape, values, default, **partitions):
    types = [kind.upper() for kind, tensors in partitions.items() for _ in tensors]
    return raw(
        "RaggedTensorToTensor", shape=shape, values=values, default_value=default,
        row_partition_tensors=tf.nest.flatten(list(partitions.values())), row_partition_types=types,
    )  # fmt: skip


CASES = [
    raw("RaggedRange", starts=i32([0, 5, 9]), limits=i32([3, 1, 2]), deltas=i32([2, 1, -3])),
    gather([OUTER, INNER], floats(6, 2), i32([2, 0, 1, 0])),
    raw("RaggedTensorToSparse", rt_nested_splits=[OUTER, INNER], rt_dense_values=floats(6, 2)),
    to_tensor(-1, floats(6, 2), floats(2), row_splits=[OUTER, INNER]),
    raw(
        "RaggedFillEmptyRows", value_rowids=i64([0, 2, 2]), values=floats(3), nrows=i64(4), default_value=1.0
    ),
    raw("RaggedFillEmptyRowsGrad", reverse_index_map=i64([0, 2]), grad_values=floats(4)),
]

MORE = [
    raw("RaggedRange", starts=f32(0), limits=f32([1, 0.25]), deltas=f32(0.1), Tsplits=tf.int32),
    raw("RaggedRange", starts=i64(1), limits=4, deltas=1),
    raw("RaggedRange", starts=0, limits=3, deltas=i32([1, 0]), raises=True),
    gather([INNER.astype("int32")], ints(6), i64([[1, 1], [0, 2]])),
    gather([INNER], ints(6), i32([3]), raises=True),
    gather([INNER], ints(5), i32([2]), raises=True),
    raw("RaggedTensorToSparse", rt_nested_splits=[i64([0])], rt_dense_values=ints(0), label="empty"),
    to_tensor(i64([5, 2]), ints(6), ints(), row_splits=[INNER]),
    to_tensor(
        [2, -1, 4], ints(3), -1, first_dim_size=[i64(4)], value_rowids=[i64([0, 0, 3]), i64([0, 1, 1])]
    ),
    replace(to_tensor(-1, floats(6), 0.0, row_splits=[i64([1, 1, 6])]), raises=True),
]

test_op = table(CASES)
test_more = pytest.mark.slow(table(MORE))


def test_filling_no_rows_raises_where_tensorflow_changes_the_rank():
    @tf.function(input_signature=[tf.TensorSpec([], tf.int64)])
    def row_ids(count):
        return tf.raw_ops.RaggedFillEmptyRows(
            value_rowids=i64([]), values=floats(0), nrows=count, default_value=1.0
        )[0]

    model = ttf.compile(row_ids)
    assert model(i64(2)).tolist() == row_ids(2).numpy().tolist()
    assert row_ids(0).shape == [0, 1]
    with pytest.raises(ttf.RunError, match="there are no rows"):
        model(i64(0))
