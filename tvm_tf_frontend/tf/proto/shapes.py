"""`infer_shapes`: TensorFlow's registered shape functions, driven through functions and loops.

Each node is rebuilt in a scratch tf.Graph, whose shape refiner tracks constants, partly known shape
vectors and what lies behind resource handles. Functions are rebuilt in place at each call.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework import attr_value_pb2, graph_pb2
from tensorflow.python.ops import handle_data_util

from ...errors import GraphError, UsageError
from ...graph.dims import parse_shape
from ...graph.functional import SPELLINGS, subgraphs_of
from ...graph.inline import CALLS
from ...graph.ir import DType, Graph, Node, Ref, Shape
from ...graph.limits import check_limits
from ...graph.order import MERGES, NEXT_ITERATIONS, sort, validate
from ...runtime.text import suggest
from ..ops import may_fold, op_def
from .decode import Nodes, parse_ref
from .encode import encode_attr, tensor_shape

# No shape function needs the elements of a larger constant.
_MAX_CONSTANT = 1024
_FORWARDS = frozenset(
    {"Identity", "IdentityN", "StopGradient", "Snapshot", "LoopCond", "RefIdentity"}
    | {prefix + op for op in ("Enter", "Exit", "NextIteration") for prefix in ("", "Ref")}
)
_FORKS = frozenset({"Switch", "RefSwitch", "_SwitchN"})

# A tensor of the scratch graph, or None where not even the dtype is known.
Value = Any


def checks_ranks(op: str) -> bool:
    """The shape functions of some families index an operand unchecked, and a wrong rank ends the process."""
    return not any(family in op for family in ("Xla", "TPU", "Dataset", "BoostedTrees", "PerChannelGradient"))


def infer_shapes(graph_def: Any, shape: Mapping[str, Sequence[Any] | None] | None = None) -> Any:
    """A copy of the GraphDef with `_output_shapes` on every node, in its functions too.

    `shape` maps tensor names to dims, and overrides what the graph declares. A function's annotations
    hold for all its calls. One whose types are placeholders is left as it is.
    """
    if not isinstance(graph_def, graph_pb2.GraphDef):
        raise UsageError(f"infer_shapes takes a GraphDef, not {type(graph_def).__name__}.")
    decoded = Nodes(graph_def)
    graph = Graph(dict(decoded))
    check_limits(graph)
    given = {_find(name, graph): _given_shape(name, dims) for name, dims in (shape or {}).items()}
    inference = Inference(graph_def.versions.producer, decoded.library)
    # Mismatched shapes are no error in a TF1 branch, which need never run.
    inference.run(graph, given=given, strict=all(node.op not in _FORKS for node in graph.nodes.values()))
    concrete = [name for name, function in decoded.library.items() if not function.signature.attr]
    functions = {name: decoded.function(name, {}) for name in concrete}
    # Callers first, as they know more about a function's arguments than it does.
    called = {
        inner for body in functions.values() for node in body.nodes.values() for inner in node.subgraphs()
    }
    for body in sorted(functions.values(), key=called.__contains__):
        if body not in inference.shapes:
            check_limits(body)
            inference.run(body, [None] * len(body.inputs))

    result = graph_pb2.GraphDef()
    result.CopyFrom(graph_def)
    _annotate(result.node, inference.shapes[graph])
    for proto in result.node:
        if proto.op == "Placeholder" and Ref(proto.name) in given:
            proto.attr["shape"].shape.CopyFrom(given[Ref(proto.name)].as_proto())
    for function in result.library.function:
        if function.signature.name in functions:
            body = functions[function.signature.name]
            _annotate(function.node_def, inference.shapes[body])
            for index, name in enumerate(body.inputs):
                _set_shapes(function.arg_attr[index].attr, inference.shapes[body][name])
    return result


def _find(name: str, graph: Graph) -> Ref:
    ref = Ref(name) if name in graph.nodes else parse_ref(name)
    if ref.node not in graph.nodes or ref.port >= len(
        graph.nodes[ref.node].dtypes or [None] * (ref.port + 1)
    ):
        nearest = suggest(name, graph.nodes)
        raise UsageError(f"`shape` names '{name}', which is not a tensor of the graph.{nearest}")
    return ref


def _given_shape(name: str, dims: Any) -> Any:
    if dims is None or isinstance(dims, tf.TensorShape):
        return tf.TensorShape(dims)
    return tensor_shape(parse_shape(name, dims))


def _annotate(protos: Iterable[Any], shapes: Mapping[str, list[Any]]) -> None:
    for proto in protos:
        _set_shapes(proto.attr, shapes[proto.name])


def _set_shapes(attrs: Any, shapes: list[Any]) -> None:
    listed = attr_value_pb2.AttrValue.ListValue(shape=[shape.as_proto() for shape in shapes])
    attrs["_output_shapes"].CopyFrom(attr_value_pb2.AttrValue(list=listed))


class Inference:
    """Infers the shapes in raw and in prepared graphs."""

    def __init__(self, producer: int = 0, library: Mapping[str, Any] | None = None) -> None:
        # For each graph that was run, the shapes of each node's outputs, as they hold for every run.
        self.shapes: dict[Graph, dict[str, list[Any]]] = {}
        self._library = library or {}
        self._scratch = tf.Graph()
        with self._scratch.as_default():
            # Some shape functions, and the set of ops, depend on the version.
            tf.import_graph_def(graph_pb2.GraphDef(versions={"producer": producer}), name="")
        self._count = 0

    def unknown(self, dtype: Any, shape: Any = None) -> Value:
        """A tensor of which only the dtype and perhaps the shape are known."""
        if dtype is None:
            return None
        dtype = tf.as_dtype(str(dtype) if isinstance(dtype, str) else dtype)
        attrs = {"dtype": attr_value_pb2.AttrValue(type=dtype.base_dtype.as_datatype_enum)}
        tensor = self._create("Placeholder", [], attrs)[0]
        tensor.set_shape(shape)
        return tensor

    def known(self, array: np.ndarray, dtype: str) -> Value:
        return self._apply(Node("", "Const", attrs={"dtype": DType(dtype), "value": array}), [])[0]

    def run(
        self,
        graph: Graph,
        arguments: Sequence[Value] = (),
        given: Mapping[Ref, Any] | None = None,
        strict: bool = False,
    ) -> list[Value]:
        """The graph's outputs. With `strict`, operands that do not fit their op are an error."""
        validate(graph)
        nodes = sort(graph).nodes
        bound = self._bind(graph, arguments) if arguments else {}
        counts = output_counts(graph)
        # The shape that each Merge of a TF1 loop is assumed to have, widened until it holds.
        assumed: dict[str, Any] = {}
        while True:
            values: dict[str, list[Value]] = {}
            for name, node in nodes.items():
                inputs = [values[ref.node][ref.port] for ref in node.inputs if ref.node in values]
                if name in bound:
                    results = [bound[name]]
                elif node.op in MERGES:
                    results = self._merge(node, nodes, values, assumed)
                else:
                    results = self.infer_node(node, inputs, counts[name], strict)
                values[name] = [
                    self._reshaped(value, given[Ref(name, port)])
                    if given and Ref(name, port) in given
                    else value
                    for port, value in enumerate(results)
                ]
            if not _widen_merges(nodes, values, assumed):
                break
        self._record(graph, values)
        return [values[ref.node][ref.port] for ref in graph.outputs]

    def _bind(self, graph: Graph, arguments: Sequence[Value]) -> dict[str, Value]:
        """The arguments of a function. Where the caller knows no shape, its own annotation serves."""
        annotations = self._library[graph.name].arg_attr if graph.name in self._library else {}
        bound = {}
        for index, (name, value) in enumerate(zip(graph.inputs, arguments, strict=False)):
            if shape_of(value).rank is None and (value is None or value.dtype.is_numpy_compatible):
                attrs = annotations[index].attr if index in annotations else {}
                shapes = attrs["_output_shapes"].list.shape if "_output_shapes" in attrs else []
                dtype = (graph.nodes[name].dtypes or (None,))[0]
                value = self.unknown(dtype, tf.TensorShape(shapes[0]) if shapes else None)
            bound[name] = value
        return bound

    def _record(self, graph: Graph, values: Mapping[str, list[Value]]) -> None:
        before = self.shapes.get(graph)
        self.shapes[graph] = {
            name: [shape_of(value) for value in results] for name, results in values.items()
        }
        for name, shapes in (before or {}).items():
            self.shapes[graph][name] = [
                _widest(pair) for pair in zip(shapes, self.shapes[graph][name], strict=True)
            ]

    def infer_node(self, node: Node, inputs: list[Value], count: int, strict: bool = False) -> list[Value]:
        """The node's results, of which there are `count`."""
        if node.op in _FORWARDS:
            return inputs
        if node.op == "_Arg" and node.attrs.get("_output_shapes"):
            return [self.unknown(node.attrs["T"], tensor_shape(node.attrs["_output_shapes"][0]))]
        if node.op in _FORKS:
            return inputs[:1] * count
        if node.op in CALLS:
            return self._call(node.attrs["f"], inputs)
        if node.op in SPELLINGS:
            graphs = subgraphs_of(replace(node, op=SPELLINGS[node.op]))
            if SPELLINGS[node.op] == "While":
                return self._loop(graphs[0], graphs[1], inputs)
            branches = [self._call(graph, inputs[1:]) for graph in graphs]
            return [self._either(options) for options in zip(*branches, strict=True)]
        if op_def(node.op) is not None and all(value is not None for value in inputs):
            try:
                return self._apply(node, inputs)
            except (ValueError, TypeError, NotImplementedError, tf.errors.OpError) as error:
                if strict and isinstance(error, ValueError):
                    reason = str(error).split(" for '{{node")[0]
                    shapes = ", ".join(str(value.shape) for value in inputs)
                    raise GraphError(
                        f"Node '{node.name}' ({node.op}) cannot take inputs of shapes {shapes}: {reason}. "
                        "Check the shapes of the graph's inputs."
                    ) from None
        return [self.unknown(dtype) for dtype in node.dtypes or [None] * count]

    def _apply(self, node: Node, inputs: list[Value]) -> list[Value]:
        if node.op == "Const" and node.attrs["value"].size > _MAX_CONSTANT:
            return [self.unknown(node.attrs["dtype"], node.attrs["value"].shape)]
        if node.op == "Placeholder":
            return [self.unknown(node.attrs["dtype"], tensor_shape(node.attrs["shape"]))]
        if node.op == "Variable":
            # Its shape function ignores the attribute, in which a scalar may stand for any shape.
            shape = node.attrs["shape"] if node.attrs["shape"].dims else Shape(None)
            node = replace(node, op="VariableV2", attrs={**node.attrs, "shape": shape})
        declared = (attr.name for attr in op_def(node.op).attr if attr.name in node.attrs)
        attrs = {name: encode_attr(node, node.attrs[name], lambda graph: graph.name) for name in declared}
        results = self._create(node.op, inputs, attrs)
        if node.op == "Const" or node.stateful or may_fold(node):
            return results
        # The refiner runs the stateless ops whose values it wants, and must not run this one.
        return [self._reshaped(value, value.shape) for value in results]

    def _create(self, op: str, inputs: list[Value], attrs: Mapping[str, Any]) -> list[Value]:
        self._count += 1
        return list(
            self._scratch._create_op_internal(op, inputs, name=f"n{self._count}", attrs=attrs).outputs
        )

    def _reshaped(self, value: Value, shape: Any) -> Value:
        """A tensor of the same dtype, and behind a handle the same contents, with this shape."""
        if value is None:
            return None
        result = self.unknown(value.dtype, shape)
        handle_data_util.copy_handle_data(value, result)
        return result

    def _either(self, options: Sequence[Value]) -> Value:
        first = options[0]
        if all(option is first for option in options):
            return first
        if any(option is None for option in options):
            return None
        shape = _widest(option.shape for option in options)
        if first.dtype not in (tf.resource, tf.variant):
            return self.unknown(first.dtype, shape)
        contents = [handle_data_util.get_resource_handle_data(option) for option in options]
        alike = all(item == contents[0] for item in contents)
        return self._reshaped(first, shape) if alike else self.unknown(first.dtype, shape)

    def _call(self, graph: Graph, arguments: list[Value]) -> list[Value]:
        return self.run(graph, arguments + [None] * (len(graph.inputs) - len(arguments)))

    def _loop(self, condition: Graph, body: Graph, inputs: list[Value]) -> list[Value]:
        count = len(body.outputs)
        carried = [
            value if ref.node == name else self._reshaped(value, shape_of(value))
            for value, ref, name in zip(inputs, body.outputs, body.inputs, strict=False)
        ]
        while True:
            results = self._call(body, carried + inputs[count:])
            shapes = [_widest(map(shape_of, pair)) for pair in zip(carried, results, strict=True)]
            if all(_same(shape, shape_of(value)) for shape, value in zip(shapes, carried, strict=True)):
                self._call(condition, carried + inputs[count:])
                return carried
            carried = [self._reshaped(value, shape) for value, shape in zip(carried, shapes, strict=True)]

    def _merge(
        self,
        node: Node,
        nodes: Mapping[str, Node],
        values: Mapping[str, list[Value]],
        assumed: dict[str, Any],
    ) -> list[Value]:
        forward = [ref for ref in node.inputs if nodes[ref.node].op not in NEXT_ITERATIONS]
        value = self._either([values[ref.node][ref.port] for ref in forward] or [None])
        if len(forward) < len(node.inputs):
            assumed[node.name] = _widest([shape_of(value), assumed.get(node.name, shape_of(value))])
            if value is None or not value.dtype._is_ref_dtype:
                value = self._reshaped(value, assumed[node.name])
        return [value, self.unknown(tf.int32, [])]


