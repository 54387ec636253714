"""Convolutions and their gradients."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..emit import Builder, Dim, Tensor, dims
from ..errors import GraphError, UnsupportedError
from ..symbolic import dtypes
from .lib import convolution, windows
from .lib.windows import Layout, Padding, Window
from .registry import rule

Ints = Sequence[int]

_SAME_CHANNELS = "the input and the filter must have the same channels"
_UNDILATED = "no dilations, which TensorFlow's kernel ignores"
_NO_PIXELS = "when strided, an image whose height or width turns out to be 0 at run time"


@dataclass(frozen=True)
class Geometry:
    """The attributes that all of these ops share."""

    rank: int
    layout: Layout
    strides: Ints
    padding: str
    explicit_paddings: Ints = ()
    dilations: Ints = ()

    def image(self, b: Builder, x: Tensor, what: str = "the input") -> Tensor:
        b.require_rank(x, self.rank, what=what)
        return self.layout.enter(b, x)

    def window(self, b: Builder, image_shape: Sequence[Dim], filter_shape: Sequence[Dim]) -> Window:
        if len(filter_shape) != self.rank:
            raise GraphError(f"the filter must have rank {self.rank}, but has shape {list(filter_shape)}")
        return windows.slide(
            b,
            image_shape[1:-1],
            filter_shape[:-2],
            self.layout.spatial(b, self.strides, self.rank, "strides"),
            self.layout.padding(self.padding, self.explicit_paddings, self.rank),
            self.layout.spatial(b, self.dilations or [1] * self.rank, self.rank, "dilations"),
        )

    def forward(self, b: Builder, x: Tensor, filters: Tensor) -> tuple[Tensor, Window]:
        """The image with channels last, and the window that slides over it."""
        x = self.image(b, x)
        return windows.centred_volume(b, x, self.window(b, x.shape, filters.shape), self.padding)

    def gradient(self, b: Builder, gradient: Tensor, batch: Dim, window: Window, outputs: Dim) -> Tensor:
        return b.with_shape(
            self.image(b, gradient, "out_backprop"),
            [batch, *windows.counts(window), outputs],
            "out_backprop must have the shape of the convolution's result",
        )


def _with_geometry(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Make a rule of `function(b, geometry, *operands)`."""

    def convert(
        b: Builder,
        *operands: Tensor,
        strides: Ints,
        padding: str,
        data_format: str,
        dilations: Ints,
        explicit_paddings: Ints = (),
    ) -> Tensor:
        geometry = Geometry(
            len(data_format), Layout(data_format), strides, padding, explicit_paddings, dilations
        )
        return function(b, geometry, *operands)

    return convert


@rule("Conv2D", "Conv3D")
@_with_geometry
def conv(b: Builder, geometry: Geometry, x: Tensor, filters: Tensor) -> Tensor:
    x, window = geometry.forward(b, x, filters)
    convolve = partial(convolution.convolve, b, x, filters, window)
    return geometry.layout.leave(b, convolution.with_groups(b, x.shape[-1], filters.shape, convolve))


@rule("Conv")
def conv_nd(
    b: Builder,
    x: Tensor,
    filters: Tensor,
    *,
    strides: Ints,
    padding: str,
    explicit_paddings: Ints,
    data_format: str,
    dilations: Ints,
    batch_dims: int,
    groups: int,
) -> Tensor:
    b.require_rank(filters, 3, 4, 5, what="the filter")
    b.require_rank(x, batch_dims + filters.rank - 1, what="the input")
    batch, layout = x.shape[:batch_dims], Layout("NCHW" if data_format == "CHANNELS_FIRST" else "NHWC")
    geometry = Geometry(filters.rank, layout, strides, padding, explicit_paddings, dilations)
    x, window = geometry.forward(b, b.reshape(x, [dims.product(batch), *x.shape[batch_dims:]]), filters)
    y = layout.leave(b, _convolve_groups(b, x, filters, window, groups))
    return b.reshape(y, [*batch, *y.shape[1:]])


