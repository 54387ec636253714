"""`infer_shapes`, which annotates a GraphDef by TensorFlow's shape functions."""

import pytest
import tensorflow as tf
from google.protobuf import text_format

import tvm_tf_frontend as ttf

from .graph.support import build, placeholder, v1

FLOAT = "attr { key: 'T' value { type: DT_FLOAT } }"


def dims(attrs):
    assert "_output_shapes" in attrs
    shapes = map(tf.TensorShape, attrs["_output_shapes"].list.shape)
    return [None if shape.rank is None else shape.as_list() for shape in shapes]


def shapes(graph_def, shape=None):
    return {node.name: dims(node.attr) for node in ttf.infer_shapes(graph_def, shape).node}


def inferred(function, version=1, shape=None):
    graph_def, outputs = build(function, version)
    found = shapes(graph_def, shape)
    return [found[name][0] for name in outputs]


def parse(text):
    return text_format.Parse(text, v1.GraphDef())


def shape_text(*sizes):
    return "shape { " + " ".join(f"dim {{ size: {size} }}" for size in sizes) + " }"


def source(name, op, *sizes):
    return f"""node {{ name: '{name}' op: '{op}' attr {{ key: 'dtype' value {{ type: DT_FLOAT }} }}
        attr {{ key: 'shape' value {{ {shape_text(*sizes)} }} }} }}"""


def test_a_chain_of_broadcasts_is_annotated_on_a_copy():
    def function():
        return placeholder("a", shape=[1]) + (placeholder("b", shape=[2]) + placeholder("c", shape=[2, 2]))

    graph_def, _ = build(function)
    before = graph_def.SerializeToString()
    assert shapes(graph_def)["out0"] == [[2, 2]]
    assert graph_def.SerializeToString() == before


def test_constants_are_shapes_through_identity_and_each_port_of_identity_n():
    def function():
        first, second = tf.identity_n([tf.constant([2, 3]), tf.identity(tf.constant([5]))])
        normal = tf.raw_ops.RandomStandardNormal(shape=second, dtype=tf.float32)
        return tf.raw_ops.Fill(dims=tf.identity(first), value=1.0), normal

    assert inferred(function) == [[2, 3], [5]]


def test_variables():
    old = source("v", "Variable", 3, 7) + f"node {{ name: 'r' op: 'Identity' input: 'v' {FLOAT} }}"
    assert shapes(parse(old)) == {"v": [[3, 7]], "r": [[3, 7]]}

    def function():
        handle = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[3, 7])
        return tf.raw_ops.ReadVariableOp(resource=tf.identity(handle), dtype=tf.float32)

    assert inferred(function) == [[3, 7]]


@pytest.mark.parametrize("dtype", [tf.int32, tf.int64])
def test_rank_size_and_shape_with_control_inputs(dtype):
    def function():
        x, partly = placeholder("x", shape=[3, 5]), placeholder("y", shape=[None, 4])
        with tf.control_dependencies([tf.no_op()]):
            rank, size = tf.raw_ops.Rank(input=x), tf.raw_ops.Size(input=x, out_type=dtype)
            vectors = [[rank], [size], *(tf.raw_ops.Shape(input=t, out_type=dtype) for t in (x, partly))]
        return [tf.raw_ops.Fill(dims=vector, value=0.0) for vector in vectors]

    assert inferred(function) == [[2], [15], [3, 5], [None, 4]]


def function_text(signature, attrs, extra=""):
    return f"""library {{ function {{ signature {{ name: 'f' {signature} }} {extra}
        node_def {{ name: 'neg' op: 'Neg' input: 'x' {attrs} }} ret {{ key: 'y' value: 'neg:y:0' }} }} }}"""


def test_function_arguments_that_carry_output_shapes():
    annotation = f"attr {{ key: '_output_shapes' value {{ list {{ {shape_text(4, -1)} }} }} }}"
    signature = "input_arg { name: 'x' type: DT_FLOAT } output_arg { name: 'y' type: DT_FLOAT }"
    graph_def = parse(function_text(signature, FLOAT, f"arg_attr {{ key: 0 value {{ {annotation} }} }}"))
    assert dims(ttf.infer_shapes(graph_def).library.function[0].node_def[0].attr) == [[4, None]]


