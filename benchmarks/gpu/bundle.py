"""Compile models into a folder that runs by itself: `python -m benchmarks.gpu.bundle FOLDER`."""

import argparse
import importlib.metadata
import importlib.util
import lzma
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

import tvm_tf_frontend as ttf
from tvm_tf_frontend.compiler.cuda import toolkit

from .. import workloads
from ..workloads import Workload, normal

THIS_PYTHON = "{}.{}".format(*sys.version_info)
# What the runtime imports, NumPy aside: each distribution's module.
_PACKAGES = {"apache-tvm-ffi": "tvm_ffi", "ml_dtypes": "ml_dtypes", "typing_extensions": "typing_extensions"}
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


def add_runtime(folder: Path, python: str) -> None:
    """Everything that `run.py` imports or loads, but for NumPy and NVIDIA's driver."""
    ours, tvm = _home("tvm_tf_frontend"), _home("tvm")
    wanted = [Path(__file__).with_name(name) for name in ("run.py", "peers.py")]
    copies = {path: path.name for path in wanted}
    copies |= {ours / name: f"tvm_tf_frontend/{name}" for name in ("__init__.py", "errors.py", "runtime")}
    libraries = [f"lib/libtvm_runtime{part}.so" for part in ("", "_extra", "_cuda")]
    copies |= {tvm / name: f"tvm/{name}" for name in ("_version.py", *libraries)}
    cudart = toolkit.find().runtime
    copies[cudart] = f"nvidia/cu13/lib/{cudart.name}"
    if python == THIS_PYTHON:
        for distribution, module in _PACKAGES.items():
            records = importlib.metadata.distribution(distribution)
            about = next(records.locate_file(file) for file in records.files or () if file.name == "RECORD")
            copies |= {path: path.name for path in (_home(module), Path(str(about)).parent)}
    else:
        pins = [f"{name}=={importlib.metadata.version(name)}" for name in _PACKAGES]
        options = [
            "--quiet",
            "--no-deps",
            "--no-compile",
            "--only-binary=:all:",
            f"--python-version={python}",
        ]
        subprocess.run(
            [sys.executable, "-m", "pip", "install", *options, f"--target={folder}", *pins], check=True
        )
    for source, name in copies.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if source.is_dir():
            shutil.copytree(
                source, folder / name, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True
            )
        else:
            shutil.copy(source, folder / name)
    (folder / "tvm" / "__init__.py").touch()


def _home(module: str) -> Path:
    spec = importlib.util.find_spec(module)
    assert spec and spec.origin
    return Path(spec.origin).parent if spec.submodule_search_locations else Path(spec.origin)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--arch", default="sm_90")
    parser.add_argument("--python", default=THIS_PYTHON, help="the GPU machine's version, such as 3.12")
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS))
    options = parser.parse_args(arguments)
    add_runtime(options.folder, options.python)
    for name in options.models:
        add_model(options.folder, name, options.arch)
    size = sum(path.stat().st_size for path in options.folder.rglob("*") if path.is_file())
    print(f"Wrote {size / 1e6:.0f} MB. On the GPU machine, run `python {options.folder / 'run.py'}`.")


if __name__ == "__main__":
    main()
