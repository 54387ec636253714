"""A sum of products as a `Gemm`: choosing its tile, and laying out its right operand."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...symbolic import algebra as ix
from ...symbolic import dtypes
from ...symbolic.algebra import Expr, Index, Shape
from ..ir import dims, graph, nests, scalar
from ..ir.graph import Constant, Map, Node, Reshape, compute, read
from ..quantise import weights
from . import amx, tiles, widening
from .dots import Dot
from .gemm import PANEL, Gemm, backs_up
from .machine import Cpu
from .schedule import Halo
from .tiles import Microkernel

_MOST_VIEWS = 8
# Fewer columns would be padded to more bytes than narrow weights save.
_FEWEST_NARROW_COLUMNS = 8


@dataclass(frozen=True)
class Contraction:
    """Its fields are a `Gemm`'s, but that the right operand is not yet laid out."""

    shape: Shape
    dtype: str
    depth: Shape
    a: Node
    left: Index
    # [matrix, run, term, column], and which matrix each row takes.
    matrices: Node
    matrix: Index
    dot: Dot | None
    rows_read: Halo | None = None
    # As in a `tiles.Product`.
    is_shared: bool = False

    @property
    def run(self) -> Index:
        """The number of the run that a term is in."""
        return nests.flatten(nests.positions(self.depth, "depth")[:-1], self.depth[:-1])

    @property
    def term(self) -> Index:
        return nests.positions(self.depth, "depth")[-1]

    def product(self, **settings: Any) -> tiles.Product:
        line, row_stride = _line(self.shape, self.left, self.matrix)
        rows = ix.product(self.shape[-1 - line : -1])
        runs = ix.product(self.depth[:-1])
        settings |= {"dot": self.dot, "is_shared": self.is_shared}
        return tiles.Product(self.a.dtype, rows, self.shape[-1], runs, self.depth[-1], row_stride, **settings)

    def gemm(self, right: Index, tile: Microkernel, *others: Node, is_packed: bool = True) -> Gemm:
        line, inputs = _line(self.shape, self.left, self.matrix)[0], (self.a, *others)
        return Gemm(
            self.shape,
            self.dtype,
            inputs,
            self.depth,
            self.left,
            right,
            line,
            tile,
            is_packed,
            self.rows_read,
        )

    def packed(self, tile: Microkernel, *scales: Node) -> Gemm:
        panels = _pack(self.matrices, tile)
        right = nests.flatten([self.matrix, PANEL, self.run, 0, 0, 0], panels.shape) + self.term * tile.pitch
        return self.gemm(right, tile, panels, *scales)


def lower(work: Contraction, storage: str | None, machine: Cpu) -> Node:
    if narrow := narrow_matrices(work.matrices, storage):
        return _with_narrow_weights(work, narrow, machine)
    matrices, term, column = work.matrices, work.term, nests.positions(work.shape)[-1]
    b, right = look_through(matrices, [work.matrix, work.run, term, column], nests.axes_among([term, column]))
    is_contiguous = isinstance(column, Expr) and ix.stride(right, column) == 1
    if is_contiguous and not (work.dot or isinstance(matrices, Constant)) and _reads_in_place(work, machine):
        tile = tiles.choose(work.product(), machine)
        right = scalar.substitute(right, {column: PANEL * tile.columns})  # type: ignore[dict-item]
        return work.gemm(right, tile, b, is_packed=False)
    if _suits_amx(work, machine):
        gemm = work.packed(tiles.choose(work.product(vectors=[amx.VECTORS]), machine))
        return amx.AmxGemm.of(gemm) if amx.has_enough_rows(work.shape) else gemm
    is_known = isinstance(work.depth[-1], int) and isinstance(work.shape[-1], int)
    any_kr = is_known and isinstance(term, Expr) and ix.stride(work.left, term) == 1
    has_parts = work.dot is not None and work.dot.parts > 1
    return work.packed(tiles.choose(work.product(any_kr=any_kr and not has_parts), machine))


def _suits_amx(work: Contraction, machine: Cpu) -> bool:
    """Shared weights are laid out for it whatever the rows, so that they are stored once."""
    if not (machine.has_amx and work.dot and isinstance(work.matrices, Constant) and work.matrix == 0):
        return False
    is_wanted = work.is_shared or amx.has_enough_rows(work.shape)
    return is_wanted and amx.step_for(work.depth, work.shape[-1]) is not None


def narrow_matrices(matrices: Node, storage: str | None) -> weights.Narrow | None:
    count, runs, terms, columns = matrices.shape
    if not weights.is_narrowable(matrices) or ix.estimate(columns) < _FEWEST_NARROW_COLUMNS:
        return None
    return weights.narrow(graph.reshape(matrices, (count, runs * terms, columns)), terms, storage)


