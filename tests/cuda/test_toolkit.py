"""Building for a GPU that is not here."""

import ctypes
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from tvm.relax import op
from tvm_ffi import libinfo

import tvm_tf_frontend as ttf
from tvm_tf_frontend.compiler import link
from tvm_tf_frontend.compiler.cuda import toolkit
from tvm_tf_frontend.runtime.machine import why_no_gpu
from tvm_tf_frontend.runtime.native.streams import ExchangeApi

from ..compiler.support import module
from ..runtime.support import python
from .support import gpu, gpu_code, need_toolkit, on_the_vm

X = np.ones(5, "float32")
SIMPLE = module(lambda emit, x, y: emit(emit(op.exp(x)) / y) * x + y, [X, X])


@pytest.fixture(autouse=True)
def nvcc():
    return need_toolkit()


@pytest.fixture
def no_gpu():
    if why_no_gpu() is None:
        pytest.skip("there is a GPU")


def test_a_library_holds_machine_code_and_ptx(tmp_path):
    model = ttf.build(SIMPLE, "cuda", arch="sm_80")
    model.save(tmp_path / "model.so")
    binary = (tmp_path / "model.so").read_bytes()
    assert gpu_code(binary) == {("machine code", 80), ("ptx", 80)}
    assert b"__global__ void" not in binary
    # The CPU beside the GPU need not be like this one.
    assert model.manifest.machine.features in ((), ("neon",))


@pytest.mark.parametrize("fast_math", [False, True])
def test_arithmetic_is_exact_unless_asked(monkeypatch, tmp_path, fast_math):
    monkeypatch.setenv("NVCC_APPEND_FLAGS", f"--keep --keep-dir={tmp_path}")
    ttf.build(SIMPLE, "cuda", arch="sm_90", fast_math=fast_math)
    ptx = (tmp_path / "model.ptx").read_text()
    assert ("div.rn.f32" in ptx, "add.rn.f32" in ptx, "div.approx" in ptx) == (
        not fast_math,
        not fast_math,
        fast_math,
    )


def test_the_architecture_is_detected():
    with gpu():
        assert ttf.build(module(lambda _, x: x, [X]), "cuda").manifest.target["arch"].startswith("sm_")


def test_without_a_gpu_the_architecture_must_be_named(no_gpu):
    with pytest.raises(ttf.UsageError, match=r"arch='sm_90'.*no GPU"):
        ttf.build(SIMPLE, "cuda")


def test_without_a_gpu_running_and_loading_say_so(no_gpu, tmp_path):
    model = ttf.build(module(lambda _, x: x, [X]), "cuda", arch="sm_90")
    with pytest.raises(ttf.RunError, match="no GPU"):
        model(X)
    model.save(tmp_path / "model.so")
    with pytest.raises(ttf.LoadError, match="no GPU"):
        ttf.load(tmp_path / "model.so")


@pytest.mark.parametrize(
    ("options", "words"),
    [({"arch": "sm_35"}, "one of sm_75"), ({"arch": "sm_75", "precision": "tf32"}, "sm_80")],
)
def test_an_architecture_that_will_not_do(options, words):
    with pytest.raises(ttf.UsageError, match=words):
        ttf.build(SIMPLE, "cuda", **options)


def test_a_missing_toolkit_says_how_to_get_one(monkeypatch):
    monkeypatch.setattr(toolkit, "_places", lambda: ["no-such-nvcc"])
    with pytest.raises(ttf.BuildError, match=r"there is none here.*\[cuda\]"):
        ttf.build(SIMPLE, "cuda", arch="sm_90")


def script(path, text):
    path.parent.mkdir(parents=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


def test_a_toolkit_of_another_version_is_passed_over(nvcc, monkeypatch, tmp_path):
    script(tmp_path / "bin" / "nvcc", f"echo '#$ TOP={tmp_path}' >&2")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", os.path.dirname(nvcc.nvcc), prepend=os.pathsep)
    assert toolkit.find() == nvcc


def test_the_wheels_compiler_is_found(nvcc, monkeypatch, tmp_path):
    command = f'PATH="{os.environ["PATH"]}" exec {nvcc.nvcc} "$@"'
    wrapper = script(tmp_path / "nvidia" / "cu13" / "bin" / "nvcc", command)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "nvidia", raising=False)
    for variable in ("PATH", "CUDA_HOME", "CUDA_PATH"):
        monkeypatch.setenv(variable, str(tmp_path))
    assert toolkit.find().nvcc == wrapper


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """Linked with NVIDIA's own static runtime."""
    need_toolkit()
    path = tmp_path_factory.mktemp("library") / "model.so"
    ttf.build(SIMPLE, "cuda", arch="sm_90").save(path)
    return path


