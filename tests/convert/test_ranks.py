"""Tensors whose rank is known only at run time, until a later op settles it."""

import numpy as np
import pytest
import tensorflow as tf

import tvm_tf_frontend as ttf
from tvm_tf_frontend.runtime.interface import ATTRIBUTE, Interface

from ..graph.support import answers, assert_same, build, placeholder, v1
from ..ops.harness import floats, ints, run_compiled

slow = pytest.mark.slow
W, TABLE = floats(4, 2), floats(5, 2)
BATCHES = [floats(n, 1, 4) for n in (1, 3, 0)]


def check(function, shapes, runs, version=2):
    """`function` takes placeholders of these shapes. It must fail where TensorFlow does, and only there."""
    names = [f"in{index}" for index in range(len(shapes))]
    runs = [dict(zip(names, arrays, strict=True)) for arrays in runs]
    dtypes = [array.dtype for array in runs[0].values()]
    graph_def, outputs = build(lambda: function(*map(placeholder, names, dtypes, shapes)), version)
    model = ttf.compile(graph_def, inputs=names, outputs=outputs)

    def run(feeds):
        try:
            return [*model.run(feeds).values()]
        except ttf.RunError:
            return None

    expected = answers(graph_def, outputs, runs, initialise=True)
    assert any(expected)
    assert_same([*map(run, runs)], expected)
    return model


def reshaped(x):
    return tf.reshape(tf.nn.relu(tf.squeeze(x)) * 2 + W[:, 0], [-1, 4]) @ W


def settled_in_several_ways(x):
    s = tf.squeeze(x)
    return s + x, tf.reduce_sum(s - tf.reduce_max(s)), tf.size(s), tf.rank(s), tf.shape(s)


def normalised(x):
    return tf.reshape(tf.nn.softmax(tf.transpose(tf.squeeze(x))), [-1])


def first_size(x):
    s = tf.squeeze(x)
    return tf.reshape(s, [tf.shape(s)[0], -1])


def two_squeezes(x):
    return tf.reshape(tf.squeeze(x) * tf.squeeze(tf.squeeze(x[:, :, :1]) + 1)[..., None], [-1])


def needs_a_matrix(x):
    s = tf.squeeze(x)
    doubled = s * 2
    return s @ W, tf.reduce_sum(doubled)


def asserted(x):
    s = tf.squeeze(x)
    with tf.control_dependencies([tf.debugging.Assert(tf.reduce_sum(s * 0 + 1) > 0, [s])]):
        return tf.reshape(s, [-1])


def in_a_loop(x):
    def body(i, total):
        return i + 1, tf.reshape(tf.tanh(tf.squeeze(total)) + tf.squeeze(x), [-1, 1, 4])

    return tf.while_loop(lambda i, _: i < 3, body, (0, x))[1]


def through_a_branch(x):
    s = tf.squeeze(x)
    chosen = tf.cond(tf.size(x) > 4, lambda: tf.exp(s), lambda: -s)
    return tf.reshape(chosen, [-1]), tf.cond(
        tf.size(x) > 0, lambda: tf.reduce_sum(tf.squeeze(x)), lambda: 0.0
    )


@pytest.mark.parametrize(
    ("function", "version"),
    [
        *((f, 2) for f in (reshaped, settled_in_several_ways, in_a_loop)),
        *(pytest.param(f, 2, marks=slow) for f in (normalised, first_size, two_squeezes, through_a_branch)),
        *(pytest.param(f, 1, marks=slow) for f in (asserted, in_a_loop, through_a_branch)),
        *(pytest.param(f, 2, marks=slow) for f in (asserted, needs_a_matrix)),
    ],
)
def test_squeeze_with_a_batch_of_one(function, version):
    batches = BATCHES[:2] if function is first_size else BATCHES
    check(function, [[None, 1, 4]], [[x] for x in batches], version)


def test_squeeze_changes_how_the_other_dims_broadcast():
    runs = [[floats(*shape)] for shape in [(3, 1), (1, 3), (1, 1), (2, 3), (3, 2)]]
    check(lambda x: tf.squeeze(x) + floats(2, 3), [[None, None]], runs)


@slow
def test_squeezed_indices_into_a_variable():
    def lookup(ids):
        return tf.reshape(tf.gather(v1.Variable(TABLE, use_resource=True), tf.squeeze(ids)), [-1, 2])

    check(lookup, [[None, 1]], [[ints(n, 1, low=0, high=5)] for n in (1, 3)])


@slow
def test_under_plain_tvm():
    graph_def, outputs = build(lambda: reshaped(placeholder("x", shape=[None, 1, 4])))
    feeds = {"x": BATCHES[0]}
    assert_same([run_compiled(graph_def, feeds, outputs, "stock")], answers(graph_def, outputs, [feeds]))


def convert(function):
    graph_def, outputs = build(lambda: function(placeholder("x", shape=[None, 1, 4])))
    return ttf.from_tensorflow(graph_def, outputs=outputs)[0]


def test_the_batch_stays_provably_the_same():
    def function(x):
        return tf.zeros([tf.shape(reshaped(x))[0] - tf.shape(x)[0] + 3])

    assert Interface.from_json(str(convert(function).attrs[ATTRIBUTE])).outputs[0].shape == (3,)


@pytest.mark.parametrize("function", [needs_a_matrix, lambda x: tf.nn.dropout(tf.exp(tf.squeeze(x)), 0.5)])
def test_one_case_needs_no_branch(function):
    assert [" if " in convert(each)["main"].script() for each in (function, reshaped)] == [False, True]


def test_a_rank_that_nothing_settles_is_checked():
    graph_def, outputs = build(lambda: tf.exp(tf.squeeze(placeholder("x", shape=[None, 1, 4]))))
    model = ttf.compile(graph_def, outputs=outputs)
    with pytest.raises(ttf.RunError, match=r"'Squeeze'.*give the op its `axis`"):
        model(BATCHES[0])
    assert_same([[model(BATCHES[1])]], answers(graph_def, outputs, [{"x": BATCHES[1]}]))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, shape: tf.raw_ops.MatMul(a=-tf.reshape(x, shape), b=W),
        pytest.param(lambda x, shape: tf.reshape(tf.reduce_sum(tf.reshape(x, shape), -1), [-1]), marks=slow),
        pytest.param(lambda x, shape: tf.reduce_sum(tf.fill(tf.abs(shape), x[0])), marks=slow),
    ],
)
def test_a_shape_of_unknown_length(function):
    shapes = [[2, 4], [-1, 4], [8], [2, 2, 2], [3, 4]]
    check(function, [[8], [None]], [[floats(8), np.int32(shape)] for shape in shapes])


def test_a_case_that_cannot_be_compiled_is_refused_and_not_left_out():
    def only_vectors(b, x):
        if x.rank > 1:
            raise ttf.UnsupportedError("not a vector")
        return x

    graph_def, outputs = build(lambda: tf.sin(tf.squeeze(placeholder("x", shape=[None, 4]))))
    with pytest.raises(ttf.UnsupportedError, match="not a vector"):
        ttf.from_tensorflow(graph_def, outputs=outputs, rules={"Sin": only_vectors})


def test_a_shape_of_unknown_length_that_nothing_settles_is_refused():
    graph_def, outputs = build(lambda: -tf.reshape(W, placeholder("shape", tf.int32, [None])))
    with pytest.raises(ttf.UnsupportedError, match=r"'Reshape'.*must have a known length"):
        ttf.from_tensorflow(graph_def, outputs=outputs)
