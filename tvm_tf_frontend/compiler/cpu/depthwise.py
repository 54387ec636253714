"""Depthwise convolution of images, with the lanes along the channels."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ...symbolic import algebra as ix
from ...symbolic.algebra import Index, Shape
from ..ir import nests, scalar
from ..passes.fuse import FusedKernel
from . import tir
from .code import Lanes, Memory, Register
from .evaluate import Code
from .machine import Cpu
from .schedule import Epilogue, Halo, Operands, Results, Schedule, Scheduled


@dataclass(eq=False, repr=False)
class Depthwise(Scheduled):
    """The image is [n, height, width, channels], and the filter [height, width, channels]."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    # Zeros before the first row and column. There are as many after the last as the result needs.
    margins: tuple[int, ...]

    def flops(self) -> Index:
        return 2 * self.size * ix.product(self.inputs[1].shape[:2])

    def schedule(self, kernel: FusedKernel, machine: Cpu) -> Schedule:
        return DepthwiseSchedule(kernel, machine)

    def halo(self) -> Halo:
        span = (ix.estimate(self.inputs[1].shape[0]) - 1) * self.dilations[0]
        return Halo(self.strides[0], -self.margins[0], span - self.margins[0])


class _Strip(NamedTuple):
    """Neighbouring pixels of a row of the result, which share each input that is loaded."""

    first: Index
    pixels: int
    # Whether all that they read is known to be inside the image.
    is_inner: bool


class DepthwiseSchedule(Schedule):
    """A task is one row of the result."""

    def __init__(self, kernel: FusedKernel, machine: Cpu) -> None:
        super().__init__(kernel, machine)
        assert isinstance(kernel.anchor, Depthwise)
        self.conv = conv = kernel.anchor
        self.tasks = conv.shape[0] * conv.shape[1]
        self.cycles = conv.flops() // (2 * machine.lanes(conv.dtype))
        self.taps = ix.estimate(conv.inputs[1].shape[1])
        self.strip = max(4, min(8, machine.registers - 2 - self.taps))

    def write(self, code: Code, operands: Operands, first: Index, last: Index) -> None:
        conv, epilogue = self.conv, Epilogue(self.kernel, operands)
        self.code, self.operands = code, operands
        with code.span(conv.shape[:2], first, last) as (n, y):
            top = y * conv.strides[0] - conv.margins[0]
            height, taps = conv.inputs[0].shape[1], conv.inputs[1].shape[0]
            low = code.settle(ix.maximum(ix.ceil_div(-top, conv.dilations[0]), 0))
            high = code.settle(ix.minimum(ix.ceil_div(height - top, conv.dilations[0]), taps))
            for strip in self._strips():
                for channel, lanes in code.vectors(conv.shape[3], [self.machine.lanes(conv.dtype)]):
                    zero = tir.constant(0, conv.dtype, lanes.count)
                    sums = [code.register(conv.dtype, lanes.count, zero) for _ in range(strip.pixels)]
                    # Once LLVM has unrolled this, each load has one stride, which the hardware prefetches.
                    with code.rolling(False), code.between(low, high, taps) as tap:
                        self._add_row(sums, strip, (n, top + tap * conv.dilations[0], tap, channel), lanes)
                    results = [
                        Results(s.get(), (n, y, strip.first + k, channel), lanes) for k, s in enumerate(sums)
                    ]
                    epilogue.store(code, results)

    def _strips(self) -> Iterator[_Strip]:
        code, conv = self.code, self.conv
        width, halo = conv.shape[2], (self.taps - 1) * conv.dilations[1]
        # The pixels in [begin, end) read no padding.
        begin = ix.minimum(ix.ceil_div(conv.margins[1], conv.strides[1]), width)
        end = ix.minimum((conv.inputs[0].shape[2] + conv.margins[1] - halo - 1) // conv.strides[1] + 1, width)
        # Each strip at a border has code of its own, if they are known and few.
        has_few = ix.estimate(width - ix.maximum(end - begin, 0)) <= 12 * self.strip
        if isinstance(width, int) and isinstance(begin, int) and isinstance(end, int) and has_few:
            size = ix.ceil_div(width, ix.ceil_div(width, self.strip))
            inner = {x for x in range(0, width, size) if begin <= x and x + size <= end}
            for x in sorted(set(range(0, width, size)) - inner | set(sorted(inner)[:1])):
                with code.loop(len(inner) if x in inner else 1) as step:
                    yield _Strip(x + step * size, min(size, width - x), x in inner)
            return
        count = code.settle(ix.maximum(end - begin, 0) // self.strip)
        with code.loop(count) as step:
            yield _Strip(begin + step * self.strip, self.strip, True)
        with code.loop(width - count * self.strip) as other:
            pixel = scalar.select(scalar.lt(other, begin), other, other + count * self.strip)
            yield _Strip(code.settle(scalar.as_index(pixel)), 1, False)

    def _add_row(self, sums: list[Register], strip: _Strip, place: Shape, lanes: Lanes) -> None:
        """One row of the filter times one of the image."""
        code, conv, (image, weights) = self.code, self.conv, self.operands.inputs[:2]
        n, row, tap, channel = place
        left = strip.first * conv.strides[1] - conv.margins[1]
        factors = code.rebased(weights, nests.flatten((tap, 0, channel), conv.inputs[1].shape))
        pixels = code.rebased(image, nests.flatten((n, row, left, channel), conv.inputs[0].shape))

        def load(memory: Memory, column: int) -> tir.Value:
            value = code.load(memory, column * conv.shape[3], lanes.count, lanes.mask)
            return code.hold(value, conv.dtype, lanes.count)

        readers = defaultdict(list)
        for k in range(self.taps):
            factor = load(factors, k)
            for pixel, total in enumerate(sums):
                readers[pixel * conv.strides[1] + k * conv.dilations[1]].append((factor, total))
        for offset in sorted(readers):
            column = left + offset
            inside = scalar.TRUE if strip.is_inner else scalar.inside([column], conv.inputs[0].shape[2:3])
            for _ in code.when(inside):
                value = load(pixels, offset)
                for factor, total in readers[offset]:
                    total.set(tir.multiply_add(value, factor, total.get(), conv.dtype, lanes.count))
