"""Depthwise convolution of images, with the lanes along the channels."""

from collections.abc import Iterator
from dataclasses import dataclass

from .. import expr as ix
from .. import loops, scalar
from ..expr import Index
from ..fuse import Kernel
from . import tir
from .code import Lanes
from .evaluate import Code
from .machine import Machine
from .schedule import Epilogue, Operands, Reach, Results, Schedule, Scheduled


@dataclass(eq=False, repr=False)
class Depthwise(Scheduled):
    """The image is [n, height, width, channels], and the filter [height, width, channels]."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    # Zeros before the first row and column. There are as many after the last as the result needs.
    margins: tuple[int, ...]

    def flops(self) -> Index:
        return 2 * self.size * ix.product(self.inputs[1].shape[:2])

    def schedule(self, kernel: Kernel, machine: Machine) -> Schedule:
        return DepthwiseSchedule(kernel, machine)

    def reach(self) -> Reach:
        span = (ix.estimate(self.inputs[1].shape[0]) - 1) * self.dilations[0]
        return Reach(self.strides[0], -self.margins[0], span - self.margins[0])


class DepthwiseSchedule(Schedule):
    """A task is one row of the result. It is done in strips, whose pixels share each input that is loaded."""

    def __init__(self, kernel: Kernel, machine: Machine) -> None:
        super().__init__(kernel, machine)
        assert isinstance(kernel.anchor, Depthwise)
        self.conv = conv = kernel.anchor
        self.tasks = conv.shape[0] * conv.shape[1]
        self.cycles = conv.flops() // (2 * machine.lanes(conv.dtype))
        self.taps: int = conv.inputs[1].shape[1]  # type: ignore[assignment]
        self.strip = max(4, min(8, machine.registers - 2 - self.taps))

    def run(self, code: Code, operands: Operands, first: Index, last: Index) -> None:
        conv, epilogue = self.conv, Epilogue(self.kernel, operands)
        with code.span(conv.shape[:2], first, last) as (image, y):
            top = y * conv.strides[0] - conv.margins[0]
            height, taps = conv.inputs[0].shape[1], conv.inputs[1].shape[0]
            low = code.settle(ix.greatest(ix.ceil_div(-top, conv.dilations[0]), 0))
            high = code.settle(ix.least(ix.ceil_div(height - top, conv.dilations[0]), taps))
            for x, count, is_inner in self._strips(code):
                for channel, lanes in code.vectors(conv.shape[3], [self.machine.lanes(conv.dtype)]):
                    zero = tir.constant(0, conv.dtype, lanes.count)
                    sums = [code.register(conv.dtype, lanes.count, zero) for _ in range(count)]
                    with code.between(low, high, taps) as tap:
                        row = (image, top + tap * conv.dilations[0])
                        self._row(code, operands, sums, row, tap, x, channel, lanes, is_inner)
                    places = [(image, y, x + k, channel) for k in range(count)]
                    epilogue.store(
                        code, [Results(s.get(), p, lanes) for s, p in zip(sums, places, strict=True)]
                    )

    def _strips(self, code: Code) -> Iterator[tuple[Index, int, bool]]:
        """(first pixel, pixels, whether all that they read is known to be inside the image)."""
        conv = self.conv
        width, reach = conv.shape[2], (self.taps - 1) * conv.dilations[1]
        # The pixels in [begin, end) read no padding.
        begin = ix.least(ix.ceil_div(conv.margins[1], conv.strides[1]), width)
        end = ix.least((conv.inputs[0].shape[2] + conv.margins[1] - reach - 1) // conv.strides[1] + 1, width)
        if isinstance(width, int) and isinstance(begin, int) and isinstance(end, int):
            size = ix.ceil_div(width, ix.ceil_div(width, self.strip))
            inner = [x for x in range(0, width, size) if begin <= x and x + size <= end]
            for x in range(0, width, size):
                if x not in inner:
                    yield x, min(size, width - x), False
                elif x == inner[0]:
                    with code.loop(len(inner)) as step:
                        yield x + step * size, size, True
            return
        count = code.settle(ix.greatest(end - begin, 0) // self.strip)
        with code.loop(count) as step:
            yield begin + step * self.strip, self.strip, True
        with code.loop(width - count * self.strip) as other:
            is_before = scalar.below(other, begin)
            yield (
                code.settle(scalar.as_index(scalar.select(is_before, other, other + count * self.strip))),
                1,
                False,
            )

    def _row(
        self,
        code: Code,
        operands: Operands,
        sums: list,
        row: tuple[Index, Index],
        tap: Index,
        x: Index,
        channel: Index,
        lanes: Lanes,
        is_inner: bool,
    ) -> None:
        conv, (image, weights) = self.conv, operands.inputs[:2]
        dtype, count = conv.dtype, lanes.count
        places = (loops.flatten((tap, k, channel), conv.inputs[1].shape) for k in range(self.taps))
        factors = [code.hold(code.load(weights, place, count, lanes.mask), dtype, count) for place in places]
        readers: dict[int, list] = {}
        for pixel, total in enumerate(sums):
            for k, factor in enumerate(factors):
                readers.setdefault(pixel * conv.strides[1] + k * conv.dilations[1], []).append(
                    (factor, total)
                )
        for offset in sorted(readers):
            column = x * conv.strides[1] - conv.margins[1] + offset
            for _ in code.when(
                scalar.TRUE if is_inner else scalar.inside([column], [conv.inputs[0].shape[2]])
            ):
                address = loops.flatten((*row, column, channel), conv.inputs[0].shape)
                value = code.hold(code.load(image, address, count, lanes.mask), dtype, count)
                for factor, total in readers[offset]:
                    total.set(tir.multiply_add(value, factor, total.get(), dtype, count))
