"""Convolutions and their gradients."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

from ..emit import Builder, Dim, Tensor, convolution, dims, windows
from ..emit.windows import Layout, Window
from ..errors import GraphError
from .registry import rule

Ints = Sequence[int]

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

    def gradient(self, b: Builder, gradient: Tensor, batch: Dim, window: Window, outputs: Dim) -> Tensor:
        return b.with_shape(
            self.image(b, gradient, "out_backprop"),
            [batch, *windows.counts(window), outputs],
            "out_backprop must have the shape of the convolution's result",
        )


def _sliding(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Make a rule of a function that takes its attributes as a Geometry, and gives channels last."""

    @wraps(function, assigned=("__module__", "__name__", "__qualname__", "__doc__"))
    def convert(
        b: Builder,
        *operands: Tensor,
        strides: Ints,
        padding: str,
        explicit_paddings: Ints = (),
        data_format: str = "NDHWC",  # only the first Conv3D gradients lack it
        dilations: Ints = (),
    ) -> Tensor:
        layout = Layout(data_format)
        geometry = Geometry(len(data_format), layout, strides, padding, explicit_paddings, dilations)
        return layout.leave(b, function(b, geometry, *operands))

    del convert.__wrapped__  # the registry reads the keywords from the signature
    return convert


def _convolve(b: Builder, geometry: Geometry, x: Tensor, filters: Tensor) -> Tensor:
    x = geometry.image(b, x)
    window = geometry.window(b, x.shape, filters.shape)
    return convolution.with_groups(
        b, x.shape[-1], filters.shape, partial(convolution.convolve, b, x, filters, window)
    )


conv = rule("Conv2D", "Conv3D")(_sliding(_convolve))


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
    x = geometry.image(b, b.reshape(x, [dims.product(batch), *x.shape[batch_dims:]]))
    b.require(groups > 0, "groups must be positive")
    b.unify(
        x.shape[-1], filters.shape[-2] * groups, "the input must have the filter's channels in each group"
    )
    b.require(
        dims.equal(filters.shape[-1] % groups, 0), "the filter's outputs must be a multiple of the groups"
    )
    b.require(filters.size > 0, "the filter must not be empty")
    y = layout.leave(
        b, convolution.convolve(b, x, filters, geometry.window(b, x.shape, filters.shape), groups)
    )
    return b.reshape(y, [*batch, *y.shape[1:]])


@rule("DepthwiseConv2dNative")
@_sliding
def depthwise(b: Builder, geometry: Geometry, x: Tensor, filters: Tensor) -> Tensor:
    x = geometry.image(b, x)
    window = geometry.window(b, x.shape, filters.shape)
    filters, groups = _as_groups(b, filters, x.shape[-1])
    return convolution.convolve(b, x, filters, window, groups)


def _as_groups(b: Builder, filters: Tensor, channels: Dim) -> tuple[Tensor, Dim]:
    """A depthwise filter as that of a convolution with a group for each channel."""
    *taps, depth, multiplier = filters.shape
    channels = b.unify(channels, depth, "the input and the filter must have the same channels")
    return b.reshape(filters, [*taps, 1, channels * multiplier]), channels


@rule("Conv2DBackpropInput", "Conv3DBackpropInputV2", "Conv3DBackpropInput", limits=_NO_PIXELS)
@_sliding
def input_gradient(
    b: Builder, geometry: Geometry, sizes: Tensor, filters: Tensor, gradient: Tensor
) -> Tensor:
    shape = _input_shape(b, geometry, sizes, filters, gradient)
    window = geometry.window(b, shape, filters.shape)
    gradient = geometry.gradient(b, gradient, shape[0], window, filters.shape[-1])
    result = convolution.with_groups(
        b, shape[-1], filters.shape, partial(convolution.input_gradient, b, gradient, filters, window)
    )
    return b.with_shape(result, shape)


@rule("DepthwiseConv2dNativeBackpropInput", limits=_NO_PIXELS)
@_sliding
def depthwise_input_gradient(
    b: Builder, geometry: Geometry, sizes: Tensor, filters: Tensor, gradient: Tensor
) -> Tensor:
    shape = _input_shape(b, geometry, sizes, filters, gradient)
    window = geometry.window(b, shape, filters.shape)
    filters, groups = _as_groups(b, filters, shape[-1])
    gradient = geometry.gradient(b, gradient, shape[0], window, filters.shape[-1])
    return convolution.input_gradient(b, gradient, filters, window, groups)


def _input_shape(
    b: Builder, geometry: Geometry, sizes: Tensor, filters: Tensor, gradient: Tensor
) -> list[Dim]:
    b.require_rank(filters, geometry.rank, what="the filter")
    b.require_rank(gradient, geometry.rank, what="out_backprop")
    if geometry.rank == 4 and sizes.shape == (2,):  # the height and the width alone
        return [gradient.shape[0], *map(b.size, b.ints(sizes)), filters.shape[-2]]
    batch, *rest = geometry.layout.arrange(_shape_in(b, sizes, geometry.rank), geometry.rank, "input_sizes")
    return [b.unify(batch, gradient.shape[0], "out_backprop must have the input's batch size"), *rest]


def _shape_in(b: Builder, sizes: Tensor, rank: int) -> list[Dim]:
    """The first versions of the 3-D gradients take a tensor, where the others take its shape."""
    if sizes.rank == rank:
        return list(sizes.shape)
    return [b.size(size) for size in b.ints(b.with_shape(sizes, [rank], f"expected {rank} sizes"))]


@rule("Conv2DBackpropFilter", "Conv3DBackpropFilterV2", "Conv3DBackpropFilter", "DepthwiseConv2dNativeBackpropFilter")  # fmt: skip
def filter_gradient(
    b: Builder,
    x: Tensor,
    sizes: Tensor,
    gradient: Tensor,
    *,
    strides: Ints,
    padding: str,
    explicit_paddings: Ints = (),
    data_format: str = "NDHWC",
    dilations: Ints = (),
) -> Tensor:
    geometry = Geometry(len(data_format), Layout(data_format), strides, padding, explicit_paddings, dilations)
    x, shape = geometry.image(b, x), _shape_in(b, sizes, geometry.rank)
    window = geometry.window(b, x.shape, shape)
    *_, depth, outputs = shape
    if b.node_op.startswith("Depthwise"):
        groups = b.unify(x.shape[-1], depth, "the input and the filter must have the same channels")
        gradient = geometry.gradient(b, gradient, x.shape[0], window, groups * outputs)
        return b.reshape(convolution.filter_gradient(b, x, gradient, window, 1, groups), shape)
    gradient = geometry.gradient(b, gradient, x.shape[0], window, outputs)
    compute: Any = partial(convolution.filter_gradient, b, x, gradient, window, depth)
    return convolution.with_groups(b, x.shape[-1], shape, compute)
