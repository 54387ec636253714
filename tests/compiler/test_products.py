"""Matrix products and convolutions on random shapes."""

import re

import numpy as np
import pytest
from tvm import relax
from tvm.relax import op

from tvm_tf_frontend.compiler.cpu import tir, units

from .support import (
    INSTRUCTION_SETS,
    assert_close,
    build,
    const,
    conv,
    convolve,
    kinds,
    load,
    random,
    run,
    runs_here,
)

TARGETS = ["llvm", "llvm", "llvm", "x86-64-v3", "x86-64"]


def seeds(fast, slow):
    return [*range(fast), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(fast, slow))]


def pick(rng, *options):
    return options[rng.integers(len(options))]


def names(rng, labels):
    return [label if rng.random() < 0.35 else None for label in labels]


@pytest.mark.parametrize("seed", seeds(26, 400))
def test_matmul(seed):
    rng = np.random.default_rng(seed)
    dtype = pick(rng, "float32", "float32", "float32", "float64", "int32")
    m, k, n = (pick(rng, 1, 2, 3, 7, 16, 33, 64, 100, 257, 1100) for _ in range(3))
    batch = pick(rng, (), (), (3,), (2, 3)) if m * k * n < 1e7 else ()
    b_batch = tuple(pick(rng, size, 1) for size in batch)
    a, b, bias = (
        random(rng, (*batch, m, k), dtype),
        random(rng, (*b_batch, k, n), dtype),
        random(rng, [n], dtype),
    )
    is_constant, flips = rng.random() < 0.4, rng.random(2) < 0.3
    rows, terms, columns = names(rng, "m") + ([None, None] if is_constant else names(rng, "kn"))
    order = [*range(len(batch)), len(batch) + 1, len(batch)]

    def given(array, labels, flip):
        labels = [None] * len(batch) + labels
        return (array.transpose(order).copy(), [labels[i] for i in order]) if flip else (array, labels)

    operands = [given(a, [rows, terms], flips[0]), given(b, [terms, columns], flips[1]), (bias, [columns])]

    def function(emit, x, y, z):
        y = const(operands[1][0]) if is_constant else y
        x, y = (emit(op.permute_dims(t, order)) if flip else t for t, flip in zip((x, y), flips, strict=True))
        return op.add(emit(op.matmul(x, y)), z)

    actual = run(function, *zip(*operands, strict=True), target=pick(rng, *TARGETS))
    assert_close(actual, a.astype("float64") @ b + bias, 1e-14 if dtype != "float32" else 3e-6)


@pytest.mark.parametrize("seed", seeds(32, 450))
def test_convolution(seed):
    rng = np.random.default_rng(seed)
    rank, dtype = pick(rng, 1, 2, 2, 2, 3), pick(rng, "float32", "float32", "float32", "float64")
    groups = pick(rng, 1, 1, 1, 2, 5, 19, 32)
    channels, columns = (pick(rng, 1, 3, 8, 12, 17, 40, 70) if groups < 6 else 1 for _ in range(2))
    columns = pick(rng, columns, columns, 2)
    window, strides, dilations = (
        [pick(rng, *options) for _ in range(rank)] for options in [(1, 2, 3, 5), (1, 1, 2, 3), (1, 1, 1, 2)]
    )
    padding = [(pick(rng, 0, 1, 2), pick(rng, 0, 1, 3)) for _ in range(rank)]
    sizes = [
        (k - 1) * d + pick(rng, 1, 4, 9, 30 if rank < 3 else 2)
        for k, d in zip(window, dilations, strict=True)
    ]
    x = random(rng, (pick(rng, 1, 3), *sizes, groups * channels), dtype)
    w = random(rng, (*window, channels, groups * columns), dtype)
    is_constant, activation = rng.random() < 0.7, pick(rng, None, "tanh")

    def function(emit, image, weights):
        result = emit(conv(image, const(w) if is_constant else weights, strides, dilations, padding, groups))
        return op.tanh(emit(op.multiply(result, relax.const(0.05, dtype)))) if activation else result

    expected = convolve(x, w, strides, dilations, padding, groups)
    actual = run(function, [x, w], [names(rng, "ndhw"[: rank + 1])], pick(rng, *TARGETS), winograd=False)
    assert_close(actual, np.tanh(expected * 0.05) if activation else expected, 5e-6)


