"""DLPack tensors on the GPU, in and out of a model. Nothing here follows an address."""

import ctypes
from collections.abc import Sequence
from functools import partial
from threading import get_ident
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from ..arrays import numpy_dtype
from ..interface import Signature, TensorSpec
from . import abi, dlpack, streams
from .session import NOT_STAGED, Session, stage

if TYPE_CHECKING:
    from .engine import NativeEngine

# DLPack's numbers.
_CPU, CUDA = (1, 0), (2, 0)
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_BOOL = 6


def tensor_in(capsule: Any) -> abi.DLTensor:
    if streams.is_capsule(capsule, b"dltensor_versioned"):
        return abi.ManagedTensor.from_address(streams.contents(capsule, b"dltensor_versioned")).tensor
    return abi.DLTensor.from_address(streams.contents(capsule, b"dltensor"))


class Device(str):
    """A GPU's name. It equals any device that prints the same, such as TVM's."""

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return str(self) == str(other)

    def __ne__(self, other: object) -> bool:
        return not self == other


class GpuMemory(Protocol):
    """Owns a tensor's elements."""

    tensor: Any

    def array(self, dtype: np.dtype) -> np.ndarray:
        """It has their address and keeps them alive, but must never be read."""

    def download(self, dtype: np.dtype) -> np.ndarray: ...

    def share(self, stream: int) -> None:
        """Work on this stream may still use them when they are freed."""


class _Output(dlpack.Output):
    def download(self, dtype: np.dtype) -> np.ndarray:
        array = np.empty(self.tensor.shape[: self.tensor.ndim], dtype)
        target, source = ctypes.c_void_p(array.ctypes.data), ctypes.c_void_p(self.tensor.data)
        self._code.check(self._code.functions.ttf_cuda_copy(target, source, ctypes.c_size_t(array.nbytes)))
        return array

    def share(self, stream: int) -> None:
        if share := getattr(self._code.functions, "ttf_cuda_share", None):  # Earlier releases lack it.
            share(ctypes.c_void_p(self._address), ctypes.c_void_p(stream))


