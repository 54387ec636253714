"""TensorFlow's Python functions as people call them. Most expand to many ops, with asserts and branches."""

import numpy as np
import pytest
import tensorflow as tf

from .dialects import in_tf1
from .harness import bools, case, fixed, floats, ints, seed, table

seed(__name__)
v1, n, F = tf.compat.v1, np.int32, tf.float32
IMAGE, IMAGES, MATRIX, VECTOR = (
    floats(9, 8, 3, low=0, high=1),
    floats(2, 9, 8, 3, low=0, high=1),
    floats(4, 5),
    floats(7),
)
FILTER, IDS = floats(3, 3, 3, 4), n([3, 0, 0, 2, 1])
BOXES = np.sort(floats(6, 2, 2, low=0, high=1), 1).reshape(6, 4)


def idiom(label, build, *operands, **options):
    return case("Identity", build, *operands, label=label, **options)


def with_channels(x):
    return tf.ensure_shape(x, [None] * (x.shape.rank - 1) + [3])


def gradient(label, function, *operands, dialect=lambda build: build):
    def build(*xs):
        gradients = tf.gradients(tf.reduce_sum(tf.square(function(*xs))), xs)
        return [tf.convert_to_tensor(g) for g in gradients if g is not None]

    return idiom(
        f"gradient_{label}", dialect(build), *operands, tolerance=1e-4
    )  # long sums, in another order


def ragged(values, lengths):
    return tf.RaggedTensor.from_row_lengths(values, lengths)


def greedy_decoder(table, steps):
    def step(i, token, tokens):
        token = tf.argmax(tf.nn.embedding_lookup(table, token)[:4], output_type=tf.int32)
        return i + 1, token, tokens.write(i, token)

    start = (0, 0, tf.TensorArray(tf.int32, 0, dynamic_size=True, element_shape=[]))
    return tf.while_loop(lambda i, token, _: (i < steps) & (token >= 0), step, start)[2].stack()


def loop_of_unknown_rank(x):
    shapes = [tf.TensorShape([]), tf.TensorShape(None)]
    return tf.while_loop(lambda i, _: i < 3, lambda i, v: [i + 1, tf.concat([v, v], 0)], [0, x], shapes)


def cases(x, y):
    return tf.case([(x[0] < y, lambda: x + 1), (x[1] < y, lambda: x * 2)], lambda: -x, exclusive=False)


def recurrent_by_hand(x, lengths, kernel):
    steps = tf.TensorArray(F, tf.shape(x)[1]).unstack(tf.transpose(x, [1, 0, 2]))

    def step(t, h, out):
        new = tf.tanh(tf.concat([steps.read(t), h], 1) @ kernel)
        h = v1.where(t < lengths, tf.ensure_shape(new, [None, 2]), h)
        return t + 1, h, out.write(t, h)

    start = (0, tf.zeros([tf.shape(x)[0], 2]), tf.TensorArray(F, tf.shape(x)[1]))
    shapes = (tf.TensorShape([]), tf.TensorShape([None, 2]), tf.TensorShape(None))
    _, h, out = tf.while_loop(lambda t, *_: t < tf.shape(x)[1], step, start, shapes)
    return h, out.stack()


