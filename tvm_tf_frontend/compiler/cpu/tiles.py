"""The block of a matrix product that is held in registers, and the loop that accumulates it."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ...symbolic import algebra as ix
from ...symbolic import dtypes
from ...symbolic.algebra import Index
from ..ir import scalar
from . import tir, widening
from .code import Memory, Register
from .dots import Dot
from .evaluate import Code
from .machine import Cpu
from .tir import Value

Accumulators = list[list[Register]]

# Up to this many multiply-adds need no loop.
_STRAIGHT = 64
_INT4_TERMS = 8  # in a word
_USUAL_ROWS = 120
# Two units, each with a latency of four cycles.
_SUMS_IN_FLIGHT = 8


@dataclass(frozen=True)
class Microkernel:
    """At most `rows` rows of `vectors` vectors.

    Where there are too few columns to fill the lanes, `kr` neighbouring lanes belong to one column.
    They take consecutive terms of its sum, and are added together at the end.
    """

    rows: int
    vectors: int
    lanes: int
    kr: int = 1
    # For a product of integers.
    dot: Dot | None = None
    is_int4: bool = False
    # Whether several sets of sums take the steps in turn, where one is too few to hide an addition's latency.
    takes_turns: bool = False

    @property
    def terms(self) -> int:
        """How many a lane takes at once."""
        return self.dot.terms if self.dot else _INT4_TERMS if self.is_int4 else 1

    @property
    def loads(self) -> int:
        """Of the right operand, in one step."""
        return self.vectors * (self.dot.parts if self.dot else 1)

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes // self.kr

    @property
    def step(self) -> int:
        """The terms that each column takes in one step of the sum."""
        return self.kr * self.terms

    @property
    def pitch(self) -> int:
        """The elements of the right operand for each term. Int4 weights are two to a byte."""
        return self.columns // 2 if self.is_int4 else self.columns

    @property
    def width(self) -> int:
        """The elements in one load of the right operand."""
        return self.pitch * self.step // self.loads

    def starts(self, first: Index) -> list[Index]:
        """Of one step's vectors."""
        return [first + k * self.width for k in range(self.loads)]


@dataclass(frozen=True)
class Product:
    """What the choice of a tile depends on."""

    dtype: str
    rows: Index
    columns: Index
    # The sum is over `runs` stretches of `run` terms.
    runs: Index
    run: Index
    # The distance between the left operand's rows, or None if it varies.
    row_stride: Index | None
    any_kr: bool = False
    # As in a `Microkernel`.
    dot: Dot | None = None
    is_int4: bool = False
    # The instructions that widen one vector of weights.
    widening: int = 0
    # Whether other products, of other numbers of rows, may have the same weights.
    is_shared: bool = False
    # The widths to choose from.
    vectors: Sequence[int] = range(1, 9)


