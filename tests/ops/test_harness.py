"""The harness sees what it is meant to."""

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

import tvm_tf_frontend as ttf

from .harness import assert_same, on_two_threads


def dumped(folder):
    return "".join(path.read_text() for path in folder.glob("*.tir"))


def test_small_work_is_shared_by_two_threads(tmp_path, monkeypatch):
    monkeypatch.setenv("TVM_TF_DUMP", str(tmp_path / "shared"))
    signature = [tf.TensorSpec([2, 3])]
    softmax = tf.function(lambda x: tf.nn.softmax(x), input_signature=signature)
    with on_two_threads() as options:
        shared = ttf.compile(softmax, **options)
    np.testing.assert_allclose(shared(np.ones([2, 3], np.float32)), np.full([2, 3], 1 / 3), 1e-6)
    assert shared.threads == 2 and "pragma_parallel" in dumped(tmp_path / "shared")
    monkeypatch.setenv("TVM_TF_DUMP", str(tmp_path / "alone"))
    ttf.compile(softmax, **options)
    assert "pragma_parallel" not in dumped(tmp_path / "alone")


@pytest.mark.parametrize("value", [1, 2**-6])
def test_bfloat16_may_be_off_by_one_unit_in_the_last_place(value):
    exact, next_up, beyond = (np.array([value * (1 + k / 128)], ml_dtypes.bfloat16) for k in range(3))
    assert_same([next_up], [exact])
    with pytest.raises(AssertionError):
        assert_same([beyond], [exact])
