"""Functions, modules and their SavedModels."""

import numpy as np
import pytest
import tensorflow as tf

from tvm_tf_frontend.errors import LoadError, UnsupportedError, UsageError
from tvm_tf_frontend.tf.load import load, read
from tvm_tf_frontend.tf.reference import prepared_reference, reference

from .support import DENSE_OF_X, W, X, check, dense, ops, run, save_checkpoint, save_tf1, shapes

SPEC = tf.TensorSpec([None, 3])


class Dense(tf.Module):
    def __init__(self):
        self.w = tf.Variable(W)
        self.bias = tf.constant(np.ones((200, 2), np.float32))  # Too large for a trace to embed.

    @tf.function(input_signature=[SPEC])
    def __call__(self, x):
        return tf.nn.relu(tf.matmul(x, self.w, name="product")) * self.bias[0]


class Counter(tf.Module):
    def __init__(self):
        self.total = tf.Variable(10.0)

    @tf.function(input_signature=[tf.TensorSpec([])])
    def add(self, amount):
        before = self.total.read_value()
        self.total.assign_add(amount)
        return before

    @tf.function(input_signature=[])
    def peek(self):
        return self.total * 1


def test_a_graph():
    with tf.Graph().as_default() as graph:
        y = dense()
    check(graph, [X], DENSE_OF_X, outputs=[y])


@pytest.mark.parametrize(
    "part", [lambda m: m, lambda m: m.__call__, lambda m: m.__call__.get_concrete_function()]
)
def test_a_module_and_its_functions(part):
    module = Dense()
    source = check(part(module), [X], DENSE_OF_X)
    assert (shapes(source), source.output_names) == ({"x": (None, 3)}, ("output_0",))


def test_weights_are_taken_as_they_are_when_loading():
    module = Dense()
    source = load(module)
    module.w.assign_add(W)
    np.testing.assert_array_equal(run(source, X), DENSE_OF_X)


def test_nested_arguments_and_results():
    @tf.function
    def function(Pair, scale):
        return {"z": Pair[0] * scale, "a": {"b": Pair[1], "none": None}}

    source = load(function.get_concrete_function([SPEC, SPEC], 2.0))
    assert (source.input_names, source.output_names) == (("Pair", "Pair_1"), ("a/b", "z"))
    np.testing.assert_array_equal(run(source, X, -X), [-X, 2 * X])


def test_a_function_without_a_signature():
    function = tf.function(lambda a, b: a - b)
    with pytest.raises(UsageError, match="input_signature"):
        load(function)
    check(function, [X, X[0]], X - X[0], shape={"a": [None, 3], "b": [3]})
    function(X, X)
    with pytest.raises(UsageError, match="traced for 2"):
        load(function)


def test_a_captured_table():
    entries = tf.lookup.KeyValueTensorInitializer(np.int32([4, 5]), [0.5, 1.5])
    table = tf.lookup.StaticHashTable(entries, -1.0)
    function = tf.function(table.lookup, input_signature=[tf.TensorSpec([2], tf.int32)])
    check(function, [np.int32([5, 6])], [1.5, -1])


def test_a_captured_mutable_table_stays_mutable():
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, -1.0)
    table.insert(np.int64([4]), [0.5])
    source = load(
        tf.function(lambda keys: table.lookup(keys), input_signature=[tf.TensorSpec([2], tf.int64)])
    )
    (node,) = (node for node in source.graph.walk() if "_keys" in node.attrs)
    assert (node.op, node.attrs["_keys"].tolist()) == ("MutableHashTableV2", [4])


def test_a_captured_iterator_is_refused():
    iterator = iter(tf.data.Dataset.range(3))
    with pytest.raises(UnsupportedError, match="iterator"):
        load(tf.function(lambda: next(iterator)))


@pytest.mark.parametrize("saved", [False, True], ids=["live", "saved"])
def test_several_functions_and_their_effects(tmp_path, saved):
    model = Counter()
    if saved:
        tf.saved_model.save(model, str(tmp_path))
        model = tmp_path
    with pytest.raises(UsageError, match=r"several.*'add', 'peek'"):
        load(model)
    with pytest.raises(UsageError, match="Did you mean 'peek'"):
        load(model, signature="peak")
    check(model, [], 10, signature="peek")
    add = prepared_reference(load(model, signature="add").graph)
    assert [add([np.float32(2)])[0] for _ in range(2)] == [10, 12]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    tf.saved_model.save(Dense(), str(folder))
    return folder


def test_a_tf2_saved_model(saved):
    source = check(saved, [X], DENSE_OF_X, shape={"x": ["n", 3]})
    assert (shapes(source), source.output_names) == ({"x": ("n", 3)}, ("output_0",))
    assert not {"RestoreV2", "StatefulPartitionedCall"} & ops(source)
    check(tf.saved_model.load(str(saved)), [X], DENSE_OF_X)


def test_a_cut_inside_a_function(saved):
    (product,) = (name for name in load(saved).graph.nodes if name.endswith("/product"))
    check(saved, [X], X @ W, outputs=[product])
    source = check(saved, [X @ W], DENSE_OF_X, inputs=[product])
    assert shapes(source) == {product: (None, 2)}
    with pytest.raises(UsageError, match=f"Did you mean '{product}'"):
        load(saved, outputs=["product"])


def test_many_outputs_keep_their_order(tmp_path):
    module = tf.Module()
    module.f = tf.function(lambda x: [x + i for i in range(12)], input_signature=[tf.TensorSpec([])])
    tf.saved_model.save(module, str(tmp_path))
    check(tmp_path, [np.float32(0)], range(12))


def test_what_holds_no_computation(tmp_path):
    tf.saved_model.save(tf.Module(), str(tmp_path))
    with pytest.raises(LoadError, match="no signature"):
        load(tmp_path)
    with pytest.raises(UsageError, match=r"no tf.function"):
        load(tf.Module())
    with pytest.raises(UsageError, match="A bytes is not a model"):
        load(b"")


def test_the_reference_runs_each_kind_of_source_in_tensorflow(tmp_path, saved):
    tf.saved_model.save(Dense(), str(tmp_path / "unsigned"), {})
    for model, expected in [
        (Dense(), DENSE_OF_X),
        (saved, DENSE_OF_X),
        (tmp_path / "unsigned", DENSE_OF_X),
        (save_tf1(tmp_path / "tf1"), X @ W),
        (save_checkpoint(tmp_path), X @ W),
    ]:
        program = read(model)
        np.testing.assert_array_equal(reference(program, load(program))([X]), [expected])
