"""ResNet50 and the encoder in PyTorch and JAX, at batch 1, for their times alone.

Each network is written once, over the few functions in which the two differ. As in a compiled model, batch
norm is folded into the weights. Each is timed at our own precision: TF32 is off in float32, and on in tf32.
"""

import importlib.util
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

Call = Callable[[], object]
# Gives the next weight, of this shape.
Weights = Callable[..., Any]


def resnet50(lib: Any, weight: Weights) -> Any:
    def conv(x: Any, channels: int, size: int = 1, stride: int = 1) -> Any:
        return lib.conv(x, weight(channels, x.shape[1], size, size), weight(channels), stride, size // 2)

    x = lib.max_pool(lib.relu(conv(weight(1, 3, 224, 224), 64, 7, 2)))
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            narrow = lib.relu(conv(lib.relu(conv(x, width, 1, stride)), width, 3))
            x = lib.relu(conv(narrow, 4 * width) + (x if block else conv(x, 4 * width, 1, stride)))
    return lib.dense(x.mean((2, 3)), weight(1000, 2048), weight(1000))


def encoder(lib: Any, weight: Weights) -> Any:
    def dense(x: Any, width: int = 768) -> Any:
        return lib.dense(x, weight(width, x.shape[-1]), weight(width))

    x = weight(1, 128, 768)  # the embeddings, already looked up
    for _ in range(4):
        attended = lib.attention(*(dense(x).reshape(1, 128, 12, 64) for _ in "qkv"))
        x = lib.layer_norm(x + dense(attended.reshape(x.shape)), weight(768), weight(768))
        x = lib.layer_norm(x + dense(lib.gelu(dense(x, 3072))), weight(768), weight(768))
    return x


NETWORKS = {"resnet50": resnet50, "encoder": encoder}


def available(name: str, precision: str) -> Iterator[tuple[str, Callable[[], Call]]]:
    for peer, module, make in (("PyTorch", "torch", _torch), ("JAX", "jax", _jax)):
        if name in NETWORKS and importlib.util.find_spec(module):
            yield peer, partial(make, NETWORKS[name], precision)


def _with_weights(network: Any, lib: Any, precision: str) -> tuple[Callable[[list[Any]], Any], list[Any]]:
    """The network as a function of its weights and input, and random values for them."""
    rng, made, dtype = np.random.default_rng(0), [], precision.replace("tf32", "float32")

    def new(*shape: int) -> Any:
        made.append(lib.array((rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype(dtype)))
        return made[-1]

    def forward(weights: list[Any]) -> Any:
        remaining = iter(weights)
        return network(lib, lambda *_: next(remaining))

    network(lib, new)
    return forward, made


def _torch(network: Any, precision: str) -> Call:
    """Eager kernels, replayed as a CUDA graph."""
    import torch
    from torch.nn import functional

    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"

    class Library:
        conv, dense, relu, gelu = functional.conv2d, functional.linear, functional.relu, functional.gelu

        @staticmethod
        def array(values: np.ndarray) -> Any:
            tensor = torch.from_numpy(values).cuda()
            prefers_nhwc = tensor.ndim == 4 and precision != "float32"
            return tensor.contiguous(memory_format=torch.channels_last) if prefers_nhwc else tensor

        @staticmethod
        def max_pool(x: Any) -> Any:
            return functional.max_pool2d(x, 3, 2, 1)

        @staticmethod
        def layer_norm(x: Any, scale: Any, shift: Any) -> Any:
            return functional.layer_norm(x, scale.shape, scale, shift)

        @staticmethod
        def attention(*operands: Any) -> Any:
            return functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in operands)).transpose(
                1, 2
            )

    forward, weights = _with_weights(network, Library, precision)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        forward(weights)
    return lambda: (graph.replay(), torch.cuda.synchronize(), weights)


def _jax(network: Any, precision: str) -> Call:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax
    from jax import lax

    jax.config.update("jax_platforms", os.environ.get("JAX_PLATFORMS", "cuda"))  # never the CPU unasked
    jax.config.update(
        "jax_default_matmul_precision", {"float32": "highest", "tf32": "tensorfloat32"}.get(precision)
    )

    class Library:
        array, relu, attention = jax.numpy.asarray, jax.nn.relu, jax.nn.dot_product_attention

        @staticmethod
        def conv(x: Any, filters: Any, bias: Any, stride: int, padding: int) -> Any:
            return (
                lax.conv_general_dilated(x, filters, [stride] * 2, [(padding, padding)] * 2)
                + bias[:, None, None]
            )

        @staticmethod
        def dense(x: Any, matrix: Any, bias: Any) -> Any:
            return x @ matrix.T + bias

        @staticmethod
        def gelu(x: Any) -> Any:
            return jax.nn.gelu(x, approximate=False)

        @staticmethod
        def max_pool(x: Any) -> Any:
            return lax.reduce_window(
                x, -np.inf, lax.max, (1, 1, 3, 3), (1, 1, 2, 2), [(0, 0)] * 2 + [(1, 1)] * 2
            )

        @staticmethod
        def layer_norm(x: Any, scale: Any, shift: Any) -> Any:
            return jax.nn.standardize(x) * scale + shift

    forward, weights = _with_weights(network, Library, precision)
    compiled = jax.jit(forward)
    return lambda: compiled(weights).block_until_ready()
