"""Reading a PrimFunc that computes each element of one output by itself, as a Map."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tvm
from tvm import s_tir, tirx

from ...symbolic import algebra as ix
from ...symbolic import dtypes, encoding
from ...symbolic.algebra import Expr, Index, Shape
from ..ir import dims, nests, scalar

# Branches may nest, and the generators recurse into them.
_MOST_BRANCHES = 32

BINARY = {
    tirx.Add: "add", tirx.Sub: "sub", tirx.Mul: "mul", tirx.Div: "div", tirx.Mod: "mod",
    tirx.FloorDiv: "floordiv", tirx.FloorMod: "floormod", tirx.Min: "min", tirx.Max: "max",
    tirx.EQ: "eq", tirx.NE: "ne", tirx.LT: "lt", tirx.LE: "le", tirx.GT: "gt", tirx.GE: "ge",
    tirx.And: "and", tirx.Or: "or", tirx.BitwiseAnd: "and", tirx.BitwiseOr: "or", tirx.BitwiseXor: "xor",
    tirx.LShift: "shl", tirx.RShift: "shr",
}  # fmt: skip
_RING = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_COMPARISONS: dict[str, Callable[[Any, Any], Index]] = {
    "lt": scalar.lt,
    "le": lambda a, b: scalar.nonnegative(b - a),
}
# TIR's intrinsics that have the name and meaning of a C function.
INTRINSICS = frozenset(
    {"exp", "exp2", "log", "log2", "log10", "log1p", "sqrt", "pow", "hypot", "erf", "fmod", "nextafter"}
    | {
        "sin",
        "cos",
        "tan",
        "asin",
        "acos",
        "atan",
        "atan2",
        "sinh",
        "cosh",
        "tanh",
        "asinh",
        "acosh",
        "atanh",
    }
    | {"fabs", "floor", "ceil", "trunc", "nearbyint", "copysign", "isnan", "popcount"}
)
DTYPES = frozenset(
    {"bool", "float16", "bfloat16", "float32", "float64"}
    | {f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
)


class Patch(NamedTuple):
    """A map, and where it begins in a larger tensor."""

    shape: Shape
    offsets: Shape
    body: Expr


class _NotAMap(Exception):
    pass


def domain(function: tirx.PrimFunc) -> tuple[list[tirx.For], s_tir.SBlockRealize] | None:
    """The loops and the block of a function that is one perfect nest of independent iterations."""
    body, nest = function.body, []
    if not isinstance(body, s_tir.SBlockRealize) or body.block.alloc_buffers or body.block.match_buffers:
        return None
    if not body.block.iter_vars and isinstance(body.block.body, tirx.For | s_tir.SBlockRealize):
        body = body.block.body
    while isinstance(body, tirx.For):
        nest.append(body)
        body = body.body
    if not isinstance(body, s_tir.SBlockRealize) or not isinstance(body.predicate, tirx.IntImm):
        return None
    block = body.block
    independent = all(axis.iter_type == tirx.IterVar.DataPar for axis in block.iter_vars)
    plain = block.init is None and not block.alloc_buffers and not block.match_buffers
    return (nest, body) if independent and plain and body.predicate.value else None


def parse_map(function: tirx.PrimFunc, arguments: Sequence[Shape | Index], shape: Shape) -> Expr | None:
    """The body, whose loads' slots are places among `arguments`: a shape for a tensor, else an index."""
    return _parse(function, arguments, shape, _Parser.whole)


def parse_patch(function: tirx.PrimFunc, arguments: Sequence[Shape | Index], shape: Shape) -> Patch | None:
    """Likewise, for a function that writes only a box of its output."""
    return _parse(function, arguments, shape, _Parser.patch)


def _parse(
    function: tirx.PrimFunc, arguments: Sequence[Shape | Index], shape: Shape, read: Callable[..., Any]
) -> Any:
    found = domain(function)
    if found is None or len(function.params) != len(arguments) + 1:
        return None
    try:
        return read(_Parser(function, arguments, shape), found[1].block)
    except (_NotAMap, RecursionError):
        return None


def _opened(value: Expr) -> Index:
    """The sums and products that a kernel writes in an index are an index's, and cannot overflow."""
    if value.op in _RING:
        return _RING[value.op](*map(_opened, value.args))
    return scalar.as_index(value)


