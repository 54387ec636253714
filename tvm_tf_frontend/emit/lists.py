"""Lists of tensors, in which a read or a write takes constant time.

A list is changed in place unless it is `shared`; the walker marks it so at every use but the last.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tvm import relax

from .. import dialect
from ..errors import GraphError, UnsupportedError
from ..symbolic import dtypes
from . import buffers, dims, spans
from .control import Control
from .dims import Dim
from .emitter import ANY
from .kinds import EitherKind, Partial, TensorKind, field, join, kind_for, kind_of
from .spans import Spans
from .values import Dense, Maybe, Tensor, TensorList

_UNKNOWN_SHAPE = "an element that was never written is needed, and its shape is not known"


def new(b: Control, dtype: str, length: Dim = 0, declared: Partial | None = None) -> TensorList:
    """A list none of whose elements is written."""
    if dtype not in dtypes.NUMERIC | {"string", "variant"}:
        raise UnsupportedError(f"a list of {dtype} cannot be compiled")
    return TensorList(dtype, b.size(length), b.call_packed(dialect.LIST_NEW), declared=declared)


def from_rows(b: Control, rows: Tensor, declared: Partial | None = None) -> TensorList:
    b.require(rows.rank > 0, "a scalar cannot be made a list")
    if declared is not None:
        rows = b.with_shape(
            rows, [None, *map(_certain, declared)], "the rows do not have the list's element shape"
        )
    return TensorList(rows.dtype, rows.shape[0], rows=rows, declared=declared, element=_row_kind(rows))


def numbered(b: Control, positions: Tensor) -> Tensor:
    """The one tensor 0, 1, 2... of that length. To gather or scatter by it is to stack or unstack."""
    return b.scope.memo.setdefault(("positions", positions.size, positions.dtype), positions)


def own(b: Control, values: TensorList) -> TensorList:
    """The list as a dict that may be changed in place."""
    if values.items is not None and not values.shared:
        return values
    return replace(values, items=_copy(b, values, values.length).items, rows=None, dense=None, shared=False)


def has(b: Control, values: TensorList, index: Dim) -> Dim:
    """Whether the element has been written."""
    if values.dense:
        return buffers.is_written(b, values.dense, index)
    if values.items is None or values.element is None:
        return values.items is None
    count = b.call_packed(dialect.LIST_HAS, b.use(values.items), b.prim(index))
    return b.symbols_from(b.call_packed(dialect.MAKE_SHAPE, count), 1)[0] > 0


def get(b: Control, values: TensorList, index: Dim, requested: Partial | None = None) -> Any:
    """An element. One that was never written is zeros."""
    _require_position(b, values, index)
    if _holds_its_zeros(values, requested):
        return _load(b, values, index)
    (element,) = b.branch(
        has(b, values, index), lambda: [_load(b, values, index)], lambda: [_zeros(b, values, requested)]
    )
    return element


def put(b: Control, values: TensorList, index: Dim, element: Any, *, grow: bool = False) -> TensorList:
    if grow:
        values = resize(b, values, dims.maximum(values.length, index + 1), shrinks=False)
    _require_position(b, values, index)
    element = _as_declared(b, values, element)
    if not grow and _fits_dense(b, values, element):
        return _store_dense(b, values, index, element)
    return _store(b, own(b, values), index, element)


def push(b: Control, values: TensorList, element: Any) -> TensorList:
    longer = _store(b, own(b, values), values.length, _as_declared(b, values, element))
    return replace(longer, length=values.length + 1)


def pop(b: Control, values: TensorList, requested: Partial | None = None) -> tuple[TensorList, Any]:
    b.require(values.length > 0, "the list is empty")
    values = own(b, values)
    last = b.size(values.length - 1)
    element = get(b, values, last, requested)
    b.call_packed(dialect.LIST_ERASE, b.use(values.items), b.prim(last))
    return replace(values, length=last), element


def resize(b: Control, values: TensorList, length: Dim, *, shrinks: bool = True) -> TensorList:
    if length == values.length:
        return values
    length = b.size(length)
    kept = _copy(b, values, dims.minimum(length, values.length)) if shrinks else own(b, values)
    return replace(values, items=kept.items, rows=None, dense=None, length=length, shared=False)


def stack(b: Control, values: TensorList, requested: Partial | None = None) -> Tensor:
    if values.dense and _holds_its_zeros(values, requested):
        return buffers.read_rows(b, values.dense.rows, 0, values.length)
    return values.rows or _gather(b, values, values.length, lambda i: i, requested)


def gather(b: Control, values: TensorList, indices: Tensor, requested: Partial | None = None) -> Tensor:
    if _counts_up_to(b, indices, values.length):
        return stack(b, values, requested)
    return _gather(b, values, indices.size, _reader(b, indices), requested)


def scatter(
    b: Control,
    values: TensorList,
    indices: Tensor,
    rows: Tensor,
    write: Callable[[TensorList, Dim, Tensor], TensorList],
) -> TensorList:
    """`write` each row at its index."""
    b.require(rows.rank > 0, "a scalar has no rows to write")
    count = b.unify(indices.size, rows.shape[0], "there must be one index for each row")
    if values.element is None and _counts_up_to(b, indices, values.length):
        return from_rows(b, rows, values.declared)
    index = _reader(b, indices)
    # Should there be no rows, the list has still learnt the shape of its elements.
    start = replace(values, element=join(values.element, _row_kind(rows)))
    return b.for_loop(count, [start], lambda i, values: [write(values, index(i), b.row(rows, i))])[0]


def split(
    b: Control,
    values: TensorList,
    whole: Tensor,
    lengths: Tensor,
    write: Callable[[TensorList, Dim, Tensor], TensorList],
) -> TensorList:
    """`write` consecutive runs of rows at 0, 1, 2..."""
    b.require(whole.rank > 0, "a scalar cannot be split")
    length = _reader(b, lengths)

    def step(i: Dim, values: TensorList, offset: Tensor) -> list[Any]:
        start, count = b.integer(offset), b.size(length(i))
        b.require(start + count <= whole.shape[0], "the lengths must add up to the number of rows")
        return [write(values, i, b.slice_axis(whole, 0, start, count)), b.constant(start + count, "int64")]

    values, end = b.for_loop(lengths.size, [values, b.constant(0, "int64")], step)
    b.unify(b.integer(end), whole.shape[0], "the lengths must add up to the number of rows")
    return values


def concat(b: Control, values: TensorList, requested: Partial | None = None) -> tuple[Tensor, Tensor]:
    """The elements joined along their first axis, and how long each is."""
    known = element_shape(values, requested)
    b.require(known != (), "scalars cannot be concatenated")
    tail = _shape_from_first(b, values, values.length, lambda i: i, requested, skip=1)
    return _concatenate(b, values.length, lambda i: get(b, values, i, requested), _like(values), tail)


def element_shape(values: TensorList, requested: Partial | None = None) -> Partial | None:
    """All that is known of it. A dim that the graph declared may turn out to be -1."""
    seen = values.element.shape if isinstance(values.element, TensorKind) else None
    shapes = [shape for shape in (seen, values.declared, requested) if shape is not None]
    if not shapes:
        return None
    if len(set(map(len, shapes))) > 1:
        raise GraphError(
            f"the elements cannot have all of the shapes {', '.join(str(list(s)) for s in shapes)}"
        )
    return tuple(_most_certain(options) for options in zip(*shapes, strict=True))


def zeros_like(b: Control, value: Any) -> Any:
    if isinstance(value, Tensor):
        return b.full(value.shape, 0, value.dtype)
    if isinstance(value, Maybe):
        return _combine_optional(b, value, lambda: [zeros_like(b, item) for item in unwrap(b, value)])
    zeros = new(b, value.dtype, value.length, element_shape(value))
    if zeros.declared is not None and None not in map(_certain, zeros.declared):
        return zeros
    return _for_each(
        b, value, value.length, zeros, lambda i, zeros: put(b, zeros, i, zeros_like(b, _load(b, value, i)))
    )


def add(b: Control, x: Any, y: Any) -> Any:
    """The sum of two gradients."""
    if isinstance(x, Tensor):
        return b.add(x, y)
    if isinstance(x, Maybe):
        return _combine_optional(
            b, x, lambda: [add(b, *pair) for pair in zip(unwrap(b, x), unwrap(b, y), strict=True)]
        )
    b.unify(x.length, y.length, "lists that are added must have one length")
    return _for_each(b, y, y.length, x, lambda i, total: accumulate(b, total, i, _load(b, y, i)))


def accumulate(b: Control, values: TensorList, index: Dim, element: Any) -> TensorList:
    (total,) = b.branch(
        has(b, values, index), lambda: [add(b, _load(b, values, index), element)], lambda: [element]
    )
    return put(b, values, index, total)


def wrap(b: Control, items: Sequence[Any], way: int = -1) -> Maybe:
    """`way` is the index of the branch that this is in, if any."""
    kinds = tuple(EitherKind(((way, kind_of(item)),)) for item in items)
    return Maybe(
        True, b.bind(relax.Tuple([kind.box(b, item) for kind, item in zip(kinds, items, strict=True)])), kinds
    )


def nothing(b: Control) -> Maybe:
    return Maybe(False, b.null(), None)


def unwrap(b: Control, optional: Maybe, way: int = -1) -> list[Any]:
    b.require(optional.present if optional.kinds is not None else False, "the optional has no value")
    kinds = (kind.seen_from(way) for kind in optional.kinds or ())
    return [_unbox(b, kind, field(b, optional.payload, n)) for n, kind in enumerate(kinds)]


def _combine_optional(b: Control, optional: Maybe, items: Callable[[], list[Any]]) -> Maybe:
    return b.branch(optional.present, lambda: [wrap(b, items())], lambda: [nothing(b)])[0]


def _require_position(b: Control, values: TensorList, index: Dim) -> None:
    b.require((index >= 0) & (index < values.length), "the index is outside the list")


def _load(b: Control, values: TensorList, index: Dim) -> Any:
    if values.dense:
        return b.reshape(buffers.read_rows(b, values.dense.rows, index, 1), values.element.shape)
    if values.rows:
        return b.row(values.rows, index)
    return _unbox(b, values.element, b.call_packed(dialect.LIST_GET, b.use(values.items), b.prim(index)))


def _unbox(b: Control, kind: Any, boxed: relax.Var) -> Any:
    value = kind.unbox(b, boxed)
    return replace(value, shared=True) if isinstance(value, TensorList) else value  # its container keeps it


def _as_declared(b: Control, values: TensorList, element: Any) -> Any:
    if not isinstance(element, Tensor) or values.declared is None:
        return element
    shape = [*map(_certain, values.declared)]
    return b.with_shape(element, shape, "the value does not have the list's element shape")


def _fits_dense(b: Control, values: TensorList, element: Any) -> bool:
    """A list becomes dense with its first element, if that comes in a loop."""
    if not isinstance(element, Tensor) or isinstance(element, Spans) or 0 in element.shape:
        return False
    if values.dense:
        return not values.shared and element.shape == values.element.shape
    return values.element is None and b.scope.loop is not None


def _holds_its_zeros(values: TensorList, requested: Partial | None) -> bool:
    """Whether a dense list's blank rows are what stands for an element that was never written."""
    return values.dense is not None and element_shape(values, requested) == values.element.shape


