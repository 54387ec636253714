"""NVIDIA's compiler: finding it, and running it. Neither needs a driver or a GPU."""

import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tvm_ffi import libinfo

from ...errors import BuildError, UsageError
from ...runtime.vm.libraries import CUDA_RUNTIME

HEADERS = Path(__file__).with_name("include")


@dataclass(frozen=True)
class Object:
    """An object file, and what the linker must be given with it."""

    code: bytes
    libraries: tuple[str, ...]


@dataclass(frozen=True)
class Toolkit:
    nvcc: str
    runtime: Path  # the shared library, which TVM and the code for its VM link to
    architectures: tuple[str, ...]

    def check(self, arch: str) -> None:
        if arch.rstrip("af") not in self.architectures:
            raise UsageError(f"arch must be one of {', '.join(self.architectures)}, not {arch!r}.")

    def static_runtime(self) -> tuple[str, ...]:
        """What the linker is given, for a library that carries CUDA's runtime."""
        # That runtime is made to last as long as the process, so dlclose must leave it in place.
        return str(self.runtime.with_name("libcudart_static.a")), "-lrt", "-Wl,-z,nodelete"

    def compile(self, source: str, arch: str, *, fast_math: bool = False) -> bytes:
        """An object file with the host's code, machine code for `arch`, and PTX for the GPUs after it."""
        self.check(arch)
        virtual = arch.replace("sm_", "compute_")
        includes = [HEADERS, libinfo.find_include_path(), libinfo.find_dlpack_include_path()]
        command = [
            *(self.nvcc, "--compile", "--std=c++17", "--disable-warnings", "-O1"),
            f"--generate-code=arch={virtual},code=[{arch},{virtual}]",
            # Fusing a product into a sum changes its rounding, and with it the result of a floor.
            "--use_fast_math" if fast_math else "--fmad=false",
            # Exceptions and guarded statics would need the C++ library.
            "--compiler-options=-fPIC,-fvisibility=hidden,-fno-exceptions,-fno-threadsafe-statics",
            *(f"-I{folder}" for folder in includes),
            *("--output-file=model.o", "model.cu"),
        ]
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "model.cu").write_text(source)
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
            if done.returncode:
                raise BuildError(
                    f"nvcc could not compile the model: {(done.stderr or done.stdout).strip()[:2000]}"
                )
            return Path(folder, "model.o").read_bytes()


def find() -> Toolkit:
    """The first toolkit whose runtime is the one that TVM's own links to."""
    candidates = [*filter(None, (shutil.which(path) for path in _places()))]
    if toolkit := next(filter(None, map(_inspect, map(os.path.abspath, candidates))), None):
        return toolkit
    found = f"{candidates[0]} is of another version or incomplete" if candidates else "there is none here"
    raise BuildError(
        f"Compiling for CUDA needs nvcc 13, and {found}: run `pip install 'tvm-tf-frontend[cuda]'`, "
        "or point CUDA_HOME at a toolkit."
    )


def _places() -> Iterator[str]:
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        if home := os.environ.get(variable):
            yield os.path.join(home, "bin", "nvcc")
    yield "nvcc"
    wheels = importlib.util.find_spec("nvidia")
    for folder in (wheels and wheels.submodule_search_locations) or ():
        yield os.path.join(folder, "cu13", "bin", "nvcc")
    yield "/usr/local/cuda/bin/nvcc"


@cache
def _inspect(nvcc: str) -> Toolkit | None:
    """Ask nvcc where its libraries are, since it may be a link or a wrapper."""
    plan = subprocess.run([nvcc, "--dryrun", "probe.cu"], capture_output=True, text=True, errors="replace")
    if plan.returncode and not shutil.which(os.environ.get("NVCC_CCBIN", "g++")):
        raise BuildError("nvcc needs a C++ compiler, and there is none here: install g++.")
    folders = [Path(top.strip(), "lib") for top in re.findall(r"^#\$ TOP=(.*)", plan.stderr, re.MULTILINE)]
    folders += [Path(path.removesuffix("stubs")) for path in re.findall(r'"-L([^"]+)"', plan.stderr)]
    runtime = next((folder / CUDA_RUNTIME for folder in folders if (folder / CUDA_RUNTIME).exists()), None)
    if runtime is None:
        return None
    listed = subprocess.run([nvcc, "--list-gpu-code"], capture_output=True, text=True).stdout
    return Toolkit(nvcc, runtime, tuple(listed.split()))
