"""The commands with `--precision int8` and `--weights`."""

import numpy as np
import pytest
import tensorflow as tf

import tvm_tf_frontend as ttf

from ..quantise.support import dense, normal, snr

FIRST, SECOND = dense(64, 64), dense(64, 32)
# One weight that is far larger than its column's others, where the input is always 0.
SECOND[0] = 12


def layers(x):
    hidden = tf.nn.relu(tf.matmul(x, FIRST, name="first") - np.eye(1, 64, dtype="float32") * 100)
    return tf.matmul(hidden, SECOND, name="second")


@pytest.fixture
def model(write_graph, tmp_path):
    np.savez(tmp_path / "samples.npz", x=normal(40, 64, seed=1))
    np.savez(tmp_path / "x.npz", x=normal(4, 64))
    return write_graph(lambda: layers(tf.compat.v1.placeholder("float32", [None, 64], "x")))


def test_compile_with_calibration(tvm_tf, model):
    options = ["--precision", "int8", "--calibration", "samples.npz", "--keep-float", "second"]
    assert tvm_tf("compile", model, "-o", "model.so", *options).code == 0
    assert 25 < snr(ttf.load("model.so")(normal(4, 64)), layers(normal(4, 64))) < 60
    report = tvm_tf("verify", model, "--library", "model.so", "--data", "x.npz", "--json", *options).json
    assert report["quantisation"] == {"weights": "int8", "activations": "static", "keep_float": ["second"]}
    assert [layer["node"] for layer in report["layers"]] == ["first"]


def test_verify_names_the_layer_that_costs_most(tvm_tf, model):
    outcome = tvm_tf("verify", model, "--weights", "int8", "--data", "x.npz", "--json")
    x, [output] = normal(4, 64), outcome.json["outputs"]
    actual, expected = ttf.compile(model, weights="int8")(x), layers(x).numpy()
    assert outcome.code == 0
    assert output["snr_db"] == pytest.approx(snr(actual, expected), abs=0.01)
    assert output["top1"] == np.mean(actual.argmax(-1) == expected.argmax(-1))
    assert [layer["node"] for layer in outcome.json["layers"]] == ["second", "first"]


def test_verify_fails_below_the_least_ratio(tvm_tf, model):
    outcome = tvm_tf("verify", model, "--weights", "int8", "--min-snr", "30")
    assert outcome.code == 1
    for text in ("below 30 dB", "--keep-float", "second", "Pass --data"):
        assert text in outcome.out


@pytest.mark.parametrize(
    ("x", "message"),
    [(normal(0, 64), "at least one"), (normal(3, 5), "[1, 5]"), (normal(3, 64) * np.nan, "NaN in 'x'")],
    ids=["empty", "shape", "NaN"],
)
def test_bad_samples(tvm_tf, model, x, message):
    np.savez("bad.npz", x=x)
    outcome = tvm_tf("compile", model, "-o", "model.so", "--precision", "int8", "--calibration", "bad.npz")
    assert outcome.code == 2
    assert message in outcome.err


def test_an_idle_option_is_a_warning(tvm_tf, model):
    outcome = tvm_tf("compile", model, "-o", "model.so", "--precision", "tf32")
    assert outcome.code == 0
    assert "warning: precision='tf32' does nothing on a CPU." in outcome.err
