"""Decoders: the cache is not copied, and a weight is stored once."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

import tvm_tf_frontend as ttf

from ..quantise.support import dense, dumped, normal, snr, traced, weight_bytes

HEADS, LENGTH, DEPTH, STEPS = 2, 128, 16, 9
MIX = dense(DEPTH, DEPTH)
STEP = normal(1, HEADS, 1, DEPTH)


def attend(x, keys, values):
    return tf.tanh(tf.nn.softmax(tf.matmul(x, keys, transpose_b=True)) @ values @ MIX + x)


def put(cache, new, *at):
    return xla.dynamic_update_slice(cache, new, tf.stack(at))


def written(step, x, cache):
    cache = put(cache, x[None], 0, 0, 0, step, 0)
    return attend(x, cache[0], cache[1]), cache


def joined_then_cut(step, x, cache):
    """As Hugging Face's decoders do."""
    keys, values = (tf.concat([old, new], 2) for old, new in zip(tf.unstack(cache), (x, -x), strict=True))
    longer = tf.stack([keys, values])
    return attend(x, keys, values), put(longer[:, :, :, :-1], longer[:, :, :, -1:], 0, 0, 0, step, 0)


def cut_then_joined(step, x, cache):
    """As keras-hub's do."""
    keys, values = put(cache[0], x, 0, 0, step, 0), put(cache[1], -x, 0, 0, step, 0)
    return attend(x, keys, values), tf.stack([keys, values])


def swapped(step, x, cache):
    x, cache = cut_then_joined(step, x, cache)
    return x, tf.stack([cache[1], cache[0]])


def gathered(step, x, cache):
    """As a beam search does."""
    x, cache = joined_then_cut(step, x, cache)
    return x, put(tf.gather(cache, [step % 2, 0], axis=2), x[None], 1, 0, 0, 500 - 100 * step, 0)


def decoder(body):
    def function(x, cache):
        state = [0, x, cache]
        return tf.while_loop(lambda k, *_: k < STEPS, lambda k, *state: (k + 1, *body(k, *state)), state)[1:]

    return function


def check(model, function, *arrays):
    kept = [x.copy() for x in arrays]
    for actual, expected in zip(model(*arrays), function(*arrays), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)
    for array, copy in zip(arrays, kept, strict=True):
        np.testing.assert_array_equal(array, copy)


@pytest.mark.parametrize("body", [written, joined_then_cut, cut_then_joined])
def test_only_the_callers_cache_is_copied(body, tmp_path):
    arrays = STEP, normal(2, 1, HEADS, LENGTH, DEPTH)
    model, kernels = dumped(tmp_path, traced(decoder(body), *arrays))
    launches = re.findall(r"float32\[([^]]*)\] = (map_\d+)\(", kernels)
    calls = {
        kernel.name: kernel.calls for kernel in model.profile(dict(zip(("x0", "x1"), arrays, strict=True)), 1)
    }
    check(model, decoder(body), *arrays)
    (whole, copy), *patches = [(shape, name) for shape, name in launches if f"{LENGTH}, {DEPTH}" in shape]
    assert calls[copy] == 1
    assert {shape for shape, _ in patches} == {whole}


@pytest.mark.parametrize("body", [written, joined_then_cut, cut_then_joined, swapped, gathered])
def test_with_an_unknown_length_and_several_callers(body):
    specs = [tf.TensorSpec(STEP.shape, name="x"), tf.TensorSpec([2, 1, HEADS, None, DEPTH], name="cache")]
    model = ttf.compile(tf.function(decoder(body), input_signature=specs, autograph=False))
    caches = [normal(2, 1, HEADS, length, DEPTH) for length in (LENGTH, 4, 1, 77)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda cache: check(model, decoder(body), STEP, cache), caches))


