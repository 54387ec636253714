"""One string inside a kernel."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..runtime.strings import LENGTH_MASK, SPAN_BITS
from . import kernel, maths
from .kernel import Local, kept
from .values import Tensor

# What a string holds before its first byte and after its last.
END = -1
# The bytes whose tests `find_all` gathers in one mask.
_BLOCK = 32


def span(start: Any, length: Any) -> Any:
    return maths.scalar(start, "int64") << SPAN_BITS | length


@dataclass(frozen=True, eq=False)
class Text:
    """Its bytes are read as int64."""

    heap: Tensor
    start: Any
    length: Any

    @classmethod
    def of(cls, heap: Tensor, span: Any) -> "Text":
        return cls(heap, span >> SPAN_BITS, span & LENGTH_MASK)

    @property
    def span(self) -> Any:
        return span(self.start, self.length)

    def __getitem__(self, at: Any) -> Any:
        """A byte, or END. No position is out of range."""
        at, byte = kept(maths.scalar(at, "int64")), Local(END)
        with kernel.when(kept((at >= 0) & (at < self.length))):
            byte.value = self.byte(at)
        return byte.value

    __iter__ = None

    def byte(self, at: Any) -> Any:
        """A byte that is sure to be there."""
        return self.heap[self.start + at].astype("int64")

    def word(self, at: Any, size: int = 8) -> Any:
        """`size` bytes that are sure to be there, as a little-endian uint64."""
        first, value = kept(self.start + at), maths.scalar(0, "uint64")
        for k in range(size):
            value = value | self.heap[first + k].astype("uint64") << 8 * k
        return kept(value)

    def partial_word(self, at: Any) -> Any:
        """As `word`, with zeros for what lies past the end. `at` does not."""
        count, value = kept(maths.minimum(self.length - at, 8)), Local(0, "uint64")
        # A loop over the bytes is a branch that the CPU cannot predict.
        with kernel.when(kept(self.start + at + 8 <= self.heap.size)):
            half = maths.scalar(4 * count, "uint64")
            value.value = self.word(at) & ~(~maths.scalar(0, "uint64") << half << half)
        with kernel.otherwise(), kernel.loop(count) as k:
            value.value |= self.byte(at + k).astype("uint64") << (8 * k).astype("uint64")
        return value.value

    def part(self, start: Any, end: Any) -> "Text":
        """The caller has checked the range."""
        return Text(self.heap, kept(self.start + start), kept(maths.scalar(end, "int64") - start))

    def skip(self, at: Any, passes: Callable[[Any], Any], step: int = 1) -> Any:
        """The first position from `at` whose byte is END or does not pass."""
        position = Local(at, "int64")
        with kernel.repeat_while(lambda: ((byte := self[position.value]) != END) & passes(byte)):
            position.value += step
        return position.value

    def find_all(self, passes: Callable[[Any], Any], visit: Callable[[Any], None]) -> None:
        """`visit(at)` for each byte that passes, in order.

        A block's tests are first gathered as bits, by a loop that vectorises and has no branch to mispredict.
        """
        with kernel.loop((self.length + _BLOCK - 1) // _BLOCK) as block:
            first, mask = kept(block * _BLOCK), Local(0, "uint32")
            with kernel.loop(maths.minimum(self.length - first, _BLOCK)) as k:
                mask.value |= passes(self.byte(first + k)).astype("uint32") << k.astype("uint32")
            left = Local(mask.value, "int64")
            with kernel.repeat_while(lambda: left.value > 0):
                visit(kept(first + _trailing_zeros(left.value)))
                left.value &= left.value - 1

    def stripped(self) -> "Text":
        start = self.skip(0, is_space)
        return self.part(start, maths.maximum(self.skip(self.length - 1, is_space, -1) + 1, start))

    def has(self, at: Any, other: "Text") -> Any:
        """Whether `other` is there from this position on."""
        limit = kept(maths.where(at + other.length <= self.length, other.length, -1))
        return self._common(at, other, limit) == other.length

    def __eq__(self, other: Any) -> Any:
        at, is_same = Local(0), Local(self.length == other.length, "int32")
        with kernel.repeat_while(lambda: (is_same.value > 0) & (at.value < self.length)):
            is_same.value = self.partial_word(at.value) == other.partial_word(at.value)
            at.value += 8
        return is_same.value > 0

    def __ne__(self, other: Any) -> Any:
        return ~(self == other)

    def __lt__(self, other: "Text") -> Any:
        common = self._common(0, other, kept(maths.minimum(self.length, other.length)))
        return self[common] < other[common]

    def _common(self, at: Any, other: "Text", limit: Any) -> Any:
        """How many bytes agree, up to `limit`."""
        count, end = Local(0), Local(limit, "int64")
        with kernel.repeat_while(lambda: count.value < end.value):
            with kernel.when(self.byte(at + count.value) == other.byte(count.value)):
                count.value += 1
            with kernel.otherwise():
                end.value = 0
        return count.value


def _trailing_zeros(bits: Any) -> Any:
    return maths.popcount(((bits - 1) & ~bits).astype("uint64")).astype("int64")


def between(byte: Any, first: str | int, last: str | int) -> Any:
    low, high = (ord(x) if isinstance(x, str) else x for x in (first, last))
    return (byte >= low) & (byte <= high)


def is_space(byte: Any) -> Any:
    return (byte == ord(" ")) | between(byte, "\t", "\r")
