"""One compiled model against TensorFlow on many inputs, among them those on which it fails."""

import numpy as np
import tensorflow as tf

import tvm_tf_frontend as ttf

from ..ops.harness import strings

TEXTS = tf.TensorSpec([None], tf.string)


def compiled(function, *specs, **options):
    traced = tf.function(lambda *x: tf.nest.flatten(function(*x), True), autograph=False)
    return ttf.compile(traced.get_concrete_function(*specs or [TEXTS]), **options)


def outcome(call, *arguments):
    """Each result's shape and its exact content, or None for an error."""
    try:
        results = tf.nest.flatten(call(*arguments), expand_composites=True)
    except (tf.errors.OpError, UnicodeDecodeError, ttf.RunError):  # an error that quotes the input
        return None
    arrays = [x.numpy() if tf.is_tensor(x) else x for x in results]
    arrays = [np.array(x, object) if isinstance(x, bytes) else np.asarray(x) for x in arrays]
    return [(x.shape, x.tolist() if x.dtype == object else x.tobytes()) for x in arrays]


def assert_agree(function, model, calls):
    """Returns how many of the calls succeeded."""
    answered = 0
    for arguments in calls:
        expected = outcome(function, *map(tf.constant, arguments))
        assert outcome(model, *arguments) == expected, arguments
        answered += expected is not None
    return answered


def assert_agree_on(function, texts):
    """All at once. If they differ, one by one, to show where."""
    model, texts = compiled(function), strings(texts)
    expected = outcome(function, tf.constant(texts))
    assert expected is not None
    if outcome(model, texts) != expected:
        assert_agree(function, model, ([texts[k : k + 1]] for k in range(len(texts))))
        raise AssertionError("they differ only as a batch")


def random_texts(rng, pieces, count, longest):
    pieces = strings(pieces).tolist()
    return [b"".join(rng.choices(pieces, k=rng.randint(0, longest))) for _ in range(count)]


def mutated(rng, data):
    """With a few bytes changed, dropped, added or repeated."""
    data = bytearray(data)
    for _ in range(rng.randint(0, 3)):
        start = rng.randint(0, len(data))
        end = min(start + rng.choice([0, 1, 1, 1, 2, 5, 1000]), len(data))
        byte = rng.choice([0, 1, 2, 8, 10, 13, 18, 26, 127, 128, 255, rng.randrange(256)])
        data[start:end] = rng.choice(
            [b"", bytes([byte]), bytes([byte]), bytes([byte]) * 5, data[start:end] * 2]
        )
    return bytes(data)
