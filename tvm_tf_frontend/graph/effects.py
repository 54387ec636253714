"""Which nodes must run though nothing reads their results."""

from dataclasses import replace

from .edit import by_name, unique
from .ir import Graph, Node
from .order import dependencies
from .tables import MUTABLE_TABLES, STATIC_TABLES

# Stateful, but running one changes nothing that another node could see.
_OBSERVERS = frozenset(
    {"VarHandleOp", "ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"}
    | {"Variable", "VariableV2", "VarIsInitializedOp", "IsVariableInitialized"}
    | {"LookupTableFind", "LookupTableSize", "LookupTableExport", *STATIC_TABLES}
    | {"LookupTableFindV2", "LookupTableSizeV2", "LookupTableExportV2", *MUTABLE_TABLES}
)
_RANDOM = frozenset(
    {"RandomUniform", "RandomUniformInt", "RandomStandardNormal", "TruncatedNormal", "RandomShuffle"}
    | {"ParameterizedTruncatedNormal", "RandomGamma", "RandomPoisson", "RandomPoissonV2", "Multinomial"}
)
# These compute nothing, so they cannot fail either.
_PLUMBING = frozenset(
    {"_Arg", "Placeholder", "Const", "Identity", "RefIdentity", "IdentityN", "NoOp", "ControlTrigger"}
)
_ROUTING = frozenset({"RefEnter", "RefExit", "RefMerge", "RefSwitch", "RefNextIteration"})
_HARMLESS = _OBSERVERS | _RANDOM | _PLUMBING | _ROUTING

STRUCTURED = frozenset({"If", "Case", "While"})


def has_effect(node: Node) -> bool:
    if node.op in STRUCTURED:
        return any(graph.effects or any(map(has_effect, graph.nodes.values())) for graph in node.subgraphs())
    return node.stateful and node.op not in _HARMLESS


def is_repeatable(node: Node) -> bool:
    """Whether running the node twice in a row gives the same result, and does no harm."""
    if node.op in STRUCTURED:
        return all(is_repeatable(inner) for graph in node.subgraphs() for inner in graph.nodes.values())
    return not node.stateful or node.op in _OBSERVERS or node.op in _PLUMBING


def pin_effects(graph: Graph) -> Graph:
    """List every node that has an effect, so that no later pruning loses it."""
    found = (node.name for node in graph.nodes.values() if has_effect(node))
    return replace(graph, effects=unique([*graph.effects, *found]))


def drop_idle(graph: Graph) -> Graph:
    """Drop the control edges and effects that make nothing happen, such as those on a TF1 pivot."""
    idle: set[str] = set()
    nodes = []
    for node in graph.nodes.values():
        if node.op in _PLUMBING and idle.issuperset(dependencies(node)):
            idle.add(node.name)
        if not idle.isdisjoint(node.controls):
            node = replace(node, controls=tuple(name for name in node.controls if name not in idle))
        nodes.append(node)
    return replace(graph, nodes=by_name(nodes), effects=_essential_effects(graph))


def _essential_effects(graph: Graph) -> tuple[str, ...]:
    wanted = set(graph.effects)
    essential = []
    for node in reversed(list(graph.nodes.values())):
        if node.name not in wanted:
            continue
        if node.op in _PLUMBING:
            wanted.update(dependencies(node))
        elif node.op in _HARMLESS or (node.op in STRUCTURED and not has_effect(node)):
            wanted.update(node.controls)
        else:
            essential.append(node.name)
    return tuple(reversed(essential))
