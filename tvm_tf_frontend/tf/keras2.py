"""Rewrites the model description in an .h5 file so that Keras 3 builds what its writer meant."""

import functools
import re
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from ..errors import UnsupportedError

_MODELS = ("Model", "Functional", "Sequential")
# Settings that matter only in training. Keras 3 refuses many of their old spellings.
_FOR_TRAINING = re.compile(r"\w+_(initializer|regularizer|constraint)")
# Settings that Keras 3 has dropped, and that change nothing.
_IDLE = {"implementation", "input_length", "input_dtype", "ragged", "query_shape", "key_shape", "value_shape"}
# The functions that a TFOpLambda layer may name: pure ones only, as the name comes from the file.
_PURE_FUNCTION = re.compile(
    r"(compat\.v1\.)?((math|nn|linalg|__operators__)\.[a-z]\w*|image\.resize\w*|cast|clip_by_value|concat"
    r"|convert_to_tensor|einsum|expand_dims|gather|identity|ones_like|pad|reshape|reverse|shape|slice|split"
    r"|squeeze|stack|tile|transpose|unstack|where|zeros_like|broadcast_to|one_hot|repeat|roll)"
)


def keras2_hard_sigmoid(x: Any) -> Any:
    """Keras 3 changed the slope from 1/5 to 1/6, and it was the default gate of LSTM and GRU."""
    return keras.ops.clip(0.2 * x + 0.5, 0.0, 1.0)


class TFOpLambda(keras.Layer):
    """Keras 2's layer for a TensorFlow function that was applied to its tensors."""

    def __init__(self, function: str, **settings: Any):
        super().__init__(**settings, autocast=False)
        if not _PURE_FUNCTION.fullmatch(function):
            raise ValueError(
                f"Layer '{self.name}' calls tf.{function}, which is not read from Keras 2 files. "
                "Load the model with the tf_keras package, and export it as a SavedModel."
            )
        self._function = functools.reduce(getattr, function.split("."), tf)
        self._allow_non_tensor_positional_args = True
        self._convert_input_args = False

    def call(self, operand: Any, **options: Any) -> Any:
        if self._function is tf.__operators__.getitem:
            options["slice_spec"] = _slices(options["slice_spec"])
        return self._function(operand, **options)


CUSTOM_OBJECTS = {"keras2_hard_sigmoid": keras2_hard_sigmoid, "TFOpLambda": TFOpLambda}


def _slices(spec: Any) -> Any:
    if isinstance(spec, str):
        return Ellipsis
    if isinstance(spec, dict):
        return slice(spec["start"], spec["stop"], spec["step"])
    return tuple(map(_slices, spec)) if isinstance(spec, list | tuple) else spec


def upgrade(layer: dict[str, Any], version: str) -> dict[str, Any]:
    """A layer's or model's description, which Keras `version` wrote."""
    kind, settings = layer["class_name"], layer["config"]
    is_old = not version.startswith("3")
    if isinstance(settings, list):
        settings = {"layers": settings}
    if kind == "Sequential" and is_old:
        settings = settings | {"layers": _with_input_layer(settings["layers"])}
    settings = _upgrade_settings(kind, settings) if is_old else dict(settings)
    for key in ("layer", "backward_layer", "cell"):
        if isinstance(settings.get(key), dict):
            settings[key] = upgrade(settings[key], version)
    for key in ("layers", "cells"):
        if key in settings:
            settings[key] = [upgrade(inner, version) for inner in settings[key]]
    if is_old and "output_layers" in settings:
        settings = _upgrade_wiring(settings)
    layer = {**layer, "class_name": "TFOpLambda" if kind == "SlicingOpLambda" else kind, "config": settings}
    axis = settings.get("axis", 0)
    if axis is None or (isinstance(axis, list | dict) and len(_items(axis)) != 1):
        # Keras's reader for .h5 files silently drops such an axis. Naming the module picks its other reader.
        layer |= {"module": "keras.layers", "config": settings | {"axis": axis and _items(axis)}}
    elif isinstance(axis, dict):
        settings["axis"] = _items(axis)
    return layer


