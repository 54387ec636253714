"""Radix sort inside a kernel, least significant digit first.

An item is an int64 with 32 bits of its key above its position. A wider key takes a round for each half.
"""

from typing import Any

import numpy as np

from ..symbolic import dtypes
from . import dims, kernel, maths
from .dims import Dim
from .kernel import Local, LocalArray, Output
from .values import Tensor

_DIGIT_BITS = 8
_BUCKETS = 2**_DIGIT_BITS
_WORD = 2**32 - 1


def suits(dtype: str, length: Dim) -> Dim:
    """Short rows are merged faster than the buckets are cleared."""
    return dtype not in dtypes.COMPLEX and dims.all_of([length >= 32 * _words(dtype), length <= _WORD])


def sort(keys: Tensor, row: Any, order: Output, items: Output, *, descending: bool) -> None:
    """Fill a row of `order`. `items` is scratch space, [rows, 2, length]."""
    length = keys.shape[1]
    with kernel.loop(length) as i:
        order[row, i] = i
    with kernel.loop(_words(keys.dtype)) as half:
        # The bits that are set in any item and in all. A digit in which they agree needs no pass.
        in_any, in_all, side = Local(0), Local(-1), Local(0)
        with kernel.loop(length) as i:
            position = order[row, i]
            word = _ordinal(keys[row, position]) >> (32 * half)
            item = ((~word if descending else word) << 32) | position
            items[row, 0, i], in_any.value, in_all.value = item, in_any.value | item, in_all.value & item
        with kernel.loop(32 // _DIGIT_BITS) as digit:
            shift = 32 + _DIGIT_BITS * digit
            with kernel.when(_digit(in_any.value ^ in_all.value, shift) > 0):
                _distribute(items, row, side.value, shift)
                side.value = 1 - side.value
        with kernel.loop(length) as i:
            order[row, i] = items[row, side.value, i] & _WORD


def _distribute(items: Output, row: Any, side: Any, shift: Any) -> None:
    """A counting sort by one digit, from one side into the other."""
    length, places, total = items.shape[2], LocalArray(_BUCKETS, "uint32"), Local(0, "uint32")
    with kernel.loop(_BUCKETS) as bucket:
        places[bucket] = 0
    with kernel.loop(length) as i:
        places[_digit(items[row, side, i], shift)] += 1
    with kernel.loop(_BUCKETS) as bucket:
        places[bucket], total.value = total.value, total.value + places[bucket]
    with kernel.loop(length) as i:
        item = items[row, side, i]
        place = places[_digit(item, shift)]
        places[_digit(item, shift)], items[row, 1 - side, place] = place + 1, item


def _digit(item: Any, shift: Any) -> Any:
    return (item >> shift) & (_BUCKETS - 1)


def _words(dtype: str) -> int:
    return 2 if dtypes.bits(dtype) == 64 else 1


def _ordinal(key: Any) -> Any:
    """An int64 whose low `_words`, read without a sign, are in the keys' order. NaN is the greatest."""
    if key.dtype == "bool" or key.dtype.startswith("u"):
        return key.astype("int64")
    integer = f"int{dtypes.bits(key.dtype)}"
    highest = int(np.iinfo(integer).max)
    if key.is_float:
        bits = maths.reinterpret(key, integer)
        size = bits & highest
        key = maths.where(maths.is_nan(key), highest, maths.where(bits < 0, -size, size))
    return key.astype("int64") ^ (-highest - 1)
