"""What counts as TensorFlow's answer is the same on every machine."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager import context

import tvm_tf_frontend as ttf
from tests.loading.support import graph_def, v1
from tests.loading.test_decode import folded
from tests.ops.dialects import tf1_control_flow
from tvm_tf_frontend.rules import RULES
from tvm_tf_frontend.tf import process
from tvm_tf_frontend.tf.load import load, read
from tvm_tf_frontend.tf.reference import reference

# oneDNN's Softmax of this is [nan, 0], and that of TensorFlow's own kernel [nan, nan].
INFINITE = np.float32([[np.inf, 0]])
WITH_ONEDNN = os.environ | {"TF_ENABLE_ONEDNN_OPTS": "1"}
X = np.float32([100])


def regrouped(x):
    """Grappler and XLA both add the constants first, and give `x`. In order, `x` is rounded away."""
    return (x + 1e20) + -1e20


def answer(model, *arrays, optimised=False):
    program = read(model)
    (result,) = reference(program, load(program), optimised=optimised)(arrays)
    return result


def test_a_function_is_fed_its_quantised_dtype():
    function = tf.function(
        lambda x: tf.quantization.dequantize(x, 0.0, 510.0), input_signature=[tf.TensorSpec([2], tf.quint8)]
    )
    assert answer(function, np.uint8([1, 200])).tolist() == [2, 400]


@pytest.fixture
def grappler():
    """TensorFlow's default, for the functions that this thread traces and calls."""
    before = context.context().function_call_options
    context.context().function_call_options = context.FunctionCallOptions(config_proto=v1.ConfigProto())
    yield
    context.context().function_call_options = before


def test_the_tests_own_oracle():
    assert np.isnan(tf.nn.softmax(INFINITE)).all()
    assert tf.function(regrouped)(tf.constant(X)) == 0
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [1])
        assert session.run(regrouped(x), {x: X}) == 0


@pytest.mark.usefixtures("grappler")
@pytest.mark.parametrize("kind", ["graph", "function"])
@pytest.mark.parametrize("inner", ["inline", "call", "xla"])
def test_only_a_timed_peer_is_optimised(kind, inner):
    def model():
        body = regrouped if inner == "inline" else tf.function(regrouped, jit_compile=inner == "xla")
        if kind == "graph":
            return graph_def(lambda: tf.identity(body(v1.placeholder(tf.float32, [1]))))
        return tf.function(lambda x: body(x)).get_concrete_function(tf.TensorSpec([1]))

    assert answer(model(), X) == 0
    assert answer(model(), X, optimised=True) == X


@pytest.mark.usefixtures("grappler")
def test_nodes_that_are_left_to_tensorflow_are_not_optimised():
    proto = graph_def(lambda: regrouped(v1.placeholder(tf.float32, [1])))
    assert ttf.compile(proto, host_ops=["AddV2"])(X) == 0
    assert tf.function(regrouped)(tf.constant(X)) == X


def channels_first(x):
    weights = np.arange(16, dtype=np.float32).reshape(2, 2, 2, 2) / 16
    y = tf.nn.conv2d(x, weights, [1, 1, 2, 1], [[0, 0], [0, 0], [1, 0], [0, 2]], "NCHW")
    y = tf.nn.max_pool2d(y, [1, 1, 1, 2], 1, "VALID", "NCHW")
    y = tf.nn.avg_pool3d(y[:, :, None], [1, 1, 1, 2, 1], 1, "SAME", "NCDHW")[:, :, 0]
    return tf.nn.conv2d_transpose(y, weights, tf.shape(x), [1, 1, 2, 1], "SAME", "NCHW")


@pytest.mark.parametrize("dialect", ["tf1", "tf2"])
def test_channels_first_runs_without_onednn(dialect):
    def build():
        x = v1.placeholder(tf.float32, [1, 2, 4, 5], "x")
        tf.identity(
            tf.while_loop(lambda i, _: i < 2, lambda i, x: (i + 1, channels_first(x)), [0, x])[1], "y"
        )

    proto = graph_def(tf1_control_flow()(build) if dialect == "tf1" else build)
    x = np.random.default_rng(0).random([1, 2, 4, 5], np.float32)
    program = read(proto)
    (expected,) = reference(program, load(program, outputs=["y"]))([x])
    np.testing.assert_allclose(ttf.compile(proto, outputs=["y"])(x), expected, rtol=1e-5)


