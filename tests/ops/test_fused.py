"""An op of Grappler's is compared with the plain ops that it stands for."""

import pytest
import tensorflow as tf
from tensorflow.python.framework import op_def_library

from tvm_tf_frontend.tf import ops

from .harness import case, floats, raw, seed, table

seed(__name__)

WINDOW = {"strides": [1, 2, 2, 1], "padding": "SAME"}
PLAIN = {
    "Relu": tf.nn.relu,
    "Relu6": tf.nn.relu6,
    "Elu": tf.nn.elu,
    "LeakyRelu": lambda x: tf.nn.leaky_relu(x, 0.3),
    "Tanh": tf.tanh,
    "Sigmoid": tf.sigmoid,
    "Softplus": tf.nn.softplus,
    "GeluExact": tf.nn.gelu,
    "GeluApproximate": lambda x: tf.nn.gelu(x, approximate=True),
    "_FusedHardSwish": lambda x: x * tf.nn.relu6(x + 3) / 6,
    "_MklSwish": tf.nn.silu,
}


def apply_op(op, **arguments):
    """These ops are not in tf.raw_ops."""
    defaults = dict.fromkeys(set(ops.attr_defaults(op)) - ops.derived_attrs(op))
    return op_def_library.apply_op(op, **defaults | arguments)


def unfused(y, steps, arguments):
    arguments = list(arguments)
    for step in steps:
        if step == "FusedBatchNorm":
            scale, offset, mean, variance = arguments
            y = tf.nn.batch_normalization(y, mean, variance, offset, scale, 0.01)
        else:
            y = y + arguments.pop(0) if step in ("BiasAdd", "Add") else PLAIN[step](y)
    return y


def attributes(steps):
    return {"fused_ops": steps, "epsilon": 0.01, "leakyrelu_alpha": 0.3}


def conv(op, steps, *arguments):
    plain, extra = (
        (tf.nn.conv2d, {"host_args": [], "num_args": len(arguments)})
        if op == "_FusedConv2D"
        else (tf.nn.depthwise_conv2d, {})
    )
    filters = floats(3, 3, 2, 4 if op == "_FusedConv2D" else 2)
    return case(
        op,
        lambda x, *args: apply_op(
            op, input=x, filter=filters, args=list(args), **extra, **WINDOW, **attributes(steps)
        ),
        *(floats(1, 5, 4, 2), *arguments),
        reference=lambda x, *args: unfused(plain(x, filters, **WINDOW), steps, args),
    )


def matmul(steps):
    return case(
        "_FusedMatMul",
        lambda x, w, bias: apply_op(
            "_FusedMatMul", a=x, b=w, args=[bias], transpose_b=True, **attributes(steps)
        ),
        *(floats(3, 5), floats(4, 5), floats(4)),
        reference=lambda x, w, bias: unfused(tf.matmul(x, w, transpose_b=True), steps, [bias]),
        label=steps[-1],
    )


def batch_norm(x, scale, offset, mean, variance, side):
    operands = {
        "x": x,
        "scale": scale,
        "offset": offset,
        "mean": mean,
        "variance": variance,
        "side_input": [side],
    }
    return apply_op("_FusedBatchNormEx", **operands, epsilon=0.01, activation_mode="Relu", is_training=False)[
        0
    ]


MIRRORED = {"paddings": [[0, 0], [1, 2], [2, 0], [0, 0]], "filter": floats(3, 3, 2, 4).tolist(), **WINDOW}

CASES = [
    conv("_FusedConv2D", ["BiasAdd", "Add", "Relu"], floats(4), floats(1, 3, 2, 4)),
    case(
        "_FusedBatchNormEx",
        batch_norm,
        *(floats(2, 3, 2, 4), floats(4), floats(4), floats(4), floats(4, low=0.1), floats(2, 3, 2, 4)),
        reference=lambda x, *args: tf.nn.relu(unfused(x, ["FusedBatchNorm"], args[:4]) + args[4]),
    ),
]

SWEEP = [
    raw("FusedPadConv2D", input=floats(1, 5, 4, 2), mode="REFLECT", **MIRRORED),
    raw("FusedResizeAndPadConv2D", input=floats(1, 5, 4, 2), size=[7, 6], mode="SYMMETRIC", **MIRRORED),
    conv("_FusedConv2D", ["FusedBatchNorm", "Relu6"], floats(4), floats(4), floats(4), floats(4, low=0.1)),
    conv("_FusedDepthwiseConv2dNative", ["BiasAdd", "LeakyRelu"], floats(4)),
    *(
        matmul(["BiasAdd", activation])
        for activation in PLAIN
        if activation not in ("Relu", "Relu6", "LeakyRelu")
    ),
]

test_op = table(CASES)
test_sweep = pytest.mark.slow(table(SWEEP))
