"""Kernels: Python code over Scalars, traced once into a PrimFunc.

A kernel has a *domain* of independent iterations, which a backend may run in any order or at once.
Any tensor or dim that the code mentions becomes a parameter.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import reduce
from typing import Any

import tvm
from tvm import s_tir, tirx

from .. import dialect
from ..errors import UnsupportedError
from ..symbolic import dtypes, encoding
from ..tir import literals, words
from ..tir.writer import Writer, allocation, block, buffer, int64
from .dims import Dim, Sym
from .scalar import Complex, Scalar, active_kernel, scalar, stored, truth
from .values import Tensor

# Relax's OpPatternKind::kOpaque. FuseTIR fails on kernels that take any shape, dlight cannot schedule their
# loops beside another's, and once a kernel is inlined TVM folds its floats as if they were real numbers.
_NEVER_FUSED = {"op_pattern": 8}


class Kernel:
    def __init__(
        self, domain: Sequence[Dim], settle: Callable[[Dim], Dim], *, loads_symbols: bool = False
    ) -> None:
        """A tensor's element that is known as a dim stands for itself, unless `loads_symbols`."""
        self._loads_symbols = loads_symbols
        self.inlined: list[Sym] = []
        self.writer = Writer("local")
        self.inputs: dict[Tensor, tirx.Buffer] = {}
        self.outputs: list[Output] = []
        self.updated: Tensor | None = None
        self.is_pinned = False
        self.casts_bfloat16 = False
        self.wraps_words = False
        self._settle = settle
        self._vars: dict[Sym, tirx.Var] = {}
        self._cells: dict[str, tirx.Buffer] = {}
        self._in_shapes: set[Sym] = set()
        self.domain = [settle(size) for size in domain]
        self._axes = [tirx.Var(f"v{axis}", "int64") for axis in range(len(domain))]
        self.index: tuple[Any, ...] = tuple(Scalar(axis) for axis in self._axes)

    def output(self, shape: Sequence[Dim], dtype: str) -> "Output":
        """A result, or scratch space. It starts uninitialised, and may be read back."""
        shape = tuple(self._settle(size) for size in shape)
        self.outputs.append(Output(self._buffer(shape, dtype, "out"), shape, dtype))
        return self.outputs[-1]

    def update(self, tensor: Tensor) -> "Output":
        """The kernel's only output: `tensor`, changed in place. Nothing else may still need it."""
        self.updated = tensor
        self.pin()
        return self.output(tensor.shape, tensor.dtype)

    def pin(self) -> None:
        """Keep the kernel in its place, unfused: it reads or writes a tensor that changes."""
        self.is_pinned = True

    def take(self, *tensors: Tensor) -> None:
        """Make these distinct tensors the first parameters, as a composite may promise."""
        for tensor in tensors:
            self.inputs[tensor] = self._buffer(tensor.shape, tensor.dtype, "x")

    def let(self, value: tirx.Expr) -> tirx.Var:
        """A name for the value, which is computed here and once."""
        if self.casts_bfloat16:
            # TVM does not lower a bfloat16 cast inside a Bind, and then converts the bits as an integer.
            flag = str(value.ty.dtype) == "bool"
            cell = self.writer.allocate(1, "int32" if flag else str(value.ty.dtype))
            self.writer.store(cell, [0], tirx.Cast("int32", value) if flag else value)
            value = tirx.BufferLoad(cell, [int64(0)])
            value = tirx.Cast("bool", value) if flag else value
        return self.writer.let(value)

    def cell(self, dtype: str) -> tirx.Buffer:
        """A variable that the whole body shares. Some of TVM's passes are quadratic in their number."""
        return self._cells.setdefault(dtype, buffer([1], dtype, "cell", self.writer.scope))

    def dim(self, value: Dim) -> tirx.Expr:
        def lookup(sym: Sym) -> tirx.Var | None:
            return self._var(sym) if sym.op == "size" else self._vars.get(sym)

        return encoding.to_tir(value, lookup)

    def load(self, tensor: Tensor, indices: Sequence[Any]) -> Any:
        at = _positions(indices, tensor.rank)
        if 0 in tensor.shape:
            return scalar(0, tensor.dtype)  # never executed
        element = None if self._loads_symbols and tensor.is_symbolic else _known_element(tensor, at)
        if element is not None:
            self.inlined += [element] * isinstance(element, Sym)
            return scalar(element, tensor.dtype)
        if tensor not in self.inputs:
            self.inputs[tensor] = self._buffer(tensor.shape, tensor.dtype, "x")
        return _read(self.inputs[tensor], at, tensor.dtype)

    def load_or(self, tensor: Tensor, indices: Sequence[Any], default: Any) -> Any:
        default = scalar(default, tensor.dtype)
        at = _positions(indices, tensor.rank)
        tests = [
            (i >= 0) & (i < size)
            for i, size in zip(at, tensor.shape, strict=True)
            if not self._spans(i, size)
        ]
        inside = reduce(operator.and_, tests) if tests else scalar(True)
        if 0 in tensor.shape or inside.known == 0:
            return default
        if inside.known == 1:
            return self.load(tensor, at)

        def guard(value: Scalar, otherwise: Scalar) -> Scalar:
            return Scalar(tirx.if_then_else(inside.expr, value.expr, otherwise.expr), inside, otherwise)

        value = self.load(tensor, at)
        if isinstance(value, Complex):
            return Complex(guard(value.real, default.real), guard(value.imag, default.imag))
        return guard(value, default)

    def finish(self, composite: dialect.Composite) -> tuple[tirx.PrimFunc, list[Sym]]:
        """The function, and the dims that it takes between its inputs and its outputs."""
        extents = [self.dim(size) for size in self.domain]
        reads, writes = list(self.inputs.values()), [output.buffer for output in self.outputs]
        body = self.writer.end(first=[*map(allocation, self._cells.values())])
        body = words.widen(body) if self.wraps_words else body
        hides_literals = literals.has_inexact(body)
        body = literals.as_bits(body) if hides_literals else body
        if 0 in self.domain:
            body, extents, self._axes = tirx.Evaluate(0), [], []
        loops = [tirx.Var(f"i{axis}", "int64") for axis in range(len(extents))]
        axes = [
            tirx.IterVar(_range(n), var, tirx.IterVar.DataPar)
            for var, n in zip(self._axes, extents, strict=True)
        ]
        # dlight's rule for GEMV fails on any kernel whose first written region is more than one element.
        written = [_corner(writes[0]), *map(_region, writes)]
        inner = s_tir.SBlock(axes, [*map(_region, reads)], written, "compute", body)
        body = s_tir.SBlockRealize(loops, True, inner)
        for var, extent in reversed(list(zip(loops, extents, strict=True))):
            body = tirx.For(var, int64(0), extent, tirx.ForKind.SERIAL, body)
        scalars = [sym for sym in self._vars if sym not in self._in_shapes]
        function = tirx.PrimFunc(
            [*reads, *(self._vars[sym] for sym in scalars), *writes], block("root", body)
        )
        attributes = {"tirx.noalias": True, "s_tir": True, **_NEVER_FUSED, **dialect.attributes(composite)}
        attributes |= {dialect.PINNED: True} if self.is_pinned else {}
        attributes |= {dialect.WIDE_WORDS: True} if self.wraps_words else {}
        attributes |= {dialect.LITERALS_AS_BITS: True} if hides_literals else {}
        return function.with_attr(attributes), scalars

    def _spans(self, index: Scalar, size: Dim) -> bool:
        return any(
            index is axis and size == extent for axis, extent in zip(self.index, self.domain, strict=True)
        )

    def _var(self, sym: Sym) -> tirx.Var:
        if sym not in self._vars:
            self._vars[sym] = tirx.Var(f"n{len(self._vars)}", "int64")
        return self._vars[sym]

    def _buffer(self, shape: Sequence[Dim], dtype: str, name: str) -> tirx.Buffer:
        if dtype not in dtypes.NUMERIC:
            raise UnsupportedError(f"it cannot be compiled for dtype {dtype}")
        self._in_shapes.update(size for size in shape if isinstance(size, Sym))
        extents = [self._var(size) if isinstance(size, Sym) else size for size in shape]
        return buffer(extents + [2] * (dtype in dtypes.COMPLEX), dtypes.real(dtype), name)


