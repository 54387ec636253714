"""Compile models into a folder that runs by itself: `python -m benchmarks.gpu.bundle FOLDER`."""

import argparse
import json
import shutil
import tarfile
import tempfile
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
        return [tf.cumsum(bins), tf.argsort(x, stable=True), *sums, tf.reduce_sum(x * x), *tf.unique(bins)]

    return Workload(function, {"x": normal(20_000)})


def _schedules() -> Workload:
    """Each kind of team and of tile, on sizes that leave them partly empty."""
    import tensorflow as tf

    filters, matrix = normal(3, 3, 8, 136) / 8, normal(1056, 40) / 32

    @tf.function(input_signature=[tf.TensorSpec([2, 11, 12, 8], name="x")], autograph=False)
    def function(x: Any) -> list[Any]:
        image = tf.nn.conv2d(x, filters, 1, "SAME")
        rows, flat = tf.reshape(image, [-1, 136]), tf.reshape(x, [2, -1])
        heads = tf.reshape(rows[:, :32], [1, 264, 32])
        return [
            tf.nn.conv2d(x[..., :3], filters[:, :, :3, :21], 2, "SAME"),
            tf.nn.depthwise_conv2d(x, filters[..., :2], [1] * 4, "SAME"),
            tf.nn.softmax(rows),
            tf.reduce_sum(rows, 0),
            tf.reduce_max(tf.reshape(image, [2, -1]), 1),
            flat @ matrix,
            tf.reshape(image, [34, 1056]) @ matrix,
            tf.nn.softmax(tf.matmul(heads, heads, transpose_b=True) / 8) @ heads,
        ]

    return Workload(function, {"x": normal(2, 11, 12, 8)})


MODELS: dict[str, Callable[[], Workload]] = {
    "resnet50": lambda: _application("ResNet50"),
    "mobilenetv2": lambda: _application("MobileNetV2"),
    "encoder": lambda: _compressible(workloads.encoder()),
    "lstm": lambda: _compressible(workloads.lstm()),
    "algorithms": _algorithms,
    "schedules": _schedules,
}
_WITH_TENSOR_CORES, _SMALL = ("resnet50", "encoder", "schedules"), ("algorithms", "schedules")
PRECISIONS = ("float32", "tf32", "float16")


def add_model(folder: Path, name: str, options: argparse.Namespace) -> None:
    """Write its libraries, its inputs and TensorFlow's outputs: see `Case` in run.py."""
    workload = MODELS[name]()
    outputs = [output.numpy() for output in workload.model(*workload.feeds.values())]
    arrays = {f"run0_in{k}": x for k, x in enumerate(workload.feeds.values())}
    np.savez(folder / f"{name}.npz", **arrays, **{f"run0_out{k}": x for k, x in enumerate(outputs)})
    (folder / f"{name}.json").write_text(json.dumps({"runs": 1, "is_small": name in _SMALL}))
    module, _ = ttf.from_tensorflow(workload.model)
    for precision in options.precisions if name in _WITH_TENSOR_CORES else ["float32"]:
        model = ttf.build(module, "cuda", arch=options.arch, precision=precision, tune=options.tune)
        model.save(folder / f"{name}.{precision}.so")


def add_case(folder: Path, case: Path, arch: str) -> None:
    """From a folder with graph.pb, values.npz and case.json."""
    meta = json.loads((case / "case.json").read_text())
    shape = dict(zip(meta["inputs"], meta["shapes"], strict=True))
    cut = {"inputs": meta["inputs"], "outputs": meta["outputs"], "shape": shape}
    ttf.compile(case / "graph.pb", "cuda", arch=arch, **cut).save(folder / f"{case.name}.float32.so")
    shutil.copyfile(case / "values.npz", folder / f"{case.name}.npz")
    (folder / f"{case.name}.json").write_text(json.dumps(meta | {"is_small": True}))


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
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    parser.add_argument("--tune", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--cases", type=Path, help="a folder of recorded cases to add")
    options = parser.parse_args(arguments)
    add_runtime(options.folder)
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.models:
            add_model(Path(scratch), name, options)
        for graph in sorted(options.cases.glob("*/graph.pb")) if options.cases else ():
            add_case(Path(scratch), graph.parent, options.arch)
        # In one stream, the copies of CUDA's runtime take the room of one.
        with tarfile.open(options.folder / "models.tar.xz", "w:xz", preset=3) as archive:
            archive.add(scratch, ".")
    size = sum(path.stat().st_size for path in options.folder.rglob("*") if path.is_file())
    print(f"Wrote {size / 1e6:.0f} MB. On the GPU machine, run `python {options.folder / 'run.py'}`.")


if __name__ == "__main__":
    main()
