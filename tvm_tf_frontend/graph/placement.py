"""Decides which nodes run in TensorFlow, the *host*, and which are compiled.

Some nodes have to go there for what they are. Others follow: everything that touches a resource or a
variant that the host holds.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from .edit import dtype_of
from .effects import STRUCTURED
from .functional import carried_count, operands_of, subgraphs_of
from .ir import Graph, Node, Ref
from .order import ancestors, dependencies

COPIES = frozenset({"Identity", "IdentityN"})
HANDLES = frozenset({"resource", "variant"})
_FREE = COPIES | {"Const", "NoOp", "_Arg", "Placeholder"}
# TensorFlow frees these when the run that made them ends, so they cannot pass between clusters.
_TRANSIENT = frozenset({"TensorArrayV3", "TensorArrayGradV3", "TensorArrayGradWithShape", "StackV2"})

# A node, by its graph and name, or a tensor, by its graph and Ref.
Place = tuple[Graph, str | Ref]


@dataclass(frozen=True)
class Policy:
    # The dtypes that compiled code can hold.
    dtypes: Collection[str]
    # Whether a node with constant inputs will be folded, and so needs no rule.
    folds: Callable[[Node], bool]
    # Why a node has to run on the host, or "" if it need not.
    reason: Callable[[Node], str]


def is_lasting_handle(node: Node) -> bool:
    """Whether the node names a resource that outlives a run: a variable or a table, say."""
    return node.dtypes == ("resource",) and not node.inputs and node.op not in _FREE | STRUCTURED


def fixed_tensors(graph: Graph, folds: Callable[[Node], bool], arguments: Collection[Ref] = ()) -> set[Ref]:
    """The graph's constants, given those among its arguments."""
    fixed = set(arguments)
    for node in graph.nodes.values():
        if (
            node.name not in graph.inputs
            and fixed.issuperset(node.inputs)
            and (node.op == "Const" or folds(node))
        ):
            fixed.update(Ref(node.name, port) for port in range(len(node.dtypes or ())))
    return fixed


def passed(node: Node, graph: Graph) -> dict[Ref, Ref]:
    """For each argument of a subgraph that never changes, the tensor outside."""
    pairs = list(zip(graph.inputs, operands_of(node), strict=True))
    return {Ref(name): ref for name, ref in pairs[carried_count(node) :]}


def _among(sources: dict[Ref, Ref], fixed: set[Ref]) -> list[Ref]:
    return [argument for argument, ref in sources.items() if ref in fixed]


def _makes_transient(node: Node) -> bool:
    if node.op not in STRUCTURED or HANDLES.isdisjoint(node.dtypes or ()):
        return node.op in _TRANSIENT
    return any(inner.op in _TRANSIENT for graph in node.subgraphs() for inner in graph.walk())


