"""Ops that make and read strings. tests/text compares them with TensorFlow on many more inputs."""

import numpy as np
import pytest
import tensorflow as tf

from .harness import case, fixed, floats, ints, raw, seed, strings, table

seed(__name__)
i32, i64 = np.int32, np.int64
WORDS = strings([["  One two\t", "", "dr\u00e9i,,4"], ["\u039f\u0394\u039f\u03a3 \u00df", "a", b"\xff\0z"]])
LINES, GRID = WORDS.ravel(), strings([[["a", "b"], ["", "d"]], [["e", "f"], ["g", "hh"]]])
# A length for each branch of the hashes.
LENGTHS = strings([bytes(range(150, 150 + n)) for n in (0, 1, 3, 4, 7, 8, 16, 17, 32, 33, 64, 65, 100)])
NONE = np.empty((0, 2), object)
WAV = strings(tf.audio.encode_wav(floats(5, 2) / 2, 8000).numpy())
SPARSE = {"indices": [i64([[0, 0], [0, 1], [2, 0]])], "shapes": [fixed([3, 2], "int64")]}
CROSSED = {**SPARSE, "values": [strings(["a", "bb", "c"])], "dense_inputs": [ints(3, 2, dtype="int64")]}


def ngrams(**options):
    defaults = {"separator": " ", "left_pad": "<", "right_pad": ">>", "preserve_short_sequences": False}
    return raw("StringNGrams", data=LINES, data_splits=i64([0, 4, 4, 5, 6]), **defaults | options)


def sparse_cross(is_hashed, **options):
    types = {"out_type": tf.int64 if is_hashed else tf.string, "internal_type": tf.int64}
    return raw(
        "SparseCross", **CROSSED | options, hashed_output=is_hashed, num_buckets=1000, hash_key=-7, **types
    )


def hashed_cross(is_strong, buckets):
    values = {"values": [ints(3, dtype="int64") << 20], "dense_inputs": [GRID.reshape(4, 2)[:3]]}
    return raw(
        "SparseCrossHashed", **SPARSE, **values, num_buckets=buckets, strong_hash=is_strong, salt=[3, -4]
    )


def ragged_cross(cross):
    def build(values, splits, dense, indices):
        sparse = tf.SparseTensor(indices, tf.constant([7, -8, 9], tf.int64), [3, 2])
        crossed = cross([dense, tf.RaggedTensor.from_row_splits(values, splits, validate=False), sparse])
        return crossed.values, crossed.row_splits

    return case("RaggedCross", build, LINES, i64([0, 2, 3, 6]), ints(3, 1, dtype="int64"), *SPARSE["indices"])


def example(**features):
    def feature(values):
        kind = {bytes: "bytes_list", float: "float_list", int: "int64_list"}[type(values[0])]
        return {kind: {"value": values}}

    lists = {name: feature(values) for name, values in features.items()}
    return tf.train.Example(features={"feature": lists}).SerializeToString()


EXAMPLES = strings(
    [
        example(f=[1.5, 2.0], s=[b"a", b"", b"cc"], n=[-1, 2**40]),
        example(f=[3.0, 4.0], other=[1]),
        example(s=[b"z"]),
    ]
)
DENSE = {"dense_keys": ["f", "n"], "dense_shapes": [[2], [None, 1]], "dense_defaults": [floats(2), i64(9)]}
FEATURES = {**DENSE, "sparse_keys": ["s"], "sparse_types": [tf.string]}


def parse_v2(serialized, **options):
    features = {**DENSE, "sparse_keys": ["other"], "sparse_types": [tf.int64], "num_sparse": 1, "names": []}
    ragged = {"ragged_keys": ["s"], "ragged_value_types": [tf.string], "ragged_split_types": [tf.int32]}
    return raw("ParseExampleV2", serialized=serialized, **features | ragged | options)


