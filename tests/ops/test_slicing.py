import numpy as np
import pytest
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from .harness import assert_same, bools, case, fixed, floats, ints, raw, run_cases, seed, table

seed(__name__)
i32 = np.int32


def sliced(key, x, **options):
    return case("StridedSlice", lambda x: x[key], x, **options)


def spec(begin, end, strides):
    return {"begin": fixed(begin), "end": fixed(end), "strides": fixed(strides)}


def dynamic_slice(x, starts, sizes, **options):
    return case(
        "XlaDynamicSlice", lambda x, at: xla.dynamic_slice(x, at, i32(sizes)), x, i32(starts), **options
    )


def dynamic_update(x, update, starts, **options):
    return case("XlaDynamicUpdateSlice", xla.dynamic_update_slice, x, update, starts, **options)


CASES = [
    dynamic_slice(floats(5, 4), [1, 2], [3, 1]),
    dynamic_slice(bools(5, 4), [-3, 9], [2, 2], label="clamped"),
    dynamic_slice(ints(5), [2], [0], label="empty"),
    dynamic_slice(floats(5), [0], [6], raises=True),
    dynamic_update(floats(3, 40, 16), floats(3, 2, 16), i32([5, 7, -1])),
    dynamic_update(ints(50, 30), ints(4, 3), np.int64([49, -2]), label="clamped"),
    dynamic_update(floats(4, 3, dtype="complex64"), floats(1, 2, dtype="complex64"), i32([2, 1])),
    dynamic_update(floats(40, 40), floats(0, 2), i32([2, 1]), label="empty"),
    dynamic_update(floats(4), floats(5), i32([0]), raises=True),
    raw(
        "TensorStridedSliceUpdate",
        input=floats(50, 40),
        begin=i32([-9, 3]),
        end=i32([70, 5]),
        strides=fixed([1, 1]),
        value=floats(9, 2),
        label="large",
    ),
    raw("Pack", values=[floats(2, 3), floats(2, 3)], axis=-1),
    raw("Pack", values=[ints(), 3, ints()]),
    raw("Pack", values=[floats(2), floats(3)], raises=True),
    raw("Unpack", value=floats(2, 3, dtype="complex64"), num=3, axis=-1),
    raw("Unpack", value=bools(2), num=2),
    raw("Unpack", value=floats(2), num=3, raises=True),
    raw("ConcatV2", values=[floats(2, 3), floats(2, 0), floats(2, 1)], axis=-1),
    raw("ConcatV2", values=[bools(2, 2), bools(2, 2)], axis=i32(-2)),
    raw("Concat", concat_dim=0, values=[floats(2, dtype="bfloat16"), floats(1, dtype="bfloat16")]),
    raw("ConcatV2", values=[floats(2, 3), floats(3, 3)], axis=1, raises=True),
    raw("ParallelConcat", values=[fixed(floats(1, 2)), fixed(floats(1, 2))], shape=[2, 2]),
    raw("Split", axis=-1, value=floats(2, 6), num_split=3),
    raw("Split", axis=i32(0), value=ints(4, 2), num_split=2),
    raw("Split", axis=0, value=floats(5), num_split=2, raises=True),
    raw("SplitV", value=floats(2, 6), size_splits=[1, -1, 0], axis=1, num_split=3),
    raw("SplitV", value=floats(6), size_splits=i32([-1, 2]), axis=0, num_split=2),
    raw("SplitV", value=floats(6), size_splits=i32([3, 4]), axis=0, num_split=2, raises=True),
    raw("Slice", input=floats(3, 4), begin=[1, 2], size=[-1, 1]),
    raw("Slice", input=ints(3, 4, dtype="uint8"), begin=i32([3, 1]), size=i32([0, -1])),
    raw("Slice", input=floats(3, 4), begin=i32([1, 1]), size=i32([2, -1])),
    raw("Slice", input=floats(3), begin=i32([2]), size=[2], raises=True),
    sliced(np.s_[1:, ..., None, -1], floats(3, 2, 4)),
    sliced(np.s_[::-1, -100:100:3], floats(3, 7, dtype="float16")),
    sliced(np.s_[2:1, :-5], floats(3, 4), label="empty"),
    sliced(np.s_[None], floats(), label="scalar"),
    sliced(np.s_[3], floats(3), raises=True),
    case("StridedSlice", lambda x, i: x[i, i:], floats(3, 4), i32(-2)),
    raw("StridedSlice", input=floats(5, 4), **spec([-1, 0], [0, 9], [-2, 3])),
    raw("StridedSlice", input=floats(5, 4), begin=i32([1]), end=i32([4]), strides=i32([2])),
    raw("StridedSlice", input=floats(5), begin=fixed([1], "int64"), end=[2**63 - 1], strides=[1]),
    raw("StridedSlice", input=floats(5), **spec([0], [3], [0]), raises=True),
    raw(
        "StridedSliceGrad",
        shape=i32([5, 4]),
        **spec([-1, 1], [0, 2], [-2, 1]),
        dy=floats(2),
        shrink_axis_mask=2,
    ),
    raw("StridedSliceGrad", shape=[5], begin=[1], end=[4], strides=[2], dy=floats(3), raises=True),
    raw("TensorStridedSliceUpdate", input=floats(5, 4), begin=[1], end=[5], strides=[2], value=floats(2, 4)),
    raw("TensorStridedSliceUpdate", input=ints(5, 4), **spec([3], [0], [-1]), value=ints(4)),
    raw(
        "TensorStridedSliceUpdate",
        input=floats(70, 70),
        **spec([-2], [-1], [1]) | {"strides": [1]},
        value=floats(70),
        shrink_axis_mask=1,
        label="fed-row",
    ),
]

test_op = table(CASES)


def random_slice(rng, fed):
    """A valid slice of a random tensor: Python's syntax decides the masks."""
    shape = rng.integers(0, 6, rng.integers(1, 4))

    def maybe(value):
        return None if rng.random() < 0.3 else int(value)

    def index(size):
        if size and rng.random() < 0.25:
            return int(rng.integers(-size, size))
        return slice(
            maybe(rng.integers(-7, 8)), maybe(rng.integers(-7, 8)), maybe(rng.choice([-3, -1, 1, 2]))
        )

    key = [index(size) for size in shape]
    start, stop = sorted(rng.integers(0, len(key) + 1, 2))
    if rng.random() < 0.4:
        key[start:stop] = [...]
    if rng.random() < 0.4:
        key.insert(start, None)
    x = rng.random(shape, "float32")
    with tf.Graph().as_default():
        op = tf.constant(x)[tuple(key)].op
        masks = {name: op.get_attr(name) for name in op.node_def.attr if name.endswith("_mask")}
        bounds = [tf.get_static_value(operand) for operand in op.inputs[1:]]
    bounds = {
        n: fixed(v) if fed else v.tolist() for n, v in zip(("begin", "end", "strides"), bounds, strict=True)
    }
    if rng.random() < 0.75:
        return raw("StridedSlice", input=x, **bounds, **masks)
    return raw("TensorStridedSliceUpdate", input=x, value=np.asarray(-x[tuple(key)]), **bounds, **masks)


@pytest.mark.parametrize(
    ("fed", "unknown", "draws"),
    [
        (False, False, 30),
        (False, True, 30),
        (True, True, 8),
        pytest.param(True, False, 60, marks=pytest.mark.slow),
    ],
)
def test_random_StridedSlice(fed, unknown, draws):
    rng = np.random.default_rng([fed, unknown])
    for got, want in run_cases([random_slice(rng, fed) for _ in range(draws)], "llvm", unknown):
        assert_same(got, want)
