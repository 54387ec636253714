"""Brings a graph as TensorFlow wrote it into the prepared form that `ir` describes."""

from dataclasses import replace

from .branches import lift_branches
from .edit import by_name, map_subgraphs
from .effects import drop_idle, pin_effects
from .frames import lift_loops
from .frozen import mend_frozen_writes
from .functional import SPELLINGS, bypass_unchanged, from_tf2, label_arguments, respelt, with_distinct_loops
from .gradients import keep_summed_axes
from .inline import CALLS, inline_calls
from .ir import Graph, Node
from .limits import check_limits
from .liveness import prune_deeply
from .order import prune, sort, validate
from .refs import settle_refs


def prepare(graph: Graph) -> Graph:
    """Prune, validate and order the graph, inline its calls, and make its control flow functional.

    All of `graph.inputs` are kept, and the outputs keep their order though not their names.
    """
    graph = prune(graph)
    check_limits(graph)
    graph = prune_deeply(settle_refs(mend_frozen_writes(_flatten(_prune_lowered(graph), {}))))
    graph = label_arguments(with_distinct_loops(graph, set()))
    check_limits(graph)
    return graph


def _is_lowered(node: Node) -> bool:
    return node.op in SPELLINGS and bool(node.attrs.get("_lower_using_switch_merge"))


def _prune_lowered(graph: Graph) -> Graph:
    """Prune as a Session does, which first lowers most TF2 control flow to Switch and Merge.

    So a write or an Assert in there runs only if it is a control output, or leads to a result that is read.
    """

    def opened(graph: Graph) -> Graph:
        validate(graph)
        nodes = (map_subgraphs(respelt(n), opened) if _is_lowered(n) else n for n in graph.nodes.values())
        return replace(graph, nodes=by_name(nodes))

    return prune_deeply(opened(graph), _is_lowered) if any(map(_is_lowered, graph.nodes.values())) else graph


def _flatten(graph: Graph, done: dict[Graph, Graph]) -> Graph:
    """Prepare the functions that the graph uses, each once, and then the graph."""

    def function(body: Graph) -> Graph:
        if body not in done:
            done[body] = _flatten(body, done)
        return done[body]

    # TensorFlow runs all the stateful nodes of a function, and of a model all that it did not prune.
    graph = prune(pin_effects(graph))
    validate(graph)
    nodes = []
    for node in sort(graph).nodes.values():
        if node.op in CALLS or node.op in SPELLINGS:
            node = map_subgraphs(node, function)
        nodes.append(from_tf2(node) if node.op in SPELLINGS else node)
    return _finish(lift_loops(replace(graph, nodes=by_name(nodes)), _finish))


def _finish(graph: Graph) -> Graph:
    """Prepare a graph that has no TF1 loops left."""
    return _tidy(lift_branches(graph, _tidy))


def _tidy(graph: Graph) -> Graph:
    """Prepare a graph that has no TF1 control flow left."""
    return keep_summed_axes(prune(drop_idle(pin_effects(bypass_unchanged(inline_calls(graph))))))
