"""Nodes that run in TensorFlow, in clusters, beside compiled ones."""

import ast
import logging
import pickle
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
import tvm

import tvm_tf_frontend as ttf
from tvm_tf_frontend.runtime.clusters import Clusters
from tvm_tf_frontend.runtime.host import Host
from tvm_tf_frontend.runtime.interface import ATTRIBUTE, Interface

from .graph.support import answers, assert_same, build, placeholder, v1

WORDS = np.array([b"one Two", b"", "dr\u00e9i 4 five".encode()], object)
NUMBERS = np.array([b"1.5", b"-2", b"8"], object)
X = np.float32([0.5, -1, 3])
# These have rules. They stand for ops that have none, so that strings pass both ways.
STRING_OPS = ["StringToNumber", "StringLength", "StringJoin", "StringUpper", "AsString", "LookupTableFindV2"]
ON_HOST = {"fallback": True, "host_ops": STRING_OPS}
both_dialects = pytest.mark.parametrize("version", [1, 2])


def text(shape=(None,)):
    return placeholder("s", tf.string, shape)


def vector():
    return placeholder("x", shape=[None])


def check(function, runs, version=2, **options):
    """Asserts that the compiled model answers as TensorFlow does, call after call. Returns the model."""
    graph_def, outputs = build(function, version)
    model = ttf.compile(graph_def, inputs=list(runs[0]), outputs=outputs, **(options or ON_HOST))
    wanted = answers(graph_def, outputs, runs, initialise=True)
    assert_same([list(model.run(feeds).values()) for feeds in runs], wanted)
    return model


def hosted(model):
    """The ops of each cluster that compute something."""
    return [sorted({node["op"] for node in nodes} - {"Identity", "NoOp"}) for nodes in model.clusters]


def parse_and_scale():
    return tf.strings.to_number(text(), name="parsed") * 2


def test_independent_ops_share_a_cluster_and_dependent_ones_cannot():
    def function():
        words = text()
        total = tf.strings.to_number(words) * tf.cast(tf.strings.length(words), tf.float32)
        return total, tf.strings.join([tf.as_string(total, precision=1), tf.strings.upper(words)], "|")

    model = check(function, [{"s": NUMBERS}, {"s": NUMBERS[:0]}])
    first, second = hosted(model)
    assert {"StringLength", "StringToNumber"} <= set(first)
    assert second == ["AsString", "StringJoin"]
    assert model(["3"])[1].tolist() == [b"3.0|3"]


def test_nothing_goes_to_the_host_that_need_not():
    def function():
        x = vector()
        folded = tf.strings.to_number(tf.strings.join(["1", "0"]))
        with tf.control_dependencies([tf.Assert(tf.size(x) > 0, ["x is empty"])]):
            return x * folded

    assert check(function, [{"x": X}], version=1, fallback=True).clusters == []
    assert check(function, [{"x": X}], version=1, fallback=False).clusters == []


@both_dialects
def test_clusters_in_a_loop_that_carries_a_string(version):
    def function():
        words = text()

        def body(i, line, total):
            return i + 1, tf.strings.join([line, words[i]], "+"), total + tf.strings.to_number(words[i])

        return tf.while_loop(lambda i, *_: i < tf.size(words), body, (0, tf.constant("="), 0.0))[1:]

    model = check(function, [{"s": NUMBERS}, {"s": NUMBERS[:0]}], version)
    assert not {"While", "AddV2", "Less"} & {op for ops in hosted(model) for op in ops}


@both_dialects
def test_branches_that_return_strings(version):
    def function():
        x = vector()
        sign = tf.cond(x[0] > 0, lambda: tf.constant("plus"), lambda: tf.as_string(x[1] * 2))
        return sign, tf.constant(["fixed"])

    check(function, [{"x": X}, {"x": -X}], version)


@both_dialects
def test_a_list_of_strings(version):
    def function():
        return (
            tf.map_fn(lambda word: tf.strings.to_number(word) * 3, text(), fn_output_signature=tf.float32) + 1
        )

    check(function, [{"s": NUMBERS}, {"s": NUMBERS[:1]}], version)


@both_dialects
def test_a_string_table_in_a_loop(version):
    def function():
        entries = tf.lookup.KeyValueTensorInitializer(["1.5", "8"], tf.constant([10, 20], tf.int64))
        table, words = v1.lookup.StaticHashTable(entries, -1), text()
        step = lambda i, total: (i + 1, total * 2 + table.lookup(words[i]))  # noqa: E731
        return tf.while_loop(lambda i, _: i < 3, step, (0, tf.constant(0, tf.int64)))[1], table.size()

    check(function, [{"s": NUMBERS}, {"s": NUMBERS[::-1]}], version)


def tally():
    table, words = tf.lookup.experimental.MutableHashTable(tf.string, tf.float32, 0.0), text()
    with tf.control_dependencies([table.insert(words, table.lookup(words) * 2 + 1)]):
        return table.lookup(words)


