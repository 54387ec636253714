"""Numbers and audio from raw bytes, and Base64."""

import string
from collections.abc import Callable
from typing import Any

import numpy as np

from ..emit import Builder, Tensor, dims, faults, kernel, maths, spans
from ..emit.kernel import Local, kept
from ..emit.rows import Sink
from ..emit.spans import Spans
from ..emit.text import Text
from ..symbolic import dtypes
from .lib.cursor import Cursor
from .registry import rule

_BASE64 = (string.ascii_uppercase + string.ascii_lowercase + string.digits + "-_").encode()
# The chunks that may come before a WAV file's format.
_PADDING_CHUNKS = (b"JUNK", b"bext", b"iXML", b"qlty", b"mext", b"levl", b"link", b"axml")


@rule("DecodeRaw", strings=True)
def decode_raw(b: Builder, x: Spans, *, out_type: str, little_endian: bool) -> Tensor:
    flat = b.reshape(x, [x.size])
    (size,) = b.sizes(b.compute([1], "int64", lambda _: flat.get([0], 0).length))
    b.require_all(
        b.map(lambda text: text.length == size, flat, dtype="bool"), "the strings must have one length"
    )
    return _numbers(b, x, size, out_type, little_endian, Text.byte)


@rule("DecodePaddedRaw", strings=True)
def decode_padded_raw(b: Builder, x: Spans, length: Tensor, *, out_type: str, little_endian: bool) -> Tensor:
    b.require_rank(length, 0, what="fixed_length")
    b.require((size := b.integer(length)) > 0, "fixed_length must be positive")
    return _numbers(b, x, b.size(size), out_type, little_endian, lambda text, at: maths.maximum(text[at], 0))


def _numbers(
    b: Builder, x: Spans, size: Any, dtype: str, is_little_endian: bool, byte: Callable[[Text, Any], Any]
) -> Tensor:
    real, item_size = dtypes.real(dtype), dtypes.item_size(dtype)
    width = dtypes.item_size(real)
    b.require(dims.equal(size % item_size, 0), f"the length must be a multiple of {item_size}")

    def number(text: Text, start: Any) -> Any:
        bits = maths.scalar(0, f"uint{8 * width}")
        for k in range(width):
            place = k if is_little_endian else width - 1 - k
            bits = bits | byte(text, start + k).astype(bits.dtype) << 8 * place
        return bits > 0 if dtype == "bool" else maths.from_bits(bits, real)

    def element(*i: Any) -> Any:
        parts = [number(x[i[:-1]], i[-1] * item_size + offset) for offset in range(0, item_size, width)]
        return maths.Complex(*parts) if dtype in dtypes.COMPLEX else parts[0]

    return b.compute([*x.shape, size // item_size], dtype, element)


@rule("DecodeBase64", strings=True)
def decode_base64(b: Builder, x: Tensor) -> Tensor:
    sextets = b.constant([_BASE64.find(byte) for byte in range(256)], "int8")

    def write(text: Text, sink: Sink) -> None:
        padding = text.length - 1 - text.skip(text.length - 1, lambda byte: byte == ord("="), -1)
        count = kept(text.length - maths.where((text.length & 3) == 0, maths.minimum(padding, 2), 0))
        sink.faults.require((count & 3) != 1, "a string's length is not one that Base64 has")
        bits = Local(0)
        with kernel.loop(count) as k:
            sextet = kept(sextets[text.byte(k)].astype("int64"))
            sink.faults.require(sextet >= 0, "a string has a character that web-safe Base64 has not")
            bits.value = (bits.value & 0x3F) << 6 | sextet
            with kernel.when((k & 3) > 0):
                sink.add(bits.value >> 6 - 2 * (k & 3))

    return spans.transform(b, x, write)


@rule("EncodeBase64", strings=True)
def encode_base64(b: Builder, x: Tensor, *, pad: bool) -> Tensor:
    letters = b.constant(np.frombuffer(_BASE64, np.uint8))

    def write(text: Text, sink: Sink) -> None:
        def letter(k: Any) -> Any:
            first, second = (maths.maximum(text[(6 * k >> 3) + later], 0) for later in (0, 1))
            return letters[(first << 8 | second) >> 10 - (6 * k & 7) & 0x3F]

        sink.add_many((4 * text.length + 2) // 3, letter)
        sink.add_many(-sink.length & 3 if pad else 0, lambda _: ord("="))

    return spans.transform(b, x, write)


@rule("DecodeWav", strings=True)
def decode_wav(b: Builder, contents: Spans, *, desired_channels: int, desired_samples: int) -> list[Tensor]:
    b.require_rank(contents, 0, what="the contents")
    b.require(min(desired_channels, desired_samples) >= -1, "a desired size must be -1 or more")

    def read(_: Any, checks: faults.Faults) -> list[Any]:
        return _read_wav(Cursor(contents[()], checks, "the WAV file ends too soon"))

    start, samples, channels, rate = b.sizes(b.reshape(faults.checked(b, 1, "int64", read, width=4), [4]))

    def sample(i: Any, channel: Any) -> Any:
        at = start + 2 * (i * channels + maths.minimum(channel, channels - 1))
        low, high = (
            contents.heap.get([maths.where(i < samples, at + k, -1)], 0).astype("uint16") for k in (0, 1)
        )
        return maths.reinterpret(low | high << 8, "int16").astype("float32") / 2**15

    shape = [
        own if wanted < 0 else wanted
        for own, wanted in ((samples, desired_samples), (channels, desired_channels))
    ]
    return [b.compute(shape, "float32", sample), b.cast(b.constant(rate, "int64"), "int32")]


def _read_wav(file: Cursor) -> list[Any]:
    """Where the samples start in the heap, how many they are, their channels and their rate."""
    file.require(file.number(4) == _tag(b"RIFF"), "the contents do not start with RIFF, as a WAV file does")
    file.take(4)
    file.require(file.number(4) == _tag(b"WAVE"), "the RIFF file is not of type WAVE")
    chunk = Local(file.number(4))
    with file.repeat(lambda: chunk.value != _tag(b"fmt ")):
        is_padding = sum((chunk.value == _tag(name)).astype("int64") for name in _PADDING_CHUNKS) > 0
        file.require(is_padding, "the WAV file has an unexpected chunk before its format")
        file.take(file.number(4))
        chunk.value = file.number(4)
    size, coding, channels, rate, per_second, per_sample, bits = map(file.number, (4, 2, 2, 4, 4, 2, 2))
    file.require((size == 16) | (size == 18), "the WAV file's format must take 16 or 18 bytes")
    file.require((coding == 1) & (bits == 16), "only WAV files of 16-bit PCM can be read")
    is_consistent = (channels > 0) & (per_sample == 2 * channels) & (per_second == per_sample * rate)
    file.require(is_consistent, "the WAV file's channels and rates do not agree")
    file.up_to(maths.where(size == 18, 2, 0))
    start, samples = Local(-1), Local(0)
    with file.repeat():
        name, size = file.number(4), file.number(4)
        file.require(size < 2**31, "a chunk of the WAV file is too large")
        with kernel.when(name == _tag(b"data")):
            file.require(start.value < 0, "the WAV file has more than one data chunk")
            samples.value = size // per_sample
            start.value = file.take(samples.value * per_sample).start
        with kernel.otherwise():
            file.up_to(size)
    file.require(start.value >= 0, "the WAV file has no data chunk")
    return [start.value, samples.value, channels, rate]


def _tag(name: bytes) -> int:
    return int.from_bytes(name, "little")
