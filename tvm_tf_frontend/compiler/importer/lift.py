"""From the Relax bindings that compute tensors to nodes."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax, tirx

from ... import dialect
from ...symbolic import algebra as ix
from ...symbolic import encoding
from ...symbolic.algebra import Expr, Index, Shape
from .. import tracing
from ..ir import dims, graph, nests, scalar
from ..ir.graph import Constant, FakeQuantise, Input, Map, Node, Overwrite, UpdateSlice
from . import ops, parse

_KERNEL, IN_PLACE = "relax.call_tir", "relax.call_tir_inplace"
# A smaller tensor is better off as a map, which fuses.
_SMALLEST_OVERWRITTEN = 1024
_NEVER_FUSED = 8  # Relax's OpPatternKind::kOpaque


class Shared:
    """What all the functions of a module share."""

    def __init__(self, mod: tvm.IRModule) -> None:
        self.mod = mod
        self.constants: dict[Any, Constant] = {}
        self.parsed: dict[Hashable, Expr | None] = {}

    def constant(self, source: Any) -> Constant:
        if source not in self.constants:
            tensor, dtype = source.value, str(source.ty.dtype)
            # NumPy cannot borrow a bfloat16 tensor's memory.
            value = tensor.numpy if dtype == "bfloat16" else lambda: np.from_dlpack(tensor)
            self.constants[source] = Constant(tuple(tensor.shape), dtype, (), value, source)
        return self.constants[source]


class Lifter:
    """Lifts the bindings that compute a tensor. A subclass deals with the rest."""

    def __init__(self, shared: Shared) -> None:
        self.shared = shared
        self.nodes: dict[Node, None] = {}
        self.values: dict[Any, Any] = {}

    def is_pinned(self, value: Any) -> bool:
        """Whether it is a kernel that reads a tensor which changes, and so must run where it stands."""
        return _is_pinned(self._callee(value, _KERNEL))

    def _value(self, binding: relax.VarBinding) -> Node | None:
        value, ty = binding.value, binding.var.ty
        if not is_typed(ty):
            return None
        if isinstance(value, tvm.ir.Var | tvm.ir.GenericConst):
            return self._tensor(value)
        name, shape, dtype = op_name(value), self._shape(ty), str(ty.dtype)
        if name == _KERNEL:
            return self._kernel(value, shape, dtype)
        if name == IN_PLACE:
            return self._overwrite(value, shape, dtype)
        if name not in ops.LIFTS:
            return None
        arguments = value.args[0].fields if isinstance(value.args[0], relax.Tuple) else value.args
        if not isinstance(arguments[0].ty, relax.TensorType):
            return None
        operands = [self._tensor(arg) for arg in arguments if isinstance(arg.ty, relax.TensorType)]
        if None in operands:
            return None
        if 0 in shape:
            return graph.compute(shape, lambda *_: scalar.const(0, dtype))
        node = ops.LIFTS[name](value, shape, dtype, *operands)
        if node is None:
            names = [dialect.node_name(binding.var.name)]
            tracing.missed(names, "is left to TVM", f"no kernel takes this form of {name}")
        return node and graph.reshape(node, shape)

    def _callee(self, value: Any, op: str) -> tirx.PrimFunc | None:
        function = self.shared.mod[value.args[0]] if op_name(value) == op else None
        return function if isinstance(function, tirx.PrimFunc) else None

    def _kernel(self, call: Any, shape: Shape, dtype: str) -> Node | None:
        function, arguments = self._callee(call, _KERNEL), self._arguments(call)
        if function is None or arguments is None:
            return None
        composite = dialect.composite_of(function)
        if isinstance(composite, dialect.Reduce) and isinstance(arguments[0], Node):
            return graph.reshape(ops.reduction(composite.kind, arguments[0], composite.axes), shape)
        if isinstance(composite, dialect.Product):
            return ops.LIFTS["relax.matmul"](call, shape, dtype, *arguments[:2])
        if isinstance(composite, dialect.Softmax):
            return graph.Softmax(shape, dtype, (arguments[0],), len(shape) - 1, composite.logarithm)
        if isinstance(composite, dialect.Scan) and (counted := _as_count(composite, arguments)):
            return counted
        key = (call.args[0], _signature(arguments), shape)
        if key not in self.shared.parsed:
            self.shared.parsed[key] = parse.parse_map(function, *key[1:])
        if (body := self.shared.parsed[key]) is None or body.dtype != dtype:
            tracing.missed(
                [call.args[0].name_hint], "is neither fused nor vectorised", "it has loops of its own"
            )
            return None
        node = _map(shape, arguments, body)
        if isinstance(grid := composite, dialect.FakeQuantise):
            operand = next(x for x in arguments if isinstance(x, Node) and len(x.shape) == len(shape))
            return FakeQuantise(
                shape, dtype, (graph.reshape(operand, shape), node), grid.step, grid.first, grid.last
            )
        if isinstance(composite, dialect.Overwrite):
            return _as_overwrite(node) or node
        return graph.copy(node) if _is_pinned(function) else node

    def _overwrite(self, call: Any, shape: Shape, dtype: str) -> Node | None:
        """The converter's kernels take the tensor that they change last."""
        function, arguments = self._callee(call, IN_PLACE), self._arguments(call)
        if function is None or arguments is None or dialect.composite_of(function) is None:
            return None
        *arguments, target = arguments
        patch = parse.parse_patch(function, _signature(arguments), shape)
        if patch is None or patch.body.dtype != dtype or not isinstance(graph.storage(target), Input):
            return None
        return UpdateSlice(shape, dtype, (target, _map(patch.shape, arguments, patch.body)), patch.offsets)

    def _arguments(self, call: Any) -> list[Any] | None:
        if not isinstance(operands := call.args[1], relax.Tuple):
            return None
        arguments = [self._argument(field) for field in operands.fields]
        return None if None in arguments else arguments

    def _argument(self, value: Any) -> Node | Index | None:
        if isinstance(value.ty, tvm.ir.PrimType):
            is_dim = str(value.ty.dtype) == "int64" and not isinstance(value, tvm.ir.Call)
            return dims.from_tir(value) if is_dim else None
        return self._tensor(value)

    def _tensor(self, value: Any) -> Node | None:
        if not is_typed(value.ty):
            return None
        if isinstance(value, tvm.ir.GenericConst):
            return self.shared.constant(value)
        return self._variable(value) if isinstance(value, tvm.ir.Var) else None

    def _variable(self, var: relax.Var) -> Node:
        raise NotImplementedError

    def _shape(self, ty: relax.TensorType) -> Shape:
        return tuple(dims.size(dims.from_tir(dim)) for dim in ty.shape.values)


