"""Saved models from C programs."""

import os
import platform
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tvm_ffi.libinfo

import tvm_tf_frontend as ttf
from tvm_tf_frontend.compiler import link

from ..ops.harness import assert_same
from .support import HERE, WARNINGS, WIDTH, build, drive, recurrent, run, save, save_models, traced

SCENARIOS = re.findall(r"SCENARIO\((\w+)\),", (HERE / "scenarios.c").read_text())
USAGE_ERROR, RUN_ERROR = 1, 3


def copy_models(models, folder):
    for path in models.glob("*.so"):
        shutil.copy(path, folder)
    return folder


def refusal(*command, cwd):
    """What the driver says when it cannot open a model."""
    done = subprocess.run(command, input="", capture_output=True, text=True, cwd=cwd, timeout=60)
    assert done.returncode == 1, done.stderr
    return done.stderr


def test_a_loop_a_list_and_unknown_shapes(driver):
    rng = np.random.default_rng(0)
    calls = [
        (rng.random([rows, WIDTH], "float32"), rng.random(rows, "float32"), np.int32(steps))
        for rows, steps in [(1, 1), (200, 3), (0, 2), (7, 12)]
    ]
    for inputs, outputs in zip(calls, drive(driver, calls, 2, callers=8), strict=True):
        assert_same(outputs, [x.numpy() for x in recurrent()(*inputs)])


def test_complex_bool_and_an_error_that_names_the_node(driver, tmp_path):
    def function(z, keep, order):
        return tf.gather(tf.boolean_mask(z * z, keep), order, name="reorder"), tf.abs(z) > 2, z

    function = traced(function, z=([None], "complex64"), keep=([None], "bool"), order=([None], "int64"))
    z, keep = np.array([1 + 2j, 3j, -1], "complex64"), np.array([True, False, True])
    calls = [(z, keep, np.array(order)) for order in ([2], [1, 0, 1])]
    (status, message), outputs = drive(driver, calls, 3, path=save(ttf.compile(function), tmp_path / "m.so"))
    assert status == RUN_ERROR and "node 'reorder' (GatherV2)" in message
    assert_same(outputs, [x.numpy() for x in function(*calls[1])])


def test_a_zeroed_input_is_its_default(driver, tmp_path):
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder_with_default([2.5, -3e7], [None], "x")
        tf.multiply(x, tf.compat.v1.placeholder(tf.float32, [], "scale"), "y")
    path = save(ttf.compile(graph, inputs=["x", "scale"], outputs=["y"]), tmp_path / "m.so")
    two, x = np.float32(2), np.ones(3, "float32")
    left_out, given, (status, message) = drive(driver, [(None, two), (x, two), (x, None)], 1, path=path)
    assert (left_out[0].tolist(), given[0].tolist()) == ([5, -6e7], [2, 2, 2])
    assert status == USAGE_ERROR and "'scale' must be float32[]" in message


@pytest.fixture(scope="module")
def scenarios(models):
    return build("scenarios.c", models / "scenarios", models / "recurrent.so")


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(scenarios, models, tmp_path, name):
    run(scenarios, name, cwd=copy_models(models, tmp_path))


def test_two_models_that_are_both_linked(models, tmp_path):
    program = build("scenarios.c", tmp_path / "both", models / "recurrent.so", models / "counter.so")
    run(program, "state", "two_libraries", cwd=models)


def sanitizer_launcher(compiler, folder):
    """What to start a program with. Older sanitizers fail where addresses have many random bits."""
    launcher = ["setarch", platform.machine(), "-R"]
    empty = [*compiler, "-xc", "-", "-o", folder / "empty"]
    if not subprocess.run(empty, input=b"int main(void) {}", capture_output=True).returncode:
        for prefix in (launcher, []) if shutil.which("setarch") else ([],):
            if not subprocess.run([*prefix, folder / "empty"], capture_output=True, timeout=60).returncode:
                return prefix
    pytest.skip(f"an empty program does not build and run with {compiler[-1]}")


@pytest.mark.parametrize(("sanitizer", "mark"), [("address,undefined", b"__asan_"), ("thread", b"__tsan_")])
def test_scenarios_under_a_sanitizer(tmp_path, sanitizer, mark):
    compiler = ["gcc", "-fno-sanitize-recover=all", f"-fsanitize={sanitizer}"]
    launcher = sanitizer_launcher(compiler, tmp_path)
    save_models(tmp_path, " ".join(compiler))
    assert mark in (tmp_path / "counter.so").read_bytes()
    program = build("scenarios.c", tmp_path / "scenarios", tmp_path / "recurrent.so", compiler=compiler)
    # ThreadSanitizer does not support new threads in the child of a program that has threads.
    names = [name for name in SCENARIOS if (sanitizer, name) != ("thread", "fork_during_a_call")]
    run(*launcher, program, *names, cwd=tmp_path)


