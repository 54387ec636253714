"""Numbers from their text, inside a kernel. Each function gives the number, and whether the text is one."""

import operator
from functools import reduce
from typing import Any

from ...emit import Builder, Tensor, kernel, maths
from ...emit.kernel import Local, kept
from ...emit.text import Text, between
from ...symbolic import dtypes
from .decimals import FORMATS, Decimal, Format

_LOWER_CASE = 0x20
# A scale is applied in two halves, of which neither overflows. Past twice this, any number does.
_LARGEST_POWER = 200
# Up to here powers of ten are exact in float64, as integers are up to 2**53.
_EXACT_POWER = 22
# More than the relative error of a float64 estimate.
_MARGIN = 2.0**-50
_HUGE_EXPONENT = 10**12


def powers_of_ten(b: Builder) -> Tensor:
    return b.constant([float(f"1e{k}") for k in range(-_LARGEST_POWER, _LARGEST_POWER + 1)], "float64")


def scan_integer(text: Text, dtype: str) -> tuple[Any, Any]:
    is_negative, digits = _signed(text.stripped())
    least, greatest = (int(x) for x in dtypes.extremes(dtype))
    limit = kept(maths.where(is_negative, maths.scalar(-least, "uint64"), maths.scalar(greatest, "uint64")))
    total, is_valid = Local(0, "uint64"), Local((digits.length > 0) & ~(is_negative & (least == 0)), "int64")
    kernel.wrap_words()
    with kernel.loop(digits.length) as k:
        digit = kept((digits.byte(k) - ord("0")).astype("uint64"))
        is_valid.value &= (digit <= 9) & (total.value <= (limit - digit) // 10)
        total.value = total.value * 10 + digit
    return maths.where(is_negative, ~total.value + 1, total.value).astype(dtype), is_valid.value > 0


def scan_float(text: Text, dtype: str, powers: Tensor) -> tuple[Any, Any]:
    """Rounded to the nearest, and ties to even. It may be decimal, hexadecimal, `inf` or `nan`."""
    like = FORMATS[dtype]
    is_negative, body = _signed(text.stripped())
    bits, is_valid = Local(0), Local(0)
    with kernel.when(body[0] > ord("9")):
        is_nan = _spells(body, b"nan")
        is_valid.value = (is_nan & _is_payload(body, 3)) | _is_infinity(body)
        bits.value = like.infinity | is_nan.astype("int64") << like.fraction_bits - 1
    with kernel.otherwise():
        numeral = _Numeral(body)
        is_valid.value = numeral.is_valid
        with kernel.when(numeral.is_valid & (numeral.count > 0)):
            with kernel.when(numeral.is_hex):
                bits.value = _round_hex(numeral, like)
            with kernel.otherwise():
                bits.value = _round_decimal(numeral, like, powers)
    return like.from_bits(bits.value | is_negative.astype("int64") << like.bits - 1), is_valid.value > 0


class _Numeral:
    """`count` significant digits, of which `point` lie before the point, and an exponent."""

    def __init__(self, text: Text) -> None:
        self._text = text
        self.is_hex = kept((text[0] == ord("0")) & _spells(text, b"x", 1))
        start = kept(maths.where(self.is_hex, 2, 0))
        self._dot = dot = text.skip(start, self._is_digit)
        has_dot = text[dot] == ord(".")
        end = kept(maths.where(has_dot, text.skip(dot + 1, self._is_digit), dot))
        zeros = text.skip(start, lambda byte: (byte == ord("0")) | (byte == ord(".")))
        self._first = first = kept(maths.minimum(zeros, end))
        self.count = kept(end - first - (has_dot & (first < dot)).astype("int64"))
        self.point = kept(dot - first + (first > dot).astype("int64"))
        self.exponent, ends_well = self._exponent(text.part(end, text.length))
        self.is_valid = kept((end - start > has_dot.astype("int64")) & ends_well)

    def __getitem__(self, position: Any) -> Any:
        at = self._first + position
        byte = self._text[at + ((self._first < self._dot) & (at >= self._dot)).astype("int64")]
        return maths.where(position < self.count, (byte & 0xF) + maths.where(byte > ord("9"), 9, 0), 0)

    def leading(self, most: int, base: int) -> tuple[Any, Any, Any]:
        """The first digits as a number, how many they are, and whether those after them are all 0."""
        count = kept(maths.minimum(self.count, most))
        number = kernel.fold([count], 0, lambda total, k: total * base + self[k])
        return number, count, kernel.sum_over([self.count - count], "int64", lambda k: self[count + k]) == 0

    def _is_digit(self, byte: Any) -> Any:
        return between(byte, "0", "9") | (self.is_hex & between(byte | _LOWER_CASE, "a", "f"))

    def _exponent(self, rest: Text) -> tuple[Any, Any]:
        is_marked = (rest[0] | _LOWER_CASE) == maths.where(self.is_hex, ord("p"), ord("e"))
        is_negative, digits = _signed(rest.part(maths.minimum(rest.length, 1), rest.length))
        count = digits.skip(0, lambda byte: between(byte, "0", "9"))
        size = kernel.fold(
            [count], 0, lambda n, k: maths.minimum(10 * n + (digits.byte(k) & 0xF), _HUGE_EXPONENT)
        )
        is_whole = is_marked & (count > 0) & (count == digits.length)
        return kept(maths.where(is_negative, -size, size)), (rest.length == 0) | is_whole


def _round_decimal(numeral: _Numeral, like: Format, powers: Tensor) -> Any:
    """An estimate in float64 leaves a few candidates at most. Exact digits decide among them."""
    mantissa, count, is_whole = numeral.leading(18, 10)
    point = kept(numeral.point + numeral.exponent)
    scale = kept(maths.clamp(point - count, -2 * _LARGEST_POWER, 2 * _LARGEST_POWER))
    start = mantissa.astype("float64")
    half = kept(start * powers[_LARGEST_POWER + (scale >> 1)])
    other_half = powers[_LARGEST_POWER + scale - (scale >> 1)]
    low, high = (Local(like.to_bits(half * (1 + error) * other_half)) for error in (-_MARGIN, _MARGIN))
    if like.bits == 64:
        with kernel.when(is_whole & (mantissa < 2**53) & (maths.absolute(scale) <= _EXACT_POWER)):
            power = powers[_LARGEST_POWER + maths.absolute(scale)]
            low.value = high.value = like.to_bits(maths.where(scale < 0, start / power, start * power))
    with kernel.repeat_while(lambda: low.value < high.value):
        below, exponent = like.parts(low.value)
        middle = Decimal(2 * below + 1, exponent - 1, like)
        order, k = Local(point - middle.point), Local(0)
        with kernel.repeat_while(
            lambda: (order.value == 0) & (k.value < maths.maximum(numeral.count, middle.count))
        ):
            order.value = numeral[k.value] - middle[k.value]
            k.value += 1
        with kernel.when(2 * order.value + (low.value & 1) > 0):
            low.value += 1
        with kernel.otherwise():
            high.value = low.value
    return low.value


def _round_hex(numeral: _Numeral, like: Format) -> Any:
    first, count, is_whole = numeral.leading(15, 16)
    mantissa, exponent = Local(first), Local(4 * (numeral.point - count) + numeral.exponent)
    with kernel.repeat_while(lambda: mantissa.value < 1 << 60):
        mantissa.value, exponent.value = 2 * mantissa.value, exponent.value - 1
    dropped = kept(maths.maximum(60 - like.fraction_bits, like.least_exponent - exponent.value))
    shift = kept(maths.minimum(dropped, 62))
    bits = mantissa.value | (~is_whole).astype("int64")
    rounded = (bits + (1 << shift - 1) - 1 + (bits >> shift & 1)) >> shift
    most = like.infinity >> like.fraction_bits
    above = maths.minimum(exponent.value + dropped - like.least_exponent, most - 2)
    is_huge = exponent.value + dropped - like.least_exponent > most - 2
    return maths.where(is_huge, like.infinity, rounded + (above << like.fraction_bits))


def _signed(text: Text) -> tuple[Any, Text]:
    first = text[0]
    has_sign = (first == ord("-")) | (first == ord("+"))
    return first == ord("-"), text.part(has_sign.astype("int64"), text.length)


def _spells(text: Text, word: bytes, at: int = 0) -> Any:
    return kept(reduce(operator.and_, ((text[at + k] | _LOWER_CASE) == byte for k, byte in enumerate(word))))


def _is_infinity(text: Text) -> Any:
    return _spells(text, b"inf") & ((text.length == 3) | ((text.length == 8) & _spells(text, b"inity", 3)))


def _is_payload(text: Text, at: int) -> Any:
    """Whether the string ends here, or with a word in brackets."""

    def is_word(byte: Any) -> Any:
        return between(byte, "0", "9") | between(byte | _LOWER_CASE, "a", "z") | (byte == ord("_"))

    end = text.skip(at + 1, is_word)
    return (text.length == at) | ((text[at] == ord("(")) & (text[end] == ord(")")) & (end + 1 == text.length))