RECURRENT = floats(2, 4, 3), n([4, 2]), floats(5, 2)
CASES = [
    idiom("moments", lambda x: tf.nn.moments(x, [0, 1]), IMAGES),
    idiom("l2_normalize", lambda x: tf.math.l2_normalize(x, 1), MATRIX),
    idiom("logsumexp", lambda x: tf.reduce_logsumexp(x, 1), MATRIX),
    idiom("norm", lambda x: (tf.norm(x), tf.norm(x, 1, 0), tf.math.reduce_std(x, 1)), MATRIX),
    idiom("count_nonzero", lambda x: tf.math.count_nonzero(x, 0), ints(4, 3, low=0, high=2)),
    idiom("clip_by_norm", lambda x: (tf.clip_by_norm(x, 1.0), tf.clip_by_global_norm([x, x], 1.0)), MATRIX),
    idiom("tensordot", lambda a, b: tf.tensordot(a, b, [[1, 2], [0, 1]]), floats(2, 3, 4), floats(3, 4, 2)),
    idiom("matvec", tf.linalg.matvec, MATRIX, floats(5)),
    idiom("eye_trace", lambda x: tf.linalg.trace(x + tf.eye(tf.shape(x)[0])), floats(3, 3)),
    idiom("eye_by_size", lambda a, b: tf.eye(a, b, dtype=tf.int32), n(3), n(4)),
    idiom("meshgrid", lambda a, b: tf.meshgrid(a, b), VECTOR, floats(3)),
    idiom("linspace", lambda a, k: tf.linspace(a, 3.0, k), floats(2), n(5)),
    idiom("repeat", lambda x, k: tf.repeat(x, k, axis=0), MATRIX, n([1, 0, 3, 2])),
    idiom("sort", lambda x: (tf.sort(x, 0), tf.argsort(x, direction="DESCENDING")), MATRIX),
    idiom("sort_integers", lambda x: tf.sort(x), ints(3, 6)),
    idiom("searchsorted", lambda a, b: tf.searchsorted(tf.sort(a), b), VECTOR, floats(4)),
    idiom("boolean_mask", lambda x, m: tf.boolean_mask(x, m, axis=1), MATRIX, bools(5)),
    idiom("sequence_mask", tf.sequence_mask, IDS),
    idiom(
        "gather_nd_batched",
        lambda x, i: tf.gather_nd(x, tf.ensure_shape(i, [None, 1]), batch_dims=1),
        MATRIX,
        ints(4, 1, low=0, high=5),
    ),
    idiom("gather_batched", lambda x, i: tf.gather(x, i, batch_dims=1), MATRIX, ints(4, 2, low=0, high=5)),
    idiom(
        "embedding_shards",
        lambda a, b, i: tf.nn.embedding_lookup([a, b], i, max_norm=1.0),
        MATRIX,
        floats(4, 5),
        IDS,
    ),
    idiom("bincount", lambda i: tf.math.bincount(i, minlength=6), IDS),
    idiom("confusion_matrix", lambda a, b: tf.math.confusion_matrix(a, b), IDS, IDS[::-1].copy()),
    idiom("segment_mean", lambda x, i: tf.math.unsorted_segment_mean(x, i, 5), floats(5, 2), IDS),
    idiom("slices_by_tensor", lambda x, i: (x[i:, ::-1], x[..., i], x[:-i, None]), MATRIX, n(1)),
    idiom("saturate_cast", lambda x: tf.saturate_cast(x * 200, tf.uint8), MATRIX),
    idiom(
        "gelu_silu",
        lambda x: (tf.nn.gelu(x), tf.nn.gelu(x, True), tf.nn.silu(x), tf.math.log_sigmoid(x)),
        MATRIX,
    ),
    idiom("softmax_axis", lambda x: (tf.nn.softmax(x, 1), tf.nn.log_softmax(x, 0)), IMAGE),
    idiom("sigmoid_loss", tf.nn.sigmoid_cross_entropy_with_logits, floats(4, 5, low=0, high=1), MATRIX),
    idiom(
        "softmax_loss",
        lambda a, b: tf.nn.softmax_cross_entropy_with_logits(tf.nn.softmax(a), b),
        IMAGE,
        floats(9, 8, 3),
    ),
    idiom("sparse_loss", tf.nn.sparse_softmax_cross_entropy_with_logits, ints(9, 8, low=0, high=3), IMAGE),
    idiom("huber_loss", lambda a, b: v1.losses.huber_loss(a, b), MATRIX, floats(4, 5)),
    idiom("dropout_off", lambda x, rate: tf.nn.dropout(x, rate), MATRIX, np.float32(0)),
    idiom("conv1d", lambda x, w: tf.nn.conv1d(x, w, 2, "SAME"), floats(2, 9, 3), floats(3, 3, 4)),
    idiom(
        "atrous_conv", lambda x, w: tf.nn.atrous_conv2d(with_channels(x), w, 2, "SAME"), IMAGES, fixed(FILTER)
    ),
    idiom(
        "separable_conv",
        lambda x, d, p: tf.nn.separable_conv2d(x, d, p, [1, 1, 1, 1], "SAME", dilations=[2, 2]),
        IMAGES,
        fixed(FILTER),
        floats(1, 1, 12, 2),
    ),
    idiom(
        "conv_transpose",
        lambda x, w: tf.nn.conv2d_transpose(x, w, tf.shape(x) * [1, 2, 2, 1], 2, "SAME"),
        IMAGES,
        floats(3, 3, 3, 3),
    ),
    idiom(
        "conv1d_transpose",
        lambda x, w: tf.nn.conv1d_transpose(x, w, [2, 18, 4], 2),
        floats(2, 9, 3),
        floats(3, 4, 3),
    ),
    idiom("dilated_pool", lambda x: tf.nn.pool(x, [2, 2], "MAX", dilations=[2, 2]), IMAGES),
    idiom("pool1d", lambda x: (tf.nn.max_pool1d(x, 2, 2, "SAME"), tf.nn.avg_pool1d(x, 3, 1, "SAME")), IMAGE),
    idiom(
        "erosion",
        lambda x, w: tf.nn.erosion2d(x, w, [1, 1, 1, 1], "SAME", "NHWC", [1, 1, 1, 1]),
        IMAGES,
        floats(2, 2, 3),
    ),
    *(
        idiom(
            f"resize_{method}",
            lambda x, size, m=method: tf.image.resize(x, size, m, antialias=True),
            IMAGES,
            n([5, 13]),
        )
        for method in ("bilinear", "nearest", "lanczos3", "area")
    ),
    idiom("resize_keeping_aspect", lambda x: tf.image.resize(x, [5, 12], preserve_aspect_ratio=True), IMAGE),
    idiom("resize_with_pad", lambda x: tf.image.resize_with_pad(x, 6, 12), IMAGE),
    idiom("crop_or_pad", lambda x, h: tf.image.resize_with_crop_or_pad(x, h, 12), IMAGE, n(5)),
    idiom("central_crop", lambda x: tf.image.central_crop(x, 0.5), IMAGES),
    idiom("flips", lambda x, k: tf.image.rot90(tf.image.flip_left_right(x), k), IMAGE, n(3)),
    idiom("standardization", tf.image.per_image_standardization, IMAGES),
    idiom(
        "colours",
        lambda x: (tf.image.rgb_to_grayscale(x), tf.image.rgb_to_yuv(x), tf.image.adjust_gamma(x, 2.0)),
        IMAGE,
    ),
    idiom("convert_dtype", lambda x: tf.image.convert_image_dtype(x, tf.uint8, saturate=True), IMAGE),
    idiom(
        "edges",
        lambda x: (tf.image.sobel_edges(x), tf.image.image_gradients(x), tf.image.total_variation(x)),
        IMAGES,
    ),
    idiom("psnr", lambda a, b: tf.image.psnr(a, b, 1.0), IMAGES, floats(2, 9, 8, 3)),
    idiom(
        "padded_suppression",
        lambda b, s: tf.image.non_max_suppression_padded(b, s, 4, 0.2, pad_to_max_output_size=True),
        BOXES,
        floats(6, low=0),
    ),
    idiom(
        "frames",
        lambda x: tf.signal.overlap_and_add(tf.signal.frame(x, 4, 2, pad_end=True), 2),
        floats(2, 11),
    ),
    idiom("stft", lambda x: tf.signal.inverse_stft(tf.signal.stft(x, 12, 4), 12, 4), floats(2, 40)),
    idiom("dct", lambda x: tf.signal.dct(x, norm="ortho"), MATRIX),
    idiom("fftshift", tf.signal.fftshift, MATRIX),
    idiom("logdet", lambda x: tf.linalg.logdet(x @ tf.transpose(x) + tf.eye(4)), MATRIX),
    idiom(
        "sparse_round_trip",
        lambda x: tf.sparse.to_dense(tf.sparse.transpose(tf.sparse.from_dense(tf.nn.relu(x)))),
        MATRIX,
    ),
    idiom(
        "sparse_embedding",
        lambda w, i: tf.nn.safe_embedding_lookup_sparse(w, tf.sparse.from_dense(i)),
        MATRIX,
        np.int64([[1, 0, 3], [0, 0, 0]]),
    ),
    idiom("ragged_padded", lambda x, k: ragged(x, k).to_tensor(), VECTOR, np.int64([3, 0, 4])),
    idiom(
        "ragged_reduced",
        lambda x, k: (tf.reduce_sum(ragged(x, k), 1), tf.reduce_max(ragged(x, k), 0)),
        VECTOR,
        np.int64([3, 0, 4]),
    ),
    idiom(
        "ragged_from_tensor",
        lambda x, k: tf.RaggedTensor.from_tensor(x, k)[1:, :2].flat_values,
        MATRIX,
        n([1, 5, 0, 3]),
    ),
    idiom(
        "ragged_concat",
        lambda x, k: tf.concat([ragged(x, k)] * 2, 1).to_tensor(),
        VECTOR,
        np.int64([3, 0, 4]),
    ),
    idiom("vectorized_map", lambda x: tf.vectorized_map(lambda row: row[:, None] * row, x), MATRIX),
    idiom("foldr", lambda x: tf.foldr(lambda a, b: a * 0.5 + b, x), MATRIX),
    *(
        idiom(f"{build.__name__}{suffix}", dialect(build), *operands)
        for build, operands in [
            (greedy_decoder, (MATRIX, n(6))),
            (loop_of_unknown_rank, (MATRIX,)),
            (cases, (VECTOR, floats())),
            (recurrent_by_hand, RECURRENT),
        ]
        for suffix, dialect in [("", lambda build: build), ("_tf1", in_tf1)]
    ),
    # Operands that list sizes, whose own length is unknown but follows from a rank.
    idiom("slice_by_vectors", tf.slice, MATRIX, n([1, 2]), n([2, -1])),
    idiom("tile_by_vector", tf.tile, MATRIX, n([2, 1])),
    idiom("pad_by_matrix", lambda x, p: (tf.pad(x, p), tf.pad(x, p, "REFLECT")), MATRIX, n([[1, 2], [0, 3]])),
    idiom("transpose_by_vector", tf.transpose, IMAGE, n([2, 0, 1])),
    idiom("split_by_vector", lambda x, k: tf.split(x, k, 1, num=2), MATRIX, n([2, -1])),
    idiom(
        "crop_by_vector",
        lambda x, b, size: tf.image.crop_and_resize(x, b, tf.zeros([6], tf.int32), size),
        IMAGES,
        BOXES,
        n([3, 4]),
    ),
    idiom(
        "space_to_batch",
        lambda x, block, p: tf.space_to_batch(x, block, p),
        IMAGES,
        fixed([2, 2]),
        n([[1, 0], [0, 0]]),
    ),
    gradient("dense", lambda x, w, c: tf.nn.relu(x @ w + c), MATRIX, floats(5, 3), floats(3)),
    gradient(
        "layer_norm",
        lambda x: (x - tf.reduce_mean(x, -1, True)) / tf.math.reduce_std(x, -1, True) * x,
        MATRIX,
    ),
    gradient("reductions", lambda x: tf.reduce_max(x, 0) * tf.reduce_prod(x, 0), MATRIX),
    gradient(
        "convolution",
        lambda x, w: tf.nn.max_pool2d(tf.nn.conv2d(x, w, 2, "SAME"), 2, 2, "SAME"),
        IMAGES,
        FILTER,
    ),
    gradient("embedding", lambda w, i: tf.gather(w, i) * 2, MATRIX, IDS),
    gradient("gather_columns", lambda w, i: tf.gather(w, i, axis=1), MATRIX, IDS),
    gradient(
        "movement", lambda x: tf.tile(tf.pad(tf.concat([x[1:], x], 0), [[1, 0], [0, 2]]), [2, 1]), MATRIX
    ),
    gradient(
        "attention",
        lambda q, k: tf.nn.softmax(tf.einsum("bqd,bkd->bqk", q, k)) @ k,
        floats(2, 3, 4),
        floats(2, 5, 4),
    ),
    gradient("where", lambda x, y: tf.where(x > 0, x**2, tf.maximum(y, x)), MATRIX, floats(5)),
    gradient("segments", lambda x, i: tf.math.unsorted_segment_sum(tf.cumsum(x), i, 4), floats(5, 2), IDS),
    gradient("top_k", lambda x: tf.math.top_k(x, 2).values, MATRIX),
    gradient("recurrent", lambda *xs: recurrent_by_hand(*xs)[1], *RECURRENT),
    gradient("recurrent_tf1", lambda *xs: recurrent_by_hand(*xs)[1], *RECURRENT, dialect=in_tf1),
]

test_op = pytest.mark.slow(table(CASES))
