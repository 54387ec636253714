"""What narrow weights save: the size of the saved file, and the time of a model that memory limits."""

from pathlib import Path

from . import engines, forms
from .engines import Files
from .measure import Settings, decibels, figure, in_new_process, interleaved, print_table, progress
from .speed import confine

WORKLOADS = ("resnet50", "mobilenetv2", "encoder", "mlp-large")
# At batch 1 it uses each weight once, so its time is that of reading them.
TIMED = "mlp-large"
WEIGHTS = ("int8", "int4", "float16")
HEADINGS = [f'weights="{weights}"' for weights in WEIGHTS]


def report(settings: Settings) -> None:
    header = ["workload", "float32, MB", 'precision="int8"', *HEADINGS]
    rows = (in_new_process(_sizes, name, settings) for name in settings.workloads)
    print_table("Size of the saved file over float32's", header, rows)
    if TIMED in settings.workloads:
        rows = (in_new_process(_times, settings, threads) for threads in settings.threads)
        print_table(f"Time of {TIMED} over float32's", ["threads", "float32, ms", *HEADINGS], rows)


def _libraries(files: Files) -> dict[str, Path]:
    narrow = {weights: files.library(f"weights-{weights}", weights=weights) for weights in WEIGHTS}
    return {"float32": files.library(), **narrow}


def _sizes(name: str, settings: Settings) -> list[str]:
    model = forms.load(name)
    whole, *narrow = _libraries(Files(name, model.workload, settings)).values()
    calibrated = forms.our_library(name, model, settings, is_static=True)
    size = whole.stat().st_size
    row = [name, figure(size / 1e6), *(f"{path.stat().st_size / size:.3f}" for path in (calibrated, *narrow))]
    progress(" ".join(row))
    return row


def _times(settings: Settings, threads: int) -> list[str]:
    confine(threads)
    workload = forms.load(TIMED).workload
    files, values = Files(TIMED, workload, settings), [*workload.feeds.values()]
    calls = {name: engines.run_library(path, values, threads) for name, path in _libraries(files).items()}
    expected = engines.tensorflow(files, threads)()
    seconds = interleaved(calls, settings.rounds)
    cells = [
        f"{seconds[name] / seconds['float32']:.2f} ({decibels(calls[name](), expected):.0f} dB)"
        for name in WEIGHTS
    ]
    return [str(threads), figure(seconds["float32"] * 1e3), *cells]
