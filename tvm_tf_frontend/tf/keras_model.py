"""Traces a Keras model for inference."""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from ..errors import UnsupportedError, UsageError
from .decode import parse_ref
from .live import read_function, tensor_spec
from .program import Program
from .values import error_text


def read_keras_model(model: Any, shape: Mapping[str, Any], format: str = "Keras model") -> Program:
    require_tensorflow_backend()
    shape = {parse_ref(name).node: dims for name, dims in shape.items()}
    structure = _input_structure(model, shape)
    # Layers choose their ops by the shapes they see, so the user's shapes must be known while tracing.
    names, specs = [], []
    for declared in keras.tree.flatten(structure):
        names.append(_input_name(declared))
        dims = shape.get(names[-1], shape.get(declared.name, declared.shape))
        specs.append(tensor_spec(declared.name, dims, declared.dtype))

    keys: list[str] = []

    def infer(*tensors: Any) -> Any:
        arguments = keras.tree.pack_sequence_as(structure, list(tensors))
        results = model(arguments, training=False)
        output_names = getattr(model, "output_names", None) or ()
        flat = keras.tree.flatten(results)
        if isinstance(results, Mapping) or len(set(output_names)) != len(flat):
            return results
        keys.extend(output_names)
        return flat

    try:
        function = tf.function(infer).get_concrete_function(*specs)
    except Exception as error:
        shapes = ", ".join(f"{name}:{spec.shape.as_list()}" for name, spec in zip(names, specs, strict=True))
        raise UsageError(f"Keras cannot call the model on {shapes}: {error_text(error)}") from error
    return read_function(function, format, input_keys=names, output_keys=list(dict.fromkeys(keys)))


def require_tensorflow_backend() -> None:
    if keras.backend.backend() != "tensorflow":
        raise UnsupportedError(
            f"Keras is running on {keras.backend.backend()}. Start it with KERAS_BACKEND=tensorflow."
        )


def _input_structure(model: Any, shape: Mapping[str, Any]) -> Any:
    """KerasTensors, nested as the model takes them."""
    declared = getattr(model, "_functional", None) or model
    structure = getattr(declared, "_inputs_struct", None)
    if structure is not None:
        is_single = isinstance(structure, list | tuple) and len(structure) == 1
        structure = structure[0] if is_single else structure
        if not isinstance(structure, Mapping) or not all(
            map(keras.backend.is_keras_tensor, structure.values())
        ):
            return structure
        return {key: _input(key, tensor.shape, tensor.dtype) for key, tensor in structure.items()}
    if shape:
        inputs = [
            _input(name, tensor_spec(name, dims, tf.float32).shape.as_list()) for name, dims in shape.items()
        ]
        return inputs[0] if len(inputs) == 1 else inputs
    built_for = (model.get_build_config() or {}).get("input_shape")
    if built_for and all(isinstance(dim, int | None) for dim in built_for):
        return _input("inputs", [None, *built_for[1:]])
    raise UsageError(
        f"The Keras model '{model.name}' does not declare its inputs. Give their shapes, as in "
        "shape={'x': [None, 3]} or --shape 'x:[?,3]', which makes them float32, or wrap it: "
        "keras.Model(x, model(x)) with x a keras.Input."
    )


def _input_name(tensor: Any) -> str:
    """An unnamed input's tensor has a serial number for a name. Summaries and files show its layer's."""
    layer = getattr(getattr(tensor, "_keras_history", None), "operation", None)
    return layer.name if isinstance(layer, keras.layers.InputLayer) else tensor.name


def _input(name: str, dims: Any, dtype: str = "float32") -> Any:
    return keras.KerasTensor(tuple(dims), dtype, name=name)
