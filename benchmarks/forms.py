"""Each engine's int8 forms of a workload: which to try, where they are kept, and how to run them."""

import shutil
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures.process import BrokenProcessPool
from contextlib import redirect_stdout
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from . import engines, quantisers, trained, workloads
from .engines import Call, Files
from .measure import Settings, first_line, in_new_process, progress
from .workloads import Calibrated

TRANSFORMERS = ("encoder", "encoder-masked", "distilbert")
# These are tried with dynamic ranges too. No peer recommends that for a convolutional network.
NOT_CONVOLUTIONAL = (*TRANSFORMERS, "lstm", "mlp", "mlp-large")
FAILURE = "failure.txt"


@dataclass(frozen=True)
class Peer:
    quantise: Callable[..., None]
    file: str
    # A new release of one of these makes the kept files stale.
    packages: tuple[str, ...]


PEERS = {
    "openvino": Peer(quantisers.openvino, "model.xml", ("openvino", "nncf")),
    "onnxruntime": Peer(quantisers.onnxruntime, "model.onnx", ("onnxruntime",)),
    "litert": Peer(quantisers.litert, "model.tflite", ("ai-edge-litert",)),
}
ENGINES = ("ours", *PEERS)


@dataclass(frozen=True)
class Form:
    engine: str
    is_static: bool
    through_onnx: bool = False
    # Without VNNI, x86 sums pairs of products in 16 bits, which can saturate. OpenVINO and ONNX Runtime
    # offer 7-bit weights against that, at the same speed. None where the engine has no such choice.
    seven_bits: bool | None = None

    @property
    def words(self) -> list[str]:
        ranges = "static" if self.is_static else "dynamic"
        return [ranges, *["via ONNX"] * self.through_onnx, *["7-bit"] * bool(self.seven_bits)]

    def __str__(self) -> str:
        return f"{self.engine} ({', '.join(self.words)})"


def load(name: str) -> Calibrated:
    if name in trained.CLASSIFIERS:
        return trained.CLASSIFIERS[name]()
    return workloads.calibrated(workloads.make(name, None))


def candidates(name: str, wanted: Sequence[str]) -> list[Form]:
    is_convolutional, widths = name not in NOT_CONVOLUTIONAL, (False, True)
    # NNCF leaves alone the loops and Einsums of OpenVINO's TensorFlow reader, which tf2onnx rewrites.
    routes = (False,) if is_convolutional else (False, True)
    forms = [Form("ours", True), Form("litert", True)]
    forms += [Form("openvino", True, route, seven_bits) for route in routes for seven_bits in widths]
    forms += [Form("onnxruntime", True, seven_bits=seven_bits) for seven_bits in widths]
    if not is_convolutional:
        forms += [Form("ours", False), Form("litert", False), Form("openvino", False, through_onnx=True)]
        forms += [Form("onnxruntime", False, seven_bits=seven_bits) for seven_bits in widths]
    return [form for engine in wanted for form in forms if form.engine == engine]


def start(form: Form, name: str, model: Calibrated, settings: Settings, threads: int) -> Call:
    """A call on the workload's feeds. A peer's form must have been through `prepare`."""
    if form.engine == "ours":
        library = our_library(name, model, settings, form.is_static)
        return engines.run_library(library, [*model.workload.feeds.values()], threads)
    folder = _folder(form, name, settings)
    if (folder / FAILURE).exists():
        raise RuntimeError(f"{(folder / FAILURE).read_text()} (delete {folder.name} to try again)")
    return _run(form, folder, model, threads)


def our_library(name: str, model: Calibrated, settings: Settings, is_static: bool) -> Path:
    variant, samples = ("static", model.calibration) if is_static else ("dynamic", None)
    return Files(name, model.workload, settings).library(variant, precision="int8", calibration=samples)


def _run(form: Form, folder: Path, model: Calibrated, threads: int) -> Call:
    path = folder / PEERS[form.engine].file
    if form.engine == "openvino":
        return engines.run_openvino(path, model.workload, threads)
    run = engines.run_onnx if form.engine == "onnxruntime" else engines.run_litert
    return run(path, [*model.workload.feeds.values()], threads)


def prepare(name: str, forms: Iterable[Form], settings: Settings) -> None:
    """Make the peers' forms that the cache lacks, in another process, since a converter may crash."""
    folders = {form: _folder(form, name, settings) for form in forms if form.engine in PEERS}
    for folder in folders.values():
        shutil.rmtree(_partial(folder), ignore_errors=True)
    while missing := [form for form, folder in folders.items() if not folder.exists()]:
        try:
            in_new_process(_make_all, name, missing, settings)
        except BrokenProcessPool:
            folder = next((folder for folder in folders.values() if _partial(folder).exists()), None)
            if folder is None:
                raise
            (_partial(folder) / FAILURE).write_text("its process died")
            _partial(folder).rename(folder)


def _make_all(name: str, forms: list[Form], settings: Settings) -> None:
    model = load(name)
    for form in forms:
        progress(f"quantising {name} for {form}")
        folder = _folder(form, name, settings)
        partial = _partial(folder)
        partial.mkdir()
        try:
            with redirect_stdout(sys.stderr):  # the tools' progress bars are not part of the report
                _quantise(form, name, model, partial, settings)
            _run(form, partial, model, threads=1)()  # if it is going to crash, let it crash here
        except ImportError:
            raise  # a package that is not installed says nothing of the peer
        except Exception as error:
            (partial / FAILURE).write_text(first_line(error))
        partial.rename(folder)


def _quantise(form: Form, name: str, model: Calibrated, folder: Path, settings: Settings) -> None:
    peer, options = PEERS[form.engine], {}
    if form.engine != "litert":
        options = {"is_transformer": name in TRANSFORMERS, "seven_bits": bool(form.seven_bits)}
    if form.through_onnx:
        options["through_onnx"] = True
    samples = model.calibration if form.is_static else None
    peer.quantise(Files(name, model.workload, settings), folder / peer.file, samples, **options)


def _folder(form: Form, name: str, settings: Settings) -> Path:
    versions = map(metadata.version, PEERS[form.engine].packages)
    parts = [str(engines.cached_stem(name, settings)), form.engine, *versions]
    return Path("-".join([*parts, *(word.replace(" ", "-") for word in form.words)]))


def _partial(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.partial")
