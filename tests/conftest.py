import atexit
import os
import shutil
import tempfile

import pytest

from tvm_tf_frontend.tf.process import use_own_kernels

# These are read on import, so they come before any test module does.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("KERAS_BACKEND", "tensorflow")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("TVM_TF_VERIFY", "1")
# Or else every session has the threads of the process's first, whatever its config says.
os.environ["TF_OVERRIDE_GLOBAL_THREADPOOL"] = "1"
# Parallel test workers fill the cores already. Tests of threading pass `threads=`.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("TVM_NUM_THREADS", "1")
# Never the user's cache of kernels. Subprocesses inherit this one.
os.environ["TVM_TF_CACHE"] = tempfile.mkdtemp(prefix="tvm-tf-cache-")
atexit.register(shutil.rmtree, os.environ["TVM_TF_CACHE"], ignore_errors=True)
# The oracle: for eager ops, functions and sessions. A session with a config of its own must say so again.
use_own_kernels()


def pytest_addoption(parser):
    parser.addoption(
        "--target",
        default="llvm",
        choices=["llvm", "cuda"],
        help="what the tests of ops and control flow compile for; without a GPU, cuda is emulated",
    )


def pytest_collection_modifyitems(config, items):
    if config.getoption("target") != "llvm":
        # Plain tvm.compile runs on the CPU whatever the target, and a GPU has no use for its threads.
        items[:] = [item for item in items if "stock" not in item.name and "[threads-" not in item.name]


@pytest.fixture(scope="module", autouse=True)
def _target(request):
    """With `--target cuda`, whatever these tests would compile for this CPU is compiled for the GPU."""
    follows = request.module.__name__.startswith(
        ("tests.ops.", "tests.convert.", "tests.test_random_control")
    )
    if request.config.getoption("target") == "llvm" or not follows:
        yield
        return
    from tvm_tf_frontend import compiler

    from .cuda.support import gpu

    resolve = compiler.resolve_target
    with gpu(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            compiler,
            "resolve_target",
            lambda given, arch=None: resolve("cuda" if given == "llvm" else given, arch),
        )
        yield
