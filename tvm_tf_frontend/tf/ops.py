"""What TensorFlow's op registry and kernels can tell about one node."""

import functools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context, execute
from tensorflow.python.framework import kernels, op_def_library, op_def_registry, tensor_util
from tensorflow.python.ops import script_ops

from ..graph.ir import DType, Node, Shape
from . import process
from .values import as_array, as_tensor, decode_attr, decode_dtype, encode_text, stores

# A folded result may hold this many elements, or this multiple of its inputs' if that is more.
FOLD_ELEMENTS = 1 << 20
FOLD_GROWTH = 4
_IMAGE_ELEMENTS = 1 << 27
_IMAGE_DECODERS = ("DecodeJpeg", "DecodeAndCropJpeg", "DecodePng", "DecodeBmp", "DecodeImage")

# Ops that the registry calls stateless though they reach outside the graph or run foreign code.
_NEVER_FOLDED = re.compile(
    r"^(_|Debug|Xla|Placeholder|Save|Restore|Collective|Nccl|Abort$|ImmutableConst$|Fact$)"
    r"|File|PyFunc|Proto|Remap|Checkpoint|TPU|Session|Dataset|Rpc"
    r"|RFFT"  # aborts the process on a length of 0
)

# Common ops whose result is never larger than their inputs together, or than those broadcast. They
# skip shape inference, which costs several times more than running them.
_NEVER_GROWS = re.compile(
    r"Identity|Cast|Reshape|Transpose|Squeeze|ExpandDims|StridedSlice|Slice|Pack|Unpack|ConcatV2|Shape|Size"
    r"|Rank|Neg|Abs|Sqrt|Rsqrt|Square|Exp|Log|Floor|Ceil|LogicalNot|ZerosLike|OnesLike|Dequantize"
)
_BROADCASTS = re.compile(
    r"Add|AddV2|Sub|Mul|RealDiv|FloorDiv|FloorMod|Maximum|Minimum|Pow|Equal|NotEqual|Less|LessEqual"
    r"|Greater|GreaterEqual|LogicalAnd|LogicalOr"
)
# These grow only where they reduce an empty axis.
_REDUCTIONS = ("Sum", "Prod", "Mean", "Max", "Min", "All", "Any")

# oneDNN has kernels for these too, but they only move elements.
_ONLY_MOVES = ("Concat", "ConcatV2", "Transpose", "ConjugateTranspose")

_op_defs: dict[str, Any] = {}


class Arg(NamedTuple):
    """The fields of an ArgDef that say which tensors it stands for. A proto's are slow to read."""

    type: int
    type_attr: str
    type_list_attr: str
    number_attr: str


def op_def(op: str) -> Any:
    """The OpDef, or None. A miss is not remembered: `tf.load_op_library` may yet register the op."""
    if op not in _op_defs:
        found = op_def_registry.get(op)
        if found is None:
            return None
        _op_defs[op] = found
    return _op_defs[op]


def attr_defaults(op: str) -> dict[str, Any]:
    """The decoded default of each attribute that has one. Do not modify the result."""
    return _attr_defaults(op) if op_def(op) else {}


def ref_inputs(op: str) -> set[int]:
    """Positions, among the OpDef's input args, of those that take a ref variable."""
    return _ref_inputs(op) if op_def(op) else set()


def derived_attrs(op: str) -> set[str]:
    """The type, type-list and count attributes that follow from the inputs."""
    return _derived_attrs(op) if op_def(op) else set()


@functools.cache
def input_args(op: str) -> tuple[Arg, ...]:
    """Those of a registered op."""
    return tuple(map(_arg, op_def(op).input_arg))


@functools.cache
def output_args(op: str) -> tuple[Arg, ...]:
    """Those of a registered op."""
    return tuple(map(_arg, op_def(op).output_arg))


def _arg(proto: Any) -> Arg:
    return Arg(proto.type, proto.type_attr, proto.type_list_attr, proto.number_attr)


@functools.cache
def _attr_names(op: str) -> tuple[str, ...]:
    return tuple(attr.name for attr in op_def(op).attr)


@functools.cache
def _attr_defaults(op: str) -> dict[str, Any]:
    return {
        attr.name: decode_attr(attr.default_value, lambda function: ())
        for attr in op_def(op).attr
        if attr.HasField("default_value")
    }


@functools.cache
def _ref_inputs(op: str) -> set[int]:
    return {position for position, arg in enumerate(op_def(op).input_arg) if arg.is_ref}


@functools.cache
def _derived_attrs(op: str) -> set[str]:
    args = op_def(op).input_arg
    return {name for arg in args for name in (arg.type_attr, arg.type_list_attr, arg.number_attr) if name}


