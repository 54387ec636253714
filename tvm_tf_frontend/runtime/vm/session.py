"""One VM and the buffers that feed it. A session serves one call at a time."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import tvm_ffi

from ...errors import CHECK_CLOSE, CHECK_OPEN, Error, LoadError, RunError
from ..arrays import LARGE, NUMPY_ALIGNMENT, ONLY_IN_NUMPY, numpy_dtype
from ..feeds import Inputs, Value
from ..host import Host
from ..interface import Signature, TensorSpec, as_results
from ..library import Library
from ..native import streams
from . import gpu, libraries, pool, tensors

_POOLED_ALLOCATOR = 2
# The dtypes that do not pass from TVM to NumPy through DLPack as they are.
_NEED_CONVERTING = ("bfloat16", *ONLY_IN_NUMPY)


class Executable:
    """What the sessions of a model share: its code and its weights, on its device."""

    def __init__(self, library: Library, thread_count: int, device: int) -> None:
        self.interface = library.manifest.interface
        self.on_gpu = library.manifest.machine.device != "cpu"
        # With more, a call might move to another thread, which has not chosen the GPU.
        self.threads = 1 if self.on_gpu else thread_count
        self.borrows_inputs = library.manifest.borrows_inputs
        self.device = tvm_ffi.device(library.manifest.machine.device, device)
        self.weights = [tensors.as_tensor(weight) for weight in library.weights]
        if self.on_gpu:
            self.weights = [tensors.copied(weight, self.device) for weight in self.weights]
        self.weight_spans = [_span(weight) for weight in self.weights]
        self._weights_module = libraries.weights_module(self.weights)
        self._executable = library.executable or _load(library.code)
        self.host = Host(self.interface.host, self.device) if self.interface.host else None

    def new_vm(self) -> tvm_ffi.Module:
        vm = self._executable["vm_load_executable"]()
        vm.import_module(self._weights_module)
        # The VM does its shape arithmetic on the last device.
        devices = [self.device, libraries.CPU] if self.on_gpu else [libraries.CPU]
        settings = [(device.dlpack_device_type(), device.index, _POOLED_ALLOCATOR) for device in devices]
        vm["vm_initialization"](*(value for setting in settings for value in setting))
        return vm


class _Stage:
    """Where an input is copied to, unless the kernels can read it where it is. It only ever grows."""

    def __init__(self, spec: TensorSpec, device: tvm_ffi.Device) -> None:
        self._spec, self._device = spec, device
        self.dtype = numpy_dtype(spec.dtype)
        self.shape: tuple[int, ...] | None = None  # of `array`, while there is one
        self.array = np.empty(0)
        self._grow(0)

    def is_needless(self, array: np.ndarray) -> bool:
        """To copy a small array takes less time than to wrap it. DLPack takes none that is read-only."""
        is_plain = array.dtype == self.dtype != object and array.flags.c_contiguous and array.flags.writeable
        return array.nbytes >= LARGE and is_plain and array.ctypes.data % NUMPY_ALIGNMENT == 0

    def fill(self, value: Value) -> Any:
        if self._spec.dtype == "string":
            return tensors.from_numpy(value, self._device)
        size = math.prod(value.shape) * self.dtype.itemsize
        if size > self.memory.numel():
            self._grow(1 << (size - 1).bit_length())
        tensor = tensors.view(self.memory, value.shape, self._spec.dtype)
        if self._bytes is not None:
            self.array = np.ndarray(value.shape, self.dtype, self._bytes)
            # The next large array may not need a copy.
            self.shape = value.shape if size < LARGE else None
            self.array[...] = value
        elif size:
            if isinstance(value, np.ndarray):
                value = tensors.as_tensor(np.require(value, self.dtype, ["C", "W"]))
            tensors.copy(value, tensor)
        return tensor

    def _grow(self, size: int) -> None:
        self.memory = tensors.allocate(size, self._device)
        self._bytes = tensors.as_array(self.memory) if self._device == libraries.CPU else None


class Session:
    def __init__(self, program: Executable, signature: Signature) -> None:
        self._program, self._inputs = program, Inputs(signature.inputs)
        self._threads = program.threads
        self.vm = program.new_vm()
        main = self.vm[signature.function]
        self._main = program.host.serving(main) if program.host else main
        self._stages = [_Stage(spec, program.device) for spec in signature.inputs]
        self._arguments: list[Any] = []
        self._borrowed: list[tvm_ffi.Tensor] = []
        self._results_stay_on_gpu, self._stream = False, 0
        self._outputs = signature.outputs
        self._plain = not program.on_gpu and not any(o.dtype in _NEED_CONVERTING for o in self._outputs)

    def initial_state(self) -> list[Any]:
        try:
            return list(pool.call(self._threads, self.vm["initial_state"], ()))
        except Exception as error:
            raise _run_error(error) from None

    def call(
        self, values: Sequence[Any], state: Sequence[Any] = (), stream: int = 0
    ) -> tuple[list[Any], Sequence[Any]]:
        """The outputs and the new state. `stream` is the caller's.

        Small models spend most of their time here, so it is kept flat.
        """
        for stage, value in zip(self._stages, values):  # noqa: B905 - the keyword costs 0.2 µs
            # An array like the last one has passed every check already.
            if type(value) is np.ndarray and value.shape == stage.shape and value.dtype == stage.dtype:
                stage.array[...] = value
            else:
                self._restage(values, stream)
                break
        arguments = [*self._arguments, *state] if state else self._arguments
        try:
            if pool.caller.threads == self._threads:
                returned = self._main(*arguments)
            else:
                returned = pool.call(self._threads, self._main, arguments)
            if self._plain and isinstance(returned, tvm_ffi.Tensor) and not state:
                array = np.from_dlpack(returned)
                if array.nbytes < LARGE:
                    return [array.copy()], state
            results = as_results(returned, tvm_ffi.Array, len(self._outputs) + len(state))
            new_state = [self._kept(value) for value in results[len(self._outputs) :]]
            return self._handed_over(results, [*state, *new_state]), new_state
        except Exception as error:
            raise _run_error(error) from None
        finally:
            if self._borrowed:  # or the caller's arrays would live until the next call
                self._arguments, self._borrowed = [], []

    def _restage(self, values: Sequence[Any], stream: int) -> None:
        borrow = partial(tensors.borrowed, device=self._program.device, stream=stream)
        checked = self._inputs.checked(values, borrow)
        self._results_stay_on_gpu = not all(isinstance(value, np.ndarray) for value in checked)
        self._stream = stream
        streams.wait_for(stream)
        try:
            self._arguments = [self._argument(*pair) for pair in zip(self._stages, checked, strict=True)]
        except BaseException:
            self._borrowed = []
            for stage in self._stages:
                stage.shape = None
            raise

    def _argument(self, stage: _Stage, value: Value) -> Any:
        if not (self._program.borrows_inputs and type(value) is np.ndarray and stage.is_needless(value)):
            return stage.fill(value)
        stage.shape = None
        self._borrowed.append(tensors.as_tensor(value))
        return self._borrowed[-1]

    def _input_spans(self) -> list[tuple[int, int]]:
        return [*(_span(stage.memory) for stage in self._stages), *map(_span, self._borrowed)]

    def _kept(self, value: Any) -> Any:
        """A variable that was assigned an input must not change when the next input is staged."""
        if isinstance(value, tvm_ffi.Tensor) and _within(value, self._input_spans()):
            return tensors.copied(value, value.device)
        return value

    def _handed_over(self, results: Sequence[Any], state: Sequence[Any]) -> list[Any]:
        """Outputs that share memory with nothing. A large one is not copied unless it has to be."""
        outputs: list[Any] = []
        for position, spec in enumerate(self._outputs):
            value = results[position]
            if self._results_stay_on_gpu and spec.dtype not in ONLY_IN_NUMPY:
                outputs.append(gpu.result(value, spec.dtype, self._stream))
            elif self._program.on_gpu or spec.dtype in _NEED_CONVERTING:
                outputs.append(tensors.to_numpy(value, spec.dtype))
            else:
                array = np.from_dlpack(value)
                # Whether a small one is a view of the VM's own constants cannot be told.
                shared = array.nbytes < LARGE or self._is_shared(value, [*results[:position], *state])
                outputs.append(array.copy() if shared else array)
        if self._program.on_gpu:
            libraries.synchronize(self._program.device)
        return outputs

    def _is_shared(self, tensor: tvm_ffi.Tensor, others: Sequence[Any]) -> bool:
        spans = [_span(other) for other in others if isinstance(other, tvm_ffi.Tensor)]
        return _within(tensor, spans + self._input_spans() + self._program.weight_spans)


def _load(code: bytes) -> tvm_ffi.Module:
    try:
        return libraries.open_code(code)
    except RuntimeError as error:
        raise LoadError(f"The system cannot load the model's code: {error}") from error


def _span(tensor: tvm_ffi.Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.data_ptr() + tensors.size_in_bytes(tensor)


def _within(tensor: tvm_ffi.Tensor, spans: Sequence[tuple[int, int]]) -> bool:
    start, end = _span(tensor)
    return any(start < other_end and other_start < end for other_start, other_end in spans)


def _run_error(error: Exception) -> Error:
    if isinstance(error, Error):
        return error
    text = str(error)
    start, end = text.find(CHECK_OPEN), text.rfind(CHECK_CLOSE)
    if 0 <= start < end:
        return RunError(text[start + len(CHECK_OPEN) : end])
    if "bad_alloc" in text or "out of memory" in text or isinstance(error, MemoryError):
        return RunError("There is not enough memory to run the model on these inputs.")
    return RunError(f"The model failed on these inputs: {text}")
