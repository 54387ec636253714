"""Products of bytes on Intel's matrix unit, AMX. It reads the panels that are packed for `vpdpbusd`."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace

import numpy as np

from ...symbolic import algebra as ix
from ...symbolic import dtypes
from ...symbolic.algebra import Index
from ..ir import nests, scalar
from ..passes.fuse import FusedKernel
from . import tir
from .code import Lanes, Memory
from .evaluate import Code
from .gemm import Gemm, even_part
from .machine import Cpu
from .schedule import Epilogue, Operands, Results, Schedule

# Each of the unit's eight registers has 16 rows of up to 64 bytes. A tile's sums take two by two of them.
_SIDE, _LINE = 16, 64
VECTORS = 2
_TILE = VECTORS * _SIDE
_SUMS, _LEFT, _RIGHT = ((0, 1), (2, 3)), (4, 5), (6, 7)
_TERMS_IN_LANE = 4
# With fewer, most of the unit idles and `vpdpbusd` is as fast.
_FEWEST_ROWS, _FEWEST_COLUMNS, _FEWEST_TERMS, _SHORTEST_STEP = 12, 16, 64, 32


def step_for(depth: ix.Shape, columns: Index) -> int | None:
    """The terms that one instruction takes, if weights of this shape suit the unit. It divides the sum."""
    runs, run = ix.product(depth[:-1]), depth[-1]
    if not (isinstance(runs, int) and isinstance(run, int) and isinstance(columns, int)):
        return None
    if columns < _FEWEST_COLUMNS or run < _TERMS_IN_LANE or runs * run < _FEWEST_TERMS:
        return None
    steps = range(_LINE, _SHORTEST_STEP - 1, -_TERMS_IN_LANE)
    return next((step for step in steps if runs * _padded(run) % step == 0), None)


def has_enough_rows(shape: ix.Shape) -> bool:
    return ix.estimate(ix.product(shape[:-1]), _FEWEST_ROWS) >= _FEWEST_ROWS


def _padded(run: int) -> int:
    return ix.ceil_div(run, _TERMS_IN_LANE) * _TERMS_IN_LANE


@dataclass(eq=False, repr=False)
class AmxGemm(Gemm):
    """Of one matrix of weights, in panels of `VECTORS` vectors."""

    @classmethod
    def of(cls, gemm: Gemm) -> "AmxGemm":
        return cls(**{field.name: getattr(gemm, field.name) for field in fields(gemm)})

    def schedule(self, kernel: FusedKernel, machine: Cpu) -> Schedule:
        return AmxSchedule(replace(kernel, anchor=replace(self, line=len(self.shape) - 1)), machine)

    def by_rows(self, kernel: FusedKernel, machine: Cpu) -> Schedule:
        return AmxSchedule(replace(kernel, anchor=replace(self, line=1)), machine, by_rows=True)


class AmxSchedule(Schedule):
    """From the outside in: a block of tiles, a panel, a tile.

    The unit loads only whole registers, from rows that are evenly spaced. So a block's rows are first copied
    to scratch memory, where those past the end hold anything: their sums are never read.
    """

    def __init__(self, kernel: FusedKernel, machine: Cpu, *, by_rows: bool = False) -> None:
        super().__init__(kernel, machine)
        assert isinstance(kernel.anchor, AmxGemm)
        self.gemm = gemm = kernel.anchor
        cut = len(gemm.shape) - 1 - gemm.line
        self.lines, self.line, self.columns = (
            gemm.shape[:cut],
            gemm.shape[cut:-1],
            ix.estimate(gemm.shape[-1]),
        )
        self.tiles_in_line = ix.ceil_div(ix.product(self.line), _TILE)
        self.tiles = ix.product(self.lines) * self.tiles_in_line
        self.panels = ix.ceil_div(self.columns, _TILE)

        self.run_length = ix.estimate(gemm.depth[-1])
        self.terms = ix.estimate(ix.product(gemm.depth[:-1])) * _padded(self.run_length)
        self.step = step_for(gemm.depth, self.columns) or 0
        # An odd number of cache lines, so that a register's rows fall in different sets.
        self.pitch = (ix.ceil_div(self.terms, _LINE) | 1) * _LINE
        weight_bytes = self.terms * self.columns
        self.prefetches = weight_bytes > machine.level2_bytes // 16
        fitting = (machine.level2_bytes // 4 if self.prefetches else 0) // (_TILE * self.pitch)
        self.block = even_part(self.tiles, min(max(fitting, 1), 8))
        result_bytes = ix.estimate(gemm.size) * dtypes.item_size(gemm.dtype)
        self.prefetches_result = result_bytes > machine.level2_bytes // 2 and len(gemm.depth) == 1
        is_wide = weight_bytes > ix.estimate(gemm.inputs[0].size, 1)
        self.by_panels = is_wide and self.panels != 1 and not by_rows
        self.tasks = self.panels if self.by_panels else self.tiles
        self.cycles = self.tiles * self.panels * (self.terms + 256)

    def write(self, code: Code, operands: Operands, first: Index, last: Index) -> None:
        self.code, self.operands, self.epilogue = code, operands, Epilogue(self.kernel, operands)
        self.rows = code.scratch(self.block * _TILE * self.pitch + _LINE, "uint8")
        self.sums = code.scratch(_TILE * _TILE, "int32")
        low, high = (0, self.tiles) if self.by_panels else (first, last)
        lowest, beyond = (first, last) if self.by_panels else (0, self.panels)
        self._configure()
        with code.loop(ix.ceil_div(high - low, self.block)) as block:
            begin = code.settle(low + block * self.block, self.tiles)
            count = 1 if self.block == 1 else code.settle(ix.minimum(high - begin, self.block))
            with code.between(0, count, self.block) as slot:
                self._copy_rows(begin + slot, slot)
            with (
                code.between(lowest, beyond, self.panels) as panel,
                code.between(0, count, self.block) as slot,
            ):
                self._multiply(panel, slot)
                self._finish(begin + slot, panel)
        self._emit("tilerelease")

    def _configure(self) -> None:
        """The operand of `ldtilecfg`: palette 1, then each register's width in bytes, then its rows."""
        widths = [_LINE] * 4 + [self.step] * 2 + [_LINE] * 2
        heights = [_SIDE] * 6 + [self.step // _TERMS_IN_LANE] * 2
        words = np.frombuffer(struct.pack("<B15x8H16x8B8x", 1, *widths, *heights), "int32")
        memory = self.code.scratch(len(words), "int32")
        for k, word in enumerate(words):
            self.code.store(memory, k, tir.constant(word, "int32"))
        self._emit("ldtilecfg", self.code.pointer(memory, 0))

    def _places(self, tile: Index) -> Iterator[tuple[Index, ix.Shape]]:
        """A loop over a tile's rows: the number of each, and its place in the result."""
        code, length = self.code, ix.product(self.line)
        lines = nests.unflatten(tile // self.tiles_in_line, self.lines)
        outer = [code.settle(i, size) for i, size in zip(lines, self.lines, strict=True)]
        top = code.settle(tile % self.tiles_in_line * _TILE, length)
        stop = top + _TILE if length % _TILE == 0 else ix.minimum(top + _TILE, length)
        with code.between(top, stop, length) as row:
            yield row - top, (*outer, *nests.unflatten(row, self.line))

    def _copy_rows(self, tile: Index, slot: Index) -> None:
        code, gemm, run = self.code, self.gemm, self.run_length
        window = gemm.depth[:-1]
        for row, place in self._places(tile):
            with code.loop(ix.product(window)) as number:
                at = nests.at(gemm.depth, [*nests.unflatten(number, window), 0], "depth")
                start = scalar.substitute(gemm.left, nests.at(gemm.shape, (*place, 0)) | at)
                target = (slot * _TILE + row) * self.pitch + number * _padded(run)
                self._copy_run(code.settle(start), code.settle(target))

    def _copy_run(self, source: Index, target: Index) -> None:
        """What follows overwrites the end of the last vector. The last lane backs up, as its weights do."""
        code, left, run = self.code, self.operands.inputs[0], self.run_length
        for at, lanes in code.vectors(run, [_LINE]):
            terms = code.load(left, source + at, lanes.count, lanes.mask)
            code.store(self.rows, target + at, terms, lanes.count)
        if run % _TERMS_IN_LANE:
            ending = code.load(left, source + run - _TERMS_IN_LANE, _TERMS_IN_LANE)
            code.store(self.rows, target + _padded(run) - _TERMS_IN_LANE, ending, _TERMS_IN_LANE)

    def _multiply(self, panel: Index, slot: Index) -> None:
        """Into `self.sums`. Each tile of the block meanwhile fetches its share of the next panel."""
        code, weights, size = self.code, self.operands.inputs[1], self.step * _TILE
        share = ix.ceil_div(size // _LINE, self.block) * _LINE
        steps, right = self.terms // self.step, panel * self.terms * _TILE
        counters = [
            (slot * _TILE * self.pitch, self.step),
            (right, size),
            (right + steps * (size + slot * share), share),
        ]
        for register in (*_SUMS[0], *_SUMS[1]):
            self._emit("tilezero", register)
        with code.strided(steps, counters) as (rows, columns, ahead):
            for i, j in np.ndindex(2, 2):
                if j == 0:
                    self._move("tileloadd64", _LEFT[i], self.rows, rows + i * _SIDE * self.pitch, self.pitch)
                if i == 0:
                    self._move("tileloadd64", _RIGHT[j], weights, columns + j * _LINE, VECTORS * _LINE)
                self._emit("tdpbusd", _SUMS[i][j], _LEFT[i], _RIGHT[j])
            for line in range(0, share * self.prefetches, _LINE):
                code.prefetch(weights, ahead + line)
        for i, j in np.ndindex(2, 2):
            self._move("tilestored64", _SUMS[i][j], self.sums, (i * _TILE + j) * _SIDE, VECTORS * _LINE)

    def _finish(self, tile: Index, panel: Index) -> None:
        code, rest = self.code, self.columns - (self.panels - 1) * _TILE
        for is_full in code.cases(scalar.TRUE if rest == _TILE else scalar.lt(panel, self.panels - 1)):
            count = _TILE if is_full else rest
            pieces = [(at, code.lanes(_SIDE, min(_SIDE, count - at))) for at in range(0, count, _SIDE)]
            for row, place in self._places(tile):
                for at in range(0, count * self.prefetches_result, _SIDE):  # what the next tile will need
                    self.epilogue.prefetch(code, (*place[:-1], place[-1] + _TILE, panel * _TILE + at))
                self.epilogue.store(code, [self._results(row, place, panel, *piece) for piece in pieces])

    def _results(self, row: Index, place: ix.Shape, panel: Index, at: int, lanes: Lanes) -> Results:
        sums = self.code.load(self.sums, row * _TILE + at, _SIDE)
        return Results(sums, (*place, panel * _TILE + at), lanes)

    def _move(self, instruction: str, register: int, memory: Memory, start: Index, row_bytes: int) -> None:
        self._emit(instruction, register, self.code.pointer(memory, start), self.code.integer(row_bytes))

    def _emit(self, instruction: str, *operands: int | tir.Value) -> None:
        """A plain number names a register."""
        values = (tir.constant(x, "int8") if isinstance(x, int) else x for x in operands)
        self.code.writer.add(tir.effect(f"llvm.x86.{instruction}", *values))
