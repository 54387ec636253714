"""One model from each family in keras.applications converts, and matches TensorFlow."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tvm_tf_frontend as ttf

# The smallest of each family, and the side of an image that it takes.
MODELS = {
    "ConvNeXtTiny": 32,
    "DenseNet121": 32,
    "EfficientNetB0": 35,
    "EfficientNetV2B0": 32,
    "InceptionResNetV2": 75,
    "InceptionV3": 75,
    "MobileNet": 32,
    "MobileNetV2": 35,
    "MobileNetV3Small": 32,
    "NASNetMobile": 32,
    "ResNet50": 32,
    "ResNet50V2": 35,
    "VGG16": 32,
    "Xception": 71,
}


def make_informative(model, images, rng):
    """As initialised, most of these models let the signal die out, and any answer near zero would pass."""
    for weight in model.weights:
        if weight.name in ("gamma", "beta", "bias") or "layer_scale" in weight.path:
            centre = 0 if weight.name in ("beta", "bias") else 1
            weight.assign(rng.normal(centre, 0.1, weight.shape).astype("float32"))
    norms = [layer for layer in model.layers if isinstance(layer, keras.layers.BatchNormalization)]
    for norm in norms:
        norm.momentum = 0.0
    model(images, training=True)  # each norm takes the statistics of what reaches it
    for norm in norms:
        # A channel that barely varies over so few images would magnify rounding errors.
        variance = norm.moving_variance.numpy()
        norm.moving_variance.assign(variance + variance.mean() / 8)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_application(name):
    keras.backend.clear_session()
    keras.utils.set_random_seed(0)
    rng, shape = np.random.default_rng(0), (MODELS[name], MODELS[name], 3)
    model = getattr(keras.applications, name)(
        weights=None, input_shape=shape, classes=10, classifier_activation=None
    )
    images = rng.uniform(0, 255, (8, *shape)).astype("float32")
    make_informative(model, images, rng)
    with tf.device("CPU"):
        expected = model(images[:2], training=False).numpy()
    tolerance = 1e-4 * np.abs(expected).max()
    assert np.abs(expected[0] - expected[1]).max() > 30 * tolerance, "the output hardly depends on the input"

    np.testing.assert_allclose(ttf.compile(model)(images[:2]), expected, rtol=0, atol=tolerance)
