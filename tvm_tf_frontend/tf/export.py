"""`export_graph`: the prepared graph, as a GraphDef that TensorFlow runs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..graph.edit import Names, by_name, constant, dtype_of, known_dtypes, rename, typed, unique
from ..graph.ir import DType, Graph, Node, Ref
from .decode import parse_ref
from .encode import encode, legal_name, with_legal_names
from .load import load
from .resources import self_initialising, use_resources
from .shapes import infer_shapes


def export_graph(source: Any, *, ignore_unregistered_attrs: bool = False, **options: Any) -> Any:
    """The model as the converter sees it: pruned, inlined, and with If, Case and While for control flow.

    `source` and `options` are those of `from_tensorflow`. The result needs no initialiser: variables and
    tables fill themselves on the first run. Inputs and outputs go by the names that the model gives them,
    with `_` for any character that TensorFlow does not allow, and for the `:` of an input such as `x:1`.

    Every node has `_output_shapes`, unless `ignore_unregistered_attrs` asks for only the attributes
    that its OpDef declares.
    """
    model = load(source, **options)
    return export_prepared(model.graph, model.input_names, model.output_names, ignore_unregistered_attrs)


def export_prepared(
    graph: Graph, inputs: Sequence[str], outputs: Sequence[str], ignore_unregistered_attrs: bool = False
) -> Any:
    graph = with_interface(self_initialising(use_resources(graph)), inputs, outputs)
    graph_def = encode(graph, ignore_unregistered_attrs=ignore_unregistered_attrs)
    return graph_def if ignore_unregistered_attrs else infer_shapes(graph_def)


def with_interface(graph: Graph, inputs: Sequence[str], outputs: Sequence[str]) -> Graph:
    """Give the inputs and outputs these names, and make fetching any output run all the effects."""
    taken = Names()
    feeds = [taken.fresh(legal_name(name.removesuffix(":0"))) for name in inputs]
    fetches: dict[str, dict[int, int]] = {}
    for index, (name, port) in enumerate(map(parse_ref, outputs)):
        fetches.setdefault(legal_name(name), {})[port] = index
    for name in set(feeds).intersection(fetches):
        # A signature may use one key for an input and for an output, and a graph cannot.
        ports = fetches.pop(name)
        if [graph.outputs[index] for index in ports.values()] != [Ref(graph.inputs[feeds.index(name)])]:
            fetches[Names([*feeds, *fetches]).fresh(name)] = ports
    # Where a node already is the output of its name, it need not make way for a copy.
    fetches = {
        name: ports
        for name, ports in fetches.items()
        if graph.effects or any(graph.outputs[index] != Ref(name, port) for port, index in ports.items())
    }
    graph = with_legal_names(graph, reserved=[*feeds, *fetches])
    graph = rename(graph, dict(zip(graph.inputs, feeds, strict=True)))
    names = Names([*graph.nodes, *fetches])
    nodes = list(graph.nodes.values())
    for name, ports in fetches.items():
        nodes += _fetch(name, {port: graph.outputs[index] for port, index in ports.items()}, graph, names)
    return replace(graph, nodes=by_name(nodes))


def _fetch(name: str, ports: dict[int, Ref], graph: Graph, names: Names) -> list[Node]:
    """A node that has these tensors at these ports."""
    if list(ports) == [0]:
        return [typed(name, "Identity", dtype_of(graph.nodes, ports[0]), [ports[0]], graph.effects)]
    filler = constant(names.fresh(f"{name}/unused"), False, "bool")
    refs = [ports.get(port, Ref(filler.name)) for port in range(max(ports) + 1)]
    dtypes = known_dtypes(dtype_of(graph.nodes, ports[p]) if p in ports else "bool" for p in range(len(refs)))
    attrs = {"T": tuple(map(DType, dtypes or ()))}
    copy = Node(name, "IdentityN", tuple(refs), attrs, unique(graph.effects), dtypes)
    return [copy] if len(ports) == len(refs) else [filler, copy]