def flip(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)


# The system's loader meets these before any code of ours can, unless the file is opened by its path.
DAMAGED_CODE = {
    "code": (lambda path: flip(path, 0x1001), "checksum does not match"),
    "truncated-code": (lambda path: os.truncate(path, 5000), "has no manifest"),
    "empty": (lambda path: os.truncate(path, 0), "Cannot read"),
    "missing": (os.unlink, "Cannot read"),
}
DAMAGED_DATA = {
    "weight": (lambda path: flip(path, -100_000), "checksum does not match"),
    "manifest-size": (lambda path: flip(path, -18), "checksum does not match"),
    "truncated": (lambda path: os.truncate(path, path.stat().st_size - 1), "has no manifest"),
    "stripped": (lambda path: run("strip", path), "has no manifest"),
}


@pytest.mark.parametrize("damage", DAMAGED_DATA)
def test_a_damaged_file_that_is_linked(driver, models, tmp_path, damage):
    spoil, message = DAMAGED_DATA[damage]
    spoil(copy_models(models, tmp_path) / "recurrent.so")
    assert message in refusal(driver, "1", "1", "1", cwd=tmp_path)


@pytest.mark.parametrize("damage", DAMAGED_DATA | DAMAGED_CODE)
def test_a_damaged_file_that_is_opened_by_path(driver, models, tmp_path, damage):
    spoil, message = (DAMAGED_DATA | DAMAGED_CODE)[damage]
    spoil(copy_models(models, tmp_path) / "counter.so")
    assert message in refusal(driver, "1", "1", "1", "counter.so", cwd=tmp_path)


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs x86-64 and qemu-user"
)
def test_the_cpu_is_checked_before_any_kernel_runs(tmp_path):
    model = ttf.compile(traced(lambda x: x * x + 1, x=([64], "float32")), target="x86-64-v3")
    driver = build("driver.c", tmp_path / "driver", save(model, tmp_path / "model.so"))
    for cpu, lacking in [("Nehalem", "avx"), ("max,-fma", "fma"), ("max,-xsave", "avx")]:
        said = refusal("qemu-x86_64", "-cpu", cpu, driver, "1", "1", "1", cwd=tmp_path)
        assert f"instructions that this CPU lacks ({lacking})" in said
    x = np.arange(64, dtype="float32")
    assert_same(drive(driver, [[x]], 1, emulator=["qemu-x86_64", "-cpu", "max"])[0], [x * x + 1])


def test_a_library_needs_only_the_c_library_and_exports_only_its_api(models):
    needed = re.findall(r"NEEDED.*\[(.*)\]", run("readelf", "-d", models / "recurrent.so").decode())
    assert "libc.so.6" in needed
    assert [x for x in needed if not re.match(r"(libc|libm|libdl|libpthread)\.so|ld-linux", x)] == []
    exported = run("nm", "-D", "--defined-only", models / "recurrent.so").decode().split()[2::3]
    declared = re.findall(r"^\w.* (ttf_\w+)\(", (link.RUNTIME / "ttf.h").read_text(), re.MULTILINE)
    assert {name for name in exported if not name.startswith("__tvm_ffi_")} == set(declared)


def test_the_runtime_is_under_100_kb(tmp_path):
    path = save(ttf.compile(traced(tf.identity, x=([], "float32"))), tmp_path / "model.so")
    assert path.stat().st_size < 100_000


@pytest.mark.parametrize("other_device", ["cuda.c", "cpu.c"])
def test_the_runtime_compiles_without_warnings(tmp_path, other_device):
    names = [path.name for path in sorted(link.RUNTIME.glob("*.c")) if path.name != other_device]
    (tmp_path / "all.c").write_text("".join(f'#include "{name}"\n' for name in names))
    run("cc", "-std=gnu11", "-O1", *WARNINGS, f"-I{link.RUNTIME}", "-c", "all.c", cwd=tmp_path)


@pytest.mark.parametrize("release", ["0.6", "1"])
def test_the_header_goes_with_an_installed_dlpack(tmp_path, release):
    text = Path(tvm_ffi.libinfo.find_dlpack_include_path(), "dlpack/dlpack.h").read_text()
    if release == "0.6":
        text = text.replace("DLPACK_MAJOR_VERSION 1", "DLPACK_VERSION 60")
        text = re.sub(r"\b(kDLBool|DLPackVersion|DLManagedTensorVersioned)\b", r"Absent\1", text)
    (tmp_path / "dlpack").mkdir()
    (tmp_path / "dlpack/dlpack.h").write_text(text)
    run("cc", *WARNINGS, "-fsyntax-only", f"-I{tmp_path}", link.RUNTIME / "tensors.c")