class Placement:
    """`reasons` has the nodes that run on the host, each with why."""

    def __init__(self, graph: Graph, policy: Policy) -> None:
        self.policy = policy
        self.reasons: dict[Place, str] = {}
        self._graphs: list[Graph] = []  # Innermost first.
        # What each node or tensor takes with it to the host.
        self._follows: dict[Place, list[Place]] = defaultdict(list)
        self._transient: dict[Graph, dict[str, None]] = {}
        pending = dict(self._survey(graph, ()))
        while pending:
            self._spread(pending)
            pending = {place: why for graph in self._graphs for place, why in self._caught(graph)}

    def on_host(self, graph: Graph, name: str) -> bool:
        return (graph, name) in self.reasons

    def tied(self, graph: Graph) -> set[str]:
        """The nodes that must share a cluster: users of transient resources, and all between them."""
        users = {name for name in self._transient[graph] if self.on_host(graph, name)}
        later = set(users)
        for node in graph.nodes.values() if users else ():
            if not later.isdisjoint(dependencies(node)):
                later.add(node.name)
        return later & ancestors(graph.nodes, users)

    def _survey(self, graph: Graph, constants: Collection[Ref]) -> Iterator[tuple[Place, str]]:
        """Note what follows what, and yield the nodes that go to the host for their own sake."""
        fixed = fixed_tensors(graph, self.policy.folds, constants)
        transient: set[Ref] = set()
        users = self._transient[graph] = {}
        for node in graph.nodes.values():
            # A branch may return a transient resource inside an Optional.
            if not transient.isdisjoint(node.inputs) or _makes_transient(node):
                users[node.name] = None
                handles = (port for port, dtype in enumerate(node.dtypes or ()) if dtype in HANDLES)
                transient.update(Ref(node.name, port) for port in handles)
            self._link(graph, node, takes_handles=node.op not in STRUCTURED or node.name in users)
            if node.op in STRUCTURED:
                for inner in subgraphs_of(node):
                    self._link_subgraph(graph, node, inner)
                    yield from self._survey(inner, _among(passed(node, inner), fixed))
            if why := self._own_reason(graph, node, fixed):
                yield (graph, node.name), why
        self._graphs.append(graph)

    def _own_reason(self, graph: Graph, node: Node, fixed: set[Ref]) -> str:
        return "" if node.name in graph.inputs or Ref(node.name) in fixed else self.policy.reason(node)

    def _link(self, graph: Graph, node: Node, takes_handles: bool) -> None:
        place = (graph, node.name)
        for ref in node.inputs:
            dtype = dtype_of(graph.nodes, ref)
            if dtype is not None and dtype not in self.policy.dtypes:
                self._follows[place].append((graph, ref))
            if dtype in HANDLES and takes_handles:
                self._follows[graph, ref].append(place)
        for port, dtype in enumerate(node.dtypes or ()):
            tensor = (graph, Ref(node.name, port))
            if dtype in HANDLES:
                self._follows[place].append(tensor)
            if node.op in COPIES:
                self._follows[tensor].append((graph, node.inputs[port]))
            elif node.op not in _FREE and (node.op not in STRUCTURED or (takes_handles and dtype in HANDLES)):
                self._follows[tensor].append(place)

    def _link_subgraph(self, graph: Graph, node: Node, inner: Graph) -> None:
        def link(reader: tuple[Graph, Ref], source: tuple[Graph, Ref]) -> None:
            self._follows[reader].append(source)
            if dtype_of(source[0].nodes, source[1]) in HANDLES:
                self._follows[source].append(reader)

        for index, (name, ref) in enumerate(zip(inner.inputs, operands_of(node), strict=True)):
            link((inner, Ref(name)), (graph, ref))
            if index < carried_count(node):
                link((inner, Ref(name)), (graph, Ref(node.name, index)))
                link((graph, Ref(node.name, index)), (graph, ref))
        if inner is not node.attrs.get("cond"):
            for port, ref in enumerate(inner.outputs):
                link((graph, Ref(node.name, port)), (inner, ref))

    def _spread(self, pending: dict[Place, str]) -> None:
        self.reasons |= pending
        places = list(pending)
        while places:
            for other in self._follows.get(places.pop(), ()):
                if other not in self.reasons:
                    self.reasons[other] = "it shares a value that only TensorFlow can hold"
                    places.append(other)

    def _caught(self, graph: Graph) -> Iterator[tuple[Place, str]]:
        """Nodes that would otherwise split a cluster for nothing, or one that must stay whole."""
        hosted = {name for name in graph.nodes if self.on_host(graph, name)}
        tied = self.tied(graph)
        for node in graph.nodes.values():
            if node.name not in hosted and (node.name in tied or self._only_links(node, hosted)):
                hosted.add(node.name)
                yield (graph, node.name), "it lies among nodes that run in TensorFlow"

    def _only_links(self, node: Node, hosted: set[str]) -> bool:
        if node.op in STRUCTURED:
            inner = [(graph, n) for graph in subgraphs_of(node) for n in graph.nodes.values()]
            working = [self.on_host(graph, n.name) for graph, n in inner if n.op not in _FREE]
            return bool(working) and all(working)
        sources = [ref.node for ref in node.inputs] or node.controls
        return node.op in COPIES | {"NoOp"} and bool(sources) and hosted.issuperset(sources)
