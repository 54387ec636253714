"""The graph that loaders produce, passes rewrite and the converter walks.

A *prepared* graph is pruned, in execution order, free of calls and of TF1 control flow, and has
only these three ops with subgraphs, whatever their spelling in the source:

- `If(predicate, *operands)`: attributes `then_branch` and `else_branch` take the operands.
- `Case(index, *operands)`: attribute `branches`; an index out of range runs the last.
- `While(*carried, *invariants)`: attributes `cond` and `body` take all the inputs. The body returns
  only the carried values, and so does the node. Resource handles are always invariants.

Subgraphs are closed: they read nothing but their inputs, which are `_Arg` nodes. Each has as `_source`
the name of the outside tensor that it stands for. No two loops have the same name, `effects` lists every
node that has one, and nesting is within `limits.MAX_NESTING`.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Ref(NamedTuple):
    """One output of a node."""

    node: str
    port: int = 0

    def __str__(self) -> str:
        return f"{self.node}:{self.port}" if self.port else self.node


class DType(str):
    """A type attribute, by TensorFlow's Python name: "float32", "string", "resource"."""


@dataclass(frozen=True)
class Shape:
    """A shape attribute. `dims` is None for an unknown rank; a string is a named unknown."""

    dims: tuple[int | str | None, ...] | None


@dataclass(frozen=True, eq=False)
class Node:
    """An op and its operands.

    `attrs` has the OpDef's defaults filled in. A value is a bool, int, float, str, DType, Shape,
    NumPy array (strings as objects holding bytes), Graph (a function) or a tuple of one of these.
    """

    name: str
    op: str
    inputs: tuple[Ref, ...] = ()
    attrs: Mapping[str, Any] = field(default_factory=dict)
    controls: tuple[str, ...] = ()
    # One for each output, without any `_ref` suffix. None where the op is not registered.
    dtypes: tuple[str, ...] | None = None
    # Whether the result depends on more than the inputs, or running it has an effect. True also for
    # ops on ref variables, and for a node that holds such a node in a subgraph.
    stateful: bool = False

    def subgraphs(self) -> Iterator["Graph"]:
        for value in self.attrs.values():
            for item in value if isinstance(value, tuple) else (value,):
                if isinstance(item, Graph):
                    yield item


@dataclass(frozen=True, eq=False)
class Graph:
    """A model or a function."""

    nodes: Mapping[str, Node]
    # Names of the nodes that are fed: `Placeholder`s in a model, `_Arg`s in a function.
    inputs: tuple[str, ...] = ()
    outputs: tuple[Ref, ...] = ()
    # Names of the nodes that must run though no output needs them.
    effects: tuple[str, ...] = ()
    name: str = ""

    def walk(self) -> Iterator[Node]:
        """Every node, those of subgraphs too."""
        pending = [self]
        while pending:
            for node in pending.pop().nodes.values():
                yield node
                pending.extend(node.subgraphs())
