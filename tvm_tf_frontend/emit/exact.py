"""Float arithmetic inside a kernel that rounds at each step, as TensorFlow's does.

For a result that is then cut to an integer or compared with a bound, where the last bit decides.
"""

from typing import Any

import numpy as np

from . import maths
from .scalar import promote


def product(a: Any, b: Any) -> Any:
    """`a * b`, rounded before it is added to anything: LLVM would fuse the two."""
    result = a * b
    return maths.where(maths.is_nan(result), np.nan, result)


def quotient(a: Any, b: Any) -> Any:
    """`a / b`, in float32 for integers."""
    a, b = promote(a, b, 1.0)[:2]
    return a / maths.copysign(b, b)  # where TVM sees a constant, it multiplies by the reciprocal


def round_half_away(x: Any) -> Any:
    size = maths.absolute(x)
    whole = maths.floor(size)
    return maths.copysign(maths.where((size > whole) & (size >= whole + 0.5), whole + 1, whole), x)


def to_index(x: Any, low: Any, high: Any) -> Any:
    """A whole float as an int64 in [low, high], even if it is NaN or vast."""
    bounded = maths.where(x > -(2.0**40), maths.minimum(x, 2.0**40), -(2.0**40))
    return maths.clamp(bounded.astype("int64"), low, high)


def lesser(x: Any, y: Any) -> Any:
    """As C++'s `min`: `x` if either is NaN."""
    return maths.where(y < x, y, x)


def greater(x: Any, y: Any) -> Any:
    """As C++'s `max`: `x` if either is NaN."""
    return maths.where(x < y, y, x)
