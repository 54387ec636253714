"""A module's signatures, each with all that it calls, as regions of the IR."""

from dataclasses import dataclass, replace
from typing import Any

import tvm
from tvm import relax

from ...runtime.interface import Interface, Signature, TensorSpec, as_results
from ...symbolic import dtypes
from ..ir.control import Region
from ..ir.graph import Constant
from . import values
from .lift import Shared
from .objects import NeedsTheVm
from .regions import Importer


@dataclass(frozen=True)
class Imported:
    # By the function's name. Each takes a tuple of the inputs and the state, and yields one of the
    # outputs and the new state.
    regions: dict[str, Region]
    # Strings are a pair: their spans and their heap.
    initial_state: tuple[Constant | tuple[Constant, Constant], ...]


def import_program(mod: tvm.IRModule, interface: Interface) -> Imported:
    """Raises NeedsTheVm for what the IR has no node for."""
    shared = Shared(mod)
    regions = {s.function: _signature(shared, s, interface.state) for s in interface.all_signatures()}
    state = Importer(shared).inline(mod["initial_state"], ()) if interface.state else ()
    if not isinstance(state, tuple) or not all(isinstance(x, Constant) for x in values.flatten(state)[0]):
        raise NeedsTheVm("its first state is not a tuple of constants")
    return Imported(regions, state)


def _signature(shared: Shared, signature: Signature, state: tuple[TensorSpec, ...]) -> Region:
    function, importer, arguments = shared.mod[signature.function], Importer(shared), values.new_object()
    _require_types([*signature.inputs, *state], [var.ty for var in function.params])
    result = importer.inline(function, [importer.field(arguments, k) for k in range(len(function.params))])
    results = as_results(result, tuple, len(signature.outputs) + len(state))
    _require_types([*signature.outputs, *state], [*map(values.layout_of, results)])
    return importer.close(results, values.ANY, (arguments,))


def _require_types(specs: list[TensorSpec], types: list[Any]) -> None:
    """The runtime knows a tensor's dtype only from the interface."""
    if len(specs) != len(types) or not all(map(_agrees, specs, types)):
        raise NeedsTheVm("a function does not take or return what its interface says")


def _agrees(spec: TensorSpec, ty: Any) -> bool:
    if isinstance(ty, relax.TensorType):
        rank = len(spec.shape) + (spec.dtype in dtypes.COMPLEX)
        return (str(ty.dtype), ty.ndim) == (dtypes.real(spec.dtype), rank)
    if isinstance(ty, tvm.ir.TupleType) and spec.dtype == "string" and len(ty.fields) == 2:
        parts = replace(spec, dtype="int64"), replace(spec, dtype="uint8", shape=(None,))
        return all(map(_agrees, parts, ty.fields))
    return isinstance(ty, relax.AnyType)
