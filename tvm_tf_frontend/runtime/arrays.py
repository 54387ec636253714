"""NumPy's arrays, as compiled code wants them."""

from importlib import import_module

import numpy as np

# A cache line. TVM's kernels assume it, and may crash on less.
ALIGNMENT = 64
# What NumPy's arrays have, and all that the kernels of a model that borrows its inputs assume.
NUMPY_ALIGNMENT = 16
# An array of this many bytes or more takes longer to copy than to describe.
LARGE = 1 << 17
# The dtypes that TVM does not have.
ONLY_IN_NUMPY = ("complex64", "complex128", "string")


def numpy_dtype(dtype: str) -> np.dtype:
    if dtype == "bfloat16":
        return np.dtype(import_module("ml_dtypes").bfloat16)
    # TensorFlow's quantised dtypes, such as qint8, are plain integers here.
    return np.dtype(object if dtype == "string" else dtype.removeprefix("q"))


def aligned_bytes(size: int) -> np.ndarray:
    memory = np.empty(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + size]


def aligned_copy(array: np.ndarray) -> np.ndarray:
    """It is copied only once, however it is strided."""
    copy = aligned_bytes(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def aligned(array: np.ndarray) -> np.ndarray:
    is_fit = array.flags.c_contiguous and array.ctypes.data % ALIGNMENT == 0
    return array if is_fit else aligned_copy(array)


def as_bytes(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)
