"""Depthwise convolution of images, with the lanes along the channels."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from ...symbolic import algebra as ix
from ...symbolic.algebra import Expr, Index, Shape
from ..ir import graph, nests, scalar
from ..ir.graph import Constant, Node
from ..passes.fuse import FusedKernel
from . import tir
from .code import Lanes, Memory, Register
from .evaluate import Code
from .machine import Cpu
from .schedule import Epilogue, Halo, Operands, Results, Schedule, Scheduled


@dataclass(eq=False, repr=False)
class Depthwise(Scheduled):
    """The image is [n, height, width, channels], and the filter [height, width, channels].

    A filter of integers is `interleaved`.
    """

    filter_height: Index
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    # Padding before the first row and column. There is as much after the last as the result needs.
    margins: tuple[int, ...]
    fill: int

    def flops(self) -> Index:
        return 2 * self.size * self.filter_height * self.inputs[1].shape[1]

    def schedule(self, kernel: FusedKernel, machine: Cpu) -> Schedule:
        is_integer = self.inputs[1].dtype != self.dtype
        return (IntegerSchedule if is_integer else DepthwiseSchedule)(kernel, machine)

    def halo(self) -> Halo:
        span = (ix.estimate(self.filter_height) - 1) * self.dilations[0]
        return Halo(self.strides[0], -self.margins[0], span - self.margins[0])


class _Strip(NamedTuple):
    """Neighbouring pixels of a row of the result, which share each input that is loaded."""

    first: Index
    pixels: int
    # Whether all that they read is known to be inside the image.
    is_inner: bool


class DepthwiseSchedule(Schedule):
    """A task is one row of the result."""

    has_narrow_vectors = True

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
            rows = self._rows(y * conv.strides[0] - conv.margins[0])
            for strip in self._strips():
                widths = [self.machine.lanes(conv.dtype)]
                for channel, lanes in code.vectors(conv.shape[3], widths, narrow=self.has_narrow_vectors):
                    sums = self._sums(n, rows, strip, channel, lanes)
                    results = [
                        Results(s.get(), (n, y, strip.first + k, channel), lanes) for k, s in enumerate(sums)
                    ]
                    epilogue.store(code, results)

    def _rows(self, top: Index) -> Any:
        """What all of a task's strips need to know of the rows that they read."""
        conv, code = self.conv, self.code
        low = code.settle(ix.maximum(ix.ceil_div(-top, conv.dilations[0]), 0))
        high = ix.minimum(ix.ceil_div(conv.inputs[0].shape[1] - top, conv.dilations[0]), conv.filter_height)
        return top, low, code.settle(high)

    def _sums(self, n: Index, rows: Any, strip: _Strip, channel: Index, lanes: Lanes) -> list[Register]:
        conv, code, (top, low, high) = self.conv, self.code, rows
        zero = tir.constant(0, conv.dtype, lanes.count)
        sums = [code.register(conv.dtype, lanes.count, zero) for _ in range(strip.pixels)]
        # Once LLVM has unrolled this, each load has one stride, which the hardware prefetches.
        with code.rolling(False), code.between(low, high, conv.filter_height) as tap:
            self._add_row(sums, strip, (n, top + tap * conv.dilations[0], tap, channel), lanes)
        return sums

    def _readers(self, factors: list[tir.Value], sums: list[Register]) -> list[tuple[int, list[Any]]]:
        """Each column of the image that a strip reads, with the (factor, sum) pairs that take it."""
        readers = defaultdict(list)
        for tap, factor in enumerate(factors):
            for pixel, total in enumerate(sums):
                readers[pixel * self.conv.strides[1] + tap * self.conv.dilations[1]].append((factor, total))
        return sorted(readers.items())

    def _is_inside(self, strip: _Strip, column: Index) -> Expr:
        return scalar.TRUE if strip.is_inner else scalar.inside([column], self.conv.inputs[0].shape[2:3])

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

        for offset, readers in self._readers([load(factors, k) for k in range(self.taps)], sums):
            for _ in code.when(self._is_inside(strip, left + offset)):
                value = load(pixels, offset)
                for factor, total in readers:
                    total.set(tir.multiply_add(value, factor, total.get(), conv.dtype, lanes.count))


def interleaved(filters: Node, terms: int) -> Node:
    """[band, width, channels, row of the band]: a lane takes `terms` rows at once."""
    height, width, channels = filters.shape
    shape: Any = (ix.ceil_div(height, terms), width, channels, terms)
    if isinstance(filters, Constant):
        spare = [(0, shape[0] * terms - height), (0, 0), (0, 0)]
        return filters.derive(
            ("bands", terms),
            shape,
            lambda x: np.pad(x, spare).reshape(-1, terms, *x.shape[1:]).transpose(0, 2, 3, 1),
        )
    zero = scalar.const(0, filters.dtype)
    return graph.compute(
        shape, lambda band, x, c, row: graph.read_or(filters, [band * terms + row, x, c], zero)
    )


