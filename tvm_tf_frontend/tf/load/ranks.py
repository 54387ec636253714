"""Infers the rank of an input that declares none, from the nodes that use it.

Each rank is tried against TensorFlow's shape functions, and those that a node refuses are dropped. Idioms,
such as that a predicate is a scalar, choose among the rest. The rank becomes part of the model's interface,
so a wrong guess refuses a feed and never changes an answer.
"""

import heapq
from collections import ChainMap, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.framework import tensor_util

from ...errors import GraphError
from ...graph import dropout
from ...graph.edit import by_name
from ...graph.functional import origin
from ...graph.ir import Graph, Node, Ref, Shape
from ..proto.shapes import Inference, Value, checks_ranks, output_counts, shape_of

_RANKS = range(9)
_BATCHED_PRODUCTS = frozenset({"BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"})

Values = Mapping[str, list[Value]]
# A node, and which of its tensors an idiom speaks of.
Idiom = tuple[Node, Hashable]


class InferredRank(NamedTuple):
    rank: int
    # What decided it, as in "node 'conv' (Conv2D)".
    cause: str


def infer_ranks(graph: Graph, default_ranks: Mapping[str, int]) -> dict[str, InferredRank]:
    """The inputs of a prepared graph whose uses allow one rank. `default_ranks` are their defaults'."""
    unknown = unknown_ranks(graph)
    if not unknown:
        return {}
    search = _Search(graph)
    inferred: dict[str, InferredRank] = {}
    # One input's rank may be what decides another's.
    while True:
        count = len(inferred)
        for name in (name for name in unknown if name not in inferred):
            options = search.options([name], default_ranks.get(name))
            if len(options.ranks) == 1:
                inferred[name] = InferredRank(options.ranks[0], options.cause)
                search.settle(name, options.ranks[0])
        if len(inferred) in (count, len(unknown)):
            return inferred


def example_ranks(graph: Graph) -> dict[str, int]:
    """A likely rank for each input that has none, such that the graph accepts them all together."""
    unknown = unknown_ranks(graph)
    search = _Search(graph, keeps_unknown_dims=True)
    shared = search.options(unknown).ranks if len(unknown) > 1 else []
    has_data = any(graph.nodes[name].attrs["shape"].dims for name in graph.inputs)
    examples = {}
    for name in unknown:
        ranks = search.options([name]).ranks
        if len(shared) == 1 and shared[0] in ranks:
            rank = shared[0]
        elif has_data and 0 in ranks:  # Beside the data, it is most often a rate or a threshold.
            rank = 0
        else:
            rank = ranks[-1] if _RANKS[-1] not in ranks else next(filter(None, ranks))
        search.settle(name, rank)
        examples[name], has_data = rank, has_data or rank > 0
    return examples


def unknown_ranks(graph: Graph) -> list[str]:
    return [name for name in graph.inputs if graph.nodes[name].attrs["shape"].dims is None]


def with_ranks(graph: Graph, inferred: Mapping[str, InferredRank]) -> Graph:
    inputs = (
        replace(graph.nodes[name], attrs={**graph.nodes[name].attrs, "shape": Shape((None,) * rank)})
        for name, (rank, _) in inferred.items()
    )
    return replace(graph, nodes={**graph.nodes, **by_name(inputs)}) if inferred else graph


@dataclass
class _Options:
    """The ranks that are left, and what last narrowed them."""

    ranks: list[int]
    cause: str = ""

    def drop(self, ranks: Collection[int], cause: str) -> None:
        """An objection to all of them says nothing about the rank."""
        kept = [rank for rank in self.ranks if rank not in ranks]
        if 0 < len(kept) < len(self.ranks):
            self.ranks, self.cause = kept, cause


@dataclass
class _Outcome:
    """What one node gives. The nodes that refuse their operands may lie inside it."""

    results: list[Value] = field(default_factory=list)
    refusing: dict[Node, None] = field(default_factory=dict)
    broken: list[Idiom] = field(default_factory=list)


class _Search:
    """Infers the graph once. After that, only what a change to an input reaches is inferred again."""

    def __init__(self, graph: Graph, *, keeps_unknown_dims: bool = False) -> None:
        self._graph, self._order = graph, list(graph.nodes.values())
        self._judge, self._counts = _Judge(graph, keeps_unknown_dims), output_counts(graph)
        self._readers: dict[str, set[int]] = defaultdict(set)
        self._values: dict[str, list[Value]] = {}
        for position, node in enumerate(self._order):
            self._values[node.name] = self._outcome(node, self._values).results
            for ref in node.inputs:
                self._readers[ref.node].add(position)

    def options(self, inputs: Sequence[str], default_rank: int | None = None) -> _Options:
        """The ranks that suit these inputs, if they all have the same."""
        options = _Options(list(_RANKS))
        trials = {rank: ChainMap({x: self._input(x, rank) for x in inputs}, self._values) for rank in _RANKS}
        breaking: dict[Idiom, set[int]] = defaultdict(set)

        def visit(node: Node) -> bool:
            if len(options.ranks) == 1:
                return False
            outcomes = {rank: self._outcome(node, trials[rank]) for rank in options.ranks}
            fewest = min((outcome.refusing for outcome in outcomes.values()), key=len)
            for rank, outcome in outcomes.items():
                trials[rank][node.name] = outcome.results
                for idiom in outcome.broken:
                    breaking[idiom].add(rank)
                if len(outcome.refusing) > len(fewest):
                    options.drop([rank], _describe(next(x for x in outcome.refusing if x not in fewest)))
            return _may_differ([outcomes[rank].results for rank in options.ranks])

        self._propagate(inputs, visit)
        if default_rank is not None:
            options.drop({*_RANKS} - {default_rank}, "its default value")
        for (node, _), ranks in breaking.items():
            options.drop(ranks, _describe(node))
        return options

    def settle(self, name: str, rank: int) -> None:
        def visit(node: Node) -> bool:
            before = self._values[node.name]
            self._values[node.name] = self._outcome(node, self._values).results
            return _may_differ([before, self._values[node.name]])

        self._values[name] = self._input(name, rank)
        self._propagate([name], visit)

    def _input(self, name: str, rank: int) -> list[Value]:
        return [self._judge.unknown(self._graph.nodes[name].attrs["dtype"], [None] * rank)]

    def _outcome(self, node: Node, values: Values) -> _Outcome:
        operands = [values[ref.node][ref.port] for ref in node.inputs]
        return self._judge.outcome(node, operands, self._counts[node.name])

    def _propagate(self, sources: Iterable[str], visit: Callable[[Node], bool]) -> None:
        """Visit in order the readers of the sources, and those of each node for which `visit` is true."""
        seen = {position for name in sources for position in self._readers[name]}
        pending = sorted(seen)
        while pending:
            node = self._order[heapq.heappop(pending)]
            for position in self._readers[node.name] - seen if visit(node) else ():
                seen.add(position)
                heapq.heappush(pending, position)


