"""GraphDef protos to `Graph`s."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ...errors import Error, GraphError, UnsupportedError
from ...graph.inline import CALLS
from ...graph.ir import DType, Graph, Node, Ref, Shape
from ...graph.limits import check_nesting
from ...graph.order import validate
from ..ops import arg_dtypes, arg_length, attr_defaults, input_args, op_def, output_args
from ..values import decode_attr, stores

# The most tensors that one list argument may hold.
MAX_LIST_LENGTH = 1 << 20

# Up to this GraphDef version, a Placeholder declared as a scalar may have any shape.
_LAST_AMBIGUOUS_PRODUCER = 21
# Marks such a Placeholder, whose `shape` is decoded as unknown.
MAYBE_SCALAR = "_maybe_scalar"

PLACEHOLDERS = frozenset({"Placeholder", "PlaceholderV2"})
# These are as stateful as their functions are, whatever their OpDef says.
_FUNCTIONAL = CALLS | {"If", "Case", "While", "For"}

_ATTR_TYPES: dict[str, type] = {
    "string": str,
    "int": int,
    "float": float,
    "bool": bool,
    "type": DType,
    "shape": Shape,
    "tensor": np.ndarray,
}

# Changes each node as it is decoded. It is also told the function's name, empty at the top level.
Rewrite = Callable[[Node, str], Node]


def decode(graph_def: Any) -> Graph:
    """The whole graph as it is written, with no outputs chosen."""
    nodes = dict(Nodes(graph_def))
    graph = Graph(nodes, tuple(node.name for node in nodes.values() if node.op in PLACEHOLDERS))
    validate(graph)
    return graph


def parse_ref(text: str) -> Ref:
    """The tensor that `x`, `x:0` or `x:1` names."""
    name, colon, port = text.rpartition(":")
    return Ref(name, int(port)) if colon and port.isascii() and port.isdigit() else Ref(text)


class Nodes(Mapping[str, Node]):
    """A GraphDef's nodes, decoded when first asked for: what a model does not need may be invalid."""

    def __init__(self, graph_def: Any, rewrite: Rewrite = lambda node, function: node):
        self.protos = _by_name(graph_def.node)
        self.library = {function.signature.name: function for function in graph_def.library.function}
        self._producer = graph_def.versions.producer
        self._rewrite = rewrite
        self._nodes: dict[str, Node] = {}
        self._functions: dict[tuple[str, str], Graph] = {}
        self._callers: list[str] = []

    def __getitem__(self, name: str) -> Node:
        if name not in self._nodes:
            proto = self.protos[name]
            inputs = [self._top_level_ref(text) for text in proto.input if not text.startswith("^")]
            self._nodes[name] = self._rewrite(_connect(self._node(proto, {}), inputs), "")
        return self._nodes[name]

    def __contains__(self, name: object) -> bool:
        return name in self.protos

    def __iter__(self) -> Iterator[str]:
        return iter(self.protos)

    def __len__(self) -> int:
        return len(self.protos)

    def _top_level_ref(self, text: str) -> Ref:
        ref = parse_ref(text)
        # A node's own name may end in what looks like a port.
        return Ref(text) if ref.node not in self.protos and text in self.protos else ref

    def _node(self, proto: Any, bindings: Mapping[str, Any]) -> Node:
        """The node without its data inputs. `bindings` are the enclosing function's attributes."""
        op = proto.op
        try:
            attrs = self._attrs(proto.attr, bindings)
            if op in self.library:
                op, attrs = "PartitionedCall", self._direct_call(op, attrs)
            definition = op_def(op)
            dtypes = None
            if definition is not None:
                attrs = attr_defaults(op) | attrs
                _check_attrs(op, attrs)
                dtypes = arg_dtypes(output_args(op), attrs)
        except Error as error:
            if str(error).startswith("Node '"):
                raise
            within = f" in function '{self._callers[-1]}'" if self._callers else ""
            raise type(error)(f"Node '{proto.name}' ({op}){within}: {error}") from None
        if op == "Placeholder" and self._producer <= _LAST_AMBIGUOUS_PRODUCER and attrs["shape"].dims == ():
            attrs |= {"shape": Shape(None), MAYBE_SCALAR: True}
        controls = tuple(dict.fromkeys(text[1:] for text in proto.input if text.startswith("^")))
        node = Node(proto.name, op, (), attrs, controls, dtypes, definition is not None and _has_state(op))
        if any(inner.stateful for graph in node.subgraphs() for inner in graph.nodes.values()):
            return replace(node, stateful=True)
        return node

    def _attrs(self, protos: Mapping[str, Any], bindings: Mapping[str, Any]) -> dict[str, Any]:
        attrs = {}
        for name in sorted(protos):
            proto = protos[name]
            if proto.placeholder:
                if proto.placeholder not in bindings:
                    raise GraphError(f"no caller gives a value for attribute '${proto.placeholder}'")
                attrs[name] = bindings[proto.placeholder]
            elif not (name.startswith("_") and (proto.HasField("func") or proto.list.func)):
                # A function in a private attribute is only a note, and need not be in the library.
                attrs[name] = decode_attr(
                    proto, lambda named: self.function(named.name, self._attrs(named.attr, bindings))
                )
        return attrs

    def _direct_call(self, name: str, attrs: Mapping[str, Any]) -> dict[str, Any]:
        signature = self.library[name].signature
        return {
            "f": self.function(name, attrs),
            "Tin": tuple(map(DType, arg_dtypes(signature.input_arg, _bind(signature, attrs)))),
            "Tout": tuple(map(DType, arg_dtypes(signature.output_arg, _bind(signature, attrs)))),
        }

    def function(self, name: str, attrs: Mapping[str, Any]) -> Graph:
        """A library function, instantiated for the given attributes."""
        if not name:
            return Graph({})  # An optional function that was left out.
        if name not in self.library:
            raise GraphError(f"function '{name}' is not in the graph's library")
        if name in self._callers:
            cycle = " -> ".join([*self._callers[self._callers.index(name) :], name])
            raise UnsupportedError(f"functions are recursive ({cycle}); write the recursion as a loop")
        check_nesting(len(self._callers) + 1, name)
        bindings = _bind(self.library[name].signature, attrs)
        key = (name, repr(bindings))
        if key not in self._functions:
            self._callers.append(name)
            try:
                self._functions[key] = self._body(self.library[name], bindings)
            finally:
                self._callers.pop()
        return self._functions[key]

    def _body(self, function: Any, bindings: Mapping[str, Any]) -> Graph:
        signature = function.signature
        protos = _by_name(function.node_def)
        tensors = _FunctionTensors(signature.name)
        nodes = {node.name: node for arg in signature.input_arg for node in tensors.add_arg(arg, bindings)}
        inputs = tuple(nodes)
        for name, proto in protos.items():
            if name in nodes:
                raise GraphError(f"function '{signature.name}' has an argument and a node named '{name}'")
            node = nodes[name] = self._node(proto, bindings)
            if proto.op in self.library:
                callee = self.library[proto.op].signature
                tensors.add_node(node, callee, _bind(callee, self._attrs(proto.attr, bindings)))
            else:
                tensors.add_node(node, op_def(proto.op), node.attrs)
        for name, proto in protos.items():
            operands = tensors.find(text for text in proto.input if not text.startswith("^"))
            nodes[name] = self._rewrite(_connect(nodes[name], operands), signature.name)
        outputs = tensors.find(function.ret.get(arg.name, arg.name) for arg in signature.output_arg)
        graph = Graph(nodes, inputs, tuple(outputs), _effects(function, nodes), signature.name)
        validate(graph)
        return graph


