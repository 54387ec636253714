"""Brings a graph as TensorFlow wrote it into the prepared form that `ir` describes."""

from dataclasses import replace

from .branches import lift_branches
from .edit import by_name, map_subgraphs
from .effects import drop_idle, pin_effects
from .frames import lift_loops
from .functional import SPELLINGS, bypass_unchanged, from_tf2, label_arguments
from .gradients import keep_summed_axes
from .inline import CALLS, inline_calls
from .ir import Graph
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
    graph = label_arguments(prune_deeply(settle_refs(_flatten(graph, {}))))
    check_limits(graph)
    return graph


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
