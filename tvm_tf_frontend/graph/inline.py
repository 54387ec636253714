"""Replaces calls by the bodies of their functions."""

from dataclasses import replace

from ..errors import GraphError
from .edit import Names, by_name, map_subgraphs, no_op, redirect, rename, unique
from .effects import STRUCTURED
from .ir import Graph, Node, Ref

CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})


def inline_calls(graph: Graph) -> Graph:
    """Splice in each call's body, which must be prepared. Nodes stay in execution order."""
    names = Names(graph.nodes)
    aliases: dict[Ref, Ref] = {}
    nodes: list[Node] = []
    effects = list(graph.effects)
    for node in graph.nodes.values():
        node = redirect(node, aliases)
        if node.op not in CALLS:
            nodes.append(node)
            continue
        body = _splice(node, names)
        nodes += body.nodes.values()
        effects += body.effects
        aliases.update({Ref(node.name, port): ref for port, ref in enumerate(body.outputs)})
    outputs = tuple(aliases.get(ref, ref) for ref in graph.outputs)
    return replace(graph, nodes=by_name(nodes), outputs=outputs, effects=unique(effects))


def _splice(call: Node, names: Names) -> Graph:
    """The body, reading the call's operands. A NoOp under the call's name stands for its end."""
    body: Graph = call.attrs["f"]
    results = len(body.outputs if call.dtypes is None else call.dtypes)
    if (len(call.inputs), results) != (len(body.inputs), len(body.outputs)):
        raise GraphError(
            f"Node '{call.name}' ({call.op}) passes {len(call.inputs)} argument(s) and expects {results} "
            f"result(s), but function '{body.name}' takes {len(body.inputs)} and returns "
            f"{len(body.outputs)}. Export the graph again."
        )
    body = _move_into(call.name, body, names)
    operands = {Ref(name): ref for name, ref in zip(body.inputs, call.inputs, strict=True)}
    nodes = [no_op(names.fresh(f"{call.name}/begin"), call.controls)] if call.controls else []
    begin = tuple(node.name for node in nodes)
    for node in body.nodes.values():
        if Ref(node.name) not in operands:
            node = redirect(node, operands)
            nodes.append(replace(node, controls=node.controls + begin) if node.stateful else node)
    # Reads count too: whatever waits for the call may overwrite what they read.
    stateful = (node.name for node in nodes if node.stateful)
    nodes.append(no_op(call.name, [*begin, *body.effects, *stateful]))
    outputs = tuple(operands.get(ref, ref) for ref in body.outputs)
    return Graph(by_name(nodes), (), outputs, begin + body.effects)


def _move_into(scope: str, graph: Graph, names: Names) -> Graph:
    """Put `scope` before every name in the graph and in its branches and loops."""
    graph = rename(graph, {name: names.fresh(f"{scope}/{name}") for name in graph.nodes})
    nodes = (
        map_subgraphs(node, lambda inner: _move_into(scope, inner, Names()))
        if node.op in STRUCTURED
        else node
        for node in graph.nodes.values()
    )
    return replace(graph, nodes=by_name(nodes))
