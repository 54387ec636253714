"""The saved file."""

import dataclasses
import os
import shutil
import struct

import numpy as np
import pytest
import tvm
from numpy.testing import assert_array_equal
from tvm import relax

import tvm_tf_frontend as ttf
from tvm_tf_frontend.compiler import link
from tvm_tf_frontend.runtime import library, machine
from tvm_tf_frontend.runtime.arrays import LARGE
from tvm_tf_frontend.runtime.library import Library
from tvm_tf_frontend.runtime.native import abi

from .support import adder, identity, on_the_vm, python

WEIGHT = np.arange(LARGE, dtype=np.float32)
ONES = np.ones_like(WEIGHT)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "un modèle.so"
    adder(WEIGHT).save(path)
    return path


@pytest.fixture(scope="module")
def bytecode(tmp_path_factory):
    path = tmp_path_factory.mktemp("bytecode") / "model.so"
    with on_the_vm():
        adder(WEIGHT).save(path)
    return path


def test_one_file_that_runs_without_tensorflow_or_the_compiler(saved, bytecode):
    assert os.listdir(saved.parent) == [saved.name]
    script = """
        import sys, numpy as np, tvm_tf_frontend as ttf
        model = ttf.load(sys.argv[1])
        imported = {"tensorflow", "tvm", "tvm_ffi", "ml_dtypes"} & set(sys.modules)
        print(model(np.ones(model.inputs[0].shape, np.float32))[-1], sorted(imported))
    """
    assert python(script, saved) == f"{LARGE}.0 []"
    assert python(script, bytecode) == f"{LARGE}.0 ['ml_dtypes', 'tvm_ffi']"


def test_saving_a_model_that_has_run_is_silent(tmp_path, capfd):
    model = adder([1, 2])
    model([0, 0])
    model.save(tmp_path / "model.so")
    ttf.load(tmp_path / "model.so")
    assert capfd.readouterr() == ("", "")


def test_a_loaded_model_saves_the_same_bytes(saved, tmp_path):
    ttf.load(saved).save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == saved.read_bytes()


def test_a_path_can_be_saved_over_while_its_old_model_lives(tmp_path):
    path, loaded = tmp_path / "model.so", []
    for addend in (1, 2, 3):
        adder([addend]).save(path)
        loaded.append(ttf.load(path))
    path.write_bytes(b"")
    assert [model([0])[0] for model in loaded] == [1, 2, 3]


def test_a_model_without_kernels(tmp_path):
    identity("int32", ()).save(tmp_path / "model.so")
    assert ttf.load(tmp_path / "model.so")(7) == 7


def test_stock_tvm_runs_a_library_without_large_weights(tmp_path):
    adder([1, 2]).save(tmp_path / "model.so")
    vm = relax.VirtualMachine(tvm.runtime.load_module(str(tmp_path / "model.so")), tvm.cpu())
    assert vm["main"](tvm.runtime.tensor(np.ones(2, np.float32))).numpy().tolist() == [2, 3]


def flipped(position):
    def flip(data):
        data = bytearray(data)
        data[position] ^= 0x80
        return data

    return flip


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: b"", "is not a compiled model"),
        (lambda data: b"version https://git-lfs" * 9, "is not a compiled model"),
        (lambda data: data[:10], "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[: len(data) // 2], "truncated"),
        (lambda data: data[:999] + data[2000:], "damaged"),
        *((flipped(position), "damaged") for position in (5000, -5000, -40, -31, -25, -24, -17, -16)),
        (lambda data: data[:-12] + struct.pack("<I", 99) + data[-8:], "format 99"),
    ],
)
def test_a_bad_file_is_refused_before_its_code_is_loaded(saved, tmp_path, monkeypatch, spoil, message):
    monkeypatch.delattr(abi, "Code")
    (tmp_path / "bad.so").write_bytes(spoil(saved.read_bytes()))
    with pytest.raises(ttf.LoadError, match=f"bad.so .*{message}"):
        ttf.load(tmp_path / "bad.so")


def test_a_missing_file_and_a_folder(saved, tmp_path):
    assert library.is_library(saved)
    for path in (tmp_path / "missing.so", tmp_path):
        assert not library.is_library(path)
        with pytest.raises(ttf.LoadError, match="Cannot read"):
            ttf.load(path)


def test_a_file_that_does_not_say_that_it_borrows_inputs_gets_copies(bytecode, tmp_path):
    old = Library.read(bytecode)
    del vars(old.manifest)["borrows_inputs"]
    old.write(tmp_path / "old.so")
    model = ttf.load(tmp_path / "old.so")
    assert not model.manifest.borrows_inputs
    np.testing.assert_array_equal(model(ONES), WEIGHT + 1)
    assert model._engine._idle["main"][0]._stages[0].memory.numel() == ONES.nbytes


