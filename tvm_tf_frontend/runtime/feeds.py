"""From what a caller passes to checked values in the order of a model's inputs."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import tvm_ffi

from ..errors import UsageError
from .interface import TensorSpec
from .text import printable
from .vm import tensors

# An array, or a tensor on a GPU.
Value: TypeAlias = np.ndarray | tvm_ffi.Tensor

_MAIN_MEMORY = (tvm_ffi.DLDeviceType.kDLCPU, tvm_ffi.DLDeviceType.kDLCUDAHost)
# The kinds of Python number that each kind of dtype takes. As in TensorFlow, a float is no integer.
_TAKES = {"b": "b", "i": "iu", "u": "iu", "f": "iuf", "c": "iufc"}


def describe(spec: TensorSpec) -> str:
    return printable(f"{spec.dtype}[{', '.join('?' if dim is None else str(dim) for dim in spec.shape)}]")


class Inputs:
    def __init__(self, specs: Sequence[TensorSpec]) -> None:
        self.specs = specs
        # An input's own name wins over another's alias.
        self._positions = {_bare(alias): i for i, spec in enumerate(specs) for alias in spec.aliases}
        self._positions |= {_bare(spec.name): i for i, spec in enumerate(specs)}

    def in_order(self, positional: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        if not isinstance(named, Mapping):
            raise UsageError(
                f"run takes a dict of inputs by name, not {type(named).__name__}. "
                f"To pass them by position, call the model itself. {self._listing()}"
            )
        if len(positional) > len(self.specs):
            raise UsageError(f"{len(positional)} inputs were passed. {self._listing()}")
        values = dict(enumerate(positional))
        for name, value in named.items():
            position = self._position(name)
            if position in values:
                raise UsageError(f"The input {self.specs[position].name!r} was passed twice.")
            values[position] = value
        if missing := [repr(spec.name) for i, spec in enumerate(self.specs) if i not in values]:
            raise UsageError(f"No value was passed for {', '.join(missing)}. {self._listing()}")
        return [values[i] for i in range(len(self.specs))]

    def checked(self, values: Iterable[Any], device: tvm_ffi.Device) -> list[Value]:
        converted = [_convert(spec, value, device) for spec, value in zip(self.specs, values, strict=True)]
        named_dims: dict[str, tuple[int, str]] = {}
        for spec, value in zip(self.specs, converted, strict=True):
            _check_shape(spec, value.shape, named_dims)
        return converted

    def _position(self, name: Any) -> int:
        if isinstance(name, str) and _bare(name) in self._positions:
            return self._positions[_bare(name)]
        nearest = difflib.get_close_matches(str(name), list(self._positions), 1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise UsageError(f"There is no input called {name!r}.{hint} {self._listing()}")

    def _listing(self) -> str:
        listed = ", ".join(f"{spec.name!r} {describe(spec)}" for spec in self.specs)
        return f"The model takes {listed or 'no inputs'}."


def _bare(name: str) -> str:
    return name.removesuffix(":0")


def _mismatch(spec: TensorSpec, problem: str) -> UsageError:
    return UsageError(f"The input {spec.name!r} must be {describe(spec)}, but {problem}.")


def _check_shape(spec: TensorSpec, shape: Sequence[int], named_dims: dict[str, tuple[int, str]]) -> None:
    if len(shape) != len(spec.shape):
        raise _mismatch(spec, f"has shape {list(shape)}: rank {len(shape)}, not {len(spec.shape)}")
    for axis, (size, expected) in enumerate(zip(shape, spec.shape, strict=True)):
        if isinstance(expected, str):
            first, where = named_dims.setdefault(expected, (size, spec.name))
            if size != first:
                raise _mismatch(spec, f"has shape {list(shape)}, and {expected!r} is {first} in {where!r}")
        elif expected is not None and size != expected:
            raise _mismatch(spec, f"has shape {list(shape)}: dim {axis} is {size}, not {expected}")


def _convert(spec: TensorSpec, value: Any, device: tvm_ffi.Device) -> Value:
    if spec.dtype == "string":
        return _strings(spec, value)
    if not isinstance(value, np.ndarray):
        if hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] not in _MAIN_MEMORY:
            return _on_device(spec, value, device)
        value = _array(spec, value)
    if value.dtype != spec.dtype and value.dtype.newbyteorder("=") != spec.dtype:
        raise _mismatch(spec, f"is {value.dtype}. Convert it with .astype({spec.dtype!r})")
    return value


def _array(spec: TensorSpec, value: Any) -> np.ndarray:
    """Anything but Python's own numbers keeps the dtype that it has."""
    try:
        if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
            tensor = tvm_ffi.from_dlpack(value)
            return tensors.as_array(tensor) if str(tensor.dtype) == "bfloat16" else np.from_dlpack(value)
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError, BufferError) as error:
        raise _mismatch(spec, f"is no array ({error})") from error
    first = value
    while isinstance(first, list | tuple) and first:
        first = first[0]
    return array if hasattr(first, "dtype") else _from_python(spec, array)


def _from_python(spec: TensorSpec, array: np.ndarray) -> np.ndarray:
    dtype = np.dtype(spec.dtype)
    if array.size and array.dtype.kind not in _TAKES.get(dtype.kind, _TAKES["f"]):
        raise _mismatch(spec, f"holds a Python {type(array.item(0)).__name__}")
    with np.errstate(over="ignore"):
        converted = array.astype(dtype)
    if dtype.kind in "iu" and not np.array_equal(converted, array):
        raise _mismatch(spec, "holds a number beyond that type's range")
    return converted


def _strings(spec: TensorSpec, value: Any) -> np.ndarray:
    array = np.array(value.numpy() if hasattr(value, "numpy") else value, dtype=object)
    for index, item in np.ndenumerate(array):
        if not isinstance(item, str | bytes):
            raise _mismatch(spec, f"holds a {type(item).__name__}")
        array[index] = item.encode() if isinstance(item, str) else bytes(item)
    return array


def _on_device(spec: TensorSpec, value: Any, device: tvm_ffi.Device) -> tvm_ffi.Tensor:
    if tuple(value.__dlpack_device__()) != (device.dlpack_device_type(), device.index):
        raise _mismatch(spec, f"is on another device than the model, which runs on {device}")
    if spec.dtype in tensors.ONLY_IN_NUMPY:
        raise _mismatch(spec, "is on a GPU. TVM has no such dtype, so pass it as a NumPy array")
    default_stream = 1  # Naming our stream makes the producer finish its work on the tensor first.
    tensor = tvm_ffi.from_dlpack(value.__dlpack__(stream=default_stream))
    if not tensor.is_contiguous():
        raise _mismatch(spec, "is not contiguous, as a tensor on a GPU has to be")
    if str(tensor.dtype) != spec.dtype:
        raise _mismatch(spec, f"is {tensor.dtype}")
    return tensor
