"""Taking high-level nodes apart. A pattern that looks for one belongs in an earlier pass."""

from dataclasses import replace
from functools import partial

from ...symbolic import dtypes
from ..importer.ops import broadcast, reduction
from ..ir import graph, scalar
from ..ir.graph import ConvTranspose, FakeQuantise, Node, Product, Softmax
from .patterns import Pass, Readers


def _softmax(node: Node, readers: Readers) -> Node | None:
    if not isinstance(node, Softmax):
        return None
    x, shape, axes = graph.cast(node.inputs[0], dtypes.working(node.dtype)), node.shape, [node.axis]
    shifted = broadcast(partial(scalar.apply, "sub"), shape, x, reduction("max", x, axes))
    powers = broadcast(partial(scalar.call, "exp"), shape, shifted)
    total = reduction("sum", powers, axes)
    if node.is_logarithm:
        result = broadcast(lambda a, b: scalar.apply("sub", a, scalar.call("log", b)), shape, shifted, total)
    else:
        result = broadcast(
            lambda a, b: scalar.apply("mul", a, scalar.apply("div", 1, b)), shape, powers, total
        )
    return graph.cast(result, node.dtype)


def _widen_operands(node: Node, readers: Readers) -> Node | None:
    """The kernels take operands in the dtype that they sum in."""
    if not isinstance(node, Product | ConvTranspose) or all(x.dtype == node.dtype for x in node.inputs):
        return None
    return replace(node, inputs=tuple(graph.cast(x, node.dtype) for x in node.inputs))


def _fake_quantise(node: Node, readers: Readers) -> Node | None:
    return node.inputs[1] if isinstance(node, FakeQuantise) else None


PASS = Pass("decompose", [_softmax, _widen_operands, _fake_quantise])
