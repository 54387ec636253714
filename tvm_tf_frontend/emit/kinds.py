"""What stays known of a value that comes from one of several places.

The results of two branches, or of two iterations of a loop, are joined into a `Kind`. Each value is then
*boxed* as one Relax expression, and *unboxed* on the other side, with new symbols for what was lost.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Protocol

import tvm
from tvm import relax

from .. import dialect
from ..errors import UnsupportedError
from ..symbolic import algebra as ix
from ..symbolic import dtypes, overflow
from ..tir.writer import int64
from . import buffers, spans
from .dims import Dim
from .spans import Spans
from .values import Dense, Maybe, Opaque, Resource, Tensor, TensorList, Value

Partial = tuple[Dim | None, ...]
Forget = Callable[[Dim | None], Dim | None]


class Kind(Protocol):
    def join(self, other: Any) -> "Kind": ...

    def forget(self, hidden: Forget) -> "Kind":
        """Without the dims for which `hidden` gives None."""

    def box(self, b: Any, value: Any) -> relax.Expr: ...

    def unbox(self, b: Any, var: relax.Var) -> Any: ...


@dataclass(frozen=True)
class TensorKind:
    dtype: str
    shape: Partial
    # A scalar that is known not to be negative travels as a symbol: a loop's counter needs no kernel.
    is_count: bool = False
    # For Spans, whose box is packed: a tuple of the spans and the heap's box.
    heap: "TensorKind | None" = None

    def join(self, other: "TensorKind") -> "TensorKind":
        if len(self.shape) != len(other.shape):
            raise UnsupportedError(
                f"a value has rank {len(self.shape)} on one path and {len(other.shape)} on another; "
                "ranks must be known"
            )
        if (self.heap is None) != (other.heap is None):
            raise UnsupportedError("a value is ragged on one path and not on another")
        shape, heap = _common(self.shape, other.shape), join(self.heap, other.heap)
        return TensorKind(self.dtype, shape, self.is_count and other.is_count, heap)

    def forget(self, hidden: Forget) -> "TensorKind":
        return replace(
            self, shape=tuple(map(hidden, self.shape)), heap=self.heap and self.heap.forget(hidden)
        )

    def box(self, b: Any, value: Tensor) -> relax.Expr:
        if self.heap:
            packed = spans.pack(b, value)
            return b.bind(relax.Tuple([b.expr(packed.spans), self.heap.box(b, packed.heap)]))
        return b.shape_expr(b.ints(value)) if self.is_count else b.expr(value)

    def unbox(self, b: Any, var: relax.Var) -> Tensor:
        if self.is_count:
            return b.constant(b.symbols_from(var, 1, is_size=False)[0], self.dtype)
        if self.heap:
            own = TensorKind("int64", self.shape).unbox(b, field(b, var, 0))
            return spans.over(self.heap.unbox(b, field(b, var, 1)), own, self.dtype, is_packed=True)
        shape = [b.new_symbol() if size is None else size for size in self.shape]
        b.note_allocated(shape, self.dtype)
        return b.typed(var, shape, self.dtype)


@dataclass(frozen=True)
class ListKind:
    dtype: str
    length: Dim | None
    declared: Partial | None
    element: Any
    # Whether on every path the list is dense or has nothing in it.
    may_be_dense: bool = False

    @property
    def is_dense(self) -> bool:
        known = self.length is not None and isinstance(self.element, TensorKind)
        return self.may_be_dense and known and None not in self.element.shape and not self.element.heap

    def join(self, other: "ListKind") -> "ListKind":
        mine, theirs = self.declared, other.declared
        declared = (
            None if mine is None or theirs is None or len(mine) != len(theirs) else _common(mine, theirs)
        )
        length = self.length if self.length == other.length else None
        element, may_be_dense = join(self.element, other.element), self.may_be_dense and other.may_be_dense
        return ListKind(self.dtype, length, declared, element, may_be_dense)

    def forget(self, hidden: Forget) -> "ListKind":
        declared = self.declared and tuple(map(hidden, self.declared))
        element = self.element and self.element.forget(hidden)
        return replace(self, length=hidden(self.length), declared=declared, element=element)

    def box(self, b: Any, value: TensorList) -> relax.Expr:
        if self.is_dense:
            dense = value.dense or buffers.new_dense(b, value.length, self.element.shape, self.dtype)
            return b.bind(relax.Tuple([b.expr(dense.rows), b.expr(dense.written)]))
        return b.bind(relax.Tuple([b.use(b.own(value).items), b.shape_expr([value.length])]))

    def unbox(self, b: Any, var: relax.Var) -> TensorList:
        length = b.symbols_from(field(b, var, 1), 1)[0] if self.length is None else self.length
        values = TensorList(self.dtype, length, declared=self.declared, element=self.element)
        if self.is_dense:
            rows = b.typed(field(b, var, 0), [length, *self.element.shape], self.dtype)
            return replace(values, dense=Dense(rows, b.typed(field(b, var, 1), [length], "int8")))
        return replace(values, items=field(b, var, 0))


@dataclass(frozen=True)
class MaybeKind:
    kinds: tuple[Kind, ...] | None

    def join(self, other: "MaybeKind") -> "MaybeKind":
        if self.kinds is None or other.kinds is None:
            return other if self.kinds is None else self
        return MaybeKind(tuple(map(join, self.kinds, other.kinds)))

    def forget(self, hidden: Forget) -> "MaybeKind":
        return MaybeKind(self.kinds and tuple(kind.forget(hidden) for kind in self.kinds))

    def box(self, b: Any, value: Maybe) -> relax.Expr:
        return b.bind(relax.Tuple([b.use(value.payload), b.shape_expr([value.present])]))

    def unbox(self, b: Any, var: relax.Var) -> Maybe:
        return Maybe(b.symbols_from(field(b, var, 1), 1)[0] > 0, field(b, var, 0), self.kinds)


@dataclass(frozen=True)
class EitherKind:
    """What an Optional holds, by the branch that filled it.

    The branches of a differentiated If share Optionals for values of unlike types, and each branch of
    the gradient reads what its counterpart wrote.
    """

    options: tuple[tuple[int, Any], ...]

    def join(self, other: "EitherKind") -> "EitherKind":
        mine, theirs = dict(self.options), dict(other.options)
        ways = sorted(mine.keys() | theirs.keys())
        return EitherKind(tuple((way, _join_alike(mine.get(way), theirs.get(way))) for way in ways))

    def forget(self, hidden: Forget) -> "EitherKind":
        return EitherKind(tuple((way, kind.forget(hidden)) for way, kind in self.options))

    def seen_from(self, way: int) -> Kind:
        """One kind for all the options if there is one, and else that of the reader's counterpart."""
        try:
            return self._merged()
        except UnsupportedError:
            return dict(self.options).get(way, self)

    def box(self, b: Any, value: Any) -> relax.Expr:
        return kind_of(value).box(b, value)

    def unbox(self, b: Any, var: relax.Var) -> Any:
        return self._merged().unbox(b, var)

    def _merged(self) -> Kind:
        return reduce(_join_alike, (kind for _, kind in self.options))


