import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format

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


CASES = [
    raw("Where", condition=bools(3, 4, 2)),
    case("Where", tf.boolean_mask, floats(3, 2), np.zeros(3, bool), label="none"),
    raw("Unique", x=ints(70), out_idx=tf.int64),
    raw("UniqueWithCounts", x=f32([2, nan, 0, -0.0, nan, 2, inf])),
    raw("UniqueV2", x=ints(2, 9, low=0, high=2), axis=[-1]),
    raw("UniqueWithCountsV2", x=bools(5), axis=ints(0)),
    raw("ListDiff", x=f32([3, nan, 1, 3, 7, 9]), y=f32([7, nan, 1])),
    raw("TopKV2", input=ints(3, 40), k=5),
    raw("TopKV2", input=ints(4, 30), k=i32(7), sorted=False, label="heap"),
    raw("TopKV2", input=floats(3), k=i32(4), raises=True),
    case("TopKV2", lambda x: tf.argsort(x, axis=0, stable=True), ints(37, 2)),
    raw("NthElement", input=floats(3, 9), n=2, reverse=True),
    raw("InTopK", predictions=floats(6, 4), targets=ints(6, low=0, high=4), k=2),
    raw("InTopKV2", predictions=f32([[1, 1], [nan, 2], [1, 2], [0, 1]]), targets=i64([1, 1, 2, 0]), k=i64(1)),
    raw("LowerBound", sorted_inputs=f32([[1, 2, 2, 5]]), values=f32([[2, nan, 0, 9]])),
    raw("UpperBound", sorted_inputs=f32([[1, 2, 2, 5]]), values=f32([[2, nan, 0, 9]]), out_type=tf.int64),
]

MORE = [
    raw("Where", condition=f32([0, nan, -0.0, 2])),
    raw("Where", condition=bools(0, 2), label="empty"),
    raw("Unique", x=ints(0), label="empty"),
    raw("ListDiff", x=ints(3), y=ints(0), out_idx=tf.int64),
    raw("TopKV2", input=floats(2, 2, 150, dtype="float16"), k=i32(100), index_type=tf.int64),
    raw("TopKV2", input=f32([-inf, -inf, inf]), k=3),
    raw("TopKV2", input=floats(2, 3), k=0),
    raw("TopKV2", input=floats(5), k=i32(5), sorted=False, label="whole-heap"),
    raw("NthElement", input=ints(9), n=i32(8)),
    raw("NthElement", input=ints(9), n=i32(9), raises=True),
    raw("UpperBound", sorted_inputs=ints(2, 0), values=ints(2, 3), label="empty"),
]

test_op = table(CASES)
test_more = pytest.mark.slow(table(MORE))
# In a table of its own, as it lowers the version of the whole graph.
test_old_op = table([case("TopK", old_top_k, floats(2, 5), reference=lambda x: tf.nn.top_k(x, 2))])
