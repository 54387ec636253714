"""Models that take raw features, each with a way to make up a batch of its inputs."""

import contextlib
import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

_rng = np.random.default_rng(0)
_LETTERS = np.array([*"abcdefghijklmnopqrstuvwxyz"])


@dataclass(frozen=True)
class Served:
    # A tf.function with an input signature, and what it captures.
    function: Any
    owner: Any
    batch: Callable[[int], list[np.ndarray]]


def words(count: int) -> np.ndarray:
    distinct = {"".join(_rng.choice(_LETTERS, _rng.integers(2, 11))) for _ in range(count)}
    return np.array([word.encode() for word in sorted(distinct)], object)


def feature_space() -> Served:
    """Keras's FeatureSpace over numbers, categories, hashes and a cross, before a small network."""
    import keras
    import tensorflow as tf

    cities, jobs, kinds = words(1000), words(30), keras.utils.FeatureSpace

    def columns(size: int) -> dict[str, np.ndarray]:
        return {
            "age": _rng.uniform(18, 90, size).astype("float32"),
            "city": _rng.choice(cities, size),
            "income": _rng.normal(5e4, 1e4, size).astype("float32"),
            "job": _rng.choice(jobs, size),
            "rooms": _rng.integers(1, 9, size),
            "user": _rng.integers(0, 10**9, size),
        }

    features = {
        "age": kinds.float_discretized(10),
        "city": kinds.string_hashed(64),
        "income": kinds.float_normalized(),
        "job": kinds.string_categorical(),
        "rooms": kinds.integer_categorical(),
        "user": kinds.integer_hashed(64),
    }
    space = kinds(features, crosses=[kinds.cross(("age", "job"), 64)])
    with contextlib.redirect_stdout(io.StringIO()):  # Keras draws progress bars.
        space.adapt(tf.data.Dataset.from_tensor_slices(columns(256)).batch(256))
    hidden = keras.layers.Dense(32, "relu")(space.get_encoded_features())
    network = keras.Model(space.get_inputs(), keras.layers.Dense(1, "sigmoid")(hidden))
    specs = [tf.TensorSpec([None, 1], x.dtype, name) for name, x in columns(1).items()]

    @tf.function(input_signature=specs)
    def serve(age: Any, city: Any, income: Any, job: Any, rooms: Any, user: Any) -> Any:
        return network(dict(zip(features, (age, city, income, job, rooms, user), strict=True)))

    return Served(serve, network, lambda size: [x[:, None] for x in columns(size).values()])


def text_classifier() -> Served:
    """TextVectorization of reviews of about 40 words, an embedding, and the name of the likeliest class."""
    import keras
    import tensorflow as tf

    vocabulary = words(20000)
    spellings = np.concatenate([vocabulary, [word.title() + b"," for word in vocabulary[:2000]], words(2000)])
    vectorise = keras.layers.TextVectorization(
        vocabulary=[x.decode() for x in vocabulary], output_sequence_length=64
    )
    layers = [keras.layers.Embedding(len(vocabulary) + 2, 32), keras.layers.GlobalAveragePooling1D()]
    network = keras.Sequential(
        [keras.Input([1], dtype="string"), vectorise, *layers, keras.layers.Dense(3, "softmax")]
    )

    @tf.function(input_signature=[tf.TensorSpec([None, 1], tf.string, "text")])
    def serve(text: Any) -> Any:
        scores = network(text)
        return scores, tf.gather(["bad", "neutral", "good"], tf.argmax(scores, 1))

    def batch(size: int) -> list[np.ndarray]:
        return [
            np.array(
                [[b" ".join(_rng.choice(spellings, _rng.integers(10, 70)))] for _ in range(size)], object
            )
        ]

    return Served(serve, network, batch)


def wide_and_deep() -> Served:
    """Feature columns on serialised tf.Examples, as an estimator exported them."""
    import tensorflow as tf
    import tf_keras

    column, items, jobs = tf.feature_column, words(5000), words(30)
    numbers = [column.numeric_column(name) for name in ("age", "hours", "gain")]
    job = column.categorical_column_with_vocabulary_list("job", jobs.tolist())
    history = column.categorical_column_with_hash_bucket("history", 10000)
    ages = column.bucketized_column(numbers[0], [*range(20, 80, 10)])
    crossed = column.crossed_column([ages, "job"], 1000)
    wide = [column.embedding_column(x, 1, combiner="sum") for x in (ages, job, crossed)]
    deep = [*numbers, column.indicator_column(job), column.embedding_column(history, 16)]
    spec, layers = column.make_parse_example_spec(wide + deep), tf_keras.layers
    owner = tf.Module()
    owner.wide, owner.deep = layers.DenseFeatures(wide), layers.DenseFeatures(deep)
    owner.tower = tf_keras.Sequential([layers.Dense(64, "relu"), layers.Dense(32, "relu"), layers.Dense(1)])

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, "examples")])
    def serve(examples: Any) -> Any:
        parsed = tf.io.parse_example(examples, spec)
        return tf.sigmoid(tf.reduce_sum(owner.wide(parsed), 1, True) + owner.tower(owner.deep(parsed)) / 50)

    def example() -> bytes:
        floats = {x.key: {"float_list": {"value": [_rng.uniform(18, 80)]}} for x in numbers}
        listed = {"job": _rng.choice(jobs, 1), "history": _rng.choice(items, _rng.integers(0, 10))}
        texts = {name: {"bytes_list": {"value": values.tolist()}} for name, values in listed.items()}
        return tf.train.Example(features={"feature": floats | texts}).SerializeToString()

    return Served(serve, owner, lambda size: [np.array([example() for _ in range(size)], object)])


MODELS = {"feature-space": feature_space, "text-classifier": text_classifier, "wide-and-deep": wide_and_deep}
