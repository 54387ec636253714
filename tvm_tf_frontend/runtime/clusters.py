"""Runs the clusters of nodes that a model leaves to TensorFlow. TensorFlow is imported only for these."""

import base64
import contextlib
import importlib
import os
import re
import tempfile
import uuid
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import RunError


def pack_bytes(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data)).decode()


def _unpack_bytes(text: str) -> bytes:
    return zlib.decompress(base64.b64decode(text))


class Clusters:
    """The TensorFlow side of one model: `spec` is its Interface's `host`."""

    def __init__(self, spec: Mapping[str, Any]) -> None:
        self._tf = importlib.import_module("tensorflow")
        self._context = importlib.import_module("tensorflow.python.eager.context")
        config = self._tf.compat.v1.ConfigProto(allow_soft_placement=True)
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        self._without_grappler = self._context.FunctionCallOptions(config_proto=config)
        self._spec = spec
        self._assets = tempfile.TemporaryDirectory(prefix="tvm-tf-") if spec["assets"] else None
        for name, text in spec["assets"].items():
            self._asset(name).write_bytes(_unpack_bytes(text))
        self._handles: list[Any] = []
        with self._eagerly():
            self._functions = [self._import(cluster) for cluster in spec["clusters"]]
            self._make_resources = self._import(spec["resources"], scope=f"tvm_tf_{uuid.uuid4().hex}")
        self.reset()
        weakref.finalize(self, _destroy, self._tf, self._handles).atexit = False

    def reset(self) -> None:
        """Give the variables and tables their first contents."""
        with self._eagerly():
            _destroy(self._tf, self._handles)
            self._handles[:] = self._make_resources()[:-1]

    def input_dtypes(self, number: int) -> list[str]:
        return [dtype for _, dtype in self._spec["clusters"][number]["feeds"]]

    def run(self, number: int, values: Sequence[Any]) -> list[Any]:
        """Numbers and strings are contiguous arrays. Anything else stays a tensor of TensorFlow's."""
        cluster = self._spec["clusters"][number]
        handles = (self._handles[index] for index in cluster["resources"])
        try:
            with self._eagerly(), self._as_written():
                inputs = map(self._to_tensorflow, values, self.input_dtypes(number))
                return [self._to_numpy(result) for result in self._functions[number](*inputs, *handles)[:-1]]
        except self._tf.errors.OpError as error:
            raise RunError(_describe(error, cluster["nodes"])) from None

    @contextlib.contextmanager
    def _eagerly(self) -> Iterator[None]:
        """The caller may be building a graph, or have turned eager execution off.

        On the CPU, where the values are: a GPU would give other answers, since it multiplies in TF32.
        """
        is_eager = self._tf.executing_eagerly()
        mode = contextlib.nullcontext() if is_eager else self._tf.__internal__.eager_context.eager_mode()
        with mode, self._tf.device("/CPU:0"):
            yield

    @contextlib.contextmanager
    def _as_written(self) -> Iterator[None]:
        """Without Grappler, which changes some answers. The setting is this thread's alone."""
        current = self._context.context()
        before, current.function_call_options = current.function_call_options, self._without_grappler
        try:
            yield
        finally:
            current.function_call_options = before

    def _asset(self, name: str) -> Path:
        assert self._assets is not None
        return Path(self._assets.name, Path(name).name)

    def _import(self, function: Mapping[str, Any], scope: str = "") -> Callable[..., Any]:
        tf = self._tf
        graph_def = tf.compat.v1.GraphDef.FromString(_unpack_bytes(function["graph"]))
        for node in graph_def.node:
            if scope and "shared_name" in node.attr:
                # The process has one table of resources, and each model needs its own.
                node.attr["shared_name"].s = scope.encode() + b"/" + node.attr["shared_name"].s
            if asset := function["assets"].get(node.name):
                node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(os.fsencode(self._asset(asset))))

        # Arguments and results have names of their own, or nodes would have to give up theirs.
        def body(*inputs: Any) -> list[Any]:
            fed = {name: tensor for (name, _), tensor in zip(function["feeds"], inputs, strict=True)}
            results = tf.import_graph_def(graph_def, fed, function["fetches"], name="")
            return [tf.identity(result, "tvm_tf_result") for result in results]

        signature = [
            tf.TensorSpec(None, dtype, f"tvm_tf_{i}") for i, (_, dtype) in enumerate(function["feeds"])
        ]
        try:
            return tf.compat.v1.wrap_function(body, signature)
        except (ValueError, tf.errors.OpError) as error:
            raise RunError(
                f"TensorFlow {tf.__version__} cannot load the model's clusters: {str(error).splitlines()[0]} "
                "Load any custom op's library first, or compile the model again with this version."
            ) from None

    def _to_tensorflow(self, value: Any, dtype: str) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        tf = self._tf
        return tf.bitcast(value, dtype) if tf.as_dtype(dtype).is_quantized else tf.constant(value, dtype)

    def _to_numpy(self, tensor: Any) -> Any:
        if not tensor.dtype.is_numpy_compatible:
            return tensor
        array = np.asarray(tensor.numpy(), object if tensor.dtype == self._tf.string else None, order="C")
        return array.view(array.dtype[0]) if array.dtype.names else array


def _destroy(tf: Any, handles: Sequence[Any]) -> None:
    with tf.__internal__.eager_context.eager_mode():
        for handle in handles:
            tf.raw_ops.DestroyResourceOp(resource=handle, ignore_lookup_error=True)


def _describe(error: Any, nodes: Sequence[Mapping[str, str]]) -> str:
    """The node and the cause, from a message that also holds stack traces."""
    names = re.findall(r"\{\{node (.*?)\}\}", error.message)
    cause = error.message.split("\n\t [[")[0].split("\n\n")[-1].rpartition("<stack traces unavailable>")[2]
    cause = re.sub(r"\{\{.*?\}\}|\[Op:.*", "", cause).strip()
    node = next((node for node in nodes if node["name"] in names), None)
    where = f"'{node['name']}' ({node['op']})" if node else f"'{(names or [nodes[0]['name']])[0]}'"
    return f"node {where}, in TensorFlow: {cause}"
