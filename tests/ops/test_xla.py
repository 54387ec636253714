import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops as xla
from tensorflow.compiler.xla import xla_data_pb2

import tvm_tf_frontend as ttf

from .harness import assert_same, bools, case, fixed, floats, ints, raw, seed, table

seed(__name__)
SPECIAL = np.float32([0, -0.0, np.nan, 1, -np.nan, -np.inf, -1, np.inf, -2])


def distinct(*shape, dtype="float32"):
    return np.argsort(floats(*shape), axis=None).reshape(shape).astype(dtype)


def same_bits(ours, theirs):
    assert_same(*([x.view(f"uint{8 * x.itemsize}") for x in side] for side in (ours, theirs)))


def pad(x, low, high, interior, **options):
    return case("XlaPad", xla.xla_pad, x, np.ones([], x.dtype), *map(fixed, (low, high, interior)), **options)


def constant_pad(x, *widths, **options):
    return case("XlaPad", lambda x: xla.xla_pad(x, 7.0, *widths), x, **options)


def broadcast(x, y, axes, **options):
    return case("XlaBroadcastHelper", xla.xla_broadcast_helper, x, y, fixed(axes), **options)


def gather(x, indices, sizes, label="", raises=False, **numbers):
    message = xla_data_pb2.GatherDimensionNumbers(**numbers).SerializeToString()

    def build(x, indices):
        return xla.xla_gather(x, indices, tf.constant(sizes, indices.dtype), message, False)

    return case("XlaGather", build, x, indices, label=label, raises=raises)


def xla_top_k(x, **attributes):
    search = tf.function(lambda x: tf.raw_ops.ApproxTopK(input=x, **attributes), jit_compile=True)
    return case("ApproxTopK", search, x)


def candidates(shape, k, **attributes):
    return xla_top_k(fixed(distinct(*shape)), k=k, is_max_k=False, aggregate_to_topk=False, **attributes)


ROWS = {"offset_dims": [1], "collapsed_slice_dims": [0], "start_index_map": [0], "index_vector_dim": 1}
ROWS_MESSAGE = xla_data_pb2.GatherDimensionNumbers(**ROWS).SerializeToString()

CASES = [
    case("XlaOptimizationBarrier", lambda *x: xla.xla_optimization_barrier(x), floats(2, 3), ints(4)),
    case("XlaSharding", lambda x: xla.xla_sharding(x, unspecified_dims=[0]), floats(2, 3)),
    broadcast(floats(3), floats(2, 3, 4), [1]),
    broadcast(ints(2, 3, 4), ints(2, 4), [0, 2]),
    broadcast(floats(2, 3), floats(), [], label="scalar"),
    broadcast(floats(2, 3), floats(1, 3), [], label="equal-ranks"),
    broadcast(floats(2, 3), floats(3), [], raises=True),
    broadcast(floats(2, 3), floats(3), [2], raises=True),
    broadcast(floats(2, 3, 3), floats(3, 3), [2, 1], raises=True),
    pad(floats(3, 4), [1, 0], [2, 1], [0, 2]),
    pad(ints(4, 5), [-2, 1], [1, -3], [2, 1], label="crops"),
    pad(floats(2, dtype="complex64"), [-3], [4], [0], label="crops-all"),
    pad(floats(0, 2), [1, 0], [2, 0], [3, 1], label="empty"),
    constant_pad(floats(2, 3), [1, 0], [0, 2], [0, 0], label="edges"),
    constant_pad(floats(3, 3), [-1, 2], [0, -1], [1, 0], label="constant"),
    pad(floats(2), [-3], [0], [0], raises=True),
    pad(floats(2), [0], [0], [-1], raises=True),
    gather(floats(5, 3), np.int32([4, -1, 9, 2]), [1, 3], "rows", **ROWS),
    gather(floats(5, 3), ints(0, 1), [1, 2], "no-indices", **ROWS),
    gather(
        ints(6, 7, 3),
        ints(4, 2, 5, low=-2, dtype="int64"),
        [2, 3, 2],
        "windows",
        offset_dims=[0, 2, 4],
        start_index_map=[1, 0],
        index_vector_dim=1,
    ),
    gather(
        bools(4, 5), np.int32([3, 1]), [1, 1], "element", collapsed_slice_dims=[0, 1], start_index_map=[0, 1]
    ),
    gather(
        floats(5, 2, 4),
        ints(1, 3, 2, low=0, high=5),
        [1, 1, 4],
        "batched",
        offset_dims=[2],
        collapsed_slice_dims=[0],
        start_index_map=[0],
        operand_batching_dims=[1],
        start_indices_batching_dims=[2],
    ),
    case(
        "XlaGather",
        lambda *operands: xla.xla_gather(*operands, ROWS_MESSAGE, True),
        floats(5, 3),
        np.int32([0, 2, 7]),
        fixed([1, 2]),
        label="fed-sizes",
    ),
    gather(floats(5, 3), ints(2), [1, 4], raises=True, **ROWS),
    gather(floats(5, 3), ints(2, 2), [1, 3], raises=True, **ROWS),
    case("XlaSort", xla.xla_sort, floats(2, 3, 17)),
    case("XlaSort", xla.xla_sort, ints(40, dtype="int64")),
    case("XlaSort", xla.xla_sort, bools(2, 9), label="bool"),
    case("XlaSort", xla.xla_sort, floats(2, 0), label="empty"),
    case("XlaSort", xla.xla_sort, floats(3, 9, dtype="bfloat16"), label="bfloat16"),
    *(
        case("XlaSort", xla.xla_sort, SPECIAL.astype(dtype), check=same_bits, label=f"total-order-{dtype}")
        for dtype in ("float16", "float32", "float64")
    ),
    case("XlaSort", xla.xla_sort, floats(), raises=True),
    case("XlaKeyValueSort", xla.xla_key_value_sort, distinct(3, 20, dtype="uint8"), floats(3, 20)),
    case("XlaKeyValueSort", xla.xla_key_value_sort, SPECIAL, np.arange(9), label="total-order"),
    case("XlaKeyValueSort", xla.xla_key_value_sort, floats(3), ints(4), raises=True),
    raw("ApproxTopK", input=floats(3, 300), k=5),
    raw("ApproxTopK", input=floats(3, 300), k=5, aggregate_to_topk=False),
    xla_top_k(floats(9, 2, 3), k=4, reduction_dimension=0),
    xla_top_k(floats(2, 9), k=4, is_max_k=False),
    raw("ApproxTopK", input=distinct(2, 30, dtype=ml_dtypes.bfloat16), k=1, label="bfloat16"),
    raw("ApproxTopK", input=np.arange(40, dtype="float32") % 2, k=5, label="ties"),
    raw("ApproxTopK", input=floats(2), k=3, raises=True),
    candidates([2, 50], 3),
    candidates([2, 300], 1),
    candidates([2, 300], 20),
    candidates([2, 300], 4, recall_target=1.0),
    candidates([2, 3000], 20, recall_target=0.9),
    candidates([2, 700], 10, reduction_input_size_override=100_000),
    candidates([5000], 10),
]

test_op = table(CASES)


def test_candidates_of_an_unknown_length_are_refused():
    @tf.function(input_signature=[tf.TensorSpec([2, None])])
    def search(x):
        return tf.raw_ops.ApproxTopK(input=x, k=3, is_max_k=False, aggregate_to_topk=False)

    with pytest.raises(ttf.UnsupportedError, match="aggregate_to_topk"):
        ttf.from_tensorflow(search)
