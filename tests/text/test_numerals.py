"""Printing and parsing numbers, digit for digit and bit for bit."""

import decimal
import random

import numpy as np
import pytest
import tensorflow as tf

from ..ops.harness import strings
from .support import assert_agree, assert_agree_on, compiled, random_texts

EDGES = [
    0,
    -0.0,
    0.5,
    1.5,
    2.5,
    0.125,
    9.995,
    999999.5,
    1e-4,
    9.9999e-5,
    1e-40,
    1e22,
    np.inf,
    -np.inf,
    np.nan,
    -np.nan,
]
STYLES = [
    {},
    {"shortest": True},
    {"scientific": True, "precision": 2, "width": 12},
    {"precision": 1, "width": 12, "fill": "0"},
    {"precision": 0, "fill": "#"},
    {"precision": 40, "fill": "+"},
    {"shortest": True, "precision": 17, "fill": "#"},
    {"shortest": True, "precision": 0, "width": 9, "fill": "-"},
    {"scientific": True, "precision": 0, "fill": " "},
]


def any_floats(dtype, count):
    bits = np.random.default_rng(0).bytes(count * np.dtype(dtype).itemsize)
    return np.frombuffer(bits, dtype)


@pytest.mark.parametrize(
    "dtype, styles",
    [
        ("float32", STYLES[:2]),
        *(pytest.param(x, STYLES, marks=pytest.mark.slow) for x in ("float32", "float64")),
    ],
)
def test_printing(dtype, styles):
    def print_all(x):
        return [tf.as_string(x, **style) for style in styles]

    everyday = np.random.default_rng(0).integers(-99999, 99999, 500) / 1000
    values = np.concatenate([np.array(EDGES, dtype), everyday.astype(dtype), any_floats(dtype, 1500)])
    model = compiled(print_all, tf.TensorSpec([None], dtype))
    for got, expected in zip(model(values), print_all(values), strict=True):
        assert got.tolist() == expected.numpy().tolist()


def near_midpoints(dtype):
    """The exact middle of two neighbours, what lies just above and below it, and shorter texts."""
    least, most = np.finfo(dtype).smallest_subnormal, np.finfo(dtype).max
    values = np.abs(np.concatenate([any_floats(dtype, 300), np.array([0, least, 1, most], dtype)]))
    with decimal.localcontext(prec=2000):
        for value in values[np.isfinite(values)]:
            gap = float(value) - float(np.nextafter(value, -1)) if value == most else float(np.spacing(value))
            middle = decimal.Decimal(float(value)) + decimal.Decimal(gap) / 2
            yield from (str(middle * (1 + k * decimal.Decimal("1e-900"))) for k in (-1, 0, 1))
            # TensorFlow counts leading zeros among the 768 digits that it reads. The op's limits say so.
            yield f"{middle:f}" if value > 1e-100 else str(middle)
            yield from (str(value), f"{middle:.17e}", float(value).hex(), float(middle).hex())


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.slow)])
def test_parsing_rounds_to_the_nearest(dtype):
    assert_agree_on(lambda x: tf.strings.to_number(x, dtype), [*near_midpoints(dtype)])


@pytest.mark.parametrize(
    "dtype",
    [
        "float64",
        "int32",
        *(pytest.param(x, marks=pytest.mark.slow) for x in ("float32", "int64", "uint32", "uint64")),
    ],
)
def test_what_is_a_number(dtype):
    def parse(x):
        number = tf.strings.to_number(x, dtype)
        return tf.where(number == number, number, tf.ones_like(number))  # a NaN's payload is not kept

    pieces = [*"0019+-. eEpx\tf", "0x", "inf", "inity", "NaN", "(a_)", "e-", "999", "2147483648", "\0"]
    limits = [str(sign * 2**bits + k) for sign in (1, -1) for bits in (31, 32, 63, 64) for k in (-1, 0, 1)]
    hexes = [
        "0x1.000001p0",
        "0x1.00000000000008000001",
        "0x1p-1075",
        "0x1.8p-150",
        "0xfffffffffffffffffp1000",
    ]
    texts = [*random_texts(random.Random(0), pieces, 3000, 5), *limits, *hexes]
    assert assert_agree(parse, compiled(parse), ([strings([text])] for text in texts)) > 50
