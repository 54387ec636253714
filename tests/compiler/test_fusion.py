"""What becomes one kernel, and that the answer is still right."""

import numpy as np
import pytest
from tvm import relax
from tvm.relax import op

import tvm_tf_frontend as ttf

from .support import assert_close, build, const, conv, convolve, kinds, load, module, random
from .test_products import names, pick, seeds

ONES, SAME, VALID = (1, 1), [(1, 1)] * 2, [(0, 0)] * 2


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def check(function, arrays, expected, kernels, unknown=()):
    compiled = build(function, arrays, unknown)
    assert kinds(compiled) == kernels
    assert_close(load(compiled)(*arrays), expected, 5e-6)


@pytest.mark.parametrize("unknown", [(), [["n"], ["n"]]])
def test_batch_norm_swish_and_a_residual_are_an_epilogue(rng, unknown):
    x, w, skip = random(rng, (2, 9, 9, 8)), random(rng, (1, 1, 8, 20)), random(rng, (2, 9, 9, 20))
    scale, shift = random(rng, [20]), random(rng, [20])

    def function(emit, x, skip):
        y = emit(conv(x, const(w), ONES, ONES, VALID))
        y = emit(op.subtract(emit(op.multiply(emit(op.add(y, const(shift))), const(scale))), const(shift)))
        return op.add(emit(op.multiply(y, emit(op.sigmoid(y)))), skip)

    y = (convolve(x, w, ONES, ONES, VALID) + shift) * scale - shift
    check(function, [x, skip], y / (1 + np.exp(-y)) + skip, ["gemm"], unknown)


def test_a_scale_is_not_folded_into_a_product_that_others_read(rng):
    x, w = random(rng, (4, 8)), random(rng, (8, 16))

    def function(emit, x):
        y = emit(op.matmul(x, const(w)))
        return op.subtract(emit(op.multiply(y, relax.const(3.0))), y)

    check(function, [x], 2 * x @ w, ["gemm"])


def test_padding_is_folded_into_a_depthwise_convolution(rng):
    x, w = random(rng, (1, 9, 9, 20)), random(rng, (3, 3, 1, 20))

    def function(emit, x):
        return conv(emit(op.nn.pad(x, [0, 0, 0, 1, 2, 1, 0, 0])), const(w), (2, 2), ONES, VALID, 20)

    check(function, [x], convolve(x, w, (2, 2), ONES, [(0, 1), (2, 1)], 20), ["depthwise"], [["n", "h"]])


def test_products_write_straight_into_a_concatenation(rng):
    x, a, b = random(rng, (7, 10)), random(rng, (10, 24)), random(rng, (10, 40))

    def function(emit, x):
        return op.concat([emit(op.tanh(emit(op.matmul(x, const(w))))) for w in (a, b)], 1)

    check(function, [x], np.tanh(x @ np.concatenate([a, b], 1)), ["gemm", "gemm"])


def test_transposes_around_channels_first_layers_cancel(rng):
    x, bias = random(rng, (2, 12, 6, 7)), random(rng, (12, 1, 1))
    weights = [random(rng, (12, 12, 1, 1)) / 4 for _ in range(3)]

    def function(emit, value):
        for w in weights:
            value = emit(op.tanh(emit(op.add(emit(op.nn.conv2d(value, const(w))), const(bias)))))
        return value

    expected = x
    for w in weights:
        expected = np.tanh(np.einsum("nchw,oc->nohw", expected, w[..., 0, 0]) + bias)
    check(function, [x], expected, ["gemm", "gemm", "map", "map"])


# A length that is unknown may be long, so that attention is one kernel.
@pytest.mark.parametrize(
    ("unknown", "kernels"),
    [((), ["gemm", "gemm", "map", "map", "map"]), ([["n", "t"]], ["attention", "map"])],
)
def test_attention_copies_only_the_keys(rng, unknown, kernels):
    x = random(rng, (2, 21, 4, 32)) / 4

    def function(emit, x):
        heads = emit(op.permute_dims(x, [0, 2, 1, 3]))
        scores = emit(op.matmul(heads, emit(op.permute_dims(x, [0, 2, 3, 1]))))
        return op.permute_dims(emit(op.matmul(emit(op.nn.softmax(scores)), heads)), [0, 2, 1, 3])

    powers = np.exp(np.einsum("nshd,nthd->nhst", x, x))
    expected = np.einsum("nhst,nthd->nshd", powers / powers.sum(-1, keepdims=True), x)
    check(function, [x], expected, kernels, unknown)


def test_a_long_chain_of_diamonds_is_few_kernels(rng):
    x = random(rng, [50])

    def function(emit, value):
        for _ in range(600):
            value = emit(op.multiply(emit(op.add(value, value)), relax.const(0.5)))
        return value

    compiled = build(function, [x])
    assert len(compiled.manifest.kernels) <= 3
    np.testing.assert_array_equal(load(compiled)(x), x)