class _Parser:
    def __init__(self, function: tirx.PrimFunc, arguments: Sequence[Shape | Index], shape: Shape) -> None:
        self.output, self.shape = function.params[-1], shape
        self.slots: dict[Any, int] = {}
        self.values: dict[Any, Expr] = {}
        # What is computed from loaded values. It may overflow, so the algebra of indices does not apply.
        self.data: set[Expr] = set()
        for slot, (param, argument) in enumerate(zip(function.params, [*arguments, shape], strict=True)):
            if not isinstance(argument, tuple):
                self.values[param] = scalar.cast(argument, str(param.ty.dtype))
                continue
            self.slots[param] = slot
            for dim, size in zip(param.shape, argument, strict=True):
                if isinstance(dim, tvm.ir.Var):
                    self.values.setdefault(dim, scalar.cast(size, str(dim.ty.dtype)))
        del self.slots[self.output]

    def whole(self, block: s_tir.SBlock) -> Expr:
        bindings, store = self._statements(block)
        extents = {axis.var: self.index(axis.dom.extent) for axis in block.iter_vars}
        for index, position, size in zip(store.indices, nests.positions(self.shape), self.shape, strict=True):
            if not dims.same(extents.pop(index, 1 if isinstance(index, tirx.IntImm) else -1), size):
                raise _NotAMap
            self.values[index] = scalar.cast(position, str(index.ty.dtype))
        for var, size in extents.items():
            if size != 1:
                raise _NotAMap
            self.values[var] = scalar.const(0, str(var.ty.dtype))
        return self._stored(bindings, store)

    def patch(self, block: s_tir.SBlock) -> Patch:
        bindings, store = self._statements(block)
        shape = tuple(dims.size(self.index(axis.dom.extent)) for axis in block.iter_vars)
        if len(shape) != len(store.indices):
            raise _NotAMap
        at = nests.positions(shape)
        self.values.update(
            {axis.var: scalar.as_value(i) for axis, i in zip(block.iter_vars, at, strict=True)}
        )
        body = self._stored(bindings, store)
        offsets = tuple(self.index(index) - i for index, i in zip(store.indices, at, strict=True))
        if not all(map(encoding.is_encodable, offsets)):
            raise _NotAMap
        return Patch(shape, offsets, body)

    def _statements(self, block: s_tir.SBlock) -> tuple[list[tirx.Bind], tirx.BufferStore]:
        *bindings, store = block.body.seq if isinstance(block.body, tirx.SeqStmt) else [block.body]
        is_store = isinstance(store, tirx.BufferStore) and store.buffer.same_as(self.output)
        if not is_store or not all(isinstance(binding, tirx.Bind) for binding in bindings):
            raise _NotAMap
        return bindings, store

    def _stored(self, bindings: Sequence[tirx.Bind], store: tirx.BufferStore) -> Expr:
        for binding in bindings:
            self.values[binding.var] = self.value(binding.value)
        body = self.value(store.value)
        if sum(value.op == "guard" for value in ix.walk(body)) > _MOST_BRANCHES:
            raise _NotAMap
        return body

    def index(self, source: Any) -> Index:
        return _opened(scalar.cast(self.value(source), "int64"))

    def value(self, source: Any) -> Expr:
        # Literals hash by their value, whatever their type.
        if isinstance(source, tirx.IntImm | tirx.FloatImm):
            return scalar.const(source.value, str(source.ty.dtype))
        if source not in self.values:
            dtype = str(getattr(source.ty, "dtype", None))
            if dtype not in DTYPES:
                raise _NotAMap
            value = self.values[source] = scalar.as_value(self._convert(source, dtype))
            if value.op == "load" or any(arg in self.data for arg in ix.children(value)):
                self.data.add(value)
        return self.values[source]

    def _convert(self, source: Any, dtype: str) -> Index:
        if isinstance(source, tvm.ir.TensorLoad) and source.source in self.slots:
            return scalar.load(self.slots[source.source], map(self.index, source.indices), dtype)
        if decoded := encoding.decode(source):
            function, operands = decoded[0], [*map(self.value, decoded[1])]
            if all(map(self._is_index, operands)):
                return function(*map(scalar.as_index, operands))
        if type(source) in BINARY:
            return self._binary(BINARY[type(source)], self.value(source.a), self.value(source.b))
        if isinstance(source, tirx.Not | tirx.BitwiseNot):
            return scalar.apply("not", self.value(source.a))
        if isinstance(source, tirx.Cast):
            return scalar.cast(self.value(source.value), dtype)
        if isinstance(source, tirx.Select):
            condition, a, b = map(self.value, (source.condition, source.true_value, source.false_value))
            return scalar.select(condition, a, b)
        if isinstance(source, tvm.ir.Call) and isinstance(source.op, tvm.ir.Op):
            return self._call(source.op.name.split(".")[-1], list(source.args), dtype)
        raise _NotAMap

    def _binary(self, op: str, a: Expr, b: Expr) -> Index:
        if op in ("gt", "ge"):
            op, a, b = {"gt": "lt", "ge": "le"}[op], b, a
        if op in _COMPARISONS and self._is_index(a) and self._is_index(b):
            return _COMPARISONS[op](scalar.as_index(a), scalar.as_index(b))
        return scalar.apply(op, a, b)

    def _is_index(self, value: Expr) -> bool:
        if value.op == "const":
            return value.dtype == "int64" and abs(value.data) < 2**31
        return value.dtype == "int64" and value not in self.data and value.op not in BINARY.values()

    def _call(self, name: str, args: list[Any], dtype: str) -> Expr:
        if name == "call_pure_extern" and dtype in ("float32", "float64"):
            symbol, *args = args
            if dtype == "float32" and not symbol.value.endswith("f"):
                raise _NotAMap
            return scalar.call(
                symbol.value[:-1] if dtype == "float32" else symbol.value, *self._alike(args, dtype)
            )
        operands = [self.value(arg) for arg in args]
        if name == "if_then_else":
            return scalar.guard(*operands)
        if name == "reinterpret":
            return scalar.reinterpret(operands[0], dtype)
        if name == "rsqrt":
            return scalar.apply("div", 1, scalar.call("sqrt", *operands))
        if name == "sigmoid":
            return scalar.sigmoid(*operands)
        if name in INTRINSICS and dtypes.is_float(operands[0].dtype) != (name == "popcount"):
            return scalar.call(name, *operands)
        raise _NotAMap

    def _alike(self, args: Sequence[Any], dtype: str) -> list[Expr]:
        operands = [self.value(arg) for arg in args]
        if not operands or any(operand.dtype != dtype for operand in operands):
            raise _NotAMap
        return operands
