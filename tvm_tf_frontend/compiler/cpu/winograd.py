"""3x3 convolution by Winograd's minimal filtering: a patch of m x m results from (m + 2) ** 2 products."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from ...symbolic import algebra as ix
from ...symbolic.algebra import Expr, Index
from .. import tracing
from ..ir import dims, nests, scalar
from ..ir.graph import Constant, Conv
from ..passes import rewrite
from ..passes.fuse import FusedKernel
from . import tiles
from .code import Lanes, Memory
from .evaluate import Code
from .machine import Cpu
from .maths import add, fma, mul, sub
from .schedule import Epilogue, Operands, Results, Schedule, Scheduled
from .tiles import Microkernel, Stream

# Where the polynomials are sampled. Their powers stay nearer to 1 than those of the usual 1 and 2.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
# What one core gets from memory in a cycle.
_BYTES_A_CYCLE = 3.6
# For more, NumPy's BLAS wakes its threads, which then spin on the cores that LLVM needs.
_FILTERS_AT_ONCE = 768


@dataclass(eq=False, repr=False)
class Winograd(Scheduled):
    """The filter is transformed and packed: [panel, place in the patch, channel, column]."""

    patch: int
    margins: tuple[int, ...]
    # A patch takes every so many pixels.
    dilations: tuple[int, ...]
    tile: Microkernel
    # Patches that are transformed together.
    block: int

    def flops(self) -> Index:
        """Those of the plain convolution."""
        return 18 * self.size * self.inputs[0].shape[-1]

    def schedule(self, kernel: FusedKernel, machine: Cpu) -> Schedule:
        return WinogradSchedule(kernel, machine)


def lower(conv: Conv, machine: Cpu) -> Winograd | None:
    """The convolution as a Winograd one, if it can be and that is faster."""
    image, weights = conv.inputs
    plain = conv.strides == (1, 1) and conv.groups == 1 and conv.dtype == "float32"
    if not plain or weights.shape[:2] != (3, 3):
        return None
    if not isinstance(weights, Constant) or _may_see_only_padding(conv):
        why = (
            "a result may see only padding"
            if isinstance(weights, Constant)
            else "its weights are not constant"
        )
        tracing.missed(conv.names, "does not use Winograd", why)
        return None
    channels, columns = (ix.estimate(size) for size in weights.shape[2:])
    patch = min((1, 2, 4), key=lambda patch: _cycles(conv, patch, machine))
    if patch == 1 or min(channels, columns) < 16:
        return None
    places, patches = (patch + 2) ** 2, ix.product(_grid(conv, patch))
    # Weights that stay in the cache leave little room. Others are read again for each block.
    block = 18 if places * channels * columns * 4 <= machine.level2_bytes * 0.6 else 42
    if isinstance(patches, int):
        # One block, or an even number for threads to share.
        block = patches if patches < 1.5 * block else math.ceil(patches / (2 * round(patches / block / 2)))
    tile = tiles.choose(tiles.Product("float32", block, columns, 1, channels, _row_length(channels)), machine)
    panels = math.ceil(columns / tile.columns)

    transform = partial(_transform_filter, patch=patch, width=tile.columns)
    packed = weights.derive(
        ("winograd", patch, tile.columns), (panels, places, channels * tile.columns), transform
    )
    margins = tuple(before for before, _ in conv.padding)
    return Winograd(conv.shape, conv.dtype, (image, packed), patch, margins, conv.dilations, tile, block)


def _transform_filter(array: np.ndarray, patch: int, width: int) -> np.ndarray:
    """In float64, and into panels of `width` columns."""
    channels, columns = array.shape[2:]
    factor = _matrices(patch)[1]
    matrix, taps = np.kron(factor, factor), array.reshape(9, channels, columns)
    packed = np.empty((math.ceil(columns / width), len(matrix), channels * width), "float32")
    for number, panel in enumerate(packed):
        part = taps[..., number * width : (number + 1) * width]
        padded = np.zeros((9, channels, width))
        padded[..., : part.shape[-1]] = part
        for start in range(0, channels * width, _FILTERS_AT_ONCE):
            some = slice(start, start + _FILTERS_AT_ONCE)
            panel[:, some] = matrix @ padded.reshape(9, -1)[:, some]
    return packed


def _may_see_only_padding(conv: Conv) -> bool:
    """Such a result must be exactly 0, and in a patch it would get its neighbours' rounding errors."""
    outer = (rewrite.zero_padding(conv.inputs[0]) or [(0, 0)] * 4)[1:3]
    return not all(
        ix.surely_nonnegative(2 * dilation - own[side] - more[side])
        for dilation, own, more in zip(conv.dilations, conv.padding, outer, strict=True)
        for side in (0, 1)
    )


