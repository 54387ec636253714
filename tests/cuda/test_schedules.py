"""Each schedule of a map, a reduction or a product, on sizes that leave tiles and teams partly empty."""

import re

import numpy as np
import pytest
from tvm.relax import op

from tvm_tf_frontend.compiler.cuda import products

from ..compiler.support import assert_close, const, conv, convolve, random
from .support import Batch

rng = np.random.default_rng(0)
CASES, EXPECTED = {}, {}


def add(name, function, reference, *arrays, unknown=None):
    arrays = [random(rng, array) if isinstance(array, tuple) else array for array in arrays]
    CASES[name] = function, arrays, unknown
    EXPECTED[name] = reference(*(x.astype("float64") if x.dtype.kind == "f" else x for x in arrays))


def total(name, shape, axis, unknown=None):
    add(name, lambda _, x: op.sum(x, axis), lambda x: x.sum(axis), shape, unknown=unknown and [unknown])


def product(name, left, right, unknown=None):
    add(name, lambda _, a, b: op.matmul(a, b), np.matmul, left, right, unknown=unknown)


def convolution(name, image, weights, strides, dilations, padding, groups=1, unknown=None):
    geometry, w, bias = (strides, dilations, padding, groups), random(rng, weights), random(rng, weights[-1:])
    add(
        name,
        lambda emit, x: op.square(emit(emit(conv(x, const(w), *geometry)) + const(bias))),
        lambda x: np.square(convolve(x, w, *geometry) + bias),
        image,
        unknown=unknown and [unknown],
    )


def softmax(x, axis=-1):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def layer_norm(emit, x):
    centred = emit(x - emit(op.mean(x, -1, keepdims=True)))
    return centred * emit(op.rsqrt(emit(op.mean(emit(op.square(centred)), -1, keepdims=True))))


def normalised(x):
    return (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)


def with_nan(*shape):
    x = random(rng, shape)
    x[1, 37], x[2] = np.nan, -np.inf
    return x


add("broadcast", lambda _, a, b: a * b, np.multiply, (7, 1, 33), (5, 1), unknown=["a_b", "c_"])
add("transpose", lambda _, x: op.permute_dims(x, [2, 0, 1]), lambda x: x.transpose(2, 0, 1), (9, 10, 11))
add("concat", lambda _, a, b: op.concat([a, b, a], 1), lambda a, b: np.hstack([a, b, a]), (3, 50), (3, 7))
add("empty", lambda _, x: op.exp(x), np.exp, (0, 3), unknown=["ab"])
# Each term is less than half a unit of the first one's last place, so they count only in runs of their own.
LOPSIDED = np.float32([[2**28] + [1] * 9000] * 5)
product("long-sum", LOPSIDED, np.ones((9001, 5), "float32"), ["_a", "a_"])
total("sum-short", (300, 5), 1)
total("sum-by-warps", (7, 100), 1)
total("sum-by-blocks", (3, 1500), 1)
total("sum-columns", (70, 45), 0)
total("sum-columns-in-parts", (1030, 33), 0)
total("sum-all-in-parts", (70, 501), None)
total("sum-all-unknown", (1001,), None, "a")
total("sum-outer-axes-unknown", (6, 9, 11), (0, 2), "abc")
total("sum-of-nothing", (5, 0), 1, "ab")
add("sum-of-maxima", lambda e, x: op.sum(e(op.max(x, 1))), lambda x: x.max(1).sum(), (40, 70))
add("max-keeps-nan", lambda _, x: op.max(x, 1), lambda x: x.max(1), with_nan(4, 70))
add("min-of-bytes", lambda _, x: op.min(x, 1), lambda x: x.min(1), random(rng, (3, 40), "int8"))
add("softmax", lambda _, x: op.nn.softmax(x), softmax, (5, 100))
add("softmax-unknown", lambda _, x: op.nn.softmax(x), softmax, (2, 3, 7), unknown=["abc"])
add("softmax-long", lambda _, x: op.nn.softmax(x), softmax, (1, 20000))
add("softmax-down", lambda _, x: op.nn.softmax(x, 0), lambda x: softmax(x, 0), (50, 20))
add("layer-norm", layer_norm, normalised, (2, 3, 200))
add(
    "tvms-layer-norm",
    lambda _, x, a, b: op.nn.layer_norm(x, a, b, [1], 0.0),
    lambda x, a, b: normalised(x) * a + b,
    (5, 40),
    (40,),
    (40,),
    unknown=["a_", "_", "_"],
)
product("matmul", (70, 33), (33, 65))
product("matmul-small", (9, 20), (20, 30))
product("matmul-in-parts", (2, 20, 601), (2, 601, 10))
product("matmul-broadcast", (2, 1, 33, 5), (1, 3, 5, 7), ["a_bc", "_dce"])
product("matmul-large", (530, 9), (9, 400))
product("matmul-of-nothing", (6, 0), (0, 7), ["ab", "bc"])
product("matmul-wraps", random(rng, (9, 40), "int8") * 13, random(rng, (40, 8), "int8"))
product("matmul-double", random(rng, (20, 17), "float64"), random(rng, (17, 9), "float64"))
product("matmul-aligned", (70, 40), (40, 72))
product("matmul-aligned-large", (530, 48), (48, 392), ["__", "__"])
product("matmul-aligned-in-parts", (2, 20, 600), (2, 600, 8))
product("matmul-aligned-unknown", (2, 9, 24), (2, 24, 16), ["ab_", "a__"])
product("matmul-aligned-double", random(rng, (20, 18), "float64"), random(rng, (18, 10), "float64"))
product("vector-matrix", (1, 100), (100, 70))
product("matrix-vector", (70, 100), (100, 1))
convolution("conv", (2, 9, 8, 3), (3, 2, 3, 20), (2, 1), (1, 2), [(1, 1), (0, 2)])
convolution("conv-unknown", (2, 7, 6, 4), (3, 3, 4, 10), (1, 1), (1, 1), [(1, 1), (1, 1)], unknown="abc_")
convolution("conv-in-parts", (1, 4, 4, 70), (3, 3, 70, 12), (1, 1), (1, 1), [(1, 1), (1, 1)])
convolution("conv-aligned", (2, 9, 8, 8), (3, 2, 8, 24), (2, 1), (1, 2), [(1, 1), (0, 2)], unknown="abc_")
convolution("conv-aligned-in-parts", (1, 4, 4, 72), (3, 3, 72, 16), (1, 1), (1, 1), [(1, 1), (1, 1)])
convolution("conv-aligned-groups", (1, 6, 6, 16), (2, 2, 8, 16), (1, 1), (1, 1), [(0, 1), (1, 0)], 2)
convolution("conv-groups", (1, 6, 6, 6), (2, 2, 2, 21), (1, 1), (1, 1), [(0, 1), (1, 0)], 3)
convolution("conv-3d", (1, 4, 5, 4, 2), (2, 3, 2, 2, 6), (1, 2, 1), (1, 1, 1), [(1, 0), (1, 1), (0, 0)])
convolution("depthwise", (2, 9, 9, 12), (3, 3, 1, 24), (2, 2), (1, 1), [(0, 1), (0, 1)], 12)

