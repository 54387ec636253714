"""A loop's tensor that grows along an inner axis is kept with that axis first, to grow at its end."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ..ir import control, graph
from ..ir.graph import AssumeShape, Concat, Graph, Input, Node

# Shorter rows would make each transposition a gather.
_SHORTEST_ROW = 8
Order = tuple[int, ...]


class GrowingAxisFirst:
    name = "growth"

    def run(self, nodes: Graph, hits: Counter[str]) -> Graph:
        orders: dict[Any, Order] = {}
        for loop in (node for node in nodes if isinstance(node, control.While)):
            inputs = [*loop.inputs]
            for position, result in enumerate(loop.results):
                if order := _reorder(loop.regions[0], position):
                    inputs[position], orders[result.var] = graph.transpose(inputs[position], order), order
            loop.inputs = tuple(inputs)
        hits["state"] += len(orders)
        return _replaced(nodes, lambda node: _stored_as(node, orders)) if orders else nodes


def _reorder(body: control.Region, position: int) -> Order | None:
    """If a value of the state only has something appended to it: the order that the body now keeps it in."""
    last, var = body.nodes[-1], body.parameters[position].var
    grown = _unassumed(last.inputs[position]) if last.inputs else None
    if not isinstance(grown, Concat) or len(grown.inputs) < 2 or set(grown.steps) != {1}:
        return None
    before, *added = grown.inputs
    axes = [k for k, offset in enumerate(grown.offsets[1]) if offset != 0]
    if getattr(_unassumed(before), "var", None) is not var or len(axes) != 1:
        return None
    (axis,), row = axes, grown.shape[-1]
    if all(size == 1 for size in grown.shape[:axis]) or not isinstance(row, int) or row < _SHORTEST_ROW:
        return None
    order = (axis, *(k for k in range(len(grown.shape)) if k != axis))
    parts = (
        Input(_picked(before.shape, order), before.dtype, (), var),
        *(graph.transpose(x, order) for x in added),
    )
    offsets = tuple(_picked(each, order) for each in grown.offsets)
    stored = replace(grown, shape=_picked(grown.shape, order), inputs=parts, offsets=offsets)
    last.inputs = tuple(stored if k == position else x for k, x in enumerate(last.inputs))
    body.nodes = _replaced(
        body.nodes, lambda x: _undone(stored, order) if x is grown else _stored_as(x, {var: order})
    )
    return order


def _unassumed(node: Node) -> Node:
    while isinstance(node, AssumeShape):
        node = node.inputs[0]
    return node


def _picked(items: Sequence[Any], order: Order) -> tuple[Any, ...]:
    return tuple(items[k] for k in order)


def _undone(stored: Node, order: Order) -> Node:
    return graph.transpose(stored, [order.index(k) for k in range(len(order))])


def _stored_as(node: Node, orders: dict[Any, Order]) -> Node:
    if not isinstance(node, Input) or (order := orders.get(node.var)) is None:
        return node
    return _undone(replace(node, shape=_picked(node.shape, order)), order)


def _replaced(nodes: Graph, change: Callable[[Node], Node]) -> Graph:
    """New nodes that the old ones already have as inputs come to read the replacements too."""
    result: dict[Node, None] = {}
    new: dict[Node, Node] = {}

    def rewire(node: Node) -> None:
        for source in node.inputs:
            if source not in new and source not in result:
                rewire(source)
        node.inputs = tuple(new.get(source, source) for source in node.inputs)

    for node in nodes:
        new[node] = change(node)
        if new[node] is node or not isinstance(node, Input):
            rewire(new[node])
        graph.append(result, new[node], node.names)
    return graph.prune(list(result))
