import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format
from tensorflow.python.framework import function

from tvm_tf_frontend.errors import GraphError, UnsupportedError
from tvm_tf_frontend.graph.ir import Ref, Shape
from tvm_tf_frontend.tf import ops
from tvm_tf_frontend.tf.load import load
from tvm_tf_frontend.tf.proto.decode import decode

from .support import DENSE_OF_X, X, check, dense, graph_def, node, run, shapes, v1

FLOAT = "{ type: DT_FLOAT }"
X_NODE = f"""
    versions {{ producer: 100 }}
    node {{ name: "x" op: "Placeholder" attr {{ key: "dtype" value {FLOAT} }}
            attr {{ key: "shape" value {{ shape {{ dim {{ size: 2 }} }} }} }} }}
"""


def parse(text):
    return text_format.Merge(text, v1.GraphDef())


def calling(name, *functions):
    """y = name(x), with a library of functions from `a` to `r` that each are one node."""
    library = "".join(
        f"""function {{
            signature {{ name: "{own}" input_arg {{ name: "a" type_attr: "T" }}
                         output_arg {{ name: "r" type_attr: "T" }} attr {{ name: "T" type: "type" }} }}
            node_def {{ name: "n" op: "{op}" input: "a" attr {{ key: "T" value {{ placeholder: "T" }} }} }}
            ret {{ key: "r" value: "n:{output}:0" }} }}"""
        for own, op, output in functions
    )
    call = f'node {{ name: "y" op: "{name}" input: "x" attr {{ key: "T" value {FLOAT} }} }}'
    return parse(f"{X_NODE} {call} library {{ {library} }}")


def test_stripped_defaults_devices_and_newer_attributes_are_taken():
    proto = graph_def(dense)
    product = node(proto, "product")
    del product.attr["transpose_a"]
    product.device = "/job:worker/device:GPU:7"
    product.attr["from_the_future"].i = 3
    attrs = check(proto, [X], DENSE_OF_X).graph.nodes["product"].attrs
    assert (attrs["transpose_a"], attrs["from_the_future"]) == (False, 3)


@pytest.mark.parametrize(
    "value",
    [
        np.float16([1.5, -2]),
        np.array([1.5, 2], tf.bfloat16.as_numpy_dtype),
        np.complex64([1 + 2j]),
        np.array(True),
        np.uint64([2**63 + 1]),
        np.zeros((0, 3), np.int8),
        np.array([b"a\0", b"\xff"], object),
        np.array(b"", object),
    ],
    ids=lambda value: f"{value.dtype}{list(value.shape)}",
)
def test_constants(value):
    decoded = decode(graph_def(lambda: tf.constant(value, name="c"))).nodes["c"].attrs["value"]
    np.testing.assert_array_equal(decoded, value, strict=True)


def test_a_constant_repeats_its_last_value():
    proto = graph_def(lambda: tf.constant(1.0, name="c"))
    tensor = node(proto, "c").attr["value"].tensor
    tensor.tensor_shape.dim.add(size=4)
    tensor.float_val.append(2)
    assert decode(proto).nodes["c"].attrs["value"].tolist() == [1, 2, 2, 2]


@pytest.mark.parametrize(
    ("size", "cause"), [(10**15, "GiB of memory"), (7, "does not fit"), (-1, "known shape")]
)
def test_a_constant_with_a_false_size_is_refused(size, cause):
    proto = graph_def(dense)
    node(proto, "w").attr["value"].tensor.tensor_shape.dim[0].size = size
    with pytest.raises(GraphError, match=f"'w'.*{cause}"):
        load(proto)


def test_what_the_outputs_do_not_need_may_be_invalid():
    proto = graph_def(dense)
    proto.node.add(name="broken", op="MatMul", input=["nowhere"])
    check(proto, [X], DENSE_OF_X, outputs=["y"])


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda g: node(g, "y").input.__setitem__(0, "gone"), "'y'.*'gone'"),
        (lambda g: node(g, "y").input.__setitem__(0, "product:3"), "'product:3'"),
        (lambda g: node(g, "y").input.append("x"), "2 inputs, but takes 1"),
        (lambda g: g.node.add(name="x", op="NoOp"), "two nodes named 'x'"),
        (lambda g: node(g, "product").input.__setitem__(0, "y"), "cycle"),
        (lambda g: node(g, "y").attr.pop("T"), "'y'.*attribute 'T' is missing"),
        (lambda g: setattr(node(g, "y").attr["T"], "i", 1), "'T' must be of type type"),
        (lambda g: setattr(node(g, "w").attr["dtype"], "type", 3), "declares dtype int32"),
    ],
)
def test_invalid_graphs_are_refused(damage, cause):
    proto = graph_def(dense)
    damage(proto)
    with pytest.raises(GraphError, match=cause):
        load(proto, outputs=["y"])


