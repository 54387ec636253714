"""Matrix products and contractions."""

from ..emit import Builder, Tensor
from ..emit.einsum import einsum
from .registry import rule


@rule("MatMul")
def mat_mul(b: Builder, x: Tensor, y: Tensor, *, transpose_a: bool, transpose_b: bool) -> Tensor:
    b.require_rank(x, 2, what="the left operand")
    b.require_rank(y, 2, what="the right operand")
    return b.matmul(b.move_axis(x, 0, 1) if transpose_a else x, b.move_axis(y, 0, 1) if transpose_b else y)


@rule("SparseMatMul")
def sparse_mat_mul(
    b: Builder,
    x: Tensor,
    y: Tensor,
    *,
    transpose_a: bool,
    transpose_b: bool,
    a_is_sparse: bool,
    b_is_sparse: bool,
) -> Tensor:
    """The operands are dense: the flags only say that they hold many zeros."""
    return mat_mul(b, b.widen(x), b.widen(y), transpose_a=transpose_a, transpose_b=transpose_b)


@rule("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def batch_mat_mul(b: Builder, x: Tensor, y: Tensor, *, adj_x: bool, adj_y: bool, Tout: str = "") -> Tensor:
    b.require(min(x.rank, y.rank) >= 2, f"the operands must have at least two axes, but are {x} and {y}")
    x, y = b.cast(x, Tout or x.dtype), b.cast(y, Tout or y.dtype)
    return b.matmul(b.adjoint(x) if adj_x else x, b.adjoint(y) if adj_y else y)


@rule("Einsum")
def einsum_(b: Builder, operands: list[Tensor], *, equation: str) -> Tensor:
    return einsum(b, equation, *operands)


@rule("XlaEinsum")
def xla_einsum(b: Builder, x: Tensor, y: Tensor, *, equation: str) -> Tensor:
    return einsum(b, equation, x, y)
