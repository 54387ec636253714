"""Any PrimFunc as CUDA: a kernel for each loop nest, with a thread for each independent iteration.

TVM's own code generator is not used, since it needs a driver to give machine code, swaps `exp` for an
approximation, and comes with a simplifier that takes floats for real numbers.
"""

import math
from collections.abc import Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from ...errors import BuildError
from ..importer import parse
from . import syntax
from .routine import Routine
from .syntax import Source, type_of


class Translator:
    """Declares a function's parameters in a new routine. `write` adds its kernels."""

    def __init__(self, name: str, function: tirx.PrimFunc) -> None:
        self.routine, self._name, self._function = Routine(), name, function
        self._names: dict[Any, str] = {}
        self._code = Source()
        written = _written_buffers(function)
        for parameter in function.params:
            if tirx.buffer.is_buffer_var(parameter):
                self._declare_tensor(parameter, parameter in written)
            else:
                self._names[parameter] = self.routine.number(_dtype(parameter))

    def write(self) -> None:
        body = self._function.body
        if (
            isinstance(body, s_tir.SBlockRealize)
            and not body.block.iter_vars
            and not body.block.match_buffers
        ):
            for buffer in body.block.alloc_buffers:
                self._names[buffer] = self.routine.temporary(str(buffer.dtype), list(buffer.shape))
            body = body.block.body
        parts = body.seq if isinstance(body, tirx.SeqStmt) else [body]
        are_nests = all(isinstance(part, tirx.For | s_tir.SBlockRealize) for part in parts)
        for part in parts if are_nests else [body]:
            self._kernel(part)

    def size(self, shape: Sequence[Any]) -> str:
        if all(isinstance(size, tirx.IntImm) for size in shape):
            return str(math.prod(map(int, shape)))
        return "(" + " * ".join(map(self._int64, shape)) + ")"

    def _declare_tensor(self, buffer: Any, written: bool) -> None:
        name = self._names[buffer] = self.routine.tensor(str(buffer.dtype), written=written)
        for axis, size in enumerate(buffer.shape):
            if isinstance(size, tvm.ir.Var) and size not in self._names:
                self._names[size] = self.routine.dim(name, axis)

    def _kernel(self, nest: tirx.Stmt) -> None:
        shared, serial, body = _partition(nest)
        with self.routine.for_each(self.size([loop.extent for loop in shared])) as (self._code, position):
            for loop in reversed(shared):
                extent = self(loop.extent)
                self._bind(
                    loop.loop_var, position if loop is shared[0] else f"uint64_t({position}) % {extent}"
                )
                position = f"uint64_t({position}) / {extent}"
            for loop in reversed(serial):
                body = tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, body)
            self._statement(body)

    def _bind(self, var: Any, value: str) -> None:
        self._names[var] = self._code.let(_dtype(var), value)

    def _statement(self, statement: tirx.Stmt) -> None:
        code = self._code
        if isinstance(statement, tirx.SeqStmt):
            for part in statement.seq:
                self._statement(part)
        elif isinstance(statement, tirx.Bind):
            self._bind(statement.var, self(statement.value))
        elif isinstance(statement, tirx.BufferStore):
            code.line(f"{self._element(statement.buffer, statement.indices)} = {self(statement.value)};")
        elif isinstance(statement, tirx.AllocBuffer):
            self._allocate(statement.buffer)
        elif isinstance(statement, tirx.For):
            dtype = _dtype(statement.loop_var)
            first = self(statement.min)
            end = code.let(dtype, f"{first} + {self(statement.extent)}")  # evaluated once, as in TIR
            i = self._names[statement.loop_var] = code.name("i")
            self._nested(f"for ({type_of(dtype)} {i} = {first}; {i} < {end}; ++{i})", statement.body)
        elif isinstance(statement, tirx.While):
            self._nested(f"while ({self(statement.condition)})", statement.body)
        elif isinstance(statement, tirx.IfThenElse):
            self._nested(f"if ({self(statement.condition)})", statement.then_case)
            if statement.else_case is not None:
                self._nested("else", statement.else_case)
        elif isinstance(statement, s_tir.SBlockRealize) and not statement.block.match_buffers:
            self._block(statement)
        elif isinstance(statement, tirx.DeclBuffer):
            pass  # An alias gets no name, so a use of it is refused.
        elif not isinstance(statement, tirx.Evaluate) or not isinstance(statement.value, tirx.IntImm):
            raise self._refusal(statement)

    def _nested(self, head: str, body: tirx.Stmt) -> None:
        with self._code.block(head):
            self._statement(body)

    def _block(self, realize: s_tir.SBlockRealize) -> None:
        block, predicate = realize.block, self(realize.predicate)
        with self._code.block("" if predicate == "true" else f"if ({predicate})"):
            for axis, value in zip(block.iter_vars, realize.iter_values, strict=True):
                self._bind(axis.var, self(value))
            for buffer in block.alloc_buffers:
                self._allocate(buffer)
            if block.init is not None:
                reduced = (axis for axis in block.iter_vars if axis.iter_type == tirx.IterVar.CommReduce)
                at_start = [f"{self(axis.var)} == {self(axis.dom.min)}" for axis in reduced]
                self._nested(f"if ({' && '.join(at_start) or 'true'})", block.init)
            self._statement(block.body)

    def _allocate(self, buffer: Any) -> None:
        if not (size := self.size(buffer.shape)).isdigit():
            raise self._refusal(f"a thread allocates {buffer.name}, whose size is not constant")
        name = self._names[buffer] = self._code.name("local")
        self._code.line(f"{type_of(str(buffer.dtype))} {name}[{max(int(size), 1)}];")

    def _int64(self, value: Any) -> str:
        return syntax.cast(self(value), _dtype(value), "int64")

    def _element(self, buffer: Any, indices: Sequence[Any]) -> str:
        address = self._int64(indices[0]) if indices else "0"
        for index, size in zip(list(indices)[1:], list(buffer.shape)[1:], strict=True):
            address = f"({address}) * {self(size)} + {self(index)}"
        return f"{self(buffer)}[{address}]"

    def __call__(self, value: Any) -> str:
        if isinstance(value, tvm.ir.Var) and value in self._names:
            return self._names[value]
        if (dtype := _dtype(value)) not in parse.DTYPES:
            raise self._refusal(value)
        if isinstance(value, tirx.IntImm | tirx.FloatImm):
            return syntax.literal(value.value, dtype)
        if isinstance(value, tvm.ir.TensorLoad):
            return self._element(value.source, value.indices)
        if type(value) in parse.BINARY:
            return self._operation(parse.BINARY[type(value)], [value.a, value.b])
        if isinstance(value, tirx.Not | tirx.BitwiseNot):
            return self._operation("not", [value.a])
        if isinstance(value, tirx.Cast):
            return syntax.cast(self(value.value), _dtype(value.value), dtype)
        if isinstance(value, tirx.Select):
            return self._choice([value.condition, value.true_value, value.false_value])
        if isinstance(value, tvm.ir.Call) and isinstance(value.op, tvm.ir.Op):
            return self._call(value, value.op.name.split(".")[-1], list(value.args), dtype)
        raise self._refusal(value)

    def _call(self, call: Any, name: str, operands: list[Any], dtype: str) -> str:
        if name == "call_pure_extern":
            return f"::{operands[0].value}({', '.join(map(self, operands[1:]))})"
        if name == "if_then_else":
            return self._choice(operands)
        if name == "reinterpret":
            return syntax.reinterpret(self(operands[0]), _dtype(operands[0]), dtype)
        if name == "large_uint_imm":
            return syntax.literal(operands[1].value << 32 | operands[0].value, dtype)
        if name in ("rsqrt", "sigmoid"):
            one, (x,) = tirx.const(1, dtype), operands
            return self(one / (tirx.sqrt(x) if name == "rsqrt" else one + tirx.exp(-x)))
        if name in parse.INTRINSICS or name in ("round", "fma"):
            return self._operation("nearbyint" if name == "round" else name, operands)
        raise self._refusal(call)

    def _operation(self, op: str, operands: Sequence[Any]) -> str:
        return syntax.operation(op, [self(operand) for operand in operands], _dtype(operands[0]))

    def _choice(self, operands: Sequence[Any]) -> str:
        return "({} ? {} : {})".format(*map(self, operands))

    def _refusal(self, what: Any) -> BuildError:
        shown = str(what).strip().splitlines()[-1].strip()[:120]
        return BuildError(f"The function {self._name} cannot run on a GPU ({shown}). Compile for 'llvm'.")


