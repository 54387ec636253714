"""Models that come quantised give TensorFlow's answer, and stay narrow."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf

import tvm_tf_frontend as ttf

from .support import dense, dumped, normal, snr, traced, weight_bytes

IDS = np.arange(0, 200, 13, dtype="int32")[None]
FLOAT_BYTES = 4 * (200 * 256 + 256 * 256 + 256 * 128)


def integer_products(kernels):
    """How many of the products have a left operand of integers."""
    integers = re.findall(r"(%\d+): u?int(?:8|16)\[", kernels)
    return sum(left in integers for left in re.findall(r"= (?:amx)?gemm_\d+\((%\d+)", kernels))


def layers(dtype=None):
    keras.utils.set_random_seed(0)
    return keras.Sequential(
        [
            keras.Input([None], dtype="int32"),
            keras.layers.Embedding(200, 256, dtype=dtype),
            keras.layers.Dense(256, "relu", dtype=dtype),
            keras.layers.EinsumDense("abc,cd->abd", [None, 128], dtype=dtype),
        ]
    )


@pytest.mark.parametrize(("mode", "share"), [("int8", 0.28), ("int4", 0.17)])
def test_keras_quantize(mode, share, tmp_path):
    network = layers()
    network.quantize(mode)
    network.save(tmp_path / "network.keras")
    model, kernels = dumped(tmp_path / "dump", tmp_path / "network.keras")
    assert snr(model(IDS), network(IDS)) > 100
    assert weight_bytes(model) <= share * FLOAT_BYTES
    assert model.manifest.quantisation is None
    if mode == "int8":
        assert integer_products(kernels) == 2


@pytest.mark.parametrize(("dtype", "least"), [("float16", 55), ("bfloat16", 38)])
def test_variables_of_halves(dtype, least):
    network = layers(dtype)
    model = ttf.compile(network)
    assert snr(model(IDS).astype("float32"), tf.cast(network(IDS), "float32")) > least
    assert weight_bytes(model) <= 0.53 * FLOAT_BYTES


def fake_quant(x, low, high):
    return tf.quantization.fake_quant_with_min_max_vars(x, low, high, narrow_range=low == -high)


def quantize_and_dequantize(x, low, high):
    return tf.quantization.quantize_and_dequantize_v2(x, low, high, signed_input=low < 0, range_given=True)


@pytest.mark.parametrize("rounded", [fake_quant, quantize_and_dequantize])
def test_trained_ranges_are_the_scales(rounded, tmp_path):
    first, second, x = dense(64, 96), dense(96, 48), normal(9, 64)

    def function(x):
        x = tf.nn.relu(rounded(x, -2.0, 2.0) @ rounded(first, -0.4, 0.4))
        return rounded(x, 0.0, 3.0) @ rounded(second, -0.3, 0.3)

    plain = ttf.compile(traced(function, x))
    integer, kernels = dumped(tmp_path, traced(function, x), precision="int8")
    for model in (plain, integer):
        assert snr(model(x), function(x)) > 100
        assert weight_bytes(model) < 0.3 * (first.nbytes + second.nbytes)
    assert integer_products(kernels) == 2
