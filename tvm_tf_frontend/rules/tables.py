"""Static lookup tables with numeric keys, which the loader has filled."""

from typing import Any

import numpy as np

from ..emit import Builder, Tensor, maths
from ..emit.values import Table
from ..errors import GraphError, UnsupportedError
from ..symbolic import dtypes
from .lib import hashing
from .registry import rule

_LIMITS = "numeric keys and values"


@rule("HashTable", "HashTableV2", limits=_LIMITS)
def hash_table(
    b: Builder,
    *,
    key_dtype: str,
    value_dtype: str,
    use_node_name_sharing: bool,
    _keys: np.ndarray | None = None,
    _values: np.ndarray | None = None,
) -> Table:
    if not {key_dtype, value_dtype} <= dtypes.NUMERIC:
        raise UnsupportedError("a table of strings cannot be compiled; `fallback=True` runs it in TensorFlow")
    if _keys is None or _values is None:
        raise GraphError("the table has no initialiser")
    keys, first = np.unique(_keys, return_index=True)
    entries = hashing.cuckoo_table(keys)
    return Table(b.node_name, keys.size, keys[entries], _values.ravel()[first[entries]])


@rule("LookupTableFind", "LookupTableFindV2", any_value=True, limits=_LIMITS)
def find(b: Builder, table: Table, queries: Tensor, default: Tensor) -> Tensor:
    b.require_rank(default, 0, what="the default")
    keys, values = b.constant(table.keys), b.constant(table.values)
    if not table.size:
        return b.broadcast_to(default, queries.shape)

    def look_up(query: Any, otherwise: Any) -> Any:
        first, second = hashing.cuckoo_slots(query, keys.size)
        slot = maths.where(keys[first] == query, first, second)
        return maths.where(keys[slot] == query, values[slot], otherwise)

    return b.map(look_up, queries, default, dtype=values.dtype)


@rule("LookupTableSize", "LookupTableSizeV2", any_value=True, limits=_LIMITS)
def size(b: Builder, table: Table) -> Tensor:
    return b.constant(table.size, "int64")
