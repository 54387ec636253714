"""`weights=`: what is stored, and what it costs in accuracy."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis.extra.numpy import arrays
from hypothesis.strategies import floats

import tvm_tf_frontend as ttf
from tvm_tf_frontend.compiler.quantise import encoding

from .support import X86, dense, filters, normal, runnable, snr, traced, weight_bytes

# The share of float32's bytes, and the signal-to-noise ratios between which normal weights fall.
# One rounding leaves about 43, 21 and 74 dB, and three in a row 5 dB less.
STORAGES = {"int8": (0.28, 36, 50), "int4": (0.17, 15, 25), "float16": (0.53, 68, 80)}
TABLE, FIRST, SECOND = normal(300, 128), dense(128, 256), dense(256, 96)


def embed(ids):
    return tf.tanh(tf.gather(TABLE, ids) @ FIRST) @ SECOND


@pytest.mark.parametrize("storage", STORAGES)
def test_an_embedding_and_products_with_unknown_dims(storage, tmp_path):
    share, least, most = STORAGES[storage]
    ids = np.arange(0, 300, 7, dtype="int32")
    ttf.compile(traced(embed, ids, unknown=1), weights=storage).save(tmp_path / "model.so")
    model = ttf.load(tmp_path / "model.so")
    assert model.manifest.quantisation == {"weights": storage, "activations": None, "keep_float": []}
    assert weight_bytes(model) <= share * (TABLE.nbytes + FIRST.nbytes + SECOND.nbytes)
    for some in (ids, ids[:1]):
        assert least < snr(model(some), embed(some)) < most
    assert model(ids[:0]).shape == (0, 96)
    with pytest.raises(ttf.RunError, match="300"):
        model(np.array([300], "int32"))


@pytest.mark.parametrize("target", ["AVX-512", "AVX2", "portable"])
@pytest.mark.parametrize("storage", STORAGES)
def test_kernels_widen_to_the_rounded_values(storage, target):
    x, weights = normal(5, 120), dense(120, 37)
    model = runnable(ttf.compile(traced(lambda x: x @ weights, x), X86[target], weights=storage))
    assert snr(model(x), x.astype("float64") @ encoding.rounded(weights, 120, storage).values()) > 120


@pytest.mark.parametrize("storage", STORAGES)
def test_one_row_streams_large_weights_in_a_loop(storage):
    """Odd iterations take the panels backwards, and the terms do not divide among the streams."""
    x, weights = normal(1, 1101), dense(1101, 1101)

    def function(x):
        return tf.while_loop(lambda *_: True, lambda x: [x @ weights], [x], maximum_iterations=3)[0]

    rounded = encoding.rounded(weights, 1101, storage).values().astype("float64")
    assert snr(ttf.compile(traced(function, x), weights=storage)(x), x @ rounded @ rounded @ rounded) > 110


@pytest.mark.parametrize("storage", STORAGES)
def test_convolutions_and_weights_on_the_left(storage):
    full, depthwise, left = filters(3, 3, 32, 64), normal(5, 5, 64, 1) / 5, dense(64, 64)

    def function(x):
        y = tf.nn.depthwise_conv2d(tf.nn.conv2d(x, full, 1, "SAME"), depthwise, [1] * 4, "SAME")
        return tf.matmul(left, tf.reshape(y, [-1, 64]), transpose_b=True)

    x, (share, least, _) = normal(1, 12, 12, 32), STORAGES[storage]
    model = ttf.compile(traced(function, x), weights=storage)
    assert snr(model(x), function(x)) > least
    assert weight_bytes(model) <= (share + 0.01) * (full.nbytes + depthwise.nbytes + left.nbytes)


def test_float16_precision_means_float16_weights():
    x = normal(2, 128)
    source = traced(lambda x: x @ FIRST, x)
    asked, meant = ttf.compile(source, precision="float16"), ttf.compile(source, weights="float16")
    np.testing.assert_array_equal(asked(x), meant(x))
    # The target is named, since the padding of panels depends on it.
    assert weight_bytes(ttf.compile(source, "x86-64-v3", precision="float16")) < 0.51 * FIRST.nbytes


@pytest.mark.parametrize(("storage", "value"), [("float16", 1e5), ("int8", np.inf), ("int4", np.nan)])
def test_weights_that_would_not_survive_stay_float32(storage, value):
    x, weights = normal(2, 128), FIRST.copy()
    weights[3, 4] = value
    with pytest.warns(ttf.OptionWarning, match="Nothing was made narrow"):
        model = ttf.compile(traced(lambda x: x @ weights, x), weights=storage)
    np.testing.assert_allclose(model(x), x @ weights, rtol=1e-4, atol=1e-5)


def test_nothing_is_rounded_unasked():
    x = normal(2, 128)
    model = ttf.compile(traced(lambda x: x @ FIRST, x))
    assert model.manifest.quantisation is None
    assert snr(model(x), x.astype("float64") @ FIRST) > 120


@given(arrays("float32", (16, 3), elements=floats(-(2.0**100), 2.0**100, width=32)))
def test_rounding_with_headroom_leaves_it(weights):
    rounded = encoding.with_headroom(weights)
    assert encoding.short_sums(rounded.levels.astype("int32")).max() <= 128
    assert (np.abs(rounded.values() - weights) <= 0.5001 * rounded.scale).all()


@pytest.mark.parametrize("storage", ["int8", "int4"])
def test_a_weight_off_the_grid_is_not_moved_onto_it(storage):
    on_grid = encoding.rounded(FIRST, 128, storage).values()
    assert encoding.exact(on_grid, 128).storage == storage
    on_grid[70, 200] += 1e-5
    assert encoding.exact(on_grid, 128) is None
