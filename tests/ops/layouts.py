"""Cases with channels first, which TensorFlow's CPU kernels mostly refuse."""

import numpy as np
import tensorflow as tf

from .harness import case

PER_AXIS = ("ksize", "strides", "dilations", "input_sizes", "orig_input_shape")


def channels_first(op, images, **arguments):
    """`images` and `arguments` are given with channels last, as TensorFlow is to run them."""
    rank = next(iter(images.values())).ndim
    order = [0, rank - 1, *range(1, rank - 1)]
    moved = {name: [arguments[name][axis] for axis in order] for name in PER_AXIS if name in arguments}
    if "explicit_paddings" in arguments:
        moved["explicit_paddings"] = (
            np.reshape(arguments["explicit_paddings"], (-1, 2))[order].ravel().tolist()
        )

    def build(*fed):
        operands = {name: tf.transpose(x, order) for name, x in zip(images, fed, strict=True)}
        return getattr(tf.raw_ops, op)(**operands, **arguments | moved, data_format="NC" + "DHW"[5 - rank :])

    def reference(*fed):
        return tf.transpose(
            getattr(tf.raw_ops, op)(**dict(zip(images, fed, strict=True)), **arguments), order
        )

    return case(op, build, *images.values(), reference=reference, label="channels-first")
