"""Targets for each integer instruction, and measures of error."""

import numpy as np
import pytest
import tensorflow as tf

import tvm_tf_frontend as ttf
from tvm_tf_frontend.runtime.library import Library
from tvm_tf_frontend.runtime.model import why_not_here


def x86(level, *features):
    return {
        "kind": "llvm",
        "mtriple": "x86_64-linux-gnu",
        "mcpu": level,
        "mattr": [f"+{x}" for x in features],
    }


# By the name of the `Dot` that each gets, but for AMX.
X86 = {
    "AMX": x86("x86-64-v4", "avx512vnni", "amx-int8"),
    "AVX-512 VNNI": x86("x86-64-v4", "avx512vnni"),
    "AVX-512": x86("x86-64-v4"),
    "AVX-VNNI": x86("x86-64-v3", "avxvnni"),
    "AVX2": x86("x86-64-v3"),
    "portable": x86("x86-64-v2"),
}


def runnable(model):
    if reason := why_not_here(model.manifest):
        pytest.skip(f"only compiled: {reason}")
    return model


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def traced(function, *arrays, unknown=0):
    """`unknown` leading dims of each input are left open."""
    specs = [
        tf.TensorSpec([None] * unknown + [*x.shape[unknown:]], x.dtype, f"x{k}") for k, x in enumerate(arrays)
    ]
    return tf.function(function, input_signature=specs, autograph=False)


def snr(actual, expected):
    expected = np.asarray(expected, "float64")
    assert actual.shape == expected.shape
    return 20 * np.log10(np.linalg.norm(expected) / max(np.linalg.norm(actual - expected), 1e-30))


def weight_bytes(model):
    library: Library = model._library
    return sum(weight.nbytes for weight in library.weights)


def dumped(folder, source, **options):
    """The model, and the text of its kernels."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TVM_TF_DUMP", str(folder))
        model = ttf.compile(source, **options)
    return model, sorted(folder.glob("*main.fuse.ir"))[-1].read_text()


def dense(terms, columns, seed=0):
    return normal(terms, columns, seed=seed) / np.float32(terms**0.5)


def filters(*shape):
    return normal(*shape) / np.float32(np.prod(shape[:-1]) ** 0.5)


def network(x):
    """A residual block, a depthwise convolution, a concatenation and pools, on [n, h, w, 3]."""

    def conv(x, size, columns, stride=1):
        weights = filters(size, size, x.shape[-1], columns)
        return tf.nn.conv2d(x, weights, stride, "SAME") + normal(columns) / 4

    x = tf.nn.relu(conv(x, 3, 24))
    wide = tf.nn.relu6(conv(x, 1, 48))
    wide = tf.nn.silu(tf.nn.depthwise_conv2d(wide, normal(3, 3, 48, 1) / 3, [1] * 4, "SAME"))
    x = tf.nn.relu(x + conv(wide, 1, 24))
    x = tf.concat([tf.nn.relu(conv(x, 3, 16)), tf.nn.relu(conv(x, 1, 32))], -1)
    x = conv(tf.nn.max_pool2d(x, 3, 2, "SAME"), 3, 40)
    return tf.reduce_mean(tf.nn.relu(x), [1, 2]) @ dense(40, 20)


def samples(*shape, count=6):
    return ({"x0": normal(*shape, seed=seed)} for seed in range(1, count + 1))
