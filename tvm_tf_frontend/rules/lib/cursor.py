"""Reading untrusted bytes in order, inside a kernel. No read leaves the string: one that would is a fault."""

from contextlib import AbstractContextManager
from typing import Any

from ...emit import kernel, maths
from ...emit.faults import Faults
from ...emit.kernel import Local, kept
from ...emit.text import END, Text

_LONGEST_VARINT = 10


class Cursor:
    def __init__(self, text: Text, faults: Faults, message: str) -> None:
        """`message` is for any fault that has none of its own."""
        self._text, self._faults, self._message = text, faults, message
        self._at = Local(0)

    @property
    def remaining(self) -> Any:
        return self._text.length - self._at.value

    def require(self, condition: Any, message: str = "") -> None:
        self._faults.require(condition, message or self._message)

    def repeat(self, condition: Any = lambda: True) -> AbstractContextManager[None]:
        """A loop that ends with the string, or at a fault. Its body must read something."""
        return kernel.repeat_while(lambda: (self.remaining > 0) & (self._faults.code == 0) & condition())

    def peek(self) -> Any:
        return self._text[self._at.value]

    def up_to(self, count: Any) -> Text:
        """The next `count` bytes, or as many as there are."""
        start = self._at.value
        self._at.value = start + maths.minimum(count, self.remaining)
        return self._text.part(start, self._at.value)

    def take(self, count: Any) -> Text:
        self.require(count <= self.remaining)
        return self.up_to(count)

    def inner(self, count: Any) -> "Cursor":
        return Cursor(self.up_to(count), self._faults, self._message)

    def number(self, size: int) -> Any:
        """An unsigned little-endian integer, of less than 8 bytes."""
        value, text = Local(0), self.take(size)
        with kernel.when(text.length == size):
            value.value = text.word(0, size)
        return value.value

    def varint(self) -> Any:
        """As in a protocol buffer."""
        value, count, byte = Local(0), Local(0), Local(0x80)
        with kernel.repeat_while(lambda: (byte.value >= 0x80) & (count.value < _LONGEST_VARINT)):
            byte.value = self._text[self._at.value + count.value]
            value.value |= (byte.value & 0x7F) << 7 * count.value
            count.value += 1
        self.require((byte.value != END) & (byte.value < 0x80))
        self.up_to(count.value)
        return value.value

    def length(self) -> Any:
        """A varint, of which only 32 bits count."""
        return kept(self.varint() & 0xFFFFFFFF)
