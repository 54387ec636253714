"""`export_graph`: the prepared graph, as a GraphDef that TensorFlow runs."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from ..graph.edit import Names, by_name, constant, dtype_of, known_dtypes, redirect, rename, typed
from ..graph.ir import DType, Graph, Node, Ref
from ..graph.order import sort
from .load import load
from .proto.decode import parse_ref
from .proto.encode import encode, legal_name
from .proto.shapes import infer_shapes
from .resources import self_initialising, use_resources

Ports = dict[int, Ref]


def export_graph(source: Any, *, ignore_unregistered_attrs: bool = False, **options: Any) -> Any:
    """The model as the converter sees it: pruned, inlined, and with If, Case and While for control flow.

    `source` and `options` are those of `from_tensorflow`. The result needs no initialiser: variables and
    tables fill themselves on the first run. Inputs and outputs go by the names that the model gives them,
    with `_` for any character that TensorFlow does not allow. The parts of a ragged or sparse tensor have
    TensorFlow's own names.

    Every node has `_output_shapes`, unless `ignore_unregistered_attrs` asks for only the attributes
    that its OpDef declares.
    """
    model = load(source, **options)
    return export_prepared(model.graph, *model.flat_names(), ignore_unregistered_attrs)


def export_prepared(
    graph: Graph, inputs: Sequence[str], outputs: Sequence[str], ignore_unregistered_attrs: bool = False
) -> Any:
    graph = _with_interface(self_initialising(use_resources(graph)), inputs, outputs)
    graph_def = encode(graph, ignore_unregistered_attrs=ignore_unregistered_attrs)
    return graph_def if ignore_unregistered_attrs else infer_shapes(graph_def)


def _with_interface(graph: Graph, inputs: Sequence[str], outputs: Sequence[str]) -> Graph:
    """Give the inputs and outputs these names, and make fetching any output run all the effects."""
    feeds, fetches = _by_node(inputs, map(Ref, graph.inputs)), _by_node(outputs, graph.outputs)
    for name in feeds.keys() & fetches.keys():
        ports = fetches.pop(name)
        if any(feeds[name].get(port, ref) != ref for port, ref in ports.items()):
            # A signature may use one key for an input and for an output, and a graph cannot.
            fetches[Names([*feeds, *fetches]).fresh(name)] = ports
        elif ports.keys() - feeds[name].keys():
            fetches[name] = ports | feeds.pop(name)
    names = Names([*graph.nodes, *feeds, *fetches])
    moved = {name: names.fresh(legal_name(name)) for name in graph.nodes if name != legal_name(name)}
    moved |= {name: names.fresh(name) for name in graph.nodes if name in feeds or name in fetches}
    for name, ports in (*feeds.items(), *fetches.items()):
        # Where a node already is the tensor of its name, or can be called so, it needs no copy.
        if name in feeds and list(ports) == [0]:
            moved[feeds.pop(name)[0].node] = name
        elif not graph.effects and all(ref == Ref(name, port) for port, ref in ports.items()):
            del moved[name]
            fetches.pop(name, None)
    graph = rename(graph, moved)

    def copies(wanted: dict[str, Ports], controls: Sequence[str]) -> list[Node]:
        renamed = {
            name: {port: Ref(moved.get(ref.node, ref.node), ref.port) for port, ref in ports.items()}
            for name, ports in wanted.items()
        }
        return [
            node for name, ports in renamed.items() for node in _copy(name, ports, controls, graph, names)
        ]

    # An input such as `x:1` is fed at a copy of its placeholder, which all its readers then go through.
    gates = copies(feeds, ())
    aliases = {ref: Ref(gate.name, port) for gate in gates for port, ref in enumerate(gate.inputs)}
    nodes = [redirect(node, aliases) for node in (*graph.nodes.values(), *copies(fetches, graph.effects))]
    return sort(replace(graph, nodes=by_name([*gates, *nodes])))


def _by_node(names: Sequence[str], refs: Iterable[Ref]) -> dict[str, Ports]:
    """For each node that these names call for, what it has at which port."""
    nodes: dict[str, Ports] = {}
    spellings: dict[str, str] = {}
    taken = Names()
    for (name, port), ref in zip(map(parse_ref, names), refs, strict=True):
        if name not in spellings:
            spellings[name] = taken.fresh(legal_name(name))
        nodes.setdefault(spellings[name], {})[port] = ref
    return nodes


def _copy(name: str, ports: Ports, controls: Sequence[str], graph: Graph, names: Names) -> list[Node]:
    """A node that has these tensors at these ports."""
    if list(ports) == [0]:
        return [typed(name, "Identity", dtype_of(graph.nodes, ports[0]), [ports[0]], controls)]
    filler = constant(names.fresh(f"{name}/unused"), False, "bool")
    refs = tuple(ports.get(port, Ref(filler.name)) for port in range(max(ports) + 1))
    dtypes = known_dtypes("bool" if ref.node == filler.name else dtype_of(graph.nodes, ref) for ref in refs)
    copy = Node(name, "IdentityN", refs, {"T": tuple(map(DType, dtypes or ()))}, tuple(controls), dtypes)
    return [copy] if len(ports) == len(refs) else [filler, copy]