def _with_narrow_weights(work: Contraction, narrow: weights.Narrow, machine: Cpu) -> Node:
    """A group of terms that share their scales is a run. A column's one scale is left to the epilogue."""
    count, _, run, columns = work.matrices.shape
    if narrow.group < ix.estimate(run):
        depth = (*work.depth[:-1], run // narrow.group, narrow.group)
        *_, group, term = nests.positions(depth, "depth")
        left = scalar.substitute(work.left, {work.term: group * narrow.group + term})  # type: ignore[dict-item]
        work = replace(work, depth=depth, left=left)
    work = replace(
        work,
        matrices=graph.reshape(narrow.levels, (count, ix.product(work.depth[:-1]), work.depth[-1], columns)),
    )
    tile = tiles.choose(
        work.product(is_int4=narrow.storage == "int4", widening=widening.INSTRUCTIONS[narrow.storage]),
        machine,
    )
    if narrow.scale is None:
        return work.packed(tile)
    groups = narrow.scale.shape[1]
    if groups == 1 and narrow.zero is None:
        sums = work.packed(tile)
        return compute(work.shape, lambda *i: narrow.decode(read(sums, i), [work.matrix, 0, i[-1]]))
    each = replace(tile, is_int4=False)
    scales = [
        _pack(graph.reshape(x, (count, groups, 1, columns)), each) for x in (narrow.scale, narrow.zero) if x
    ]
    address = nests.flatten([work.matrix, PANEL, 0 if groups == 1 else work.run, 0, 0, 0], scales[0].shape)
    return replace(work.packed(tile, *scales), scales=address)


def look_through(
    node: Node, indices: Sequence[Index], linear: Sequence[Expr], *, contiguous: bool = False
) -> tuple[Node, Index]:
    """The tensor behind a chain of views, as far as the address in it stays linear along some axes."""
    found = node, nests.flatten(indices, node.shape)
    for _ in range(_MOST_VIEWS):
        if not isinstance(node, Reshape) and not graph.is_view(node):
            break
        if isinstance(node, Map):
            load = graph.element_of(node, indices)
            if load.op != "load":
                break
            node, indices = load.data, load.args
        else:
            node, indices = node.inputs[0], nests.reindex(indices, node.shape, node.inputs[0].shape)
        address = nests.flatten(indices, node.shape)
        steps = [ix.stride(address, axis) for axis in linear]
        if all(step == 1 if contiguous else step is not None and not ix.axes_in(step) for step in steps):
            found = node, address
    return found


def _line(shape: Shape, left: Index, matrix: Index) -> tuple[int, Index | None]:
    """How many axes make the rows that tiles are cut from, and the rows' distance if it is constant."""
    rows: Index = 1
    step: Index | None = 0
    positions = nests.positions(shape)[:-1]
    for count, axis in enumerate(reversed(positions)):
        if isinstance(axis, int):
            continue
        stride = ix.stride(left, axis)
        follows = rows == 1 or (step is not None and stride == step * rows)
        is_short = isinstance(rows, int) and rows < 24
        is_known = isinstance(ix.extent(axis), int)
        # Known rows are shared evenly among tiles, which is worth more than a longer line.
        joins = (is_known or is_short or isinstance(rows, Expr)) if follows else (is_short and is_known)
        if axis in ix.axes_in(matrix) or not joins:
            return count, step
        step = stride if rows == 1 else step if follows else None
        rows = rows * ix.extent(axis)
    return len(positions), step


def _reads_in_place(work: Contraction, machine: Cpu) -> bool:
    """Whether packing a right operand at run time would cost more than it saves."""
    shape, matrices, matrix = work.shape, work.matrices, work.matrix
    rows = ix.product(
        size
        for i, size in zip(nests.positions(shape), shape[:-1], strict=False)
        if i not in ix.axes_in(matrix)
    )
    row_bytes = ix.estimate(shape[-1]) * dtypes.item_size(matrices.dtype)
    if row_bytes < machine.vector_bytes // 2:
        return False
    fits = ix.estimate(ix.product(matrices.shape[1:3])) * row_bytes <= machine.level2_bytes
    return row_bytes <= 1024 or (rows <= 16 if isinstance(rows, int) else fits)


def _pack(matrices: Node, tile: Microkernel) -> Node:
    """[matrix, panel, run, step, column, term of the step], padded with zeros."""
    count, runs, terms, columns = matrices.shape
    if tile.dot:  # each of its parts is laid out as a step
        tile = replace(tile, dot=replace(tile.dot, short=None))
    panels, steps = dims.size(ix.ceil_div(columns, tile.columns)), dims.size(ix.ceil_div(terms, tile.step))
    shape: Any = (count, panels, runs, steps, tile.columns, tile.step * tile.pitch // tile.columns)
    spare: Any = steps * tile.step - terms
    # In the last step, the zeros come first if the left operand backs up.
    leading = spare if backs_up(tile, terms) else 0

    def rearrange(array: np.ndarray) -> np.ndarray:
        missing = (0, 0, spare, panels * tile.columns - columns)
        padded = np.pad(array, [(0, width) for width in missing]) if any(missing) else array
        if leading:
            padded[:, :, -tile.step :] = np.roll(padded[:, :, -tile.step :], leading, 2)
        if tile.is_int4:
            padded = padded[:, :, ::2] & 15 | padded[:, :, 1::2] << 4
        return padded.reshape(shape[0], *shape[2:4], shape[5], -1, tile.columns).transpose(0, 4, 1, 2, 5, 3)

    def element(matrix: Index, panel: Index, run: Index, step: Index, column: Index, term: Index) -> Expr:
        zero, moved = scalar.const(0, matrices.dtype), leading * ((step + 1) // steps) if leading else 0
        place = [matrix, run, step * tile.step + term - moved, panel * tile.columns + column]
        return scalar.guard(scalar.nonnegative(term - moved), graph.read_or(matrices, place, zero), zero)

    if isinstance(matrices, Constant):
        return matrices.derive(("panels", tile.columns, tile.step, tile.loads), shape, rearrange)
    return compute(shape, element)
