"""Which nodes must run though nothing reads their results."""

from dataclasses import replace

from .edit import by_name, unique
from .ir import Graph, Node
from .order import dependencies

# Stateful, but running one changes nothing that another node could see.
_OBSERVERS = frozenset(
    """
    VarHandleOp Variable VariableV2 ReadVariableOp ResourceGather ResourceGatherNd VariableShape
    VarIsInitializedOp IsVariableInitialized HashTable HashTableV2 MutableHashTable MutableHashTableV2
    LookupTableFind LookupTableFindV2 LookupTableSize LookupTableSizeV2 LookupTableExport LookupTableExportV2
    """.split()
)
_RANDOM = frozenset(
    """
    RandomUniform RandomUniformInt RandomStandardNormal TruncatedNormal ParameterizedTruncatedNormal
    RandomGamma RandomPoisson RandomPoissonV2 RandomShuffle Multinomial
    """.split()
)
# These compute nothing, so they cannot fail either.
_PLUMBING = frozenset(
    {"_Arg", "Placeholder", "Const", "Identity", "RefIdentity", "IdentityN", "NoOp", "ControlTrigger"}
)
STRUCTURED = frozenset({"If", "Case", "While"})


def has_effect(node: Node) -> bool:
    if not node.stateful or node.op in _OBSERVERS or node.op in _RANDOM or node.op in _PLUMBING:
        return False
    return node.op not in STRUCTURED or any(graph.effects for graph in node.subgraphs())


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
        if node.op in _PLUMBING or node.op in ("ReadVariableOp", "VarHandleOp"):
            wanted.update(dependencies(node))
        elif node.op in STRUCTURED and not any(inner.effects for inner in node.subgraphs()):
            wanted.update(node.controls)
        else:
            essential.append(node.name)
    return tuple(reversed(essential))
