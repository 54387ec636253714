"""No heavy op, as TensorFlow emits it, is left to a plain nest of loops."""

import numpy as np
import pytest
import tensorflow as tf

import tvm_tf_frontend as ttf

from .support import kinds

PRODUCTS = {"gemm", "depthwise", "winograd", "chain"}


def gradients(function):
    def both(x, w):
        with tf.GradientTape() as tape:
            tape.watch([x, w])
            loss = tf.square(function(x, w))
        return tape.gradient(loss, [x, w])

    return both


def conv(**options):
    return lambda x, w: tf.nn.convolution(x, w, padding="SAME", **options)


def depthwise(**options):
    return lambda x, w: tf.nn.depthwise_conv2d(x, w, [1, 1, 1, 1], "SAME", **options)


def transposed(x, w):
    return tf.nn.conv2d_transpose(x, w, [tf.shape(x)[0], 24, 24, 5], 2)


IMAGE = (2, 12, 12, 6)
# Name -> the function, its operands' shapes, and how many products it takes at least.
CASES = {
    "matmul": (tf.matmul, [(9, 20), (20, 30)], 1),
    "batched": (lambda a, b: tf.matmul(a, b, adjoint_b=True), [(2, 1, 9, 20), (3, 30, 20)], 1),
    "einsum": (lambda a, b: tf.einsum("abcd,cde->abe", a, b), [(2, 9, 4, 8), (4, 8, 30)], 1),
    "conv1d": (conv(), [(2, 50, 3), (9, 3, 1)], 1),
    "strided": (conv(strides=2), [IMAGE, (3, 3, 6, 7)], 1),
    "dilated": (conv(dilations=2), [IMAGE, (3, 3, 6, 7)], 1),
    "grouped": (conv(), [IMAGE, (3, 3, 2, 9)], 1),
    "channels first": (conv(data_format="NCHW"), [(2, 6, 12, 12), (3, 3, 6, 7)], 1),
    "conv3d": (conv(), [(2, 5, 5, 5, 3), (2, 3, 3, 3, 7)], 1),
    "depthwise": (depthwise(), [IMAGE, (3, 3, 6, 2)], 1),
    "dilated depthwise": (depthwise(dilations=[2, 2]), [IMAGE, (3, 3, 6, 1)], 1),
    "transposed": (transposed, [IMAGE, (4, 4, 5, 6)], 1),
    "matmul gradients": (gradients(tf.matmul), [(9, 20), (20, 30)], 3),
    "conv gradients": (gradients(conv(strides=2)), [IMAGE, (3, 3, 6, 7)], 3),
    "conv3d gradients": (gradients(conv()), [(2, 5, 5, 5, 3), (2, 3, 3, 3, 7)], 3),
    "depthwise gradients": (gradients(depthwise()), [IMAGE, (3, 3, 6, 1)], 2),
    "pooling": (lambda x: tf.nn.max_pool(x, 3, 2, "SAME") + tf.nn.avg_pool(x, 3, 2, "SAME"), [IMAGE], 0),
    "reductions": (lambda x: tf.nn.softmax(x - tf.reduce_max(x, 1, True)) * tf.reduce_mean(x), [IMAGE], 0),
}


@pytest.mark.parametrize(("dtype", "batch_is_known"), [("float32", False), ("float64", True)])
@pytest.mark.parametrize("name", CASES)
def test_every_kernel_is_generated(name, dtype, batch_is_known):
    function, (first, *others), products = CASES[name]
    shapes = [first if batch_is_known else (None, *first[1:]), *others]
    signature = [tf.TensorSpec(shape, dtype) for shape in shapes]
    mod, _ = ttf.from_tensorflow(tf.function(function, input_signature=signature, autograph=False))
    found = kinds(ttf.build(mod))
    assert set(found) <= {*PRODUCTS, "map"}
    assert np.isin(found, [*PRODUCTS]).sum() >= products


def test_an_unpadded_convolution_of_unknown_size_keeps_its_epilogue():
    weights, x = (
        np.full((3, 3, 6, 8), 0.5, "float32"),
        np.arange(-90, 90, dtype="float32").reshape(1, 6, 5, 6),
    )

    @tf.function(input_signature=[tf.TensorSpec([None, None, None, 6], name="x")], autograph=False)
    def layer(x):
        return tf.nn.relu(tf.nn.conv2d(x, weights, 2, "VALID") + 1)

    model = ttf.compile(layer)
    np.testing.assert_array_equal(model(x), layer(x))
    (kernel,) = (kernel for kernel in model.profile({"x": x}, repeat=1) if kernel.nodes)
    assert {"Conv2D", "Relu"} <= set(kernel.nodes)
