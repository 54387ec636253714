"""Attention is one kernel however it is written, and gives TensorFlow's answer."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tvm_tf_frontend as ttf

from ..quantise.support import X86, normal, runnable, traced
from .support import kinds

LENGTH = 203


def plain(q, k, v, before=lambda x: x, after=lambda x: x):
    return after(tf.nn.softmax(before(tf.matmul(q, k, transpose_b=True) / 4))) @ v


def causal(scores):
    rows, columns = (tf.range(tf.shape(scores)[axis]) for axis in (-2, -1))
    return tf.where(rows[:, None] >= columns, scores, -np.inf)


def keys_first(q, k, v):
    return tf.einsum("bhsd,bhst->bhdt", v, tf.nn.softmax(tf.einsum("bhsd,bhtd->bhst", k, q), 2))


def grouped(q, k, v):
    scores = tf.einsum("bgtd,bsd->bgts", q, k[:, 0])
    return tf.einsum("bgts,bsd->btgd", tf.nn.softmax(causal(scores)), v[:, 0])


def padding(k):
    return k[:, :1, None, :, 0] > -1


FORMS = {
    "plain": plain,
    "causal": lambda q, k, v: plain(q, k, v, causal),
    "keys first": keys_first,
    "grouped queries": grouped,
    "capped, with a bias": lambda q, k, v: plain(
        q, k, v, lambda x: tf.tanh(x) * 9 + q[..., :1] * k[..., None, :, 1]
    ),
    "masked by a product": lambda q, k, v: plain(q, k, v, after=lambda x: x * tf.cast(padding(k), "float32")),
}


def check(function, arrays, unknown=0, target="llvm", **options):
    model = ttf.compile(
        function if unknown is None else traced(function, *arrays, unknown=unknown), target, **options
    )
    assert "attention" in kinds(model)
    np.testing.assert_allclose(runnable(model)(*arrays), function(*arrays), rtol=1e-4, atol=2e-5)
    return model


def operands(queries=LENGTH, keys=LENGTH):
    return [normal(2, 3, queries, 16), normal(2, 3, keys, 16, seed=1), normal(2, 3, keys, 21)]


def of_any_length(function):
    shapes = [[None, 3, None, 16], [None, 3, None, 16], [None, 3, None, 21]]
    specs = [tf.TensorSpec(shape, name=name) for name, shape in zip("qkv", shapes, strict=True)]
    return tf.function(function, input_signature=specs, autograph=False)


@pytest.mark.parametrize("form", FORMS)
def test_forms(form):
    check(FORMS[form], operands(), threads=2)


@pytest.mark.parametrize("target", ["AVX-512", "AVX2", "portable"])
def test_unknown_lengths(target):
    function = of_any_length(FORMS["causal"])
    model = check(function, operands(70, 450), None, X86[target])
    for lengths in [(1, 1), (3, 193), (64, 5), (0, 4), (5, 0)]:
        np.testing.assert_allclose(
            model(*operands(*lengths)), function(*operands(*lengths)), rtol=1e-4, atol=2e-5
        )


@pytest.mark.parametrize("is_zeroed", [False, True])
@pytest.mark.parametrize("masked", [-np.inf, -1e9])
def test_rows_that_are_masked_or_not_finite(masked, is_zeroed):
    mask, bias = normal(40, LENGTH) > 0, normal(40, LENGTH, seed=1)
    mask[0], mask[1, :200], mask[4], mask[2:4, 7], mask[5, 7] = False, False, False, True, False
    bias[2, 7], bias[3, 7], bias[4, 7], bias[5, 7] = np.nan, np.inf, np.inf, np.inf

    def function(q, k, v, mask, bias):
        after = (lambda x: tf.where(mask, x, 0)) if is_zeroed else (lambda x: x)
        return plain(q, k, v, lambda x: tf.where(mask, x, masked) + bias, after)

    check(function, [*operands(40), mask, bias])


@pytest.mark.parametrize("options", [{}, {"use_causal_mask": True}], ids=str)
def test_keras_needs_memory_linear_in_the_length(options, tmp_path):
    keras.utils.set_random_seed(0)
    tokens = keras.Input([None], dtype="int32")
    x = keras.layers.Embedding(50, 16, mask_zero=True)(tokens)
    network = keras.Model(tokens, keras.layers.MultiHeadAttention(2, 8)(x, x, **options))
    ids = np.random.default_rng(0).integers(0, 50, (1, 3000), "int32")
    check(lambda ids: network(ids), [ids[:, :300]], unknown=2).save(tmp_path / "model.so")
    assert np.isfinite(ttf.load(tmp_path / "model.so", memory_limit=3000**2 // 2)(ids)).all()


def test_scores_that_are_an_output_are_computed_once():
    def function(q, k, v):
        return (weights := tf.nn.softmax(tf.matmul(q, k, transpose_b=True))), weights @ v

    assert "attention" not in kinds(ttf.compile(traced(function, *operands())))
