"""Names for a model's variables, which are the same in all its signatures."""

from collections.abc import Hashable

from ...graph.edit import Names
from ...graph.ir import Graph
from ...graph.tables import PARTS, part_name
from .initial import STATEFUL, VARIABLES, resource_key
from .program import Program


class VariableNames:
    def __init__(self) -> None:
        self._names: dict[Hashable, str] = {}
        self._taken = Names(())

    def of(self, graph: Graph, program: Program) -> dict[str, str]:
        """By the name of each variable's node."""
        found = {}
        for node in (node for node in graph.walk() if node.op in STATEFUL):
            identity, wish = program.captured_variables.get(node.name) or (resource_key(node), node.name)
            if identity not in self._names:
                self._names[identity] = self._taken.fresh(wish)
            name = self._names[identity]
            if node.op in VARIABLES:
                found[node.name] = name
            else:
                found |= {part_name(node.name, part): part_name(name, part) for part in PARTS}
        return found
