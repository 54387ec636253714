"""What the kernels need to know about a CPU."""

from dataclasses import dataclass, replace
from pathlib import Path

from tvm.target import Target, codegen

from ...runtime.machine import AMX
from ...symbolic import dtypes
from .dots import PORTABLE, Dot, usable

_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
# In bytes, by level. A virtual machine may make sizes up, and a larger level 2 cache is shared among cores.
_PLAUSIBLE = {1: range(16 << 10, (64 << 10) + 1), 2: range(256 << 10, (2 << 20) + 1)}


@dataclass(frozen=True)
class Cpu:
    vector_bytes: int
    # Vector registers that a kernel may count on.
    registers: int
    level2_bytes: int
    level1_bytes: int = 32 << 10
    dots: tuple[Dot, ...] = (PORTABLE,)
    # Whether an instruction widens float16.
    has_halves: bool = True
    has_amx: bool = False

    @classmethod
    def of(cls, target: Target, *, is_native: bool = False) -> "Cpu":
        """A process must ask Linux for AMX, which only a native library's runtime does."""
        guess = cls._by_instruction_set(target)
        sizes = _cache_sizes() if target.attrs.get("mcpu") == codegen.llvm_get_system_cpu() else {}
        return replace(
            guess,
            level1_bytes=sizes.get(1, guess.level1_bytes),
            level2_bytes=sizes.get(2, guess.level2_bytes),
            has_amx=guess.has_amx and is_native,
        )

    @classmethod
    def _by_instruction_set(cls, target: Target) -> "Cpu":
        features = set(map(str, codegen.llvm_get_cpu_features(target)))
        if "avx512f" in features:
            return cls(64, 32, 1 << 20, dots=usable(features, 64), has_amx={AMX, "avx512vnni"} <= features)
        triple = str(target.attrs.get("mtriple", codegen.llvm_get_system_triple()))
        if "neon" in features and "aarch64" in triple:
            return cls(16, 32, 1 << 20, dots=usable(features, 16))
        # Without fused multiply-add, each product needs a register on its way.
        width, registers = 32 if "avx" in features else 16, 16 if "fma" in features else 14
        return cls(width, registers, 512 << 10, dots=usable(features, width), has_halves="f16c" in features)

    def dot(self, *, has_headroom: bool = False) -> Dot:
        return next(dot for dot in self.dots if has_headroom or not dot.short)

    def lanes(self, dtype: str) -> int:
        """Narrow types get no more lanes than float32, which they are mostly computed with."""
        return self.vector_bytes // max(4, dtypes.item_size(dtype))


def _cache_sizes() -> dict[int, int]:
    """Of this CPU's data caches, by level, where Linux says."""
    sizes = {}
    for path in _CACHES.glob("index*/size"):
        level, kind = (path.with_name(name).read_text().strip() for name in ("level", "type"))
        size = int(path.read_text().strip().removesuffix("K")) << 10
        if kind != "Instruction" and size in _PLAUSIBLE.get(int(level), ()):
            sizes[int(level)] = size
    return sizes
