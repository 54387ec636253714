"""Hashed features, and crosses: each way to take one value from each column of a row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from ..emit import Builder, Dim, Tensor, kernel, maths, operands, spans
from ..emit.kernel import Local, kept
from ..emit.rows import Rows, Sink
from ..emit.text import Text, span
from .lib import fingerprints, ragged
from .numerals import as_string
from .registry import rule

_SEPARATOR = b"_X_"
_NO_BUCKETS = 2**63 - 1
# The square of this is an int64, and no memory holds as many crosses.
_MOST_CROSSES = 2**31


def _hashed(b: Builder, x: Tensor, function: Callable[[Text], Any], name: str) -> Tensor:
    """As a vector and without the buckets, so that all nodes share one kernel."""
    return b.map(function, b.reshape(x, [x.size]), dtype="uint64", name=name)


def _buckets(b: Builder, x: Tensor, function: Callable[[Text], Any], count: int) -> Tensor:
    hashes = _hashed(b, x, function, b.node_op)
    return b.reshape(b.map(lambda hashed: fingerprints.bucket(hashed, count), hashes, dtype="int64"), x.shape)


@rule("StringToHashBucket", strings=True)
def hash_bucket(b: Builder, x: Tensor, *, num_buckets: int) -> Tensor:
    return _buckets(b, x, fingerprints.murmur, num_buckets)


@rule("StringToHashBucketFast", strings=True)
def hash_bucket_fast(b: Builder, x: Tensor, *, num_buckets: int) -> Tensor:
    return _buckets(b, x, fingerprints.fingerprint, num_buckets)


@rule("StringToHashBucketStrong", strings=True)
def hash_bucket_strong(b: Builder, x: Tensor, *, num_buckets: int, key: Sequence[int]) -> Tensor:
    b.require(len(key) == 2, "the key must have two elements")
    return _buckets(b, x, lambda text: fingerprints.sip(text, key), num_buckets)


@dataclass(frozen=True)
class _Column:
    values: Tensor
    splits: Tensor
    rows: Dim
    is_dense: bool = False


def _dense(b: Builder, x: Tensor) -> _Column:
    b.require_rank(x, 2, what="a dense input")
    splits = b.compute([x.shape[0] + 1], "int64", lambda row: row * x.shape[1])
    return _Column(b.reshape(x, [x.size]), splits, x.shape[0], is_dense=True)


def _sparse(
    b: Builder, indices: Tensor, values: Tensor, shape: Tensor, *, takes_earlier: bool = False
) -> _Column:
    """Each row takes the next values that are its own, or with `takes_earlier` any earlier row's too."""
    b.require_rank(values, 1, what="sparse values")
    b.unify_shapes(indices.shape, [values.size, 2], "sparse indices must have two for each value")
    rows = b.size(operands.vector(b, shape, 2, "a sparse shape")[0])
    with b.kernel("sparse_rows") as k:
        splits, at = k.output([rows + 1], "int64"), Local(0)
        splits[0] = 0
        with kernel.loop(rows) as row:

            def is_own() -> Any:
                own = indices.get([at.value, 0], rows)
                return own <= row if takes_earlier else own == row

            with kernel.repeat_while(is_own):
                at.value += 1
            splits[row + 1] = at.value
    return _Column(values, splits.tensor, rows)


def _ragged(b: Builder, values: Tensor, splits: Tensor) -> _Column:
    b.require_rank(values, 1, what="ragged values")
    return _Column(values, ragged.checked_splits(b, splits, values.size), splits.size - 1)


class _Crosses:
    def __init__(self, b: Builder, columns: Sequence[_Column]) -> None:
        self._b, self._columns = b, columns
        heights = [column.rows for column in columns] or [0]
        height = reduce(lambda x, y: b.unify(x, y, "the inputs must have the same batch size"), heights)

        def count(row: Any) -> Any:
            sizes = (column.splits[row + 1] - column.splits[row] for column in columns)
            return reduce(lambda x, y: maths.minimum(x * y, _MOST_CROSSES), sizes)

        self.rows = Rows.of(b, b.compute([height], "int64", count, name="count_crosses"))
        b.require(self.rows.widest < _MOST_CROSSES, "a row has too many crosses")
        self._indices = ragged.sparse_indices(b, self.rows)

    def joined(self, separator: Tensor | bytes) -> Tensor:
        texts = [as_string(self._b, column.values) for column in self._columns]

        def write(i: Any, sink: Sink) -> None:
            for k, part in enumerate(self._members(i, texts)):
                sink.write(b"" if not k else separator if isinstance(separator, bytes) else separator[()])
                sink.write(part)

        return spans.build(self._b, [self.rows.total], write)

    def hashed(self, hashes: Sequence[Tensor], buckets: Any, key: int | None = None) -> Tensor:
        def element(i: Any) -> Any:
            words = [*map(fingerprints.word, [key] * (key is not None) + self._members(i, hashes))]
            count = buckets[()] if isinstance(buckets, Tensor) else maths.scalar(buckets)
            return fingerprints.bucket(
                reduce(fingerprints.combine, words), maths.where(count > 0, count, _NO_BUCKETS)
            )

        return self._b.compute([self.rows.total], "int64", element)

    def fingerprinted(self, buckets: int, key: int) -> Tensor:
        """Integers stand for themselves."""
        values = (column.values for column in self._columns)
        return self.hashed(
            [_fingerprints(self._b, x) if x.dtype == "string" else x for x in values], buckets, key
        )

    def as_sparse(self, values: Tensor) -> list[Tensor]:
        return ragged.as_sparse(self._b, self.rows, values, self._indices)

    def _members(self, i: Any, vectors: Sequence[Tensor]) -> list[Any]:
        """The last column varies fastest."""
        row, rest, members = kept(self._indices[i, 0]), self._indices[i, 1], []
        for column, vector in zip(reversed(self._columns), reversed(vectors), strict=True):
            start = kept(column.splits[row])
            size = kept(column.splits[row + 1] - start)
            later = kept(maths.truncating_divide(rest, size))
            members.append(vector[start + rest - later * size])
            rest = later
        return members[::-1]


