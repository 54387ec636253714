"""What flows along a graph's edges while it is converted."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tvm import relax

from . import dims
from .dims import Dim, Symbol
from .scalar import active_kernel
from .scope import Scope


@dataclass(frozen=True, eq=False)
class Tensor:
    """A tensor of known rank, and as much else as is known of it.

    `known` is the value, if there is one. A small integer or bool tensor may be known as an object
    array of dims. A tensor has a `var` only if it had to be computed.
    """

    dtype: str
    shape: tuple[Dim, ...]
    known: np.ndarray | None = None
    var: relax.Var | None = None
    # For a short integer vector that is known only in part: its elements, or None for each unknown.
    partly_known: tuple[Dim | None, ...] | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return dims.product(self.shape)

    @property
    def is_symbolic(self) -> bool:
        return self.known is not None and self.known.dtype == object

    @property
    def constant(self) -> np.ndarray | None:
        """The value, if it is known and free of symbols."""
        return None if self.is_symbolic else self.known

    def sources(self) -> Iterator[Symbol | relax.Var]:
        """All that must be in scope where it is used."""
        yield from () if self.var is None else [self.var]
        yield from dims.symbols(self.shape)
        yield from dims.symbols(self.partly_known or ())
        if self.known is not None and self.is_symbolic:
            yield from dims.symbols(self.known.flat)

    def __getitem__(self, indices: Any) -> Any:
        """An element, inside a kernel. The indices must be in range."""
        return active_kernel.get().load(self, indices if isinstance(indices, tuple | list) else (indices,))

    def get(self, indices: Sequence[Any], default: Any) -> Any:
        """An element, inside a kernel, or `default` where the indices are out of range."""
        return active_kernel.get().load_or(self, indices, default)

    __iter__ = None  # else Python would iterate through __getitem__, for ever

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@dataclass(frozen=True, eq=False)
class Opaque:
    """What only TensorFlow can work on: a tensor of unknown rank, or one of its own variants."""

    dtype: str
    var: relax.Var
    shape: tuple[int | None, ...] | None = None


@dataclass(eq=False)
class Resource:
    """A handle, resolved at conversion. What it holds at each point is tracked by the scopes."""

    name: str


@dataclass(eq=False)
class Variable(Resource):
    dtype: str
    shape: tuple[int | None, ...] | None
    initial: np.ndarray | None
    # A TF1 variable is read by any op that takes it as an ordinary operand.
    is_ref: bool = False

    @property
    def kept_shape(self) -> tuple[int | None, ...]:
        """What is fixed of its shape from call to call."""
        assert self.initial is not None
        return (None,) * self.initial.ndim if self.shape is None else tuple(self.shape)


@dataclass(eq=False)
class Array(Resource):
    """A TF1 TensorArray or stack. It holds a TensorList."""

    home: Scope
    grows: bool = False
    accumulates: bool = False
    gradients: dict[str, "Array"] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Dense:
    """A list's elements as the rows of one buffer, and a flag for each. Those not written are zeros."""

    rows: Tensor
    written: Tensor


@dataclass(frozen=True, eq=False)
class TensorList:
    """A list of tensors, or of lists: a run-time dict from position to element, changed in place.

    A position without an entry has not been written. `shared` marks a list that will be read again,
    and so must be copied before it is changed.
    """

    dtype: str
    length: Dim
    items: relax.Var | None = None
    # In place of `items`: a tensor whose rows are the elements.
    rows: Tensor | None = None
    # In place of `items`, for a list that a loop fills with tensors of one shape.
    dense: Dense | None = None
    # The shape that the graph promises of the elements, as far as it does.
    declared: tuple[Dim | None, ...] | None = None
    # The Kind of all that may have been written, or None if nothing has.
    element: Any = None
    shared: bool = False


@dataclass(frozen=True, eq=False)
class Maybe:
    """TensorFlow's Optional. `payload` is a tuple of boxed values, of these `kinds`."""

    present: Dim
    payload: relax.Var
    kinds: tuple[Any, ...] | None


Value = Tensor | Opaque | Resource | TensorList | Maybe