class Output:
    """An array that a kernel writes. Once the kernel is finished, `tensor` is its value."""

    tensor: Tensor

    def __init__(self, storage: tirx.Buffer, shape: tuple[Dim, ...], dtype: str) -> None:
        self.buffer, self.shape, self.dtype = storage, shape, dtype

    def __getitem__(self, indices: Any) -> Any:
        return _snapshot(_read(self.buffer, _positions(indices, len(self.shape)), self.dtype))

    def __setitem__(self, indices: Any, value: Any) -> None:
        at = [index.expr for index in _positions(indices, len(self.shape))]
        value, writer = scalar(value, self.dtype), active_kernel.get().writer
        if isinstance(value, Complex):
            writer.store(self.buffer, [*at, 0], value.real.expr)
            writer.store(self.buffer, [*at, 1], value.imag.expr)
        else:
            writer.store(self.buffer, at, stored(value, self.dtype))


class Local:
    """A mutable number: read and assign its `value`."""

    def __init__(self, initial: Any, dtype: str | None = None) -> None:
        initial = scalar(initial, dtype)
        self.dtype = initial.dtype
        parts = 2 if isinstance(initial, Complex) else 1
        self._storage = active_kernel.get().writer.allocate(parts, dtypes.real(self.dtype))
        self.value = initial

    @property
    def live(self) -> Any:
        """The value at whatever point the expression is used, as `repeat_while` needs."""
        real = Scalar(tirx.BufferLoad(self._storage, [int64(0)]))
        return (
            Complex(real, Scalar(tirx.BufferLoad(self._storage, [int64(1)])))
            if self.dtype in dtypes.COMPLEX
            else real
        )

    @property
    def value(self) -> Any:
        return _snapshot(self.live)

    @value.setter
    def value(self, value: Any) -> None:
        value = scalar(value, self.dtype)
        for position, part in enumerate((value.real, value.imag) if isinstance(value, Complex) else (value,)):
            active_kernel.get().writer.store(self._storage, [position], part.expr)


