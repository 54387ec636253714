"""TensorFlow Serving's JSON: a request as arrays, and results and metadata as JSON's values."""

import base64
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import UsageError
from ..runtime.arrays import numpy_dtype
from ..runtime.feeds import Inputs, describe
from ..runtime.interface import TensorSpec
from ..runtime.model import Function, Model
from ..runtime.text import suggest

DEFAULT_SIGNATURE = "serving_default"
# By NumPy's kind. Floats, bfloat16 among them, take the rest.
_TAKES: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}, "O": {str, bytes}, "c": set()}
_JSON_NAMES = {
    bool: "a boolean",
    int: "an integer",
    float: "a float",
    str: "a string",
    bytes: "a string",
    list: "lists of unequal lengths",
    dict: "an object",
    type(None): "null",
}
_ENUM_NAMES = {"float16": "half", "float32": "float", "float64": "double"}


@dataclass(frozen=True)
class Prediction:
    """A request that has been checked."""

    function: Function
    inputs: list[np.ndarray]
    is_row_form: bool


def signatures_of(model: Model) -> dict[str, Function]:
    """The first is the default too, unless another has that name."""
    named = {name: function for name, function in model.signatures.items() if name != "main"}
    return {DEFAULT_SIGNATURE: next(iter(model.signatures.values())), **named}


def read_request(body: bytes, signatures: Mapping[str, Function]) -> Prediction:
    try:
        request = json.loads(body, object_hook=_bytes_or_object)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"JSON Parse error: {error}") from None
    if not isinstance(request, dict) or ("instances" in request) == ("inputs" in request):
        raise UsageError("The body must be a JSON object with either 'instances' or 'inputs'.")
    name = request.get("signature_name") or DEFAULT_SIGNATURE
    if not isinstance(name, str) or name not in signatures:
        hint = suggest(f"{name!s:.200}", signatures)
        raise UsageError(f"Serving signature name: {name!r:.200} not found in signature def.{hint}")
    function, is_row_form = signatures[name], "instances" in request
    columns = _columns(request["instances"]) if is_row_form else request["inputs"]
    inputs = Inputs(function.inputs)
    values = inputs.in_order((), columns if isinstance(columns, dict) else _only(function.inputs, columns))
    return Prediction(function, inputs.checked(map(_array, function.inputs, values)), is_row_form)


def _bytes_or_object(fields: dict[str, Any]) -> Any:
    if fields.keys() != {"b64"} or not isinstance(fields["b64"], str):
        return fields
    try:
        # As TensorFlow Serving does, take a text that is wrapped in lines or lacks its padding.
        text = "".join(fields["b64"].split()).rstrip("=")
        return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        raise ValueError("a 'b64' value is not Base64") from None


def _columns(instances: Any) -> Any:
    if not isinstance(instances, list) or not instances:
        raise UsageError("'instances' must be a list of at least one instance.")
    if not isinstance(first := instances[0], dict):
        return instances
    if not all(isinstance(instance, dict) and instance.keys() == first.keys() for instance in instances):
        raise UsageError("Every one of 'instances' must name the same inputs.")
    return {name: [instance[name] for instance in instances] for name in first}


def _only(specs: Sequence[TensorSpec], value: Any) -> dict[str, Any]:
    required = [spec for spec in specs if not spec.default] or specs
    if len(required) != 1:
        raise UsageError(f"Give the inputs in an object, by their names: {[spec.name for spec in specs]}.")
    return {required[0].name: value}


def _array(spec: TensorSpec, value: Any) -> np.ndarray:
    if isinstance(value, np.ndarray):
        return value  # a default
    # As objects first: NumPy would pad every element to the length of one stray string.
    items, dtype = (
        np.array(value, object),
        np.dtype(object) if spec.dtype == "string" else numpy_dtype(spec.dtype),
    )
    problem = f"The input {spec.name!r} must be {describe(spec)}, but holds"
    if wrong := {*map(type, items.ravel().tolist())} - _TAKES.get(dtype.kind, {int, float}):
        raise UsageError(f"{problem} {min(_JSON_NAMES[kind] for kind in wrong)}.")
    try:
        with np.errstate(over="ignore"):
            return (items if dtype.kind in _TAKES else items.astype(np.float64)).astype(dtype)
    except OverflowError:
        raise UsageError(f"{problem} a number beyond that type's range.") from None


def write_response(outputs: Mapping[str, np.ndarray], is_row_form: bool) -> dict[str, Any]:
    columns = {name: _values(name, array) for name, array in outputs.items()}
    if not is_row_form:
        return {"outputs": columns if len(columns) != 1 else columns.popitem()[1]}
    if len(counts := {array.shape[:1] for array in outputs.values()}) > 1 or () in counts:
        shapes = ", ".join(f"{name!r} {list(array.shape)}" for name, array in outputs.items())
        raise UsageError(f"The outputs are not rows of one batch ({shapes}). Send 'inputs', not 'instances'.")
    if len(columns) == 1:
        return {"predictions": columns.popitem()[1]}
    return {
        "predictions": [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    }


def _values(name: str, array: np.ndarray) -> Any:
    if array.dtype.kind == "c":
        raise UsageError(f"The output {name!r} is complex, which JSON cannot hold.")
    if array.dtype != object:
        return array.tolist()
    items = (_text(item, name.endswith("_bytes")) for item in array.flat)
    return np.fromiter(items, object, array.size).reshape(array.shape).tolist()


def _text(item: bytes, is_binary: bool) -> Any:
    """Bytes that are not UTF-8 go as Base64 too, so that none is lost."""
    text = item.decode(errors="replace")
    return {"b64": base64.b64encode(item).decode()} if is_binary or text.encode() != item else text


def write_metadata(name: str, version: int, signatures: Mapping[str, Function]) -> dict[str, Any]:
    definitions = {
        key: {
            "inputs": {spec.name: _tensor_info(spec) for spec in function.inputs},
            "outputs": {spec.name: _tensor_info(spec) for spec in function.outputs},
            "method_name": "tensorflow/serving/predict",
        }
        for key, function in signatures.items()
    }
    return {
        "model_spec": {"name": name, "signature_name": "", "version": str(version)},
        "metadata": {"signature_def": {"signature_def": definitions}},
    }


def _tensor_info(spec: TensorSpec) -> dict[str, Any]:
    """Protocol buffers write a 64-bit integer as a string."""
    dims = [{"size": str(dim if isinstance(dim, int) else -1), "name": ""} for dim in spec.shape]
    return {
        "dtype": f"DT_{_ENUM_NAMES.get(spec.dtype, spec.dtype).upper()}",
        "tensor_shape": {"dim": dims, "unknown_rank": False},
        "name": spec.name if ":" in spec.name else f"{spec.name}:0",
    }