CASES = [
    raw("StringLength", input=WORDS),
    raw("StringLength", input=WORDS, unit="UTF8_CHAR"),
    raw("StringStrip", input=WORDS),
    raw("Substr", input=WORDS, pos=i32([-1, 0, 1]), len=i32([5, 1, -1])),
    raw("StringSplit", input=LINES, delimiter=strings(", ")),
    raw("StringSplitV2", input=LINES, sep=""),
    raw("StringJoin", inputs=[WORDS, "-", strings("x"), WORDS], separator="\u00e9"),
    raw("Add", x=WORDS, y=strings([["<"], [">"]])),
    raw("ReduceJoin", inputs=GRID, reduction_indices=[0, -1], separator=",", keep_dims=True),
    raw("UnsortedSegmentJoin", inputs=GRID, segment_ids=i32([[2, 0], [0, 2]]), num_segments=4, separator="+"),
    ngrams(ngram_widths=[1, 3], pad_width=-1),
    raw("StringLower", input=WORDS),
    raw("StringUpper", input=WORDS, encoding="utf-8"),
    raw("UnicodeDecode", input=LINES, input_encoding="UTF-8", Tsplits=tf.int32),
    raw("UnicodeDecodeWithOffsets", input=WORDS, input_encoding="utf8", errors="ignore"),
    raw(
        "UnicodeEncode",
        input_values=i32([65, 0x1F600, -1, 0xE9]),
        input_splits=i64([0, 3, 3, 4]),
        output_encoding="UTF-8",
    ),
    raw("UnicodeTranscode", input=WORDS, input_encoding="UTF-8", output_encoding="UTF-16-BE"),
    raw("AsString", input=ints(2, 3, low=-999, high=999, dtype="int64")),
    raw("AsString", input=floats(4), precision=2, width=7, fill="0"),
    raw("StringToNumber", string_tensor=strings([" 1.5", "-2e3", "inf"])),
    raw("StringToNumber", string_tensor=strings(["12", "-7"]), out_type=tf.int32),
    raw("StringToNumber", string_tensor=strings(["1.5"]), out_type=tf.int32, raises=True),
    raw("StaticRegexFullMatch", input=WORDS, pattern=r"\s*\w+ .*|a?"),
    raw("StaticRegexReplace", input=WORDS, pattern=r"(\w)(\w+)", rewrite=r"\2\1"),
    raw("RegexFullMatch", input=WORDS, pattern="a"),
    raw("RegexReplace", input=WORDS, pattern="", rewrite="-", replace_global=False),
    raw("StringToHashBucket", string_tensor=LENGTHS, num_buckets=1000),
    raw("StringToHashBucketFast", input=LENGTHS, num_buckets=2**63 - 1),
    raw("StringToHashBucketStrong", input=LENGTHS, num_buckets=1000, key=[5, -6]),
    sparse_cross(True),
    raw("SparseCrossV2", **CROSSED, sep=strings("&")),
    hashed_cross(True, i64(0)),
    ragged_cross(tf.ragged.cross_hashed),
    raw("DecodeRaw", bytes=strings([["abcd"], ["\0\1\2\3"]]), out_type=tf.int16, little_endian=False),
    raw("DecodePaddedRaw", input_bytes=WORDS, fixed_length=i32(8), out_type=tf.int32),
    raw("DecodeBase64", input=strings(["", "QQ", "QUI=", "a-_b"])),
    raw("EncodeBase64", input=WORDS, pad=True),
    raw("DecodeWav", contents=WAV),
    raw("ParseExample", serialized=EXAMPLES, names=[], **FEATURES),
    parse_v2(EXAMPLES),
    raw("ParseSingleExample", serialized=EXAMPLES[0, ...], num_sparse=1, **FEATURES),
]