def _join_alike(a: Any, b: Any) -> Any:
    if a and b and getattr(a, "dtype", None) != getattr(b, "dtype", None):
        raise UnsupportedError("an optional holds values of different types on different paths")
    return join(a, b)


@dataclass(frozen=True)
class OpaqueKind:
    dtype: str
    shape: Any

    def join(self, other: "OpaqueKind") -> "OpaqueKind":
        same_rank = None not in (self.shape, other.shape) and len(self.shape) == len(other.shape)
        return OpaqueKind(self.dtype, _common(self.shape, other.shape) if same_rank else None)

    def forget(self, hidden: Forget) -> "OpaqueKind":
        return self

    def box(self, b: Any, value: Opaque) -> relax.Expr:
        return b.use(value.var)

    def unbox(self, b: Any, var: relax.Var) -> Opaque:
        return Opaque(self.dtype, var, self.shape)


@dataclass(frozen=True)
class HandleKind:
    resource: Resource

    def join(self, other: "HandleKind") -> "HandleKind":
        if self.resource is not other.resource:
            raise UnsupportedError(
                f"a handle is '{self.resource.name}' on one path and '{other.resource.name}' on another"
            )
        return self

    def forget(self, hidden: Forget) -> "HandleKind":
        return self

    def box(self, b: Any, value: Resource) -> relax.Expr:
        return b.null()

    def unbox(self, b: Any, var: relax.Var) -> Resource:
        return self.resource


