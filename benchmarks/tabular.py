"""Tabular and text models beside TensorFlow, and how a large table's costs grow."""

from pathlib import Path
from typing import Any

import numpy as np

import tvm_tf_frontend as ttf

from .features import MODELS
from .measure import Settings, figure, in_new_process, interleaved, megabytes, print_table, progress, timed
from .speed import confine

BATCHES, TABLE_SIZES, QUERIES = (1, 512), (10**6, 10**7), 4096


def report(settings: Settings) -> None:
    header = ["model", "threads", "batch", "TensorFlow", "ours", "ratio"]
    rows = [row for threads in settings.threads for row in in_new_process(_rows, settings, threads)]
    print_table(
        "Microseconds a call, from NumPy arrays to NumPy arrays", header, sorted(rows, key=lambda row: row[0])
    )
    header = ["keys", "compile, s", "file, MB", "open, ms", "resident, MB", f"{QUERIES} lookups, µs"]
    print_table(
        "A table from strings to integers", header, (_table_row(settings, size) for size in TABLE_SIZES)
    )


def _rows(settings: Settings, threads: int) -> list[list[str]]:
    confine(threads)
    import tensorflow as tf

    rows = []
    for name, make in MODELS.items():
        progress(f"{name} on {threads} threads")
        served = make()
        # A concrete function is the quickest way into TensorFlow from Python.
        concrete, model = (
            served.function.get_concrete_function(),
            ttf.compile(served.function, threads=threads),
        )
        for size in BATCHES:
            arrays = served.batch(size)
            calls = {
                "tensorflow": lambda f=concrete, x=arrays: [
                    y.numpy() for y in tf.nest.flatten(f(*map(tf.constant, x)))
                ],
                "ours": lambda f=model, x=arrays: f(*x),
            }
            _check(tf.nest.flatten(calls["ours"]()), calls["tensorflow"]())
            theirs, ours = interleaved(calls, settings.rounds).values()
            rows.append(
                [
                    name,
                    str(threads),
                    str(size),
                    figure(theirs * 1e6),
                    figure(ours * 1e6),
                    f"{ours / theirs:.2f}",
                ]
            )
    return rows


def _check(results: list[Any], expected: list[Any]) -> None:
    for result, truth in zip(results, expected, strict=True):
        if truth.dtype == object:
            np.testing.assert_array_equal(result, truth)
        else:
            np.testing.assert_allclose(result, truth, rtol=1e-4, atol=1e-5)


def _table_row(settings: Settings, size: int) -> list[str]:
    progress(f"a table of {size:,} keys")
    path = settings.scratch / "table.so"
    seconds = in_new_process(_compile_table, size, path)
    figures = (seconds, path.stat().st_size / 1e6, *in_new_process(_use_table, size, path))
    return [f"{size:,}", *map(figure, figures)]


def _compile_table(size: int, path: Path) -> float:
    import tensorflow as tf

    numbers = tf.range(size, dtype=tf.int64)
    table = tf.lookup.StaticHashTable(
        tf.lookup.KeyValueTensorInitializer("user-" + tf.as_string(numbers), numbers), -1
    )
    function = tf.function(table.lookup, input_signature=[tf.TensorSpec([None], tf.string)])
    return timed(lambda: ttf.compile(function).save(path))[1]


def _use_table(size: int, path: Path) -> tuple[float, float, float]:
    """Each batch has other keys, of which half are there."""
    before = megabytes("VmRSS")
    model, opening = timed(ttf.load, path, threads=1)
    times = []
    for numbers in np.random.default_rng(0).integers(0, 2 * size, (200, QUERIES)):
        found, seconds = timed(model, np.array([b"user-%d" % number for number in numbers.tolist()], object))
        np.testing.assert_array_equal(found, np.where(numbers < size, numbers, -1))
        times.append(seconds)
    return opening * 1e3, megabytes("VmRSS") - before, float(np.median(times)) * 1e6