def _convolve_groups(b: Builder, x: Tensor, filters: Tensor, window: Window, groups: int) -> Tensor:
    b.require(dims.all_of([groups > 0, filters.size > 0]), "the filter and the groups must not be empty")
    b.unify(x.shape[-1], filters.shape[-2] * groups, "each group must have the filter's channels")
    b.require(
        dims.equal(filters.shape[-1] % groups, 0), "the filter's outputs must be a multiple of the groups"
    )
    return convolution.convolve(b, x, filters, window, groups)


@rule("DepthwiseConv2dNative")
@_with_geometry
def depthwise(b: Builder, geometry: Geometry, x: Tensor, filters: Tensor) -> Tensor:
    x, window = geometry.forward(b, x, filters)
    filters, groups = _as_groups(b, filters, x.shape[-1])
    return geometry.layout.leave(b, convolution.convolve(b, x, filters, window, groups))


def _as_groups(b: Builder, filters: Tensor, channels: Dim) -> tuple[Tensor, Dim]:
    """A depthwise filter as that of a convolution with a group for each channel."""
    *taps, depth, multiplier = filters.shape
    channels = b.unify(channels, depth, _SAME_CHANNELS)
    return b.reshape(filters, [*taps, 1, depth * multiplier]), channels


@rule("Conv2DBackpropInput", "Conv3DBackpropInputV2", limits=_NO_PIXELS)
@_with_geometry
def input_gradient(
    b: Builder, geometry: Geometry, sizes: Tensor, filters: Tensor, gradient: Tensor
) -> Tensor:
    shape = _input_shape(b, geometry, sizes, filters, gradient)
    window = geometry.window(b, shape, filters.shape)
    gradient = geometry.gradient(b, gradient, shape[0], window, filters.shape[-1])
    transposed = partial(convolution.input_gradient, b, gradient, filters, window)
    result = convolution.with_groups(b, shape[-1], filters.shape, transposed)
    return geometry.layout.leave(b, b.with_shape(result, shape))


@rule("DepthwiseConv2dNativeBackpropInput", limits=f"{_UNDILATED}; {_NO_PIXELS}")
@_with_geometry
def depthwise_input_gradient(
    b: Builder, geometry: Geometry, sizes: Tensor, filters: Tensor, gradient: Tensor
) -> Tensor:
    _require_undilated(geometry)
    shape = _input_shape(b, geometry, sizes, filters, gradient)
    window = geometry.window(b, shape, filters.shape)
    filters, groups = _as_groups(b, filters, shape[-1])
    gradient = geometry.gradient(b, gradient, shape[0], window, filters.shape[-1])
    return geometry.layout.leave(b, convolution.input_gradient(b, gradient, filters, window, groups))


def _require_undilated(geometry: Geometry) -> None:
    if any(dilation != 1 for dilation in geometry.dilations):
        raise UnsupportedError("dilations are not supported, since TensorFlow's kernel ignores them")


def _input_shape(
    b: Builder, geometry: Geometry, sizes: Tensor, filters: Tensor, gradient: Tensor
) -> list[Dim]:
    b.require_rank(filters, geometry.rank, what="the filter")
    b.require_rank(gradient, geometry.rank, what="out_backprop")
    if geometry.rank == 4 and sizes.shape == (2,):  # the height and the width alone
        return [gradient.shape[0], *_sizes(b, sizes, 2), filters.shape[-2]]
    batch, *rest = geometry.layout.arrange(_sizes(b, sizes, geometry.rank), geometry.rank, "input_sizes")
    return [b.unify(batch, gradient.shape[0], "out_backprop must have the input's batch size"), *rest]


def _sizes(b: Builder, vector: Tensor, count: int) -> list[Dim]:
    return [b.size(size) for size in b.ints(b.with_shape(vector, [count], f"expected {count} sizes"))]


@rule("Conv2DBackpropFilter", "Conv3DBackpropFilterV2")
@_with_geometry
def filter_gradient(b: Builder, geometry: Geometry, x: Tensor, sizes: Tensor, gradient: Tensor) -> Tensor:
    x, shape = geometry.image(b, x), _sizes(b, sizes, geometry.rank)
    window = geometry.window(b, x.shape, shape)
    gradient = geometry.gradient(b, gradient, x.shape[0], window, shape[-1])
    correlate = partial(convolution.filter_gradient, b, x, gradient, window, shape[-2])
    return convolution.with_groups(b, x.shape[-1], shape, correlate)


