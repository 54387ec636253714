import numpy as np
import pytest
import tensorflow as tf

from .harness import assert_same, bools, case, fixed, floats, ints, raw, run_cases, seed, table

seed(__name__)
f32, i32, i64 = np.float32, np.int32, np.int64
nan = np.nan


def edited_shape(x):
    return tf.zeros(tf.tensor_scatter_nd_update(tf.shape(x), [[1]], [5]))


CASES = [
    raw("Gather", params=floats(4, 3), indices=i64([[3, 0], [0, 1]])),
    raw("GatherV2", params=floats(2, 4, 3, dtype="complex64"), indices=i32(2), axis=-1),
    raw("GatherV2", params=floats(3), indices=i32([3]), axis=0, raises=True),
    raw("GatherV2", params=floats(3), indices=i32([-1]), axis=0, raises=True),
    raw("GatherNd", params=floats(3, 4, 2), indices=fixed([[2, 3], [0, 1]])),
    raw("GatherNd", params=floats(3, 4), indices=fixed([[0, 4]]), raises=True),
    raw("ScatterNd", indices=i32([[1], [3], [1]]), updates=floats(3, 2), shape=fixed([4, 2])),
    raw("ScatterNdNonAliasingAdd", input=floats(3), indices=i32([[1], [1]]), updates=floats(2)),
    raw("TensorScatterUpdate", tensor=floats(3, 2), indices=i32([[2], [0], [2]]), updates=floats(3, 2)),
    case("TensorScatterUpdate", edited_shape, floats(2, 3)),
    raw(
        "TensorScatterAdd",
        tensor=floats(3, 130),
        indices=i64([[2], [2]]),
        updates=floats(2, 130),
        label="wide",
    ),
    raw("TensorScatterSub", tensor=ints(3, dtype="uint8"), indices=i32([[1]]), updates=np.uint8([200])),
    raw("TensorScatterMax", tensor=f32([0, nan, 1]), indices=i32([[0], [1], [2]]), updates=f32([nan, 1, 2])),
    raw("TensorScatterMin", tensor=ints(2, 2), indices=i32([[0, 1], [0, 1]]), updates=i32([-20, -30])),
    *(
        case(
            op,
            lambda x, i, v, op=op: getattr(tf.raw_ops, op)(x=-x, i=i, v=v),
            floats(3, 2),
            i32([-1, 3]),
            floats(2, 2),
        )
        for op in ("InplaceUpdate", "InplaceAdd", "InplaceSub")
    ),
    raw("InvertPermutation", x=i64([2, 0, 3, 1])),
    raw("UnravelIndex", indices=i32([22, 41, 0]), dims=i32([7, 2, 3])),
    raw("GatherV2", params=floats(0, 0), indices=i32([0]), axis=1, label="unused-index"),
]

MORE = [
    raw("GatherV2", params=bools(3, 3), indices=np.int16([2, 0]), axis=i32(1)),
    raw("GatherV2", params=floats(2, 3, 4), indices=ints(2, 5, low=0, high=4), axis=2, batch_dims=-1),
    raw("GatherV2", params=floats(0, 3), indices=ints(0), axis=0, label="empty"),
    raw("GatherNd", params=bools(3, 4), indices=i32([2, 3])),
    raw("GatherNd", params=floats(3), indices=i64([[[2]], [[0]]])),
    raw("GatherNd", params=floats(3), indices=fixed(ints(2, 0)), label="whole"),
    raw("GatherNd", params=ints(2, 2), indices=fixed([[1], [2]]), bad_indices_policy="IGNORE"),
    raw("ScatterNd", indices=fixed([[1, 0], [1, 0]]), updates=np.array([True, True]), shape=i32([2, 2])),
    raw("ScatterNd", indices=i32([[4], [1]]), updates=floats(2), shape=[2], bad_indices_policy="IGNORE"),
    raw("ScatterNd", indices=i32([[0, 2]]), updates=floats(1), shape=[2, 2], raises=True),
    raw("TensorScatterUpdate", tensor=floats(3, 2), indices=ints(0, 2), updates=floats(0), label="empty"),
    raw(
        "TensorScatterAdd",
        tensor=floats(2, dtype="complex64"),
        indices=[[1]],
        updates=floats(1, dtype="complex64"),
    ),
    raw("TensorScatterAdd", tensor=floats(3, 2), indices=i32([[1]]), updates=floats(1, 3), raises=True),
    raw("InvertPermutation", x=i32([0, 0]), raises=True),
    raw("UnravelIndex", indices=i64(5), dims=[2, 3]),
    raw("UnravelIndex", indices=i32([6]), dims=[2, 3], raises=True),
    raw("Gather", params=floats(3, 0), indices=i32([2**30, -1]), label="unused-index"),
    case("GatherV2", lambda x: tf.gather(x, [7], axis=1), fixed(floats(0, 3)), label="unused-constant"),
    raw("GatherV2", params=floats(0, 3), indices=[1, 7], axis=1, label="unused-constant-of-any-shape"),
    raw(
        "GatherV2",
        params=floats(2, 0, 3),
        indices=i32([[7], [7]]),
        axis=2,
        batch_dims=1,
        label="unused-batch",
    ),
    raw("GatherV2", params=floats(2, 3), indices=[1, 3], axis=1, raises=True),
    raw("GatherV2", params=floats(2, 0), indices=i32([0]), axis=1, raises=True),
]

test_op = table(CASES)
test_more = pytest.mark.slow(table(MORE))


def random_gather(rng):
    shape = rng.integers(1, 5, rng.integers(1, 5))
    axis = int(rng.integers(len(shape)))
    batch_dims = int(rng.integers(axis + 1))
    indices = rng.integers(0, shape[axis], [*shape[:batch_dims], *rng.integers(0, 4, rng.integers(3))])
    params = rng.random(shape, "float32")
    return raw("GatherV2", params=params, indices=np.asarray(indices), axis=axis, batch_dims=batch_dims)


def random_scatter(rng):
    shape = rng.integers(1, 5, rng.integers(1, 4))
    depth, outer = rng.integers(1, len(shape) + 1), rng.integers(0, 5, rng.integers(1, 3))
    indices = rng.integers(0, shape[:depth], [*outer, depth])
    op = rng.choice(
        ["GatherNd", *(f"TensorScatter{kind}" for kind in ("Update", "Add", "Sub", "Min", "Max"))]
    )
    x, updates = rng.random(shape, "float32"), rng.random([*outer, *shape[depth:]], "float32")
    if op == "GatherNd":
        return raw(op, params=x, indices=fixed(indices))
    return raw(op, tensor=x, indices=indices, updates=updates)


@pytest.mark.parametrize("unknown", [False, True])
@pytest.mark.parametrize("draw", [random_gather, random_scatter])
def test_random_geometry(draw, unknown):
    rng = np.random.default_rng(int(unknown))
    for got, want in run_cases([draw(rng) for _ in range(12)], "llvm", unknown):
        assert_same(got, want)
