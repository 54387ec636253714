"""Traces a model of Keras 3 or of tf-keras for inference."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from ...errors import LoadError, UnsupportedError, UsageError
from ..proto.decode import parse_ref
from ..values import error_text
from .live import is_layer_of, read_function, tensor_spec
from .parts import suffixes_of
from .program import Program


@dataclass(frozen=True)
class _Input:
    name: str
    tensor_name: str
    spec: Any

    def traced_as(self, shape: Mapping[str, Any]) -> Any:
        """Layers choose their ops by the shapes they see, so the user's must be known while tracing."""
        if not isinstance(self.spec, tf.TensorSpec):
            return self.spec
        if name := next((name for name in (self.name, self.tensor_name) if name in shape), None):
            return tensor_spec(self.tensor_name, shape[name], self.spec.dtype)
        return tf.TensorSpec.from_spec(self.spec, self.tensor_name)


def read_keras_model(model: Any, shape: Mapping[str, Any], path: Path | None = None) -> Program:
    """`path` is the file that the model was loaded from."""
    require_tensorflow_backend()
    shape = {parse_ref(name).node: dims for name, dims in shape.items()}
    structure = _input_structure(model, shape)
    inputs = keras.tree.flatten(structure)
    specs = [each.traced_as(shape) for each in inputs]
    names = [each.name + suffix for each in inputs for suffix in suffixes_of(each.spec)]
    keys: list[str] = []

    def infer(*tensors: Any) -> Any:
        arguments = keras.tree.pack_sequence_as(structure, list(tensors))
        results = model(arguments, training=False)
        output_names = _output_names(model)
        flat = keras.tree.flatten(results)
        if isinstance(results, Mapping) or len(set(output_names)) != len(flat):
            return results
        keys.extend(output_names)
        return flat

    try:
        function = tf.function(infer).get_concrete_function(*specs)
    except Exception as error:
        shapes = ", ".join(f"{x.name}:{_dims_text(spec)}" for x, spec in zip(inputs, specs, strict=True))
        reason = f"Keras cannot call the model on {shapes}: {error_text(error)}"
        if path and not shape:
            raise LoadError(f"'{path}' holds a faulty model. {reason}") from error
        raise UsageError(reason) from error
    format = "Keras file" if path else "Keras model"
    return read_function(function, format, input_keys=names, output_keys=list(dict.fromkeys(keys)))


def _dims_text(spec: Any) -> str:
    return "[...]" if spec.shape.rank is None else str(spec.shape.as_list())


def require_tensorflow_backend() -> None:
    if keras.backend.backend() != "tensorflow":
        raise UnsupportedError(
            f"Keras is running on {keras.backend.backend()}. Start it with KERAS_BACKEND=tensorflow."
        )


def _input_structure(model: Any, shape: Mapping[str, Any]) -> Any:
    """The inputs, nested as the model takes them."""
    structure = _declared_inputs(model)
    if structure is not None:
        is_single = isinstance(structure, list | tuple) and len(structure) == 1
        structure = structure[0] if is_single else structure
        if not isinstance(structure, Mapping) or not all(isinstance(x, _Input) for x in structure.values()):
            return structure
        return {key: _Input(key, key, each.spec) for key, each in structure.items()}
    if shape:
        inputs = [_float_input(name, dims) for name, dims in shape.items()]
        return inputs[0] if len(inputs) == 1 else inputs
    built_for = (model.get_build_config() or {}).get("input_shape")
    if built_for and all(isinstance(dim, int | None) for dim in built_for):
        return _float_input("inputs", [None, *built_for[1:]])
    raise UsageError(
        f"The Keras model '{model.name}' does not declare its inputs. Give their shapes, as in "
        "shape={'x': [None, 3]} or --shape 'x:[?,3]', which makes them float32, or wrap it: "
        "keras.Model(x, model(x)) with x a keras.Input."
    )


def _declared_inputs(model: Any) -> Any:
    if is_layer_of("tf_keras", model):
        structure = getattr(model, "_nested_inputs", None)
        return None if structure is None else tf.nest.map_structure(_from_keras2, structure)
    structure = getattr(getattr(model, "_functional", None) or model, "_inputs_struct", None)
    return None if structure is None else keras.tree.map_structure(_from_keras3, structure)


def _from_keras2(tensor: Any) -> _Input:
    name, spec = _keras2_name(tensor), tensor.type_spec
    if not isinstance(spec, tf.TensorSpec | tf.RaggedTensorSpec | tf.SparseTensorSpec):
        raise UnsupportedError(
            f"The Keras input '{name}' is a {type(spec).__name__}, and a compiled model takes only arrays. "
            "Pass a tf.function that takes its parts, builds it, and calls the model."
        )
    return _Input(name, name, spec)


def _from_keras3(tensor: Any) -> _Input:
    if getattr(tensor, "ragged", False):
        # Keras 3 need not say which axes are ragged. As in Keras 2, they end with the last unknown one.
        unknown = [axis for axis, size in enumerate(tensor.shape) if size is None]
        ragged_rank = getattr(tensor, "ragged_rank", None) or max([1, *unknown])
        splits = getattr(tensor, "row_splits_dtype", None) or tf.int64
        spec = tf.RaggedTensorSpec(tensor.shape, tensor.dtype, ragged_rank, splits)
    else:
        spec = (tf.SparseTensorSpec if tensor.sparse else tf.TensorSpec)(tensor.shape, tensor.dtype)
    return _Input(_input_name(tensor), tensor.name, spec)


def _input_name(tensor: Any) -> str:
    """An unnamed input's tensor has a serial number for a name. Summaries and files show its layer's."""
    layer = getattr(getattr(tensor, "_keras_history", None), "operation", None)
    return layer.name if isinstance(layer, keras.layers.InputLayer) else tensor.name


def _output_names(model: Any) -> list[str]:
    """Those of the layers that give the results. Both versions of Keras are named by Keras 3's rule."""
    if not is_layer_of("tf_keras", model):
        return list(getattr(model, "output_names", None) or ())
    if isinstance(model, sys.modules["tf_keras"].Sequential):
        return []
    return list(map(_keras2_name, getattr(model, "outputs", None) or ()))


def _keras2_name(tensor: Any) -> str:
    """Keras 3 allows no `/` in a name."""
    return tensor._keras_history.layer.name.replace("/", ".")


def _float_input(name: str, dims: Any) -> _Input:
    return _Input(name, name, tensor_spec(name, dims, tf.float32))
