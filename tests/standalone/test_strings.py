"""Strings through the C API."""

import numpy as np
import pytest
import tensorflow as tf

import tvm_tf_frontend as ttf
from benchmarks.features import MODELS

from ..ops.harness import assert_same, strings
from .support import build, drive, save, unopened

USAGE_ERROR, RUN_ERROR = 1, 3


@pytest.mark.parametrize("compiler", ["cc", pytest.param("cc -fsanitize=address", marks=pytest.mark.slow)])
def test_inputs_outputs_defaults_and_errors(tmp_path, compiler):
    with tf.Graph().as_default() as graph:
        words = tf.compat.v1.placeholder(tf.string, [None], "words")
        ends = tf.compat.v1.placeholder_with_default(["", "!\0"], [None], "ends")
        tf.identity(words[:, None] + ends, "joined")
        tf.identity(words[0], "first")
    with unopened(compiler):
        model = ttf.compile(graph, inputs=["words", "ends"], outputs=["joined", "first"])
        driver = build(
            "driver.c", tmp_path / "driver", save(model, tmp_path / "m.so"), compiler=compiler.split()
        )
    words, none = strings(["a", "", "\u00e9"]), strings([])
    calls = [(words, None), (words, none), (none, words), (np.int64([1]), None)]
    joined, empty, failed, refused = drive(driver, calls, 2, callers=4)
    assert_same(joined, [strings([["a", "a!\0"], ["", "!\0"], ["\u00e9", "\u00e9!\0"]]), strings("a")])
    assert empty[0].shape == (3, 0)
    assert failed[0] == RUN_ERROR
    assert refused == (USAGE_ERROR, "The input 'words' must be string[?], but has another dtype.")


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_tabular_and_text_models(driver, tmp_path, name):
    served = MODELS[name]()
    path = save(ttf.compile(served.function), tmp_path / "m.so")
    calls = [served.batch(size) for size in (1, 512)]
    expected = [[x.numpy() for x in tf.nest.flatten(served.function(*inputs))] for inputs in calls]
    for outputs, wanted in zip(
        drive(driver, calls, len(expected[0]), path=path, callers=2), expected, strict=True
    ):
        assert_same(outputs, wanted)
