"""The operands of a tiled kernel as C++: see `Operand` in tiles.cuh."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...symbolic import algebra as ix
from ...symbolic import dtypes
from ...symbolic.algebra import Expr, Index
from ..ir import scalar
from .syntax import Source, type_of
from .values import Arguments, Values, index_type

_COPY_BYTES = 16


@dataclass(frozen=True)
class Operand:
    """`element` depends on the three axes. Its neighbours in memory come in whole runs of `run`."""

    element: Expr
    batch: Expr
    line: Expr
    k: Expr
    run: Index

    @property
    def vector(self) -> int:
        """How many elements one copy takes."""
        count, value = _COPY_BYTES // dtypes.item_size(self.element.dtype), _unguarded(self.element)[1]
        is_plain = (
            value.op == "load" and dtypes.is_float(value.dtype) and len(scalar.loads(self.element)) == 1
        )
        return count if is_plain and ix.exact_quotient(self.run, count) is not None else 1


def parameters(names: Mapping[Expr, str]) -> str:
    return ", ".join(f"{type_of(index_type(axis))} {name}" for axis, name in names.items())


def declare(name: str, operand: Operand, arguments: Arguments, code: Source) -> None:
    """All of its index arithmetic that does not depend on k is hoisted out of the main loop."""
    hoisted = _hoisted(operand.element, operand.k)
    dtype = type_of(index_type(0, *hoisted))
    kind = f"Hoisted<{dtype}, {max(len(hoisted), 1)}>"
    outer, names = Values(arguments, code), {operand.batch: "batch", operand.line: "line"}
    outer.known.update(names)
    with outer.block(f"const auto hoist_{name} = [&]({parameters(names)})", ";"):
        code.line(f"return {kind}{{{{{', '.join(f'{dtype}({outer(x)})' for x in hoisted)}}}}};")

    inner, element = _Stepping(arguments, code, operand.k), type_of(operand.element.dtype)
    copying = f", {element}* target, bool is_inside" * (operand.vector > 1)
    head = f"const auto read_{name} = [&](const {kind}& hoisted, {parameters({operand.k: 'k'})}{copying})"
    with inner.block(head, ";"):
        inner.known.update({x: code.let(index_type(x), f"hoisted.at[{i}]") for i, x in enumerate(hoisted)})
        if operand.vector == 1:
            code.line(f"return {element}({inner(operand.element)});")
        else:
            conditions, load = _unguarded(operand.element)
            is_inside = " && ".join(["is_inside", *map(inner, conditions)])
            tensor, address = arguments.inputs[load.data], inner(load.args[0])
            code.line(f"start_copy<{element}>(target, {tensor}, {address}, {is_inside});")
    code.line(f"const auto {name} = operand<{operand.vector}>(hoist_{name}, read_{name});")


def _unguarded(value: Expr) -> tuple[list[Expr], Expr]:
    """The conditions under which it is not zero, and what it is then."""
    conditions = []
    while value.op == "guard" and value.args[2] is scalar.const(0, value.dtype):
        condition, value = value.args[:2]
        conditions.append(condition)
    return conditions, value


def _is_fixed(value: Expr, k: Expr) -> bool:
    return value.dtype == "int64" and bool(value.axes) and k not in value.axes and not scalar.loads(value)


def _parts(value: Expr, k: Expr) -> tuple[Index, ...]:
    """Of a sum that has both: the terms that do not depend on k, and those that do."""
    if value.op != "polynomial" or k not in value.axes:
        return ()
    terms = ix.terms(value).items()
    fixed = ix.polynomial({atoms: c for atoms, c in terms if not any(k in atom.axes for atom in atoms)})
    return (fixed, value - fixed) if ix.axes_in(fixed) else ()


def _hoisted(value: Expr, k: Expr) -> list[Expr]:
    reached = ix.walk(value, into=lambda x: () if _is_fixed(x, k) else _parts(x, k) or ix.children(x))
    return [x for x in reached if _is_fixed(x, k)]


class _Stepping(Values):
    """Writes a sum as its fixed part, which has been hoisted, and the part that changes with k."""

    def __init__(self, arguments: Arguments, code: Source, k: Expr) -> None:
        super().__init__(arguments, code)
        self._k, self.known[k] = k, "k"

    def _needs(self, value: Expr) -> Sequence[Any]:
        return (value not in self.known and _parts(value, self._k)) or super()._needs(value)

    def _write(self, value: Expr) -> str:
        if not (parts := _parts(value, self._k)):
            return super()._write(value)
        dtype = index_type(value)
        return self.code.let(dtype, " + ".join(f"{type_of(dtype)}({self(part)})" for part in parts))
