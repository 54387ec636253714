"""Choosing inputs, outputs and shapes."""

import numpy as np
import pytest
import tensorflow as tf

from tvm_tf_frontend.errors import UsageError
from tvm_tf_frontend.tf.load import load

from .support import DENSE_OF_X, W, X, check, dense, graph_def, node, ops, run, shapes, v1


def halves():
    x = v1.placeholder(tf.float32, [2, 3], "x")
    v1.placeholder(tf.int32, [], "spare")
    scale = v1.placeholder_with_default(2.0, [], "scale")
    top, bottom = tf.split(x, 2, name="split")
    tf.multiply(top - bottom, scale, name="y")


def test_the_defaults_are_the_needed_placeholders_and_the_sinks():
    source = check(graph_def(halves), [X], (X[:1] - X[1:]) * 2)
    assert (shapes(source), source.output_names) == ({"x": (2, 3)}, ("y",))


def test_training_ops_are_no_default_outputs():
    def build():
        x = v1.placeholder(tf.float32, [2, 3], "x")
        y = tf.matmul(x, v1.Variable(W))
        tf.argmax(y, 1, name="label")
        v1.train.AdamOptimizer().minimize(tf.reduce_sum(tf.square(y), name="loss"))

    assert load(graph_def(build)).output_names == ("label", "loss")


def test_inputs_keep_their_order_and_may_be_unneeded():
    source = check(
        graph_def(halves),
        [np.float32(3), np.int32(1), X],
        (X[:1] - X[1:]) * 3,
        inputs=["scale:0", "spare", "x"],
    )
    assert source.input_names == ("scale:0", "spare", "x")


def test_a_shape_makes_a_default_or_a_spare_placeholder_an_input():
    assert load(graph_def(halves), shape={"scale": [], "spare:0": []}).input_names == ("x", "spare", "scale")


def test_one_port_of_a_node_may_be_an_input():
    source = check(graph_def(halves), [X, X[:1]], 0 * X[:1], inputs=["x", "split:1"])
    assert shapes(source) == {"x": (2, 3), "split:1": (1, 3)}
    source = check(graph_def(halves), [X[1:], X], 0 * X[:1], inputs=["split", "x"])
    assert "Split" in ops(source)


def test_a_cut_drops_what_is_before_it():
    proto = graph_def(dense)
    node(proto, "product").op = "NobodyKnows"
    source = check(proto, [-X], np.maximum(-X, 0), inputs="product", shape={"product": [2, 3]})
    assert ops(source) == {"Placeholder", "Relu"}


def test_outputs_may_be_inputs_constants_and_repeats():
    results = run(load(graph_def(dense), outputs=["x", "w", "y", "y:0"]), X)
    for result, expected in zip(results, [X, W, DENSE_OF_X, DENSE_OF_X], strict=True):
        np.testing.assert_array_equal(result, expected)


@pytest.fixture
def tf1_control_flow():
    v1.disable_control_flow_v2()
    yield
    v1.enable_control_flow_v2()


def test_an_output_inside_a_tf1_cond(tf1_control_flow):
    def build():
        x = v1.placeholder(tf.float32, [], "x")
        tf.identity(tf.cond(x > 0, lambda: tf.square(x, name="inner"), lambda: x), "y")

    assert load(graph_def(build)).output_names == ("y",)
    check(graph_def(build), [3.0], 9, outputs="cond/inner")


def test_nothing_inside_a_tf1_loop_is_a_default_output(tf1_control_flow):
    def body(x):
        tf.negative(x, name="unused")
        return x + 1

    proto = graph_def(lambda: v1.while_loop(lambda x: x < 5, body, [v1.placeholder(tf.int32, [])]))
    assert load(proto).output_names == ("while/Exit",)


def test_given_shapes_override_and_name_dims():
    for dims, expected in [
        (["batch", -1], ("batch", None)),
        (tf.TensorShape([None, 5]), (None, 5)),
        (np.array([4, 3]), (4, 3)),
    ]:
        assert shapes(load(graph_def(dense), shape={"x:0": dims})) == {"x": expected}


def test_iterators_and_queues_become_inputs():
    def build():
        data = tf.data.Dataset.from_tensor_slices((X, [1, 2])).batch(2)
        features, _ = v1.data.make_one_shot_iterator(data).get_next()
        queue = tf.queue.FIFOQueue(4, [tf.int32, tf.float32], [[], [3]])
        queue.enqueue([1, X[0]])
        tf.add(features, queue.dequeue_many(2, name="batch")[1], name="y")

    source = check(graph_def(build), [X, X], 2 * X)
    assert shapes(source) == {"IteratorGetNext": (None, 3), "batch:1": (None, 3)}


def test_an_increment_has_the_shape_of_its_variable():
    def build():
        total = v1.Variable([1.0, 2.0], use_resource=False)
        v1.assign_add(total, v1.placeholder(tf.float32, None, "delta"))

    assert shapes(load(graph_def(build))) == {"delta": (2,)}


def test_names_are_the_users_text():
    proto = graph_def(dense)
    node(proto, "x").name = node(proto, "product").input[0] = 'entrée "a:b"'
    node(proto, "y").name = "[bold]/结果:1"
    source = check(proto, [X], DENSE_OF_X, inputs=['entrée "a:b":0'])
    assert source.output_names == ("[bold]/结果:1",)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"outputs": ["prodcut"]}, "Did you mean 'product'"),
        ({"inputs": ["X"]}, "Did you mean 'x'"),
        ({"shape": {"xx": [1, 3]}}, "`shape` names 'xx'.*Did you mean 'x'"),
        ({"outputs": ["y:1"]}, "has 1 output"),
        ({"outputs": []}, "empty"),
        ({"outputs": [3]}, "names of tensors"),
        ({"inputs": ["x", "x:0"]}, "same tensor"),
        ({"inputs": ["w"]}, "need 'x'"),
        ({"inputs": ["x"], "shape": {"product": [1, 2]}}, "not an input.*`inputs=`"),
        ({"shape": {"x": [1, 3], "x:0": [2, 3]}}, "two different shapes"),
        ({"shape": [1, 3]}, "must map"),
        *(({"shape": {"x": dims}}, "list of dims") for dims in ("1,3", 3, None, [1.5], [-2], [True])),
        ({"signature": "predict"}, "It has none"),
    ],
)
def test_mistaken_options(options, cause):
    with pytest.raises(UsageError, match=cause):
        load(graph_def(dense), **options)


def test_an_unknown_rank_says_what_to_pass():
    proto = graph_def(lambda: -v1.placeholder(tf.float32, None, "x"))
    with pytest.raises(UsageError, match=r"--shape 'x:\["):
        load(proto)
    assert shapes(load(proto, allow_unknown_rank=True)) == {"x": None}


def test_a_long_chain():
    proto = graph_def(dense)
    for index in range(5000):
        link = proto.node.add(name=f"n{index}", op="Neg", input=[proto.node[-1].name])
        link.attr["T"].type = tf.float32.as_datatype_enum
    source = load(proto)
    assert (source.output_names, len(source.graph.nodes)) == (("n4999",), 5004)
