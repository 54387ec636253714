"""The ops that TensorFlow's optimiser makes of a product and what follows it, taken apart again."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ..emit import Builder, Tensor, maths
from ..errors import GraphError, UnsupportedError
from . import activations, convolution, normalization, rearranging, resize
from .registry import Matmul, rule

Ints = Sequence[int]

_ONE_IMAGE = "each image gets the answer that it has alone; TensorFlow can use rows of the image before it"


def _pointwise(function: Callable[[Any], Any]) -> Callable[[Builder, Tensor], Tensor]:
    return lambda b, x: b.map(function, x)


_ACTIVATIONS: dict[str, Callable[[Builder, Tensor], Tensor]] = {
    "Identity": lambda b, x: x,
    "Relu": activations.relu,
    "Relu6": activations.relu6,
    "Elu": activations.elu,
    "Softplus": activations.softplus,
    "Tanh": _pointwise(maths.tanh),
    "Sigmoid": _pointwise(maths.sigmoid),
    "GeluExact": _pointwise(lambda x: 0.5 * x * (1 + maths.erf(x * math.sqrt(0.5)))),
    "GeluApproximate": _pointwise(
        lambda x: 0.5 * x * (1 + maths.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    ),
    "_FusedHardSwish": _pointwise(lambda x: x * maths.clamp(x + 3, 0, 6) / 6),
    "_MklSwish": _pointwise(lambda x: x * maths.sigmoid(x)),
}


@rule("_FusedConv2D", "_FusedDepthwiseConv2dNative")
def fused_conv(
    b: Builder,
    x: Tensor,
    filters: Tensor,
    arguments: list[Tensor],
    host_arguments: Sequence[Tensor] = (),
    *,
    strides: Ints,
    padding: str,
    data_format: str,
    dilations: Ints,
    num_args: int,
    fused_ops: Sequence[str],
    epsilon: float,
    leakyrelu_alpha: float,
    explicit_paddings: Ints = (),
) -> Tensor:
    b.require(num_args == len(arguments), "num_args must be the number of args")
    if host_arguments:
        raise UnsupportedError("the quantised form, with host_args, is not supported")
    convolve = convolution.conv if b.node_op == "_FusedConv2D" else convolution.depthwise
    y = convolve(
        *(b, b.widen(x), b.widen(filters)),
        strides=strides,
        padding=padding,
        explicit_paddings=explicit_paddings,
        data_format=data_format,
        dilations=dilations,
    )
    return b.cast(_finish(b, y, fused_ops, arguments, data_format, epsilon, leakyrelu_alpha), x.dtype)


@rule("FusedPadConv2D", limits=_ONE_IMAGE)
def pad_and_conv(
    b: Builder, x: Tensor, paddings: Tensor, filters: Tensor, *, mode: str, strides: Ints, padding: str
) -> Tensor:
    padded = rearranging.mirror_pad(b, x, paddings, mode=mode)
    return convolution.conv(
        b, padded, filters, strides=strides, padding=padding, data_format="NHWC", dilations=()
    )


@rule("FusedResizeAndPadConv2D", limits=_ONE_IMAGE)
def resize_pad_and_conv(
    b: Builder,
    x: Tensor,
    size: Tensor,
    paddings: Tensor,
    filters: Tensor,
    *,
    resize_align_corners: bool,
    mode: str,
    strides: Ints,
    padding: str,
) -> Tensor:
    resized = resize.bilinear(b, x, size, align_corners=resize_align_corners, half_pixel_centers=False)
    return pad_and_conv(
        b, b.cast(resized, x.dtype), paddings, filters, mode=mode, strides=strides, padding=padding
    )


@rule("_FusedMatMul")
def fused_matmul(
    b: Builder,
    left: Tensor,
    right: Tensor,
    arguments: list[Tensor],
    *,
    transpose_a: bool,
    transpose_b: bool,
    fused_ops: Sequence[str],
    epsilon: float,
    leakyrelu_alpha: float,
    matmul: Matmul,
) -> Tensor:
    def matrix(x: Tensor, transposed: bool) -> Tensor:
        b.require_rank(x, 2, what="each factor")
        return b.widen(b.transpose(x, [1, 0]) if transposed else x)

    y = matmul(matrix(left, transpose_a), matrix(right, transpose_b))
    return b.cast(_finish(b, y, fused_ops, arguments, "NHWC", epsilon, leakyrelu_alpha), left.dtype)


@rule("_FusedBatchNormEx")
def fused_batch_norm(
    b: Builder,
    x: Tensor,
    scale: Tensor,
    offset: Tensor,
    mean: Tensor,
    variance: Tensor,
    side_inputs: list[Tensor],
    *,
    epsilon: float,
    exponential_avg_factor: float,
    activation_mode: str,
    data_format: str,
    is_training: bool,
) -> list[Tensor]:
    y, *moments = normalization.batch_norm(
        *(b, b.widen(x), scale, offset, mean, variance),
        epsilon=epsilon,
        exponential_avg_factor=exponential_avg_factor,
        data_format=data_format,
        is_training=is_training,
    )
    steps = ["Add"] * len(side_inputs) + [activation_mode]
    return [b.cast(_finish(b, y, steps, side_inputs, data_format, epsilon, 0.2), x.dtype), *moments]


def _finish(
    b: Builder,
    y: Tensor,
    steps: Sequence[str],
    arguments: Sequence[Tensor],
    data_format: str,
    epsilon: float,
    alpha: float,
) -> Tensor:
    """Apply each of the fused ops, which take their further operands from `arguments` in turn."""

    def batch_norm(b: Builder, *operands: Tensor) -> Tensor:
        return normalization.batch_norm(
            b,
            *operands,
            epsilon=epsilon,
            exponential_avg_factor=1,
            data_format=data_format,
            is_training=False,
        )[0]

    known: dict[str, tuple[int, Callable[..., Tensor]]] = {
        **{name: (0, activation) for name, activation in _ACTIVATIONS.items()},
        "LeakyRelu": (0, partial(activations.leaky_relu, alpha=alpha)),
        "BiasAdd": (1, partial(normalization.bias_add, data_format=data_format)),
        "Add": (1, Builder.add),
        "FusedBatchNorm": (4, batch_norm),
    }
    if unknown := [step for step in steps if step not in known]:
        raise UnsupportedError(
            f"the fused op {unknown[0]} is not supported; convert the graph as it was before Grappler"
        )
    if sum(known[step][0] for step in steps) != len(arguments):
        raise GraphError(f"the fused ops {list(steps)} do not take {len(arguments)} arguments")
    remaining = (b.cast(argument, y.dtype) for argument in arguments)
    for count, apply in map(known.__getitem__, steps):
        y = apply(b, y, *(next(remaining) for _ in range(count)))
    return y
