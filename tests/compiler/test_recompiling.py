"""Compiling again: the cache gives the right code or none, and the bytes never depend on it."""

import os
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import tvm
from tvm import tirx
from tvm.relax import op

import tvm_tf_frontend as ttf
from tvm_tf_frontend import compiler
from tvm_tf_frontend.compiler.cpu import content, function, general, units
from tvm_tf_frontend.compiler.cpu.backend import CpuBackend
from tvm_tf_frontend.compiler.ir import dims, scalar
from tvm_tf_frontend.compiler.ir.graph import Anchor, Node
from tvm_tf_frontend.compiler.passes.fuse import FusedKernel
from tvm_tf_frontend.symbolic import algebra as ix

from .support import assert_close, const, conv, convolve, module, random

RNG = np.random.default_rng(0)
X, W = random(RNG, (5, 12)), random(RNG, (12, 12))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TVM_TF_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def work(monkeypatch):
    """What has been generated in Python or compiled by LLVM."""
    done, generate, to_llvm = [], function.generate, units.to_llvm
    monkeypatch.setattr(function, "generate", lambda *args: done.append("generated") or generate(*args))
    monkeypatch.setattr(units, "to_llvm", lambda name, *args: done.append(name) or to_llvm(name, *args))
    return done


def dense(weights=W, **options):
    mod = module(lambda emit, x: op.nn.relu(emit(op.matmul(x, const(weights)))), [X], [["n"]])
    return ttf.build(mod, **options)


def layers():
    """Two symbols, shape arithmetic, and a kernel that TVM lowers."""

    def forward(emit, x, y):
        product = emit(op.matmul(emit(op.concat([x, y])), const(W)))
        return op.cumsum(emit(op.concat([emit(op.tanh(product)), y, x, y])), 0)

    return ttf.build(module(forward, [X, X], [["n"], ["m"]]))


def recurrence(weights):
    import tensorflow as tf  # late, since a subprocess imports this file

    @tf.function(input_signature=[tf.TensorSpec([None, 12])], autograph=False)
    def forward(x):
        return tf.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, tf.tanh(x @ weights)), (0, x))[1]

    return forward


def saved(model, path):
    model.save(path)
    return path.read_bytes()


def test_new_weights_need_no_new_code(work):
    ttf.compile(recurrence(W))
    assert {"generated", "host"} <= set(work)
    work.clear()
    model = ttf.compile(retrained := recurrence(W.T / 4))
    assert not work
    assert_close(model(X), retrained(X).numpy(), 1e-5)


def test_a_kernel_serves_another_model_with_its_symbols_in_other_places(work):
    a, b = random(RNG, (3, 7)), random(RNG, (7, 5))
    ttf.build(module(lambda emit, a, b: op.matmul(a, b), [a, b], ["nk", "km"]))
    work.clear()
    model = ttf.build(module(lambda emit, b, a: op.matmul(a, b), [b, a], ["nk", "mn"]))
    assert "generated" not in work
    assert_close(model(b, a), a @ b)


def test_a_size_that_the_schedule_derives(work):
    x, w = random(RNG, (1, 9, 14, 32)), random(RNG, (3, 3, 32, 32))
    settings = (1, 1), (1, 1), [(1, 1), (1, 1)]
    mod = module(lambda emit, x: conv(x, const(w), *settings), [x], [[None, "h", "w"]])
    ttf.build(mod)
    work.clear()
    model = ttf.build(mod)
    assert not work and any(name.startswith("winograd") for name in model.manifest.kernels)
    assert_close(model(x), convolve(x, w, *settings), 6e-6)


def test_the_bytes_are_the_same_cold_warm_damaged_and_off(folder, tmp_path, monkeypatch):
    path = tmp_path / "model.so"
    cold = saved(layers(), path)
    assert saved(layers(), path) == cold
    for entry in sorted(folder.iterdir())[::2]:
        entry.write_bytes(entry.read_bytes()[:-100])
    assert saved(layers(), path) == cold
    assert_close(ttf.load(path)(X, X[:2])[0], np.tanh(X @ W)[0], 1e-5)
    monkeypatch.setenv("TVM_TF_CACHE", "0")
    assert saved(layers(), path) == cold


def test_the_bytes_are_the_same_in_another_process(tmp_path):
    script = f"from {__name__} import layers; layers().save({str(tmp_path / 'other.so')!r})"
    environment = {**os.environ, "TVM_TF_CACHE": "0", "PYTHONHASHSEED": "1"}
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=Path(__file__).parents[2], check=True)
    assert saved(layers(), tmp_path / "model.so") == (tmp_path / "other.so").read_bytes()