def as_if_from(version, saved, path, old=b"", new=b""):
    library = Library.read(saved)
    assert old in library.code
    manifest = dataclasses.replace(library.manifest, tvm_version=version)
    Library(manifest, library.weights, library.code.replace(old, new)).write(path)
    return path


@pytest.mark.parametrize("version", ["0.26.0", "0.27.1", "0.28.0"])
def test_another_tvm_version_is_no_reason_to_refuse(bytecode, tmp_path, version):
    assert_array_equal(ttf.load(as_if_from(version, bytecode, tmp_path / "other.so"))(ONES), WEIGHT + 1)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (struct.pack("<Q", 4) + b"0.14", struct.pack("<Q", 4) + b"9.99"),
        (b"vm.builtin.alloc_storage", b"vm.builtin.alloc_novelty"),
        (b"relax.VMExecutable", b"relax.VMSuccessors"),
    ],
    ids=["bytecode", "builtin", "module"],
)
def test_what_this_tvm_cannot_run_is_refused_on_loading(bytecode, tmp_path, old, new):
    with pytest.raises(ttf.LoadError, match=r"compiled with TVM 9\.0\.0, and this is TVM 0\."):
        ttf.load(as_if_from("9.0.0", bytecode, tmp_path / "other.so", old, new))


@pytest.mark.skipif(machine.this_architecture() != "x86_64", reason="links for x86-64")
def test_a_cpu_without_the_instructions(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "cpu_flags", lambda: {"pni", "ssse3", "sse4_1", "sse4_2", "popcnt"})
    assert adder([1], target="x86-64-v2")([1]) == [2]
    model = adder([1], target="x86-64-v3")
    with pytest.raises(ttf.RunError, match=r"can be saved, but not run here.*avx2"):
        model([1])
    model.save(tmp_path / "model.so")
    with pytest.raises(ttf.LoadError, match=r"this CPU lacks.*avx2"):
        ttf.load(tmp_path / "model.so")


@pytest.mark.skipif(machine.this_architecture() == "aarch64", reason="aarch64 is not foreign here")
def test_cross_compiling(tmp_path):
    model = adder(WEIGHT, target="aarch64")
    assert "neon" in model.manifest.machine.features
    with pytest.raises(ttf.RunError, match="compiled for aarch64"):
        model(ONES)
    if link.linker("aarch64") is None:
        with pytest.raises(ttf.BuildError, match="install gcc-aarch64-linux-gnu or lld"):
            model.save(tmp_path / "arm.so")
        return
    model.save(tmp_path / "arm.so")
    elf_aarch64 = 183
    assert struct.unpack_from("<H", (tmp_path / "arm.so").read_bytes(), 18) == (elf_aarch64,)
    with pytest.raises(ttf.LoadError, match="compiled for aarch64"):
        ttf.load(tmp_path / "arm.so")


def test_without_a_linker_a_model_runs_but_is_not_saved(tmp_path, monkeypatch):
    ld = shutil.which("ld")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    model = adder(WEIGHT)
    assert_array_equal(model(ONES), WEIGHT + 1)
    with pytest.raises(ttf.BuildError, match="needs a linker"):
        model.save(tmp_path / "model.so")
    assert not os.listdir(tmp_path)

    (tmp_path / "ld").symlink_to(ld)
    model.save(tmp_path / "model.so")
    assert_array_equal(ttf.load(tmp_path / "model.so")(ONES), WEIGHT + 1)


def test_a_path_that_cannot_be_written_is_refused_before_linking(tmp_path, monkeypatch):
    monkeypatch.setattr(link, "_link", lambda *_: pytest.fail("it linked"))
    monkeypatch.chdir(tmp_path)
    os.symlink("loop", "loop")
    os.mkfifo("pipe")
    with on_the_vm():
        model = adder([1])
    for bad in ("a" * 300, "a" * 300 + "/m.so", "nul\0", "\ud800", "", "new/", "loop", "pipe", "pipe/m.so"):
        with pytest.raises(ttf.UsageError, match="Cannot write"):
            model.save(bad)
    assert sorted(os.listdir()) == ["loop", "pipe"]


def test_a_failed_save_leaves_what_was_there(saved, tmp_path, monkeypatch):
    def disk_full(_):
        raise OSError(28, "No space left on device")

    model, path = ttf.load(saved), tmp_path / "model.so"
    for bad in (tmp_path, tmp_path / "missing" / "model.so"):
        with pytest.raises(ttf.UsageError, match="Cannot write"):
            model.save(bad)
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(ttf.UsageError, match="No space left"):
        model.save(path)
    assert os.listdir(tmp_path) == ["model.so"]
    assert path.read_bytes() == b"old"
