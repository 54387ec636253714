"""Results, state, errors, threads and profiles."""

import contextlib
import copy
import itertools
import os
import pickle
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tvm
from numpy.testing import assert_array_equal
from tvm import relax, tirx

import tvm_tf_frontend as ttf
from tvm_tf_frontend.errors import CHECK_CLOSE, CHECK_OPEN
from tvm_tf_frontend.runtime import arrays, threads
from tvm_tf_frontend.runtime.arrays import LARGE
from tvm_tf_frontend.runtime.interface import TensorSpec
from tvm_tf_frontend.runtime.vm import pool

from .support import adder, constant, module, on_the_vm, python, vector


@pytest.fixture(scope="module", params=["native", "vm"])
def build(request):
    def build(mod):
        with on_the_vm() if request.param == "vm" else contextlib.nullcontext():
            model = ttf.build(mod)
        assert model.manifest.is_native == (request.param == "native")
        return model

    return build


@pytest.mark.parametrize("size", [4, LARGE // 4 - 1, LARGE // 4])
def test_results_share_memory_with_nothing(build, size):
    ones = np.ones(size, np.float32)

    def body(bb, x, kept):
        fresh, new = bb.emit(x + x), bb.emit(kept + x)
        return [x, constant(ones), kept, new, fresh, bb.emit(relax.op.reshape(fresh, [size])), new]

    outputs = [vector(name, size) for name in "abcdef"]
    model = build(module(body, [vector("x", size)], outputs, {"kept": 5 * ones}))
    calls = []
    for step in range(3):
        results = model(ones)
        assert [result[0] for result in results] == [1, 1, 5 + step, 6 + step, 2, 2]
        for result in results:
            result[...] = -1
        calls += results
    model(ones)
    assert all((result == -1).all() for result in calls)
    assert not any(np.shares_memory(a, b) for a, b in itertools.combinations([ones, *calls], 2))


@pytest.fixture(scope="module")
def _accumulator(build):
    """Adds x to a total, and returns the x of the call before. It insists on two elements."""

    def body(bb, x, total, last):
        total = bb.emit(total + relax.op.sum(x))
        message = tvm.ir.StringImm(f"{CHECK_OPEN}node 'pair' (Assert): a << b >> c{CHECK_CLOSE}")
        heap, codes = relax.op.null_value(), map(relax.prim_value, (1, 0, 1))
        flag = relax.ShapeExpr([tirx.Cast("int64", tirx.EQ(x.ty.shape[0], tirx.IntImm("int64", 2)))])
        check = relax.ExternFunc("vm.builtin.match_shape")
        bb.emit(relax.Call(check, [flag, heap, *codes, message], ty_args=[relax.TupleType([])]))
        return [total, last, total, bb.match_cast(x, relax.TensorType([2], "float32"))]

    state = {"total": np.array(100, np.float32), "last": np.zeros(2, np.float32)}
    return build(module(body, [vector("x")], [TensorSpec("total", "float32", ()), vector("last", 2)], state))


@pytest.fixture
def accumulator(_accumulator):
    _accumulator.reset_state()
    return _accumulator


def test_state_persists_until_it_is_reset(accumulator):
    first, second = np.array([[1, 2], [3, 4]], np.float32)
    assert [value.tolist() for value in accumulator(first)] == [103, [0, 0]]
    assert [value.tolist() for value in accumulator(second)] == [110, [1, 2]]
    accumulator.reset_state()
    assert [value.tolist() for value in accumulator(first)] == [103, [0, 0]]


def test_a_failed_call_says_why_and_leaves_the_state(accumulator):
    accumulator([1, 2])
    with pytest.raises(ttf.RunError) as caught:
        accumulator([7, 8, 9])
    assert str(caught.value) == "node 'pair' (Assert): a << b >> c"
    assert [value.tolist() for value in accumulator([0, 0])] == [103, [1, 2]]


def test_a_copy_takes_the_state_along_and_a_saved_model_does_not(accumulator, tmp_path):
    accumulator([1, 2])
    accumulator.save(tmp_path / "model.so")
    for twin in (pickle.loads(pickle.dumps(accumulator)), copy.deepcopy(accumulator)):
        assert twin([1, 1])[0] == 105
        twin.reset_state()
        assert twin([0, 0])[0] == 100
    assert accumulator([0, 0])[0] == 103
    assert ttf.load(tmp_path / "model.so")([0, 0])[0] == 100


@pytest.mark.parametrize("offset", [0, 4, 16, 48])
def test_a_large_input_is_read_where_it_is(offset):
    """TVM's own kernel for `cumsum`, and ours for the rest, on any alignment that an array can have."""

    def body(bb, x, total):
        return [x, bb.emit(relax.op.cumsum(x, 0)), bb.emit(relax.op.add(x, total)), x]

    size, outputs = 1 << 16, [vector(name, 1 << 16) for name in ("same", "sums", "more")]
    model = ttf.build(module(body, [vector("x", size)], outputs, {"last": np.zeros(size, np.float32)}))
    assert model.manifest.borrows_inputs
    x = arrays.aligned_bytes(4 * size + offset)[offset:].view(np.float32)
    for value, last in ((1, 0), (2, 1)):
        x[:] = value
        same, sums, more = model(x)
        assert not np.shares_memory(same, x) and (same == value).all() and (more == value + last).all()
        np.testing.assert_array_equal(sums, np.cumsum(x))


def test_a_large_input_is_neither_copied_nor_kept():
    model, x = adder(np.ones(1 << 16)), np.ones(1 << 16, np.float32)
    tracemalloc.start()
    try:
        result = model(x)
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 2
    finally:
        tracemalloc.stop()
    assert (result == 2).all()
    watched = weakref.ref(x)
    del x
    assert watched() is None


def test_running_out_of_memory_is_an_error(build):
    def body(bb, x):
        return [bb.emit(relax.op.ones([x.ty.shape[0] * 2**45], "float32"))]

    model = build(module(body, [vector("x")], [vector("y")]))
    with pytest.raises(ttf.RunError, match="not enough memory"):
        model([1, 2])
    assert model([]).size == 0


def test_calls_from_many_threads(accumulator):
    model = adder(np.arange(50_000), threads=2)

    def work(seed):
        for step in range(50):
            x = np.full(50_000, 100 * seed + step, np.float32)
            assert_array_equal(model(x), x + np.arange(50_000))
            accumulator([1, 0])

    with ThreadPoolExecutor(4) as callers:
        list(callers.map(work, range(4)))
    assert accumulator([0, 0])[0] == 300


def test_profile_times_kernels_and_leaves_the_state(accumulator):
    profile = accumulator.profile({"x": [1, 2]}, repeat=3)
    assert profile
    assert all(kernel.calls >= 1 and not kernel.name.startswith("vm.") for kernel in profile)
    assert profile[0].name in str(profile)
    assert accumulator([0, 0])[0] == 100


def tasks_seen(count):
    """Ask TVM how many tasks a parallel loop would be cut into."""
    name = "_ZN3tvm7runtime9threading14MaxConcurrencyEv"
    serial = pool.libraries.runtime[name]
    return pool.call(count, lambda: 1 if serial() == 1 else tvm.runtime.num_threads(), ())


def test_on_the_vm_each_call_gets_its_own_thread_count_and_nothing_is_pinned():
    def work():
        allowed = os.sched_getaffinity(0)
        counts = [1, 2, 1, len(allowed) + 2, 2]
        assert [tasks_seen(count) for count in counts] == counts
        assert os.sched_getaffinity(0) == allowed

    with ThreadPoolExecutor(1) as other:
        other.submit(work).result()


def test_the_default_thread_count(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setenv("TVM_NUM_THREADS", "3")
    assert (threads.resolve(None), threads.resolve(5)) == (3, 5)
    monkeypatch.delenv("TVM_NUM_THREADS")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {1, 3, 5, 7})
    for quotas, expected in [([], 4), ([8.0, 2.5], 2), ([0.1], 1)]:
        monkeypatch.setattr(threads, "_quotas", lambda quotas=quotas: quotas)
        assert threads.resolve(None) == expected
    for bad in (0, -1, 1.5, "2", True):
        with pytest.raises(ttf.UsageError, match="positive integer"):
            threads.resolve(bad)


def test_quotas_of_both_cgroup_versions(tmp_path):
    files = {
        "groups": "4:memory:/a\n2:cpu,cpuacct:/a\n0::/pod/job\n",
        "cpu,cpuacct/cpu.cfs_quota_us": "-1\n",
        "cpu,cpuacct/cpu.cfs_period_us": "100000\n",
        "cpu,cpuacct/a/cpu.cfs_quota_us": "300000\n",
        "cpu,cpuacct/a/cpu.cfs_period_us": "100000\n",
        "pod/cpu.max": "150000 100000\n",
        "pod/job/cpu.max": "max 100000\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(threads._quotas(tmp_path, tmp_path / "groups")) == [3, 1.5]


def test_a_model_works_in_forked_and_spawned_processes(tmp_path):
    adder(np.ones(1 << 20)).save(tmp_path / "model.so")
    script = """
        import multiprocessing, os, sys
        import numpy as np, tvm_tf_frontend as ttf
        model, x = ttf.load(sys.argv[1], threads=2), np.ones(1 << 20, np.float32)
        assert model(x).min() == 2
        if (child := os.fork()) == 0:
            os._exit(int(model(x).min()))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        for method in ("fork", "spawn"):
            with multiprocessing.get_context(method).Pool(1) as pool:
                print(pool.apply(model, [x]).min())
    """
    assert python(script, tmp_path / "model.so").split() == ["2", "2.0", "2.0"]


def plain_module():
    rows = tirx.Var("rows", "int64")
    x, w = (
        relax.Var("x", relax.TensorType([rows, 2], "int64")),
        relax.Var("w", relax.TensorType([2], "int64")),
    )
    bb = relax.BlockBuilder()
    with bb.function("main", [x, w], attrs={"num_input": 1}):
        bb.emit_func_output([bb.emit(x * w)])
    return bb.get()


def test_build_takes_any_relax_module():
    mod, x, w = plain_module(), np.array([[1, 2]]), np.array([2**40, 3])
    fed = ttf.build(mod)
    assert [(spec.name, spec.shape) for spec in fed.inputs] == [("x", ("rows", 2)), ("w", (2,))]
    assert_array_equal(fed.run({"x": x, "w": w})["output_0"], x * w)
    for value in (w, tvm.runtime.tensor(w)):
        assert_array_equal(ttf.build(mod, params={"w": value})(x), x * w)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"params": {"v": np.ones(2)}}, "'v', which is not a parameter"),
        ({"params": {"w": np.ones(2)}}, r"must be int64\[2\], but is float64\[2\]"),
        ({"params": {"w": np.arange(3)}}, r"but is int64\[3\]"),
        ({"target": "opencl"}, "not 'opencl'"),
        ({"precision": "int4"}, "precision must be"),
        ({"threads": 0}, "positive integer"),
    ],
)
def test_build_refuses(options, message):
    with pytest.raises(ttf.UsageError, match=message):
        ttf.build(plain_module(), **options)


def test_build_wants_a_module():
    with pytest.raises(ttf.UsageError, match="takes a Relax IRModule"):
        ttf.build((plain_module(), {}))
