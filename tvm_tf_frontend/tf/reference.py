"""Runs a model in TensorFlow itself, for its answers and its speed to be compared with ours.

Unlike loading, this runs whatever the model holds, its restore and init ops too.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from ..errors import RunError, UnsupportedError
from ..graph.edit import by_name, constant
from ..graph.functional import origin
from ..graph.ir import Graph, Node
from ..graph.order import prune
from . import oracle
from .export import export_prepared
from .load import Source
from .load.boundary import Boundary
from .load.checkpoint import Checkpoint
from .load.initial import CHECKPOINT_KEY, table_initialisers, variable_initialisers
from .load.program import Program
from .proto.decode import PLACEHOLDERS, Nodes, parse_ref
from .values import as_array, as_tensor, error_text

Runner = Callable[[Sequence[np.ndarray]], list[np.ndarray]]


class _NotImportable(RunError):
    pass


def reference(program: Program, source: Source, *, optimised: bool = False) -> Runner:
    """The model as it was read. A part that TensorFlow cannot address there is run as we prepared it.

    optimised: with TensorFlow's defaults, to be timed, rather than as the oracle.
    """
    boundary = source.boundary
    if boundary is not None and program.function is None:
        # TensorFlow refuses a whole graph for one name or unused op that it does not like.
        with contextlib.suppress(_NotImportable):
            return _original_graph(program, boundary, optimised)
    is_whole = boundary is not None and _is_whole_function(program, boundary)
    if is_whole and (optimised or not oracle.needs_adapting(program.graph_def)):
        return _function(program.function, optimised)
    return prepared_reference(source.graph, optimised=optimised)


def prepared_reference(graph: Graph, *, optimised: bool = False) -> Runner:
    graph_def, feeds, fetches = _exported(graph)
    with _reported():
        return _runner(_session(graph_def, optimised), feeds, fetches)


def to_onnx(source: Source) -> bytes:
    """The model through tf2onnx, which wants a frozen graph. Its inputs are `input_0` and so on."""
    import tf2onnx

    if source.graph.effects:
        raise UnsupportedError("An ONNX model has no state or assertions, and this model has.")
    graph_def, feeds, fetches = _exported(_frozen(source.graph))
    try:
        model, _ = tf2onnx.convert.from_graph_def(
            graph_def, input_names=feeds, output_names=fetches, opset=17
        )
        return model.SerializeToString()
    except Exception as error:
        raise UnsupportedError(f"tf2onnx cannot convert the model: {error_text(error)}") from error


def _frozen(graph: Graph) -> Graph:
    """The graph with constants for its variables, which nothing writes."""
    values = {name: node.attrs["_value"] for name, node in graph.nodes.items() if "_value" in node.attrs}

    def freeze(node: Node) -> Node:
        if node.op in ("Variable", "VariableV2") and node.name in values:
            return constant(node.name, values[node.name], node.attrs["dtype"])
        handle = origin(graph.nodes, node.inputs[0]).node if node.inputs else None
        if node.op == "ReadVariableOp" and handle in values:
            return constant(node.name, values[handle], node.attrs["dtype"])
        return node

    return prune(replace(graph, nodes=by_name(map(freeze, graph.nodes.values()))))


def _exported(graph: Graph) -> tuple[Any, list[str], list[str]]:
    feeds = [f"input_{index}:0" for index in range(len(graph.inputs))]
    fetches = [f"output_{index}:0" for index in range(len(graph.outputs))]
    return export_prepared(graph, feeds, fetches, ignore_unregistered_attrs=True), feeds, fetches


def _is_whole_function(program: Program, boundary: Boundary) -> bool:
    if program.function is None:
        return False
    (signature,) = program.signatures.values()
    same_inputs = [item.tensor for item in boundary.inputs] == [*map(parse_ref, signature.inputs.values())]
    return same_inputs and boundary.outputs == tuple(map(parse_ref, signature.outputs.values()))


def _function(function: Any, optimised: bool) -> Runner:
    def run(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        with _reported(), contextlib.nullcontext() if optimised else oracle.calling():
            tensors = [
                as_tensor(x, like.dtype.name) for x, like in zip(arrays, function.inputs, strict=False)
            ]
            results = function._call_flat(tensors, function.captured_inputs)
        flat = tf.nest.flatten(results, expand_composites=True)
        return [as_array(result) for result in flat if result is not None]

    return run


def _original_graph(program: Program, boundary: Boundary, optimised: bool) -> Runner:
    graph_def = tf.compat.v1.GraphDef()
    graph_def.CopyFrom(program.graph_def)
    reshaped = {item.tensor.node for item in boundary.inputs if item.given}
    for proto in graph_def.node:
        proto.ClearField("device")
        if reshaped:
            proto.attr.pop("_output_shapes", None)
        if proto.name in reshaped and proto.op in PLACEHOLDERS | {"PlaceholderWithDefault"}:
            proto.attr["shape"].shape.CopyFrom(tf.TensorShape(None).as_proto())
    assets = {f"{name}:0": node.attrs["value"] for name, node in program.replacements.items()}
    with _reported():
        session = _session(graph_def, optimised)
        _initialise(session, program, assets)
        feeds = [f"{item.tensor.node}:{item.tensor.port}" for item in boundary.inputs]
        run = _runner(session, [*feeds, *assets], [f"{ref.node}:{ref.port}" for ref in boundary.outputs])
    return lambda arrays: run([*arrays, *assets.values()])


def _initialise(session: Any, program: Program, assets: dict[str, np.ndarray]) -> None:
    nodes = Nodes(program.graph_def)
    if program.init_ops is None:
        for name in (*variable_initialisers(nodes.protos), *table_initialisers(nodes)):
            # One that fails leaves its variable empty, which TensorFlow reports if that matters.
            with contextlib.suppress(tf.errors.OpError):
                session.run(name)
    if program.checkpoint is not None:
        _restore(session, program, nodes, program.checkpoint, assets)
    for name in program.init_ops or ():
        session.run(parse_ref(name).node, assets)


def _restore(
    session: Any, program: Program, nodes: Nodes, prefix: str, assets: dict[str, np.ndarray]
) -> None:
    variables = [proto for proto in nodes.protos.values() if proto.op.startswith(("VarHandle", "Variable"))]
    checkpoint = Checkpoint(prefix)
    if program.saver is not None and variables:
        feeds = {program.saver.filename_tensor_name: checkpoint.literal_prefix, **assets}
        session.run(program.saver.restore_op_name, feeds)
    for proto in variables:
        key = proto.attr[CHECKPOINT_KEY].s.decode() if CHECKPOINT_KEY in proto.attr else None
        if key or (program.saver is None and proto.name in checkpoint):
            with session.graph.as_default():
                target = session.graph.get_tensor_by_name(f"{proto.name}:0")
                value = checkpoint.read(key or proto.name)
                if proto.op == "VarHandleOp":
                    session.run(tf.raw_ops.AssignVariableOp(resource=target, value=value))
                else:
                    session.run(tf.raw_ops.Assign(ref=target, value=value).op)


def _session(graph_def: Any, optimised: bool) -> Any:
    if not optimised:
        oracle.adapt(graph_def)
    try:
        with tf.Graph().as_default() as graph:
            tf.import_graph_def(graph_def, name="")
    except (tf.errors.OpError, ValueError) as error:
        raise _NotImportable(f"TensorFlow cannot import the model: {error_text(error)}") from error
    config = tf.compat.v1.ConfigProto(allow_soft_placement=True) if optimised else oracle.config()
    return tf.compat.v1.Session(graph=graph, config=config)


def _runner(session: Any, feeds: list[str], fetches: list[str]) -> Runner:
    def run(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        with _reported():
            results = session.run(fetches, dict(zip(feeds, arrays, strict=True)))
        return [as_array(result) for result in results]

    return run


@contextlib.contextmanager
def _reported() -> Iterator[None]:
    try:
        yield
    except (tf.errors.OpError, ValueError, TypeError, KeyError) as error:
        raise RunError(f"TensorFlow cannot run the model: {error_text(error)}") from error
