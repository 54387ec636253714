"""From TensorFlow to a running model, through the public functions."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import tvm_tf_frontend as ttf
from tvm_tf_frontend.runtime.library import Library

RNG = np.random.default_rng(0)
X = RNG.standard_normal((3, 256), np.float32)


class Recurrent(tf.Module):
    """Has a large weight that is used inside and outside a loop, a small one, and state."""

    def __init__(self):
        self.kernel = tf.Variable(RNG.standard_normal((256, 256), np.float32) / 16, name="kernel")
        self.bias = tf.Variable(RNG.standard_normal(256, np.float32), name="bias")
        self.calls = tf.Variable(0, name="calls")

    @tf.function(input_signature=[tf.TensorSpec([None, 256], name="x")], autograph=False)
    def __call__(self, x):
        def step(i, h):
            return i + 1, tf.tanh(tf.matmul(h, self.kernel, name="product"))

        iterations = self.calls.assign_add(1)
        return tf.while_loop(lambda i, _: i < iterations, step, (0, x @ self.kernel + self.bias))[1]


@pytest.fixture(scope="module")
def recurrent():
    module = Recurrent()
    expected = [module(X).numpy() for _ in range(3)]
    module.calls.assign(0)
    yield module.__call__, expected


def test_weights_in_loops_are_saved_after_the_code(recurrent, tmp_path):
    function, expected = recurrent
    ttf.compile(function).save(tmp_path / "model.so")
    saved = Library.read(tmp_path / "model.so")
    large = [weight for weight in saved.weights if weight.nbytes >= 256 * 256 * 4]
    assert large
    assert not any(weight.tobytes() in saved.code for weight in large)
    model = ttf.load(tmp_path / "model.so", threads=2)
    assert model.threads == 2
    for value, truth in zip([X, tf.constant(X), X.tolist()], expected, strict=True):
        assert_allclose(model(value), truth, atol=1e-5)

    (product,) = [k for k in model.profile({"x": X}) if any("product" in node for node in k.nodes)]
    assert product.name.startswith("gemm_") and product.calls > 1


@pytest.mark.parametrize("bound", [0, 1, 2])
def test_weights_are_bound_or_else_fed(recurrent, bound):
    function, expected = recurrent
    mod, params = ttf.from_tensorflow(function, keep_params_in_input=True)
    assert len(params) == 2
    names = list(params)
    model = ttf.build(mod, params={name: params[name] for name in names[:bound]})
    assert [spec.name for spec in model.inputs] == ["x", *names[bound:]]
    for truth in expected:
        assert_allclose(model(X, *(params[name] for name in names[bound:])), truth, atol=1e-5)
    assert len(mod["main"].params) == 4


def test_the_options_of_relays_frontend_change_nothing():
    with tf.Graph().as_default() as graph:
        image = tf.compat.v1.placeholder(tf.float32, None, "image")
        tf.nn.max_pool2d(image, 2, 2, "VALID", name="pooled")
    image = RNG.standard_normal((1, 4, 6, 3), np.float32)
    config = {"use_dense": False, "use_nt_batch_matmul": True}
    mod, params = ttf.from_tensorflow(
        graph.as_graph_def(), "NCHW", {"image": image.shape}, ["pooled"], config
    )
    assert params == {}
    assert_array_equal(ttf.build(mod, "llvm", params)(image), tf.nn.max_pool2d(image, 2, 2, "VALID"))
    with pytest.raises(ttf.UsageError, match="layout must be"):
        ttf.from_tensorflow(graph.as_graph_def(), {"image": image.shape})


def test_sizes_that_vary_share_a_few_buffers():
    signature = [tf.TensorSpec([None])]
    model = ttf.compile(tf.function(lambda x: x + 1, input_signature=signature, autograph=False))
    # A large result is the VM's own buffer, which goes back to its pool once the result is dropped.
    sizes = range(70_000, 130_000, 2000)
    assert len({model(np.zeros(size, np.float32)).ctypes.data for size in sizes}) <= 2
