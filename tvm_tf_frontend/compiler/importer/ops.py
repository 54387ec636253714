"""Relax's operators as nodes. Each function takes the call, the result's shape and dtype, and the operands.

One that gives None leaves the call to TVM, as are the operators that are not listed.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

from tvm import relax, tirx

from ...symbolic import algebra as ix
from ...symbolic import dtypes
from ...symbolic.algebra import Expr, Index, Shape
from ..ir import graph, nests, scalar
from ..ir.graph import Concat, Conv, ConvTranspose, MatMul, Node, Softmax, compute, read

Lift = Callable[..., Node | None]

_POINTWISE: dict[str, Callable[..., Expr]] = {
    "add": partial(scalar.apply, "add"),
    "subtract": partial(scalar.apply, "sub"),
    "multiply": partial(scalar.apply, "mul"),
    "divide": partial(scalar.apply, "div"),
    "equal": partial(scalar.apply, "eq"),
    "less": partial(scalar.apply, "lt"),
    "less_equal": partial(scalar.apply, "le"),
    "greater": lambda a, b: scalar.apply("lt", b, a),
    "greater_equal": lambda a, b: scalar.apply("le", b, a),
    "negative": lambda x: scalar.apply("mul", x, -1),
    "square": lambda x: scalar.apply("mul", x, x),
    "where": lambda condition, a, b: scalar.select(scalar.cast(condition, "bool"), a, b),
    "broadcast_to": lambda x: x,
}
_ON_FLOATS: dict[str, Callable[..., Expr]] = {
    **{name: partial(scalar.call, name) for name in ("exp", "log", "sqrt", "tanh", "erf", "floor", "ceil")},
    "rsqrt": lambda x: scalar.apply("div", 1, scalar.call("sqrt", x)),
    "sigmoid": scalar.sigmoid,
}


def reduction(kind: str, x: Node, axes: Sequence[int]) -> Node:
    """The reduced axes stay, as 1."""
    inner = nests.positions([size if k in axes else 1 for k, size in enumerate(x.shape)], "reduced")

    def element(*outer: Index) -> Expr:
        indices = [i + j for i, j in zip(outer, inner, strict=True)]
        return scalar.reduce(kind, read(x, indices), nests.axes_among(inner))

    return compute([1 if k in axes else size for k, size in enumerate(x.shape)], element)


def broadcast(function: Callable[..., Expr], shape: Shape, *operands: Node) -> Node:
    def element(x: Node, indices: Sequence[Index]) -> Expr:
        trailing = indices[len(indices) - len(x.shape) :]
        return read(x, [0 if size == 1 else i for i, size in zip(trailing, x.shape, strict=True)])

    return compute(shape, lambda *indices: function(*(element(x, indices) for x in operands)))


def _pointwise(function: Callable[..., Expr], call: Any, shape: Shape, dtype: str, *operands: Node) -> Node:
    return broadcast(function, shape, *operands)


def _on_floats(function: Callable[..., Expr], call: Any, shape: Shape, dtype: str, x: Node) -> Node | None:
    return broadcast(function, shape, x) if dtypes.is_float(dtype) else None


def _permute_dims(call: Any, shape: Shape, dtype: str, x: Node) -> Node:
    axes = reversed(range(len(shape))) if call.attrs.axes is None else call.attrs.axes
    return graph.transpose(x, [int(axis) % len(shape) for axis in axes])


def _strided_slice(call: Any, shape: Shape, dtype: str, x: Node) -> Node | None:
    lists: list[Any] = [arg.fields if isinstance(arg, relax.Tuple) else [None] for arg in call.args[1:]]
    if not all(isinstance(item, tirx.IntImm) for items in lists for item in items):
        return None
    starts, steps = [0] * len(shape), [1] * len(shape)
    for k, (axis, start) in enumerate(zip(_ints(lists[0]), _ints(lists[1]), strict=True)):
        starts[axis], steps[axis] = start, int(lists[3][k]) if len(lists) > 3 else 1
    if min(starts) < 0 or min(steps) < 1:
        return None
    return compute(shape, lambda *at: read(x, [i * s + b for i, s, b in zip(at, steps, starts, strict=True)]))


def _concat(call: Any, shape: Shape, dtype: str, *parts: Node) -> Node | None:
    if call.attrs.axis is None:
        return None
    axis = int(call.attrs.axis) % len(shape)
    starts: list[Index] = [0, *accumulate(part.shape[axis] for part in parts[:-1])]
    offsets = tuple(tuple(start if k == axis else 0 for k in range(len(shape))) for start in starts)
    return Concat(shape, dtype, parts, offsets, (1,) * len(shape))


def _pad(call: Any, shape: Shape, dtype: str, x: Node) -> Node | None:
    if call.attrs.pad_mode != "constant":
        return None
    return graph.window(
        x, [-width for width in _ints(call.attrs.pad_width)[::2]], shape, call.attrs.pad_value
    )


def _reduce(kind: str, call: Any, shape: Shape, dtype: str, x: Node) -> Node | None:
    if dtype == "bool" or (kind == "mean" and not dtypes.is_float(dtype)):
        return None
    rank = len(x.shape)
    axes = range(rank) if call.attrs.axis is None else [axis % rank for axis in _ints(call.attrs.axis)]
    result = reduction("sum" if kind == "mean" else kind, _widen(x), axes)
    if kind == "mean":
        count = scalar.cast(ix.product(x.shape[axis] for axis in axes), result.dtype)
        result = broadcast(lambda total: scalar.apply("div", total, count), result.shape, result)
    return graph.reshape(graph.cast(result, dtype), shape)


def _softmax(logarithm: bool, call: Any, shape: Shape, dtype: str, x: Node) -> Node | None:
    return Softmax(shape, dtype, (x,), int(call.attrs.axis) % len(shape), logarithm) if shape else None


def _matmul(call: Any, shape: Shape, dtype: str, a: Node, b: Node) -> Node | None:
    if a.dtype != b.dtype or dtype == "bool" or not (dtype == a.dtype or dtypes.is_float(a.dtype)):
        return None
    b = graph.reshape(b, (*b.shape, 1)) if len(b.shape) == 1 else b
    rank = max(len(a.shape), len(b.shape))
    a, b = (graph.reshape(x, (1,) * (rank - len(x.shape)) + x.shape) for x in (a, b))
    product = MatMul((*shape[: rank - 2], a.shape[-2], b.shape[-1]), dtypes.working(a.dtype), (a, b))
    return graph.reshape(graph.cast(product, dtype), shape)


def _conv(call: Any, shape: Shape, dtype: str, x: Node, weights: Node) -> Node | None:
    attrs, rank = call.attrs, len(shape) - 2
    if not _suits_convolution(call, dtype, x, weights):
        return None
    x, inner_shape = _channels_last(attrs.data_layout, x, shape)
    weights = _arrange(weights, attrs.kernel_layout, "DHW"[-rank:] + "IO")
    strides, dilations = _ints(attrs.strides), _ints(attrs.dilation)
    result = Conv(
        inner_shape,
        dtypes.working(x.dtype),
        (x, weights),
        strides,
        dilations,
        _padding(attrs),
        int(attrs.groups),
    )
    return _arrange(graph.cast(result, dtype), _nhwc(rank), attrs.data_layout)


def _conv_transpose(call: Any, shape: Shape, dtype: str, x: Node, weights: Node) -> Node | None:
    attrs, rank = call.attrs, len(shape) - 2
    if attrs.groups != 1 or not _suits_convolution(call, dtype, x, weights):
        return None
    x, inner_shape = _channels_last(attrs.data_layout, x, shape)
    weights = _arrange(weights, attrs.kernel_layout, "DHW"[-rank:] + "IO")
    if not all(isinstance(size, int) for size in weights.shape[:rank]):
        return None
    crops = tuple(before for before, _ in _padding(attrs))
    result = ConvTranspose(
        inner_shape, dtypes.working(x.dtype), (x, weights), _ints(attrs.strides), _ints(attrs.dilation), crops
    )
    return _arrange(graph.cast(result, dtype), _nhwc(rank), attrs.data_layout)


def _pool(kind: str, call: Any, shape: Shape, dtype: str, source: Node) -> Node | None:
    attrs, rank = call.attrs, len(shape) - 2
    if attrs.ceil_mode or attrs.layout != attrs.out_layout or sorted(attrs.layout) != sorted(_nhwc(rank)):
        return None
    sizes, strides, dilations = _ints(attrs.pool_size), _ints(attrs.strides), _ints(attrs.dilation)
    if kind == "sum" and (not dtypes.is_float(dtype) or max(dilations) > 1):
        return None
    x, inner_shape = _channels_last(attrs.layout, _widen(source), shape)
    padding, taps = _padding(attrs), nests.positions(sizes, "reduced")

    def element(n: Index, *rest: Index) -> Expr:
        starts = [i * s - before for i, s, (before, _) in zip(rest, strides, padding, strict=False)]
        places = [start + tap * d for start, tap, d in zip(starts, taps, dilations, strict=True)]
        padded = [k for k in range(rank) if any(padding[k])]
        inside = scalar.inside([places[k] for k in padded], [x.shape[k + 1] for k in padded])
        value = scalar.guard(inside, read(x, [n, *places, rest[-1]]), scalar.identity(kind, x.dtype))
        result = scalar.reduce(kind, value, nests.axes_among(taps))
        if kind == "max":
            return result
        counts: list[Index] = list(sizes)
        for k in [] if attrs.count_include_pad else padded:
            counts[k] = ix.minimum(starts[k] + sizes[k], x.shape[k + 1]) - ix.maximum(starts[k], 0)
        return scalar.apply("div", result, scalar.cast(ix.maximum(ix.product(counts), 1), x.dtype))

    return _arrange(graph.cast(compute(inner_shape, element), dtype), _nhwc(rank), attrs.layout)


def _suits_convolution(call: Any, dtype: str, x: Node, weights: Node) -> bool:
    attrs, rank = call.attrs, len(x.shape) - 2
    layouts = attrs.data_layout == attrs.out_layout and sorted(attrs.data_layout) == sorted(_nhwc(rank))
    types = x.dtype == weights.dtype and dtype != "bool" and (dtype == x.dtype or dtypes.is_float(x.dtype))
    return layouts and types and len(attrs.kernel_layout) == rank + 2


def _nhwc(rank: int) -> str:
    return "N" + "DHW"[-rank:] + "C"


def _channels_last(layout: str, x: Node, shape: Shape) -> tuple[Node, Shape]:
    wanted = _nhwc(len(shape) - 2)
    return _arrange(x, layout, wanted), tuple(shape[str(layout).index(letter)] for letter in wanted)


def _arrange(x: Node, layout: str, wanted: str) -> Node:
    return graph.transpose(x, [str(layout).index(letter) for letter in str(wanted)])


def _padding(attrs: Any) -> tuple[tuple[int, int], ...]:
    widths = _ints(attrs.padding)
    return tuple(zip(widths[: len(widths) // 2], widths[len(widths) // 2 :], strict=True))


def _widen(x: Node) -> Node:
    return graph.cast(x, "float32") if x.dtype in dtypes.HALVES else x


def _ints(values: Any) -> tuple[int, ...]:
    return tuple(int(value) for value in values)


LIFTS: dict[str, Lift] = {
    **{name: partial(_pointwise, function) for name, function in _POINTWISE.items()},
    **{name: partial(_on_floats, function) for name, function in _ON_FLOATS.items()},
    **{kind: partial(_reduce, kind) for kind in ("sum", "prod", "mean", "max", "min")},
    **dict.fromkeys(
        ("reshape", "expand_dims", "squeeze", "flatten"), lambda _, shape, __, x: graph.reshape(x, shape)
    ),
    "astype": lambda call, shape, dtype, x: graph.cast(x, dtype),
    "permute_dims": _permute_dims,
    "strided_slice": _strided_slice,
    "concat": _concat,
    "matmul": _matmul,
    "nn.pad": _pad,
    "nn.softmax": partial(_softmax, False),
    "nn.log_softmax": partial(_softmax, True),
    **{f"nn.conv{rank}d": _conv for rank in (1, 2, 3)},
    **{f"nn.conv{rank}d_transpose": _conv_transpose for rank in (1, 2, 3)},
    **{f"nn.max_pool{rank}d": partial(_pool, "max") for rank in (1, 2, 3)},
    **{f"nn.avg_pool{rank}d": partial(_pool, "sum") for rank in (1, 2, 3)},
}
LIFTS = {f"relax.{name}": lift for name, lift in LIFTS.items()}
