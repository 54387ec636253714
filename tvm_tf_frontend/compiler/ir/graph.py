"""The dataflow graph that a run of Relax bindings is lifted to. It is a list of nodes, inputs first."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from ...symbolic import algebra as ix
from ...symbolic import dtypes
from ...symbolic.algebra import Expr, Index, Shape
from . import nests, scalar


@dataclass(eq=False, repr=False)
class Node:
    """One tensor. Its shape's dims are ints, or products of an int and sizes."""

    shape: Shape
    dtype: str
    inputs: tuple[Node, ...]
    # The bindings that it stands for, for the profiler.
    names: tuple[str, ...] = field(default=(), kw_only=True)

    @property
    def size(self) -> Index:
        return ix.product(self.shape)

    def parameters(self) -> tuple[Any, ...]:
        """All that two nodes with the same inputs need to share to be equal."""
        return type(self), *(getattr(self, f.name) for f in fields(self) if f.name not in ("inputs", "names"))

    def __repr__(self) -> str:
        return f"{type(self).__name__}{list(self.shape)}"


@dataclass(eq=False, repr=False)
class Input(Node):
    """A parameter, or the result of an effect. Inputs with one `var` are the same memory."""

    var: Any


@dataclass(eq=False, repr=False)
class Constant(Node):
    """Its value is computed anew when asked for, so that only one rearranged weight is held at a time."""

    value: Callable[[], np.ndarray]
    # The Relax constant, once there is one.
    source: Any = None
    derived: dict[Hashable, Constant] = field(default_factory=dict)

    def derive(self, key: Hashable, shape: Shape, change: Callable[[np.ndarray], np.ndarray]) -> Constant:
        """A function of this constant. Equal keys share one result."""
        if key not in self.derived:
            self.derived[key] = Constant(shape, self.dtype, (), lambda: change(self.value()))
        return self.derived[key]


@dataclass(eq=False, repr=False)
class Effect(Node):
    """Stays in its order, and needs its inputs in memory. By itself it does no more: see control.py."""

    results: tuple[Input, ...] = field(default=(), kw_only=True)
    # Those that it gives values to.
    symbols: tuple[Expr, ...] = field(default=(), kw_only=True)


@dataclass(eq=False, repr=False)
class Binding(Effect):
    """A binding of Relax that is left to the VM. It reads its inputs through `variables`."""

    binding: Any
    variables: tuple[Any, ...]


@dataclass(eq=False, repr=False)
class Map(Node):
    """`body` gives the element at `nests.positions(shape)`. A load's slot is its place among the inputs."""

    body: Expr


@dataclass(eq=False, repr=False)
class Reshape(Node):
    """The same memory under another shape."""


@dataclass(eq=False, repr=False)
class AssumeShape(Reshape):
    """Each dim has been checked to equal the input's, though that cannot be proved."""


@dataclass(eq=False, repr=False)
class Concat(Node):
    """Inputs that together fill the tensor: each begins at its offsets, and advances by `steps`."""

    offsets: tuple[Shape, ...]
    steps: tuple[int, ...]


@dataclass(eq=False, repr=False)
class Overwrite(Node):
    """The first input, with each of the others put over it in turn. The first's offsets are 0."""

    offsets: tuple[Shape, ...]


@dataclass(eq=False, repr=False)
class UpdateSlice(Node):
    """The first input's own memory, once the second has been written into it at `offsets`."""

    offsets: Shape


@dataclass(eq=False, repr=False)
class Softmax(Node):
    axis: int
    is_logarithm: bool


@dataclass(eq=False, repr=False)
class FakeQuantise(Node):
    """The second input: the first, rounded to `step` times the nearest integer from `first` to `last`."""

    step: float
    first: int
    last: int


@dataclass(eq=False, repr=False)
class Anchor(Node):
    """A node with a kernel of its own, into which the pointwise work after it is fused.

    Its dtype is the one that it sums in. That of its operands may be narrower.
    """

    def flops(self) -> Index:
        raise NotImplementedError

    def work(self) -> Index:
        """About how many cycles it takes. The runtime cuts a kernel into more chunks the more that is."""
        return self.flops() // 16 + self.size

    def accepts(self, body: Expr, address: Index) -> bool:
        """Whether the kernel can compute `body` from each result, and store it at `address`."""
        return True


@dataclass(eq=False, repr=False)
class Product(Anchor):
    """Sums of products of its two inputs. In int32, the left may be uint8 or int8, and the right int8."""

    # What constant weights may be rounded to, as in `quantise.encoding`.
    storage: str | None = field(default=None, kw_only=True)


@dataclass(eq=False, repr=False)
class MatMul(Product):
    """Both inputs have the result's rank. Their batch dims broadcast."""

    def flops(self) -> Index:
        return 2 * self.size * self.inputs[0].shape[-1]


@dataclass(eq=False, repr=False)
class Conv(Product):
    """Channels come last, and the filter is [*window, inputs of a group, outputs]."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    groups: int
    # What the padding holds.
    fill: int = 0

    def flops(self) -> Index:
        return 2 * self.size * ix.product(self.inputs[1].shape[:-1])


@dataclass(eq=False, repr=False)
class ConvTranspose(Anchor):
    """Input i and tap t add to output i * stride + t * dilation - crop. The filter is [*window, in, out]."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    crops: tuple[int, ...]

    def flops(self) -> Index:
        return 2 * ix.product(self.inputs[0].shape[:-1]) * self.inputs[1].size


Graph = list[Node]


