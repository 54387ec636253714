"""The ops that move data, over every dtype and with nothing to move."""

import numpy as np
import pytest

from .harness import bools, fixed, floats, ints, raw, seed, table

seed(__name__)
pytestmark = pytest.mark.slow
i32 = np.int32


def values(dtype, *shape):
    if dtype == "bool":
        return bools(*shape)
    return ints(*shape, dtype=dtype) if "int" in dtype else floats(*shape, dtype=dtype)


def moves(dtype, n, label):
    """Over an operand of shape [n, 4]."""
    x, one, rows = values(dtype, n, 4), values(dtype), ints(n, low=0, high=max(n, 1))

    def each(op, **arguments):
        return raw(op, label=label, **arguments)

    yield each("Transpose", x=x, perm=[1, 0])
    yield each("ConcatV2", values=[x, x[:, :1]], axis=1)
    yield each("Unpack", value=x, num=4, axis=1)
    yield each("StridedSlice", input=x, begin=[0, 1], end=[9, 4], strides=[1, 2])
    yield each("Tile", input=x, multiples=[2, 1])
    yield each("BroadcastTo", input=x, shape=[2, n, 4])
    yield each("PadV2", input=x, paddings=[[1, 0], [0, 1]], constant_values=one)
    yield each("ReverseV2", tensor=x, axis=[0])
    yield each("OneHot", indices=rows, depth=3, on_value=one, off_value=values(dtype))
    yield each("GatherV2", params=x, indices=rows, axis=0)
    yield each("TensorScatterUpdate", tensor=x, indices=rows[:, None], updates=values(dtype, n, 4))
    yield each("DynamicPartition", data=x, partitions=rows % 2, num_partitions=2)
    yield each("MatrixBandPart", input=x, num_lower=0, num_upper=1)
    if dtype == "bool":
        return
    yield each("UnsortedSegmentSum", data=x, segment_ids=rows, num_segments=3)
    yield each("SegmentMean", data=x, segment_ids=np.sort(rows))
    if not dtype.startswith("complex"):
        yield each("SegmentMax", data=x, segment_ids=np.sort(rows))
        yield each("TopKV2", input=x, k=2)
        yield each("UniqueWithCounts", x=x.ravel())


DTYPES = ["bool", "int8", "uint64", "float16", "bfloat16", "complex128"]
CASES = [
    *(case for dtype in DTYPES for case in moves(dtype, 3, dtype)),
    *moves("float32", 0, "empty"),
    *moves("float64", 1, "single"),
    raw("Where", condition=floats(2, 2, dtype="complex64")),
    raw("Tile", input=floats(), multiples=ints(0)),
    raw("Pad", input=floats(), paddings=ints(0, 2)),
    raw("Fill", dims=fixed(ints(0)), value=np.uint64(2**64 - 1)),
    raw("Range", start=floats(dtype="bfloat16"), limit=9.0, delta=0.75),
    raw("TopKV2", input=ints(3, 1000, low=0, high=300), k=1000),
    raw("TopKV2", input=floats(2, 9), k=i32(1), sorted=False),
    raw("TopKV2", input=floats(2, 9), k=i32(0), sorted=False),
    raw("UniqueV2", x=floats(3, 0), axis=[0]),
    raw("Bincount", arr=ints(0), size=i32(0), weights=floats(0)),
    raw("DynamicStitch", indices=[ints(0)], data=[floats(0, 2)]),
    raw("DynamicStitch", indices=[list(range(40)), [3]], data=[floats(40), floats(1)]),
    raw("DynamicPartition", data=floats(40), partitions=[0, 1] * 20, num_partitions=3),
    raw("RaggedRange", starts=ints(0), limits=3, deltas=1),
]

test_op = table(CASES)
