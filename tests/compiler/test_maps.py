"""Elementwise work, data movement, reductions and pooling."""

import math

import numpy as np
import pytest
from tvm import relax, te, tirx
from tvm.relax import op

from .support import assert_close, build, load, random, run
from .test_products import TARGETS, names, pick, seeds

SIZES = (1, 2, 3, 5, 16, 17, 64, 130)


def random_shape(rng, most=4):
    shape = [pick(rng, *SIZES) for _ in range(rng.integers(1, most + 1))]
    return shape if math.prod(shape) < 3e5 else shape[:2]


def random_step(rng, shape, other):
    """One op, as a function for Relax and one for NumPy. `other` is a scalar that is not constant."""
    axis = int(rng.integers(len(shape)))
    order = rng.permutation(len(shape)).tolist()
    start, step = int(rng.integers(shape[axis])), pick(rng, 1, 1, 2, 3, 5)
    widths = [(pick(rng, 0, 0, 2), pick(rng, 0, 0, 1)) for _ in shape]
    flat = [width for pair in widths for width in pair]
    return pick(
        rng,
        (lambda e, x: op.permute_dims(x, order), lambda x: x.transpose(order)),
        (lambda e, x: op.reshape(x, list(x.ty.shape)[::-1]), lambda x: x.reshape(x.shape[::-1])),
        (
            lambda e, x: op.strided_slice(x, [axis], [start], [999], [step]),
            lambda x: x[(slice(None),) * axis + (slice(start, 999, step),)],
        ),
        (lambda e, x: op.nn.pad(x, flat, "constant", 0.5), lambda x: np.pad(x, widths, constant_values=0.5)),
        (lambda e, x: op.concat([x, e(op.tanh(x))], axis), lambda x: np.concatenate([x, np.tanh(x)], axis)),
        (lambda e, x: op.multiply(x, e(op.sigmoid(x))), lambda x: x / (1 + np.exp(-x))),
        (lambda e, x: op.subtract(x, e(op.mean(x, [axis], True))), lambda x: x - x.mean(axis, keepdims=True)),
        (lambda e, x: op.max(x, [axis], True), lambda x: x.max(axis, keepdims=True)),
        (lambda e, x: op.nn.softmax(x, axis), lambda x: np.exp(x) / np.exp(x).sum(axis, keepdims=True)),
        (
            lambda e, x: op.where(e(op.less(x, other[0])), x, e(op.sin(x))),
            lambda x: np.where(x < 0, x, np.sin(x)),
        ),
    )


@pytest.mark.parametrize("seed", seeds(45, 900))
def test_random_chain(seed):
    rng = np.random.default_rng(seed)
    x = random(rng, random_shape(rng), pick(rng, "float32", "float32", "float64"))
    expected, steps, zero = x.astype("float64"), [], []
    for _ in range(rng.integers(2, 7)):
        for_relax, for_numpy = random_step(rng, expected.shape, zero)
        steps.append(for_relax)
        expected = for_numpy(expected)

    def function(emit, value, other):
        zero.append(other)
        for step in steps:
            value = emit(step(emit, value))
        return value

    actual = run(function, [x, np.zeros((), x.dtype)], [names(rng, "abcd"[: x.ndim])], pick(rng, *TARGETS))
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("seed", seeds(24, 300))
def test_reduction(seed):
    rng = np.random.default_rng(seed)
    dtype, kind = (
        pick(rng, "float32", "float64", "int32", "int8", "float16"),
        pick(rng, "sum", "sum", "max", "min"),
    )
    x = random(rng, random_shape(rng), dtype)
    axes = [axis for axis in range(x.ndim) if rng.random() < 0.5] or [0]
    if "float" in dtype and kind != "sum":
        x.flat[rng.integers(x.size)] = np.nan
    actual = run(
        lambda _, x: getattr(op, kind)(x, axes), [x], [names(rng, "abcd"[: x.ndim])], pick(rng, *TARGETS)
    )
    expected = getattr(np, kind)(x.astype("float64" if "float" in dtype else "int64"), tuple(axes)).astype(
        dtype
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-3 if dtype == "float16" else 1e-6, atol=2e-4)


@pytest.mark.parametrize("shape", [(1 << 23,), (1 << 22, 2), (1 << 18, 20)])
def test_long_sums_keep_their_precision(shape):
    x = np.full(shape, 0.1, "float32")
    actual = run(lambda _, x: op.sum(x, [0]), [x], [["n"]])
    np.testing.assert_allclose(actual, x.sum(0, "float64"), rtol=5e-5)


