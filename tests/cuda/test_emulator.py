"""The emulator stands in for hardware, so it must refuse what hardware would get wrong."""

import subprocess
import sys

import numpy as np
import pytest
from tvm.relax import op

import tvm_tf_frontend as ttf
from tvm_tf_frontend.compiler.cuda.routine import Unit

from ..compiler.support import module
from . import emulator

# The first input's value chooses the fault. The block has 64 threads.
FAULTS = {
    "out of bounds": "out1[threadIdx.x + 1] = 0;",
    "element -1": "out1[0] = in0[int(threadIdx.x) - 1];",
    "has left|same barrier": "if (threadIdx.x % 63) __syncthreads();",
    "the same barrier": "if (threadIdx.x < 32) __syncthreads();\nelse __syncthreads();",
    "span its warp": "out1[0] = __shfl_xor_sync(0xffff, 1.0f, 1);",
}
RACE = "__shared__ float s[64]; __syncthreads(); s[threadIdx.x] = 1; out1[threadIdx.x] = s[63 - threadIdx.x];"


@pytest.fixture(scope="module")
def faulty(device):
    if device is None:
        pytest.skip("a real GPU is present")
    branches = "".join(
        f"if (in0[0] == {n}) {{ {code} return; }}\n" for n, code in enumerate([*FAULTS.values(), RACE])
    )
    source = Unit.source
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Unit, "source", lambda unit: source(unit).replace("  for (", f"{branches}for (", 1))
        return ttf.build(module(lambda _, x: op.negative(x), [np.zeros(64, "float32")]), "cuda")


@pytest.mark.parametrize(("number", "words"), list(enumerate(FAULTS)))
def test_a_fault_is_an_error(faulty, number, words):
    with pytest.raises(ttf.RunError, match=words):
        faulty(np.full(64, number, "float32"))
    assert (faulty(np.full(64, 99, "float32")) == -99).all()


def test_a_missing_barrier_gives_nan(faulty):
    assert np.isnan(faulty(np.full(64, len(FAULTS), "float32"))).any()


def test_a_tensor_is_bounded_by_its_shape_and_not_by_its_block(device, monkeypatch):
    if device is None:
        pytest.skip("a real GPU is present")
    source = Unit.source
    monkeypatch.setattr(Unit, "source", lambda unit: source(unit).replace("  for (", "out1[5] = 0; for (", 1))
    model = ttf.build(module(lambda _, x: op.negative(x), [np.zeros(5, "float32")]), "cuda")
    with pytest.raises(ttf.RunError, match="element 5 of 5"):
        model(np.zeros(5, "float32"))


def test_the_host_cannot_read_device_memory(faulty):
    program = (
        "import ctypes, resource\n"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        "pointer = ctypes.c_void_p()\n"
        f"runtime = ctypes.CDLL({emulator.runtime()._name!r})\n"
        "assert runtime.cudaMalloc(ctypes.byref(pointer), ctypes.c_size_t(8)) == 0\n"
        "ctypes.string_at(pointer, 1)\n"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == -11