def test_a_generic_function_is_left_alone_and_its_calls_are_not():
    signature = """input_arg { name: 'x' type_attr: 'T' } output_arg { name: 'y' type_attr: 'T' }
        attr { name: 'T' type: 'type' }"""
    library = function_text(signature, "attr { key: 'T' value { placeholder: 'T' } }")
    call = f"node {{ name: 'call' op: 'f' input: 'p' {FLOAT} }}"
    graph_def = parse(source("p", "Placeholder", 6) + call + library)
    assert ttf.infer_shapes(graph_def).library == graph_def.library
    assert shapes(graph_def)["call"] == [[6]]


def test_a_function_is_annotated_with_what_holds_for_all_its_calls():
    double = tf.function(lambda x: x * 2, input_signature=[tf.TensorSpec(None)], autograph=False)
    graph_def, _ = build(
        lambda: [double(placeholder("a", shape=[2, 3])), double(placeholder("b", shape=[5, 3]))]
    )
    found = shapes(graph_def)
    assert (found["out0"], found["out1"]) == ([[2, 3]], [[5, 3]])
    (function,) = ttf.infer_shapes(graph_def).library.function
    assert [dims(node.attr) for node in function.node_def if node.op == "Mul"] == [[[None, 3]]]


def test_a_stale_annotation_is_replaced_and_an_unknown_rank_stays_unknown():
    stale = f"attr {{ key: '_output_shapes' value {{ list {{ {shape_text(9, 9)} }} }} }}"
    text = source("p", "Placeholder", 2) + f"node {{ name: 'n' op: 'Neg' input: 'p' {FLOAT} {stale} }}"
    assert shapes(parse(text))["n"] == [[2]]
    assert inferred(lambda: -placeholder("x", shape=None)) == [None]


@pytest.mark.parametrize("producer, expected", [(21, None), (22, [])])
def test_an_old_scalar_placeholder_may_have_any_shape(producer, expected):
    assert shapes(parse(source("p", "Placeholder") + f"versions {{ producer: {producer} }}"))["p"] == [
        expected
    ]


def test_an_op_that_only_old_producers_have():
    top = f"node {{ name: 't' op: 'TopK' input: 'p' {FLOAT} attr {{ key: 'k' value {{ i: 2 }} }} }}"
    assert (
        shapes(parse(source("p", "Placeholder", 3, 5) + top + "versions { producer: 6 }"))["t"]
        == [[3, 2]] * 2
    )


def test_ops_need_no_rule_and_not_even_to_be_registered():
    assert inferred(lambda: tf.io.decode_png(placeholder("s", tf.string), channels=3)) == [[None, None, 3]]
    text = f"node {{ name: 'c' op: 'Homemade' }} node {{ name: 'n' op: 'Neg' input: 'c:1' {FLOAT} }}"
    assert shapes(parse(text)) == {"c": [None, None], "n": [None]}


@pytest.mark.parametrize("version", [1, 2])
def test_loops_and_branches(version):
    def function():
        x = placeholder("x", shape=None)
        _, same, grown = tf.while_loop(
            lambda i, *_: i < 3, lambda i, a, b: (i + 1, a * 2, tf.concat([b, a], 0)), (0, x, x)
        )
        return same, grown, tf.cond(placeholder("p", tf.bool), lambda: same, lambda: same[:, :1])

    assert inferred(function, version, {"x:0": [2, 3]}) == [[2, 3], [None, 3], [2, None]]


def test_the_result_imports_with_the_given_shapes():
    graph_def, _ = build(lambda: placeholder("x", shape=[1, 3]) * 2)
    with tf.Graph().as_default():
        (out,) = tf.import_graph_def(ttf.infer_shapes(graph_def, {"x": ["n", 5]}), return_elements=["out0:0"])
    assert out.shape.as_list() == [None, 5]


@pytest.mark.parametrize(
    "shape, error, words",
    [
        ({"inptu": [1]}, ttf.UsageError, "Did you mean 'input'"),
        ({"input": "3"}, ttf.UsageError, "must be a list"),
        ({"input": [2]}, ttf.GraphError, r"'add' \(AddV2\) cannot take inputs of shapes \(2,\), \(3,\)"),
    ],
)
def test_bad_shapes(shape, error, words):
    graph_def, _ = build(lambda: placeholder("input", shape=[None]) + tf.ones([3]))
    with pytest.raises(error, match=words):
        ttf.infer_shapes(graph_def, shape)
