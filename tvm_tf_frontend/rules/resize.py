"""Resizing images, and the gradients of that."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ..emit import Builder, Dim, Tensor, dims, exact, kernel, maths
from ..emit.movement import replaced
from ..errors import GraphError
from .lib import sampling
from .lib.sampling import Sampling
from .registry import rule

# TensorFlow looks its bicubic weights up in a table with this many steps.
_CUBIC_STEPS = 1024


@dataclass(frozen=True)
class Grid:
    """Where along one axis each of `count` outputs falls among `size` inputs. For use inside kernels."""

    size: Dim
    count: Dim
    align_corners: bool
    half_pixel_centers: bool

    @property
    def scale(self) -> Any:
        corner = dims.select(dims.minimum(self.size, self.count) > 1, 1, 0) if self.align_corners else 0
        return kernel.kept(exact.quotient(self.size - corner, self.count - corner))

    def scaled(self, output: Any) -> Any:
        # The inner `kept` is for TVM, which fails to bound a loop counter times an unknown float.
        at = kernel.kept(output.astype("float32") + 0.5 * self.half_pixel_centers)
        return kernel.kept(exact.product(at, self.scale))

    def source(self, output: Any) -> Any:
        return self.scaled(output) - 0.5 * self.half_pixel_centers

    def floor(self, output: Any) -> Any:
        return maths.floor(self.source(output)).astype("int64")

    def nearest(self, output: Any) -> Any:
        at = self.scaled(output)
        return self.bounded(exact.round_half_away(at) if self.align_corners else maths.floor(at))

    def bounded(self, whole: Any) -> Any:
        return maths.clamp(whole.astype("int64"), 0, self.size - 1)


@rule("ResizeBilinear")
def bilinear(b: Builder, x: Tensor, size: Tensor, *, align_corners: bool, half_pixel_centers: bool) -> Tensor:
    shape = _resized_shape(b, x, size)
    rows, columns = _grids(b, x.shape, shape, align_corners, half_pixel_centers)
    unchanged = dims.all_of(dims.equal(grid.size, grid.count) for grid in (rows, columns))

    if dims.proves(unchanged):
        return b.cast(x, "float32")
    (*ys, down), (*xs, across) = _neighbours(b, rows), _neighbours(b, columns)

    def along_row(n: Any, row: Any, j: Any, channel: Any) -> Any:
        left, right = (x[n, row, column[j], channel].astype("float32") for column in xs)
        return maths.where(unchanged, left, _between(left, right, across[j]))

    # Where several outputs lie between the same rows, those are interpolated once.
    is_taller = dims.proves(rows.count >= rows.size)
    stored = b.compute(replaced(shape, 1, rows.size), "float32", along_row) if is_taller else None

    def element(n: Any, i: Any, *rest: Any) -> Any:
        top, bottom = (along_row(n, y[i], *rest) if stored is None else stored[n, y[i], *rest] for y in ys)
        return maths.where(unchanged, top, _between(top, bottom, down[i]))

    return b.compute(shape, "float32", element)


def _neighbours(b: Builder, grid: Grid) -> list[Tensor]:
    """For each output, the inputs on either side, and how far it is from the first."""
    with b.kernel("resize_neighbours", [grid.count]) as k:
        low, high, fraction = tables = [
            k.output([grid.count], dtype) for dtype in ("int64", "int64", "float32")
        ]
        at = grid.source(*k.index)
        low[k.index], high[k.index] = grid.bounded(maths.floor(at)), grid.bounded(maths.ceil(at))
        fraction[k.index] = at - maths.floor(at)
    return [table.tensor for table in tables]


def interpolate(corners: Sequence[Any], down: Any, across: Any) -> Any:
    """Between the top left, top right, bottom left and bottom right values."""
    return _between(_between(corners[0], corners[1], across), _between(corners[2], corners[3], across), down)


def _between(first: Any, second: Any, fraction: Any) -> Any:
    return first + (second - first) * fraction


@rule("ResizeNearestNeighbor")
def nearest(b: Builder, x: Tensor, size: Tensor, *, align_corners: bool, half_pixel_centers: bool) -> Tensor:
    shape = _resized_shape(b, x, size)
    rows, columns = _grids(b, x.shape, shape, align_corners, half_pixel_centers)
    row, column = _nearest_source(b, rows), _nearest_source(b, columns)
    return b.compute(shape, x.dtype, lambda n, i, j, channel: x[n, row(i), column(j), channel])


def _nearest_source(b: Builder, grid: Grid) -> Callable[[Any], Any]:
    factor = grid.count // grid.size
    if factor in (1, 2, 4, 8) and grid.count == grid.size * factor and not grid.align_corners:
        return lambda output: output // factor  # the same, in a form that a backend can see through
    return b.compute([grid.count], "int64", grid.nearest, name="resize_nearest").__getitem__


@rule("ResizeBicubic")
def bicubic(b: Builder, x: Tensor, size: Tensor, *, align_corners: bool, half_pixel_centers: bool) -> Tensor:
    grids = _grids(b, x.shape, _resized_shape(b, x, size), align_corners, half_pixel_centers)
    return _forward(b, x, [_cubic_sampling(b, grid) for grid in grids])


@rule("ResizeArea")
def area(b: Builder, x: Tensor, size: Tensor, *, align_corners: bool) -> Tensor:
    grids = _grids(b, x.shape, _resized_shape(b, x, size), align_corners, False)
    return _forward(b, x, [_area_sampling(b, grid) for grid in grids])


@rule("ResizeBilinearGrad", "ResizeBicubicGrad")
def interpolation_grad(
    b: Builder, gradient: Tensor, x: Tensor, *, align_corners: bool, half_pixel_centers: bool
) -> Tensor:
    b.require_rank(x, 4, what="original_image")
    gradient = b.with_shape(
        gradient, [x.shape[0], None, None, x.shape[3]], "the batch and channels must match"
    )
    make = _linear_sampling if b.node_op == "ResizeBilinearGrad" else _cubic_sampling
    grids = _grids(b, x.shape, gradient.shape, align_corners, half_pixel_centers)
    return b.cast(_backward(b, gradient, [make(b, grid) for grid in grids]), x.dtype)


@rule("ResizeNearestNeighborGrad")
def nearest_grad(
    b: Builder, gradient: Tensor, size: Tensor, *, align_corners: bool, half_pixel_centers: bool
) -> Tensor:
    def pick(grid: Grid) -> Sampling:
        return sampling.tabulate(
            b, grid.size, grid.count, 1, lambda o: (grid.nearest(o), grid.nearest(o) + 1), lambda o, i: 1.0
        )

    grids = _grids(b, _resized_shape(b, gradient, size), gradient.shape, align_corners, half_pixel_centers)
    return _backward(b, gradient, [pick(grid) for grid in grids])


@rule("ScaleAndTranslate")
def scale_and_translate(
    b: Builder,
    x: Tensor,
    size: Tensor,
    scale: Tensor,
    translation: Tensor,
    *,
    kernel_type: str,
    antialias: bool,
) -> Tensor:
    shape = _resized_shape(b, x, size)
    return _forward(b, x, _filter_samplings(b, x.shape, shape, scale, translation, kernel_type, antialias))


@rule("ScaleAndTranslateGrad")
def scale_and_translate_grad(
    b: Builder,
    gradient: Tensor,
    x: Tensor,
    scale: Tensor,
    translation: Tensor,
    *,
    kernel_type: str,
    antialias: bool,
) -> Tensor:
    b.require_rank(x, 4, what="original_image")
    b.require_rank(gradient, 4, what="grads")
    samplings = _filter_samplings(b, x.shape, gradient.shape, scale, translation, kernel_type, antialias)
    return _backward(b, gradient, samplings)


def _resized_shape(b: Builder, x: Tensor, size: Tensor) -> list[Dim]:
    b.require_rank(x, 4, what="the images")
    height, width = b.ints(b.with_shape(size, [2], "the size must have two elements"))
    b.require(dims.all_of([height > 0, width > 0]), "the size must be positive")
    return [x.shape[0], b.size(height), b.size(width), x.shape[3]]


def _axes(b: Builder, before: Sequence[Dim], after: Sequence[Dim]) -> list[tuple[Dim, Dim]]:
    b.require(dims.all_of(size > 0 for size in before[1:]), "the images must have pixels and channels")
    return [(before[axis], after[axis]) for axis in (1, 2)]


def _grids(
    b: Builder, before: Sequence[Dim], after: Sequence[Dim], align_corners: bool, half_pixel_centers: bool
) -> list[Grid]:
    b.require(not (align_corners and half_pixel_centers), "half_pixel_centers rules out align_corners")
    return [Grid(size, count, align_corners, half_pixel_centers) for size, count in _axes(b, before, after)]


def _forward(b: Builder, x: Tensor, samplings: Sequence[Sampling]) -> Tensor:
    return sampling.resample(b, sampling.resample(b, x, 1, samplings[0]), 2, samplings[1])


def _backward(b: Builder, gradient: Tensor, samplings: Sequence[Sampling]) -> Tensor:
    narrowed = sampling.resample_backward(b, b.widen(gradient), 2, samplings[1])
    return b.cast(sampling.resample_backward(b, narrowed, 1, samplings[0]), gradient.dtype)


def _linear_sampling(b: Builder, grid: Grid) -> Sampling:
    return sampling.tabulate(
        b,
        *(grid.size, grid.count, 2),
        run=lambda output: (grid.floor(output), grid.floor(output) + 2),
        weight=lambda output, i: _triangle(maths.absolute(grid.source(output) - i)),
    )


def _cubic_sampling(b: Builder, grid: Grid) -> Sampling:
    def weight(output: Any, i: Any) -> Any:
        at = grid.source(output)
        whole = maths.floor(at)
        fraction = maths.round_half_even((at - whole) * _CUBIC_STEPS) / _CUBIC_STEPS
        distance = kernel.kept(maths.absolute(whole - i + fraction))
        if grid.half_pixel_centers:
            return maths.where((i >= 0) & (i < grid.size), _keys(-0.5, distance), 0)
        return _keys(-0.75, distance)

    return sampling.tabulate(
        b,
        *(grid.size, grid.count, 4),
        run=lambda output: (grid.floor(output) - 1, grid.floor(output) + 3),
        weight=weight,
        normalize=grid.half_pixel_centers,
    )


def _area_sampling(b: Builder, grid: Grid) -> Sampling:
    def overlap(output: Any, i: Any) -> Any:
        covered = maths.minimum(grid.source(output + 1), i + 1) - maths.maximum(grid.source(output), i)
        return covered / grid.scale

    return sampling.tabulate(
        b,
        *(grid.size, grid.count, grid.size // dims.maximum(grid.count - 1, 1) + 3),
        run=lambda output: (grid.floor(output), maths.ceil(grid.source(output + 1)).astype("int64")),
        weight=overlap,
    )


def _filter_samplings(
    b: Builder,
    before: Sequence[Dim],
    after: Sequence[Dim],
    scale: Tensor,
    translation: Tensor,
    kernel_type: str,
    antialias: bool,
) -> list[Sampling]:
    if kernel_type.lower() not in _FILTERS:
        raise GraphError(f"kernel_type must be one of {', '.join(_FILTERS)}, not {kernel_type!r}")
    radius, shape = _FILTERS[kernel_type.lower()]
    scale, translation = (b.with_shape(x, [2], "expected two elements") for x in (scale, translation))
    b.require_all(b.map(lambda value: value > 0, scale, dtype="bool"), "the scale must be positive")

    def along(axis: int, size: Dim, count: Dim) -> Sampling:
        def stretch() -> Any:
            return kernel.kept(maths.maximum(1 / scale[axis], 1.0) if antialias else 1.0)

        def centre(output: Any) -> Any:
            inverse = 1 / scale[axis]
            return exact.product(output.astype("float32") + 0.5, inverse) - exact.product(
                inverse, translation[axis]
            )

        def run(output: Any) -> tuple[Any, Any]:
            at, reach = kernel.kept(centre(output)), kernel.kept(exact.product(stretch(), radius))
            first, last = maths.ceil(at - reach - 0.5), maths.floor(at + reach - 0.5)
            return exact.to_index(first, 0, size - 1), exact.to_index(last, 0, size - 1) + 1

        def weight(output: Any, i: Any) -> Any:
            at = kernel.kept(centre(output))
            distance = maths.absolute(exact.product(i.astype("float32") + 0.5 - at, 1 / stretch()))
            return maths.where((at < 0) | (at > size), 0, shape(kernel.kept(distance)))

        def diameter(_: Any) -> Any:
            return exact.to_index(2 * maths.ceil(radius * stretch()) + 1, 0, size)

        if scale.constant is not None and scale.constant[axis] > 1e-30 and isinstance(size, int):
            # The same, as a number, so that the sums can be unrolled.
            reach = np.float32(radius) * (max(1 / scale.constant[axis], 1) if antialias else 1)
            longest: Dim = int(min(2 * np.ceil(reach) + 1, size))
        else:
            (longest,) = b.sizes(b.compute([1], "int64", diameter, name="filter_width"))
        return sampling.tabulate(b, size, count, longest, run, weight, normalize=True)

    return [along(axis, *sizes) for axis, sizes in enumerate(_axes(b, before, after))]


# Filters, as functions of a distance.


def _triangle(x: Any) -> Any:
    return maths.maximum(1 - x, 0)


def _cubic(near: Sequence[float], far: Sequence[float], x: Any) -> Any:
    return maths.where(x < 1, maths.polynomial(x, near), maths.where(x < 2, maths.polynomial(x, far), 0))


def _keys(a: float, x: Any) -> Any:
    return _cubic([a + 2, -a - 3, 0, 1], [a, -5 * a, 8 * a, -4 * a], x)


def _lanczos(radius: int, x: Any) -> Any:
    angle = math.pi * x
    lobes = radius * maths.sin(angle) * maths.sin(angle / radius) / (angle * angle)
    return maths.where(x > radius, 0, maths.where(x <= 1e-3, 1, lobes))


_FILTERS: dict[str, tuple[float, Callable[[Any], Any]]] = {
    **{f"lanczos{radius}": (radius, partial(_lanczos, radius)) for radius in (1, 3, 5)},
    "gaussian": (1.5, lambda x: maths.where(x < 1.5, maths.exp(-2 * x * x), 0)),
    "box": (1, lambda x: maths.where(x < 0.5, 1.0, maths.where(x == 0.5, 0.5, 0.0))),
    "triangle": (1, _triangle),
    "keyscubic": (2, partial(_keys, -0.5)),
    "mitchellcubic": (2, partial(_cubic, [7 / 6, -2, 0, 8 / 9], [-7 / 18, 2, -10 / 3, 16 / 9])),
}
