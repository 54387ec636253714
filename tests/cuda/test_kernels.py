"""Attention, narrow weights, halves between layers and the choice of tiles, on the GPU."""

import itertools
import pickle
import re

import numpy as np
import pytest
import tensorflow as tf

import tvm_tf_frontend as ttf
from tvm_tf_frontend.compiler.cuda.routine import Unit

from ..compiler.test_attention import FORMS, LENGTH, of_any_length, operands, plain
from ..quantise.support import normal, traced
from . import emulator
from .support import sources


def compiled(function, **options):
    with sources() as found:
        return ttf.compile(function, "cuda", **options), found[0]


def assert_close(actual, expected):
    for pair in zip(actual, expected, strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-4, atol=2e-5)


def test_every_form_of_attention_is_one_kernel(device):
    def function(q, k, v):
        # Each has its own queries, or they would share their scores.
        return [form(q + n, k, v[..., : 21 - n % 2]) for n, form in enumerate(FORMS.values())]

    arrays = [x[:1, :2] for x in operands(70)]
    model, source = compiled(traced(function, *arrays))
    assert source.count("  attention(") == len(FORMS) and "tiled_product" not in source
    assert_close(model(*arrays), function(*arrays))


def test_attention_over_any_length_in_linear_memory(device, tmp_path):
    function = of_any_length(FORMS["causal"])
    compiled(function)[0].save(tmp_path / "model.so")
    model = ttf.load(tmp_path / "model.so", memory_limit=6 * 400**2 * 4 // 2)
    for lengths in [(400, 400), (1, 1), (3, 193), (64, 5), (0, 4), (5, 0)]:
        assert_close([model(*operands(*lengths))], [function(*operands(*lengths))])


def test_rows_of_attention_that_are_masked_or_not_finite(device):
    mask, bias = normal(40, LENGTH) > 0, normal(40, LENGTH, seed=1)
    mask[0], mask[1, :200], mask[4], mask[2:4, 7], mask[5, 7] = False, False, False, True, False
    bias[2, 7], bias[3, 7], bias[4, 7], bias[5, 7] = np.nan, np.inf, np.inf, np.inf

    def function(q, k, v, mask, bias):
        afters = [lambda x: x, lambda x: tf.where(mask, x, 0)]
        cases = enumerate((masked, after) for masked in (-np.inf, -1e9) for after in afters)
        return [
            plain(q + n, k, v, lambda x, m=m: tf.where(mask, x, m) + bias, after) for n, (m, after) in cases
        ]

    arrays = [*(x[:1, :1] for x in operands(40)), mask, bias]
    model, source = compiled(traced(function, *arrays))
    assert source.count("  attention(") == 4
    assert_close(model(*arrays), function(*arrays))


@pytest.mark.parametrize(
    ("storage", "bytes_each"),
    [("int4", 0.6), *(pytest.param(*x, marks=pytest.mark.slow) for x in [("int8", 1.1), ("float16", 2)])],
)
def test_narrow_weights_are_those_of_the_cpu(device, storage, bytes_each):
    table, matrix, filters = normal(300, 128), normal(128, 256, seed=1), normal(3, 3, 32, 32, seed=2)

    def function(ids):
        rows, right = tf.gather(table, ids), tf.constant(matrix)
        return (
            rows[:1] @ right,
            rows @ right,
            tf.nn.conv2d(tf.reshape(rows, [1, 6, 6, 32]), filters, 1, "SAME"),
        )

    ids = np.arange(9, dtype="int32") * 30
    model, on_cpu = (
        ttf.compile(traced(function, ids), target, weights=storage) for target in ("cuda", "llvm")
    )
    for ours, theirs, exact in zip(model(ids), on_cpu(ids), function(ids), strict=True):
        assert 0 < np.abs(ours - exact).max() < 0.3 * np.abs(exact).max()
        np.testing.assert_allclose(ours, theirs, atol=2e-3)
    stored = sum(weight.nbytes for weight in model._library.weights)
    assert stored < 1.02 * bytes_each * (table.size + matrix.size + filters.size)


def residual_network(x):
    x = tf.nn.relu(tf.nn.conv2d(x, normal(3, 3, 3, 16) / 5, 1, "SAME"))
    inner = tf.nn.relu(tf.nn.conv2d(x, normal(3, 3, 16, 16, seed=1) / 12, 1, "SAME"))
    y = x + tf.nn.conv2d(inner, normal(1, 1, 16, 16, seed=2) / 4, 1, "SAME")
    return y, tf.reshape(y, [-1, 32]) @ normal(32, 8, seed=3)


def test_activations_stay_in_float16_and_results_in_float32(device):
    x = normal(1, 8, 8, 3)
    model, source = compiled(traced(residual_network, x), precision="float16")
    written = re.findall(r"cuda_(?:conv|matmul)_\w+\(.*Out<(\w+)>", source)
    assert written == ["__half", "__half", "float", "float"]
    results = model(x)
    for ours, exact in zip(results, residual_network(x), strict=True):
        assert np.abs(ours - exact).max() < 3e-3 * np.abs(exact).max()
    assert (results[0] != results[0].astype("float16")).mean() > 0.9


@pytest.mark.parametrize("precision", ["float32", pytest.param("float16", marks=pytest.mark.slow)])
def test_a_gpu_picks_the_fastest_tiles_and_all_give_the_same_sums(counters, monkeypatch, precision):
    def marked(unit):
        """Each kernel gives its own number as the first result."""
        numbers = itertools.count()
        return re.sub(
            r"float sum\) {", lambda m: f"{m[0]} if (!m && !n) sum = {next(numbers)};", source_of(unit)
        )

    source_of, x, matrix = Unit.source, normal(130, 72), normal(72, 136, seed=1)
    monkeypatch.setattr(Unit, "source", marked)
    model, source = compiled(traced(lambda x: x @ matrix, x, unknown=1), precision=precision, tune=True)
    names, sums = re.findall(r"\) (cuda_matmul_\w+)\(", source), []
    assert len(names) >= 3
    for number, fastest in enumerate(names):
        fresh = pickle.loads(pickle.dumps(model))  # A new copy of the code has made no choice yet.
        fresh(x[:0])
        with emulator.timing({name: 1e-3 if name == fastest else 1 for name in names}):
            first = fresh(x)
        counters.reset()
        assert first[0, 0] == fresh(x)[0, 0] == number and counters.launches <= 2
        sums.append(first.flat[1:])
    assert all(np.array_equal(each, sums[0]) for each in sums)
    assert np.abs(sums[0] - (x @ matrix).flat[1:]).max() < (0.05 if precision == "float16" else 1e-4)
