"""`export_graph`, whose result TensorFlow must import and run to the same answers."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import op_def_registry

import tvm_tf_frontend as ttf

from .graph.support import all_ops, answers, build, check_export, placeholder, v1
from .test_infer_shapes import dims

X = np.float32([1, -2, 3])


def every_node(graph_def):
    return [*graph_def.node, *(node for function in graph_def.library.function for node in function.node_def)]


def looping():
    x = placeholder("x", shape=[3])
    double = tf.function(lambda value: tf.concat([value, value], 0), autograph=False)
    with v1.get_default_graph()._attr_scope({"_note": v1.AttrValue(s=b"kept")}):
        step = lambda i, y: (i + 1, tf.cond(i > 0, lambda: y + x, lambda: y * x))  # noqa: E731
        y = tf.while_loop(lambda i, _: i < 3, step, (0, x))[1]
    return double(y), tf.reshape(y, placeholder("dims", tf.int32, [None]))


@pytest.mark.parametrize("version", [1, 2])
def test_it_is_pruned_inlined_and_functional(version):
    check_export(looping, [{"x": X, "dims": [3, 1]}], version)
    exported = ttf.export_graph(build(looping, version)[0], outputs=["out0"])
    assert {"While", "If", "ConcatV2"} <= all_ops(exported)
    assert "Reshape" not in all_ops(exported)


def test_derived_attributes_and_output_shapes_are_filled_in():
    graph_def, outputs = build(looping)
    nodes = every_node(ttf.export_graph(graph_def, outputs=outputs))
    for node in nodes:
        required = {
            attr.name for attr in op_def_registry.get(node.op).attr if not attr.HasField("default_value")
        }
        assert required | {"_output_shapes"} <= set(node.attr)
    by_op = {node.op: node for node in nodes}
    assert by_op["ConcatV2"].attr["N"].i == 2
    assert list(by_op["While"].attr["T"].list.type) == [tf.int32, tf.float32, tf.float32]
    assert [dims(by_op[op].attr) for op in ("ConcatV2", "Mul", "Reshape")] == [[[6]], [[3]], [None]]


@pytest.mark.parametrize("ignore", [False, True])
def test_ignore_unregistered_attrs(ignore):
    graph_def, outputs = build(looping)
    exported = ttf.export_graph(graph_def, outputs=outputs, ignore_unregistered_attrs=ignore)
    extra = {
        name
        for node in every_node(exported)
        for name in set(node.attr) - {attr.name for attr in op_def_registry.get(node.op).attr}
    }
    assert extra == (set() if ignore else {"_note", "_output_shapes"})
    assert answers(exported, outputs, [{"x": X, "dims": [3]}])[0][1].tolist() == [3, 0, 15]


@pytest.mark.parametrize("use_resource", [False, True])
def test_variables_start_from_their_values_and_persist(use_resource):
    def function():
        total, scale = (v1.Variable(value, use_resource=use_resource) for value in (X, 2.0))
        x = placeholder("x", shape=[3])

        def step(i):
            with tf.control_dependencies([v1.assign_add(total, x * scale)]):
                return i + 1

        with tf.control_dependencies(tf.while_loop(lambda i: i < 2, step, [0])):
            return v1.scatter_update(total, [1], [7.0]) + 0

    first, second = check_export(function, [{"x": X}] * 2)
    assert (first[0].tolist(), second[0].tolist()) == ([5, 7, 15], [9, 7, 27])


def test_tables_are_filled():
    def function():
        table = v1.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a", "b"], [1.5, 2.5]), 0.0)
        return table.lookup(placeholder("s", tf.string, [None]))

    assert check_export(function, [{"s": ["b", "c"]}] * 2)[1][0].tolist() == [2.5, 0]


def test_a_saved_model_goes_by_its_signature_and_runs_its_effects(tmp_path):
    module = tf.Module()
    module.calls = tf.Variable(10)

    @tf.function(input_signature=[tf.TensorSpec([None], name="x")])
    def serve(x):
        before = module.calls.read_value()
        module.calls.assign_add(1)
        return {"twice": x * 2, "calls so far": before}

    tf.saved_model.save(module, tmp_path, signatures=serve)
    results = answers(ttf.export_graph(tmp_path), ["twice", "calls_so_far"], [{"x": X}] * 2)
    assert [(twice.tolist(), calls) for twice, calls in results] == [([2, -4, 6], 10), ([2, -4, 6], 11)]


def test_ports_keep_their_names_at_both_ends():
    def function():
        first, second = tf.unstack(placeholder("x", shape=[2]), name="parts")
        step = lambda i, a, b: (i + 1, a + 1, b * first)  # noqa: E731
        return tf.while_loop(lambda i, *_: i < 2, step, (0, first, second), name="loop")

    graph_def, _ = build(function, version=2)
    exported = ttf.export_graph(graph_def, inputs=["parts:0", "parts:1"], outputs=["loop:4", "parts:1"])
    assert answers(exported, ["loop:4", "parts:1"], [{"parts:0": 3, "parts:1": 5}]) == [[45, 5]]


def test_constants_of_every_kind_survive():
    def function():
        values = [tf.constant([1, 2], dtype) for dtype in (tf.bfloat16, tf.float16, tf.uint64, tf.complex64)]
        quantised = tf.raw_ops.Dequantize(
            input=tf.constant(np.uint8([1, 200]), tf.quint8), min_range=0.0, max_range=1.0
        )
        return *(tf.cast(v, tf.complex128) for v in values), quantised, tf.constant([b"\xff\x00", b""])

    check_export(lambda: (placeholder("x"), function()), [{"x": 1.0}])
