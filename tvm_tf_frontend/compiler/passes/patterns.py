"""A pass is a list of patterns, of which the first that applies to a node wins."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ..ir import graph
from ..ir.graph import Graph, Node

# How many nodes read each.
Readers = Counter[Node]
# Gives a better node, or None.
Pattern = Callable[[Any, Readers], Node | None]


class Stage(Protocol):
    """What rewrites the nodes of each region in turn."""

    @property
    def name(self) -> str: ...

    def run(self, nodes: Graph, hits: Counter[str]) -> Graph: ...


@dataclass(frozen=True)
class Pass:
    """Whatever its patterns are, it also merges equal nodes and drops those that nothing reads."""

    name: str
    patterns: Sequence[Pattern] = ()

    def run(self, nodes: Graph, hits: Counter[str]) -> Graph:
        """`hits` counts the nodes that each pattern replaces."""

        def first_match(node: Node, readers: Readers) -> Node | None:
            for pattern in self.patterns:
                if (better := pattern(node, readers)) is not None:
                    hits[getattr(pattern, "func", pattern).__name__.lstrip("_")] += 1
                    return better
            return None

        return graph.rewrite(nodes, first_match)
