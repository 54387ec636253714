import numpy as np
import pytest
import tensorflow as tf

from .harness import case, fixed, floats, ints, raw, seed, table

seed(__name__)
f32, i32, i64 = np.float32, np.int32, np.int64
nan, inf = np.nan, np.inf
SORTED = i32([1, 1, 1, 3, 4])
SPECIAL = f32([1, nan, 2, -inf, inf])
PICKS = {"indices": i64([3, 0, 3, 1, 2]), "segment_ids": SORTED}


def reduced_shape(x):
    """As the gradient of a sum works it out."""
    return tf.ones(tf.dynamic_stitch([[0, 1, 2], [1]], [tf.shape(x), [1]]))


def segment_v2(kind, data, ids, count, **options):
    """These ops have kernels only under XLA."""
    op = f"Segment{kind}V2"

    @tf.function(jit_compile=True)
    def build(data, ids, count):
        return getattr(tf.raw_ops, op)(data=data, segment_ids=ids, num_segments=count)

    return case(op, build, data, ids, i32(count), **options)


CASES = [
    raw("SegmentSum", data=floats(5, 2, dtype="complex64"), segment_ids=SORTED),
    raw("SegmentProd", data=floats(5, 2), segment_ids=SORTED),
    raw("SegmentMean", data=ints(5, 3), segment_ids=SORTED),
    raw("SegmentMax", data=SPECIAL, segment_ids=SORTED),
    raw("SegmentMin", data=ints(5, 2, dtype="uint8"), segment_ids=SORTED.tolist()),
    raw(
        "UnsortedSegmentSum", data=floats(2, 2, 128), segment_ids=i64([[2, -1], [0, 2]]), num_segments=i32(4)
    ),
    raw("UnsortedSegmentProd", data=ints(3), segment_ids=i32([2, 0, 2]), num_segments=3),
    raw("UnsortedSegmentMax", data=SPECIAL, segment_ids=SORTED, num_segments=5),
    raw("UnsortedSegmentMin", data=floats(5, 2, dtype="bfloat16"), segment_ids=SORTED, num_segments=6),
    raw("UnsortedSegmentSum", data=floats(2), segment_ids=i32([0, 2]), num_segments=2, raises=True),
    *(raw(f"SparseSegment{kind}", data=floats(4, 2), **PICKS) for kind in ("Sum", "Mean", "SqrtN")),
    *(
        raw(
            f"SparseSegment{kind}WithNumSegments",
            data=floats(4, 2, dtype=dtype),
            **PICKS,
            num_segments=i32(7),
        )
        for kind, dtype in [("Sum", "float64"), ("Mean", "float16"), ("SqrtN", "float32")]
    ),
    *(
        raw(f"SparseSegment{kind}Grad", grad=floats(5, 2), **PICKS, output_dim0=6)
        for kind in ("Sum", "Mean", "SqrtN")
    ),
    *(
        raw(f"SparseSegment{kind}GradV2", grad=floats(5), **PICKS, dense_output_dim0=6)
        for kind in ("Sum", "Mean", "SqrtN")
    ),
    raw("SparseSegmentSum", data=floats(3, 2), **PICKS, raises=True),
    raw("DynamicPartition", data=floats(2, 3, 2), partitions=i32([[2, 0, 2], [0, 0, 2]]), num_partitions=3),
    raw("DynamicStitch", indices=[i32(2), i32([[1, 0], [3, 2]])], data=[floats(2), floats(2, 2, 2)]),
    raw("ParallelDynamicStitch", indices=[i32([1, 0]), ints(0)], data=[ints(2), ints(0)]),
    case("DynamicStitch", reduced_shape, floats(2, 3, 4)),
    raw("Bincount", arr=ints(4, 5, low=0), size=i32(6), weights=floats(0)),
    raw("DenseBincount", input=ints(3, 8, low=0, dtype="int64"), size=i64(5), weights=floats(3, 8)),
    raw(
        "SparseBincount",
        indices=i64([[0, 1], [2, 0], [2, 1]]),
        values=i32([1, 3, 3]),
        dense_shape=fixed([3, 2], "int64"),
        size=4,
        weights=floats(3),
    ),
    raw("RaggedBincount", splits=i64([0, 2, 2, 5]), values=ints(5, low=0, high=4), size=3, weights=ints(0)),
    raw(
        "HistogramFixedWidth",
        values=np.arange(-5, 16, dtype="float32") / 10,
        value_range=f32([0.1, 1.1]),
        nbins=i32(10),
    ),
    segment_v2("Sum", floats(5, 2), SORTED, 4),
]

MORE = [
    raw("SegmentSum", data=floats(0, 2), segment_ids=ints(0), label="empty"),
    raw("SegmentSum", data=floats(2), segment_ids=i32([1, 0]), raises=True),
    raw("UnsortedSegmentSum", data=floats(3), segment_ids=i32(1), num_segments=2, label="scalar"),
    raw("DynamicPartition", data=ints(2), partitions=1, num_partitions=2),
    raw("DynamicPartition", data=ints(1), partitions=i32([2]), num_partitions=2, raises=True),
    raw("DynamicStitch", indices=[i32([1, -1])], data=[floats(2)], raises=True),
    raw("Bincount", arr=ints(9, low=0), size=12, weights=ints(9)),
    raw("Bincount", arr=i32([-1]), size=2, weights=ints(0), raises=True),
    raw("DenseBincount", input=ints(8, low=0), size=7, weights=ints(0), binary_output=True),
    raw("HistogramFixedWidth", values=ints(5, 6), value_range=[-4, 7], nbins=3),
    raw("HistogramFixedWidth", values=f32([nan]), value_range=[0.0, 1.0], nbins=3, raises=True),
    segment_v2("Sum", floats(2, 2, dtype="complex64"), i64([[2, -1], [2**32, 2]]), 3, label="any-ids"),
    segment_v2("Sum", floats(0, 2), ints(0), 2, label="empty"),
    segment_v2("Sum", floats(4), SORTED, 5, raises=True),
    segment_v2("Prod", ints(5, 2), SORTED, 6),
    segment_v2("Prod", floats(5), SORTED, 0, raises=True),
    segment_v2("Prod", floats(0), ints(0), 0, label="no-segments"),
    *(segment_v2(kind, f32([*SPECIAL, nan]), i32([*SORTED, 5]), 7) for kind in ("Max", "Min")),
    segment_v2("Max", ints(5, dtype="int8"), SORTED, 5),
    segment_v2("Min", floats(5, dtype="float16"), SORTED, 5),
    raw("HistogramFixedWidth", values=f32([1]), value_range=f32([0, np.inf]), nbins=3, raises=True),
]

test_op = table(CASES)
test_more = pytest.mark.slow(table(MORE))
