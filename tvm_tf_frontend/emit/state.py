"""The builder's weights and variables, some of which become parameters of `main`."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax

from ..errors import GraphError, UnsupportedError
from ..symbolic import dtypes
from . import dims, spans
from .control import Control
from .dims import Dim
from .values import Resource, Tensor, Variable


class State(Control):
    def __init__(self, *, keep_weights: bool = False, assigned: Collection[str] = ()) -> None:
        """`assigned` names the variables that the graph is taken to write. The others are constants."""
        super().__init__()
        self._keep_weights, self._assumed_assigned = keep_weights, assigned
        self.resources: dict[str, Resource] = {}
        self.weights: dict[str, tuple[Tensor, np.ndarray]] = {}
        # Variables whose value outlives a call, each with the parameter that brings it in.
        self.persistent: dict[Variable, Tensor] = {}
        self.assigned: set[str] = set()
        # Variables that were taken to keep the state in which they start.
        self.assumed_fixed: set[str] = set()
        # The parameter of `main` behind each argument.
        self.parameters: dict[Tensor, relax.Var] = {}

    def argument(self, name: str, shape: Sequence[Dim | None], dtype: str) -> Tensor:
        """A new parameter of `main`."""
        with self.inside(self.root):
            sizes = tuple(
                self.new_symbol(f"{name}_{axis}") if size is None else size for axis, size in enumerate(shape)
            )
            if dtype == "string":
                return self._string_argument(name, sizes)
            self.note_allocated(sizes, dtype)
            var = self.parameter(name, self.tensor_type(sizes, dtype), dims.symbols(sizes))
            self.parameters[tensor := Tensor(dtype, sizes, var=var)] = var
            return tensor

    def _string_argument(self, name: str, shape: Sequence[Dim]) -> Tensor:
        parts = [(shape, "int64"), ([self.new_symbol(f"{name}_bytes")], "uint8")]
        var = self.parameter(name, tvm.ir.TupleType([self.tensor_type(*part) for part in parts]))
        with self.converting(name, "Placeholder"):
            for part in parts:
                self.note_allocated(*part)
            own, heap = (self.op(relax.TupleGetItem(var, k), *part) for k, part in enumerate(parts))
        self.parameters[tensor := spans.over(heap, own, is_packed=True)] = var
        return tensor

    def weight(self, name: str, value: np.ndarray) -> Tensor:
        """A constant, or a parameter if weights are to be kept. Integers are mostly shapes: they stay."""
        tensor = self.constant(value)
        if not (self._keep_weights and tensor.dtype in dtypes.FLOATS and tensor.rank and value.size):
            return tensor
        while name in self.weights and self.weights[name][1] is not value:
            name += "_"
        if name not in self.weights:
            self.weights[name] = self.argument(name, value.shape, tensor.dtype), value
        return self.weights[name][0]

    def held(self, resource: Resource) -> Any:
        if (
            isinstance(resource, Variable)
            and resource not in self.scope.state
            and resource.initial is not None
        ):
            self.root.state[resource] = self._starting_value(resource, resource.initial)
        return super().held(resource)

    def read(self, variable: Variable) -> Tensor:
        value = self.held(variable)
        if not isinstance(value, Tensor):
            raise GraphError(
                f"variable '{variable.name}' is read before it has a value; "
                "convert the SavedModel or checkpoint that holds it, or a frozen graph"
            )
        return value

    def is_initialised(self, variable: Variable) -> bool:
        if variable.initial is not None or self.held(variable):
            return True
        if variable.name in self._assumed_assigned:
            raise UnsupportedError(f"whether variable '{variable.name}' has a value depends on earlier calls")
        self.assumed_fixed.add(variable.name)
        return False

    def assign(self, variable: Variable, value: Tensor) -> None:
        self.assigned.add(variable.name)
        self.scope.state[variable] = value

    def _starting_value(self, variable: Variable, initial: np.ndarray) -> Tensor:
        if variable.name not in self._assumed_assigned:
            self.assumed_fixed.add(variable.name)
            return self.weight(variable.name, initial)
        self.persistent[variable] = self.argument(variable.name, variable.kept_shape, variable.dtype)
        return self.persistent[variable]
