"""A module's `main`: what it takes and returns, and binding its weights."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import tvm
from tvm import relax, tirx

from ..errors import UsageError
from ..runtime.feeds import describe
from ..runtime.interface import ATTRIBUTE, Interface, TensorSpec
from ..runtime.vm import tensors


def bind(mod: tvm.IRModule, params: Mapping[str, Any]) -> tuple[tvm.IRModule, Interface]:
    """Turn `params` into constants. The weights that it does not hold become the last inputs."""
    if not isinstance(mod, tvm.IRModule) or "main" not in [var.name_hint for var in mod.get_global_vars()]:
        raise UsageError(
            "build takes a Relax IRModule with a function called main, such as the first result of "
            "from_tensorflow. To go from a TensorFlow model in one step, call compile."
        )
    main = mod["main"]
    interface = _declared(mod) or _derived(main)
    if not params and not interface.weights:
        return mod, interface

    variables = list(main.params)
    state_start, state_end = len(interface.inputs), len(interface.inputs) + len(interface.state)
    weights = dict(zip(interface.weights, variables[state_end:], strict=True))
    fed = {spec.name: (spec, var) for spec, var in zip(interface.inputs, variables, strict=False)}
    fed |= {name: (_spec(name, var.ty), var) for name, var in weights.items()}
    if unknown := [name for name in params if name not in fed]:
        raise UsageError(f"params holds {unknown[0]!r}, which is not a parameter of the module's main.")
    bound = {fed[name][1]: _constant(fed[name][0], value) for name, value in params.items()}
    free = [pair for name, pair in fed.items() if name not in params]

    order = [*(var for _, var in free), *variables[state_start:state_end], *bound]
    main = relax.Function(order, main.body, main.ret_ty, main.is_pure, main.attrs).without_attr("num_input")
    functions = {var: f for var, f in mod.functions_items() if var.name_hint != "main"}
    result = tvm.IRModule({**functions, "main": main.bind_params(bound)}, mod.attrs, mod.global_infos)
    return result, replace(interface, inputs=tuple(spec for spec, _ in free), weights=())


def _declared(mod: tvm.IRModule) -> Interface | None:
    text = mod.get_attr(ATTRIBUTE)
    return None if text is None else Interface.from_json(str(text))


def _derived(main: relax.Function) -> Interface:
    results = main.ret_ty.fields if isinstance(main.ret_ty, tvm.ir.TupleType) else [main.ret_ty]
    return Interface(
        inputs=tuple(_spec(var.name, var.ty) for var in main.params),
        outputs=tuple(_spec(f"output_{index}", result) for index, result in enumerate(results)),
    )


def _spec(name: str, kind: tvm.ir.Type) -> TensorSpec:
    if not isinstance(kind, relax.TensorType) or kind.ndim < 0 or not kind.dtype:
        raise UsageError(
            f"main must take and return tensors of known rank and dtype, but {name!r} is {kind}."
        )
    dims = kind.shape.values if isinstance(kind.shape, relax.ShapeExpr) else [None] * kind.ndim
    return TensorSpec(name, str(kind.dtype), tuple(_dim(dim) for dim in dims))


def _dim(dim: Any) -> int | str | None:
    if isinstance(dim, tirx.IntImm):
        return int(dim)
    return str(dim.name) if isinstance(dim, tirx.Var) else None


def _constant(spec: TensorSpec, value: Any) -> relax.Expr:
    is_tensor = isinstance(value, tvm.runtime.Tensor)
    tensor = value if is_tensor and value.device == tvm.cpu() else None
    if tensor is None:
        tensor = tensors.from_numpy(value.numpy() if is_tensor else np.asarray(value))
    given = TensorSpec(spec.name, str(tensor.dtype), tuple(tensor.shape))
    fits = len(given.shape) == len(spec.shape) and all(
        size == dim for size, dim in zip(given.shape, spec.shape, strict=True) if isinstance(dim, int)
    )
    if not fits or given.dtype != spec.dtype:
        raise UsageError(f"params[{spec.name!r}] must be {describe(spec)}, but is {describe(given)}.")
    return relax.const(tensor)
