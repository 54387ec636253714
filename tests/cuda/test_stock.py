"""Converted modules through plain `tvm.compile` for CUDA, with no pass or option of ours."""

import numpy as np
import pytest
import tensorflow as tf
import tvm
from tvm import relax, te

import tvm_tf_frontend as ttf
from tvm_tf_frontend import dialect

from ..ops import harness
from ..ops.harness import bools, case, floats, ints, strings
from .emulator import stock

pytestmark = pytest.mark.usefixtures("device")
harness.seed("stock")


def recurrence(x, weights):
    """A loop with an invariant and a list, under a scope that C would not take as a name."""

    def step(i, state, states):
        state = tf.tanh(x[i] + state * weights)
        return i + 1, state, states.write(i, state)

    with tf.name_scope("1st-layer.rnn"):
        start = 0, tf.zeros_like(weights), tf.TensorArray(tf.float32, tf.shape(x)[0])
        return tf.while_loop(lambda i, *_: i < tf.shape(x)[0], step, start)[2].stack()


def rows_of_five(function):
    return lambda x: function(tf.ensure_shape(x, [None, 5]))


QUICK = {
    "broadcast": case("SelectV2", tf.where, bools(3, 1), floats(1, 4), floats(3, 4)),
    "variable in a kernel": case("Max", lambda x: tf.reduce_max(x, 1), np.float32([[1, np.nan], [3, 2]])),
    "size from data": case("Where", lambda x: tf.where(x > 0), floats(7)),
    "loop": case("Tanh", recurrence, floats(4, 3), floats(3)),
    "one column": case(
        "MatMul", lambda a, b: tf.reshape(a, [5, 7]) @ tf.reshape(b, [7, 1]), floats(35), floats(7)
    ),
    "constant of an unknown size": case(
        "BiasAdd", lambda x: tf.nn.bias_add(x, tf.constant([1.0, 2.0, 3.0])), floats(2, 3)
    ),
    "tiny float64": case("Mul", lambda x: x * 1.2345678912345e-20 * 1e20, floats(5, dtype="float64")),
    "zero over NaN": case("RealDiv", lambda x: 0.0 / x, np.float32([np.nan, 0, -2])),
    "sum of no rows": case("Sum", rows_of_five(lambda x: tf.reduce_sum(x, 1)), floats(0, 5)),
    "softmax of no rows": case("Softmax", rows_of_five(tf.nn.softmax), floats(0, 5)),
    "softmax": case("LogSoftmax", lambda x: [tf.nn.softmax(x), tf.nn.log_softmax(x)], floats(3, 5) * 60),
    "part of a warp": case("Sum", lambda x: tf.reduce_sum(tf.reshape(x, [32, 3]), 0), floats(96)),
    "shuffles": case("Sum", lambda x: tf.reduce_sum(tf.reshape(x, [3, 70]), 1), floats(210)),
}
SLOW = {
    "tiles": case("MatMul", tf.matmul, floats(37, 19), floats(19, 70)),
    "halves": case("MatMul", tf.matmul, floats(3, 5, dtype="float16"), floats(5, 4, dtype="float16")),
    "pool": case("AvgPool", lambda x: tf.nn.avg_pool2d(x, 3, 2, "SAME"), floats(2, 7, 6, 2)),
    "convolution": case(
        "Conv2D", lambda x, w: tf.nn.conv2d(x, w, 2, "SAME"), floats(2, 7, 6, 2), floats(3, 3, 2, 4)
    ),
    "sort": case("TopKV2", lambda x: list(tf.math.top_k(x, 3)), floats(2, 9)),
    "scatter": case(
        "UnsortedSegmentSum",
        lambda x, i: tf.math.unsorted_segment_sum(x, i, 4),
        floats(6, 2),
        ints(6, low=0, high=4),
    ),
    "random": case(
        "StatelessRandomUniformV2",
        lambda seed: tf.random.stateless_uniform([9], seed, dtype=tf.float64),
        ints(2),
    ),
    "hash": case(
        "StringToHashBucketFast",
        lambda x: tf.strings.to_hash_bucket_fast(x, 2**40),
        strings(["", "a", "seventeen letters", "x" * 40, "y" * 100]),
    ),
}


def run(cases):
    """For each case, our outputs and TensorFlow's. They are one module, since nvcc is slow to start."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(harness, "run_compiled", lambda graph, feeds, names, _: stock.run(graph, feeds, names))
        return dict(zip(cases, harness.run_cases(list(cases.values()), "stock", unknown=True), strict=True))


@pytest.fixture(scope="module")
def quick(device):
    return run(QUICK)


@pytest.mark.parametrize("name", QUICK)
def test_it_gives_tensorflows_answers(quick, name):
    harness.assert_same(*quick[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", SLOW)
def test_further_kinds_of_kernel(name):
    harness.assert_same(*run({name: SLOW[name]})[name])


def test_a_check_raises_and_leaves_the_vm_usable():
    with tf.Graph().as_default() as graph:
        indices = tf.compat.v1.placeholder(tf.int32, [None], "1/indices")
        tf.gather([10.0, 20.0, 30.0], indices + indices, name="pick")
    module, _ = ttf.from_tensorflow(graph.as_graph_def(), outputs=["pick"])
    assert [x.name for x in module["main"].params] == ["1/indices"]
    main = stock.load(module)["main"]
    with pytest.raises(RuntimeError, match="node 'pick'"):
        main(tvm.runtime.tensor(np.int32([0, 2]), tvm.cuda()))
    assert main(tvm.runtime.tensor(np.int32([1, 0]), tvm.cuda())).numpy().tolist() == [30, 10]


@pytest.mark.slow
def test_each_call_draws_new_random_numbers():
    with tf.Graph().as_default() as graph:
        tf.identity(tf.random.uniform([50]), "draws")
    main = stock.load(ttf.from_tensorflow(graph.as_graph_def(), outputs=["draws"])[0])["main"]
    draws = np.concatenate([main().numpy(), main().numpy()])
    assert len(set(draws)) > 90 and 0 <= draws.min() < draws.max() < 1


@pytest.mark.usefixtures("counters")
def test_the_emulator_catches_an_access_beyond_a_tensor():
    def pick(x, i):
        return te.compute([1], lambda k: x[i[k]])

    x, i = relax.Var("x", relax.TensorType([3], "float32")), relax.Var("i", relax.TensorType([1], "int64"))
    builder = relax.BlockBuilder()
    with builder.function("main", [x, i]):
        builder.emit_func_output(builder.emit_te(pick, x, i))
    main = stock.load(builder.get())["main"]
    with pytest.raises(RuntimeError, match="element 3 of 3 is out of bounds"):
        main(*(tvm.runtime.tensor(array, tvm.cuda()) for array in (floats(3), np.int64([3])))).numpy()


@pytest.mark.parametrize("name", ["rnn/while/x", "a//b", "1st", "x:0", "a::b", ":61:", "é>ü", "a.b-c_1"])
def test_a_bindings_name_suits_c_and_tells_the_node(name):
    binding = dialect.binding_name(name)
    assert binding.isascii() and binding.translate(str.maketrans(".-:", "___")).isidentifier()
    assert dialect.node_name(binding) == name
