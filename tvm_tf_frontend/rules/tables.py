"""Lookup tables, which the loader has filled. Most are three variables: keys, values and slots."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..emit import Builder, Tensor, dims, indexing, maths
from ..emit.values import Resource, Variable
from ..errors import GraphError, UnsupportedError
from ..graph.ir import Shape
from ..graph.tables import PARTS, part_name
from ..symbolic import dtypes
from .lib import hashing
from .registry import rule

_WRITES = "it takes time in proportion to the whole table"


@dataclass(eq=False)
class Table(Resource):
    """Distinct keys in the order of their arrival, their values, and the slots of a hash table over them."""

    keys: Variable
    values: Variable
    slots: Variable
    is_mutable: bool
    # Those of a dense hash table that mark an empty bucket and a deleted one.
    reserved: Sequence[Tensor] = ()


@dataclass(eq=False)
class CuckooTable(Resource):
    """A static table from `size` integers to numbers, slot by slot. Its lookups are vectorised."""

    size: int
    keys: np.ndarray
    values: np.ndarray


@rule("HashTable", "HashTableV2", limits="it must be filled when the model is loaded")
def hash_table(
    b: Builder,
    *,
    key_dtype: str,
    value_dtype: str,
    use_node_name_sharing: bool,
    _keys: np.ndarray | None = None,
    _values: np.ndarray | None = None,
) -> Resource:
    if _keys is None or _values is None:
        return Resource(b.node_name)
    if not {key_dtype, value_dtype} <= dtypes.NUMERIC:
        return _declare(b, key_dtype, value_dtype, _keys, _values, is_mutable=False)
    entries = hashing.cuckoo_table(_keys)
    return CuckooTable(b.node_name, _keys.size, _keys[entries], _values[entries])


@rule(
    *("MutableHashTable", "MutableHashTableV2", "MutableHashTableOfTensors", "MutableHashTableOfTensorsV2"),
    limits="no variants",
)
def mutable_table(
    b: Builder,
    *,
    key_dtype: str,
    value_dtype: str,
    use_node_name_sharing: bool,
    value_shape: Shape | None = None,
    _keys: np.ndarray | None = None,
    _values: np.ndarray | None = None,
) -> Table:
    inner = _known(b, value_shape.dims if value_shape else ())
    return _declare(
        b, key_dtype, value_dtype, _rows(_keys, key_dtype, ()), _rows(_values, value_dtype, inner)
    )


@rule("MutableDenseHashTableV2", strings=True, limits="no variants; its two reserved keys must be constants")
def dense_table(
    b: Builder,
    empty_key: Tensor,
    deleted_key: Tensor,
    *,
    key_dtype: str,
    value_dtype: str,
    use_node_name_sharing: bool,
    value_shape: Shape,
    initial_num_buckets: int,
    max_load_factor: float,
    _keys: np.ndarray | None = None,
    _values: np.ndarray | None = None,
) -> Table:
    b.require_rank(empty_key, 0, 1, what="the empty key")
    b.unify_shapes(empty_key.shape, deleted_key.shape, "the empty and deleted keys must have the same shape")
    empty, deleted = b.static(empty_key, "the empty key"), b.static(deleted_key, "the deleted key")
    b.require(not np.array_equal(empty, deleted), "the empty and deleted keys must differ")
    keys, values = (
        _rows(_keys, key_dtype, empty.shape),
        _rows(_values, value_dtype, _known(b, value_shape.dims)),
    )
    # A checkpoint holds all the buckets.
    axes = tuple(range(1, keys.ndim))
    is_used = (keys != empty).any(axes) & (keys != deleted).any(axes)
    return _declare(
        b, key_dtype, value_dtype, keys[is_used], values[is_used], reserved=(empty_key, deleted_key)
    )


def _known(b: Builder, shape: Any) -> tuple[int, ...]:
    b.require(
        shape is not None and None not in shape and len(shape) <= 1, "a value must be a scalar or a vector"
    )
    return shape


def _rows(array: np.ndarray | None, dtype: str, shape: Sequence[int]) -> np.ndarray:
    if dtype not in dtypes.COMPILED:
        raise UnsupportedError(f"a table of {dtype} cannot be compiled")
    return (
        np.empty((0, *shape), dtypes.to_numpy(dtype)) if array is None else array.reshape(len(array), *shape)
    )


def _declare(
    b: Builder,
    key_dtype: str,
    value_dtype: str,
    keys: np.ndarray,
    values: np.ndarray,
    *,
    is_mutable: bool = True,
    reserved: Sequence[Tensor] = (),
) -> Any:
    if b.node_name not in b.resources:
        contents = zip(
            PARTS, (key_dtype, value_dtype, "int32"), (keys, values, hashing.probing_table(keys)), strict=True
        )
        parts = [
            Variable(part_name(b.node_name, part), dtype, (None, *x.shape[1:]), x)
            for part, dtype, x in contents
        ]
        b.resources |= {part.name: part for part in parts}
        b.resources[b.node_name] = Table(b.node_name, parts[0], parts[1], parts[2], is_mutable, reserved)
    return b.resources[b.node_name]


def _contents(b: Builder, table: Any) -> tuple[Tensor, Tensor, Tensor]:
    if not isinstance(table, Table):
        raise GraphError("the table has no initialiser")
    keys, values, slots = map(b.read, (table.keys, table.values, table.slots))
    message = f"the keys, values and slots of table '{table.name}' do not belong together"
    b.require(dims.equal(keys.shape[0], values.shape[0]) & (slots.size > keys.shape[0]), message)
    return keys, values, slots


def _queries(b: Builder, table: Table, keys: Tensor) -> tuple[Tensor, Sequence[Any]]:
    """The keys as a list of them, and the shape of that list as it was given."""
    inner = table.keys.kept_shape[1:]
    b.require(keys.dtype == table.keys.dtype, f"the table's keys are {table.keys.dtype}, not {keys.dtype}")
    outer = keys.shape[: max(keys.rank - len(inner), 0)]
    b.unify_shapes(keys.shape[len(outer) :], inner, "the keys must end with the shape of the table's")
    flat = b.reshape(keys, [dims.product(outer), *inner])  # type: ignore[list-item]
    if table.reserved:
        b.unify(flat.shape[0], keys.shape[0] if keys.rank else 1, "a dense table takes a list of keys")
        b.require_all(_is_ordinary(b, table, flat), "the empty key and the deleted key cannot be used")
    return flat, outer


def _is_ordinary(b: Builder, table: Table, keys: Tensor) -> Tensor:
    differs = [b.map(lambda x, y: x != y, keys, key, dtype="bool") for key in table.reserved]
    return b.map(lambda x, y: x & y, *(b.reduce("any", x, range(1, keys.rank)) for x in differs))


@rule("LookupTableFind", "LookupTableFindV2", any_value=True)
def find(b: Builder, table: Any, queries: Tensor, default: Tensor) -> Tensor:
    if isinstance(table, CuckooTable):
        flat = b.reshape(queries, [queries.size])
        return b.reshape(
            _find_in_cuckoo(b, table, flat, _default(b, default, queries.shape, ())), queries.shape
        )
    keys, values, slots = _contents(b, table)
    b.require(default.dtype == values.dtype, f"the table's values are {values.dtype}, not {default.dtype}")
    flat, outer = _queries(b, table, queries)
    default = _default(b, default, outer, values.shape[1:], for_each=table.is_mutable and not table.reserved)
    entries = b.expand_dims(hashing.probe_all(b, keys, slots, flat), 1)
    is_found = b.reshape(b.map(lambda entry: entry >= 0, entries, dtype="bool"), entries.shape[: values.rank])
    found = b.where(is_found, indexing.gather_nd(b, values, entries, checked=False), default)
    return b.reshape(found, [*outer, *values.shape[1:]])


def _default(
    b: Builder, default: Tensor, outer: Sequence[Any], inner: Sequence[Any], *, for_each: bool = False
) -> Tensor:
    """Any table takes a default for each key, but only some use more than the first."""
    message = "the default must have the shape of a value, or of the result"
    if default.rank == len(inner):
        return b.with_shape(default, inner, message)
    rows = b.reshape(b.with_shape(default, [*outer, *inner], message), [dims.product(outer), *inner])
    return rows if for_each else indexing.take(b, rows, b.full(rows.shape[:1], 0, "int64"))


def _find_in_cuckoo(b: Builder, table: CuckooTable, queries: Tensor, default: Tensor) -> Tensor:
    keys, values = b.constant(table.keys), b.constant(table.values)
    if not table.size:
        return b.broadcast_to(default, queries.shape)

    def look_up(query: Any, otherwise: Any) -> Any:
        first, second = hashing.cuckoo_slots(query, keys.size)
        slot = maths.where(keys[first] == query, first, second)
        return maths.where(keys[slot] == query, values[slot], otherwise)

    return b.map(look_up, queries, default, dtype=values.dtype)


@rule("LookupTableSize", "LookupTableSizeV2", any_value=True)
def size(b: Builder, table: Any) -> Tensor:
    if not isinstance(table, Table):
        return b.constant(getattr(table, "size", 0), "int64")
    return b.constant(b.read(table.keys).shape[0], "int64")


@rule(
    *("LookupTableExport", "LookupTableExportV2"),
    any_value=True,
    limits="not of a dense table; the entries come in another order than TensorFlow's, which is unspecified",
)
def export(b: Builder, table: Any, *, Tkeys: str, Tvalues: str) -> Sequence[Tensor]:
    if isinstance(table, CuckooTable):
        keys, first = np.unique(table.keys, return_index=True)
        return b.constant(keys), b.constant(table.values[first])
    if getattr(table, "reserved", ()):
        raise UnsupportedError("a dense table exports its buckets, which only TensorFlow has")
    return _contents(b, table)[:2]


@rule("LookupTableInsert", "LookupTableInsertV2", any_value=True, limits=_WRITES)
def insert(b: Builder, table: Any, keys: Tensor, values: Tensor) -> list[Tensor]:
    _require_mutable(b, table)
    new = _pairs(b, table, keys, values)
    _fill(b, table, *(b.concat(pair, 0) for pair in zip(_contents(b, table), new, strict=False)))
    return []


@rule("LookupTableImport", "LookupTableImportV2", any_value=True, limits="a static table only on loading")
def import_(b: Builder, table: Any, keys: Tensor, values: Tensor) -> list[Tensor]:
    if not getattr(table, "is_mutable", False):
        raise UnsupportedError("a static table cannot be filled while the model runs")
    if not table.reserved:
        _fill(b, table, *_pairs(b, table, keys, values))
        return []
    b.require_rank(keys, 2, what="the buckets")
    pairs = ((keys, table.keys), (values, table.values))
    keys, values = (b.reshape(x, [keys.shape[0], *like.kept_shape[1:]]) for x, like in pairs)
    _fill_with(b, table, keys, values, _is_ordinary(b, table, keys))
    return []


@rule("LookupTableRemoveV2", any_value=True, limits=_WRITES)
def remove(b: Builder, table: Any, queries: Tensor) -> list[Tensor]:
    _require_mutable(b, table)
    keys, values, slots = _contents(b, table)
    hits = indexing.count_rows(
        b, hashing.probe_all(b, keys, slots, _queries(b, table, queries)[0]), keys.shape[0]
    )
    _fill_with(b, table, keys, values, b.map(lambda count: count == 0, hits, dtype="bool"))
    return []


def _require_mutable(b: Builder, table: Any) -> None:
    b.require(getattr(table, "is_mutable", False), "a static table cannot be changed")


def _pairs(b: Builder, table: Table, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    b.require(
        values.dtype == table.values.dtype, f"the table's values are {table.values.dtype}, not {values.dtype}"
    )
    flat, outer = _queries(b, table, keys)
    inner: Any = table.values.kept_shape[1:]
    return flat, b.reshape(
        b.with_shape(values, [*outer, *inner], "each key needs a value"), [flat.shape[0], *inner]
    )


def _fill_with(b: Builder, table: Table, keys: Tensor, values: Tensor, is_kept: Tensor) -> None:
    kept = indexing.positions_of(b, is_kept)
    _fill(b, table, indexing.take(b, keys, kept), indexing.take(b, values, kept))


def _fill(b: Builder, table: Table, keys: Tensor, values: Tensor) -> None:
    """These become all its entries. Of equal keys the last has its way."""
    firsts, numbers, slots = hashing.index_distinct(b, keys, "int32")
    lasts = indexing.scatter(b, "update", firsts, numbers, indexing.iota(b, numbers.size))
    b.assign(table.keys, indexing.take(b, keys, firsts))
    b.assign(table.values, indexing.take(b, values, lasts))
    b.assign(table.slots, b.map(lambda holder: numbers.get([holder], -1), slots))
