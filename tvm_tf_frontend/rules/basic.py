"""Constants, and ops that pass their operands on."""

from typing import Any

import numpy as np

from ..emit import Builder, Tensor, dims, maths
from ..emit.values import Value
from ..graph.ir import Shape
from ..symbolic import dtypes
from .registry import rule

_LONGEST_MESSAGE = 500


@rule("Const", "HostConst")
def const(b: Builder, *, value: np.ndarray, dtype: str) -> Tensor:
    if dtype not in dtypes.COMPILED:  # of use only to nodes that are folded
        return Tensor(dtype, value.shape, value)
    return b.weight(b.node_name, value)


@rule("Identity", "Snapshot", "StopGradient", "PlaceholderWithDefault", "DeepCopy", any_value=True)
def identity(b: Builder, value: Value, *, shape: Shape | None = None) -> Value:
    return value


@rule("PreventGradient", any_value=True)
def prevent_gradient(b: Builder, value: Value, *, message: str) -> Value:
    return value


@rule("IdentityN", any_value=True)
def identity_n(b: Builder, values: list[Value]) -> list[Value]:
    return values


@rule("NoOp")
def no_op(b: Builder) -> list[Value]:
    return []


@rule("EnsureShape", strings=True)
def ensure_shape(b: Builder, x: Tensor, *, shape: Shape) -> Tensor:
    wanted: Any = shape.dims
    return x if wanted is None else b.with_shape(x, wanted, f"the shape must be {list(wanted)}")


@rule("Assert", any_value=True, limits="the message shows only the data that is constant")
def assert_(b: Builder, condition: Tensor, data: list[Value], *, summarize: int) -> list[Value]:
    shown = " ".join(f"[{_show(item, summarize)}]" for item in data)
    b.require_all(condition, f"assertion failed: {shown}"[:_LONGEST_MESSAGE])
    return []


@rule("CheckNumerics", "CheckNumericsV2")
def check_numerics(b: Builder, x: Tensor, *, message: str) -> Tensor:
    b.require_all(
        b.map(maths.is_finite, x, dtype="bool"), f"{message}: the tensor has NaN or infinite values"
    )
    return x


@rule("ToBool", strings=True)
def to_bool(b: Builder, x: Tensor) -> Tensor:
    """Python's idea of truth, which If and While apply to their conditions."""
    if x.rank:
        return b.constant(dims.negate(dims.equal(x.size, 0)), "bool")
    if x.dtype == "string":
        return b.map(lambda text: text.length > 0, x, dtype="bool")
    return x if x.dtype == "bool" else b.map(lambda value: value != 0, x, dtype="bool")


def _show(item: Value, count: int) -> str:
    if not isinstance(item, Tensor) or item.constant is None:
        return "..."
    elements = item.constant.ravel()[: count if count >= 0 else None].tolist()
    return " ".join(x.decode(errors="replace") if isinstance(x, bytes) else str(x) for x in elements)
