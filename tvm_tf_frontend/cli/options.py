"""The options that several commands share, and the ways in which shapes are spelt."""

import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from ..errors import UsageError
from ..graph.dims import parse_shape

Dims = list[int | str | None]

# In decibels. Below this a quantised model is broken. Whether one above it will do is for its user to say.
LEAST_SNR = 10.0

_MODEL = "Which part of the model"
_BUILD = "How to compile"
# One name, with or without dims: `x:0[-1,3]`. A backslash makes a comma or a bracket part of the name.
_NAME = r"((?:\\.|[^,\\])+?)"
_DIMS = r":?\s*\[([^][]*)\]"
_SHAPE_ITEM = re.compile(rf"\s*((?:\\.|[^\\])+?){_DIMS}(?:\s*[,;]|\s+|$)")
_INPUT_ITEM = re.compile(rf"\s*{_NAME}(?:{_DIMS})?\s*(?:,|$)")
_PLAIN_ITEM = re.compile(rf"\s*{_NAME}()\s*(?:,|$)")


def _model_option(*flags: str, metavar: str | None = None, help: str) -> Any:
    return Option(*flags, metavar=metavar, help=help, rich_help_panel=_MODEL, show_default=False)


def _build_option(*flags: str, metavar: str | None = None, help: str, **settings: Any) -> Any:
    return Option(*flags, metavar=metavar, help=help, rich_help_panel=_BUILD, **settings)


@dataclass
class ModelOptions:
    shape: Annotated[
        list[str] | None,
        _model_option(
            "--shape",
            "--input-shapes",
            metavar="SHAPES",
            help="Shapes of inputs, as in 'x:[1,?,3] y:[2,n]'. ? and -1 are unknown; equal names are equal.",
        ),
    ] = None
    inputs: Annotated[
        list[str] | None,
        _model_option(metavar="NAMES", help="The tensors to feed, as in 'a,b:1' or 'x:0[-1,28,28,3]'."),
    ] = None
    outputs: Annotated[list[str] | None, _model_option(metavar="NAMES", help="The tensors to return.")] = None
    signature: Annotated[
        list[str] | None,
        _model_option(metavar="NAME", help="A SavedModel's signature. Repeat it for several in one library."),
    ] = None
    tags: Annotated[
        str | None, _model_option("--tags", metavar="TAGS", help="A SavedModel's tag set, as in 'serve,gpu'.")
    ] = None
    allow_lambda: Annotated[
        bool, _model_option("--allow-lambda", help="Let a Keras file run its own Python code.")
    ] = False
    fallback: Annotated[
        bool, _model_option("--fallback", help="Run the ops that cannot be compiled in TensorFlow.")
    ] = False
    host_ops: Annotated[
        list[str] | None, _model_option(metavar="OPS", help="Op types to run in TensorFlow, as in 'Select'.")
    ] = None

    def for_loading(self) -> dict[str, Any]:
        inputs = parse_inputs(self.inputs or ())
        shapes = [*(item for item in inputs if item[1] is not None), *parse_shapes(self.shape or ())]
        shape = dict(shapes)
        for name, dims in shapes:
            if shape[name] != dims:
                raise UsageError(f"Two different shapes are given for '{name}'. Keep one.")
        return {
            "inputs": [name for name, _ in inputs] if self.inputs else None,
            "outputs": parse_names(self.outputs) if self.outputs else None,
            "shape": shape,
            "signature": self.signature[0] if self.signature and len(self.signature) == 1 else self.signature,
            "tags": self.tags,
            "allow_lambda": self.allow_lambda,
        }

    def for_converting(self) -> dict[str, Any]:
        options = {"fallback": self.fallback, "host_ops": parse_names(self.host_ops or ())}
        return {name: value for name, value in options.items() if value}


Threads = Annotated[
    int | None, Option(min=1, metavar="N", help="Threads to run on.", show_default="every usable core")
]


