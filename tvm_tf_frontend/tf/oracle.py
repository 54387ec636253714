"""Makes TensorFlow run a graph node by node on its own CPU kernels, with no Grappler and no XLA.

Those two change some answers, and differently on each machine. So does oneDNN, which `process` turns off.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context

from . import channels

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_ASKS_FOR_XLA = ("_XlaMustCompile", "_XlaCompile")


def config() -> Any:
    settings = tf.compat.v1.ConfigProto(allow_soft_placement=True, device_count={"GPU": 0})
    settings.graph_options.rewrite_options.disable_meta_optimizer = True
    optimizer = settings.graph_options.optimizer_options
    optimizer.opt_level, optimizer.global_jit_level = optimizer.L0, optimizer.OFF
    return settings


@contextlib.contextmanager
def calling() -> Iterator[None]:
    """For the functions that this thread calls."""
    current = context.context()
    before = current.function_call_options
    current.function_call_options = context.FunctionCallOptions(config_proto=config())
    try:
        with tf.device("/CPU:0"):
            yield
    finally:
        current.function_call_options = before


def needs_adapting(graph_def: Any) -> bool:
    """Whether `calling` is not enough for the function that has this graph."""
    asks_for_xla = any(key in item.attr for item in _attributed(graph_def) for key in _ASKS_FOR_XLA)
    # A node's own device wins over the caller's, and a GPU multiplies in TF32.
    asks_for_gpu = any("GPU" in node.device.upper() for node in _nodes(graph_def))
    return asks_for_xla or asks_for_gpu or any(map(channels.is_first, _nodes(graph_def)))


def adapt(graph_def: Any) -> None:
    """Undo, in place, what the graph itself asks of Grappler and XLA, and what only oneDNN can run."""
    unoptimised = config().SerializeToString()
    for node in _nodes(graph_def):
        # A call carries the settings of the process that traced it, and they override the session's.
        if node.op in _CALLS:
            node.attr.pop("config", None)
            node.attr["config_proto"].s = unoptimised
    # XLA's own ops have no other kernels.
    if not any(node.op.startswith("Xla") for node in _nodes(graph_def)):
        for item, key in itertools.product(_attributed(graph_def), _ASKS_FOR_XLA):
            item.attr.pop(key, None)
    channels.move_last(graph_def)


def _nodes(graph_def: Any) -> Iterator[Any]:
    return itertools.chain(graph_def.node, *(function.node_def for function in graph_def.library.function))


def _attributed(graph_def: Any) -> Iterator[Any]:
    return itertools.chain(_nodes(graph_def), graph_def.library.function)
