"""Loading and compiling, as the commands do them."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import UsageError
from ..runtime.files import check_writable
from . import arrays
from .options import BuildOptions, ModelOptions
from .terminal import Announce

if TYPE_CHECKING:
    from ..compiler import Options
    from ..runtime.model import Model
    from ..tf.load import Source
    from ..tf.load.program import Program


def read_program(path: Path, options: ModelOptions, announce: Announce) -> "Program":
    loading = options.for_loading()
    announce("Importing TensorFlow")
    from ..tf.load import read

    announce(f"Reading {path}")
    return read(path, tags=options.tags, shape=loading["shape"], allow_lambda=options.allow_lambda)


def load_source(path: Path, options: ModelOptions, announce: Announce) -> tuple["Program", "Source"]:
    program = read_program(path, options, announce)
    from ..tf.load import load

    return program, load(program, **options.for_loading())


def convert_source(source: "Source", options: ModelOptions, announce: Announce) -> Any:
    from .. import api

    announce(f"Converting {len(source.graph.nodes):,} nodes")
    return api.from_tensorflow(source, **options.for_converting())[0]


def build_module(module: Any, build: BuildOptions, announce: Announce, threads: int | None = None) -> "Model":
    from .. import api

    announce(f"Compiling for {build.target}")
    return api.build(module, threads=threads, calibration=_samples(module, build), **build.for_building())


def layer_errors(
    module: Any, build: BuildOptions, feeds: Mapping[str, Any]
) -> list[tuple[tuple[str, ...], float]]:
    from ..compiler import entry, layer_errors

    interface = entry.bind(module, {})[1]
    return layer_errors(module, interface, _options(build), _samples(module, build), [feeds])


def _samples(module: Any, build: BuildOptions) -> Iterable[Mapping[str, Any]] | None:
    from ..compiler import entry

    inputs = entry.bind(module, {})[1].inputs
    return arrays.samples(build.calibration, inputs) if build.calibration else None


def check_build(build: BuildOptions) -> None:
    """A mistake here should not wait for TensorFlow and the conversion."""
    _options(build)
    if build.calibration:
        arrays.read_arrays(build.calibration)


def quantisation(build: BuildOptions) -> dict[str, Any]:
    """What the manifest says of a library that these options have quantised."""
    return _options(build).quantisation(is_calibrated=bool(build.calibration))


def _options(build: BuildOptions) -> "Options":
    from ..compiler import Options, resolve_target

    given = build.for_building()
    kind = resolve_target(given.pop("target"), given.pop("arch")).kind.name
    return Options(**given).for_target(kind, is_calibrated=bool(build.calibration))[0]


def check_destination(output: Path, *sources: Path | None) -> None:
    check_writable(output)
    for source in sources:
        if source is not None and os.path.exists(source) and output.exists() and output.samefile(source):
            raise UsageError(f"Writing '{output}' would overwrite what is being read. Choose another -o.")
