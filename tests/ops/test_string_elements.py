"""Strings through the ops that only move or compare elements, and through lists, loops and branches."""

import numpy as np
import pytest
import tensorflow as tf

import tvm_tf_frontend as ttf
from tvm_tf_frontend.convert import elements

from .harness import bools, case, floats, raw, seed, strings, table

seed(__name__)
i32, i64 = np.int32, np.int64
X, Y = strings([["a", "", "ccc"], ["dd", "a", b"\0"]]), strings([["u", "vv", ""], ["dd", "x", "a"]])
V, W, S = X.ravel(), Y.ravel(), strings("s")
AT, SHAPE = i64([[0, 1], [2, 0]]), i64([3, 2])
SPARSE = {"indices": AT, "values": V[2:4], "shape": SHAPE}
SLICE = {"begin": [1], "end": [0], "strides": [-1]}


def carried(x, y):
    def step(i, a, b, line):
        return i + 1, tf.where(tf.equal(a, "a"), b, a), tf.concat([b[1:], a[:1]], 0), line + a[i]

    shapes = tuple(map(tf.TensorShape, ([], [None], [None], [])))
    return tf.while_loop(lambda i, *_: i < 4, step, (0, x, y, tf.constant("=")), shapes)


def mapped(x):
    return tf.map_fn(
        lambda row: tf.cond(tf.equal(row[0], "a"), lambda: row + "!", lambda: tf.fill([3], "no")), x
    )


def gathered(x):
    array = tf.TensorArray(tf.string, 4, infer_shape=False, element_shape=[None])
    return array.write(0, x[:2]).write(1, x[:0]).write(2, tf.strings.upper(x)).write(3, ["z"]).concat()


def ragged_map(values, splits):
    rows = tf.RaggedTensor.from_row_splits(values, splits, validate=False)
    spec = tf.RaggedTensorSpec([None, None], tf.string)
    result = tf.map_fn(lambda row: tf.strings.bytes_split(row[::-1]), rows, fn_output_signature=spec)
    return result.flat_values, result.nested_row_splits


def positive_rows(x):
    spec = tf.RaggedTensorSpec([None], ragged_rank=0)
    return tf.map_fn(lambda row: row[row > 0], x, fn_output_signature=spec).to_tensor()


def through_variants(values, *nested, batched):
    encoded = tf.raw_ops.RaggedTensorToVariant(
        rt_nested_splits=nested, rt_dense_values=values, batched_input=batched
    )
    encoded = tf.stack([encoded, encoded])[::-1]
    return tf.raw_ops.RaggedTensorFromVariant(
        encoded_ragged=encoded,
        input_ragged_rank=-1,
        output_ragged_rank=max(len(nested), batched) + 1,
        Tvalues=values.dtype,
    )


CASES = [
    raw("ConcatV2", values=[X, [["k"], [""]], Y], axis=1),
    raw("GatherV2", params=["no", "yes"], indices=i32([[1, 0, 1]]), axis=0),
    raw("SelectV2", condition=bools(2, 1), t=X, e=S),
    raw("Pad", input=X, paddings=[[1, 0], [0, 2]]),
    raw("Equal", x=X, y=Y[:, :1]),
    raw("NotEqual", x=X, y=""),
    raw("UniqueWithCounts", x=np.concatenate([V, W])),
    raw("DenseToDenseSetOperation", set1=X, set2=Y, set_operation="union"),
    case("Equal", carried, V, W, label="loop"),
    case("Fill", mapped, X, label="map"),
    case("RaggedTensorToVariant", positive_rows, floats(3, 5)),
    case("RaggedTensorFromVariant", ragged_map, V, i64([0, 2, 2, 6])),
]

