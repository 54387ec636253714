"""What compiling costs, and the peak memory of a process that only loads and runs a model."""

import importlib
import inspect
import os
import tempfile
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from . import engines, workloads
from .measure import Settings, figure, in_new_process, megabytes, print_table, progress, timed


def report(settings: Settings) -> None:
    header = ["workload", "compile, s", "with new weights, s", "save, s"]
    header += ["compile, MB", "file, MB", "run, MB", "ONNX Runtime, MB"]
    print_table("Compile time and peak memory", header, (_row(name, settings) for name in settings.workloads))


def _row(name: str, settings: Settings) -> list[str]:
    progress(f"compiling {name}")
    library, inputs = settings.scratch / "footprint.so", settings.scratch / "inputs.npz"
    with tempfile.TemporaryDirectory(dir=settings.scratch) as cache:
        (cold, *costs), onnx = in_new_process(_compile, name, settings, cache, library, inputs)
        warm = in_new_process(_recompile, name, settings, cache)
    threads = max(settings.threads)
    ours = in_new_process(_peak_memory, engines.run_library, library, inputs, threads)
    try:
        theirs = onnx and figure(in_new_process(_peak_memory, engines.run_onnx, onnx, inputs, threads))
    except Exception:
        theirs = None
    missing = "fails" if find_spec("onnxruntime") and find_spec("tf2onnx") else "not installed"
    return [name, *map(figure, (cold, warm, *costs, library.stat().st_size / 1e6, ours)), theirs or missing]


def prepare(cache: str) -> None:
    """The package imports its compiler on first use, which is no part of a compile time."""
    os.environ["TVM_TF_CACHE"] = cache
    for module in ("api", "convert", "tf.load"):
        importlib.import_module(f"tvm_tf_frontend.{module}")


def _compile(
    name: str, settings: Settings, cache: str, library: Path, inputs: Path
) -> tuple[list[float], Path | None]:
    prepare(cache)
    workload = workloads.make(name, settings.cases)
    model, compile_seconds = timed(engines.compile_workload, workload)
    costs = [compile_seconds, timed(model.save, library)[1], megabytes()]
    np.savez(inputs, *workload.feeds.values())
    try:
        return costs, engines.Files(name, workload, settings).onnx()
    except Exception:
        return costs, None


def _recompile(name: str, settings: Settings, cache: str) -> float:
    prepare(cache)
    return timed(engines.compile_workload, retrained(workloads.make(name, settings.cases)))[1]


def retrained(workload: workloads.Workload) -> workloads.Workload:
    """With each float tensor of several elements scaled a little. A function is left untraced."""
    import tensorflow as tf

    if not workload.is_graph:
        network = inspect.getclosurevars(workload.model.python_function).nonlocals.get("network")
        for weight in network.trainable_weights if network else ():
            weight.assign(weight * 1.01)
        return workload
    for node in workload.model.node:
        if node.op == "Const" and node.attr["dtype"].type == tf.float32.as_datatype_enum:
            tensor = node.attr["value"].tensor
            if (value := tf.make_ndarray(tensor)).size > 1:
                tensor.CopyFrom(tf.make_tensor_proto(value * np.float32(1.01)))
    return workload


def _peak_memory(engine: Callable[..., engines.Call], model: Path, inputs: Path, threads: int) -> float:
    call = engine(model, [*np.load(inputs).values()], threads)
    for _ in range(5):
        call()
    return megabytes()