def _store_dense(b: Control, values: TensorList, index: Dim, element: Tensor) -> TensorList:
    old = values.dense or buffers.new_dense(b, values.length, element.shape, values.dtype)
    rows = buffers.write_rows(b, old.rows, index, b.expand_dims(element, 0))
    written = buffers.write_rows(b, old.written, index, b.constant([1], "int8"))
    return replace(values, items=None, dense=Dense(rows, written), element=kind_of(element), shared=False)


def _store(b: Control, values: TensorList, index: Dim, element: Any) -> TensorList:
    kind = kind_of(element)
    # Through a function: TVM's memory planner would reuse a tensor given straight to the runtime.
    store = b.define(
        "store_element",
        {"items": ANY, "index": ANY, "element": ANY},
        lambda _, *arguments: b.call_packed(dialect.LIST_SET, *arguments),
    )
    b.bind(store(b.use(values.items), b.prim(index), kind.box(b, element)))
    return replace(values, element=join(values.element, kind))


def _zeros(b: Control, values: TensorList, requested: Partial | None) -> Tensor:
    shape: Any = element_shape(values, requested)
    if shape is None or None in shape or values.dtype == "variant":
        raise GraphError(_UNKNOWN_SHAPE)
    b.require(dims.all_of(size >= 0 for size in shape), _UNKNOWN_SHAPE)
    return b.full(shape, 0, values.dtype)


