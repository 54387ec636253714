"""Each family of ops beside TensorFlow's own kernels, without XLA, Grappler or oneDNN."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import tvm_tf_frontend as ttf
from tvm_tf_frontend.tf.process import use_own_kernels

from . import engines
from .measure import Settings, figure, in_new_process, interleaved, print_table, progress
from .speed import confine

if TYPE_CHECKING:
    from .op_cases import Case

# Of a float result's largest magnitude. Integers must be equal.
TOLERANCE = 1e-4


def report(settings: Settings) -> None:
    columns = [in_new_process(_measure_all, settings, threads) for threads in settings.threads]
    header = ["family", "op"]
    for threads in settings.threads:
        header += [f"TensorFlow on {threads}, ms", f"ratio on {threads}"]
    rows = ([*key, *(cell for column in columns for cell in column[key])] for key in columns[0])
    print_table("Our time over that of TensorFlow's kernel, by threads", header, rows)


def _measure_all(settings: Settings, threads: int) -> dict[tuple[str, str], list[str]]:
    use_own_kernels()
    confine(threads)
    from .op_cases import cases

    cells = {}
    for number, case in enumerate(cases()):
        calls = checked_calls(case, settings.scratch / f"op-{number}.so", threads)
        # There are many cases, and each call is short.
        seconds = interleaved(calls, max(1, settings.rounds // 3))
        row = [figure(seconds["tensorflow"] * 1e3), f"{seconds['ours'] / seconds['tensorflow']:.2f}"]
        cells[case.family, case.name] = row
        progress(" ".join([case.name, *row]))
    return cells


def checked_calls(case: "Case", library: Path, threads: int) -> dict[str, engines.Call]:
    """Ours and TensorFlow's, which agree. TensorFlow's operands and results stay its own tensors."""
    import tensorflow as tf

    specs = [tf.TensorSpec([None] * x.ndim if case.is_dynamic else x.shape, x.dtype) for x in case.operands]
    function = tf.function(lambda *x: tf.nest.flatten(case.function(*x)), specs, autograph=False)
    if not library.exists():
        ttf.compile(function).save(library)
    concrete, tensors = function.get_concrete_function(), [*map(tf.constant, case.operands)]
    ours = engines.run_library(library, case.operands, threads)
    for result, expected in zip(ours(), concrete(*tensors), strict=True):
        _check(case.name, result, expected.numpy())
    return {"ours": ours, "tensorflow": lambda: concrete(*tensors)}


def _check(name: str, result: Any, expected: Any) -> None:
    if result.shape != expected.shape:
        raise AssertionError(f"{name} gives shape {result.shape}, not {expected.shape}")
    limit = TOLERANCE * np.abs(expected).max() if expected.dtype.kind in "fc" else 0
    np.testing.assert_allclose(result, expected, rtol=0, atol=limit, err_msg=name)
