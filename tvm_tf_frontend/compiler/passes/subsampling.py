"""Not computing the pixels that only strided 1x1 convolutions read, and so skip."""

from collections.abc import Sequence
from dataclasses import replace

from ...symbolic import algebra as ix
from ...symbolic.algebra import Expr, Index, Shape
from ..ir import graph, nests, scalar
from ..ir.graph import Conv, Map, Node, compute, read
from .patterns import Readers

_DEEPEST = 16


def split_stride(node: Node, readers: Readers) -> Node | None:
    """The stride becomes a view, which all such readers of an image then share."""
    if not _is_pointwise(node) or not isinstance(node.inputs[0], Map):
        return None
    assert isinstance(node, Conv)
    ones = (1,) * len(node.strides)
    if (
        node.strides == ones
        or 1 in node.shape[1:-1]
        or not all(isinstance(n, int) for n in node.inputs[0].shape[1:])
    ):
        return None
    return replace(
        node, inputs=(_view(node.inputs[0], node.shape, node.strides), node.inputs[1]), strides=ones
    )


def hoist_stride(node: Node, readers: Readers) -> Node | None:
    strides = _strides(node)
    if strides is None or readers[node.inputs[0]] != 1:
        return None
    sparse = _subsampled(node.inputs[0], node.shape, strides, readers, 0)
    return None if _strides(sparse) else sparse


def join_stride(node: Node, readers: Readers) -> Node | None:
    """A convolution reads in place what could not be hoisted."""
    if not _is_pointwise(node) or (strides := _strides(node.inputs[0])) is None:
        return None
    assert isinstance(node, Conv)
    return replace(
        node, inputs=(node.inputs[0].inputs[0], node.inputs[1]), strides=_times(node.strides, strides)
    )


def _subsampled(x: Node, shape: Shape, strides: tuple[int, ...], readers: Readers, depth: int) -> Node:
    """Every so many pixels of an image. `shape` is that of the result, channels aside."""
    if readers[x] != 1 or depth == _DEEPEST:
        return _view(x, shape, strides)
    smaller = (*shape[:-1], x.shape[-1])
    if isinstance(x, Conv) and _is_pointwise(x) and max(x.strides) == 1:
        image = _subsampled(x.inputs[0], shape, strides, readers, depth + 1)
        if _strides(image) is None:
            return replace(x, shape=smaller, inputs=(image, x.inputs[1]))
    if isinstance(x, Conv):
        return replace(x, shape=smaller, strides=_times(x.strides, strides))
    if not isinstance(x, Map) or not _is_elementwise(x):
        return _view(x, shape, strides)
    images = {y: _subsampled(y, shape, strides, readers, depth + 1) for y in x.inputs if y.shape == x.shape}

    def element(*indices: Index) -> Expr:
        def through(load: Expr) -> Expr:
            return read(images[load.data], indices) if load.data in images else load

        return scalar.replace_loads(graph.element_of(x, _spread(indices, strides)), through)

    return replace(compute(smaller, element), names=x.names)


def _is_pointwise(node: Node) -> bool:
    if not isinstance(node, Conv) or any(map(any, node.padding)):
        return False
    return all(size == 1 for size in node.inputs[1].shape[:-2])


def _is_elementwise(x: Map) -> bool:
    """Whether it reads each input of its own shape only at its own place."""
    here = nests.positions(x.shape)
    return all(load.args == here for load in scalar.loads(x.body) if x.inputs[load.data].shape == x.shape)


def _view(image: Node, shape: Shape, strides: Sequence[int]) -> Node:
    return compute((*shape[:-1], image.shape[-1]), lambda *i: read(image, _spread(i, strides)))


def _strides(node: Node) -> tuple[int, ...] | None:
    """If the node is a `_view`."""
    if (
        not isinstance(node, Map)
        or not graph.is_view(node)
        or not 3 <= len(node.shape) == len(node.body.args)
    ):
        return None
    here, source = nests.positions(node.shape), node.inputs[0]
    pairs = zip(node.body.args[1:-1], here[1:-1], strict=True)
    strides = tuple(ix.stride(index, i) if isinstance(i, Expr) else None for index, i in pairs)
    if not all(isinstance(s, int) and s > 0 for s in strides) or set(strides) == {1}:
        return None
    is_whole = node.shape == tuple(map(ix.ceil_div, source.shape, (1, *strides, 1)))  # type: ignore[arg-type]
    return strides if is_whole and node.body.args == _spread(here, strides) else None  # type: ignore[arg-type, return-value]


def _spread(indices: Sequence[Index], strides: Sequence[int]) -> tuple[Index, ...]:
    return tuple(i * stride for i, stride in zip(indices, (1, *strides, 1), strict=True))


def _times(a: Sequence[int], b: Sequence[int]) -> tuple[int, ...]:
    return tuple(x * y for x, y in zip(a, b, strict=True))
