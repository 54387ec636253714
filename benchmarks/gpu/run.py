"""Check a bundle's models against TensorFlow's recorded outputs, time them, and write one report."""

import argparse
import ctypes
import json
import os
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import tvm_tf_frontend as ttf
from tvm_tf_frontend.runtime.native import gpu

# The greatest error allowed, as a fraction of an output's largest element.
TOLERANCE = {"float32": 1e-3, "tf32": 3e-2, "float16": 3e-2}
SANITIZERS = ("memcheck", "racecheck", "synccheck")
RIGHT = "right"


class OnGpu:
    """An array's copy on the GPU, as a DLPack tensor. It lasts as long as the process."""

    def __init__(self, array: np.ndarray) -> None:
        self._array, self._address = np.ascontiguousarray(array), ctypes.c_void_p()
        driver, context, size = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_size_t(array.nbytes)
        if status := (
            driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
            or driver.cuCtxSetCurrent(context)
            or driver.cuMemAlloc_v2(ctypes.byref(self._address), size)
            or driver.cuMemcpyHtoD_v2(self._address, ctypes.c_void_p(self._array.ctypes.data), size)
        ):
            raise ttf.RunError(f"An input could not be copied to the GPU: CUDA error {status}.")

    def __dlpack_device__(self) -> tuple[int, int]:
        return gpu.CUDA

    def __dlpack__(self, stream: Any = None) -> Any:
        capsule = self._array.__dlpack__()
        tensor = gpu.tensor_in(capsule)
        tensor.data, tensor.device_type = self._address.value, self.__dlpack_device__()[0]
        return capsule