@pytest.mark.parametrize("seed", seeds(12, 120))
def test_pooling(seed):
    rng = np.random.default_rng(seed)
    kind, size, stride, pad = pick(rng, "max", "avg"), pick(rng, 2, 3, 5), pick(rng, 1, 2), pick(rng, 0, 1)
    x = random(rng, (2, pick(rng, 5, 12), pick(rng, 6, 41), pick(rng, 1, 3, 16, 70)))
    padded = np.pad(x, [(0, 0), (pad, pad), (pad, pad), (0, 0)], constant_values=np.nan)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (size, size), (1, 2))[:, ::stride, ::stride]

    def function(_, image):
        return getattr(op.nn, f"{kind}_pool2d")(image, size, stride, pad, layout="NHWC")

    actual = run(function, [x], [names(rng, "nhwc")], pick(rng, *TARGETS))
    assert_close(actual, (np.nanmax if kind == "max" else np.nanmean)(windows, (4, 5)))


FUNCTIONS = {
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf),
    "erfc": np.vectorize(math.erfc),
    **{name: getattr(np, name) for name in ("sin", "cos", "tan")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tanh")},
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}


@pytest.mark.parametrize("target", ["llvm", "x86-64"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_polynomials_are_accurate_everywhere(name, target):
    every = np.arange(0, 1 << 32, 40961).astype("uint32").view("float32")
    special = np.array([0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 88.72, 88.73, -87.3, -103], "float32")
    # The last is the float32 that comes closest to a multiple of pi / 2.
    near_turns = np.float32([*np.arange(0, 700_000, 7) * (np.pi / 2), 16367173 * 2.0**73, 16367173 * 2.0**72])
    x = np.concatenate([every, np.linspace(-11, 11, 50001, dtype="float32"), special, near_turns])

    def element(value):
        return (
            tirx.sigmoid(value) if name == "sigmoid" else tirx.call_pure_extern("float32", f"{name}f", value)
        )

    def function(_, tensor):
        return relax.BlockBuilder.current().call_te(
            lambda t: te.compute(t.shape, lambda i: element(t[i])), tensor, primfunc_name_hint="f"
        )

    actual = run(function, [x], target=target)
    with np.errstate(all="ignore"):
        expected = FUNCTIONS[name](x.astype("float64")).astype("float32")
    np.testing.assert_allclose(actual, expected, rtol=6e-7, atol=np.finfo("float32").smallest_normal)
    zeros = expected == 0
    np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]))


@pytest.mark.parametrize("target", ["llvm", "x86-64"])
@pytest.mark.parametrize("name", ["exp", "tanh"])
def test_float64_polynomials_are_accurate_everywhere(name, target):
    every = np.random.default_rng(0).integers(0, 2**64, 20000, "uint64").view("float64")
    special = [0, -0.0, np.inf, -np.inf, np.nan, 709.78, 709.79, -708.4, -745.1, -745.2]
    x = np.concatenate([every, np.linspace(-750, 750, 50001), np.linspace(-3, 3, 50001), special])
    actual = run(lambda _, tensor: getattr(op, name)(tensor), [x], target=target)
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(x.astype("longdouble")).astype("float64")
    np.testing.assert_allclose(actual, expected, rtol=6e-16, atol=np.finfo("float64").smallest_subnormal)
    np.testing.assert_array_equal(np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0]))


def test_atan2_is_accurate_in_every_quadrant_and_on_the_axes():
    sizes = np.float32([0, 1e-40, 1, 3e38, np.inf, np.nan, *np.geomspace(1e-3, 1e3, 300)])
    y, x = (grid.ravel() for grid in np.meshgrid(*[np.concatenate([sizes, -sizes])] * 2))

    def angles(p, q):
        return te.compute(p.shape, lambda i: tirx.call_pure_extern("float32", "atan2f", p[i], q[i]))

    actual = run(lambda _, *xs: relax.BlockBuilder.current().call_te(angles, *xs), [y, x])
    expected = np.arctan2(y.astype("float64"), x)
    np.testing.assert_allclose(actual, expected, rtol=6e-7, atol=np.finfo("float32").smallest_normal)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]))


def test_one_build_serves_every_length_and_none():
    def function(emit, x):
        return op.nn.softmax(emit(op.nn.pad(x, [0, 0, 1, 0])))

    softmax = load(build(function, [np.zeros((1, 1), "float32")], [["m", "n"]]))
    rng = np.random.default_rng(0)
    for shape in [(0, 4), (3, 0), (1, 1), (2, 15), (2, 16), (3, 63), (40, 200), (1, 70000)]:
        x = random(rng, shape)
        powers = np.exp(np.pad(x, [(0, 0), (1, 0)]).astype("float64"))
        assert_close(softmax(x), powers / powers.sum(1, keepdims=True))


def test_unused_lanes_do_not_divide_by_zero():
    a, b = np.arange(-9, 10, dtype="int32"), np.arange(1, 20, dtype="int32")
    np.testing.assert_array_equal(run(lambda _, a, b: op.floor_divide(a, b), [a, b], [["n"], ["n"]]), a // b)


def test_floats_are_not_simplified():
    x = np.array([np.inf, np.nan, 1], "float32")
    actual = run(lambda _, x: relax.Tuple([op.subtract(x, x), op.multiply(x, relax.const(0.0))]), [x])
    np.testing.assert_array_equal(actual, [[np.nan, np.nan, 0]] * 2)
