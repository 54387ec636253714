"""What every generator of kernels provides."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ...symbolic import algebra as ix
from ...symbolic.algebra import Expr, Index, Shape
from ..ir import nests, scalar
from ..ir.graph import Anchor
from ..passes.fuse import FusedKernel, result
from . import maths
from .code import Lanes, Memory
from .evaluate import Code, gathers
from .machine import Cpu
from .tir import Value

# Enough independent vectors to keep two arithmetic units with a latency of four cycles busy.
IN_STEP = 8
# With no more `work` than this, a kernel is one chunk for each thread: CHUNK_WORK in runtime/c/parallel.c.
ONE_CHUNK = 1 << 22


@dataclass(frozen=True)
class Operands:
    inputs: Sequence[Memory]
    output: Memory

    def bind(self, body: Expr) -> Expr:
        """A kernel's body, fit for `Code`."""
        return maths.expand(
            scalar.replace_loads(body, lambda x: scalar.load(self.inputs[x.data], x.args, x.dtype))
        )


class Schedule:
    """A kernel as a row of independent tasks. Each thread gets one stretch of them, all of like length."""

    tasks: Index
    # Roughly, for all the tasks. It decides whether threads are worth waking.
    cycles: Index
    # Whether its loops need no unrolling or vectorising by LLVM.
    is_tiled = True

    def __init__(self, kernel: FusedKernel, machine: Cpu) -> None:
        self.kernel, self.machine = kernel, machine
        # Nothing runs if this is 0, so the code may divide by any dim of the result.
        self.size = ix.product(kernel.domain)

    def run(self, code: Code, operands: Operands, first: Index, last: Index) -> None:
        """Write the code for the tasks in [first, last), of which there is at least one."""
        with code.rolling(self.is_tiled):
            self.write(code, operands, first, last)

    def write(self, code: Code, operands: Operands, first: Index, last: Index) -> None:
        raise NotImplementedError


class Halo(NamedTuple):
    """Row y of a result reads the rows from `y * step + low` to `y * step + high` of an image."""

    step: int
    low: int
    high: int


@dataclass(eq=False, repr=False)
class Scheduled(Anchor):
    """An anchor that has a generator. Its results come as vectors along the last axis."""

    def schedule(self, kernel: FusedKernel, machine: Cpu) -> Schedule:
        raise NotImplementedError

    def halo(self) -> Halo | None:
        """Into the first input, if the kernel can be run on a few rows at a time."""
        return None

    def by_rows(self, kernel: FusedKernel, machine: Cpu) -> Schedule:
        """A schedule that has the same number of tasks for each row of the result in turn."""
        return self.schedule(kernel, machine)

    def accepts(self, body: Expr, address: Index) -> bool:
        last = nests.positions(self.shape)[-1]
        if isinstance(last, int) or ix.estimate(self.shape[-1]) < 8:
            # So few lanes are in use that anything long does better in a pass of its own.
            return scalar.cost(body) <= 8 and (isinstance(last, int) or ix.stride(address, last) == 1)
        return ix.stride(address, last) == 1 and not gathers(body, last) and not maths.calls_library(body)


class Results(NamedTuple):
    """An anchor's results at `place`, and after it along the last axis."""

    value: Value
    place: Shape
    lanes: Lanes


class Epilogue:
    """What an anchor's kernel does with each result."""

    def __init__(self, kernel: FusedKernel, operands: Operands) -> None:
        assert kernel.anchor is not None
        self.kernel, self.dtype = kernel, kernel.anchor.dtype
        self.body, self.output = operands.bind(kernel.body), operands.output
        # A long one goes in a loop, to keep the code small and the registers free.
        self.is_short = scalar.cost(self.body) <= 8

    def store(self, code: Code, results: Sequence[Results]) -> None:
        """A long epilogue takes several vectors in step, since each operation waits for the last."""
        count = 1 if self.is_short else ix.ceil_div(len(results), ix.ceil_div(len(results), IN_STEP))
        for first in range(0, len(results), count):
            group = [(self._instance(code, each), each.lanes) for each in results[first : first + count]]
            code.in_step(self.body, group)
            for done, lanes in group:
                address = done.get(self.kernel.address, self.kernel.address)
                code.assign(self.output, address, scalar.as_value(done.get(self.body, self.body)), lanes)

    def _instance(self, code: Code, results: Results) -> dict[Index, Index]:
        *row, column = results.place
        mapping = nests.at(self.kernel.domain, [*row, column + results.lanes.axis])
        mapping[result(self.dtype)] = code.variable(results.value, self.dtype, results.lanes)
        return scalar.substitutions([self.body, self.kernel.address], mapping)

    def prefetch(self, code: Code, place: Sequence[Index]) -> None:
        """The output at `place`, and the operands as large as it."""
        mapping = nests.at(self.kernel.domain, place)
        if not self.output.is_scratch:
            code.prefetch(self.output, scalar.substitute(self.kernel.address, mapping))
        for load in self._streamed:
            code.prefetch(load.data, scalar.substitute(load.args[0], mapping))

    @cached_property
    def _streamed(self) -> list[Expr]:
        axes = set(nests.axes_among(nests.positions(self.kernel.domain)))
        return [
            load
            for load in scalar.loads(self.body)
            if load.axes == axes and not any(x.op in ("load", "result") for x in ix.walk(load.args[0]))
        ]