TENSOR_CORE_CASES = [
    *("matmul", "matmul-in-parts", "conv-unknown"),
    *("matmul-aligned-large", "conv-aligned", "conv-aligned-in-parts"),
]


def compiled(cases, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(products, "_ENOUGH_TILES", 16)  # so that small products get the large tiles
        return Batch(cases, **options)


@pytest.fixture(scope="module")
def batch(device):
    return compiled(CASES)


@pytest.fixture(scope="module", params=["whole grid", "two blocks"])
def results(request, device, batch):
    if request.param == "whole grid":
        return batch.run()
    if device is None:
        pytest.skip("only the emulator can shrink a grid")
    device.most_blocks = 2
    try:
        return batch.run()
    finally:
        device.most_blocks = 0


@pytest.mark.parametrize("name", CASES)
def test_result(results, name):
    if results[name].dtype.kind == "i":
        np.testing.assert_array_equal(results[name], EXPECTED[name])
    else:
        assert_close(results[name], np.asarray(EXPECTED[name]), 1e-5)


def test_the_cases_cover_every_schedule(batch):
    teams = {"Team<4, 32, true>", "Team<1, 256, true>", "Team<32, 8, false>"}
    assert set(re.findall(r"Team<.*?>", batch.source)) == teams
    tiles = re.findall(r"tiled_product<\w+, (\d+), (\d+),", batch.source)
    assert {height for height, _ in tiles} == {width for _, width in tiles} == {"16", "32", "64", "128"}
    assert "tensor_core" not in batch.source


@pytest.mark.parametrize("precision", ["float16", "tf32"])
def test_tensor_cores_round_their_operands_and_sum_in_float32(device, precision):
    # Both formats keep 11 bits, so they hold 2048 and not 2049. A sum in halves would stop at 2048.
    extra = {
        "sums": (
            CASES["matmul"][0],
            [np.ones((8, 4099), "float32"), np.ones((4099, 8), "float32")],
            ["_a", "a_"],
        ),
        "rounds": (
            CASES["matmul"][0],
            [np.full((8, 8), 2048.5, "float32"), np.eye(8, dtype="float32")],
            ["_a", "a_"],
        ),
    }
    batch = compiled({name: CASES[name] for name in TENSOR_CORE_CASES} | extra, precision=precision)
    results = batch.run()
    assert set(re.findall(r"tensor_core_product<\w+, (\d+),", batch.source)) == {"64", "128"}
    assert (results["sums"] == 4099).all()
    assert (results["rounds"] == 2048).all()
    for name in TENSOR_CORE_CASES:
        assert_close(results[name], EXPECTED[name], 2e-3)
