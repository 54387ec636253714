import numpy as np
import pytest
import tensorflow as tf

from .harness import assert_same, bools, fixed, floats, ints, raw, run_compiled, seed, table

seed(__name__)
i32, i64 = np.int32, np.int64

CASES = [
    raw("Transpose", x=floats(2, 3, 4), perm=[2, 0, 1]),
    raw("Transpose", x=ints(2, 3, 4, 5), perm=i64([3, 0, -2, 1])),
    raw("ConjugateTranspose", x=floats(2, 3, dtype="complex64"), perm=[1, 0]),
    raw("ReverseV2", tensor=floats(2, 3, 4), axis=[0, -1]),
    raw("Reverse", tensor=floats(2, 3), dims=np.array([True, False])),
    raw("ReverseSequence", input=floats(4, 2, 3), seq_lengths=i64([0, 4, 3]), seq_dim=0, batch_dim=2),
    raw("Roll", input=floats(3, 5), shift=[2, -7, 1], axis=[0, -1, 1]),
    raw("Tile", input=floats(2, 1, 3), multiples=[2, 3, 1]),
    raw("BroadcastTo", input=floats(3, 1), shape=fixed([2, 3, 4])),
    raw("BroadcastTo", input=ints(), shape=[2, 0]),
    raw("Pad", input=floats(2, 3), paddings=[[1, 0], [2, 3]]),
    raw("PadV2", input=floats(2, dtype="complex64"), paddings=[[1, 2]], constant_values=np.complex64(1j)),
    raw("MirrorPad", input=floats(3, 4), paddings=[[2, 1], [0, 3]], mode="REFLECT"),
    raw("MirrorPad", input=floats(3), paddings=[[3, 0]], mode="REFLECT", raises=True),
    raw("MirrorPadGrad", input=floats(6, 7), paddings=[[2, 1], [0, 3]], mode="REFLECT"),
    raw("DepthToSpace", input=floats(2, 2, 3, 8), block_size=2),
    raw("SpaceToDepth", input=ints(2, 3, 6, 2), block_size=3),
    raw("SpaceToBatchND", input=floats(2, 3, 4, 2), block_shape=[2, 3], paddings=[[1, 0], [1, 1]]),
    raw("BatchToSpaceND", input=floats(12, 2, 2, 3), block_shape=[2, 3], crops=[[1, 0], [1, 2]]),
    raw("SpaceToBatch", input=floats(1, 3, 4, 2), paddings=[[1, 0], [0, 0]], block_size=2),
    raw("BatchToSpace", input=floats(8, 2, 1, 2), crops=[[1, 0], [0, 0]], block_size=2),
]

MORE = [
    raw("Transpose", x=floats(2, 3), perm=i32([1, 1]), raises=True),
    raw("ReverseV2", tensor=bools(2, 3), axis=i32([-1])),
    raw("ReverseV2", tensor=floats(2, 3), axis=fixed([1, -1]), raises=True),
    raw("ReverseSequence", input=floats(2, 3), seq_lengths=i32([1, 4]), seq_dim=1, raises=True),
    raw("Roll", input=ints(3, 5), shift=i64([-12, 4, 1]), axis=i32([1, -2, 1])),
    raw("Roll", input=floats(0, 2), shift=fixed([1]), axis=[0]),
    raw("Tile", input=bools(2, 3), multiples=i64([2, 3])),
    raw("Tile", input=floats(2, 3), multiples=i32([0, 3])),
    raw("Tile", input=floats(2), multiples=i32([-1]), raises=True),
    raw("BroadcastTo", input=floats(3), shape=fixed([4]), raises=True),
    raw("Pad", input=ints(0, 3), paddings=i64([[1, 1], [0, 2]])),
    raw("PadV2", input=floats(2, 2), paddings=[[1, 2], [0, 1]], constant_values=-np.inf),
    raw("Pad", input=floats(2), paddings=i32([[-1, 1]]), raises=True),
    raw("MirrorPad", input=ints(3, 4), paddings=i32([[3, 0], [1, 4]]), mode="SYMMETRIC"),
    raw("MirrorPadGrad", input=floats(6, 9), paddings=i32([[3, 0], [1, 4]]), mode="SYMMETRIC"),
    raw("DepthToSpace", input=floats(1, 2, 3, 6), block_size=2, raises=True),
    raw("SpaceToDepth", input=floats(1, 3, 4, 2), block_size=2, raises=True),
    raw("SpaceToBatchND", input=floats(2, 5), block_shape=[3], paddings=i32([[0, 1]]), label="fed-paddings"),
    raw("SpaceToBatchND", input=floats(2, 5), block_shape=fixed([3]), paddings=i32([[0, 1]])),
    raw("SpaceToBatchND", input=floats(2, 5), block_shape=[3], paddings=[[0, 0]], raises=True),
    raw("BatchToSpaceND", input=floats(6, 2, 2), block_shape=fixed([3]), crops=i32([[1, 1]])),
    raw("BatchToSpaceND", input=floats(4, 2), block_shape=fixed([0]), crops=[[0, 0]], raises=True),
]

test_op = table(CASES)
test_more = pytest.mark.slow(table(MORE))


@pytest.mark.parametrize("op", ["DepthToSpace", "SpaceToDepth"])
def test_channels_first_is_channels_last_transposed(op):
    """TensorFlow has this layout only on GPUs."""
    x, apply = floats(2, 4, 6, 8), getattr(tf.raw_ops, op)
    with tf.Graph().as_default() as graph:
        fed = tf.compat.v1.placeholder("float32", [None] * 4)
        y = apply(input=fed, block_size=2, data_format="NCHW")
    got = run_compiled(graph.as_graph_def(), {fed.name: x.transpose(0, 3, 1, 2)}, [y.name], "llvm")
    assert_same(got, [apply(input=x, block_size=2).numpy().transpose(0, 3, 1, 2)])