def _grid(conv: Conv | Winograd, patch: int) -> list[Index]:
    """The images, and the patches down and across each. Those of a dilated convolution interleave."""
    pairs = zip(conv.shape[1:3], conv.dilations, strict=True)
    return [conv.shape[0], *(dims.size(ix.ceil_div(size, patch * step)) * step for size, step in pairs)]


def _row_length(channels: int) -> int:
    """Whole cache lines, and an odd number of them, so that rows do not share cache sets."""
    return (math.ceil(channels / 16) | 1) * 16


def _cycles(conv: Conv, patch: int, machine: Cpu) -> float:
    """Patch 1 is the plain convolution. A small image does not pay for reading larger weights."""
    channels, columns = (ix.estimate(size) for size in conv.inputs[1].shape[2:])
    places, lanes = (patch + 2) ** 2, machine.lanes("float32")
    steps = conv.dilations if patch > 1 else (1, 1)
    count = ix.estimate(conv.shape[0], 2) * math.prod(
        math.ceil(ix.estimate(n) / patch / step) * step
        for n, step in zip(conv.shape[1:3], steps, strict=True)
    )
    products = count * places * channels * math.ceil(columns / lanes) / 1.8
    transforms = 0 if patch == 1 else count * places * 6 * (channels + columns) / lanes
    return max(products, places * channels * columns * 4 / _BYTES_A_CYCLE) + transforms + products / 8


