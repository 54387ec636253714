"""Reads what a TF2 SavedModel records of its tf.functions, and makes signatures where it has none."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

from ...errors import LoadError
from ...graph.edit import Names
from ..proto.decode import parse_ref
from ..proto.encode import legal_name
from .checkpoint import Checkpoint
from .initial import CHECKPOINT_KEY
from .parts import part_names, saved_leaves, with_part_names
from .program import Signature

_OBJECT_GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"


def add_function_signatures(meta: Any, checkpoint: Checkpoint) -> dict[str, Signature]:
    """Add to the graph a call of each traced function. A function's later traces are `name[1]` and so on."""
    builder = _CallBuilder(meta, checkpoint)
    try:
        return {key: builder.signature(key, function) for key, function in _functions(meta.object_graph_def)}
    except (IndexError, KeyError, StopIteration):
        raise LoadError("The SavedModel's objects do not match its graph. Export it again.") from None


def signature_parts(meta: Any, signature: Signature) -> dict[str, str]:
    """Names for the parts of a signature's ragged and sparse inputs.

    A signature calls a wrapper that takes dense tensors. Only the function in that knows what they make up.
    """
    traces = meta.object_graph_def.concrete_functions
    if not traces:
        return {}
    library = {function.signature.name: function for function in meta.graph_def.library.function}
    keys = {parse_ref(tensor): key for key, tensor in signature.inputs.items()}
    results = {parse_ref(tensor).node for tensor in signature.outputs.values()}
    for call in (node for node in meta.graph_def.node if node.name in results and _callee(node) in library):
        wrapper = library[_callee(call)]
        arguments = zip(wrapper.signature.input_arg, map(parse_ref, call.input), strict=False)
        fed = {arg.name: keys[ref] for arg, ref in arguments if ref in keys}
        for node in wrapper.node_def:
            if (name := _callee(node)) in traces and name in library:
                return _argument_parts([fed[x] for x in node.input if x in fed], library[name], traces[name])
    return {}


def _callee(node: Any) -> str:
    return node.attr["f"].func.name if "f" in node.attr else ""


def _argument_parts(keys: list[str], function: Any, saved: Any) -> dict[str, str]:
    given = [_given_name(function, index) for index in range(len(keys))]
    return part_names(keys, saved_leaves(saved.canonicalized_input_signature), given)


def _given_name(function: Any, index: int) -> str:
    """The user's name for an argument. To look up what is missing would add it to the proto."""
    notes = function.arg_attr[index].attr if index in function.arg_attr else {}
    return notes["_user_specified_name"].s.decode() if "_user_specified_name" in notes else ""


def _functions(objects: Any) -> Iterator[tuple[str, str]]:
    for child in objects.nodes[0].children if objects.nodes else ():
        for index, name in enumerate(_traces(objects.nodes[child.node_id])):
            yield f"{child.local_name}[{index}]" if index else child.local_name, name


def _traces(saved: Any) -> list[str]:
    if saved.HasField("bare_concrete_function"):
        return [saved.bare_concrete_function.concrete_function_name]
    return list(saved.function.concrete_functions)


class _CallBuilder:
    def __init__(self, meta: Any, checkpoint: Checkpoint):
        self._meta = meta
        self._objects = meta.object_graph_def
        self._checkpoint = checkpoint
        self._library = {function.signature.name: function for function in meta.graph_def.library.function}
        self._names = Names(node.name for node in meta.graph_def.node)
        self._captures: dict[int, str] = {}
        self._stored: Any = None

    def signature(self, key: str, name: str) -> Signature:
        function, saved = self._library[name], self._objects.concrete_functions[name]
        inputs = {}
        for index in range(len(function.signature.input_arg) - len(saved.bound_inputs)):
            arg, notes = function.signature.input_arg[index], function.arg_attr[index].attr
            node = self._add(f"{key}_{arg.name}", "Placeholder")
            node.attr["dtype"].type = arg.type
            if notes["_output_shapes"].list.shape:
                node.attr["shape"].shape.CopyFrom(notes["_output_shapes"].list.shape[0])
            given = _given_name(function, index)
            inputs[given if given and given not in inputs else arg.name] = node.name
        call = self._call(key, name, list(inputs.values()))
        count = len(function.signature.output_arg)
        keys = sorted(saved.output_signature.dict_value.fields)
        keys = keys if len(keys) == count else [f"output_{index}" for index in range(count)]
        flat = Signature(inputs, {key: f"{call}:{port}" for port, key in enumerate(keys)})
        output_parts = part_names(keys, saved_leaves(saved.output_signature))
        return with_part_names(flat, _argument_parts([*inputs], function, saved), output_parts)

    def _call(self, wish: str, function: str, arguments: list[str]) -> str:
        captures = [self._capture(index) for index in self._objects.concrete_functions[function].bound_inputs]
        signature = self._library[function].signature
        node = self._add(wish, "StatefulPartitionedCall")
        node.input.extend([*arguments, *captures])
        node.attr["f"].func.name = function
        node.attr["Tin"].list.type.extend(arg.type for arg in signature.input_arg)
        node.attr["Tout"].list.type.extend(arg.type for arg in signature.output_arg)
        return node.name

    def _capture(self, index: int) -> str:
        if index not in self._captures:
            self._captures[index] = self._tensor_for(index)
        return self._captures[index]

    def _tensor_for(self, index: int) -> str:
        saved = self._objects.nodes[index]
        match saved.WhichOneof("kind"):
            case "constant":
                return saved.constant.operation
            case "asset":
                return self._meta.asset_file_def[saved.asset.asset_file_def_index].tensor_info.name
            case "variable":
                return self._variable(index, saved.variable)
        # A table. The init op fills the one that has the same shared name.
        create = next(child for child in saved.children if child.local_name == "_create_resource")
        return self._call("table", _traces(self._objects.nodes[create.node_id])[0], [])

    def _variable(self, index: int, saved: Any) -> str:
        if self._stored is None:
            self._stored = TrackableObjectGraph.FromString(self._checkpoint.read(_OBJECT_GRAPH_KEY).item())
        node = self._add(saved.name or "variable", "VarHandleOp")
        node.attr["dtype"].type = saved.dtype
        node.attr["shape"].shape.CopyFrom(saved.shape)
        node.attr["shared_name"].s = node.name.encode()
        node.attr[CHECKPOINT_KEY].s = tf.compat.as_bytes(
            self._stored.nodes[index].attributes[0].checkpoint_key
        )
        return node.name

    def _add(self, wish: str, op: str) -> Any:
        return self._meta.graph_def.node.add(name=self._names.fresh(legal_name(wish.strip("_") or op)), op=op)
