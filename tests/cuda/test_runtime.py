"""A model among other users of CUDA: streams, captures, several GPUs and forks."""

import ctypes
import pickle
from contextlib import nullcontext
from ctypes import byref, c_void_p
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tvm
import tvm_ffi
from tvm import relax
from tvm_ffi.core import DLTensorTestWrapper

import tvm_tf_frontend as ttf
from tvm_tf_frontend.compiler.cuda.routine import Unit
from tvm_tf_frontend.runtime.library import Library
from tvm_tf_frontend.runtime.model import Model
from tvm_tf_frontend.runtime.native import abi, gpu
from tvm_tf_frontend.runtime.vm import session

from ..compiler.support import module
from ..ops.harness import floats, seed
from ..runtime.support import adder, python
from . import callers, emulator
from .callers import new_stream, on_gpu
from .support import on_the_vm

seed(__name__)
LAYERS, WEIGHTS = 8, floats(8, 8, low=-1, high=1)
POOLED_ALLOCATOR = session._POOLED_ALLOCATOR
pytestmark = pytest.mark.usefixtures("counters")


def network(emit, x):
    for _ in range(LAYERS):
        x = emit(relax.op.tanh(emit(relax.op.matmul(x, relax.const(WEIGHTS)))))
    return x


def check(result, x):
    for _ in range(LAYERS):
        x = np.tanh(x @ WEIGHTS)
    np.testing.assert_allclose(result if isinstance(result, np.ndarray) else result.numpy(), x, atol=1e-4)


def compiled(device, folder, context):
    """The model's file, and what plugs the emulator into another process for it."""
    if device is None:
        pytest.skip("a real GPU is present")
    with context:
        ttf.build(module(network, [floats(6, 8)], [["rows"]]), "cuda").save(folder / "model.so")
    return folder / "model.so", emulator.preamble()


@pytest.fixture(scope="module")
def native(device, tmp_path_factory):
    return compiled(device, tmp_path_factory.mktemp("native"), nullcontext())


@pytest.fixture(scope="module")
def vm(device, tmp_path_factory):
    return compiled(device, tmp_path_factory.mktemp("vm"), on_the_vm())