def kind_for(dtype: str, shape: Partial) -> TensorKind:
    """The kind of a tensor of numbers or strings that comes from outside."""
    return TensorKind(dtype, shape, heap=TensorKind("uint8", (None,)) if dtype == "string" else None)


def kind_of(value: Value, *, compact: bool = False) -> Any:
    """With `compact`, counts and lists get cheaper boxes, which differ from those of wider kinds."""
    match value:
        case Spans():
            heap = replace(kind_of(value.heap), shape=(None, *value.heap.shape[1:]))
            return TensorKind(value.dtype, value.shape, heap=heap)
        case Tensor():
            return TensorKind(value.dtype, value.shape, compact and _is_count(value))
        case TensorList():
            may_be_dense = compact and (value.element is None or (bool(value.dense) and not value.shared))
            return ListKind(value.dtype, value.length, value.declared, value.element, may_be_dense)
        case Maybe():
            return MaybeKind(value.kinds)
        case Opaque():
            return OpaqueKind(value.dtype, value.shape)
    return HandleKind(value)


def layout_of(kinds: Sequence[Kind]) -> tvm.ir.TupleType:
    """The type of a tuple of boxes, as far as it is the same for all values of these kinds."""
    return tvm.ir.TupleType([*map(_box_type, kinds)])


def _box_type(kind: Kind) -> Any:
    count = relax.ShapeType(ndim=1)
    if isinstance(kind, TensorKind) and kind.heap:
        return layout_of([TensorKind("int64", kind.shape), kind.heap])
    if isinstance(kind, TensorKind):
        rank = len(kind.shape) + (kind.dtype in dtypes.COMPLEX)
        return count if kind.is_count else relax.TensorType(dtype=dtypes.real(kind.dtype), ndim=rank)
    if isinstance(kind, ListKind) and kind.is_dense:
        return layout_of([TensorKind(kind.dtype, (None, *kind.element.shape)), TensorKind("int8", (None,))])
    any_type = relax.AnyType()
    return tvm.ir.TupleType([any_type, count]) if isinstance(kind, ListKind | MaybeKind) else any_type


def join(a: Any, b: Any) -> Any:
    """None is the kind of no value at all."""
    if a is None or b is None:
        return a or b
    if type(a) is not type(b):
        raise UnsupportedError("a value is of different types on different paths")
    return a.join(b)


def field(b: Any, boxed: relax.Var, position: int) -> relax.Var:
    """An element of a tuple whose Relax type is not known."""
    return b.call_packed(dialect.FIELD, b.use(boxed), int64(position))


def _is_count(tensor: Tensor) -> bool:
    """Whether it is an integer that is not negative, and far from wrapping round."""
    if tensor.shape != () or tensor.dtype not in ("int32", "int64") or tensor.known is None:
        return False
    exact, assumed = overflow.unwrap(tensor.known.item())
    return 0 <= ix.interval(exact)[0] < 2**30 and all(overflow.largest_coefficient(x) == 1 for x in assumed)


def _common(a: Sequence[Dim | None], b: Sequence[Dim | None]) -> Partial:
    return tuple(x if x == y else None for x, y in zip(a, b, strict=True))