def _fingerprints(b: Builder, x: Tensor) -> Tensor:
    return _hashed(b, x, fingerprints.fingerprint, "StringToHashBucketFast")


def _sparse_then_dense(b: Builder, *inputs: Sequence[Tensor]) -> list[_Column]:
    *sparse, dense = inputs
    b.require(len({*map(len, sparse)}) == 1, "each sparse input needs indices, values and a shape")
    return [*(_sparse(b, *parts) for parts in zip(*sparse, strict=True)), *(_dense(b, x) for x in dense)]


@rule("SparseCross", strings=True)
def sparse_cross(
    b: Builder,
    *inputs: list[Tensor],
    hashed_output: bool,
    num_buckets: int,
    hash_key: int,
    out_type: str,
    internal_type: str,
) -> list[Tensor]:
    columns = _sparse_then_dense(b, *inputs)
    has_integers = any(column.values.dtype != "string" for column in columns)
    b.require(
        not (has_integers and internal_type == "string"),
        "with internal_type string, all inputs must be strings",
    )
    crosses = _Crosses(b, columns)
    values = (
        crosses.joined(_SEPARATOR) if out_type == "string" else crosses.fingerprinted(num_buckets, hash_key)
    )
    return crosses.as_sparse(values)


@rule("SparseCrossV2", strings=True)
def sparse_cross_v2(b: Builder, *inputs: Any) -> list[Tensor]:
    *parts, separator = inputs
    b.require_rank(separator, 0, what="the separator")
    crosses = _Crosses(b, _sparse_then_dense(b, *parts))
    return crosses.as_sparse(crosses.joined(separator))


@rule("SparseCrossHashed", strings=True)
def sparse_cross_hashed(b: Builder, *inputs: Any) -> list[Tensor]:
    *parts, buckets, strong, salt = inputs
    b.require_rank(buckets, 0, what="num_buckets")
    is_strong = b.choose(b.integer(strong), range(2), "strong_hash")
    salt = b.with_shape(b.reshape(salt, [salt.size]), [2], "the salt must have two elements")

    def hashes(column: _Column) -> Tensor:
        if column.values.dtype != "string":
            if column.is_dense and not is_strong:
                return column.values
            column = replace(column, values=_low_bytes(b, column.values))
        if not is_strong:
            return _fingerprints(b, column.values)
        return _hashed(b, column.values, lambda text: fingerprints.sip(text, [salt[0], salt[1]]), "sip")

    columns = _sparse_then_dense(b, *parts)
    crosses = _Crosses(b, columns)
    return crosses.as_sparse(crosses.hashed([*map(hashes, columns)], buckets))


def _low_bytes(b: Builder, x: Tensor) -> Tensor:
    """TensorFlow hashes only four bytes of an int64."""
    heap = b.compute([x.size, 4], "uint8", lambda i, k: x[i] >> 8 * k)
    return spans.over(b.reshape(heap, [heap.size]), b.compute(x.shape, "int64", lambda i: span(4 * i, 4)))


@rule("RaggedCross", strings=True)
def ragged_cross(
    b: Builder,
    *inputs: list[Tensor],
    input_order: str,
    hashed_output: bool,
    num_buckets: int,
    hash_key: int,
    out_values_type: str,
    out_row_splits_type: str,
) -> list[Tensor]:
    values, splits, *sparse, dense = inputs
    b.require(len(values) == len(splits) and len({*map(len, sparse)}) == 1, "an input lacks a part")
    by_kind = {
        "R": [_ragged(b, *parts) for parts in zip(values, splits, strict=True)],
        "S": [_sparse(b, *parts, takes_earlier=True) for parts in zip(*sparse, strict=True)],
        "D": [_dense(b, x) for x in dense],
    }
    kinds = [kind for kind, columns in by_kind.items() for _ in columns]
    b.require(sorted(input_order) == sorted(kinds), "input_order does not match the inputs")
    crosses = _Crosses(b, [by_kind[kind].pop(0) for kind in input_order])
    crossed = (
        crosses.joined(_SEPARATOR)
        if out_values_type == "string"
        else crosses.fingerprinted(num_buckets, hash_key)
    )
    return [crossed, b.cast(crosses.rows.splits, out_row_splits_type)]