def constant(array: np.ndarray, dtype: str) -> Constant:
    return Constant(array.shape, dtype, (), lambda: array)


def read(node: Node, indices: Iterable[Index]) -> Expr:
    """An element of a node, for the function given to `compute`."""
    if isinstance(node, Constant) and node.size == 1:
        return scalar.const(node.value().item(), node.dtype)
    return scalar.load(node, indices, node.dtype)


def compute(shape: Sequence[Index], element: Callable[..., Index]) -> Map:
    """The map whose element at some indices is `element(*indices)`."""
    body, inputs = number_loads(scalar.as_value(element(*nests.positions(shape))))
    return Map(tuple(shape), body.dtype, inputs, body)


def number_loads(body: Expr, first: Sequence[Node] = ()) -> tuple[Expr, tuple[Node, ...]]:
    """Turn loads that name nodes into loads that name slots, which come after those of `first`."""
    slots: dict[Node, int] = {}

    def numbered(load: Expr) -> Expr:
        return scalar.load(slots.setdefault(load.data, len(first) + len(slots)), load.args, load.dtype)

    return scalar.replace_loads(body, numbered), (*first, *slots)


def element_of(node: Map, indices: Sequence[Index]) -> Expr:
    """A map's body at some indices, with loads that name nodes. The indices must hold no reduction's axes."""
    named = scalar.replace_loads(node.body, lambda load: read(node.inputs[load.data], load.args))
    return scalar.as_value(scalar.substitute(named, nests.at(node.shape, indices)))


def is_view(node: Node) -> bool:
    """Whether it only moves elements, to places that do not depend on any tensor."""
    return isinstance(node, Map) and node.body.op == "load" and len(scalar.loads(node.body)) == 1


def reshape(node: Node, shape: Sequence[Index]) -> Node:
    shape = tuple(shape)
    while isinstance(node, Reshape):
        node = node.inputs[0]
    if shape == node.shape:
        return node
    if isinstance(node, Constant) and all(isinstance(size, int) for size in shape):
        return node.derive(("reshape", shape), shape, lambda array: array.reshape(shape))  # type: ignore[arg-type]
    return Reshape(shape, node.dtype, (node,))


def transpose(node: Node, order: Sequence[int]) -> Node:
    order, shape = tuple(order), tuple(node.shape[k] for k in order)
    if order == tuple(range(len(order))):
        return node
    if isinstance(node, Constant):
        return node.derive(("transpose", order), shape, lambda array: array.transpose(order))
    return compute(shape, lambda *i: read(node, [i[order.index(k)] for k in range(len(order))]))


def cast(node: Node, dtype: str) -> Node:
    if dtype == node.dtype:
        return node
    if isinstance(node, Constant) and node.dtype in dtypes.HALVES and dtype == "float32":
        wide = node.derive("widen", node.shape, lambda array: array.astype(dtype))
        wide.dtype = dtype
        return wide
    return compute(node.shape, lambda *i: scalar.cast(read(node, i), dtype))


def window(node: Node, starts: Sequence[Index], shape: Sequence[Index], fill: Any = 0) -> Node:
    """A box of the given shape out of a tensor, with `fill` wherever it reaches outside."""
    if tuple(shape) == node.shape and all(start == 0 for start in starts):
        return node

    def element(*indices: Index) -> Expr:
        moved = [index + start for index, start in zip(indices, starts, strict=True)]
        return read_or(node, moved, scalar.const(fill, node.dtype))

    return compute(shape, element)


def read_or(node: Node, indices: Sequence[Index], otherwise: Expr) -> Expr:
    return scalar.guard(scalar.inside(indices, node.shape), read(node, indices), otherwise)


def copy(node: Node) -> Concat:
    """In memory of its own, which no rewrite takes away."""
    rank = len(node.shape)
    return Concat(node.shape, node.dtype, (node,), ((0,) * rank,), (1,) * rank)


def storage(node: Node) -> Node:
    while isinstance(node, Reshape | UpdateSlice):
        node = node.inputs[0]
    return node


def prune(graph: Graph) -> Graph:
    """Drop what no effect needs."""
    needed: set[Node] = set()
    for node in reversed(graph):
        if isinstance(node, Effect) or node in needed:
            needed.add(node)
            needed.update(node.inputs)
    return [node for node in graph if node in needed]


def append(graph: dict[Node, None], node: Node, names: tuple[str, ...]) -> None:
    """Add a node after those of its inputs that are new. New nodes without names take `names`."""
    stack = [node]
    while stack:
        missing = [source for source in stack[-1].inputs if source not in graph]
        stack.extend(reversed(missing))
        if not missing and (ready := stack.pop()) not in graph:
            ready.names = ready.names or names
            graph[ready] = None


def rewrite(graph: Graph, rule: Callable[[Node, Counter[Node]], Node | None]) -> Graph:
    """Offer each node to `rule`, with the number of readers of every node, and merge equal nodes.

    A replacement takes the place of the node it replaces, so nothing moves above a run-time check.
    """
    readers = Counter(source for node in graph for source in node.inputs)
    replaced: dict[Node, Node] = {}
    known: dict[Hashable, Node] = {}
    result: dict[Node, None] = {}
    for node in graph:
        node.inputs = tuple(replaced.get(source, source) for source in node.inputs)
        new = node
        if not isinstance(node, Input | Constant | Effect):
            key = (node.parameters(), node.inputs)
            new = known[key] = known.get(key) or rule(node, readers) or node
        if new is not node:
            replaced[node] = new
            readers[new] += readers[node]
        append(result, new, node.names)
    return prune(list(result))
