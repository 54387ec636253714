"""Reads models that are objects in this process: graphs, functions, modules and Keras models."""

import inspect
import itertools
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.util import nest

from ...errors import UnsupportedError, UsageError
from ...graph.dims import parse_shape
from ...graph.ir import DType, Node, Shape
from ...runtime.text import suggest
from ..ops import attr_defaults
from ..proto.decode import parse_ref
from ..values import as_array, decode_shape, error_text
from .initial import in_order
from .meta_graph import read_meta_graph
from .parts import Leaf, leaves_of, part_names, with_part_names
from .program import Program, Signature

_TABLE_DTYPES = (tf.int64, tf.string, tf.int32, tf.float32, tf.float64, tf.bool)


def read_object(source: Any, shape: Mapping[str, Any], signature: str | None = None) -> Program:
    if isinstance(source, tf.compat.v1.GraphDef):
        return Program(source)
    if isinstance(source, tf.compat.v1.MetaGraphDef):
        return read_meta_graph(source, "MetaGraphDef")
    if isinstance(source, tf.Graph):
        return Program(source.as_graph_def(), "Graph")
    if isinstance(source, tf.types.experimental.ConcreteFunction):
        return read_function(source)
    if hasattr(source, "get_concrete_function"):
        return _with_defaults(read_function(_concrete(source, shape)), source)
    if is_keras_layer(source):
        from .keras_model import read_keras_model

        return read_keras_model(source, shape)
    if isinstance(source, tf.Module | tf.__internal__.tracking.AutoTrackable):
        name, function = _entry_point(source, signature)
        concrete = _concrete(function, shape) if hasattr(function, "get_concrete_function") else function
        return _with_defaults(read_function(concrete, "tf.Module", name), function)
    raise UsageError(
        f"A {type(source).__name__} is not a model. Pass a path, a GraphDef, a Graph, a tf.function, "
        "a tf.Module or a Keras model."
    )


def is_keras_layer(source: Any) -> bool:
    return is_layer_of("keras", source) or is_layer_of("tf_keras", source)


def is_layer_of(package: str, source: Any) -> bool:
    """A package that has not been imported has made no layer, so there is no need to import it."""
    return package in sys.modules and isinstance(source, sys.modules[package].layers.Layer)


def read_function(
    function: Any,
    format: str = "function",
    name: str = "serving_default",
    input_keys: Sequence[str] = (),
    output_keys: Sequence[str] = (),
) -> Program:
    """A concrete function, with the present values of what it captures."""
    graph = function.graph
    graph_def = graph.as_graph_def()
    captured = function.captured_inputs
    count = len(function.inputs) - len(captured)
    arguments, captures = function.inputs[:count], function.inputs[count:]
    signature = Signature(
        inputs=dict(zip(input_keys or _input_keys(arguments), (t.name for t in arguments), strict=True)),
        outputs=_outputs(function, output_keys),
        effects=tuple(operation.name for operation in graph.control_outputs),
    )
    parameters = [] if input_keys else leaves_of(function.structured_input_signature)
    results = leaves_of(function.structured_outputs)
    if len(output_keys) == len(results):
        results = [Leaf(key, leaf.suffixes) for key, leaf in zip(output_keys, results, strict=True)]
    signature = with_part_names(
        signature,
        part_names([*signature.inputs], parameters, _given_names(arguments)),
        part_names([*signature.outputs], results),
    )
    variables = {id(variable.handle): variable for variable in function.variables}
    with context.eager_mode():
        nodes = [
            _captured(inner.op.name, outer, variables.get(id(outer)))
            for inner, outer in zip(captures, captured, strict=True)
        ]
    replacements = {node.name: node for node in nodes}
    identities = {
        inner.op.name: (
            id(outer),
            getattr(variables.get(id(outer)), "name", inner.op.name).removesuffix(":0"),
        )
        for inner, outer in zip(captures, captured, strict=True)
    }
    program = Program(graph_def, format, {name: signature}, replacements=replacements, init_ops=())
    return replace(program, function=function, captured_variables=identities)


