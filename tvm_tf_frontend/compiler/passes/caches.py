"""A large tensor that each iteration changes in a few places, such as a decoder's keys and values.

Graphs take it apart and put it together again. Here the products that read it go straight to its parts, and
its next value becomes the present one with patches. Host code then need not copy it.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ...symbolic import algebra as ix
from ...symbolic.algebra import Expr, Index, Shape
from ..ir import control, dims, graph, nests, scalar
from ..ir.graph import Concat, Constant, Effect, Graph, Map, MatMul, Node, Overwrite, Reshape, compute, read
from .patterns import Readers

_SMALLEST = 1024
# With more rows, a product repays copying its other operand.
_MOST_ROWS, _MOST_ROWS_UNPACKED = 8, 2
# Each part that is read in place is a branch in a kernel.
_MOST_PARTS, _DEEPEST = 4, 12

Opens = Callable[[Node], bool]


class InPlace:
    name = "caches"

    def run(self, nodes: Graph, hits: Counter[str]) -> Graph:
        stored = {graph.storage(x) for node in nodes if isinstance(node, Effect) for x in node.inputs}

        def product(node: Node, readers: Readers) -> Node | None:
            better = _reading_in_place(node, lambda x: x not in stored and (_is_view(x) or _is_assembled(x)))
            hits["product"] += better is not None
            return better

        *body, last = nodes = graph.rewrite(nodes, product)
        if not isinstance(last, control.Yield):
            return nodes
        # The patches come last, after all that reads the present value.
        result, readers = dict.fromkeys(body), Counter(x for node in nodes for x in node.inputs)
        patched = [_patched(x) if readers[x] == 1 else x for x in last.inputs]
        for old, new in zip(last.inputs, patched, strict=True):
            graph.append(result, new, old.names)
            hits["patch"] += new is not old
        last.inputs = tuple(patched)
        return graph.prune([*result, last])


# Reading parts where they are


def _is_view(node: Node) -> bool:
    return isinstance(node, Reshape) or graph.is_view(node)


def _is_joined(node: Node) -> bool:
    """A concatenation of one part is a copy, which is there for a reason."""
    is_plain = isinstance(node, Concat) and len(node.inputs) > 1 and set(node.steps) == {1}
    return (is_plain or isinstance(node, Overwrite)) and ix.estimate(node.size) >= _SMALLEST


def _is_assembled(node: Node) -> bool:
    return _is_joined(node) and len(node.inputs) <= _MOST_PARTS


def _is_moved(node: Node) -> bool:
    is_gathered = isinstance(node, Map) and node.body.op == "load" and ix.estimate(node.size) >= _SMALLEST
    return is_gathered or _is_view(node) or _is_assembled(node)


def _parts(node: Node) -> Iterator[tuple[Node, Shape]]:
    assert isinstance(node, Concat | Overwrite)
    return zip(node.inputs, node.offsets, strict=True)


def _element(node: Node, at: Sequence[Index], opens: Opens, depth: int = 0) -> Expr:
    """An element, read from behind all the nodes that `opens`."""
    deeper = partial(_element, opens=opens, depth=depth + 1)
    if depth == _DEEPEST or not opens(node):
        return read(node, at)
    if isinstance(node, Reshape):
        return deeper(node.inputs[0], nests.reindex(at, node.shape, node.inputs[0].shape))
    if isinstance(node, Map):
        load = graph.element_of(node, at)
        return deeper(load.data, load.args) if load.op == "load" else load
    value = None
    for part, offsets in _parts(node):
        local = [i - offset for i, offset in zip(at, offsets, strict=True)]
        cut = [k for k, size in enumerate(part.shape) if size != node.shape[k]]
        inside = scalar.inside([local[k] for k in cut], [part.shape[k] for k in cut])
        if inside is not scalar.FALSE:
            value = deeper(part, local) if value is None else scalar.guard(inside, deeper(part, local), value)
    return read(node, at) if value is None else value


def _reading_in_place(node: Node, opens: Opens) -> Node | None:
    """A product of a few rows as a map, if a microkernel would need its other operand assembled or packed."""
    if (
        not isinstance(node, MatMul)
        or node.dtype != "float32"
        or any(x.dtype != node.dtype for x in node.inputs)
    ):
        return None
    *batch, row, column = nests.positions(node.shape)
    rows, columns = (ix.estimate(size, _MOST_ROWS + 1) for size in node.shape[-2:])
    if min(rows, columns) > _MOST_ROWS or any(_is_weight(x) or 0 in x.shape for x in node.inputs):
        return None
    (term,) = nests.positions(node.inputs[0].shape[-1:], "reduced")
    left, right = (
        _element(x, [*(0 if size == 1 else i for i, size in zip(batch, x.shape, strict=False)), *at], opens)
        for x, at in zip(node.inputs, [(row, term), (term, column)], strict=True)
    )
    if not isinstance(term, Expr):
        return None
    has_parts = "guard" in (left.op, right.op)
    is_transposed = right.op == "load" and ix.stride(nests.flatten(right.args, right.data.shape), term) == 1
    if not has_parts and not (is_transposed and rows <= _MOST_ROWS_UNPACKED and columns > _MOST_ROWS):
        return None
    return compute(node.shape, lambda *_: scalar.reduce("sum", scalar.apply("mul", left, right), [term]))


def _is_weight(node: Node) -> bool:
    while _is_view(node):
        node = node.inputs[0]
    return isinstance(node, Constant)


# Finding what has changed


class _Box(NamedTuple):
    """Some elements of the next value: their indices in it, and in a tensor that it is made from."""

    here: Sequence[Index]
    at: Sequence[Index]


class _NotPatched(Exception):
    pass


def _patched(node: Node) -> Node:
    """As an earlier tensor with patches. Failing that, as one copy in place of several."""
    if not _is_joined(graph.storage(node)):
        return node
    here, patches = nests.positions(node.shape), list[tuple[Node, Shape]]()
    try:
        origin = _origin(node, _Box(here, here), node.shape, patches)
    except _NotPatched:
        if not isinstance(node, Overwrite):
            return node
        return replace(node, inputs=tuple(_gathered(x) for x in node.inputs))
    parts, offsets = zip((graph.reshape(origin, node.shape), (0,) * len(here)), *patches, strict=True)
    return Overwrite(node.shape, node.dtype, parts, offsets) if patches else parts[0]


def _gathered(node: Node) -> Node:
    return compute(node.shape, lambda *i: _element(node, i, _is_moved))


def _origin(node: Node, box: _Box, shape: Shape, patches: list[tuple[Node, Shape]]) -> Node:
    """The tensor in which a box's elements have the addresses that they have in `shape`, but for patches."""
    if isinstance(node, Reshape):
        at = nests.reindex(box.at, node.shape, node.inputs[0].shape)
        return _origin(node.inputs[0], _Box(box.here, at), shape, patches)
    if (
        isinstance(node, Map)
        and graph.is_view(node)
        and (load := graph.element_of(node, box.at)).op == "load"
    ):
        return _origin(load.data, _Box(box.here, load.args), shape, patches)
    if not _is_joined(node):
        is_same = nests.flatten(box.at, node.shape) == nests.flatten(box.here, shape)
        if is_same and dims.same(node.size, ix.product(shape)):
            return node
        raise _NotPatched
    touched = [
        (part, inner) for part, offsets in _parts(node) if (inner := _within(box, node, part, offsets))
    ]
    bases = touched[:1] if isinstance(node, Overwrite) else touched
    origins = {_origin(part, inner, shape, patches) for part, inner in bases}
    patches += [_patch(part, inner) for part, inner in touched[len(bases) :]]
    if len(origins) != 1:
        raise _NotPatched
    return origins.pop()