RAW = strings([bytes(range(k, k + 32)) for k in (1, 60)])
MORE = [
    *(
        raw(op, input=NONE)
        for op in ("StringLength", "StringStrip", "StringLower", "AsString", "DecodeBase64")
    ),
    raw("Substr", input=WORDS[:, :1], pos=i64(-2), len=i64(1), unit="UTF8_CHAR"),
    raw("Substr", input=WORDS, pos=i32(1), len=i32(1), raises=True),
    raw("StringSplit", input=LINES, delimiter="", skip_empty=False),
    raw("StringSplitV2", input=LINES, sep=strings(","), maxsplit=1),
    raw("StringSplitV2", input=LINES[:0], sep=" "),
    raw("StringJoin", inputs=[LINES, LINES[:2]], raises=True),
    raw("ReduceJoin", inputs=GRID, reduction_indices=fixed([2, 1])),
    raw("ReduceJoin", inputs=NONE, reduction_indices=0, separator=","),
    raw("ReduceJoin", inputs=GRID, reduction_indices=fixed([1, -2]), raises=True),
    raw(
        "UnsortedSegmentJoin",
        inputs=LINES,
        segment_ids=i32([1, 0, 0, 1, 1, 0]),
        num_segments=i32(2),
        separator=",",
    ),
    raw("UnsortedSegmentJoin", inputs=LINES[:1], segment_ids=i32([-1]), num_segments=2, raises=True),
    ngrams(ngram_widths=[2, 4], pad_width=2),
    ngrams(ngram_widths=[5], pad_width=1, preserve_short_sequences=True),
    ngrams(ngram_widths=[3], pad_width=0, preserve_short_sequences=True),
    raw("UnicodeDecode", input=LINES, input_encoding="UTF-8", errors="strict", raises=True),
    raw(
        "UnicodeTranscode",
        input=LINES[:2],
        input_encoding="UTF-8",
        output_encoding="UTF-8",
        errors="strict",
        replace_control_characters=True,
        raises=True,
    ),
    raw("AsString", input=np.array([True, False])),
    raw("AsString", input=WORDS, width=5, precision=3, fill="-"),
    *(
        raw("AsString", input=floats(3, dtype=dtype), shortest=True)
        for dtype in ("float16", "bfloat16", "complex64")
    ),
    raw("AsString", input=np.uint64([0, 2**64 - 1]), width=3, fill="+"),
    raw("AsString", input=np.int8([-128, 127]), width=6, fill="0"),
    raw("AsString", input=i64([-(2**63), 0]), fill="+"),
    raw("AsString", input=i32(1), precision=1, raises=True),
    raw("StaticRegexFullMatch", input=WORDS, pattern="(a", raises=True),
    *(
        raw("StaticRegexReplace", input=WORDS, pattern="(e)", rewrite=text)
        for text in (r"\2", r"x\y\1", r"\\\0")
    ),
    sparse_cross(False),
    sparse_cross(True, indices=[i64([[1, 0], [0, 1], [2, 0]])]),
    sparse_cross(True, dense_inputs=[ints(2, 2, dtype="int64")], raises=True),
    hashed_cross(np.array(False), 100),
    raw("SparseCrossHashed", **CROSSED, num_buckets=0, strong_hash=False, salt=[1, 2]),
    ragged_cross(tf.ragged.cross),
    *(
        raw("DecodeRaw", bytes=RAW, out_type=dtype, little_endian=is_little)
        for dtype in ("float16", "float64", "uint8", "int64", "complex64")
        for is_little in (True, False)
    ),
    raw("DecodeRaw", bytes=NONE, out_type=tf.float32),
    raw("DecodeRaw", bytes=strings(["ab", "abcd"]), out_type=tf.uint8, raises=True),
    raw("DecodeRaw", bytes=strings(["abc"]), out_type=tf.int16, raises=True),
    raw("DecodePaddedRaw", input_bytes=WORDS, fixed_length=6, out_type=tf.uint16, little_endian=False),
    raw("DecodeWav", contents=WAV, desired_channels=3, desired_samples=7),
    raw("DecodeWav", contents=WAV, desired_channels=1, desired_samples=2),
    parse_v2(EXAMPLES[0, ...]),
    parse_v2(EXAMPLES[:0]),
    parse_v2(EXAMPLES, dense_defaults=[floats(0), i64(9)], raises=True),
    parse_v2(EXAMPLES, dense_shapes=[[1], [None, 1]], dense_defaults=[floats(1), i64(9)], raises=True),
]

test_op = table(CASES)
test_more = pytest.mark.slow(table(MORE))
