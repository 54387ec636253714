"""Each hint is followed, and what once needed one just works."""

import ast
import re
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.compiler.mlir.stablehlo import stablehlo
from tensorflow.compiler.tf2xla.python import xla

import tvm_tf_frontend as ttf
from tvm_tf_frontend.runtime.profile import brief
from tvm_tf_frontend.tf.load import load
from tvm_tf_frontend.tf.reference import prepared_reference

from .support import DENSE_OF_X, W, X, check, dense, graph_def, node, run, save_checkpoint, v1

IMAGE = np.random.default_rng(0).integers(0, 256, (700, 600, 3)).astype(np.uint8)


def offered(error):
    return {
        key: ast.literal_eval(names) for key, names in re.findall(r"`(\w+puts)=(\[.*?\])`", str(error.value))
    }


def refusal(graph, kind=ttf.UnsupportedError, **options):
    with pytest.raises(kind) as error:
        ttf.from_tensorflow(graph, **options)
    return error


def homemade(before, after):
    def build():
        tf.identity(after(tf.negative(before(v1.placeholder(tf.float32, [1, 64], "x")), "odd")), "y")

    proto = graph_def(build)
    node(proto, "odd").op = "Homemade"
    return proto


def heavy(x):
    return tf.matmul(x, np.ones([64, 64], "f"), name="heavy")


def test_a_cut_is_offered_only_if_it_keeps_the_model():
    assert offered(refusal(homemade(tf.identity, tf.identity))) == {}
    for proto, cut in [
        (homemade(heavy, tf.identity), {"outputs": ["heavy"]}),
        (homemade(heavy, tf.exp), {"outputs": ["heavy"]}),
        (homemade(tf.exp, heavy), {"inputs": ["odd"]}),
    ]:
        assert offered(refusal(proto)) == cut
        assert "MatMul" in {node.op for node in load(proto, **cut).graph.walk()}


def test_a_model_in_stablehlo():
    text = """module @m { func.func public @main(%x: tensor<3xf32>) -> tensor<3xf32> {
        %y = stablehlo.negate %x : tensor<3xf32>
        return %y : tensor<3xf32> } }"""
    module = stablehlo.serialize_portable_artifact_str(text, stablehlo.get_minimum_version())

    @tf.function(input_signature=[tf.TensorSpec([3])])
    def exported(x):
        return xla.call_module(
            [x / 2], version=9, module=module, Tout=[tf.float32], Sout=[[3]], platforms=["CPU"]
        )

    error = refusal(exported)
    assert "StableHLO" in str(error.value) and "fallback=True" in str(error.value) and not offered(error)
    np.testing.assert_array_equal(ttf.compile(exported, fallback=True)(X[0]), -X[0] / 2)


def test_outputs_are_offered_where_leftovers_read_an_empty_variable():
    def build():
        tf.add(dense(), v1.get_variable("unset", [2]), "leftover")
        tf.negative(v1.get_default_graph().get_tensor_by_name("y:0"), "wanted")

    options = offered(refusal(graph_def(build), ttf.GraphError))
    assert options == {"outputs": ["wanted"]}
    check(graph_def(build), [X], -DENSE_OF_X, **options)


def test_a_signature_that_gives_one_tensor_two_keys(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        y = dense()
        x = session.graph.get_tensor_by_name("x:0")
        v1.saved_model.simple_save(session, str(tmp_path / "m"), {"a": x, "b": x}, {"y": y, "z": y})
    assert load(tmp_path / "m", inputs=["b", "a"]).input_names == ("b",)
    model = ttf.compile(tmp_path / "m")
    for feeds in ({"a": X}, {"b": X}, {"a": X, "b": X.copy()}):
        np.testing.assert_array_equal([*model.run(feeds).values()], [DENSE_OF_X] * 2)
    with pytest.raises(ttf.UsageError, match="passed twice"):
        model.run({"a": X, "b": -X})


def test_an_op_with_no_kernel_is_named():
    proto = graph_def(lambda: tf.raw_ops.InfeedDequeue(dtype=tf.float32, shape=[], name="y"))
    with pytest.raises(ttf.RunError, match="InfeedDequeue"):
        prepared_reference(load(proto).graph)([])
    with pytest.raises(ttf.Error, match="InfeedDequeue"):
        ttf.compile(proto, fallback=True)()


@pytest.mark.parametrize("sharded", [False, True])
def test_a_v1_checkpoint_by_any_of_its_names(tmp_path, sharded):
    folder = save_checkpoint(tmp_path, steps=(2, 3), sharded=sharded, write_version=1)
    for path in (folder, folder / "checkpoint", folder / "model-3", *folder.glob("model-3*")):
        check(path, [X], X @ W * 3)
    check(folder / "model-2", [X], X @ W * 2)


def test_an_unzipped_keras_file(tmp_path):
    network = keras.Sequential([keras.Input([3]), keras.layers.Dense(2)])
    network.save(tmp_path / "m.keras")
    with zipfile.ZipFile(tmp_path / "m.keras") as archive:
        archive.extractall(tmp_path / "unzipped.keras")
    for name in ("", "config.json", "model.weights.h5"):
        check(tmp_path / "unzipped.keras" / name, [X], network(X))


def classifier(file):
    """As the graph of Relay's tutorial begins."""
    pixels = tf.raw_ops.DecodeJpeg(contents=tf.constant(file, name="contents"), channels=3, name="DecodeJpeg")
    return tf.reduce_max(pixels[::7, ::5], [0, 1], name="y")


def test_a_constant_image_is_decoded_while_converting():
    jpeg, png = tf.io.encode_jpeg(IMAGE).numpy(), tf.io.encode_png(IMAGE).numpy()
    for file in (jpeg, png):
        model = ttf.compile(graph_def(lambda file=file: classifier(file)))
        np.testing.assert_array_equal(model(), tf.io.decode_image(file).numpy()[::7, ::5].max((0, 1)))
    huge = png[:16] + (20000).to_bytes(4) * 2 + png[24:]
    assert "DecodeJpeg" in str(refusal(graph_def(lambda: classifier(huge))).value)


@pytest.mark.parametrize("name", ["contents", "DecodeJpeg:0"])
def test_a_tensor_named_in_shape_is_an_input(name):
    source = load(graph_def(lambda: classifier(b"")), shape={name: IMAGE.shape})
    assert source.input_names == (name.removesuffix(":0"),)
    np.testing.assert_array_equal(run(source, IMAGE), IMAGE[::7, ::5].max((0, 1)))


def test_shape_cuts_a_signature_too():
    function = tf.function(lambda x: tf.exp(tf.abs(x, name="inner")), input_signature=[tf.TensorSpec([2])])
    assert check(function, [X], np.exp(X), shape={"inner": [None, 3]}).input_names == ("inner",)


def test_a_profile_leaves_out_the_scopes_of_calls():
    names = ["StatefulPartitionedCall_1/net/PartitionedCall/dense/MatMul", "MyPartitionedCall/a", "b", "c"]
    assert brief(names) == "net/dense/MatMul, MyPartitionedCall/a, b, ..."
