"""Compile and run times beside those of another commit of the compiler."""

import io
import statistics
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np

from . import engines, footprint, workloads
from .measure import Settings, figure, in_new_process, interleaved, print_table, progress, timed

_ROOT = Path(__file__).parents[1]
# The other commit's package comes first on the path, and these benchmarks second.
_ELSEWHERE = (
    "import sys; sys.path[:0] = sys.argv[1:3]; from benchmarks import baseline; baseline.child(*sys.argv[3:])"
)


def report(settings: Settings) -> None:
    archive = ["git", "-C", _ROOT, "archive", settings.against, "tvm_tf_frontend"]
    with tarfile.open(
        fileobj=io.BytesIO(subprocess.run(archive, check=True, capture_output=True).stdout)
    ) as tar:
        tar.extractall(settings.scratch / "other", filter="data")
    header = ["workload", "its compile, s", "ours", "ratio", "with new weights", "ratio"]
    header += [f"run time, {threads} thread{'s' * (threads > 1)}" for threads in settings.threads]
    print_table(f"Beside {settings.against}", header, (_row(name, settings) for name in settings.workloads))


def _row(name: str, settings: Settings) -> list[str]:
    theirs, ours = settings.scratch / "theirs.so", settings.scratch / "ours.so"
    with tempfile.TemporaryDirectory(dir=settings.scratch) as cache:
        before = _compile(settings.scratch / "other", name, settings, "0", theirs)
        cold = _compile(_ROOT, name, settings, cache, ours)
        warm = _compile(_ROOT, name, settings, cache, "")
    ratios = in_new_process(_run_times, ours, theirs, settings)
    cells = [name, *map(figure, (before, cold)), f"{cold / before:.2f}", figure(warm), f"{warm / before:.2f}"]
    progress(" ".join(cells := cells + [f"{ratio:.2f}" for ratio in ratios]))
    return cells


def _compile(package: Path, name: str, settings: Settings, cache: str, library: Path | str) -> float:
    command = [sys.executable, "-c", _ELSEWHERE, package, _ROOT, name, settings.cases or "", cache, library]
    return float(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout)


def child(name: str, cases: str, cache: str, library: str) -> None:
    """Print how long it takes to compile. With no `library` to save, the weights are new."""
    footprint.prepare(cache)
    workload = workloads.make(name, Path(cases))
    model, seconds = timed(engines.compile_workload, workload if library else footprint.retrained(workload))
    print(seconds)
    if library:
        model.save(library)
        np.savez(Path(library).with_suffix(".npz"), *workload.feeds.values())


def _run_times(ours: Path, theirs: Path, settings: Settings) -> list[float]:
    """Where a model's memory happens to lie changes its speed, so each is loaded several times."""
    values = [*np.load(ours.with_suffix(".npz")).values()]

    def ratio(threads: int) -> float:
        calls = {path.name: engines.run_library(path, values, threads) for path in (ours, theirs)}
        mine, other = interleaved(calls, -(-settings.rounds // 3)).values()
        return mine / other

    return [statistics.median(ratio(threads) for _ in range(3)) for threads in settings.threads]
