"""The builder's arithmetic: elementwise operations, reductions and matrix products."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
from tvm import relax

from .. import dialect
from ..errors import GraphError
from ..symbolic import dtypes
from ..tir import literals
from . import dims, maths, spans
from .dims import Dim
from .kernel import fold, sum_over
from .movement import Movement, broadcast_element, broadcasts_statically, suits_relax
from .tensors import SMALL
from .values import Tensor

Operand = Any  # a Tensor, or a number or dim that takes the other operand's dtype

# Where Relax's arithmetic means what TensorFlow's does.
PLAIN = frozenset({"float32", "float64", "int32", "int64"})

_COMBINE: dict[str, Callable[[Any, Any], Any]] = {
    "sum": operator.add,
    "prod": operator.mul,
    "max": maths.maximum,
    "min": maths.minimum,
    "all": operator.and_,
    "any": operator.or_,
}


class Arithmetic(Movement):
    def map(
        self,
        function: Callable[..., Any],
        *operands: Tensor,
        dtype: str | None = None,
        name: str = "",
        composite: dialect.Composite | None = None,
    ) -> Tensor:
        """`function` of each element, with broadcasting. `dtype` defaults to the first operand's."""
        shape = self.broadcast_shapes(*(x.shape for x in operands))
        return self.compute(
            shape,
            dtype or operands[0].dtype,
            lambda *i: function(*(broadcast_element(x, i, shape) for x in operands)),
            name=name,
            composite=composite,
        )

    def elementwise(
        self,
        relax_op: Callable[..., relax.Expr],
        function: Callable[..., Any],
        *operands: Tensor,
        dtype: str | None = None,
    ) -> Tensor:
        """As `map`, but through `relax_op` where that serves. The two must agree on `PLAIN` dtypes."""
        shape = self.broadcast_shapes(*(x.shape for x in operands))
        dtype = dtype or operands[0].dtype
        plain = operands[-1].dtype in PLAIN and suits_relax(*operands) and not _invites_folding(operands)
        plain = plain and not any(map(_is_inexact_literal, operands))
        if plain and all(broadcasts_statically(x.shape, shape) for x in operands):
            return self.op(relax_op(*map(self.expr, operands)), shape, dtype)
        return self.map(function, *operands, dtype=dtype)

    def add(self, a: Operand, b: Operand) -> Tensor:
        return self.elementwise(relax.op.add, operator.add, *self._alike(a, b))

    def subtract(self, a: Operand, b: Operand) -> Tensor:
        return self.elementwise(relax.op.subtract, operator.sub, *self._alike(a, b))

    def multiply(self, a: Operand, b: Operand) -> Tensor:
        return self.elementwise(relax.op.multiply, operator.mul, *self._alike(a, b))

    def divide(self, a: Operand, b: Operand) -> Tensor:
        """For floats and complex numbers."""
        return self.elementwise(relax.op.divide, operator.truediv, *self._alike(a, b))

    def compare(
        self, relax_op: Callable[..., relax.Expr] | None, function: Callable[..., Any], a: Operand, b: Operand
    ) -> Tensor:
        a, b = self._alike(a, b)
        a, b = self._beside_symbol(a, b), self._beside_symbol(b, a)
        if relax_op is None:
            return self.map(function, a, b, dtype="bool")
        return self.elementwise(relax_op, function, a, b, dtype="bool")

    @spans.moves
    def where(self, condition: Tensor, a: Operand, b: Operand) -> Tensor:
        a, b = self._alike(a, b)
        return self.elementwise(relax.op.where, maths.where, condition, a, b, dtype=a.dtype)

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        if dtype == x.dtype:
            return x
        if x.constant is not None and {x.dtype, dtype} <= dtypes.FLOATS:
            with np.errstate(over="ignore"):
                return self.constant(x.constant, dtype)
        if x.known is None and {x.dtype, dtype} <= PLAIN and suits_relax(x):
            result = self.op(relax.op.astype(self.expr(x), dtype), x.shape, dtype)
            return replace(result, partly_known=x.partly_known) if dtype == "int64" else result
        return self.map(lambda value: value.astype(dtype), x, dtype=dtype, name="cast")

    def widen(self, x: Tensor) -> Tensor:
        """Halves as float32, to compute in."""
        return self.cast(x, dtypes.working(x.dtype))

    def complex(self, real: Tensor, imag: Tensor) -> Tensor:
        return self.map(maths.Complex, real, imag, dtype=dtypes.complex_of(real.dtype), name="complex")

    def parts(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """The real and the imaginary part of a complex tensor."""
        if z.constant is not None:
            return self.constant(z.constant.real), self.constant(z.constant.imag)
        real = self.map(lambda value: value.real, z, dtype=dtypes.real(z.dtype), name="real")
        return real, self.map(lambda value: value.imag, z, dtype=real.dtype, name="imag")

    def conjugate(self, x: Tensor) -> Tensor:
        return self.map(lambda z: z.conjugate(), x, name="conjugate") if x.dtype in dtypes.COMPLEX else x

    def adjoint(self, matrices: Tensor) -> Tensor:
        """The conjugate transpose of the last two axes."""
        return self.conjugate(self.move_axis(matrices, -1, -2))

    def reduce(
        self, kind: str, x: Tensor, axes: Sequence[int] | None = None, *, keep_dims: bool = False
    ) -> Tensor:
        """`kind` is sum, mean, prod, max, min, all or any. `axes` defaults to all of them."""
        axes = sorted({axis % x.rank for axis in (range(x.rank) if axes is None else axes)})
        kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        long_axes = [axis for axis in axes if x.shape[axis] != 1]
        if long_axes:
            wide = x if kind in ("max", "min") else self.widen(x)
            x = self.cast(self._reduce(kind, wide, long_axes, kept), x.dtype)
        return (
            x if keep_dims else self.reshape(x, [size for axis, size in enumerate(kept) if axis not in axes])
        )

    def _reduce(self, kind: str, x: Tensor, axes: list[int], shape: Sequence[Dim]) -> Tensor:
        extents: list[Any] = [x.shape[axis] for axis in axes]
        count = dims.product(extents)
        # Relax leaves the result of an empty reduction unwritten, and its max and min drop NaN. On CUDA it
        # also runs a block for a result that is empty.
        plain = x.dtype in PLAIN and x.known is None and dims.proves(x.size > 0) and suits_relax(x)
        if plain and (kind in ("sum", "prod") or (kind == "mean" and x.dtype in dtypes.FLOATS)):
            return self.op(getattr(relax.op, kind)(self.expr(x), axes, keepdims=True), shape, x.dtype)
        if kind == "mean":
            return self._mean(x, axes, shape, count)

        def read(outer: Sequence[Any], inner: Sequence[Any]) -> Any:
            return x[[inner[axes.index(axis)] if axis in axes else i for axis, i in enumerate(outer)]]

        def element(*i: Any) -> Any:
            start, combine = maths.scalar(identity(kind, x.dtype), x.dtype), _COMBINE[kind]
            if unrolled:
                return reduce(combine, (read(i, j) for j in np.ndindex(*extents)), start)
            return fold(extents, start, lambda total, *j: combine(total, read(i, j)))

        unrolled = count == 0 or (x.known is not None and x.known.size <= SMALL)
        described = not unrolled and x.dtype not in dtypes.COMPLEX and 0 not in x.shape
        composite = dialect.Reduce(kind, tuple(axes)) if described else None
        return self.compute(shape, x.dtype, element, name=kind, composite=composite)

    def _mean(self, x: Tensor, axes: list[int], shape: Sequence[Dim], count: Dim) -> Tensor:
        if x.dtype not in dtypes.INTEGERS:
            # TensorFlow's mean of nothing is NaN only for real numbers.
            divisor = dims.maximum(count, 1) if x.dtype in dtypes.COMPLEX else count
            return self.map(lambda total: total / divisor, self._reduce("sum", x, axes, shape), name="mean")
        wide = self.cast(x, "uint64" if x.dtype.startswith("u") else "int64")
        total = self._reduce("sum", wide, axes, shape)
        return self.map(
            lambda t: maths.truncating_divide(t, maths.scalar(count, wide.dtype)),
            total,
            dtype=x.dtype,
            name="mean",
        )

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        """`a[..., m, k] @ b[..., k, n]`. The leading axes broadcast."""
        depth = self.unify(a.shape[-1], b.shape[-2], "the inner dimensions of a matrix product must be equal")
        batch = self.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        shape = [*batch, a.shape[-2], b.shape[-1]]
        if depth == 0 or 0 in shape:
            return self.full(shape, 0, a.dtype)
        if a.dtype in dtypes.COMPLEX:
            (p, q), (r, s) = self.parts(a), self.parts(b)
            real = self.subtract(self.matmul(p, r), self.matmul(q, s))
            return self.complex(real, self.add(self.matmul(p, s), self.matmul(q, r)))
        x, y = self.factors(a, b)
        left, right = (
            self._matrix_operand(x, batch, [None, depth]),
            self._matrix_operand(y, batch, [depth, None]),
        )
        if _trips_dlight(left, right):
            product = self._product_kernel(left, right, shape)
        else:
            call = relax.op.matmul(self.expr(left), self.expr(right), out_dtype=accumulator(left.dtype))
            product = self.op(call, shape, dtypes.working(left.dtype))
        return self.cast(self.zero_if_empty(product, depth), a.dtype)

    def _product_kernel(self, a: Tensor, b: Tensor, shape: Sequence[Dim]) -> Tensor:
        b = replace(b)  # a parameter of its own, even if it is `a`
        with self.kernel("matmul", shape, dialect.Product()) as k:
            k.take(a, b)
            out = k.output(shape, dtypes.working(a.dtype))
            *batch, row, column = k.index

            def term(j: Any) -> Any:
                left = broadcast_element(a, [*batch, row, j], [*shape[:-2], *a.shape[-2:]])
                return left * broadcast_element(b, [*batch, j, column], [*shape[:-2], *b.shape[-2:]])

            out[k.index] = sum_over([a.shape[-1]], out.dtype, term)
        return out.tensor

    def factors(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """Operands for a product of Relax, which must have one dtype. Halves stay narrow if they can."""
        return (a, b) if a.dtype == b.dtype else (self.widen(a), self.widen(b))

    def zero_if_empty(self, sums: Tensor, terms: Dim) -> Tensor:
        """Mend the result of a Relax operator, which leaves a sum of no terms unwritten."""
        if dims.proves(terms > 0):
            return sums
        return self.map(lambda total: maths.where(terms > 0, total, 0), sums, name="zero_if_empty")

    def _matrix_operand(self, x: Tensor, batch: Sequence[Dim], matrix: list[Dim | None]) -> Tensor:
        x = self.with_shape(x, [None] * (x.rank - 2) + matrix)
        return (
            x if broadcasts_statically(x.shape[:-2], batch) else self.broadcast_to(x, [*batch, *x.shape[-2:]])
        )

    def require_all(self, condition: Tensor, message: str) -> None:
        """Raise unless every element of a bool tensor is true."""
        if condition.constant is not None:
            self.require(bool(condition.constant.all()), message)
        elif (holds := self.reduce("all", condition)).known is not None:
            self.require(self.integer(holds), message)
        else:
            self.require_flag(self.expr(holds), message)

    def require_in_range(self, indices: Tensor, limit: Dim, what: str = "an index") -> None:
        """Raise unless every element is in [0, limit)."""
        message = f"{what} is not in [0, {'the size' if isinstance(limit, dims.Sym) else limit})"
        key = ("in range", indices, limit)
        if indices.constant is not None:
            if indices.constant.size:
                self.require(
                    (int(indices.constant.max()) < limit) & (int(indices.constant.min()) >= 0), message
                )
        elif key not in self.scope.memo:
            self.require_all(
                self.map(
                    lambda i: (i >= 0) & (i.astype("int64") < limit), indices, dtype="bool", name="in_range"
                ),
                message,
            )
            self.scope.memo[key] = True

    def _alike(self, a: Operand, b: Operand) -> tuple[Tensor, Tensor]:
        if not isinstance(a, Tensor):
            return self._number(a, b.dtype), b
        if not isinstance(b, Tensor):
            return a, self._number(b, a.dtype)
        if a.dtype != b.dtype:
            raise GraphError(f"operands must have one dtype, but are {a.dtype} and {b.dtype}")
        return a, b

    def _number(self, value: Any, dtype: str) -> Tensor:
        return self.full((), value, dtype) if isinstance(value, dims.Sym) else self.constant(value, dtype)

    def _beside_symbol(self, x: Tensor, other: Tensor) -> Tensor:
        """A loop's limit as a symbol, so that comparing the counter with it needs no kernel."""
        if x.known is not None or x.shape != () or not other.is_symbolic:
            return x
        loop = self.scope.loop
        if loop is None or self.home_of(x).depth >= loop.depth:
            return x
        return self.constant(self.integer(x), x.dtype)


def accumulator(dtype: str) -> str | None:
    """The `out_dtype` for a product of Relax. Without one it sums in the dtype of its operands."""
    return "float32" if dtype in dtypes.HALVES else None


def identity(kind: str, dtype: str) -> Any:
    """The result of reducing nothing."""
    low, high = dtypes.extremes(dtype)
    return {"sum": 0, "prod": 1, "max": low, "min": high, "all": True, "any": False}[kind]


def _trips_dlight(a: Tensor, b: Tensor) -> bool:
    """Whether plain TVM cannot be given this product for CUDA.

    For one column, its kernel writes past the result. For float16 of unknown size, it compiles for minutes.
    """
    return b.shape[-1] == 1 or (a.dtype == "float16" and not dims.is_static([*a.shape, *b.shape]))


def _invites_folding(operands: Sequence[Tensor]) -> bool:
    """Whether TVM would simplify unsoundly, as it does x * 0, 0 / x, x - x and x == x."""
    if operands[-1].dtype not in dtypes.FLOATS or len(operands) != 2:
        return False
    a, b = operands
    return a is b or any(x.rank == 0 and x.constant is not None and x.constant == 0 for x in operands)


def _is_inexact_literal(x: Tensor) -> bool:
    """Whether Relax would make it a literal, and then print too few of its digits in CUDA source."""
    if x.dtype != "float64" or x.rank or x.constant is None:
        return False
    return not literals.prints_exactly(float(x.constant))
