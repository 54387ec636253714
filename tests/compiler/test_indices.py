"""The algebra of indices, against Python's own integers."""

import itertools
import operator

import numpy as np
import pytest

from tvm_tf_frontend.compiler.ir import nests, scalar
from tvm_tf_frontend.symbolic import algebra as ix

N = ix.symbol("n", is_size=True)


@pytest.mark.parametrize("seed", range(8))
def test_simplifying_keeps_values_and_bounds_hold(seed):
    rng = np.random.default_rng(seed)
    leaves = [*nests.positions((6, 4, N)), N]
    points = [(i, j, k, n) for n in (1, 3) for i, j, k in itertools.product(range(6), range(4), range(n))]
    pool = [(leaf, [point[place] for point in points]) for place, leaf in enumerate(leaves)]
    constants = [(c, [c] * len(points)) for c in (2, 3, 4, 6, 12, -1, -3)] + [pool[3]]
    either = [(operator.add,) * 2, (operator.sub,) * 2, (ix.minimum, min), (ix.maximum, max)]
    by_constant = [
        (f, f) for f in (operator.mul, operator.mul, operator.floordiv, operator.mod, operator.add)
    ]
    for _ in range(60):
        functions, others = (either, pool) if rng.random() < 0.35 else (by_constant, constants)
        (symbolic, plain), (a, xs), (b, ys) = (c[rng.integers(len(c))] for c in (functions, pool, others))
        pool.append((index := symbolic(a, b), values := list(map(plain, xs, ys))))
        low, high = ix.bounds(index)
        for point, value in list(zip(points, values, strict=True))[::7]:
            at = dict(zip(leaves, point, strict=True))
            assert scalar.substitute(index, at) == value
            assert low is None or scalar.substitute(low, at) <= value
            assert high is None or scalar.substitute(high, at) >= value


@pytest.mark.parametrize("other", [(N * 6, 4), (N, 2, 12), (24, N), (N * 24,)])
def test_a_reshape_leaves_flat_addresses_alone(other):
    shape = (N, 3, 8)
    at = nests.positions(shape)
    assert nests.flatten(nests.reindex(at, shape, other), other) is nests.flatten(at, shape)


def test_axes_merge_only_where_every_address_allows():
    i, j, k = at = nests.positions((N, 3, 8))
    axes, _ = nests.merge([i, j, k], [nests.flatten(at, (N, 3, 8)), k])
    assert [ix.extent(axis) for axis in axes] == [N * 3, 8]


@pytest.mark.parametrize(("divisor", "extents"), [(64, [8, 64]), (80, [32, 16]), (12, [512])])
def test_an_axis_splits_where_that_frees_a_long_run_of_its_division(divisor, extents):
    (i,) = nests.positions((512,))
    axes, (address,) = nests.split([i], [i // divisor * 1000 + i % divisor])
    assert [ix.extent(axis) for axis in axes] == extents
    assert ix.stride(address, axes[-1]) == (1 if len(axes) == 2 else None)
