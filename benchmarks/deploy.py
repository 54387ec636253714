"""What it takes to run a model where it is deployed, beside ONNX Runtime and LiteRT. Ours is a wheel."""

import os
import re
import statistics
import subprocess
import sys
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

import numpy as np

from . import workloads
from .engines import ENGINES, Files
from .measure import Settings, figure, in_new_process, interleaved, print_table, progress, timed
from .speed import TOLERANCE, relative_error

# A whole program for each engine. It is given its model, and an input as `x`.
_PROGRAMS = {
    "ours": """
sys.path.insert(0, path)
import deployed
deployed.load(threads=2)(x)
""",
    "onnxruntime": """
import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 2
session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
session.run(None, {session.get_inputs()[0].name: x})
""",
    "litert": """
from ai_edge_litert.interpreter import Interpreter
interpreter = Interpreter(path, num_threads=2)
interpreter.allocate_tensors()
interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
interpreter.invoke()
interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
""",
}
_START = "import sys, numpy\npath, x = sys.argv[1], numpy.load(sys.argv[2])\n"
_END = "print(open('/proc/self/status').read(), flush=True)\nimport os\nos._exit(0)"
_BUSY_SECONDS = 0.5


def report(settings: Settings) -> None:
    print_table("Deployed", ["", *_PROGRAMS], in_new_process(_rows, settings))


def _rows(settings: Settings) -> list[list[str]]:
    files = {
        name: Files(name, workloads.make(name, None), settings) for name in ("mlp", "mobilenetv2", "resnet50")
    }
    wheels = {name: _installed_wheel(each.library()) for name, each in files.items()}
    weights = sum(x.nbytes for x in files["mlp"].weights())
    sizes = [
        _folder_bytes(wheels["mlp"]) - weights,
        *map(_installed_bytes, ("onnxruntime", "ai-edge-litert")),
    ]
    rows = [["installed beside NumPy and the weights, MB", *(figure(size / 1e6) for size in sizes)]]
    for name in ("mobilenetv2", "resnet50"):
        progress(f"starting {name}")
        models = [wheels[name], files[name].onnx(), files[name].tflite()]
        seconds, peaks = _first_results(models, files[name], settings)
        rows += [[f"{name}: start to first result, ms", *(figure(x * 1e3) for x in seconds)]]
        rows += [[f"{name}: peak resident memory, MB", *map(figure, peaks)]]
    times = interleaved(_calls(files["mlp"], 1), settings.rounds).values()
    rows += [["mlp: a call, µs", *(figure(x * 1e6) for x in times)]]
    for name in ("mobilenetv2", "resnet50"):
        progress(f"running {name} on busy cores")
        rows += _while_busy(name, files[name], settings.rounds)
    return rows


def _installed_wheel(library: Path) -> Path:
    folder = library.with_suffix(".installed")
    command = ["compile", library, "--emit", "wheel", "--name", "deployed", "-o", f"{folder}/"]
    subprocess.run([sys.executable, "-m", "tvm_tf_frontend", *command], check=True, capture_output=True)
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    wheel.unlink()
    subprocess.run([sys.executable, "-m", "compileall", "-q", folder], check=True)  # as pip does
    return folder


def _folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _installed_bytes(distribution: str) -> int:
    """Its own files. Those of the packages that it requires would only add to them."""
    paths = (Path(file.locate()) for file in metadata.files(distribution) or ())
    return sum(path.stat().st_size for path in paths if path.is_file())


def _first_results(models: list[Path], files: Files, settings: Settings) -> tuple[list[float], list[float]]:
    """The median seconds of each engine's process, and its peak memory. Files are in the page cache."""
    np.save(feed := settings.scratch / "x.npy", *files.workload.feeds.values())
    commands = [
        [sys.executable, "-c", _START + program + _END, model, feed]
        for program, model in zip(_PROGRAMS.values(), models, strict=True)
    ]
    options = {"check": True, "capture_output": True, "text": True}
    rounds = [
        [timed(subprocess.run, command, **options) for command in commands] for _ in range(settings.rounds)
    ]
    peaks = [int(re.findall(r"VmHWM:\s*(\d+)", done.stdout)[0]) * 1024 / 1e6 for done, _ in rounds[-1]]
    return [statistics.median(seconds for _, seconds in runs) for runs in zip(*rounds, strict=True)], peaks


def _calls(files: Files, threads: int) -> dict[str, Callable[[], object]]:
    calls = {engine: ENGINES[engine](files, threads) for engine in _PROGRAMS}
    expected = ENGINES["tensorflow"](files, threads)()
    assert all(relative_error(call(), expected) <= TOLERANCE for call in calls.values())
    return calls


def _while_busy(name: str, files: Files, rounds: int) -> list[list[str]]:
    """The mean, since a median would hide the calls that stall."""
    calls = {threads: _calls(files, threads) for threads in (1, 2, 4)}
    runs: dict[tuple[int, str], list[float]] = {(n, engine): [] for n in calls for engine in _PROGRAMS}
    with _busy_cores():
        for _ in range(rounds):
            for (threads, engine), seconds in runs.items():
                time.sleep(0.1)  # for the last engine's workers to stop spinning
                end = time.perf_counter() + _BUSY_SECONDS
                while time.perf_counter() < end:
                    seconds.append(timed(calls[threads][engine])[1])
    return [
        [
            f"{name}: all cores busy, {threads} thread{'s' * (threads > 1)}, ms",
            *(figure(statistics.fmean(runs[threads, engine]) * 1e3) for engine in _PROGRAMS),
        ]
        for threads in calls
    ]


@contextmanager
def _busy_cores() -> Iterator[None]:
    hogs = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in os.sched_getaffinity(0)]
    try:
        yield
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()