MORE = [
    raw("Shape", input=X),
    raw("ShapeN", input=[X, V]),
    raw("Size", input=X),
    raw("Rank", input=X),
    raw("Reshape", tensor=X, shape=[3, -1]),
    raw("ExpandDims", input=X, axis=1),
    raw("Squeeze", input=X[:1], axis=[0]),
    raw("EnsureShape", input=X, shape=[2, None]),
    raw("ZerosLike", x=X),
    raw("ToBool", input=strings("")),
    raw("BroadcastTo", input=V, shape=[2, 6]),
    raw("Fill", dims=[2, 2], value=S),
    raw("OneHot", indices=i32([1, 3]), depth=3, on_value=S, off_value="off"),
    raw("Tile", input=X, multiples=[2, 1]),
    raw("PadV2", input=V, paddings=[[1, 2]], constant_values=S),
    raw("MirrorPad", input=V, paddings=[[1, 2]], mode="REFLECT"),
    raw("Select", condition=bools(2), x=X, y=Y),
    raw("Concat", concat_dim=0, values=[X, Y]),
    raw("Pack", values=[X, Y], axis=1),
    raw("Split", axis=0, value=V, num_split=3),
    raw("SplitV", value=V, size_splits=[1, -1], axis=0, num_split=2),
    raw("Unpack", value=X, num=2),
    raw("Slice", input=X, begin=[0, 1], size=[2, -1]),
    raw("StridedSlice", input=X, **SLICE),
    raw("StridedSliceGrad", shape=[2, 3], dy=X[:1], **SLICE),
    raw("TensorStridedSliceUpdate", input=X, value=Y[:1], **SLICE),
    raw("InplaceUpdate", x=X, i=[1], v=Y[:1]),
    raw("Gather", params=X, indices=i32([1, 1])),
    raw("GatherV2", params=X, indices=i32([2]), axis=0, raises=True),
    raw("GatherNd", params=X, indices=i32([[1, 2], [0, 0]])),
    raw("TensorScatterUpdate", tensor=V, indices=i32([[4], [1]]), updates=W[:2]),
    raw("DynamicPartition", data=V, partitions=i32([0, 2, 2, 0, 0, 2]), num_partitions=3),
    *(
        raw(op, indices=[i32([2, 0]), i32([1])], data=[V[:2], W[:1]])
        for op in ("DynamicStitch", "ParallelDynamicStitch")
    ),
    raw(
        "RandomShuffle",
        value=V,
        check=lambda got, want: np.testing.assert_equal(sorted(got[0]), sorted(want[0])),
    ),
    raw("StatelessShuffle", value=V, key=np.uint64([3]), counter=np.uint64([1, 2]), alg=1),
    *(raw(op, x=X, perm=[1, 0]) for op in ("Transpose", "ConjugateTranspose")),
    raw("Reverse", tensor=X, dims=[True, False]),
    raw("ReverseV2", tensor=X, axis=[1]),
    raw("ReverseSequence", input=X, seq_lengths=i64([2, 3]), seq_dim=1),
    raw("Roll", input=V, shift=i32(2), axis=0),
    raw("DepthToSpace", input=V[:4].reshape(1, 1, 1, 4), block_size=2),
    raw("SpaceToDepth", input=V[:4].reshape(1, 2, 2, 1), block_size=2),
    raw("SparseToDense", sparse_indices=AT, output_shape=[3, 2], sparse_values=V[2:4], default_value="?"),
    raw("SparseConcat", indices=[AT, AT], values=[V[:2], W[:2]], shapes=[SHAPE.tolist()] * 2, concat_dim=1),
    raw("SparseReorder", input_indices=AT[::-1], input_values=V[2:4], input_shape=[3, 2]),
    raw("SparseSlice", indices=AT, values=V[2:4], shape=[3, 2], start=[1, 0], size=[2, 2]),
    raw("SparseSplit", split_dim=0, indices=AT, values=V[2:4], shape=[3, 2], num_split=2),
    raw("SparseFillEmptyRows", indices=AT, values=V[2:4], dense_shape=[3, 2], default_value=S),
    raw(
        "RaggedGather",
        params_nested_splits=[i64([0, 2, 6])],
        params_dense_values=V,
        indices=i32([1, 0]),
        OUTPUT_RAGGED_RANK=1,
    ),
    raw("RaggedTensorToSparse", rt_nested_splits=[i64([0, 2, 6])], rt_dense_values=V),
    raw(
        "RaggedTensorToTensor",
        shape=-1,
        values=V,
        default_value="?",
        row_partition_tensors=[i64([0, 2, 6])],
        row_partition_types=["ROW_SPLITS"],
    ),
    raw("RaggedFillEmptyRows", value_rowids=i64([0, 2]), values=V[:2], nrows=i64(4), default_value="?"),
    raw("Unique", x=V[:0]),
    *(raw(op, x=np.concatenate([X, Y, X]), axis=[0]) for op in ("UniqueV2", "UniqueWithCountsV2")),
    raw("ListDiff", x=V, y=W),
    raw("SetSize", set_indices=i64([[0, 0], [0, 1], [2, 0]]), set_values=V[[0, 4, 1]], set_shape=[3, 2]),
    raw(
        "DenseToSparseSetOperation",
        set1=X.T,
        set2_indices=AT,
        set2_values=V[2:4],
        set2_shape=[3, 2],
        set_operation="a-b",
    ),
    raw(
        "SparseToSparseSetOperation",
        set1_indices=AT,
        set1_values=W[:2],
        set1_shape=[3, 2],
        set2_indices=AT,
        set2_values=V[2:4],
        set2_shape=[3, 2],
        set_operation="union",
    ),
    case("TensorListConcatV2", tf.function(gathered, autograph=False), V),
    case("RaggedTensorToVariant", positive_rows, floats(0, 5)),
    case("RaggedTensorFromVariant", ragged_map, V[:0], i64([0]), label="no rows"),
    *(
        case(
            "RaggedTensorFromVariant",
            lambda *x, batched=batched: through_variants(*x, batched=batched),
            *operands,
        )
        for batched in (True, False)
        for operands in (
            [floats(3, 2)],
            [X.T, i64([0, 1, 3])],
            [floats(6), i64([0, 2, 3]), i64([0, 1, 1, 6])],
        )
    ),
]

test_op = table(CASES)
test_more = pytest.mark.slow(table(MORE))


def test_each_op_that_takes_stand_ins_has_a_case():
    assert elements.OPS - {each.op for each in CASES + MORE} == set()


def test_no_rows_raise_where_tensorflow_forgets_the_values_rank():
    @tf.function(input_signature=[tf.TensorSpec([None, 2, 3])], autograph=False)
    def values(x):
        spec = tf.RaggedTensorSpec([None, 3], ragged_rank=0)
        return tf.map_fn(lambda row: row[1:], x, fn_output_signature=spec).flat_values

    model, x = ttf.compile(values), floats(4, 2, 3)
    np.testing.assert_array_equal(model(x), values(x))
    assert values(x[:0]).shape == [0]
    with pytest.raises(ttf.RunError, match="there are no rows"):
        model(x[:0])
