"""Ops on quantised tensors. Every result must have TensorFlow's bits, the floats too."""

import itertools
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.ops import control_flow_util_v2

import tvm_tf_frontend as ttf
from tvm_tf_frontend.tf import oracle
from tvm_tf_frontend.tf.ops import op_def
from tvm_tf_frontend.tf.values import as_array

from .harness import Case, floats, ints, raw, run_cases, seed, table

seed(__name__)

DTYPES = ["quint8", "qint8", "quint16", "qint16", "qint32"]
MODES = ["MIN_COMBINED", "MIN_FIRST", "SCALED"]
# The steps of the last three are 1/32, 1/16 and 1/64, so that many of X lie half way between two levels.
RANGES = [(-1.3, 2.1), (0.7, 5.3), (-6.1, -0.2), (0, 0), (0, 255 / 32), (-8, 127 / 16), (-2, 127 / 64)]
CHANNELS = (np.float32([-1, 0, 0.5]), np.float32([0.875, 0, 2]))
X = np.concatenate([np.arange(-288, 288, dtype="float32") / 128, floats(384, low=-9, high=9)])
X = X.reshape(80, 4, 3)
SPECIAL = np.float32([np.nan, *[np.inf, -np.inf, -0.0, 1e30, -1e30] * 5])


def levels(*shape, dtype="quint8", bound=None):
    """Random levels, in the dtype that NumPy has for TensorFlow's. The first two are the extremes."""
    info = np.iinfo(dtype[1:])
    low, high = (-bound, bound) if bound else (info.min, info.max)
    values = ints(*shape, low=low, high=high + 1, dtype=dtype[1:])
    values.flat[:2] = low, high
    return values.view(tf.as_dtype(dtype).as_numpy_dtype)


def around(level):
    """Consecutive levels, which float32 does not tell apart."""
    return np.arange(level - 200, level + 200, dtype="int32").view(tf.qint32.as_numpy_dtype)