def milliseconds(call: Callable[[], object], repeat: int) -> float:
    """The median, after a warm-up. `call` must wait for the GPU."""
    times = []
    for _ in range(repeat + repeat // 4):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[-repeat:])


class Case:
    """`NAME.PRECISION.so`, with `NAME.json` and `NAME.npz`, which holds `run0_in0`, `run0_out0` and so on.

    A run with no outputs must raise. With an `rtol` each element is judged, and else the largest error.
    """

    def __init__(self, library: Path) -> None:
        self.library = library
        self.name, self.precision, _ = library.name.rsplit(".", 2)
        self.meta = json.loads(library.with_name(f"{self.name}.json").read_text())

    def runs(self) -> Iterator[tuple[list[np.ndarray], list[np.ndarray]]]:
        values = np.load(self.library.with_name(f"{self.name}.npz"))

        def arrays(prefix: str) -> list[np.ndarray]:
            found = (values[f"{prefix}{k}"] for k in range(sum(key.startswith(prefix) for key in values)))
            return [x.astype(object) if x.dtype.kind == "S" else x for x in found]

        return ((arrays(f"run{r}_in"), arrays(f"run{r}_out")) for r in range(self.meta["runs"]))

    def agrees(self, actual: np.ndarray, expected: np.ndarray) -> bool:
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            return False
        if not self.meta.get("check_value", True):
            return True
        if expected.dtype.kind not in "fc":
            return np.array_equal(actual, expected)
        if "rtol" not in self.meta:
            return bool(np.abs(actual - expected).max() <= TOLERANCE[self.precision] * np.abs(expected).max())
        limits = (1e-2, 1e-2) if expected.dtype == np.float16 else (self.meta["rtol"], self.meta["atol"])
        return np.allclose(actual, expected, *limits, equal_nan=True)

    def verdict(self, model: ttf.Model) -> str:
        # Three times, since later calls replay what earlier ones recorded.
        for _ in range(3):
            model.reset_state()
            for number, (inputs, expected) in enumerate(self.runs()):
                try:
                    outputs = model.run(dict(zip((x.name for x in model.inputs), inputs, strict=True)))
                except ttf.Error as error:
                    if expected or "GPU" in str(error):
                        return f"FAILS in run {number}: {error}"
                    continue
                if len(outputs) != len(expected) or not all(map(self.agrees, outputs.values(), expected)):
                    return f"WRONG in run {number}"
        return RIGHT


def check(case: Case, options: argparse.Namespace) -> str:
    """A line of the report, and perhaps a profile."""
    model = ttf.load(case.library)
    verdict, inputs = case.verdict(model), next(case.runs())[0]
    lines = [f"{case.name} in {case.precision}: {verdict}"]
    if verdict != RIGHT or "rtol" in case.meta or not options.repeat:
        return lines[0]
    on_gpu = [*map(OnGpu, inputs)]
    calls = [("ours", lambda: model(*on_gpu)), ("ours from NumPy", lambda: model(*inputs))]
    lines += [f"  {who}: {milliseconds(call, options.repeat):.3f} ms" for who, call in calls]
    if options.profile:
        lines.append(str(model.profile(dict(zip((x.name for x in model.inputs), inputs, strict=True)))))
    if options.peers:
        lines += _peers(case, options.repeat)
    return "\n".join(lines)


def _peers(case: Case, repeat: int) -> Iterator[str]:
    import peers

    for peer, make in peers.available(case.name, case.precision):
        try:
            yield f"  {peer}: {milliseconds(make(), repeat):.3f} ms"
        except Exception as error:
            yield f"  {peer} fails: {error!r:.200}"


def in_new_process(
    command: list[str], cases: list[Case], flags: list[str], seconds: float
) -> tuple[bool, str]:
    """After a kernel's fault, CUDA is of no more use to a process."""
    own = [sys.executable, __file__, *flags, "--only", *(str(case.library) for case in cases)]
    try:
        done = subprocess.run([*command, *own], capture_output=True, text=True, timeout=max(seconds, 1))
    except subprocess.TimeoutExpired:
        return False, f"{cases[0].name}: OUT OF TIME"
    ending = f"\n{cases[0].name}: ended with {done.returncode}. {done.stderr[-2000:]}" * bool(done.returncode)
    return not done.returncode, done.stdout.strip() + ending


def sections(cases: list[Case], options: argparse.Namespace) -> Iterator[tuple[bool, str]]:
    """Each part of the report, and whether all was well there."""
    deadline = time.monotonic() + options.seconds
    flags = [
        f"--repeat={options.repeat}",
        *["--profile"] * options.profile,
        *["--no-peers"] * (not options.peers),
    ]
    for case in cases:
        yield in_new_process([], [case], flags, min(deadline - time.monotonic(), options.seconds / 4))
    path = os.pathsep.join([os.environ.get("PATH", ""), "/usr/local/cuda/bin"])
    if not (sanitizer := shutil.which("compute-sanitizer", path=path)):
        yield True, "compute-sanitizer is not installed, and was NOT RUN."
        return
    for tool in SANITIZERS if (small := [case for case in cases if case.meta["is_small"]]) else ():
        command = [sanitizer, "--tool", tool, "--error-exitcode", "1"]
        is_well, text = in_new_process(command, small, ["--repeat=0"], deadline - time.monotonic())
        yield is_well, f"compute-sanitizer, {tool}: {'clean' if is_well else text[-4000:]}"


def report(options: argparse.Namespace) -> int:
    verdicts = []
    with tempfile.TemporaryDirectory() as scratch, options.report.open("w") as file:
        with tarfile.open(options.folder / "models.tar.xz") as archive:
            archive.extractall(scratch, filter="data")
        cases = [*map(Case, sorted(Path(scratch).glob("*.so")))]
        for is_well, text in sections(cases, options):
            verdicts.append(is_well)
            for stream in (sys.stdout, file):
                print(text, file=stream, flush=True)
        print(f"{verdicts.count(False)} of {len(verdicts)} parts failed.", file=file)
    return 0 if cases and all(verdicts) else 1


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", nargs="?", type=Path, default=Path(__file__).parent)
    add("--report", type=Path, default=Path("report.txt"))
    add("--repeat", type=int, default=200, help="timed runs; with 0, only check")
    add("--peers", action=argparse.BooleanOptionalAction, default=True, help="PyTorch and JAX, if installed")
    add("--profile", action="store_true", help="add the time of each kernel")
    add("--seconds", type=float, default=540, help="what is not done by then is reported as out of time")
    add("--only", nargs="+", type=Path, metavar="LIBRARY", help="check these unpacked ones, in this process")
    options = parser.parse_args(arguments)
    if not options.only:
        return report(options)
    try:
        texts = [check(Case(library), options) for library in options.only]
    except ttf.Error as failure:
        print(failure, file=sys.stderr)
        return 2
    print(*texts, sep="\n")
    return 0 if all(text.partition("\n")[0].endswith(f": {RIGHT}") for text in texts) else 1


if __name__ == "__main__":
    sys.exit(main())
