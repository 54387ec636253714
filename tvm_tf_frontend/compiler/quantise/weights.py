"""Constants in their encodings, and maps that read them."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...symbolic import algebra as ix
from ...symbolic import dtypes
from ...symbolic.algebra import Expr, Index
from ..ir import graph, nests, scalar
from ..ir.graph import Constant, Map, Node, compute, read
from ..passes.patterns import Readers
from . import encoding
from .encoding import Encoded


def constant(array: np.ndarray) -> Constant:
    return graph.constant(array, dtypes.from_numpy(array.dtype))


def is_narrowable(node: Node) -> bool:
    return (
        isinstance(node, Constant) and node.dtype == "float32" and ix.estimate(node.size) >= encoding.FEWEST
    )


def can_round(node: Node, storage: str) -> bool:
    return isinstance(node, Constant) and is_narrowable(node) and encoding.survive(node.value(), storage)


@dataclass(frozen=True, eq=False)
class Narrow:
    """The arrays of an `Encoded`, as constants."""

    storage: str
    group: int
    levels: Constant
    scale: Constant | None
    zero: Constant | None

    @classmethod
    def of(cls, encoded: Encoded) -> "Narrow":
        scale, zero = (None if x is None else constant(x) for x in (encoded.scale, encoded.zero))
        return cls(encoded.storage, encoded.group, constant(encoded.levels), scale, zero)

    def decode(self, level: Expr, place: Sequence[Index]) -> Expr:
        """`place` is that of the level's scale."""
        value = scalar.cast(level, "float32")
        if self.zero:
            value = scalar.apply("sub", value, read(self.zero, place))
        if self.scale:
            value = scalar.apply("mul", value, scalar.cast(read(self.scale, place), "float32"))
        return value


def narrow(matrices: Node, run: Any, storage: str | None) -> Narrow | None:
    """Matrices [..., terms, columns] in `storage`, or in the fewer bits that they fit already."""
    if not is_narrowable(matrices):
        return None
    assert isinstance(matrices, Constant)
    known: dict[Hashable, Any] = matrices.derived
    if (key := ("narrow", run, storage)) not in known:
        encoded = encoding.encode(matrices.value(), run, storage)
        known[key] = encoded and Narrow.of(encoded)
    return known[key]


def decoded(weights: Node, storage: str | None) -> Node:
    """For a kernel that takes only wide weights. A map of its own widens them on each call."""
    terms = ix.product(weights.shape[:-1])
    matrix = graph.reshape(weights, (terms, weights.shape[-1]))
    found = narrow(matrix, terms, "int8" if storage == "int4" else storage)
    if found is None:
        return weights
    wide = compute(matrix.shape, lambda k, n: found.decode(read(found.levels, [k, n]), [k // found.group, n]))
    return graph.reshape(wide, weights.shape)


def tables(node: Node) -> list[Node]:
    """The constants of which a map gathers whole rows, as an embedding does."""
    if not isinstance(node, Map) or not any(map(is_narrowable, node.inputs)):
        return []
    last = nests.positions(node.shape)[-1:]

    def is_row(load: Expr) -> bool:
        return len(load.args) > 1 and load.args[-1:] == last and bool(scalar.loads(*load.args[:-1]))

    loads = scalar.loads(node.body)
    return [
        table
        for slot, table in enumerate(node.inputs)
        if is_narrowable(table) and all(is_row(load) for load in loads if load.data == slot)
    ]


def with_narrow_tables(node: Node, storage: str | None) -> Node | None:
    """Each row has its own scales, and is widened as it is gathered."""
    found = {}
    for table in tables(node):
        rows = graph.reshape(table, (ix.product(table.shape[:-1]), table.shape[-1]))
        if table.shape[-1] >= 8 and (each := narrow(graph.transpose(rows, (1, 0)), rows.shape[1], storage)):
            found[table] = each

    def widened(load: Expr) -> Expr:
        if load.data not in found:
            return load
        return table_element(
            found[load.data], nests.flatten(load.args[:-1], load.data.shape[:-1]), load.args[-1]
        )

    if not found:
        return None
    assert isinstance(node, Map)
    return compute(node.shape, lambda *i: scalar.replace_loads(graph.element_of(node, i), widened))


def exact_tables(node: Node, readers: Readers) -> Node | None:
    return with_narrow_tables(node, None)


def table_element(table: Narrow, row: Index, column: Index) -> Expr:
    """A byte holds the same place of both halves of an int4 row, so that neighbours stay neighbours."""
    width, rows = table.levels.shape
    levels, scale, zero = (x and graph.transpose(x, (1, 0)) for x in (table.levels, table.scale, table.zero))
    by_row = Narrow(table.storage, table.group, levels, scale, zero)  # type: ignore[arg-type]
    if table.storage != "int4" or width % 2:
        return by_row.decode(read(by_row.levels, [row, column]), [row, column // table.group])
    half = width // 2
    pairs = by_row.levels.derive("nibbles", (rows, half), lambda x: x[:, :half] & 15 | x[:, half:] << 4)
    byte = scalar.cast(read(pairs, [row, column % half]), "int32")
    raised = scalar.apply("shl", byte, scalar.cast(28 - 4 * (column // half), "int32"))
    return by_row.decode(scalar.apply("shr", raised, 28), [row, column // table.group])