def _for_each(
    b: Control,
    values: TensorList,
    count: Dim,
    start: TensorList,
    step: Callable[[Dim, TensorList], TensorList],
) -> TensorList:
    """Fold `step` over the positions below `count` that have been written."""
    if values.element is None:
        return start

    def visit(i: Dim, result: TensorList) -> list[Any]:
        return b.branch(has(b, values, i), lambda: [step(i, result)], lambda: [result])

    return b.for_loop(count, [start], visit)[0]


def _copy(b: Control, values: TensorList, count: Dim) -> TensorList:
    empty = new(b, values.dtype, count)
    return _for_each(b, values, count, empty, lambda i, copy: _store(b, copy, i, _load(b, values, i)))


def _gather(
    b: Control, values: TensorList, count: Dim, position: Callable[[Dim], Dim], requested: Partial | None
) -> Tensor:
    shape = _shape_from_first(b, values, count, position, requested)

    def row(i: Dim) -> Tensor:
        element = get(b, values, position(i), tuple(shape))
        return b.expand_dims(b.with_shape(element, shape, "the elements must have one shape"), 0)

    if values.dtype == "variant" and values.element is None:
        b.require(dims.equal(count, 0), _UNKNOWN_SHAPE)
        return spans.over(b.constant([], "uint8"), b.full([0, *shape], 0, "int64"), "variant")
    if _like(values).heap:
        return b.with_shape(_concatenate(b, count, row, _like(values), shape)[0], [count, *shape])
    whole = buffers.allocate(b, [count, *shape], values.dtype)
    return b.for_loop(count, [whole], lambda i, whole: [buffers.write_rows(b, whole, i, row(i))])[0]