@pytest.fixture(params=["native", "vm"])
def saved(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def model(saved):
    return ttf.load(saved[0])


@pytest.fixture
def two_gpus(counters):
    counters.count = 2
    yield
    counters.count = 1


# Streams


@pytest.mark.parametrize("wrap", [lambda tensor: tensor, DLTensorTestWrapper], ids=["tvm", "exchange_api"])
def test_an_input_is_still_being_made_on_the_callers_stream(model, wrap):
    stream = new_stream()
    for _ in range(3):
        given = callers.unfinished(x := floats(6, 8), stream)
        with tvm_ffi.use_raw_stream(given.device, stream):
            result = model(wrap(given))
            assert tvm_ffi.get_raw_stream(given.device) == stream
        check(result, x)


def test_tvms_stream_does_not_matter_to_an_array(model):
    with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda"), new_stream()):
        check(model(x := floats(6, 8)), x)


def test_a_producer_that_has_no_stream_to_give_is_told_ours(model):
    check(model(callers.Ordering(x := floats(6, 8))), x)


def test_tvm_runs_a_native_library_on_its_current_stream(native):
    machine, stream = relax.VirtualMachine(tvm.runtime.load_module(str(native[0])), tvm.cuda()), new_stream()
    given = callers.unfinished(x := floats(6, 8), stream)
    with tvm_ffi.use_raw_stream(given.device, stream):
        result = machine["main"](given)
    check(result, x)


def test_a_native_call_leaves_the_default_stream_alone(native):
    model, given = ttf.load(native[0]), on_gpu(x := floats(6, 8))
    callers.cuda("cudaStreamCreate", byref(blocking := c_void_p()))
    with tvm_ffi.use_raw_stream(given.device, new_stream()), callers.captured(blocking.value):
        results = [model(given) for _ in range(2)]
    check(results[1], x)


@pytest.mark.parametrize("streams", ["aab", "aba", "0a0", "a0a", "00a"])
def test_a_freed_result_is_not_overwritten_while_a_stream_reads_it(model, streams):
    """The letters are the streams of the first call, of its result's reader and of the later calls."""
    first, reader, later = map({"a": new_stream(), "b": new_stream(), "0": 0}.get, streams)
    given = [on_gpu(x := floats(6, 8)), on_gpu(-x)]
    with tvm_ffi.use_raw_stream(given[0].device, first):
        finish = callers.read_later(model(given[0]), reader or 1)
    with tvm_ffi.use_raw_stream(given[0].device, later):
        for _ in range(3):
            model(given[1])
    check(finish(), x)


def test_tensorflows_tensors_take_no_stream(model):
    class OfTensorFlow:
        def __dlpack_device__(self):
            return gpu.CUDA

        def __dlpack__(self, **options):
            tf.constant(0.0).__dlpack__(**options)
            return on_gpu(x).__dlpack__()

    x = floats(6, 8)
    check(model(OfTensorFlow()), x)


# Captures


@pytest.mark.parametrize("run", [callers.on_another_thread, lambda free: free()], ids=["other", "same"])
def test_results_and_models_are_freed_while_a_thread_captures(saved, counters, run):
    model, x = ttf.load(saved[0]), on_gpu(floats(6, 8))
    held = [model(x) for _ in range(3)]
    held[0].__dlpack__(stream=new_stream())
    held.insert(2, model)
    del model
    with callers.captured(new_stream()):
        counters.reset()
        run(held.clear)
    assert counters.frees


def test_a_model_runs_while_another_thread_captures(model):
    x = floats(6, 8)
    with callers.captured(new_stream()):
        results = callers.on_another_thread(lambda: [model(x), model(x)])
    check(results[1], x)


def test_a_call_cannot_be_captured(native):
    model, given, stream = ttf.load(native[0]), on_gpu(floats(6, 8)), new_stream()
    with tvm_ffi.use_raw_stream(given.device, stream), callers.captured(stream):  # noqa: SIM117
        with pytest.raises(ttf.UsageError, match="cannot be captured"):
            model(given)


# Pools and graphs


@pytest.mark.parametrize("stream_count", [0, 2])
def test_a_repeated_call_allocates_nothing(saved, counters, monkeypatch, stream_count):
    monkeypatch.setattr(session, "_POOLED_ALLOCATOR", POOLED_ALLOCATOR)
    model, given = ttf.load(saved[0]), on_gpu(x := floats(6, 8))
    streams = [new_stream() for _ in range(stream_count)] or [0]
    for _ in range(2):
        counters.reset()
        for stream in streams * 3:
            with tvm_ffi.use_raw_stream(given.device, stream):
                result = model(given)
                result.__dlpack__(stream=stream or None)
    assert (counters.allocations, counters.frees, counters.memory_queries) == (0, 0, 0)
    check(result, x)


def test_larger_tensors_displace_the_blocks_of_smaller_ones(native, counters):
    model = ttf.load(native[0])
    check(model(x := floats(5000, 8)), x)
    counters.reset()
    check(model(x := floats(9000, 8)), x)
    assert counters.frees == counters.allocations > 0


def test_blocks_do_not_pile_up_for_streams_that_have_ended(native, counters):
    model, given = ttf.load(native[0]), on_gpu(floats(6, 8))
    counters.reset()
    for _ in range(50):
        with tvm_ffi.use_raw_stream(given.device, new_stream()):
            model(given)
    assert counters.allocations - counters.frees < 15


def test_a_graph_follows_an_input_that_moves(native, counters):
    model, inputs = ttf.load(native[0]), [floats(6, 8) for _ in range(6)]
    for x, given in [(x, on_gpu(x)) for x in inputs]:
        check(model(given), x)
    assert counters.replays >= 4
    assert counters.alterations


def test_a_launch_that_fails_is_named(model, counters):
    for _ in range(3):
        counters.refuses_launches = True
        with pytest.raises(ttf.RunError, match=r"could not launch cuda_\w+: this GPU is older"):
            model(floats(6, 8))
    counters.refuses_launches = False
    check(model(x := floats(6, 8)), x)


def test_a_routine_times_its_kernel_after_earlier_work(counters, monkeypatch):
    """The second routine launches only if the time is right, and else leaves what the timed launches gave."""
    source = Unit.source

    def timed(unit):
        head, launch, rest = source(unit).rpartition("call.launch(")
        arguments, _, tail = rest.partition(";")
        empty = f"{arguments.split(',')[0]}, 0, 32, in0, out1)"
        is_right = f"!call.time({empty} && fabs(call.time({arguments} - 0.25) < 1e-6"
        return f"{head}if ({is_right}) {launch}{arguments};{tail}"

    def sum_then_negate(emit, x):
        return relax.op.negative(emit(relax.op.cumsum(x, 0)))

    monkeypatch.setattr(Unit, "source", timed)
    model = ttf.build(module(sum_then_negate, [x := floats(40)]), "cuda")
    launches = []
    for seconds in (0.25, 0.5):
        counters.reset()
        with emulator.timing({"cuda_": seconds}):
            np.testing.assert_allclose(model(x * seconds), -np.cumsum(x * seconds), atol=1e-4)
        launches.append(counters.launches)
    assert launches[0] == launches[1] + 1


# Several GPUs


@pytest.mark.parametrize(("ours", "callers_own"), [(1, 0), (0, 1)])
def test_a_model_keeps_to_its_gpu_and_the_thread_to_its_own(saved, two_gpus, ours, callers_own):
    given = on_gpu(x := floats(6, 8), ours)
    with callers.on_device(callers_own):
        model = pickle.loads(pickle.dumps(ttf.load(saved[0], device=ours)))
        for _ in range(3):
            check(model(x), x)
            result = model(given)
        assert (result.device, result.__dlpack_device__()) == (f"cuda:{ours}", (2, ours))
        check(result, x)
        with pytest.raises(ttf.UsageError, match=f"another device than the model, which runs on cuda:{ours}"):
            model(on_gpu(x, callers_own))
        del model, result
        assert callers.this_device() == callers_own


def test_build_compiles_for_the_gpu_that_it_is_given(two_gpus):
    identity = module(lambda _, x: x, [x := floats(3)])
    model = ttf.build(identity, "cuda", device=1)
    assert model.manifest.target["arch"] == "sm_80"
    assert model(on_gpu(x, 1)).device == "cuda:1"
    with pytest.raises(ttf.UsageError, match="no GPU 2"):
        ttf.build(identity, "cuda", device=2)


def test_a_device_that_will_not_do(saved):
    with pytest.raises(ttf.LoadError, match="no GPU 1 here"):
        ttf.load(saved[0], device=1)
    for device in (-1, "cuda:0", True):
        with pytest.raises(ttf.UsageError, match="number of a GPU"):
            ttf.load(saved[0], device=device)
    with pytest.raises(ttf.UsageError, match="for a CPU"):
        adder([1], device=1)


def test_a_library_that_takes_no_stream_or_device_still_runs(native, two_gpus):
    library = ttf.load(native[0])._library
    code = library.code
    for name in (b"ttf_call_on", b"ttf_open_on", b"ttf_cuda_share"):
        code = code.replace(name, name.upper())
    earlier, stream = Library(library.manifest, library.weights, code), new_stream()
    given = callers.unfinished(x := floats(6, 8), stream)
    with tvm_ffi.use_raw_stream(given.device, stream):
        result = Model(earlier)(given)
    check(tvm_ffi.from_dlpack(result), x)
    with pytest.raises(ttf.RunError, match="only GPU 0"):
        Model(earlier, device=1)(x)


@pytest.mark.parametrize("is_own", [True, False], ids=["own", "by_path"])
def test_the_c_api_takes_a_gpu_and_a_stream(native, two_gpus, counters, tmp_path, is_own):
    other = tmp_path / "other.so"
    other.write_bytes(Path(native[0]).read_bytes())
    api, model, output = ctypes.CDLL(str(native[0])), c_void_p(), c_void_p()
    options = abi.Options(threads=1, path=None if is_own else bytes(other))
    assert api.ttf_open_on(byref(model), byref(options), 1) == 0
    with callers.on_device(1):
        stream, given, x = new_stream(), on_gpu(np.zeros((6, 8), "float32"), 1), floats(6, 8)
        callers.copy(given.data_ptr(), x.ctypes.data, x.nbytes, stream)
    capsule = given.__dlpack__()
    request = abi.Request(model, None, ctypes.pointer(gpu.tensor_in(capsule)), ctypes.pointer(output), 1, 1)
    assert api.ttf_call_on(byref(request), c_void_p(stream)) == 0
    managed, result = abi.ManagedTensor.from_address(output.value), np.empty_like(x)
    assert managed.tensor.device_id == 1
    addresses = c_void_p(result.ctypes.data), c_void_p(managed.tensor.data)
    assert api.ttf_cuda_copy(*addresses, ctypes.c_size_t(x.nbytes)) == 0
    check(result, x)
    counters.reset()
    api.ttf_cuda_share(output, None)
    managed.deleter(output)
    assert counters.frees == 1
    api.ttf_close(model)


# Processes

_FORK = """
import gc, os, sys, numpy as np, tvm_tf_frontend as ttf
from tvm_tf_frontend.runtime.native import gpu

class OnGpu:
    __dlpack_device__ = lambda self: (2, 1)
    def __dlpack__(self, **_):
        capsule, memory = x.__dlpack__(), ctypes.c_void_p()
        runtime.cudaSetDevice(1), runtime.cudaMalloc(ctypes.byref(memory), ctypes.c_size_t(x.nbytes))
        tensor = gpu.tensor_in(capsule)
        tensor.data, tensor.device_type, tensor.device_id = memory.value, 2, 1
        return capsule

ctypes.c_int64.in_dll(runtime, "emulator_device").value = 2
model, x = ttf.load(sys.argv[1], device=1), np.ones((2, 8), "float32")
expected = model(x)
print(not model.manifest.is_native or not runtime.emulator_has_context(0), flush=True)
result = model(OnGpu())
if not (child := os.fork()):
    for attempt in (lambda: model(x), result.numpy, lambda: ttf.load(sys.argv[1])):
        try:
            attempt()
        except ttf.Error as error:
            print("forked after" in str(error))
    del model, result
    gc.collect()
    sys.exit()
print(os.waitpid(child, 0)[1], (model(x) == expected).all())
"""


def test_after_a_fork_a_model_says_why_it_cannot_run(saved):
    """And before it, a native one has made no context on a GPU that is not its own."""
    path, preamble = saved
    assert python(preamble + _FORK, path).split() == ["True"] * 4 + ["0", "True"]