def _as_count(scan: dialect.Scan, arguments: Sequence[Any]) -> Map | None:
    """The running sum of one integer, as a map. It is how Keras makes a causal mask."""
    fill = next(iter(arguments), None)
    if not isinstance(fill, Map) or fill.body.op != "const" or "int" not in fill.dtype:
        return None
    if scan.kind != "sum" or scan.reverse:
        return None

    def total(*at: Index) -> Expr:
        return scalar.apply(
            "mul", scalar.cast(at[scan.axis] + (0 if scan.exclusive else 1), fill.dtype), fill.body
        )

    return graph.compute(fill.shape, total)


def _as_overwrite(node: Map) -> Overwrite | None:
    """None if it is small, or if an operand was known and is no longer read."""
    body, here = node.body, nests.positions(node.shape)
    if ix.estimate(node.size) < _SMALLEST_OVERWRITTEN or body.op != "guard":
        return None
    _, new, old = body.args
    if (new.op, old.op) != ("load", "load") or old.args != here or len(new.args) != len(here):
        return None
    base, update = node.inputs[old.data], node.inputs[new.data]
    offsets = tuple(i - index for i, index in zip(here, new.args, strict=True))
    if base.shape != node.shape or not all(map(encoding.is_encodable, offsets)):
        return None
    return Overwrite(node.shape, node.dtype, (base, update), ((0,) * len(here), offsets))


def _is_pinned(function: tirx.PrimFunc | None) -> bool:
    if function is None:
        return False
    if dialect.COMPOSITE in function.attrs:
        return dialect.PINNED in function.attrs
    return bool(function.attrs.get("op_pattern") == _NEVER_FUSED)


def _signature(arguments: Sequence[Node | Index]) -> tuple[Shape | Index, ...]:
    return tuple(x.shape if isinstance(x, Node) else x for x in arguments)


def _map(shape: Shape, arguments: Sequence[Any], body: Expr) -> Map:
    raw = Map(shape, body.dtype, tuple(arguments), body)
    return graph.compute(shape, lambda *_: graph.element_of(raw, nests.positions(shape)))


def is_typed(ty: Any) -> bool:
    known = isinstance(ty, relax.TensorType) and isinstance(ty.shape, relax.ShapeExpr)
    return known and str(ty.dtype) in parse.DTYPES and ty.vdevice is None


def op_name(value: Any) -> str | None:
    return value.op.name if isinstance(value, tvm.ir.Call) and isinstance(value.op, tvm.ir.Op) else None