def _dtype(value: Any) -> str:
    return str(getattr(value.ty, "dtype", None))


def _written_buffers(function: tirx.PrimFunc) -> set[Any]:
    written: set[Any] = set()
    tvm_ffi.structural_walk(function.body, (tirx.BufferStore, lambda store: written.add(store.buffer)))
    return written


def _partition(nest: tirx.Stmt) -> tuple[list[tirx.For], list[tirx.For], tirx.Stmt]:
    """The loops that a block declares independent, the others around it, and the block."""
    loops, body = [], nest
    while isinstance(body, tirx.For):
        loops.append(body)
        body = body.body
    if not isinstance(body, s_tir.SBlockRealize):
        return [], [], nest
    pairs = zip(body.block.iter_vars, body.iter_values, strict=True)
    independent = {value for axis, value in pairs if axis.iter_type == tirx.IterVar.DataPar}
    bounds: set[Any] = set()
    tvm_ffi.structural_walk([[loop.min, loop.extent] for loop in loops], (tvm.ir.Var, bounds.add))
    if any(loop.loop_var in bounds or not tvm_ffi.structural_equal(loop.min, 0 * loop.min) for loop in loops):
        return [], [], nest
    shared = [loop for loop in loops if loop.loop_var in independent]
    return shared, [loop for loop in loops if loop.loop_var not in independent], body
