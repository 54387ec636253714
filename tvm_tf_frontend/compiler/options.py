"""The choices that trade accuracy for speed."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    # 3x3 convolutions in as few as a quarter of the multiplications, with a few times the rounding error.
    winograd: bool = True
    # What GPU matrix units may round their operands to. CPU kernels always use the tensors' own type.
    precision: str = "float32"
    # Approximate division and transcendental functions on a GPU.
    fast_math: bool = False
