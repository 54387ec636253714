"""Chains of kernels over images, run a band of rows at a time to keep what passes between them in cache.

Each intermediate image is a window of rows in scratch memory. The rows that the next band needs again are
moved to the top of the window, so nothing is computed twice except where one thread's rows meet another's.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from ...symbolic import algebra as ix
from ...symbolic import dtypes
from ...symbolic.algebra import Index
from ..ir import graph, nests, scalar
from ..ir.graph import Constant, Effect, Node
from ..passes.fuse import FusedKernel
from .code import Memory, Register
from .evaluate import Code
from .machine import Cpu
from .maps import MapSchedule
from .schedule import ONE_CHUNK, Halo, Operands, Schedule, Scheduled

_MOST_STAGES = 16


@dataclass(eq=False, repr=False)
class Chain(Scheduled):
    """Its inputs are those of each stage in turn, but for the one that is the previous stage's output."""

    stages: tuple[FusedKernel, ...]

    def flops(self) -> Index:
        return ix.total(stage.anchor.flops() for stage in self.stages if stage.anchor)

    def work(self) -> Index:
        """Every chunk computes its halo anew."""
        return ix.minimum(super().work(), ONE_CHUNK)

    def schedule(self, kernel: FusedKernel, machine: Cpu) -> Schedule:
        return ChainSchedule(kernel, machine)


def group(steps: Sequence[FusedKernel | Effect], machine: Cpu) -> list[FusedKernel | Effect]:
    """Join kernels linked by an image too large for the cache. A chain runs where its last stage did."""
    readers = Counter(graph.storage(node) for step in steps for node in step.inputs)
    writers = Counter(step.output for step in steps if isinstance(step, FusedKernel))
    open_ends: dict[Node, list[FusedKernel]] = {}
    chains: dict[FusedKernel | Effect, list[FusedKernel]] = {}
    for step in steps:
        chains[step] = []
        if isinstance(step, Effect) or not _has_rows(step):
            continue
        earlier = (open_ends[node] for node in step.inputs if node in open_ends)
        stages = next((stages for stages in earlier if _joins(stages, step, machine)), [])
        if stages:
            del chains[stages[-1]]
        chains[step] = [*stages, step]
        is_plain = step.domain == step.output.shape and step.address == _flat(step.domain)
        # An `UpdateSlice` has no readers here: they count for its storage.
        if is_plain and readers[step.output] == writers[step.output] == 1:
            open_ends[step.output] = chains[step]
    return [_kernel(stages) if len(stages) > 1 else step for step, stages in chains.items()]


def _flat(shape: ix.Shape) -> Index:
    return nests.flatten(nests.positions(shape), shape)


def _has_rows(kernel: FusedKernel) -> bool:
    if len(kernel.domain) != 4 or 0 in kernel.domain or ix.estimate(kernel.domain[1]) < 16:
        return False
    if isinstance(kernel.anchor, Scheduled):
        return kernel.anchor.halo() is not None
    row = nests.positions(kernel.domain)[1]
    return all(row in x.axes for x in ix.walk(kernel.body) if x.op == "reduce")


def _joins(stages: list[FusedKernel], kernel: FusedKernel, machine: Cpu) -> bool:
    image, chain = stages[-1].output, [*stages, kernel]
    if len(chain) > _MOST_STAGES or _halo(kernel, image) is None:
        return False
    weights = sum(_bytes(node, 0) for stage in chain for node in stage.inputs if isinstance(node, Constant))
    is_large = _bytes(image, 1) > machine.level2_bytes // 2
    return (
        is_large
        and _window_bytes(chain) <= machine.level2_bytes * 5 // 8
        and weights <= machine.level2_bytes // 4
        and all(ix.estimate(k.domain[2]) >= 24 for k in chain)
    )


def _window_bytes(chain: list[FusedKernel]) -> int:
    """The least that must stay cached: the rows of each image that one row of the next stage reads."""
    links = ((before.output, _halo(stage, before.output)) for before, stage in pairwise(chain))
    return sum((halo.high - halo.low + 1) * _bytes(image, 2) for image, halo in links if halo)


def _bytes(node: Node, skipped: int) -> int:
    return ix.estimate(ix.product(node.shape[skipped:]), 256) * dtypes.item_size(node.dtype)


def _slot(kernel: FusedKernel, image: Node) -> int:
    return kernel.inputs.index(image)


def _halo(kernel: FusedKernel, image: Node) -> Halo | None:
    """Which rows of an input each row of the kernel reads, if they are near it and in the same image."""
    if isinstance(anchor := kernel.anchor, Scheduled):
        is_image = _slot(kernel, image) == 0 and anchor.inputs[0].shape == image.shape
        return anchor.halo() if is_image else None
    n, y, *_ = nests.positions(kernel.domain)
    halos = []
    for place in (load.args for load in kernel.reads if load.data is image):
        step = ix.stride(place[1], y) if isinstance(y, ix.Expr) else None
        if place[0] != n or not isinstance(step, int) or step < 1:
            return None
        low, high = ix.bounds(place[1] - y * step)
        if not isinstance(low, int) or not isinstance(high, int) or high - low > 16:
            return None
        halos.append(Halo(step, low, high))
    if len({halo.step for halo in halos}) != 1:
        return None
    return Halo(halos[0].step, min(r.low for r in halos), max(r.high for r in halos))


