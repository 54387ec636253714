"""Pixels that only strided 1x1 convolutions read are the only ones computed."""

import numpy as np
import pytest
import tensorflow as tf

from ..quantise.support import dumped, filters, normal, traced


def conv(x, size, columns, stride=1, padding="SAME"):
    return tf.nn.conv2d(x, filters(size, size, x.shape[-1], columns), stride, padding)


def block(x):
    return tf.nn.relu(x + conv(tf.nn.relu(conv(x, 3, 24) + normal(24)), 1, 16))


@pytest.mark.parametrize(("height", "width", "stride"), [(12, 12, 2), (11, 14, 2), (10, 8, 3)])
def test_a_residual_block_before_a_stride(height, width, stride, tmp_path):
    def function(x):
        y = block(x)
        return conv(y, 1, 8, stride), conv(y, 1, 32, stride)

    x = normal(2, height, width, 16)
    model, kernels = dumped(tmp_path, traced(function, x), winograd=False)
    assert f"[2, {height}, {width}, 24]" not in kernels
    assert f"[2, {-(-height // stride)}, {-(-width // stride)}, 24]" in kernels
    for actual, expected in zip(model(x), function(x), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize(
    "between",
    [lambda y: y[:, ::-1], lambda y: y - tf.reduce_mean(y, [1, 2], True), lambda y: y * normal(9, 1, 16)],
    ids=["reversed", "centred", "scaled by row"],
)
def test_through_ops_that_read_other_pixels(between, tmp_path):
    def function(x):
        return conv(between(block(x)), 1, 8, 2)

    x = normal(1, 9, 10, 16)
    np.testing.assert_allclose(dumped(tmp_path, traced(function, x))[0](x), function(x), atol=1e-5)
