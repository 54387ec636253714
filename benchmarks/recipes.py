"""What a workload is, and how one is made from a function or a Keras network."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Workload:
    # A tf.function with an input signature that returns a list, or a frozen GraphDef.
    model: Any
    feeds: dict[str, np.ndarray]
    # For a GraphDef: its output tensors, and the dims to compile its inputs for.
    outputs: list[str] = field(default_factory=list)
    shapes: dict[str, list[int | None]] = field(default_factory=dict)

    @property
    def is_graph(self) -> bool:
        return bool(self.outputs)


def normal(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def from_function(
    forward: Callable[..., list[Any]], feeds: dict[str, np.ndarray], unknown: int = 0
) -> Workload:
    """The first `unknown` dims of each input are left open."""
    import tensorflow as tf

    signature = [
        tf.TensorSpec([None] * unknown + [*value.shape[unknown:]], value.dtype, name)
        for name, value in feeds.items()
    ]
    return Workload(tf.function(forward, input_signature=signature, autograph=False), feeds)


def from_keras(build: Callable[[Any], Any], feeds: dict[str, np.ndarray], unknown: int = 0) -> Workload:
    """`build(keras)` makes the network."""
    import keras

    keras.backend.clear_session()
    keras.utils.set_random_seed(0)
    network = build(keras)
    _make_informative(network, [*feeds.values()])

    def forward(*inputs: Any) -> list[Any]:
        return [network(inputs[0] if len(inputs) == 1 else [*inputs], training=False)]

    return from_function(forward, feeds, unknown)


def _make_informative(network: Any, inputs: list[np.ndarray]) -> None:
    """Fresh weights have zero biases and untrained statistics, under which any answer would look right."""
    rng = np.random.default_rng(0)
    for weight in network.weights:
        if weight.name in ("bias", "beta", "gamma"):
            weight.assign(weight.numpy() + rng.uniform(-0.2, 0.2, weight.shape).astype(np.float32))
    norms = [layer for layer in network.layers if hasattr(layer, "moving_mean")]
    for layer in norms:
        layer.momentum = 0.0
    if norms:
        network(inputs[0][:1], training=True)
