"""An embedding that is also a product's weights, transposed, is looked up in that product's panels."""

from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np

from ...symbolic import algebra as ix
from ...symbolic.algebra import Expr
from ..ir import graph, scalar
from ..ir.graph import Constant, Map, Node, compute, read
from ..passes.patterns import Pass, Readers
from .gemm import Gemm

_FEWEST = 1 << 17
# By dtype and number of terms, constants [1, panel, 1, term, column, 1].
Layouts = dict[tuple[str, Any], dict[Constant, None]]


def passes() -> list[Pass]:
    """The first also merges the packings of weights that are known only at run time."""
    layouts: Layouts = defaultdict(dict)
    return [Pass("merge", [partial(_note, layouts=layouts)]), Pass("tie", [partial(_tie, layouts=layouts)])]


def _note(node: Node, readers: Readers, layouts: Layouts) -> None:
    panels = node.inputs[1] if isinstance(node, Gemm) else None
    if isinstance(panels, Constant) and len(panels.shape) == 6:
        matrices, _, runs, terms, _, step = panels.shape
        if (matrices, runs, step) == (1, 1, 1):
            layouts[panels.dtype, terms][panels] = None


def _tie(node: Node, readers: Readers, layouts: Layouts) -> Node | None:
    if not isinstance(node, Map):
        return None
    tables = (x for x in node.inputs if isinstance(x, Constant) and len(x.shape) == 2)
    large = (x for x in tables if ix.estimate(x.size) >= _FEWEST)
    tied = {x: panels for x in large for panels in layouts[x.dtype, x.shape[1]] if _holds(panels, x)}

    def in_panels(load: Expr) -> Expr:
        if load.data not in tied:
            return load
        (row, term), width = load.args, tied[load.data].shape[4]
        return read(tied[load.data], [0, row // width, 0, term, row % width, 0])

    if not tied:
        return None
    return compute(node.shape, lambda *i: scalar.replace_loads(graph.element_of(node, i), in_panels))


def _holds(panels: Any, table: Any) -> bool:
    (rows, terms), width = table.shape, panels.shape[4]
    if panels.shape[1] != ix.ceil_div(rows, width):
        return False
    by_row = panels.value()[0, :, 0, :, :, 0].transpose(0, 2, 1).reshape(-1, terms)
    return np.array_equal(by_row[:rows], table.value())