def test_a_mutable_table_is_state_of_its_own_model():
    model = check(tally, [{"s": NUMBERS}] * 2)
    other = pickle.loads(pickle.dumps(model))
    model.profile({"s": NUMBERS}, repeat=1)
    assert (model(["8"]), other(["8"])) == (7, 1)
    model.reset_state()
    assert (model(["8"]), other(["8"])) == (1, 3)


@pytest.mark.parametrize("use_resource", [False, True])
def test_variables_on_either_side(use_resource):
    def function():
        line, calls = v1.Variable("", use_resource=use_resource), v1.Variable(0, use_resource=use_resource)
        return v1.assign(line, tf.strings.join([line, text(()), tf.as_string(v1.assign_add(calls, 1))]))

    model = check(
        function, [{"s": b"a"}, {"s": b"b"}], version=1, host_ops=["AssignAdd", "AssignAddVariableOp"]
    )
    assert model("c") == b"a1b2c3"
    assert len(model.manifest.interface.state) == 1


def test_host_ops_sends_only_that_op():
    def function():
        x = vector()
        return v1.where(x > 0, x * 2, x - 1) + 1

    model = check(function, [{"x": X}], host_ops=["Select"])
    assert [(node["op"], node["reason"]) for (node,) in model.clusters] == [
        ("Select", "it is named in host_ops")
    ]


@pytest.mark.parametrize("op", ["AssignAdd", "TensorListStack", "StatelessWhile", "Complex"])
def test_host_ops_takes_along_what_shares_a_handle(op):
    def function():
        x = vector()
        total = v1.assign_add(v1.Variable(1.0, use_resource=False), x[0])
        return tf.scan(lambda a, b: a * 2 + b, x) + total, tf.complex(x, x * 2) * 2

    assert check(function, [{"x": X}] * 2, host_ops=[op]).clusters


def test_host_ops_is_checked():
    graph_def, outputs = build(lambda: vector() * 2)
    with pytest.raises(ttf.UsageError, match=r"'Selct'\. Did you mean 'Select'"):
        ttf.from_tensorflow(graph_def, outputs=outputs, host_ops=["Selct"])


def test_a_node_that_its_rule_refuses_goes_to_the_host():
    def refuse(b, x):
        raise ttf.UnsupportedError("not today")

    model = check(lambda: tf.sin(vector()) * 2, [{"x": X}], fallback=True, rules={"Sin": refuse})
    assert [(node["op"], node["reason"]) for (node,) in model.clusters] == [("Sin", "not today")]


def test_a_result_of_unknown_rank_stays_on_the_host_until_its_rank_is_known():
    def function():
        parsed = tf.io.parse_tensor(text(()), tf.float32)
        return tf.exp(tf.reshape(tf.add_n([-parsed, vector()[None]]), [-1])), parsed

    model = check(function, [{"s": tf.io.serialize_tensor(X[None] * 2).numpy(), "x": X}])
    assert hosted(model) == [["AddN", "Neg", "ParseTensor"]]


def test_a_custom_op_beside_a_cluster():
    graph_def, outputs = build(lambda: tf.as_string(tf.negative(vector(), name="mine"), precision=0))
    next(node for node in graph_def.node if node.name == "mine").op = "Homemade"
    model = ttf.compile(graph_def, outputs=outputs, **ON_HOST, rules={"Homemade": lambda b, x: b.add(x, x)})
    assert hosted(model) == [["AsString"]]
    assert model(X).tolist() == [b"1", b"-2", b"6"]


def test_an_error_in_tensorflow_names_its_node_and_the_model_survives():
    model = check(parse_and_scale, [{"s": NUMBERS}])
    with pytest.raises(ttf.RunError, match=r"^node 'parsed' \(StringToNumber\), in TensorFlow: .*: oops$"):
        model(["oops"])
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda n: model([str(n)]).item(), range(9))) == list(range(0, 18, 2))
    with tf.Graph().as_default():
        assert model(["4"]) == 8


def test_any_other_failure_in_tensorflow_is_a_run_error(monkeypatch):
    function = tf.function(tf.strings.to_number, input_signature=[tf.TensorSpec([None], tf.string)])
    model = ttf.compile(function, **ON_HOST)
    with monkeypatch.context() as patch:
        patch.setattr(Clusters, "_to_numpy", lambda *_: {}["key"])
        with pytest.raises(ttf.RunError, match="KeyError"):
            model(NUMBERS)
    assert model(NUMBERS).tolist() == [1.5, -2, 8]


def test_the_compile_reports_what_went_where_and_stock_tvm_can_run_it(caplog):
    graph_def, outputs = build(lambda: tf.sin(vector(), name="wave") * 2)
    with caplog.at_level(logging.INFO, "tvm_tf_frontend"):
        mod, _ = ttf.from_tensorflow(graph_def, outputs=outputs, host_ops=["Sin"])
    assert "in 1 cluster(s)" in caplog.text
    assert "from 'wave': Sin" in caplog.text
    main = tvm.relax.VirtualMachine(tvm.compile(mod, "llvm"), tvm.cpu())["main"]
    with pytest.raises(RuntimeError, match="runs some nodes in TensorFlow"):
        main(tvm.runtime.tensor(X))
    served = Host(Interface.from_json(str(mod.attrs[ATTRIBUTE])).host).serving(main)
    np.testing.assert_allclose(served(tvm.runtime.tensor(X)).numpy(), np.sin(X) * 2, rtol=1e-6)