def output_counts(graph: Graph) -> dict[str, int]:
    """How many outputs each node has, or for an op that is not registered, is seen to have."""
    counts = {
        name: len(node.attrs.get("_output_shapes", [None]) if node.dtypes is None else node.dtypes)
        for name, node in graph.nodes.items()
    }
    for ref in (*graph.outputs, *(ref for node in graph.nodes.values() for ref in node.inputs)):
        counts[ref.node] = max(counts[ref.node], ref.port + 1)
    return counts


def _widen_merges(
    nodes: Mapping[str, Node], values: Mapping[str, list[Value]], assumed: dict[str, Any]
) -> bool:
    """Take in the shapes that came round the back edges, and say whether any was new."""
    changed = False
    for name, shape in assumed.items():
        assumed[name] = _widest(
            [shape, *(shape_of(values[ref.node][ref.port]) for ref in nodes[name].inputs)]
        )
        changed |= not _same(shape, assumed[name])
    return changed


def shape_of(value: Value) -> Any:
    return tf.TensorShape(None) if value is None else value.shape


def _widest(shapes: Iterable[Any]) -> Any:
    first, *others = shapes
    for other in others:
        first = first.most_specific_compatible_shape(other)
    return first


def _same(first: Any, second: Any) -> bool:
    return first.as_proto() == second.as_proto()
