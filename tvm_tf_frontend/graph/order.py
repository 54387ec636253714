"""Reachability and execution order."""

import heapq
from collections.abc import Iterable, Mapping
from dataclasses import replace

from ..errors import GraphError
from .ir import Graph, Node, Ref

MERGES = frozenset({"Merge", "RefMerge"})
NEXT_ITERATIONS = frozenset({"NextIteration", "RefNextIteration"})
SWITCHES = frozenset({"Switch", "RefSwitch"})


def dependencies(node: Node) -> list[str]:
    """The nodes that must run before this one, each once."""
    return list(dict.fromkeys([*(ref.node for ref in node.inputs), *node.controls]))


def ancestors(nodes: Mapping[str, Node], roots: Iterable[str]) -> set[str]:
    """The roots and all that they depend on, as far as `nodes` reaches."""
    found: set[str] = set()
    pending = list(roots)
    while pending:
        name = pending.pop()
        if name not in found and name in nodes:
            found.add(name)
            node = nodes[name]
            pending += [ref.node for ref in node.inputs]
            pending += node.controls
    return found


def prune(graph: Graph) -> Graph:
    """Keep the inputs, and what the outputs and effects need."""
    needed = ancestors(graph.nodes, [*graph.inputs, *(ref.node for ref in graph.outputs), *graph.effects])
    return replace(graph, nodes={name: node for name, node in graph.nodes.items() if name in needed})


def validate(graph: Graph) -> None:
    """Refuse references to nodes and ports that are not there."""
    _check(graph, "The graph", graph.outputs, (*graph.inputs, *graph.effects))
    for node in graph.nodes.values():
        _check(graph, f"Node '{node.name}' ({node.op})", node.inputs, node.controls)


def _check(graph: Graph, reader: str, refs: tuple[Ref, ...], names: tuple[str, ...]) -> None:
    for name in (*(ref.node for ref in refs), *names):
        if name not in graph.nodes:
            raise GraphError(
                f"{reader}{_within(graph)} has a dangling input: there is no node named '{name}'. "
                "Export the graph again, or cut it after this point with `inputs=`."
            )
    for ref in refs:
        source = graph.nodes[ref.node]
        if source.dtypes is not None and not 0 <= ref.port < len(source.dtypes):
            raise GraphError(
                f"{reader}{_within(graph)} reads '{ref.node}:{ref.port}', but that node ({source.op}) "
                f"has {len(source.dtypes)} output(s). Export the graph again."
            )


def _within(graph: Graph) -> str:
    return f" in function '{graph.name}'" if graph.name else ""


def sort(graph: Graph) -> Graph:
    """Put each node after those it needs, a TF1 loop's back edges aside. Ties keep their order."""
    nodes = list(graph.nodes.values())
    consumers: dict[str, list[int]] = {name: [] for name in graph.nodes}
    waiting = [0] * len(nodes)
    for index, node in enumerate(nodes):
        for name in _forward_dependencies(graph, node):
            consumers[name].append(index)
            waiting[index] += 1
    ready = [index for index, count in enumerate(waiting) if not count]
    placed: dict[str, Node] = {}
    while ready:
        node = nodes[heapq.heappop(ready)]
        placed[node.name] = node
        for index in consumers[node.name]:
            waiting[index] -= 1
            if not waiting[index]:
                heapq.heappush(ready, index)
    if len(placed) < len(nodes):
        raise _cycle_error(graph, placed)
    return replace(graph, nodes=placed)


def _forward_dependencies(graph: Graph, node: Node) -> list[str]:
    names = dependencies(node)
    if node.op in MERGES:
        return [name for name in names if graph.nodes[name].op not in NEXT_ITERATIONS]
    return names


def _cycle_error(graph: Graph, placed: Mapping[str, Node]) -> GraphError:
    # Every node left over waits for another, so walking backwards must come round.
    name = next(name for name in graph.nodes if name not in placed)
    trail: dict[str, int] = {}
    while name not in trail:
        trail[name] = len(trail)
        name = next(n for n in _forward_dependencies(graph, graph.nodes[name]) if n not in placed)
    cycle = [f"'{member}'" for member in reversed(list(trail)[trail[name] :])]
    shown = cycle if len(cycle) <= 8 else [*cycle[:7], "..."]
    return GraphError(
        f"The graph has a cycle{_within(graph)} that is not a loop: {' -> '.join([*shown, cycle[0]])}. "
        "Export the graph again, or cut the cycle with `inputs=`."
    )
