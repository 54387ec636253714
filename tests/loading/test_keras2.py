"""Keras 2's files and models. The expected values are tf-keras's own."""

import json
import shutil
import zipfile

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tf_keras import layers

from tvm_tf_frontend.errors import LoadError
from tvm_tf_frontend.tf.load import load

from .support import W, X, check, edit_keras_file, run

pytestmark = pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")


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


def saved(model, folder, extension=".h5"):
    model.save(folder / f"m{extension}")
    return folder / f"m{extension}"


def applied(function, dims=(3,), **options):
    x = tf_keras.Input(dims, name="x", **options)
    return tf_keras.Model(x, function(x))


@pytest.mark.parametrize(("merge", "extension"), [(layers.Concatenate, ".h5"), (layers.Add, ".keras")])
def test_masks_merge_by_the_old_rule(tmp_path, merge, extension):
    ids, extra = tf_keras.Input([3], dtype="int32", name="ids"), tf_keras.Input([3, 2], name="extra")
    merged = merge()([layers.Embedding(4, 2, mask_zero=True)(ids), extra])
    model = tf_keras.Model([ids, extra], layers.SimpleRNN(2)(merged))
    arrays = [np.int32([[1, 2, 0]]), W[None] / 4]
    check(saved(model, tmp_path, extension), arrays, model(arrays))


def test_wrappers_states_and_attention_as_they_were_written_before_2_13(tmp_path):
    def network(x):
        state = layers.Dense(2)(x[:, 0])
        steps = layers.Bidirectional(layers.SimpleRNN(2, return_sequences=True, unroll=True))(
            layers.TimeDistributed(layers.Dense(2))(x), initial_state=[state, -state]
        )
        return layers.Attention(use_scale=True)([steps, steps])

    def without_modules(config):
        newer = {"module", "registered_name", "build_config"}
        return json.loads(json.dumps(config), object_hook=lambda d: {k: d[k] for k in d.keys() - newer})

    model = applied(network, [2, 3])
    check(edit_keras_file(saved(model, tmp_path), without_modules), [X[None]], model(X[None]))


def test_mixed_precision(tmp_path):
    model = applied(layers.Dense(2, dtype=tf_keras.mixed_precision.Policy("mixed_float16")))
    result = run(load(saved(model, tmp_path)), X)
    assert result.dtype == np.float16
    np.testing.assert_array_equal(result, model(X))


def test_an_early_gru_resets_before_its_product(tmp_path):
    model = applied(layers.GRU(2, reset_after=False, unroll=True), [2, 3])

    def forget(config):
        del config["config"]["layers"][1]["config"]["reset_after"]
        return config

    check(edit_keras_file(saved(model, tmp_path), forget), [X[None]], model(X[None]))


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("declared", [{}, {"batch_input_shape": [None, 3]}])
def test_a_nested_models_calls_count_from_zero_or_one(tmp_path, first, declared):
    inner = {"name": "inner", "layers": [layer("Rescaling", "twice", scale=2, **declared)]}
    nested = layer("Sequential", "inner", [["m_in", 0, 0, {}]], [["inner", first, 0, {}]]) | {"config": inner}
    config = functional("m", nested) | {"output_layers": [["inner", first + 1, 0]]}
    check(keras2_file(tmp_path / "m.h5", "Model", config), [X], 4 * X)


def test_a_model_and_its_files_have_the_same_names(tmp_path):
    x = tf_keras.Input([3], name="in/put")
    model = tf_keras.Model(x, layers.Dense(2, tf.nn.relu6, name="a/b")(x - 0.5))
    archive = saved(model, tmp_path, ".keras")
    shutil.unpack_archive(archive, tmp_path / "unpacked", "zip")
    for source in (model, saved(model, tmp_path), archive, tmp_path / "unpacked"):
        source = check(source, [X], model(X))
        assert (source.input_names, source.output_names) == (("in.put",), ("a.b",))
    sequential = tf_keras.Sequential([layers.Dense(2, input_shape=[3], name="first")])
    source = check(sequential, [X], sequential(X))
    assert (source.input_names, source.output_names) == (("first_input",), ("output_0",))


def test_the_archive_of_keras_2_13(tmp_path):
    lookup = layers.IntegerLookup(output_mode="multi_hot")
    lookup.adapt([7, 7, 8])
    model = tf_keras.Sequential([tf_keras.Input([2], dtype="int64"), lookup, *map(layers.Dense, [3] * 6)])
    parts, old = tmp_path / "parts", "_layer_checkpoint_dependencies"
    shutil.unpack_archive(saved(model, tmp_path, ".keras"), parts, "zip")
    (parts / "assets" / "layers").rename(parts / "assets" / old)
    with h5py.File(parts / "model.weights.h5", "r+") as weights:
        for number in range(5, 0, -1):
            weights.move(f"layers/dense_{number}", f"layers/dense_{2 * number}")
        weights.move("layers", old)
    ids = np.int64([[8, 1]])
    check(shutil.make_archive(tmp_path / "old", "zip", parts), [ids], model(ids))


def test_custom_objects_of_either_version(tmp_path):
    def scale_on(package):
        class Scale(package.layers.Layer):
            def build(self, shape):
                self.factor = self.add_weight(name="factor", shape=shape[-1:])

            def call(self, x):
                return x * self.factor

        return Scale

    def cube(x):
        return x**3

    model = applied(lambda x: layers.Activation(cube)(scale_on(tf_keras)()(x)))
    path = saved(model, tmp_path)
    with pytest.raises(LoadError, match=r"'(Scale|cube)'.*custom_objects"):
        load(path)
    for package in (tf_keras, keras):
        with package.saving.custom_object_scope({"Scale": scale_on(package), "cube": cube}):
            check(path, [X], model(X))


