import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tvm_tf_frontend.errors import LoadError, UsageError
from tvm_tf_frontend.tf.load import load

from .support import X, check, edit_keras_file, run, shapes


@pytest.fixture(scope="module")
def model():
    x = keras.Input([3], name="Features")
    hidden = layers.Dropout(0.5)(layers.BatchNormalization()(layers.Dense(4)(x)))
    hidden = layers.LayerNormalization(axis=[1, 2])(layers.Reshape([2, 2])(hidden))
    return keras.Model(x, layers.Softmax(axis=(1, 2), name="scores")(hidden))


def test_a_model_keeps_its_names_and_its_unknown_batch(model):
    source = check(model, [X], model(X))
    assert (shapes(source), source.output_names) == ({"Features": (None, 3)}, ("scores",))
    assert shapes(load(model, shape={"Features:0": ["n", 3]})) == {"Features": ("n", 3)}
    with pytest.raises(UsageError, match=r"cannot call the model on Features:\[1, 5\]"):
        load(model, shape={"Features": [1, 5]})
    with pytest.raises(UsageError, match="Did you mean 'Features'"):
        load(model, shape={"feature": [1, 3]})


@pytest.mark.parametrize("extension", [".keras", ".h5"])
def test_a_file_of_any_name(model, tmp_path, extension):
    model.save(tmp_path / f"model{extension}")
    check((tmp_path / f"model{extension}").rename(tmp_path / "mon modèle.pb"), [X], model(X))


def test_an_exported_model(model, tmp_path):
    model.export(tmp_path, verbose=False)
    assert check(tmp_path, [X], model(X)).input_names == ("Features",)


def test_several_inputs_and_outputs():
    b, a = keras.Input([3], name="b"), keras.Input([3], name="a")
    results = [layers.Subtract(name="z")([b, a]), layers.Add(name="c")([a, b])]
    source = check(keras.Model([b, a], results), [X, 2 * X], [-X, 3 * X])
    assert (source.input_names, source.output_names) == (("b", "a"), ("z", "c"))
    source = check(keras.Model({"b": b, "a": a}, {"d": results[0]}), [X, 2 * X], X)
    assert (source.input_names, source.output_names) == (("a", "b"), ("d",))


def test_an_unnamed_input_goes_by_its_layers_name():
    x = keras.Input([3])
    model = keras.Model(x, -x)
    source = load(model)
    assert (source.input_names, source.input_aliases) == ((model.layers[0].name,), ((x.name,),))


def test_models_that_declare_no_inputs():
    class Doubler(keras.Model):
        def call(self, x):
            return 2 * x

    with pytest.raises(UsageError, match="does not declare its inputs"):
        load(Doubler())
    check(Doubler(), [X], 2 * X, shape={"x": [None, 3]})
    sequential = keras.Sequential([layers.Dense(2)])
    check(sequential, [X], sequential(X))


@pytest.mark.parametrize("extension", [".keras", ".h5"])
def test_a_lambda_runs_only_if_allowed(tmp_path, extension):
    witness = tmp_path / "ran"
    function = eval(f"lambda x: (open({str(witness)!r}, 'w').close(), x * 2)[1]")
    path = tmp_path / f"model{extension}"
    keras.Sequential([keras.Input([3]), layers.Lambda(function, output_shape=(3,), name="twice")]).save(path)
    witness.unlink(missing_ok=True)
    with pytest.raises(LoadError, match=r"'twice'.*allow_lambda"):
        load(path)
    assert not witness.exists()
    check(path, [X], 2 * X, allow_lambda=True)
    assert witness.exists()


def test_a_custom_layer_is_named(tmp_path):
    class Homemade(layers.Layer):
        def call(self, x):
            return x

    for extension in (".keras", ".h5"):
        keras.Sequential([keras.Input([3]), Homemade()]).save(tmp_path / f"model{extension}")
        with pytest.raises(LoadError, match=r"'Homemade'.*custom_objects"):
            load(tmp_path / f"model{extension}")


def test_a_sparse_input_is_fed_by_its_parts(tmp_path):
    x = keras.Input([3], name="x", sparse=True)
    model, fed = keras.Model({"x": x}, layers.Dense(2)(x)), tf.sparse.from_dense(X)
    model.save(tmp_path / "m.keras")
    for source in (model, tmp_path / "m.keras"):
        loaded = check(source, [fed.indices, fed.values, fed.dense_shape], model({"x": fed}))
        assert loaded.input_names == ("x.indices", "x.values", "x.dense_shape")


def test_a_ragged_input_and_output_go_by_their_parts():
    x = keras.Input([None], name="x", ragged=True)
    source = load(keras.Model(x, layers.Identity(name="y")(x)))
    assert source.input_names == ("x.values", "x.row_splits")
    assert source.output_names == ("y.values", "y.row_splits")
    np.testing.assert_equal(run(source, X[0], [0, 2, 3]), [X[0], [0, 2, 3]])


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda config: config | {"build_config": {"input_shape": 7}}, "build_config"),
        (lambda config: config | {"build_config": {"input_shape": [None, -1]}}, "build_config"),
        (lambda config: config | {"build_config": [3]}, "build_config"),
        (lambda config: config | {"build_config": {"input_shape": [None, 7]}}, "faulty model"),
        (lambda config: [config], "describes no model"),
        (lambda config: {"module": "keras.initializers", "class_name": "Ones", "config": {}}, "cannot load"),
    ],
)
def test_a_malformed_config_gets_its_cause(tmp_path, edit, cause):
    keras.Sequential([keras.Input([3]), layers.Dense(2)]).save(tmp_path / "m.keras")
    with pytest.raises(LoadError, match=cause):
        load(edit_keras_file(tmp_path / "m.keras", edit))


def test_an_unpacked_file_cannot_link_to_a_vocabulary_outside(tmp_path):
    lookup = layers.IntegerLookup()
    lookup.adapt([7, 7, 8])
    keras.Sequential([keras.Input([2], dtype="int64"), lookup]).save(tmp_path / "m", zipped=False)
    check(tmp_path / "m", [[[8, 7]]], [[2, 1]])
    (vocabulary,) = (tmp_path / "m").rglob("vocabulary.txt")
    vocabulary.symlink_to(vocabulary.rename(tmp_path / "private.txt"))
    with pytest.raises(LoadError, match="link out of the model's folder"):
        load(tmp_path / "m")


def test_a_stateful_layer_keeps_its_state():
    model = keras.Sequential([keras.Input(batch_shape=[1, 2, 3]), layers.SimpleRNN(2, stateful=True)])
    model(X[None])
    source = load(model)
    assert source.graph.effects
    np.testing.assert_allclose(run(source, X[None]), model(X[None]), rtol=1e-5)