def test_the_callers_pass_context_does_not_reach_the_cache(tmp_path):
    with tvm.transform.PassContext(disabled_pass=["tirx.SkipAssert"]):
        dense()
    warm = saved(dense(), tmp_path / "model.so")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TVM_TF_CACHE", "0")
        assert saved(dense(), tmp_path / "model.so") == warm


@pytest.mark.parametrize("linker", ["absent", "broken"])
def test_without_a_working_linker_the_jit_runs_it(tmp_path, monkeypatch, linker):
    dense()
    monkeypatch.setenv("CC", "false")
    if linker == "absent":
        monkeypatch.setenv("PATH", str(tmp_path))
    model = dense()
    assert_close(model(X), np.maximum(X @ W, 0))
    with pytest.raises(ttf.BuildError, match="link"):
        model.save(tmp_path / "model.so")


def test_the_key_covers_the_target_the_compiler_and_its_settings(monkeypatch):
    def key(target="x86-64-v3"):
        return CpuBackend(compiler.resolve_target(target), compiler.Options()).builder.key("content")

    named = {"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "x86-64-v3"}
    keys = [key(), key("x86-64-v2"), key({**named, "mattr": ["+gfni"]}), key({**named, "fast-math": True})]
    assert key(named) == keys[0]
    changes = [
        (units, "_SOURCE"),
        (tvm, "__version__"),
        (function, "WORTH_THREADS"),
        (general, "WORTH_THREADS"),
    ]
    for owner, name in changes:
        monkeypatch.setattr(owner, name, getattr(owner, name) * 2)
        keys.append(key())
    assert len(set(keys)) == len(keys)


def test_the_key_of_tir_tells_close_constants_apart():
    backend = CpuBackend(compiler.resolve_target("llvm"), compiler.Options())
    backend._split()
    values = [0.0, -0.0, 0.1, np.nextafter(0.1, 1), 5e-324, np.inf, -np.inf, np.nan]
    bodies = [tirx.Evaluate(tirx.FloatImm("float64", float(value))) for value in values]
    functions = [{tvm.ir.GlobalVar("f"): tirx.PrimFunc([], body)} for body in bodies]
    with backend.builder:
        for each in functions:
            backend._add_unit("general", tvm.IRModule, each)
    assert len({unit.key for unit in backend._units}) == len(values)


@dataclass(eq=False, repr=False)
class Novel(Anchor):
    setting: object


def size(name="n"):
    return dims.from_tir(tirx.Var(name, "int64"))


def kernel(n, m, *, factor=2.0, slot=0, setting=1, operand=(4, 3), dtype="float32"):
    row, column = ix.axis(("position", 0), n), ix.fresh_axis(m)
    source = Node(operand, dtype, ())
    product = scalar.load(slot, [row * m + column], "float32"), scalar.const(factor, "float32")
    anchor = Novel((n, m), "float32", (source,), setting)
    return FusedKernel(anchor, (n, m), ix.intern("mul", product, "float32"), row, 0, (source,), anchor, ())


def test_content_ignores_names_and_the_identity_of_symbols():
    n, m = size(), size()
    first, second = content.of(kernel(n, m)), content.of(replace(kernel(m, n), names=("other",)))
    assert first.digest == second.digest and first.kernel.body is second.kernel.body
    assert [*first.arguments.values()] == [n, m] and [*second.arguments.values()] == [m, n]


def test_content_tells_apart_all_that_a_generator_can_read():
    n, m = size(), size()
    plain = kernel(n, m)
    kernels = [plain, kernel(n, n), kernel(n, 2 * m), kernel(n, 3), kernel(n, ix.symbol(m, is_size=False))]
    kernels += [kernel(n, m, factor=factor) for factor in (0.0, -0.0, np.nan, 2.0000002)]
    kernels += [kernel(n, m, setting=setting) for setting in (True, 1.0, "1", (1,), [1], None, n, m)]
    kernels += [kernel(n, m, slot=1), kernel(n, m, operand=(3, 4)), kernel(n, m, dtype="float16")]
    changes = {"offset": 5, "address": 0, "domain": (m, n), "anchor": None, "inputs": plain.inputs * 2}
    changes["output"] = Node((n, m), "float16", ())
    kernels += [replace(plain, **{name: value}) for name, value in changes.items()]
    assert len({content.of(each).digest for each in kernels}) == len(kernels)


def test_content_refuses_what_it_cannot_describe():
    with pytest.raises(TypeError, match="ndarray"):
        content.of(kernel(2, 3, setting=np.ones(3)))
