"""A module as one native program, which the C runtime calls."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
from tvm import tirx

from ...runtime.interface import Interface
from ...symbolic import dtypes
from ..backend import NativeBackend
from ..importer import program
from ..passes.patterns import Stage
from ..scheduler import Kernels, Scheduler
from . import memory, writer
from .frame import HostFunction


@dataclass(frozen=True)
class Program:
    objects: Sequence[bytes]
    weights: Sequence[np.ndarray]
    kernels: Kernels
    # As in the manifest.
    initial_state: tuple[dict[str, Any], ...]


def compile_program(
    imported: program.Imported, interface: Interface, backend: NativeBackend, passes: Sequence[Stage]
) -> Program:
    scheduler, weights = Scheduler(backend, passes), memory.Weights()
    steps = {name: scheduler.schedule(name, region) for name, region in imported.regions.items()}
    kernels = scheduler.kernels()
    shared = writer.Shared(backend, weights, {name: number for number, name in enumerate(kernels)})
    functions = [writer.write(region, steps[name], shared) for name, region in imported.regions.items()]
    state = tuple(
        _first_value(constant, spec.dtype, weights)
        for constant, spec in zip(imported.initial_state, interface.state, strict=True)
    )
    return Program(backend.objects(_dispatched(functions)), weights.all(), kernels, state)


def _first_value(constant: Any, dtype: str, weights: memory.Weights) -> dict[str, Any]:
    if dtype == "string":
        spans, heap = constant
        return {**_first_value(spans, "int64", weights), "heap": _first_value(heap, "uint8", weights)}
    shape = constant.shape[:-1] if dtype in dtypes.COMPLEX else constant.shape
    return {"weight": weights.add(constant.value()), "shape": [*map(int, shape)]}


def _dispatched(signatures: Sequence[tirx.PrimFunc]) -> dict[tvm.ir.GlobalVar, tirx.PrimFunc]:
    """With `ttf_program`, which runs one of them by its number."""
    functions = {tvm.ir.GlobalVar(f"signature_{k}"): function for k, function in enumerate(signatures)}
    code = HostFunction()
    for number, callee in enumerate(functions):
        with code.when(tirx.EQ(code.signature, tirx.IntImm("int64", number))):
            code.fail_unless_ok(tvm.ir.Call(callee, code.parameters, ret_ty="int32"))
    code.add(tirx.Return(tirx.IntImm("int32", 0)))
    entry = tirx.PrimFunc(code.parameters, code.end(), tvm.ir.PrimType("int32"))
    return {**functions, tvm.ir.GlobalVar("ttf_program"): entry.with_attr("global_symbol", "ttf_program")}
