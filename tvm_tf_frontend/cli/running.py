"""`tvm-tf run`."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import UsageError
from ..runtime.model import load
from . import arrays, steps
from .reports import Report, arrays_report, show_tensors
from .terminal import say, type_text, working


def run(library: Path, data: Path | None, output: Path | None, threads: int | None, as_json: bool) -> Report:
    """Without a file to write them to, the outputs' values are in the report."""
    if output:
        steps.check_destination(output, library, data)
    given = arrays.read_arrays(data) if data else {}
    with working() as announce:
        announce(f"Loading {library}")
        model = load(library, threads=threads)
    if model.inputs and not data:
        listed = ", ".join(f"'{spec.name}' {type_text(spec.dtype, spec.shape)}" for spec in model.inputs)
        raise UsageError(f"The model takes {listed}. Save them with numpy.savez, and pass --inputs IN.npz.")
    # A file has no aliases, so it holds such an output under each name.
    names = [name for spec in model.outputs for name in (spec.name, *spec.aliases)]
    if output:
        arrays.check_output_names(output, names)
    results = model.run(arrays.match_inputs(given, model.inputs))
    outputs = arrays_report(results)
    if output:
        arrays.write_outputs(output, {name: results[name] for name in names})
    else:
        for item, array in zip(outputs, results.values(), strict=True):
            item["values"] = _plain(array.tolist()) if as_json else np.array2string(array, threshold=100)
    return {"path": output and str(output), "outputs": outputs}


def show(report: Report) -> None:
    if report["path"]:
        say(f"Wrote {report['path']}.", "green")
        show_tensors(report)
        return
    for item in report["outputs"]:
        say(f"{item['name']}  {type_text(item['dtype'], item['shape'])}", "bold")
        for line in item["values"].split("\n"):
            say(line)


def _plain(value: Any) -> Any:
    """As JSON can hold it: a complex number as a pair, and NaN and the infinities as text."""
    match value:
        case list():
            return list(map(_plain, value))
        case bytes():
            return value.decode("utf-8", "backslashreplace")
        case complex():
            return _plain([value.real, value.imag])
        case float() if not math.isfinite(value):
            return str(value)
    return value
