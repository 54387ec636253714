"""Mends the writes that freezing leaves on what used to be a variable, as in a batch norm that still trains.

TensorFlow refuses such a graph. We answer each call as the graph did on its first before it was frozen.
"""

import warnings
from collections.abc import Iterator
from dataclasses import replace

from ..errors import GraphWarning
from .edit import Names, by_name, map_subgraphs, no_op
from .effects import STRUCTURED, pin_effects
from .functional import carried_count, operands_of, origin
from .ir import Graph, Node, Ref, Shape
from .refs import is_write, writes_ref


def mend_frozen_writes(graph: Graph) -> Graph:
    """The graph has no calls or TF1 control flow left."""
    writes = [(node, ref.node) for node, ref in _writes(graph) if graph.nodes[ref.node].op == "Const"]
    if not writes:
        return graph
    first, target = writes[0]
    more = f", and {len(writes) - 1} more like it" if len(writes) > 1 else ""
    warnings.warn(
        f"Node '{first.name}' ({first.op}) writes to the constant '{target}'{more}. The graph seems to have "
        "been frozen in training mode, and TensorFlow would not load it. No such write outlasts a call.",
        GraphWarning,
        stacklevel=1,
    )
    # A write to a resource has no result, and freezing unties the reads from it, so nothing can see it.
    graph = _without(graph, {node for node, _ in writes if not node.dtypes})
    names, targets = Names(graph.nodes), {name for node, name in writes if writes_ref(node.op)}
    nodes = (new for n in graph.nodes.values() for new in (_thawed(n, names) if n.name in targets else [n]))
    return pin_effects(replace(graph, nodes=by_name(nodes)))


def _writes(graph: Graph) -> Iterator[tuple[Node, Ref]]:
    """Each write, at any depth, with the tensor of this graph that it goes to."""
    for node in graph.nodes.values():
        if is_write(node):
            yield node, origin(graph.nodes, node.inputs[0])
        for inner in node.subgraphs() if node.op in STRUCTURED else ():
            outside = dict([*zip(inner.inputs, operands_of(node), strict=True)][carried_count(node) :])
            for write, ref in _writes(inner):
                if ref.node in outside:
                    yield write, origin(graph.nodes, outside[ref.node])


def _without(graph: Graph, dropped: set[Node]) -> Graph:
    nodes = (
        no_op(node.name, node.controls)
        if node in dropped
        else map_subgraphs(node, lambda inner: _without(inner, dropped))
        for node in graph.nodes.values()
    )
    return replace(graph, nodes=by_name(nodes)) if dropped else graph


def _thawed(constant: Node, names: Names) -> list[Node]:
    """A variable that each call sets to the constant. That Assign, being a ref, takes its place."""
    value = replace(constant, name=names.fresh(f"{constant.name}/value"))
    dtype, shape = constant.attrs["dtype"], Shape(constant.attrs["value"].shape)
    attrs = {"dtype": dtype, "shape": shape, "container": "", "shared_name": ""}
    variable = Node(names.fresh(f"{constant.name}/variable"), "VariableV2", (), attrs, (), value.dtypes, True)
    operands = Ref(variable.name), Ref(value.name)
    attrs = {"T": dtype, "validate_shape": True, "use_locking": True}
    return [value, variable, Node(constant.name, "Assign", operands, attrs, (), value.dtypes, True)]
