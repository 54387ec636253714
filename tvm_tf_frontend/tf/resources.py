"""Rewrites a prepared graph's variables and tables so that TensorFlow can run it with no set-up."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ..errors import UnsupportedError
from ..graph.edit import Names, by_name, constant, map_subgraphs, typed
from ..graph.effects import STRUCTURED
from ..graph.functional import operands_of, structured, subgraphs_of
from ..graph.ir import DType, Graph, Node, Ref, Shape
from ..graph.refs import VARIABLES
from ..graph.tables import MUTABLE_TABLES, STATIC_TABLES
from .ops import arg_dtypes, attr_defaults, op_def, ref_inputs

# The attribute that holds the op which a rewritten node used to have.
FORMER_OP = "_former_op"

_RESOURCE_OPS = {
    "Assign": "AssignVariableOp",
    "AssignAdd": "AssignAddVariableOp",
    "AssignSub": "AssignSubVariableOp",
    "IsVariableInitialized": "VarIsInitializedOp",
    "Variable": "VarHandleOp",
    "VariableV2": "VarHandleOp",
}
_REF_TABLES = frozenset(op for op in STATIC_TABLES | MUTABLE_TABLES if not op.endswith("V2"))


def use_resources(graph: Graph, handles: dict[Ref, str] | None = None) -> Graph:
    """Turn reference variables and tables, which cannot enter a function, into resources.

    `handles` has the dtype behind each argument that has become one.
    """
    handles = handles or {}
    names = Names(graph.nodes)
    nodes: list[Node] = []
    for node in graph.nodes.values():
        if Ref(node.name) in handles:
            nodes.append(replace(node, attrs={**node.attrs, "T": DType("resource")}, dtypes=("resource",)))
            continue
        inputs = list(node.inputs)
        for index, ref in enumerate(inputs):
            if ref in handles and not _takes_handle(node, index):
                attrs = {"dtype": DType(handles[ref])}
                name = names.fresh(f"{ref.node}/read")
                nodes.append(
                    Node(name, "ReadVariableOp", (ref,), attrs, node.controls, (handles[ref],), True)
                )
                inputs[index] = Ref(name)
        nodes += _with_handles(replace(node, inputs=tuple(inputs)), handles, names)
    return replace(graph, nodes=by_name(nodes))


def _takes_handle(node: Node, index: int) -> bool:
    if node.op in STRUCTURED:
        return node.op == "While" or index > 0
    return index in ref_inputs(node.op)


def _with_handles(node: Node, handles: dict[Ref, str], names: Names) -> Iterator[Node]:
    if node.op in STRUCTURED:
        graphs = []
        for graph in subgraphs_of(node):
            pairs = zip(graph.inputs, operands_of(node), strict=True)
            graphs.append(
                use_resources(graph, {Ref(arg): handles[ref] for arg, ref in pairs if ref in handles})
            )
        yield structured(node.name, node.op, node.inputs, graphs, node.controls)
    elif node.op in VARIABLES or node.op in _REF_TABLES:
        handles[Ref(node.name)] = (node.dtypes or ())[0]
        yield _resource_form(node)
    elif node.inputs and node.inputs[0] in handles:
        write = _resource_form(node)
        if write.dtypes or not node.dtypes:
            yield write
            return
        # The old op returned its variable.
        write = replace(write, name=names.fresh(f"{node.name}/write"))
        handles[Ref(node.name)] = handles[node.inputs[0]]
        yield from (write, typed(node.name, "Identity", "resource", node.inputs[:1], [write.name]))
    else:
        yield node


def _resource_form(node: Node) -> Node:
    op = next(filter(op_def, (_RESOURCE_OPS.get(node.op, f"Resource{node.op}"), f"{node.op}V2")), None)
    if op is None:
        raise UnsupportedError(
            f"Node '{node.name}' ({node.op}) works on a reference variable, and TensorFlow has no such op "
            "for resource variables. Build the model with resource variables."
        )
    offered = attr_defaults(op) | {"dtype": node.attrs.get("T")} | dict(node.attrs)
    if node.op == "Variable" and node.attrs["shape"].dims == ():
        offered["shape"] = Shape(None)  # This op cannot tell a scalar from an unknown shape.
    wanted = {attr.name for attr in op_def(op).attr} | {"_value", "_keys", "_values"}
    attrs = {name: value for name, value in offered.items() if name in wanted}
    return replace(
        node, op=op, attrs=attrs | {FORMER_OP: node.op}, dtypes=arg_dtypes(op_def(op).output_arg, attrs)
    )


def self_initialising(graph: Graph) -> Graph:
    """Have each variable and table take its initial contents when it is first used."""
    names = Names(graph.nodes)
    nodes: list[Node] = []
    for node in graph.nodes.values():
        if "_value" not in node.attrs and "_keys" not in node.attrs:
            nodes.append(map_subgraphs(node, self_initialising) if node.op in STRUCTURED else node)
            continue
        handle = replace(node, name=names.fresh(f"{node.name}/handle"))
        handle = replace(handle, attrs={**node.attrs, "shared_name": node.attrs["shared_name"] or node.name})
        steps = [handle, *_initialiser(handle, names)]
        nodes += [*steps, typed(node.name, "Identity", "resource", [Ref(handle.name)], [steps[-1].name])]
    return replace(graph, nodes=by_name(nodes))


def _initialiser(handle: Node, names: Names) -> list[Node]:
    """An If that fills the resource unless that has been done. A table has a variable to say so."""

    def named(part: str) -> str:
        return names.fresh(f"{handle.name}/{part}")

    variable, table = handle, []
    if "_keys" in handle.attrs:
        attrs = {"dtype": DType("bool"), "shape": Shape(()), "_value": np.array(True)}
        attrs["shared_name"] = f"{handle.attrs['shared_name']}/filled"
        variable = Node(named("filled"), "VarHandleOp", (), attrs, (), ("resource",), stateful=True)
        keys = constant(named("keys"), handle.attrs["_keys"], handle.attrs["key_dtype"])
        table = [
            handle,
            keys,
            constant(named("values"), handle.attrs["_values"], handle.attrs["value_dtype"]),
        ]
    value = constant(named("value"), variable.attrs["_value"], variable.attrs["dtype"])
    operands = [variable, value, *table]
    refs = tuple(Ref(node.name) for node in operands)
    arguments = by_name(typed(node.name, "_Arg", (node.dtypes or ())[0]) for node in operands)
    writes = (
        [Node(named("import"), "LookupTableImportV2", refs[2:], dtypes=(), stateful=True)] if table else []
    )
    writes.append(Node(named("assign"), "AssignVariableOp", refs[:2], dtypes=(), stateful=True))
    fill = Graph(arguments | by_name(writes), tuple(arguments), effects=tuple(by_name(writes)))
    done = Node(named("is_initialized"), "VarIsInitializedOp", refs[:1], dtypes=("bool",), stateful=True)
    choice = structured(
        named("initialize"), "If", [Ref(done.name), *refs], [fill, Graph(arguments, fill.inputs)]
    )
    return [*(node for node in operands if node is not handle), done, choice]