def _within(box: _Box, whole: Node, part: Node, offsets: Shape) -> _Box | None:
    """The elements of a box that lie in a part, if there are any."""
    narrowed: dict[Expr, Index] = {}
    for index, limit, size, offset in zip(box.at, whole.shape, part.shape, offsets, strict=True):
        inside = scalar.TRUE if size == limit else scalar.inside([index - offset], [size])
        if inside is scalar.FALSE:
            return None
        if inside is not scalar.TRUE:
            spans = isinstance(index, Expr) and index.op == "axis" and ix.extent(index) == limit
            if not spans or index in narrowed:
                raise _NotPatched
            narrowed[index] = offset + (0 if size == 1 else ix.fresh_axis(size))  # type: ignore[index]
    at = [scalar.substitute(i, narrowed) - offset for i, offset in zip(box.at, offsets, strict=True)]
    return _Box([scalar.substitute(i, narrowed) for i in box.here], at)


def _patch(source: Node, box: _Box) -> tuple[Node, Shape]:
    """Each of a box's indices is an offset, and perhaps an axis of its own."""
    axes = [next(iter(ix.axes_in(index)), 0) for index in box.here]
    shape = tuple(ix.extent(axis) if isinstance(axis, Expr) else 1 for axis in axes)

    def element(*indices: Index) -> Expr:
        renamed = {axis: i for axis, i in zip(axes, indices, strict=True) if isinstance(axis, Expr)}
        at = [scalar.substitute(index, renamed) for index in box.at]
        return _element(source, at, lambda x: _is_view(x) or _is_assembled(x))

    return compute(shape, element), tuple(index - axis for index, axis in zip(box.here, axes, strict=True))
