"""AMX beside the other features, and the permission that it needs. test_integers.py has its exact sums."""

import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

import tvm_tf_frontend as ttf

from .support import X86, dense, filters, network, normal, runnable, samples, traced, weight_bytes

WEIGHTS, ROWS = dense(512, 512), normal(40, 512)
LOAD = """
import ctypes, sys
import numpy as np
import tvm_tf_frontend as ttf

stack = ctypes.create_string_buffer(int(sys.argv[2]))
assert ctypes.CDLL(None).sigaltstack((ctypes.c_size_t * 3)(ctypes.addressof(stack), 0, len(stack)), None) == 0
try:
    print(ttf.load(sys.argv[1])(np.ones((40, 512), "float32")).shape)
except ttf.LoadError as error:
    print(error)
"""


def uses_amx(model):
    return "amx-int8" in model.manifest.machine.features


def product(**options):
    return ttf.compile(traced(lambda x: x @ WEIGHTS, ROWS), X86["AMX"], **options)


def bands(x):
    """Its images are too large for the cache, so it is run a band of rows at a time."""
    x = tf.nn.relu(tf.nn.conv2d(x, filters(3, 3, 8, 64), 1, "SAME"))
    return tf.nn.conv2d(
        tf.nn.relu(tf.nn.conv2d(x, filters(1, 1, 64, 48), 1, "SAME")), filters(3, 3, 48, 16), 2, "SAME"
    )


def loop(x):
    return tf.while_loop(lambda i, _: i < 3, lambda i, x: (i + 1, tf.tanh(x @ WEIGHTS)), (0, x))[1]


@pytest.mark.parametrize(
    ("function", "shape", "unknown", "is_static"),
    [
        (bands, (1, 150, 141, 8), 0, True),
        (network, (2, 21, 35, 3), 3, True),
        (loop, ROWS.shape, 1, False),
    ],
    ids=["bands of rows", "unknown sizes", "a loop"],
)
def test_the_bits_are_those_of_vnni(function, shape, unknown, is_static):
    x, calibration = normal(*shape), [*samples(*shape, count=1)] if is_static else None
    amx, vnni = (
        ttf.compile(
            traced(function, x, unknown=unknown),
            X86[name],
            precision="int8",
            calibration=calibration,
            threads=2,
        )
        for name in ("AMX", "AVX-512 VNNI")
    )
    assert uses_amx(amx) and not uses_amx(vnni)
    np.testing.assert_array_equal(runnable(amx)(x), vnni(x))


def test_one_row_and_many_share_their_weights():
    model = ttf.compile(
        traced(lambda x, y: (x @ WEIGHTS, y @ WEIGHTS), ROWS, ROWS[:1]), X86["AMX"], precision="int8"
    )
    assert uses_amx(model)
    assert weight_bytes(model) < 1.1 * WEIGHTS.size


def test_a_model_in_float32_does_not_need_it():
    assert not uses_amx(product())


def test_the_vm_does_without_it(monkeypatch):
    monkeypatch.setattr("tvm_tf_frontend.compiler.link.c_compiler", lambda _: None)
    monkeypatch.setattr("tvm_tf_frontend.compiler.cpu.amx.AmxSchedule", None)
    model = product(precision="int8")
    assert not model.manifest.is_native and not uses_amx(model)


@pytest.mark.parametrize(
    ("stack", "said"), [(1 << 16, "(40, 512)"), (1 << 13, "a signal stack is too small")]
)
def test_a_new_process_asks_for_it(tmp_path, stack, said):
    runnable(product(precision="int8")).save(path := tmp_path / "model.so")
    done = subprocess.run(
        [sys.executable, "-c", LOAD, path, str(stack)], capture_output=True, text=True, check=True
    )
    assert said in done.stdout
