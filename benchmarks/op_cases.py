"""Ops of each family, which is a file of `tvm_tf_frontend/rules`, at sizes that models use."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

ops = tf.raw_ops
_rng = np.random.default_rng(0)


@dataclass(frozen=True)
class Case:
    family: str
    name: str
    function: Callable[..., Any]
    operands: tuple[np.ndarray, ...]
    is_dynamic: bool  # whether it is compiled with every dim unknown


def case(
    family: str, name: str, function: Callable[..., Any], *operands: np.ndarray, dynamic: bool = False
) -> Case:
    return Case(family, name + ", unknown dims" * dynamic, function, operands, dynamic)


def floats(*shape: int, low: float = -2, high: float = 2) -> np.ndarray:
    return _rng.uniform(low, high, shape).astype("float32")


def ints(*shape: int, high: int, dtype: str = "int32") -> np.ndarray:
    return _rng.integers(0, high, shape).astype(dtype)


def cases() -> Iterator[Case]:
    for group in (_elementwise, _movement, _layers, _images, _signals, _searches, _sparse, _state):
        yield from group()


def _elementwise() -> Iterator[Case]:
    x, y, positive = floats(1024, 1024), floats(1024, 1024), floats(1024, 1024, low=0.1)
    yield case("activations", "Elu", tf.nn.elu, x)
    yield case("activations", "Softplus", tf.nn.softplus, x)
    yield case("basic", "CheckNumerics", lambda x: tf.debugging.check_numerics(x, "x") + 1, x)
    yield case("binary", "Add", tf.add, x, y)
    yield case("binary", "Add", tf.add, x, y, dynamic=True)
    yield case("binary", "Add of a column", tf.add, x, floats(1024, 1), dynamic=True)
    yield case("binary", "Mul by 3 channels", tf.multiply, floats(512, 512, 3), floats(1, 1, 3), dynamic=True)
    pixels = floats(512, 512, 3)
    yield case("binary", "Mul of images", tf.multiply, pixels, pixels + 1, dynamic=True)
    yield case("binary", "Pow", tf.pow, positive, y)
    yield case("binary", "Atan2", tf.atan2, x, y)
    yield case("casts", "Cast", lambda x: tf.cast(x, tf.float32), ints(1024, 1024, high=256, dtype="uint8"))
    yield case("logic", "Less", tf.less, x, y)
    yield case("logic", "Bucketize", lambda x: ops.Bucketize(input=x, boundaries=[*np.arange(-2, 2, 0.1)]), x)
    yield case("select", "SelectV2", tf.where, x > 0, x, y)
    yield case("select", "SelectV2", tf.where, x > 0, x, y, dynamic=True)
    yield case("special", "Lgamma", tf.math.lgamma, positive[:256])
    yield case("special", "Digamma", tf.math.digamma, positive[:256])
    yield case("special", "Erfinv", tf.math.erfinv, x[:256] / 2.1)
    yield case("unary", "Sin", tf.sin, 100 * x)
    yield case("unary", "Cos", tf.cos, 100 * x)
    yield case("unary", "Tanh", tf.tanh, x)
    yield case("unary", "Tanh, float64", tf.tanh, x[:256].astype("float64"))
    yield case("unary", "Exp, float64", tf.exp, x[:256].astype("float64"))
    yield case("unary", "Atan", tf.atan, x)
    yield case("quantization", "FakeQuant", tf.quantization.fake_quant_with_min_max_args, x)
    yield case(
        "quantized", "QuantizeV2", lambda x: _bytes(tf.quantization.quantize(x, -2, 2, tf.qint8)[0]), x
    )
    yield case(
        "random", "StatelessRandomNormal", partial(tf.random.stateless_normal, [2**20]), ints(2, high=9)
    )


def _bytes(quantised: Any) -> Any:
    return tf.bitcast(quantised, tf.int8)


def _movement() -> Iterator[Case]:
    x, image, ids = floats(1024, 1024), floats(8, 56, 56, 64), ints(2**14, high=2**16)
    yield case("creation", "OneHot", lambda i: tf.one_hot(i, 1000), ints(1024, high=1000))
    yield case("diagonals", "MatrixBandPart", lambda x: tf.linalg.band_part(x, -1, 0), x)
    yield case("gathering", "GatherV2", tf.gather, floats(2**16, 64), ids)
    yield case(
        "gathering", "ScatterNd", partial(tf.scatter_nd, shape=[2**16, 64]), ids[:, None], floats(2**14, 64)
    )
    yield case("rearranging", "Transpose", lambda x: tf.transpose(x, [0, 3, 1, 2]), image)
    yield case(
        "rearranging", "MirrorPad", lambda x: tf.pad(x, [[0, 0], [2, 2], [2, 2], [0, 0]], "REFLECT"), image
    )
    yield case(
        "shapes", "Reshape and Neg", lambda x: -tf.reshape(x, [tf.shape(x)[0], -1]), image, dynamic=True
    )
    yield case("slicing", "ConcatV2", lambda x, y: tf.concat([x, y], -1), image, image + 1)
    yield case("slicing", "StridedSlice", lambda x: x[:, ::2, 1:], image)


def _layers() -> Iterator[Case]:
    x, image, weights = floats(1024, 1024), floats(4, 56, 56, 64), floats(3, 3, 64, 64)
    yield case("convolution", "Conv2D", lambda x: tf.nn.conv2d(x, weights, 1, "SAME"), image)
    padded = partial(ops.FusedPadConv2D, paddings=[[0, 0], [1, 1], [1, 1], [0, 0]], mode="REFLECT")
    convolve = partial(padded, filter=weights, strides=[1] * 4, padding="VALID")
    yield case("fused", "FusedPadConv2D", lambda x: convolve(input=x), image[:1])
    yield case("products", "MatMul", tf.matmul, x[:256], x)
    yield case("pooling", "MaxPool", lambda x: tf.nn.max_pool2d(x, 3, 2, "SAME"), image)
    normalise = tf.compat.v1.nn.fused_batch_norm
    yield case("normalization", "FusedBatchNorm", lambda *x: normalise(*x)[0], image, floats(64), floats(64))
    yield case("normalization", "LRN", tf.nn.local_response_normalization, image)
    yield case("reductions", "Softmax", tf.nn.softmax, x)
    yield case("reductions", "Sum", lambda x: tf.reduce_sum(x, 0), x)
    yield case("reductions", "ArgMax", lambda x: tf.argmax(x, 1), x)
    yield case("reductions", "Cumsum", lambda x: tf.cumsum(x, 1), x)
    yield case("recurrent", "BlockLSTM", _lstm(floats(256, 512) / 20), floats(50, 16, 128), floats(16, 128))
    matrices = floats(16, 128, 128) / 128 + np.eye(128, dtype="float32")
    yield case("linalg", "Cholesky", tf.linalg.cholesky, matrices @ matrices.swapaxes(1, 2))
    yield case("linalg", "MatrixInverse", tf.linalg.inv, matrices)


def _lstm(weights: np.ndarray) -> Callable[..., Any]:
    peephole, bias = np.zeros(128, "float32"), np.zeros(512, "float32")
    layer = partial(
        ops.BlockLSTM, seq_len_max=50, w=weights, wci=peephole, wcf=peephole, wco=peephole, b=bias
    )
    return lambda x, state: layer(x=x, cs_prev=state, h_prev=state).h


def _images() -> Iterator[Case]:
    image = floats(1, 480, 640, 3, low=0, high=1)
    yield case("colour", "RGBToHSV", tf.image.rgb_to_hsv, image)
    for method in ("bilinear", "bicubic", "lanczos3"):
        yield case(
            "resize", f"resize, {method}", partial(tf.image.resize, size=[600, 800], method=method), image
        )
    yield case("resize", "resize down, bicubic", lambda x: tf.image.resize(x, [224, 224], "bicubic"), image)
    window = {"sizes": [1, 16, 16, 1], "strides": [1, 8, 8, 1], "rates": [1] * 4, "padding": "VALID"}
    yield case("patches", "ExtractImagePatches", partial(tf.image.extract_patches, **window), image)
    corners = floats(2000, 2, low=0, high=0.8)
    boxes = np.hstack([corners, corners + floats(2000, 2, low=0.05, high=0.2)])
    crop = partial(tf.image.crop_and_resize, box_indices=[0] * 100, crop_size=[14, 14])
    yield case("warping", "CropAndResize", crop, floats(1, 50, 50, 64), boxes[:100])
    suppress = partial(tf.image.non_max_suppression, max_output_size=300)
    yield case("suppression", "NonMaxSuppressionV3", suppress, boxes, floats(2000))


def _signals() -> Iterator[Case]:
    for length in (1024, 400, 1009):
        z = floats(256, length) + 1j * floats(256, length)
        if length == 1024:
            yield case("spectral", f"FFT of {length}", tf.signal.fft, z)
        yield case("spectral", f"FFT of {length}", tf.signal.fft, z, dynamic=True)
    yield case("spectral", "RFFT of 512", tf.signal.rfft, floats(1000, 512))
    spectrogram = partial(ops.AudioSpectrogram, window_size=400, stride=160)
    yield case("audio", "AudioSpectrogram", lambda x: spectrogram(input=x), floats(160_000, 1))
    lengths = np.full(32, 200, "int32")
    decode = partial(ops.CTCGreedyDecoder, sequence_length=lengths, merge_repeated=True)
    yield case("ctc", "CTCGreedyDecoder", lambda x: decode(inputs=x), floats(200, 32, 100))


def _searches() -> Iterator[Case]:
    x, ids = floats(2**18), ints(2**18, high=2**40, dtype="int64")
    yield case("searching", "Unique, all distinct", tf.unique, ids)
    yield case("searching", "Unique, 1,000 distinct", tf.unique, ids % 1000)
    yield case("searching", "sort", tf.sort, x)
    yield case("searching", "argsort of rows", tf.argsort, x.reshape(-1, 256))
    yield case("searching", "TopKV2", lambda x: tf.nn.top_k(x, 50), x.reshape(8, -1))
    yield case("searching", "Where", tf.where, x.reshape(512, -1) > 0)
    yield case("searching", "LowerBound", tf.searchsorted, np.sort(x), x[: 2**16])
    keys = _rng.permutation(np.unique(ints(10**6, high=2**40, dtype="int64")))
    entries = tf.lookup.KeyValueTensorInitializer(keys, np.arange(keys.size))
    table, queries = tf.lookup.StaticHashTable(entries, -1), np.concatenate([keys[:90_000], ids[:10_000]])
    yield case("tables", "LookupTableFindV2", table.lookup, _rng.permutation(queries))
    yield case(
        "counting", "Bincount", lambda x: ops.Bincount(arr=x, size=1000, weights=[]), ints(2**20, high=1000)
    )


def _sparse() -> Iterator[Case]:
    count, height = 2**15, 4096
    rows, ids = np.sort(ints(count, high=height, dtype="int64")), ints(count, high=10**5, dtype="int64")
    indices = np.stack([rows, np.arange(count) - np.searchsorted(rows, rows)], 1)
    data, embeddings = floats(count, 64), floats(10**5, 64)

    def sparse(indices: Any, values: Any) -> Any:
        return tf.SparseTensor(indices, values, [height, 64])

    def embed(embeddings: Any, indices: Any, ids: Any) -> Any:
        return tf.nn.safe_embedding_lookup_sparse(embeddings, sparse(indices, ids))

    def multiply(indices: Any, values: Any, dense: Any) -> Any:
        return tf.sparse.sparse_dense_matmul(sparse(indices, values), dense)

    yield case("sparse", "safe_embedding_lookup_sparse", embed, embeddings, indices, ids)
    yield case("sparse", "SparseTensorDenseMatMul", multiply, indices, floats(count), floats(64, 128))
    yield case("segments", "SegmentSum", tf.math.segment_sum, data, rows)
    yield case("segments", "SparseSegmentMean", tf.sparse.segment_mean, embeddings, ids, rows)
    unsorted = partial(tf.math.unsorted_segment_sum, num_segments=height)
    yield case("segments", "UnsortedSegmentSum", unsorted, data, _rng.permutation(rows))
    yield case(
        "segments",
        "DynamicPartition",
        partial(tf.dynamic_partition, num_partitions=4),
        data,
        ints(count, high=4),
    )
    splits = np.searchsorted(rows, np.arange(height + 1))
    ragged = partial(tf.RaggedTensor.from_row_splits, validate=False)
    yield case("ragged", "RaggedTensorToTensor", lambda *x: ragged(*x).to_tensor(), data, splits)
    chosen = ints(4 * height, high=height)
    yield case(
        "ragged", "RaggedGather", lambda x, s, i: tf.gather(ragged(x, s), i).values, ids, splits, chosen
    )


def _state() -> Iterator[Case]:
    variable, steps = tf.Variable(floats(2**16, 64)), floats(256, 4096)
    yield case("variables", "ResourceGather", variable.sparse_read, ints(2**14, high=2**16))
    yield case("tensor_list", "scan", lambda x: tf.scan(tf.add, x), steps)

    def through_array(x: Any) -> Any:
        handle, flow = ops.TensorArrayV3(size=256, dtype=tf.float32)
        flow = ops.TensorArrayScatterV3(handle=handle, indices=tf.range(256), value=x, flow_in=flow)
        return ops.TensorArrayGatherV3(
            handle=handle, indices=tf.range(256)[::-1], flow_in=flow, dtype=tf.float32
        )

    yield case("tensor_array", "TensorArrayScatterV3 and GatherV3", through_array, steps)
