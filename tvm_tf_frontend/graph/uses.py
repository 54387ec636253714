"""What reads a tensor, through the nodes that pass it on and into branches and loops."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

from .effects import STRUCTURED
from .ir import Graph, Node, Ref


class Use(NamedTuple):
    graph: Graph
    node: Node
    position: int
    # The nodes that passed the tensor on.
    path: tuple[Node, ...]


def uses(graph: Graph, source: Ref, passes_on: Callable[[Use], bool]) -> Iterator[Use]:
    """Each reader of a tensor of a prepared graph, and of the results of those that pass it on."""
    pending: list[tuple[Graph, Ref, tuple[Node, ...]]] = [(graph, source, ())]
    seen, readers = set(), cache(_readers)
    while pending:
        graph, ref, path = pending.pop()
        if (graph, ref) in seen:
            continue
        seen.add((graph, ref))
        for node, position in readers(graph).get(ref, ()):
            yield (use := Use(graph, node, position, path))
            # A branch's first operand is its selector.
            if node.op in STRUCTURED and (argument := position - (node.op != "While")) >= 0:
                pending += [(inner, Ref(inner.inputs[argument]), path) for inner in node.subgraphs()]
            elif passes_on(use):
                ports = [position] if node.op == "IdentityN" else range(len(node.dtypes or ()))
                pending += [(graph, Ref(node.name, port), (*path, node)) for port in ports]


def _readers(graph: Graph) -> dict[Ref, list[tuple[Node, int]]]:
    readers = defaultdict(list)
    for node in graph.nodes.values():
        for position, ref in enumerate(node.inputs):
            readers[ref].append((node, position))
    return readers
