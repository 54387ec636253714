"""One signature's request and the buffers that feed it. A session serves one call at a time."""

import ctypes
import math
import threading
from collections.abc import Sequence
from threading import get_ident
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy import ndarray

from ..arrays import LARGE, numpy_dtype
from ..feeds import Inputs, as_strings
from ..interface import Signature, TensorSpec
from . import abi, callbacks, dlpack

if TYPE_CHECKING:
    from .engine import NativeEngine

# An array, with its dtype and shape, which are quicker to read from here.
Staged = tuple[Any, Any, Any]
NOT_STAGED: Staged = (None, None, None)


class Session:
    def __init__(self, engine: "NativeEngine", signature: Signature) -> None:
        self._code, self._outputs, self._inputs = engine.code, signature.outputs, Inputs(signature.inputs)
        self._raised: list[BaseException] = []
        self._handles = callbacks.Handles()
        # The arrays that `_tensors` describe. Small ones are copies, which the next call may overwrite.
        self._staged = [NOT_STAGED] * len(signature.inputs)
        self._tensors = (abi.DLTensor * len(signature.inputs))()
        self._results = (ctypes.c_void_p * len(signature.outputs))()
        # What TensorFlow gives may have any rank.
        self._buffers = [None if engine.clusters else _buffer(spec) for spec in signature.outputs]
        self._only_buffer = self._buffers[0] if len(self._buffers) == 1 else None
        self._needs_tidying, self._caller = False, 0
        addresses = (None if buffer is None else buffer.ctypes.data for buffer in self._buffers)
        self.request = abi.Request(
            model=engine.model,
            signature=signature.name.encode(errors="surrogatepass"),
            inputs=self._tensors,
            input_count=len(self._tensors),
            outputs=self._results,
            output_count=len(self._results),
            buffers=(ctypes.c_void_p * len(self._buffers))(*addresses),
            fallback=engine.clusters and callbacks.fallback(engine.clusters, self._handles, self._raised),
        )
        self._run, self._address = engine.code.functions.ttf_call, ctypes.byref(self.request)

    def call(self, values: Sequence[Any]) -> list[Any]:
        """Small models spend most of their time here, so it is kept flat."""
        try:
            position = 0  # `zip` would cost 0.15 µs
            for staged, dtype, shape in self._staged:
                # An array like the last one has passed every check already.
                value = values[position]
                if type(value) is not ndarray or value.dtype is not dtype or value.shape != shape:
                    self._restage(values)
                    break
                staged[...] = value
                position += 1  # noqa: SIM113
            if get_ident() != self._caller:
                self._adopt_caller()
            if status := self._run(self._address):
                raise self._raised.pop() if self._raised else self._code.error(status)
            if self._only_buffer is not None:
                return [self._only_buffer.copy()]
            return [*map(self._output, self._outputs, self._buffers, self._take_results())]
        finally:
            if self._needs_tidying:
                self._tidy()

    def call_within(self, seconds: float, values: Sequence[Any]) -> list[Any]:
        self.request.timeout = seconds
        try:
            return self.call(values)
        finally:
            self.request.timeout = 0

    def _adopt_caller(self) -> None:
        """Only the main thread runs signal handlers."""
        self._caller = get_ident()
        is_main = self._caller == threading.main_thread().ident
        self.request.is_cancelled = callbacks.signal_watcher(self._raised) if is_main else abi.IsCancelled()

    def _restage(self, values: Sequence[Any]) -> None:
        checked = self._inputs.checked(values)
        self._needs_tidying, self._staged = True, [NOT_STAGED] * len(checked)
        staged = [*map(stage, self._inputs.specs, checked)]
        for position, array in enumerate(staged):
            self._tensors[position] = dlpack.describe(array)
        self._staged = [(array, array.dtype, array.shape) for array in staged]
        self._needs_tidying = bool(self.request.fallback) or not all(
            type(x) is ndarray and _is_kept(x) for x in staged
        )

    def _tidy(self) -> None:
        """Or the caller's arrays would live until the next call."""
        self._staged = [x if x is not NOT_STAGED and _is_kept(x[0]) else NOT_STAGED for x in self._staged]
        self._handles.clear()

    def _take_results(self) -> list[dlpack.Output | None]:
        return [dlpack.Output(address, self._code) if address else None for address in self._results]

    def _output(self, spec: TensorSpec, buffer: np.ndarray | None, result: Any) -> np.ndarray:
        if buffer is not None:
            return buffer.copy()
        if result.tensor.dtype == dlpack.HANDLE:
            return np.array(self._handles[result.tensor.data])
        return result.array(numpy_dtype(spec.dtype))


def _buffer(spec: TensorSpec) -> np.ndarray | None:
    shape: Any = spec.shape
    if spec.dtype == "string" or not all(isinstance(size, int) for size in shape):
        return None
    dtype = numpy_dtype(spec.dtype)
    return np.empty(shape, dtype) if math.prod(shape) * dtype.itemsize < LARGE else None


class _StagedStrings(dlpack.Strings):
    def __init__(self, spec: TensorSpec, array: np.ndarray) -> None:
        super().__init__(array)
        self._spec = spec

    def __setitem__(self, _: Any, array: np.ndarray) -> None:
        self.fill(as_strings(self._spec, array))

    @property
    def nbytes(self) -> int:
        return len(self.data)


def _is_kept(array: Any) -> bool:
    return array.nbytes < LARGE


def stage(spec: TensorSpec, array: np.ndarray) -> Any:
    """A large array is read where it is, if it can be."""
    if spec.dtype == "string":
        return _StagedStrings(spec, array)
    return np.array(array, numpy_dtype(spec.dtype), order="C", copy=_is_kept(array) or None)