def test_verify_turns_onednn_off(write_graph, tmp_path):
    path = write_graph(lambda: tf.nn.softmax(v1.placeholder(tf.float32, [1, 2], "x")))
    np.save(tmp_path / "x.npy", INFINITE)
    command = [
        sys.executable,
        "-m",
        "tvm_tf_frontend",
        "verify",
        path,
        "--data",
        tmp_path / "x.npy",
        "--json",
    ]
    done = subprocess.run(command, capture_output=True, env=WITH_ONEDNN)
    assert (done.returncode, json.loads(done.stdout)["match"]) == (0, True)


def test_verify_says_so_where_it_came_too_late_for_that(tvm_tf, write_graph, monkeypatch):
    monkeypatch.setattr(process, "uses_onednn", lambda: True)
    monkeypatch.setitem(RULES, "Sin", RULES["Cos"])
    outcome = tvm_tf(
        "verify", write_graph(lambda: tf.sin(tf.compat.v1.placeholder("float32", [8]))), "--json"
    )
    assert "oneDNN on in this process" in outcome.json["note"]


def test_folding_in_a_process_that_has_onednn_on():
    script = """if True:
        import tensorflow as tf
        from tvm_tf_frontend.tf.ops import evaluate
        from tvm_tf_frontend.tf.proto.decode import decode
        from tvm_tf_frontend.tf.process import uses_onednn
        x = tf.constant([[float("inf"), 0]]).numpy()
        with tf.Graph().as_default() as graph:
            tf.nn.softmax(x, name="y")
        print(evaluate(decode(graph.as_graph_def()).nodes["y"], [x])[0], uses_onednn())
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=WITH_ONEDNN)
    assert done.stdout == "[[nan nan]] True\n", done.stderr


@pytest.mark.parametrize(
    ("build", "inputs"),
    [
        (tf.matmul, [np.float32([[1e-40], [2]]), np.float32([[1e30]])]),
        (tf.nn.softmax, [np.float32([0, -95])]),
        (
            lambda x, a, b: tf.quantization.quantize(x, a, b, tf.quint8),
            [np.float32([1, 2]), *np.float32([0, 3])],
        ),
    ],
    ids=["subnormal operand", "subnormal result", "several results"],
)
def test_folding_around_onednn_gives_the_same_values(build, inputs, monkeypatch):
    expected = folded(build, *inputs)
    monkeypatch.setattr(process, "uses_onednn", lambda: True)
    for got, want in zip(folded(build, *inputs), expected, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("pinned", [None, "/GPU:0"])
def test_tensorflow_is_kept_off_any_gpu(monkeypatch, pinned):
    """There it would multiply in TF32. A node's own device wins over its caller's."""

    @tf.function(input_signature=[tf.TensorSpec([1])], autograph=False)
    def function(x):
        with tf.device(pinned):
            return x * x

    concrete, places, session = type(function.get_concrete_function()), [], v1.Session
    call = concrete._call_flat

    def calling(*arguments):
        places.append(context.context().device_spec.device_type)
        return call(*arguments)

    def opening(graph, config):
        places.append(dict(config.device_count))
        return session(graph=graph, config=config)

    monkeypatch.setattr(concrete, "_call_flat", calling)
    # Importing `tensorflow.compat.v1`, as tf-keras does, rebinds `tf.compat.v1` to a copy.
    monkeypatch.setattr(tf.compat.v1, "Session", opening)
    assert answer(function, X) == X * X
    assert places == [{"GPU": 0} if pinned else "CPU"]


def test_fallback_is_kept_off_any_gpu(monkeypatch):
    @tf.function(input_signature=[tf.TensorSpec([1])], autograph=False)
    def function(x):
        with tf.device("/GPU:0"):
            return tf.square(x)

    model, places = ttf.compile(function, host_ops=["Square"]), []
    concrete = type(function.get_concrete_function())
    call = concrete._call_flat

    def calling(self, *arguments, **options):
        asked = {op.device for op in self.graph.get_operations() if "GPU" in op.device}
        places.append((context.context().device_spec.device_type, asked))
        return call(self, *arguments, **options)

    monkeypatch.setattr(concrete, "_call_flat", calling)
    assert model(X) == X * X
    assert places == [("CPU", set())]
