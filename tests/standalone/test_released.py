"""What a release saved still opens, and its C++ program runs what is saved now. Change neither."""

import platform
import shutil
from pathlib import Path

import numpy as np
import pytest
import tvm
import tvm_ffi
from numpy.testing import assert_array_equal

import tvm_tf_frontend as ttf

from .released.make import WEIGHTS, plain
from .support import HERE, drive, run, save

RELEASED = HERE / "released"
X = (np.arange(3 * 64).reshape(3, 64) % 5).astype("float32")
Y = np.maximum(X @ WEIGHTS + 1, 0)

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="the files are for x86-64")


@on_x86
def test_a_plain_model_of_25f2b0a():
    assert_array_equal(ttf.load(RELEASED / "25f2b0a-plain.model")(X), Y)


@on_x86
def test_a_model_of_25f2b0a_with_a_loop_and_state():
    model = ttf.load(RELEASED / "25f2b0a-loop_with_state.model")
    assert model(2).tolist() == [[1, 2, 3], [2, 4, 6]]
    assert model(1).tolist() == [[4, 8, 12]]
    model.reset_state()
    assert model(1).tolist() == [[1, 2, 3]]


@on_x86
def test_the_c_api_refuses_a_model_of_25f2b0a(driver):
    with pytest.raises(AssertionError, match=r"Cannot open .*plain\.model"):
        drive(driver, [], 1, path=RELEASED / "25f2b0a-plain.model")


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_the_program_of_25f2b0a_runs_what_is_saved_now(tmp_path):
    runtime, ffi = Path(tvm.__file__).parent, Path(tvm_ffi.__file__).parent
    flags = [f"-I{ffi}/include", f"-L{runtime}/lib", f"-L{ffi}/lib", f"-Wl,-rpath,{runtime}/lib:{ffi}/lib"]
    libraries = ["-Wl,--no-as-needed", "-ltvm_ffi", "-ltvm_runtime", "-ltvm_runtime_extra"]
    run("c++", "-std=c++17", RELEASED / "run_model.cc", "-o", tmp_path / "run_model", *flags, *libraries)
    path = save(ttf.compile(plain(), shape={"x": X.shape}), tmp_path / "model.so")
    assert_array_equal(np.array(run(tmp_path / "run_model", path, *X.flat).split(), "float32"), Y.ravel())
