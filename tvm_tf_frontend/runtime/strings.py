"""A tensor of strings as compiled code holds it: a heap of bytes, and for each element a span of them.

A span is an int64, `start << 32 | length`, so the empty string is 0.
"""

from collections.abc import Sequence

import numpy as np

SPAN_BITS = 32
LENGTH_MASK = (1 << SPAN_BITS) - 1
# A heap has fewer bytes than this.
HEAP_LIMIT = 1 << 31
TOO_LONG = "the strings of one tensor must have less than 2 GiB in all"


def lengths_of(items: Sequence[bytes]) -> np.ndarray:
    return np.fromiter(map(len, items), np.int64, len(items))


def pack(array: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The spans and the heap of an array of `bytes`."""
    items = array.ravel().tolist()
    lengths = lengths_of(items)
    if lengths.sum() >= HEAP_LIMIT:
        raise OverflowError(TOO_LONG)
    spans = (lengths.cumsum() - lengths) << SPAN_BITS | lengths
    return spans.reshape(array.shape), np.frombuffer(bytearray().join(items), np.uint8)


def unpack(spans: np.ndarray, heap: np.ndarray) -> np.ndarray:
    return cut(heap.tobytes(), spans >> SPAN_BITS, spans & LENGTH_MASK)


def cut(data: bytes, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    bounds = zip(starts.ravel().tolist(), (starts + lengths).ravel().tolist(), strict=True)
    return np.fromiter([data[start:end] for start, end in bounds], object, starts.size).reshape(starts.shape)
