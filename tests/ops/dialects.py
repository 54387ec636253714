"""Building one Python function in both of TensorFlow's control-flow dialects."""

from contextlib import contextmanager

import tensorflow as tf

from .harness import case

TF1_OPS = {"StatelessWhile": "Enter", "While": "Enter", "StatelessIf": "Switch", "If": "Switch"}


@contextmanager
def tf1_control_flow():
    tf.compat.v1.disable_control_flow_v2()
    try:
        yield
    finally:
        tf.compat.v1.enable_control_flow_v2()


def in_tf1(build):
    return tf1_control_flow()(build)


def both(op, build, *operands, label="", tf1_op=None, **options):
    label = label or build.__name__
    return [
        case(op, build, *operands, label=label, **options),
        case(tf1_op or TF1_OPS[op], in_tf1(build), *operands, label=label, **options),
    ]
