"""Variables that outlive a call."""

import numpy as np
import pytest
import tensorflow as tf

import tvm_tf_frontend as ttf

from ..ops.dialects import tf1_control_flow

COUNT = tf.TensorSpec([], tf.int32)


def test_writes_in_loops_and_branches_persist():
    total, evens = tf.Variable(1.0), tf.Variable([0, 0])

    @tf.function(input_signature=[COUNT])
    def step(count):
        before = total.read_value()
        for i in tf.range(count):
            total.assign(total * 2 + 1)
            if i % 2 == 0:
                evens.assign_add([1, i])
        return before, total.read_value(), evens.read_value()

    model = ttf.compile(step)
    for count in (3, 0, 4):
        np.testing.assert_equal(list(model(count)), [x.numpy() for x in step(count)])


def test_ref_variables_follow_control_edges():
    with tf.Graph().as_default() as graph, tf1_control_flow():
        count = tf.compat.v1.placeholder(tf.int32, [], "count")
        total = tf.compat.v1.Variable(1, use_resource=False)

        def body(i):
            with tf.control_dependencies([tf.compat.v1.assign_add(total, i)]):
                return [i + 1]

        with tf.control_dependencies(tf.nest.flatten(tf.while_loop(lambda i: i < count, body, [0]))):
            result = tf.compat.v1.assign_sub(total, 1)
        model = ttf.compile(graph.as_graph_def(), outputs=[result.name])
        with tf.compat.v1.Session() as session:
            session.run(total.initializer)
            assert [model(k) for k in (4, 0, 5)] == [session.run(result, {count: k}) for k in (4, 0, 5)]


def test_a_call_that_raises_changes_nothing():
    total = tf.Variable(0)

    @tf.function(input_signature=[COUNT])
    def add(amount):
        total.assign_add(amount)
        tf.debugging.assert_less(total, 10, message="too much")
        return total.read_value()

    model = ttf.compile(add)
    assert model(4) == 4
    with pytest.raises(ttf.Error, match="too much"):
        model(7)
    assert model(5) == 9


def test_a_variable_may_grow():
    log = tf.Variable([0], shape=[None])

    @tf.function(input_signature=[COUNT])
    def append(value):
        return log.assign(tf.concat([log, [value]], 0)).read_value()

    model = ttf.compile(append)
    assert [model(k).tolist() for k in (5, 6)] == [[0, 5], [0, 5, 6]]


def test_a_variable_without_a_value_is_refused():
    with tf.Graph().as_default() as graph:
        weights = tf.compat.v1.Variable(tf.random.normal([2]), name="weights")
        result = weights * 2
    with pytest.raises(ttf.Error, match=r"'weights'.*checkpoint"):
        ttf.from_tensorflow(graph.as_graph_def(), outputs=[result.name])
