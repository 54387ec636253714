"""Products of bytes, each with its exact answer. One model holds them all, so that a target compiles once."""

import numpy as np
from tvm import relax

from ..compiler.support import const, conv, convolve, module

RNG = np.random.default_rng(0)


def extremes(shape, dtype):
    """Half of them at the ends of the range, where a saturating instruction would go wrong."""
    info = np.iinfo(dtype)
    ends = RNG.choice([info.min, info.max], shape)
    return np.where(RNG.random(shape) < 0.5, ends, RNG.integers(info.min, info.max + 1, shape)).astype(dtype)


def wide(emit, x):
    return emit(relax.op.astype(x, "int32"))


def at_the_limit(shape):
    """Weights with headroom, and none to spare: each four that share an int16 sum to 128 or -128."""
    signs = RNG.choice([-32, 32], (shape[0] // 8, 1, shape[1])).repeat(8, 1)
    signs[0] = np.array([-128, 0, 127, 0, 0, 0, 0, 1])[:, None]
    return signs.reshape(shape).astype("int8")


def matmul(left, right, dtype="uint8", *, is_fed=False, unknown=(), transposes=False):
    a, b = extremes(left, dtype), right if isinstance(right, np.ndarray) else extremes(right, "int8")
    a[0] = np.iinfo(dtype).max

    def function(emit, a, fed=None):
        a = emit(relax.op.permute_dims(a)) if transposes else a
        return relax.op.matmul(wide(emit, a), wide(emit, fed if is_fed else const(b)))

    expected = (a.T if transposes else a).astype("int64") @ b
    return function, [a, b][: 1 + is_fed], unknown, expected


def convolution(image, window, strides=(1, 1), dilations=(1, 1), pad=0, groups=1, dtype="uint8", unknown=()):
    x, w, padding = extremes(image, dtype), extremes(window, "int8"), [(pad, pad)] * len(strides)

    def function(emit, x):
        return conv(wide(emit, x), const(w.astype("int32")), strides, dilations, padding, groups)

    return function, [x], unknown, convolve(x, w, strides, dilations, padding, groups)


CASES = {
    "tiles": matmul((29, 64), (64, 72)),
    "headroom": matmul((13, 48), at_the_limit((48, 40))),
    "headroom, signed": matmul((5, 8), at_the_limit((8, 16)), "int8"),
    "just past headroom": matmul((3, 16), np.full((16, 16), 33, "int8")),
    "whole tiles of AMX": matmul((64, 192), (192, 64)),
    "a ragged sum in long steps": matmul((33, 94), (94, 17), "int8"),
    "blocks of rows": matmul((700, 1088), (1088, 130)),
    "wide weights, unknown rows": matmul((3, 37, 512), (512, 300), unknown=[("n", "m")]),
    "one row, unknown": matmul((1, 64), (64, 40), unknown=[("m",)]),
    "one row": matmul((1, 300), (300, 130), "int8"),
    "a ragged sum": matmul((7, 37), (37, 20)),
    "fewer terms than a lane takes": matmul((9, 3), (3, 17), "int8"),
    "few columns": matmul((40, 70), (70, 3)),
    "K blocks": matmul((15, 9001), (9001, 64)),
    "fed weights": matmul((2, 5, 22), (2, 22, 19), "int8", is_fed=True),
    "unknown dims": matmul((11, 23), (23, 18), is_fed=True, unknown=[("m", "k"), ("k", "n")]),
    "transposed": matmul((24, 10), (24, 16), transposes=True),
    "three channels": convolution((1, 13, 14, 3), (3, 3, 3, 24), (2, 2), pad=1),
    "signed, with padding": convolution((2, 6, 7, 8), (3, 3, 8, 16), pad=1, dtype="int8"),
    "ragged runs": convolution((2, 19, 23, 3), (7, 7, 3, 40), (2, 2), pad=3),
    "unknown image": convolution((2, 7, 9, 32), (3, 3, 32, 48), (1, 1), (2, 2), 2, unknown=[("n", "h", "w")]),
    "one channel, dilated": convolution((1, 9, 9, 1), (3, 3, 1, 16), dilations=(2, 2)),
    "groups": convolution((1, 6, 6, 12), (3, 3, 6, 8), groups=2),
    "depthwise": convolution((1, 9, 21, 40), (3, 3, 1, 40), pad=1, groups=40),
    "depthwise, signed": convolution((2, 11, 9, 19), (5, 5, 1, 19), (2, 2), pad=2, groups=19, dtype="int8"),
    "depthwise, unknown": convolution(
        (1, 7, 14, 8), (3, 2, 1, 16), (1, 1), (2, 1), 2, 8, "int8", [("n", "h", "w")]
    ),
    "depthwise in 1D": convolution((1, 30, 16), (5, 1, 16), (1,), (1,), 2, 16),
    "depthwise, long": convolution((1, 40, 16), (17, 1, 16), (1,), (1,), 8, 16, "int8"),
}
INPUTS = [array for _, arrays, _, _ in CASES.values() for array in arrays]


def all_in_one():
    def function(emit, *parameters):
        given = iter(parameters)
        return relax.Tuple(
            [emit(f(emit, *(next(given) for _ in arrays))) for f, arrays, _, _ in CASES.values()]
        )

    unknown = [
        [f"{name} {dim}" for dim in dims[k]] if dims else ()
        for name, (_, arrays, dims, _) in CASES.items()
        for k in range(len(arrays))
    ]
    return module(function, INPUTS, unknown)


def wrong_ones(results):
    pairs = zip(CASES.items(), results, strict=True)
    return [name for (name, case), result in pairs if not np.array_equal(result, case[-1])]
