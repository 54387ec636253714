import itertools

import numpy as np
import pytest
from tensorflow.compiler.tf2xla.ops import gen_xla_ops
from tensorflow.compiler.xla import xla_data_pb2

from .harness import assert_same, case, floats, ints, raw, run_cases, seed, table
from .numeric import kernel_dtypes, values

seed(__name__)

FLAGS = list(itertools.product((False, True), repeat=2))


def einsum(equation, *shapes, dtype="float32", **options):
    operands = [values(dtype, *shape) for shape in shapes]
    return raw("Einsum", inputs=operands, equation=equation, label=equation, **options)


def xla_dot(result=None, **axes):
    numbers = xla_data_pb2.DotDimensionNumbers(
        **{f"{name}_dimensions": value for name, value in axes.items()}
    )
    if result:
        return lambda x, y: gen_xla_ops.xla_dot_v2(x, y, numbers.SerializeToString(), b"", result)
    return lambda x, y: gen_xla_ops.xla_dot(x, y, numbers.SerializeToString(), b"")


CASES = [
    *(raw("MatMul", a=floats(3, 3), b=floats(3, 3), transpose_a=p, transpose_b=q) for p, q in FLAGS),
    raw("MatMul", a=floats(7, 5), b=floats(19, 5).tolist(), transpose_b=True, label="weights"),
    raw("MatMul", a=floats(2, 0), b=floats(0, 3), label="no-terms"),
    raw("MatMul", a=floats(2, 2, dtype="complex64"), b=[[1j], [2 - 1j]], label="complex-weights"),
    raw("MatMul", a=floats(2, 3), b=floats(2, 3), raises=True),
    raw("BatchMatMul", x=floats(2, 3, 4), y=floats(2, 5, 4), adj_y=True),
    raw("BatchMatMulV2", x=floats(2, 1, 3, 4), y=floats(3, 4, 2)),
    raw("BatchMatMulV2", x=floats(2, 1, 1), y=floats(3, 1, 1), raises=True),
    raw(
        "BatchMatMulV3",
        x=ints(2, 2, 3, high=128, dtype="int8"),
        y=ints(3, 2, high=256, dtype="uint8"),
        Tout="int32",
    ),
    case(
        "XlaDotV2",
        xla_dot("int32", lhs_batch=[1], rhs_batch=[2], lhs_contracting=[0], rhs_contracting=[1]),
        ints(4, 2, 3, high=128, dtype="int8"),
        ints(5, 4, 2, high=128, dtype="int8"),
    ),
    einsum("iij->j", (3, 3, 2)),
    einsum("ij->iji", (2, 3)),
    einsum("i,j->ji", (2,), (3,)),
    einsum("abc,cde->abde", (2, 3, 4), (4, 2, 3)),
    einsum("ij,jk->ik", (2, 1), (2, 3), raises=True),
    einsum("ii->i", (2, 3), raises=True),
]

SWEEP = [
    raw("MatMul", a=floats(0, 2), b=floats(2, 3), label="no-rows"),
    raw("MatMul", a=ints(2, 3), b=ints(3, 4), label="int32"),
    raw("MatMul", a=floats(2, 3, dtype="float16"), b=floats(3, 1, dtype="float16"), label="float16"),
    raw("MatMul", a=floats(3, 2, dtype="complex64"), b=floats(3, 4, dtype="complex64"), transpose_a=True),
    raw("SparseMatMul", a=floats(2, 3), b=floats(4, 3), transpose_b=True, a_is_sparse=True),
    raw("BatchMatMulV2", x=floats(2, 3, 4), y=floats(4, 2)),
    raw(
        "BatchMatMulV2",
        x=floats(2, 3, 2, dtype="complex128"),
        y=floats(1, 3, 1, dtype="complex128"),
        adj_x=True,
    ),
    case("XlaDot", xla_dot(lhs_contracting=[2, 0], rhs_contracting=[0, 1]), floats(2, 3, 4), floats(4, 2, 5)),
    case("XlaEinsum", lambda x, y: gen_xla_ops.xla_einsum(x, y, "ab,cb->ca"), floats(2, 3), floats(4, 3)),
    einsum("ij->ji", (2, 3)),
    einsum("i,i->", (3,), (3,), dtype="int32"),
    einsum(",a->a", (), (3,)),
    einsum("aecd,abcd->acbe", (2, 3, 2, 4), (2, 5, 2, 4)),
    einsum("...ij,...jk->...ik", (2, 1, 3, 4), (3, 4, 2)),
    einsum("i...j,jk...->k...", (2, 3, 4), (4, 2, 5, 1), dtype="complex64"),
    einsum("ij,jk->ik", (2, 0), (0, 3)),
    *(raw("MatMul", a=values(d, 2, 3), b=values(d, 3, 4), label=d) for d in kernel_dtypes("MatMul")),
    *(einsum("bij,bkj->bk", (2, 2, 2), (2, 3, 2), dtype=d) for d in kernel_dtypes("Einsum")),
    raw("BatchMatMul", x=floats(1, 3, 4), y=floats(2, 4, 5), raises=True),
]

test_op = table(CASES)
test_sweep = pytest.mark.slow(table(SWEEP))


@pytest.mark.parametrize("unknown", [False, True])
def test_any_einsum(unknown):
    rng = np.random.default_rng(5)

    def draw():
        sizes = dict(zip("abcde", rng.integers(1, 4, 5), strict=True))
        terms = [list(rng.choice(list(sizes), rng.integers(4))) for _ in range(rng.integers(1, 3))]
        output = [label for label in rng.permutation(sorted(set().union(*terms))) if rng.random() < 0.6]
        shapes = [[sizes[label] for label in term] for term in terms]
        for term, shape in zip(terms, shapes, strict=True):
            at = rng.integers(len(term) + 1)
            term.insert(at, "...")
            shape[at:at] = np.where(rng.random(2) < 0.3, 1, [2, 3])[rng.integers(3) :]
        output.insert(rng.integers(len(output) + 1), "...")
        equation = ",".join(map("".join, terms)) + "->" + "".join(output)
        operands = [rng.standard_normal(shape, "float32") for shape in shapes]
        return raw("Einsum", inputs=operands, equation=equation)

    for outcome in run_cases([draw() for _ in range(16)], "llvm", unknown):
        assert_same(*outcome)