def input_groups(node: Node) -> list[int | slice]:
    """For each input arg of the OpDef, its place in `node.inputs`: a slice if the arg is a list."""
    if op_def(node.op) is None:
        return list(range(len(node.inputs)))
    groups: list[int | slice] = []
    start = 0
    for arg in input_args(node.op):
        count = arg_length(arg, node.attrs)
        groups.append(slice(start, start + count) if arg.number_attr or arg.type_list_attr else start)
        start += count
    return groups


def arg_length(arg: Any, attrs: Mapping[str, Any]) -> int:
    """How many tensors an ArgDef stands for."""
    if arg.type_list_attr:
        return len(attrs[arg.type_list_attr])
    return attrs[arg.number_attr] if arg.number_attr else 1


def arg_dtypes(args: Iterable[Any], attrs: Mapping[str, Any]) -> tuple[str, ...]:
    """The dtype of each tensor that these ArgDefs stand for."""
    dtypes: list[str] = []
    for arg in args:
        if arg.type_list_attr:
            dtypes += attrs[arg.type_list_attr]
        else:
            dtype = attrs[arg.type_attr] if arg.type_attr else decode_dtype(arg.type)
            dtypes += [dtype] * arg_length(arg, attrs)
    return tuple(map(str, dtypes))


def evaluate(node: Node, inputs: list[np.ndarray], elements: int = FOLD_ELEMENTS) -> list[np.ndarray] | None:
    """Run one node on TensorFlow's CPU kernel. None if that is unsafe, wasteful or fails."""
    if node.op == "Const":
        return [node.attrs["value"]]
    if not may_fold(node):
        return None
    try:
        dtypes = arg_dtypes(input_args(node.op), node.attrs)
        if (view := _view(node, inputs, dtypes)) is not None:
            return [view]
        attrs = {name: _eager_attr(node.attrs[name]) for name in _attr_names(node.op)}
        limit = max(elements, FOLD_GROWTH * sum(array.size for array in inputs))
        if node.op in _IMAGE_DECODERS:  # They have no rule, so this is their only way.
            limit = max(limit, _IMAGE_ELEMENTS)
        if _result_size(node, inputs, dtypes, attrs) > limit:
            return None
        if _onednn_may_replace(node.op) and process.uses_onednn():
            return _evaluate_as_written(node, inputs, dtypes, attrs)
        with context.eager_mode(), tf.device("/CPU:0"):
            tensors = [as_tensor(array, dtype) for array, dtype in zip(inputs, dtypes, strict=True)]
            flat_attrs = tuple(item for pair in attrs.items() for item in pair)
            count = len(node.dtypes or ())
            results = execute.execute(node.op.encode(), count, tensors, flat_attrs, context.context())
            return [as_array(result) for result in results]
    except (tf.errors.OpError, KeyError, TypeError, ValueError, OverflowError):
        return None


def may_fold(node: Node) -> bool:
    return bool(
        node.dtypes
        and not node.stateful
        and not {"variant", "resource"} & set(node.dtypes)
        and op_def(node.op) is not None
        and _is_pure(node.op)
        and next(node.subgraphs(), None) is None
    )


@functools.cache
def _is_pure(op: str) -> bool:
    return not op_def(op).is_stateful and not _NEVER_FOLDED.search(op)


def _view(node: Node, inputs: Sequence[np.ndarray], dtypes: Sequence[str]) -> np.ndarray | None:
    """The result of a Reshape or Squeeze, with no copy. Keras passes most of its weights through them.

    None for the corners in which NumPy and TensorFlow disagree.
    """
    if node.op not in ("Reshape", "Squeeze") or not inputs[0].size:
        return None
    if not all(stores(array.dtype, dtype) for array, dtype in zip(inputs, dtypes, strict=True)):
        return None
    if node.op == "Squeeze":
        axes = node.attrs["squeeze_dims"]
        is_plain = inputs[0].ndim > 0 and min(axes, default=0) >= 0 and len(set(axes)) == len(axes)
        return inputs[0].squeeze(axes or None) if is_plain else None
    array, shape = inputs
    is_plain = dtypes[1] in ("int32", "int64") and shape.ndim == 1 and min(shape.tolist(), default=0) >= -1
    return array.reshape(shape.tolist()) if is_plain else None


def lacks_kernel(node: Node) -> bool:
    """Whether TensorFlow has CPU kernels for the node's op, but none for its dtypes."""
    registered = kernels.get_registered_kernels_for_op(node.op).kernel
    on_cpu = [kernel for kernel in registered if kernel.device_type == "CPU"]

    def allows(constraint: Any) -> bool:
        dtype = node.attrs.get(constraint.name)
        return not isinstance(dtype, DType) or dtype in map(decode_dtype, constraint.allowed_values.list.type)

    return bool(on_cpu) and not any(all(map(allows, kernel.constraint)) for kernel in on_cpu)


