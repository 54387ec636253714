"""Workloads of other kinds than classifiers: long sequences, signals, sparse features, boxes and training."""

from typing import Any

import numpy as np

from .recipes import Workload, from_function, from_keras, normal


def long_encoder(length: int = 2048, unknown: int = 0) -> Workload:
    """Narrow and long, so that attention is most of the work."""
    width, heads, vocabulary = 256, 4, 8000

    def build(keras: Any) -> Any:
        layers = keras.layers
        tokens = keras.Input([None], dtype="int32")
        # At the default scale every score is near 0, and attention is a plain mean.
        x = layers.Embedding(vocabulary, width, keras.initializers.RandomNormal(stddev=4))(tokens)
        for _ in range(2):
            x = layers.LayerNormalization()(x + layers.MultiHeadAttention(heads, width // heads)(x, x))
            hidden = layers.Dense(4 * width, activation="gelu")(x)
            x = layers.LayerNormalization()(x + layers.Dense(width)(hidden))
        return keras.Model(tokens, x)

    tokens = np.random.default_rng(0).integers(1, vocabulary, (1, length), np.int32)
    return from_keras(build, {"tokens": tokens}, unknown)


def unet(size: int = 192) -> Workload:
    def build(keras: Any) -> Any:
        layers = keras.layers

        def block(x: Any, channels: int) -> Any:
            for _ in range(2):
                x = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(channels, 3, padding="same")(x)))
            return x

        x = image = keras.Input([size, size, 3])
        skips = []
        for channels in (16, 32, 64):
            skips.append(block(x, channels))
            x = layers.MaxPooling2D()(skips[-1])
        x = block(x, 128)
        for skip in reversed(skips):
            channels = skip.shape[-1]
            upsampled = layers.Conv2DTranspose(channels, 2, strides=2)(x)
            x = block(layers.Concatenate()([upsampled, skip]), channels)
        return keras.Model(image, layers.Conv2D(4, 1)(x))

    return from_keras(build, {"image": normal(1, size, size, 3)})


def recommender(batch: int = 512) -> Workload:
    """Each sparse feature is a bag of raw ids, padded with 0. A table maps an id to its embedding's row."""
    import keras
    import tensorflow as tf

    features, vocabulary, width, longest = ("viewed", "bought", "searched"), 100_000, 32, 40
    rng = np.random.default_rng(0)
    ids = 1 + rng.choice(2**40, vocabulary + vocabulary // 10, replace=False)  # the last are unknown
    table = tf.lookup.StaticHashTable(
        tf.lookup.KeyValueTensorInitializer(ids[:vocabulary], np.arange(vocabulary)), default_value=-1
    )
    embeddings = [tf.Variable(normal(vocabulary, width, seed=seed)) for seed in range(len(features))]
    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(units, activation="relu") for units in (256, 128)]
    network = keras.Sequential([keras.Input([13 + len(features) * width]), *hidden, keras.layers.Dense(1)])

    def embed(bags: Any, embedding: Any) -> Any:
        rows = table.lookup(tf.sparse.from_dense(bags))
        return tf.nn.safe_embedding_lookup_sparse(embedding, rows, combiner="mean")

    def forward(dense: Any, *sparse: Any) -> list[Any]:
        return [network(tf.concat([dense, *map(embed, sparse, embeddings)], 1))]

    def draw_bags() -> np.ndarray:
        lengths = rng.integers(0, longest, (batch, 1), endpoint=True)
        return np.where(np.arange(longest) < lengths, rng.choice(ids, (batch, longest)), 0)

    return from_function(forward, {"dense": normal(batch, 13)} | {name: draw_bags() for name in features})


