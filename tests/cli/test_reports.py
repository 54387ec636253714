"""inspect, verify, bench and ops."""

import sys
from importlib.util import find_spec

import numpy as np
import pytest
import tensorflow as tf

import tvm_tf_frontend as ttf
from tests.loading.support import dense, graph_def, node, save_tf1, v1
from tvm_tf_frontend.cli.comparison import Tolerance, compare
from tvm_tf_frontend.rules import RULES, limits
from tvm_tf_frontend.runtime.vm import libraries


def looping():
    x = v1.placeholder(tf.float32, [3], "x")
    count = v1.placeholder(tf.int32, [], "count")

    def body(i, total):
        return i + 1, total + tf.exp(x, name="same")

    tf.identity(tf.while_loop(lambda i, _: i < count, body, [0, x], name="sum")[1], "y")


def test_inspect_a_graph(tvm_tf, write_graph):
    path = write_graph(looping)
    report = tvm_tf("inspect", path, "--outputs", "y", "--json").json
    assert [item["name"] for item in report["inputs"]] == ["x", "count"]
    assert report["outputs"] == [{"name": "y", "dtype": "float32", "shape": [3]}]
    assert (report["ops"]["While"], report["ops"]["Exp"], report["problem"]) == (1, 1, None)
    (loop,) = report["loops"]
    assert (loop["name"], loop["hoisted"]) == ("sum", ["sum/same"])
    text = tvm_tf("inspect", path).out
    assert "Loop sum" in text and "sum/same" in text and "It converts." in text


def test_inspect_says_what_is_unsupported_and_where_to_cut(tvm_tf, write_graph):
    proto = graph_def(dense)
    node(proto, "product").op = "Homemade"
    path = write_graph(proto)
    report = tvm_tf("inspect", path, "--json").json
    assert (report["unsupported"], report["cut"]) == ({"Homemade": ["product"]}, {"inputs": ["product"]})
    assert "--inputs product" in tvm_tf("inspect", path).out
    assert tvm_tf("inspect", path, "--inputs", "product[?,2]", "--json").json["problem"] is None


def test_inspect_a_model_that_leaves_things_open(tvm_tf, write_graph, tmp_path):
    outcome = tvm_tf("inspect", write_graph(lambda: -v1.placeholder(tf.float32, None, "x")))
    assert outcome.code == 0 and "float32[...]" in outcome.out and "--shape 'x:" in outcome.out
    saved = save_tf1(tmp_path / "m", [["train"], ["eval"]], ["a", "b"])
    assert "train; eval" in tvm_tf("inspect", saved).out
    report = tvm_tf("inspect", saved, "--tags", "eval", "--json").json
    assert (report["tag_sets"], list(report["signatures"])) == (["train", "eval"], ["a", "b"])
    assert "--signature" in report["problem"]
    assert "(x) -> (y)" in tvm_tf("inspect", saved, "--tags", "eval", "--signature", "b").out


def test_inspect_and_compile_say_what_ranks_they_inferred(tvm_tf, write_graph):
    path = write_graph(
        lambda: tf.nn.max_pool2d(v1.placeholder(tf.float32, None, "x"), 2, 2, "SAME", name="p")
    )
    inferred = [{"input": "x", "rank": 4, "from": "node 'p' (MaxPool)"}]
    assert tvm_tf("inspect", path, "--json").json["inferred_ranks"] == inferred
    assert "x  rank 4  from node 'p'" in tvm_tf("compile", path, "--emit", "graphdef", "-o", "out.pb").out


def test_verify_a_graph_that_was_frozen_with_a_write(tvm_tf, write_graph):
    proto = graph_def(dense)
    write = proto.node.add(name="update", op="AssignAdd", input=["w", "w"])
    write.attr["T"].type = tf.float32.as_datatype_enum
    outcome = tvm_tf("verify", write_graph(proto), "--outputs", "update")
    assert outcome.code == 0 and "warning: Node 'update' (AssignAdd) writes to the constant" in outcome.err


def test_inspect_a_library(tvm_tf, files):
    report = tvm_tf("inspect", files / "dense.so", "--json").json
    assert report["inputs"] == [{"name": "x", "dtype": "float32", "shape": [None, 3]}]
    assert "It runs here." in tvm_tf("inspect", files / "dense.so").out


def test_inspect_a_library_from_another_tvm(tvm_tf, files, monkeypatch):
    monkeypatch.setattr(libraries, "tvm_version", lambda: "9.9")
    assert "this is TVM 9.9" in tvm_tf("inspect", files / "dense.so").out
    assert tvm_tf("run", files / "dense.so", "-i", files / "x.npz").code == 0


def test_verify_on_given_and_made_up_inputs(tvm_tf, files, tmp_path):
    outcome = tvm_tf("verify", save_tf1(tmp_path / "m"))
    assert (outcome.code, outcome.err) == (0, "") and "It matches TensorFlow." in outcome.out
    for flag in ("--data", "--inputs"):
        flags = [flag, files / "x.npz", "--library", files / "dense.so", "--json"]
        report = tvm_tf("verify", files / "dense.pb", *flags).json
        assert (report["match"], report["inputs"][0]["shape"]) == (True, [2, 3])
        assert report["outputs"][0]["max_abs_error"] == 0


