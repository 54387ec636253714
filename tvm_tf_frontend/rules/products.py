"""Matrix products and contractions."""

from collections.abc import Hashable, Sequence

from ..emit import Builder, Tensor
from ..symbolic import dtypes
from .lib.einsum import contract, einsum
from .registry import Matmul, rule


@rule("MatMul")
def mat_mul(
    b: Builder, x: Tensor, y: Tensor, *, transpose_a: bool, transpose_b: bool, matmul: Matmul
) -> Tensor:
    b.require_rank(x, 2, what="the left operand")
    b.require_rank(y, 2, what="the right operand")
    return matmul(b.move_axis(x, 0, 1) if transpose_a else x, b.move_axis(y, 0, 1) if transpose_b else y)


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
    matmul: Matmul,
) -> Tensor:
    """The operands are dense: the flags only say that they hold many zeros."""
    return mat_mul(b, b.widen(x), b.widen(y), transpose_a=transpose_a, transpose_b=transpose_b, matmul=matmul)


@rule("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def batch_mat_mul(
    b: Builder, x: Tensor, y: Tensor, *, adj_x: bool, adj_y: bool, matmul: Matmul, Tout: str = ""
) -> Tensor:
    b.require(min(x.rank, y.rank) >= 2, f"the operands must have at least two axes, but are {x} and {y}")
    if b.node_op == "BatchMatMul":
        b.unify_shapes(x.shape[:-2], y.shape[:-2], "the batch dimensions must be equal")
    x, y = b.cast(x, Tout or x.dtype), b.cast(y, Tout or y.dtype)
    return matmul(b.adjoint(x) if adj_x else x, b.adjoint(y) if adj_y else y)


@rule("Einsum")
def einsum_(b: Builder, operands: list[Tensor], *, equation: str, matmul: Matmul) -> Tensor:
    return einsum(b, matmul, equation, *operands)


@rule("XlaEinsum")
def xla_einsum(b: Builder, x: Tensor, y: Tensor, *, equation: str, matmul: Matmul) -> Tensor:
    return einsum(b, matmul, equation, x, y)


@rule("XlaDot", "XlaDotV2")
def xla_dot(
    b: Builder,
    x: Tensor,
    y: Tensor,
    *,
    dimension_numbers: str,
    precision_config: str,
    matmul: Matmul,
    preferred_element_type: str = "",
) -> Tensor:
    """The result has the batch axes, then the other axes of `x`, then those of `y`."""
    from ..tf import xla  # not at the top: listing the rules does not need TensorFlow

    numbers = xla.parse("DotDimensionNumbers", dimension_numbers)
    left = [*numbers.lhs_batch_dimensions, *numbers.lhs_contracting_dimensions]
    right = [*numbers.rhs_batch_dimensions, *numbers.rhs_contracting_dimensions]
    batch = len(numbers.lhs_batch_dimensions)
    b.require((len(left), batch) == (len(right), len(numbers.rhs_batch_dimensions)), "the axes must pair up")
    labels = [_dot_labels(b, x, left, "left"), _dot_labels(b, y, right, "right")]
    free = [label for side in labels for label in side if not isinstance(label, int)]
    result = preferred_element_type or x.dtype
    wide = max(result, x.dtype, y.dtype, key=lambda dtype: dtypes.bits(dtypes.working(dtype)))
    operands = [b.cast(operand, dtypes.working(wide)) for operand in (x, y)]
    return b.cast(contract(b, matmul, operands, labels, [*range(batch), *free]), result)


def _dot_labels(b: Builder, x: Tensor, paired: Sequence[int], side: str) -> list[Hashable]:
    b.require(len(set(paired) & set(range(x.rank))) == len(paired), "the axes must be distinct, and in range")
    return [paired.index(axis) if axis in paired else (side, axis) for axis in range(x.rank)]
