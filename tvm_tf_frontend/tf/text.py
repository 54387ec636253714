"""What TensorFlow's own copies of RE2 and ICU say of characters, so that compiled tables agree with them."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context

from ..errors import GraphError
from .values import encode_text, error_text

CODE_POINTS = 0x110000
# How a character takes part in the choice between a final sigma and another.
UNCASED, CASED, CASE_IGNORABLE = range(3)


@contextmanager
def _eagerly() -> Iterator[None]:
    try:
        with context.eager_mode(), tf.device("/CPU:0"):
            yield
    except tf.errors.OpError as error:
        raise GraphError(error_text(error)) from None


def murmur_hashes(strings: np.ndarray) -> np.ndarray:
    """The low 32 bits of each one's."""
    with _eagerly():
        tensor = tf.constant(strings, tf.string)
        return tf.raw_ops.StringToHashBucket(string_tensor=tensor, num_buckets=2**32).numpy()


def require_pattern(pattern: str) -> None:
    with _eagerly():
        tf.raw_ops.StaticRegexFullMatch(input="", pattern=encode_text(pattern))


@functools.lru_cache(1024)
def class_edges(atom: str) -> tuple[int, ...]:
    """The code points at which a pattern of one character starts and stops matching, in turn."""
    with _eagerly():
        others = tf.raw_ops.StaticRegexReplace(input=_every_character(), pattern=f"(?:{atom})+", rewrite="")
    matches = np.ones(CODE_POINTS + 2, bool)
    matches[0] = matches[-1] = False
    matches[1:][_decoded(others.numpy())] = False
    return tuple(np.flatnonzero(matches[1:] != matches[:-1]).tolist())


@functools.cache
def case_changes(op: str) -> dict[int, bytes]:
    """What StringLower or StringUpper makes of each character that it changes."""
    changed = zip(_cased_planes(), _each(op, "{}"), strict=True)
    return {ord(old): new.encode() for old, new in changed if new != old}


@functools.cache
def casings() -> np.ndarray:
    """For each code point, one of UNCASED, CASED and CASE_IGNORABLE."""
    kinds, points = np.full(CODE_POINTS, UNCASED), np.array([*map(ord, _cased_planes())])
    for kind, word in ((CASE_IGNORABLE, "A{}\u03a3"), (CASED, "{}\u03a3")):
        kinds[points[[text.endswith("\u03c2") for text in _each("StringLower", word)]]] = kind
    return kinds


def _each(op: str, template: str) -> list[str]:
    lines = "\n".join(map(template.format, _cased_planes())).encode()
    with _eagerly():
        return getattr(tf.raw_ops, op)(input=lines, encoding="utf-8").numpy().decode().split("\n")


@functools.cache
def _cased_planes() -> list[str]:
    """The other planes hold only ideographs and characters for private use."""
    return [*map(chr, (*range(0x20, 0xD800), *range(0xE000, 0x20000), *range(0xE0000, 0xE1000)))]


@functools.cache
def _every_character() -> bytes:
    text = np.arange(CODE_POINTS, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
    return text.encode(errors="surrogatepass")


def _decoded(text: bytes) -> np.ndarray:
    return np.frombuffer(text.decode(errors="surrogatepass").encode("utf-32-le", "surrogatepass"), "<u4")
