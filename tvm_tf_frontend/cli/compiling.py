"""`tvm-tf compile`."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..packaging.header import header_text
from ..packaging.wheel import DEFAULT_VERSION, check_name, write_wheel
from ..runtime.files import atomic_writer, check_writable
from ..runtime.library import Library, is_library
from . import steps
from .options import BuildOptions, ModelOptions, WheelOptions
from .reports import Report, interface_report, ranks_report, show_tensors
from .terminal import Announce, say, size_text


def compile_to(
    output: Path,
    emit: str,
    path: Path,
    options: ModelOptions,
    build: BuildOptions,
    wheel: WheelOptions,
    announce: Announce,
) -> Report:
    started = time.perf_counter()
    name, version = wheel.name or "", wheel.wheel_version or DEFAULT_VERSION
    if emit == "wheel":
        _prepare_wheel(output, name, version)
    elif wheel != WheelOptions():
        raise UsageError("--name and --wheel-version are for --emit wheel.")
    else:
        steps.check_destination(output, path, build.calibration)
    report: Report = {}

    def load() -> Any:
        source = steps.load_source(path, options, announce)[1]
        report.update(ranks_report(source))
        return source

    def convert() -> Any:
        """The source is dropped, since the module has its own copy of the weights."""
        return steps.convert_source(load(), options, announce)

    if emit == "graphdef":
        _write(output, _graph_def_bytes(load(), as_text=output.suffix == ".pbtxt"))
    elif emit == "relax":
        _write(output, _relax_text(convert(), as_json=output.suffix == ".json").encode())
    else:
        is_compiled = emit != "library" and is_library(path)
        library = _read(path, options, build) if is_compiled else _compile(convert, build, announce)
        announce(f"Writing {output}")
        if emit == "wheel":
            output = write_wheel(library, output, name, version)
        elif emit == "header":
            _write(output, header_text(library.manifest).encode())
        else:
            library.write(output)
        report |= interface_report(library.manifest.interface) | {"target": library.manifest.target}
    seconds = round(time.perf_counter() - started, 2)
    return {"path": str(output), "emit": emit, "bytes": output.stat().st_size, "seconds": seconds} | report


def show(report: Report) -> None:
    say(f"Wrote {report['path']} ({size_text(report['bytes'])}) in {report['seconds']:.1f} s.", "green")
    show_tensors(report)


def _prepare_wheel(folder: Path, name: str, version: str) -> None:
    if not name:
        raise UsageError("--emit wheel needs the name of the package, as in --name my_model.")
    check_name(name, version)
    try:
        folder.mkdir(exist_ok=True)
    except OSError as error:
        raise UsageError(
            f"Cannot make the folder {str(folder)!r} for the wheel: {error.strerror}."
        ) from error
    check_writable(folder / f"{name}.whl")


def _compile(convert: Callable[[], Any], build: BuildOptions, announce: Announce) -> Library:
    steps.check_build(build)
    return steps.build_module(convert(), build, announce)._library


def _read(path: Path, options: ModelOptions, build: BuildOptions) -> Library:
    if (options, build) != (ModelOptions(), BuildOptions()):
        raise UsageError(f"'{path}' is compiled already, so it takes no options for the model or the target.")
    return Library.read(path)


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
