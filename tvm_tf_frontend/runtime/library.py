"""A compiled model's code, weights and manifest, and the one file that holds them.

    shared library | weights | manifest (JSON) | footer

The system's loader ignores what follows a library, so the weights never pass through a linker.
"""

import json
import math
import os
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from io import BufferedReader
from typing import Any

import numpy as np
import tvm_ffi

from ..errors import LoadError
from .files import atomic_writer
from .interface import Interface
from .machine import Machine
from .vm import libraries, tensors

FORMAT = 1
# Constants of this many bytes or more are weights. Smaller ones stay in the VM's constant pool.
LARGE = 1 << 17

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


class Library:
    def __init__(
        self,
        manifest: Manifest,
        weights: Sequence[np.ndarray],
        code: bytes | Callable[[], bytes],
        executable: tvm_ffi.Module | None = None,
    ) -> None:
        """`code` may be a function that links it. An `executable` in memory is run in its stead."""
        self.manifest = manifest
        self.weights = weights
        self._code = code
        self._executable = executable

    @property
    def code(self) -> bytes:
        if callable(self._code):
            self._code = self._code()
        return self._code

    @cached_property
    def executable(self) -> tvm_ffi.Module:
        if self._executable is not None:
            return self._executable
        try:
            return libraries.open_code(self.code)
        except RuntimeError as error:
            raise LoadError(f"The system cannot load the model's code: {error}") from error

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self.manifest, self.weights, self.code)

    def write(self, path: Path) -> None:
        with atomic_writer(path) as file:
            checksum = 0
            for part in self._parts(self.code):
                file.write(part)
                checksum = zlib.crc32(part, checksum)
            file.write(_SEAL.pack(checksum, FORMAT, _MAGIC))

    def _parts(self, code: bytes) -> Iterator[bytes | memoryview]:
        yield code
        position, table = len(code), []
        for weight in self.weights:
            padding = -position % tensors.ALIGNMENT
            yield bytes(padding)
            yield weight.reshape(-1).view(np.uint8).data
            table.append({"dtype": weight.dtype.name, "shape": weight.shape, "offset": position + padding})
            position += padding + weight.nbytes
        manifest = json.dumps({**asdict(self.manifest), "weights": table}).encode()
        yield manifest
        yield _SIZES.pack(len(code), len(manifest))

    @classmethod
    def read(cls, path: Path) -> "Library":
        """Read and check a saved model. None of its code is run, and the file is not needed afterwards."""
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
    content = tensors.aligned_bytes(size)
    file.seek(0)
    if file.readinto(content.data) != size or zlib.crc32(content.data) != checksum:
        raise _Unreadable("is damaged: its checksum does not match. Copy or compile it again")
    end = size - _SIZES.size
    code_size, manifest_size = _SIZES.unpack(content[end:].data)
    fields = json.loads(content[end - manifest_size : end].tobytes())
    weights = [_weight(content, **entry) for entry in fields["weights"]]
    return Library(_manifest(fields), weights, content[:code_size].tobytes())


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
    )


def _weight(content: np.ndarray, dtype: str, shape: Sequence[int], offset: int) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return content[offset : offset + size].view(dtype).reshape(shape)


def _unpickle(manifest: Manifest, weights: Sequence[np.ndarray], code: bytes) -> Library:
    aligned = [
        tensors.aligned_bytes(weight.nbytes).view(weight.dtype).reshape(weight.shape) for weight in weights
    ]
    for target, weight in zip(aligned, weights, strict=True):
        target[...] = weight
    return Library(manifest, aligned, code)
