"""Set operations. The last axis of a dense or sparse tensor holds a set, and the others name its group.

The values are only compared and moved. All sets are sorted together, by group and then by value, so
that the copies of a value in a group form a run.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..emit import Builder, Dim, Tensor, dims, indexing, kernel, maths, operands, sorting
from ..emit.scan import scan
from .lib import ragged, sparse
from .registry import rule

_UNVALIDATED = "without `validate_indices`, a group that is out of order or out of bounds still raises"

# Which entry of a run stands for it in the result, if any. A run has the first operand's entries and then
# the second's, so it is told by whose an entry and its neighbours in the run are.
_NONE, _A, _B = range(3)
_KEEPS: dict[str, Callable[[Any, Any, Any], Any]] = {
    "union": lambda before, own, after: before == _NONE,
    "intersection": lambda before, own, after: (before == _A) & (own == _B),
    "a-b": lambda before, own, after: (own == _A) & (after == _NONE),
    "b-a": lambda before, own, after: (before == _NONE) & (own == _B),
}


@dataclass(frozen=True)
class Sets:
    """Values, and for each the row-major position of its group in `group_shape`."""

    groups: Tensor
    values: Tensor
    group_shape: Tensor


@rule("DenseToDenseSetOperation")
def dense_to_dense(
    b: Builder, x: Tensor, y: Tensor, *, set_operation: str, validate_indices: bool
) -> list[Tensor]:
    return _operate(b, set_operation, _from_dense(b, x), _from_dense(b, y))


@rule("DenseToSparseSetOperation", limits=_UNVALIDATED)
def dense_to_sparse(
    b: Builder,
    x: Tensor,
    indices: Tensor,
    values: Tensor,
    shape: Tensor,
    *,
    set_operation: str,
    validate_indices: bool,
) -> list[Tensor]:
    return _operate(
        b, set_operation, _from_dense(b, x), _from_sparse(b, indices, values, shape, validate_indices)
    )


@rule("SparseToSparseSetOperation", limits=_UNVALIDATED)
def sparse_to_sparse(
    b: Builder,
    x_indices: Tensor,
    x_values: Tensor,
    x_shape: Tensor,
    y_indices: Tensor,
    y_values: Tensor,
    y_shape: Tensor,
    *,
    set_operation: str,
    validate_indices: bool,
) -> list[Tensor]:
    x = _from_sparse(b, x_indices, x_values, x_shape, validate_indices)
    y = _from_sparse(b, y_indices, y_values, y_shape, validate_indices)
    return _operate(b, set_operation, x, y)


@rule("SetSize", limits=f"{sparse.KNOWN_RANK}; {_UNVALIDATED}")
def set_size(b: Builder, indices: Tensor, values: Tensor, shape: Tensor, *, validate_indices: bool) -> Tensor:
    sizes = operands.sizes(b, sparse.dense_shape(b, indices, values, shape)[:-1])
    sets = _from_sparse(b, indices, values, shape, validate_indices)
    distinct = _select(b, _KEEPS["union"], sets, values.size)
    return b.reshape(indexing.count_rows(b, distinct.groups, dims.product(sizes), "int32"), sizes)


def _from_dense(b: Builder, x: Tensor) -> Sets:
    b.require(x.rank >= 2, "a set must have rank at least 2")
    groups = b.compute([x.size], "int64", lambda i: i // x.shape[-1], name="groups")
    return Sets(groups, b.reshape(x, [x.size]), b.integers(x.shape[:-1], "int64"))


def _from_sparse(b: Builder, indices: Tensor, values: Tensor, shape: Tensor, validate: bool) -> Sets:
    sparse.require_entries(b, indices, values, shape)
    b.require(shape.size >= 2, "a set must have rank at least 2")
    sparse.require_shape(b, shape)
    last = b.size(shape.size - 1)

    def group(i: Any) -> Any:
        return kernel.fold([last], 0, lambda flat, axis: flat * shape[axis] + indices[i, axis])

    def place_from_zero(i: Any, axis: Any) -> Any:
        return maths.where(axis == last, maths.maximum(indices[i, axis], 0), indices[i, axis])

    # Unless it validates, TensorFlow lets the places within a set be negative, repeated or in any order.
    sparse.require_inside(
        b, indices if validate else b.compute(indices.shape, "int64", place_from_zero), shape
    )
    groups = b.compute(values.shape, "int64", group, name="groups")
    if validate:
        sparse.require_ordered(b, indices)
    else:
        ragged.require_sorted(b, groups, "the groups")
    return Sets(groups, values, b.slice(shape, [0], [last]))


def _operate(b: Builder, operation: str, x: Sets, y: Sets) -> list[Tensor]:
    b.require(operation.lower() in _KEEPS, f"unknown set_operation {operation!r}")
    message = "the shapes must be equal but for the last axis"
    shape = b.unify_shapes(x.group_shape.shape, y.group_shape.shape, message)
    b.require_all(b.compute(shape, "bool", lambda axis: x.group_shape[axis] == y.group_shape[axis]), message)
    both = Sets(b.concat([x.groups, y.groups], 0), b.concat([x.values, y.values], 0), x.group_shape)
    return _as_sparse(b, _select(b, _KEEPS[operation.lower()], both, x.values.size))


def _select(b: Builder, keeps: Callable[[Any, Any, Any], Any], sets: Sets, count_of_a: Dim) -> Sets:
    """The entries that a function of `_KEEPS` chooses, sorted. The first `count_of_a` are one operand's."""
    groups, values = sets.groups, sets.values
    # As int64, so that the two sorts are one kernel.
    by_value = sorting.argsort(b, b.cast(values, "int64"))
    order = indexing.take(b, by_value, sorting.argsort(b, indexing.take(b, groups, by_value)))

    def is_kept(i: Any) -> Any:
        def owner(j: Any) -> Any:
            this, other = order[i], order[maths.clamp(j, 0, order.size - 1)]
            in_run = (groups[this] == groups[other]) & (values[this] == values[other])
            in_run &= indexing.is_inside([j], order.shape)
            return maths.where(in_run, maths.where(other < count_of_a, _A, _B), _NONE)

        return keeps(owner(i - 1), owner(i), owner(i + 1))

    kept = indexing.take(b, order, indexing.positions_of(b, b.compute(order.shape, "bool", is_kept)))
    return Sets(indexing.take(b, groups, kept), indexing.take(b, values, kept), sets.group_shape)


def _as_sparse(b: Builder, sets: Sets) -> list[Tensor]:
    """Sorted sets as a sparse tensor that is just wide enough for the largest."""
    groups, shape, last = sets.groups, sets.group_shape, sets.group_shape.size
    firsts = b.compute(
        groups.shape, "int64", lambda i: maths.where(groups[i] == groups.get([i - 1], -1), 0, i)
    )
    places = b.subtract(indexing.iota(b, groups.size), scan(b, "max", firsts, 0))
    strides = scan(b, "prod", shape, 0, exclusive=True, reverse=True)

    def index(i: Any, axis: Any) -> Any:
        return maths.where(
            axis == last, places[i], groups[i] // strides.get([axis], 1) % shape.get([axis], 1)
        )

    width = indexing.largest(b, places, -1) + 1
    return [
        b.compute([groups.size, last + 1], "int64", index),
        sets.values,
        b.compute([last + 1], "int64", lambda axis: shape.get([axis], width)),
    ]
