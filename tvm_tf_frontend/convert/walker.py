"""The walk over a graph's nodes, and into its branches and loops."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..emit import Builder, Tensor, dims
from ..emit.emitter import MayRaise
from ..emit.values import TensorList, Value, Variable
from ..errors import Error, GraphError
from ..graph.ir import Graph, Node, Ref
from ..graph.refs import is_write
from ..rules import RULES, Rule
from ..rules.basic import to_bool
from ..tf import ops
from .dilation import Dilations
from .dispatch import convert_node, why_invalid
from .invariants import Invariants
from .ranks import OpenRanks
from .unsupported import NoRule


class _Values:
    """The value of each tensor of one graph, held until its last use."""

    def __init__(self, graph: Graph) -> None:
        self._values: dict[Ref, Value] = {}
        self._uses = Counter([*(ref for node in graph.nodes.values() for ref in node.inputs), *graph.outputs])

    def put(self, node: str, values: Sequence[Value]) -> bool:
        """Whether any of them will be used."""
        used = {ref: value for port, value in enumerate(values) if (ref := Ref(node, port)) in self._uses}
        self._values |= used
        return bool(used)

    def take(self, refs: Sequence[Ref]) -> list[Value]:
        """A list is handed over, to be changed in place, only at its last use."""
        for ref in refs:
            if ref not in self._values:
                raise GraphError(f"node '{ref.node}' has no output {ref.port}")
        taken = [self._values[ref] if self._uses[ref] == 1 else _shared(self._values[ref]) for ref in refs]
        for ref in refs:
            self._uses[ref] -= 1
            if not self._uses[ref]:
                del self._values[ref]
        return taken


class Walker:
    def __init__(self, b: Builder, rules: Mapping[str, Rule]) -> None:
        self.b, self.rules = b, rules
        self.invariants = Invariants(b)
        self.dilations = Dilations(b, self._apply_rule)
        self.ranks = OpenRanks(b, self._convert)

    def run(self, graph: Graph, arguments: Sequence[Value]) -> list[Value]:
        values = _Values(graph)
        fed = dict(zip(graph.inputs, arguments, strict=True))
        for node in graph.nodes.values():
            is_fed = node.name in fed
            results = [fed[node.name]] if is_fed else self.ranks.convert(node, values.take(node.inputs))
            self.invariants.name_sources(node, results)
            if not values.put(node.name, results) and results:
                self.ranks.resolve(results[0])  # A node that is only waited for may still fail.
        return [self._dereference(self.ranks.resolve(value)) for value in values.take(graph.outputs)]

    def _convert(self, node: Node, operands: list[Value]) -> list[Value]:
        with self.b.converting(node.name, node.op):
            try:
                read = self._read_refs(node, operands)
                results = self.invariants.hoist(node, read, lambda: self._dispatch(node, read))
                self.invariants.name_sources(node, results)
                # A second name for a list that will be used again would see it change.
                return [self.b.own(x) if isinstance(x, TensorList) and x.shared else x for x in results]
            except (MayRaise, NoRule):
                raise
            except Error as error:
                raise self._locate(error, node) from error.__cause__
            except Exception as error:
                # A rule may take for granted what TensorFlow checks before it runs a kernel.
                if reason := _why_unwritable(node, operands) or why_invalid(node, operands):
                    raise self._locate(GraphError(reason), node) from error
                error.add_note(self.b.locate("this arose while it was converted"))
                raise

    def _locate(self, error: Error, node: Node) -> Error:
        located = error if str(error).startswith("node '") else type(error)(self.b.locate(str(error)))
        located.node = located.node or node
        return located

    def _read_refs(self, node: Node, operands: list[Value]) -> list[Value]:
        if not any(isinstance(x, Variable) and x.is_ref for x in operands) or next(node.subgraphs(), None):
            return operands
        by_reference = ops.ref_inputs(node.op)
        return [
            x if position in by_reference else self._dereference(x) for position, x in enumerate(operands)
        ]

    def _dereference(self, value: Value) -> Any:
        return self.b.read(value) if isinstance(value, Variable) and value.is_ref else value

    def _dispatch(self, node: Node, operands: list[Value]) -> list[Value]:
        match node.op:
            case "If":
                return self._if(node, operands[0], operands[1:])
            case "Case":
                return self._case(
                    self.b.integer(self._dereference(operands[0])), 0, node.attrs["branches"], operands[1:]
                )
            case "While":
                return self._while(node, operands)
        results = self._apply_rule(node, operands)
        if self.rules.get(node.op) is not RULES.get(
            node.op
        ):  # a user's rule may mean something else by the op
            return results
        self.invariants.track_rows(node, operands, results)
        return self.dilations.visit(node, operands, results)

    def _apply_rule(self, node: Node, operands: Sequence[Value]) -> list[Value]:
        return convert_node(self.b, node, operands, self.rules.get(node.op), self.invariants.matmul)

    def _if(self, node: Node, predicate: Value, operands: Sequence[Value]) -> list[Value]:
        return self.b.branch(
            to_bool(self.b, self._dereference(predicate)),
            lambda: self.run(node.attrs["then_branch"], operands),
            lambda: self.run(node.attrs["else_branch"], operands),
        )

    def _case(
        self, index: dims.Dim, first: int, branches: Sequence[Graph], operands: Sequence[Value]
    ) -> list[Value]:
        """Bisect, so that many branches do not nest deeply. An index out of range takes the last."""
        if len(branches) == 1:
            return self.run(branches[0], operands)
        half = len(branches) // 2
        return self.b.branch(
            (index >= 0) & (index < first + half),
            lambda: self._case(index, first, branches[:half], operands),
            lambda: self._case(index, first + half, branches[half:], operands),
        )

    def _while(self, node: Node, operands: Sequence[Value]) -> list[Value]:
        cond, body = node.attrs["cond"], node.attrs["body"]
        initial = [self._dereference(value) for value in operands[: len(body.outputs)]]
        invariants = [_shared(value) for value in operands[len(body.outputs) :]]

        def condition(*carried: Value) -> Tensor:
            (going,) = self.run(cond, [*map(_shared, carried), *invariants])
            assert isinstance(going, Tensor)
            return to_bool(self.b, going)

        return self.b.while_loop(initial, condition, lambda *carried: self.run(body, [*carried, *invariants]))


def _why_unwritable(node: Node, operands: Sequence[Value]) -> str | None:
    if is_write(node) and isinstance(operands[0], Tensor):
        return "it writes to a tensor that is not a variable; cut the graph elsewhere, or export it again"
    return None


def _shared(value: Value) -> Value:
    return replace(value, shared=True) if isinstance(value, TensorList) else value
