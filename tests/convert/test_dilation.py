"""SpaceToBatch, a convolution and BatchToSpace become one dilated convolution, where they are one."""

import numpy as np
import pytest
import tensorflow as tf

import tvm_tf_frontend as ttf

from ..ops.harness import assert_same, floats

W = np.linspace(-1, 1, 3 * 3 * 4 * 5, dtype="f").reshape(3, 3, 4, 5)
IMAGE, NONE = (2, 11, 14, 4), [[0, 0], [0, 0]]


def between(op, paddings=((1, 0), (2, 2)), crops=NONE, back=(2, 3)):
    return lambda x: tf.batch_to_space(op(tf.space_to_batch(x, [2, 3], paddings)), back, crops)


def conv(strides=1, padding="VALID"):
    return lambda x: tf.nn.conv2d(x, W, strides, padding)


DILATED = {
    "2-D": (lambda x: tf.nn.convolution(x, W, padding="SAME", dilations=[2, 3]), IMAGE),
    "valid": (lambda x: tf.nn.atrous_conv2d(x, W, 4, "VALID"), IMAGE),
    "1-D": (lambda x: tf.nn.convolution(x, W[0], padding="SAME", dilations=4), (2, 13, 4)),
    "3-D": (lambda x: tf.nn.convolution(x, W[None], padding="SAME", dilations=[1, 2, 2]), (1, *IMAGE)),
    "depthwise": (lambda x: tf.nn.depthwise_conv2d(x, W, [1] * 4, "SAME", dilations=[3, 3]), IMAGE),
}
OTHERS = {
    "padded phases": between(conv(padding="SAME")),
    "strided": between(conv(strides=2)),
    "other blocks": between(conv(), back=(3, 2)),
    "more cropped than padded": between(conv(), crops=[[2, 1], [0, 0]]),
    "sliced between": between(lambda x: conv()(x)[:, 1:]),
}


def compiled_and_checked(function, shape, is_known):
    declared = shape if is_known else [None] * (len(shape) - 1) + [shape[-1]]
    traced = tf.function(function, input_signature=[tf.TensorSpec(declared, name="x")], autograph=False)
    assert "SpaceToBatchND" in {op.type for op in traced.get_concrete_function().graph.get_operations()}
    model, x = ttf.compile(traced), floats(*shape)
    assert_same([model(x)], [traced(x).numpy()])
    return [node for kernel in model.profile({"x": x}, repeat=1) for node in kernel.nodes]


@pytest.mark.parametrize("is_known", [True, False])
@pytest.mark.parametrize("name", DILATED)
def test_no_phases_are_computed(name, is_known):
    nodes = compiled_and_checked(*DILATED[name], is_known)
    assert not any("SpaceToBatch" in node for node in nodes), nodes


@pytest.mark.parametrize("name", OTHERS)
def test_what_is_no_dilated_convolution(name):
    assert any("SpaceToBatch" in node for node in compiled_and_checked(OTHERS[name], IMAGE, True))
