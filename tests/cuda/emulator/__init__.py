"""A GPU made of the CPU, for tests.

A model is compiled by nvcc as always, and linked to a mock of CUDA's runtime in place of the static one. Its
kernels are replaced by the same source compiled by g++. docs/cuda.md has the details.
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

from tvm_ffi import libinfo

from tvm_tf_frontend.compiler.cuda import toolkit
from tvm_tf_frontend.runtime.vm import libraries, session

HERE = Path(__file__).parent
_NAIVE_ALLOCATOR = 1
_folder = tempfile.TemporaryDirectory(prefix="emulator")
_serials = itertools.count()
# The latest model's object file from nvcc, and the path of its emulated kernels.
_latest = []


COUNTERS = (
    *("launches", "replays", "uploads", "downloads"),
    *("allocations", "frees", "memory_queries", "waits", "graphs", "alterations"),
)


class Device(ctypes.Structure):
    """Set `count` for a second GPU, `most_blocks` to shrink grids, and `refuses_launches` for an old GPU."""

    _fields_ = tuple(
        (name, ctypes.c_int64) for name in ("count", "most_blocks", *COUNTERS, "refuses_launches")
    )

    def reset(self):
        for name in COUNTERS:
            setattr(self, name, 0)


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
    includes = f"-I{libinfo.find_include_path()}", f"-I{libinfo.find_dlpack_include_path()}"
    path = _build("runtime.so", *includes, *HERE.glob("*.cc"), linking)
    library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    # The driver's functions are found in the runtime, on which it depends.
    ctypes.CDLL(_build("driver.so", "-Wl,-soname,libcuda.so.1,--no-as-needed", path))
    library.emulator_add.argtypes = [ctypes.c_char_p, ctypes.c_size_t, ctypes.c_char_p]
    library.emulator_add.restype = ctypes.c_char_p
    libraries.open_cuda()
    return library


@contextmanager
def timing(seconds):
    """Meanwhile, a kernel whose name has one of these keys in it takes so long. Others take a microsecond."""
    for part, time in seconds.items():
        runtime().emulator_set_time(part.encode(), ctypes.c_double(time))
    try:
        yield
    finally:
        runtime().emulator_set_time(None, ctypes.c_double())


def is_loaded():
    return runtime.cache_info().currsize > 0


def preamble():
    """Python that plugs the emulator into another process, for the model that was compiled last."""
    code, kernels = _latest
    (path := Path(kernels).with_suffix(".o")).write_bytes(code)
    return (
        "import ctypes\n"
        f"runtime = ctypes.CDLL({runtime()._name!r}, ctypes.RTLD_GLOBAL)\n"
        f"ctypes.CDLL({str(Path(_folder.name, 'driver.so'))!r})\n"
        "ctypes.c_int64.in_dll(runtime, 'emulator_device').value = 1\n"
        f"code = open({str(path)!r}, 'rb').read()\n"
        f"runtime.emulator_add(code, ctypes.c_size_t(len(code)), {kernels.encode()!r})\n"
    )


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


# Goes round launch.cuh, whose launches reach CUDA only after their routine has returned.
_NOTING = """
#define ttf_launch noted_launch
#include <launch.cuh>
#undef ttf_launch
extern "C" void emulator_note(const void*, void**);
extern "C" int ttf_launch(const void*, unsigned, unsigned, void**, const unsigned*, int);
extern "C" int noted_launch(const void* f, unsigned b, unsigned t, void** given, const unsigned* s, int n) {
  return emulator_note(f, given), ttf_launch(f, b, t, given, s, n);
}
"""


def _with_bounds(source):
    """Each routine first tells the emulator how large its tensors are."""
    head = "int32_t, TVMFFIAny*) {"
    assert head in source
    if "#define TTF_FOR_VM" not in source:
        source = source.replace("#include <launch.cuh>", _NOTING)
    declaration = 'extern "C" void emulator_bound(const void*, int);\n'
    return declaration + source.replace(
        head, "int32_t count, TVMFFIAny*) { emulator_bound(arguments, count);"
    )


@contextmanager
def plugged_in():
    """While this lasts there is one GPU, which runs the models that are compiled meanwhile."""
    compile_with_nvcc = toolkit.Toolkit.compile

    def compile_twice(self, source, *arguments, **options):
        with ThreadPoolExecutor(1) as pool:
            kernels = pool.submit(_build_kernels, source)
            code = compile_with_nvcc(self, _with_bounds(source), *arguments, **options)
        error = runtime().emulator_add(code, len(code), kernels.result().encode())
        assert error is None, error
        _latest[:] = code, kernels.result()
        return code

    device = Device.in_dll(runtime(), "emulator_device")
    before, device.count = device.count, 1
    # Unpooled, the VM's allocations are gone once they are freed.
    unpooled = mock.patch.object(session, "_POOLED_ALLOCATOR", _NAIVE_ALLOCATOR)
    mocked = mock.patch.object(toolkit.Toolkit, "static_runtime", lambda _: (runtime()._name,))
    try:
        with unpooled, mocked, mock.patch.object(toolkit.Toolkit, "compile", compile_twice):
            yield device
    finally:
        device.count = before