def test_layers_of_keras_3_pass_on_and_see_a_mask(tmp_path):
    def layers_on(package):
        class Double(package.layers.Layer):
            def call(self, x):
                return 2 * x

            def compute_mask(self, x, mask):
                return mask

        class Count(package.layers.Layer):
            def call(self, x, mask=None):
                return tf.reduce_sum(tf.cast(mask, tf.float32), 1)

            def compute_mask(self, x, mask):
                return None

        return {"Double": Double, "Count": Count}

    double, count = layers_on(tf_keras).values()
    path = saved(applied(lambda x: count()(double()(layers.Masking()(x))), [3, 1]), tmp_path)
    with keras.saving.custom_object_scope(layers_on(keras)):
        check(path, [np.float32([[[1], [2], [0]]])], [2])


@pytest.mark.parametrize("extension", [".h5", ".keras"])
@pytest.mark.parametrize("setting", ["function", "output_shape", "mask"])
def test_bytecode_runs_only_if_allowed(tmp_path, extension, setting):
    witness = tmp_path / "ran"
    result = {"function": "abs(x)", "output_shape": "x", "mask": "None"}[setting]
    code = eval(f"lambda x, *mask: (open({str(witness)!r}, 'w').close(), {result})[1]")
    inner = applied(layers.Lambda(**{"function": abs, setting: code}, name="inner"))
    model = applied(layers.TimeDistributed(inner), [2, 3])
    with tf_keras.saving.custom_object_scope({"abs": abs}):
        path = saved(model, tmp_path, extension)
        witness.unlink(missing_ok=True)
        with pytest.raises(LoadError, match=r"'inner'.*allow_lambda"):
            load(path)
        assert not witness.exists()
        check(path, [X[None]], abs(X[None]), allow_lambda=True)


def named(module, name, kind="function"):
    return {"module": module, "class_name": kind, "config": name, "registered_name": name}


@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        ("Activation", {"activation": named("os", "getcwd")}, "os.getcwd"),
        ("Lambda", {"function": named("builtins", "repr")}, "builtins.repr"),
        ("Activation", {"activation": named("this", "s")}, "this.s"),
        ("Activation", {"activation": named("keras.utils", "", "to_categorical")}, "to_categorical"),
        ("ResidualWrapper", {"residual_fn": ["", None, None], "residual_fn_type": "lambda"}, "runs code"),
        ("TensorFlowOpLayer", {"node_def": {"op": "ReadFile"}}, "ReadFile"),
        ("ClassMethod", {"cls_symbol": "io.gfile.GFile", "method_name": "read"}, "GFile.read"),
        ("InstanceProperty", {"attr_name": "__class__"}, "__class__"),
        ("IntegerLookup", {"vocabulary": "private.txt"}, "private.txt"),
    ],
)
def test_a_file_cannot_reach_outside_keras(tmp_path, kind, settings, cause):
    config = {
        "class_name": "Functional",
        "config": functional("m", layer(kind, "a", [["m_in", 0, 0]], **settings)),
    }
    with zipfile.ZipFile(tmp_path / "m.keras", "w") as archive:
        archive.writestr("config.json", json.dumps(config))
        archive.writestr("metadata.json", '{"keras_version": "2.15.0"}')
    for path in (tmp_path / "m.keras", keras2_file(tmp_path / "m.h5", "Functional", config["config"])):
        with pytest.raises(LoadError, match=f"{cause}.*allow_lambda"):
            load(path)


def test_an_op_layer(tmp_path):
    node = {"name": "neg", "op": "Neg", "input": ["m_in"], "attr": {"T": {"type": "DT_FLOAT"}}}
    config = functional("m", layer("TensorFlowOpLayer", "neg", [["m_in", 0, 0, {}]], node_def=node))
    check(keras2_file(tmp_path / "m.h5", "Model", config), [X], -X)


@pytest.mark.parametrize("edge", [["sum", 0, 0], ["relu", 5, 0], ["relu", 0, 5]])
def test_an_edge_from_nowhere_is_refused(tmp_path, edge):
    config = functional(
        "m",
        layer("ReLU", "relu", [["m_in", 0, 0, {}]]),
        layer("TFOpLambda", "sum", ["m_in", 0, 0, {"y": edge}], function="math.add"),
    )
    with pytest.raises(LoadError, match="a tensor that no layer computes"):
        load(keras2_file(tmp_path / "m.h5", "Functional", config))


@pytest.mark.parametrize("kind", ["ragged", "sparse"])
def test_an_input_that_is_not_dense_is_fed_by_its_parts(tmp_path, kind):
    if kind == "ragged":
        model = applied(lambda x: tf.reduce_sum(x, 1), [None], ragged=True)
        fed = tf.RaggedTensor.from_row_splits(X[0], [0, 2, 3])
    else:
        model, fed = applied(layers.Dense(2), sparse=True), tf.sparse.from_dense(X)
    for source in (model, saved(model, tmp_path)):
        loaded = check(source, tf.nest.flatten(fed, expand_composites=True), model(fed))
        assert "x.values" in loaded.input_names


def test_an_input_of_unknown_rank():
    x = tf_keras.Input(type_spec=tf.TensorSpec(None), name="x")
    check(tf_keras.Model(x, tf.matmul(x, W)), [X], X @ W)
