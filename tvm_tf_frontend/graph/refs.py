"""Says when a TF1 reference variable is read.

TensorFlow's Identity of such a variable shares its buffer, and writes happen in place. So `v * 2` under
a control edge from a write sees the new value, though the `v/read` that it goes through ran long before.
"""

from collections.abc import Mapping
from dataclasses import replace

from .edit import Names, dtype_of, no_op, redirect, typed, unique
from .effects import STRUCTURED
from .functional import carried_count, operands_of, structured, subgraphs_of
from .ir import Graph, Node, Ref

VARIABLES = frozenset({"Variable", "VariableV2"})
_WRITES = frozenset(
    {"Assign", "AssignAdd", "AssignSub", "StridedSliceAssign", "CountUpTo"}
    | {f"Scatter{how}" for how in ("Update", "Add", "Sub", "Mul", "Div", "Min", "Max")}
    | {f"ScatterNd{how}" for how in ("Update", "Add", "Sub", "Min", "Max")}
)


def writes_ref(op: str) -> bool:
    return op in _WRITES or op.startswith(("Apply", "SparseApply"))


def is_write(node: Node) -> bool:
    """Whether the node changes the variable, ref or resource, that is its first operand."""
    return node.stateful and writes_ref(node.op.removeprefix("Resource").removesuffix("VariableOp"))


def is_ref(nodes: Mapping[str, Node], ref: Ref) -> bool:
    """Whether the tensor may be a variable itself, whose value can change, rather than a value."""
    node = nodes[ref.node]
    return (
        node.op in VARIABLES or node.op == "RefIdentity" or (writes_ref(node.op) and node.op != "CountUpTo")
    )


def settle_refs(graph: Graph) -> Graph:
    """Have each node read variables directly, when it runs.

    Afterwards no RefIdentity is left, and an Identity of a variable is a read at that moment. Outputs and
    carried values are always values; only operands and invariants pass a variable into a subgraph.
    """
    ops = {node.op for node in graph.walk()}
    if ops.isdisjoint({"RefIdentity", *VARIABLES}):
        return graph
    return _settle(graph, set(), written=any(map(writes_ref, ops)))


def _settle(graph: Graph, refs: set[Ref], written: bool) -> Graph:
    names = Names(graph.nodes)
    nodes: dict[str, Node] = {}
    aliases: dict[Ref, Ref] = {}
    late: set[Ref] = set()  # Copies with control inputs, which their readers inherit.

    def waits(inputs: tuple[Ref, ...]) -> list[str]:
        return [ref.node for ref in inputs if ref in late]

    def value(ref: Ref, after: tuple[str, ...]) -> Ref:
        if ref not in refs:
            return ref
        name = names.fresh(f"{ref.node}/read")
        nodes[name] = typed(name, "Identity", dtype_of(nodes, ref), [ref], after)
        return Ref(name)

    for node in graph.nodes.values():
        if extra := waits(node.inputs):
            node = replace(node, controls=unique([*node.controls, *extra]))
        node = redirect(node, aliases)
        if (node.op == "RefIdentity" or (written and node.op == "Identity")) and node.inputs[0] in refs:
            aliases[Ref(node.name)] = node.inputs[0]
            if node.controls:
                late.add(Ref(node.name))
            node = no_op(node.name, [node.inputs[0].node, *node.controls])
        elif node.op == "RefIdentity":
            node = replace(node, op="Identity", stateful=False)
        elif node.op in STRUCTURED:
            inputs = [value(ref, node.controls) for ref in node.inputs[: carried_count(node)]]
            node = replace(node, inputs=(*inputs, *node.inputs[len(inputs) :]))
            graphs = [_settle(inner, _passed(node, inner, refs), written) for inner in subgraphs_of(node)]
            node = structured(node.name, node.op, node.inputs, graphs, node.controls)
        nodes[node.name] = node
        if is_ref(nodes, Ref(node.name)):
            refs.add(Ref(node.name))
    outputs = [
        value(aliases.get(ref, ref), unique([*waits((ref,)), *graph.effects])) for ref in graph.outputs
    ]
    return replace(graph, nodes=nodes, outputs=tuple(outputs))


def _passed(node: Node, graph: Graph, refs: set[Ref]) -> set[Ref]:
    return {Ref(name) for name, ref in zip(graph.inputs, operands_of(node), strict=True) if ref in refs}
