"""Compile models into a folder that runs by itself: `python -m benchmarks.gpu.bundle FOLDER`."""

import argparse
import lzma
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

import tvm_tf_frontend as ttf

from .. import workloads
from ..workloads import Workload, normal

_PERIOD = 31


def _repeat_rows(variables: Iterable[Any]) -> None:
    """Weights keep their first few rows over and over. The library is as ever, but it compresses."""
    for variable in variables:
        if len(variable.shape) > 1:
            rows = variable.numpy().reshape(-1, variable.shape[-1])
            variable.assign(np.resize(rows[:_PERIOD], variable.shape))


def _application(name: str) -> Workload:
    def build(keras: Any) -> Any:
        network = getattr(keras.applications, name)(weights=None, classifier_activation=None)
        _repeat_rows(network.weights)  # before batch norm's statistics are taken
        return network

    return workloads.from_keras(build, {"image": normal(1, 224, 224, 3)})


def _compressible(workload: Workload) -> Workload:
    _repeat_rows(workload.model.get_concrete_function().variables)
    return workload


def _algorithms() -> Workload:
    """A scan, a sort, both kinds of scatter and a long sum, which the networks do not have."""
    import tensorflow as tf

    @tf.function(input_signature=[tf.TensorSpec([None], name="x")], autograph=False)
    def function(x: Any) -> list[Any]:
        bins = tf.cast(tf.abs(x) * 100, tf.int32) % 100
        sums = [tf.math.unsorted_segment_sum(values, bins, 100) for values in (x, bins)]
        return [tf.cumsum(bins), tf.argsort(x, stable=True), *sums, tf.reduce_sum(x * x)]

    return Workload(function, {"x": normal(20_000)})


MODELS: dict[str, Callable[[], Workload]] = {
    "resnet50": lambda: _application("ResNet50"),
    "mobilenetv2": lambda: _application("MobileNetV2"),
    "encoder": lambda: _compressible(workloads.encoder()),
    "lstm": lambda: _compressible(workloads.lstm()),
    "algorithms": _algorithms,
}
_WITH_TENSOR_CORES = ("resnet50", "encoder")


def add_model(folder: Path, name: str, arch: str) -> None:
    """Write `NAME.npz`, with the inputs and TensorFlow's outputs, and `NAME.PRECISION.so.xz`."""
    workload = MODELS[name]()
    outputs = [output.numpy() for output in workload.model(*workload.feeds.values())]
    np.savez(folder / f"{name}.npz", *workload.feeds.values(), *outputs)
    module, _ = ttf.from_tensorflow(workload.model)
    for precision in ("float32", "float16") if name in _WITH_TENSOR_CORES else ("float32",):
        library = folder / f"{name}.{precision}.so"
        ttf.build(module, "cuda", arch=arch, precision=precision).save(library)
        Path(f"{library}.xz").write_bytes(lzma.compress(library.read_bytes(), preset=1))
        library.unlink()


def add_runtime(folder: Path) -> None:
    """Everything that `run.py` imports, but for NumPy. Each model carries the rest."""
    ours, copy = Path(ttf.__file__).parent, folder / "tvm_tf_frontend"
    needless = shutil.ignore_patterns("__pycache__", "c", "vm")
    shutil.copytree(ours / "runtime", copy / "runtime", ignore=needless, dirs_exist_ok=True)
    for name in ("__init__.py", "errors.py"):
        shutil.copy(ours / name, copy)
    for name in ("run.py", "peers.py"):
        shutil.copy(Path(__file__).with_name(name), folder)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--arch", default="sm_90")
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS))
    options = parser.parse_args(arguments)
    add_runtime(options.folder)
    for name in options.models:
        add_model(options.folder, name, options.arch)
    size = sum(path.stat().st_size for path in options.folder.rglob("*") if path.is_file())
    print(f"Wrote {size / 1e6:.0f} MB. On the GPU machine, run `python {options.folder / 'run.py'}`.")


if __name__ == "__main__":
    main()