class _FunctionTensors:
    """Resolves the names that a function's body uses: `arg`, `arg:0`, `node:out` and `node:out:0`."""

    def __init__(self, function: str):
        self._function = function
        self._lists: dict[str, list[Ref]] = {}
        self._unregistered: dict[str, Node] = {}
        self._guessed_outputs: dict[str, str] = {}

    def add_arg(self, arg: Any, bindings: Mapping[str, Any]) -> list[Node]:
        dtypes = arg_dtypes([arg], bindings)
        names = [arg.name] if len(dtypes) == 1 else [f"{arg.name}[{i}]" for i in range(len(dtypes))]
        self._lists[arg.name] = [Ref(name) for name in names]
        return [
            Node(name, "_Arg", attrs={"T": DType(dtype)}, dtypes=(dtype,))
            for name, dtype in zip(names, dtypes, strict=True)
        ]

    def add_node(self, node: Node, definition: Any, attrs: Mapping[str, Any]) -> None:
        if definition is None:
            self._unregistered[node.name] = node
            return
        start = 0
        for arg in definition.output_arg:
            end = start + arg_length(arg, attrs)
            self._lists[f"{node.name}:{arg.name}"] = [Ref(node.name, port) for port in range(start, end)]
            start = end

    def find(self, names: Iterable[str]) -> list[Ref]:
        return [ref for name in names for ref in self._find(name)]

    def _find(self, text: str) -> list[Ref]:
        if text in self._lists:
            return self._lists[text]
        stem, index = parse_ref(text)
        if index < len(self._lists.get(stem, ())):
            return [self._lists[stem][index]]
        name, _, output = stem.rpartition(":")
        if name not in self._unregistered:
            raise GraphError(f"function '{self._function}' reads '{text}', which it does not define")
        # Only the OpDef gives the order of outputs, so without one there must be just one.
        node = self._unregistered[name]
        several = len(node.attrs.get("_output_shapes", ())) > 1
        if self._guessed_outputs.setdefault(name, output) != output or several:
            raise UnsupportedError(
                f"Node '{name}' ({node.op}) of function '{self._function}' has several outputs, whose "
                "order is unknown as the op is not registered. Call tf.load_op_library first"
            )
        return [Ref(name, index)]


