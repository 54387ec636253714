"""`tvm-tf bench`."""

import os
from collections.abc import Callable, Mapping
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from ..errors import UnsupportedError, UsageError
from ..runtime import threads as thread_pool
from ..runtime.library import is_library
from ..runtime.model import Model, load
from ..runtime.profile import brief
from . import arrays, made_up
from .comparison import Tolerance, compare
from .options import BuildOptions, ModelOptions
from .reports import Report, arrays_report
from .terminal import Announce, say, table
from .verification import Trial, oracle_caveats, set_up_trial, show_errors, show_inputs

OURS, TENSORFLOW, ONNX = "tvm-tf", "TensorFlow", "ONNX Runtime"
PERCENTILES = (50, 90, 99)
# Engines take turns, so that a machine that slows down slows them all alike.
_ROUNDS = 5


def bench(
    path: Path,
    options: ModelOptions,
    build: BuildOptions,
    announce: Announce,
    *,
    data: Path | None,
    threads: int | None,
    seconds: float,
    against_onnx: bool,
    profile: bool,
) -> Report:
    threads = thread_pool.resolve(threads)
    report: Report = {"threads": threads, "data": data and str(data), "match": None, "notes": []}
    engines: dict[str, Callable[[], Any]] = {}
    if is_library(path):
        if against_onnx:
            raise UsageError("--against needs the TensorFlow model, not a compiled library.")
        given = arrays.read_arrays(data) if data else {}
        model = load(path, threads=threads)
        feeds = (
            arrays.match_inputs(given, model.inputs) if data else next(made_up.candidates(model.inputs, 0))
        )
    else:
        if against_onnx and not (find_spec("tf2onnx") and find_spec("onnxruntime")):
            raise UsageError("--against onnx needs two more packages: pip install tf2onnx onnxruntime")
        os.environ.update(TF_NUM_INTRAOP_THREADS=str(threads), TF_NUM_INTEROP_THREADS=str(min(threads, 2)))
        trial = set_up_trial(path, options, build, announce, data=data, seed=0, threads=threads, timed=True)
        model, feeds = trial.model, trial.feeds
        report["outputs"] = trial.compare(Tolerance())
        report["match"] = not any(output["problem"] for output in report["outputs"])
        report["notes"] += [] if report["match"] else oracle_caveats()
        engines[TENSORFLOW] = _tensorflow(trial)
        if against_onnx:
            announce("Converting to ONNX")
            try:
                engines[ONNX] = _onnx_runtime(trial, threads)
            except UnsupportedError as error:
                report["notes"].append(f"{ONNX} is left out. {error}")
    announce("Timing")
    times = _time({OURS: lambda: model.run(feeds), **engines}, seconds)
    report |= {"inputs": arrays_report(feeds), "latency_ms": {name: _summary(t) for name, t in times.items()}}
    return report | ({"profile": _profile(model, feeds)} if profile else {})


def _tensorflow(trial: Trial) -> Callable[[], Any]:
    from ..tf.reference import reference

    run, values = reference(trial.program, trial.source, optimised=True), list(trial.feeds.values())
    return lambda: run(values)


def _onnx_runtime(trial: Trial, threads: int) -> Callable[[], Any]:
    import onnxruntime

    from ..tf.reference import to_onnx

    converted = to_onnx(trial.source)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    values = list(trial.feeds.values())
    try:
        session = onnxruntime.InferenceSession(converted, settings, ["CPUExecutionProvider"])
        taken = {item.name for item in session.get_inputs()}
        feeds = {name: value for i, value in enumerate(values) if (name := f"input_{i}:0") in taken}
        results = session.run(None, feeds)
    except Exception as error:
        raise UnsupportedError(f"It cannot run what tf2onnx made: {error!s:.300}") from error
    for expected, actual in zip(trial.oracle(values), results, strict=True):
        if problem := compare(expected, actual, Tolerance())["problem"]:
            raise UnsupportedError(f"Its result is not TensorFlow's: {problem}.")
    return lambda: session.run(None, feeds)


def _time(engines: Mapping[str, Callable[[], Any]], seconds: float) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in engines}
    for _ in range(_ROUNDS):
        for name, run in engines.items():
            # Not timed: it refills the caches, while the previous engine's threads stop spinning.
            run()
            deadline = (now := perf_counter()) + seconds / _ROUNDS
            while True:
                run()
                before, now = now, perf_counter()
                times[name].append(now - before)
                if now >= deadline:
                    break
    return times


def _summary(seconds: list[float]) -> Report:
    values = np.percentile(seconds, PERCENTILES) * 1e3
    return {f"p{p}": float(value) for p, value in zip(PERCENTILES, values, strict=True)} | {
        "runs": len(seconds)
    }


def _profile(model: Model, feeds: Mapping[str, np.ndarray]) -> list[Report]:
    return [asdict(kernel) for kernel in model.profile(feeds)]


def show(report: Report) -> None:
    show_inputs(report)
    ours = report["latency_ms"][OURS]["p50"]
    rows = (
        (name, *(f"{times[f'p{p}']:.3f}" for p in PERCENTILES), times["runs"], f"{times['p50'] / ours:.2f}x")
        for name, times in report["latency_ms"].items()
    )
    title = f"Latency in ms, on {report['threads']} thread{'s' * (report['threads'] > 1)}"
    table(title, rows, ("", *(f"p{p}" for p in PERCENTILES), "runs", "time taken"))
    if "profile" in report:
        _show_profile(report["profile"])
    if report["match"] is False:
        show_errors(report["outputs"])
        say("The results differ from TensorFlow's. `tvm-tf verify` finds where.", "red")
    for note in report["notes"]:
        say(note, "yellow")


def _show_profile(kernels: list[Report]) -> None:
    total = sum(kernel["seconds"] for kernel in kernels) or 1.0
    rows = (
        (
            f"{kernel['seconds'] * 1e3:.3f}",
            f"{kernel['seconds'] / total:.1%}",
            kernel["calls"],
            kernel["gflops"] and f"{kernel['gflops']:.1f}",
            kernel["name"],
            brief(kernel["nodes"]),
        )
        for kernel in kernels
    )
    table("Time by kernel", rows, ("ms", "share", "calls", "GFLOP/s", "kernel", "nodes"))
