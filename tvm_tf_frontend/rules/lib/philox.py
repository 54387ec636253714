"""Random numbers from Philox 4x32-10, laid out as TensorFlow lays them out.

The generator is a keyed function of a counter, so every element of a tensor is computed on its own.
"""

import math
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from ... import dialect
from ...emit import maths
from ...emit.emitter import Emitter
from ...emit.kernel import Local, repeat_while, when
from ...emit.scalar import Scalar, scalar
from ...tir.writer import Writer, block, int64

_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_MANTISSA_BITS = {"bfloat16": 7, "float16": 10, "float32": 23, "float64": 52}
# TensorFlow sets this many numbers aside for each output of a sampler that rejects some.
_RESERVED_PER_OUTPUT = 256


@dataclass(frozen=True)
class RandomStream:
    """Inside a kernel: a key and a 128-bit counter, as three uint64."""

    key: Scalar
    low: Scalar
    high: Scalar

    def words(self, offset: Any) -> list[Scalar]:
        """The four uint32 at `offset` past the counter."""
        low = self.low + scalar(offset, "uint64")
        carry = (self.low & ~low) >> 63  # the offset is below 2**63
        x = [*_halves(low), *_halves(self.high + carry)]
        key = _halves(self.key)
        for _ in range(10):
            (low0, high0), (low1, high1) = (
                _halves(x[2 * n].astype("uint64") * _MULTIPLIERS[n]) for n in (0, 1)
            )
            x = [high1 ^ x[1] ^ key[0], low1, high0 ^ x[3] ^ key[1], low0]
            key = [part + step for part, step in zip(key, _KEY_STEPS, strict=True)]
        return x

    def uniform(self, index: Any, dtype: str) -> Scalar:
        """In [0, 1)."""
        return _pick(self, index, dtype, _unit_floats)

    def normal(self, index: Any, dtype: str) -> Scalar:
        return _pick(self, index, dtype, _normals)

    def bits(self, index: Any, width: int) -> Scalar:
        if width == 32:
            return maths.pick(index % 4, self.words(index // 4))
        words = self.words(index // 2)
        return maths.pick(index % 2, [_join(*words[:2]), _join(*words[2:])])

    def truncated_normal(self, index: Any, dtype: str) -> Scalar:
        """Within two deviations: the draws of a group of outputs, less those outside."""
        group = _per_block(dtype)
        offset = Local(index // group * (group * _RESERVED_PER_OUTPUT // 4))
        wanted, result = Local(index % group), Local(0, dtype)
        with repeat_while(lambda: wanted.value >= 0):
            for draw in _normals(self.words(offset.value), dtype):
                with when((maths.absolute(draw) < 2) & (wanted.value >= 0)):
                    result.value, wanted.value = draw, wanted.value - 1
            offset.value += 1
        return result.value


def from_seed(first: Scalar, second: Scalar) -> RandomStream:
    """How TensorFlow's stateless ops scramble their two seeds."""
    mixer = RandomStream(
        scalar(0x02461E293EC8F720, "uint64"), first.astype("uint64"), second.astype("uint64")
    )
    words = mixer.words(0)
    return RandomStream(_join(*words[:2]), scalar(0, "uint64"), _join(*words[2:]))


def skip(low: Scalar, high: Scalar, outputs: Scalar) -> tuple[Scalar, Scalar]:
    """A counter's halves, moved past what a generator sets aside for so many outputs."""
    moved = low + outputs * _RESERVED_PER_OUTPUT
    # TensorFlow adds word by word, and carries only if the second word has become smaller.
    return moved, high + (_halves(moved)[1] < _halves(low)[1]).astype("uint64")


def fresh_key(b: Emitter) -> Any:
    """A dim that is new on each execution, from the operating system, so that a model needs no state."""
    writer = Writer()
    bits = writer.allocate(1, "int64")
    writer.add(tirx.Evaluate(tirx.call_extern("int32", "getentropy", tirx.address_of(bits[0]), int64(8))))
    writer.add(tirx.Return(tirx.bitwise_and(bits[0], int64(2**62 - 1))))
    function = tirx.PrimFunc([], block("root", writer.end()), ret_type=int64(0).ty)
    attributes = {"tirx.is_host_func": True, "tirx.is_scheduled": True, "s_tir": True}
    key = b.bind(b.add_function(function.with_attr(attributes), "entropy")())
    return b.symbols_from(b.call_packed(dialect.MAKE_SHAPE, key), 1, is_size=False)[0]


def _halves(x: Scalar) -> list[Scalar]:
    return [x.astype("uint32"), (x >> 32).astype("uint32")]


def _join(low: Scalar, high: Scalar) -> Scalar:
    return low.astype("uint64") | (high.astype("uint64") << 32)


def _per_block(dtype: str) -> int:
    return 2 if dtype == "float64" else 4


def _pick(stream: RandomStream, index: Any, dtype: str, sample: Any) -> Scalar:
    count = _per_block(dtype)
    return maths.pick(index % count, sample(stream.words(index // count), dtype))


def _unit_floats(words: list[Scalar], dtype: str) -> list[Scalar]:
    draws = [_join(words[1], words[0]), _join(words[3], words[2])] if dtype == "float64" else words
    scale = 1 << _MANTISSA_BITS[dtype]
    return [(draw & (scale - 1)).astype(dtype) * (1 / scale) for draw in draws]


def _normals(words: list[Scalar], dtype: str) -> list[Scalar]:
    """Box and Muller's transform."""
    units = _unit_floats(words, "float64" if dtype == "float64" else "float32")
    draws = []
    for first, second in zip(units[::2], units[1::2], strict=True):
        radius, angle = maths.sqrt(-2 * maths.log(maths.maximum(first, 1e-7))), 2 * math.pi * second
        draws += [radius * maths.sin(angle), radius * maths.cos(angle)]
    return draws
