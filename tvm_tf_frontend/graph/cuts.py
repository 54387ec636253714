"""Where a user could cut a graph to be rid of the nodes that cannot be compiled."""

from collections.abc import Collection
from typing import NamedTuple

from .edit import dtype_of, unique
from .effects import STRUCTURED
from .functional import origin
from .ir import Graph, Node, Ref
from .order import ancestors, dependencies


class Cut(NamedTuple):
    # Tensors to feed, in place of what leads up to them.
    inputs: tuple[Ref, ...]
    # Positions of the outputs to keep, and tensors to fetch in place of the others.
    kept: tuple[int, ...]
    outputs: tuple[Ref, ...]


def find_cut(graph: Graph, refused: Collection[Node], dtypes: Collection[str]) -> Cut | None:
    """New inputs and outputs that leave out `refused`. None if nothing would remain."""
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
    remaining = needed - gone
    read = (ref for name, node in graph.nodes.items() if name in remaining for ref in node.inputs)
    inputs = unique(
        [*(ref for ref in read if ref.node in gone), *(Ref(n) for n in graph.inputs if n in remaining)]
    )
    return Cut(inputs if gone else (), kept, ()) if all(map(can_cut, inputs)) else None


def _cut_before(graph: Graph, bad: set[str], dtypes: Collection[str]) -> Cut | None:
    """All the outputs come from bad nodes: fetch what those read instead."""
    gone, varying = _descendants(graph, bad), _descendants(graph, set(graph.inputs))
    read = unique(ref for name, node in graph.nodes.items() if name in gone for ref in node.inputs)
    outputs = tuple(
        ref for ref in read if ref.node in varying and ref.node not in gone and ref.node not in graph.inputs
    )
    fit = all(
        dtype_of(graph.nodes, ref) in dtypes and graph.nodes[ref.node].op not in STRUCTURED for ref in outputs
    )
    return Cut((), (), outputs) if outputs and fit else None


def _descendants(graph: Graph, roots: set[str]) -> set[str]:
    found = set(roots)
    for name, node in graph.nodes.items():
        if not found.isdisjoint(dependencies(node)):
            found.add(name)
    return found