@functools.cache
def _onednn_may_replace(op: str) -> bool:
    names = () if op in _ONLY_MOVES else (f"_Mkl{op}", f"_MklNative{op}")
    return any(kernels.get_registered_kernels_for_op(name).kernel for name in names)


def _evaluate_as_written(
    node: Node, inputs: Sequence[np.ndarray], dtypes: Sequence[str], attrs: Mapping[str, Any]
) -> list[np.ndarray] | None:
    """Eager ops and sessions swap oneDNN's kernels in, if the process has it on, and its answers differ.

    The evaluator that serves TensorFlow's shape inference is slower, but rewrites nothing.
    """
    with tf.Graph().as_default():
        operands = [as_tensor(array, dtype) for array, dtype in zip(inputs, dtypes, strict=True)]
        outputs = _add_to_graph(node, operands, attrs)
    results: list[Any] = []

    def run() -> None:
        results.extend(map(tensor_util.try_evaluate_constant, outputs))

    # The evaluator treats subnormals as zero, as any op does, only when it is called from within one.
    with context.eager_mode(), tf.device("/CPU:0"):
        tf.raw_ops.PyFunc(input=[], token=script_ops._py_funcs.insert(run), Tout=[])
    return None if any(result is None for result in results) else [as_array(result) for result in results]


def _eager_attr(value: Any) -> Any:
    match value:
        case tuple():
            return [_eager_attr(item) for item in value]
        case DType():
            return tf.as_dtype(str(value)).as_datatype_enum
        case str():
            return encode_text(value)
        case Shape(dims):
            return None if dims is None else [dim if isinstance(dim, int) else None for dim in dims]
    return value


def _result_size(
    node: Node, inputs: Sequence[np.ndarray], dtypes: Sequence[str], attrs: Mapping[str, Any]
) -> int:
    """A bound on the number of elements that the node would return."""
    total = sum(array.size for array in inputs)
    if _NEVER_GROWS.fullmatch(node.op):
        return total
    if node.op in _REDUCTIONS and inputs[0].size and inputs[1].ndim <= 1:
        return total
    if _BROADCASTS.fullmatch(node.op):
        return math.prod(np.broadcast_shapes(*(array.shape for array in inputs)))
    sizes = [shape.num_elements() for shape in _infer_shapes(node, inputs, dtypes, attrs)]
    if None not in sizes:
        return sum(sizes)
    if node.op in _IMAGE_DECODERS and (pixels := _pixels(inputs[0].item())):
        return 4 * pixels
    if node.op.startswith("Decode"):
        return np.iinfo(np.int64).max  # Compressed data may unpack to any size.
    # The size depends on the data: on how much there is, and on indices such as segment ids.
    indices = (int(array.max(initial=1)) for array in inputs if array.dtype.kind in "iu")
    return total * max(indices, default=1)


def _pixels(file: bytes) -> int | None:
    """As the header of a JPEG, PNG or BMP file says. A GIF's does not count its frames."""
    if file.startswith(b"\x89PNG"):
        return int.from_bytes(file[16:20]) * int.from_bytes(file[20:24])
    if file.startswith(b"\xff\xd8"):
        with context.eager_mode(), tf.device("/CPU:0"):
            return int(tf.io.extract_jpeg_shape(file, tf.int64).numpy()[:2].prod())
    return len(file) if file.startswith(b"BM") else None


def _infer_shapes(
    node: Node, inputs: Sequence[np.ndarray], dtypes: Sequence[str], attrs: Mapping[str, Any]
) -> list[Any]:
    with tf.Graph().as_default():
        # Shape functions read the values of small operands, such as sizes and paddings.
        operands = [
            as_tensor(array, dtype) if array.size <= 64 else tf.compat.v1.placeholder(dtype, array.shape)
            for array, dtype in zip(inputs, dtypes, strict=True)
        ]
        return [output.shape for output in _add_to_graph(node, operands, attrs)]


def _add_to_graph(node: Node, operands: Sequence[Any], attrs: Mapping[str, Any]) -> list[Any]:
    """The node's outputs in the default graph."""
    definition = op_def(node.op)
    protos = {
        attr.name: op_def_library.value_to_attr_value(attrs[attr.name], attr.type, attr.name)
        for attr in definition.attr
    }
    graph = tf.compat.v1.get_default_graph()
    return graph._create_op_internal(node.op, operands, attrs=protos, op_def=definition).outputs
