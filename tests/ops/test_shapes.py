import numpy as np
import pytest
import tensorflow as tf

import tvm_tf_frontend as ttf

from .harness import bools, case, fixed, floats, ints, raw, seed, table

seed(__name__)
f32, i32, i64 = np.float32, np.int32, np.int64


def flatten_rows(x):
    return tf.reshape(x, [tf.shape(x)[0], -1])


def gradient_axes(x, y):
    return tf.raw_ops.BroadcastGradientArgs(s0=tf.shape(x), s1=tf.shape(y))


CASES = [
    raw("Shape", input=floats(2, 0, 3), out_type=tf.int64),
    raw("Shape", input=floats()),
    raw("ShapeN", input=[floats(2, dtype="complex64"), floats(3, 4, dtype="complex64")]),
    raw("Size", input=bools(2, 3)),
    raw("Rank", input=ints(2, 3)),
    raw("Reshape", tensor=floats(2, 3, 4), shape=[4, -1]),
    raw("Reshape", tensor=floats(2, 6, dtype="complex64"), shape=fixed([3, -1, 2])),
    raw("Reshape", tensor=ints(1, 1), shape=tf.TensorShape([]).as_list()),
    raw("Reshape", tensor=floats(0, 6), shape=fixed([0, -1, 2], "int64"), label="zero-and-wild"),
    raw("Reshape", tensor=floats(0, 6), shape=[-1, 0, 3], label="literal-zero"),
    case("Reshape", flatten_rows, floats(2, 3, 4)),
    case("Reshape", flatten_rows, floats(0, 3, 4), label="no-rows"),
    raw("Reshape", tensor=floats(2, 3), shape=[4, -1], raises=True),
    raw("Reshape", tensor=floats(2, 3), shape=fixed([-2, -3]), raises=True),
    raw("Reshape", tensor=floats(1), shape=fixed([-1, -1]), raises=True),
    raw("ExpandDims", input=floats(2, 3), axis=-1),
    raw("ExpandDims", input=floats(2, 3), axis=fixed([-2])),
    raw("ExpandDims", input=floats(2), axis=i32(2), raises=True),
    raw("Squeeze", input=floats(1, 3, 1), axis=[-1]),
    raw("Squeeze", input=fixed(floats(1, 3, 1))),
    raw("Squeeze", input=floats(2, 3)),
    raw("Squeeze", input=floats(2, 3), axis=[0], raises=True),
    raw("ConcatOffset", concat_dim=i32(-1), shape=[i32([2, 3]), i32([2, 5]), i32([2, 1])]),
    raw("BroadcastArgs", s0=i32([2, 1, 0]), s1=i32([3, 1])),
    raw("BroadcastArgs", s0=i64([2]), s1=i64([3]), raises=True),
    raw("BroadcastGradientArgs", s0=i32([2, 1, 4, 1]), s1=i32([3, 1, 1])),
    raw("BroadcastGradientArgs", s0=i64([1, 2]), s1=i64([1, 2]), label="equal"),
    case("BroadcastGradientArgs", gradient_axes, floats(1, 3), floats(3)),
    case("BroadcastGradientArgs", gradient_axes, floats(), floats(2, 3)),
    raw("Fill", dims=fixed([2, 3]), value=floats(dtype="complex128")),
    raw("Fill", dims=fixed([2, 0], "int64"), value=True),
    raw("Fill", dims=fixed([2, -1]), value=1.0, raises=True),
    raw("Fill", dims=fixed([2**40, 2**40], "int64"), value=1.0, raises=True, label="overflow"),
    raw("Empty", shape=fixed([2, 3]), dtype=tf.int64, init=True),
    raw("ZerosLike", x=f32([np.nan, 1])),
    raw("OnesLike", x=bools(2, 3)),
    raw("Range", start=i32(3), limit=i32(18), delta=i32(4)),
    raw("Range", start=i64(3), limit=i64(-8), delta=i64(-2)),
    raw("Range", start=i64(-(2**63)), limit=i64(2**63 - 1), delta=i64(2**62), label="huge"),
    raw("Range", start=i32(3), limit=3, delta=1, label="empty"),
    raw("Range", start=f32(0.3), limit=f32(-1.8), delta=f32(-0.3)),
    raw("Range", start=np.float16(0), limit=np.float16(1), delta=np.float16(0.1)),
    case("Range", lambda x: tf.range(tf.shape(x)[1]), floats(2, 5)),
    raw("Range", start=i32(3), limit=i32(1), delta=1, raises=True),
    raw("Range", start=f32(0), limit=f32(1), delta=f32(0), raises=True),
    raw("LinSpace", start=f32(1), stop=f32(-2), num=i32(7)),
    raw("LinSpace", start=np.float64(1), stop=np.float64(2), num=1),
    raw("OneHot", indices=i32([[0, 3], [-1, 4]]), depth=i32(4), on_value=f32(5), off_value=f32(-1), axis=1),
    raw("OneHot", indices=np.uint8(2), depth=300, on_value=True, off_value=False),
    raw("OneHot", indices=ints(2), depth=i32(-1), on_value=1, off_value=0, raises=True),
]

test_op = table(CASES)


def test_squeeze_refuses_an_unknown_dimension_of_one():
    with tf.Graph().as_default() as graph:
        tf.squeeze(tf.compat.v1.placeholder("float32", [None, 1, 3]))
    with pytest.raises(ttf.Error, match="changes the result's rank"):
        ttf.compile(graph.as_graph_def())(floats(1, 1, 3))


def test_shape_arithmetic_emits_no_kernel():
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder("float32", [None, None, 8])
        shape = tf.shape(x)
        tf.reshape(x, tf.concat([[shape[0] * tf.gather(shape, 1)], [-1], shape[2:] // 2], 0))
    module, _ = ttf.from_tensorflow(graph.as_graph_def())
    assert "call_tir" not in module["main"].script()
