"""Hashes, splitting, case and Unicode, on random strings of which many are not valid UTF-8."""

import random

import numpy as np
import pytest
import tensorflow as tf

import tvm_tf_frontend as ttf

from ..ops.harness import strings
from .support import TEXTS, assert_agree, assert_agree_on, compiled, random_texts

ops, slow = tf.raw_ops, pytest.mark.slow
BYTES = [
    bytes([byte]) for byte in b"\0\x10A\x80\x8f\x90\x9f\xa0\xbf\xc1\xc2\xd8\xdc\xe0\xed\xef\xf0\xf4\xf5\xff"
]
LETTERS = [*"aZ '.\u03a3\u03a3\u03c3\u00df\u0130\u0301\u01c5\u0149\U00010400\u4e2d"]


def test_hashes_of_every_length():
    def hashes(x):
        count = 2**63 - 1
        kinds = (tf.strings.to_hash_bucket, tf.strings.to_hash_bucket_fast)
        return [*(kind(x, count) for kind in kinds), tf.strings.to_hash_bucket_strong(x, count, [-1, 2**62])]

    rng = random.Random(0)
    assert_agree_on(hashes, [rng.randbytes(length) for length in [*range(270), 4096, 100001]])


@pytest.mark.parametrize("maxsplit", [-1, pytest.param(0, marks=slow), pytest.param(2, marks=slow)])
def test_splitting(maxsplit):
    def split(x, separator):
        return ops.StringSplitV2(input=x, sep=separator, maxsplit=maxsplit), ops.StringSplit(
            input=x, delimiter=separator, skip_empty=maxsplit < 0
        )

    rng, pieces = random.Random(0), [*"aab, \n\0", b"\xa0"]
    texts = strings(random_texts(rng, pieces, 300, 9) + random_texts(rng, pieces, 300, 100))
    calls = [[texts, strings(separator)] for separator in ("", " ", ",", "aa", "a,", "\0", b"\xa0")]
    assert assert_agree(split, compiled(split, TEXTS, tf.TensorSpec([], tf.string)), calls) == len(calls)


@pytest.mark.parametrize("unit", ["UTF8_CHAR", pytest.param("BYTE", marks=slow)])
def test_substrings(unit):
    def cut(x, start, count):
        return tf.strings.substr(x, start, count, unit), tf.strings.length(x, unit)

    rng, number = random.Random(0), tf.TensorSpec([], tf.int32)
    texts = random_texts(rng, LETTERS + BYTES[3:6], 1000, 5)
    calls = ([strings([text]), *(np.int32(rng.randint(-4, 4)) for _ in "ab")] for text in texts)
    assert assert_agree(cut, compiled(cut, TEXTS, number, number), calls) > 300


@pytest.mark.parametrize("change", [tf.strings.lower, pytest.param(tf.strings.upper, marks=slow)])
def test_case(change):
    everything = "".join(map(chr, [*range(1, 0xD800), *range(0xE000, 0x110000)]))
    texts = [everything, *random_texts(random.Random(0), LETTERS * 4 + BYTES, 3000, 6)]
    assert_agree_on(lambda x: (change(x, "utf-8"), change(x)), texts)


@pytest.mark.parametrize(
    "encoding",
    [
        "UTF-8",
        *(
            pytest.param(x, marks=slow)
            for x in ("UTF-16-BE", "utf16le", "UTF-32-BE", "UTF-32LE", "latin1", "ASCII")
        ),
    ],
)
def test_decoding(encoding):
    def decode(x):
        options = {"replacement_char": 63, "replace_control_characters": encoding != "UTF-8"}
        return ops.UnicodeDecodeWithOffsets(input=x, input_encoding=encoding, **options)

    assert_agree_on(decode, random_texts(random.Random(0), [*BYTES, *LETTERS[-2:], b"\0\0"], 5000, 6))


@slow
@pytest.mark.parametrize("encoding", ["UTF-8", "UTF-16-BE", "UTF-32-BE"])
@pytest.mark.parametrize("errors", ["replace", "ignore", "strict"])
def test_encoding(encoding, errors):
    def encode(codes):
        return ops.UnicodeEncode(
            input_values=codes, input_splits=[0, tf.size(codes)], errors=errors, output_encoding=encoding
        )

    edges = [0, 0x80, 0x800, 0xD800, 0xE000, 0xFDD0, 0xFFFF, 0x10000, 0x110000]
    calls = ([np.int32([65, edge + k])] for edge in edges for k in (-1, 0, 1))
    assert assert_agree(encode, compiled(encode, tf.TensorSpec([None], tf.int32)), calls) >= 15


def test_another_encoding_is_refused_by_name():
    with pytest.raises(ttf.UnsupportedError, match="'Shift-JIS' cannot be compiled"):
        compiled(lambda x: ops.UnicodeDecode(input=x, input_encoding="Shift-JIS"))
