"""Each integer microkernel gives the exact sums."""

import pytest

import tvm_tf_frontend as ttf
from tvm_tf_frontend.compiler.cpu import dots

from .integer_cases import INPUTS, all_in_one, wrong_ones
from .support import X86, runnable

# Without VNNI, weights with headroom get an instruction of their own. AMX leaves small products to VNNI.
DOTS = {"AMX": {"AVX-512 VNNI"}} | {name: {name, f"{name} bytes"} for name in ("AVX-512", "AVX2")}


@pytest.mark.parametrize("name", X86)
def test_exact_sums(name, monkeypatch):
    used, multiply_add = [], dots.Dot.multiply_add
    monkeypatch.setattr(dots.Dot, "multiply_add", lambda dot, *x: used.append(dot) or multiply_add(dot, *x))
    monkeypatch.setenv("TVM_TF_CACHE", "0")
    monkeypatch.setattr("tvm_tf_frontend.compiler.cpu.tir.multiply_add", None)
    model = ttf.build(all_in_one(), X86[name])
    assert {dot.name for dot in used} == DOTS.get(name, {name})
    assert ("amx-int8" in model.manifest.machine.features) == (name == "AMX")
    assert wrong_ones(runnable(model)(*INPUTS)) == []