@rule("DepthwiseConv2dNativeBackpropFilter", limits=_UNDILATED)
@_with_geometry
def depthwise_filter_gradient(
    b: Builder, geometry: Geometry, x: Tensor, sizes: Tensor, gradient: Tensor
) -> Tensor:
    _require_undilated(geometry)
    x, shape = geometry.image(b, x), _sizes(b, sizes, geometry.rank)
    window = geometry.window(b, x.shape, shape)
    groups = b.unify(x.shape[-1], shape[-2], _SAME_CHANNELS)
    gradient = geometry.gradient(b, gradient, x.shape[0], window, groups * shape[-1])
    return b.reshape(convolution.filter_gradient(b, x, gradient, window, 1, groups), shape)


@rule("XlaConvV2", limits="real numbers; at most three spatial axes; batch_group_count must be 1")
def xla_conv(
    b: Builder,
    x: Tensor,
    filters: Tensor,
    strides: Tensor,
    padding: Tensor,
    image_dilations: Tensor,
    dilations: Tensor,
    groups: Tensor,
    *,
    dimension_numbers: str,
    precision_config: str,
    preferred_element_type: str,
) -> Tensor:
    from ..tf import xla  # not at the top: listing the rules does not need TensorFlow

    if x.rank > 5:
        raise UnsupportedError("a convolution over more than three axes is not supported")
    if dtypes.COMPLEX & {x.dtype, filters.dtype}:
        raise UnsupportedError("a convolution of complex numbers is not supported")
    n = xla.parse("ConvolutionDimensionNumbers", dimension_numbers)
    dtype = preferred_element_type
    wide = dtypes.working(
        max(dtype, x.dtype, filters.dtype, key=lambda each: dtypes.bits(dtypes.working(each)))
    )
    x = b.transpose(
        b.cast(x, wide), [n.input_batch_dimension, *n.input_spatial_dimensions, n.input_feature_dimension]
    )
    filters = b.transpose(
        b.cast(filters, wide),
        [*n.kernel_spatial_dimensions, n.kernel_input_feature_dimension, n.kernel_output_feature_dimension],
    )
    x, widths = _xla_image(
        b, x, _per_axis(b, padding, x, "padding", 2), _per_axis(b, image_dilations, x, "lhs_dilation")
    )
    steps, gaps = _per_axis(b, strides, x, "window_strides"), _per_axis(b, dilations, x, "rhs_dilation")
    window = windows.slide(b, x.shape[1:-1], filters.shape[:-2], steps, widths, gaps)
    y = _convolve_groups(b, x, filters, window, int(b.static(groups, "feature_group_count").item()))
    order = [n.output_batch_dimension, *n.output_spatial_dimensions, n.output_feature_dimension]
    b.require(
        sorted(order) == list(range(y.rank)), "dimension_numbers must name each axis of the result once"
    )
    return b.cast(b.transpose(y, [order.index(axis) for axis in range(y.rank)]), dtype)


def _per_axis(b: Builder, operand: Tensor, x: Tensor, what: str, *inner: int) -> Any:
    return b.static(b.with_shape(operand, [x.rank - 2, *inner], f"{what} has the wrong shape"), what).tolist()


def _xla_image(b: Builder, x: Tensor, widths: Sequence[Ints], steps: Ints) -> tuple[Tensor, Padding]:
    """Do ahead of the convolution what it cannot: spread the pixels out, and pad by less than nothing."""
    b.require(all(step > 0 for step in steps), "lhs_dilation must be positive")
    if all(step == 1 for step in steps) and all(min(pair) >= 0 for pair in widths):
        return x, widths
    sizes = [
        dims.maximum((size - 1) * step + 1, 0) + sum(pair)
        for size, step, pair in zip(x.shape[1:-1], steps, widths, strict=True)
    ]
    return convolution.spread(b, x, sizes, [before for before, _ in widths], steps), "VALID"
