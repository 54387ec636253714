"""Inputs and outputs: read and written."""

import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import LoadError, UsageError
from ..runtime.feeds import Inputs
from ..runtime.files import atomic_writer
from ..runtime.interface import TensorSpec

_HOW_TO_WRITE = "Write one with numpy.savez(path, name=array)"


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """The arrays of an .npz file by name, or the one array of an .npy file as `arr_0`."""
    try:
        with open(path, "rb") as file:
            loaded = np.load(file, allow_pickle=False)
            arrays = {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise LoadError(f"Cannot read '{path}': {error.strerror or error}.") from None
    # NumPy, zipfile and the decompressors raise errors of almost any type for a damaged file.
    except Exception as error:
        raise LoadError(f"'{path}' {_problem(error)}.") from None
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray):
            raise LoadError(f"'{path}' holds {name!r}, which is not an array. {_HOW_TO_WRITE}.")
        if array.dtype.kind == "U" and not _is_text(array):
            raise LoadError(f"'{path}' holds strings in {name!r} that are not Unicode. Save them as bytes.")
    return arrays


def _problem(error: Exception) -> str:
    if isinstance(error, MemoryError | OverflowError):
        return "declares an array that is too large for this machine's memory"
    if "Object arrays" in str(error):
        return "holds Python objects, which are never unpickled. Save strings with dtype 'S' or 'U'"
    return f"is not a whole .npz or .npy file. {_HOW_TO_WRITE}"


def _is_text(array: np.ndarray) -> bool:
    try:
        array.tobytes().decode("utf-32-be" if array.dtype.str[0] == ">" else "utf-32-le")
    except UnicodeDecodeError:
        return False
    return True


def match_inputs(arrays: Mapping[str, np.ndarray], specs: Sequence[TensorSpec]) -> dict[str, np.ndarray]:
    """The arrays of a file as feeds: by name, or in order where they are `arr_0` and so on."""
    names = [spec.name for spec in specs]
    is_positional = list(arrays) == [f"arr_{i}" for i in range(len(arrays))] and not set(arrays) & set(names)
    values = Inputs(specs).in_order(*((list(arrays.values()), {}) if is_positional else ((), arrays)))
    return {spec.name: _as_fed(spec, value) for spec, value in zip(specs, values, strict=True)}


def samples(path: Path, specs: Sequence[TensorSpec]) -> Iterator[dict[str, np.ndarray]]:
    """An array has one axis more than its input, or is cut into batches. One batch serves every sample."""
    given = match_inputs(read_arrays(path), specs)
    cut = {spec.name: _batches(path, given[spec.name], spec) for spec in specs}
    counts = {len(batches) for batches in cut.values()} - {1} or {1}
    if len(counts) > 1 or 0 in counts:
        listed = ", ".join(f"{len(batches)} of {name!r}" for name, batches in cut.items())
        raise UsageError(
            f"'{path}' must hold as many samples of each input, and at least one, but has {listed}."
        )
    return ({name: batches[k % len(batches)] for name, batches in cut.items()} for k in range(*counts))


def _batches(path: Path, array: np.ndarray, spec: TensorSpec) -> Any:
    if array.ndim == len(spec.shape) + 1:
        return array
    if array.ndim != len(spec.shape) or not spec.shape:
        return [array]
    size = spec.shape[0] if isinstance(spec.shape[0], int) and spec.shape[0] else 1
    if len(array) % size:
        raise UsageError(
            f"'{path}' has {len(array)} rows of {spec.name!r}, which takes them {size} at a time."
        )
    return array.reshape(len(array) // size, size, *array.shape[1:])


def _as_fed(spec: TensorSpec, array: np.ndarray) -> np.ndarray:
    """NumPy's files know neither of these dtypes."""
    if spec.dtype == "string" and array.dtype.kind in "SU":
        return (np.char.encode(array, "utf-8") if array.dtype.kind == "U" else array).astype(object)
    if spec.dtype == "bfloat16" and array.dtype == "V2":
        return array.view(spec.dtype)
    return array.astype(spec.dtype) if spec.dtype == "bfloat16" and array.dtype == np.float32 else array


def check_output_names(path: Path, names: Iterable[str]) -> None:
    """zipfile cuts a name at its first NUL, and fails on one that is too long."""
    for name in names:
        if "\0" in name or len(f"{name}.npy".encode()) > 0xFFFF:
            raise UsageError(
                f"Cannot write '{path}': it cannot hold an array called {name!r:.80}. Use --json."
            )


def write_outputs(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    # numpy.savez takes names as keywords, and so mistakes an output called `file` for its own argument.
    with atomic_writer(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, _storable(np.asarray(array)), allow_pickle=False)


def _storable(array: np.ndarray) -> np.ndarray:
    if array.dtype == object:
        return np.array(array.tolist(), "S").reshape(array.shape)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def check_inputs(feeds: Mapping[str, np.ndarray], specs: Sequence[TensorSpec]) -> None:
    Inputs(specs).checked(feeds.values())
