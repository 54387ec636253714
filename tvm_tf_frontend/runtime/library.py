"""A compiled model's code, weights and manifest, and the one file that holds them.

    shared library | weights | manifest (JSON) | footer

The system's loader ignores what follows a library, so the weights never pass through a linker.
"""

import json
import math
import mmap
import os
import struct
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from io import BufferedReader
from typing import Any

import numpy as np

from ..errors import LoadError, UsageError
from . import arrays, strings
from .files import atomic_writer
from .interface import Interface
from .machine import Machine

FORMAT = 1
NEEDS_NATIVE = (
    "needs native host code, and this model runs on TVM's VM: it was saved by an earlier release or compiled "
    "without a C compiler, or it calls a packed function"
)

# A smaller file is read, and not mapped.
_WORTH_MAPPING = 1 << 20
# A larger file may hold tables of which little is read.
_WORTH_POPULATING = 64 << 20
_MAGIC = b"TVM-TF\r\n"
# The footer: the sizes of the code and of the manifest; then the CRC-32 up to here, the format, the magic.
_SIZES, _SEAL = struct.Struct("<QQ"), struct.Struct("<II8s")
_CODE_MAGICS = (b"\x7fELF", b"\xcf\xfa\xed\xfe")

Path = str | os.PathLike[str]


@dataclass(frozen=True)
class Manifest:
    interface: Interface
    target: dict[str, Any]
    machine: Machine
    # Kernel name -> {"nodes": the TensorFlow nodes that it computes, "flops": int or None}.
    kernels: dict[str, dict[str, Any]]
    tvm_version: str
    format: int = FORMAT
    # Whether the code can read an array where NumPy keeps it, and never writes to one.
    borrows_inputs: bool = False
    # Whether the library has native host code and the C API, or else bytecode for TVM's VM.
    is_native: bool = False
    # If it is native, for each variable the `weight` that is its first value, and that value's `shape`.
    # For strings those are of the spans, and `heap` has the same two.
    initial_state: tuple[dict[str, Any], ...] = ()
    # What was rounded on request: `weights`, `activations` (None, "static" or "dynamic") and `keep_float`.
    quantisation: dict[str, Any] | None = None


class Library:
    def __init__(
        self,
        manifest: Manifest,
        weights: Sequence[np.ndarray],
        code: bytes | Callable[[], bytes],
        executable: Any = None,
    ) -> None:
        """`code` may be a function that links it. A VM's `executable` in memory is run in its stead."""
        self.manifest = manifest
        self.weights = weights
        self._code = code
        self.executable = executable

    @property
    def code(self) -> bytes:
        if callable(self._code):
            self._code = self._code()
        return self._code

    def manifest_text(self, offsets: Sequence[int] | None = None) -> bytes:
        """`offsets` are those of the weights in a file."""
        table = [
            {"dtype": weight.dtype.name, "shape": weight.shape, "offset": offset}
            for weight, offset in zip(self.weights, offsets or [0] * len(self.weights), strict=True)
        ]
        return json.dumps({**vars(self.manifest), "weights": table}, default=vars).encode()

    def starting_from(self, state: Mapping[str, np.ndarray]) -> "Library":
        """With other first values of the variables. Each has a weight to itself."""
        if state and not self.manifest.is_native:
            raise UsageError(f"Saving the state {NEEDS_NATIVE}.")
        weights = list(self.weights)

        def store(entry: dict[str, Any], value: np.ndarray) -> dict[str, Any]:
            if value.dtype == object:
                spans, heap = strings.pack(value)
                return {**store(entry, spans), "heap": store(entry["heap"], heap)}
            weights[entry["weight"]] = arrays.as_bytes(value)
            return {**entry, "shape": value.shape}

        entries = tuple(map(store, self.manifest.initial_state, state.values()))
        return Library(replace(self.manifest, initial_state=entries), weights, self._code)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self.manifest, self.weights, self.code)

    def write(self, path: Path) -> None:
        with atomic_writer(path) as file:
            file.writelines(self.chunks())

    def chunks(self) -> Iterator[bytes | memoryview]:
        """The saved file. The weights are not copied."""
        checksum = 0
        for part in self._parts(self.code):
            yield part
            checksum = zlib.crc32(part, checksum)
        yield _SEAL.pack(checksum, FORMAT, _MAGIC)

    def _parts(self, code: bytes) -> Iterator[bytes | memoryview]:
        yield code
        position, offsets = len(code), []
        for weight in self.weights:
            padding = -position % arrays.ALIGNMENT
            yield bytes(padding)
            yield arrays.as_bytes(weight).data
            offsets.append(position + padding)
            position += padding + weight.nbytes
        manifest = self.manifest_text(offsets)
        yield manifest
        yield _SIZES.pack(len(code), len(manifest))

    @classmethod
    def read(cls, path: Path) -> "Library":
        """Read and check a saved model. None of its code is run."""
        try:
            with open(path, "rb") as file:
                return _read(file)
        except OSError as error:
            raise LoadError(f"Cannot read {os.fspath(path)}: {error.strerror}.") from error
        except _Unreadable as error:
            raise LoadError(f"{os.fspath(path)} {error}.") from None


