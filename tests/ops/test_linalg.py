import itertools

import numpy as np
import pytest
import tensorflow as tf

import tvm_tf_frontend as ttf

from .harness import assert_same, fixed, floats, raw, seed, table

seed(__name__)

SINGULAR = np.float32([[1, 2], [2, 4]])


def regular(*shape, dtype="float32"):
    """Well conditioned, but in need of pivoting."""
    return floats(*shape, dtype=dtype) + np.roll(np.eye(shape[-1], dtype=dtype), 1, 0) * 2 * shape[-1]


def definite(*shape, dtype="float32"):
    """With noise above the diagonal, which must not be read."""
    x = regular(*shape, dtype=dtype)
    return x @ x.conj().swapaxes(-1, -2) + np.triu(floats(*shape, dtype=dtype), 1)


def triangular(*shape, dtype="float32"):
    return floats(*shape, dtype=dtype) + np.eye(shape[-1], dtype=dtype) * 5


def same_triangle(ours, theirs):
    """TensorFlow leaves the rest of a failed factor uninitialised."""
    assert_same(ours, [np.tril(theirs[0])])


def least_squares(matrix, columns=2, l2=0, **options):
    rhs = floats(*matrix.shape[:-1], columns, dtype=matrix.dtype.name)
    return raw("MatrixSolveLs", matrix=matrix, rhs=rhs, l2_regularizer=np.float64(l2), **options)


def dependent(rows, columns, dtype="float32"):
    """Of rank 2."""
    return floats(rows, 2, dtype=dtype) @ floats(2, columns, dtype=dtype)


CASES = [
    raw("MatrixSolveLs", matrix=fixed(floats(5, 2)), rhs=fixed(floats(5, 1)), l2_regularizer=0.0),
    raw("Cholesky", input=definite(2, 5, 5)),
    raw(
        "Cholesky",
        input=np.float32([[[1, 2], [2, 1]], [[4, 0], [2, 5]]]),
        label="indefinite",
        check=same_triangle,
    ),
    raw("Cholesky", input=np.complex64([[1, 2], [2, 1]]), label="complex-indefinite", check=same_triangle),
    raw("Cholesky", input=floats(2, 3), raises=True),
    raw("MatrixDeterminant", input=floats(4, 3, 3)),
    raw("MatrixInverse", input=regular(2, 1, 6, 6)),
    raw("MatrixSolve", matrix=regular(2, 20, 20), rhs=floats(2, 20, 131), label="strips"),
    raw("Cholesky", input=definite(40, 40) / 80, label="vectorised"),
    raw("MatrixInverse", input=floats(2, 0, 0), label="empty"),
    raw("MatrixInverse", input=SINGULAR, raises=True),
    raw("MatrixSolve", matrix=regular(2, 4, 4, dtype="float64"), rhs=floats(2, 4, 3, dtype="float64")),
    raw("MatrixSolve", matrix=SINGULAR, rhs=floats(2, 1), raises=True),
    raw("MatrixSolve", matrix=regular(2, 2), rhs=floats(3, 1), raises=True),
    raw(
        "MatrixTriangularSolve",
        matrix=triangular(3, 3, dtype="complex64"),
        rhs=floats(3, 2, dtype="complex64"),
        adjoint=True,
    ),
]

SWEEP = [
    least_squares(floats(2, 7, 3), l2=0.5),
    least_squares(floats(3, 8, dtype="complex128")),
    least_squares(np.float32([[1, 2], [np.nan, 3]]), label="not-finite"),
    least_squares(SINGULAR, columns=0, label="empty"),
    least_squares(np.float32([[1, 0], [2, 0]]), raises=True),
    least_squares(floats(3, 2), l2=-1, raises=True),
    raw("MatrixSolveLs", matrix=floats(3, 2), rhs=floats(2, 1), l2_regularizer=0, raises=True),
    *(
        least_squares(x, l2=5, fast=False)
        for x in (
            floats(2, 7, 3),
            floats(3, 6, dtype="complex64"),
            np.stack([dependent(6, 4), np.zeros((6, 4), "float32")]),
            dependent(4, 5, "complex128"),
            floats(3, 0),
        )
    ),
    raw("Cholesky", input=definite(3, 3, dtype="complex128")),
    raw("Lu", input=regular(2, 4, 4)),
    raw("MatrixInverse", input=regular(3, 3, dtype="complex64"), adjoint=True),
    raw("MatrixInverse", input=regular(2, 2, dtype="float16")),
    raw("MatrixSolve", matrix=regular(3, 3), rhs=floats(3, 1), adjoint=True),
    raw("MatrixSolve", matrix=SINGULAR, rhs=floats(2, 0), label="empty"),
    *(
        raw("MatrixTriangularSolve", matrix=triangular(2, 1, 3, 3), rhs=floats(2, 3, 2), lower=p, adjoint=q)
        for p, q in itertools.product((False, True), repeat=2)
    ),
    raw("MatrixTriangularSolve", matrix=np.float32([[1, 2], [2, 0]]), rhs=floats(2, 1), label="singular"),
    *(
        raw(op, input=x)
        for op in ("MatrixDeterminant", "LogMatrixDeterminant")
        for x in (floats(4, 3, 3), regular(4, 4, dtype="complex128"), SINGULAR, floats(2, 0, 0))
    ),
]

test_op = table(CASES)
test_sweep = pytest.mark.slow(table(SWEEP))


@pytest.mark.slow
def test_a_minimum_norm_solution_refuses_nan():
    """TensorFlow mostly gives zeros."""
    solve = tf.function(lambda x: tf.linalg.lstsq(x, x, fast=False), input_signature=[tf.TensorSpec([2, 2])])
    with pytest.raises(ttf.Error, match="must be finite"):
        ttf.compile(solve)(np.float32([[1, 2], [np.nan, 3]]))
