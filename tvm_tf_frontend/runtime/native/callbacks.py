"""What compiled code calls in Python. An exception cannot pass through it, so each is kept for the caller."""

import ctypes
import itertools
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import numpy as np

from ...errors import Error, RunError
from ..arrays import numpy_dtype
from . import abi, dlpack

if TYPE_CHECKING:
    from ..clusters import Clusters


def signal_watcher(raised: list[BaseException]) -> Any:
    """Lets Python run its signal handlers, and cancels the call if one raises."""

    # Handlers run as soon as Python is entered, which in a function would be before any `try`.
    def watch() -> Generator[bool, Any, None]:
        while True:
            try:
                while True:
                    yield bool(raised)
            except GeneratorExit:
                raise
            except BaseException as error:
                raised.append(error)

    watcher = watch()
    next(watcher)
    return abi.IsCancelled(watcher.send)


class Handles(dict[int, Any]):
    """The variants of a call, which compiled code knows by number."""

    def __init__(self) -> None:
        super().__init__()
        self._numbers = itertools.count(1)

    def add(self, value: Any) -> abi.DLTensor:
        self[number := next(self._numbers)] = value
        return dlpack.handle(number)


def fallback(clusters: "Clusters", handles: Handles, raised: list[BaseException]) -> Any:
    latest: list[Any] = []

    def value(tensor: abi.DLTensor, dtype: str) -> Any:
        is_handle = tensor.dtype == dlpack.HANDLE
        return handles[tensor.data] if is_handle else dlpack.view(tensor, numpy_dtype(dtype)).copy()

    def described(result: Any) -> abi.DLTensor:
        return (
            dlpack.describe(result)
            if isinstance(result, np.ndarray | dlpack.Strings)
            else handles.add(result)
        )

    def run(_: Any, number: int, inputs: Any, count: int, results: Any, result_count: Any) -> None:
        try:
            given = clusters.run(number, [*map(value, inputs[:count], clusters.input_dtypes(number))])
            given = [dlpack.describable(x) if isinstance(x, np.ndarray) else x for x in given]
            tensors = (abi.DLTensor * len(given))(*map(described, given))
            latest[:] = given, tensors
            results[0], result_count[0] = tensors, len(given)
        except BaseException as error:
            raised.append(_for_caller(error))

    return ctypes.pointer(abi.Fallback(abi.RunCluster(run), abi.Forget(handles.pop)))


def _for_caller(error: BaseException) -> BaseException:
    """A failure in TensorFlow is a RunError. Ctrl-C and the like stay what they are."""
    if isinstance(error, Error) or not isinstance(error, Exception):
        return error
    failure = RunError(f"TensorFlow failed on the nodes that are left to it: {type(error).__name__}: {error}")
    failure.__cause__ = error
    return failure