@pytest.mark.parametrize("seed", seeds(6, 60))
def test_winograd(seed):
    rng = np.random.default_rng(seed)
    channels, columns = pick(rng, 40, 64, 99), pick(rng, 48, 64, 150)
    x = random(rng, (pick(rng, 1, 2), pick(rng, 8, 14, 29), pick(rng, 7, 16, 30), channels))
    w, padding = (
        random(rng, (3, 3, channels, columns)),
        [(pick(rng, 0, 1), pick(rng, 1, 2)) for _ in range(2)],
    )
    expected = convolve(x, w, (1, 1), (1, 1), padding)
    residual, labels = random(rng, expected.shape[-1:]), names(rng, "nhw")

    def function(emit, image, other):
        return op.add(emit(conv(image, const(w), (1, 1), (1, 1), padding)), other)

    target = pick(rng, *TARGETS)
    compiled = build(function, [x, residual], [labels], target if runs_here(target) else "llvm")
    assert kinds(compiled) == ["winograd"]
    assert_close(load(compiled)(x, residual), expected + residual, 6e-6)


@pytest.mark.parametrize(
    ("size", "dilations", "labels"), [((24, 32), (2, 2), ""), ((29, 37), (3, 2), ""), ((5, 2), (2, 4), "nhw")]
)
def test_dilated_winograd(size, dilations, labels):
    rng, padding = np.random.default_rng(0), [(step, step) for step in dilations]
    x, w = random(rng, (2, *size, 64)), random(rng, (3, 3, 64, 72))
    compiled = build(lambda _, image: conv(image, const(w), (1, 1), dilations, padding), [x], [labels])
    assert kinds(compiled) == ["winograd"]
    assert_close(load(compiled)(x), convolve(x, w, (1, 1), dilations, padding), 6e-6)


def test_winograd_can_be_turned_off():
    x, w = np.ones((1, 16, 16, 64), "float32"), np.ones((3, 3, 64, 64), "float32")
    compiled = build(lambda _, x: conv(x, const(w), (1, 1), (1, 1), [(0, 0)] * 2), [x], winograd=False)
    assert kinds(compiled) == ["gemm"]


@pytest.mark.parametrize("seed", seeds(10, 100))
def test_transposed_convolution(seed):
    rng = np.random.default_rng(seed)
    window, strides = ([pick(rng, *options) for _ in range(2)] for options in [(1, 2, 3, 4), (1, 2, 2, 3)])
    crops = [min(pick(rng, 0, 1), k - 1) for k in window]
    x = random(rng, (2, pick(rng, 2, 5), pick(rng, 3, 20), pick(rng, 1, 6, 20)))
    w, is_constant = random(rng, (*window, pick(rng, 1, 5, 32), x.shape[-1])), rng.random() < 0.6
    sizes = [(n - 1) * s + k for n, s, k in zip(x.shape[1:], strides, window, strict=False)]
    expected = np.zeros((2, *sizes, w.shape[2]))
    for i, j in np.ndindex(*window):
        expected[:, i :: strides[0], j :: strides[1]][:, : x.shape[1], : x.shape[2]] += x @ w[i, j].T

    def function(emit, image, weights):
        layouts = {"data_layout": "NHWC", "kernel_layout": "HWOI"}
        return op.nn.conv2d_transpose(
            image, const(w) if is_constant else weights, strides, [*crops, 0, 0], **layouts
        )

    assert_close(run(function, [x, w], [names(rng, "nhw")]), expected[:, crops[0] :, crops[1] :])


