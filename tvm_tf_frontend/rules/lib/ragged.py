"""Row splits: row `r` of a ragged tensor holds the values from `splits[r]` up to `splits[r + 1]`."""

from typing import Any

from ...emit import indexing, kernel, maths, spans
from ...emit.builder import Builder
from ...emit.dims import Dim
from ...emit.rows import Rows
from ...emit.scan import scan
from ...emit.values import Tensor


def require_sorted(b: Builder, x: Tensor, what: str) -> None:
    """Raise unless a vector never falls, starting from zero."""
    rising = b.compute(x.shape, "bool", lambda i: x[i] >= x.get([i - 1], 0), name="is_sorted")
    b.require_all(rising, f"{what} must be sorted and not negative")


def checked_splits(
    b: Builder, splits: Tensor, count: Dim, *, from_start: bool = True, to_end: bool = True
) -> Tensor:
    """The splits as int64, checked to lie within `count` values and to reach the ends that they must."""
    b.require_rank(splits, 1, what="row splits")
    b.require(splits.size > 0, "row splits must not be empty")
    splits = b.cast(splits, "int64")
    require_sorted(b, splits, "row splits")

    def fits() -> object:
        first, last = splits[0], splits[splits.size - 1]
        return ((first == 0) | (not from_start)) & (last == count if to_end else last <= count)

    b.require_all(
        b.compute([], "bool", fits, name="splits_fit"), "row splits do not match the number of values"
    )
    return splits


def splits_from_lengths(b: Builder, lengths: Tensor) -> Tensor:
    return scan(b, "sum", b.pad(lengths, [(1, 0)]), 0)


def row_lengths(b: Builder, splits: Tensor) -> Tensor:
    return b.compute([splits.size - 1], "int64", lambda r: splits[r + 1] - splits[r], name="row_lengths")


def row_ids(b: Builder, splits: Tensor, count: Dim) -> Tensor:
    """The row of each of the `count` values that the splits cover: how many rows end before it."""
    ends = b.slice(splits, [1], [splits.size - 1])
    return scan(b, "sum", indexing.count_rows(b, ends, count), 0)


def select_rows(b: Builder, splits: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The splits of these rows put one after another, and the position that each value had."""
    chosen = splits_from_lengths(b, indexing.take(b, row_lengths(b, splits), rows))
    ids = row_ids(b, chosen, indexing.last_size(b, chosen))
    return chosen, b.compute(ids.shape, "int64", lambda i: splits[rows[ids[i]]] + i - chosen[ids[i]])


def sparse_indices(b: Builder, rows: Rows) -> Tensor:
    """The row and the column of each value."""
    with b.kernel("sparse_indices", [rows.splits.size - 1]) as k:
        indices, (row,) = k.output([rows.total, 2], "int64"), k.index
        with kernel.loop(rows.splits[row + 1] - rows.splits[row]) as column:
            indices[rows.splits[row] + column, 0], indices[rows.splits[row] + column, 1] = row, column
    return indices.tensor


def as_sparse(b: Builder, rows: Rows, values: Tensor, indices: Tensor | None = None) -> list[Tensor]:
    return [
        indices or sparse_indices(b, rows),
        values,
        b.constant([rows.splits.size - 1, rows.widest], "int64"),
    ]


@spans.moves
def to_dense(b: Builder, values: Tensor, padding: Tensor, splits: Tensor, width: Dim) -> Tensor:
    """Rows of one width. `padding` has one element, one for each column, or none if no row is short."""

    def element(row: Any, column: Any) -> Any:
        at = splits[row] + column
        filler = padding.get([maths.minimum(column, padding.size - 1)], 0)
        return values.get([maths.where(at < splits[row + 1], at, -1)], filler)

    return b.compute([splits.size - 1, width], values.dtype, element, name="to_dense")
