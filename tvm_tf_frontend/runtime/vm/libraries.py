"""TVM's runtime libraries, loaded without the `tvm` package.

`import tvm` maps the compiler too, which takes seconds and 140 MB that running a model has no use for.
"""

import ctypes
import importlib.util
import os
import runpy
import sys
import tempfile
import threading
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import tvm_ffi

from ...errors import LoadError
from ..native.abi import as_file

CPU = tvm_ffi.device("cpu", 0)
CUDA_RUNTIME = "libcudart.so.13"  # the one that TVM's wheels link to


def _tvm_folder() -> Path:
    spec = importlib.util.find_spec("tvm")
    if spec is None or not spec.submodule_search_locations:
        raise LoadError("TVM's runtime is not installed. Run `pip install apache-tvm`.")
    return Path(spec.submodule_search_locations[0])


def _open(name: str, mode: int = ctypes.RTLD_LOCAL) -> ctypes.CDLL:
    suffix = "dylib" if sys.platform == "darwin" else "so"
    return ctypes.CDLL(str(_tvm_folder() / "lib" / f"lib{name}.{suffix}"), mode)


runtime = _open("tvm_runtime", ctypes.RTLD_GLOBAL)
_open("tvm_runtime_extra")
function = tvm_ffi.get_global_func


@cache
def tvm_version() -> str:
    """The release, without the suffix of a repackaging."""
    return ".".join(runpy.run_path(str(_tvm_folder() / "_version.py"))["version"].split(".")[:3])


@cache
def open_cuda() -> None:
    """Raises LoadError, with a clause that says what is missing."""
    if not _opens("libcuda.so.1"):
        raise LoadError("there is no GPU here, or NVIDIA's driver is not installed")
    # The loader searches neither the wheel of the `cuda` extra nor, as a rule, a toolkit.
    wheels = importlib.util.find_spec("nvidia")
    homes = [Path(folder, "cu13") for folder in (wheels and wheels.submodule_search_locations) or ()]
    homes.append(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")))
    paths = (str(home / folder / CUDA_RUNTIME) for home in homes for folder in ("lib", "lib64"))
    if not any(map(_opens, [CUDA_RUNTIME, *paths])):
        raise LoadError(f"{CUDA_RUNTIME} is missing (`pip install 'tvm-tf-frontend[cuda]'` brings it)")
    if not _opens(str(_tvm_folder() / "lib" / "libtvm_runtime_cuda.so")):
        raise LoadError("this build of TVM has no CUDA runtime that the installed driver can load")


def _opens(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True


def synchronize(device: tvm_ffi.Device) -> None:
    function("runtime.Device_StreamSync")(device, 0)


def open_code(code: bytes) -> tvm_ffi.Module:
    """Load a shared library from memory, so that no later change to a file can reach it."""
    load = function("ffi.Module.load_from_file.so")
    if not hasattr(os, "memfd_create"):
        with tempfile.NamedTemporaryFile(suffix=".so") as temporary:
            temporary.write(code)
            temporary.flush()
            return load(temporary.name, "so")
    with as_file(code) as path:
        return load(path, "so")


_tensor_cache_lock = threading.Lock()


def weights_module(weights: Sequence[tvm_ffi.Tensor]) -> tvm_ffi.Module:
    """A module whose `get_params` returns `weights`. TVM makes one only from its global cache."""
    names = [f"tvm_tf_frontend.{index}" for index in range(len(weights))]
    with _tensor_cache_lock:
        for name, weight in zip(names, weights, strict=True):
            function("vm.builtin.tensor_cache.update")(name, weight, True)
        module = function("vm.builtin.param_module_from_cache_by_name")(names)
        for name in names:
            function("vm.builtin.tensor_cache.remove")(name)
    return module
