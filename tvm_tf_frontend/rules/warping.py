"""Sampling images where the data says: crops of boxes, their gradients, and projective transforms."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from ..emit import Builder, Dim, Tensor, dims, exact, kernel, maths, operands
from ..emit.kernel import Local, loop, loops, when
from ..errors import GraphError
from .registry import rule
from .resize import interpolate

_FINITE_BOXES = "a box that is not finite raises"


@rule("CropAndResize")
def crop_and_resize(
    b: Builder,
    images: Tensor,
    boxes: Tensor,
    box_images: Tensor,
    size: Tensor,
    *,
    method: str,
    extrapolation_value: float,
) -> Tensor:
    b.require_rank(images, 4, what="the images")
    batch, height, width, channels = images.shape
    b.require(dims.all_of([height > 0, width > 0]), "the images must have pixels")
    rows, columns = _output_size(b, size)
    if 0 in boxes.shape and 0 in box_images.shape:
        return b.full([0, rows, columns, channels], 0, "float32")
    boxes, box_images = _checked_boxes(b, boxes, box_images, batch)
    *ys, down = _crop_sources(b, boxes, 0, height, rows, method)
    *xs, across = _crop_sources(b, boxes, 1, width, columns, method)

    def element(box: Any, i: Any, j: Any, channel: Any) -> Any:
        n = box_images[box]
        corners = [images[n, y[box, i], x[box, j], channel].astype("float32") for y in ys for x in xs]
        value = corners[0] if method == "nearest" else interpolate(corners, down[box, i], across[box, j])
        return maths.where((down[box, i] < 0) | (across[box, j] < 0), extrapolation_value, value)

    return b.compute([boxes.shape[0], rows, columns, channels], "float32", element)


@rule("CropAndResizeGradImage", limits=_FINITE_BOXES)
def crop_and_resize_grad_image(
    b: Builder, grads: Tensor, boxes: Tensor, box_images: Tensor, size: Tensor, *, method: str, T: str
) -> Tensor:
    shape = operands.sizes(b, operands.vector(b, size, 4, "image_size"))
    batch, height, width, channels = shape
    boxes, box_images = _checked_boxes(b, boxes, box_images, batch)
    grads = _checked_crops(b, grads, boxes, shape)
    count, rows, columns, _ = grads.shape
    *ys, down = _crop_sources(b, boxes, 0, height, rows, method)
    *xs, across = _crop_sources(b, boxes, 1, width, columns, method)

    def shares(pixels: list[Tensor], fraction: Tensor, *at: Any) -> list[tuple[Any, Any]]:
        weights = [1] if method == "nearest" else [1 - fraction[at], fraction[at]]
        return [(pixel[at], weight) for pixel, weight in zip(pixels, weights, strict=True)]

    # Boxes overlap, so one thread takes all those of an image.
    with b.kernel("crop_grad_image", [batch]) as k:
        out, (n,) = k.output(shape, T), k.index
        with loops(shape[1:]) as at:
            out[n, *at] = 0
        with loop(count) as box, when(box_images[box] == n), loops([rows, columns]) as (i, j):
            corners = itertools.product(shares(ys, down, box, i), shares(xs, across, box, j))
            with when((down[box, i] >= 0) & (across[box, j] >= 0)):
                for (y, y_share), (x, x_share) in corners:
                    with loop(channels) as c:
                        out[n, y, x, c] += maths.round_to(grads[box, i, j, c] * y_share * x_share, T)
    return out.tensor


@rule("CropAndResizeGradBoxes", limits=_FINITE_BOXES)
def crop_and_resize_grad_boxes(
    b: Builder, grads: Tensor, images: Tensor, boxes: Tensor, box_images: Tensor
) -> Tensor:
    b.require_rank(images, 4, what="the images")
    batch, height, width, channels = images.shape
    boxes, box_images = _checked_boxes(b, boxes, box_images, batch)
    grads = _checked_crops(b, grads, boxes, images.shape)
    count, rows, columns, _ = grads.shape
    *ys, down = _crop_sources(b, boxes, 0, height, rows, "bilinear", divides_first=True)
    *xs, across = _crop_sources(b, boxes, 1, width, columns, "bilinear", divides_first=True)
    with b.kernel("crop_grad_boxes", [count]) as k:
        out, (box,) = k.output([count, 4], "float32"), k.index
        totals, n = [Local(0, "float32") for _ in range(4)], box_images[box]
        with (
            loops([rows, columns]) as (i, j),
            when((down[box, i] >= 0) & (across[box, j] >= 0)),
            loop(channels) as c,
        ):
            top_left, top_right, bottom_left, bottom_right = (
                images[n, y[box, i], x[box, j], c].astype("float32") for y in ys for x in xs
            )
            slopes = (
                _mix(bottom_left - top_left, bottom_right - top_right, across[box, j]),
                _mix(top_right - top_left, bottom_right - bottom_left, down[box, i]),
            )
            for axis, (at, size, length) in enumerate([(i, height, rows), (j, width, columns)]):
                # How far the sample moves with the box's far edge. The near edge accounts for the rest.
                lever = maths.where(
                    length > 1, _spacing(size, length) * at, maths.scalar(size - 1, "float32") * 0.5
                )
                slope = slopes[axis] * grads[box, i, j, c]
                totals[axis].value += slope * (size - 1 - lever)
                totals[axis + 2].value += slope * lever
        for edge, total in enumerate(totals):
            out[box, edge] = total.value
    return out.tensor


def _mix(first: Any, second: Any, fraction: Any) -> Any:
    return (1 - fraction) * first + fraction * second


def _checked_boxes(b: Builder, boxes: Tensor, box_images: Tensor, batch: Dim) -> tuple[Tensor, Tensor]:
    boxes = b.with_shape(boxes, [None, 4], "boxes must have four columns")
    box_images = b.with_shape(box_images, boxes.shape[:1], "box_ind must have an element for each box")
    b.require_in_range(box_images, batch, "an element of box_ind")
    b.require_all(b.map(maths.is_finite, boxes, dtype="bool"), "the boxes must be finite")
    return boxes, box_images


def _checked_crops(b: Builder, grads: Tensor, boxes: Tensor, image_shape: Sequence[Dim]) -> Tensor:
    _, height, width, channels = image_shape
    message = "the gradient must have a crop for each box, with the images' channels"
    grads = b.with_shape(grads, [boxes.shape[0], None, None, channels], message)
    sizes = [height, width, *grads.shape[1:3]]
    b.require(dims.all_of(size > 0 for size in sizes), "the images and the crops must have pixels")
    return grads


def _spacing(size: Dim, count: Dim) -> Any:
    """The distance in pixels between the samples of a box that covers the image."""
    return exact.quotient(maths.scalar(size - 1, "float32"), dims.maximum(count - 1, 1))


def _crop_sources(
    b: Builder, boxes: Tensor, axis: int, size: Dim, count: Dim, method: str, *, divides_first: bool = False
) -> list[Tensor]:
    """Along one axis of each crop: the pixels to read, and the distance from the first, or -1 outside.

    TensorFlow's kernels round the step in two ways, which decides whether a sample on the border is inside.
    """
    roundings = [exact.round_half_away] if method == "nearest" else [maths.floor, maths.ceil]
    shape = [boxes.shape[0], count]
    with b.kernel("crop_sources", shape) as k:
        pixels, fraction = [k.output(shape, "int64") for _ in roundings], k.output(shape, "float32")
        box, i = k.index
        start, end = boxes[box, axis], boxes[box, axis + 2]
        if divides_first:
            step = (end - start) * _spacing(size, count)
        else:
            step = exact.quotient((end - start) * (size - 1), dims.maximum(count - 1, 1))
        spaced = exact.product(start, size - 1) + exact.product(step, i)
        at = kernel.kept(maths.where(count > 1, spaced, 0.5 * (start + end) * (size - 1)))
        for pixel, rounded in zip(pixels, roundings, strict=True):
            pixel[box, i] = exact.to_index(rounded(at), 0, size - 1)
        fraction[box, i] = maths.where((at < 0) | (at > size - 1), -1, at - maths.floor(at))
    return [output.tensor for output in (*pixels, fraction)]


def _output_size(b: Builder, size: Tensor) -> list[Dim]:
    sizes = b.ints(b.with_shape(size, [2], "the output's size must have two elements"))
    b.require(dims.all_of(n > 0 for n in sizes), "the output's size must be positive")
    return [b.size(n) for n in sizes]


@rule("ImageProjectiveTransformV2", "ImageProjectiveTransformV3")
def projective_transform(
    b: Builder,
    images: Tensor,
    transforms: Tensor,
    size: Tensor,
    fill_value: Tensor | None = None,
    *,
    interpolation: str,
    fill_mode: str,
) -> Tensor:
    if interpolation not in ("NEAREST", "BILINEAR") or fill_mode not in _FILL_MODES:
        raise GraphError(f"unknown interpolation {interpolation!r} or fill_mode {fill_mode!r}")
    b.require_rank(images, 4, what="the images")
    batch, height, width, channels = images.shape
    transforms = b.with_shape(transforms, [None, 8], "a transform must have eight elements")
    shared = dims.equal(transforms.shape[0], 1)
    b.require(
        dims.any_of([shared, dims.equal(transforms.shape[0], batch)]),
        "there must be one transform, or one for each image",
    )
    fill = b.with_shape(fill_value or b.constant(0, "float32"), [], "fill_value must be a scalar")

    def element(n: Any, i: Any, j: Any, channel: Any) -> Any:
        t = [transforms[maths.where(shared, 0, n), k] for k in range(8)]
        outside = maths.round_to(fill[()].astype(images.dtype), images.dtype)

        def form(across: Any, down: Any, offset: Any) -> Any:
            return exact.product(across, j) + exact.product(down, i) + offset

        def pixel(row: Any, column: Any) -> Any:
            at = exact.to_index(row, -1, height), exact.to_index(column, -1, width)
            return kernel.kept(images.get([n, *map(kernel.kept, at), channel], outside))

        projection = kernel.kept(form(t[6], t[7], 1))
        x, y = (
            kernel.kept(
                _FILL_MODES[fill_mode](kernel.kept(form(*row) / projection), maths.scalar(size, "float32"))
            )
            for row, size in ((t[0:3], width), (t[3:6], height))
        )
        if interpolation == "NEAREST":
            value = pixel(exact.round_half_away(y), exact.round_half_away(x))
        else:
            value = _blend(y, lambda row: _blend(x, lambda column: pixel(row, column).astype("float32")))
        has_pixels = maths.scalar(height * width) > 0
        return maths.where((projection == 0) | ~has_pixels, outside, value.astype(images.dtype))

    return b.compute([batch, *_output_size(b, size), channels], images.dtype, element)


def _blend(at: Any, value: Callable[[Any], Any]) -> Any:
    low = maths.floor(at)
    return exact.product(low + 1 - at, value(low)) + exact.product(at - low, value(low + 1))


def _nearest(at: Any, size: Any) -> Any:
    return maths.clamp(at, 0, size - 1)


def _reflect(at: Any, size: Any) -> Any:
    period = 2 * size
    rest = kernel.kept(at - period * maths.trunc(exact.quotient(at, period)))
    before = maths.where(rest < -size, rest + period, -rest - 1)
    after = maths.where(rest >= size, period - rest - 1, rest)
    return _nearest(maths.where(at < 0, before, after), size)


def _wrap(at: Any, size: Any) -> Any:
    turns = kernel.kept(maths.trunc(exact.quotient(at, maths.maximum(size - 1, 1))))
    moved = maths.where(at < 0, at + size * (1 - turns), maths.where(at > size - 1, at - size * turns, at))
    return _nearest(moved, size)


_FILL_MODES: dict[str, Callable[[Any, Any], Any]] = {
    "CONSTANT": lambda at, size: at,
    "NEAREST": _nearest,
    "REFLECT": _reflect,
    "WRAP": _wrap,
}