@dataclass
class BuildOptions:
    target: Annotated[
        str,
        _build_option(
            "--target",
            metavar="TARGET",
            help="llvm (this CPU), x86-64-v2, x86-64-v3, x86-64-v4, aarch64, cuda, or a TVM target in JSON.",
        ),
    ] = "llvm"
    arch: Annotated[
        str | None, _build_option(metavar="NAME", help="An LLVM CPU name, or for CUDA one such as sm_90.")
    ] = None
    winograd: Annotated[
        bool, _build_option(help="Allow the faster, slightly less accurate 3x3 convolution.")
    ] = True
    precision: Annotated[
        str,
        _build_option(
            metavar="TYPE", help="float32; int8 for a CPU; tf32 or float16 for a GPU's matrix units."
        ),
    ] = "float32"
    fast_math: Annotated[bool, _build_option("--fast-math", help="Let a GPU approximate functions.")] = False
    tune: Annotated[bool, _build_option("--tune", help="Let a GPU time a few tile shapes.")] = False
    calibration: Annotated[
        Path | None,
        _build_option(
            metavar="SAMPLES.npz", help="For int8: inputs by name, the samples along their first axis."
        ),
    ] = None
    weights: Annotated[
        str | None, _build_option(metavar="TYPE", help="Store weights as int8, int4 or float16.")
    ] = None
    keep_float: Annotated[
        list[str] | None, _build_option(metavar="NAMES", help="Nodes or scopes that are not to be quantised.")
    ] = None

    def for_building(self) -> dict[str, Any]:
        """All but `calibration`, whose samples depend on the model's inputs."""
        options = asdict(self) | {"keep_float": parse_names(self.keep_float or ())}
        del options["calibration"]
        return options


@dataclass
class WheelOptions:
    name: Annotated[
        str | None,
        Option("--name", metavar="NAME", help="The package that a wheel installs.", show_default=False),
    ] = None
    wheel_version: Annotated[
        str | None, Option(metavar="VERSION", help="A wheel's version.", show_default="1.0")
    ] = None


@dataclass
class ServeOptions:
    name: Annotated[
        str | None,
        Option("--name", metavar="NAME", help="The model's name in URLs.", show_default="the path's"),
    ] = None
    host: Annotated[str, Option(metavar="ADDRESS", help="0.0.0.0 lets other machines call.")] = "127.0.0.1"
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any that is free.")] = 8501
    timeout: Annotated[float, Option(metavar="SECONDS", max=86400, help="For one request.")] = 30.0
    max_body: Annotated[int, Option(min=1, metavar="BYTES", help="The largest request.")] = 2**25
    max_pending: Annotated[int, Option(min=1, metavar="N", help="Requests in flight; more are refused.")] = (
        256
    )
    batch: Annotated[
        int, Option(min=1, metavar="ROWS", help="Join waiting requests into calls of up to so many rows.")
    ] = 1
    workers: Annotated[
        int | None, Option(min=1, metavar="N", help="Calls at a time.", show_default="one a core")
    ] = None
    memory_limit: Annotated[int | None, Option(min=1, metavar="BYTES", help="For one call's tensors.")] = None
    poll: Annotated[
        float,
        Option(min=0, max=86400, metavar="SECONDS", help="Between looks for a new version; 0 is never."),
    ] = 1.0


def parse_shapes(texts: Iterable[str]) -> list[tuple[str, Dims | None]]:
    return _items(texts, _SHAPE_ITEM, "shapes", "'x:[1,?,3] y:[]'")


def parse_inputs(texts: Iterable[str]) -> list[tuple[str, Dims | None]]:
    return _items(texts, _INPUT_ITEM, "inputs", "'a,b:1' or 'x:0[-1,28,28,3]'")


def parse_names(texts: Iterable[str]) -> list[str]:
    return [name for name, _ in _items(texts, _PLAIN_ITEM, "names", "'a,b:1'")]


def spell_names(names: Iterable[str]) -> str:
    """The inverse of `parse_names`."""
    return ",".join(re.sub(r"[][,\\]", r"\\\g<0>", name) for name in names)


def _items(
    texts: Iterable[str], item: re.Pattern[str], what: str, example: str
) -> list[tuple[str, Dims | None]]:
    items = []
    for text in map(str.strip, texts):
        position = 0
        while position < len(text) or not text:
            found = item.match(text, position)
            if found is None:
                raise UsageError(f"Cannot read the {what} in '{text}'. Write them as in {example}.")
            name, dims = re.sub(r"\\(.)", r"\1", found[1]), found[2]
            items.append((name, None if dims is None else _dims(name, dims)))
            position = found.end()
    return items


def _dims(name: str, text: str) -> Dims:
    words = [word.strip() for word in text.split(",")] if text.strip() else []
    for word in words:
        # In Python any text may name a dim. Here `1x3` or `1 3` is a slip.
        if not (word.isidentifier() or re.fullmatch(r"[0-9]+|-1|\?", word)):
            raise UsageError(
                f"'{word}' in the shape of '{name}' is not a dim. Separate dims with commas; each is a "
                "whole number, ? or -1 for an unknown size, or a name."
            )
    return list(parse_shape(name, words).dims or ())
