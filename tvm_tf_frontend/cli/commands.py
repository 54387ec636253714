"""The commands and their arguments. Each makes a report, and prints it for a person or as JSON."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option, Typer

from .. import __version__
from ..errors import UnsupportedError, UsageError
from ..runtime.text import suggest
from . import terminal
from .options import LEAST_SNR, BuildOptions, ModelOptions, ServeOptions, Threads, WheelOptions
from .reports import Report

EXIT_MISMATCH = 1

app = Typer(
    help="Compile TensorFlow models with TVM, and inspect, verify, time, run and serve them.",
    epilog="Start with: tvm-tf inspect MODEL",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="rich",
    context_settings={"help_option_names": ["-h", "--help"]},
)

_SOURCES = "A SavedModel, GraphDef, TF1 checkpoint, .keras or .h5 file"
Source = Annotated[Path, Argument(metavar="MODEL", help=f"{_SOURCES}.")]
SourceOrLibrary = Annotated[Path, Argument(metavar="MODEL", help=f"{_SOURCES}, or a compiled library.")]
Json = Annotated[bool, Option("--json", help="Print the report as JSON.")]
Data = Annotated[Path | None, Option(metavar="IN.npz", help="Input arrays by name.", show_default="made up")]


class Emit(StrEnum):
    library = "library"
    header = "header"
    wheel = "wheel"
    relax = "relax"
    graphdef = "graphdef"


class Peer(StrEnum):
    tensorflow = "tensorflow"
    onnx = "onnx"


def command(name: str) -> Callable[[Callable[..., None]], None]:
    """Register a command. A parameter that is a dataclass stands for one option for each of its fields."""

    def register(function: Callable[..., None]) -> None:
        own = inspect.signature(function).parameters
        groups: dict[str, Any] = {
            key: p.annotation for key, p in own.items() if dataclasses.is_dataclass(p.annotation)
        }
        shared = {key: inspect.signature(group).parameters for key, group in groups.items()}

        @functools.wraps(function)
        def regroup(**values: Any) -> None:
            grouped = {
                key: groups[key](**{f: values.pop(f) for f in fields}) for key, fields in shared.items()
            }
            function(**values, **grouped)

        flat = [p for key in own for p in (shared[key].values() if key in shared else [own[key]])]
        regroup.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in flat])  # type: ignore[attr-defined]
        regroup.__annotations__ = {p.name: p.annotation for p in flat}
        app.command(name)(regroup)

    return register


def _print_version(asked: bool) -> None:
    if asked:
        print(f"tvm-tf {__version__}")
        raise Exit


@app.callback()
def _common(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


@command("inspect")
def inspect_model(model: SourceOrLibrary, options: ModelOptions, as_json: Json = False) -> None:
    """Show a model's signatures, inputs, outputs, ops and loops, and whether it converts."""
    with terminal.working() as announce:
        from . import inspection

        report = inspection.inspect(model, options, announce)
    _finish(report, as_json, inspection.show)


@command("compile")
def compile_model(
    model: Source,
    output: Annotated[
        Path, Option("--output", "-o", metavar="OUT.so", help="The file to write, or a wheel's folder.")
    ],
    options: ModelOptions,
    build: BuildOptions,
    wheel: WheelOptions,
    emit: Annotated[
        Emit,
        Option(
            help="A library, its C header, a wheel, the Relax module as text or .json, or the graph as "
            ".pb or .pbtxt. For a header or a wheel, MODEL may be a compiled library."
        ),
    ] = Emit.library,
    as_json: Json = False,
) -> None:
    """Compile a model to one library, which runs without TensorFlow."""
    with terminal.working() as announce:
        from . import compiling

        report = compiling.compile_to(output, emit.value, model, options, build, wheel, announce)
    _finish(report, as_json, compiling.show)


