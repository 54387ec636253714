"""The hashes of strings that TensorFlow promises never to change, as uint64s inside a kernel."""

from collections.abc import Sequence
from typing import Any

from ...emit import kernel, maths
from ...emit.kernel import Local, kept
from ...emit.text import Text

_MURMUR, _MURMUR_SEED = 0xC6A4A7935BD1E995, 0xDECAFCAFFE
_K0, _K1, _K2 = 0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F
_SIP_START = b"somepseudorandomlygeneratedbytes"


def word(value: Any) -> Any:
    """The bits of an integer of either sign."""
    return maths.scalar(value % 2**64 if isinstance(value, int) else value, "uint64")


def bucket(hashed: Any, count: Any) -> Any:
    return (hashed % word(count)).astype("int64")


def combine(first: Any, second: Any) -> Any:
    """TensorFlow's FingerprintCat64."""
    mixed = (first ^ _MURMUR) ^ _fold(second * _MURMUR) * _MURMUR
    return _fold(_fold(mixed * _MURMUR) * _MURMUR)


def murmur(text: Text) -> Any:
    """MurmurHash64A, with TensorFlow's seed."""
    state = Local(word(text.length) * _MURMUR ^ _MURMUR_SEED)
    with kernel.loop(text.length >> 3) as i:
        state.value = (state.value ^ _fold(text.word(8 * i) * _MURMUR) * _MURMUR) * _MURMUR
    whole = maths.where((text.length & 7) > 0, (state.value ^ _tail(text)) * _MURMUR, state.value)
    return _fold(_fold(whole) * _MURMUR)


def sip(text: Text, key: Sequence[Any]) -> Any:
    """SipHash-2-4."""
    kernel.wrap_words()
    starts = (int.from_bytes(_SIP_START[k : k + 8], "big") for k in range(0, 32, 8))
    state = [Local(word(key[k % 2]) ^ start) for k, start in enumerate(starts)]

    def rounds(count: int) -> None:
        with kernel.loop(count):
            a, b, c, d = (part.value for part in state)
            for near, far in ((13, 16), (17, 21)):
                a, c = kept(a + b), kept(c + d)
                b, d = kept(_rotate(b, -near) ^ a), kept(_rotate(d, -far) ^ c)
                a, c = c, _rotate(a, 32)
            for part, value in zip(state, (a, b, c, d), strict=True):
                part.value = value

    with kernel.loop((text.length >> 3) + 1) as i:
        block = Local(0, "uint64")
        with kernel.when(i < text.length >> 3):
            block.value = text.word(8 * i)
        with kernel.otherwise():
            block.value = _tail(text) | word(text.length) << 56
        state[3].value ^= block.value
        rounds(2)
        state[0].value ^= block.value
    state[2].value ^= 0xFF
    rounds(4)
    return state[0].value ^ state[1].value ^ state[2].value ^ state[3].value


def fingerprint(text: Text) -> Any:
    """FarmHash's Fingerprint64."""
    result, size = Local(_K2, "uint64"), text.length
    factor = kept(word(size) * 2 + _K2)
    with kernel.when((size >= 1) & (size < 4)):
        first, middle, last = (word(text.byte(at)) for at in (0, size >> 1, size - 1))
        result.value = _fold((first + (middle << 8)) * _K2 ^ (word(size) + (last << 2)) * _K0) * _K2
    with kernel.when((size >= 4) & (size < 8)):
        result.value = _mix(word(size) + (text.word(0, 4) << 3), text.word(size - 4, 4), factor)
    with kernel.when((size >= 8) & (size <= 16)):
        head, tail = kept(text.word(0) + _K2), text.word(size - 8)
        result.value = _mix(_rotate(tail, 37) * factor + head, (_rotate(head, 25) + tail) * factor, factor)
    with kernel.when((size > 16) & (size <= 64)):
        head = kept(text.word(0) * maths.where(size <= 32, word(_K1), word(_K2)))
        ends = (text.word(size - 8) * factor, text.word(size - 16) * _K2)
        outer, result.value = _mix_four(head, text.word(8), *ends, word(_K2), factor)
        with kernel.when(size > 32):
            ends = ((outer + text.word(size - 32)) * factor, (result.value + text.word(size - 24)) * factor)
            _, result.value = _mix_four(text.word(16) * factor, text.word(24), *ends, head, factor)
    with kernel.when(size > 64):
        result.value = _fingerprint_blocks(text)
    return result.value


def _fingerprint_blocks(text: Text) -> Any:
    """64 bytes at a time. The last block ends with the string, and is mixed with other factors."""
    seed = (81 * _K1 + 113) % 2**64
    salt = (seed * _K2 + 113) % 2**64
    x, y, z = Local(text.word(0) + word(81 * _K2)), Local(word(seed)), Local(word((salt ^ salt >> 47) * _K2))
    v0, v1, w0, w1 = (Local(0, "uint64") for _ in range(4))
    factor, scale, whole = Local(word(_K1)), Local(1, "uint64"), kept((text.length - 1) >> 6)
    with kernel.loop(whole + 1) as block:
        with kernel.when(block == whole):
            factor.value, scale.value = ((z.value & 0xFF) << 1) + _K1, 9
            w0.value += word((text.length - 1) & 63)
            v0.value += w0.value
            w0.value += v0.value
        start = kept(maths.minimum(64 * block, text.length - 64))
        words = [text.word(start + offset) for offset in range(0, 64, 8)]
        new_z = kept(
            _rotate(x.value + y.value + v0.value + words[1], 37) * factor.value ^ w1.value * scale.value
        )
        y.value = (
            _rotate(y.value + v1.value + words[6], 42) * factor.value + v0.value * scale.value + words[5]
        )
        x.value = _rotate(z.value + w0.value, 33) * factor.value
        v0.value, v1.value = _mix_weakly(words[:4], v1.value * factor.value, new_z + w0.value)
        w0.value, w1.value = _mix_weakly(words[4:], x.value + w1.value, y.value + words[2])
        z.value = new_z
    left = _mix(v0.value, w0.value, factor.value) + _fold(y.value) * _K0 + z.value
    return _mix(left, _mix(v1.value, w1.value, factor.value) + x.value, factor.value)


def _mix(u: Any, v: Any, factor: Any) -> Any:
    v = kept(v)
    return _fold((v ^ _fold((u ^ v) * factor)) * factor) * factor


def _mix_four(a: Any, b: Any, c: Any, d: Any, salt: Any, factor: Any) -> tuple[Any, Any]:
    a, c = kept(a), kept(c)
    outer = kept(_rotate(a + b, 43) + _rotate(c, 30) + d)
    return outer, _mix(outer, a + _rotate(b + salt, 18) + c, factor)


def _mix_weakly(words: Sequence[Any], a: Any, b: Any) -> tuple[Any, Any]:
    first = kept(a + words[0])
    total = kept(first + words[1] + words[2])
    return total + words[3], _rotate(b + first + words[3], 21) + _rotate(total, 44) + first


def _tail(text: Text) -> Any:
    """The bytes after the last whole word."""
    return text.partial_word(kept(text.length & -8))


def _fold(x: Any) -> Any:
    kernel.wrap_words()
    x = kept(x)
    return x ^ x >> 47


def _rotate(x: Any, right: int) -> Any:
    x = kept(x)
    return x >> right % 64 | x << -right % 64
