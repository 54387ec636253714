"""Matrix products, and convolutions as products whose left operand is read in place."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from ...symbolic import algebra as ix
from ...symbolic import dtypes
from ...symbolic.algebra import Expr, Index, Shape
from ..ir import nests, scalar
from ..passes.fuse import FusedKernel
from . import tiles
from .code import Lanes, Memory
from .evaluate import Code
from .machine import Cpu
from .schedule import IN_STEP, ONE_CHUNK, Epilogue, Halo, Operands, Results, Schedule, Scheduled
from .tiles import Accumulators, Microkernel, Stream
from .widening import Scales

# In the address of the right operand, the number of the panel: the columns that one tile covers.
PANEL = ix.symbol("panel", is_size=True)
# Each K block starts its sums afresh, which keeps the rounding error of a long one small.
_LONGEST_K_BLOCK = 2048
# Larger weights are likely to come from memory, where a core draws more from several streams than from one.
_STREAMED_BYTES, _FRONTS = 2**19, 4


@dataclass(eq=False, repr=False)
class Gemm(Scheduled):
    """The sum over `depth` of `inputs[0][left] * inputs[1][right + column within the panel]`.

    The addresses depend on the result's positions but the last, and on `nests.positions(depth, "depth")`,
    linearly on the last of those. The `line` axes before the last are the rows that tiles are cut from.
    """

    depth: Shape
    left: Index
    right: Index
    line: int
    tile: Microkernel
    # Whether the right operand is in panels, padded with zeros, or is as it came.
    is_packed: bool
    # For a convolution of images.
    rows_read: Halo | None = None
    # In a loop, the number of the iteration.
    iteration: Index = 0
    # If each run of narrow weights has scales, their address in the third input and any fourth: its zeros.
    scales: Index = 0

    def flops(self) -> Index:
        return 2 * self.size * ix.product(self.depth)

    def work(self) -> Index:
        """Every chunk reads all of the right operand, so a long sum of few rows gets one for each thread."""
        is_long = ix.is_negative(4 * ix.product(self.shape[:-1]) - ix.product(self.depth))
        return ix.select(is_long, ix.minimum(super().work(), ONE_CHUNK), super().work())

    def schedule(self, kernel: FusedKernel, machine: Cpu) -> Schedule:
        return GemmSchedule(kernel, machine)

    def halo(self) -> Halo | None:
        return self.rows_read

    def by_rows(self, kernel: FusedKernel, machine: Cpu) -> Schedule:
        return GemmSchedule(replace(kernel, anchor=replace(self, line=1)), machine, by_rows=True)


class GemmSchedule(Schedule):
    """From the outside in: a block of tiles, a panel, a K block (a part of the sum), a tile.

    The block's rows and the K block's weights stay in the level 2 cache, while the next are fetched.
    Threads share out the larger operand: the tasks are tiles, or are the tiles of one panel after another.
    """

    def __init__(self, kernel: FusedKernel, machine: Cpu, *, by_rows: bool = False) -> None:
        super().__init__(kernel, machine)
        assert isinstance(kernel.anchor, Gemm)
        self.gemm = gemm = kernel.anchor
        tile, cache = gemm.tile, machine.level2_bytes
        left_item, item = (dtypes.item_size(x.dtype) for x in gemm.inputs[:2])
        cut = len(gemm.shape) - 1 - gemm.line
        self.lines, self.line, self.columns = gemm.shape[:cut], gemm.shape[cut:-1], gemm.shape[-1]
        self.rows = ix.product(self.line)
        self.tiles_in_line = ix.ceil_div(self.rows, tile.rows)
        self.tiles = ix.product(self.lines) * self.tiles_in_line
        self.panels = ix.ceil_div(self.columns, tile.columns)

        terms = ix.estimate(ix.product(gemm.depth), 256)
        weight_bytes = terms * ix.estimate(self.columns) * item * tile.pitch // tile.columns
        # An operand in which each term is in another cache line uses the cache's sets unevenly.
        is_scattered = len(gemm.depth) == 1 and self._steps()[0] != 1
        most = cache // (32 if is_scattered else 8) // (tile.pitch * item)
        # Sums of integers are exact.
        longest = _LONGEST_K_BLOCK * tile.kr if dtypes.is_float(gemm.dtype) else max(most, terms)
        self._plan_k_blocks(min(most, longest) if self.tiles != 1 else longest)
        # A single tile reads each weight once, so for it nothing is worth packing or keeping cached.
        self.is_chunked = self.chunks != 1 and self.tiles != 1
        self.packs = not gemm.is_packed and len(gemm.depth) == 1 and self.is_chunked
        self.block: int | None
        if self.packs:
            self.block = even_part(self.tiles, 32)  # many, to share the cost of packing
        elif weight_bytes <= machine.level1_bytes and self.k_blocks == 1:
            self.block = 1 if self.panels != 1 else None
        elif weight_bytes <= cache // 4:
            self.block = 4  # few, so that the result is written nearly in order
        else:
            fitting = cache // 4 // (min(terms, ix.estimate(gemm.depth[-1], 256)) * left_item * tile.rows)
            self.block = even_part(self.tiles, max(fitting, 24 if weight_bytes > cache // 2 else 4))
        # With at most one multiply-add to each byte of weights, the memory sets the pace.
        is_thin = self.tiles == 1 and isinstance(self.rows, int) and self.rows <= item
        is_streamed = gemm.is_packed and is_thin and weight_bytes > _STREAMED_BYTES
        self.fronts = _FRONTS if is_streamed else 1
        # A thin tile's own loads run far enough ahead, unless widening takes most of its instructions.
        lags = is_streamed and item < 4
        self.prefetches = lags or (gemm.is_packed and weight_bytes > cache // 16 and self.tiles != 1)
        result_bytes = ix.estimate(gemm.size) * dtypes.item_size(kernel.output.dtype)
        self.prefetches_result = len(gemm.depth) == 1 and self.k_blocks == 1 and result_bytes > cache // 4
        left_bytes = ix.estimate(gemm.inputs[0].size, 1) * left_item
        is_wide = weight_bytes > (left_bytes if isinstance(self.tiles, int) else max(left_bytes, cache // 4))
        self.by_panels = is_wide and self.panels != 1 and not by_rows
        self.turns_back = gemm.iteration != 0 and self.by_panels and weight_bytes > cache // 2
        self.tasks = self.tiles * self.panels if self.by_panels else self.tiles
        vector_steps = ix.product(gemm.depth) * self.panels * tile.loads // tile.step
        self.cycles = (vector_steps + 8 * self.panels) * (ix.product(gemm.shape[:-1]) + 4) // 2

    def _steps(self) -> tuple[Index, Index]:
        """From one term to the next, in each operand."""
        term = nests.positions(self.gemm.depth, "depth")[-1]
        left, right = (
            0 if isinstance(term, int) else ix.stride(x, term) for x in (self.gemm.left, self.gemm.right)
        )
        assert left is not None and right is not None
        return left, right

    def _plan_k_blocks(self, most: int) -> None:
        """A K block of about `most` terms takes `together` runs, or one of the `chunks` of a run."""
        runs, run = ix.product(self.gemm.depth[:-1]), self.gemm.depth[-1]
        self.chunk: Index = run
        self.chunks: Index = 1
        self.together: Index = runs
        if not (isinstance(runs * run, int) and runs * run <= 1.5 * most):
            self.together = 1
            if isinstance(run, int) and run <= 1.5 * most:
                known = runs if isinstance(runs, int) else 1
                self.together = max(
                    n for n in range(1, known + 1) if known % n == 0 and (n == 1 or n * run <= most)
                )
            else:
                step = self.gemm.tile.step
                self.chunk = ix.ceil_div(even_part(run, most), step) * step
                self.chunks = ix.maximum(ix.ceil_div(run, self.chunk), 1)
        self.k_blocks: Index = (
            1
            if self.together == runs and self.chunks == 1
            else ix.maximum(runs // self.together, 1) * self.chunks
        )

    def write(self, code: Code, operands: Operands, first: Index, last: Index) -> None:
        tile = self.gemm.tile
        self.code, self.operands, self.epilogue = code, operands, Epilogue(self.kernel, operands)
        self.spill: Memory | None = None
        if self.k_blocks != 1:
            self.partial = code.scratch(
                (self.block or 1) * tile.rows * tile.vectors * tile.lanes, self.gemm.dtype
            )
        if self.packs:
            self.packed = code.scratch(self.chunk * tile.columns, self.gemm.dtype)
        for panel, begin, end in self._blocks(first, last):
            self.sharers = self._share_prefetching(end - begin)
            with (
                code.loop(self.k_blocks) as number,
                code.rows(ix.product(self.lines), self.tiles_in_line, begin, end) as (line, start, stop),
            ):
                outer = [
                    code.settle(i, n)
                    for i, n in zip(nests.unflatten(line, self.lines), self.lines, strict=True)
                ]
                if self.packs:
                    self._pack(outer, panel, number)
                for index, row, height in tiles.row_tiles(code, self.rows, tile.rows, start, stop):
                    slot = line * self.tiles_in_line + index - begin
                    within = 0 if isinstance(self.rows, int) else row - index * tile.rows
                    self._tile(outer, row, height, panel, number, slot, within)

    def _blocks(self, first: Index, last: Index) -> Iterator[tuple[Index, Index, Index]]:
        """(panel, first tile, last tile) for the tasks, a block at a time."""
        code, count = self.code, self.tiles
        low, high = (0, count) if self.by_panels else (first, last)
        with code.loop(ix.ceil_div(high - low, self.block) if self.block else 1) as block:
            begin = low + block * (self.block or 0)
            end = ix.minimum(begin + self.block, high) if self.block else high
            if not self.by_panels:
                with code.loop(self.panels) as panel:
                    yield panel, code.settle(begin, count), code.settle(end, count + 1)
                return
            lowest, beyond = first // count, ix.ceil_div(last, count)
            with code.between(lowest, beyond, self.panels) as panel:
                if self.turns_back:
                    # Every other iteration starts where the last one ended, with the weights still cached.
                    turned = panel + self.gemm.iteration % 2 * (lowest + beyond - 1 - 2 * panel)
                    panel = code.settle(turned, self.panels)
                if count != 1:
                    begin, end = (
                        ix.maximum(begin, first - panel * count),
                        ix.minimum(end, last - panel * count),
                    )
                for _ in code.when(scalar.lt(begin, end)):
                    yield panel, code.settle(begin, count), code.settle(end, count + 1)

    def _tile(
        self,
        outer: list[Index],
        row: Index,
        height: int,
        panel: Index,
        number: Index,
        slot: Index,
        within: Index,
    ) -> None:
        code, tile = self.code, self.gemm.tile
        # The rows of this tile, and then those of the next.
        count = 2 * height if self.prefetches_result else height
        places = [(*outer, *nests.unflatten(row + r, self.line)) for r in range(count)]
        sums = tiles.accumulators(code, tile, height, self.gemm.dtype)
        saved = (slot * tile.rows + within) * tile.vectors * tile.lanes
        self._k_block(sums, places, panel, number, slot)
        for _ in code.when(scalar.lt(0, number)):
            tiles.add_saved(code, sums, self.partial, saved)
        for is_last in code.cases(scalar.lt(self.k_blocks - 2, number)):
            if is_last:
                self._finish([tiles.results(code, tile, registers) for registers in sums], outer, row, panel)
            else:
                tiles.save(code, sums, self.partial, saved)

    def _terms(self, number: Index) -> tuple[Index, Index]:
        """Where in a run a K block starts, and how many terms it takes."""
        run, offset = self.gemm.depth[-1], number % self.chunks * self.chunk
        is_whole = self.chunks == 1 or (isinstance(run, int) and run % self.chunk == 0)
        return offset, self.chunk if is_whole else self.code.settle(ix.minimum(run - offset, self.chunk))

    def _right(self, place: dict[Expr, Index], panel: Index) -> Stream:
        gemm, tile, masks = self.gemm, self.gemm.tile, None
        if not gemm.is_packed and self.columns % tile.columns != 0:
            left_over = (self.columns - panel * tile.columns - k * tile.lanes for k in range(tile.vectors))
            masks = [self.code.lanes(tile.lanes, ix.minimum(count, tile.lanes)).mask for count in left_over]
        start = scalar.substitute(gemm.right, place | {PANEL: panel})
        return Stream.of(self.operands.inputs[1], tile.starts(start), self._steps()[1], masks)

    def _pack(self, outer: list[Index], panel: Index, number: Index) -> None:
        """Copy the K block's part of the panel. In place, its rows may compete for a few cache sets."""
        gemm, (offset, terms) = self.gemm, self._terms(number)
        first = (*outer, *[0] * len(self.line), 0)
        right = self._right(nests.at(gemm.shape, first) | nests.at(gemm.depth, [offset], "depth"), panel)
        tiles.pack(self.code, gemm.tile, right, terms, self.packed)

    def _k_block(
        self, sums: Accumulators, places: Sequence[Shape], panel: Index, number: Index, slot: Index
    ) -> None:
        code, gemm, tile = self.code, self.gemm, self.gemm.tile
        *window, run = gemm.depth
        offset, terms = self._terms(number)
        with code.loop(ix.minimum(self.together, ix.product(window))) as inner:
            taps = nests.unflatten(number // self.chunks * self.together + inner, window)
            depth = nests.at(gemm.depth, [*taps, offset], "depth")
            at = [nests.at(gemm.shape, (*place, 0)) | depth for place in places[: len(sums)]]
            starts = [scalar.substitute(gemm.left, place) for place in at]
            left = Stream.of(self.operands.inputs[0], starts, self._steps()[0])
            left, right = replace(left, backs_up=backs_up(tile, run)), self._right(at[0], panel)
            scales = self._scales(at[0], panel)
            ahead = [self._ahead(right.memory, right.first, inner, slot)] if self.prefetches else []
            if self._prefetches_rows(left):
                ahead.append(Stream.of(left.memory, [left.starts[-1] + run], len(sums)))
            if self.is_chunked:
                ahead += self._next_chunk(left, right, slot)
            if self.packs:
                right = Stream.of(self.packed, tile.starts(0), tile.columns)
            for done, count in self._stages(terms, places[len(sums) :], panel):
                moved = [stream.after(done) for stream in ahead]
                operands = left.after(done), right.after(done)
                tiles.accumulate(code, tile, sums, *operands, count, moved, scales, self.fronts)

    def _scales(self, place: dict[Expr, Index], panel: Index) -> Scales | None:
        tile, memories = self.gemm.tile, self.operands.inputs[2 : len(self.gemm.inputs)]
        start = scalar.substitute(self.gemm.scales, place | {PANEL: panel})
        starts = [start + k * tile.lanes for k in range(tile.vectors)]
        return Scales.load(self.code, memories, starts, tile.lanes) if memories else None

    def _next_chunk(self, left: Stream, right: Stream, slot: Index) -> list[Stream]:
        """The hardware does not fetch ahead where the terms lie far apart, as in a weight's gradient."""
        tile = self.gemm.tile
        found = [] if left.step == 1 else [Stream.of(left.memory, left.starts[-1:], left.step)]
        if not self.gemm.is_packed:
            found.append(
                Stream.of(right.memory, [right.first + slot % tile.vectors * tile.lanes], right.step)
            )
        return [stream.after(self.chunk) for stream in found]

    def _prefetches_rows(self, left: Stream) -> bool:
        """Whether the next tile's rows follow on from this one's, and are likely not to be cached."""
        gemm = self.gemm
        is_dense = left.step == 1 and len(left.distances) > 1 and left.distances[1] == gemm.depth[-1]
        is_large = (
            ix.estimate(gemm.inputs[0].size) * dtypes.item_size(left.memory.dtype) > self.machine.level2_bytes
        )
        return is_dense and is_large and self.k_blocks == 1 and not left.memory.is_scratch

    def _stages(
        self, terms: Index, following: Sequence[Shape], panel: Index
    ) -> Iterator[tuple[Index, Index]]:
        """(terms done, terms to do). Each stage prefetches a part of what the next tile's epilogue needs.

        All at once, the prefetches would fill the core's miss buffers and stall it.
        """
        tile, line = self.gemm.tile, 64 // dtypes.item_size(self.kernel.output.dtype)
        lines = math.ceil(tile.columns / line) if self.prefetches_result else 0
        is_even = lines and isinstance(terms, int) and terms % (lines * tile.step) == 0 and terms >= 8 * lines
        stages = lines if is_even else 1
        with self.code.loop(stages) as stage:
            for place, k in itertools.product(following, range(lines // stages)):
                self.epilogue.prefetch(self.code, (*place, panel * tile.columns + (stage + k) * line))
            yield stage * (terms // stages), terms // stages

    def _ahead(self, weights: Memory, start: Index, inner: Index, slot: Index) -> Stream:
        """Each tile of the block fetches its share of the weights that the next K block needs."""
        tile, line = self.gemm.tile, 64 // dtypes.item_size(weights.dtype)
        sharers, step = self.sharers
        share = (ix.minimum(slot, sharers - 1) * self.together + inner) * self.chunk * step
        first = start + (self.together - inner) * self.chunk * tile.pitch + share
        if self.turns_back and self.k_blocks == 1:  # the next panel is then the one before
            first -= self.gemm.iteration % 2 * 2 * self.together * self.chunk * tile.pitch
        reach = step * tile.step if isinstance(step, int) else 1
        return Stream.of(weights, [first + k for k in range(0, reach, line)], step)

    def _share_prefetching(self, count: Index) -> tuple[Index, Index]:
        """How many of a block's `count` tiles fetch weights, and how many elements each does for a term."""
        tile = self.gemm.tile
        if isinstance(self.rows, int):
            sharers: Index = min(self.block or 1, ix.estimate(self.tiles, 1))
        else:  # enough that none has to fetch more than a cache line at a step
            sharers = self.code.settle(
                ix.maximum(count, math.ceil(tile.vectors * self.machine.vector_bytes / 64))
            )
        return sharers, self.code.settle(ix.ceil_div(tile.pitch, sharers))

    def _finish(self, values: list[list[tiles.Value]], outer: list[Index], row: Index, panel: Index) -> None:
        code, tile = self.code, self.gemm.tile
        column = panel * tile.columns
        rest = self.columns - (self.panels - 1) * tile.columns
        is_full = scalar.TRUE if rest == tile.columns else scalar.lt(column + tile.columns - 1, self.columns)

        pixel = functools.cache(lambda r: nests.unflatten(row + r, self.line))

        def place(r: Index, at: Index) -> Shape:
            return (*outer, *pixel(r), column + at)

        for full in code.cases(is_full):
            count = tile.columns if full else rest
            if not self.epilogue.is_short or not isinstance(count, int):
                self._finish_in_loop(values, place, count)
                continue
            for r, vectors in enumerate(values):
                pieces = zip(vectors, self._pieces(count), strict=False)
                self.epilogue.store(
                    code, [Results(value, place(r, at), lanes) for value, (at, lanes) in pieces]
                )

    def _finish_in_loop(
        self, values: list[list[tiles.Value]], place: Callable[[Index, Index], Shape], count: Index
    ) -> None:
        code, tile, height = self.code, self.gemm.tile, len(values)
        width = len(values[0]) * tile.lanes
        spill = self.spill = self.spill or code.scratch(tile.rows * width, self.gemm.dtype)
        for r, vectors in enumerate(values):
            for k, value in enumerate(vectors):
                code.store(spill, r * width + k * tile.lanes, value, tile.lanes)

        def spilled(r: Index, at: Index, lanes: Lanes) -> Results:
            return Results(code.load(spill, r * width + at, tile.lanes), place(r, at), lanes)

        if not isinstance(count, int):
            with code.loop(height) as row:
                for at, lanes in code.vectors(count, [tile.lanes]):
                    self.epilogue.store(code, [spilled(row, at, lanes)])
            return
        most = max(1, (IN_STEP + 2) // math.ceil(count / tile.lanes))
        together = max(n for n in range(1, most + 1) if height % n == 0)
        with code.loop(height // together) as step:
            rows = [step * together + k for k in range(together)]
            self.epilogue.store(code, [spilled(r, *piece) for r in rows for piece in self._pieces(count)])

    def _pieces(self, count: int) -> list[tuple[int, Lanes]]:
        width = self.gemm.tile.lanes
        return [(at, self.code.lanes(width, min(width, count - at))) for at in range(0, count, width)]


def backs_up(tile: Microkernel, run: Index) -> bool:
    """Whether the last step of a run of integers ends where the run does. Few CPUs can mask bytes."""
    return tile.dot is not None and isinstance(run, int) and run > tile.step


def even_part(total: Index, most: int) -> int:
    """The size of the fewest equal parts of at most `most`."""
    return ix.ceil_div(total, ix.ceil_div(total, most)) if isinstance(total, int) else most
