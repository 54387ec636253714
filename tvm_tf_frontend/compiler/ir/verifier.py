"""What must hold of the IR after every pass."""

from collections.abc import Iterable, Iterator
from typing import Any

import tvm
import tvm_ffi

from ...symbolic import algebra as ix
from ...symbolic import dtypes
from ...symbolic.algebra import Index
from . import control, dims, nests
from .control import Region
from .graph import (
    Binding,
    Concat,
    Conv,
    Effect,
    Input,
    Map,
    MatMul,
    Node,
    Overwrite,
    Reshape,
    Softmax,
    UpdateSlice,
)


def faults(region: Region) -> Iterator[str]:
    """Nothing, unless the compiler has a bug."""
    # The VM defines the variables and symbols of a graph that has bindings.
    is_closed = not any(isinstance(node, Binding) for node in region.nodes)
    yield from _region(region, set(), is_closed)


def _region(region: Region, outer_symbols: set[Any], is_closed: bool) -> Iterator[str]:
    seen: set[Node] = set()
    variables, symbols = {x.var for x in region.parameters}, outer_symbols | _variables(region.symbols)
    if is_closed and not isinstance(region.nodes[-1], control.Yield):
        yield "a region does not end with a Yield"
    for node in region.nodes:
        found = [*_node(node)]
        if not seen.issuperset(node.inputs):
            found.append("comes before one of its inputs")
        if is_closed and isinstance(node, Input) and node.var not in variables:
            found.append("is neither a parameter nor an earlier result")
        if is_closed and not _variables(_numbers(node)) <= symbols:
            found.append("uses a symbol that is not defined")
        yield from (f"{node!r} {', '.join(node.names)}: {fault}" for fault in found)
        for inner in node.regions if isinstance(node, control.Compound) else ():
            yield from _region(inner, symbols, is_closed)
        seen.add(node)
        if isinstance(node, Effect):
            variables.update(x.var for x in node.results)
            symbols |= _variables(node.symbols)


def _node(node: Node) -> Iterator[str]:
    if isinstance(node, Reshape | Concat | Overwrite | UpdateSlice | Softmax | MatMul | Conv):
        as_used = dtypes.working if isinstance(node, MatMul | Conv) else str
        is_integer = isinstance(node, MatMul | Conv) and (node.dtype, node.inputs[1].dtype) == (
            "int32",
            "int8",
        )
        if not is_integer and any(as_used(x.dtype) != node.dtype for x in node.inputs):
            yield "has an input of another dtype"
        if not isinstance(node, Reshape) and any(len(x.shape) != len(node.shape) for x in node.inputs):
            yield "has an input of another rank"
    if isinstance(node, Reshape) and _differ(node.size, node.inputs[0].size):
        yield "changes the number of elements"
    if isinstance(node, MatMul) and _differ(node.inputs[0].shape[-1], node.inputs[1].shape[-2]):
        yield "has inner dims that differ"
    if isinstance(node, Map):
        yield from _map(node)
    if isinstance(node, control.Compound):
        yield from _compound(node)


def _map(node: Map) -> Iterator[str]:
    if node.body.dtype != node.dtype:
        yield f"has a body of dtype {node.body.dtype}"
    if not node.body.axes <= set(nests.positions(node.shape)):
        yield "has a body with an axis that is not its own"
    for load in (value for value in ix.walk(node.body) if value.op == "load"):
        if load.data not in range(len(node.inputs)):
            yield "loads from an input that it does not have"
        elif (len(load.args), load.dtype) != (
            len(node.inputs[load.data].shape),
            node.inputs[load.data].dtype,
        ):
            yield "loads with the wrong rank or dtype"


def _compound(node: control.Compound) -> Iterator[str]:
    parameters = [x for region in node.regions for x in region.parameters]
    if _types(parameters) != _types(node.inputs):
        yield "has inputs that do not match its regions' parameters"
    for last in (region.nodes[-1] for region in node.regions):
        if not isinstance(last, control.Yield) or not (last.inputs or last.values):
            continue
        numbers = len(last.values) - isinstance(node, control.While)
        if (_types(last.inputs), numbers) != (_types(node.results), len(node.symbols)):
            yield "has results that do not match what a region yields"


def _types(nodes: Iterable[Node]) -> list[tuple[str, int]]:
    return [(node.dtype, len(node.shape)) for node in nodes]


def _differ(a: Index, b: Index) -> bool:
    return isinstance(a, int) and isinstance(b, int) and a != b


def _numbers(node: Node) -> list[Any]:
    """All the integers that it reads."""
    numbers = [*node.shape, *(getattr(node, name, None) for name in ("body", "condition"))]
    return numbers + [x for name in ("values", "start", "operands") for x in getattr(node, name, ())]


def _variables(numbers: Iterable[Any]) -> set[Any]:
    found: set[Any] = set()
    tvm_ffi.structural_walk([*map(dims.to_tir, ix.symbols_in(*numbers))], (tvm.ir.Var, found.add))
    return found
