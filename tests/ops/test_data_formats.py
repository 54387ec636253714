import numpy as np
import pytest

from .harness import ints, raw, seed, table

seed(__name__)

VOLUMES = {"src_format": "NDHWC", "dst_format": "WHDCN"}

CASES = [
    raw("DataFormatDimMap", x=np.arange(-9, 9, dtype="int32")),
    raw("DataFormatVecPermute", x=ints(4, 2)),
]

SWEEP = [
    raw("DataFormatDimMap", x=np.arange(-12, 12).reshape(4, 6), **VOLUMES),
    raw("DataFormatDimMap", x=np.int32(1), dst_format="NCHH", raises=True),
    raw("DataFormatDimMap", x=np.int32(1), src_format="HWC", dst_format="CHW", raises=True),
    raw("DataFormatVecPermute", x=np.int32([3, 4]), dst_format="WHCN", label="spatial"),
    *(raw("DataFormatVecPermute", x=ints(*shape, dtype="int64"), **VOLUMES) for shape in [(5,), (3, 2)]),
    *(raw("DataFormatVecPermute", x=ints(*shape), raises=True) for shape in [(3,), (4, 1), ()]),
    raw("DataFormatVecPermute", x=ints(2), src_format="abcd", dst_format="dcba", raises=True),
    raw("DataFormatVecPermute", x=ints(4), src_format="abcd", dst_format="dcba", label="any-letters"),
]

test_op = table(CASES)
test_sweep = pytest.mark.slow(table(SWEEP))
