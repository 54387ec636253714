import numpy as np
import pytest
import tensorflow as tf

import tvm_tf_frontend as ttf

from .harness import assert_same, fixed, ints, raw, run_cases, seed, table
from .sweeps import compiled, random_indices, spoiled, sweep

seed(__name__)
i32, i64 = np.int32, np.int64
OPERATIONS = ["a-b", "b-a", "intersection", "union"]
ORDERED = i64([[0, 0], [0, 1], [0, 3], [2, 0], [2, 2]])
WITHIN_GROUPS = i64([[0, 3], [0, -1], [0, 3], [2, 2], [2, 0]])
NONE = ints(0, 2, dtype="int64")


def sparse(prefix, indices, shape=(3, 4), dtype="int32"):
    values = ints(len(indices), low=-1, high=3, dtype=dtype)
    return {
        f"{prefix}_indices": indices,
        f"{prefix}_values": values,
        f"{prefix}_shape": fixed(shape, "int64"),
    }


def dense_to_dense(x, y, operation="union", **options):
    return raw("DenseToDenseSetOperation", set1=x, set2=y, set_operation=operation, **options)


def dense_to_sparse(x, y, operation="union", **options):
    return raw("DenseToSparseSetOperation", set1=x, **y, set_operation=operation, **options)


def sparse_to_sparse(x, y, operation="union", **options):
    return raw("SparseToSparseSetOperation", **x, **y, set_operation=operation, **options)


CASES = [
    dense_to_sparse(ints(3, 5, low=-1, high=3), sparse("set2", ORDERED), "intersection"),
    dense_to_dense(ints(2, 3, 6, low=0, high=5), ints(2, 3, 2, low=0, high=5), "A-B"),
    dense_to_dense(i64([[2**63 - 1, -(2**63), 0]]), i64([[-1, 2**32]]), label="extremes"),
    dense_to_dense(ints(2, 90, high=99, dtype="uint8"), ints(2, 70, high=99, dtype="uint8"), "b-a"),
    dense_to_dense(ints(2, 0), ints(2, 3), label="empty-sets"),
    dense_to_dense(ints(0, 2), ints(0, 3), label="no-groups"),
    dense_to_dense(ints(2, 2), ints(3, 2), raises=True),
    dense_to_dense(ints(2, 2), ints(2, 2), "xor", raises=True),
    dense_to_sparse(ints(3, 2), sparse("set2", WITHIN_GROUPS), validate_indices=False),
    dense_to_sparse(ints(3, 2), sparse("set2", WITHIN_GROUPS), raises=True),
    sparse_to_sparse(sparse("set1", ORDERED, dtype="int8"), sparse("set2", ORDERED[1:], dtype="int8"), "a-b"),
    sparse_to_sparse(sparse("set1", ORDERED, [2**40, 9]), sparse("set2", NONE, [2**40, 0]), label="huge"),
    sparse_to_sparse(sparse("set1", NONE), sparse("set2", NONE), label="empty"),
    sparse_to_sparse(sparse("set1", NONE, [2**40] * 2), sparse("set2", NONE, [2**40, 1]), raises=True),
    raw("SetSize", **sparse("set", ORDERED)),
    raw("SetSize", **sparse("set", WITHIN_GROUPS, dtype="uint16"), validate_indices=False),
    raw("SetSize", **sparse("set", NONE), label="empty"),
    raw("SetSize", **sparse("set", ORDERED, [3, 3]), validate_indices=False, raises=True),
]

# Slow, since plain tvm.compile takes many seconds over each.
test_op = pytest.mark.slow(table(CASES))


def test_intersection_of_unknown_dims():
    ((ours, theirs),) = run_cases(CASES[:1], "llvm", unknown=True)
    assert_same(ours, theirs)


def random_sparse(rng, groups):
    shape = i64([*groups, rng.integers(7)])
    indices = random_indices(rng, shape)
    return spoiled(rng, indices), rng.integers(-2, 4, len(indices), "int32"), spoiled(rng, shape)


@pytest.mark.slow
def test_random_sparse_sets_of_any_rank():
    def build(*parts):
        names = [f"set{number}_{part}" for number in (1, 2) for part in ("indices", "values", "shape")]
        operands = dict(zip(names, parts, strict=True))
        return [tf.raw_ops.SparseToSparseSetOperation(**operands, set_operation=each) for each in OPERATIONS]

    rng = np.random.default_rng(0)
    shapes = (rng.integers(0, 5, rng.integers(1, 4)) for _ in range(300))
    sweep(build, ((*random_sparse(rng, groups), *random_sparse(rng, groups)) for groups in shapes))


@pytest.mark.slow
def test_random_dense_sets_and_sizes():
    def build(x, indices, values, shape):
        y = tf.SparseTensor(indices, values, shape)
        return tf.sets.size(y), [
            (z.indices, z.values, z.dense_shape) for z in (tf.sets.difference(x, y), tf.sets.union(x, x // 2))
        ]

    def sample(groups):
        indices, values, shape = random_sparse(rng, groups)
        return rng.integers(-2, 4, [*groups, rng.integers(6)], "int32"), indices, values, fixed(shape)

    rng = np.random.default_rng(1)
    sweep(build, (sample(rng.integers(0, 5, 2)) for _ in range(200)))


@pytest.mark.slow
@pytest.mark.parametrize("indices", [[[1, 0], [0, 0]], [[-1, 0], [0, 0]], [[0, 0], [3, 0]]])
def test_unvalidated_groups_must_be_in_order_and_in_bounds(indices):
    def build(indices):
        return tf.raw_ops.SetSize(
            set_indices=indices, set_values=[1, 2], set_shape=[3, 4], validate_indices=False
        )

    ours, _ = compiled(build, i64(indices))
    with pytest.raises(ttf.RunError, match="SetSize"):
        ours(i64(indices))
