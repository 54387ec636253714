"""`tvm-tf compile`."""

import time
from pathlib import Path
from typing import Any

from ..runtime.files import atomic_writer
from . import steps
from .options import BuildOptions, ModelOptions
from .reports import Report, interface_report, show_tensors
from .terminal import Announce, say, size_text


def compile_to(
    output: Path, emit: str, path: Path, options: ModelOptions, build: BuildOptions, announce: Announce
) -> Report:
    started = time.perf_counter()
    steps.check_destination(output, path)
    if emit == "library":
        steps.check_target(build)
    source = steps.load_source(path, options, announce)[1]
    report: Report = {}
    if emit == "graphdef":
        _write(output, _graph_def_bytes(source, as_text=output.suffix == ".pbtxt"))
    else:
        module = steps.convert_source(source, options, announce)
        del source  # The module has its own copy of the weights.
        if emit == "relax":
            _write(output, _relax_text(module, as_json=output.suffix == ".json").encode())
        else:
            model = steps.build_module(module, build, announce)
            announce(f"Writing {output}")
            model.save(output)
            report = interface_report(model.manifest.interface) | {"target": model.manifest.target}
    seconds = round(time.perf_counter() - started, 2)
    return {"path": str(output), "emit": emit, "bytes": output.stat().st_size, "seconds": seconds} | report


def show(report: Report) -> None:
    say(f"Wrote {report['path']} ({size_text(report['bytes'])}) in {report['seconds']:.1f} s.", "green")
    show_tensors(report)


def _graph_def_bytes(source: Any, as_text: bool) -> bytes:
    from ..tf.export import export_graph

    graph_def = export_graph(source)
    return str(graph_def).encode() if as_text else graph_def.SerializeToString()


def _relax_text(module: Any, as_json: bool) -> str:
    import tvm

    return tvm.ir.save_json(module) if as_json else module.script() + "\n"


def _write(path: Path, content: bytes) -> None:
    with atomic_writer(path) as file:
        file.write(content)
