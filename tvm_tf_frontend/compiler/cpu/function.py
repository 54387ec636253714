"""A schedule as two TIR functions: one runs a stretch of tasks, and the entry shares them among threads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import tvm
from tvm import tirx

from ...symbolic import algebra as ix
from ...symbolic.algebra import Expr
from ...tir.writer import Writer, buffer, int64
from ..ir import scalar
from . import tir
from .code import Memory
from .evaluate import Code
from .schedule import Operands, Schedule

# In cycles. On two cores, small models got faster down to this, and no more at a third of it.
WORTH_THREADS = 10_000
# Kernels take tensors as flat memory and do not look at their shapes.
_ANY_SIZE = 1 << 40


@dataclass(frozen=True)
class Function:
    name: str
    # Of the entry: a C function of the addresses of the inputs and the output, and then of `symbols`.
    symbol: str
    dtypes: Sequence[str]
    symbols: Sequence[Expr]

    def packed(self) -> tirx.PrimFunc:
        """What the VM calls."""
        tensors, writer = [flat_tensor(dtype) for dtype in self.dtypes], Writer()
        scalars = [tirx.Var("n", "int64") for _ in self.symbols]
        _check(writer, tirx.call_extern("int32", self.symbol, *(x.data for x in tensors), *scalars))
        return tirx.PrimFunc([*tensors, *scalars], writer.end()).with_attr("global_symbol", self.name)


def flat_tensor(dtype: str) -> tirx.Buffer:
    return buffer([_ANY_SIZE], tir.memory_type(dtype), "tensor")


class _Arguments(dict[Expr, tir.Value]):
    """Makes a parameter of each symbol that the code turns out to use."""

    def __init__(self) -> None:
        super().__init__()
        self.symbols: dict[Expr, tirx.Var] = {}

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or (isinstance(key, Expr) and _is_argument(key))

    def parameter(self, key: Expr) -> tirx.Var:
        if key not in self.symbols:
            self.symbols[key] = tirx.Var(f"n{len(self.symbols)}", "int64")
        return self.symbols[key]

    __missing__ = parameter


def _is_argument(value: Expr) -> bool:
    """A size that a schedule derives from other symbols is computed from them."""
    return value.op in ("size", "symbol") and not isinstance(value.data, Expr)


def _sources(value: Expr) -> Sequence[ix.Index]:
    return [value.data] if isinstance(value.data, Expr) else value.args


def generate(
    symbol: str, schedule: Schedule, dtypes: Sequence[str]
) -> tuple[dict[tvm.ir.GlobalVar, tirx.PrimFunc], list[Expr]]:
    """The two functions, and the symbols that they take. `dtypes` are those of the inputs and the output."""
    (worker, symbols), callee = _worker(schedule, dtypes), tvm.ir.GlobalVar(f"{symbol}_tasks")
    entry = _entry(schedule, callee, dtypes, symbols).with_attr("global_symbol", symbol)
    return {callee: worker, tvm.ir.GlobalVar(symbol): entry}, symbols


def _entry(
    schedule: Schedule, worker: tvm.ir.GlobalVar, dtypes: Sequence[str], symbols: Sequence[Expr]
) -> tirx.PrimFunc:
    """Runs all the tasks, on several threads if that pays."""
    code, scalars = Code(schedule.machine), [tirx.Var("n", "int64") for _ in symbols]
    code.known.update(zip(symbols, scalars, strict=True))
    parameters = [*map(_pointer_to, dtypes), *scalars]

    def run(first: tir.Value, last: tir.Value) -> None:
        _check(code.writer, tvm.ir.Call(worker, [*parameters, first, last], ret_ty="int32"))

    for _ in code.when(scalar.lt(0, schedule.size)):
        tasks = code.writer.let(code.value(schedule.tasks))
        for is_shared in code.cases(_is_shared(schedule)):
            if is_shared:
                _share_out(code.writer, tasks, run)
            else:
                run(int64(0), tasks)
    return _returning_zero(parameters, code.finish())


def _check(writer: Writer, status: tir.Value) -> None:
    with writer.when(tirx.NE(status, tirx.IntImm("int32", 0))):
        writer.add(tirx.Evaluate(tirx.tvm_throw_last_error()))


def _returning_zero(parameters: Sequence[tirx.Var], body: tirx.Stmt) -> tirx.PrimFunc:
    body = tirx.SeqStmt([body, tirx.Return(tirx.IntImm("int32", 0))])
    return tirx.PrimFunc(parameters, body, tvm.ir.PrimType("int32"))


def _pointer_to(dtype: str) -> tirx.Var:
    return tirx.Var("data", tvm.ir.PointerType(tvm.ir.PrimType(tir.memory_type(dtype)), "global"))


def _worker(schedule: Schedule, dtypes: Sequence[str]) -> tuple[tirx.PrimFunc, list[Expr]]:
    code = Code(schedule.machine)
    code.known = arguments = _Arguments()
    pointers, memories = [], []
    for dtype in dtypes:
        pointers.append(_pointer_to(dtype))
        memories.append(Memory(flat_tensor(dtype), dtype))
        code.declare(tirx.DeclBuffer(memories[-1].buffer, data=pointers[-1]))
    output = Memory(memories[-1].buffer, dtypes[-1], schedule.kernel.offset)

    is_serial = _is_shared(schedule) is scalar.FALSE
    stretch = [tirx.Var("first", "int64"), tirx.Var("last", "int64")]
    first, last = ix.fresh_axis(schedule.tasks), ix.fresh_axis(schedule.tasks + 1)
    code.known.update({first: stretch[0], last: stretch[1]})
    schedule.run(
        code, Operands(memories[:-1], output), *((0, schedule.tasks) if is_serial else (first, last))
    )
    for needed_by_entry in ix.walk(schedule.tasks, schedule.cycles, schedule.size, into=_sources):
        if _is_argument(needed_by_entry):
            arguments.parameter(needed_by_entry)

    body = code.finish()
    # Scratch memory is freed when its scope ends, so the return comes outside it.
    for key, number in (("device_id", 0), ("device_type", 1)):
        body = tirx.AttrStmt(0, key, tirx.IntImm("int32", number), body)
    worker = _returning_zero([*pointers, *arguments.symbols.values(), *stretch], body)
    return worker.with_attr("tirx.noalias", True), list(arguments.symbols)


def _is_shared(schedule: Schedule) -> Expr:
    return scalar.all_of([scalar.nonnegative(schedule.cycles - WORTH_THREADS), scalar.lt(1, schedule.tasks)])


def _share_out(writer: Writer, tasks: tir.Value, run: Callable[[tir.Value, tir.Value], None]) -> None:
    # A parallel loop gives each thread a stretch. This one only finds its ends, and LLVM removes it.
    writer.begin()
    ends = writer.allocate(2, "int64")
    for k in (0, 1):
        writer.store(ends, [k], int64(0))
    count, last = (tirx.BufferLoad(ends, [int64(k)]) for k in (0, 1))
    with writer.loop(tasks, tirx.ForKind.PARALLEL) as task:
        writer.store(ends, [0], count + 1)
        writer.store(ends, [1], task + 1)
    with writer.when(count > 0):
        run(last - count, last)
    launched = writer.end()
    writer.add(tirx.AttrStmt(0, "pragma_parallel_launch_point", tirx.IntImm("int32", 1), launched))
