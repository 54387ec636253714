"""The converter as a whole: its errors, users' rules, and the module that it returns."""

import numpy as np
import pytest
import tensorflow as tf
import tvm
from tvm import relax

import tvm_tf_frontend as ttf
from tvm_tf_frontend.emit import maths
from tvm_tf_frontend.rules import RULES, Rule

from ..ops.harness import assert_same, floats

SOME = tf.TensorSpec([None, 4])


def graph_of(function, *specs):
    with tf.Graph().as_default() as graph:
        tf.identity(
            function(*(tf.compat.v1.placeholder(s.dtype, s.shape, f"x{n}") for n, s in enumerate(specs))), "y"
        )
    return graph.as_graph_def()


def test_all_unsupported_ops_are_listed_in_one_error():
    def function(x):
        q = tf.linalg.sqrtm(tf.linalg.sqrtm(x, name="first"))
        return tf.cond(x[0, 0] > 0, lambda: tf.math.real(tf.linalg.eigvals(q)), lambda: q[0])

    with pytest.raises(ttf.Error, match=r"(?s)Eig: 1 node,.*MatrixSquareRoot: 2 nodes, such as 'first'"):
        ttf.from_tensorflow(graph_of(function, SOME))


def test_an_op_without_a_rule_is_folded_when_constant():
    graph = graph_of(lambda x: x * tf.strings.to_number("2.5"), SOME)
    assert ttf.compile(graph)(np.ones([1, 4], "float32")).tolist() == [[2.5] * 4]


def test_a_rule_serves_an_op_that_tensorflow_does_not_know():
    graph = graph_of(lambda x: tf.negative(x, "custom"), SOME)
    node = next(node for node in graph.node if node.name == "custom")
    node.op, node.attr["limit"].f = "ClampedExp", 0.5

    def clamped_exp(b, x, *, limit):
        return b.map(lambda value: maths.exp(maths.minimum(value, limit)), x)

    x = floats(3, 4)
    assert_same([ttf.compile(graph, rules={"ClampedExp": clamped_exp})(x)], [np.exp(np.minimum(x, 0.5))])


def test_an_attribute_that_a_rule_ignores_is_refused():
    graph = graph_of(lambda x: tf.nn.leaky_relu(x, 0.3, name="leaky"), SOME)
    with pytest.raises(ttf.Error, match=r"node 'leaky' \(LeakyRelu\): attribute alpha"):
        ttf.from_tensorflow(graph, rules={"LeakyRelu": lambda b, x: x})


@pytest.mark.parametrize("fallback", [False, True])
def test_a_bug_in_a_rule_shows_as_a_bug(monkeypatch, fallback):
    monkeypatch.setitem(RULES, "Neg", Rule(lambda b, x: x.shape[7]))
    with pytest.raises(IndexError) as raised:
        ttf.from_tensorflow(graph_of(lambda x: tf.negative(x, "minus"), SOME), fallback=fallback)
    assert "node 'minus' (Neg)" in raised.value.__notes__[0]


def test_a_rule_that_trips_over_invalid_operands_blames_the_graph(monkeypatch):
    monkeypatch.setitem(RULES, "MatrixInverse", Rule(lambda b, x, *, adjoint: x.shape[-2]))
    graph = graph_of(lambda x: tf.linalg.inv(x, name="inverse"), tf.TensorSpec(None))
    with pytest.raises(ttf.GraphError, match=r"node 'inverse' \(MatrixInverse\): .*at least rank 2"):
        ttf.from_tensorflow(graph, shape={"x0": [3]})


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (lambda x: tf.raw_ops.Round(x=x), "complex64"),
        (tf.math.reciprocal, "int8"),
        (lambda x: tf.raw_ops.FloorDiv(x=x, y=x), "complex64"),
    ],
)
def test_a_dtype_that_tensorflow_has_no_kernel_for_is_refused(function, dtype):
    with pytest.raises(ttf.GraphError, match=f"no CPU kernel for it on {dtype}"):
        ttf.from_tensorflow(graph_of(function, tf.TensorSpec([3], dtype)))


def test_a_name_is_never_printed_as_source():
    graph = graph_of(
        lambda x: tf.while_loop(lambda x: x[0, 0] < 9, lambda x: [x + 1], [x], name="LOOP")[0], SOME
    )
    for node in graph.node:
        node.name, *node.input[:] = (
            text.replace("LOOP", "a(): pass\nimport os\x1b") for text in (node.name, *node.input)
        )
    module, _ = ttf.from_tensorflow(graph, outputs=["y"])
    assert "def a____pass_import_os_(" in module.script()
    assert "\nimport os" not in module.script() and "\x1b" not in module.script()
    assert ttf.build(module)(np.zeros([1, 4], "float32")).tolist() == [[9] * 4]


def test_a_failed_check_names_the_node_and_leaves_the_model_usable():
    model = ttf.compile(graph_of(lambda x, y: tf.add(x, y, "sum"), SOME, SOME))
    with pytest.raises(ttf.Error, match=r"node 'sum' \(AddV2\): incompatible shapes"):
        model(floats(2, 4), floats(3, 4))
    assert model(floats(1, 4), floats(3, 4)).shape == (3, 4)


def test_named_dims_need_no_checks():
    graph = graph_of(lambda x, y: tf.reshape(x + y, [tf.shape(x)[0], -1, 2]), SOME, SOME)
    module, _ = ttf.from_tensorflow(graph, shape={"x0": ["batch", 4], "x1": ["batch", 4]})
    calls = [binding.value for block in module["main"].body.blocks for binding in block.bindings]
    assert [call.op.name for call in calls] == ["relax.add", "relax.reshape"]


def test_products_of_dims_can_be_matched():
    def function(x, y):
        return tf.concat([tf.reshape(x, [-1, 1]), tf.reshape(tf.exp(y), [-1, 1])], 1)

    unknown, x, y = tf.TensorSpec([None, None]), floats(2, 3), floats(1, 6)
    assert_same([ttf.compile(graph_of(function, unknown, unknown))(x, y)], [function(x, y).numpy()])


def test_weights_can_be_parameters():
    weights, x = floats(4, 2), floats(3, 4)
    module, params = ttf.from_tensorflow(
        graph_of(lambda x: x @ tf.constant(weights, name="w"), SOME), keep_params_in_input=True
    )
    assert list(params) == ["w"]
    assert module["main"].attrs["num_input"] == 1
    main = relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())["main"]
    assert_same([main(tvm.runtime.tensor(x), params["w"]).numpy()], [x @ weights])


def test_tvms_own_fusing_pipeline_takes_the_module():
    def function(x, y):
        rows = tf.concat([x, tf.nn.relu(y)], 1)
        return tf.map_fn(lambda row: tf.tanh(row) * 2, rows)

    module, _ = ttf.from_tensorflow(graph_of(function, SOME, SOME), outputs=["y"])
    target = tvm.target.Target("llvm")
    built = tvm.compile(module, target, relax_pipeline=relax.get_default_pipeline(target))
    x, y = floats(3, 4), floats(3, 4)
    result = relax.VirtualMachine(built, tvm.cpu())["main"](tvm.runtime.tensor(x), tvm.runtime.tensor(y))
    assert_same([result.numpy()], [function(x, y).numpy()])