def test_a_saved_model_carries_its_assets_and_says_that_it_needs_tensorflow(tmp_path):
    (tmp_path / "source").mkdir()
    (vocabulary := tmp_path / "source" / "words.txt").write_text("zero\none\ntwo\n")
    module = tf.Module()
    module.file = tf.saved_model.Asset(str(vocabulary))
    entries = tf.lookup.TextFileInitializer(module.file, tf.string, -2, tf.int64, -1)
    module.table = tf.lookup.StaticHashTable(entries, -1)
    module.serve = tf.function(
        lambda s: {"ids": module.table.lookup(s) * 2, "file": tf.io.read_file(module.file)},
        input_signature=[tf.TensorSpec([None], tf.string)],
    )
    tf.saved_model.save(module, tmp_path / "source" / "model", signatures=module.serve)
    ttf.compile(tmp_path / "source" / "model", fallback=True).save(library := tmp_path / "model.so")
    shutil.rmtree(tmp_path / "source")

    results = ttf.load(library).run({"s": ["two", "nine"]})
    assert (results["ids"].tolist(), results["file"].item()) == ([4, -2], b"zero\none\ntwo\n")
    script = "import sys; sys.modules['tensorflow'] = None; import tvm_tf_frontend as t; t.load(sys.argv[1])"
    stderr = subprocess.run([sys.executable, "-c", script, library], capture_output=True, text=True).stderr
    assert re.search("LoadError: .* needs TensorFlow, which is not installed, to run .*ReadFile", stderr)


def decode_and_scale():
    return tf.io.parse_tensor(text(()), tf.float32, name="parsed") * 2


@pytest.mark.parametrize(
    "function, cut",
    [
        (lambda: decode_and_scale() + vector(), {"inputs": ["parsed", "x"]}),
        (lambda: tf.io.serialize_tensor(tf.exp(vector(), name="scores")), {"outputs": ["scores"]}),
        (
            lambda: [y := decode_and_scale(), tf.io.serialize_tensor(y)],
            {"inputs": ["parsed"], "outputs": ["out0"]},
        ),
    ],
)
def test_without_fallback_the_error_offers_it_and_a_cut_that_works(function, cut):
    graph_def, outputs = build(function)
    with pytest.raises(ttf.UnsupportedError, match="fallback=True") as caught:
        ttf.from_tensorflow(graph_def, outputs=outputs)
    offered = re.findall(r"`(inputs|outputs)=(\[.*?\])`", str(caught.value))
    assert {option: ast.literal_eval(names) for option, names in offered} == cut
    shape = {"parsed": [None]} if "inputs" in cut else {}
    ttf.from_tensorflow(graph_def, **{"outputs": outputs, "shape": shape, **cut})


def ref_table(words, x):
    table = tf.raw_ops.MutableHashTable(key_dtype=tf.string, value_dtype=tf.float32, shared_name="old")
    with tf.control_dependencies([tf.raw_ops.LookupTableInsert(table_handle=table, keys=words, values=x)]):
        return tf.raw_ops.LookupTableFind(table_handle=table, keys=words[::-1], default_value=0.0)


def test_a_reference_table_on_the_host():
    model = check(
        lambda: ref_table(text([3]), vector()), [{"s": WORDS, "x": X}], host_ops=["LookupTableFind"]
    )
    assert hosted(model) == [["LookupTableInsertV2"], ["LookupTableFindV2"]]


def crop(x, op, **options):
    size = tf.cast(tf.stack([x[2] * 4, x[2] * 3, 1]), tf.int32)
    box = {"bounding_boxes": [[[0.0, 0, 1, 1]]], "area_range": [0.999, 1], "aspect_ratio_range": [0.75, 0.75]}
    return op(image_size=size, min_object_covered=1.0, **box, **options)[:2]


def test_every_op_that_is_meant_for_the_host(tmp_path):
    def function():
        words, x, raw = text([3]), vector(), tf.raw_ops
        with tf.control_dependencies([tf.io.write_file(str(tmp_path / "written"), words[0])]):
            upper = tf.strings.upper(words)
        return [
            upper,
            tf.strings.regex_replace(words, words[0], "_"),
            tf.cast(tf.io.decode_jpeg(placeholder("jpeg", tf.string)), tf.float32) / 255,
            crop(x, raw.SampleDistortedBoundingBox, use_image_if_no_bounding_boxes=True),
            crop(x, raw.SampleDistortedBoundingBoxV2, use_image_if_no_bounding_boxes=True),
        ]

    feeds = {
        "s": WORDS,
        "x": X,
        "jpeg": tf.io.encode_jpeg(np.arange(48, dtype=np.uint8).reshape(4, 4, 3)).numpy(),
    }
    model = check(function, [feeds], fallback=True)
    (tmp_path / "written").unlink()
    model.run(feeds)
    assert (tmp_path / "written").read_bytes() == WORDS[0]
