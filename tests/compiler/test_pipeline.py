"""Any Relax module builds: what the graph cannot express is left to TVM, in its place."""

import weakref

import ml_dtypes
import numpy as np
import pytest
from tvm import relax, tirx
from tvm.relax import op

import tvm_tf_frontend as ttf
from tvm_tf_frontend import compiler

from .support import assert_close, const, load, random, run

X = random(np.random.default_rng(0), (5, 12))


def compiled(mod):
    return load(ttf.build(mod))


@pytest.mark.parametrize("is_large", [False, True])
def test_dead_arrays_are_freed_before_large_weights_are_packed(monkeypatch, is_large):
    monkeypatch.setattr(compiler.pipeline, "_WORTH_COLLECTING", X.size + (not is_large))
    with compiler.pipeline.without_collecting():
        cycle = [X.copy()]
        cycle.append(cycle)
        array = weakref.ref(cycle[0])
        del cycle
        run(lambda emit, x: op.add(x, const(X)), [X])
        assert (array() is None) == is_large


def test_operators_without_a_generator():
    def function(emit, x):
        halves = emit(op.split(emit(op.reshape(emit(op.nn.relu(x)), [10, 6])), 2))
        return relax.Tuple([op.argmax(emit(op.exp(emit(halves[1]))), 0), op.cumsum(x, 1)])

    places, sums = run(function, [X])
    np.testing.assert_array_equal(places, np.maximum(X, 0).reshape(10, 6)[5:].argmax(0))
    assert_close(sums, X.cumsum(1))


def test_branches_read_what_was_fused_outside():
    flag, x = (
        relax.Var("flag", relax.TensorType([], "bool")),
        relax.Var("x", relax.TensorType(X.shape, "float32")),
    )
    builder = relax.BlockBuilder()
    with builder.function("main", [flag, x]):
        weights = builder.emit(const(X))
        flipped = builder.emit(op.permute_dims(builder.emit(op.add(x, x))))
        branch = relax.If(flag, op.matmul(flipped, weights), op.tanh(op.matmul(flipped, x)))
        builder.emit_func_output(builder.emit(branch))
    main = compiled(builder.get())
    assert_close(main(np.array(True), X), 2 * X.T @ X)
    assert_close(main(np.array(False), X), np.tanh(2 * X.T @ X), 1e-5)


def test_a_match_cast_still_checks():
    x = relax.Var("x", relax.TensorType([tirx.Var("n", "int64"), 12], "float32"))
    builder = relax.BlockBuilder()
    with builder.function("main", [x]):
        fixed = builder.match_cast(builder.emit(op.add(x, x)), relax.TensorType(X.shape, "float32"))
        builder.emit_func_output(builder.emit(op.multiply(fixed, const(X))))
    main = compiled(builder.get())
    assert_close(main(X), 2 * X * X)
    with pytest.raises(RuntimeError, match="mismatch"):
        main(X[:2])


def test_a_view_keeps_its_memory_from_being_reused():
    def function(emit, x):
        view = emit(op.reshape(emit(op.exp(x)), [12, 5]))
        others = emit(op.cumsum(emit(op.tanh(emit(op.cumsum(emit(op.tanh(x)), 1)))), 1))
        return op.matmul(others, emit(op.cumsum(view, 0)))

    expected = np.tanh(np.tanh(X).cumsum(1)).cumsum(1) @ np.exp(X).reshape(12, 5).cumsum(0)
    assert_close(run(function, [X]), expected, 1e-5)


@pytest.mark.parametrize("dtype", ["float16", ml_dtypes.bfloat16])
def test_halves_are_rounded_after_each_op(dtype):
    x = np.append(X, [np.nan, np.inf, -0.0]).astype(dtype)
    actual = run(lambda emit, x: op.subtract(emit(op.multiply(x, x)), x), [x])
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(actual.astype("float32"), (x * x - x).astype("float32"))


@pytest.mark.parametrize("target", ["pentium-9", {"kind": "abacus"}])
def test_an_unknown_target_says_what_is_known(target):
    with pytest.raises(ttf.UsageError, match="x86-64-v3"):
        compiler.resolve_target(target)
