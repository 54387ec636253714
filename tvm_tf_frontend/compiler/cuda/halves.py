"""Under precision="float16", what tensor cores will read is kept in float16 from the layer before."""

from collections import Counter

from ..ir import graph
from ..ir.graph import Anchor, Constant, Effect, Graph, Map, Node, Product, Reshape
from .products import uses_tensor_cores


class Halves:
    """Such a tensor is stored once, and all its readers get the halves. Results and state stay exact."""

    name = "halves"

    def run(self, nodes: Graph, hits: Counter[str]) -> Graph:
        products = {x for x in nodes if isinstance(x, Product) and uses_tensor_cores(x)}
        exact = {_viewed(source) for node in nodes if isinstance(node, Effect) for source in node.inputs}
        operands = {_viewed(source) for node in products for source in node.inputs}
        rounded = {x for x in operands - exact if isinstance(x, Map | Anchor) and x.dtype == "float32"}
        halves: dict[Node, Node] = {}

        def in_halves(node: Node) -> Node:
            whole = _viewed(node)
            if isinstance(whole, Constant) or whole.dtype == "float16":
                return node
            if whole not in halves:
                halves[whole] = graph.cast(whole, "float16")
            return graph.reshape(halves[whole], node.shape)

        def narrow(node: Node, readers: Counter[Node]) -> Node | None:
            if node in products:
                node.inputs = tuple(map(in_halves, node.inputs))
                hits["product"] += 1
            if node not in rounded:
                return None
            wide = graph.cast(half := graph.cast(node, "float16"), "float32")
            halves[wide] = half
            return wide

        return graph.rewrite(nodes, narrow)


def _viewed(node: Node) -> Node:
    while isinstance(node, Reshape):
        node = node.inputs[0]
    return node