def choose(product: Product, machine: Cpu) -> Microkernel:
    lanes = machine.lanes(product.dtype)
    krs = [1 << k for k in range(lanes.bit_length())] if product.any_kr else [1]
    dot = product.dot
    # Beside the sums and the weights: the left operand's terms, products on their way, and a vector of ones.
    free = machine.registers - (1 if not dot or dot.accumulates else 5 if dot.short else 2)
    # A word of int4 weights stays in its register beside each of its terms.
    held = dot.parts if dot else 1 + product.is_int4
    options = [
        Microkernel(rows, vectors, lanes, kr, dot, product.is_int4)
        for kr in krs
        for vectors in product.vectors
        if (rows := min(free // vectors - held, _most_rows(product))) > 0
    ]
    if not product.is_shared:
        return min(options, key=lambda tile: cycles(product, tile, machine))
    # The weights' layout then does not depend on the rows, so that they are stored once.
    usual = choose(replace(product, rows=_USUAL_ROWS, row_stride=product.run, is_shared=False), machine)
    tile = next(tile for tile in options if (tile.vectors, tile.kr) == (usual.vectors, usual.kr))
    return replace(tile, takes_turns=True)


def cycles(product: Product, tile: Microkernel, machine: Cpu) -> float:
    """For a core that starts two multiply-adds and two loads a cycle, and gets half a vector from level 2."""
    rows = ix.estimate(product.rows, _USUAL_ROWS)
    count = math.ceil(rows / tile.rows)
    height = rows / count
    at_once = 1 if tile.is_int4 else tile.step
    steps = ix.estimate(product.runs) * math.ceil(ix.estimate(product.run, 128) / at_once)
    streamed = steps * tile.loads * machine.vector_bytes > machine.level1_bytes // 2
    each = 1 if not tile.dot or tile.dot.accumulates else 5 if tile.dot.short else 2
    products = (height * each + product.widening) * tile.vectors
    loads = (height + tile.vectors) * tile.loads / tile.vectors
    step = (
        max(products / 2, loads / 2, 4, (products + loads + 2) / 3.6, 2.5 * tile.loads * streamed)
        + loads / 10
    )
    finish = 24 + products / each * (1 if tile.kr == 1 else 2) + 2 * height * math.log2(tile.kr)
    return count * math.ceil(ix.estimate(product.columns, 192) / tile.columns) * (steps * step + finish)


def _most_rows(product: Product) -> int:
    if not isinstance(product.row_stride, int):
        return 8  # each needs a pointer
    # Rows a multiple of 4 KB apart compete for the eight ways of one set of the level 1 cache.
    sets = 4096 // math.gcd(4096, product.row_stride * dtypes.item_size(product.dtype))
    return min(14, 6 * sets)


def row_tiles(
    code: Code, rows: Index, most: int, first: Index, last: Index
) -> Iterator[tuple[Index, Index, int]]:
    """(number, first row, height) of the tiles in [first, last), of the fewest that cover `rows`.

    A known number of rows is shared out evenly. Otherwise the last tile is done in pieces.
    """
    count = ix.ceil_div(rows, most)
    if isinstance(rows, int):
        short, tall = divmod(rows, count)
        for start, stop, height, shift in ((0, tall, short + 1, 0), (tall, count, short, tall)):
            if start < stop:
                begin, end = (ix.maximum(first, start), ix.minimum(last, stop)) if tall else (first, last)
                with code.between(*((0, 1) if count == 1 else (begin, end)), stop) as number:
                    yield number, number * height + shift, height
        return
    full = code.settle(rows // most, count + 1)
    with code.between(first, ix.minimum(last, full), count) as number:
        yield number, number * most, most
    for _ in code.when(scalar.lt(full, last)):
        rest = code.settle(rows - full * most, most)
        for height in (1 << k for k in reversed(range((most - 1).bit_length()))):
            for _ in code.when(scalar.lt(0, rest // height % 2)):
                yield full, code.settle(rows - rest % (2 * height), rows), height


def accumulators(code: Code, tile: Microkernel, height: int, dtype: str) -> Accumulators:
    zero = tir.constant(0, dtype, tile.lanes)
    return [[code.register(dtype, tile.lanes, zero) for _ in range(tile.vectors)] for _ in range(height)]


def save(code: Code, sums: Accumulators, memory: Memory, start: Index) -> None:
    for k, register in enumerate(itertools.chain(*sums)):
        code.store(memory, start + k * register.count, register.get(), register.count)


def add_saved(code: Code, sums: Accumulators, memory: Memory, start: Index) -> None:
    for k, register in enumerate(itertools.chain(*sums)):
        saved = code.load(memory, start + k * register.count, register.count)
        register.set(tir.arithmetic("add", register.get(), saved, register.dtype, register.count))


@dataclass(frozen=True)
class Stream:
    """Where an operand's terms are: at each of `starts`, and then every `step` elements."""

    memory: Memory
    first: Index
    # Of each start from the first.
    distances: Sequence[Index]
    step: Index
    # For each start, the lanes that exist.
    masks: Sequence[Value] | None = None
    # Whether a last, short step reads some terms again in place of a mask. Their weights are 0 there.
    backs_up: bool = False

    @classmethod
    def of(
        cls, memory: Memory, starts: Sequence[Index], step: Index, masks: Sequence[Value] | None = None
    ) -> "Stream":
        return cls(memory, starts[0], [start - starts[0] for start in starts], step, masks)

    @property
    def starts(self) -> list[Index]:
        return [self.first + distance for distance in self.distances]

    def after(self, terms: Index) -> "Stream":
        return self.at(self.first + terms * self.step)

    def at(self, first: Index) -> "Stream":
        return Stream(self.memory, first, self.distances, self.step, self.masks, self.backs_up)


def pack(code: Code, tile: Microkernel, right: Stream, terms: Index, panel: Memory) -> None:
    right = _settled(code, right)
    with code.loop(terms) as term:
        for place, value in zip(
            tile.starts(term * tile.columns), _load(code, tile, right.after(term)), strict=True
        ):
            code.store(panel, place, value, tile.lanes)


def accumulate(
    code: Code,
    tile: Microkernel,
    sums: Accumulators,
    left: Stream,
    right: Stream,
    terms: Index,
    ahead: Sequence[Stream] = (),
    scales: widening.Scales | None = None,
    fronts: int = 1,
) -> None:
    """Add `terms` products to each sum, and meanwhile fetch `ahead` into the level 2 cache.

    fronts: into how many stretches a known number of terms is cut, to be read side by side.
    """
    streams = [_settled(code, stream) for stream in (left, right, *ahead)]
    steps = terms // tile.step
    unroll = _unrolling(tile, left, steps) if isinstance(steps, int) else 1
    ways, room = [sums], _SUMS_IN_FLIGHT // (len(sums) * tile.vectors)
    if tile.takes_turns and isinstance(steps, int) and (wanted := min(room, steps)) > 1:
        ways += [accumulators(code, tile, len(sums), sums[0][0].dtype) for _ in range(wanted - 1)]
        unroll = wanted
    if not isinstance(steps, int) or steps < fronts * unroll:
        fronts = 1
    unroll = math.ceil(unroll / fronts) * fronts
    stride, iterations = unroll * tile.step, steps // unroll
    advance = stride // fronts
    if iterations != 0:
        offsets = [
            front * iterations * advance + term
            for term in range(0, advance, tile.step)
            for front in range(fronts)
        ]
        with code.strided(iterations, [(x.first, x.step * advance) for x in streams]) as firsts:
            for term, way in zip(offsets, itertools.cycle(ways)):
                rows, columns, *fetched = (
                    x.at(code.opaque(first + term * x.step) if term != 0 else first)
                    for x, first in zip(streams, firsts, strict=True)
                )
                for stream in fetched:
                    for start in stream.starts:
                        code.prefetch(stream.memory, start)
                _step(code, tile, way, rows, columns, tile.step, scales)
    for other in ways[1:]:
        for total, part in zip(itertools.chain(*sums), itertools.chain(*other), strict=True):
            total.set(tir.arithmetic("add", total.get(), part.get(), total.dtype, total.count))
    left, right = streams[:2]
    if isinstance(terms, int):
        for term in range(terms // stride * stride, terms, tile.step):
            _step(code, tile, sums, left.after(term), right.after(term), min(tile.step, terms - term), scales)
    else:
        done = steps * tile.step
        for _ in code.when(scalar.lt(done, terms)):
            _step(code, tile, sums, left.after(done), right.after(done), terms % tile.step, scales)


def results(code: Code, tile: Microkernel, row: list[Register]) -> list[Value]:
    """One row's sums, a column to a lane."""
    vectors, dtype = [register.get() for register in row], row[0].dtype
    for _ in range(tile.kr.bit_length() - 1):
        pairs = [(vectors[k], vectors[min(k + 1, len(vectors) - 1)]) for k in range(0, len(vectors), 2)]
        halves = [[tir.shuffle(pair, range(odd, 2 * tile.lanes, 2)) for odd in (0, 1)] for pair in pairs]
        vectors = [
            code.hold(tir.arithmetic("add", a, b, dtype, tile.lanes), dtype, tile.lanes) for a, b in halves
        ]
    return vectors


def _unrolling(tile: Microkernel, left: Stream, steps: int) -> int:
    """How many steps one iteration takes."""
    products = len(left.distances) * tile.loads * (_INT4_TERMS if tile.is_int4 else 1)
    if 0 < steps * products <= _STRAIGHT:
        return steps
    most = max(1, min(4, 24 // products))
    # LLVM would share the loads of rows that overlap, and there are no registers to keep them in.
    return next((k for k in range(1, most) if k * tile.step * left.step in left.distances[1:]), most)


def _settled(code: Code, stream: Stream) -> Stream:
    first = code.settle(stream.first + stream.memory.offset)
    distances = [*map(code.settle, stream.distances)]
    return replace(stream, memory=replace(stream.memory, offset=0), first=first, distances=distances)


def _load(code: Code, tile: Microkernel, right: Stream) -> list[Value]:
    pairs = zip(right.starts, right.masks or [None] * tile.loads, strict=True)
    return [code.load(right.memory, start, tile.width, mask) for start, mask in pairs]


def _step(
    code: Code,
    tile: Microkernel,
    sums: Accumulators,
    left: Stream,
    right: Stream,
    count: Index,
    scales: widening.Scales | None,
) -> None:
    """`count` terms, which are at most a step's."""
    dtype, lanes = sums[0][0].dtype, tile.lanes
    loaded = [code.hold(value, right.memory.dtype, tile.width) for value in _load(code, tile, right)]
    if tile.dot:
        _integer_step(code, tile, tile.dot, sums, left, loaded, count)
    elif tile.is_int4:
        for term in range(tile.terms):
            for _ in code.when(scalar.lt(term, count)):
                weights = [widening.nibbles(word, term, lanes) for word in loaded]
                _plain_step(
                    code, tile, sums, left.after(term), widening.scaled(code, weights, scales, lanes), 1
                )
    elif right.memory.dtype != dtype:
        weights = [widening.widened(code, value, right.memory.dtype, lanes) for value in loaded]
        _plain_step(code, tile, sums, left, widening.scaled(code, weights, scales, lanes), count)
    else:
        _plain_step(code, tile, sums, left, loaded, count)


def _plain_step(
    code: Code, tile: Microkernel, sums: Accumulators, left: Stream, weights: list[Value], count: Index
) -> None:
    dtype, mask = left.memory.dtype, code.lanes(tile.kr, count).mask
    for start, row in zip(left.starts, sums, strict=True):
        value = _repeated(code, tile, code.load(left.memory, start, tile.kr, mask), dtype)
        for weight, total in zip(weights, row, strict=True):
            total.set(tir.multiply_add(value, weight, total.get(), dtype, tile.lanes))


def _integer_step(
    code: Code,
    tile: Microkernel,
    dot: Dot,
    sums: Accumulators,
    left: Stream,
    loaded: list[Value],
    count: Index,
) -> None:
    if left.backs_up:
        left, count = left.after(count - tile.step), tile.step
    size = tile.step // dot.parts
    mask = code.lanes(tile.step, count).mask

    def terms(start: Index) -> Value:
        words = tir.reinterpret(code.load(left.memory, start, size, mask), tir.vector_type("int32", tile.kr))
        return tir.reinterpret(_repeated(code, tile, words, "int32"), tir.vector_type(dot.left, tile.width))

    weights = [code.hold(tir.cast(value, dot.right, tile.width), dot.right, tile.width) for value in loaded]
    for start, row in zip(left.starts, sums, strict=True):
        values = [terms(start + part * size) for part in range(dot.parts)]
        for k, total in enumerate(row):
            total.set(dot.multiply_add(values, weights[k :: tile.vectors], total.get(), tile.lanes))


def _repeated(code: Code, tile: Microkernel, value: Value, dtype: str) -> Value:
    """From `kr` lanes to all."""
    if tile.kr == 1:
        value = tir.splat(value, tile.lanes)
    elif tile.kr < tile.lanes:
        value = tir.shuffle([code.hold(value, dtype, tile.kr)] * (tile.lanes // tile.kr), range(tile.lanes))
    return code.hold(value, dtype, tile.lanes)
