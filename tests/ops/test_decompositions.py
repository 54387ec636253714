import numpy as np
import pytest
import tensorflow as tf

import tvm_tf_frontend as ttf

from .harness import TOLERANCE, assert_same, case, fixed, floats, raw, seed, table

seed(__name__)

EMPTY = [(2, 0, 3), (3, 0), (0, 2, 2)]
NOT_FINITE = np.float32([[[1, 2], [np.nan, 3]], [[1, 2], [np.inf, 3]], [[4, 1], [2, 3]]])
# The reduction to a bidiagonal leaves these as they are: a zero on the diagonal, in each place.
ZERO_PIVOTS = np.array([np.diag(np.arange(17.0) - n) + np.eye(17, k=1) for n in (0, 8, 16)])


def adjoint(x):
    return x.conj().swapaxes(-1, -2)


def low_rank(rows, columns, rank, dtype="float32"):
    return floats(rows, rank, dtype=dtype) @ floats(rank, columns, dtype=dtype)


def assert_factors(x, left, middle, right):
    """`x` is `left @ middle @ right*`, and both sides have orthonormal columns."""
    limit = TOLERANCE[x.dtype.name]
    np.testing.assert_allclose(left @ middle @ adjoint(right), x, rtol=0, atol=limit * np.abs(x).max())
    for side in (left, right):
        assert np.abs(adjoint(side) @ side - np.eye(side.shape[-1])).max() < limit


def up_to_basis(op, x, **options):
    """TensorFlow's values, and any valid vectors. For vectors that only rounding errors single out."""

    def check(ours, theirs):
        assert [(y.dtype, y.shape) for y in ours] == [(y.dtype, y.shape) for y in theirs]
        values, left, right = ours[0], ours[1], ours[-1]
        scale = np.abs(theirs[0]).max()
        assert_same([values / scale], [theirs[0] / scale])
        middle = np.zeros((*x.shape[:-2], left.shape[-1], right.shape[-1]), x.dtype)
        diagonal = np.arange(values.shape[-1])
        middle[..., diagonal, diagonal] = values
        assert_factors(x, left, middle, right)

    return raw(op, input=x, check=check, **options)


def values_only(op, x, label="values"):
    """The other outputs are uninitialised in TensorFlow."""

    def check(ours, theirs):
        assert [y.shape for y in ours] == [y.shape for y in theirs]
        assert_same(ours[:1], theirs[:1])

    return raw(op, input=x, check=check, label=label, **{"compute_uv" if op == "Svd" else "compute_v": False})


def deficient_qr(x):
    def check(ours, theirs):
        q, r = ours
        assert (q.shape, r.shape) == tuple(y.shape for y in theirs)
        assert not np.tril(r, -1).any()
        assert_factors(x, q, r, np.eye(x.shape[-1]))

    return raw("Qr", input=x, check=check, label="deficient")


def hermitian(*shape, dtype="float32"):
    x = floats(*shape, dtype=dtype)
    return x + adjoint(x)


def with_noise_above(x):
    return x + np.triu(floats(*x.shape, dtype=x.dtype.name), 1)


# Unknown dims take long to compile here, and are left to the sweep.
CASES = [
    raw("Qr", input=fixed(floats(2, 5, 3))),
    raw("SelfAdjointEigV2", input=fixed(with_noise_above(hermitian(2, 4, 4)))),
    raw("Svd", input=fixed(floats(2, 3, 4)), full_matrices=True),
]

SWEEP = [
    *(
        raw(op, input=floats(*shape), full_matrices=full, label=f"{shape}-{full}")
        for op in ("Qr", "Svd")
        for shape, full in [((7, 4), True), ((2, 5), False), ((1, 1), False)]
    ),
    *(
        raw(op, input=floats(*shape), full_matrices=True, label=f"empty-{shape}")
        for op in ("Qr", "Svd")
        for shape in EMPTY
    ),
    *(raw(op, input=NOT_FINITE, label="not-finite") for op in ("Qr", "Svd")),
    *(
        raw(op, input=np.float32([np.zeros((3, 3)), np.eye(3), np.diag([1, -3, 2])]), label="diagonal")
        for op in ("Qr", "Svd", "SelfAdjointEigV2")
    ),
    raw("Qr", input=floats(2, 4, 4, dtype="complex64")),
    raw("Qr", input=floats(60, 53, dtype="complex128"), full_matrices=True),
    case(
        "Qr",
        tf.linalg.qr,
        floats(4, 3, dtype="float16"),
        label="float16",
        reference=lambda x: [tf.cast(y, x.dtype) for y in tf.linalg.qr(tf.cast(x, tf.float32))],
    ),
    deficient_qr(low_rank(6, 5, 2)),
    raw("Svd", input=floats(3, 40, 15, dtype="float64"), label="widest-jacobi"),
    raw("Svd", input=NOT_FINITE[:2].astype("complex64"), label="complex-not-finite"),
    up_to_basis("Svd", floats(2, 20, 33), label="bidiagonal"),
    up_to_basis("Svd", floats(2, 9, 5, dtype="complex128"), full_matrices=True, label="complex-full"),
    up_to_basis("Svd", ZERO_PIVOTS, label="zero-pivots"),
    up_to_basis("Svd", low_rank(5, 4, 2) * np.float32(1e30), label="deficient"),
    up_to_basis("Svd", low_rank(30, 25, 3, "float64") * 1e-200, label="deficient-bidiagonal"),
    values_only("Svd", floats(2, 4, 6)),
    values_only("Svd", NOT_FINITE, "values-not-finite"),
    values_only("SelfAdjointEigV2", hermitian(2, 6, 6, dtype="complex128")),
    raw("SelfAdjointEigV2", input=with_noise_above(hermitian(5, 5, dtype="complex64"))),
    raw("SelfAdjointEigV2", input=hermitian(9, 9, dtype="float64")),
    up_to_basis("SelfAdjointEigV2", hermitian(2, 40, 40), label="large"),
    raw("SelfAdjointEigV2", input=np.float32([[[-3]], [[np.nan]], [[np.inf]]]), label="scalars"),
    raw("SelfAdjointEigV2", input=np.float32([[1, np.nan], [2, 3]]), label="unread"),
    raw("SelfAdjointEigV2", input=floats(2, 0, 0), label="empty"),
    up_to_basis("SelfAdjointEigV2", np.ones((20, 20)), label="repeated"),
    *(raw("SelfAdjointEigV2", input=x, raises=True) for x in (floats(2, 3), *NOT_FINITE[:2])),
]

test_op = table(CASES)
test_sweep = pytest.mark.slow(table(SWEEP))


@pytest.mark.slow
def test_one_model_takes_each_way_to_the_singular_vectors():
    model = ttf.compile(tf.function(tf.linalg.svd, input_signature=[tf.TensorSpec([None, None])]))
    for shape in [(3, 3), (5, 2), (2, 5), (20, 17), (3, 16)]:
        x = floats(*shape)
        values, left, right = model(x)
        assert_factors(x, left, np.diag(values), right)
