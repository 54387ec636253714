"""Graphs that were frozen with writes in them. Each call must answer as the first did before freezing."""

import numpy as np
import pytest
import tensorflow as tf

import tvm_tf_frontend as ttf

from .support import answers, assert_same, build, placeholder, v1

X = np.array([[1, -2, 3], [0.5, 4, -1]], np.float32)
WRITES = {"sub": v1.assign_sub, "add": v1.assign_add, "assign": v1.assign}


def frozen(graph_def, outputs):
    with tf.Graph().as_default(), v1.Session() as session:
        tf.import_graph_def(graph_def, name="")
        session.run("init")
        return v1.graph_util.convert_variables_to_constants(session, graph_def, outputs)


def check(function, runs, version=1):
    graph_def, outputs = build(function, version)
    expected = [answers(graph_def, outputs, [feeds], initialise=True)[0] for feeds in runs]
    graph_def = frozen(graph_def, outputs)
    with pytest.warns(ttf.GraphWarning, match="writes to the constant 'mean'"):
        model = ttf.compile(graph_def, outputs=outputs)
    assert not model.get_state()
    assert_same([[*model.run(feeds).values()] for feeds in runs], expected)
    return graph_def, outputs, expected


def moving_mean(is_resource=False):
    return v1.Variable([0.5, -1, 2], name="mean", use_resource=is_resource)


def normalised(write, is_resource=False):
    x, mean = placeholder("x", shape=[None, 3]), moving_mean(is_resource)

    def learn():
        batch = tf.reduce_mean(x, 0)
        with tf.control_dependencies([write(mean, 0.1 * (mean - batch)).op]):
            return x - batch

    return tf.cond(placeholder("training", tf.bool), learn, lambda: x - mean)


RUNS = [{"x": X, "training": flag} for flag in (False, True, False)]


@pytest.mark.parametrize("write", ["sub", "assign", pytest.param("add", marks=pytest.mark.slow)])
def test_a_write_under_a_training_flag(write):
    graph_def, outputs, expected = check(lambda: normalised(WRITES[write]), RUNS)
    assert "RefSwitch" in {node.op for node in graph_def.node}
    with pytest.warns(ttf.GraphWarning):
        assert_same(answers(ttf.export_graph(graph_def, outputs=outputs), outputs, RUNS), expected)


@pytest.mark.parametrize("version", [1, 2])
def test_a_write_to_what_was_a_resource(version):
    def write(mean, amount):
        return tf.raw_ops.AssignSubVariableOp(resource=mean.handle, value=amount)

    def as_tensor(mean, amount):
        with tf.control_dependencies([write(mean, amount)]):
            return tf.constant(0)

    check(lambda: normalised(as_tensor, is_resource=True), RUNS, version)


def test_later_nodes_of_the_call_see_the_write():
    def function():
        x, mean = placeholder("x", shape=[None, 3]), moving_mean()
        updated = v1.assign_sub(mean, x[0])
        with tf.control_dependencies([updated]):
            return x - mean, updated * 2

    check(function, [{"x": X}] * 2)


def test_a_write_in_a_loop():
    def function():
        x, mean = placeholder("x", shape=[None, 3]), moving_mean()

        def body(i, total):
            return i + 1, total + v1.assign_add(mean, total)

        return tf.while_loop(lambda i, _: i < 3, body, (0, x[0]), parallel_iterations=1)[1]

    check(function, [{"x": X}] * 2)


def test_a_write_to_an_input_is_refused():
    graph_def, outputs = build(lambda: v1.assign_sub(moving_mean(), X[0]))
    with pytest.raises(ttf.GraphError, match="not a variable"):
        ttf.from_tensorflow(graph_def, inputs=["mean"], outputs=outputs, shape={"mean": [3]})