def _with_input_layer(layers: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Left to itself, Keras 3 takes the first layer's `batch_input_shape` for a shape without the batch."""
    first = layers[0]["config"]
    if layers[0]["class_name"] == "InputLayer" or "batch_input_shape" not in first:
        return layers
    settings = {"name": f"{first['name']}_input", "batch_input_shape": first["batch_input_shape"]}
    return [{"class_name": "InputLayer", "config": settings | {"dtype": first.get("dtype")}}, *layers]


def _items(sequence: Any) -> Any:
    """A list, from a list or from a tuple as Keras writes one in JSON."""
    if isinstance(sequence, dict) and sequence.get("class_name") == "__tuple__":
        return sequence["items"] if "items" in sequence else sequence["config"]["value"]
    return sequence


def _upgrade_settings(kind: str, old: dict[str, Any]) -> dict[str, Any]:
    settings = {
        key: value for key, value in old.items() if not (key in _IDLE or _FOR_TRAINING.fullmatch(key))
    }
    if settings.pop("time_major", False):
        raise UnsupportedError(
            f"Layer '{old.get('name')}' ({kind}) is time-major, which Keras 3 cannot load. "
            "Load the model with the tf_keras package, and export it as a SavedModel."
        )
    for key, neutral in (("groups", 1), ("softmax_robust_masking", False)):
        if settings.get(key) == neutral:
            del settings[key]
    if "Dropout" in kind:
        settings = {key: settings[key] for key in ("name", "dtype", "rate", "stddev") if key in settings}
    if kind in ("GRU", "GRUCell"):
        settings.setdefault("reset_after", False)
    if (batch_shape := settings.pop("batch_input_shape", None)) and kind == "InputLayer":
        settings["batch_shape"] = batch_shape
    for key in ("activation", "recurrent_activation"):
        if settings.get(key) == "hard_sigmoid":
            settings[key] = {"class_name": "function", "config": keras2_hard_sigmoid.__name__}
    if "name" in settings:
        settings["name"] = _legal(settings["name"])
    return settings


def _legal(name: str) -> str:
    return name.replace("/", ".")


def _upgrade_wiring(settings: dict[str, Any]) -> dict[str, Any]:
    """Spell a functional model's edges as Keras 3 does, which reads the old spelling only in part."""
    layers = settings["layers"]
    calls = {layer["name"]: len(layer["inbound_nodes"]) for layer in layers}
    # Some versions count a nested model's own definition as its first call.
    used = _links([*(layer["inbound_nodes"] for layer in layers), settings["output_layers"]])
    nested = {layer["name"]: layer["class_name"] for layer in layers if layer["class_name"] in _MODELS}
    shifted = {name for name, call, *_ in used if name in nested and call == calls[name]}

    def link(old: list[Any]) -> list[Any]:
        return [_legal(old[0]), old[1] - (old[0] in shifted), old[2]]

    def result(old: Any) -> Any:
        if not _is_link(old):
            return {k: result(v) for k, v in old.items()} if isinstance(old, dict) else list(map(result, old))
        name, call, port = link(old)
        return [name, call + (nested.get(old[0], "Sequential") != "Sequential"), port]

    def argument(old: Any) -> Any:
        old = _items(old)
        if _is_link(old):
            if old[0] == "_CONSTANT_VALUE":
                return old[2]
            tensor = {"shape": [], "dtype": "float32", "keras_history": link(old)}
            return {"class_name": "__keras_tensor__", "config": tensor}
        if isinstance(old, dict) and old.get("class_name") == "__ellipsis__":
            return "..."
        if isinstance(old, dict):
            return {key: argument(value) for key, value in old.items()}
        return list(map(argument, old)) if isinstance(old, list) else old

    def call(old: Any) -> dict[str, Any]:
        first = next(_links(old))
        operand = old[0] if isinstance(old, list) and len(old) == 1 else old
        return {"args": [argument(operand)], "kwargs": argument(first[3]) if len(first) > 3 else {}}

    return settings | {
        "layers": [
            layer | {"name": _legal(layer["name"]), "inbound_nodes": list(map(call, layer["inbound_nodes"]))}
            for layer in layers
        ],
        "input_layers": result(settings["input_layers"]),
        "output_layers": result(settings["output_layers"]),
    }


def _is_link(item: Any) -> bool:
    """[layer, which call of it, which output, and perhaps the keywords of the call that reads it]"""
    return (
        isinstance(item, list)
        and len(item) in (3, 4)
        and isinstance(item[0], str)
        and isinstance(item[1], int)
    )


def _links(item: Any) -> Iterator[list[Any]]:
    if _is_link(item):
        yield item
        item = item[3:]
    if isinstance(item, list | dict):
        for inner in item.values() if isinstance(item, dict) else item:
            yield from _links(inner)