def _with_defaults(program: Program, function: Any) -> Program:
    """A concrete function has forgotten the defaults of the Python function that it was traced from."""
    ((name, signature),) = program.signatures.items()
    parameters, defaults = (
        inspect.signature(getattr(function, "python_function", lambda: None)).parameters,
        {},
    )
    for key, tensor in zip(signature.inputs, program.function.inputs, strict=False):
        if key in parameters and (default := parameters[key].default) is not parameters[key].empty:
            # TensorFlow cannot use a default of another type either, such as None.
            with suppress(TypeError, ValueError), context.eager_mode():
                defaults[key] = as_array(tf.convert_to_tensor(default, tensor.dtype))
    return replace(program, signatures={name: replace(signature, defaults=defaults)})


def tensor_spec(name: str, dims: Any, dtype: Any) -> Any:
    """A TensorSpec to trace with, from a shape as users write it."""
    sizes = [dim if isinstance(dim, int) else None for dim in parse_shape(name, dims).dims or ()]
    return tf.TensorSpec(sizes, dtype, name)


def _concrete(function: Any, shape: Mapping[str, Any]) -> Any:
    if function.input_signature is not None:
        return function.get_concrete_function()
    traced = getattr(function, "concrete_functions", None) or function._list_all_concrete_functions()
    if len(traced) == 1:
        return traced[0]
    way_out = "Give it an input_signature, or pass function.get_concrete_function(tf.TensorSpec(...))."
    if traced:
        raise UsageError(f"The tf.function has been traced for {len(traced)} sets of arguments. {way_out}")
    names = [parse_ref(name).node for name in shape]
    specs = {
        name: tensor_spec(name, dims, tf.float32) for name, dims in zip(names, shape.values(), strict=True)
    }
    try:
        return function.get_concrete_function(**specs)
    except (TypeError, ValueError) as error:
        reason = error_text(error)
        raise UsageError(f"The tf.function does not say what it takes ({reason}). {way_out}") from error


def _entry_point(module: Any, name: str | None) -> tuple[str, Any]:
    """The function that `name` picks, or else the one that the module is evidently for."""
    functions = dict(getattr(module, "signatures", None) or {})
    if name is not None or not functions:
        defined = itertools.chain(*(vars(owner).items() for owner in (module, *type(module).__mro__)))
        functions |= {key: getattr(module, key) for key, value in defined if _is_function(value)}
        if not functions and callable(module):
            functions["__call__"] = tf.function(module.__call__)
    defaults = [key for key in ("serving_default", "__call__") if key in functions] or list(functions)
    if name is None and (len(defaults) == 1 or defaults[:1] == ["serving_default"]):
        name = defaults[0]
    if name is not None and name in functions:
        return name, functions[name]
    if not functions:
        raise UsageError("The module has no tf.function. Pass a tf.function that calls it.")
    listed = ", ".join(f"'{key}'" for key in functions)
    problem = (
        f"no function '{name}'.{suggest(name, list(functions))} It has" if name else "several functions:"
    )
    raise UsageError(f"The module has {problem} {listed}. Choose with `signature=`.")


def _is_function(value: Any) -> bool:
    return isinstance(
        value, tf.types.experimental.PolymorphicFunction | tf.types.experimental.ConcreteFunction
    )


def _given_names(arguments: list[Any]) -> list[str]:
    """The names that the user gave, which TensorFlow may have had to change for its placeholders."""
    return [tensor.op.node_def.attr["_user_specified_name"].s.decode() for tensor in arguments]


def _input_keys(arguments: list[Any]) -> list[str]:
    names = _given_names(arguments)
    distinct = all(names) and len(set(names)) == len(names)
    return names if distinct else [tensor.op.name for tensor in arguments]


def _outputs(function: Any, keys: Sequence[str]) -> dict[str, str]:
    """Results in a dict go by their keys, and others by position, as in a SavedModel."""
    structure = function.structured_outputs
    tensors = [tensor.name for tensor in function.outputs]
    if not tensors:
        raise UsageError("The function returns no tensor, so there is nothing to compile.")
    leaves = nest.flatten_with_joined_string_paths(structure, expand_composites=True)
    if isinstance(structure, Mapping):
        keys = [path for path, leaf in leaves if leaf is not None]
    if len(keys) != len(tensors):
        keys = [f"output_{index}" for index in range(len(tensors))]
    return dict(zip(keys, tensors, strict=True))


