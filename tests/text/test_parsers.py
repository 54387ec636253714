"""Damaged input gives TensorFlow's answer where it has one, and else a RunError."""

import random

import numpy as np
import pytest
import tensorflow as tf

import tvm_tf_frontend as ttf

from ..ops.harness import strings
from ..ops.test_strings import EXAMPLES, WAV, example
from .support import assert_agree, compiled, mutated

SCALAR = tf.TensorSpec([], tf.string)
FEATURES = {
    "f": tf.io.FixedLenFeature([2], tf.float32, [0.5, 0.25]),
    "n": tf.io.FixedLenSequenceFeature([], tf.int64, allow_missing=True),
    "s": tf.io.VarLenFeature(tf.string),
}
ROUNDS = [1500, pytest.param(30000, marks=pytest.mark.slow)]


def field(number, content):
    return bytes([number << 3 | 2, len(content)]) + content


def entry(*fields):
    return field(1, field(1, b"".join(fields)))


# Encodings that no library of today writes: numbers that are not packed, a value before its key, and so on.
ODD_EXAMPLES = [
    entry(field(1, b"f"), field(2, field(2, b"\x0dabcd\x0defgh"))),
    entry(field(2, field(3, b"\x08\x05\x08\xff\x01")), field(1, b"n")),
    EXAMPLES[0] + entry(field(1, b"f"), field(2, b"")) + entry(field(1, b"s"), field(2, b"")),
    b"\x10\x07\x19abcdefgh\x25abcd" + field(5, b"xyz") + EXAMPLES[0] + EXAMPLES[2],
]


@pytest.mark.parametrize("rounds", ROUNDS)
def test_examples(rounds):
    def parse(serialized):
        return tf.io.parse_example(serialized, FEATURES)

    rng = random.Random(rounds)
    calls = ([strings([mutated(rng, rng.choice([*EXAMPLES, *ODD_EXAMPLES]))])] for _ in range(rounds))
    assert rounds / 5 < assert_agree(parse, compiled(parse), calls) < rounds * 4 / 5


@pytest.mark.slow
def test_single_examples():
    def parse(serialized):
        return tf.io.parse_single_example(serialized, FEATURES)

    rng = random.Random(1)
    calls = ([strings(mutated(rng, rng.choice([*EXAMPLES, *ODD_EXAMPLES])))] for _ in range(10000))
    assert 2000 < assert_agree(parse, compiled(parse, SCALAR), calls) < 8000


def test_an_error_names_the_feature():
    model = compiled(lambda x: tf.io.parse_example(x, {"age": tf.io.FixedLenFeature([], tf.int64)}))
    problems = {
        "is required": {},
        "must be a list of int64": {"age": [1.5]},
        "must have 1 v": {"age": [1, 2]},
    }
    for problem, features in problems.items():
        with pytest.raises(ttf.RunError, match=f"feature 'age' {problem}"):
            model([example(age=[3]), example(**features)])
    assert model([example(age=[3])]).tolist() == [3]


@pytest.mark.parametrize("rounds", ROUNDS)
def test_wav_files(rounds):
    rng, plain = random.Random(rounds), WAV.item()
    padded = (
        plain[:12]
        + b"JUNK\x02\0\0\0ab"
        + plain[12:16]
        + b"\x12"
        + plain[17:36]
        + b"\0\0LIST\x01\0\0\0x"
        + plain[36:]
    )
    calls = ([strings(mutated(rng, rng.choice([plain, padded])))] for _ in range(rounds))
    answered = assert_agree(tf.audio.decode_wav, compiled(tf.audio.decode_wav, SCALAR), calls)
    assert rounds / 5 < answered < rounds * 4 / 5


def test_base64():
    rng = random.Random(0)
    calls = (
        [np.array(["".join(rng.choices("QUz9-_==+", k=rng.randrange(9))).encode()], object)]
        for _ in range(500)
    )
    assert 50 < assert_agree(tf.io.decode_base64, compiled(tf.io.decode_base64), calls) < 450
