"""The body of one kernel: loops, registers and memory, addressed by indices."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, cached_property

import tvm
from tvm import tirx

from ...symbolic import algebra as ix
from ...symbolic import dtypes
from ...symbolic.algebra import Expr, Index
from ...tir.writer import Writer, buffer, int64
from ..ir import nests, scalar
from . import tir
from .machine import Cpu
from .tir import Value

ON_STACK = {"disable_lower_builtin": tirx.IntImm("bool", 1)}
_BANK = 32  # registers in one allocation


@dataclass(frozen=True, eq=False)
class Memory:
    """A flat array. `offset` is added to every address."""

    buffer: tirx.Buffer
    dtype: str
    offset: Index = 0
    is_scratch: bool = False


@dataclass(frozen=True)
class Register:
    """A variable that LLVM keeps in a register.

    TIR's own Bind will not do: the code generator analyses each one, in time that can be exponential in a
    chain of them, and fails on a vector of bools.
    """

    writer: Writer
    bank: tirx.Buffer
    place: Value
    dtype: str
    count: int

    def get(self) -> Value:
        return self._read

    @cached_property
    def _read(self) -> Value:
        return tir.from_memory(tirx.BufferLoad(self.bank, [self.place]), self.dtype, self.count)

    def set(self, value: Value) -> None:
        self.writer.add(
            tirx.BufferStore(self.bank, tir.to_memory(value, self.dtype, self.count), [self.place])
        )


@dataclass(frozen=True)
class Lanes:
    """A vector of `count` elements. `axis` runs over the first few, which are the only ones accessed."""

    axis: Expr
    count: int
    # Which lanes may be accessed, or None for all.
    mask: Value = field(default=None, compare=False)


class Statements:
    """All but the evaluation of expressions, which `evaluate.Code` adds."""

    def __init__(self, machine: Cpu) -> None:
        self.machine = machine
        self.writer = Writer()
        self.known: dict[Expr, Value] = {}
        self._rolls = False
        self._integers: dict[int, Value] = {}
        self._declarations: list[tirx.Stmt] = []
        # Of the current function's registers.
        self._allocations: list[tirx.Stmt] = []
        self._banks: dict[str, tirx.Buffer] = {}
        self._taken: Counter[str] = Counter()

    def value(self, root: Index, lanes: Lanes | None = None) -> Value:
        raise NotImplementedError

    def integer(self, number: int) -> Value:
        if number not in self._integers:
            self._integers[number] = int64(number)
        return self._integers[number]

    def finish(self) -> tirx.Stmt:
        return _sequence([*self._declarations, *self._allocations, self.writer.end()])

    def declare(self, statement: tirx.Stmt) -> None:
        self._declarations.append(statement)

    # Storage

    def register(self, dtype: str, count: int = 1, initial: Value = None) -> Register:
        kind = tir.memory_type(dtype, count)
        place = self._taken[kind] % _BANK
        self._taken[kind] += 1
        if place == 0:
            self._banks[kind] = buffer([_BANK], kind, "registers")
            self._allocations.append(tirx.AllocBuffer(self._banks[kind], annotations=ON_STACK))
        register = Register(self.writer, self._banks[kind], _place(place), dtype, count)
        if initial is not None:
            register.set(initial)
        return register

    def hold(self, value: Value, dtype: str, count: int = 1) -> Value:
        """Compute a value here, once."""
        return self.register(dtype, count, value).get()

    def variable(self, value: Value, dtype: str, lanes: Lanes | None = None) -> Expr:
        """A TIR value as an expression."""
        name = ix.intern("variable", (lanes.axis,) if lanes else (), dtype, object())
        self.known[name] = value
        return name

    def settle(self, index: Index, limit: Index | None = None) -> Index:
        """Compute an index here, once. With a limit, it is promised to lie in [0, limit)."""
        if isinstance(index, int) or index.op == "axis":
            return index
        value = self.hold(self.value(index), "int64")
        if limit is None:
            return self.variable(value, "int64")
        self.known[name := ix.fresh_axis(limit)] = value
        return name

    def opaque(self, index: Index) -> Index:
        """Compute an index here, so that LLVM cannot regroup its terms with those that are added to it."""
        if isinstance(index, int):
            return index
        return self.variable(self.hold(tir.opaque(self.value(index)), "int64"), "int64")

    def rebased(self, memory: Memory, address: Index) -> Memory:
        """The memory from an address on. Constant addresses in it share one pointer."""
        return replace(memory, offset=self.opaque(address + memory.offset))

    def scratch(self, size: Index, dtype: str) -> Memory:
        """Memory of this thread's own. One of a known size is allocated once, wherever it is asked for."""
        array = buffer([self.value(size)], tir.memory_type(dtype), "scratch")
        (self.declare if isinstance(size, int) else self.writer.add)(tirx.AllocBuffer(array))
        return Memory(array, dtype, is_scratch=True)

    # Access

    def lanes(self, count: int, active: Index | None = None) -> Lanes:
        """`active` must be at least 1."""
        active = count if active is None else active
        if active == count:
            return Lanes(ix.fresh_axis(count), count)
        limit = tir.splat(tirx.Cast("int32", self.value(active)), count)
        mask = tirx.LT(tirx.Ramp(tirx.IntImm("int32", 0), tirx.IntImm("int32", 1), count), limit)
        return Lanes(ix.fresh_axis(active), count, mask)

    def load(self, memory: Memory, address: Index, count: int = 1, mask: Value = None) -> Value:
        """Neighbouring elements, with zeros outside the mask."""
        where = tir.ramp(self.value(address + memory.offset), count)
        if mask is None:
            return tir.from_memory(tirx.BufferLoad(memory.buffer, [where]), memory.dtype, count)
        loaded = tirx.op.masked_load(tir.memory_type(memory.dtype, count), memory.buffer, where, mask)
        zeros = tir.constant(0, tir.memory_type(memory.dtype), count)
        return tir.from_memory(tirx.Select(mask, loaded, zeros), memory.dtype, count)

    def store(self, memory: Memory, address: Index, value: Value, count: int = 1, mask: Value = None) -> None:
        where = tir.ramp(self.value(address + memory.offset), count)
        value = tir.to_memory(value, memory.dtype, count)
        if mask is None:
            self.writer.add(tirx.BufferStore(memory.buffer, value, [where]))
        else:
            self.writer.add(tirx.Evaluate(tirx.op.masked_store(memory.buffer, value, where, mask)))

    def move(self, memory: Memory, target: Index, source: Index, count: Index) -> None:
        """Copy elements to a place that may overlap them."""
        size = self.value(count * dtypes.item_size(memory.dtype))
        places = (self.pointer(memory, address) for address in (target, source))
        self.writer.add(tirx.Evaluate(tirx.call_extern("handle", "memmove", *places, size)))

    def prefetch(self, memory: Memory, address: Index) -> None:
        """Into the level 2 cache. The address need not be valid."""
        self.writer.add(tir.prefetch(self.pointer(memory, address)))

    def pointer(self, memory: Memory, address: Index) -> Value:
        return tirx.address_of(tirx.BufferLoad(memory.buffer, [self.value(address + memory.offset)]))

    # Control. The generators yield inside the open loop or branch, as often as they have variants of it.

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Forget afterwards what is computed inside."""
        before = len(self.known)
        yield
        while len(self.known) > before:
            self.known.popitem()

    @contextmanager
    def outlined(self) -> Iterator[None]:
        """A function of its own, since LLVM's time grows faster than a function's size."""
        outer = self._banks, self._taken, self._allocations
        self._banks, self._taken, self._allocations = {}, Counter(), []
        self.writer.begin()
        with self.scope():
            yield
        body = _sequence([*self._allocations, self.writer.end()])
        self._banks, self._taken, self._allocations = outer
        self.writer.add(tirx.AttrStmt(0, "compute_scope", tvm.ir.StringImm("part"), body))
        # Until the next statement TVM keeps that function's debug location, which LLVM's verifier rejects.
        self.hold(int64(0), "int64")

    @contextmanager
    def rolling(self, rolls: bool = True) -> Iterator[None]:
        """Whether LLVM is to leave the loops that are opened inside as they are written.

        Otherwise it may unroll and vectorise them. A nest that is already tiled only gets larger by that, and
        strength reduction then takes cubic time in the number of a loop's addresses.
        """
        before, self._rolls = self._rolls, rolls
        yield
        self._rolls = before

    @contextmanager
    def over(self, axis: Expr, start: Index = 0, stop: Index | None = None) -> Iterator[Expr]:
        """A loop of an axis, over all or a part of its range."""
        stop = ix.extent(axis) if stop is None else stop
        if self._rolls:
            with self._rolled(stop, [(start, 1)]) as (self.known[axis],):
                yield axis
            return
        first = self.value(start)
        with self.writer.loop(self.value(stop - start)) as counter, self.scope():
            self.known[axis] = counter if start == 0 else tirx.Add(first, counter)
            yield axis

    @contextmanager
    def strided(self, count: Index, counters: Sequence[tuple[Index, Index]]) -> Iterator[list[Index]]:
        """A rolled loop that is already strength-reduced: it has a counter for each (start, step)."""
        if count == 1:
            with self.scope():
                yield [self.opaque(start) for start, _ in counters]
            return
        start, step = counters[0]
        if not isinstance(step, int) or step <= 0:
            start, step = 0, 1
        distinct = [*dict.fromkeys([(start, step), *counters])]
        with self._rolled(start + count * step, distinct) as values:
            yield [self.variable(values[distinct.index(counter)], "int64") for counter in counters]

    @contextmanager
    def _rolled(self, stop: Index, counters: Sequence[tuple[Index, Index]]) -> Iterator[list[Value]]:
        """Until the first counter reaches `stop`. LLVM cannot tell the trip count from opaque counters."""
        registers = [self.register("int64", 1, self.value(start)) for start, _ in counters]
        end, *steps = (self.value(self.settle(x)) for x in (stop, *(step for _, step in counters)))
        with self.writer.repeat_while(tirx.LT(registers[0].get(), end)), self.scope():
            yield [register.get() for register in registers]
            for register, step in zip(registers, steps, strict=True):
                register.set(tir.opaque(tirx.Add(register.get(), step)))

    @contextmanager
    def loop(self, count: Index) -> Iterator[Index]:
        if count == 1:
            with self.scope():
                yield 0
        else:
            with self.over(ix.fresh_axis(count)) as axis:
                yield axis

    @contextmanager
    def between(self, start: Index, stop: Index, limit: Index) -> Iterator[Index]:
        """A loop from `start` to `stop`, which lie in [0, limit]."""
        if isinstance(start, int) and stop == start + 1:
            with self.scope():
                yield start
        else:
            with self.over(ix.fresh_axis(limit), self.settle(start), stop) as axis:
                yield axis

    @contextmanager
    def span(self, shape: Sequence[Index], first: Index, last: Index) -> Iterator[tuple[Index, ...]]:
        """The elements of a box whose flat positions are in [first, last), without a division for each."""
        *outer, inner = shape or (1,)
        with self.rows(ix.product(outer), inner, first, last) as (row, start, stop):
            place = [self.settle(i, size) for i, size in zip(nests.unflatten(row, outer), outer, strict=True)]
            with self.between(start, stop, inner) as column:
                yield (*place, column)[: len(shape)]

    @contextmanager
    def rows(
        self, count: Index, length: Index, first: Index, last: Index
    ) -> Iterator[tuple[Index, Index, Index]]:
        """Each row that the flat range [first, last) touches, and where in the row it starts and stops."""
        if count == 1:
            yield 0, first, last
        elif length == 1:
            with self.between(first, last, count) as row:
                yield row, 0, 1
        else:
            with self.between(first // length, ix.ceil_div(last, length), count) as row:
                yield row, ix.maximum(first - row * length, 0), ix.minimum(last - row * length, length)

    def when(self, condition: Expr) -> Iterator[None]:
        """Runs its body at most once, and not at all if the condition is known to be false."""
        for holds in self.cases(condition, otherwise=False):
            if holds:
                yield

    def cases(self, condition: Expr, *, otherwise: bool = True) -> Iterator[bool]:
        if condition.op == "const":
            yield condition.data
            return
        with self.writer.when(self.value(condition)), self.scope():
            yield True
        if otherwise:
            with self.writer.otherwise(), self.scope():
                yield False

    def vectors(
        self, length: Index, widths: Sequence[int], *, narrow: bool = True
    ) -> Iterator[tuple[Index, Lanes]]:
        """Cover [0, length) with vectors of each width in turn, and then one that is partly used.

        That one has the last width, or with `narrow`, may have a smaller one.
        """
        done: Index = 0
        for width in widths:
            whole = (length - done) // width
            if whole != 0:
                with self.loop(whole) as step:
                    yield done + step * width, self.lanes(width)
            done = done + whole * width
        rest = length - done
        for _ in self.when(scalar.lt(0, rest) if widths[-1] > 1 else scalar.FALSE):
            width = max(2, 1 << (rest - 1).bit_length()) if narrow and isinstance(rest, int) else widths[-1]
            yield done, self.lanes(min(width, widths[-1]), rest)


@cache
def _place(number: int) -> Value:
    """Not a literal, for each use of which TVM would build a tree of alias information."""
    return tirx.Cast("int64", tirx.IntImm("int32", number))


def _sequence(statements: list[tirx.Stmt]) -> tirx.Stmt:
    return statements[0] if len(statements) == 1 else tirx.SeqStmt(statements)
