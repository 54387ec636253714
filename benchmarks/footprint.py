"""What compiling costs, and the peak memory of a process that only loads and runs a model."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from . import engines, workloads
from .measure import Settings, figure, in_new_process, megabytes, print_table, progress, timed


def report(settings: Settings) -> None:
    header = ["workload", "compile, s", "save, s", "compile, MB", "file, MB", "run, MB", "ONNX Runtime, MB"]
    print_table("Compile time and peak memory", header, (_row(name, settings) for name in settings.workloads))


def _row(name: str, settings: Settings) -> list[str]:
    progress(f"compiling {name}")
    library, inputs = settings.scratch / "footprint.so", settings.scratch / "inputs.npz"
    costs, onnx = in_new_process(_compile, name, settings, library, inputs)
    threads = max(settings.threads)
    ours = in_new_process(_peak_memory, engines.run_library, library, inputs, threads)
    try:
        theirs = onnx and figure(in_new_process(_peak_memory, engines.run_onnx, onnx, inputs, threads))
    except Exception:
        theirs = None
    return [name, *map(figure, (*costs, library.stat().st_size / 1e6, ours)), theirs or "fails"]


def _compile(name: str, settings: Settings, library: Path, inputs: Path) -> tuple[list[float], Path | None]:
    workload = workloads.make(name, settings.cases)
    model, compile_seconds = timed(engines.compile_workload, workload)
    costs = [compile_seconds, timed(model.save, library)[1], megabytes()]
    np.savez(inputs, *workload.feeds.values())
    try:
        return costs, engines.Files(name, workload, settings).onnx()
    except Exception:
        return costs, None


def _peak_memory(engine: Callable[..., engines.Call], model: Path, inputs: Path, threads: int) -> float:
    call = engine(model, [*np.load(inputs).values()], threads)
    for _ in range(5):
        call()
    return megabytes()
