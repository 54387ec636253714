"""Expressions as TIR, one element or one vector at a time."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import reduce
from typing import Any

from tvm import tirx

from ...symbolic import algebra as ix
from ...symbolic import dtypes
from ...symbolic.algebra import Expr, Index
from ...tir.writer import int64
from ..ir import nests, scalar
from . import maths, tir
from .code import Lanes, Memory, Register, Statements
from .tir import Value

# A float sum starts afresh after this many terms, or more in a huge one, to keep its rounding error small.
_RUN = 512
# Independent vectors that hide the latency of one chain of additions.
CHAINS = 4
# One side of a guard is skipped where no lane takes it, if it has more operations than this.
_WORTH_A_BRANCH = 48


class Code(Statements):
    """Loads must name a `Memory`, and functions must have been through `maths.expand`."""

    def value(self, root: Index, lanes: Lanes | None = None) -> Value:
        """A vector if it depends on the lanes' axis, and else a scalar."""
        if isinstance(root, int):
            return self.integer((root + 2**63) % 2**64 - 2**63)
        if root in self.known:
            return self.known[root]
        if all(isinstance(x, int) or x in self.known for x in self._eager_operands(root)):
            self._define(root, lanes, is_shared=False)  # the usual case, which needs no walk
        else:
            pending = [x for x in ix.walk(root, into=self._eager_operands) if x not in self.known]
            readers = Counter(arg for x in pending for arg in self._eager_operands(x))
            for x in pending:
                if x not in self.known:
                    self._define(x, lanes, is_shared=readers[x] > 1 and bool(x.args))
        return self.known[root]

    def _define(self, x: Expr, lanes: Lanes | None, *, is_shared: bool) -> None:
        own = lanes if lanes and lanes.axis in x.axes else None
        value = self._compute(x, own)
        is_held = is_shared or x.op == "index_div"
        self.known[x] = self.hold(value, x.dtype, own.count if own else 1) if is_held else value

    def vector(self, root: Index, lanes: Lanes | None) -> Value:
        value = self.value(root, lanes)
        return tir.splat(value, lanes.count) if lanes and lanes.axis not in ix.axes_in(root) else value

    def assign(self, memory: Memory, address: Index, body: Expr, lanes: Lanes | None = None) -> None:
        value = self.vector(body, lanes)
        if lanes is None or lanes.count == 1:
            self.store(memory, scalar.substitute(address, {lanes.axis: 0} if lanes else {}), value)
        elif ix.stride(address, lanes.axis) == 1:
            self.store(memory, scalar.substitute(address, {lanes.axis: 0}), value, lanes.count, lanes.mask)
        else:
            value = self.hold(value, body.dtype, lanes.count)
            for lane in range(lanes.count):
                for _ in self.when(scalar.lt(lane, ix.extent(lanes.axis))):
                    self.store(
                        memory, scalar.substitute(address, {lanes.axis: lane}), tir.shuffle([value], [lane])
                    )

    def in_step(self, body: Expr, instances: Sequence[tuple[Mapping[Index, Index], Lanes]]) -> None:
        """Compute several instances of `body`, from `scalar.substitutions`, an operation at a time."""
        if len(instances) < 2:
            return
        for x in ix.walk(body, into=self._eager_operands):
            for done, lanes in instances:
                if isinstance(own := done.get(x), Expr) and lanes.axis in own.axes and own not in self.known:
                    self.known[own] = self.hold(self.value(own, lanes), own.dtype, lanes.count)

    def hoist(self, body: Expr, lanes: Lanes | None = None) -> None:
        """Compute now the reductions in `body` that the loops still to be opened do not change."""

        def operands(x: Expr) -> Sequence[Any]:
            return () if x in self.known else x.args[:1] if x.op == "guard" else ix.children(x)

        for x in ix.walk(body, into=operands):
            if x.op == "reduce" and all(
                axis in self.known or (lanes and axis is lanes.axis) for axis in x.axes
            ):
                self.value(x, lanes)

    def _eager_operands(self, x: Expr) -> Sequence[Any]:
        return () if x in self.known or x.op in ("load", "guard", "reduce", "axis") else x.args

    def _compute(self, x: Expr, lanes: Lanes | None) -> Value:
        count = lanes.count if lanes else 1
        match x.op:
            case "const":
                return tir.constant(x.data, x.dtype)
            case "axis" if lanes:
                return tir.ramp(int64(0), count)
            case "size" if isinstance(x.data, Expr):  # a schedule's own, from `dims.size`
                return self.value(x.data)
            case "polynomial":
                return self._polynomial(x, lanes)
            case "load":
                return self._load(x.data, x.args[0], lanes)
            case "guard":
                return self._guard(x, lanes)
            case "reduce":
                return self._reduce_each_lane(x, lanes) if lanes else self._reduce(x)
        args = [self.vector(arg, lanes) for arg in x.args]
        kind = tir.vector_type(x.dtype, count)
        match x.op:
            case "index_div":
                return self._quotient(x, args[0], self._divisor(x.args[1], args[1], lanes), count)
            case "div" | "mod" if not dtypes.is_float(x.dtype):
                return tir.BINARY[x.op](args[0], self._divisor(x.args[1], args[1], lanes))
            case "nonnegative":
                return tirx.LE(tir.constant(0, "int64", count), args[0])
            case "is_negative":
                return tirx.Cast(kind, tirx.LT(args[0], tir.constant(0, "int64", count)))
            case "all":
                return reduce(tirx.And, args)
            case "not":
                return (tirx.Not if x.dtype == "bool" else tirx.BitwiseNot)(args[0])
            case "and" | "or" | "xor" if x.dtype == "bool":
                return tir.LOGICAL[x.op](*args)
            case "select":
                return tirx.Select(*args)
            case "cast":
                return tirx.Cast(kind, args[0])
            case "reinterpret":
                return tir.reinterpret(args[0], kind)
            case "fma":
                return tir.multiply_add(args[0], args[1], args[2], x.dtype, count)
            case "call" if x.data in maths.INSTRUCTIONS:
                return tir.intrinsic(maths.INSTRUCTIONS[x.data], kind, *args)
            case "call":
                return self._library_call(x, args, count)
        return tir.arithmetic(x.op, args[0], args[1], x.dtype, count)

    def _polynomial(self, x: Expr, lanes: Lanes | None) -> Value:
        if not lanes and (constant := ix.constant_term(x)):  # neighbouring addresses share the rest
            return tirx.Add(self.value(x - constant), self.value(constant))
        moving = [term for term in x.data if lanes and any(lanes.axis in atom.axes for atom in term[0])]
        products = []
        for atoms, coefficient in moving or x.data:
            factors = [*atoms, coefficient] if coefficient != 1 or not atoms else atoms
            products.append(reduce(tirx.Mul, (self.vector(factor, lanes) for factor in factors)))
        if moving and (rest := x - ix.polynomial(dict(moving))) != 0:
            products.append(self.vector(rest, lanes))
        return reduce(tirx.Add, products)

    def _divisor(self, source: Index, divisor: Value, lanes: Lanes | None) -> Value:
        """Lanes that are not in use must not trap."""
        if lanes is None or lanes.mask is None or isinstance(source, int) or source.op == "const":
            return divisor
        return tirx.Select(lanes.mask, divisor, tir.constant(1, source.dtype, lanes.count))

    def _quotient(self, x: Expr, a: Value, b: Value, count: int) -> Value:
        numerator, divisor = x.args
        if isinstance(divisor, int) and divisor > 0 and divisor & (divisor - 1) == 0:
            return tirx.RShift(a, tir.constant(divisor.bit_length() - 1, "int64", count))
        if ix.surely_nonnegative(numerator) and ix.surely_nonnegative(divisor):
            unsigned = tir.vector_type("uint64", count)
            return tirx.Cast(
                tir.vector_type("int64", count), tirx.Div(tirx.Cast(unsigned, a), tirx.Cast(unsigned, b))
            )
        return tir.floor_divide(self.hold(a, "int64", count), self.hold(b, "int64", count), count)

    def _library_call(self, x: Expr, args: list[Value], count: int) -> Value:
        name = x.data + "f" * (x.dtype == "float32")
        if count == 1:
            return tirx.call_pure_extern(x.dtype, name, *args)
        args = [self.hold(arg, x.dtype, count) for arg in args]
        each = [
            tirx.call_pure_extern(x.dtype, name, *(tir.shuffle([a], [k]) for a in args)) for k in range(count)
        ]
        return tir.shuffle(each, range(count))

    # Loads

    def _load(self, memory: Memory, address: Index, lanes: Lanes | None) -> Value:
        if lanes is None:
            return self.load(memory, address)
        count, step = lanes.count, ix.stride(address, lanes.axis)
        first = scalar.substitute(address, {lanes.axis: 0}) if step is not None else 0
        if step == 1 or (count == 1 and step is not None):
            return self.load(memory, first, count, lanes.mask)
        if step in (2, 3, 4) and lanes.mask is None and count <= self.machine.lanes(memory.dtype):
            wide = self.lanes(count * (2 if step == 2 else 4), (count - 1) * step + 1)
            picks = range(0, count * step, step)
            return tir.shuffle([self.load(memory, first, wide.count, wide.mask)], picks)
        if step is None or not ix.is_flag(step):
            return self._gather(memory, address, lanes)
        # Broadcasting that is decided at run time.
        return self._either(
            scalar.lt(0, step),
            lambda: self.load(memory, first, count, lanes.mask),
            lambda: tir.splat(self.load(memory, first), count),
            memory.dtype,
            count,
        )

    def _gather(self, memory: Memory, address: Index, lanes: Lanes) -> Value:
        if lanes.mask is None and ix.stride(address, lanes.axis) is not None:
            each = [scalar.substitute(address, {lanes.axis: lane}) for lane in range(lanes.count)]
            loaded = [tir.to_memory(self.load(memory, place), memory.dtype, 1) for place in each]
            return tir.from_memory(tir.shuffle(loaded, range(lanes.count)), memory.dtype, lanes.count)
        places = self.vector(address + memory.offset, lanes)
        if lanes.mask is not None:  # some lane is in use, so there is a first element
            places = tirx.Select(lanes.mask, places, tir.constant(0, "int64", lanes.count))
        loaded = tirx.BufferLoad(memory.buffer, [self.hold(places, "int64", lanes.count)])
        return tir.from_memory(loaded, memory.dtype, lanes.count)

    # Branches

    def _either(
        self, condition: Expr, a: Callable[[], Value], b: Callable[[], Value], dtype: str, count: int
    ) -> Value:
        result = self.register(dtype, count)
        for holds in self.cases(condition):
            result.set(a() if holds else b())
        return result.get()

    def _guard(self, x: Expr, lanes: Lanes | None) -> Value:
        """What is the same in all lanes is a branch, and the rest is a mask."""
        condition, a, b = x.args
        parts = condition.args if condition.op == "all" else (condition,)
        varying = scalar.all_of(part for part in parts if lanes and lanes.axis in part.axes)
        uniform = scalar.all_of(part for part in parts if not lanes or lanes.axis not in part.axes)

        def chosen() -> Value:
            if lanes is None or varying is scalar.TRUE:
                return self.vector(a, lanes)
            mask = self.hold(self.vector(varying, lanes), "bool", lanes.count)
            return tirx.Select(mask, self._masked(a, lanes, mask), self._masked(b, lanes, tirx.Not(mask)))

        if varying is not scalar.TRUE and uniform is not scalar.TRUE and b.op != "const":
            varying, uniform = condition, scalar.TRUE  # or `b` would be written twice
        return self._either(
            uniform, chosen, lambda: self.vector(b, lanes), x.dtype, lanes.count if lanes else 1
        )

    def _masked(self, x: Expr, lanes: Lanes, mask: Value) -> Value:
        if x.op == "const" or x in self.known:
            return self.vector(x, lanes)
        mask = self.hold(mask if lanes.mask is None else tirx.And(mask, lanes.mask), "bool", lanes.count)
        some = scalar.TRUE
        is_long = sum(1 for _ in ix.walk(x, into=self._eager_operands)) > _WORTH_A_BRANCH
        if lanes.count == 1 or is_long or any(_needs_a_lane(inner, lanes.axis) for inner in ix.walk(x)):
            some = self.variable(
                tir.intrinsic("llvm.vector.reduce.or", "bool", mask) if lanes.count > 1 else mask, "bool"
            )
        narrowed = replace(lanes, mask=mask if lanes.count > 1 else None)
        with self.scope():
            zeros = tir.constant(0, x.dtype, lanes.count)
            return self._either(some, lambda: self.vector(x, narrowed), lambda: zeros, x.dtype, lanes.count)

    # Reductions

    def _reduce_each_lane(self, x: Expr, lanes: Lanes | None) -> Value:
        axes, (body,) = nests.merge(x.args[1:], [x.args[0]])
        self.hoist(body, lanes)
        total = self._accumulator(x, lanes.count if lanes else 1)
        with ExitStack() as nest:
            partial = self._open_loops(nest, x, axes[:-1], total, ix.extent(axes[-1]))
            partial, start, length = self._open_runs(nest, x, ix.extent(axes[-1]), 1, partial)
            with self.over(axes[-1], start, start + length):
                self._accumulate(x, partial, self.vector(body, lanes))
        return total.get()

    def _reduce(self, x: Expr) -> Value:
        """With the lanes along one of the reduction's own axes, if that pays."""
        axes, (body,) = nests.merge(x.args[1:], [x.args[0]])
        along = contiguous_axis(body, axes)
        if along is None:
            return self._reduce_each_lane(x, None)
        self.hoist(body)
        width, length = self.machine.lanes(x.dtype), ix.extent(along)
        chained = not isinstance(length, int) or length >= 2 * CHAINS * width
        wide = width * CHAINS if chained else width
        total = self._accumulator(x, width)
        with ExitStack() as nest:
            partial = self._open_loops(
                nest, x, [axis for axis in axes if axis is not along], total, length // width
            )
            partial, start, length = self._open_runs(nest, x, length, wide, partial)
            chains = self._accumulator(x, wide) if chained else partial
            for at, lanes in self.vectors(length, [wide, width] if chained else [width], narrow=False):
                value = self.vector(scalar.substitute(body, {along: start + at + lanes.axis}), lanes)
                if lanes.mask is not None:
                    value = tirx.Select(lanes.mask, value, self._identity(x, width))
                self._accumulate(x, chains if lanes.count == wide else partial, value)
            if chained:
                self._accumulate(x, partial, self._fold(x, chains.get(), wide, width))
        return self._fold(x, total.get(), width, 1)

    def _open_loops(
        self, nest: ExitStack, x: Expr, axes: list[Expr], total: Register, inner: Index
    ) -> Register:
        """Open the outer loops. A long sum gets a subtotal at each level."""
        for k, axis in enumerate(axes):
            nest.enter_context(self.over(axis))
            below = ix.product(map(ix.extent, axes[k + 1 :])) * inner
            if _rounds(x) and ix.estimate(below) >= 16:
                total = self._subtotal(nest, x, total)
        return total

    def _open_runs(
        self, nest: ExitStack, x: Expr, length: Index, width: int, total: Register
    ) -> tuple[Register, Index, Index]:
        if not _rounds(x) or (isinstance(length, int) and length <= 2 * _RUN * width):
            return total, 0, length
        run = self.settle(ix.maximum(length // (4 * _RUN * width), _RUN) * width)
        start = nest.enter_context(self.loop(ix.ceil_div(length, run))) * run
        return self._subtotal(nest, x, total), start, self.settle(ix.minimum(length - start, run), length + 1)

    def _subtotal(self, nest: ExitStack, x: Expr, total: Register) -> Register:
        partial = self._accumulator(x, total.count)
        nest.callback(lambda: self._accumulate(x, total, partial.get()))
        return partial

    def _identity(self, x: Expr, count: int) -> Value:
        return tir.constant(scalar.identity(x.data, x.dtype).data, x.dtype, count)

    def _accumulator(self, x: Expr, count: int) -> Register:
        return self.register(x.dtype, count, self._identity(x, count))

    def _accumulate(self, x: Expr, total: Register, value: Value) -> None:
        total.set(self._combine(x, total.get(), value, total.count))

    def _combine(self, x: Expr, a: Value, b: Value, count: int) -> Value:
        lanes = self.lanes(count)
        operands = (self.variable(value, x.dtype, lanes) for value in (a, b))
        return self.value(maths.expand(scalar.combine(x.data, *operands)), lanes)

    def _fold(self, x: Expr, value: Value, count: int, wanted: int) -> Value:
        while count > wanted:
            value, count = self.hold(value, x.dtype, count), count // 2
            value = self._combine(x, *(tir.shuffle([value], range(k, k + count)) for k in (0, count)), count)  # type: ignore[call-arg]
        return self.hold(value, x.dtype, count)


def gathers(body: Expr, along: Expr) -> int:
    """How many loads would not be of neighbouring elements, or of one, with the lanes along an axis."""
    steps = (ix.stride(load.args[0], along) for load in scalar.loads(body))
    return sum(step is None or (step not in (0, 1) and not ix.is_flag(step)) for step in steps)


def contiguous_axis(body: Expr, axes: Sequence[Expr]) -> Expr | None:
    """The axis of a reduction to put the lanes along."""
    if maths.calls_library(body):
        return None
    return next((a for a in reversed(axes) if ix.estimate(ix.extent(a)) >= 8 and not gathers(body, a)), None)


def _rounds(x: Expr) -> bool:
    return x.data == "sum" and dtypes.is_float(x.dtype)


def _needs_a_lane(x: Expr, axis: Expr) -> bool:
    """Whether it may fault even though all lanes are masked off."""
    if x.op == "load":
        return ix.stride(x.args[0], axis) != 1
    return x.op in ("div", "mod", "index_div") and not dtypes.is_float(x.dtype) and axis not in x.axes
