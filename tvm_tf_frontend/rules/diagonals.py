"""Ops that read, write or keep the diagonals of matrices."""

from dataclasses import dataclass
from typing import Any

from ..emit import Builder, Dim, Tensor, dims, maths, operands
from .registry import rule

_RUN_TIME_K = "a pair `k` that is not constant must name two different diagonals"


@rule("Diag")
def diag(b: Builder, x: Tensor) -> Tensor:
    b.require(x.rank >= 1, "the input must have rank at least 1")
    return b.reshape(matrix_diag(b, b.reshape(x, [x.size])), x.shape * 2)


@rule("DiagPart")
def diag_part(b: Builder, x: Tensor) -> Tensor:
    half = x.rank // 2
    b.require(half > 0, "the input must have rank at least 2")
    shape = b.unify_shapes(x.shape[:half], x.shape[half:], "the two halves of the shape must be equal")
    return b.compute(shape, x.dtype, lambda *i: x[i * 2])


@dataclass(frozen=True)
class _Band:
    """The diagonals from `high` down to `low` of a matrix, packed as the rows of another."""

    low: Dim
    high: Dim
    rows: Dim
    columns: Dim
    align: str

    @property
    def packed_shape(self) -> list[Dim]:
        longest = dims.minimum(
            self.rows + dims.minimum(self.high, 0), self.columns - dims.maximum(self.low, 0)
        )
        return [self.high - self.low + 1, longest]

    def padding(self, d: Any) -> Any:
        """Inside a kernel: how many places of its packed row come before diagonal `d`."""
        if self.low == self.high:
            return 0
        above, below = (side == "RIGHT" for side in self.align.split("_"))
        length = maths.minimum(self.rows + maths.minimum(d, 0), self.columns - maths.maximum(d, 0))
        return maths.where(((d < 0) | above) & ((d > 0) | below), self.packed_shape[1] - length, 0)

    def element(self, packed: Tensor, i: tuple[Any, ...], default: Any) -> Any:
        """Inside a kernel: the matrix's element, or `default` outside the band."""
        *batch, row, column = i
        d = column - row
        return packed.get([*batch, self.high - d, maths.minimum(row, column) + self.padding(d)], default)


def _limits(b: Builder, k: Tensor | None) -> tuple[Dim, Dim]:
    if k is None:
        return 0, 0
    b.require_rank(k, 0, 1, what="k")
    count = operands.common_length(b, [k], range(1, 3), "k")
    b.require(count in (1, 2), "k must have one or two elements")
    values = b.ints(b.reshape(k, [count]))
    b.require(values[0] <= values[-1], "k[0] must not exceed k[1]")
    return values[0], values[-1]


def _is_single(b: Builder, low: Dim, high: Dim) -> bool:
    """Whether the band is one diagonal, which is packed without an axis for the diagonals."""
    if low != high:
        b.require(low < high, f"{_RUN_TIME_K}, since that decides the rank; make it constant or a scalar")
    return low == high


def _band_in(b: Builder, x: Tensor, k: Tensor | None, align: str) -> _Band:
    b.require(x.rank >= 2, "the input must have rank at least 2")
    band = _Band(*_limits(b, k), x.shape[-2], x.shape[-1], align)
    for d in (band.low, band.high):
        b.require(
            dims.any_of([(d > -band.rows) & (d < band.columns), dims.equal(d, 0)]), "k is out of bounds"
        )
    return band


@rule("MatrixDiag", "MatrixDiagV2", "MatrixDiagV3", limits=_RUN_TIME_K)
def matrix_diag(
    b: Builder,
    diagonal: Tensor,
    k: Tensor | None = None,
    num_rows: Tensor | None = None,
    num_cols: Tensor | None = None,
    padding: Tensor | None = None,
    *,
    align: str = "LEFT_LEFT",
) -> Tensor:
    low, high = _limits(b, k)
    single = _is_single(b, low, high)
    b.require(diagonal.rank >= 2 - single, f"the diagonal must have rank at least {2 - single}")
    packed = b.expand_dims(diagonal, diagonal.rank - 1) if single else diagonal
    *batch, count, length = packed.shape
    b.unify(count, high - low + 1, "the number of diagonals must match k")
    least = length - dims.minimum(high, 0), length + dims.maximum(low, 0)
    given = [-1 if size is None else b.integer(size) for size in (num_rows, num_cols)]
    free = [dims.equal(size, -1) for size in given]
    square = dims.all_of(free)
    rows, columns = (
        b.size(dims.select(square, dims.maximum(*least), dims.select(is_free, fewest, size)))
        for is_free, fewest, size in zip(free, least, given, strict=True)
    )
    b.require(
        dims.equal(dims.minimum(rows - least[0], columns - least[1]), 0),
        "num_rows and num_cols do not suit k and the length of the diagonals",
    )
    band, fill = _Band(low, high, rows, columns, align), _fill_value(b, padding, diagonal.dtype)
    return b.compute(
        operands.sizes(b, [*batch, rows, columns]),
        diagonal.dtype,
        lambda *i: band.element(packed, i, fill[()]),
    )


def _fill_value(b: Builder, padding: Tensor | None, dtype: str) -> Tensor:
    return b.constant(0, dtype) if padding is None else b.reshape(padding, [])


@rule("MatrixDiagPart", "MatrixDiagPartV2", "MatrixDiagPartV3", limits=_RUN_TIME_K)
def matrix_diag_part(
    b: Builder, x: Tensor, k: Tensor | None = None, padding: Tensor | None = None, *, align: str = "LEFT_LEFT"
) -> Tensor:
    band, fill = _band_in(b, x, k, align), _fill_value(b, padding, x.dtype)

    def element(*i: Any) -> Any:
        d = band.high - i[-2]
        along = i[-1] - band.padding(d)
        return x.get([*i[:-2], along - maths.minimum(d, 0), along + maths.maximum(d, 0)], fill[()])

    packed = b.compute([*x.shape[:-2], *band.packed_shape], x.dtype, element)
    return b.row(packed, 0, x.rank - 2) if _is_single(b, band.low, band.high) else packed


@rule("MatrixSetDiag", "MatrixSetDiagV2", "MatrixSetDiagV3")
def matrix_set_diag(
    b: Builder, x: Tensor, diagonal: Tensor, k: Tensor | None = None, *, align: str = "LEFT_LEFT"
) -> Tensor:
    band, single = _band_in(b, x, k, align), diagonal.rank == x.rank - 1
    message = "the diagonal's shape does not suit the input and k"
    b.require(single or band.low < band.high, message)
    packed = b.expand_dims(diagonal, diagonal.rank - 1) if single else diagonal
    b.unify_shapes(packed.shape, [*x.shape[:-2], *band.packed_shape], message)
    return b.compute(x.shape, x.dtype, lambda *i: band.element(packed, i, x[i]))


@rule("MatrixBandPart")
def matrix_band_part(b: Builder, x: Tensor, num_lower: Tensor, num_upper: Tensor) -> Tensor:
    b.require(x.rank >= 2, "the input must have rank at least 2")
    lower, upper = b.integer(num_lower), b.integer(num_upper)
    b.require(
        dims.all_of([lower <= x.shape[-2], upper <= x.shape[-1]]),
        "the band must not be wider than the matrix",
    )

    def element(*i: Any) -> Any:
        d = i[-1] - i[-2]
        return maths.where(((-d <= lower) | (lower < 0)) & ((d <= upper) | (upper < 0)), x[i], 0)

    return b.compute(x.shape, x.dtype, element)
