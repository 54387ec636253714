"""The builder's lowest layer: Relax bindings, symbols and run-time checks."""

import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import tvm
from tvm import relax, tirx

from .. import dialect
from ..errors import CHECK_CLOSE, CHECK_OPEN, GraphError
from ..runtime.text import printable
from ..symbolic import algebra as ix
from ..symbolic import dtypes, encoding, overflow
from ..tir.writer import int64
from . import dims
from .dims import Dim, Sym, Symbol
from .scope import Scope

ANY = relax.AnyType()
BOOL = tvm.ir.PrimType("bool")
_ASSERT_EQUAL = int64(0)  # the VM's MatchShapeCode::kAssertEqualToImm
# No memory holds as much, and a tensor may be `_SLACK` times larger before its size in bytes overflows.
_MOST_BYTES, _SLACK = 2**50, 2**10


class MayRaise(Exception):
    """Code that was to run ahead of its turn has turned out to need a check."""


class Emitter:
    def __init__(self) -> None:
        # Builders may share one, as those of a model's signatures do.
        self.module = relax.BlockBuilder()
        self.root = self.scope = Scope()
        # The node being converted: it names bindings, and errors at run time.
        self.node_name, self.node_op = "", ""
        self.speculating = False
        self._homes: dict[Any, Scope] = {}
        self._sources: dict[relax.Var, str] = {}
        self._symbols_of: dict[relax.Var, Sequence[Symbol]] = {}

    @contextmanager
    def inside(self, scope: Scope, *, speculating: bool = False) -> Iterator[Scope]:
        saved = self.scope, self.speculating
        self.scope, self.speculating = scope, speculating or self.speculating
        try:
            yield scope
        finally:
            self.scope, self.speculating = saved

    @contextmanager
    def converting(self, name: str, op: str) -> Iterator[None]:
        saved = self.node_name, self.node_op
        self.node_name, self.node_op = name, op
        try:
            yield
        finally:
            self.node_name, self.node_op = saved

    # Bindings

    def parameter(self, name: str, ty: Any, symbols: Sequence[Symbol] = ()) -> relax.Var:
        var = relax.Var(dialect.binding_name(name), ty)
        self._homes[var] = self.scope
        self._symbols_of[var] = symbols
        return var

    def bind(self, expr: relax.Expr, symbols: Sequence[Symbol] = ()) -> relax.Var:
        """Name a call whose operands are all leaves. `symbols` are those in its type."""
        expr = self.module.normalize(expr)
        var = self.parameter(self.node_name or "value", expr.ty, symbols)
        self.scope.bindings.append(relax.VarBinding(var, expr))
        return var

    def match(self, expr: relax.Expr, ty: Any, symbols: Sequence[Symbol] = ()) -> relax.Var:
        """Name `expr` as having the type, and define any symbol in it that is new."""
        var = self.parameter(self.node_name or "value", ty, symbols)
        self.scope.bindings.append(relax.MatchCast(var, self.module.normalize(expr), ty))
        return var

    def call_packed(self, name: str, *args: Any, returns: Any = ANY) -> relax.Var:
        """Call a function of TVM's runtime. Such calls keep their order and are never dropped."""
        return self.bind(relax.Call(relax.ExternFunc(name), list(args), ty_args=[returns]))

    def add_function(self, function: Any, name: str) -> relax.GlobalVar:
        if isinstance(function, tirx.PrimFunc):
            name = "tf_" + re.sub(r"\W", "_", name, flags=re.ASCII).lower()  # clear of C's own names
        return self.module.add_func(function, name)

    def define(
        self, name: str, parameters: Mapping[str, Any], body: Callable[..., relax.Expr], composite: str = ""
    ) -> relax.GlobalVar:
        """A helper function, made once. `body` gets the function itself, then its parameters."""
        if ("function", name) not in self.root.memo:
            with self.inside(Scope()) as scope, self.converting("result", ""):
                variables = [self.parameter(*parameter) for parameter in parameters.items()]
                declaration = relax.Function.create_empty(variables, ANY, is_pure=False)
                itself = self.add_function(declaration.with_attr(dialect.FUNCTION_NAME, name), name)
                sequence = self.module.normalize(self.sequence(scope, body(itself, *variables)))
            marks = {dialect.FUNCTION_NAME: name, **({dialect.COMPOSITE: composite} if composite else {})}
            function = relax.Function(variables, sequence, ANY, is_pure=False)
            self.module.update_func(itself, function.with_attr(marks))
            self.root.memo["function", name] = itself
        return self.root.memo["function", name]

    def sequence(self, scope: Scope, result: relax.Expr) -> relax.SeqExpr:
        """The body of a function: its pure runs are dataflow blocks, which TVM's passes optimise."""
        runs = itertools.groupby(scope.bindings, _is_pure)
        blocks = [(relax.DataflowBlock if pure else relax.BindingBlock)(list(run)) for pure, run in runs]
        return relax.SeqExpr(blocks, result)

    def arm(self, scope: Scope, result: relax.Expr) -> relax.SeqExpr:
        """One side of an If. FuseOps fails on a dataflow block in there."""
        return relax.SeqExpr([relax.BindingBlock(scope.bindings)], result)

    def null(self) -> relax.Var:
        return self.bind(relax.op.null_value())

    # Reaching outward

    def home(self, item: relax.Var | Symbol) -> Scope:
        return self._homes[item]

    def name_source(self, var: relax.Var, source: str) -> None:
        """Record the graph tensor that `var` is, to name the loop parameters that carry it."""
        self._sources.setdefault(var, source)

    def use(self, var: relax.Var) -> relax.Var:
        """`var` as the current function sees it."""
        source = self._sources.get(var) or dialect.node_name(var.name)
        self._capture_symbols(self._symbols_of[var])
        for scope in reversed(self._scopes_below(self._homes[var])):
            var = scope.capture(var, source)
        return var

    def outline(
        self, scope: Scope, result: relax.Expr, name: str, state: tuple[relax.Var, Any] | None = None
    ) -> tuple[relax.GlobalVar, list[relax.Expr]]:
        """A finished scope as a function of any loop's (state, its type) and of its captures; and those."""
        # A node may have become needless, such as the read of a row whose product was hoisted.
        body = relax.analysis.remove_all_unused(self.module.normalize(self.sequence(scope, result)))
        needed = set(relax.analysis.free_vars(body))
        scope.captured = {outer: inner for outer, inner in scope.captured.items() if inner in needed}
        parameters, arguments = list(scope.captured.values()), list(scope.captured)
        if scope.symbols:
            sizes = self.shape_expr([symbol.dim for symbol in scope.symbols])
            parameters.insert(0, relax.Var(f"{name}/sizes", relax.ShapeType(sizes.values)))
            arguments.insert(0, sizes)
        own, marks = ([], {}) if state is None else ([state[0]], {dialect.LOOP_STATE: state[1]})
        # With new variables, since each function must have its own.
        function = relax.Function([*own, *parameters], body, ANY, is_pure=False)
        function = relax.utils.copy_with_new_vars(function).with_attr({dialect.FUNCTION_NAME: name, **marks})
        return self.add_function(function, name), arguments

    def _scopes_below(self, home: Scope) -> list[Scope]:
        return list(itertools.takewhile(lambda scope: scope.depth > home.depth, self.scope.lineage()))

    def _capture_symbols(self, symbols: Iterable[Symbol]) -> None:
        for symbol in sorted(symbols, key=lambda symbol: symbol.serial):
            for scope in self._scopes_below(self._homes[symbol]):
                scope.symbols[symbol] = None

    # Symbols

    def new_symbol(self, name: str = "n", *, is_size: bool = True) -> Sym:
        """A symbol of this scope. The next type that mentions it must define it."""
        symbol = Symbol(name, is_size=is_size)
        self._homes[symbol] = self.scope
        return symbol.dim

    def prim(self, dim: Dim) -> tirx.Expr:
        self._capture_symbols(dims.symbols([dim]))
        return encoding.to_tir(dim, lambda sym: sym.data.var if sym.op == "size" else None)

    def shape_expr(self, shape: Sequence[Dim]) -> relax.ShapeExpr:
        return relax.ShapeExpr([self.prim(size) for size in shape])

    def tensor_type(self, shape: Sequence[Dim], dtype: str) -> relax.TensorType:
        pair = [2] if dtype in dtypes.COMPLEX else []
        return relax.TensorType(self.shape_expr([*shape, *pair]), dtypes.real(dtype))

    def symbols_from(self, shape: relax.Expr, count: int, *, is_size: bool = True) -> list[Dim]:
        """A new symbol for each element of a run-time shape."""
        symbols = [self.new_symbol(is_size=is_size) for _ in range(count)]
        self.match(shape, relax.ShapeType([self.prim(symbol) for symbol in symbols]))
        return list(symbols)

    def size(self, dim: Dim) -> Dim:
        """`dim` fit to be a tensor's: checked not to be negative, and if intricate, given a symbol."""
        if dims.is_simple(dim):
            return dim if isinstance(dim, Sym) else int(dim)
        if ("size", dim) not in self.scope.memo:
            self.require(overflow.product_below(2**63, dim), "a dimension would be too large")
            self.require(dim >= 0, "a dimension would be negative")
            # Through an opaque copy, or TVM would put the expression back and take it to be >= 0.
            hidden = relax.op.call_pure_packed(
                dialect.HIDE, self.shape_expr([dims.maximum(dim, 0)]), ty_args=relax.ShapeType(ndim=1)
            )
            (self.scope.memo["size", dim],) = self.symbols_from(self.bind(hidden), 1)
        return self.scope.memo["size", dim]

    # Memory

    def allocate(self, shape: Sequence[Dim], dtype: str) -> None:
        """Announce a new tensor. TVM computes its size in bytes unchecked, so that must not overflow."""
        self.scope.allocates = True
        for bound in ([*map(overflow.undivided, shape)], shape):
            unknown, scale = _bytes(bound, dtype)
            if isinstance(unknown, Sym) and scale <= _SLACK * self.scope.memo.get(("fits", unknown), 0):
                return
        fits = scale < _MOST_BYTES and overflow.product_below(_MOST_BYTES // dtypes.item_size(dtype), *shape)
        message = "the result is too large for any memory"
        if isinstance(fits, Sym):
            # This may run ahead of its turn, as the allocation that it guards does.
            self._raise_unless(self.shape_expr([fits]), self.locate(message))
        elif not fits:
            raise GraphError(message)
        self.note_allocated(shape, dtype)

    def note_allocated(self, shape: Sequence[Dim], dtype: str) -> None:
        """A tensor exists, so one of about its size needs no check."""
        unknown, scale = _bytes(shape, dtype)
        self.scope.memo["fits", unknown] = max(scale, self.scope.memo.get(("fits", unknown), 0))

    # Checks

    def require(self, condition: Dim, message: str) -> None:
        """Raise unless `condition` holds: now if that can be told, and else at run time."""
        if not isinstance(condition, Sym):
            if not condition:
                raise GraphError(message)
        elif ("holds", condition) not in self.scope.memo:
            self._check(self.shape_expr([condition]), self.locate(message))
            self.scope.memo["holds", condition] = True

    def require_flag(self, flag: relax.Expr, message: str) -> None:
        """Raise at run time unless the scalar tensor or integer `flag` is true."""
        value = self.call_packed(dialect.READ_FLAG, flag, returns=BOOL)
        self._check(self.call_packed(dialect.MAKE_SHAPE, value), self.locate(message))

    def fail(self, error: GraphError) -> None:
        """Raise at run time, here, an error that was found while converting."""
        self._check(self.shape_expr([0]), self.locate(str(error)))

    def forbid_speculation(self) -> None:
        if self.speculating:
            raise MayRaise

    def locate(self, message: str) -> str:
        """The message with the node's name, unless it has one."""
        if message.startswith("node '"):
            return message
        return f"node '{printable(self.node_name)}' ({printable(self.node_op)}): {message}"

    def _check(self, flag: relax.Expr, message: str) -> None:
        self.forbid_speculation()
        self._raise_unless(flag, message)

    def _raise_unless(self, flag: relax.Expr, message: str) -> None:
        """Raise unless the shape `flag` is (1,)."""
        self.call_packed(dialect.ASSERT, flag, self.null(), int64(1), _ASSERT_EQUAL, int64(1), _text(message))


def _bytes(shape: Sequence[Dim], dtype: str) -> tuple[Dim, int]:
    """A tensor's size, as the part that is unknown and the number that it is multiplied by."""
    size = dims.product(shape) * dtypes.item_size(dtype)
    if not isinstance(size, Sym):
        return 1, size
    scale = math.gcd(*ix.terms(size).values())
    return size // scale, scale


def _is_pure(binding: relax.Binding) -> bool:
    """To Relax a write in place is pure, and FuseOps would move it ahead of a read."""
    value = binding.value
    writes = isinstance(value, tvm.ir.Call) and getattr(value.op, "name", "") == "relax.call_tir_inplace"
    return not (writes or isinstance(value, relax.If) or relax.analysis.contains_impure_call(value))


def _text(message: str) -> tvm.ir.StringImm:
    return tvm.ir.StringImm(CHECK_OPEN + message.encode(errors="replace").decode() + CHECK_CLOSE)
