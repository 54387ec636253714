"""Kernels without an anchor: elementwise work, data movement, pooling and reductions."""

from contextlib import ExitStack
from typing import NamedTuple

from ...symbolic import algebra as ix
from ...symbolic.algebra import Expr, Index
from ..ir import nests, scalar
from ..passes.fuse import FusedKernel
from . import maths
from .evaluate import CHAINS, Code, contiguous_axis, gathers
from .machine import Cpu
from .schedule import Operands, Schedule

# Elements in one task, where a long row is shared among threads.
_CHUNK = 1024
# Rows that a transpose takes together, so as to use all of each cache line that it reads.
_BLOCK = 16
# Rows of this length are no slower than one long row.
_LONG_ROW = 64


class Flat(NamedTuple):
    """A map along one axis, on the condition that each operand has the result's shape or one element."""

    condition: Expr
    axis: Expr
    body: Expr


class MapSchedule(Schedule):
    """The lanes go along the last axis. The tasks are rows, or chunks of long ones.

    `kept` leading axes stay as they are, and then the tasks are exactly those.
    """

    is_tiled = False

    def __init__(self, kernel: FusedKernel, machine: Cpu, kept: int = 0) -> None:
        super().__init__(kernel, machine)
        self.kept = nests.axes_among(nests.positions(kernel.domain)[:kept]) if kept else None
        self.axes, self.element, self.address = self._nest()
        body = self.element
        self.widths = self._widths(body)
        self.partner = self._partner(body)
        self.depth = len(self.kept) if self.kept is not None else self._task_depth(body)
        self.chunk = self.widths[0] * max(1, _CHUNK // self.widths[0] // (1 + scalar.cost(body) // 16))
        self.tasks = ix.product(self._task_shape())
        moved = 2 * (1 + len(kernel.inputs)) + 8 * bool(self.axes and gathers(body, self.axes[-1]))
        lanes = machine.lanes(body.dtype) if self.widths[0] > 1 or _reductions(body) else 1
        self.cycles = ix.product(kernel.domain) * (moved + _reduced(body) + _plain_cost(body) // 2) // lanes

    def write(self, code: Code, operands: Operands, first: Index, last: Index) -> None:
        flat = self._flattened()
        for is_flat in code.cases(scalar.FALSE if flat is None else flat.condition):
            if flat and is_flat:
                self._write_flat(code, operands, flat, first, last)
            else:
                self._write_nest(code, operands, first, last)

    def _write_flat(self, code: Code, operands: Operands, flat: Flat, first: Index, last: Index) -> None:
        body, share = operands.bind(flat.body), code.settle(ix.ceil_div(self.size, self.tasks))
        start = code.settle(ix.minimum(first * share, self.size), self.size + 1)
        length = code.settle(ix.minimum(last * share, self.size) - start, self.size + 1)
        for at, lanes in code.vectors(length, self.widths[-1:]):
            here = start + at + lanes.axis
            code.assign(
                operands.output, here, scalar.as_value(scalar.substitute(body, {flat.axis: here})), lanes
            )

    def _write_nest(self, code: Code, operands: Operands, first: Index, last: Index) -> None:
        axes, body, address = self.axes, operands.bind(self.element), self.address
        with code.span(self._task_shape(), first, last) as place, ExitStack() as nest:
            partner = None if self.partner is None else axes[self.partner]
            start: Index = 0
            length: Index = ix.extent(axes[-1]) if axes else 1
            block: tuple[Index, Index | None] = (0, None)
            for axis, index in zip(axes, place, strict=False):
                if axis is axes[-1] and self.kept is None:
                    start = index * self.chunk
                    length = self._part(code, length, start, self.chunk)
                elif axis is partner:
                    block = index * _BLOCK, ix.minimum(index * _BLOCK + _BLOCK, ix.extent(axis))
                else:
                    code.known[axis] = code.value(index)
            for axis in axes[self.depth : -1]:
                code.hoist(body)
                nest.enter_context(code.over(axis))
            if not axes or axes[-1] in code.known:
                code.assign(operands.output, address, body)
                return
            code.hoist(body)
            for at, lanes in code.vectors(length, self.widths):
                here = start + at + (lanes.axis if lanes.count > 1 else 0)
                done = scalar.substitutions([address, body], {axes[-1]: here})
                with code.scope() if partner is None else code.over(partner, *block):
                    element = scalar.as_value(done.get(body, body))
                    code.assign(
                        operands.output,
                        done.get(address, address),
                        element,
                        lanes if lanes.count > 1 else None,
                    )

    def _nest(self) -> tuple[list[Expr], Expr, Index]:
        axes = nests.axes_among(nests.positions(self.kernel.domain))
        kept = self.kept or []
        axes, (body, address) = nests.merge(
            *nests.split(axes[len(kept) :], [self.kernel.body, self.kernel.address])
        )
        return kept + axes, scalar.as_value(body), address

    def _flattened(self) -> Flat | None:
        """Broadcasting that is decided at run time keeps axes apart, which is slow if the rows are short."""
        if self.kept is not None or len(self.axes) < 2 or self.widths[0] == 1 or _reductions(self.element):
            return None
        shape, loads = [*map(ix.extent, self.axes)], [x for x in scalar.loads(self.element) if x.axes]
        addresses = [load.args[0] for load in loads]
        has_flags = any(x.op == "is_negative" for x in ix.walk(*addresses))
        may_be_whole = all(load.axes == set(self.axes) for load in loads)
        may_pay = has_flags and may_be_whole and ix.estimate(shape[-1], 1) < _LONG_ROW
        is_dense = self.address == nests.flatten(self.axes, shape)
        if not (may_pay and is_dense and all(_is_linear(x, self.axes) for x in addresses)):
            return None
        axis, conditions, flat = ix.fresh_axis(self.size), [], {}
        for load in loads:
            is_whole, is_single = (_is_zero(load.args[0] - other, self.axes) for other in (self.address, 0))
            conditions.append(scalar.lt(0, is_whole + is_single))
            flat[load] = scalar.load(load.data, [axis * is_whole], load.dtype)
        body = scalar.as_value(scalar.substitute(self.element, flat))
        return Flat(scalar.all_of(conditions), axis, body) if body.axes <= {axis} else None

    def _part(self, code: Code, length: Index, start: Index, chunk: int) -> Index:
        if isinstance(length, int) and (length <= chunk or length % chunk == 0):
            return min(length, chunk)
        return code.settle(ix.minimum(length - start, chunk), chunk + 1)

    def _widths(self, body: Expr) -> list[int]:
        if not self.axes or maths.calls_library(body):
            return [1]
        last = self.axes[-1]
        width = min(self.machine.lanes(x.dtype) for x in [body, *scalar.loads(body)])
        guards = (x.args[0] for x in ix.walk(body) if x.op == "guard")
        if _is_bytewise(body) and not gathers(body, last) and not any(last in x.axes for x in guards):
            return [self.machine.vector_bytes, width]
        each_lane = [x for x in _reductions(body) if last in x.axes]
        for x in each_lane:
            axes, (inner,) = nests.merge(x.args[1:], [x.args[0]])
            is_contiguous = contiguous_axis(inner, axes) is not None
            if is_contiguous and (gathers(inner, last) or ix.estimate(ix.extent(last)) < 4):
                return [1]
        if each_lane:
            return [width] if gathers(body, last) else [CHAINS * width, width]
        # Where each lane is found by itself, plain loops move data as fast.
        irregular = any(ix.stride(load.args[0], last) is None for load in scalar.loads(body))
        if _plain_cost(body) < 16:
            return [1] if irregular else [width]
        return [width] if gathers(body, last) else [CHAINS * width, width]

    def _partner(self, body: Expr) -> int | None:
        """In a transpose, the axis along which the input is contiguous."""
        if self.kept is not None or len(self.axes) < 2 or _reductions(body):
            return None
        steps = ((x.args[0], ix.stride(x.args[0], self.axes[-1])) for x in scalar.loads(body))
        strided = [address for address, step in steps if step is not None and ix.estimate(step) >= 16]
        found = (k for k, axis in enumerate(self.axes[:-1]) if any(ix.stride(x, axis) == 1 for x in strided))
        return next(found, None)

    def _task_depth(self, body: Expr) -> int:
        """How many axes the tasks span. A reduction must not be repeated by several."""
        rank = len(self.axes)
        needed = [
            max((k + 1 for k, a in enumerate(self.axes) if a in x.axes), default=0) for x in _reductions(body)
        ]
        if (depth := min(needed, default=rank)) < rank or rank < 2:
            return depth
        rows, length = ix.product(map(ix.extent, self.axes[:-1])), ix.extent(self.axes[-1])
        few_rows = isinstance(rows, int) and rows < 16 * (1 if self.partner is None else _BLOCK)
        return rank if few_rows or (isinstance(length, int) and length > 4 * _CHUNK) else rank - 1

    def _task_shape(self) -> list[Index]:
        shape = [ix.extent(axis) for axis in self.axes[: self.depth]]
        if self.partner is not None:
            shape[self.partner] = ix.ceil_div(shape[self.partner], _BLOCK)
        if shape and self.depth == len(self.axes) and self.kept is None:
            shape[-1] = ix.ceil_div(shape[-1], self.chunk)
        return shape


def _reductions(body: Expr) -> list[Expr]:
    return [x for x in ix.walk(body) if x.op == "reduce"]


def _is_linear(address: Index, axes: list[Expr]) -> bool:
    """Whether it is a sum of multiples of the axes, by factors that need no load."""
    steps = {axis: ix.stride(address, axis) for axis in axes}
    terms = (axis * step for axis, step in steps.items() if step is not None)
    return address == ix.total(terms) and not scalar.loads(address)


def _is_zero(address: Index, axes: list[Expr]) -> Index:
    """A flag: whether a linear address is 0 for all values of the axes."""
    ends = [scalar.substitute(address, dict.fromkeys(axes, 0) | {axis: ix.extent(axis) - 1}) for axis in axes]
    return ix.is_negative(ix.total(ix.is_negative(end) + ix.is_negative(-end) for end in ends) - 1)


def _is_bytewise(body: Expr) -> bool:
    """Whether it computes with bytes alone, so that a vector holds four times as many."""
    values = ix.walk(
        body, into=lambda x: {"load": (), "guard": x.args[1:], "reduce": x.args[:1]}.get(x.op, x.args)
    )
    return all(x.dtype in ("int8", "uint8") for x in values)


def _plain_cost(body: Expr) -> int:
    return scalar.cost(
        scalar.as_value(scalar.substitute(body, {x: scalar.const(0, x.dtype) for x in _reductions(body)}))
    )


def _reduced(body: Expr) -> Index:
    """The terms of reductions that each element takes, leaving out those that a whole row shares."""
    own = [x for x in _reductions(body) if x.axes >= body.axes]
    return ix.total(ix.product(map(ix.extent, x.args[1:])) * (2 + _plain_cost(x.args[0]) // 2) for x in own)
