"""How near each int8 form of a trained classifier stays to TensorFlow's float32, on held-out inputs."""

import numpy as np

from . import engines, forms
from .engines import Call, Files
from .forms import Form
from .int8 import print_features
from .measure import Settings, decibels, first_line, in_new_process, print_table, progress
from .speed import confine
from .workloads import Calibrated


def report(settings: Settings) -> None:
    print_features()
    for name in settings.workloads:
        forms.prepare(name, _forms(name, settings), settings)
        in_new_process(_report_one, name, settings)


def _forms(name: str, settings: Settings) -> list[Form]:
    """Ours is shown with dynamic ranges on every network, since that is what it does without samples."""
    ours = [Form("ours", True), Form("ours", False)] if "ours" in settings.engines else []
    return [*ours, *(form for form in forms.candidates(name, settings.engines) if form not in ours)]


def _report_one(name: str, settings: Settings) -> None:
    threads = max(settings.threads)
    confine(threads)
    model = forms.load(name)
    expected = _logits(engines.tensorflow(Files(name, model.workload, settings), threads), model)
    rows, failures = [], []
    for form in _forms(name, settings):
        try:
            logits = _logits(forms.start(form, name, model, settings, threads), model)
            rows.append([str(form), *_cells(logits, expected)])
        except Exception as error:
            rows.append([str(form), "fails", ""])
            failures.append(f"- {form}: `{first_line(error)}`")
        progress(f"{name}: {' '.join(rows[-1])}")
    title = f"{name} against TensorFlow's float32, calibrated on {len(model.calibration)} other inputs"
    print_table(title, ["form", "SNR of the logits, dB", "same top-1"], rows)
    print("", *failures, sep="\n", flush=True)


def _logits(call: Call, model: Calibrated) -> np.ndarray:
    """A row for each held-out input. A call reads the workload's feeds, so each input is copied there."""
    rows = []
    for sample in model.evaluation:
        for name, value in sample.items():
            np.copyto(model.workload.feeds[name], value)
        [logits] = call()
        rows.append(np.array(logits))
    return np.concatenate(rows)


def _cells(logits: np.ndarray, expected: np.ndarray) -> list[str]:
    same = np.count_nonzero(logits.argmax(-1) == expected.argmax(-1))
    return [f"{decibels([logits], [expected]):.1f}", f"{same} of {len(expected)}"]