def test_verify_finds_the_first_node_that_diverges(tvm_tf, write_graph, monkeypatch):
    def build():
        x = v1.placeholder(tf.float32, [4], "x")
        steps = v1.map_fn(tf.exp, tf.abs(x))
        tf.sqrt(tf.abs(tf.sin(steps, name="faulty")), name="y")

    monkeypatch.setitem(RULES, "Sin", RULES["Cos"])
    outcome = tvm_tf("verify", write_graph(build), "--outputs", "y", "--json")
    assert (outcome.code, outcome.json["match"]) == (1, False)
    assert (outcome.json["first_divergence"]["node"], outcome.json["first_divergence"]["op"]) == (
        "faulty",
        "Sin",
    )
    assert tvm_tf("verify", "model.pb", "--outputs", "y", "--atol", 2).code == 0


def test_verify_knows_a_random_model_and_a_stale_library(tvm_tf, write_graph, files):
    outcome = tvm_tf("verify", write_graph(lambda: tf.identity(tf.random.uniform([8]), "y")))
    assert outcome.code == 0 and "'y' is random" in outcome.out
    proto = graph_def(dense)
    node(proto, "y").op = "Neg"
    outcome = tvm_tf("verify", write_graph(proto), "--library", files / "dense.so")
    assert outcome.code == 1 and "another model" in outcome.out
    outcome = tvm_tf("verify", "model.pb", "--library", files / "dense.so", "--outputs", "product")
    assert outcome.code == 2 and "The library's outputs" in outcome.err


def test_verify_asks_for_real_inputs_where_tensorflow_refuses_made_up_ones(tvm_tf, write_graph):
    path = write_graph(lambda: tf.math.floordiv(1, v1.placeholder(tf.int32, [], "x") - 1))
    outcome = tvm_tf("verify", path)
    assert outcome.code == 6 and "division by zero" in outcome.err and "--data" in outcome.err


@pytest.mark.parametrize(
    ("expected", "actual", "problem"),
    [
        ([np.nan, np.inf, 1], [np.nan, np.inf, 1.0001], None),
        ([1000.0, 0], [1000.0, 0.01], None),
        ([1.0, 0], [1.0, 0.01], "1 of 2 values differ: at [1], 0.01 for 0.0"),
        (1.0, np.nan, "nan for 1.0"),
        (np.inf, -np.inf, "-inf for inf"),
        (1j, -1j, "differ"),
        (2**60, 2**60 + 1, "differ"),
        ([1.0], [[1.0]], "shape [1, 1], not [1]"),
        (np.float32(1), 1.0, "dtype float64"),
    ],
)
def test_comparison(expected, actual, problem):
    found = compare(np.asarray(expected), np.asarray(actual), Tolerance())["problem"]
    assert found is None if problem is None else problem in found


def test_bench(tvm_tf, files):
    report = tvm_tf("bench", files / "dense.pb", "--seconds", 0, "--threads", 1, "--profile", "--json").json
    assert (list(report["latency_ms"]), report["threads"], report["match"]) == (
        ["tvm-tf", "TensorFlow"],
        1,
        True,
    )
    assert set(report["latency_ms"]["tvm-tf"]) == {"p50", "p90", "p99", "runs"}
    assert {"product", "y"} & {name for kernel in report["profile"] for name in kernel["nodes"]}
    text = tvm_tf("bench", files / "dense.so", "--seconds", 0, "--profile", "--data", files / "x.npz").out
    assert "p99" in text and "Time by kernel" in text and "TensorFlow" not in text


@pytest.mark.skipif(not find_spec("tf2onnx"), reason="needs the `bench` extra")
def test_bench_against_onnx(tvm_tf, tmp_path):
    saved = save_tf1(tmp_path / "m", resource=True)
    report = tvm_tf("bench", saved, "--against", "onnx", "--seconds", 0, "--json").json
    assert (list(report["latency_ms"])[-1], report["notes"]) == ("ONNX Runtime", [])


def test_bench_against_onnx_names_the_missing_packages(tvm_tf, files, monkeypatch):
    monkeypatch.setitem(sys.modules, "tf2onnx", None)
    assert "pip install tf2onnx" in tvm_tf("bench", files / "dense.pb", "--against", "onnx").err


def test_strings(tvm_tf, write_graph):
    def build():
        words = v1.placeholder(tf.string, [None], "words")
        tf.strings.upper(words, name="loud")
        tf.negative(tf.strings.length(words), name="minus")

    path = write_graph(build)
    np.savez("in.npz", words=np.array(["é", "abc"]))
    assert "StringUpper" in tvm_tf("compile", path, "--host-ops", "StringUpper", "-o", "m.so").out
    assert tvm_tf("verify", path, "--library", "m.so", "--data", "in.npz").code == 0
    assert tvm_tf("run", "m.so", "-i", "in.npz", "-o", "out.npz").code == 0
    results = np.load("out.npz")
    assert (results["loud"].tolist(), results["minus"].tolist()) == (["é".encode(), b"ABC"], [-2, -3])


def test_ops(tvm_tf):
    listed = tvm_tf("ops", "--json").json["ops"]
    assert set(listed) == ttf.supported_ops()
    assert {op: entry["limits"] for op, entry in listed.items() if entry["limits"]} == limits()
    assert "Conv2D" in tvm_tf("ops", "Conv2D").out
    outcome = tvm_tf("ops", "conv2d")
    assert outcome.code == 4 and "Did you mean 'Conv2D'" in outcome.err