class LocalArray:
    """A few mutable integers or floats. They start uninitialised."""

    def __init__(self, size: int, dtype: str) -> None:
        writer = active_kernel.get().writer
        self._storage, self.dtype = writer.allocate(size, dtype), dtype
        # TVM shrinks a buffer to the region that it sees used, and takes a Local in an index for a
        # constant. It leaves alone a buffer that has an alias.
        writer.add(tirx.DeclBuffer(buffer([size], dtype, "alias", writer.scope), data=self._storage.data))

    def __getitem__(self, index: Any) -> Any:
        return _snapshot(Scalar(tirx.BufferLoad(self._storage, [scalar(index, "int64").expr])))

    def __setitem__(self, index: Any, value: Any) -> None:
        at, value = scalar(index, "int64"), scalar(value, self.dtype)
        active_kernel.get().writer.store(self._storage, [at.expr], value.expr)


@contextmanager
def loop(extent: Any) -> Iterator[Any]:
    """Count from 0 up to `extent`, in order. A negative extent runs no iteration."""
    with active_kernel.get().writer.loop(scalar(extent, "int64").expr) as var:
        yield Scalar(var)


@contextmanager
def loops(extents: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
    with ExitStack() as stack:
        yield tuple(stack.enter_context(loop(extent)) for extent in extents)


@contextmanager
def repeat_while(condition: Callable[[], Any]) -> Iterator[None]:
    going = Local(truth(condition()), "int32")
    with active_kernel.get().writer.repeat_while((going.live > 0).expr):
        yield
        going.value = truth(condition())


def kept(value: Any) -> Any:
    """`value`, computed once and held in a variable. The kernel is then no map.

    TVM's simplifier expands named expressions wherever they are used, in time that doubles with
    each level of reuse. It does not look through a variable, and LLVM removes that.
    """
    value = scalar(value)
    if isinstance(value, Complex):
        return Complex(kept(value.real), kept(value.imag))
    if value.dtype == "bool":
        return kept(value.astype("int32")) > 0
    kernel = active_kernel.get()
    kernel.writer.store(cell := kernel.cell(value.dtype), [0], value.expr)
    return _snapshot(Scalar(tirx.BufferLoad(cell, [int64(0)])))


def wrap_words() -> None:
    """Declare that the kernel's uint64 arithmetic overflows on purpose, as a hash's does."""
    active_kernel.get().wraps_words = True


def when(condition: Any) -> Any:
    return active_kernel.get().writer.when(truth(condition).expr)


def otherwise() -> Any:
    return active_kernel.get().writer.otherwise()


def fold(extents: Sequence[Any], initial: Any, step: Callable[..., Any]) -> Any:
    """`step(total, *indices)` over a box, in row-major order. `initial` sets the dtype."""
    total = Local(initial)
    with loops(extents) as indices:
        total.value = step(total.value, *indices)
    return total.value


def sum_over(extents: Sequence[Any], dtype: str, term: Callable[..., Any]) -> Any:
    return fold(extents, scalar(0, dtype), lambda total, *indices: total + term(*indices))


def _positions(indices: Any, rank: int) -> list[Scalar]:
    indices = indices if isinstance(indices, tuple | list) else (indices,)
    if len(indices) != rank:
        raise IndexError(f"{len(indices)} indices for a tensor of rank {rank}")
    return [scalar(index, "int64") for index in indices]


def _known_element(tensor: Tensor, at: Sequence[Scalar]) -> Any:
    if tensor.known is None:
        return None
    if tensor.known.size == 1:
        return tensor.known.flat[0]
    position: Any = tuple(index.known for index in at)
    in_range = all(
        isinstance(i, int) and 0 <= i < n for i, n in zip(position, tensor.known.shape, strict=True)
    )
    return tensor.known[position] if in_range else None


def _read(source: tirx.Buffer, at: Sequence[Scalar], dtype: str) -> Any:
    # A load counts as one node: were it bound early, it would escape the guard of `load_or`.
    indices = [index.expr for index in at]
    if dtype in dtypes.COMPLEX:
        return Complex(*(Scalar(tirx.BufferLoad(source, [*indices, int64(part)])) for part in (0, 1)))
    load = tirx.BufferLoad(source, indices)
    active_kernel.get().casts_bfloat16 |= dtype == "bfloat16"
    return Scalar(tirx.Cast("float32", load) if dtype in dtypes.HALVES else load)


def _snapshot(value: Any) -> Any:
    """The value as of now, whatever is stored later."""
    if isinstance(value, Complex):
        return Complex(_snapshot(value.real), _snapshot(value.imag))
    return Scalar(active_kernel.get().let(value.expr))


def _range(extent: tirx.Expr) -> tvm.ir.Range:
    return tvm.ir.Range.from_min_extent(int64(0), extent)


def _region(whole: tirx.Buffer) -> Any:
    return tirx.BufferRegion(whole, [_range(extent) for extent in whole.shape])


def _corner(whole: tirx.Buffer) -> Any:
    return tirx.BufferRegion(whole, [_range(int64(1)) for _ in whole.shape])
