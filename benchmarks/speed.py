"""Latency, from NumPy to NumPy. An engine is timed only if its answer is TensorFlow's."""

import gc
import os
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from . import engines, workloads
from .engines import ENGINES, Files
from .measure import Settings, figure, first_line, in_new_process, interleaved, print_table, progress

TOLERANCE = 1e-3


@dataclass
class Row:
    workload: str
    seconds: dict[str, float] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    @property
    def ratio(self) -> float | None:
        peers = [seconds for engine, seconds in self.seconds.items() if engine != "ours"]
        return self.seconds["ours"] / min(peers) if peers and "ours" in self.seconds else None


def relative_error(results: Iterable[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """The largest difference in any output, as a share of that output's largest value."""
    errors = []
    for result, truth in zip(results, expected, strict=True):
        if result.shape != truth.shape:
            raise ValueError(f"an output has shape {result.shape}, not {truth.shape}")
        difference = np.abs(np.subtract(result, truth, dtype=np.float32)).max(initial=0)
        errors.append(difference / (np.abs(truth).max(initial=0) or 1))
    return float(np.max(errors))


def beside_peers(settings: Settings) -> None:
    for threads in settings.threads:
        rows = in_new_process(_measure_all, settings, threads)
        header = ["workload", *settings.engines, "ours / fastest peer", "our error"]
        print_table(
            f"Milliseconds a call, {plural(threads)}", header, (_cells(row, settings) for row in rows)
        )
        if ratios := [row.ratio for row in rows if row.ratio]:
            print(f"\nGeometric mean of {len(ratios)} ratios: {statistics.geometric_mean(ratios):.2f}\n")
        for row in rows:
            for engine, failure in row.failures.items():
                print(f"- {engine} on {row.workload}: `{failure}`")


def _cells(row: Row, settings: Settings) -> list[str]:
    times = [figure(row.seconds[name] * 1e3) if name in row.seconds else "fails" for name in settings.engines]
    error = f"{row.errors['ours']:.0e}" if "ours" in row.errors else ""
    return [row.workload, *times, f"{row.ratio:.2f}" if row.ratio else "", error]


def plural(threads: int) -> str:
    return f"{threads} thread{'s' * (threads > 1)}"


def confine(threads: int) -> None:
    """Keep the process to `threads` cores, since XLA sizes some of its pools by the machine."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-threads:])
    import tensorflow as tf

    tf.config.threading.set_intra_op_parallelism_threads(threads)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    tf.get_logger().setLevel("ERROR")


def _measure_all(settings: Settings, threads: int) -> list[Row]:
    confine(threads)
    rows = []
    for name in settings.workloads:
        rows.append(_measure(name, settings, threads))
        progress(f"{plural(threads)}: {' '.join(_cells(rows[-1], settings))}")
        gc.collect()
    return rows


def _measure(name: str, settings: Settings, threads: int) -> Row:
    files = Files(name, workloads.make(name, settings.cases), settings)
    reference = engines.tensorflow(files, threads)
    row, expected, calls = Row(name), reference(), {}
    for engine in settings.engines:
        try:
            call = reference if engine == "tensorflow" else ENGINES[engine](files, threads)
            row.errors[engine] = relative_error(call(), expected)
        except Exception as error:
            row.failures[engine] = first_line(error)
            continue
        if row.errors[engine] <= TOLERANCE:
            calls[engine] = call
        else:
            row.failures[engine] = f"differs from TensorFlow by {row.errors[engine]:.1e}"
    row.seconds = interleaved(calls, settings.rounds)
    return row


def unknown_dims(settings: Settings) -> None:
    header = ["workload", "unknown", "threads", "fixed, ms", "unknown, ms", "ratio"]
    print_table("Unknown dims beside fixed ones", header, in_new_process(_unknown_dims, settings))


def _unknown_dims(settings: Settings) -> list[list[str]]:
    rows = []
    for name, dims in (("resnet50", ["batch"]), ("encoder", ["batch", "length"])):
        if name not in settings.workloads:
            continue
        fixed = Files(name, workloads.WORKLOADS[name](), settings)
        unknown = Files(f"{name}-unknown", workloads.WORKLOADS[name](unknown=len(dims)), settings)
        for threads in settings.threads:
            calls = {"fixed": engines.ours(fixed, threads), "unknown": engines.ours(unknown, threads)}
            if not relative_error(calls["unknown"](), [*calls["fixed"]()]) <= TOLERANCE:
                raise AssertionError(f"The two builds of {name} disagree.")
            times = interleaved(calls, 2 * settings.rounds)
            milliseconds = [figure(seconds * 1e3) for seconds in times.values()]
            ratio = f"{times['unknown'] / times['fixed']:.2f}"
            rows.append([name, " and ".join(dims), str(threads), *milliseconds, ratio])
    return rows
