"""How deep and how large a graph may be."""

from ..errors import UnsupportedError
from .ir import Graph

# Loops, branches and calls, one inside another. Passes recurse on this depth and on nothing else.
MAX_NESTING = 64
# With every call inlined. A small file can describe far more: each function need only call the next twice.
MAX_NODES = 2_000_000


def check_nesting(depth: int, name: str) -> None:
    if depth > MAX_NESTING:
        raise UnsupportedError(
            f"Node '{name}' lies more than {MAX_NESTING} loops, branches and calls deep, which is the limit. "
            "Flatten the model: tf.switch_case, for one, does not nest as tf.case does."
        )


def check_limits(graph: Graph) -> None:
    size, _ = _measure(graph, 0, {})
    if size > MAX_NODES:
        raise UnsupportedError(
            f"The graph has {size:,} nodes once its calls are inlined, and the limit is {MAX_NODES:,}. "
            "Convert it in parts, with `inputs=` and `outputs=`."
        )


def _measure(graph: Graph, depth: int, known: dict[Graph, tuple[int, int]]) -> tuple[int, int]:
    """The number of nodes with everything inlined, and the levels of nesting below the graph."""
    size, height = len(graph.nodes), 0
    for node in graph.nodes.values():
        for inner in node.subgraphs():
            check_nesting(depth + 1, node.name)
            if inner not in known:
                known[inner] = _measure(inner, depth + 1, known)
            size += known[inner][0]
            height = max(height, known[inner][1] + 1)
            check_nesting(depth + height, node.name)
    return size, height
