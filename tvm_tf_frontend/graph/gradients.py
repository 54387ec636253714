"""Gives a known rank to the sums in the gradients of broadcasting ops.

TensorFlow 1 writes `reshape(reduce_sum(gradient, axes), shape)`, where the number of axes depends on
sizes that may be known only at run time. The reshape cannot tell whether the sum keeps its axes.
"""

from collections import Counter
from dataclasses import replace

from .ir import Graph

_TRANSPARENT = frozenset({"Neg", "Identity"})


def keep_summed_axes(graph: Graph) -> Graph:
    uses = Counter(ref.node for node in graph.nodes.values() for ref in node.inputs)
    uses.update(ref.node for ref in graph.outputs)
    changed = {}
    for reshape in graph.nodes.values():
        if reshape.op != "Reshape":
            continue
        node = graph.nodes[reshape.inputs[0].node]
        while node.op in _TRANSPARENT and uses[node.name] == 1:
            node = graph.nodes[node.inputs[0].node]
        if node.op == "Sum" and uses[node.name] == 1 and graph.nodes[node.inputs[1].node].op != "Const":
            changed[node.name] = replace(node, attrs={**node.attrs, "keep_dims": True})
    return replace(graph, nodes={**graph.nodes, **changed}) if changed else graph
