"""Between what the importer knows a value to be, and the objects in which values of any type are kept."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tvm
from tvm import relax, tirx

from ...symbolic import algebra as ix
from ...symbolic.algebra import Index
from ..ir import control, dims, graph, scalar
from ..ir.graph import AssumeShape, Effect, Input, Node
from . import values
from .lift import Lifter, Shared, is_typed
from .values import Closure, Layout, Value, flatten, is_object


class NeedsTheVm(Exception):
    """Says why a module cannot be native code."""


class Caster(Lifter):
    def __init__(self, shared: Shared) -> None:
        super().__init__(shared)
        self.defined: set[Any] = set()
        # Whether types are known to be true, as they are in the converter's own functions.
        self.trusts = False

    def conform(self, value: Value, ty: Any, name: str = "") -> Value:
        """The value as the type describes it. A symbol in the type that is new takes its value, and the
        other dims are checked.
        """
        if isinstance(ty, tvm.ir.TupleType):
            return tuple(self.conform(self.field(value, k), field, name) for k, field in enumerate(ty.fields))
        if isinstance(ty, tvm.ir.PrimType):
            return self.number(value)
        checks = not self.trusts or is_object(value)
        if isinstance(ty, relax.ShapeType) and ty.ndim >= 0:
            shape = self._unbox(value, relax.ShapeType(ndim=ty.ndim))
            self.match(ty.values or (), shape, name, checks)
            return shape
        if isinstance(ty, relax.TensorType) and ty.ndim >= 0 and ty.dtype:
            tensor = self._unbox(value, relax.TensorType(dtype=ty.dtype, ndim=ty.ndim))
            if not is_typed(ty):
                return tensor
            self.match(ty.shape.values, tensor.shape, name, checks)
            return _with_shape(tensor, self._shape(ty))
        return value

    def match(self, pattern: Sequence[Any], numbers: Sequence[Index], name: str, checks: bool) -> None:
        conditions = []
        for wanted, number in zip(pattern, numbers, strict=False):
            if isinstance(wanted, tirx.Var) and wanted not in self.defined:
                self.defined.add(wanted)
                symbol: Any = dims.from_tir(wanted)
                if symbol != number:
                    self.add(control.Define((), "", (), (number,), symbols=(symbol,)))
            elif checks:
                conditions.append(ix.equal(dims.from_tir(wanted), dims.expand(number)))
        if (holds := ix.product(conditions)) != 1:
            shown = ", ".join(str(int(x)) if isinstance(x, tirx.IntImm) else str(x) for x in pattern)
            self.add(control.Assert((), "", (), holds, f"Shape mismatch: {name!a} must be [{shown}]."))

    def cast(self, value: Value, layout: Layout) -> Value:
        if isinstance(layout, tvm.ir.TupleType):
            return tuple(self.cast(self.field(value, k), field) for k, field in enumerate(layout.fields))
        return self.box(value) if isinstance(layout, relax.AnyType) else self.conform(value, layout)

    def field(self, value: Value, position: int) -> Value:
        if isinstance(value, tuple):
            return value[position]
        result = values.new_object()
        self.add(control.Unbox((), "", (value,), position, results=(result,)))
        return result

    def number(self, value: Value) -> Any:
        if isinstance(value, Node) and not is_object(value):
            return self.read(value, 1)[0]
        return self._unbox(value, tvm.ir.PrimType("int64"))

    def read(self, tensor: Node, count: int) -> list[Any]:
        symbols = values.new_symbols(count)
        self.add(control.Read((), "", (tensor,), symbols=tuple(symbols)))
        return symbols

    def box(self, value: Value) -> Node:
        if is_object(value):
            return value
        if isinstance(value, Closure):
            raise NeedsTheVm("a closure is kept as an object")
        fields = value is None or isinstance(value, tuple)
        inputs, numbers = (tuple(map(self.box, value or ())), ()) if fields else flatten(value)
        result = values.new_object()
        self.add(control.Box((), "", inputs, numbers, results=(result,)))
        return result

    def add(self, effect: Effect) -> None:
        graph.append(self.nodes, effect, ())

    def _unbox(self, value: Value, layout: Layout) -> Value:
        if not is_object(value):
            if values.layout_of(value) != layout:
                raise NeedsTheVm("a value is matched with another rank or dtype")
            return value
        unboxed = values.fresh(layout)
        results, symbols = flatten(unboxed)
        self.add(control.Unbox((), "", (value,), 0, results=results, symbols=symbols))
        return unboxed


def _with_shape(tensor: Node, shape: tuple[Index, ...]) -> Node:
    if shape == tensor.shape:
        return tensor
    if isinstance(tensor, Input):
        return replace(tensor, shape=shape)
    if 0 in shape:
        return graph.compute(shape, lambda *_: scalar.const(0, tensor.dtype))
    same = all(map(dims.same, tensor.shape, shape))
    return graph.reshape(tensor, shape) if same else AssumeShape(shape, tensor.dtype, (tensor,))
