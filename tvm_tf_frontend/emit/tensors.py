"""The builder's second layer: making tensors, and learning their values and shapes."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from .. import dialect
from ..errors import GraphError, UnsupportedError
from ..symbolic import algebra as ix
from ..symbolic import dtypes, overflow
from . import dims, maths, spans
from .dims import Dim, Sym, Symbol
from .emitter import Emitter
from .kernel import Kernel
from .scalar import active_kernel, scalar
from .scope import Scope
from .values import Tensor

# The most elements that a tensor may have and still be followed symbolically.
SMALL = 32
# A size times more than this, that does not make a plain dim, is taken for a hash, which is meant to wrap.
_LARGEST_SCALE = 256
_INT32_SIZES = 2**31 - 1  # TensorFlow refuses the largest int32 too


class Undecided(Exception):
    """A rule needs as a constant what is known only at run time: convert it once for each option."""

    def __init__(self, value: Sym, options: range) -> None:
        self.value, self.options = value, options


class TensorEmitter(Emitter):
    def __init__(self) -> None:
        super().__init__()
        self._constants: weakref.WeakKeyDictionary[Tensor, relax.Expr] = weakref.WeakKeyDictionary()
        # By symbol, the sizes that were given as int32, each with the node and the message for its check.
        self._int32_sizes: dict[Symbol, dict[Sym, tuple[str, str, str]]] = defaultdict(dict)

    # Known tensors

    def constant(self, value: Any, dtype: str | None = None) -> Tensor:
        """A tensor of numbers, dims or `bytes`, given as an array or nested lists."""
        if dtype in dtypes.SYMBOLIC and not (isinstance(value, np.ndarray) and value.dtype != object):
            value = np.array(value, object)
            if not dims.is_static(value.flat):
                return Tensor(str(dtype), value.shape, value)
        array = np.asarray(value, dtypes.to_numpy(dtype) if dtype else None)
        if array.dtype.kind in "OS":
            return spans.constant(self, array)
        return Tensor(dtypes.from_numpy(array.dtype), array.shape, array)

    def full(self, shape: Sequence[Dim], value: Any, dtype: str) -> Tensor:
        """For strings the value must be 0, which stands for the empty one."""
        if dtype == "string":
            return spans.empty(self, self.full(shape, value, "int64"))
        return self.compute(shape, dtype, lambda *_: value, name="fill")

    def expr(self, tensor: Tensor) -> relax.Expr:
        """The tensor as an operand of Relax. This is when a known one gets emitted."""
        if not isinstance(tensor, Tensor) or tensor.dtype not in dtypes.NUMERIC:
            raise UnsupportedError(
                f"values of type {getattr(tensor, 'dtype', 'resource')} cannot be compiled"
            )
        if tensor.var is not None:
            return self.use(tensor.var)
        if tensor.is_symbolic:
            if tensor not in self.scope.memo:
                self.scope.memo[tensor] = self._materialise(tensor)
            return self.expr(self.scope.memo[tensor])
        if 0 in tensor.shape and tensor.shape[0] != 0:
            # TVM can save such a constant, but not load it again.
            flat, ty = self.constant([], tensor.dtype), self.tensor_type(tensor.shape, tensor.dtype)
            return self.bind(relax.op.call_pure_packed(dialect.VIEW, self.expr(flat), ty.shape, ty_args=ty))
        if tensor not in self._constants:
            self._constants[tensor] = relax.const(to_tvm(tensor.known))
        return self._constants[tensor]

    def _materialise(self, tensor: Tensor) -> Tensor:
        assert tensor.known is not None
        self._check_int32_sizes(tensor.known.flat)
        with self.kernel("from_dims", tensor.shape) as k:
            out = k.output(tensor.shape, tensor.dtype)
            elements = [scalar(element, tensor.dtype) for element in tensor.known.flat]
            out[k.index] = maths.pick(maths.ravel(k.index, tensor.shape), elements)
        return out.tensor

    def home_of(self, tensor: Tensor) -> Scope:
        """The outermost scope in which the tensor can be used."""
        return max(map(self.home, tensor.sources()), key=lambda scope: scope.depth, default=self.root)

    # Computed tensors

    def op(self, call: relax.Expr, shape: Sequence[Dim], dtype: str) -> Tensor:
        """The result of a Relax operator over `expr`s, given the shape that it is sure to have."""
        shape = tuple(self.size(size) for size in shape)
        self.allocate(shape, dtype)
        return self.typed(self.bind(call, dims.symbols(shape)), shape, dtype)

    def typed(self, var: relax.Var, shape: Sequence[Dim], dtype: str) -> Tensor:
        """`var` as a tensor of this shape, in which new symbols take their values."""
        if 0 in shape and dims.is_static(shape):
            return self.constant(np.zeros(shape, dtypes.to_numpy(dtype)))
        if not tvm_ffi.structural_equal(var.ty, self.tensor_type(shape, dtype)):
            var = self._retype(self.use(var), shape, dtype)
        return Tensor(dtype, tuple(shape), var=var)

    @contextmanager
    def kernel(
        self, name: str, domain: Sequence[Dim] = (), composite: dialect.Composite | None = None
    ) -> Iterator[Kernel]:
        """Write a kernel. Its body runs once for each `k.index` in `domain`, in no set order."""
        kernel = Kernel(domain, self.size)
        with _tracing(kernel):
            yield kernel
        self._launch(kernel, name, composite)

    def compute(
        self,
        shape: Sequence[Dim],
        dtype: str,
        element: Callable[..., Any],
        *,
        name: str = "",
        composite: dialect.Composite | None = None,
    ) -> Tensor:
        """The tensor whose element at `indices` is `element(*indices)`."""
        kernel = Kernel(shape, self.size)
        out = kernel.output(kernel.domain, dtype)
        if 0 not in out.shape:
            with _tracing(kernel):
                out[kernel.index] = element(*kernel.index)
        elif dims.is_static(out.shape):
            return self.constant(np.zeros(out.shape, dtypes.to_numpy(dtype)))
        small = dims.is_static(out.shape) and dims.product(out.shape) <= SMALL
        foldable = small and dtype in dtypes.SYMBOLIC and all(x.known is not None for x in kernel.inputs)
        if foldable and (known := self._evaluate(out.shape, dtype, element)):
            return known
        if foldable and dtype == "int64" and kernel.inlined:
            # This arithmetic may wrap. On symbols, a compiler would take it for an index's, which cannot.
            kernel = Kernel(shape, self.size, loads_symbols=True)
            out = kernel.output(kernel.domain, dtype)
            with _tracing(kernel):
                out[kernel.index] = element(*kernel.index)
        self._launch(kernel, name or self.node_op, composite)
        return out.tensor

    def _evaluate(self, shape: Any, dtype: str, element: Callable[..., Any]) -> Tensor | None:
        values = np.empty(shape, object)
        with _tracing(Kernel((), self.size)):
            for position in np.ndindex(*shape):
                known = scalar(element(*map(scalar, position)), dtype).known
                if known is None or not dims.is_short(known):
                    return None
                values[position] = known
        for value in filter(ix.symbols_in, values.flat if dtype == "int64" else ()):
            self.require(overflow.product_below(2**63, value), "arithmetic on sizes overflows int64")
        return self.constant(values, dtype)

    def _launch(self, kernel: Kernel, name: str, composite: dialect.Composite | None) -> None:
        function, scalars = kernel.finish(composite or dialect.Composite())
        self._check_int32_sizes(kernel.inlined)
        for out in kernel.outputs:
            self.allocate(out.shape, out.dtype)
        operands = [*map(self.expr, kernel.inputs), *map(self.prim, scalars)]
        types = [self.tensor_type(out.shape, out.dtype) for out in kernel.outputs]
        callee = self.add_function(function, name)
        if kernel.updated:
            call = relax.op.call_tir_inplace(
                callee, [*operands, self.expr(kernel.updated)], len(operands), types
            )
        else:
            call = relax.op.call_tir(callee, operands, types)
        result = self.bind(call, [s for out in kernel.outputs for s in dims.symbols(out.shape)])
        for position, out in enumerate(kernel.outputs):
            if len(kernel.outputs) == 1:
                out.tensor = self.typed(result, out.shape, out.dtype)
            else:
                out.tensor = self.op(relax.TupleGetItem(result, position), out.shape, out.dtype)

    # From tensors to dims and Python values

    def ints(self, tensor: Tensor, *, any_size: bool = False) -> list[Dim]:
        """The elements of a short integer or bool tensor, flat. They may be negative.

        With `any_size`, a size that is too large for the int32 that it came as is no error.
        """
        if not any_size:
            self._check_int32_sizes(
                (tensor.partly_known or ()) if tensor.known is None else tensor.known.flat
            )
        if tensor.known is not None:
            return [self._as_dim(x, tensor.dtype) for x in tensor.known.flat]
        count = tensor.size
        if isinstance(count, Sym):
            raise UnsupportedError(
                "an operand that lists sizes or axes must have a known length; pass the inputs' `shape`"
            )
        # In the tensor's own scope: a loop then reads an invariant once, not on every iteration.
        with self.inside(self.home_of(tensor)) as home:
            if ("ints", tensor.var) not in home.memo:
                home.memo["ints", tensor.var] = self._read(tensor, count)
        pairs = zip(home.memo["ints", tensor.var], tensor.partly_known or [None] * count, strict=True)
        return [read if known is None else self._as_dim(known, tensor.dtype) for read, known in pairs]

    def _as_dim(self, element: Any, dtype: str) -> Dim:
        """A tensor's integer wraps, and a dim does not. To make sizes provably equal, check that none did."""
        if not isinstance(element, Sym):
            return int(element)
        exact, assumed = overflow.unwrap(element)
        is_hash = not dims.is_simple(exact) and any(
            overflow.largest_coefficient(x) > _LARGEST_SCALE for x in assumed
        )
        if dtype == "bool" or is_hash or not assumed:
            return element
        for value in assumed:
            self.require(
                overflow.product_below(2**31, value), "arithmetic on sizes or counters overflows int32"
            )
        return exact

    def integer(self, tensor: Tensor) -> Dim:
        """The value of an integer or bool tensor with one element."""
        self.require(dims.equal(tensor.size, 1), f"expected a scalar, but got shape {list(tensor.shape)}")
        return self.ints(self.with_shape(tensor, [1] * tensor.rank))[0]

    def _read(self, tensor: Tensor, count: int) -> list[Dim]:
        # A symbol cannot be negative, so each value is read as the difference of two.
        def part(i: Any) -> Any:
            value = tensor[maths.unravel(i // 2, tensor.shape)].astype("int64")
            value = maths.clamp(value, -overflow.LARGEST_SYMBOL, overflow.LARGEST_SYMBOL)
            return maths.maximum(maths.where(i % 2 == 0, value, -value), 0)

        parts = self.sizes(self.compute([2 * count], "int64", part, name="split_signs"), is_size=False)
        values = [plus - minus for plus, minus in zip(parts[::2], parts[1::2], strict=True)]
        return [value > 0 for value in values] if tensor.dtype == "bool" else values

    def sizes(self, vector: Tensor, *, is_size: bool = True) -> list[Dim]:
        """The elements of an int64 vector that cannot be negative, such as counts from a kernel."""
        if vector.known is not None:
            return self.ints(vector)
        (count,) = vector.shape
        assert isinstance(count, int)
        read = relax.op.call_pure_packed(
            dialect.READ_INTS, self.expr(vector), ty_args=relax.ShapeType(ndim=count)
        )
        return self.symbols_from(self.bind(read), count, is_size=is_size)

    def choose(self, value: Dim, options: range, what: str) -> int:
        """`value` as a Python int. If it is not known, the rule is converted for every option."""
        shown = what if isinstance(value, Sym) else f"{what} {value}"
        self.require(
            (value >= options.start) & (value < options.stop),
            f"{shown} is not in [{options.start}, {options.stop})",
        )
        if not isinstance(value, Sym) or len(options) == 1:
            return options[0] if isinstance(value, Sym) else value
        if ("chosen", value) not in self.scope.memo:
            raise Undecided(value, options)
        return self.scope.memo["chosen", value]

    def axis(self, axis: Tensor | Dim, rank: int) -> int:
        """An axis in [-rank, rank), as one in [0, rank). It need not be constant."""
        value = self.integer(axis) if isinstance(axis, Tensor) else axis
        shown = "the axis" if isinstance(value, Sym) else f"axis {value}"
        self.require((value >= -rank) & (value < rank), f"{shown} is out of range for rank {rank}")
        return self.choose(dims.select(value < 0, value + rank, value), range(rank), "the axis")

    def axes(self, axes: Tensor, rank: int) -> list[int]:
        return [self.axis(axis, rank) for axis in self.ints(axes)]

    def static(self, tensor: Tensor, what: str) -> np.ndarray:
        """The value of an operand that can be compiled only as a constant."""
        if tensor.constant is None:
            raise UnsupportedError(f"{what} must be a constant")
        return tensor.constant

    def integers(self, sizes: Dim | Sequence[Dim], dtype: str) -> Tensor:
        """A size, or a vector of them, as a tensor. Each must fit the dtype, which is checked at its use."""
        message = "a size is too large for int32"
        for size in np.array(sizes, object).flat if dtype == "int32" else ():
            self.require(isinstance(size, Sym) or size < _INT32_SIZES, message)
            for symbol in dims.symbols([size]):
                self._int32_sizes[symbol].setdefault(size, (self.node_name, self.node_op, message))
        return self.constant(sizes, dtype)

    def _check_int32_sizes(self, elements: Iterable[Any]) -> None:
        """Make the checks that `integers` put off, for the sizes that these elements come from."""
        for symbol in (symbols := dims.symbols(elements)):
            for size, (name, op, message) in self._int32_sizes[symbol].items():
                if set(dims.symbols([size])) <= set(symbols):
                    with self.converting(name, op):
                        self.require(overflow.product_below(_INT32_SIZES, size), message)

    # Checks on shapes

    def require_rank(self, tensor: Tensor, *ranks: int, what: str = "the operand") -> None:
        if tensor.rank not in ranks:
            raise GraphError(
                f"{what} must have rank {' or '.join(map(str, ranks))}, but has shape {list(tensor.shape)}"
            )

    def unify(self, a: Dim, b: Dim, message: str = "dimensions must be equal") -> Dim:
        """Require two dims to be equal, and return the one that says more."""
        self.require(dims.equal(a, b), f"{message} ({a} and {b})" if dims.is_static([a, b]) else message)
        return min(a, b, key=lambda dim: max((symbol.serial for symbol in dims.symbols([dim])), default=0))

    def unify_shapes(
        self, a: Sequence[Dim], b: Sequence[Dim | None], message: str = "shapes must be equal"
    ) -> tuple[Dim, ...]:
        """As `unify`, for each axis. None in `b` matches anything."""
        if len(a) != len(b):
            raise GraphError(f"{message} ({list(a)} and {list(b)})")
        return tuple(x if y is None else self.unify(x, y, message) for x, y in zip(a, b, strict=True))

    @spans.keeps_order
    def with_shape(
        self, tensor: Tensor, shape: Sequence[Dim | None], message: str = "shapes must be equal"
    ) -> Tensor:
        """The tensor, checked to have this shape, and typed with exactly these dims."""
        self.unify_shapes(tensor.shape, shape, message)
        wanted = tuple(
            old if new is None else self.size(new) for old, new in zip(tensor.shape, shape, strict=True)
        )
        if wanted == tensor.shape:
            return tensor
        return self.typed(self._retype(self.expr(tensor), wanted, tensor.dtype), wanted, tensor.dtype)

    def _retype(self, expr: relax.Expr, shape: Sequence[Dim], dtype: str) -> relax.Var:
        ty = self.tensor_type(shape, dtype)
        if not dims.is_static(shape) and getattr(expr.ty, "shape", None) is not None:
            # Forget the old shape first. CanonicalizeBindings takes a cast from [m] to [n] for a
            # definition of n, and then rewrites only some of its uses.
            expr = self.match(expr, relax.TensorType(dtype=ty.dtype, ndim=ty.ndim))
        return self.match(expr, ty, dims.symbols(shape))


def to_tvm(array: Any) -> tvm.runtime.Tensor:
    if array.dtype.kind == "c":
        array = np.stack([array.real, array.imag], axis=-1)
    return tvm.runtime.tensor(array)


@contextmanager
def _tracing(kernel: Kernel) -> Iterator[None]:
    token = active_kernel.set(kernel)
    try:
        yield
    finally:
        active_kernel.reset(token)