@cache
def _matrices(patch: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The transforms of the result, the filter and the image, by Toom and Cook's construction."""
    points = _POINTS[patch]

    def powers(count: int) -> np.ndarray:
        return np.array([[float(point) ** k for k in range(count)] for point in points] + [np.eye(count)[-1]])

    scale = np.array([math.prod(p - q for q in points if q != p) for p in points] + [1.0])[:, None]
    return powers(patch).T, powers(3) / scale, np.round(np.linalg.inv(powers(patch + 2)).T * scale, 12)


def _dot(row: np.ndarray, values: Sequence[Expr]) -> Expr:
    (factor, first), *others = sorted(
        ((c, x) for c, x in zip(row, values, strict=True) if c), key=lambda t: t[0] != 1
    )
    total = first if factor == 1 else mul(first, factor)
    for factor, x in others:
        total = add(total, x) if factor == 1 else sub(total, x) if factor == -1 else fma(x, factor, total)
    return total


def _spread(matrix: np.ndarray, values: Sequence[Expr]) -> list[Expr]:
    """The image's transform. The rows for p and -p share their even and their odd half."""
    result = [_dot(matrix[0], values)]
    for k in range(1, len(values) - 1, 2):
        even, odd = (_dot((matrix[k] + sign * matrix[k + 1]) / 2, values) for sign in (1, -1))
        result += [add(even, odd), sub(even, odd)]
    return [*result, _dot(matrix[-1], values)]


def _collect(matrix: np.ndarray, values: Sequence[Expr]) -> list[Expr]:
    """The result's transform. The columns for p and -p share a sum and a difference."""
    matrix, mixed = matrix.copy(), list(values)
    for k in range(1, len(values) - 1, 2):
        mixed[k : k + 2] = add(values[k], values[k + 1]), sub(values[k], values[k + 1])
        matrix[:, k : k + 2] = matrix[:, k : k + 2] @ np.array([[0.5, 0.5], [0.5, -0.5]])
    return [_dot(row, mixed) for row in matrix]


class WinogradSchedule(Schedule):
    """A task is one panel of one block of patches. A thread transforms a block once for all its panels."""

    def __init__(self, kernel: FusedKernel, machine: Cpu) -> None:
        super().__init__(kernel, machine)
        assert isinstance(kernel.anchor, Winograd)
        self.conv = conv = kernel.anchor
        self.side = conv.patch + 2
        self.grid = _grid(conv, conv.patch)
        self.patches = ix.product(self.grid)
        # An unknown number of patches is shared evenly among blocks that may be half as large again.
        self.capacity = conv.block if isinstance(self.patches, int) else conv.block * 3 // 2
        self.blocks = ix.ceil_div(self.patches, self.capacity)
        self.panels = conv.inputs[1].shape[0]
        self.tasks = self.blocks * self.panels
        self.cycles = conv.flops() // (12 * conv.tile.lanes)
        self.channels: int = conv.inputs[0].shape[3]  # type: ignore[assignment]
        self.row = _row_length(self.channels)
        self.image_plane = _row_length(self.capacity * self.row)
        self.result_plane = _row_length(self.capacity * conv.tile.columns)

    def write(self, code: Code, operands: Operands, first: Index, last: Index) -> None:
        conv, places = self.conv, self.side**2
        self.code, self.operands, self.epilogue = code, operands, Epilogue(self.kernel, operands)
        self.images = code.scratch(places * self.image_plane, "float32")
        self.products = code.scratch(places * self.result_plane, "float32")
        self.half_done = code.scratch(places * conv.tile.lanes, "float32")
        size = code.settle(ix.ceil_div(self.patches, self.blocks), self.capacity + 1)
        with code.rows(self.blocks, self.panels, first, last) as (block, start, stop):
            count = code.settle(
                ix.maximum(ix.minimum(self.patches - block * size, size), 0), self.capacity + 1
            )
            # A short last block repeats a patch, so that every block has the same tiles.
            rows = size if isinstance(size, int) else count
            with code.loop(rows) as k:
                self._transform_image(self._corner(ix.minimum(block * size + k, self.patches - 1)), k)
            with code.between(start, stop, self.panels) as panel:
                self._multiply(panel, rows)
                with code.loop(count) as k:
                    self._transform_result(self._corner(block * size + k), k, panel)

    def _corner(self, number: Index) -> list[Index]:
        image, *cell = nests.unflatten(self.code.settle(number, self.patches), self.grid)
        pairs = zip(cell, self.conv.dilations, strict=True)
        pixel = [i // step * step * self.conv.patch + i % step for i, step in pairs]
        return [self.code.settle(index) for index in (image, *pixel)]

    def _transform_image(self, corner: list[Index], k: Index) -> None:
        code, conv, side = self.code, self.conv, self.side
        matrix, shape, width = _matrices(conv.patch)[2], conv.inputs[0].shape, conv.tile.lanes
        image, top, left = corner[0], corner[1] - conv.margins[0], corner[2] - conv.margins[1]
        down, across = conv.dilations
        for channel, lanes in code.vectors(self.channels, [width], narrow=False):
            whole = Lanes(lanes.axis, width)
            with code.loop(side) as i:
                places = [
                    (image, top + i * down, left + j * across, channel + lanes.axis) for j in range(side)
                ]
                loads = (
                    scalar.load(self.operands.inputs[0], [nests.flatten(p, shape)], "float32") for p in places
                )
                zero = scalar.const(0, "float32")
                row = [
                    scalar.guard(scalar.inside(p[1:3], shape[1:3]), x, zero)
                    for p, x in zip(places, loads, strict=True)
                ]
                values = [code.variable(code.vector(x, lanes), "float32", lanes) for x in row]
                self._put(self.half_done, i * side * width, width, _spread(matrix, values), whole)
            with code.loop(side) as j:
                values = self._get(self.half_done, j * width, side * width, whole)
                start = j * self.image_plane + k * self.row + channel
                self._put(self.images, start, side * self.image_plane, _spread(matrix, values), whole)

    def _multiply(self, panel: Index, rows: Index) -> None:
        code, tile, weights = self.code, self.conv.tile, self.operands.inputs[1]
        size, count = self.channels * tile.columns, ix.ceil_div(rows, tile.rows)
        # The tiles share the fetching of the next weights. An unknown batch may well be 1.
        fewest = ix.estimate(self.grid[0], 1) * math.prod(ix.estimate(size, 8) for size in self.grid[1:])
        sharers = ix.ceil_div(min(self.conv.block, fewest), tile.rows)
        step = ix.ceil_div(tile.columns, sharers)
        with code.loop(self.side**2) as place:
            start = (panel * self.side**2 + place) * size
            right = Stream.of(weights, [start + k for k in range(0, tile.columns, tile.lanes)], tile.columns)
            for number, row, height in tiles.row_tiles(code, rows, tile.rows, 0, count):
                left = Stream.of(
                    self.images, [place * self.image_plane + (row + r) * self.row for r in range(height)], 1
                )
                share = start + size + ix.minimum(number, sharers - 1) * self.channels * step
                ahead = Stream.of(weights, [share + k for k in range(0, step, 16)], step)
                sums = tiles.accumulators(code, tile, height, "float32")
                tiles.accumulate(code, tile, sums, left, right, self.channels, [ahead])
                tiles.save(code, sums, self.products, place * self.result_plane + row * tile.columns)

    def _transform_result(self, corner: list[Index], k: Index, panel: Index) -> None:
        code, conv, side, tile = self.code, self.conv, self.side, self.conv.tile
        matrix, width, (image, top, left) = _matrices(conv.patch)[0], tile.lanes, corner
        (height, breadth), (down, across) = conv.shape[1:3], conv.dilations
        remaining = conv.shape[3] - panel * tile.columns
        count = tile.columns if conv.shape[3] % tile.columns == 0 else ix.minimum(remaining, tile.columns)
        for column, lanes in code.vectors(count, [width], narrow=False):
            whole = Lanes(lanes.axis, width)
            with code.loop(side) as j:
                start = j * self.result_plane + k * tile.columns + column
                values = self._get(self.products, start, side * self.result_plane, whole)
                self._put(self.half_done, j * width, side * width, _collect(matrix, values), whole)
            rows = ix.minimum(ix.ceil_div(height - top, down), conv.patch)
            with code.loop(conv.patch if height % (conv.patch * down) == 0 else rows) as i:
                values = self._get(self.half_done, i * side * width, width, whole)
                for j, value in enumerate(
                    [code.hold(code.value(x, whole), "float32", width) for x in _collect(matrix, values)]
                ):
                    fits = (j == 0 and across == 1) or breadth % (conv.patch * across) == 0
                    for _ in code.when(scalar.TRUE if fits else scalar.lt(left + j * across, breadth)):
                        place = (image, top + i * down, left + j * across, panel * tile.columns + column)
                        self.epilogue.store(code, [Results(value, place, lanes)])

    def _get(self, memory: Memory, start: Index, step: int, lanes: Lanes) -> list[Expr]:
        code = self.code
        loaded = (code.load(memory, start + k * step, lanes.count) for k in range(self.side))
        return [code.variable(code.hold(x, "float32", lanes.count), "float32", lanes) for x in loaded]

    def _put(self, memory: Memory, start: Index, step: int, values: Sequence[Expr], lanes: Lanes) -> None:
        for k, value in enumerate(values):
            self.code.store(memory, start + k * step, self.code.value(value, lanes), lanes.count)