def test_old_graphs_write_scalar_for_unknown():
    def build():
        tf.matmul(v1.placeholder(tf.float32, None, "matrix"), X, name="a")
        tf.range(v1.placeholder(tf.int32, [], "count"), name="b")

    proto = graph_def(build)
    proto.versions.producer = 21
    node(proto, "matrix").attr["shape"].shape.Clear()
    assert decode(proto).nodes["count"].attrs["shape"] == Shape(None)
    assert shapes(load(proto, outputs="a")) == {"matrix": (None, None)}
    assert shapes(load(proto, outputs="b")) == {"count": ()}


def test_a_function_is_called_by_name_with_its_attributes():
    proto = calling("Outer", ("Outer", "Inner", "r"), ("Inner", "Neg", "y"), ("Unused", "Neg", "wrong"))
    call = decode(proto).nodes["y"]
    assert (call.op, call.dtypes, call.stateful) == ("PartitionedCall", ("float32",), False)
    check(proto, [X[0, :2]], -X[0, :2])


def test_recursion_is_refused():
    with pytest.raises(UnsupportedError, match=r"recursive \(F -> G -> F\)"):
        load(calling("F", ("F", "G", "r"), ("G", "F", "r")))


def test_deep_calls_are_refused():
    chain = [(f"F{i}", f"F{i + 1}", "r") for i in range(2000)]
    with pytest.raises(UnsupportedError, match="deep"):
        load(calling("F0", *chain, ("F2000", "Neg", "y")))


def test_an_unregistered_op_is_kept_in_a_function():
    body = decode(calling("F", ("F", "Mine", "out"))).nodes["y"].attrs["f"]
    assert (body.nodes["n"].dtypes, body.outputs) == (None, (Ref("n"),))


def test_the_later_outputs_of_an_op_in_a_function():
    @function.Defun(tf.float32)
    def ranks(x):
        return tf.split(tf.math.top_k(x, 2).indices, 2, axis=1)[1]

    proto = graph_def(lambda: tf.identity(ranks(v1.placeholder(tf.float32, [2, 3], "x")), "y"))
    assert run(load(proto), X).tolist() == [[0], [0]]


def test_statefulness():
    def build():
        x = v1.placeholder(tf.float32, [], "x")
        v1.assign(v1.Variable(0.0, use_resource=False), x, name="write")
        tf.raw_ops.Assert(condition=x > 0, data=[x], name="check")
        tf.function(lambda: tf.random.uniform([]))()
        tf.function(lambda a: -a)(x)

    nodes = decode(graph_def(build)).nodes
    assert all(nodes[name].stateful for name in ("write", "check", "StatefulPartitionedCall"))
    assert not any(nodes[name].stateful for name in ("x", "PartitionedCall"))
    assert nodes["write"].dtypes == ("float32",)


def folded(build, *inputs):
    def make():
        build(*(v1.placeholder(tf.as_dtype(value.dtype), value.shape) for value in arrays))

    arrays = [np.array(value, object) if isinstance(value, bytes) else np.asarray(value) for value in inputs]
    return ops.evaluate(list(decode(graph_def(make)).nodes.values())[-1], arrays)


def test_the_registry():
    concat = decode(graph_def(lambda: tf.concat([X, X, X], 0, name="c"))).nodes["c"]
    assert ops.input_groups(concat) == [slice(0, 3), 3]
    assert ops.derived_attrs("ConcatV2") == {"N", "T", "Tidx"}
    assert ops.ref_inputs("Assign") == {0}
    assert ops.attr_defaults("Conv2D")["dilations"] == (1, 1, 1, 1)
    assert ops.op_def("Mine") is None