def same_bits(ours, tensorflows):
    for got, want in zip(ours, tensorflows, strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        np.testing.assert_array_equal(got, want)


def exactly(op, build, *operands, **options):
    return Case(op, build, operands, check=same_bits, **options)


def quantised(op, tensors, ends, *, constants=False, raises=False, **attributes):
    """A case of an op on tensors, then ends of ranges. With `constants`, only the first tensor is fed."""
    operands = [*tensors, *(np.asarray(end, "float32") for end in ends)]
    fed = 1 if constants else len(operands)
    names = [arg.name for arg in op_def(op).input_arg]

    def build(*placeholders):
        rest = [tf.bitcast(as_array(x), tf.as_dtype(x.dtype)) for x in operands[fed:]]
        return getattr(tf.raw_ops, op)(**dict(zip(names, [*placeholders, *rest], strict=True)), **attributes)

    return exactly(op, build, *operands[:fed], raises=raises)


def both(make, *arguments, **options):
    """With ranges that are fed, and with constant ones: the two are computed by different means."""
    return [make(*arguments, constants=constants, **options) for constants in (False, True)]


def quantize(dtype, mode, ends=RANGES[0], x=X, **options):
    return quantised("QuantizeV2", [x], ends, T=dtype, mode=mode, **options)


def dequantize(T, mode, ends=RANGES[0], shape=X.shape, **options):
    return quantised("Dequantize", [levels(*shape, dtype=T)], ends, mode=mode, **options)


def requantize(ends=(-3e4, 3e4, -1.7, 2.9), bound=300_000, **options):
    x = levels(20, 50, dtype="qint32", bound=bound)
    return quantised("Requantize", [x], ends, **{"out_type": tf.quint8} | options)


def used_range(ends=(-3e4, 3e4), shape=(4, 9), bound=300_000, **options):
    return quantised("RequantizationRange", [levels(*shape, dtype="qint32", bound=bound)], ends, **options)


def relu(op, dtype="quint8", ends=(-3.3, 9.1), **options):
    return quantised(op, [levels(9, 40, dtype=dtype)], ends, out_type=dtype, **options)


def bias_add(dtype="quint8", ends=(-1.3, 2.1, -0.4, 0.3), shape=(3, 20, 7), biases=7, **options):
    tensors = [levels(*shape, dtype=dtype), levels(biases, dtype=dtype)]
    return quantised("QuantizedBiasAdd", tensors, ends, out_type=tf.qint32, **options)


def pool(kind, dtype="quint8", size=(3, 2), step=(2, 1), padding="SAME", **options):
    geometry = {"ksize": [1, *size, 1], "strides": [1, *step, 1], "padding": padding}
    return quantised(
        f"Quantized{kind}Pool", [levels(2, 7, 6, 4, dtype=dtype)], RANGES[0], **geometry | options
    )


def matmul(a=(5, 19), b=(19, 7), ends=(-1.3, 2.1, -0.4, 0.3), **options):
    return quantised("QuantizedMatMul", [levels(*a), levels(*b)], ends, **options)


def conv(
    image=(2, 7, 8, 3), taps=(3, 3, 3, 5), ends=(-1.3, 2.1, -0.4, 0.3), step=1, padding="SAME", **options
):
    options = {"strides": [1, step, step, 1], "padding": padding} | options
    return quantised("QuantizedConv2D", [levels(*image), levels(*taps)], ends, **options)


def gradient(low, high, x=X, **options):
    ends = {"input_min": np.asarray(low, x.dtype), "input_max": np.asarray(high, x.dtype)}
    given = floats(*x.shape, dtype=x.dtype.name)
    return raw("QuantizeAndDequantizeV4Grad", gradients=given, input=x, **ends, check=same_bits, **options)


WEIGHTS = [floats(3, 3, 3, 8), floats(8), floats(4 * 4 * 8, 10)]


def network(x, calibrated):
    """As TF1's graph transforms wrote one. Its ranges are measured on each call, or else `calibrated`."""
    ops = tf.raw_ops

    def to_bytes(x, *ends):
        low, high = ends or (tf.reduce_min(x), tf.reduce_max(x))
        return ops.QuantizeV2(input=x, min_range=low, max_range=high, T=tf.quint8, mode="MIN_FIRST")

    def narrowed(x, low, high):
        ends = {"input": x, "input_min": low, "input_max": high}
        low, high = (-14.0, 15.5) if calibrated else ops.RequantizationRange(**ends)
        return ops.Requantize(**ends, requested_output_min=low, requested_output_max=high, out_type=tf.quint8)

    filters, bias, dense = (to_bytes(tf.constant(w)) for w in WEIGHTS)
    x, low, high = to_bytes(x, *[-2.0, 2.0] * calibrated)
    ends = {"min_input": low, "max_input": high, "min_filter": filters[1], "max_filter": filters[2]}
    x, low, high = narrowed(
        *ops.QuantizedConv2D(input=x, filter=filters[0], **ends, strides=[1] * 4, padding="SAME")
    )
    ends = {"min_input": low, "max_input": high, "min_bias": bias[1], "max_bias": bias[2]}
    x, low, high = narrowed(*ops.QuantizedBiasAdd(input=x, bias=bias[0], **ends, out_type=tf.qint32))
    x, low, high = ops.QuantizedRelu(features=x, min_features=low, max_features=high)
    window = {"ksize": [1, 2, 2, 1], "strides": [1, 2, 2, 1], "padding": "VALID"}
    x, low, high = ops.QuantizedMaxPool(input=x, min_input=low, max_input=high, **window)
    ends = {"min_a": low, "max_a": high, "min_b": dense[1], "max_b": dense[2]}
    x, low, high = ops.QuantizedMatMul(a=tf.reshape(x, [-1, 128]), b=dense[0], **ends)
    return x, ops.Dequantize(input=x, min_range=low, max_range=high, mode="MIN_FIRST")


def moved(x):
    rows = tf.concat([tf.reshape(x, [-1, 4]), tf.constant(np.int8([[1, -2, 3, -128]]), tf.qint8)], 0)
    return tf.gather(rows, [6, 0])[:, 1:], tf.stack([x, x]), tf.raw_ops.Equal(x=rows[0], y=rows[1])


def converted(x):
    wide = tf.raw_ops.Cast(x=x, DstT=tf.qint32)
    return wide, tf.cast(x, tf.float32), tf.bitcast(x, tf.qint16), tf.bitcast(wide, tf.quint8)


def carried(x, count):
    def halved(x):
        return tf.quantization.quantize(tf.quantization.dequantize(x, 0.0, 1.0), 0.0, 2.0, tf.quint8)[0]

    def step(i, x):
        return i + 1, tf.cond(tf.equal(i % 2, 0), lambda: halved(x), lambda: x[::-1])

    # TensorFlow's NextIteration takes no quantised dtype, so the loop must stay a While.
    with mock.patch.object(control_flow_util_v2, "_DISABLE_LOWER_USING_SWITCH_MERGE", True):
        return tf.while_loop(lambda i, _: i < count, step, (0, x))[1]


def listed(x):
    rows = tf.raw_ops.TensorListFromTensor(tensor=x, element_shape=[-1])
    return tf.raw_ops.TensorListGetItem(input_handle=rows, index=1, element_shape=[-1], element_dtype=x.dtype)


CASES = [
    *both(quantize, "quint8", "MIN_FIRST"),
    quantize("qint8", "MIN_COMBINED"),
    quantize("qint8", "SCALED", CHANNELS, axis=2, narrow_range=True, round_mode="HALF_TO_EVEN"),
    quantize("quint8", "MIN_COMBINED", (1, 0), raises=True),
    *(dequantize("qint8", mode) for mode in MODES),
    dequantize("quint8", "MIN_COMBINED", constants=True),
    gradient(-1, 1.5),
    requantize(),
    used_range(),
    relu("QuantizedRelu"),
    relu("QuantizedRelu6", "qint32"),
    bias_add(),
    pool("Max"),
    pool("Avg"),
    *both(matmul),
    *both(conv),
    exactly("QuantizedConv2D", lambda x: network(x, False), floats(2, 8, 8, 3), label="network"),
    exactly("QuantizedConv2D", lambda x: network(x, True), floats(2, 8, 8, 3), label="calibrated network"),
    exactly("Reshape", moved, levels(2, 3, 4, dtype="qint8"), label="quantised"),
    exactly("Bitcast", converted, levels(3, 2), label="quantised"),
    exactly("QuantizeV2", carried, levels(9), np.int32(3), label="loop and branch"),
]

SWEEP = [
    exactly("TensorListGetItem", listed, levels(3, 4, dtype="quint16"), label="quantised"),
    *(
        case
        for index, (dtype, mode) in enumerate(itertools.product(DTYPES, MODES))
        for make in (quantize, dequantize)
        for ends in (RANGES[0], RANGES[1 + index % 6])
        for case in both(make, dtype, mode, ends)
    ),
    *(quantize(dtype, mode, x=SPECIAL[1:]) for dtype, mode in itertools.product(DTYPES, MODES)),
    *(quantize("quint8", mode, x=SPECIAL) for mode in MODES),
    *(quantize("quint8", mode, RANGES[4]) for mode in MODES),
    *(quantize("qint8", mode, RANGES[5]) for mode in MODES),
    quantize("qint8", "SCALED", RANGES[6], round_mode="HALF_TO_EVEN"),
    *(make(T, "SCALED", (-3, 1), narrow_range=True) for make in (quantize, dequantize) for T in DTYPES),
    *(case for mode in MODES for case in both(quantize, "quint8", mode, (0, 0), ensure_minimum_range=0.0)),
    quantize("quint8", "MIN_COMBINED", (0, 0.1), ensure_minimum_range=0.7),
    *both(quantize, "quint16", "MIN_COMBINED", CHANNELS, axis=2),
    quantize("qint8", "SCALED", CHANNELS, x=floats(3, 5), axis=0),
    quantize("quint8", "SCALED", x=np.float32(0.4)),
    quantize("quint8", "MIN_FIRST", x=floats(0, 2)),
    quantize("quint8", "MIN_FIRST", CHANNELS, axis=2, raises=True),
    quantize("quint8", "SCALED", CHANNELS, axis=1, raises=True),
    quantize("quint8", "SCALED", CHANNELS[::-1], axis=2, raises=True),
    quantize("quint8", "MIN_FIRST", round_mode="HALF_TO_EVEN", raises=True),
    *both(dequantize, "qint8", "SCALED", CHANNELS, axis=2),
    dequantize("qint16", "MIN_COMBINED", CHANNELS, (3, 9), axis=0),
    dequantize("quint8", "MIN_FIRST", ([-1.5], [2]), (9, 1), axis=1),
    dequantize("quint8", "MIN_COMBINED", dtype=tf.bfloat16),
    dequantize("quint8", "SCALED", dtype=tf.bfloat16, raises=True),
    dequantize("quint8", "MIN_FIRST", CHANNELS, axis=2, raises=True),
    gradient(*CHANNELS, axis=2),
    gradient(-1, 1, SPECIAL.astype("float64")),
    gradient(*CHANNELS, axis=1, raises=True),
    *(
        case
        for ends in [(-3e4, 3e4, 0, 3.7), (-1, 7, -0.5, 6.5), (-5, 5, 0, 0), (0, 0, -1, 1), (-9, 9, -7, -1)]
        for case in both(requantize, ends, None if ends[0] > -10 else 300_000)
    ),
    requantize((-1, 1, 0.5, 1), raises=True),
    requantize((-1, 1, -1, -2), raises=True),
    *(case for ends in RANGES[:4] for case in both(used_range, ends, bound=None)),
    used_range(shape=(0, 3)),
    quantised("RequantizationRange", [around(-(2**31) + 1000)], (0, 1)),
    quantised("Requantize", [around(100 * 2**32 // 255)], (-1, 1, -1, 1), out_type=tf.quint8),
    dequantize("qint32", "SCALED", CHANNELS, axis=2),
    *(
        case
        for op, dtype, ends in itertools.product(
            ["QuantizedRelu", "QuantizedRelu6"], ["quint8", "qint32"], [(-3.3, 9.1), *RANGES[1:4]]
        )
        for case in both(relu, op, dtype, ends)
    ),
    *both(bias_add, "qint8"),
    *both(bias_add, ends=(0, 6, -70.3, 11), shape=(40, 7)),
    *both(bias_add, ends=(0, 0, 0, 0)),
    bias_add(biases=6, raises=True),
    *(pool(kind, "qint8") for kind in ("Max", "Avg")),
    *(pool(kind, size=(2, 3), step=(2, 3), padding="VALID") for kind in ("Max", "Avg")),
    pool("Max", ksize=[1, 1, 1, 2], strides=[1, 1, 1, 2]),
    *both(matmul, (19, 5), (7, 19), transpose_a=True, transpose_b=True),
    *both(matmul, (1, 300), (300, 33), (0, 6, -128, 127)),
    *both(matmul, ends=(0.5, 2, -3, -1)),
    matmul((0, 19)),
    matmul(b=(18, 7), raises=True),
    matmul(ends=(1, 1, 0, 1), raises=True),
    matmul(ends=(0, 1, 1, 0), raises=True),
    *both(conv, step=2),
    *both(conv, step=2, padding="VALID"),
    *both(conv, taps=(1, 1, 3, 4), ends=(0, 6, -128, 127)),
    *both(conv, ends=(0.5, 2, 1, 3)),
    *both(conv, ends=(-3, -1, -3, -1)),
    conv(taps=(2, 4, 3, 2), ends=(1, 1, 0, 0)),
    *both(conv, (1, 9, 12, 3), (1, 2, 3, 4), step=3),
    *both(conv, (1, 11, 13, 3), (2, 3, 3, 4), step=6, padding="VALID"),
    conv(taps=(3, 3, 2, 5), raises=True),
    conv(strides=[1, 1, 2, 1], raises=True),
    conv(dilations=[1, 2, 2, 1], raises=True),
]

test_op = table(CASES)
test_sweep = pytest.mark.slow(table(SWEEP))


def check_compiled(build, array, **options):
    """Compare a graph of one input with TensorFlow, and return its model."""
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(array.dtype, [None, *array.shape[1:]], "x")
        outputs = [tf.identity(y).name for y in build(x)]
    feeds = {"x:0": as_array(array)}
    with tf.compat.v1.Session(graph=graph, config=oracle.config()) as session:
        expected = session.run(outputs, feeds)
    model = ttf.compile(graph.as_graph_def(), inputs=["x"], outputs=outputs, **options)
    results = model.run(feeds)
    same_bits([results[name] for name in outputs], expected)
    return model


def hosted(model):
    return [[node["op"] for node in cluster if node["op"] != "Identity"] for cluster in model.clusters]


def test_a_cluster_takes_and_gives_quantised_tensors():
    def build(x):
        large = tf.constant(as_array(levels(2000)), tf.quint8)  # passed to the cluster, not copied into it
        ends = {"min_x": -1.0, "max_x": 2.0, "min_y": 0.0, "max_y": 3.0}
        y, low, high = tf.raw_ops.QuantizedMul(x=x[::-1], y=large, **ends)
        return y, tf.quantization.dequantize(y, low, high)

    model = check_compiled(build, levels(3, 2000), fallback=True)
    assert hosted(model) == [["QuantizedMul"]]
    assert [spec.dtype for spec in (*model.inputs, *model.outputs)] == ["uint8", "int32", "float32"]


def test_quantised_ops_can_be_sent_to_tensorflow_one_by_one():
    host_ops = ["Requantize", "QuantizedMatMul"]
    model = check_compiled(lambda x: network(x, True), floats(2, 8, 8, 3), host_ops=host_ops)
    assert hosted(model) == [["Requantize"], ["Requantize"], ["QuantizedMatMul"]]


def test_a_loop_carries_a_quantised_tensor_through_a_cluster():
    model = check_compiled(lambda x: [carried(x, tf.size(x))], levels(5), host_ops=["QuantizeV2"])
    assert hosted(model) == [["QuantizeV2"]]


def test_a_variable_holds_a_quantised_tensor():
    first, second = (as_array(levels(5, dtype="qint8")) for _ in range(2))
    last = tf.Variable(tf.constant(first, tf.qint8), trainable=False)

    @tf.function(input_signature=[tf.TensorSpec([5], tf.qint8)])
    def exchange(x):
        before = last.read_value()
        last.assign(x)
        return before

    model = ttf.compile(exchange)
    same_bits([model(second), model(first)], [first, second])


def test_one_channel_has_a_scalar_range():
    case = quantize("qint8", "SCALED", ([-1.5], [2]), floats(9, 1), axis=1)
    ((ours, tensorflows),) = run_cases([case], "llvm", unknown=False)
    same_bits(ours, tensorflows)


@pytest.mark.parametrize(
    "case",
    [
        requantize(out_type=tf.qint8),
        quantised(
            "QuantizedConv2D",
            [levels(1, 4, 4, 2), levels(1, 1, 2, 2, dtype="qint8")],
            (0, 1, -1, 1),
            strides=[1] * 4,
            padding="SAME",
        ),
        bias_add("qint32"),
    ],
    ids=lambda case: case.op,
)
def test_dtypes_that_tensorflow_has_no_kernel_for_are_refused(case):
    function = tf.function(case.build, input_signature=[tf.TensorSpec(x.shape, x.dtype) for x in case.arrays])
    with pytest.raises(ttf.UnsupportedError, match=rf"\({case.op}\): its dtypes are \(q"):
        ttf.from_tensorflow(function)


def test_products_are_of_unsigned_and_signed_bytes():
    """This is the form that runs on integer dot products."""
    function = tf.function(lambda x: network(x, False), input_signature=[tf.TensorSpec([2, 8, 8, 3])])
    module, _ = ttf.from_tensorflow(function)
    values = {each.var: each.value for block in module["main"].body.blocks for each in block.bindings}
    names = {value: getattr(getattr(value, "op", None), "name", "") for value in values.values()}
    products = [value for value, name in names.items() if name in ("relax.nn.conv2d", "relax.matmul")]
    assert len(products) == 2
    for left, right in (product.args for product in products):
        kernel, (source,) = values[left].args
        assert (kernel.name_hint[:7], str(source.ty.dtype)) == ("tf_cast", "uint8")
        assert (right.value.numpy().min(), right.value.numpy().max()) == (-128, 127)
