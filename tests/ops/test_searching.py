import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format

import tvm_tf_frontend as ttf

from .harness import bools, case, floats, ints, raw, seed, table

seed(__name__)
f32, i32, i64 = np.float32, np.int32, np.int64
nan, inf = np.nan, np.inf


def old_top_k(x):
    """TopK exists only in graphs from before version 7, and TensorFlow can no longer run it."""
    old = """
        node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } } }
        node { name: "top" op: "TopK" input: "x"
               attr { key: "T" value { type: DT_FLOAT } } attr { key: "k" value { i: 2 } } }
        versions { producer: 6 }
    """
    return tf.import_graph_def(text_format.Parse(old, tf.compat.v1.GraphDef()), {"x": x}, ["top:0", "top:1"])


def with_ties(dtype):
    """Rows long enough for a radix sort, over the dtype's whole range."""
    if dtype.startswith("float"):
        values = [*floats(20), 0, -0.0, inf, -inf, np.finfo(dtype).max, np.finfo(dtype).tiny, 1, 1 + 1e-12]
    else:
        limits = np.iinfo(dtype)
        values = [
            *ints(20, low=limits.min, high=min(limits.max, 2**63), dtype=dtype),
            limits.min,
            limits.max,
            0,
            1,
        ]
    return np.array(values, dtype)[ints(2, 150, low=0, high=len(values))]


def whole_top_k(x):
    return tf.nn.top_k(x, tf.shape(x)[-1])


CASES = [
    raw("Where", condition=bools(3, 4, 2)),
    case("Where", tf.boolean_mask, floats(3, 2), np.zeros(3, bool), label="none"),
    raw("Unique", x=ints(70), out_idx=tf.int64),
    raw("UniqueWithCounts", x=f32([2, nan, 0, -0.0, nan, 2, inf])),
    raw("Unique", x=ints(3000, low=-999, high=999, dtype="int64") << 40, label="collisions"),
    raw("Unique", x=np.float64([nan, -0.0, 1, 0] * 50), label="nans"),
    raw("UniqueV2", x=ints(2, 9, low=0, high=2), axis=[-1]),
    raw("UniqueWithCountsV2", x=bools(5), axis=ints(0)),
    raw("ListDiff", x=f32([3, nan, 1, 3, 7, 9]), y=f32([7, nan, 1])),
    raw("TopKV2", input=ints(3, 40), k=5),
    raw("TopKV2", input=ints(4, 30), k=i32(7), sorted=False, label="heap"),
    raw("TopKV2", input=floats(3), k=i32(4), raises=True),
    case("TopKV2", lambda x: tf.argsort(x, axis=0, stable=True), ints(37, 2)),
    *(case("TopKV2", whole_top_k, with_ties(t), label=f"radix-{t}") for t in ("float32", "int64", "uint8")),
    case("TopKV2", whole_top_k, ints(3, 40, low=0, high=3) << 16, label="radix-one-digit"),
    raw("NthElement", input=floats(3, 9), n=2, reverse=True),
    raw("InTopK", predictions=floats(6, 4), targets=ints(6, low=0, high=4), k=2),
    raw("InTopKV2", predictions=f32([[1, 1], [nan, 2], [1, 2], [0, 1]]), targets=i64([1, 1, 2, 0]), k=i64(1)),
    raw("LowerBound", sorted_inputs=f32([[1, 2, 2, 5]]), values=f32([[2, nan, 0, 9]])),
    raw("UpperBound", sorted_inputs=f32([[1, 2, 2, 5]]), values=f32([[2, nan, 0, 9]]), out_type=tf.int64),
    raw("Unique", x=np.float16([0, -0.0, 1, 0, -0.0]), label="two-zeros"),
]

MORE = [
    raw("Where", condition=f32([0, nan, -0.0, 2])),
    raw("Where", condition=bools(0, 2), label="empty"),
    raw("Unique", x=ints(0), label="empty"),
    raw("ListDiff", x=ints(3), y=ints(0), out_idx=tf.int64),
    raw("TopKV2", input=floats(2, 2, 150, dtype="float16"), k=i32(100), index_type=tf.int64),
    raw("TopKV2", input=f32([-inf, -inf, inf]), k=3),
    raw("TopKV2", input=floats(2, 3), k=0),
    *(
        case("TopKV2", whole_top_k, with_ties(dtype), label=f"radix-{dtype}")
        for dtype in ("float16", "float64", "int8", "int32", "uint32", "uint64")
    ),
    # Adding 0 leaves no -0.0, which TensorFlow hashes apart from 0.0 in float16 alone.
    *(raw("Unique", x=with_ties(dtype)[0] + 0, label=dtype) for dtype in ("float16", "int8", "uint64")),
    raw("TopKV2", input=floats(5), k=i32(5), sorted=False, label="whole-heap"),
    raw("NthElement", input=ints(9), n=i32(8)),
    raw("NthElement", input=ints(9), n=i32(9), raises=True),
    raw("UpperBound", sorted_inputs=ints(2, 0), values=ints(2, 3), label="empty"),
    *(
        raw("UniqueV2", x=np.float16([[0], [-0.0], [0]]).repeat(n, 1), axis=[0], label=f"zeros-{n}")
        for n in (1, 2)
    ),
]

test_op = table(CASES)
test_more = pytest.mark.slow(table(MORE))
# In a table of its own, as it lowers the version of the whole graph.
test_old_op = table([case("TopK", old_top_k, floats(2, 5), reference=lambda x: tf.nn.top_k(x, 2))])


@pytest.mark.parametrize("length", [9, 90])
def test_nan_of_either_sign_sorts_as_the_greatest(length):
    x = f32([nan, inf, -nan, -1, 2, -inf])[ints(length, low=0, high=6)]
    model = ttf.compile(tf.function(whole_top_k, [tf.TensorSpec([None])]))
    _, order = model(x)
    np.testing.assert_array_equal(order, np.lexsort([-np.nan_to_num(x), ~np.isnan(x)]))
