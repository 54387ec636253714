"""Latency in int8, beside our float32 and the fastest of each peer's int8 forms."""

import gc
import re
import statistics
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from . import engines, forms
from .engines import Files
from .forms import Form
from .measure import (
    Settings,
    decibels,
    figure,
    first_line,
    in_new_process,
    interleaved,
    print_table,
    progress,
)
from .speed import confine, plural

WORKLOADS = ("resnet50", "mobilenetv2", "efficientnetb0", "encoder", "encoder-masked", "lstm")
FLOAT = "ours float32"
# By their flags in /proc/cpuinfo.
FEATURES = {
    "AVX2": "avx2",
    "AVX-512": "avx512f",
    "AVX-512 VNNI": "avx512_vnni",
    "AVX-VNNI": "avx_vnni",
    "AMX": "amx_int8",
    "ARM dotprod": "asimddp",
}


@dataclass
class Row:
    workload: str
    # By form, or FLOAT.
    seconds: dict[Form | str, float] = field(default_factory=dict)
    decibels: dict[Form | str, float] = field(default_factory=dict)
    failures: dict[Form | str, str] = field(default_factory=dict)

    def fastest(self, column: str) -> Form | str | None:
        found = [form for form in self.seconds if getattr(form, "engine", form) == column]
        return min(found, key=self.seconds.__getitem__, default=None)

    @property
    def ratio(self) -> float | None:
        ours = self.fastest("ours")
        peers = [self.seconds[form] for form in map(self.fastest, forms.PEERS) if form]
        return self.seconds[ours] / min(peers) if ours and peers else None


def cpu_features() -> dict[str, bool]:
    flags = set(re.findall(r"\w+", Path("/proc/cpuinfo").read_text()))
    return {name: flag in flags for name, flag in FEATURES.items()}


def print_features() -> None:
    print("\n" + ", ".join(f"{name}: {'yes' if has else 'no'}" for name, has in cpu_features().items()))


def report(settings: Settings) -> None:
    print_features()
    for name in settings.workloads:
        forms.prepare(name, _recommended(name, settings), settings)
    for threads in settings.threads:
        rows = in_new_process(_measure_all, settings, threads)
        _print_times(rows, settings, threads)
        _print_forms(rows, threads)
    columns = _columns(settings)
    title = "Signal-to-noise ratio of each engine's fastest form against TensorFlow's float32, dB"
    print_table(title, ["workload", *map(_heading, columns)], (_noise_cells(row, columns) for row in rows))


def _recommended(name: str, settings: Settings) -> list[Form]:
    """Weights have 7 bits on the CPUs where 8 can saturate."""
    has = cpu_features()
    saturates = has["AVX2"] and not (has["AVX-512 VNNI"] or has["AVX-VNNI"])
    return [form for form in forms.candidates(name, settings.engines) if form.seven_bits in (None, saturates)]


def _columns(settings: Settings) -> list[str]:
    peers = [engine for engine in settings.engines if engine != "ours"]
    return ["ours", FLOAT, *peers] if "ours" in settings.engines else peers


def _heading(column: str) -> str:
    return "ours int8" if column == "ours" else column


def _print_times(rows: list[Row], settings: Settings, threads: int) -> None:
    columns = _columns(settings)
    header = ["workload", *map(_heading, columns), "ours / fastest peer"]
    title = f"Milliseconds a call in int8, {plural(threads)}"
    print_table(title, header, (_time_cells(row, columns) for row in rows))
    if ratios := [row.ratio for row in rows if row.ratio]:
        print(f"\nGeometric mean of {len(ratios)} ratios: {statistics.geometric_mean(ratios):.2f}")


def _time_cells(row: Row, columns: list[str]) -> list[str]:
    times = [figure(row.seconds[form] * 1e3) if form else "fails" for form in map(row.fastest, columns)]
    return [row.workload, *times, f"{row.ratio:.2f}" if row.ratio else ""]


def _noise_cells(row: Row, columns: list[str]) -> list[str]:
    cells = [f"{row.decibels[form]:.1f}" if form else "fails" for form in map(row.fastest, columns)]
    return [row.workload, *cells]


def _print_forms(rows: list[Row], threads: int) -> None:
    cells = (
        [row.workload, str(form), figure(seconds * 1e3), f"{row.decibels[form]:.1f}"]
        for row in rows
        for form, seconds in row.seconds.items()
    )
    print_table(f"Every form that was tried, {plural(threads)}", ["workload", "form", "ms", "SNR, dB"], cells)
    print()
    for row in rows:
        for form, failure in row.failures.items():
            print(f"- {form} on {row.workload}: `{failure}`")


def _measure_all(settings: Settings, threads: int) -> list[Row]:
    confine(threads)
    rows = []
    for name in settings.workloads:
        rows.append(_measure(name, settings, threads))
        progress(f"{plural(threads)}: {' '.join(_time_cells(rows[-1], _columns(settings)))}")
        gc.collect()
    return rows


def _measure(name: str, settings: Settings, threads: int) -> Row:
    model = forms.load(name)
    files = Files(name, model.workload, settings)
    starts = {
        form: partial(forms.start, form, name, model, settings) for form in _recommended(name, settings)
    }
    if "ours" in settings.engines:
        starts = {FLOAT: partial(engines.ours, files)} | starts
    row, expected, calls = Row(name), engines.tensorflow(files, threads)(), {}
    for form, start in starts.items():
        try:
            call = start(threads)
            row.decibels[form] = decibels(call(), expected)
            calls[form] = call
        except Exception as error:
            row.failures[form] = first_line(error)
    row.seconds = interleaved(calls, settings.rounds)
    return row
