"""Several signatures in one library, and the defaults of a signature's inputs."""

import contextlib
import pickle

import numpy as np
import pytest
import tensorflow as tf

import tvm_tf_frontend as ttf

from ..ops.harness import assert_same, floats
from ..runtime.support import on_the_vm

ROWS, SCALAR = tf.TensorSpec([None, 256]), tf.TensorSpec([])
X, HALF = floats(3, 256), tf.constant(0.5)


class Learner(tf.Module):
    def __init__(self):
        self.frozen = tf.Variable(floats(256, 256), name="frozen")
        self.scale = tf.Variable(tf.ones(256), name="scale")
        # Two variables of one name. `train` writes this one without reading it.
        self.last, self.steps = tf.Variable(0.0), tf.Variable(0)

    @tf.function(input_signature=[ROWS, SCALAR], autograph=False)
    def train(self, x, rate=HALF):
        def step(i, total):
            self.steps.assign_add(1)
            return i + 1, total + tf.reduce_mean(tf.tanh(x @ self.frozen), 0)

        self.scale.assign_sub(rate * tf.while_loop(lambda i, _: i < 2, step, (0, tf.zeros(256)))[1])
        return {"loss": self.last.assign(tf.reduce_sum(x))}

    @tf.function(input_signature=[ROWS], autograph=False)
    def infer(self, x):
        return {"y": tf.tanh(x @ self.frozen) * self.scale + self.last}

    @tf.function(input_signature=[], autograph=False)
    def count(self):
        return {"steps": self.steps.read_value()}


NAMES = ["train", "infer", "count"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    learner, path = Learner(), tmp_path_factory.mktemp("learner")
    tf.saved_model.save(learner, path, {name: getattr(learner, name) for name in NAMES})
    return path


@pytest.mark.parametrize("kind", ["file", "object", "vm"])
def test_infer_sees_what_train_wrote(folder, kind):
    reference = tf.saved_model.load(folder)
    learner = Learner()
    learner.frozen.assign(reference.frozen)
    with on_the_vm() if kind == "vm" else contextlib.nullcontext():
        model = ttf.compile(learner if kind == "object" else folder, signature=NAMES)
    assert list(model.signatures) == NAMES and model.inputs == model.signatures["train"].inputs
    for name, feeds in [
        ("infer", [X]),
        ("train", [X, 0.25]),
        ("infer", [X]),
        ("train", [-X[:1]]),
        ("count", []),
    ]:
        (expected,) = getattr(reference, name)(*feeds).values()
        assert_same(
            [model.signatures[name](**dict(zip(["x", "rate"], feeds, strict=False)))], [expected.numpy()]
        )
    state = model.get_state()
    assert sorted(state) == ["Variable", "Variable_1", "scale"]
    assert_same([state["scale"]], [reference.scale.numpy()])


def test_weights_are_stored_once_and_state_is_saved_for_all(folder, tmp_path):
    model = ttf.compile(folder, signature=NAMES)
    model(x=X)
    model.save(tmp_path / "model.so", state=True)
    assert sum(weight.nbytes >= 256 * 256 * 4 for weight in model._library.weights) == 1
    for twin in (ttf.load(tmp_path / "model.so"), pickle.loads(pickle.dumps(model))):
        assert twin.signatures["count"]() == 2
        assert_same([twin.signatures["infer"](X)], [model.signatures["infer"](X)])


def test_a_shape_applies_to_the_signatures_that_have_the_input(folder):
    model = ttf.compile(folder, signature=["count", "infer"], shape={"x": [3, 256]})
    assert model.signatures["infer"].inputs[0].shape == (3, 256) and model.get_state() == {}


def test_one_signature_keeps_its_name_and_its_defaults(folder):
    model = ttf.compile(folder, signature="train")
    assert list(model.signatures) == ["train"]
    model.run({"x": X})
    with_default = model.get_state()["scale"]
    model.reset_state()
    model(x=X, rate=0.5)
    np.testing.assert_array_equal(model.get_state()["scale"], with_default)


def test_a_placeholder_with_a_default_may_be_left_out():
    with tf.Graph().as_default() as graph:
        tf.square(tf.compat.v1.placeholder_with_default([2, 3], [None], "x"), "y")
    model = ttf.compile(graph, inputs=["x"], outputs=["y"])
    assert (model().tolist(), model([4]).tolist()) == ([4, 9], [16])


def test_the_default_of_a_string():
    signature = [tf.TensorSpec([2], tf.string)]
    function = tf.function(lambda s=("1", "20"): tf.strings.to_number(s) + 1, input_signature=signature)
    assert ttf.compile(function)().tolist() == [2, 21]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"signature": []}, "a list of distinct names"),
        ({"signature": ["infer", "infer"]}, "a list of distinct names"),
        ({"signature": 3}, "a list of distinct names"),
        ({"signature": ["infer", "trian"]}, "Did you mean 'train'"),
        ({"signature": NAMES, "outputs": ["y"]}, "cannot be used with several"),
        ({"signature": NAMES, "shape": {"z": [1]}}, "an input of none"),
        ({"signature": NAMES, "keep_params_in_input": True}, "one signature"),
        ({"signature": NAMES, "host_ops": ["Tanh"]}, "one signature at a time"),
    ],
)
def test_refusals(folder, options, message):
    with pytest.raises(ttf.UsageError, match=message):
        ttf.from_tensorflow(folder, **options)
