"""Variables, both resources and refs. A variable's value is threaded through the graph by the builder."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ..emit import Builder, Tensor, indexing
from ..emit.values import Variable
from ..errors import GraphError, UnsupportedError
from ..graph.ir import Shape
from .gathering import plain_updates
from .registry import rule


@rule("VarHandleOp")
def handle(
    b: Builder,
    *,
    dtype: str,
    shape: Shape,
    allowed_devices: tuple[str, ...],
    _value: np.ndarray | None = None,
) -> Any:
    return _declare(b, dtype, shape, _value, is_ref=False)


@rule("Variable", "VariableV2")
def ref(b: Builder, *, dtype: str, shape: Shape, _value: np.ndarray | None = None) -> Any:
    return _declare(b, dtype, shape, _value, is_ref=True)


@rule("ReadVariableOp", any_value=True)
def read(b: Builder, variable: Variable, *, dtype: str) -> Tensor:
    if variable.dtype != dtype:
        raise GraphError(f"variable '{variable.name}' holds {variable.dtype}, not {dtype}")
    return b.read(variable)


@rule("ResourceGather", any_value=True)
def gather(
    b: Builder, variable: Variable, indices: Tensor, *, batch_dims: int, validate_indices: bool
) -> Tensor:
    axis = batch_dims + indices.rank if batch_dims < 0 else batch_dims
    return indexing.gather(b, b.read(variable), indices, axis, axis)


@rule("ResourceGatherNd", any_value=True)
def gather_nd(b: Builder, variable: Variable, indices: Tensor) -> Tensor:
    return indexing.gather_nd(b, b.read(variable), indices)


@rule("VariableShape", any_value=True)
def variable_shape(b: Builder, variable: Variable, *, out_type: str) -> Tensor:
    return b.integers(b.read(variable).shape, out_type)


@rule(
    "VarIsInitializedOp",
    "IsVariableInitialized",
    any_value=True,
    limits="not of a variable that the graph initialises later",
)
def is_initialized(b: Builder, variable: Variable) -> Tensor:
    return b.constant(b.is_initialised(variable), "bool")


@rule("DisableCopyOnRead", any_value=True)
def disable_copy_on_read(b: Builder, variable: Variable) -> list[Tensor]:
    return []


@rule("AssignVariableOp", any_value=True)
def assign_resource(b: Builder, variable: Variable, value: Tensor, *, validate_shape: bool) -> list[Tensor]:
    assign_ref(b, variable, value, validate_shape=validate_shape)
    return []


@rule("Assign", any_value=True)
def assign_ref(b: Builder, variable: Variable, value: Tensor, *, validate_shape: bool) -> Variable:
    if validate_shape and variable.shape is not None:
        value = b.with_shape(value, variable.shape, "the value must have the variable's shape")
    b.assign(variable, value)
    return variable


def _update_rules(ref_op: str, resource_op: str, update: Callable[..., Tensor]) -> None:
    """Register both spellings of an op that sets a variable to `update(b, value, *operands)`."""

    @rule(ref_op, any_value=True)
    def on_ref(b: Builder, variable: Variable, *operands: Tensor) -> Variable:
        b.assign(variable, update(b, b.read(variable), *operands))
        return variable

    @rule(resource_op, any_value=True)
    def on_resource(b: Builder, variable: Variable, *operands: Tensor) -> list[Tensor]:
        on_ref(b, variable, *operands)
        return []


def _like(b: Builder, value: Tensor, delta: Tensor) -> Tensor:
    return b.with_shape(delta, value.shape, "the update must have the variable's shape")


_update_rules(
    "AssignAdd", "AssignAddVariableOp", lambda b, value, delta: b.add(value, _like(b, value, delta))
)
_update_rules(
    "AssignSub", "AssignSubVariableOp", lambda b, value, delta: b.subtract(value, _like(b, value, delta))
)


def _scatter_rows(kind: str, b: Builder, value: Tensor, rows: Tensor, updates: Tensor) -> Tensor:
    b.require(value.rank > 0, "a scalar has no rows")
    b.require_in_range(rows, value.shape[0])
    if updates.rank == 0:
        updates = b.broadcast_to(updates, [*rows.shape, *value.shape[1:]])
    return _scatter(indexing.scatter, kind, b, value, rows, updates)


def _scatter(
    scatter: Callable[..., Tensor], kind: str, b: Builder, value: Tensor, at: Tensor, updates: Tensor
) -> Tensor:
    kind, updates = plain_updates(b, kind.lower(), updates)
    return scatter(b, kind, value, at, updates)


for _kind in ("Update", "Add", "Sub", "Mul", "Min", "Max"):
    _update_rules(f"Scatter{_kind}", f"ResourceScatter{_kind}", partial(_scatter_rows, _kind))
for _kind in ("Update", "Add", "Sub"):
    _update_rules(
        f"ScatterNd{_kind}", f"ResourceScatterNd{_kind}", partial(_scatter, indexing.scatter_nd, _kind)
    )


def _declare(b: Builder, dtype: str, shape: Shape, value: np.ndarray | None, *, is_ref: bool) -> Any:
    if dtype == "variant":
        raise UnsupportedError("a variable that holds a list cannot be compiled")
    declared: Any = shape.dims
    if value is not None and declared is not None and len(declared) != value.ndim:
        declared = value.shape  # old graphs write an unknown shape as a scalar's
    return b.resources.setdefault(b.node_name, Variable(b.node_name, dtype, declared, value, is_ref))
