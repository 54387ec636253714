"""The instructions that multiply narrow integers and add the products to int32 lanes. None saturates."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx

from ...symbolic import dtypes
from . import tir
from .tir import Value


@dataclass(frozen=True)
class Dot:
    """Each lane takes as many neighbouring terms of both operands as fill it."""

    name: str
    # LLVM's name for what the CPU must have.
    feature: str
    vector_bytes: int | None
    # The dtypes that it takes. Weights are stored as int8, and widened in registers.
    left: str
    right: str
    intrinsic: str | None
    # Whether the instruction also adds to the sum. Otherwise its result needs a register on the way.
    accumulates: bool = False
    # For weights with headroom: multiplies bytes, and sums pairs in int16. `intrinsic` widens those sums.
    short: str | None = None

    @property
    def parts(self) -> int:
        """How many vectors of each operand it takes at once."""
        return 2 if self.short else 1

    @property
    def terms(self) -> int:
        return 4 * self.parts // dtypes.item_size(self.left)

    def multiply_add(self, left: Sequence[Value], right: Sequence[Value], total: Value, lanes: int) -> Value:
        kind, (a, *_), (b, *_) = tir.vector_type("int32", lanes), left, right
        if self.short:
            shorts = tir.vector_type("int16", 2 * lanes)
            a = tirx.Add(
                *(tir.intrinsic(self.short, shorts, *pair) for pair in zip(left, right, strict=True))
            )
            b = tir.constant(1, "int16", 2 * lanes)
        if self.intrinsic and self.accumulates:
            return tir.intrinsic(self.intrinsic, kind, total, a, b)
        if self.intrinsic:
            return tir.arithmetic("add", total, tir.intrinsic(self.intrinsic, kind, a, b), "int32", lanes)
        wide = tir.vector_type("int32", 2 * lanes)
        products = tirx.Mul(tirx.Cast(wide, a), tirx.Cast(wide, b))
        pairs = tirx.Add(*(tir.shuffle([products], range(odd, 2 * lanes, 2)) for odd in (0, 1)))
        return tir.arithmetic("add", total, pairs, "int32", lanes)


PORTABLE = Dot("portable", "", None, "int16", "int16", None)
_AVX512, _AVX2 = "llvm.x86.avx512.", "llvm.x86.avx2."
# The fastest come first.
DOTS = (
    Dot("AVX-512 VNNI", "avx512vnni", 64, "uint8", "int8", _AVX512 + "vpdpbusd.512", accumulates=True),
    Dot(
        "AVX-512 bytes",
        "avx512bw",
        64,
        "uint8",
        "int8",
        _AVX512 + "pmaddw.d.512",
        short=_AVX512 + "pmaddubs.w.512",
    ),
    Dot("AVX-512", "avx512bw", 64, "int16", "int16", _AVX512 + "pmaddw.d.512"),
    Dot("AVX-VNNI", "avxvnni", 32, "uint8", "int8", _AVX512 + "vpdpbusd.256", accumulates=True),
    Dot("AVX2 bytes", "avx2", 32, "uint8", "int8", _AVX2 + "pmadd.wd", short=_AVX2 + "pmadd.ub.sw"),
    Dot("AVX2", "avx2", 32, "int16", "int16", _AVX2 + "pmadd.wd"),
    Dot("ARM dot product", "dotprod", 16, "int8", "int8", "llvm.aarch64.neon.sdot", accumulates=True),
)


def usable(features: set[str], vector_bytes: int) -> tuple[Dot, ...]:
    return *(dot for dot in DOTS if dot.vector_bytes == vector_bytes and dot.feature in features), PORTABLE