def test_folding():
    assert folded(tf.negative, X)[0].tolist() == (-X).tolist()
    assert folded(lambda a, b: tf.raw_ops.Fill(dims=a, value=b), np.int32([2]), 7)[0].tolist() == [7, 7]
    assert [part.tolist() for part in folded(tf.unique, [5, 5, 3])] == [[5, 3], [0, 0, 1]]
    assert folded(tf.strings.upper, b"ab")[0].item() == b"AB"
    assert folded(lambda a: tf.ensure_shape(a, [None, 3]), X)[0].shape == (2, 3)


def assert_folds_as_tensorflow(op, arrays, **attrs):
    def make():
        op(**{name: v1.placeholder(tf.as_dtype(array.dtype)) for name, array in arrays.items()}, **attrs)

    results = ops.evaluate(list(decode(graph_def(make)).nodes.values())[-1], list(arrays.values()))
    try:
        expected = op(**{name: tf.constant(array) for name, array in arrays.items()}, **attrs).numpy()
    except tf.errors.InvalidArgumentError:
        assert results is None
    else:
        np.testing.assert_array_equal(results[0], np.asarray(expected, results[0].dtype), strict=True)


@pytest.mark.parametrize("value", [X, X.T, X[:0], np.float32(1), np.array([b"a", b"b"], object)])
def test_a_folded_reshape_is_tensorflows(value):
    for shape in ([], [-1], [-2], [1, -1], [-1, -1], [0, -1], [3, 2], [4], 6, [[6]]):
        arrays = {"tensor": np.asarray(value), "shape": np.int32(shape)}
        assert_folds_as_tensorflow(tf.raw_ops.Reshape, arrays)


@pytest.mark.parametrize("shape", [(), (1,), (1, 2, 1), (1, 0)])
def test_a_folded_squeeze_is_tensorflows(shape):
    for axes in ([], [0], [1], [-1], [0, 0], [2, -1], [0, 2], [3]):
        assert_folds_as_tensorflow(tf.raw_ops.Squeeze, {"input": np.ones(shape, np.float32)}, axis=axes)


def test_a_folded_reshape_copies_nothing():
    assert np.shares_memory(folded(tf.reshape, X, np.int32([-1]))[0], X)


@pytest.mark.parametrize(
    ("build", "inputs"),
    [
        (lambda a, b: tf.raw_ops.Fill(dims=a, value=b), [np.int32([10**6, 10**6]), 0.0]),
        (lambda a, b, c: tf.raw_ops.Range(start=a, limit=b, delta=c), [0.0, 1e12, 1.0]),
        (tf.add, [np.zeros((10**5, 1)), np.zeros((1, 10**5))]),
        (tf.math.segment_sum, [[1.0], [10**12]]),
        (tf.reduce_sum, [np.zeros((0, 10**9)), 0]),
        (tf.math.floordiv, [1, 0]),
        (tf.io.read_file, [__file__.encode()]),
        (tf.io.matching_files, [b"*"]),
        (lambda a: tf.raw_ops.RandomUniform(shape=a, dtype=tf.float32), [[2]]),
        (lambda a: v1.py_func(np.negative, [a], tf.float64, stateful=False), [1.0]),
    ],
    ids=[
        "Fill",
        "Range",
        "Add",
        "SegmentSum",
        "Sum",
        "FloorDiv",
        "ReadFile",
        "MatchingFiles",
        "Random",
        "PyFunc",
    ],
)
def test_what_is_not_folded(build, inputs):
    assert folded(build, *inputs) is None


@pytest.mark.parametrize("dtype", [tf.variant, tf.resource], ids=lambda dtype: dtype.name)
def test_a_constant_of_a_dtype_that_no_array_holds(dtype):
    proto = graph_def(lambda: tf.constant(1.0, name="c"))
    attrs = node(proto, "c").attr
    attrs["dtype"].type = dtype.as_datatype_enum
    with pytest.raises(GraphError, match=f"'c'.*declares dtype {dtype.name}, but holds float32"):
        decode(proto)
    attrs["value"].tensor.dtype = dtype.as_datatype_enum
    with pytest.raises(UnsupportedError, match=f"'c'.*dtype {dtype.name} cannot be read"):
        decode(proto)