def _captured(name: str, value: Any, variable: Any) -> Node:
    if not isinstance(value, tf.__internal__.EagerTensor):
        raise UnsupportedError(
            f"The function captures '{value.name}' from an outer graph, where it has no value. "
            "Build the function eagerly, or pass that whole graph."
        )
    if value.dtype == tf.variant:
        raise UnsupportedError(
            f"The function captures a dataset or list ('{name}'). Pass its tensors instead."
        )
    if value.dtype != tf.resource:
        dtype = value.dtype.name
        return Node(name, "Const", attrs={"dtype": DType(dtype), "value": as_array(value)}, dtypes=(dtype,))
    found = _variable(value, variable) or _table(value)
    if found is None:
        raise UnsupportedError(
            f"The function captures a resource ('{name}') that is neither a variable nor a filled lookup "
            "table. If it is an iterator, make its elements arguments of the function."
        )
    op, attrs = found
    attrs = attr_defaults(op) | attrs | {"shared_name": name}
    return Node(name, op, attrs=attrs, dtypes=("resource",), stateful=True)


def _variable(handle: Any, variable: Any) -> tuple[str, dict[str, Any]] | None:
    """The function may not list a variable that it captures, and then only the handle describes it."""
    described = list(getattr(getattr(handle, "_handle_data", None), "shape_and_type", ()))
    if variable is not None:
        dtype, shape = variable.dtype, variable.shape.as_proto()
    elif len(described) == 1:
        dtype, shape = tf.as_dtype(described[0].dtype), described[0].shape
    else:
        return None
    try:
        value = as_array(tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype))
    except tf.errors.OpError:
        return None
    return "VarHandleOp", {"dtype": DType(dtype.name), "shape": decode_shape(shape), "_value": value}


def _table(handle: Any) -> tuple[str, dict[str, Any]] | None:
    """A handle tells nothing of its table, so we ask what the table accepts, with no keys."""
    pairs = itertools.product(_TABLE_DTYPES[:3], _TABLE_DTYPES)
    # An export with the wrong dtypes would abort the process.
    key_dtype, value_dtype = next((pair for pair in pairs if _has_dtypes(handle, *pair)), (None, None))
    if key_dtype is None or value_dtype is None:
        return None
    try:
        keys, values = tf.raw_ops.LookupTableExportV2(
            table_handle=handle, Tkeys=key_dtype, Tvalues=value_dtype
        )
    except tf.errors.OpError:
        return None
    if keys.shape.rank != 1:
        raise UnsupportedError(
            "The function captures a dense hash table, whose handle does not tell which keys mark its empty "
            "buckets. Save the model with tf.saved_model.save, and pass that folder."
        )
    attrs: dict[str, Any] = {"key_dtype": DType(key_dtype.name), "value_dtype": DType(value_dtype.name)}
    attrs["_keys"], attrs["_values"] = in_order(as_array(keys), as_array(values))
    if values.shape.rank != 1:
        return "MutableHashTableOfTensorsV2", attrs | {"value_shape": Shape(tuple(values.shape[1:]))}
    try:
        tf.raw_ops.LookupTableInsertV2(table_handle=handle, keys=keys[:0], values=values[:0])
    except tf.errors.OpError:
        return "HashTableV2", attrs
    return "MutableHashTableV2", attrs


def _has_dtypes(handle: Any, key_dtype: Any, value_dtype: Any) -> bool:
    try:
        keys, default = tf.zeros([0], key_dtype), tf.zeros([], value_dtype)
        tf.raw_ops.LookupTableFindV2(table_handle=handle, keys=keys, default_value=default)
    except tf.errors.OpError as error:
        # A lookup checks the dtypes first, and then the shapes, which a table of vectors has others of.
        return " shape " in error.message
    return True
