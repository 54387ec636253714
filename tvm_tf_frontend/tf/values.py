"""TensorFlow's dtypes, shapes, tensors and attribute values, as plain Python and NumPy."""

import functools
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from ..errors import GraphError, UnsupportedError
from ..graph.ir import DType, Shape


@functools.cache
def decode_dtype(enum: int) -> DType:
    try:
        return DType(tf.as_dtype(enum).base_dtype.name)
    except (TypeError, KeyError, ValueError):
        raise GraphError(f"{enum} is not a dtype that TensorFlow {tf.__version__} knows") from None


def decode_shape(proto: Any) -> Shape:
    if proto.unknown_rank:
        return Shape(None)
    return Shape(tuple(dim.size if dim.size >= 0 else None for dim in proto.dim))


def decode_text(raw: bytes) -> str:
    """A string attribute. Bytes that are not UTF-8 survive the trip back through `encode_text`."""
    return raw.decode("utf-8", "surrogateescape")


def encode_text(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def decode_tensor(proto: Any) -> np.ndarray:
    """A TensorProto's value. The array may be read-only."""
    dtype = tf.as_dtype(str(decode_dtype(proto.dtype)))
    if not dtype.is_numpy_compatible:
        raise UnsupportedError(f"a constant of dtype {dtype.name} cannot be read")
    shape = [dim.size for dim in proto.tensor_shape.dim]
    if proto.tensor_shape.unknown_rank or min(shape, default=0) < 0:
        raise GraphError(f"a constant must have a known shape, not {shape or 'an unknown rank'}")
    require_fit(shape, dtype.name)
    try:
        content = proto.tensor_content
        if content and dtype != tf.string:
            return as_array(np.frombuffer(content, dtype.as_numpy_dtype).reshape(shape))
        if content:
            # Packed strings are laid out in a way that only TensorFlow's C++ reads.
            return as_array(tf.io.parse_tensor(proto.SerializeToString(), dtype))
        return as_array(tf.make_ndarray(proto))
    except (ValueError, TypeError, OverflowError, tf.errors.OpError):
        raise GraphError(f"the data of a constant does not fit {dtype.name}{shape}") from None


def require_fit(shape: list[int], dtype: str) -> None:
    """Refuse a tensor that cannot be held, before the system kills us for trying."""
    size = math.prod(shape) * np.dtype(tf.as_dtype(dtype).as_numpy_dtype).itemsize
    if size > memory_size():
        raise GraphError(
            f"a tensor declared as {dtype}{shape} needs {size / 2**30:,.1f} GiB, "
            f"but this machine has {memory_size() / 2**30:,.1f} GiB of memory"
        )


@functools.cache
def memory_size() -> int:
    size = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    try:
        return min(size, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):
        return size


@functools.cache
def stores(storage: np.dtype, dtype: str) -> bool:
    """Whether TensorFlow's `dtype` is held in arrays of `storage`. No array holds a variant or a resource."""
    declared = tf.as_dtype(str(dtype))
    if not declared.is_numpy_compatible:
        return False
    numpy_dtype = np.dtype(declared.as_numpy_dtype)
    return storage == (numpy_dtype[0] if numpy_dtype.names else numpy_dtype)


def as_array(value: Any) -> np.ndarray:
    """An eager tensor or a fetched value as an array, without a copy where there can be none.

    Strings are objects holding bytes, and quantised types are their plain integers.
    """
    if isinstance(value, tf.Tensor) and value.dtype == tf.string:
        value = value.numpy()
    if isinstance(value, bytes):
        return np.array(value, dtype=object)
    array = np.asarray(value)
    return array.view(array.dtype[0]) if array.dtype.names else array


def as_tensor(array: np.ndarray, dtype: str) -> Any:
    """The inverse of `as_array`."""
    wanted = tf.as_dtype(str(dtype))
    if wanted.is_quantized:
        return tf.bitcast(tf.constant(array), wanted)
    return tf.constant(array, wanted)


def error_text(error: BaseException) -> str:
    """The cause in a TensorFlow or Keras error, without the traces and arguments around it."""
    text = re.sub(r"\x1b\[\d+m|\{\{.*?\}\}|\[\[.*?\]\]|\[Op:.*", "", str(getattr(error, "message", error)))
    text = re.split(
        r"(?:Call a|A)rguments received by|Original stack trace for|Registered (?:devices|kernels):", text
    )[0]
    lines = [line.strip() for line in text.rpartition("Exception encountered: ")[2].splitlines()]
    return next((line[:400] for line in reversed(lines) if line), type(error).__name__)


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "s": decode_text,
    "i": int,
    "f": float,
    "b": bool,
    "type": decode_dtype,
    "shape": decode_shape,
    "tensor": decode_tensor,
}


def decode_attr(proto: Any, decode_function: Callable[[Any], Any]) -> Any:
    """An AttrValue in the form that `Node.attrs` holds."""
    kind = proto.WhichOneof("value")
    if kind is None:
        return ()  # Old producers wrote an empty list as no value at all.
    if kind != "list":
        return _DECODERS.get(kind, decode_function)(getattr(proto, kind))
    for field, items in proto.list.ListFields():
        return tuple(map(_DECODERS.get(field.name, decode_function), items))
    return ()
