"""Odd windows. If one is larger than its image by less than two strides, TensorFlow's result is empty."""

import pytest
import tensorflow as tf

import tvm_tf_frontend as ttf

from .harness import case, fixed, floats, raw, seed, table

seed(__name__)
pytestmark = pytest.mark.filterwarnings("ignore::tvm_tf_frontend.GraphWarning")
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


def far_apart(op, shape=(1, 8, 4, 13, 2)):
    """Windows in three dimensions that are much shorter than their strides."""
    taps, steps = [1, 2, 1], {"strides": [1, 4, 4, 7, 1], "padding": "SAME", "label": f"far-apart-{shape[1]}"}
    if op.startswith("Conv"):
        return raw(op, input=floats(*shape), filter=floats(*taps, 2, 3).tolist(), **steps)
    return raw(op, input=floats(*shape), **{"ksize" if "Pool" in op else "ksizes": [1, *taps, 1]}, **steps)


CASES = [
    windowed("Conv2D", floats(1, 1, 5, 2)),
    *map(far_apart, ("Conv3D", "MaxPool3D", "AvgPool3D", "ExtractVolumePatches")),
]

MORE = [
    *(windowed(op, floats(1, 0, 5, 2)) for op in ("Conv2D", "MaxPool", "AvgPool", "DepthwiseConv2dNative")),
    *(windowed(op, floats(2, 1, 5, 2)) for op in ("AvgPool", "Conv3D", "MaxPool3D")),
    windowed("Dilation2D", floats(1, 3, 5, 2), raises=True),
    raw("MaxPoolWithArgmax", input=floats(1, 0, 5, 2), ksize=TAPS, **VALID, raises=True),
    far_apart("Conv"),
    *(far_apart(op, (1, depth, 1, 9, 2)) for op in ("Conv3D", "AvgPool3D") for depth in (0, 3)),
]

test_op = table(CASES)
test_more = pytest.mark.slow(table(MORE))


def test_of_an_unknown_size_that_is_an_error_past_one_stride():
    model = ttf.compile(tf.function(WINDOWED["Conv2D"], input_signature=[tf.TensorSpec([1, None, 5, 2])]))
    assert model(floats(1, 2, 5, 2)).shape == (1, 0, 2, 3)
    with pytest.raises(ttf.RunError, match="the window is larger"):
        model(floats(1, 1, 5, 2))


def test_a_depthwise_gradient_refuses_the_dilations_that_tensorflow_ignores():
    def gradient(y, dilations):
        return ops.DepthwiseConv2dNativeBackpropInput(
            input_sizes=[1, 6, 6, 2],
            filter=FILTER,
            out_backprop=y,
            strides=[1] * 4,
            padding="SAME",
            dilations=dilations,
        )

    y, dilations = floats(1, 6, 6, 6), [1, 2, 2, 1]
    assert (gradient(y, dilations) == gradient(y, [1] * 4)).numpy().all()
    with pytest.raises(ttf.UnsupportedError, match="dilations"):
        ttf.compile(tf.function(lambda y: gradient(y, dilations), input_signature=[tf.TensorSpec(y.shape)]))


@pytest.mark.parametrize("depth, warnings", [(8, 1), (5, 0)])
def test_a_warning_names_the_node_whose_windows_move(depth, warnings, recwarn):
    def pool(x):
        return tf.nn.max_pool3d(x, 1, [4, 1, 1], "SAME", name="sparse")

    ttf.from_tensorflow(tf.function(pool, input_signature=[tf.TensorSpec([1, depth, 2, 2, 1])]))
    messages = [str(x.message) for x in recwarn if x.category is ttf.GraphWarning]
    assert ["'sparse'" in message for message in messages] == [True] * warnings
