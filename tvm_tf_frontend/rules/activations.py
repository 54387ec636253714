"""Activations, softmax, the cross-entropies, and their gradients."""

from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import relax

from .. import dialect
from ..emit import Builder, Tensor, dims, kernel, maths
from .registry import rule

_SELU_SCALE = 1.0507009873554804934193349852946
_SELU_FLOOR = 1.7580993408473768599402175208123


@rule("Relu")
def relu(b: Builder, x: Tensor) -> Tensor:
    return b.map(lambda value: maths.maximum(value, 0), x)


@rule("Relu6")
def relu6(b: Builder, x: Tensor) -> Tensor:
    return b.map(lambda value: maths.clamp(value, 0, 6), x)


@rule("LeakyRelu")
def leaky_relu(b: Builder, x: Tensor, *, alpha: float) -> Tensor:
    return b.map(lambda value: maths.where(value > 0, value, value * alpha), x)


@rule("Elu")
def elu(b: Builder, x: Tensor) -> Tensor:
    return b.map(lambda value: maths.where(value < 0, maths.expm1(value), value), x)


@rule("Selu")
def selu(b: Builder, x: Tensor) -> Tensor:
    return b.map(
        lambda value: maths.where(value < 0, _SELU_FLOOR * maths.expm1(value), _SELU_SCALE * value), x
    )


@rule("Softplus")
def softplus(b: Builder, x: Tensor) -> Tensor:
    return b.map(lambda value: maths.maximum(value, 0) + maths.log1p(maths.exp(-maths.absolute(value))), x)


@rule("Softsign")
def softsign(b: Builder, x: Tensor) -> Tensor:
    return b.map(lambda value: value / (maths.absolute(value) + 1), x)


@rule("ReluGrad")
def relu_grad(b: Builder, gradient: Tensor, x: Tensor) -> Tensor:
    return _backward(b, gradient, x, lambda g, value: g * (value > 0).astype(g.dtype))


@rule("Relu6Grad")
def relu6_grad(b: Builder, gradient: Tensor, x: Tensor) -> Tensor:
    return _backward(b, gradient, x, lambda g, value: g * ((value > 0) & (value < 6)).astype(g.dtype))


@rule("LeakyReluGrad")
def leaky_relu_grad(b: Builder, gradient: Tensor, x: Tensor, *, alpha: float) -> Tensor:
    return _backward(b, gradient, x, lambda g, value: maths.where(value > 0, g, g * alpha))


@rule("EluGrad")
def elu_grad(b: Builder, gradient: Tensor, y: Tensor) -> Tensor:
    return _backward(b, gradient, y, lambda g, value: maths.where(value < 0, (value + 1) * g, g))


@rule("SeluGrad")
def selu_grad(b: Builder, gradient: Tensor, y: Tensor) -> Tensor:
    return _backward(
        b, gradient, y, lambda g, value: g * maths.where(value >= 0, _SELU_SCALE, value + _SELU_FLOOR)
    )


@rule("SoftplusGrad")
def softplus_grad(b: Builder, gradient: Tensor, x: Tensor) -> Tensor:
    return _backward(b, gradient, x, lambda g, value: g / (maths.exp(-value) + 1))


@rule("SoftsignGrad")
def softsign_grad(b: Builder, gradient: Tensor, x: Tensor) -> Tensor:
    def derivative(g: Any, value: Any) -> Any:
        divisor = maths.absolute(value) + 1
        return g / (divisor * divisor)

    return _backward(b, gradient, x, derivative)


def _backward(b: Builder, gradient: Tensor, x: Tensor, function: Callable[[Any, Any], Any]) -> Tensor:
    shape = b.unify_shapes(gradient.shape, x.shape, "the operands must have the same shape")
    return b.compute(shape, x.dtype, lambda *i: function(gradient[i], x[i]))


@rule("Softmax")
def softmax(b: Builder, x: Tensor) -> Tensor:
    return _over_classes(b, x, logarithm=False)


@rule("LogSoftmax")
def log_softmax(b: Builder, x: Tensor) -> Tensor:
    return _over_classes(b, x, logarithm=True)


def _over_classes(b: Builder, x: Tensor, *, logarithm: bool) -> Tensor:
    b.require(x.rank > 0, "the logits must have at least one axis")
    if 0 in x.shape:
        return x
    wide = b.widen(x)
    if not dims.proves(dims.product(x.shape[:-1]) > 0):
        # On CUDA, Relax's operator runs a block even if there is no row.
        return b.cast(_softmax_kernel(b, wide, logarithm), x.dtype)
    operator = relax.op.nn.log_softmax if logarithm else relax.op.nn.softmax
    return b.cast(b.op(operator(b.expr(wide), x.rank - 1), x.shape, wide.dtype), x.dtype)


def _softmax_kernel(b: Builder, x: Tensor, logarithm: bool) -> Tensor:
    with b.kernel("softmax", x.shape[:-1], dialect.Softmax(logarithm)) as k:
        k.take(x)
        out, lowest = k.output(x.shape, x.dtype), maths.scalar(-np.inf, x.dtype)

        def higher(most: Any, i: Any) -> Any:
            """This drops NaN, which reaches the whole row through the total."""
            return maths.where(x[*k.index, i] > most, x[*k.index, i], most)

        peak = kernel.fold(x.shape[-1:], lowest, higher)
        total = kernel.Local(0, x.dtype)
        with kernel.loop(x.shape[-1]) as i:
            shifted = x[*k.index, i] - peak
            power = kernel.kept(maths.exp(shifted))
            total.value += power
            out[*k.index, i] = shifted if logarithm else power
        scale = kernel.kept(maths.log(total.value)) if logarithm else total.value
        with kernel.loop(x.shape[-1]) as i:
            out[*k.index, i] = out[*k.index, i] - scale if logarithm else out[*k.index, i] / scale
    return out.tensor


@rule("SoftmaxCrossEntropyWithLogits")
def cross_entropy(b: Builder, logits: Tensor, labels: Tensor) -> list[Tensor]:
    shape = b.broadcast_shapes(logits.shape, labels.shape)
    b.require(len(shape) == 2, "the logits and the labels must broadcast to a matrix")
    logs = log_softmax(b, b.broadcast_to(b.widen(logits), shape))
    loss = b.reduce("sum", b.map(lambda log, label: -log * label, logs, labels), [1])
    gradient = b.map(lambda log, label: maths.exp(log) - label, logs, labels, dtype=logits.dtype)
    return [b.cast(loss, logits.dtype), gradient]


@rule("SparseSoftmaxCrossEntropyWithLogits")
def sparse_cross_entropy(b: Builder, logits: Tensor, labels: Tensor) -> list[Tensor]:
    b.require_rank(logits, 2, what="the logits")
    labels = b.with_shape(labels, logits.shape[:1], "there must be a label for each row of the logits")
    b.require(logits.shape[1] > 0, "there must be at least one class")
    b.require_in_range(labels, logits.shape[1], "a label")
    logs = log_softmax(b, b.widen(logits))
    loss = b.compute(labels.shape, logits.dtype, lambda i: -logs.get([i, labels[i]], np.nan))
    gradient = b.compute(
        logits.shape, logits.dtype, lambda i, j: maths.exp(logs[i, j]) - (labels[i] == j).astype(logs.dtype)
    )
    return [loss, gradient]
