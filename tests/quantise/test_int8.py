"""`precision="int8"`, with and without calibration."""

import re
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf

import tvm_tf_frontend as ttf
from tvm_tf_frontend.compiler.quantise import rough

from .support import (
    X86,
    dense,
    dumped,
    filters,
    network,
    normal,
    runnable,
    samples,
    snr,
    traced,
    weight_bytes,
)

IMAGE = normal(1, 32, 32, 3)
FIRST, SECOND = dense(64, 96), dense(96, 64, seed=1)
ROWS = normal(8, 64)


def two_layers(x):
    with tf.name_scope("first"):
        x = tf.nn.relu(x @ FIRST + normal(96))
    with tf.name_scope("second"):
        return x @ SECOND


def both_ways(shape):
    scales = {"static": lambda: [*samples(*shape)], "dynamic": lambda: None}
    return pytest.mark.parametrize("calibration", scales.values(), ids=scales)


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dump")
    return dumped(folder, traced(network, IMAGE), precision="int8", calibration=samples(*IMAGE.shape))


def test_a_network_is_close(calibrated):
    model, _ = calibrated
    assert 30 < snr(model(IMAGE), network(IMAGE)) < 60
    assert model.manifest.quantisation == {"weights": "int8", "activations": "static", "keep_float": []}


def test_images_stay_integers_between_layers(calibrated):
    images = re.findall(r"(\w+)\[1, (?:32, 32|16, 16), (?:24|48)\]", calibrated[1])
    assert "uint8" in images
    assert "float32" not in images


def test_every_target_gives_the_same_bits():
    def function(x):
        x = tf.nn.relu(tf.nn.conv2d(x, filters(3, 3, 3, 32), 1, "SAME"))
        x = tf.nn.depthwise_conv2d(x, normal(3, 3, 32, 1), [1] * 4, "SAME")
        return tf.nn.conv2d(x, filters(3, 3, 32, 24), 2, "SAME")

    # Both have fused multiply-add, which scaling rounds by.
    targets = [X86["AVX2"], "llvm"]
    options = {"precision": "int8", "calibration": [*samples(*IMAGE.shape, count=1)]}
    a, b = (runnable(ttf.compile(traced(function, IMAGE), target, **options))(IMAGE) for target in targets)
    np.testing.assert_array_equal(a, b)
    assert snr(a, function(IMAGE)) > 25


@both_ways(IMAGE.shape)
def test_unknown_sizes_and_threads(calibration):
    source = traced(network, IMAGE, unknown=3)
    model = ttf.compile(source, precision="int8", calibration=calibration(), threads=2)
    for image in (normal(2, 21, 45, 3), normal(1, 1, 2, 3)):
        assert snr(model(image), network(image)) > 25
    assert model(IMAGE[:0]).shape == (0, 20)


