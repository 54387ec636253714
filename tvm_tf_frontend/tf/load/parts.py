"""Names the dense tensors that make up a ragged or sparse one: `ids.values`, `ids.row_splits`.

TensorFlow numbers them instead, as `ids` and `ids_1`. These *flat* names stay valid beside ours.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import tensorflow as tf
from tensorflow.python.util import nest

from .program import Signature

T = TypeVar("T")

DENSE = ("",)
SPARSE = (".indices", ".values", ".dense_shape")
_LARGEST_RANK = 254  # Of any tensor in TensorFlow.


class Leaf(NamedTuple):
    """One item of a function's nested arguments or results."""

    # Its key in a dict of results, say. Without one it goes by the flat name of its first tensor.
    name: str
    # One for each of its tensors, in TensorFlow's order.
    suffixes: tuple[str, ...]


def ragged(ragged_rank: int) -> tuple[str, ...]:
    """As a RaggedTensor's attributes lead to them: the innermost values, then the splits, outermost first."""
    levels = range(min(ragged_rank, _LARGEST_RANK))
    return ".values" * len(levels), *(".values" * level + ".row_splits" for level in levels)


def suffixes_of(item: Any) -> tuple[str, ...]:
    """Those of a tensor or of its spec. Any other composite keeps its flat names."""
    count = sum(isinstance(x, tf.Tensor | tf.TensorSpec) for x in nest.flatten(item, expand_composites=True))
    if isinstance(item, tf.SparseTensor | tf.SparseTensorSpec):
        return SPARSE
    if isinstance(item, tf.RaggedTensor | tf.RaggedTensorSpec) and count == item.ragged_rank + 1:
        return ragged(item.ragged_rank)
    return DENSE * count


def leaves_of(structure: Any) -> list[Leaf]:
    """Those of a live function's specs or results."""
    is_keyed = isinstance(structure, Mapping)
    items = nest.flatten_with_joined_string_paths(structure)
    return [Leaf(path if is_keyed else "", suffixes_of(item)) for path, item in items]


def saved_leaves(structure: Any) -> list[Leaf]:
    """Those of a SavedModel's StructuredValue. It is not decoded, since that would build what it names."""
    is_keyed = structure.HasField("dict_value")
    return [Leaf("/".join(path) if is_keyed else "", suffixes) for path, suffixes in _saved(structure, ())]


def _saved(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], tuple[str, ...]]]:
    children: Iterable[tuple[Any, Any]] = ()
    match kind := value.WhichOneof("kind"):
        case "tensor_spec_value" | "bounded_tensor_spec_value":
            yield path, DENSE
        case "type_spec_value":
            yield path, saved_suffixes(value.type_spec_value)
        case "list_value" | "tuple_value":
            children = enumerate(getattr(value, kind).values)
        case "dict_value":
            children = ((key, value.dict_value.fields[key]) for key in sorted(value.dict_value.fields))
        case "named_tuple_value":
            children = ((pair.key, pair.value) for pair in value.named_tuple_value.values)
    for key, child in children:
        yield from _saved(child, (*path, str(key)))


def saved_suffixes(spec: Any) -> tuple[str, ...]:
    """Those of a TypeSpecProto."""
    state = spec.type_state.tuple_value.values
    if spec.type_spec_class == spec.SPARSE_TENSOR_SPEC:
        return SPARSE
    # The shape, the dtype, the ragged rank and the splits' dtype. A fifth is for values that are not dense.
    if spec.type_spec_class == spec.RAGGED_TENSOR_SPEC and len(state) == 4:
        return ragged(state[2].int64_value)
    return DENSE * min(spec.num_flat_components, _LARGEST_RANK)


def part_names(flat: Sequence[str], leaves: Sequence[Leaf], parameters: Sequence[Any] = ()) -> dict[str, str]:
    """Our names by their flat ones. There are none if the leaves do not account for these tensors.

    `parameters` says for each tensor which of the Python function's it came from.
    """
    if sum(len(leaf.suffixes) for leaf in leaves) != len(flat) or not any(any(x.suffixes) for x in leaves):
        return {}
    names: dict[str, str] = {}
    start = 0
    for name, suffixes in leaves:
        own = slice(start, start + len(suffixes))
        if any(suffixes) and len(set(parameters[own])) > 1:
            return {}
        if any(suffixes) or (name and suffixes == DENSE):
            names |= {key: (name or flat[start]) + end for key, end in zip(flat[own], suffixes, strict=True)}
        start = own.stop
    return names


def with_part_names(signature: Signature, inputs: Mapping[str, str], outputs: Mapping[str, str]) -> Signature:
    """The signature under new keys, which are given by its flat ones."""
    inputs, outputs = _unambiguous(inputs, signature.inputs), _unambiguous(outputs, signature.outputs)
    return replace(
        signature,
        inputs=_rekeyed(signature.inputs, inputs),
        outputs=_rekeyed(signature.outputs, outputs),
        shapes=_rekeyed(signature.shapes, inputs),
        defaults=_rekeyed(signature.defaults, inputs),
        flat_inputs={new: flat for flat, new in inputs.items()},
        flat_outputs={new: flat for flat, new in outputs.items()},
    )


def _unambiguous(names: Mapping[str, str], keys: Mapping[str, str]) -> dict[str, str]:
    """The names that are new, unless one would stand for two tensors."""
    changed = {flat: new for flat, new in names.items() if flat != new}
    return changed if len({*changed.values(), *keys}) == len(changed) + len(keys) else {}


def _rekeyed(items: Mapping[str, T], names: Mapping[str, str]) -> dict[str, T]:
    return {names.get(key, key): item for key, item in items.items()}