def _by_name(protos: Iterable[Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for proto in protos:
        if proto.name in found:
            raise GraphError(f"The graph has two nodes named '{proto.name}'. Rename one of them.")
        found[proto.name] = proto
    return found


def _bind(signature: Any, attrs: Mapping[str, Any]) -> dict[str, Any]:
    """The values of a function's own attributes."""
    bindings = {}
    for attr in signature.attr:
        if attr.name in attrs:
            bindings[attr.name] = attrs[attr.name]
        elif attr.HasField("default_value"):
            bindings[attr.name] = decode_attr(attr.default_value, lambda function: ())
        else:
            raise GraphError(f"function '{signature.name}' is called without its attribute '{attr.name}'")
    return bindings


def _effects(function: Any, nodes: Mapping[str, Node]) -> tuple[str, ...]:
    wanted = set(function.control_ret.values())
    return (*(name for name in nodes if name in wanted), *sorted(wanted - nodes.keys()))


@functools.cache
def _has_state(op: str) -> bool:
    definition = op_def(op)
    on_refs = any(arg.is_ref for arg in (*definition.input_arg, *definition.output_arg))
    return op not in _FUNCTIONAL and (definition.is_stateful or on_refs or op == "Assert")


@functools.cache
def _declared_attrs(op: str) -> list[tuple[str, str, bool]]:
    """Each attribute's name and type, and whether it is the length of a list of tensors."""
    definition = op_def(op)
    lengths = {arg.number_attr for arg in (*definition.input_arg, *definition.output_arg)}
    return [(attr.name, attr.type, attr.name in lengths) for attr in definition.attr]


def _check_attrs(op: str, attrs: Mapping[str, Any]) -> None:
    for name, kind, is_length in _declared_attrs(op):
        if name not in attrs:
            raise GraphError(f"attribute '{name}' is missing, and has no default")
        value = attrs[name]
        if kind.startswith("list("):
            wanted = _ATTR_TYPES.get(kind[len("list(") : -1], object)
            fits = isinstance(value, tuple) and all(isinstance(item, wanted) for item in value[:1])
        else:
            fits = isinstance(value, _ATTR_TYPES.get(kind, object))
        if not fits:
            raise GraphError(f"attribute '{name}' must be of type {kind}")
        if is_length and not 0 <= value <= MAX_LIST_LENGTH:
            raise GraphError(f"attribute '{name}' is {value}, outside 0 to {MAX_LIST_LENGTH}")
    if op == "Const" and not stores(attrs["value"].dtype, attrs["dtype"]):
        raise GraphError(f"it declares dtype {attrs['dtype']}, but holds {attrs['value'].dtype}")


def _connect(node: Node, inputs: list[Ref]) -> Node:
    if op_def(node.op) is not None:
        wanted = sum(arg_length(arg, node.attrs) for arg in input_args(node.op))
        if len(inputs) != wanted:
            raise GraphError(f"Node '{node.name}' ({node.op}) has {len(inputs)} inputs, but takes {wanted}")
    return Node(node.name, node.op, tuple(inputs), node.attrs, node.controls, node.dtypes, node.stateful)
