"""The builder's operations that move elements without changing them."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from tvm import relax

from ..errors import GraphError
from ..symbolic import dtypes
from . import dims, maths, spans
from .dims import Dim, Sym
from .tensors import SMALL, TensorEmitter
from .values import Tensor


def suits_relax(*tensors: Tensor) -> bool:
    """Whether Relax's own operators serve: they know no complex numbers, symbols or empty tensors."""
    if all(x.known is not None for x in tensors) and any(x.is_symbolic for x in tensors):
        return False
    return not any(x.dtype in dtypes.COMPLEX or 0 in x.shape for x in tensors)


class Movement(TensorEmitter):
    @spans.keeps_order
    def reshape(self, x: Tensor, shape: Sequence[Dim]) -> Tensor:
        """One dim may be the literal -1."""
        shape = list(shape)
        if -1 in shape:
            rest = dims.product(size for size in shape if size != -1)
            shape[shape.index(-1)] = 0 if rest == 0 else x.size // rest
        self.require(dims.equal(x.size, dims.product(shape)), f"cannot reshape {list(x.shape)} to {shape}")
        target: Any = tuple(self.size(size) for size in shape)
        if target == x.shape:
            return x
        if x.known is not None and dims.is_static(target):
            return Tensor(x.dtype, target, x.known.reshape(target))
        if 0 in target or 0 in x.shape:  # to Relax a 0 means "copy this dim"
            return self.full(target, 0, x.dtype)
        call = relax.op.reshape(self.expr(x), self.tensor_type(target, x.dtype).shape)
        return self.op(call, target, x.dtype)

    def expand_dims(self, x: Tensor, axis: int) -> Tensor:
        return self.reshape(x, [*x.shape[:axis], 1, *x.shape[axis:]])

    @spans.moves
    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor:
        if sorted(order) != list(range(x.rank)):
            raise GraphError(f"{list(order)} is not a permutation of {x.rank} axes")
        shape = [x.shape[axis] for axis in order]
        if x.known is not None:
            return Tensor(x.dtype, tuple(shape), x.known.transpose(order))
        moved = [axis for axis in order if x.shape[axis] != 1]
        if moved == sorted(moved):
            return self.reshape(x, shape)
        if suits_relax(x):
            return self.op(relax.op.permute_dims(self.expr(x), list(order)), shape, x.dtype)
        return self.compute(shape, x.dtype, lambda *i: x[[i[order.index(axis)] for axis in range(x.rank)]])

    def move_axis(self, x: Tensor, source: int, destination: int) -> Tensor:
        order = [axis for axis in range(x.rank) if axis != source % x.rank]
        order.insert(destination % x.rank, source % x.rank)
        return self.transpose(x, order)

    @spans.moves
    def slice(
        self, x: Tensor, begin: Sequence[Dim], shape: Sequence[Dim], steps: Sequence[Dim] | None = None
    ) -> Tensor:
        """`x[begin + i * steps]` for each `i` in `shape`. The caller has checked the range."""
        steps = steps or [1] * x.rank
        cut = [a for a in range(x.rank) if (begin[a], shape[a], steps[a]) != (0, x.shape[a], 1)]
        if not cut:
            return x
        static = all(dims.is_static([begin[a], shape[a], steps[a], x.shape[a]]) and steps[a] > 0 for a in cut)
        if static and x.known is None and 0 not in shape and suits_relax(x):
            ends = [begin[a] + (shape[a] - 1) * steps[a] + 1 for a in cut]
            call = relax.op.strided_slice(
                self.expr(x), cut, [begin[a] for a in cut], ends, [steps[a] for a in cut]
            )
            return self.op(call, shape, x.dtype)
        return self.compute(
            shape,
            x.dtype,
            lambda *i: x[[j * s + b for j, s, b in zip(i, steps, begin, strict=True)]],
            name="slice",
        )

    def slice_axis(self, x: Tensor, axis: int, begin: Dim, size: Dim) -> Tensor:
        return self.slice(x, replaced([0] * x.rank, axis, begin), replaced(x.shape, axis, size))

    def row(self, x: Tensor, index: Dim, axis: int = 0) -> Tensor:
        """`x[index]` along an axis, which goes. The caller has checked the range."""
        return self.reshape(self.slice_axis(x, axis, index, 1), [*x.shape[:axis], *x.shape[axis + 1 :]])

    @spans.moves
    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        common = parts[0].shape
        for part in parts[1:]:
            self.require_rank(part, len(common), what="every operand")
            common = self.unify_shapes(
                common, replaced(part.shape, axis, None), "operands must match off the axis"
            )
        shape = replaced(common, axis, sum(part.shape[axis] for part in parts))
        filled = [self.with_shape(x, replaced(common, axis, None)) for x in parts if x.shape[axis] != 0]
        if len(filled) <= 1:
            return filled[0] if filled else self.full(shape, 0, parts[0].dtype)
        if not suits_relax(*filled) or all(x.known is not None for x in filled):
            return self._concat_kernel(filled, axis, shape)
        result = self.op(relax.op.concat([self.expr(x) for x in filled], axis), shape, parts[0].dtype)
        return _with_known_parts(result, filled)

    def _concat_kernel(self, parts: Sequence[Tensor], axis: int, shape: Sequence[Dim]) -> Tensor:
        starts = [0, *accumulate(part.shape[axis] for part in parts[:-1])]

        def element(*i: Any) -> Any:
            value = 0
            for part, start in zip(parts, starts, strict=True):
                value = part.get(replaced(i, axis, i[axis] - start), value)
            return value

        return self.compute(shape, parts[0].dtype, element, name="concat")

    def stack(self, parts: Sequence[Tensor], axis: int = 0) -> Tensor:
        return self.concat([self.expand_dims(part, axis) for part in parts], axis)

    def pad(self, x: Tensor, widths: Sequence[Sequence[Dim]], value: Tensor | float = 0) -> Tensor:
        """`widths` holds (before, after) for each axis."""
        flat = [width for pair in widths for width in pair]
        self.require(dims.all_of(width >= 0 for width in flat), "paddings must not be negative")
        if all(width == 0 for width in flat):
            return x
        shape = [size + before + after for size, (before, after) in zip(x.shape, widths, strict=True)]
        fill = value if isinstance(value, Tensor) else self.constant(value, x.dtype)
        if x.dtype == "float32" and fill.constant is not None and dims.is_static(flat) and suits_relax(x):
            call = relax.op.nn.pad(self.expr(x), flat, "constant", float(fill.constant.item()))
            return self.op(call, shape, x.dtype)
        return self.compute(
            shape,
            x.dtype,
            lambda *i: x.get([j - w[0] for j, w in zip(i, widths, strict=True)], fill[[0] * fill.rank]),
            name="pad",
        )

    def broadcast_shapes(self, *shapes: Sequence[Dim]) -> tuple[Dim, ...]:
        """NumPy's rule, also where a dim turns out to be 1 only at run time."""
        message = "incompatible shapes " + " and ".join(str(list(shape)) for shape in shapes)
        result: list[Dim] = [1] * max(map(len, shapes))
        for shape in shapes:
            for axis, size in enumerate(shape, len(result) - len(shape)):
                result[axis] = self._broadcast_dims(result[axis], size, message)
        return tuple(result)

    def _broadcast_dims(self, a: Dim, b: Dim, message: str) -> Dim:
        if a == b or 1 in (a, b):
            return b if a == 1 else a
        memo = self.scope.memo
        for wide, narrow in ((a, b), (b, a)):
            if narrow in memo.get(("covers", wide), ()):
                return wide
        self.require(dims.any_of([dims.equal(a, b), dims.equal(a, 1), dims.equal(b, 1)]), message)
        if not isinstance(a, Sym) or not isinstance(b, Sym):
            return b if isinstance(a, Sym) else a
        if ("broadcast", b, a) in memo:
            return memo["broadcast", b, a]
        wide = memo["broadcast", a, b] = self.size(dims.select(dims.equal(a, 1), b, a))
        # Remembered, or a chain of ops over the same operands would make a symbol at each step.
        memo["covers", wide] = {a, b, *memo.get(("covers", a), ()), *memo.get(("covers", b), ())}
        return wide

    @spans.moves
    def broadcast_to(self, x: Tensor, shape: Sequence[Dim]) -> Tensor:
        target = tuple(self.size(size) for size in shape)
        if target == x.shape:
            return x
        message = f"cannot broadcast {list(x.shape)} to {list(target)}"
        self.require(x.rank <= len(target), message)
        for have, want in zip(reversed(x.shape), reversed(target), strict=False):
            self.require(dims.any_of([dims.equal(have, want), dims.equal(have, 1)]), message)
        if x.known is None and broadcasts_statically(x.shape, target) and suits_relax(x) and 0 not in target:
            return self.op(relax.op.broadcast_to(self.expr(x), self.shape_expr(target)), target, x.dtype)
        return self.compute(target, x.dtype, lambda *i: broadcast_element(x, i, target), name="broadcast")