def _concatenate(
    b: Control, count: Dim, piece: Callable[[Dim], Any], like: TensorKind, tail: Sequence[Dim]
) -> tuple[Tensor, Tensor]:
    """`piece(0)`, `piece(1)` and so on, joined along their first axis, and how long each is."""
    if like.heap:
        plain = TensorKind("int64", ())
        sizes, lengths = _concatenate(b, count, lambda i: spans.lengths(b, piece(i)), plain, tail)

        def heap_of(i: Dim) -> Tensor:
            return spans.pack(b, piece(i)).heap

        inner = _first_or(b, count, like.heap.shape[1:], lambda: heap_of(0).shape[1:])
        heap, _ = _concatenate(b, count, heap_of, like.heap, inner)
        return spans.with_lengths(b, heap, sizes, like.dtype), lengths

    def measure(i: Dim, lengths: Tensor, total: Tensor) -> list[Tensor]:
        rows = piece(i).shape[0]
        return [
            buffers.write_rows(b, lengths, i, b.constant([rows], "int64")),
            b.constant(b.integer(total) + rows, "int64"),
        ]

    def copy(i: Dim, whole: Tensor, offset: Tensor) -> list[Tensor]:
        part = b.with_shape(piece(i), [None, *tail], "the elements must match off their first axis")
        start = b.integer(offset)
        return [buffers.write_rows(b, whole, start, part), b.constant(start + part.shape[0], "int64")]

    zero = b.constant(0, "int64")
    lengths, total = b.for_loop(count, [buffers.allocate(b, [count], "int64"), zero], measure)
    whole = buffers.allocate(b, [b.size(b.integer(total)), *tail], like.dtype)
    return b.for_loop(count, [whole, zero], copy)[0], lengths


def _like(values: TensorList) -> TensorKind:
    """The dtype of the elements, and of their heap."""
    return values.element if isinstance(values.element, TensorKind) else kind_for(values.dtype, ())


def _row_kind(rows: Tensor) -> TensorKind:
    return replace(kind_of(rows), shape=rows.shape[1:])


def _shape_from_first(
    b: Control,
    values: TensorList,
    count: Dim,
    position: Callable[[Dim], Dim],
    requested: Partial | None,
    skip: int = 0,
) -> list[Dim]:
    """The elements' shape from axis `skip` on, for which one of them is read if need be."""
    known: Any = element_shape(values, requested)
    if known is None:
        raise GraphError(_UNKNOWN_SHAPE)

    def declared() -> Sequence[Dim]:
        b.require(None not in known[skip:], "the list is empty, and the shape of its elements is not known")
        return [b.size(size) for size in known[skip:]]

    return _first_or(
        b, count, known[skip:], lambda: get(b, values, position(0), requested).shape[skip:], declared
    )


def _first_or(
    b: Control,
    count: Dim,
    known: Partial,
    first: Callable[[], Sequence[Dim]],
    if_empty: Callable[[], Sequence[Dim]] | None = None,
) -> list[Dim]:
    """A shape that is known in part. The rest is that of the first element, or without one 0 by default."""
    certain: Any = [*map(_certain, known)]
    if None not in certain:
        return certain

    def as_counts(shape: Sequence[Dim]) -> list[Tensor]:
        return [b.constant(size, "int64") for size in shape]

    counts = b.branch(
        count > 0, lambda: as_counts(first()), lambda: as_counts(if_empty() if if_empty else [0] * len(known))
    )
    return [b.integer(read) if size is None else size for size, read in zip(certain, counts, strict=True)]


def _reader(b: Control, vector: Tensor) -> Callable[[Dim], Dim]:
    flat = b.reshape(vector, [vector.size])
    return lambda i: b.integer(b.row(flat, i))


def _counts_up_to(b: Control, indices: Tensor, length: Dim) -> bool:
    if indices.constant is None:
        return indices is b.scope.memo.get(("positions", length, indices.dtype))
    return indices.size == length and indices.constant.ravel().tolist() == list(range(indices.constant.size))


def _certain(size: Dim | None) -> Dim | None:
    return size if size is not None and dims.is_simple(size) else None


def _most_certain(options: Sequence[Dim | None]) -> Dim | None:
    """Of numbers the last, since an element that was never written need not be shaped like those seen."""
    given = [size for size in options if size is not None]
    numbers = [size for size in given if isinstance(size, int)]
    return numbers[-1] if numbers else min(given, key=lambda size: _certain(size) is None, default=None)