def _kernel(stages: list[FusedKernel]) -> FusedKernel:
    inner = {stage.output for stage in stages[:-1]}
    inputs = tuple(node for stage in stages for node in stage.inputs if node not in inner)
    last, names = stages[-1], tuple(dict.fromkeys(name for stage in stages for name in stage.names))
    return replace(
        last, anchor=Chain(last.domain, last.output.dtype, inputs, tuple(stages)), inputs=inputs, names=names
    )


@dataclass(frozen=True)
class _Window:
    """Rows [top, done) of an image are at the start of `memory`."""

    image: Node
    memory: Memory
    top: Register
    done: Register

    @property
    def row(self) -> Index:
        return ix.product(self.image.shape[2:])


class ChainSchedule(Schedule):
    """A task is one row of the last stage."""

    def __init__(self, kernel: FusedKernel, machine: Cpu) -> None:
        super().__init__(kernel, machine)
        assert isinstance(kernel.anchor, Chain)
        self.stages = stages = kernel.anchor.stages
        self.images = [stage.output for stage in stages[:-1]]
        self.halos = [
            halo for k, image in zip(stages[1:], self.images, strict=True) if (halo := _halo(k, image))
        ]
        self.parts = [
            k.anchor.by_rows(k, machine)
            if isinstance(k.anchor, Scheduled)
            else MapSchedule(k, machine, kept=2)
            for k in stages
        ]
        self.tasks = kernel.domain[0] * kernel.domain[1]
        self.cycles = ix.total(part.cycles for part in self.parts)

    def write(self, code: Code, operands: Operands, first: Index, last: Index) -> None:
        batch, height = self.kernel.domain[:2]
        least, growth = self._footprint(1), self._footprint(2) - self._footprint(1)
        spare = ix.maximum(self.machine.level2_bytes * 3 // 8 - least, 0)
        band = code.settle(ix.minimum(spare // code.settle(ix.maximum(growth, 1)) + 1, 32), 33)
        windows = [
            _Window(
                image,
                code.scratch(rows * ix.product(image.shape[2:]), image.dtype),
                code.register("int64"),
                code.register("int64"),
            )
            for image, rows in zip(self.images, self._heights(band), strict=True)
        ]
        with code.rows(batch, height, first, last) as (n, start, stop):
            for window in windows:
                window.top.set(code.value(0))
                window.done.set(code.value(0))
            with code.loop(ix.ceil_div(stop - start, band)) as number:
                top = start + number * band
                self._band(
                    code, operands, windows, n, code.settle(top), code.settle(ix.minimum(top + band, stop))
                )

    def _heights(self, band: Index) -> list[Index]:
        heights = [band]
        for halo in reversed(self.halos):
            heights.insert(0, (heights[0] - 1) * halo.step + halo.high - halo.low + 1)
        return heights[:-1]

    def _footprint(self, band: int) -> Index:
        pairs = zip(self.images, self._heights(band), strict=True)
        return ix.total(
            rows * ix.product(image.shape[2:]) * dtypes.item_size(image.dtype) for image, rows in pairs
        )

    def _band(
        self, code: Code, operands: Operands, windows: list[_Window], n: Index, start: Index, stop: Index
    ) -> None:
        # From the last stage back, the rows that are still to be computed.
        wanted, memories = [(start, stop)], [operands.output]
        for window, halo in zip(reversed(windows), reversed(self.halos), strict=True):
            height = window.image.shape[1]
            top = code.settle(ix.maximum(start * halo.step + halo.low, 0))
            stop = code.settle(ix.minimum((stop - 1) * halo.step + halo.high + 1, height))
            start = self._slide(code, window, top, stop)
            wanted.insert(0, (start, stop))
            memories.insert(0, replace(window.memory, offset=-code.settle((n * height + top) * window.row)))

        outer = iter(operands.inputs)
        for k, (stage, part) in enumerate(zip(self.stages, self.parts, strict=True)):
            inputs = [
                memories[k - 1] if k and node is self.images[k - 1] else next(outer) for node in stage.inputs
            ]
            rows = stage.domain[0] * stage.domain[1]
            per_row = ix.exact_quotient(part.tasks, rows)
            assert per_row is not None
            for _ in code.when(scalar.all_of([scalar.lt(*wanted[k]), scalar.lt(0, part.size)])):
                first, last = (
                    code.settle((n * stage.domain[1] + y) * per_row, part.tasks + end)
                    for end, y in enumerate(wanted[k])
                )
                with code.outlined():
                    part.run(code, Operands(inputs, memories[k]), first, last)

    def _slide(self, code: Code, window: _Window, top: Index, stop: Index) -> Index:
        """Make `top` the window's first row, and give the first row after that which it lacks."""
        old_top, done = (
            code.variable(code.hold(r.get(), "int64"), "int64") for r in (window.top, window.done)
        )
        kept, shift = (code.settle(rows * window.row) for rows in (ix.maximum(done - top, 0), top - old_top))
        for _ in code.when(scalar.lt(0, kept)):
            code.move(window.memory, 0, shift, kept)
        window.top.set(code.value(top))
        window.done.set(code.value(ix.maximum(done, stop)))
        return code.settle(ix.maximum(done, top))
