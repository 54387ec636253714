"""DLPack tensors on the GPU, in and out of a model. Nothing here follows an address."""

import ctypes
from collections.abc import Sequence
from threading import get_ident
from typing import Any, NamedTuple

import numpy as np

from ..arrays import numpy_dtype
from ..interface import TensorSpec
from . import abi, dlpack
from .session import NOT_STAGED, Session, stage

# DLPack's numbers.
_CPU, CUDA, _DEFAULT_STREAM = (1, 0), (2, 0), 1
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_BOOL = 6

_is_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_contents = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def tensor_in(capsule: Any) -> abi.DLTensor:
    if _is_capsule(capsule, b"dltensor_versioned"):
        return abi.ManagedTensor.from_address(_contents(capsule, b"dltensor_versioned")).tensor
    return abi.DLTensor.from_address(_contents(capsule, b"dltensor"))


class Device(str):
    """A GPU's name. It equals any device that prints the same, such as TVM's."""

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return str(self) == str(other)

    def __ne__(self, other: object) -> bool:
        return not self == other


class GpuTensor:
    """An output that has stayed on the GPU. Any library's `from_dlpack` takes it without a copy."""

    device = Device("cuda:0")

    def __init__(self, output: dlpack.Output, dtype: np.dtype, code: abi.Code) -> None:
        self._output, self._code = output, code
        self.shape, self.dtype = tuple(output.tensor.shape[: output.tensor.ndim]), dtype

    def numpy(self) -> np.ndarray:
        """A copy in main memory."""
        array = np.empty(self.shape, self.dtype)
        target, source = ctypes.c_void_p(array.ctypes.data), ctypes.c_void_p(self._output.tensor.data)
        self._code.check(self._code.functions.ttf_cuda_copy(target, source, ctypes.c_size_t(array.nbytes)))
        return array

    def __dlpack_device__(self) -> tuple[int, int]:
        return CUDA

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        """The GPU has finished with the tensor, so no stream needs to wait."""
        device = CUDA if dl_device is None else tuple(dl_device)
        # NumPy exports no bfloat16.
        plain = np.dtype(np.uint16) if self.dtype.kind == "V" else self.dtype
        if device == _CPU and copy is not False:
            array = self.numpy().view(plain)
        elif device == CUDA and not copy:
            array = self._output.array(plain)
        else:
            raise BufferError("The tensor can only be shared on cuda:0, or copied to main memory.")
        # NumPy's capsule has a deleter that any thread may call, which Python code could not be.
        capsule = array.__dlpack__(max_version=max_version)
        tensor = tensor_in(capsule)
        (tensor.device_type, tensor.device_id), tensor.dtype = device, self._output.tensor.dtype
        return capsule

    def __repr__(self) -> str:
        return f"<GpuTensor {self.dtype}{list(self.shape)} on {self.device}>"


class _Borrowed(NamedTuple):
    """The capsule is not consumed, so freeing it releases the tensor."""

    capsule: Any
    tensor: abi.DLTensor
    shape: Sequence[int]


def _borrow(value: Any, dtype: str) -> _Borrowed:
    if tuple(value.__dlpack_device__()) != CUDA:
        raise ValueError(f"is on another device than the model, which runs on {GpuTensor.device}")
    try:
        # Naming our stream makes the producer finish its work on the tensor first.
        capsule = value.__dlpack__(stream=_DEFAULT_STREAM)
    except (BufferError, RuntimeError) as error:
        raise ValueError(f"cannot be shared through DLPack ({error})") from error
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

    def call(self, values: Sequence[Any]) -> list[Any]:
        if not any(map(_may_be_on_gpu, values)):
            return super().call(values)
        checked = self._inputs.checked(values, _borrow)
        if not any(isinstance(value, _Borrowed) for value in checked):
            return super().call(checked)
        try:
            return self._call_on_gpu(checked)
        finally:
            self._handles.clear()

    def _call_on_gpu(self, checked: Sequence[Any]) -> list[Any]:
        pairs = zip(self._inputs.specs, checked, strict=True)
        inputs = [value if isinstance(value, _Borrowed) else stage(spec, value) for spec, value in pairs]
        self._staged = [NOT_STAGED] * len(inputs)
        self._tensors[:] = [*map(self._described, inputs)]
        if get_ident() != self._caller:
            self._adopt_caller()
        request = abi.Request.from_buffer_copy(self.request)
        request.buffers = None
        if status := self._run(ctypes.byref(request)):
            raise self._raised.pop() if self._raised else self._code.error(status)
        return [*map(self._gpu_output, self._outputs, self._take_results())]

    def _described(self, value: _Borrowed | np.ndarray) -> abi.DLTensor:
        return value.tensor if isinstance(value, _Borrowed) else dlpack.describe(value)

    def _gpu_output(self, spec: TensorSpec, result: Any) -> Any:
        if result.tensor.dtype in (dlpack.HANDLE, dlpack.STRING):
            return self._output(spec, None, result)
        return GpuTensor(result, numpy_dtype(spec.dtype), self._code)
