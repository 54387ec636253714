"""A model's C header: ttf.h, after a comment on what this model takes and gives."""

import re
from collections.abc import Iterator, Sequence
from importlib.resources import files

from .. import runtime
from ..runtime.interface import TensorSpec
from ..runtime.library import Manifest
from .checks import require_standalone

_CODES = {
    "int": "kDLInt",
    "uint": "kDLUInt",
    "float": "kDLFloat",
    "bfloat": "kDLBfloat",
    "complex": "kDLComplex",
    "bool": "kDLBool",
}
# All that could end a string or a comment, join two lines, make a trigraph, or hide text from a reader.
_ACTIVE = re.compile(rb'[^ -~]|["\\*?]')


def header_text(manifest: Manifest) -> str:
    require_standalone(manifest, "header")
    comment = "\n".join(f" * {line}".rstrip() for line in _description(manifest))
    return f"/{comment[1:]}\n */\n\n{(files(runtime) / 'c/ttf.h').read_text()}"


def c_string(text: str) -> str:
    """A literal of the text's UTF-8, which is inert in a comment too."""
    escaped = _ACTIVE.sub(lambda found: b"\\%03o" % found[0][0], text.encode(errors="surrogatepass"))
    return f'"{escaped.decode()}"'


def _description(manifest: Manifest) -> Iterator[str]:
    machine = manifest.machine
    yield "A model compiled by tvm-tf. Link to its library, and call it through the API below."
    yield ""
    yield f"Architecture: {_word(machine.architecture)}"
    yield f"Device: {_word(machine.device)}"
    yield f"CPU features: {' '.join(map(_word, machine.features)) or 'none'}"
    yield ""
    yield "Each tensor has its name, its DLDataType and its shape. A dim of ? is any size, and so is one"
    yield "with a name, though the inputs' dims of one name must be equal."
    for position, signature in enumerate(manifest.interface.all_signatures()):
        name, inputs, outputs = c_string(signature.name), signature.inputs, signature.outputs
        yield ""
        yield f"Signature {name}{', which NULL also runs' * (position == 0)}:"
        yield f"    ttf_run(model, {name}, inputs, {len(inputs)}, outputs, {len(outputs)});"
        labels = [f"inputs[{k}]" for k in range(len(inputs))] + [f"outputs[{k}]" for k in range(len(outputs))]
        yield from _table(labels, [*inputs, *outputs])
    if state := manifest.interface.state:
        yield ""
        yield "State, for ttf_get_state and ttf_set_state:"
        yield from _table(["variable"] * len(state), state)


def _table(labels: Sequence[str], specs: Sequence[TensorSpec]) -> Iterator[str]:
    rows = [
        (label, c_string(x.name), _dtype(x.dtype), _shape(x) + " or its default" * bool(x.default))
        for label, x in zip(labels, specs, strict=True)
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "    " + "  ".join(map(str.ljust, row, widths))


def _dtype(dtype: str) -> str:
    # TensorFlow's quantised dtypes are plain integers.
    found = re.fullmatch(rf"q?({'|'.join(_CODES)})([0-9]*)", dtype)
    return f"{{{_CODES[found[1]]}, {found[2] or 8}, 1}}" if found else "TTF_STRING"


def _shape(spec: TensorSpec) -> str:
    dims = (c_string(x) if isinstance(x, str) else "?" if x is None else f"{x:d}" for x in spec.shape)
    return f"[{', '.join(dims)}]"


def _word(text: str) -> str:
    return c_string(text)[1:-1]
