"""A schedule as two TIR functions: one runs a stretch of tasks, and the entry shares them among threads."""

from collections.abc import Sequence
from dataclasses import dataclass

import tvm
from tvm import tirx

from ...tir.writer import buffer, int64
from .. import expr as ix
from .. import scalar
from ..expr import Expr, Index
from . import tir
from .code import Memory
from .evaluate import Code
from .schedule import Operands, Schedule

# Waking the other threads and waiting for them costs several thousand cycles.
WORTH_THREADS = 40_000
# Kernels take tensors as flat memory and do not look at their shapes.
_ANY_SIZE = 1 << 40
# The argument that says where in its output a kernel starts.
OFFSET = ix.symbol("offset", is_size=False)


@dataclass(frozen=True)
class Function:
    name: str
    # What it takes after its inputs and its output.
    symbols: Sequence[Expr]
    definitions: dict[tvm.ir.GlobalVar, tirx.PrimFunc]


class _Arguments(dict[Expr, tir.Value]):
    """Makes a parameter of each symbol that the code turns out to use."""

    def __init__(self) -> None:
        super().__init__()
        self.symbols: dict[Expr, tirx.Var] = {}

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or (isinstance(key, Expr) and key.op in ("size", "symbol"))

    def parameter(self, key: Expr) -> tirx.Var:
        if key not in self.symbols:
            self.symbols[key] = tirx.Var(f"n{len(self.symbols)}", "int64")
        return self.symbols[key]

    __missing__ = parameter


def generate(name: str, schedule: Schedule, dtypes: Sequence[str], *, has_offset: bool) -> Function:
    """`dtypes` are those of the inputs and then the output."""
    code = Code(schedule.machine)
    code.known = arguments = _Arguments()
    pointers, memories = [], []
    for dtype in dtypes:
        kind = tir.memory_type(dtype)
        pointers.append(tirx.Var("data", tvm.ir.PointerType(tvm.ir.PrimType(kind), "global")))
        memories.append(Memory(buffer([_ANY_SIZE], kind, "tensor"), dtype))
        code.declare(tirx.DeclBuffer(memories[-1].buffer, data=pointers[-1]))
    output = Memory(memories[-1].buffer, dtypes[-1], OFFSET if has_offset else 0)

    is_serial = schedule.tasks == 1 or (isinstance(schedule.cycles, int) and schedule.cycles < WORTH_THREADS)
    stretch = [tirx.Var("first", "int64"), tirx.Var("last", "int64")]
    first, last = ix.fresh_axis(schedule.tasks), ix.fresh_axis(schedule.tasks + 1)
    code.known.update({first: stretch[0], last: stretch[1]})
    schedule.run(
        code, Operands(memories[:-1], output), *((0, schedule.tasks) if is_serial else (first, last))
    )
    for needed_by_entry in scalar.walk(schedule.tasks, schedule.cycles, schedule.size):
        if needed_by_entry.op in ("size", "symbol"):
            arguments.parameter(needed_by_entry)

    body = code.finish()
    # Scratch memory is freed when its scope ends, so the return comes outside it.
    for key, number in (("device_id", 0), ("device_type", 1)):
        body = tirx.AttrStmt(0, key, tirx.IntImm("int32", number), body)
    body = tirx.SeqStmt([body, tirx.Return(tirx.IntImm("int32", 0))])
    parameters = [*pointers, *arguments.symbols.values(), *stretch]
    worker = tirx.PrimFunc(parameters, body, tvm.ir.PrimType("int32")).with_attr("tirx.noalias", True)
    callee, symbols = tvm.ir.GlobalVar(f"{name}_tasks"), list(arguments.symbols)
    entry = _entry(callee, schedule, dtypes, symbols, is_serial).with_attr("global_symbol", name)
    return Function(name, symbols, {tvm.ir.GlobalVar(name): entry, callee: worker})


def _entry(
    callee: tvm.ir.GlobalVar, schedule: Schedule, dtypes: Sequence[str], symbols: list[Expr], is_serial: bool
) -> tirx.PrimFunc:
    code = Code(schedule.machine)
    writer = code.writer
    tensors = [buffer([_ANY_SIZE], tir.memory_type(dtype), "tensor") for dtype in dtypes]
    scalars = [tirx.Var("n", "int64") for _ in symbols]
    code.known.update(zip(symbols, scalars, strict=True))

    def call(first: tir.Value, last: tir.Value) -> None:
        status = tvm.ir.Call(
            callee, [*(tensor.data for tensor in tensors), *scalars, first, last], ret_ty="int32"
        )
        with writer.when(tirx.NE(status, tirx.IntImm("int32", 0))):
            writer.add(tirx.Evaluate(tirx.tvm_throw_last_error()))

    worth: Index = schedule.cycles - WORTH_THREADS
    shared = (
        scalar.FALSE
        if is_serial
        else scalar.all_of([scalar.nonnegative(worth), scalar.below(1, schedule.tasks)])
    )
    for _ in code.when(scalar.below(0, schedule.size)):
        tasks = writer.let(code.value(schedule.tasks))
        for is_shared in code.cases(shared):
            if not is_shared:
                call(int64(0), tasks)
                continue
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
                call(last - count, last)
            launched = writer.end()
            writer.add(tirx.AttrStmt(0, "pragma_parallel_launch_point", tirx.IntImm("int32", 1), launched))
    return tirx.PrimFunc([*tensors, *scalars], code.finish())