class GpuTensor:
    """An output that has stayed on the GPU. Any library's `from_dlpack` takes it without a copy."""

    def __init__(self, memory: GpuMemory, dtype: np.dtype) -> None:
        self._memory = memory
        self.shape, self.dtype = tuple(memory.tensor.shape[: memory.tensor.ndim]), dtype

    @property
    def device(self) -> Device:
        return Device(f"cuda:{self._memory.tensor.device_id}")

    def numpy(self) -> np.ndarray:
        """A copy in main memory."""
        return self._memory.download(self.dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return CUDA[0], self._memory.tensor.device_id

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        """The GPU has finished with the tensor, so no stream needs to wait."""
        own = self.__dlpack_device__()
        device = own if dl_device is None else tuple(dl_device)
        # NumPy exports no bfloat16.
        plain = np.dtype(np.uint16) if self.dtype.kind == "V" else self.dtype
        if device == _CPU and copy is not False:
            array = self.numpy().view(plain)
        elif device == own and not copy:
            array = self._memory.array(plain)
            if stream != streams.UNORDERED:
                self._memory.share(stream or streams.DEFAULT)
        else:
            raise BufferError(f"The tensor can only be shared on {self.device}, or copied to main memory.")
        # NumPy's capsule has a deleter that any thread may call, which Python code could not be.
        capsule = array.__dlpack__(max_version=max_version)
        tensor = tensor_in(capsule)
        (tensor.device_type, tensor.device_id), tensor.dtype = device, self._memory.tensor.dtype
        return capsule

    def __repr__(self) -> str:
        return f"<GpuTensor {self.dtype}{list(self.shape)} on {self.device}>"


class _Borrowed(NamedTuple):
    """The capsule is not consumed, so freeing it releases the tensor."""

    capsule: Any
    tensor: abi.DLTensor
    shape: Sequence[int]


def capsule_of(value: Any, device: int, stream: int) -> Any:
    """For a call on this GPU and stream. A ValueError has a clause that says why there is none."""
    if tuple(value.__dlpack_device__()) != (CUDA[0], device):
        raise ValueError(f"is on another device than the model, which runs on cuda:{device}")
    try:
        # A call ends before it lets go of its inputs.
        return streams.export(value, streams.UNORDERED if isinstance(value, GpuTensor) else stream)
    except (BufferError, RuntimeError) as error:
        raise ValueError(f"cannot be shared through DLPack ({error})") from error


def _borrow(value: Any, dtype: str, device: int, stream: int) -> _Borrowed:
    capsule = capsule_of(value, device, stream)
    tensor = tensor_in(capsule)
    if (given := _dtype_name(tensor.dtype)) != numpy_dtype(dtype).name:
        raise ValueError(f"is {given}")
    shape = tensor.shape[: tensor.ndim]
    if tensor.strides and not _is_row_major(
        shape, (ctypes.c_int64 * tensor.ndim).from_address(tensor.strides)
    ):
        raise ValueError("is not contiguous, as a tensor on a GPU has to be")
    return _Borrowed(capsule, tensor, shape)


def _dtype_name(dtype: int) -> str:
    code, bits = dtype & 0xFF, dtype >> 8 & 0xFF
    if code in _KINDS:
        return f"{_KINDS[code]}{bits}"
    return "bool" if code == _BOOL else f"of DLPack's type {code}"


def _is_row_major(shape: Sequence[int], strides: Any) -> bool:
    expected = 1
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size != 1 and stride != expected:
            return 0 in shape
        expected *= size
    return True


def _may_be_on_gpu(value: Any) -> bool:
    return not isinstance(value, np.ndarray) and hasattr(value, "__dlpack_device__")


class GpuSession(Session):
    """If any input is on the GPU, the outputs stay there."""

    def __init__(self, engine: "NativeEngine", signature: Signature) -> None:
        super().__init__(engine, signature)
        self._device = engine.device
        self._run_on = getattr(engine.code.functions, "ttf_call_on", None)  # Earlier releases lack it.

    def call(self, values: Sequence[Any]) -> list[Any]:
        if not any(map(_may_be_on_gpu, values)):
            return super().call(values)
        stream = streams.of_caller(values, self._device)
        checked = self._inputs.checked(values, partial(_borrow, device=self._device, stream=stream))
        if not any(isinstance(value, _Borrowed) for value in checked):
            return super().call(checked)
        try:
            return self._call_on_gpu(checked, stream)
        finally:
            self._handles.clear()

    def _call_on_gpu(self, checked: Sequence[Any], stream: int) -> list[Any]:
        pairs = zip(self._inputs.specs, checked, strict=True)
        inputs = [value if isinstance(value, _Borrowed) else stage(spec, value) for spec, value in pairs]
        self._staged = [NOT_STAGED] * len(inputs)
        self._tensors[:] = [*map(self._described, inputs)]
        if get_ident() != self._caller:
            self._adopt_caller()
        request = abi.Request.from_buffer_copy(self.request)
        request.buffers = None
        if status := self._run_request(request, stream):
            raise self._raised.pop() if self._raised else self._code.error(status)
        results = [_Output(address or 0, self._code) for address in self._results]
        return [*map(self._gpu_output, self._outputs, results)]

    def _run_request(self, request: abi.Request, stream: int) -> int:
        if self._run_on:
            return self._run_on(ctypes.byref(request), ctypes.c_void_p(stream))
        streams.wait_for(stream)
        return self._run(ctypes.byref(request))

    def _described(self, value: _Borrowed | np.ndarray) -> abi.DLTensor:
        return value.tensor if isinstance(value, _Borrowed) else dlpack.describe(value)

    def _gpu_output(self, spec: TensorSpec, result: Any) -> Any:
        if result.tensor.dtype in (dlpack.HANDLE, dlpack.STRING):
            return self._output(spec, None, result)
        return GpuTensor(result, numpy_dtype(spec.dtype))
