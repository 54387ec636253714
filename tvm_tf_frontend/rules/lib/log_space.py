"""Probabilities as logarithms, inside a kernel, rounded as in TensorFlow's CTC kernels."""

import math
from typing import Any

from ...emit import kernel, maths

ZERO = -math.inf


def add(p: Any, q: Any) -> Any:
    """The logarithm of the sum. As in TensorFlow, the smaller term's share is computed in float32."""
    total = kernel.Local(maths.where(p == ZERO, q, p))
    with kernel.when((p != ZERO) & (q != ZERO)):
        high, low = maths.where(p > q, p, q), maths.where(p > q, q, p)
        total.value = high + maths.log1p(exp_in_float32(low - high))
    return total.value


def exp_in_float32(x: Any) -> Any:
    return maths.call("exp", x.astype("float32"))
