"""From what a caller passes to checked values in the order of a model's inputs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import import_module
from typing import Any, TypeAlias

import numpy as np

from ..errors import UsageError
from .arrays import numpy_dtype
from .interface import TensorSpec
from .text import printable, suggest

# An array, or a tensor on a GPU.
Value: TypeAlias = Any
# Takes a DLPack tensor that is not in main memory, or raises a ValueError with a clause that says why not.
Borrow = Callable[[Any, str], Value]

_MAIN_MEMORY = (1, 3)  # DLPack's kDLCPU and kDLCUDAHost
# The kinds of Python number that each kind of dtype takes. As in TensorFlow, a float is no integer.
_TAKES = {"b": "b", "i": "iu", "u": "iu", "f": "iuf", "c": "iufc"}


def describe(spec: TensorSpec) -> str:
    return printable(f"{spec.dtype}[{', '.join('?' if dim is None else str(dim) for dim in spec.shape)}]")


def as_default(array: np.ndarray) -> tuple[tuple[int, ...], tuple[str, ...]]:
    return array.shape, tuple(
        part.hex() for part in (array.flat if array.dtype == object else [array.tobytes()])
    )


def default_of(spec: TensorSpec) -> np.ndarray:
    assert spec.default
    shape, parts = spec.default[0], [*map(bytes.fromhex, spec.default[1])]
    flat = (
        np.array(parts, object)
        if spec.dtype == "string"
        else np.frombuffer(parts[0], numpy_dtype(spec.dtype))
    )
    return flat.reshape(shape)


def _on_cpu_only(value: Any, dtype: str) -> Value:
    raise ValueError("is on another device than the model, which runs on the CPU")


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
        keys: dict[int, str] = {}
        for name, value in named.items():
            position = self._position(name)
            # A signature may give one tensor two keys, and its clients then send both.
            is_other_key = keys.setdefault(position, _bare(name)) != _bare(name)
            if position in values and not (is_other_key and np.array_equal(values[position], value)):
                raise UsageError(f"The input {self.specs[position].name!r} was passed twice.")
            values[position] = value
        values |= {
            i: default_of(spec) for i, spec in enumerate(self.specs) if spec.default and i not in values
        }
        if missing := [repr(spec.name) for i, spec in enumerate(self.specs) if i not in values]:
            raise UsageError(f"No value was passed for {', '.join(missing)}. {self._listing()}")
        return [values[i] for i in range(len(self.specs))]

    def checked(self, values: Iterable[Any], borrow: Borrow = _on_cpu_only) -> list[Value]:
        converted = [_convert(spec, value, borrow) for spec, value in zip(self.specs, values, strict=True)]
        named_dims: dict[str, tuple[int, str]] = {}
        for spec, value in zip(self.specs, converted, strict=True):
            _check_shape(spec, value.shape, named_dims)
        return converted

    def _position(self, name: Any) -> int:
        if isinstance(name, str) and _bare(name) in self._positions:
            return self._positions[_bare(name)]
        hint = suggest(str(name), self._positions)
        raise UsageError(f"There is no input called {name!r}.{hint} {self._listing()}")

    def _listing(self) -> str:
        listed = ", ".join(f"{spec.name!r} {describe(spec)}" for spec in self.specs)
        return f"The model takes {listed or 'no inputs'}."


def checked_state(specs: Sequence[TensorSpec], arrays: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Values for some variables, as contiguous arrays."""
    if not isinstance(arrays, Mapping):
        raise UsageError(f"set_state takes a dict of arrays by name, not {type(arrays).__name__}.")
    by_name = {spec.name: spec for spec in specs}
    if unknown := [name for name in arrays if name not in by_name]:
        listed = ", ".join(map(repr, by_name)) or "none"
        raise UsageError(f"The model writes no variable called {unknown[0]!r}. It writes {listed}.")
    try:
        checked = Inputs([by_name[name] for name in arrays]).checked(arrays.values())
    except UsageError as error:
        raise UsageError(str(error).replace("The input", "The variable", 1)) from None
    return {
        name: np.asarray(value, numpy_dtype(by_name[name].dtype), order="C")
        for name, value in zip(arrays, checked, strict=True)
    }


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


def _convert(spec: TensorSpec, value: Any, borrow: Borrow) -> Value:
    if spec.dtype == "string":
        return as_strings(spec, value)
    if not isinstance(value, np.ndarray):
        if hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] not in _MAIN_MEMORY:
            try:
                return borrow(value, spec.dtype)
            except ValueError as error:
                raise _mismatch(spec, str(error)) from None
        value = _array(spec, value)
    if (dtype := numpy_dtype(spec.dtype)) != value.dtype and value.dtype.newbyteorder("=") != dtype:
        raise _mismatch(spec, f"is {value.dtype}. Convert it with .astype({spec.dtype!r})")
    return value


def _array(spec: TensorSpec, value: Any) -> np.ndarray:
    """Anything but Python's own numbers keeps the dtype that it has."""
    try:
        if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
            return _from_dlpack(value)
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError, BufferError) as error:
        raise _mismatch(spec, f"is no array ({error})") from error
    first = value
    while isinstance(first, list | tuple) and first:
        first = first[0]
    return array if hasattr(first, "dtype") else _from_python(spec, array)


def _from_dlpack(value: Any) -> np.ndarray:
    """NumPy itself takes no bfloat16."""
    is_bfloat16 = str(getattr(value, "dtype", "")).endswith("bfloat16")
    return (
        import_module(".vm.tensors", __package__).from_dlpack(value) if is_bfloat16 else np.from_dlpack(value)
    )


def _from_python(spec: TensorSpec, array: np.ndarray) -> np.ndarray:
    dtype = numpy_dtype(spec.dtype)
    if array.size and array.dtype.kind not in _TAKES.get(dtype.kind, _TAKES["f"]):
        raise _mismatch(spec, f"holds a Python {type(array.item(0)).__name__}")
    with np.errstate(over="ignore"):
        converted = array.astype(dtype)
    if dtype.kind in "iu" and not np.array_equal(converted, array):
        raise _mismatch(spec, "holds a number beyond that type's range")
    return converted


def as_strings(spec: TensorSpec, value: Any) -> np.ndarray:
    """An array of `bytes`."""
    array = np.asarray(value.numpy() if hasattr(value, "numpy") else value, dtype=object)
    items = array.ravel().tolist()
    if {*map(type, items)} <= {bytes}:
        return array
    return np.fromiter((_as_bytes(spec, item) for item in items), object, array.size).reshape(array.shape)


def _as_bytes(spec: TensorSpec, item: Any) -> bytes:
    if not isinstance(item, str | bytes):
        raise _mismatch(spec, f"holds a {type(item).__name__}")
    try:
        return item.encode() if isinstance(item, str) else bytes(item)
    except UnicodeEncodeError:
        raise _mismatch(spec, "holds a lone surrogate, which UTF-8 cannot encode") from None
