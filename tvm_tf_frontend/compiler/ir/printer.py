"""The IR as text."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import fields
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from ...symbolic import algebra as ix
from ...symbolic.algebra import Expr
from . import dims
from .control import Compound, Region
from .graph import Binding, Effect, Input, Node

_UNSHOWN = {"shape", "dtype", "inputs", "names", "results", "symbols", "regions"}
_UNSHOWN |= {"var", "value", "source", "derived", "binding", "variables", "body"}


def remark(names: Sequence[str]) -> str:
    return f"  # {', '.join(map(ascii, names))}" if names else ""


def _head(value: Any) -> str:
    """What a Relax expression is, without its operands."""
    op = getattr(value, "op", None)
    names = (getattr(op, name, None) for name in ("name_hint", "global_symbol", "name"))
    return ascii(str(next(filter(None, names), type(value).__name__)))


class Printer:
    """Gives each node, symbol and axis a name when it first sees it."""

    def __init__(self) -> None:
        self._names: dict[Hashable, str] = {}
        self._taken: Counter[str] = Counter()

    def text(self, region: Region) -> str:
        return "".join(line + "\n" for line in self.region(region))

    def region(self, region: Region) -> Iterator[str]:
        parameters = [*map(self.declaration, region.parameters), *map(self.index, region.symbols)]
        yield f"region({', '.join(parameters)}):"
        yield from ("  " + line for line in self.contents(region))

    def contents(self, region: Region) -> Iterator[str]:
        for node in region.nodes:
            if not isinstance(node, Input) or node.var not in self._names:
                yield from self.node(node)

    def node(self, node: Node) -> Iterator[str]:
        settings = [
            f"{field.name}={self._setting(getattr(node, field.name))}"
            for field in fields(node)
            if field.name not in _UNSHOWN
        ]
        call = f"{type(node).__name__}({', '.join([*map(self.name, node.inputs), *settings])})"
        if isinstance(node, Binding) and node.binding is not None:
            call += f": {node.binding.var.name!a} = {_head(node.binding.value)}"
        if isinstance(node, Effect):
            results = [*map(self.declaration, node.results), *map(self.index, node.symbols)]
        else:
            results = [self.declaration(node)]
        yield f"{', '.join(results)} = {call}{remark(node.names)}".removeprefix(" = ")
        inner = self.body(node.body) if hasattr(node, "body") else []
        for region in node.regions if isinstance(node, Compound) else ():
            inner += self.region(region)
        yield from ("  " + line for line in inner)

    def body(self, root: Expr) -> list[str]:
        """A line for each value that is used twice, and one for the whole."""
        values = ix.walk(root)
        shared: dict[Expr, str] = {}
        uses = Counter(arg for value in values for arg in ix.children(value))
        lines: list[str] = []
        for value in (value for value in values if uses[value] > 1 and ix.children(value)):
            lines.append(f"t{len(lines)} = {ix.show(value, self._leaf, shared)}")
            shared[value] = f"t{len(shared)}"
        return [*lines, ix.show(root, self._leaf, shared)]

    def declaration(self, node: Node) -> str:
        return f"{self.name(node)}: {node.dtype}[{', '.join(map(self.index, node.shape))}]"

    def name(self, node: Node) -> str:
        return self._name(node.var if isinstance(node, Input) else node, "%")

    def index(self, value: Any) -> str:
        return ix.show(value, self._leaf)

    def _setting(self, value: Any) -> str:
        if isinstance(value, tuple):
            return f"({', '.join(map(self._setting, value))})"
        if isinstance(value, Expr):
            return self.index(value)
        # The body of an opaque kernel would take pages.
        return "..." if hasattr(value, "script") else ascii(value)

    def _leaf(self, value: Expr) -> str:
        if value.op == "axis":
            return (
                f"{value.data[0]}{value.data[1]}" if isinstance(value.data, tuple) else self._name(value, "i")
            )
        if value.op == "load":
            return f"load[{value.data}]()"
        if value.op == "symbol":  # an expression of Relax that the algebra does not look into
            return str(tvm_ffi.structural_map(dims.to_tir(value), (tvm.ir.Var, self._renamed)))
        if value.op == "size":
            return f"({self.index(value.data)})" if isinstance(value.data, Expr) else self._name(value, "n")
        return value.op if value.data is None else str(value.data)

    def _renamed(self, var: tvm.ir.Var) -> tvm.ir.Var:
        return tirx.Var(self.index(dims.from_tir(var)), var.ty)

    def _name(self, thing: Hashable, prefix: str) -> str:
        if thing not in self._names:
            self._names[thing] = f"{prefix}{self._taken[prefix]}"
            self._taken[prefix] += 1
        return self._names[thing]
