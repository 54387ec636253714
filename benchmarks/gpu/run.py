"""Check a bundle's models against TensorFlow's recorded outputs, and time them. Needs only NumPy."""

import argparse
import ctypes
import lzma
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import tvm_tf_frontend as ttf
from tvm_tf_frontend.runtime.native import gpu

# The greatest error allowed, as a fraction of an output's largest element.
TOLERANCE = {"float32": 1e-3, "float16": 3e-2}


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


def error(actual: np.ndarray, expected: np.ndarray) -> float:
    if actual.shape != expected.shape or not np.isfinite(actual).all():
        return np.inf
    if expected.dtype.kind != "f":
        return 0.0 if np.array_equal(actual, expected) else np.inf
    return float(np.abs(actual - expected).max() / np.abs(expected).max())


def load(packed: Path) -> ttf.Model:
    with tempfile.NamedTemporaryFile() as file:
        file.write(lzma.decompress(packed.read_bytes()))
        file.flush()
        return ttf.load(file.name)


def check(packed: Path, options: argparse.Namespace) -> bool:
    name, precision = packed.name.split(".")[:2]
    model, arrays = load(packed), list(np.load(packed.with_name(f"{name}.npz")).values())
    feeds = {spec.name: array for spec, array in zip(model.inputs, arrays, strict=False)}
    # Twice, since the second run replays the graph that the first recorded.
    runs = [model.run(feeds).values() for _ in range(2)]
    worst = max(error(*pair) for run in runs for pair in zip(run, arrays[len(feeds) :], strict=True))
    passed = worst <= TOLERANCE[precision]
    times = {}
    if options.repeat:
        on_gpu = [*map(OnGpu, feeds.values())]
        times["ours"] = milliseconds(lambda: model(*on_gpu), options.repeat)
        times["ours from NumPy"] = milliseconds(lambda: model.run(feeds), options.repeat)
    if options.repeat and options.peers:
        import peers

        times |= {peer: milliseconds(call, options.repeat) for peer, call in peers.calls(name, precision)}
    shown = "".join(f", {who} {ms:.3f} ms" for who, ms in times.items())
    print(f"{name} in {precision}: {'right' if passed else 'WRONG'} (error {worst:.1e}){shown}", flush=True)
    if options.profile:
        print(model.profile(feeds))
    return passed


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path(__file__).parent)
    parser.add_argument("--repeat", type=int, default=200, help="timed runs; with 0, only check")
    parser.add_argument("--peers", action="store_true", help="time PyTorch and JAX too, if installed")
    parser.add_argument("--profile", action="store_true", help="print the time of each kernel")
    options = parser.parse_args(arguments)
    try:
        verdicts = [check(packed, options) for packed in sorted(options.folder.glob("*.so.xz"))]
    except ttf.Error as failure:
        print(failure, file=sys.stderr)
        return 2
    return 0 if verdicts and all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