class _Band(NamedTuple):
    """Rows of the image that one instruction multiplies."""

    # In place of a row outside the image, another is read.
    rows: list[Index]
    # In a lane's word, the bits of the rows that are inside.
    inside: Index


class IntegerSchedule(DepthwiseSchedule):
    """The rows under the filter are interleaved in registers, so that a `Dot` sums over them."""

    has_narrow_vectors = False

    def _rows(self, top: Index) -> list[_Band]:
        conv, code, terms = self.conv, self.code, self.machine.dot().terms
        height, bits = conv.inputs[0].shape[1], 32 // terms
        rows = [top + tap * conv.dilations[0] for tap in range(ix.estimate(conv.filter_height))]
        bands = []
        for band in (rows[k : k + terms] for k in range(0, len(rows), terms)):
            flags = [1 - ix.is_negative(row) - ix.is_negative(height - 1 - row) for row in band]
            inside = ix.total(flag * ((1 << bits) - 1 << bits * k) for k, flag in enumerate(flags))
            nearest = [code.settle(ix.maximum(ix.minimum(row, height - 1), 0)) for row in band]
            bands.append(_Band(nearest, code.settle(inside)))
        return bands

    def _sums(self, n: Index, rows: Any, strip: _Strip, channel: Index, lanes: Lanes) -> list[Register]:
        conv, code, dot, count = self.conv, self.code, self.machine.dot(), lanes.count
        left = strip.first * conv.strides[1] - conv.margins[1]
        fill = tir.constant(conv.fill, dot.left, count * dot.terms)
        zero = tir.constant(0, "int32", count)
        sums = [code.register("int32", count, zero) for _ in range(strip.pixels)]
        for number, band in enumerate(rows):
            factors, padding = self._factors(number, band, channel, lanes)
            if conv.fill:
                padded = code.hold(
                    reduce(lambda total, x: dot.multiply_add([fill], [x], total, count), padding, zero),
                    "int32",
                    count,
                )
                for total in sums:
                    total.set(tir.arithmetic("add", total.get(), padded, "int32", count))
            starts = (nests.flatten((n, row, left, channel), conv.inputs[0].shape) for row in band.rows)
            images = [code.rebased(self.operands.inputs[0], start) for start in starts]
            for offset, readers in self._readers(factors, sums):
                for is_inside in code.cases(self._is_inside(strip, left + offset), otherwise=bool(conv.fill)):
                    value = self._pixels(images, offset * conv.shape[3], lanes) if is_inside else fill
                    for factor, total in readers if is_inside or conv.fill else ():
                        total.set(dot.multiply_add([value], [factor], total.get(), count))
        return sums

    def _factors(self, number: int, band: _Band, channel: Index, lanes: Lanes) -> tuple[list[Any], list[Any]]:
        """For each column of the filter: the weights of the rows inside the image, and those of the rest."""
        code, dot, count = self.code, self.machine.dot(), lanes.count
        width = count * dot.terms
        mask = code.lanes(width, ix.extent(lanes.axis) * dot.terms).mask
        inside = tir.splat(tir.cast(code.value(band.inside), "int32"), count)
        inside = tir.reinterpret(inside, tir.vector_type(dot.right, width))
        kept, rest = [], []
        for tap in range(self.taps):
            start = nests.flatten((number, tap, channel, 0), self.conv.inputs[1].shape)
            whole = code.hold(
                tir.cast(code.load(self.operands.inputs[1], start, width, mask), dot.right, width),
                dot.right,
                width,
            )
            kept.append(code.hold(tir.BINARY["and"](whole, inside), dot.right, width))
            rest.append(tir.BINARY["xor"](whole, kept[-1]))
        return kept, rest

    def _pixels(self, images: list[Memory], start: Index, lanes: Lanes) -> tir.Value:
        code, dot, count = self.code, self.machine.dot(), lanes.count
        loaded = [code.load(image, start, count, lanes.mask) for image in images]
        # A term past the filter's last row has a weight of 0, so any row will do for it.
        loaded += loaded[-1:] * (dot.terms - len(loaded))
        picks = [row * count + lane for lane in range(count) for row in range(dot.terms)]
        return code.hold(tir.shuffle(loaded, picks), dot.left, count * dot.terms)
