"""Seeing through SpaceToBatch, a convolution and BatchToSpace, which is how TensorFlow dilates one.

A convolution of an image's phases gives the phases of the dilated convolution. So each op on the way notes
how to compute its result on the whole image, and BatchToSpace does that. The rest is then dead code.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from . import dims, operands
from .builder import Builder
from .dims import Dim
from .values import Phases, Tensor

Widths = Sequence[Sequence[Dim]]


def split(b: Builder, image: Tensor, result: Tensor, block: Sequence[Dim], padding: Tensor) -> Tensor:
    """`result`, noted as what SpaceToBatch makes of `image`."""
    if not dims.is_static(block):
        return result
    # As they were computed, not as sizes, so that the paddings and the crops for an unknown dim cancel.
    paddings = operands.pairs(b, padding, len(block), "paddings")
    axes = _axes_changed(block, paddings)

    def whole(widths: Widths) -> Tensor:
        by_axis = dict(zip(axes, widths, strict=True))
        return b.pad(image, [by_axis.get(axis, (0, 0)) for axis in range(image.rank)])

    steps = {axis: block[axis - 1] for axis in axes}
    return replace(result, phases=Phases(steps, [paddings[axis - 1] for axis in axes], whole))


def follow(x: Tensor, result: Tensor, op: Callable[[Tensor], Tensor], places: Sequence[int | None]) -> Tensor:
    """`result`, noted as the phases of `op` of the whole. `places` says where `op` puts each axis of `x`."""
    if (phases := x.phases) is None or places[0] != 0 or any(places[axis] is None for axis in phases.steps):
        return result
    steps = {places[axis] or 0: step for axis, step in phases.steps.items()}
    return replace(result, phases=Phases(steps, phases.paddings, lambda widths: op(phases.whole(widths))))


def join(b: Builder, x: Tensor, block: Sequence[Dim], cropping: Tensor) -> Tensor | None:
    """BatchToSpace, if it undoes a SpaceToBatch. To crop the result is to pad the image less."""
    if x.phases is None:
        return None
    axes, crops = list(x.phases.steps), operands.pairs(b, cropping, len(block), "crops")
    same_blocks = all(axis <= len(block) and block[axis - 1] == x.phases.steps[axis] for axis in axes)
    if not same_blocks or not set(axes).issuperset(_axes_changed(block, crops)):
        return None
    widths = [
        [padding - crop for padding, crop in zip(pair, crops[axis - 1], strict=True)]
        for axis, pair in zip(axes, x.phases.paddings, strict=True)
    ]
    return x.phases.whole(widths) if all(dims.proves(w >= 0) for pair in widths for w in pair) else None


def _axes_changed(block: Sequence[Dim], widths: Widths) -> list[int]:
    pairs = enumerate(zip(block, widths, strict=True), 1)
    return [axis for axis, (step, pair) in pairs if step != 1 or any(width != 0 for width in pair)]
