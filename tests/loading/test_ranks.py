"""Inputs that declare no rank."""

import ast
import logging
import re

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.compiler.xla import xla_data_pb2

import tvm_tf_frontend as ttf
from tvm_tf_frontend.tf.load import load
from tvm_tf_frontend.tf.proto.shapes import Inference

from ..graph.support import answers, assert_same, build
from .support import W, X, shapes, v1

FILTERS = np.linspace(-1, 1, 24, dtype=np.float32).reshape(2, 2, 3, 2)
IMAGE = np.linspace(-2, 2, 96, dtype=np.float32).reshape(2, 4, 4, 3)


def fed(name="x", dtype=tf.float32, shape=None):
    return v1.placeholder(dtype, shape, name)


def rows():
    return fed("rows", shape=[None, 3])


def convolved(x):
    return tf.nn.conv2d(x, FILTERS, 1, "SAME")


def dropout_tf1(x, keep_prob):
    return x / keep_prob * tf.floor(keep_prob + tf.random.uniform(tf.shape(x)))


def repeated(step, start, count=2):
    return tf.while_loop(lambda i, _: i < count, lambda i, x: (i + 1, step(x)), (0, start))[1]


def asserted(x):
    with tf.control_dependencies([v1.assert_rank(x, 3)]):
        return -x


def ranks(source):
    return {name: len(dims) for name, dims in shapes(source).items() if name != "rows"}


DECIDED = {
    "convolution": (lambda: convolved(tf.cast(fed(dtype=tf.uint8), tf.float32) / 255 - X[0]), {"x": 4}),
    "pooling": (lambda: tf.nn.max_pool3d(tf.identity(fed()), 2, 2, "SAME"), {"x": 5}),
    "expanded": (lambda: convolved(fed()[None]), {"x": 3}),
    "matmul": (lambda: tf.nn.relu(fed()) @ W, {"x": 2}),
    "matmul-then-transpose": (lambda: tf.transpose(fed() @ W, [1, 0, 2]), {"x": 3}),
    "call": (lambda: tf.function(convolved, autograph=False)(fed()), {"x": 4}),
    "string": (lambda: tf.io.decode_jpeg(fed(dtype=tf.string)), {"x": 0}),
    "assertion": (lambda: asserted(fed()), {"x": 3}),
    "shape": (lambda: convolved(tf.ones(tf.shape(fed()))), {"x": 4}),
    "dropout-tf1": (lambda: dropout_tf1(convolved(fed()), fed("keep")), {"x": 4, "keep": 0}),
    "dropout-tf2": (lambda: v1.nn.dropout(rows(), keep_prob=fed("keep")), {"keep": 0}),
    "one-by-another": (lambda: tf.concat([fed("a"), convolved(fed())], 0), {"a": 4, "x": 4}),
    "after-dropout": (lambda: convolved(tf.nn.dropout(fed(), fed("rate"))), {"x": 4, "rate": 0}),
}


@pytest.mark.parametrize("name", DECIDED)
def test_uses_decide_a_rank(name):
    function, expected = DECIDED[name]
    graph_def, outputs = build(function)
    assert ranks(load(graph_def, outputs=outputs)) == expected


def branching():
    x, keep = fed(), fed("keep")
    return tf.cond(fed("training", tf.bool), lambda: dropout_tf1(convolved(x), keep), lambda: -convolved(x))


def looping():
    x = rows()
    return repeated(lambda state: tf.tanh(state @ (W @ W.T) + x), fed("state"), fed("count", tf.int32))


@pytest.mark.parametrize("version", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("function", "runs"),
    [
        (branching, [{"x": IMAGE, "keep": np.float32(1), "training": flag} for flag in (True, False)]),
        (looping, [{"rows": X, "state": -X, "count": np.int32(3)}]),
    ],
)
def test_in_branches_and_loops(function, runs, version):
    graph_def, outputs = build(function, version)
    model = ttf.compile(graph_def, outputs=outputs)
    assert_same([[*model.run(feeds).values()] for feeds in runs], answers(graph_def, outputs, runs))


def test_a_guess_is_logged_checked_and_can_be_overridden(caplog):
    function = tf.function(lambda x: x @ W, input_signature=[tf.TensorSpec(None)], autograph=False)
    with caplog.at_level(logging.INFO, "tvm_tf_frontend"):
        model = ttf.compile(function)
    assert "'x' is taken to have rank 2, from node 'matmul' (BatchMatMulV2)" in caplog.text
    np.testing.assert_allclose(model(X), function(X))
    with pytest.raises(ttf.UsageError, match="rank 3, not 2"):
        model(X[None])
    assert ranks(load(function, shape={"x": [1, None, 3]})) == {"x": 3}


def test_a_default_value_decides_what_is_left_open():
    graph_def, outputs = build(lambda: rows() * v1.placeholder_with_default(X[0], None, "x"))
    assert ranks(load(graph_def, inputs=["rows", "x"], outputs=outputs)) == {"x": 1}


def sampled(probabilities):
    return tf.floor(probabilities + tf.random.uniform(tf.shape(probabilities)))


OPEN = {
    "scale": (lambda: convolved(fed("rows", shape=[1, 4, 4, 3]) * fed()), {"x": 0}),
    "image": (lambda: convolved(fed() - IMAGE[:1, :1, :1]), {"x": 4}),
    "two-images": (lambda: convolved(fed() + fed("y")), {"x": 4, "y": 4}),
    "reshaped": (lambda: tf.reshape(fed(), [-1, 3]) @ W, {"x": 1}),
    "squeezed": (lambda: convolved(tf.squeeze(fed())), {"x": 4}),
    "reduced": (lambda: tf.reduce_sum(fed(), 2), {"x": 3}),
    "carried": (lambda: (lambda x: repeated(lambda state: state + x, fed()))(rows()), {"x": 2}),
    "not-dropout": (lambda: sampled(fed()), {"x": 1}),
}


@pytest.mark.parametrize("name", OPEN)
def test_an_open_rank_is_asked_for_with_an_example_that_works(name):
    function, expected = OPEN[name]
    graph_def, outputs = build(function)
    with pytest.raises(ttf.UsageError, match=r"--shape 'x:\[") as error:
        load(graph_def, outputs=outputs)
    shape = ast.literal_eval(re.search(r"shape=(\{.*\})", str(error.value))[1])
    assert {key: len(dims) for key, dims in shape.items()} == expected
    ttf.from_tensorflow(graph_def, outputs=outputs, shape=shape)


def test_a_shape_function_that_dies_on_a_wrong_rank_is_not_asked():
    axes = xla_data_pb2.DotDimensionNumbers(lhs_contracting_dimensions=[1], rhs_contracting_dimensions=[0])
    graph_def, outputs = build(lambda: xla.dot_general(fed(), W, axes, use_v2=True))
    with pytest.raises(ttf.UsageError, match="what rank 'x' has"):
        load(graph_def, outputs=outputs)


def test_each_input_costs_only_the_nodes_that_it_decides(monkeypatch):
    def chain():
        x = rows()
        for index in range(30):
            x = tf.nn.relu(x + tf.raw_ops.MatMul(a=fed(f"x{index}"), b=W.T))
        return x

    graph_def, outputs = build(chain)
    visits, infer_node = [], Inference.infer_node
    monkeypatch.setattr(Inference, "infer_node", lambda *a, **k: visits.append(a) or infer_node(*a, **k))
    assert set(ranks(load(graph_def, outputs=outputs)).values()) == {2}
    assert len(visits) < 4 * len(graph_def.node)
