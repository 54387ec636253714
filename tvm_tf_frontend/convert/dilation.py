"""SpaceToBatch, convolutions and BatchToSpace as dilated convolutions. That is how TensorFlow dilates one.

A convolution of an image's phases gives the phases of the dilated convolution. So at a BatchToSpace that
undoes a SpaceToBatch, the nodes between them are converted again, on the whole image. The rest is dead code.

The pattern is matched during the walk, since only there can paddings that are computed from unknown dims be
seen to cancel the crops.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

from ..emit import Builder, Dim, Tensor, dims, operands
from ..graph.ir import Node

Widths = list[Sequence[Dim]]
Convert = Callable[[Node, Sequence[Any]], list[Any]]


@dataclass(frozen=True)
class _Phases:
    """Says that a tensor is SpaceToBatch of what `nodes` make of the padded image."""

    image: Tensor
    # By the image's axis.
    paddings: dict[int, Sequence[Dim]]
    # By the tensor's axis, in the same order.
    steps: dict[int, int]
    # Each with its operands after the first.
    nodes: tuple[tuple[Node, Sequence[Any]], ...] = ()


class Dilations:
    def __init__(self, b: Builder, convert: Convert) -> None:
        self.b, self._convert = b, convert
        self._phases: WeakKeyDictionary[Tensor, _Phases] = WeakKeyDictionary()

    def visit(self, node: Node, given: Sequence[Any], results: list[Any]) -> list[Any]:
        """The results of a node that has been converted, or better ones."""
        if node.op in ("SpaceToBatch", "SpaceToBatchND"):
            phases = self._split(node, given)
        elif not given or not isinstance(given[0], Tensor) or given[0] not in self._phases:
            return results
        elif node.op in ("BatchToSpace", "BatchToSpaceND"):
            return [self._join(self._phases[given[0]], node, given) or results[0]]
        else:
            phases = _follow(self._phases[given[0]], node, given)
        if phases and results[0] is not given[0]:
            self._phases[results[0]] = phases
        return results

    def _split(self, node: Node, given: Sequence[Tensor]) -> _Phases | None:
        if (blocks := self._blocks(node, given)) is None:
            return None
        paddings, steps = ({axis: pair[k] for axis, pair in blocks.items()} for k in (0, 1))
        return _Phases(given[0], paddings, steps)

    def _join(self, phases: _Phases, node: Node, given: Sequence[Tensor]) -> Tensor | None:
        """To crop the result is to pad the image less."""
        if (blocks := self._blocks(node, given)) is None or not blocks.keys() <= phases.steps.keys():
            return None
        widths: Widths = [(0, 0)] * phases.image.rank
        for (source, paddings), (axis, step) in zip(
            phases.paddings.items(), phases.steps.items(), strict=True
        ):
            crops, own_step = blocks.get(axis, ((0, 0), 1))
            widths[source] = [padding - crop for padding, crop in zip(paddings, crops, strict=True)]
            if own_step != step or not all(dims.proves(width >= 0) for width in widths[source]):
                return None
        whole = self.b.pad(phases.image, widths)
        for each, others in phases.nodes:
            with self.b.converting(each.name, each.op):
                (whole,) = self._convert(each, [whole, *others])
        return whole

    def _blocks(self, node: Node, given: Sequence[Tensor]) -> dict[int, Any] | None:
        """The paddings or crops and the step of each axis that the node changes, if they are known."""
        block = given[1].constant if node.op.endswith("ND") else [node.attrs["block_size"]] * 2
        if block is None or given[-1].known is None:
            return None
        # As they were computed, not as sizes, so that those for an unknown dim cancel.
        pairs = enumerate(
            zip(operands.pairs(self.b, given[-1], len(block), "paddings"), block, strict=True), 1
        )
        return {axis: (pair, int(step)) for axis, (pair, step) in pairs if step != 1 or tuple(pair) != (0, 0)}


def _follow(phases: _Phases, node: Node, given: Sequence[Tensor]) -> _Phases | None:
    places, rank = _places(node, given), given[0].rank
    if places.get(0) != 0 or not phases.steps.keys() <= places.keys():
        return None
    if "dilations" in node.attrs:
        dilations = tuple(phases.steps.get(axis, 1) for axis in range(rank))
        node = replace(node, attrs={**node.attrs, "dilations": dilations})
    steps = {places[axis]: step for axis, step in phases.steps.items()}
    return replace(phases, steps=steps, nodes=(*phases.nodes, (node, given[1:])))


def _places(node: Node, given: Sequence[Tensor]) -> dict[int, int]:
    """Where a node puts each axis along which it treats all phases alike."""
    attrs, rank = node.attrs, given[0].rank
    match node.op:
        case "ExpandDims" if given[1].constant is not None:
            return {axis: axis + (axis >= given[1].constant.item() % (rank + 1)) for axis in range(rank)}
        case "Squeeze" if attrs["squeeze_dims"]:
            kept = sorted({*range(rank)} - {axis % rank for axis in attrs["squeeze_dims"]})
            return {axis: place for place, axis in enumerate(kept)}
        case "Conv2D" | "Conv3D" | "DepthwiseConv2dNative":
            is_plain = attrs["padding"] == "VALID" and {*attrs["strides"], *attrs["dilations"]} == {1}
            return {
                axis: axis for axis, letter in enumerate(attrs["data_format"]) if is_plain and letter != "C"
            }
    return {}