def replaced(items: Sequence[Any], position: int, item: Any) -> list[Any]:
    result = list(items)
    result[position] = item
    return result


def broadcasts_statically(shape: Sequence[Dim], target: Sequence[Dim]) -> bool:
    return all(have in (1, want) for have, want in zip(reversed(shape), reversed(target), strict=False))


def broadcast_element(x: Tensor, indices: Sequence[Any], shape: Sequence[Dim]) -> Any:
    """Inside a kernel: the element of `x` that lands at `indices` when it is broadcast to `shape`."""
    skip = len(shape) - x.rank

    def index(i: Any, have: Dim, want: Dim) -> Any:
        if have == 1:
            return 0
        return i if have == want or not isinstance(have, Sym) else i * maths.scalar(have > 1)

    return x[list(map(index, indices[skip:], x.shape, shape[skip:]))]


def _with_known_parts(vector: Tensor, parts: Sequence[Tensor]) -> Tensor:
    """So that a shape with one size computed at run time keeps its other sizes."""
    if vector.rank != 1 or vector.dtype not in dtypes.SYMBOLIC or not dims.proves(vector.size <= SMALL):
        return vector
    elements: list[Dim | None] = []
    for part in parts:
        unknown = part.partly_known or [None] * part.size  # type: ignore[operator]
        elements.extend(unknown if part.known is None else part.known.tolist())
    return replace(vector, partly_known=tuple(elements))
