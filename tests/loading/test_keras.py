import json
import zipfile

import h5py
import keras
import numpy as np
import pytest
from keras import layers

from tvm_tf_frontend.errors import LoadError, UsageError
from tvm_tf_frontend.tf.load import load

from .support import W, X, check, run, shapes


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


def keras2_file(path, kind, config, weights=None):
    with h5py.File(path, "w") as file:
        file.attrs.update(
            keras_version="2.4.0", model_config=json.dumps({"class_name": kind, "config": config})
        )
        group = file.create_group("model_weights")
        group.attrs["layer_names"] = list(weights or {})
        for name, arrays in (weights or {}).items():
            own = group.create_group(name)
            own.attrs["weight_names"] = [str(index) for index in range(len(arrays))]
            for index, array in enumerate(arrays):
                own[str(index)] = array
    return path


def layer(kind, name, *calls, **settings):
    return {"class_name": kind, "name": name, "config": {"name": name, **settings}, "inbound_nodes": calls}


def functional(name, *inner):
    inputs = layer("InputLayer", f"{name}_in", batch_input_shape=[None, 3], dtype="float32", ragged=False)
    return {
        "name": name,
        "layers": [inputs, *inner],
        "input_layers": [[f"{name}_in", 0, 0]],
        "output_layers": [[inner[-1]["name"], 0, 0]],
    }


def test_keras2_settings_keep_their_old_meaning(tmp_path):
    config = [
        layer(
            "Dense", "a/b", units=2, use_bias=False, batch_input_shape=[None, 3], activation="hard_sigmoid"
        ),
        layer("Reshape", "image", target_shape=[1, 1, 2]),
        layer("SpatialDropout2D", "drop", rate=0.5, noise_shape=None, trainable=True),
        layer(
            "DepthwiseConv2D", "twice", kernel_size=[1, 1], use_bias=False, groups=1, kernel_constraint=None
        ),
    ]
    weights = {"a/b": [W / 10], "twice": [np.full([1, 1, 2, 1], 2, np.float32)]}
    expected = 2 * np.clip(0.2 * (X @ W / 10) + 0.5, 0, 1)
    check(keras2_file(tmp_path / "m.h5", "Sequential", config, weights), [X], expected[:, None, None])


def test_keras2_nested_models_and_tensorflow_functions(tmp_path):
    inner = functional("inner", layer("ReLU", "relu", [["inner_in", 0, 0, {}]]))
    cut = {
        "class_name": "__tuple__",
        "items": [{"class_name": "__ellipsis__"}, {"start": 1, "stop": None, "step": None}],
    }
    config = functional(
        "outer",
        {**layer("Functional", "inner", [["outer_in", 0, 0, {}]]), "config": inner},
        layer("TFOpLambda", "minus", ["inner", 1, 0, {"y": ["outer_in", 0, 0]}], function="math.subtract"),
        layer(
            "SlicingOpLambda", "cut", ["minus", 0, 0, {"slice_spec": cut}], function="__operators__.getitem"
        ),
    )
    check(keras2_file(tmp_path / "m.h5", "Functional", config), [X], (np.maximum(X, 0) - X)[:, 1:])


def test_keras2_cannot_name_any_function(tmp_path):
    config = functional("m", layer("TFOpLambda", "read", ["m_in", 0, 0, {}], function="io.read_file"))
    with pytest.raises(LoadError, match=r"tf.io.read_file"):
        load(keras2_file(tmp_path / "m.h5", "Functional", config))


def test_a_keras2_zip_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "m.keras", "w") as archive:
        archive.writestr("config.json", "{}")
        archive.writestr("metadata.json", '{"keras_version": "2.15.0"}')
    with pytest.raises(LoadError, match=r"Keras 2.15.0"):
        load(tmp_path / "m.keras")


def test_a_stateful_layer_keeps_its_state():
    model = keras.Sequential([keras.Input(batch_shape=[1, 2, 3]), layers.SimpleRNN(2, stateful=True)])
    model(X[None])
    source = load(model)
    assert source.graph.effects
    np.testing.assert_allclose(run(source, X[None]), model(X[None]), rtol=1e-5)