@pytest.mark.parametrize("constant", [True, False])
def test_one_build_serves_every_number_of_rows(constant):
    rng = np.random.default_rng(0)
    w = random(rng, (900, 200))
    arrays = [random(rng, (1, 900)), w]
    product = load(build(lambda _, x, y: op.matmul(x, const(w) if constant else y), arrays, [["m"]]))
    for rows in [*range(15), 97, 400]:
        x = random(rng, (rows, 900))
        assert_close(product(x, w), x.astype("float64") @ w, 3e-6)


@pytest.mark.parametrize(("rows", "terms", "columns"), [(1, 771, 200), (4, 5003, 37), (2, 7, 20000)])
def test_few_rows_read_large_weights_as_several_streams(rows, terms, columns):
    rng = np.random.default_rng(0)
    x, w = random(rng, (rows, terms)), random(rng, (terms, columns))
    assert_close(run(lambda _, x: op.matmul(x, const(w)), [x]), x.astype("float64") @ w, 3e-6)


def test_sum_of_no_terms_is_zero():
    arrays = [np.ones((5, 0), "float32"), np.ones((0, 20), "float32")]
    actual = run(lambda _, a, b: op.matmul(a, b), arrays, [[None, "k"], ["k"]])
    np.testing.assert_array_equal(actual, np.zeros((5, 20)))


def test_depthwise_with_a_wide_border():
    rng = np.random.default_rng(0)
    x, w = random(rng, (1, 300, 20)), random(rng, (3, 1, 20))
    arguments = (1,), (100,), [(100, 100)], 20
    assert_close(run(lambda _, image: conv(image, const(w), *arguments), [x]), convolve(x, w, *arguments))


def test_infinity_stays_within_the_window():
    x, w = np.ones((1, 64, 1), "float32"), np.ones((5, 1, 1), "float32")
    x[0, 30] = np.inf
    actual = run(lambda _, image: conv(image, const(w), (1,), (1,), [(2, 2)]), [x])
    np.testing.assert_array_equal(actual, convolve(x, w, (1,), (1,), [(2, 2)]))


@pytest.mark.parametrize("target", INSTRUCTION_SETS)
def test_a_network_on_each_instruction_set(target):
    rng = np.random.default_rng(1)
    x, same = random(rng, (2, 15, 17, 3)), [(1, 1)] * 2
    layers = [
        (random(rng, shape) / 8, groups)
        for shape, groups in [
            ((3, 3, 3, 43), 1),
            ((3, 3, 1, 43), 43),
            ((3, 3, 43, 50), 1),
            ((3, 3, 50, 2), 1),
        ]
    ]

    def function(emit, value):
        for w, groups in layers:
            value = emit(op.tanh(emit(conv(value, const(w), (1, 1), (1, 1), same, groups))))
        return op.nn.softmax(emit(op.sum(value, [1, 3])))

    expected = x
    for w, groups in layers:
        expected = np.tanh(convolve(expected, w, (1, 1), (1, 1), same, groups))
    powers = np.exp(expected.sum((1, 3)))
    assert_close(run(function, [x], [["n"]], target), powers / powers.sum(1, keepdims=True), 3e-5)


@pytest.mark.parametrize("target", INSTRUCTION_SETS)
def test_llvm_does_not_unroll_a_tiled_loop(monkeypatch, target):
    """It would if it saw through `tir.opaque`, and compiling would take up to ten times as long."""
    written, multiply_add = [], tir.multiply_add
    monkeypatch.setattr(tir, "multiply_add", lambda *args: written.append(args) or multiply_add(*args))
    rng = np.random.default_rng(0)
    x, w = random(rng, (1, 8, 26, 4)), random(rng, (3, 3, 4, 16))
    modules, to_llvm = [], units.to_llvm
    monkeypatch.setattr(units, "to_llvm", lambda *args: modules.append(to_llvm(*args)) or modules[-1])
    monkeypatch.setenv("TVM_TF_CACHE", "0")
    build(lambda _, x: conv(x, const(w), (1, 1), (1, 1), [(0, 0)] * 2), [x], target=target)
    code = "".join(module.inspect_source("ll") for module in modules)
    assert 0 < len(re.findall(r"call .*@llvm\.fmuladd", code)) <= len(written)
