"""TF1's TensorArrays and stacks: resources that hold a list. A `flow` only orders the nodes."""

from functools import partial
from typing import Any

from ..emit import Builder, Dim, Tensor, dims, lists
from ..emit.values import Array, TensorList
from ..errors import UnsupportedError
from ..graph.ir import Shape
from .registry import rule


@rule("TensorArrayV3", limits="an element can be read again after `clear_after_read`")
def tensor_array(
    b: Builder,
    size: Tensor,
    *,
    dtype: str,
    element_shape: Shape,
    dynamic_size: bool,
    clear_after_read: bool,
    identical_element_shapes: bool,
    tensor_array_name: str,
) -> tuple[Array, Tensor]:
    array = Array(b.node_name, b.scope, grows=dynamic_size)
    return array, _hold(b, array, lists.new(b, dtype, b.integer(size), _dims(element_shape)))


@rule("TensorArrayGradV3", any_value=True)
def gradient(b: Builder, forward: Array, flow: Tensor, *, source: str) -> tuple[Array, Tensor]:
    """Every node that names the same source means the same array, so it lives beside `forward`."""
    if source not in forward.gradients:
        with b.inside(forward.home):
            values = _held(b, forward)
            array = forward.gradients[source] = Array(
                f"{forward.name}/{source}", forward.home, accumulates=True
            )
            _hold(b, array, lists.new(b, values.dtype, values.length, lists.element_shape(values)))
    return forward.gradients[source], flow


@rule("TensorArraySizeV3", any_value=True)
def size(b: Builder, array: Array, flow: Tensor) -> Tensor:
    return b.constant(_held(b, array).length, "int32")


@rule("TensorArrayReadV3", any_value=True)
def read(b: Builder, array: Array, index: Tensor, flow: Tensor) -> Tensor:
    return lists.get(b, _held(b, array), b.integer(index))


@rule("TensorArrayWriteV3", any_value=True)
def write(b: Builder, array: Array, index: Tensor, value: Tensor, flow: Tensor) -> Tensor:
    return _hold(b, array, _write(b, array, _held(b, array), b.integer(index), value))


@rule("TensorArrayGatherV3", any_value=True)
def gather(b: Builder, array: Array, indices: Tensor, flow: Tensor, *, element_shape: Shape) -> Tensor:
    return lists.gather(b, _held(b, array), indices, _dims(element_shape))


@rule("TensorArrayScatterV3", any_value=True)
def scatter(b: Builder, array: Array, indices: Tensor, value: Tensor, flow: Tensor) -> Tensor:
    return _hold(b, array, lists.scatter(b, _held(b, array), indices, value, partial(_write, b, array)))


@rule("TensorArrayConcatV3", any_value=True)
def concat(b: Builder, array: Array, flow: Tensor, *, element_shape_except0: Shape) -> tuple[Tensor, Tensor]:
    tail = _dims(element_shape_except0)
    return lists.concat(b, _held(b, array), None if tail is None else (None, *tail))


@rule("TensorArraySplitV3", any_value=True)
def split(b: Builder, array: Array, value: Tensor, lengths: Tensor, flow: Tensor) -> Tensor:
    values = _held(b, array)
    b.require(
        array.grows | dims.equal(values.length, lengths.size), "there must be one length for each element"
    )
    return _hold(b, array, lists.split(b, values, value, lengths, partial(_write, b, array)))


@rule("TensorArrayCloseV3", "StackCloseV2", any_value=True)
def close(b: Builder, array: Array) -> list[Tensor]:
    return []


@rule("StackV2", limits="`max_size` is not enforced")
def stack(b: Builder, max_size: Tensor, *, elem_type: str, stack_name: str) -> Array:
    array = Array(b.node_name, b.scope)
    _hold(b, array, lists.new(b, "variant" if elem_type == "resource" else elem_type))
    return array


@rule("StackPushV2", any_value=True)
def push(b: Builder, array: Array, element: Any, *, swap_memory: bool) -> Any:
    if isinstance(element, Array):
        raise UnsupportedError("the gradient of a TensorArray that is made inside a loop cannot be compiled")
    _hold(b, array, lists.push(b, _held(b, array), element))
    return element


@rule("StackPopV2", any_value=True)
def pop(b: Builder, array: Array) -> Any:
    rest, element = lists.pop(b, _held(b, array))
    _hold(b, array, rest)
    return element


def _write(b: Builder, array: Array, values: TensorList, index: Dim, value: Tensor) -> TensorList:
    if array.accumulates:
        b.require((index >= 0) & (index < values.length), "the index is outside the array")
        return lists.accumulate(b, values, index, value)
    written = lists.has(b, values, index) & (index < values.length)
    b.require(dims.negate(written), "an element cannot be written twice")
    return lists.put(b, values, index, value, grow=array.grows)


def _held(b: Builder, array: Array) -> TensorList:
    values = b.held(array)
    if not isinstance(values, TensorList):
        raise UnsupportedError(f"'{array.name}' is used outside the branch or loop that made it")
    return values


def _hold(b: Builder, array: Array, values: TensorList) -> Tensor:
    b.scope.state[array] = values
    return b.constant(0, "float32")


def _dims(shape: Shape) -> Any:
    return shape.dims
