"""Loops run as native code, with TensorFlow's answers and errors."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from tvm import relax

import tvm_tf_frontend as ttf

from ..ops.dialects import tf1_control_flow
from ..ops.harness import assert_same, floats

F, COUNT = tf.float32, tf.TensorSpec([], tf.int32)


def repeat(count, step, *start):
    return tf.while_loop(lambda i, *_: i < count, lambda i, *v: (i + 1, *step(i, *v)), (0, *start))[1:]


def swaps(x, count):
    return repeat(count, lambda _, a, b, c: (b, a + b * c, c), x, x * 2, x * 0.5)


def gives_one_value_twice(x, count):
    return repeat(count, lambda _, a, b: (tf.tanh(a + b),) * 2, x, -x)


def resets(x, count):
    return repeat(count, lambda _, a, b, c: (x, tf.ones_like(b), c + a * b), x * 3, x * 4, x)


def reads_neighbours(x, count):
    return repeat(count, lambda _, v: (tf.reverse(v, [0]) * 0.5 + tf.reduce_mean(v, 0),), x)


def converges(x, count):
    def going(i, v):
        return (i < 10 * count) & (tf.reduce_sum(tf.abs(v)) > 0.1)

    return tf.while_loop(going, lambda i, v: (i + 3, v * 0.5), (0, x))


def divides_its_counter(x, count):
    return repeat(count, lambda i, v: (v + x[(i - 4) // 3 % 2],), x[0])


def fills_part_of_a_list(x, count):
    def step(i, v, rows):
        return v * 1.5, rows.write(2 * i, v)

    return repeat(count, step, x, tf.TensorArray(F, 20, element_shape=x.shape))[1].stack()


def reads_what_it_wrote(x, count):
    def step(i, total, rows):
        old = rows.read(i // 2)
        rows = rows.write(i // 2, old + x)
        return total + old, rows

    start = tf.TensorArray(F, 5, element_shape=[2, 3], clear_after_read=False)
    total, rows = repeat(count, step, x, start)
    return total, rows.stack()


def loosely(count, step, *start):
    shapes = [tf.TensorShape([]), *(tf.TensorShape([None] * x.shape.rank) for x in start)]
    return tf.while_loop(lambda i, *_: i < count, lambda i, *v: [i + 1, *step(i, *v)], [0, *start], shapes)[
        1:
    ]


def branches(x, count):
    def step(i, a, b):
        a, b = tf.cond(tf.reduce_sum(a) > 0, lambda: (b, a - 3), lambda: (a, a))
        return tf.switch_case(i % 4, [lambda: a + 1, lambda: x, lambda: tf.ones_like(a)]), b

    return repeat(count, step, x, x * 2)


def nests(x, count):
    return repeat(count, lambda i, v: repeat(i % 3, lambda j, w: (tf.tanh(w + v) + tf.cast(j, F),), v), x)


def grows_and_shrinks(x, count):
    def step(i, v):
        return [tf.cond(i % 3 < 2, lambda: tf.concat([v * 2, x], 0), lambda: v[::2])]

    return loosely(count, step, x)


def sorts_and_masks(x, count):
    def step(i, v):
        return [tf.concat([tf.sort(tf.boolean_mask(v, v > -1)), tf.cumsum(x[0]) - tf.cast(i, F)], 0)]

    return loosely(count, step, x[0])


def grows_a_list(x, count):
    def step(i, rows):
        return (rows.write(i, tf.concat([rows.read(tf.maximum(i - 1, 0))[-2:], x[: i % 3]], 0)),)

    start = tf.TensorArray(F, 0, True, False, infer_shape=False, element_shape=[None, 3]).write(0, x)
    return repeat(count, step, start)[0].concat()


LOOPS = [
    branches,
    nests,
    grows_and_shrinks,
    sorts_and_masks,
    swaps,
    gives_one_value_twice,
    resets,
    reads_neighbours,
    converges,
    divides_its_counter,
    fills_part_of_a_list,
]


@pytest.mark.parametrize(
    ("loop", "rows"), [*((loop, rows) for loop in LOOPS for rows in (2, None)), (reads_what_it_wrote, 2)]
)
def test_any_number_of_iterations(loop, rows):
    function = tf.function(loop, input_signature=[tf.TensorSpec([rows, 3]), COUNT], autograph=False)
    model, x = ttf.compile(function), floats(2, 3)
    for count in (9, 1, 2, 8):
        feeds = {"x": x, "count": np.int32(count)}
        expected = [y.numpy() for y in tf.nest.flatten(function(**feeds))]
        assert_same(list(model.run(feeds).values()), expected)
    assert model.manifest.is_native


def test_tensors_that_turn_out_to_be_empty():
    function = tf.function(resets, input_signature=[tf.TensorSpec([None, 3]), COUNT], autograph=False)
    assert [y.shape for y in ttf.compile(function)(floats(0, 3), 3)] == [(0, 3)] * 3


def test_each_check_names_its_node():
    def gathers(x, first, second):
        def step(i, total):
            return (total + tf.gather(x, first[i], name="one") * tf.gather(x, second[i], name="other"),)

        return repeat(6, step, 0.0)

    indices = tf.TensorSpec([6], tf.int32)
    model = ttf.compile(tf.function(gathers, input_signature=[tf.TensorSpec([3]), indices, indices]))
    x, good, bad = np.float32([1, 2, 3]), np.int32([0, 1, 2, 0, 1, 2]), np.int32([0, 1, 2, 3, 1, 2])
    with pytest.raises(ttf.RunError, match="while/one"):
        model(x, bad, good)
    with pytest.raises(ttf.RunError, match="while/other"):
        model(x, good, bad)
    assert model(x, good, good) == 28
    assert model.manifest.is_native


def test_a_tensor_array_is_written_only_once():
    with tf.Graph().as_default() as graph, tf1_control_flow():
        places = tf.compat.v1.placeholder(tf.int32, [6], "places")
        (rows,) = repeat(6, lambda i, rows: (rows.write(places[i], tf.cast(i, F)),), tf.TensorArray(F, 6))
        result = rows.stack()
    model = ttf.compile(graph.as_graph_def(), outputs=[result.name])
    feeds = {"places": np.int32([5, 4, 3, 0, 1, 2])}
    assert model(**feeds).tolist() == [3, 4, 5, 2, 1, 0]
    assert model.manifest.is_native
    with pytest.raises(ttf.RunError, match="written twice"):
        model(np.int32([5, 4, 3, 0, 4, 2]))


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(("layer", "is_masked"), [("LSTM", False), ("LSTM", True), ("GRU", False)])
def test_recurrent_layers_of_unknown_batch_and_length(layer, is_masked, threads):
    steps = keras.Input([None, 3], name="steps")
    recurrent = getattr(keras.layers, layer)(200, return_sequences=True)
    network = keras.Model(steps, recurrent(keras.layers.Masking()(steps) if is_masked else steps))
    model = ttf.compile(network, threads=threads)
    for x in (floats(1, 1, 3), floats(15, 7, 3)):
        x[0, 4:] = 0
        assert_same([model(x)], [network(x).numpy()])
    assert model.manifest.is_native


def test_a_list_that_grows():
    function = tf.function(grows_a_list, input_signature=[tf.TensorSpec([2, 3]), COUNT], autograph=False)
    model, x = ttf.compile(function), floats(2, 3)
    assert_same([model(x, 7)], [function(x, 7).numpy()])
    assert model.manifest.is_native


def test_tensorflow_is_called_from_a_native_loop():
    def step(_, v):
        return (tf.strings.to_number(tf.strings.as_string(v * 2), name="parse") / (v - 8),)

    signature = [tf.TensorSpec([2]), COUNT]
    function = tf.function(lambda x, count: repeat(count, step, x), input_signature=signature)
    model, feeds = ttf.compile(function, host_ops=["AsString"]), {"x": np.float32([1, 3]), "count": 6}
    assert_same([model(**feeds)], [function(**feeds)[0].numpy()])
    assert model.manifest.is_native


def test_a_loop_that_runs_out_of_memory_leaves_the_model_usable():
    def function(size):
        return loosely(
            3, lambda i, v: [tf.cumsum(tf.fill([tf.cast(i, "int64") * size + 1], v[-1] + 1))], tf.ones(1)
        )

    model = ttf.compile(tf.function(function, input_signature=[tf.TensorSpec([], "int64")]))
    with pytest.raises(ttf.RunError, match="not enough memory"):
        model(2**46)
    assert_same([model(2)], [function(2)[0].numpy()])


def test_a_loop_may_fail_with_a_list_and_tensors_in_hand():
    def function(x, limit):
        def step(i, v, rows):
            with tf.control_dependencies([tf.Assert(i < limit, [i])]):
                return tf.cumsum(v) / 2e4, rows.write(i, v[i:])

        start = tf.TensorArray(F, 0, dynamic_size=True, infer_shape=False, element_shape=[None])
        return tf.reduce_sum(repeat(8, step, x, start)[1].concat())

    x = floats(20_000, low=0)
    model = ttf.compile(tf.function(function, input_signature=[tf.TensorSpec([None]), COUNT]))
    before = model(x, 8)
    with pytest.raises(ttf.RunError, match="assertion failed"):
        model(x, 5)
    assert model(x, 8) == before == pytest.approx(function(x, 8).numpy(), 1e-4)


@pytest.mark.parametrize("name", ["LegalizeOps", "FoldConstant", "EliminateCommonSubexpr", "zero"])
def test_a_loop_stays_native_after_a_users_pass(name):
    function = tf.function(branches, input_signature=[tf.TensorSpec([None, 3]), COUNT], autograph=False)
    change = relax.get_pipeline(name) if name == "zero" else getattr(relax.transform, name)()
    model, feeds = ttf.build(change(ttf.from_tensorflow(function)[0])), {"x": floats(2, 3), "count": 9}
    assert_same(list(model(**feeds)), [y.numpy() for y in function(**feeds)])
    assert model.manifest.is_native


def test_a_form_without_a_node_is_lowered_by_tvm_and_stays_native(caplog):
    def swap(b, x):
        return b.op(relax.op.nn.pad(b.expr(x), [1, 0], "circular"), [3], x.dtype)

    function = tf.function(lambda x: repeat(3, lambda _, v: (-v,), x), input_signature=[tf.TensorSpec([2])])
    with caplog.at_level("INFO", "tvm_tf_frontend"):
        model = ttf.compile(function, rules={"Neg": lambda b, x: b.slice_axis(swap(b, x), 0, 0, 2)})
    assert "no kernel takes this form of relax.nn.pad" in caplog.text and model.manifest.is_native
    assert model(np.float32([1, 2])).tolist() == [2, 1]


def test_a_packed_call_leaves_the_model_to_the_vm_and_says_why(caplog):
    def sort(b, x):
        return b.op(relax.op.sort(b.expr(x)), x.shape, x.dtype)

    function = tf.function(lambda x: repeat(3, lambda _, v: (-v,), x), input_signature=[tf.TensorSpec([2])])
    with caplog.at_level("INFO", "tvm_tf_frontend"):
        model = ttf.compile(function, rules={"Neg": sort})
    assert "left to TVM's VM: the kernel sort calls a packed function" in caplog.text
    assert model(np.float32([2, 1])).tolist() == [1, 2]


def test_the_profile_counts_the_kernels_in_a_loop():
    function = tf.function(resets, input_signature=[tf.TensorSpec([2, 3]), COUNT], autograph=False)
    assert max(kernel.calls for kernel in ttf.compile(function).profile({"x": floats(2, 3), "count": 7})) == 7