@both_ways(ROWS.shape)
def test_in_a_loop_with_a_branch(calibration):
    def function(x):
        def body(k, x):
            return k + 1, tf.tanh(tf.cond(k % 2 == 0, lambda: two_layers(x), lambda: x @ dense(64, 64)))

        return tf.while_loop(lambda k, _: k < tf.shape(x)[0] // 2, body, [0, x])[1]

    model = ttf.compile(traced(function, ROWS, unknown=1), precision="int8", calibration=calibration())
    assert 24 < snr(model(ROWS), function(ROWS)) < 60
    assert weight_bytes(model) < 0.35 * (FIRST.nbytes + SECOND.nbytes + 64 * 64 * 4)


@both_ways((2, 12, 32))
def test_attention_and_an_lstm(calibration):
    keras.utils.set_random_seed(0)
    steps, x = keras.Input([None, 32]), normal(2, 12, 32)
    attended = keras.layers.LayerNormalization()(steps + keras.layers.MultiHeadAttention(2, 16)(steps, steps))
    function = keras.Model(steps, keras.layers.LSTM(32)(keras.layers.Dense(64, "gelu")(attended)))
    model = ttf.compile(
        traced(lambda x: function(x), x, unknown=2), precision="int8", calibration=calibration()
    )
    assert 24 < snr(model(x), function(x)) < 60


def test_each_row_has_its_own_scale():
    x = ROWS * np.logspace(-20, 20, 8, dtype="float32")[:, None]
    x[2], x[5, 7] = 0, np.nan
    result = ttf.compile(traced(lambda x: x @ FIRST, x), precision="int8")(x)
    assert min(snr(result[k], x[k] @ FIRST) for k in (0, 1, 3, 4, 6, 7)) > 30
    assert not result[2].any()
    assert np.isnan(result[5]).all()


def test_values_past_the_calibrated_range_are_clipped():
    ends = [{"x0": np.repeat(np.float32([[-1], [1]]), 64, 1)}]
    model = ttf.compile(traced(lambda x: x @ FIRST, ROWS, unknown=1), precision="int8", calibration=ends)
    assert snr(model(ROWS * 1e30), np.sign(ROWS) @ FIRST) > 30


def test_calibration_holds_one_sample_at_a_time():
    alive, most = [], []

    def stream():
        for sample in samples(8, 64, count=20):
            alive.append(weakref.ref(sample["x0"]))
            most.append(sum(ref() is not None for ref in alive))
            yield sample

    ttf.compile(traced(two_layers, ROWS), precision="int8", calibration=stream())
    assert len(most) == 20
    assert max(most) <= 3


def test_a_branch_that_calibration_missed_is_scaled_at_run_time():
    def function(x):
        return tf.cond(x[0, 0] < 100, lambda: x @ dense(64, 64), lambda: two_layers(x))

    with pytest.warns(ttf.OptionWarning, match="no range for .*first.* and 1 more"):
        model = ttf.compile(traced(function, ROWS), precision="int8", calibration=samples(8, 64))
    large = np.abs(ROWS) * 1e4 + 100
    assert snr(model(large), function(large)) > 28


def test_state_and_fallback_beside_calibration():
    calls = tf.Variable(0.0)

    def function(x):
        calls.assign_add(1)
        return two_layers(tf.strings.to_number(tf.strings.as_string(x))), calls.read_value()

    options = {"precision": "int8", "calibration": samples(8, 64), "host_ops": ["AsString"]}
    result, count = ttf.compile(traced(function, ROWS), **options)(ROWS)
    assert count == 1
    assert 25 < snr(result, two_layers(ROWS)) < 60


@pytest.mark.parametrize("options", [{"precision": "int8"}, {"weights": "int4"}], ids=str)
def test_named_scopes_stay_float32(options):
    def function(x):
        with tf.name_scope("spared"):
            spared = x @ dense(64, 64)
        return spared, x @ FIRST

    results = ttf.compile(traced(function, ROWS), keep_float="spared", **options)(ROWS)
    spared, narrow = map(snr, results, function(ROWS))
    assert narrow < 60 < 120 < spared


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": []}, "calibration is empty"),
        ({"calibration": {"x0": ROWS}}, "iterable of inputs by name.*not a dict"),
        ({"calibration": [ROWS]}, "sample 0 is a ndarray"),
        ({"calibration": [{"x0": ROWS}, {"x0": ROWS * np.nan}]}, "sample 1 has NaN in 'x0'"),
        ({"calibration": [{"x0": ROWS * np.inf}]}, "sample 0 .*NaN or infinity"),
        ({"calibration": [{"x0": ROWS[:, :5]}]}, r"sample 0 .*\[8, 5\]"),
        ({"calibration": [{"y": ROWS}]}, "sample 0 .*x0"),
        ({"calibration": [{"x0": ROWS[:0]}]}, "reach no layer"),
        ({"calibration": [{"x0": ROWS}], "precision": "float32"}, "is for precision='int8'"),
        ({"weights": "int4"}, "cannot go with"),
        ({"weights": "int2"}, "'int8', 'int4' or 'float16'"),
        ({"keep_float": ["frist"]}, "Did you mean 'first'"),
        ({"keep_float": [3]}, "names of nodes or scopes"),
        ({"keep_float": "first", "precision": "float32"}, "keep_float is for"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(ttf.UsageError, match=message):
        ttf.compile(traced(two_layers, ROWS, unknown=1), **{"precision": "int8"} | options)


@pytest.mark.parametrize(
    "options",
    [{"precision": "tf32"}, {"fast_math": True}, {"tune": True}, {"arch": "znver3", "target": "x86-64-v2"}],
    ids=str,
)
def test_an_option_that_does_nothing_warns_its_caller(options):
    with pytest.warns(ttf.OptionWarning, match=f"{next(iter(options))}=.* does nothing") as warned:
        ttf.compile(traced(two_layers, ROWS), **options)
    assert warned[0].filename == __file__


def test_an_outlier_does_not_coarsen_its_row():
    """On a grid that spans the outlier alone, the other terms would have 18 dB."""
    x, weights = normal(2, 3, 2048), dense(2048, 256)
    x[..., 7], weights[7] = 110, 0
    model = ttf.compile(traced(lambda x: tf.tensordot(x, weights, 1), x, unknown=2), precision="int8")
    assert snr(model(x[:1]), x[:1] @ weights) > 22


def test_a_channel_that_calibration_saw_quiet_has_room():
    """As a classifier's features do, each sample lights up a channel of its own."""
    quiet = np.abs(normal(1, 64)) / 100
    bursts = [quiet + np.eye(1, 64, k, "float32") for k in range(9)]
    calibration = ({"x0": x} for x in bursts[:8])
    model = ttf.compile(traced(lambda x: x @ FIRST, quiet), precision="int8", calibration=calibration)
    assert snr(model(bursts[8] * 0.8), bursts[8] * 0.8 @ FIRST) > 30


@pytest.mark.parametrize("name", ["erf", "erfc", "tanh", "sigmoid"])
def test_rough_functions(name, monkeypatch):
    x = np.float32([*np.linspace(-12, 12, 4001), -np.inf, -1e30, 1e30, np.inf, np.nan])
    function = getattr(tf.math, name)
    # As if the result were to be rounded.
    monkeypatch.setattr(rough, "only_rounded", lambda nodes, *_: set(nodes))
    source = traced(lambda x, rows: (function(x), rows @ FIRST), x, ROWS)
    actual, expected = ttf.compile(source, precision="int8")(x, ROWS)[0], function(x).numpy()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-4)
    assert np.nanmax(np.abs(actual - expected)) > 1e-5


def test_a_function_that_is_also_an_output_stays_exact():
    source = traced(lambda x: (y := tf.sigmoid(x), y @ FIRST), ROWS)
    assert snr(ttf.compile(source, precision="int8")(ROWS)[0], tf.sigmoid(ROWS)) > 120
