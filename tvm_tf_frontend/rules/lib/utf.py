"""Unicode's encodings, inside a kernel. A decoder gives a code point or INVALID, and its width."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ...emit import Builder, kernel, maths, sorting
from ...emit.kernel import Local, kept
from ...emit.rows import Sink
from ...emit.text import END, Text, between

INVALID, REPLACEMENT, LAST = -1, 0xFFFD, 0x10FFFF
Decoder = Callable[[Text, Any], tuple[Any, Any]]
Encoder = Callable[[Sink, Any], None]


def is_trail(byte: Any) -> Any:
    return between(byte, 0x80, 0xBF)


def is_scalar_value(code: Any) -> Any:
    return between(code, 0, LAST) & ~between(code, 0xD800, 0xDFFF)


def utf8_width(code: Any) -> Any:
    return maths.where(code < 0x80, 1, maths.where(code < 0x800, 2, maths.where(code < 0x10000, 3, 4)))


def decode_utf8(text: Text, at: Any, *, strict: bool = True) -> tuple[Any, Any]:
    """What is invalid takes as many bytes as could begin a character.

    Unless `strict`, any trailing bytes will do: so surrogates pass, as do long forms and codes past the last.
    """
    lead = text[at]
    code, width = Local(lead), Local(1)
    with kernel.when(lead >= 0x80):
        needed = kept(maths.where(lead < 0xE0, 2, maths.where(lead < 0xF0, 3, 4)) * between(lead, 0xC2, 0xF4))
        low = maths.where(lead == 0xE0, 0xA0, maths.where(lead == 0xF0, 0x90, 0x80))
        high = maths.where(lead == 0xED, 0x9F, maths.where(lead == 0xF4, 0x8F, 0xBF))
        fits = kept(between(text[at + 1], low, high)) if strict else True
        code.value = lead & maths.scalar(0x7F) >> needed
        with kernel.repeat_while(lambda: (width.value < needed) & is_trail(text[at + width.value]) & fits):
            code.value = code.value << 6 | text[at + width.value] & 0x3F
            width.value += 1
        code.value = maths.where(width.value == needed, code.value, INVALID)
    return code.value, width.value


def _unit(text: Text, at: Any, size: int, order: str) -> Any:
    """Negative if the string ends too soon."""
    places = range(size) if order == "little" else range(size - 1, -1, -1)
    value = sum(text[at + k] << 8 * place for k, place in enumerate(places))
    return kept(maths.where(at + size <= text.length, value, END))


def _decode_utf16(order: str, text: Text, at: Any) -> tuple[Any, Any]:
    first, second = _unit(text, at, 2, order), _unit(text, at + 2, 2, order)
    leads, trails = between(first, 0xD800, 0xDBFF), between(second, 0xDC00, 0xDFFF)
    pair = 0x10000 + ((first & 0x3FF) << 10 | second & 0x3FF)
    code = maths.where(leads & trails, pair, maths.where(is_scalar_value(first), first, INVALID))
    return code, maths.where(leads & (trails | (second == END)), 4, 2)


def _decode_utf32(order: str, text: Text, at: Any) -> tuple[Any, Any]:
    code = _unit(text, at, 4, order)
    return maths.where(is_scalar_value(code), code, INVALID), 4


def _decode_byte(last: int, text: Text, at: Any) -> tuple[Any, Any]:
    return maths.where((byte := text[at]) <= last, byte, INVALID), 1


def encode_utf8(sink: Sink, code: Any) -> None:
    code = kept(maths.where(is_scalar_value(code), code, REPLACEMENT))
    trailing = kept(utf8_width(code) - 1)
    marker = maths.where(trailing == 0, 0, maths.scalar(0xF80) >> trailing & 0xF0)
    sink.add(marker | code >> 6 * trailing)
    sink.add_many(trailing, lambda k: 0x80 | code >> 6 * (trailing - 1 - k) & 0x3F)


def _encode_utf16(sink: Sink, code: Any) -> None:
    pair = (0xD7C0 + (code >> 10)) << 16 | 0xDC00 | code & 0x3FF
    _add_big_endian(sink, maths.where(code < 0x10000, code, pair), maths.where(code < 0x10000, 2, 4))


def _add_big_endian(sink: Sink, value: Any, size: Any = 4) -> None:
    sink.add_many(size, lambda k: value >> 8 * (size - 1 - k) & 0xFF)


# By their names in lower case, with only letters and digits, as ICU compares them.
DECODERS: dict[str, Decoder] = {
    "utf8": decode_utf8,
    "utf16be": partial(_decode_utf16, "big"),
    "utf16le": partial(_decode_utf16, "little"),
    "utf32be": partial(_decode_utf32, "big"),
    "utf32le": partial(_decode_utf32, "little"),
    **dict.fromkeys(("latin1", "iso88591"), partial(_decode_byte, 0xFF)),
    **dict.fromkeys(("ascii", "usascii"), partial(_decode_byte, 0x7F)),
}
ENCODERS: dict[str, Encoder] = {
    "UTF-8": encode_utf8,
    "UTF-16-BE": _encode_utf16,
    "UTF-32-BE": _add_big_endian,
}


def each_character(text: Text, decode: Decoder, visit: Callable[[Any, Any, Any], None]) -> None:
    """`visit(code, start, end)`, in order."""
    at = Local(0)
    with kernel.repeat_while(lambda: at.value < text.length):
        start = at.value
        code, width = decode(text, start)
        at.value = maths.minimum(start + width, text.length)
        visit(kept(code), start, at.value)


def character_table(b: Builder, starts: np.ndarray, values: np.ndarray) -> Callable[[Any], Any]:
    """A function of a code point that is `values[k]` from `starts[k]` on. The first start is 0."""
    edges, found = b.constant(starts, "int32"), b.constant(values, "int64")
    ascii_values = b.constant(values[np.searchsorted(starts, np.arange(0x80), "right") - 1], "int64")

    def look_up(code: Any) -> Any:
        value = Local(ascii_values[code & 0x7F])
        with kernel.when(code >= 0x80):
            value.value = found[sorting.partition_point(edges.size, lambda k: edges[k] <= code) - 1]
        return value.value

    return look_up


def dense_table(b: Builder, values: np.ndarray) -> Callable[[Any], Any]:
    """As `character_table`, from the value of every code point."""
    starts = np.flatnonzero(np.append(True, values[1:] != values[:-1]))
    return character_table(b, starts, values[starts])
