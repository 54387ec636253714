"""The one error that lists every op that a graph needs and we lack."""

from collections import defaultdict
from collections.abc import Collection, Iterator

from ..errors import UnsupportedError
from ..graph.ir import Graph, Node
from ..rules import STRUCTURAL

STABLEHLO = "XlaCallModule"
_STABLEHLO_ADVICE = (
    f"{STABLEHLO} holds the model as StableHLO, not as TensorFlow's ops: JAX exports it so. If it was "
    "written in Keras, pass its .keras file. Otherwise it needs a compiler such as XLA or IREE."
)


class NoRule(Exception):
    def __init__(self, node: Node) -> None:
        self.node = node


def unsupported_nodes(graph: Graph, ops: Collection[str]) -> Iterator[Node]:
    """Nodes that have no rule among `ops`, and are not constant, which TensorFlow would fold."""
    pending = [graph]
    while pending:
        current, constant = pending.pop(), set()
        for node in current.nodes.values():
            pending.extend(node.subgraphs())
            if node.name in current.inputs or node.op in STRUCTURAL:
                continue
            if node.dtypes and not node.stateful and all(ref.node in constant for ref in node.inputs):
                constant.add(node.name)
            elif node.op not in ops:
                yield node


def unsupported_error(graph: Graph, ops: Collection[str], first: Node) -> UnsupportedError:
    by_op = defaultdict(list)
    for node in dict.fromkeys([first, *unsupported_nodes(graph, ops)]):
        by_op[node.op].append(node.name)
    lines = [
        f"  {op}: {len(names)} node{'s' * (len(names) > 1)}, such as '{names[0]}'"
        for op, names in sorted(by_op.items())
    ]
    advice = _STABLEHLO_ADVICE if STABLEHLO in by_op else "Give them `rules=` of your own."
    error = UnsupportedError("\n".join(["the graph has ops that cannot be compiled:", *lines, advice]))
    error.node = first
    return error