def output(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_a_library_needs_only_the_c_library(library):
    needed = re.findall(r"NEEDED.*\[(.*)\]", output("readelf", "--dynamic", library))
    assert "libc.so.6" in needed
    assert all(re.match(r"lib(c|m|dl|rt|pthread)\.so|ld-linux", name) for name in needed), needed


def test_a_library_exports_the_c_api_and_nothing_of_cudas(library):
    exported = set(output("nm", "--dynamic", "--defined-only", "--format=just-symbols", library).split())
    declared = set(re.findall(r"^\w.* (ttf_\w+)\(", (link.RUNTIME / "ttf.h").read_text(), re.MULTILINE))
    assert {"ttf_open", "ttf_run"} < declared
    assert {name for name in exported if not name.startswith("__tvm_ffi_")} == declared | {
        "ttf_cuda_copy",
        "ttf_cuda_share",
    }
    assert not any(name.startswith("__tvm_ffi_cuda") for name in exported)


def test_without_a_gpu_the_c_api_says_so(no_gpu, library):
    script = """
        import ctypes, sys
        library, model = ctypes.CDLL(sys.argv[1]), ctypes.c_void_p()
        library.ttf_error.restype = ctypes.c_char_p
        print(library.ttf_open(ctypes.byref(model), 0), model.value, library.ttf_error().decode())
    """
    assert python(script, library).startswith("2 None There is no GPU here, or NVIDIA's driver is missing")


def test_the_runtime_declares_cuda_as_its_header_does(nvcc, tmp_path):
    ours = (link.RUNTIME / "cuda_api.h").read_text()
    values = dict(re.findall(r"CUDA_(\w+) = (\d+)", ours))
    names = {
        "NO_MEMORY": "cudaErrorMemoryAllocation",
        "STUB_DRIVER": "cudaErrorStubLibrary",
        "OLD_DRIVER": "cudaErrorInsufficientDriver",
        "NO_DEVICE": "cudaErrorNoDevice",
        "NOT_STARTED": "cudaErrorInitializationError",
        "OLD_GPU": "cudaErrorNoKernelImageForDevice",
        "ANY_DIRECTION": "cudaMemcpyDefault",
        "RELAXED": "cudaStreamCaptureModeRelaxed",
        "DEVICE_NUMBER": "CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL",
        "DEFAULT_STREAM": "(long)cudaStreamLegacy",
        "THREADS_STREAM": "(long)cudaStreamPerThread",
    }
    fields = {
        "kernel": "func",
        "grid": "gridDim",
        "block": "blockDim",
        "shared_bytes": "sharedMemBytes",
        "arguments": "kernelParams",
        "extra": "extra",
    }
    facts = [f"{names[name]} == {value}" for name, value in values.items()]
    facts += [f"offsetof(KernelNode, {a}) == offsetof(cudaKernelNodeParams, {b})" for a, b in fields.items()]
    facts.append("sizeof(KernelNode) == sizeof(cudaKernelNodeParams)")
    facts += [f"sizes((ours::{name}_t*)0) == sizes(::{name})" for name in re.findall(r"(cu\w+)_t\(", ours)]
    facts.append(f"sizeof(DLPackExchangeAPI) == {ctypes.sizeof(ExchangeApi)}")
    for a, b in {"earlier": "header.prev_api", "current_work_stream": "current_work_stream"}.items():
        facts.append(f"offsetof(DLPackExchangeAPI, {b}) == {getattr(ExchangeApi, a).offset}")
    declarations = ours[ours.index("typedef") :]
    facts += [f"sizes(ours::{name}) == sizes(::{name})" for name in re.findall(r"(cuda\w+)\(", declarations)]
    # `sizes` has a hexadecimal digit for the size of the result and of each parameter.
    source = f"""
        #include <stddef.h>
        #include <stdio.h>
        #include <cuda.h>
        #include <cuda_runtime_api.h>
        #include <dlpack/dlpack.h>
        namespace ours {{ {declarations} }}
        using ours::KernelNode;
        template <class R, class... P> constexpr long sizes(R (*)(P...)) {{
          long digits = sizeof(R);
          return ((digits = 16 * digits + sizeof(P)), ...);
        }}
        int main() {{ {"".join(f'if (!({fact})) puts("{fact}");' for fact in facts)} }}
    """
    headers = [f"-I{nvcc.runtime.parents[1] / 'include'}", f"-I{libinfo.find_dlpack_include_path()}"]
    command = ["g++", "-std=c++17", "-O1", "-o", tmp_path / "facts", *headers, "-xc++", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert not output(tmp_path / "facts")


def test_a_library_for_the_vm_loads_on_a_bare_runtime_with_nvidias_own_cudart(nvcc, tmp_path):
    with on_the_vm():
        model = ttf.build(SIMPLE, "cuda", arch="sm_90")
    model.save(tmp_path / "model.so")
    program = (
        "import ctypes, sys\n"
        "from tvm_tf_frontend.runtime.library import Library\n"
        "from tvm_tf_frontend.runtime.vm import libraries\n"
        f"ctypes.CDLL({str(nvcc.runtime)!r})\n"
        f"library = Library.read({str(tmp_path / 'model.so')!r})\n"
        "executable = libraries.open_code(library.code)\n"
        "assert executable.implements_function('vm_load_executable')\n"
        "assert all(executable.get_function(name, True) for name in library.manifest.kernels)\n"
        "assert 'tvm' not in sys.modules\n"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
