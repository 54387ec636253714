"""The clusters that a module leaves to TensorFlow, as a function that TVM's VM can call."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tvm_ffi

from ..errors import CHECK_CLOSE, CHECK_OPEN, RunError
from .arrays import numpy_dtype
from .clusters import Clusters
from .interface import RUN_CLUSTER
from .vm import libraries, tensors


class _Held:
    """A variant or a handle on its way through the VM, which would take a bare tensor for its own."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor


class _Current(threading.local):
    host: "Host | None" = None


_current = _Current()


class Host:
    """The TensorFlow side of one model: `spec` is its Interface's `host`, which may be None."""

    def __init__(self, spec: Mapping[str, Any] | None, device: tvm_ffi.Device = libraries.CPU) -> None:
        self._clusters: Any = spec and Clusters(spec)
        self._device = device

    def reset(self) -> None:
        """Give the variables and tables their first contents."""
        if self._clusters:
            self._clusters.reset()

    def serving(self, main: Callable[..., Any]) -> Callable[..., Any]:
        """A VM's function, with its clusters run by this host."""

        def call(*arguments: Any) -> Any:
            outer, _current.host = _current.host, self
            try:
                return main(*arguments)
            finally:
                _current.host = outer

        return call

    def run(self, number: int, values: Sequence[Any]) -> list[Any]:
        inputs = [*map(_from_vm, values, self._clusters.input_dtypes(number))]
        try:
            results = self._clusters.run(number, inputs)
        except RunError as error:
            raise RuntimeError(f"{CHECK_OPEN}{error}{CHECK_CLOSE}") from None
        return [
            tensors.from_numpy(x, self._device) if isinstance(x, np.ndarray) else _Held(x) for x in results
        ]


def _from_vm(value: Any, dtype: str) -> Any:
    return value.tensor if isinstance(value, _Held) else tensors.to_numpy(value, numpy_dtype(dtype).name)


def _run_cluster(number: int, *values: Any) -> list[Any]:
    if _current.host is None:
        raise RuntimeError(
            "This module runs some nodes in TensorFlow. Compile it with tvm_tf_frontend.build, "
            "or call it through tvm_tf_frontend.runtime.host.Host.serving."
        )
    return _current.host.run(number, values)


tvm_ffi.register_global_func(RUN_CLUSTER, _run_cluster, override=True)
