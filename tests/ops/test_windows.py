"""Windows that are larger than their image. If by less than two strides, TensorFlow's result is empty."""

import pytest
import tensorflow as tf

import tvm_tf_frontend as ttf

from .harness import case, fixed, floats, raw, seed, table

seed(__name__)
TAPS, STRIDES = [1, 5, 2, 1], [1, 3, 3, 1]
VALID = {"strides": STRIDES, "padding": "VALID"}
EXPLICIT = {"strides": STRIDES, "padding": "EXPLICIT", "explicit_paddings": [0, 0, 1, 0, 0, 1, 0, 0]}
VOLUME = {"strides": [*STRIDES, 1], "padding": "VALID"}
FILTER = floats(5, 2, 2, 3)
ops = tf.raw_ops

WINDOWED = {
    "Conv2D": lambda x: ops.Conv2D(input=x, filter=FILTER, **VALID),
    "MaxPool": lambda x: ops.MaxPool(input=x, ksize=TAPS, **EXPLICIT),
    "AvgPool": lambda x: ops.AvgPool(value=x, ksize=TAPS, **VALID),
    "DepthwiseConv2dNative": lambda x: ops.DepthwiseConv2dNative(input=x, filter=FILTER, **EXPLICIT),
    "Conv3D": lambda x: ops.Conv3D(input=x[:, :, :, None], filter=FILTER[:, :, None], **VOLUME),
    "MaxPool3D": lambda x: ops.MaxPool3D(input=x[:, :, :, None], ksize=[*TAPS, 1], **VOLUME),
    "ExtractImagePatches": lambda x: ops.ExtractImagePatches(images=x, ksizes=TAPS, rates=[1] * 4, **VALID),
    "Dilation2D": lambda x: ops.Dilation2D(input=x, filter=FILTER[..., 0], rates=[1, 2, 1, 1], **VALID),
}


def windowed(op, x, **options):
    """TensorFlow's shape function refuses what its kernel takes, so the shape is hidden from it."""
    return case(
        op, lambda x: WINDOWED[op](tf.compat.v1.placeholder_with_default(x, [None] * 4)), fixed(x), **options
    )


CASES = [windowed("Conv2D", floats(1, 1, 5, 2))]

MORE = [
    *(windowed(op, floats(1, 0, 5, 2)) for op in ("Conv2D", "MaxPool", "AvgPool", "DepthwiseConv2dNative")),
    *(windowed(op, floats(2, 1, 5, 2)) for op in ("AvgPool", "Conv3D", "MaxPool3D")),
    windowed("Dilation2D", floats(1, 3, 5, 2), raises=True),
    raw("MaxPoolWithArgmax", input=floats(1, 0, 5, 2), ksize=TAPS, **VALID, raises=True),
]

test_op = table(CASES)
test_more = pytest.mark.slow(table(MORE))


def test_of_an_unknown_size_that_is_an_error_past_one_stride():
    model = ttf.compile(tf.function(WINDOWED["Conv2D"], input_signature=[tf.TensorSpec([1, None, 5, 2])]))
    assert model(floats(1, 2, 5, 2)).shape == (1, 0, 2, 3)
    with pytest.raises(ttf.RunError, match="the window is larger"):
        model(floats(1, 1, 5, 2))
