"""Build a Keras network, compile it, save and reload it, and check and time it beside TensorFlow."""

import os
import statistics
import tempfile
import time
import timeit
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import numpy as np
import tensorflow as tf

import tvm_tf_frontend as ttf


def residual_network():
    layers = keras.layers
    x = image = keras.Input([96, 96, 3], batch_size=1, name="image")
    for width in (32, 64, 128):
        shortcut = x = layers.Conv2D(width, 3, strides=2, padding="same", activation="relu")(x)
        for _ in range(2):
            x = layers.Conv2D(width, 3, padding="same")(x)
            x = layers.ReLU()(layers.BatchNormalization()(x))
        x = x + shortcut
    return keras.Model(image, layers.Dense(10)(layers.GlobalAveragePooling2D()(x)))


def milliseconds(call):
    return 1e3 * statistics.median(timeit.repeat(call, number=1, repeat=50))


keras.utils.set_random_seed(0)
network = residual_network()
image = np.random.default_rng(0).standard_normal((1, 96, 96, 3), np.float32)
print(f"Built a Keras network with {network.count_params():,} weights.")

start = time.perf_counter()
model = ttf.compile(network)
print(f"Compiled it in {time.perf_counter() - start:.1f} s.")

with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "model.so")
    model.save(path)
    model = ttf.load(path)
    print(f"Saved {path.stat().st_size / 1e6:.1f} MB and loaded {model}.")

traced = tf.function(network)
result, expected = model(image), traced(image).numpy()
np.testing.assert_allclose(result, expected, rtol=1e-3, atol=1e-4)
print(f"The answer is TensorFlow's, to within {np.abs(result - expected).max():.1e}.\n")

ours, theirs = milliseconds(lambda: model(image)), milliseconds(lambda: traced(image).numpy())
print(f"TensorFlow       {theirs:7.2f} ms")
print(f"tvm_tf_frontend  {ours:7.2f} ms")
