"""Building for a GPU that is not here."""

import os
import subprocess
import sys

import numpy as np
import pytest
from tvm.relax import op

import tvm_tf_frontend as ttf
from tvm_tf_frontend.compiler.cuda import toolkit
from tvm_tf_frontend.runtime.machine import why_no_gpu

from ..compiler.support import module
from .support import gpu, gpu_code, need_toolkit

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
    assert b"__global__" not in binary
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


def test_a_library_loads_on_a_bare_runtime_with_nvidias_own_cudart(nvcc, tmp_path):
    ttf.build(SIMPLE, "cuda", arch="sm_90").save(tmp_path / "model.so")
    program = (
        "import ctypes, sys\n"
        "from tvm_tf_frontend.runtime.library import Library\n"
        f"ctypes.CDLL({str(nvcc.runtime)!r})\n"
        f"library = Library.read({str(tmp_path / 'model.so')!r})\n"
        "assert library.executable.implements_function('vm_load_executable')\n"
        "assert all(library.executable.get_function(name, True) for name in library.manifest.kernels)\n"
        "assert 'tvm' not in sys.modules\n"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
