"""Scopes: the nested lists of Relax bindings being written, and what is known within each."""

from collections import ChainMap
from collections.abc import Callable, Iterator
from typing import Any

from tvm import relax

from .. import dialect
from .dims import Symbol


class Scope:
    def __init__(self, parent: "Scope | None" = None) -> None:
        self.parent = parent
        self.depth: int = parent.depth + 1 if parent else 0
        self.bindings: list[relax.Binding] = []
        # What need not be emitted again here or below: checks, symbols and materialised tensors.
        self.memo: ChainMap[Any, Any] = parent.memo.new_child() if parent else ChainMap()
        # What each resource holds at this point.
        self.state: ChainMap[Any, Any] = parent.state.new_child() if parent else ChainMap()
        # What it uses from outside, should it become a function. Variables map to their names in here.
        self.captured: dict[relax.Var, relax.Var] = {}
        self.symbols: dict[Symbol, None] = {}
        self.allocates = False

    def capture(self, var: relax.Var, source: str) -> relax.Var:
        return self.captured.setdefault(var, var)

    def lineage(self) -> Iterator["Scope"]:
        """This scope, then those around it."""
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.parent

    @property
    def loop(self) -> "LoopScope | None":
        """The innermost loop that this scope is in."""
        return next((scope for scope in self.lineage() if isinstance(scope, LoopScope)), None)

    @property
    def writes(self) -> dict[Any, Any]:
        """The resources assigned in this very scope."""
        return dict(self.state.maps[0])


class LoopScope(Scope):
    """One iteration of a loop: a function, whose invariants arrive as parameters.

    Its parent is the loop's preheader, which runs once, and only if there is a first iteration.
    """

    parent: Scope

    def __init__(self, parent: Scope, name: str, invariant_name: Callable[[str, str], str]) -> None:
        super().__init__(parent)
        self.name = name
        self._invariant_name = invariant_name

    def capture(self, var: relax.Var, source: str) -> relax.Var:
        if var not in self.captured:
            name = dialect.binding_name(self._invariant_name(self.name, source))
            self.captured[var] = relax.Var(name, var.ty)
        return self.captured[var]
