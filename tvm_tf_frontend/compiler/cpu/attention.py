"""Attention in blocks, with an online softmax, so that the scores are never all in memory.

The lanes go along the queries. Maxima and sums then need no shuffles, and keys and values need no packing.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from ...symbolic import algebra as ix
from ...symbolic import dtypes
from ...symbolic.algebra import Expr, Index
from ..ir import nests, scalar
from ..ir.scalar import apply
from ..passes.fuse import FusedKernel, result
from . import maths, tiles, tir
from .code import Lanes, Memory, Register
from .evaluate import Code
from .machine import Cpu
from .schedule import Epilogue, Operands, Results, Schedule, Scheduled
from .tiles import Microkernel, Stream

_DTYPE = "float32"
_LOWEST, _HIGHEST = dtypes.finite_extremes(_DTYPE)
# Of one block's scores, which share the level 1 cache with the queries and the results.
_BLOCK_BYTES = 12 << 10


def key_axis(length: Index) -> Expr:
    return ix.axis(("key", 0), length)


def term_axis(depth: Index) -> Expr:
    return ix.axis(("term", 0), depth)


@dataclass(eq=False, repr=False)
class Attention(Scheduled):
    """The result is [..., query, column]. The first two inputs are keys [..., key, term] and values.

    The expressions depend on the result's positions, `key_axis` and `term_axis`, and load at flat addresses.
    """

    length: Index
    depth: Index
    # Where each of the batch has its keys, and its values.
    first_key: Index
    first_value: Index
    query: Expr
    # Of `result`: a query's product with a key.
    score: Expr
    # After the softmax, a probability is multiplied by `factor`, and becomes 0 unless `is_kept`.
    factor: Expr
    is_kept: Expr

    def flops(self) -> Index:
        return 2 * ix.product(self.shape[:-1]) * self.length * (self.depth + self.shape[-1])

    def schedule(self, kernel: FusedKernel, machine: Cpu) -> Schedule:
        return AttentionSchedule(kernel, machine)


class _Queries(NamedTuple):
    """Those of one vector."""

    lanes: Lanes
    place: dict[Expr, Index]
    # Where the vector is in a row of a panel.
    start: int
    # Over the keys so far: the greatest score, the sum of exp(score - greatest), and whether any is kept.
    greatest: Register
    total: Register
    keeps_any: Register


class AttentionSchedule(Schedule):
    """A task is a panel of queries."""

    def __init__(self, kernel: FusedKernel, machine: Cpu) -> None:
        super().__init__(kernel, machine)
        assert isinstance(kernel.anchor, Attention)
        self.node = node = kernel.anchor
        vectors = 4 if machine.registers >= 32 else 2
        self.tile = Microkernel(
            min(6, (machine.registers - 1) // vectors - 1), vectors, machine.lanes(_DTYPE)
        )
        *self.batch, self.rows, self.columns = node.shape
        self.width = self.tile.columns
        self.block = _BLOCK_BYTES // (4 * self.width) // self.tile.rows * self.tile.rows
        self.panels = ix.ceil_div(self.rows, self.width)
        self.tasks = ix.product(self.batch) * self.panels
        self.cycles = node.flops() // (4 * self.tile.lanes)

    def write(self, code: Code, operands: Operands, first: Index, last: Index) -> None:
        self.code, self.operands, node = code, operands, self.node
        self.packed, self.scores, self.sums = (
            code.scratch(rows * self.width, _DTYPE) for rows in (node.depth, self.block, self.columns)
        )
        with code.span([*self.batch, self.panels], first, last) as (*outer, panel):
            queries = [self._start(outer, panel, k * self.tile.lanes) for k in range(self.tile.vectors)]
            keys, values = (
                scalar.substitute(x, queries[0].place) for x in (node.first_key, node.first_value)
            )
            with code.loop(ix.ceil_div(node.length, self.block)) as number:
                key = number * self.block
                count = code.settle(ix.minimum(node.length - key, self.block), self.block + 1)
                self._multiply_keys(keys + key * node.depth, count)
                self._add_values(values + key * self.columns, count, self._softmax(queries, key, count))
            self._finish(queries, outer, panel)

    def _start(self, outer: list[Index], panel: Index, start: int) -> _Queries:
        """Pack a vector of queries, and clear its sums. One that is past the last query repeats that."""
        code, count, row = self.code, self.tile.lanes, panel * self.width + start
        if self.rows % self.width == 0:
            lanes = code.lanes(count)
        else:
            row = code.settle(ix.minimum(row, self.rows - 1), self.rows)
            lanes = code.lanes(count, code.settle(ix.minimum(self.rows - row, count), count + 1))
        place = nests.at(self.node.shape, [*outer, row + lanes.axis, 0])
        with code.loop(self.node.depth) as term:
            query = self._at(self.node.query, place | {term_axis(self.node.depth): term})
            code.store(self.packed, term * self.width + start, code.vector(query, lanes), count)
        zero, lowest = (code.vector(scalar.const(x, _DTYPE), lanes) for x in (0, _LOWEST))
        with code.loop(self.columns) as column:
            code.store(self.sums, column * self.width + start, zero, count)
        registers = (code.register(_DTYPE, count, initial) for initial in (lowest, zero, zero))
        return _Queries(lanes, place, start, *registers)

    def _at(self, body: Expr, place: dict[Expr, Index]) -> Expr:
        return scalar.as_value(scalar.substitute(self.operands.bind(body), place))

    def _tiles(self, rows: Index) -> Iterator[tuple[Index, tiles.Accumulators]]:
        count = ix.ceil_div(rows, self.tile.rows)
        for _, row, height in tiles.row_tiles(self.code, rows, self.tile.rows, 0, count):
            yield row, tiles.accumulators(self.code, self.tile, height, _DTYPE)

    def _panel(self, memory: Memory) -> Stream:
        return Stream.of(memory, self.tile.starts(0), self.width)

    def _multiply_keys(self, start: Index, count: Index) -> None:
        depth = self.node.depth
        for key, sums in self._tiles(count):
            keys = Stream.of(
                self.operands.inputs[0], [start + (key + k) * depth for k in range(len(sums))], 1
            )
            tiles.accumulate(self.code, self.tile, sums, keys, self._panel(self.packed), depth)
            tiles.save(self.code, sums, self.scores, key * self.width)

    def _softmax(self, queries: list[_Queries], first: Index, count: Index) -> list[Expr]:
        """Turn a block's products into weights, and give the factors that rescale earlier ones."""
        node = self.node
        before = [self._read(each.greatest, each) for each in queries]
        for each, place, address in self._keys(queries, first, count):
            score = self._at(node.score, place | {result(_DTYPE): self._load(self.scores, address, each)})
            self._store(self.scores, address, score := self._held(score, each), each)
            self._set(each.greatest, apply("max", score, self._read(each.greatest, each)), each)
        factors = []
        for each, old in zip(queries, before, strict=True):
            self._set(each.greatest, apply("min", self._read(each.greatest, each), _HIGHEST), each)
            factors.append(self._held(_exp(old, self._read(each.greatest, each)), each))
            self._set(each.total, apply("mul", self._read(each.total, each), factors[-1]), each)
        for each, place, address in self._keys(queries, first, count):
            power = self._held(
                _exp(self._load(self.scores, address, each), self._read(each.greatest, each)), each
            )
            self._set(each.total, apply("add", self._read(each.total, each), power), each)
            kept = partial(scalar.select, self._at(node.is_kept, place))
            weight = apply("mul", power, self._at(node.factor, place))
            self._store(self.scores, address, kept(weight, scalar.const(0, _DTYPE)), each)
            self._set(each.keeps_any, kept(scalar.const(1, _DTYPE), self._read(each.keeps_any, each)), each)
        return factors

    def _keys(
        self, queries: list[_Queries], first: Index, count: Index
    ) -> Iterator[tuple[_Queries, dict[Expr, Index], Index]]:
        """Each vector of a block's scores, with its place and its address."""
        with self.code.loop(count) as key:
            for each in queries:
                yield (
                    each,
                    each.place | {key_axis(self.node.length): first + key},
                    key * self.width + each.start,
                )

    def _add_values(self, start: Index, count: Index, factors: list[Expr]) -> None:
        code, lanes = self.code, self.tile.lanes
        for column, sums in self._tiles(self.columns):
            values = Stream.of(
                self.operands.inputs[1], [start + column + k for k in range(len(sums))], self.columns
            )
            tiles.accumulate(code, self.tile, sums, values, self._panel(self.scores), count)
            for k, row in enumerate(sums):
                for address, total, factor in zip(
                    self.tile.starts((column + k) * self.width), row, factors, strict=True
                ):
                    earlier = code.load(self.sums, address, lanes)
                    updated = tir.multiply_add(earlier, code.value(factor), total.get(), _DTYPE, lanes)
                    code.store(self.sums, address, updated, lanes)

    def _finish(self, queries: list[_Queries], outer: list[Index], panel: Index) -> None:
        code, epilogue = self.code, Epilogue(self.kernel, self.operands)
        for each in queries:
            total, keeps_any = (self._read(register, each) for register in (each.total, each.keeps_any))
            # An infinite score makes the whole row NaN, but for what is not kept.
            inverse = apply("div", 1, apply("add", total, apply("sub", total, total)))
            scale = self._held(
                scalar.select(apply("lt", 0, keeps_any), inverse, scalar.const(1, _DTYPE)), each
            )
            with code.loop(self.columns) as column:
                address = column * self.width + each.start
                self._store(
                    self.sums, address, apply("mul", self._load(self.sums, address, each), scale), each
                )
        first = panel * self.width
        with code.loop(code.settle(ix.minimum(self.rows - first, self.width), self.width + 1)) as row:
            for column, lanes in code.vectors(self.columns, [self.tile.lanes]):
                sums = scalar.load(self.sums, [(column + lanes.axis) * self.width + row], _DTYPE)
                epilogue.store(
                    code, [Results(code.vector(sums, lanes), (*outer, first + row, column), lanes)]
                )

    # Vectors as expressions

    def _held(self, value: Expr, each: _Queries) -> Expr:
        held = self.code.hold(self.code.vector(value, each.lanes), _DTYPE, self.tile.lanes)
        return self.code.variable(held, _DTYPE, each.lanes)

    def _read(self, register: Register, each: _Queries) -> Expr:
        return self._held(self.code.variable(register.get(), _DTYPE, each.lanes), each)

    def _set(self, register: Register, value: Expr, each: _Queries) -> None:
        register.set(self.code.vector(value, each.lanes))

    def _load(self, memory: Memory, address: Index, each: _Queries) -> Expr:
        return self._held(
            self.code.variable(self.code.load(memory, address, self.tile.lanes), _DTYPE, each.lanes), each
        )

    def _store(self, memory: Memory, address: Index, value: Expr, each: _Queries) -> None:
        self.code.store(memory, address, self.code.vector(value, each.lanes), self.tile.lanes)


def _exp(score: Expr, greatest: Expr) -> Expr:
    return maths.expand(scalar.call("exp", apply("sub", score, greatest)))
