"""Where a user could cut a graph to be rid of the nodes that cannot be compiled."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from .edit import dtype_of, unique
from .effects import STRUCTURED
from .functional import origin
from .ir import Graph, Node, Ref
from .order import ancestors, dependencies

# A part of a graph that has only these computes nothing.
_IDLE = frozenset(
    {
        "Placeholder",
        "Const",
        "NoOp",
        "VarHandleOp",
        "ReadVariableOp",
        "VariableV2",
        "Shape",
        "Cast",
        "Reshape",
    }
    | {"Identity", "IdentityN", "PlaceholderWithDefault", "PreventGradient", "StopGradient", "EnsureShape"}
)
# A graph with fewer is told by its ops, and not by its weights.
_MANY_WEIGHTS = 1024


class Cut(NamedTuple):
    # Tensors to feed, in place of what leads up to them.
    inputs: tuple[Ref, ...]
    # Positions of the outputs to keep, and tensors to fetch in place of the others.
    kept: tuple[int, ...]
    outputs: tuple[Ref, ...]


def find_cut(graph: Graph, refused: Collection[Node], dtypes: Collection[str]) -> Cut | None:
    """New inputs and outputs that leave out `refused`. None if the model would go with them."""
    bad = {
        name
        for name, node in graph.nodes.items()
        if node in refused or any(inner in refused for sub in node.subgraphs() for inner in sub.walk())
    }

    def can_cut(ref: Ref) -> bool:
        # Pruning has renumbered the results of branches and loops, so the user knows them by other names.
        return dtype_of(graph.nodes, ref) in (None, *dtypes) and graph.nodes[ref.node].op not in STRUCTURED

    for name, node in graph.nodes.items():
        if any(ref.node in bad and not can_cut(ref) for ref in node.inputs):
            bad.add(name)
    kept = tuple(
        i for i, ref in enumerate(graph.outputs) if bad.isdisjoint([ref.node, origin(graph.nodes, ref).node])
    )
    if not kept:
        return _cut_before(graph, bad, dtypes)
    needed = ancestors(graph.nodes, (graph.outputs[index].node for index in kept))
    gone = ancestors(graph.nodes, bad & needed) & _descendants(graph, bad | set(graph.inputs))
    others = {name: node for name, node in graph.nodes.items() if name not in gone}
    remaining = ancestors(others, (graph.outputs[index].node for index in kept))
    read = (ref for name, node in graph.nodes.items() if name in remaining for ref in node.inputs)
    inputs = unique(
        [*(ref for ref in read if ref.node in gone), *(Ref(n) for n in graph.inputs if n in remaining)]
    )
    if not _is_the_model(graph, remaining):
        return _cut_before(graph, bad, dtypes)
    return Cut(inputs if gone else (), kept, ()) if all(map(can_cut, inputs)) else None


def outputs_without(graph: Graph, nodes: set[str]) -> list[int]:
    """The positions of the outputs that need none of these nodes."""
    tainted = _descendants(graph, nodes)
    return [position for position, ref in enumerate(graph.outputs) if ref.node not in tainted]


def _cut_before(graph: Graph, bad: set[str], dtypes: Collection[str]) -> Cut | None:
    """The model comes before the bad nodes: fetch what those read, in place of the outputs."""
    gone, varying = _descendants(graph, bad), _descendants(graph, set(graph.inputs))
    read = unique(ref for name, node in graph.nodes.items() if name in gone for ref in node.inputs)
    outputs = tuple(
        ref for ref in read if ref.node in varying and ref.node not in gone and ref.node not in graph.inputs
    )
    fit = all(
        dtype_of(graph.nodes, ref) in dtypes and graph.nodes[ref.node].op not in STRUCTURED for ref in outputs
    )
    remaining = ancestors(graph.nodes, (ref.node for ref in outputs))
    return Cut((), (), outputs) if fit and _is_the_model(graph, remaining) else None


def _is_the_model(graph: Graph, part: set[str]) -> bool:
    """Whether these nodes compute something, with most of the weights."""
    kept, total = (sum(_weights(graph.nodes[name]) for name in names) for names in (part, graph.nodes))
    computes = any(graph.nodes[name].op not in _IDLE for name in part)
    return computes and (total < _MANY_WEIGHTS or 2 * kept >= total)


def _weights(node: Node) -> int:
    inner = [node, *(inner for subgraph in node.subgraphs() for inner in subgraph.walk())]
    values = (each.attrs.get(key) for each in inner for key in ("value", "_value"))
    return sum(x.size for x in values if isinstance(x, np.ndarray) and x.dtype != object)


def _descendants(graph: Graph, roots: set[str]) -> set[str]:
    found = set(roots)
    for name, node in graph.nodes.items():
        if not found.isdisjoint(dependencies(node)):
            found.add(name)
    return found
