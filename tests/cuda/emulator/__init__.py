"""A GPU made of the CPU, for tests.

A model is compiled by nvcc and linked as always, and its host code runs as it is, against a mock of CUDA's
runtime. Only its kernels are replaced, by the same source compiled by g++. docs/cuda.md has the details.
"""

import ctypes
import itertools
import re
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

from tvm_tf_frontend.compiler.cuda import toolkit
from tvm_tf_frontend.runtime.vm import libraries, session

HERE = Path(__file__).parent
_NAIVE_ALLOCATOR = 1
_folder = tempfile.TemporaryDirectory(prefix="emulator")
_serials = itertools.count()


class Device(ctypes.Structure):
    """Set `most_blocks` to shrink every grid. The fields after it count what has happened."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in ("count", "most_blocks", "launches", "replays", "uploads", "downloads")
    )


def _build(name, *arguments, source=None):
    path = Path(_folder.name, name)
    command = [
        "g++",
        "-std=c++17",
        "-O1",
        "-shared",
        "-fPIC",
        f"-I{HERE / 'include'}",
        "-o",
        path,
        *arguments,
    ]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:4000]
    return str(path)


@cache
def runtime():
    """Once loaded under the names of NVIDIA's libraries, ours are the ones that TVM and models get."""
    versions = Path(_folder.name, "versions")
    versions.write_text(f"{libraries.CUDA_RUNTIME} {{ global: cu*; __cuda*; }};")
    linking = f"-Wl,-soname,{libraries.CUDA_RUNTIME},--version-script={versions}"
    library = ctypes.CDLL(
        _build("runtime.so", HERE / "runtime.cc", HERE / "threads.cc", linking), ctypes.RTLD_GLOBAL
    )
    ctypes.CDLL(_build("driver.so", "-xc++", "-", "-Wl,-soname,libcuda.so.1", source=""))
    library.emulator_add.argtypes = [ctypes.c_char_p, ctypes.c_size_t, ctypes.c_char_p]
    library.emulator_add.restype = ctypes.c_char_p
    libraries.open_cuda()
    return library


def is_loaded():
    return runtime.cache_info().currsize > 0


def _build_kernels(source):
    kernels = source.partition("#include <launch.cuh>")[0]
    found = re.findall(r"__launch_bounds__\((\d+)\) (\w+)\(", kernels)
    entries = "".join(f"EMULATED({name}, {threads})\n" for threads, name in found)
    # Without the C++ library's headers it compiles in a fraction of the time.
    flags = [
        "-nostdinc++",
        "-nostartfiles",
        "-fno-gnu-unique",
        "-ffp-contract=off",
        "-w",
        # Signed overflow is undefined in CUDA too.
        "-fsanitize=signed-integer-overflow",
        "-fsanitize-undefined-trap-on-error",
        f"-I{toolkit.HEADERS}",
    ]
    flags.append("-march=native")  # or each fma and each conversion of a half is a call
    text = f"#include <device.h>\n{kernels}{entries}"
    return _build(f"kernels{next(_serials)}.so", *flags, "-xc++", "-", source=text)


@contextmanager
def plugged_in():
    """While this lasts there is one GPU, which runs the models that are compiled meanwhile."""
    compile_with_nvcc = toolkit.Toolkit.compile

    def compile_twice(self, source, *arguments, **options):
        with ThreadPoolExecutor(1) as pool:
            kernels = pool.submit(_build_kernels, source)
            code = compile_with_nvcc(self, source, *arguments, **options)
        error = runtime().emulator_add(code, len(code), kernels.result().encode())
        assert error is None, error
        return code

    device = Device.in_dll(runtime(), "emulator_device")
    before, device.count = device.count, 1
    # Unpooled, an allocation ends where its tensor does, and is gone once it is freed.
    unpooled = mock.patch.object(session, "_POOLED_ALLOCATOR", _NAIVE_ALLOCATOR)
    try:
        with unpooled, mock.patch.object(toolkit.Toolkit, "compile", compile_twice):
            yield device
    finally:
        device.count = before
