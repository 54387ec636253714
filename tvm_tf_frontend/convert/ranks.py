"""Tensors whose rank is known only at run time, such as `tf.squeeze(x)` where a dim of `x` is unknown.

Compiled code needs ranks. So such a node is *deferred*: it is only tried, once for each *case* of the dims
that decide its rank, and so are the nodes that read it. At a node whose results have one rank in all cases,
the nodes that it waits for are emitted, in a branch for each case.

Where no node settles the rank, they are emitted as they stand, and their rules check or refuse.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..emit import Builder, Dim, Tensor, dims
from ..emit.dims import Sym
from ..emit.emitter import MayRaise
from ..emit.movement import replaced
from ..emit.scope import Scope
from ..emit.values import Variable
from ..errors import GraphError
from ..graph.edit import unique
from ..graph.effects import is_repeatable
from ..graph.ir import Node
from ..symbolic import algebra as ix

# The operand that lists the sizes of an op's result, and the lengths of it that are tried.
_SHAPE_OPERANDS = {"Reshape": 1, "BroadcastTo": 1, "Fill": 0}
_LENGTHS = range(7)
# Each case has its own copy of the deferred nodes.
_MOST_CASES, _MOST_DEFERRED = 32, 64

# The size of each deciding dim. None is any size but 1.
Case = dict[Sym, int | None]
Convert = Callable[[Node, list[Any]], list[Any]]


class _Trial(NamedTuple):
    case: Case
    # They belong to a scope that is thrown away, so they serve only further trials.
    results: list[Any]


@dataclass(eq=False)
class _Step:
    """A deferred node."""

    node: Node
    operands: list[Any]
    # The deferred nodes that it depends on, in order.
    earlier: tuple["_Step", ...]
    # The cases in which it can run. That in which no dim is 1 comes last.
    trials: list[_Trial] = field(default_factory=list)
    # What stands for its results, once it is deferred no longer.
    results: list[Any] | None = None

    def columns(self) -> list[tuple[Any, ...]]:
        """Each result, in every case."""
        return list(zip(*(trial.results for trial in self.trials), strict=True))


@dataclass(frozen=True, eq=False)
class _Deferred:
    step: _Step
    port: int


class OpenRanks:
    def __init__(self, b: Builder, convert: Convert) -> None:
        self.b, self._convert = b, convert

    def convert(self, node: Node, operands: Sequence[Any]) -> list[Any]:
        """The node's results. They may be deferred: good only for `convert` and `resolve`, in this scope."""
        operands = [*map(self._current, operands)]
        sources = [x.step for x in operands if isinstance(x, _Deferred)]
        if not sources and not self._deciding_dims(node, operands):
            return self._convert(node, operands)
        step = _Step(node, operands, unique(each for x in sources for each in (*x.earlier, x)))
        step.trials = self._try(step)
        if len(step.trials) > 1 and all(map(_is_settled, step.columns())):
            return self._emit_cases(step)
        if len(step.trials) > 1 and self._may_wait(step):
            return [_Deferred(step, port) for port in range(len(step.columns()))]
        return self._emit(step, step.trials[0].case if len(step.trials) == 1 else {})

    def resolve(self, value: Any) -> Any:
        """A value that is not deferred."""
        value = self._current(value)
        if not isinstance(value, _Deferred):
            return value
        step = value.step
        has_ranks = all(map(_has_one_rank, step.columns()))
        return (self._emit_cases(step) if has_ranks else self._emit(step, {}))[value.port]

    def _current(self, value: Any) -> Any:
        """A value, brought up to date with the deferred nodes that have been emitted since it was tried."""
        if not isinstance(value, _Deferred):
            return value
        step = value.step
        if step.results is None and any(each.results is not None for each in step.earlier):
            step.results = self.convert(step.node, step.operands)
        return value if step.results is None else self._current(step.results[value.port])

    def _may_wait(self, step: _Step) -> bool:
        """Whether the node gives the same when it is emitted later, and perhaps several times."""
        variables = {x.name for x in step.operands if isinstance(x, Variable)}
        is_pure = is_repeatable(step.node) and variables <= self.b.assumed_fixed
        are_tensors = all(isinstance(x, Tensor) for trial in step.trials for x in trial.results)
        return is_pure and are_tensors and len(step.earlier) < _MOST_DEFERRED

    # Cases

    def _deciding_dims(self, node: Node, operands: Sequence[Any]) -> list[Sym]:
        """The unknown dims that decide the rank of a node's result, and that a branch here can test."""
        position = _deciding_operand(node)
        x = None if position is None else operands[position]
        if not isinstance(x, Tensor) or (node.op in _SHAPE_OPERANDS and x.rank != 1):
            return []
        return [size for size in unique(x.shape) if isinstance(size, Sym) and self._is_visible(size)]

    def _is_visible(self, size: Dim) -> bool:
        return all(self.b.home(symbol) in self.b.scope.lineage() for symbol in dims.symbols([size]))

    def _cases(self, step: _Step) -> Iterator[tuple[Case, list[Any]]]:
        """Each case of the node's operands and of its own dims, with the operands as they are in it."""
        combinations: list[tuple[Case, list[Any]]] = [({}, step.operands)]
        for position, x in enumerate(step.operands):
            if isinstance(x, _Deferred):
                combinations = [
                    (case | own, replaced(operands, position, results[x.port]))
                    for case, operands in combinations[: _MOST_CASES + 1]
                    for own, results in x.step.trials
                    if all(case.get(dim, size) == size for dim, size in own.items())
                ]
        options: Sequence[int | None] = _LENGTHS if step.node.op in _SHAPE_OPERANDS else (1, None)
        for case, operands in combinations:
            undecided = [dim for dim in self._deciding_dims(step.node, operands) if dim not in case]
            for sizes in itertools.product(options, repeat=len(undecided)):
                yield case | dict(zip(undecided, sizes, strict=True)), operands

    def _try(self, step: _Step) -> list[_Trial]:
        """There are no trials unless every case either converts or is invalid."""
        cases = list(itertools.islice(self._cases(step), _MOST_CASES + 1))
        # A trial must not use up a list, which is changed in place.
        are_plain = all(isinstance(x, Tensor | Variable | _Deferred) for x in step.operands)
        trials = []
        for case, operands in cases if are_plain and len(cases) <= _MOST_CASES else ():
            try:
                with self.b.inside(Scope(self.b.scope)):
                    trials.append(_Trial(case, self._convert_in(case, step.node, operands)))
            except GraphError:
                continue  # TensorFlow fails in this case too, and a check will refuse it.
            except MayRaise:
                raise
            except Exception:
                return []  # `_emit` meets the error again if the node has it as it stands.
        return trials

    def _convert_in(self, case: Case, node: Node, operands: list[Any]) -> list[Any]:
        position = _deciding_operand(node)
        if case and position is not None:
            sizes = [case.get(size) for size in operands[position].shape]
            message = "these sizes give its result a rank that the nodes after it cannot take"
            with self.b.converting(node.name, node.op):
                operands = replaced(operands, position, self.b.with_shape(operands[position], sizes, message))
        return self._convert(node, operands)

    # Emitting

    def _replay(self, step: _Step, case: Case) -> dict[_Step, list[Any]]:
        """Convert a node and those that it waits for. The code checks that the case holds."""
        results: dict[_Step, list[Any]] = {}
        for each in (*step.earlier, step):
            operands = [results[x.step][x.port] if isinstance(x, _Deferred) else x for x in each.operands]
            results[each] = self._convert_in(case, each.node, operands)
        return results

    def _emit(self, step: _Step, case: Case) -> list[Any]:
        """Emit one case with no branch. The others fail, so its results serve all later nodes too."""
        replayed = self._replay(step, case)
        for each, results in replayed.items():
            each.results = results
        return replayed[step]

    def _emit_cases(self, step: _Step) -> list[Any]:
        cases = [trial.case for trial in step.trials]
        shapes = [self._common_shape(cases, column) for column in step.columns()]

        def arm(case: Case) -> list[Any]:
            return list(map(self.b.with_shape, self._replay(step, case)[step], shapes))

        def among(first: Case, *others: Case) -> list[Any]:
            if not others:
                return arm(first)
            return self.b.branch(_holds(first), lambda: arm(first), lambda: among(*others))

        with self.b.converting(step.node.name, step.node.op):
            return among(*cases)

    def _common_shape(self, cases: Sequence[Case], column: Sequence[Tensor]) -> list[Dim | None]:
        """The dims that hold in every case, so that a batch stays provably the same after the branch."""
        return [
            sizes[-1]
            if self._is_visible(sizes[-1])
            and all(_in_case(sizes[-1], c) == _in_case(size, c) for c, size in zip(cases, sizes, strict=True))
            else None
            for sizes in zip(*(x.shape for x in column), strict=True)
        ]


def _deciding_operand(node: Node) -> int | None:
    return 0 if node.op == "Squeeze" and not node.attrs["squeeze_dims"] else _SHAPE_OPERANDS.get(node.op)


def _holds(case: Case) -> Dim:
    return dims.all_of(
        dims.negate(dims.equal(dim, 1)) if size is None else dims.equal(dim, size)
        for dim, size in case.items()
    )


def _in_case(dim: Dim, case: Case) -> Dim:
    if not isinstance(dim, Sym):
        return dim
    if (size := case.get(dim)) is not None:
        return size
    return ix.rebuild(dim, [_in_case(part, case) for part in dim.args]) if dim.args else dim


def _has_one_rank(column: Sequence[Any]) -> bool:
    return all(isinstance(x, Tensor) and x.rank == column[0].rank for x in column)


def _is_settled(column: Sequence[Any]) -> bool:
    """What Shape and Rank give is not, though it has one rank: later ranks may follow from its value."""
    if not _has_one_rank(column):
        return False
    if all(x.constant is not None for x in column):
        return all(np.array_equal(x.constant, column[0].constant) for x in column)
    are_known = all(x.known is not None or x.partly_known for x in column)
    return not are_known or all(x.shape == column[0].shape for x in column)
