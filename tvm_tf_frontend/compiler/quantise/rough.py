"""Cheaper activation functions, where their results only go on to be rounded to bytes."""

from collections.abc import Collection
from dataclasses import replace

from ...symbolic import algebra as ix
from ..ir import scalar
from ..ir.graph import Graph, Map, Node, Reshape

_FUNCTIONS = ("exp", "erf", "erfc", "tanh")


def only_rounded(nodes: Graph, rounded: Collection[Node], layers: Collection[Node]) -> set[Node]:
    """The float32 maps and reshapes that are read only on the way to tensors and layers that round them."""
    found: set[Node] = set()
    needed: set[Node] = set()
    for node in reversed(nodes):
        is_float = isinstance(node, Map | Reshape) and node.dtype == "float32"
        if is_float and (node in rounded or node not in needed):
            found.add(node)
        elif node not in layers:
            needed.update(node.inputs)
    return found


def roughened(node: Node) -> Node | None:
    calls = (x for x in ix.walk(node.body) if x.op == "call") if isinstance(node, Map) else ()
    rough = {
        x: scalar.call(f"rough_{x.data}", *x.args)
        for x in calls
        if x.data in _FUNCTIONS and x.dtype == "float32"
    }
    if not rough:
        return None
    assert isinstance(node, Map)
    return replace(node, body=scalar.substitute(node.body, rough))
