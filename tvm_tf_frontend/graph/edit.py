"""Small tools for rewriting graphs."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import takewhile
from typing import Any, TypeVar

import numpy as np

from .ir import DType, Graph, Node, Ref

T = TypeVar("T")


class Names:
    """Hands out names that are not taken."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._suffixes = dict.fromkeys(taken, 0)

    def fresh(self, wish: str) -> str:
        name = wish
        while name in self._suffixes:
            self._suffixes[wish] += 1
            name = f"{wish}_{self._suffixes[wish]}"
        self._suffixes[name] = 0
        return name


def unique(items: Iterable[T]) -> tuple[T, ...]:
    return tuple(dict.fromkeys(items))


def by_name(nodes: Iterable[Node]) -> dict[str, Node]:
    return {node.name: node for node in nodes}


def scope_of(names: Iterable[str]) -> str:
    """The longest run of whole `/` segments that comes before every name's last."""
    shared = takewhile(
        lambda column: len(set(column)) == 1, zip(*(n.split("/")[:-1] for n in names), strict=False)
    )
    return "/".join(column[0] for column in shared)


def dtype_of(nodes: Mapping[str, Node], ref: Ref) -> str | None:
    dtypes = nodes[ref.node].dtypes
    return None if dtypes is None else dtypes[ref.port]


def known_dtypes(dtypes: Iterable[str | None]) -> tuple[str, ...] | None:
    """The dtypes of a node's outputs, or None if any is unknown."""
    listed = list(dtypes)
    return None if None in listed else tuple(map(str, listed))


def typed(
    name: str, op: str, dtype: str | None, inputs: Iterable[Ref] = (), controls: Iterable[str] = ()
) -> Node:
    """A node with one output, whose only attribute is its type `T`: an `_Arg` or an Identity, say."""
    attrs = {} if dtype is None else {"T": DType(dtype)}
    return Node(name, op, tuple(inputs), attrs, tuple(controls), known_dtypes([dtype]))


def no_op(name: str, controls: Iterable[str]) -> Node:
    return Node(name, "NoOp", controls=unique(controls), dtypes=())


def constant(name: str, value: Any, dtype: str) -> Node:
    array = np.asarray(value, object if dtype == "string" else dtype)
    return Node(name, "Const", attrs={"dtype": DType(dtype), "value": array}, dtypes=(dtype,))


def redirect(node: Node, aliases: Mapping[Ref, Ref]) -> Node:
    """The node, reading `aliases[ref]` where it read `ref`."""
    if not aliases or aliases.keys().isdisjoint(node.inputs):
        return node
    return replace(node, inputs=tuple(aliases.get(ref, ref) for ref in node.inputs))


def map_subgraphs(node: Node, change: Callable[[Graph], Graph]) -> Node:
    def visit(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(visit, value))
        return change(value) if isinstance(value, Graph) else value

    if next(node.subgraphs(), None) is None:
        return node
    return replace(node, attrs={key: visit(value) for key, value in node.attrs.items()})


def rename(graph: Graph, names: Mapping[str, str]) -> Graph:
    """The graph with some of its own nodes renamed."""

    def name(old: str) -> str:
        return names.get(old, old)

    def refs(olds: tuple[Ref, ...]) -> tuple[Ref, ...]:
        return tuple(Ref(name(ref.node), ref.port) for ref in olds)

    nodes = (
        replace(
            node, name=name(node.name), inputs=refs(node.inputs), controls=tuple(map(name, node.controls))
        )
        for node in graph.nodes.values()
    )
    inputs, effects = tuple(map(name, graph.inputs)), tuple(map(name, graph.effects))
    return Graph(by_name(nodes), inputs, refs(graph.outputs), effects, graph.name)
