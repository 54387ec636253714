"""The instructions that code may use are those that are there, and those that its manifest lists."""

import pytest
from tvm.target import Target, codegen

from tvm_tf_frontend.compiler import resolve_target
from tvm_tf_frontend.runtime import machine

from .support import adder

pytestmark = pytest.mark.skipif(machine.this_architecture() != "x86_64", reason="names x86 CPUs")

V2 = {"pni", "ssse3", "sse4_1", "sse4_2", "popcnt"}
V3 = V2 | {"avx", "avx2", "fma", "f16c", "bmi1", "bmi2", "abm", "movbe"}


def features(target):
    return set(codegen.llvm_get_cpu_features(target))


def pretend(monkeypatch, name, flags):
    monkeypatch.setattr(codegen, "llvm_get_system_cpu", lambda: name)
    monkeypatch.setattr(machine, "cpu_flags", lambda: flags)


def test_a_virtual_machine_that_hides_features_runs_what_it_compiles(monkeypatch, tmp_path):
    monkeypatch.setenv("TVM_TF_DUMP", str(tmp_path))
    pretend(monkeypatch, "emeraldrapids", machine.cpu_flags() & V2)
    model = adder(range(64))
    assert model([1] * 64).tolist() == list(range(1, 65))
    assert set(model.manifest.machine.features) <= {"sse3", "ssse3", "sse4.1", "sse4.2", "popcnt"}
    kernels = "".join(path.read_text() for path in tmp_path.glob("*.s"))
    assert "addps" in kernels and "vaddps" not in kernels


@pytest.mark.parametrize(
    ("name", "flags", "used", "unused"),
    [
        ("znver4", V3, {"avx2", "fma"}, {"avx512f", "avx512vl", "gfni", "sse4a"}),
        ("haswell", V3 - {"fma"}, {"avx2"}, {"fma"}),
        ("x86-64", V3, {"avx2", "fma", "bmi2"}, {"avx512f"}),
        ("x86-64", V3 - {"avx"}, {"sse4.2"}, {"avx", "avx2", "fma"}),
        ("haswell", set(), {"avx2", "fma"}, {"avx512f"}),
    ],
    ids=["no AVX-512", "no FMA", "a generic name", "no base for the rest", "the system does not say"],
)
def test_the_default_target_has_the_features_that_are_there(monkeypatch, name, flags, used, unused):
    pretend(monkeypatch, name, flags)
    found = features(resolve_target("llvm"))
    assert (used - found, unused & found, machine.lacking(found)) == (set(), set(), [])


@pytest.mark.parametrize("name", ["arrowlake", "diamondrapids"])
def test_features_that_cannot_be_checked_are_not_used(name):
    described = {"kind": "llvm", "mcpu": name}
    assert "avxneconvert" in features(Target(described))
    for target in (
        resolve_target("llvm", name),
        resolve_target(described),
        resolve_target(Target(described)),
    ):
        assert "avxvnni" in features(target) and not features(target) & machine.UNLISTED


def test_one_that_is_asked_for_is_used_and_recorded():
    model = adder([1], target={"kind": "llvm", "mcpu": "x86-64-v3", "mattr": ["+avxneconvert"]})
    assert {"avx2", "avxneconvert"} <= set(model.manifest.machine.features)