@command("verify")
def verify_model(
    model: Source,
    options: ModelOptions,
    build: BuildOptions,
    data: Data = None,
    library: Annotated[
        Path | None, Option(metavar="OUT.so", help="Verify this library, rather than compile one.")
    ] = None,
    rtol: Annotated[float | None, Option(min=0, help="Relative tolerance.", show_default="1e-3")] = None,
    atol: Annotated[
        float | None,
        Option(
            min=0, help="Absolute tolerance, times the largest value if that is over 1.", show_default="1e-4"
        ),
    ] = None,
    min_snr: Annotated[
        float, Option(metavar="DB", help="The least signal-to-noise ratio of a quantised model's outputs.")
    ] = LEAST_SNR,
    seed: Annotated[int, Option(min=0, help="For made-up inputs.")] = 0,
    as_json: Json = False,
) -> None:
    """Compare the compiled model with TensorFlow, and find the first node that diverges."""
    data = _data(options, data)
    with terminal.working() as announce:
        from . import comparison, verification

        trial = verification.set_up_trial(
            model, options, build, announce, data=data, seed=seed, library=library
        )
        report = verification.verify(trial, comparison.Tolerance(rtol, atol, min_snr), announce)
    _finish(report, as_json, verification.show)


@command("bench")
def bench_model(
    model: SourceOrLibrary,
    options: ModelOptions,
    build: BuildOptions,
    data: Data = None,
    against: Annotated[Peer, Option(help="onnx adds ONNX Runtime, through tf2onnx.")] = Peer.tensorflow,
    profile: Annotated[bool, Option("--profile", help="Also show the time by kernel.")] = False,
    threads: Threads = None,
    seconds: Annotated[float, Option(min=0, max=86400, help="How long to time each engine.")] = 2.0,
    as_json: Json = False,
) -> None:
    """Time the compiled model beside TensorFlow."""
    data = _data(options, data)
    with terminal.working() as announce:
        from . import timing

        report = timing.bench(
            model,
            options,
            build,
            announce,
            data=data,
            threads=threads,
            seconds=seconds,
            against_onnx=against is Peer.onnx,
            profile=profile,
        )
    _finish(report, as_json, timing.show)


@command("run")
def run_library(
    library: Annotated[
        Path,
        Argument(metavar="OUT.so", help="A compiled library. It is native code: run only what you trust."),
    ],
    data: Annotated[
        Path | None, Option("--inputs", "--data", "-i", metavar="IN.npz", help="Input arrays by name.")
    ] = None,
    output: Annotated[
        Path | None,
        Option(
            "--output", "-o", metavar="OUT.npz", help="Where to write the outputs.", show_default="print them"
        ),
    ] = None,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Run a compiled library on the arrays in a file."""
    from . import running

    _finish(running.run(library, data, output, threads, as_json), as_json, running.show)


@command("serve")
def serve_library(
    library: Annotated[
        Path,
        Argument(metavar="OUT.so", help="A compiled library, or a folder of versions such as 1/model.so."),
    ],
    options: ServeOptions,
    threads: Threads = None,
) -> None:
    """Serve a compiled library with TensorFlow Serving's REST API."""
    from . import serving

    serving.serve(library, options, threads)


@command("ops")
def list_ops(
    names: Annotated[
        list[str] | None, Argument(metavar="OP...", help="Only these ops.", show_default="all")
    ] = None,
    as_json: Json = False,
) -> None:
    """List the ops that compile, with their limits."""
    with terminal.working() as announce:
        announce("Reading the rules")
        from ..rules import limits, supported_ops

        supported, limited = sorted(supported_ops()), limits()
    for name in set(names or ()) - set(supported):
        raise UnsupportedError(f"'{name}' does not compile.{suggest(name, supported)} See --fallback.")
    report = {"ops": {op: {"limits": limited.get(op)} for op in names or supported}}
    _finish(report, as_json, _show_ops)


def _show_ops(report: Report) -> None:
    rows = ((op, entry["limits"]) for op, entry in report["ops"].items())
    terminal.table(f"{len(report['ops'])} op{'s' * (len(report['ops']) > 1)}", rows, ("op", "left out"))


def _data(options: ModelOptions, data: Path | None) -> Path | None:
    """`run` takes its arrays as --inputs, so here too a NumPy file is understood among the names."""
    files = [text for text in options.inputs or () if text.endswith((".npz", ".npy"))]
    options.inputs = [text for text in options.inputs or () if text not in files]
    if len(files) + (data is not None) > 1:
        raise UsageError("Pass one file of input arrays, with --data.")
    return Path(files[0]) if files else data


def _finish(report: Report, as_json: bool, show: Callable[[Report], None]) -> None:
    with terminal.printing():
        (terminal.print_json if as_json else show)(report)
    if report.get("match") is False:
        raise Exit(EXIT_MISMATCH)
