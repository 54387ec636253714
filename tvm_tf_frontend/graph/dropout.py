"""Dropout in a graph, and the inputs that switch it."""

from collections.abc import Iterator, Mapping

import numpy as np

from .functional import origin
from .ir import Graph, Node, Ref
from .uses import Use, uses

_UNIFORM = frozenset({"RandomUniform", "StatelessRandomUniform", "StatelessRandomUniformV2"})
_COPIES = frozenset({"Identity", "IdentityN", "PlaceholderWithDefault", "Cast", "Reshape", "Squeeze"})
# How far a Select's operand is searched for noise: a mask, a product, a scale and their copies.
_NEAR = 8


def is_random(node: Node) -> bool:
    """Whether it, or a node inside it, gives other numbers each time."""
    inner = [node, *(inner for subgraph in node.subgraphs() for inner in subgraph.walk())]
    return any(n.stateful and ("Random" in n.op or n.op in ("Multinomial", "TruncatedNormal")) for n in inner)


def thresholds(nodes: Mapping[str, Node], node: Node) -> Iterator[tuple[Node, int]]:
    """If the node is dropout's mask, what reads the threshold, and where.

    The mask is `floor(keep_prob + noise)` in TF1, and `noise >= rate` in TF2.
    """
    reader = nodes[node.inputs[0].node] if node.op == "Floor" else node
    if reader.op in (("Add", "AddV2") if node.op == "Floor" else ("GreaterEqual",)):
        for position, (rate, noise) in enumerate([reader.inputs, reader.inputs[::-1]]):
            if _is_noise_beside(nodes, noise, rate):
                yield reader, position


def off_value(graph: Graph, switch: str) -> int | None:
    """What this flag, rate or keep probability is when dropout is off. None if it is none of those."""
    for use in uses(graph, Ref(switch), lambda use: _inverts(use) or _copies(use)):
        if (value := _off_at(use)) is not None:
            return value ^ (sum(node.op not in _COPIES for node in use.path) & 1)
    return None


def _off_at(use: Use) -> int | None:
    node, nodes = use.node, use.graph.nodes
    if node.op in ("If", "Select", "SelectV2") and use.position == 0:
        if node.op == "If":
            noisy = [any(map(_draws, node.attrs[key].walk())) for key in ("then_branch", "else_branch")]
        else:
            noisy = [_is_near_noise(nodes, ref, _NEAR) for ref in node.inputs[1:]]
        return int(noisy[1]) if noisy[0] != noisy[1] else None
    if node.op in ("Add", "AddV2", "GreaterEqual"):
        masks = (thresholds(nodes, x) for x in nodes.values() if x is node or Ref(node.name) in x.inputs[:1])
        if any((node, use.position) in found for found in masks):
            return int((node.op, use.position) != ("GreaterEqual", 1))
    return None


def _copies(use: Use) -> bool:
    return use.node.op in _COPIES and (use.position == 0 or use.node.op == "IdentityN")


def _inverts(use: Use) -> bool:
    """`not flag`, or `1 - keep_prob`."""
    if use.node.op != "Sub" or use.position != 1:
        return use.node.op == "LogicalNot"
    minuend = use.graph.nodes[origin(use.graph.nodes, use.node.inputs[0]).node]
    return minuend.op == "Const" and np.array_equal(minuend.attrs["value"], 1)


def _draws(node: Node) -> bool:
    return node.op in _UNIFORM or is_random(node)


def _is_near_noise(nodes: Mapping[str, Node], ref: Ref, steps: int) -> bool:
    near = {ref.node}
    for _ in range(steps):
        near |= {source.node for name in near for source in nodes[name].inputs}
    return any(_draws(nodes[name]) for name in near)


def _is_noise_beside(nodes: Mapping[str, Node], noise: Ref, rate: Ref) -> bool:
    """Whether a tensor is uniform noise, perhaps scaled and shifted, that does not take the rate's shape."""
    node = nodes[noise.node]
    for ops in (("Add", "AddV2"), ("Mul",)):
        node = nodes[node.inputs[0].node] if node.op in ops else node
    return node.op in _UNIFORM and rate not in nodes[node.inputs[0].node].inputs