def test_a_cache_that_is_kept_elsewhere_is_left_alone():
    def function(x, cache):
        def body(k, cache, previous, history):
            return k + 1, written(k, x, cache)[1], cache, history.write(k, cache)

        state = [0, cache, cache, tf.TensorArray("float32", 0, dynamic_size=True)]
        _, last, previous, history = tf.while_loop(lambda k, *_: k < 4, body, state)
        return last, previous, history.stack()

    arrays = STEP, normal(2, 1, HEADS, LENGTH, DEPTH)
    check(ttf.compile(traced(function, *arrays)), function, *arrays)


def test_a_failed_call_leaves_a_variables_cache_as_it_was():
    cache = tf.Variable(tf.zeros([LENGTH, DEPTH]), name="cache")

    def function(row, index):
        with tf.control_dependencies([cache.assign(put(cache.read_value(), tf.ones([1, DEPTH]), row, 0))]):
            return tf.gather(tf.reduce_sum(cache, 1), index)

    model = ttf.compile(traced(function, np.int32(0), np.int32(0)))
    assert model(3, 3) == DEPTH
    with pytest.raises(ttf.RunError):
        model(5, LENGTH)
    assert (model(4, 5), model(4, 3)) == (0, DEPTH)


@pytest.mark.parametrize("storage", [None, "int8", "float16"])
def test_weights_for_a_prompt_and_for_each_token_are_stored_once(storage):
    table, mix = normal(1001, 384) / 8, dense(384, 384)

    def logits(ids):
        return tf.matmul(tf.tanh(tf.gather(table, ids) @ mix), table, transpose_b=True)

    def function(ids):
        def body(k, scores):
            return k + 1, logits((ids[:1] + k) % 1001) + scores / 2

        return tf.while_loop(lambda k, _: k < 3, body, [0, tf.reduce_mean(logits(ids), 0, True)])[1]

    ids = np.arange(1000, 0, -40, "int32")
    model = ttf.compile(traced(function, ids), weights=storage)
    assert snr(model(ids), function(ids)) > {None: 115, "int8": 35, "float16": 65}[storage]
    # The target is named, since the padding of panels depends on it.
    model = ttf.compile(traced(function, ids), "x86-64-v3", weights=storage)
    assert weight_bytes(model) < 1.05 * (table.size + mix.size) * np.dtype(storage or "float32").itemsize


def test_the_row_of_a_fixed_token_keeps_no_second_table():
    table = tf.Variable(normal(1001, 384))

    def function(ids):
        first = tf.gather(table, tf.fill([tf.shape(ids)[0], 1], 7))
        return tf.matmul(tf.gather(table, ids) + first, table, transpose_b=True)

    ids = np.int32([[3, 1000, 0]])
    model = ttf.compile(traced(function, ids), weights="int8")
    assert snr(model(ids), function(ids)) > 35
    assert weight_bytes(model) < 1.05 * np.prod(table.shape)


@pytest.mark.parametrize("batch", [2, None])
def test_a_cache_that_grows_is_copied_only_as_it_doubles(batch, tmp_path):
    def function(x, keys, values):
        def body(x, keys, values, previous):
            longer = tf.concat([keys, x], 2), tf.concat([values, -x, x], 2)
            return attend(x, longer[0], longer[1][:, :, : tf.shape(longer[0])[2]]), *longer, previous

        shapes = tuple(tf.TensorShape([batch, HEADS, rows, DEPTH]) for rows in (1, None, None, None))
        return tf.while_loop(
            lambda _, keys, *__: tf.shape(keys)[2] < 70, body, (x, keys, values, keys), shapes
        )

    feeds = {name: normal(2, HEADS, rows, DEPTH) for name, rows in (("x", 1), ("keys", 3), ("values", 5))}
    specs = [tf.TensorSpec([batch, *x.shape[1:]], name=name) for name, x in feeds.items()]
    model = ttf.compile(tf.function(function, input_signature=specs, autograph=False))
    check(model, function, *feeds.values())
    calls = [kernel.calls for kernel in model.profile(feeds, 1) if "concat" in " ".join(kernel.nodes)]
    # Of 67 iterations. Blocks are powers of two.
    assert any(4 < count < 16 for count in calls)
