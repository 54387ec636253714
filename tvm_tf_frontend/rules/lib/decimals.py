"""The exact decimal digits of a binary float, inside a kernel. Printing and parsing both round by them."""

from dataclasses import dataclass
from typing import Any

from ...emit import kernel, maths
from ...emit.kernel import Local, LocalArray, kept

# 5 to this power, times a digit and plus a carry, fits an int64.
_LARGEST_POWER = 24


@dataclass(frozen=True)
class Format:
    dtype: str
    bits: int
    fraction_bits: int
    # That of the smallest subnormal number.
    least_exponent: int
    # Of any number, or of the midpoint of two.
    most_digits: int

    @property
    def infinity(self) -> int:
        return (1 << self.bits - 1) - (1 << self.fraction_bits)

    def to_bits(self, value: Any) -> Any:
        return maths.reinterpret(value.astype(self.dtype), f"int{self.bits}").astype("int64")

    def from_bits(self, bits: Any) -> Any:
        return maths.reinterpret(bits.astype(f"int{self.bits}"), self.dtype)

    def parts(self, bits: Any) -> tuple[Any, Any]:
        """The mantissa and the exponent, both integers, of a number that is not negative."""
        above = kept(maths.maximum((bits >> self.fraction_bits) - 1, 0))
        return bits - (above << self.fraction_bits), above + self.least_exponent


FORMATS = {"float32": Format("float32", 32, 23, -149, 120), "float64": Format("float64", 64, 52, -1074, 776)}


class Decimal:
    """`mantissa * 2**exponent`, as `count` digits of which the first `point` lie before the decimal point."""

    def __init__(self, mantissa: Any, exponent: Any, like: Format) -> None:
        self._digits = LocalArray(like.most_digits, "int8")  # the last comes first
        self._count, self._point = Local(0), Local(0)
        exponent = kept(maths.where(mantissa == 0, 0, exponent))
        self._push(mantissa)
        # To halve is to multiply by 5 and move the point.
        remaining, base = Local(maths.absolute(exponent)), kept(maths.where(exponent < 0, 5, 2))
        with kernel.repeat_while(lambda: remaining.value > 0):
            power = maths.minimum(remaining.value, _LARGEST_POWER)
            self._multiply(kernel.fold([power], 1, lambda product, _: product * base))
            remaining.value -= power
        self._point.value = maths.where(self.count == 0, 1, self.count + maths.minimum(exponent, 0))

    @property
    def count(self) -> Any:
        return self._count.value

    @property
    def point(self) -> Any:
        return self._point.value

    def __getitem__(self, position: Any) -> Any:
        """0 before the first and after the last."""
        digit, at = Local(0), kept(self.count - 1 - position)
        with kernel.when((at >= 0) & (at < self.count)):
            digit.value = self._digits[at]
        return digit.value

    def round(self, leading: Any) -> None:
        """To so many leading digits, and ties to even."""
        leading = kept(maths.scalar(leading))
        dropped = kept(maths.clamp(self.count - leading, 0, self.count))
        rest = kernel.sum_over([dropped - 1], "int64", lambda k: self._digits[k].astype("int64"))
        breaks_tie = (rest > 0) | ((self[leading - 1] & 1) > 0)
        carry = Local(self[leading] + breaks_tie.astype("int64") > 5, "int64")
        with kernel.loop(self.count) as k:
            total = kept(maths.where(k < dropped, 0, self._digits[k].astype("int64") + carry.value))
            carry.value = maths.where(k < dropped, carry.value, total // 10)
            self._digits[k] = total % 10
        self._point.value += carry.value
        self._push(carry.value)

    def _multiply(self, factor: Any) -> None:
        carry = Local(0)
        with kernel.loop(self.count) as k:
            total = kept(self._digits[k].astype("int64") * factor + carry.value)
            self._digits[k], carry.value = total % 10, total // 10
        self._push(carry.value)

    def _push(self, number: Any) -> None:
        """Put its digits in front."""
        left = Local(number)
        with kernel.repeat_while(lambda: left.value > 0):
            self._digits[self.count] = left.value % 10
            self._count.value += 1
            left.value //= 10
