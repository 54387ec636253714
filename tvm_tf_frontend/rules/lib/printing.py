"""Numbers as C's printf writes them, inside a kernel."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ...emit import kernel, maths
from ...emit.kernel import Local, LocalArray, kept
from ...emit.rows import Sink
from ...emit.text import Text
from .decimals import FORMATS, Decimal

_ZERO, _NO_SIGN = ord("0"), 0


@dataclass(frozen=True)
class Style:
    # One of printf's flags, or none.
    flag: str = ""
    width: int = 0
    # Negative for the default.
    precision: int = -1
    conversion: str = "f"


def write_text(sink: Sink, text: Text, style: Style) -> None:
    cut = text if style.precision < 0 else text.part(0, maths.minimum(text.length, style.precision))
    _padded(sink, style, maths.scalar(_NO_SIGN), lambda sink: sink.write(cut), takes_zeros=False)


def write_integer(sink: Sink, value: Any, style: Style) -> None:
    is_signed = not value.dtype.startswith("u")
    is_negative = value < 0 if is_signed else False
    bits = kept(value.astype("int64").astype("uint64") if is_signed else value.astype("uint64"))
    magnitude = maths.where(is_negative, ~bits + 1, bits)
    sign = _sign(is_negative, style.flag if is_signed else "")
    _padded(sink, style, sign, lambda sink: _write_digits(sink, magnitude), takes_zeros=True)


def write_float(sink: Sink, value: Any, style: Style) -> None:
    like = FORMATS[value.dtype]
    signed = kept(like.to_bits(value))
    bits = kept(signed & (1 << like.bits - 1) - 1)
    sign = _sign(signed < 0, style.flag)
    with kernel.when(bits >= like.infinity):
        letters = [maths.where(bits == like.infinity, *pair) for pair in zip(b"inf", b"nan", strict=True)]
        _padded(sink, style, sign, lambda sink: sink.add_many(3, lambda k: maths.pick(k, letters)), False)
    with kernel.otherwise():
        is_flushed = bits < 1 << like.fraction_bits  # TensorFlow prints a subnormal number as zero.
        number = Decimal(*like.parts(maths.where(is_flushed, 0, bits)), like)
        _padded(sink, style, sign, _rounded(number, style), takes_zeros=True)


def _rounded(number: Decimal, style: Style) -> Callable[[Sink], None]:
    """Round the number as the style says, and give what writes it."""
    precision = 6 if style.precision < 0 else style.precision
    significant = max(precision, 1) if style.conversion == "g" else precision + 1
    number.round(number.point + precision if style.conversion == "f" else significant)
    exponent = number.point - 1
    is_scientific: Any = style.conversion == "e"
    if style.conversion == "g":
        is_scientific = kept((exponent < -4) | (exponent >= significant))
    point = kept(maths.where(is_scientific, 1, number.point))
    decimals = Local(significant - point if style.conversion == "g" else precision)
    if style.conversion == "g" and style.flag != "#":
        with kernel.repeat_while(lambda: (decimals.value > 0) & (number[point + decimals.value - 1] == 0)):
            decimals.value -= 1

    def write(sink: Sink) -> None:
        whole = kept(maths.maximum(point, 1))
        sink.add_many(whole, lambda k: _ZERO + number[point - whole + k])
        with kernel.when((decimals.value > 0) | (style.flag == "#")):
            sink.write(b".")
        sink.add_many(decimals.value, lambda k: _ZERO + number[point + k])
        with kernel.when(is_scientific):
            sink.write(b"e")
            sink.add(_sign(exponent < 0, "+"))
            _write_digits(sink, maths.absolute(exponent), least=2)

    return write


def _write_digits(sink: Sink, magnitude: Any, least: int = 1) -> None:
    digits, count, left = LocalArray(20, "int8"), Local(0), Local(magnitude)
    with kernel.repeat_while(lambda: (left.value > 0) | (count.value < least)):
        digits[count.value] = left.value % 10
        count.value += 1
        left.value //= 10
    sink.add_many(count.value, lambda k: _ZERO + digits[count.value - 1 - k])


def _sign(is_negative: Any, flag: str) -> Any:
    return kept(maths.where(is_negative, ord("-"), ord(flag) if flag in ("+", " ") else _NO_SIGN))


def _padded(sink: Sink, style: Style, sign: Any, write: Callable[[Sink], None], takes_zeros: bool) -> None:
    padding: Any = 0
    if style.width > 0:
        write(counter := Sink(sink.faults))
        padding = kept(style.width - counter.length - (sign != _NO_SIGN).astype("int64"))
    place = "after" if style.flag == "-" else "within" if style.flag == "0" and takes_zeros else "before"

    def pad(here: str, byte: str) -> None:
        if here == place and style.width > 0:
            sink.add_many(padding, lambda _: ord(byte))

    pad("before", " ")
    with kernel.when(sign != _NO_SIGN):
        sink.add(sign)
    pad("within", "0")
    write(sink)
    pad("after", " ")
