"""Between numbers and their text."""

from typing import Any

from ..emit import Builder, Tensor, faults, kernel, maths, spans
from ..emit.rows import Sink
from ..emit.text import Text
from ..errors import UnsupportedError
from ..symbolic import dtypes
from .lib import printing, scanning
from .registry import rule


@rule(
    "AsString",
    strings=True,
    limits="not of variants; fill '0' pads an extreme exponent form too, which TensorFlow forgets to do",
)
def as_string(
    b: Builder,
    x: Tensor,
    *,
    precision: int = -1,
    scientific: bool = False,
    shortest: bool = False,
    width: int = -1,
    fill: str = "",
) -> Tensor:
    if x.dtype == "variant":
        raise UnsupportedError("a variant cannot be printed")
    is_whole = x.dtype in dtypes.INTEGERS or x.dtype == "bool"
    b.require(
        not is_whole or (precision < 0 and not scientific and not shortest), f"{x.dtype} has no precision"
    )
    b.require(not (scientific and shortest), "it cannot be both scientific and shortest")
    b.require(fill in ("", *" +-0#"), f"fill {fill!r} is not supported")
    if x.dtype == "string" and width <= 0:
        return x
    style = printing.Style(fill, width, precision, "g" if shortest else "e" if scientific else "f")
    return spans.transform(b, x, lambda value, sink: _write(sink, value, style))


def _write(sink: Sink, value: Any, style: printing.Style) -> None:
    if isinstance(value, Text):
        printing.write_text(sink, value, style)
    elif isinstance(value, maths.Complex):
        with kernel.loop(2) as part:
            sink.add(maths.pick(part, b"(,"))
            printing.write_float(sink, maths.pick(part, [value.real, value.imag]), style)
        sink.write(b")")
    elif value.dtype == "bool":
        with kernel.when(value):
            sink.write(b"true")
        with kernel.otherwise():
            sink.write(b"false")
    else:
        (printing.write_float if value.is_float else printing.write_integer)(sink, value, style)


@rule(
    "StringToNumber",
    strings=True,
    limits="an exact tie written with over 768 digits goes to even, where TensorFlow may round down",
)
def to_number(b: Builder, x: Tensor, *, out_type: str) -> Tensor:
    flat, powers = b.reshape(x, [x.size]), scanning.powers_of_ten(b)

    def number(i: Any, checks: faults.Faults) -> Any:
        if out_type in dtypes.INTEGERS:
            value, is_valid = scanning.scan_integer(flat[i], out_type)
        else:
            value, is_valid = scanning.scan_float(flat[i], out_type, powers)
        checks.require(is_valid, f"a string is not a number of type {out_type}")
        return value

    return b.reshape(faults.checked(b, x.size, out_type, number), x.shape)