def is_library(path: Path) -> bool:
    """Whether the file holds native code, as a saved model does even when it is cut short."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        return file.read(4) in _CODE_MAGICS


class _Unreadable(Exception):
    """The rest of a sentence about the file."""


def _read(file: BufferedReader) -> Library:
    size, checksum = _read_seal(file)
    if _checksum(file, size) != checksum:
        raise _Unreadable("is damaged: its checksum does not match. Copy or compile it again")
    end = file.seek(size - _SIZES.size)
    code_size, manifest_size = _SIZES.unpack(file.read(_SIZES.size))
    file.seek(end - manifest_size)
    fields = json.loads(file.read(manifest_size))
    manifest = _manifest(fields)
    if manifest.is_native and size >= _WORTH_MAPPING:
        # One call maps all pages in less time than the first run's faults would.
        flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0) * (size <= _WORTH_POPULATING)
        content = np.frombuffer(mmap.mmap(file.fileno(), size, flags, mmap.PROT_READ), np.uint8)
    else:
        file.seek(0)
        file.readinto((content := arrays.aligned_bytes(size)).data)
    weights = [_weight(content, **entry) for entry in fields["weights"]]
    return Library(manifest, weights, content[:code_size].tobytes())


def _checksum(file: BufferedReader, size: int) -> int:
    """Through a small buffer, so that weights which are never used take no memory."""
    checksum = file.seek(0)
    while part := file.read(min(size - file.tell(), 1 << 16)):
        checksum = zlib.crc32(part, checksum)
    return checksum


def _read_seal(file: BufferedReader) -> tuple[int, int]:
    """The size and the checksum of what comes before the seal."""
    is_code = file.read(4) in _CODE_MAGICS
    size = file.seek(0, os.SEEK_END) - _SEAL.size
    file.seek(max(size, 0))
    seal = file.read()
    if size < _SIZES.size or not seal.endswith(_MAGIC):
        if is_code:
            raise _Unreadable("has no manifest: it is truncated, stripped, or another program's library")
        raise _Unreadable("is not a compiled model. Make one with `tvm-tf compile` or `Model.save`")
    checksum, version, _ = _SEAL.unpack(seal)
    if version != FORMAT:
        raise _Unreadable(f"is in format {version}, and this release reads format {FORMAT}. Compile it again")
    return size, checksum


def _manifest(fields: dict[str, Any]) -> Manifest:
    machine = fields["machine"]
    return Manifest(
        interface=Interface.from_json(json.dumps(fields["interface"])),
        target=fields["target"],
        machine=Machine(machine["architecture"], tuple(machine["features"]), machine["device"]),
        kernels=fields["kernels"],
        tvm_version=fields["tvm_version"],
        format=fields["format"],
        borrows_inputs=fields.get("borrows_inputs", False),
        is_native=fields.get("is_native", False),
        initial_state=tuple(fields.get("initial_state", ())),
        quantisation=fields.get("quantisation"),
    )


def _weight(content: np.ndarray, dtype: str, shape: Sequence[int], offset: int) -> np.ndarray:
    size = math.prod(shape) * arrays.numpy_dtype(dtype).itemsize
    return content[offset : offset + size].view(dtype).reshape(shape)


def _unpickle(manifest: Manifest, weights: Sequence[np.ndarray], code: bytes) -> Library:
    return Library(manifest, [*map(arrays.aligned_copy, weights)], code)