def audio(seconds: int = 30) -> Workload:
    """A speech model's front end: 80 log-mel bins for windows of 25 ms, every 10 ms."""
    import tensorflow as tf

    rate, fft_length = 16_000, 512
    filters = tf.signal.linear_to_mel_weight_matrix(80, fft_length // 2 + 1, rate, 80, 7600).numpy()

    def forward(samples: Any) -> list[Any]:
        spectrum = tf.signal.stft(samples, frame_length=400, frame_step=160, fft_length=fft_length)
        return [tf.math.log(tf.square(tf.abs(spectrum)) @ filters + 1e-6)]

    return from_function(forward, {"samples": 0.1 * normal(1, seconds * rate)})


def detector(classes: int = 80) -> Workload:
    """What follows a one-stage detector's network: box decoding, top-k, and suppression within each class."""
    import tensorflow as tf

    anchors = _anchors()
    centres, sizes = anchors[:, :2], anchors[:, 2:]

    def forward(offsets: Any, logits: Any) -> list[Any]:
        centre, half = centres + 0.1 * offsets[:, :2] * sizes, tf.exp(0.2 * offsets[:, 2:]) * sizes / 2
        boxes = tf.clip_by_value(tf.concat([centre - half, centre + half], 1), 0, 1)
        best, candidates = tf.math.top_k(tf.reduce_max(logits, 1), 1000)
        boxes, scores = tf.gather(boxes, candidates), tf.sigmoid(best)
        labels = tf.argmax(tf.gather(logits, candidates), 1, tf.int32)
        # Moved apart by class, boxes suppress only those of their own.
        kept, _ = tf.raw_ops.NonMaxSuppressionV4(
            boxes=boxes + 2 * tf.cast(labels, tf.float32)[:, None],
            scores=scores,
            max_output_size=100,
            iou_threshold=0.5,
            score_threshold=0.05,
            pad_to_max_output_size=True,
        )
        return [tf.gather(x, kept) for x in (boxes, scores, labels)]

    logits = _object_logits(anchors, classes)
    return from_function(forward, {"offsets": normal(len(anchors), 4), "logits": logits})


def _anchors() -> np.ndarray:
    """Rows of (y, x, height, width): three aspect ratios in each cell of three grids."""
    return np.float32(
        [
            [(y + 0.5) / cells, (x + 0.5) / cells, 4 * aspect / cells, 4 / aspect / cells]
            for cells in (80, 40, 20)
            for y, x in np.ndindex(cells, cells)
            for aspect in (0.7, 1, 1.4)
        ]
    )


def _object_logits(anchors: np.ndarray, classes: int, objects: int = 40) -> np.ndarray:
    """Low, except around some objects, so that there are overlapping boxes to suppress."""
    rng = np.random.default_rng(0)
    logits = normal(len(anchors), classes) - 7
    for anchor in rng.choice(anchors, objects):
        distance = np.abs((anchors - anchor) / np.tile(anchor[2:], 2)).sum(1)
        logits[:, rng.integers(classes)] += 9 * np.exp(-distance)
    return logits


def training(batch: int = 32) -> Workload:
    """A step of SGD on a small convolutional network: from the weights to the loss and the new weights."""
    import tensorflow as tf

    def loss_of(images: Any, labels: Any, weights: tuple[Any, ...]) -> Any:
        *convolutions, hidden, last = zip(weights[::2], weights[1::2], strict=True)
        x = images
        for kernel, bias in convolutions:
            x = tf.nn.relu(tf.nn.bias_add(tf.nn.conv2d(x, kernel, 1, "SAME"), bias))
            x = tf.nn.max_pool2d(x, 2, 2, "VALID")
        x = tf.nn.relu(tf.reshape(x, [batch, -1]) @ hidden[0] + hidden[1])
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, x @ last[0] + last[1]))

    def step(images: Any, labels: Any, *weights: Any) -> list[Any]:
        with tf.GradientTape() as tape:
            tape.watch(weights)
            loss = loss_of(images, labels, weights)
        pairs = zip(weights, tape.gradient(loss, weights), strict=True)
        return [loss, *(weight - 0.1 * gradient for weight, gradient in pairs)]

    feeds = {
        "images": normal(batch, 32, 32, 3),
        "labels": np.random.default_rng(0).integers(0, 10, batch, np.int32),
    }
    for layer, shape in enumerate([(3, 3, 3, 32), (3, 3, 32, 64), (8 * 8 * 64, 128), (128, 10)]):
        feeds[f"kernel{layer}"] = normal(*shape) * np.float32(np.prod(shape[:-1]) ** -0.5)
        feeds[f"bias{layer}"] = 0.01 * normal(shape[-1])
    return from_function(step, feeds)


def decoder(tokens: int = 64) -> Workload:
    """Greedy generation by four transformer layers of width 384, whose caches grow by concatenation."""
    import tensorflow as tf

    width, heads, vocabulary = 384, 6, 8000
    embedding = tf.constant(normal(vocabulary, width) / np.float32(width**0.5))
    positions = tf.constant(normal(tokens, width))
    shapes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    layers = [[tf.constant(normal(*x, seed=n) / np.float32(x[0] ** 0.5)) for x in shapes] for n in range(4)]

    def normalised(x: Any) -> Any:
        return x * tf.math.rsqrt(tf.reduce_mean(tf.square(x), -1, True) + 1e-6)

    def layer(x: Any, weights: Any, keys: Any, values: Any) -> tuple[Any, Any]:
        query, key, value = tf.unstack(tf.reshape(normalised(x) @ weights[0], [3, 1, heads, 1, -1]))
        keys, values = tf.concat([keys, key], 2), tf.concat([values, value], 2)
        attended = tf.nn.softmax(tf.matmul(query, keys, transpose_b=True) / 8) @ values
        x += tf.reshape(attended, [1, width]) @ weights[1]
        return x + tf.nn.gelu(normalised(x) @ weights[2], True) @ weights[3], [keys, values]

    def step(text: Any, caches: Any) -> tuple[Any, Any]:
        x, later = tf.gather(embedding, text[-1:]) + positions[tf.size(text) - 1], []
        for weights, cache in zip(layers, caches, strict=True):
            x, cache = layer(x, weights, *cache)
            later.append(cache)
        logits = tf.matmul(normalised(x), embedding, transpose_b=True)
        return tf.concat([text, tf.argmax(logits, 1, tf.int32)], 0), later

    def forward(first: Any) -> list[Any]:
        empty = [[tf.zeros([1, heads, 0, width // heads])] * 2 for _ in layers]
        growing = [[tf.TensorShape([1, heads, None, width // heads])] * 2 for _ in layers]
        shapes = (tf.TensorShape([None]), growing)
        return [tf.while_loop(lambda text, _: tf.size(text) <= tokens, step, (first, empty), shapes)[0]]

    return from_function(forward, {"first": np.int32([17])})
