import numpy as np
import tensorflow as tf

from .harness import case, floats, ints, raw, seed, table

seed(__name__)


def asserting(x):
    with tf.control_dependencies([tf.raw_ops.Assert(condition=x[0] > 0, data=["not positive", x])]):
        return tf.identity(x)


def after_no_op(x):
    with tf.control_dependencies([tf.no_op()]):
        return tf.identity(x)


def host_const(x):
    constant = tf.constant([1.0, 2.0]).op
    attrs = dict(constant.node_def.attr)
    return x + constant.graph.create_op("HostConst", [], [tf.float32], attrs=attrs).outputs[0]


CASES = [
    *(
        case("Const", lambda v=value: tf.constant(v), label=str(value.dtype))
        for value in (
            np.int64([2**40]),
            np.float64(0.1),
            floats(2, dtype="complex64"),
            floats(2, dtype="bfloat16"),
        )
    ),
    case("HostConst", host_const, floats(2)),
    *(raw(op, input=floats(2, 3)) for op in ("Identity", "Snapshot", "StopGradient", "PreventGradient")),
    raw("DeepCopy", x=floats(0, 3)),
    raw("IdentityN", input=[floats(2), ints(3, 1)]),
    raw("PlaceholderWithDefault", input=floats(2), shape=[None]),
    case("NoOp", after_no_op, floats()),
    raw("EnsureShape", input=floats(2, 3), shape=[None, 3]),
    raw("EnsureShape", input=floats(2, 3), shape=[None, 4], raises=True),
    case("Assert", asserting, np.float32([1, -1])),
    case("Assert", asserting, np.float32([-1, 1]), raises=True),
    raw("CheckNumerics", tensor=floats(3), message="m"),
    raw("CheckNumerics", tensor=np.float32([1, np.nan]), message="m", raises=True),
    raw("CheckNumericsV2", tensor=floats(3, dtype="float16"), message="m"),
    raw("CheckNumericsV2", tensor=np.float32([-np.inf]), message="m", raises=True),
    *(raw("ToBool", input=x) for x in (floats(), np.int32(0), ints(2), ints(0, 2))),
]

test_op = table(CASES)