def test_names_of_bindings_are_kept_for_the_profiler():
    x = relax.Var("x", relax.TensorType([3, 4], "float32"))
    builder = relax.BlockBuilder()
    with builder.function("main", [x]):
        product = builder.emit(op.matmul(x, const(np.ones((4, 16), "float32"))), "dense/Mat Mul:é")
        builder.emit_func_output(builder.emit(op.tanh(product), "dense/Tanh"))
    (kernel,) = ttf.build(builder.get()).profile({"x": np.ones((3, 4), "float32")})
    assert kernel.name.isidentifier()
    assert kernel.nodes == ("dense/Mat Mul:é", "dense/Tanh")


def random_layer(rng, channels):
    """A function for Relax, one for NumPy, and the channels that they give."""
    kind, size, stride = pick(rng, "plain", "depthwise", "pool"), pick(rng, 1, 3, 3, 5), pick(rng, 1, 1, 1, 2)
    strides, padding = (stride, 1), [(pick(rng, 0, size // 2), pick(rng, 0, size // 2))] * 2
    dilations = (pick(rng, 1, 1, 2), 1)
    groups, columns = (1, pick(rng, 24, 30)) if kind == "plain" else (channels, channels)
    w = random(rng, (size, size, channels // groups, columns)) / np.float32(
        size * (channels // groups) ** 0.5
    )
    if kind == "pool":
        mean = np.full((2, 2, 1, channels), 0.25)
        return (
            lambda e, x: op.nn.avg_pool2d(x, 2, strides, layout="NHWC"),
            lambda x: convolve(x, mean, strides, ONES, VALID, channels),
            channels,
        )
    return (
        lambda e, x: op.tanh(e(conv(x, const(w), strides, dilations, padding, groups))),
        lambda x: np.tanh(convolve(x, w, strides, dilations, padding, groups)),
        columns,
    )


@pytest.mark.parametrize("seed", seeds(8, 80))
def test_layers_run_band_by_band_on_any_number_of_threads(seed):
    rng = np.random.default_rng(seed)
    x = random(rng, (pick(rng, 1, 2), pick(rng, 101, 128), pick(rng, 120, 190), 24))
    expected, layers, channels = x, [], x.shape[-1]
    for _ in range(3):
        for_relax, for_numpy, channels = random_layer(rng, channels)
        layers.append(for_relax)
        expected = for_numpy(expected)

    def function(emit, value):
        for layer in layers:
            value = emit(layer(emit, value))
        return value

    model = ttf.build(module(function, [x], [names(rng, "nhw")]), winograd=False, threads=pick(rng, 1, 2, 3))
    assert_close(model(x), expected, 5e-6)


def test_bands_serve_images_of_any_size(rng, monkeypatch):
    # With a larger cache, images of the usual size need no bands.
    monkeypatch.setattr("tvm_tf_frontend.compiler.cpu.machine._cache_sizes", lambda: {2: 1 << 20})
    wide, deep = random(rng, (3, 3, 3, 32)), random(rng, (5, 5, 1, 32))

    def function(emit, x):
        return conv(emit(conv(x, const(wide), ONES, ONES, SAME)), const(deep), (2, 2), ONES, [(2, 2)] * 2, 32)

    compiled = build(function, [np.zeros((1, 1, 1, 3), "float32")], [["n", "h", "w"]])
    assert kinds(compiled) == ["chain"]
    network = load(compiled)
    for shape in [(1, 1, 1), (0, 5, 5), (3, 2, 40), (2, 99, 3), (1, 7, 3000), (2, 80, 90)]:
        x = random(rng, (*shape, 3))
        assert_close(
            network(x), convolve(convolve(x, wide, ONES, ONES, SAME), deep, (2, 2), ONES, [(2, 2)] * 2, 32)
        )


@pytest.mark.parametrize("threads", [2, 5])
@pytest.mark.parametrize(
    ("image", "window"),
    [
        ((1, 7, 7, 300), (1, 1, 300, 500)),
        ((3, 20, 20, 64), (3, 3, 64, 130)),
        ((1, 50, 50, 40), (1, 1, 40, 30)),
    ],
)
def test_threads_share_a_convolution(rng, image, window, threads):
    x, w = random(rng, image), random(rng, window)

    def function(emit, x):
        return op.nn.softmax(emit(op.multiply(emit(conv(x, const(w), ONES, ONES, SAME)), relax.const(0.01))))

    powers = np.exp(convolve(x, w, ONES, ONES, SAME) * 0.01)
    model = ttf.build(module(function, [x], [["n"]]), threads=threads)
    assert_close(model(x), powers / powers.sum(-1, keepdims=True), 5e-6)


@pytest.mark.parametrize("name", ["sum", "max"])
@pytest.mark.parametrize(
    ("shape", "axes", "unknown"),
    [
        ((200_000,), [0], ()),
        ((1, 64, 64, 40), [1, 2], ()),
        ((1, 67, 70, 40), [1, 2], ()),
        ((2, 5, 3, 40), [1, 2], ["nhw"]),
        ((2, 70, 3, 40), [1, 2], ["nhw"]),
    ],
)
def test_a_long_reduction_to_few_values_is_done_in_parts(rng, name, shape, axes, unknown):
    x = random(rng, shape)
    expected = getattr(np, name)(np.square(x.astype("float64")), tuple(axes))
    check(lambda emit, x: getattr(op, name)(emit(op.square(x)), axes), [x], expected, ["map", "map"], unknown)
