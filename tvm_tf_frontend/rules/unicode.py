"""Strings as characters: case, and Unicode's encodings."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from ..emit import Builder, Tensor, kernel, maths, spans
from ..emit.kernel import Local, kept
from ..emit.rows import Sink, collect
from ..emit.text import Text, between
from ..errors import UnsupportedError
from ..tf import text as characters
from .lib import ragged, utf
from .registry import rule

_ENCODINGS = "reads only UTF-8, UTF-16 and UTF-32 of a named byte order, Latin-1 and ASCII"
_MALFORMED = "a string is not valid in its encoding"
_SIGMA, _FINAL_SIGMA = 0x3A3, 0x3C2


@rule("StringLower", strings=True)
def lower(b: Builder, x: Tensor, *, encoding: str) -> Tensor:
    return _with_case(b, x, encoding, "StringLower", "AZ")


@rule("StringUpper", strings=True)
def upper(b: Builder, x: Tensor, *, encoding: str) -> Tensor:
    return _with_case(b, x, encoding, "StringUpper", "az")


def _with_case(b: Builder, x: Tensor, encoding: str, op: str, letters: str) -> Tensor:
    b.require(encoding in ("", "utf-8"), f"the encoding must be '' or 'utf-8', not {encoding!r}")
    if not encoding:
        packed = spans.pack(b, x)
        heap = b.map(lambda byte: maths.where(between(byte, *letters), byte ^ 0x20, byte), packed.heap)
        return spans.over(heap, packed.spans, is_packed=True)
    changes = characters.case_changes(op)
    numbers = np.full(characters.CODE_POINTS, -1)
    numbers[[*changes]] = np.arange(len(changes))
    number_of, changed = utf.dense_table(b, numbers), b.constant(np.array([*changes.values()], object))
    casing = utf.dense_table(b, characters.casings()) if op == "StringLower" else None

    def write(text: Text, sink: Sink) -> None:
        text = text.part(0, text.skip(0, lambda byte: byte != 0))  # TensorFlow passes it on as a C string.
        is_final = _final_sigma(text, casing) if casing else lambda *_: False

        def visit(code: Any, start: Any, end: Any) -> None:
            code = kept(maths.where(code == utf.INVALID, utf.REPLACEMENT, code))
            is_special, number = is_final(code, end), number_of(code)
            with kernel.when((number < 0) | is_special):
                utf.encode_utf8(sink, maths.where(is_special, _FINAL_SIGMA, code))
            with kernel.otherwise():
                sink.write(changed[number])

        utf.each_character(text, utf.decode_utf8, visit)

    return spans.transform(b, x, write)


def _final_sigma(text: Text, casing: Callable[[Any], Any]) -> Callable[[Any, Any], Any]:
    """Whether a character is a capital sigma that ends a word. Ask it of each in turn, with where it ends."""
    behind = Local(characters.UNCASED)

    def is_final(code: Any, end: Any) -> Any:
        may_be = kept((code == _SIGMA) & (behind.value == characters.CASED))
        at, ahead = Local(end), Local(characters.CASE_IGNORABLE)
        with kernel.repeat_while(lambda: may_be & (ahead.value == characters.CASE_IGNORABLE)):
            following, width = utf.decode_utf8(text, at.value)
            ahead.value, at.value = casing(maths.maximum(following, 0)), at.value + width
        own = casing(code)
        behind.value = maths.where(own == characters.CASE_IGNORABLE, behind.value, own)
        return may_be & (ahead.value == characters.UNCASED)

    return is_final


def _decoder(encoding: str) -> utf.Decoder:
    if decoder := utf.DECODERS.get(re.sub(r"[^a-z0-9]", "", encoding.lower())):
        return decoder
    raise UnsupportedError(f"the encoding {encoding!r} cannot be compiled")


def _unless_ignored(
    errors: str, is_bad: Any, code: Any, replacement: int, add: Callable[[Any], None]
) -> None:
    with kernel.when(~is_bad | (errors != "ignore")):
        add(kept(maths.where(is_bad, replacement, code)))


def _require_character(b: Builder, replacement: int) -> None:
    b.require(0 <= replacement <= utf.LAST, "replacement_char is not a code point")


@rule("UnicodeDecodeWithOffsets", strings=True, limits=_ENCODINGS)
def decode_with_offsets(
    b: Builder,
    x: Tensor,
    *,
    input_encoding: str,
    errors: str,
    replacement_char: int,
    replace_control_characters: bool,
    Tsplits: str,
) -> list[Tensor]:
    _require_character(b, replacement_char)
    flat, decoder = b.reshape(x, [x.size]), _decoder(input_encoding)

    def row(i: Any, sink: Sink) -> None:
        def visit(code: Any, start: Any, end: Any) -> None:
            sink.faults.require((code != utf.INVALID) | (errors != "strict"), _MALFORMED)
            is_bad = code < (0x20 if replace_control_characters else 0)
            _unless_ignored(errors, is_bad, code, replacement_char, lambda code: sink.add(code, start))

        utf.each_character(flat[i], decoder, visit)

    rows = collect(b, x.size, ["int32", "int64"], row)
    return [b.cast(rows.splits, Tsplits), *rows.columns]


@rule("UnicodeDecode", strings=True, limits=_ENCODINGS)
def decode(b: Builder, x: Tensor, **attributes: Any) -> list[Tensor]:
    return decode_with_offsets(b, x, **attributes)[:2]


@rule("UnicodeTranscode", strings=True, limits=_ENCODINGS)
def transcode(b: Builder, x: Tensor, *, output_encoding: str, **attributes: Any) -> Tensor:
    errors, replacement = attributes["errors"], attributes["replacement_char"]
    splits, codes = decode(b, x, **attributes, Tsplits="int64")
    if errors == "strict" and attributes["replace_control_characters"]:
        _, plain = decode(b, x, **attributes | {"replace_control_characters": False}, Tsplits="int64")
        b.require_all(b.map(lambda code: code >= 0x20, plain, dtype="bool"), _MALFORMED)
    options = {"errors": "replace", "output_encoding": output_encoding}
    return b.reshape(encode(b, codes, splits, **options, replacement_char=replacement), x.shape)


@rule("UnicodeEncode")
def encode(
    b: Builder, codes: Tensor, splits: Tensor, *, errors: str, output_encoding: str, replacement_char: int
) -> Tensor:
    _require_character(b, replacement_char)
    b.require_rank(codes, 1, what="the code points")
    edges, encoder = ragged.checked_splits(b, splits, codes.size), utf.ENCODERS[output_encoding]

    def write(i: Any, sink: Sink) -> None:
        with kernel.loop(edges[i + 1] - edges[i]) as k:
            code = kept(codes[edges[i] + k].astype("int64"))
            is_bad = ~utf.is_scalar_value(code)
            sink.faults.require(
                ~is_bad | (errors != "strict"), "a code point is out of range, or a surrogate"
            )
            _unless_ignored(errors, is_bad, code, replacement_char, lambda code: encoder(sink, code))

    return spans.build(b, [edges.size - 1], write)
