"""Whole models on the GPU: control flow, state, errors, graphs, and what crosses to the host."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
import tvm
from tvm import relax

import tvm_tf_frontend as ttf
from tvm_tf_frontend.runtime.interface import ATTRIBUTE, Interface, Signature, TensorSpec
from tvm_tf_frontend.runtime.native import gpu
from tvm_tf_frontend.runtime.vm import libraries

from ..ops.harness import assert_same, floats, seed
from .support import on_the_vm

seed(__name__)
WEIGHTS = floats(8, 8, low=-0.5, high=0.5)


def traced(*specs):
    return lambda function: tf.function(function, input_signature=specs, autograph=False)


def layers(x, count=5):
    for _ in range(count):
        x = tf.tanh(x @ WEIGHTS)
    return x


@traced(tf.TensorSpec([6, 8]), tf.TensorSpec([2], tf.int32))
def fixed(x, rows):
    return tf.gather(layers(x), rows)


@traced(tf.TensorSpec([None, 8]))
def recurrent(steps):
    def step(i, state, states):
        state = tf.tanh(steps[i] + tf.linalg.matvec(WEIGHTS, state))
        return i + 1, state, states.write(i, state)

    count = tf.shape(steps)[0]
    start = (0, tf.zeros([8]), tf.TensorArray(tf.float32, count, element_shape=[8]))
    return tf.while_loop(lambda i, *_: i < count, step, start)[2].stack()


@traced(tf.TensorSpec([None]))
def halves_until_small(x):
    def step(x):
        kept = tf.boolean_mask(x, x > 0.1)
        return [tf.cond(tf.size(kept) > 3, lambda: kept / 2, lambda: kept / 3)]

    return tf.while_loop(lambda x: tf.reduce_sum(x) > 1, step, [x], [tf.TensorShape([None])])[0]


@pytest.fixture(scope="module")
def model(device):
    return ttf.compile(fixed, target="cuda")


@pytest.fixture(scope="module")
def loop(device):
    return ttf.compile(recurrent, target="cuda")


def check(model, function, *inputs):
    assert_same([model(*inputs)], [function(*inputs).numpy()])


ROWS = np.array([4, 1], "int32")


def test_each_call_of_a_fixed_model_sees_its_own_inputs(model):
    for _ in range(3):
        check(model, fixed, floats(6, 8), ROWS)


def test_a_native_model_asks_nothing_of_tvm(model, monkeypatch):
    monkeypatch.delattr(libraries, "open_cuda")
    assert model.manifest.is_native
    assert model.manifest.machine.why_not_here(is_native=True) is None


def test_threads_may_call_at_once(model):
    inputs = [floats(6, 8) for _ in range(40)]
    with ThreadPoolExecutor(4) as pool:
        assert_same([*pool.map(lambda x: model(x, ROWS), inputs)], [fixed(x, ROWS).numpy() for x in inputs])


def test_a_fixed_model_replays_as_a_graph(model, counters):
    model(floats(6, 8), ROWS)
    counters.reset()
    model(floats(6, 8), ROWS)
    assert counters.replays == 1
    assert counters.launches <= 1  # The gather waits for the verdict on its indices.


def test_a_failed_check_leaves_the_model_usable(model):
    with pytest.raises(ttf.RunError, match="GatherV2"):
        model(floats(6, 8), np.array([0, 6], "int32"))
    check(model, fixed, floats(6, 8), ROWS)


def test_a_saved_or_pickled_model_runs(model, tmp_path):
    model.save(tmp_path / "model.so")
    check(ttf.load(tmp_path / "model.so"), fixed, floats(6, 8), ROWS)
    check(pickle.loads(pickle.dumps(model)), fixed, floats(6, 8), ROWS)


def test_the_profile_names_the_nodes_of_a_graphs_kernels(model):
    profile = model.profile(
        dict(zip((spec.name for spec in model.inputs), (floats(6, 8), ROWS), strict=True)), 1
    )
    assert sum(kernel.calls for kernel in profile if any("matmul" in node for node in kernel.nodes)) == 5


@pytest.mark.parametrize("iterations", [0, 1, 30])
def test_a_loop_fills_a_list(loop, iterations):
    check(loop, recurrent, floats(iterations, 8))


def test_a_counted_loop_is_replayed_and_waits_only_for_its_result(loop, counters):
    check(loop, recurrent, floats(300, 8))
    launches = counters.launches
    check(loop, recurrent, floats(300, 8))
    counters.reset()
    check(loop, recurrent, floats(300, 8))
    assert launches > 200
    assert counters.launches + counters.replays <= 4
    assert (counters.downloads, counters.waits, counters.graphs, counters.allocations) == (1, 1, 0, 0)


def test_more_batches_than_there_are_graphs_for(loop, counters):
    for length in range(4, 80):
        loop(floats(length, 8))
    for length, graphs in [(4, 0), (79, 1), (4, 1), (79, 0)]:
        counters.reset()
        check(loop, recurrent, floats(length, 8))
        assert counters.graphs == graphs


def test_tensors_on_the_gpu_stay_there(loop, device):
    x = floats(4, 8)
    given = on_gpu(x)
    crossings = device and (device.uploads, device.downloads)
    result = loop(given)
    assert crossings == (device and (device.uploads, device.downloads))
    assert result.device == tvm.cuda()
    assert_same([tvm.runtime.from_dlpack(result).numpy()], [recurrent(x).numpy()])


def on_gpu(array):
    return tvm.runtime.tensor(array, tvm.cuda())


def test_a_result_on_the_gpu_outlives_its_model(model):
    x, other = floats(6, 8), pickle.loads(pickle.dumps(model))
    result = other(on_gpu(x), ROWS)
    shared = tvm.runtime.from_dlpack(result)
    check(other, fixed, floats(6, 8), ROWS)
    expected = fixed(x, ROWS).numpy()
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    assert_same([result.numpy(), np.from_dlpack(result, device="cpu")], [expected] * 2)
    del other, result
    assert_same([shared.numpy()], [expected])


def test_a_result_on_the_gpu_feeds_a_model(loop):
    for x in (floats(3, 8), floats(0, 8)):
        assert_same([loop(loop(on_gpu(x))).numpy()], [recurrent(recurrent(x)).numpy()])


@pytest.mark.parametrize(
    ("array", "words"), [(floats(6, 8, dtype="float64"), "is float64"), (floats(5, 8), "dim 0 is 5")]
)
def test_a_wrong_tensor_on_the_gpu_is_refused(model, array, words):
    with pytest.raises(ttf.UsageError, match=words):
        model(on_gpu(array), ROWS)


def test_scalars_and_other_dtypes_stay_on_the_gpu(device):
    @traced(tf.TensorSpec([]), tf.TensorSpec([3], tf.bfloat16))
    def function(x, y):
        return x, y + y, x > 0, tf.complex(x, -x)

    model, inputs = ttf.compile(function, target="cuda"), (floats(), floats(3, dtype="bfloat16"))
    results = model(*map(on_gpu, inputs))
    results = model(results[0], results[1])
    expected = function(*function(*inputs)[:2])
    assert_same([result.numpy() for result in results], [np.asarray(value) for value in expected])
    assert tvm.runtime.from_dlpack(results[1]).dtype == "bfloat16"


def test_a_strided_tensor_on_the_gpu_is_refused(model):
    class Transposed:
        def __dlpack_device__(self):
            return gpu.CUDA

        def __dlpack__(self, stream):
            return floats(8, 6).T.__dlpack__()

    with pytest.raises(ttf.UsageError, match="not contiguous"):
        model(Transposed(), ROWS)


def test_fallback_gets_copies_in_main_memory(device):
    @traced(tf.TensorSpec([None]))
    def function(x):
        text = tf.strings.as_string(tf.cast(x * 9, tf.int16))
        product = tf.raw_ops.SparseTensorDenseAdd(
            a_indices=tf.constant([[0]], tf.int64),
            a_values=tf.complex(x[:1], x[:1]),
            a_shape=tf.shape(x, tf.int64),
            b=tf.complex(x, -x),
        )
        values = tf.linalg.eigvals(tf.linalg.diag(product))
        return text, tf.strings.to_number(text) + x, tf.reduce_sum(values)

    model, x = ttf.compile(function, target="cuda", fallback=True, host_ops=["AsString"]), floats(5)
    assert model.manifest.is_native
    text, *numbers = (value.numpy() for value in function(x))
    given, *results = model(x)
    assert given.tolist() == text.tolist()
    assert_same(results, [*map(np.asarray, numbers)])
    given, *results = model(on_gpu(x))
    assert given.tolist() == text.tolist()
    assert_same([result.numpy() for result in results], [*map(np.asarray, numbers)])


def test_a_loop_that_is_replayed_still_times_out(counters):
    @traced(tf.TensorSpec([6, 8]), tf.TensorSpec([], tf.int32))
    def function(x, count):
        return tf.while_loop(lambda i, _: i < count, lambda i, y: (i + 1, x + layers(y, 6)), (0, x))[1]

    model = ttf.compile(function, target="cuda")
    check(model, function, floats(6, 8), np.int32(200))
    assert counters.replays
    with pytest.raises(ttf.RunError, match="timeout"):
        model.run({"x": floats(6, 8), "count": np.int32(2**31 - 1)}, timeout=0.05)
    check(model, function, floats(6, 8), np.int32(2))


def test_graphs_are_recorded_anew_when_the_arena_moves(device):
    builder, signatures = relax.BlockBuilder(), []
    for name, rows in [("main", 2), ("large", 90)]:
        y = x = relax.Var("x", relax.TensorType([rows, 8], "float32"))
        with builder.function(name, [x]):
            for _ in range(6):
                y = builder.emit(relax.op.tanh(relax.op.matmul(y, relax.const(WEIGHTS))))
            builder.emit_func_output(y)
        specs = (TensorSpec("x", "float32", (rows, 8)),)
        signatures.append(Signature(name, name, specs, specs))
    interface = Interface(signatures[0].inputs, signatures[0].outputs, signatures=tuple(signatures))
    model = ttf.build(builder.get().with_attr(ATTRIBUTE, interface.to_json()), "cuda")
    for name, rows in [("main", 2), ("large", 90)] * 3:
        check(model.signatures[name], lambda x: layers(x, 6), floats(rows, 8))


def test_the_vm_still_drives_the_gpu(device):
    @traced(tf.TensorSpec([None, 8]))
    def function(x):
        return tf.cumsum(tf.reshape(recurrent(x), [-1]))

    with on_the_vm():
        model = ttf.compile(function, target="cuda")
    assert not model.manifest.is_native
    check(model, function, floats(9, 8))


def test_conditions_and_sizes_depend_on_data(device):
    model = ttf.compile(halves_until_small, target="cuda")
    for size in (0, 2, 100):
        check(model, halves_until_small, floats(size, low=0, high=9))


def test_state_survives_the_replay_of_a_graph(device):
    start = floats(6, 8)
    variable = tf.Variable(start)

    @traced(tf.TensorSpec([6, 8]))
    def step(x):
        new = layers(variable + x, 4)
        variable.assign(tf.reshape(new, [6, 8]))
        return layers(new, 3)

    model, x = ttf.compile(step, target="cuda"), floats(6, 8)
    for _ in range(3):
        check(model, step, x)
    assert_same([*model.get_state().values()], [variable.numpy()])
    check(pickle.loads(pickle.dumps(model)), step, x)
    model.reset_state()
    variable.assign(start)
    check(model, step, x)


def test_state_and_fallback_on_another_gpu(counters, monkeypatch):
    monkeypatch.setattr(counters, "count", 2)
    variable = tf.Variable(floats(3))

    @traced(tf.TensorSpec([3]))
    def step(x):
        return tf.sin(variable.assign_add(x)) * x

    model = ttf.compile(step, target="cuda", device=1, host_ops=["Sin"])
    for _ in range(2):
        check(model, step, floats(3))
        model.set_state(model.get_state())


def test_a_graph_that_hands_back_no_tensor(device):
    @traced(tf.TensorSpec([7]))
    def function(x):
        return tf.nn.log_softmax(x[:5]) + tf.reduce_sum(tf.nn.log_softmax(x * x))

    model = ttf.compile(function, target="cuda")
    for _ in range(2):
        check(model, function, floats(7))


def test_running_out_of_memory_is_an_error(device):
    @traced(tf.TensorSpec([], tf.int64))
    def ones(count):
        return tf.fill(tf.stack([count]), 1.0)

    model = ttf.compile(ones, target="cuda")
    with pytest.raises(ttf.RunError, match="memory"):
        model(np.int64(2**40))
    check(model, ones, np.int64(3))
