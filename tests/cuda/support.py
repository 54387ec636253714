import struct
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path
from unittest import mock

import pytest

import tvm_tf_frontend as ttf
from tvm_tf_frontend.compiler import pipeline
from tvm_tf_frontend.compiler.cuda import toolkit
from tvm_tf_frontend.compiler.importer.objects import NeedsTheVm
from tvm_tf_frontend.runtime.machine import why_no_gpu

from ..compiler.support import module
from . import emulator


def need_toolkit():
    try:
        return toolkit.find()
    except ttf.BuildError as error:
        pytest.skip(str(error))


@cache
def _has_real_gpu():
    return why_no_gpu() is None


def gpu():
    """A context in which there is a GPU: the real one if possible."""
    need_toolkit()
    if _has_real_gpu():
        return nullcontext()
    if not emulator.is_loaded() and "libcudart" in Path("/proc/self/maps").read_text():
        pytest.skip(
            "there is no GPU, and CUDA's own runtime is loaded, so the emulator cannot stand in for it"
        )
    return emulator.plugged_in()


def on_the_vm():
    """A context in which every module is left to the VM, as one that calls a packed function is."""
    return mock.patch.object(pipeline, "import_program", side_effect=NeedsTheVm("a test asks for it"))


@contextmanager
def sources():
    """Collects what is given to nvcc."""
    found, compile_source = [], toolkit.Toolkit.compile

    def recording(self, source, *arguments, **options):
        found.append(source)
        return compile_source(self, source, *arguments, **options)

    with mock.patch.object(toolkit.Toolkit, "compile", recording):
        yield found


def gpu_code(binary):
    """The kind and architecture of each entry of the fatbin in a library or an object file."""
    start = binary.index(bytes.fromhex("50ed55ba"))
    place, end, entries = start + 16, start + 16 + struct.unpack_from("<Q", binary, start + 8)[0], set()
    while place < end:
        kind, header, size, arch = struct.unpack_from("<H2xIQ12xI", binary, place)
        entries.add(({1: "ptx", 2: "machine code"}[kind], arch))
        place += header + size
    return entries


class Batch:
    """Functions in Relax that are compiled as one model, since nvcc takes over a second to start.

    A case is `(function, arrays, unknown)`, as `module` takes them, but with a string of letters for the dims
    of each array, in which "_" is one that is known.
    """

    def __init__(self, cases, **options):
        def everything(emit, *parameters):
            given = iter(parameters)
            return tuple(emit(f(emit, *[next(given) for _ in arrays])) for f, arrays, _ in cases.values())

        self.names = list(cases)
        self.arrays = [array for _, arrays, _ in cases.values() for array in arrays]
        unknown = [
            [letter != "_" and f"{letter}{number}" for letter in letters]
            for number, (_, arrays, names) in enumerate(cases.values())
            for letters in names or [""] * len(arrays)
        ]
        with sources() as found:
            self.model = ttf.build(module(everything, self.arrays, unknown), "cuda", **options)
        (self.source,) = found

    def run(self):
        return dict(zip(self.names, self.model(*self.arrays), strict=True))