class _Judge(Inference):
    """Shape inference that notes, at any depth, which nodes refuse their operands and which idioms break.

    With `keeps_unknown_dims`, a Squeeze without an axis takes no unknown dim for 1, so its rank is known.
    """

    def __init__(self, graph: Graph, keeps_unknown_dims: bool) -> None:
        super().__init__()
        self._keeps_unknown_dims = keeps_unknown_dims
        self._scalars = {reader: (position, user) for reader, position, user in _usual_scalars(graph)}
        self._outcome = _Outcome()
        # The nodes being inferred, the innermost last, each with the results of its first branch.
        self._owners: list[tuple[Node, list[Value]]] = []

    def outcome(self, node: Node, operands: list[Value], count: int) -> _Outcome:
        self._outcome = _Outcome()
        self._outcome.results = self.infer_node(node, operands, count)
        return self._outcome

    def infer_node(self, node: Node, inputs: list[Value], count: int, strict: bool = False) -> list[Value]:
        if node in self._scalars:
            position, user = self._scalars[node]
            self._expect(0, inputs[position], (user, node))
        if node.op in _BATCHED_PRODUCTS:  # What tf.matmul makes of an operand of unknown rank.
            self._expect(shape_of(inputs[0]).rank, inputs[1], (node, None))
        if node.op == "Assert" and _is_false(inputs[0]):
            self._outcome.refusing[node] = None
        if self._keeps_unknown_dims and _squeezes_all(node) and shape_of(inputs[0]).rank is not None:
            return [self.unknown(inputs[0].dtype, [size for size in inputs[0].shape.as_list() if size != 1])]
        self._owners.append((node, []))
        try:
            if checks_ranks(node.op):
                return super().infer_node(node, inputs, count, strict=True)
        except GraphError:
            self._outcome.refusing[node] = None
        finally:
            self._owners.pop()
        return [self.unknown(dtype) for dtype in node.dtypes or [None] * count]

    def run(
        self,
        graph: Graph,
        arguments: Sequence[Value] = (),
        given: Mapping[Ref, Any] | None = None,
        strict: bool = False,
    ) -> list[Value]:
        """A loop's condition is a scalar, and a value has one rank in all branches and all iterations."""
        results = super().run(graph, arguments, given, strict)
        owner, first = self._owners[-1]
        if graph is owner.attrs.get("cond"):
            self._expect(0, results[0], (owner, graph))
            return results
        first[:] = arguments if owner.op == "While" else first or results
        for port, (like, value) in enumerate(zip(first, results, strict=False)):
            self._expect(shape_of(like).rank, value, (owner, port))
        return results

    def _expect(self, rank: int | None, value: Value, idiom: Idiom) -> None:
        if rank is not None and shape_of(value).rank not in (None, rank):
            self._outcome.broken.append(idiom)


def _usual_scalars(graph: Graph) -> Iterator[tuple[Node, int, Node]]:
    """Operands that might have any rank and are scalars by custom: reader, position and the node served."""
    nodes = graph.nodes
    for node in nodes.values():
        predicates = [(nodes, node.inputs[0])] if node.op in ("If", "Case") else []
        if predicates:
            yield node, 0, node
        if node.op == "While":
            predicates = [(node.attrs["cond"].nodes, *node.attrs["cond"].outputs)]
        for scope, predicate in predicates:
            # TF2 squeezes a predicate of unknown rank.
            if _squeezes_all(source := scope[origin(scope, predicate).node]):
                yield source, 0, node
        yield from ((reader, position, reader) for reader, position in dropout.thresholds(nodes, node))
        for inner in node.subgraphs():
            yield from _usual_scalars(inner)


def _squeezes_all(node: Node) -> bool:
    return node.op == "Squeeze" and not node.attrs["squeeze_dims"]


def _is_false(condition: Value) -> bool:
    value = None if condition is None else tensor_util.try_evaluate_constant(condition)
    return value is not None and not value.all()


def _may_differ(versions: Sequence[list[Value]]) -> bool:
    """Whether the nodes that read a node's results could tell these versions of them apart."""
    for first, *others in zip(*versions, strict=True):
        if any(shape_of(other).as_proto() != shape_of(first).as_proto() for other in others):
            return True
        # Shape functions also read what lies behind a handle, and the values of what may be a shape.
        if first is not None and first.dtype in (tf.resource, tf.variant):
            return True
        if first is not None and first.dtype in (tf.int32, tf.int64, tf.bool) and first.shape.rank in (0, 1):
            return True
    return False


def _describe(node: Node) -> str:
    return f"node '{node.name}' ({node.op})"
