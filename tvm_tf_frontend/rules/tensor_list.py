"""TF2's TensorLists and Optionals."""

from typing import Any

from ..emit import Builder, Dim, Tensor, dims, lists
from ..emit.kinds import Partial
from ..emit.values import Maybe, TensorList
from ..errors import GraphError
from ..graph.ir import DType, Shape
from .registry import rule


def partial_shape(b: Builder, shape: Tensor) -> Partial | None:
    """An `element_shape` operand: -1 is an unknown dim, and as a scalar an unknown rank."""
    if shape.rank == 0 or not dims.is_static(shape.shape):
        return None
    return tuple(None if size == -1 else size for size in b.ints(shape))


@rule("EmptyTensorList", limits="`max_num_elements` is not enforced")
def empty_tensor_list(
    b: Builder, element_shape: Tensor, max_num_elements: Tensor, *, element_dtype: str
) -> TensorList:
    return lists.new(b, element_dtype, 0, partial_shape(b, element_shape))


@rule("TensorListReserve")
def reserve(b: Builder, element_shape: Tensor, num_elements: Tensor, *, element_dtype: str) -> TensorList:
    return lists.new(b, element_dtype, b.integer(num_elements), partial_shape(b, element_shape))


@rule("TensorListFromTensor", strings=True)
def from_tensor(b: Builder, tensor: Tensor, element_shape: Tensor) -> TensorList:
    return lists.from_rows(b, tensor, partial_shape(b, element_shape))


@rule("TensorListLength", any_value=True)
def length(b: Builder, values: TensorList) -> Tensor:
    return b.constant(values.length, "int32")


@rule("TensorListElementShape", any_value=True)
def element_shape(b: Builder, values: TensorList, *, shape_type: str) -> Tensor:
    declared = values.declared
    return b.constant(
        -1 if declared is None else [-1 if size is None else size for size in declared], shape_type
    )


@rule("TensorListGetItem", any_value=True)
def get_item(
    b: Builder, values: TensorList, index: Tensor, element_shape: Tensor, *, element_dtype: str
) -> Any:
    return lists.get(b, _of(values, element_dtype), b.integer(index), partial_shape(b, element_shape))


@rule("TensorListSetItem", any_value=True)
def set_item(
    b: Builder,
    values: TensorList,
    index: Tensor,
    item: Any,
    *,
    element_dtype: str,
    resize_if_index_out_of_bounds: bool,
) -> TensorList:
    return lists.put(
        b, _of(values, element_dtype), b.integer(index), item, grow=resize_if_index_out_of_bounds
    )


@rule("TensorListPushBack", any_value=True)
def push_back(b: Builder, values: TensorList, item: Any, *, element_dtype: str) -> TensorList:
    return lists.push(b, _of(values, element_dtype), item)


@rule("TensorListPopBack", any_value=True)
def pop_back(
    b: Builder, values: TensorList, element_shape: Tensor, *, element_dtype: str
) -> tuple[TensorList, Any]:
    return lists.pop(b, _of(values, element_dtype), partial_shape(b, element_shape))


@rule("TensorListResize", any_value=True)
def resize(b: Builder, values: TensorList, size: Tensor) -> TensorList:
    return lists.resize(b, values, b.integer(size))


@rule("TensorListStack", any_value=True)
def stack(
    b: Builder, values: TensorList, element_shape: Tensor, *, element_dtype: str, num_elements: int
) -> Tensor:
    stacked = lists.stack(b, _of(values, element_dtype), partial_shape(b, element_shape))
    if num_elements < 0:
        return stacked
    return b.with_shape(stacked, [num_elements] + [None] * (stacked.rank - 1), "the list has another length")


@rule("TensorListGather", any_value=True)
def gather(
    b: Builder, values: TensorList, indices: Tensor, element_shape: Tensor, *, element_dtype: str
) -> Tensor:
    return lists.gather(b, _of(values, element_dtype), indices, partial_shape(b, element_shape))


@rule("TensorListScatterIntoExistingList", any_value=True)
def scatter_into(b: Builder, values: TensorList, tensor: Tensor, indices: Tensor) -> TensorList:
    b.require_rank(indices, 1, what="the indices")
    return lists.scatter(
        b,
        _of(values, tensor.dtype),
        indices,
        tensor,
        lambda values, i, row: lists.put(b, values, i, row, grow=True),
    )


@rule("TensorListScatter", "TensorListScatterV2", strings=True)
def scatter(
    b: Builder, tensor: Tensor, indices: Tensor, element_shape: Tensor, num_elements: Tensor | None = None
) -> TensorList:
    count: Dim = b.integer(num_elements) if num_elements else -1
    b.require(count >= -1, "num_elements must be -1 or more")
    values = lists.new(b, tensor.dtype, dims.maximum(count, 0), partial_shape(b, element_shape))
    filled = scatter_into(b, values, tensor, indices)
    b.require((count < 0) | (filled.length <= count), "an index is not less than num_elements")
    return filled


@rule("TensorListSplit", strings=True)
def split(b: Builder, tensor: Tensor, element_shape: Tensor, lengths: Tensor) -> TensorList:
    b.require_rank(lengths, 1, what="the lengths")
    values = lists.new(b, tensor.dtype, lengths.size, partial_shape(b, element_shape))
    return lists.split(b, values, tensor, lengths, lambda values, i, part: lists.put(b, values, i, part))


@rule(
    "TensorListConcatV2",
    any_value=True,
    limits="`leading_dims` does not size elements that were never written",
)
def concat_v2(
    b: Builder, values: TensorList, element_shape: Tensor, leading_dims: Tensor, *, element_dtype: str
) -> tuple[Tensor, Tensor]:
    return lists.concat(b, _of(values, element_dtype), partial_shape(b, element_shape))


@rule("TensorListConcat", any_value=True)
def concat(
    b: Builder, values: TensorList, *, element_dtype: str, element_shape: Shape
) -> tuple[Tensor, Tensor]:
    declared: Any = element_shape.dims
    return lists.concat(b, _of(values, element_dtype), declared)


@rule("OptionalFromValue", any_value=True)
def optional_from_value(b: Builder, components: list[Any], *, _way: int = -1) -> Maybe:
    return lists.wrap(b, components, _way)


@rule("OptionalNone")
def optional_none(b: Builder) -> Maybe:
    return lists.nothing(b)


@rule("OptionalHasValue", any_value=True)
def optional_has_value(b: Builder, optional: Maybe) -> Tensor:
    return b.constant(optional.present, "bool")


@rule("OptionalGetValue", any_value=True)
def optional_get_value(
    b: Builder,
    optional: Maybe,
    *,
    output_types: tuple[DType, ...],
    output_shapes: tuple[Shape, ...],
    _way: int = -1,
) -> list[Any]:
    return lists.unwrap(b, optional, _way)


def _of(values: TensorList, dtype: str) -> TensorList:
    if values.dtype != dtype:
        raise GraphError(f"the list holds {values.dtype}, not {dtype}")
    return values
