"""Saves the files of a release. Run it with that release on the path: `python make.py RELEASE`."""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

import tvm_tf_frontend as ttf

# Large enough to lie after the code, and regular enough for git to compress.
WEIGHTS = (np.arange(64 * 512).reshape(64, 512) % 7 - 3).astype("float32")


def plain():
    def function(x):
        return tf.nn.relu(x @ WEIGHTS + 1)

    return tf.function(function, input_signature=[tf.TensorSpec([None, 64])], autograph=False)


def loop_with_state():
    total = tf.Variable([1.0, 2.0, 3.0])

    def function(steps):
        def step(i, x, history):
            return i + 1, 2 * x, history.write(i, x)

        start = 0, total.read_value(), tf.TensorArray(tf.float32, steps, element_shape=[3])
        _, last, history = tf.while_loop(lambda i, *_: i < steps, step, start)
        total.assign(last)
        return history.stack()

    return tf.function(function, input_signature=[tf.TensorSpec([], tf.int32)], autograph=False)


if __name__ == "__main__":
    for model in (plain, loop_with_state):
        path = Path(__file__).with_name(f"{sys.argv[1]}-{model.__name__}.model")
        ttf.compile(model(), target="x86-64-v2").save(path)
