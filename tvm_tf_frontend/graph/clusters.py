"""Replaces the nodes that run in TensorFlow by as few clusters as their dependencies allow."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from .batches import batch
from .edit import Names, by_name, dtype_of, known_dtypes, map_subgraphs, no_op, redirect, typed, unique
from .effects import STRUCTURED
from .functional import subgraphs_of
from .ir import Graph, Node, Ref
from .liveness import prune_deeply
from .order import dependencies, sort
from .placement import Placement, Policy, is_lasting_handle, passed

# The op of a node that calls the Cluster in its attribute `cluster`.
CALL = "_HostCall"
# The op that stands in, among compiled nodes, for a variable or table that the host holds.
HANDLE = "_HostHandle"

# A larger numeric constant is passed to a cluster, so that it is stored once however many use it.
_MAX_COPIED = 1024


@dataclass(frozen=True, eq=False)
class Cluster:
    # It has its own copy of each constant and each lasting handle that it reads.
    graph: Graph
    # Why each of its other nodes is there.
    reasons: Mapping[str, str]


def partition(graph: Graph, policy: Policy) -> Graph:
    placement = Placement(graph, policy)
    return prune_deeply(_Outliner(graph, placement, {}).outline()) if placement.reasons else graph


def _is_copied(constant: Node) -> bool:
    return constant.attrs["dtype"] == "string" or constant.attrs["value"].size <= _MAX_COPIED


class _Outliner:
    def __init__(self, graph: Graph, placement: Placement, sources: dict[Ref, Node]) -> None:
        self.graph, self.placement = graph, placement
        self.names = Names(graph.nodes)
        # The tensors that clusters copy rather than receive, each with the node to copy.
        self.sources = sources
        self.members: list[str] = []
        for node in graph.nodes.values():
            hosted = placement.on_host(graph, node.name)
            if (hosted and is_lasting_handle(node)) or (node.op == "Const" and _is_copied(node)):
                sources[Ref(node.name)] = node
            elif node.op == "Identity" and node.inputs[0] in sources:
                sources[Ref(node.name)] = sources[node.inputs[0]]
            elif hosted:
                self.members.append(node.name)

    def outline(self) -> Graph:
        before = self._order()
        batches = self._batches(before)
        calls = [self.names.fresh("tensorflow") for _ in batches]
        owners = {name: call for call, members in zip(calls, batches, strict=True) for name in members}
        results: dict[str, dict[Ref, int]] = {call: {} for call in calls}
        reads: list[tuple[str | None, Ref]] = [(None, ref) for ref in self.graph.outputs]
        reads += [(owners.get(node.name), ref) for node in self.graph.nodes.values() for ref in node.inputs]
        aliases = {}
        for reader, ref in reads:
            if ref.node in owners and (call := owners[ref.node]) != reader:
                aliases[ref] = Ref(call, results[call].setdefault(ref, len(results[call])))

        def outer(names: list[str], call: str | None) -> tuple[str, ...]:
            return unique(
                owners.get(name, name) for name in names if call is None or owners.get(name) != call
            )

        nodes, first = [], {members[0]: members for members in batches}
        for name, node in self.graph.nodes.items():
            if name in first:
                call = owners[name]
                waits = [source for member in first[name] for source in before[member][1]]
                node = replace(
                    self._call(call, first[name], tuple(results[call])), controls=outer(waits, call)
                )
            elif name in owners:
                continue
            else:
                node = replace(self._compiled(node), controls=outer(before[name][1], None))
            nodes.append(redirect(node, aliases))
        outputs = tuple(aliases.get(ref, ref) for ref in self.graph.outputs)
        effects = outer(list(self.graph.effects), None)
        return sort(replace(self.graph, nodes=by_name(nodes), outputs=outputs, effects=effects))

    def _order(self) -> dict[str, tuple[list[str], list[str]]]:
        """For each node, the nodes whose results it reads and those it only waits for.

        Stateful nodes keep their order on each side. The two sides share no state.
        """
        members = set(self.members)
        last: dict[bool, str] = {}
        before = {}
        for name, node in self.graph.nodes.items():
            waits = list(node.controls)
            if node.stateful and node.inputs:
                for side in {True} if name in members else set(self._sides(self.graph, node)):
                    waits += [last[side]] if side in last else []
                    last[side] = name
            before[name] = [ref.node for ref in node.inputs], waits
        return before

    def _sides(self, graph: Graph, node: Node) -> Iterator[bool]:
        """For each stateful node in this one, whether it runs on the host."""
        if node.op not in STRUCTURED or self.placement.on_host(graph, node.name):
            yield self.placement.on_host(graph, node.name)
            return
        for inner in subgraphs_of(node):
            yield from (
                side for other in inner.nodes.values() if other.stateful for side in self._sides(inner, other)
            )

    def _batches(self, before: Mapping[str, tuple[list[str], list[str]]]) -> list[list[str]]:
        tied = self.placement.tied(self.graph).intersection(self.members)
        leader = next((name for name in self.members if name in tied), "")
        sources: dict[str, list[str]] = {}
        for name, (read, waits) in before.items():
            own = leader if name in tied else name
            others = (leader if other in tied else other for other in (*read, *waits))
            sources.setdefault(own, []).extend(other for other in others if other != own)
        skeleton = sort(Graph(by_name(no_op(name, others) for name, others in sources.items())))
        ordered = {name: dependencies(node) for name, node in skeleton.nodes.items()}
        batches = batch(ordered, dict.fromkeys((name for name in self.members if name in ordered), True))
        number = {name: index for index, members in enumerate(batches) for name in members}
        grouped: list[list[str]] = [[] for _ in batches]
        for name in self.members:
            grouped[number[leader if name in tied else name]].append(name)
        return grouped

    def _call(self, name: str, members: list[str], results: tuple[Ref, ...]) -> Node:
        graph, inside = self.graph, set(members)
        aliases: dict[Ref, Ref] = {}
        arguments: dict[Ref, Node] = {}
        copies: dict[Node, Node] = {}
        names = Names(members)
        for ref in unique(ref for member in members for ref in graph.nodes[member].inputs):
            if ref in self.sources:
                source = self.sources[ref]
                if source not in copies:
                    attrs = {**source.attrs, "_source": source.name}
                    copies[source] = replace(source, name=names.fresh(source.name), attrs=attrs, controls=())
                aliases[ref] = Ref(copies[source].name)
            elif ref.node not in inside:
                arguments[ref] = typed(names.fresh(ref.node), "_Arg", dtype_of(graph.nodes, ref))
                aliases[ref] = Ref(arguments[ref].name)
        nodes = [*arguments.values(), *copies.values()]
        for member in members:
            node = redirect(graph.nodes[member], aliases)
            nodes.append(replace(node, controls=tuple(other for other in node.controls if other in inside)))
        read = {source for node in nodes for source in dependencies(node)}
        effects = tuple(member for member in members if member not in read)
        inner = Graph(by_name(nodes), tuple(node.name for node in arguments.values()), results, effects, name)
        cluster = Cluster(inner, {member: self.placement.reasons[graph, member] for member in members})
        dtypes = known_dtypes(dtype_of(graph.nodes, ref) for ref in results)
        return Node(name, CALL, tuple(arguments), {"cluster": cluster}, dtypes=dtypes, stateful=True)

    def _compiled(self, node: Node) -> Node:
        if is_lasting_handle(node) and Ref(node.name) in self.sources:
            return Node(node.name, HANDLE, dtypes=node.dtypes, stateful=True)
        if node.op not in STRUCTURED:
            return node
        return map_subgraphs(node, self._within(node))

    def _within(self, node: Node) -> Callable[[Graph], Graph]:
        def outline(inner: Graph) -> Graph:
            sources = {
                arg: self.sources[ref] for arg, ref in passed(node, inner).items() if ref in self.sources
            }
            return _Outliner(inner, self.placement, sources).outline()

        return outline
