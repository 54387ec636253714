"""The inputs that `verify` makes up, and what it says of defaults and of results that prove nothing."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.loading.support import graph_def, v1
from tvm_tf_frontend.cli.made_up import candidates
from tvm_tf_frontend.graph.dropout import off_value
from tvm_tf_frontend.runtime.interface import TensorSpec
from tvm_tf_frontend.tf.load import load
from tvm_tf_frontend.tf.reference import prepared_reference


def fed(shape=(4, 8), dtype=tf.float32, name="x"):
    return v1.placeholder(dtype, shape, name)


def switch(dtype=tf.float32):
    return fed([], dtype, "s")


def floor_dropout(x, keep):
    return x / keep * tf.floor(keep + tf.random.uniform(tf.shape(x)))


def half(x):
    return tf.nn.dropout(x, 0.5)


SWITCHES = {
    "floor": (lambda x: floor_dropout(x, switch()), 1),
    "keep_prob": (lambda x: v1.nn.dropout(x, keep_prob=switch()), 1),
    "rate": (lambda x: tf.nn.dropout(x, switch()), 0),
    "rate of floor": (lambda x: floor_dropout(x, 1 - switch()), 0),
    "training": (lambda x: tf.cond(switch(tf.bool), lambda: half(x), lambda: x), 0),
    "inference": (lambda x: tf.cond(switch(tf.bool), lambda: x, lambda: half(x)), 1),
    "not inference": (lambda x: tf.cond(~switch(tf.bool), lambda: half(x), lambda: x), 1),
    "select": (lambda x: tf.where(switch(tf.bool), x, half(x)), 1),
    "in a loop": (lambda x: (keep := switch(), tf.map_fn(lambda row: floor_dropout(row, keep), x))[1], 1),
    "a scale": (lambda x: half(x) * switch(), None),
}


def made_up(build, seed=0):
    source = load(graph_def(lambda: tf.identity(build(), "y")), outputs=["y"])
    attrs = [source.graph.nodes[name].attrs for name in source.graph.inputs]
    specs = [
        TensorSpec(x, a["dtype"], a["shape"].dims) for x, a in zip(source.input_names, attrs, strict=True)
    ]
    feeds = next(candidates(specs, seed, source))
    return source, feeds, prepared_reference(source.graph)([*feeds.values()])[0]


@pytest.mark.parametrize("name", SWITCHES)
def test_dropout_is_switched_off(name):
    build, off = SWITCHES[name]
    source, feeds, result = made_up(lambda: build(fed()))
    assert off_value(source.graph, "s") == off
    assert np.array_equal(result, feeds["x"]) == (off is not None)


def test_a_flag_is_false_and_a_width_is_the_weights():
    _, feeds, result = made_up(lambda: tf.where(switch(tf.bool), 0.0, fed([None, None]) @ tf.ones([7, 2])))
    assert (feeds["s"], feeds["x"].shape, result.shape) == (False, (1, 7), (1, 2))


def test_words_come_from_each_inputs_table():
    def ids(words, vocabulary):
        return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(vocabulary, [0, 1]), -1)[words]

    def build():
        words = tf.strings.split(tf.strings.lower(fed([2], tf.string, "text"))).values
        is_yes = tf.cast(tf.equal(fed([20], tf.string, "answer"), "yes"), tf.int32)
        return tf.concat(
            [ids(fed([20], tf.string, "city"), ["Oslo", "Rome"]), ids(words, ["a", "b"]), is_yes], 0
        )

    _, feeds, result = made_up(build)
    assert {b"Oslo", b"Rome"} <= {*feeds["city"]} and b"a" not in feeds["city"] and b"yes" in feeds["answer"]
    assert result.size == 20 + 24 + 20 and np.mean(result >= 0) > 0.7


def parsed():
    features = {"f": tf.io.FixedLenFeature([3], tf.float32), "n": tf.io.VarLenFeature(tf.int64)}
    found = tf.io.parse_example(fed([None], tf.string), features | {"r": tf.io.RaggedFeature(tf.string)})
    return tf.stack([tf.size(found["f"]), tf.size(found["n"].values), tf.size(found["r"].values)])


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (parsed, [3, 2, 2]),
        (lambda: tf.shape(tf.audio.decode_wav(fed([], tf.string)).audio), [16000, 1]),
        (lambda: tf.shape(tf.io.decode_jpeg(fed([], tf.string))), [32, 32, 3]),
        (lambda: tf.shape(tf.strings.to_number(fed([2], tf.string))), [2]),
    ],
    ids=["example", "wav", "jpeg", "number"],
)
def test_strings_suit_their_decoder(build, expected):
    assert made_up(build)[2].tolist() == expected


def test_verify_a_keras_model_of_text(tvm_tf):
    layers = [keras.layers.TextVectorization(vocabulary=["good", "bad"]), keras.layers.Embedding(4, 2)]
    keras.Sequential([keras.Input([1], dtype="string"), *layers]).save("m.keras")
    report = tvm_tf("verify", "m.keras", "--json").json
    assert (report["match"], report["outputs"][0]["shape"], report["warnings"]) == (True, [1, 12, 2], [])


def test_unknown_sizes_grow_until_the_graph_has_a_result(tvm_tf, write_graph):
    def build():
        pooled = tf.nn.max_pool2d(fed([None, None, None, 1])[:, 40:], 50, 1, "VALID")
        tf.identity(v1.nn.dropout(pooled, keep_prob=switch()), "y")

    report = tvm_tf("verify", write_graph(build), "--outputs", "y", "--json").json
    assert (report["match"], report["inputs"][0]["shape"], report["warnings"]) == (True, [1, 128, 128, 1], [])


def test_a_default_that_leaves_dropout_on(tvm_tf, write_graph):
    def build():
        keep, scale = (
            v1.placeholder_with_default(0.5, [], "keep"),
            v1.placeholder_with_default(2.0, [], "scale"),
        )
        tf.identity(floor_dropout(fed(), keep) * scale, "y")

    path = write_graph(build)
    for command in ("inspect", "verify"):
        outcome = tvm_tf(command, path)
        assert outcome.code == 0 and "scale  2." in outcome.out
        assert (
            "'keep' defaults to 0.5, which leaves dropout on" in outcome.out and "feed it 1.0" in outcome.out
        )
    assert "'y' is random" in outcome.out and "no values to compare" in outcome.out
    assert "It matches TensorFlow." in tvm_tf("verify", path, "--shape", "keep:[]").out


def test_results_that_prove_nothing(tvm_tf, write_graph):
    def build():
        x = fed([4])
        results = {"none": x[x > 5], "nans": tf.sqrt(x - 5), "noise": tf.random.uniform([4]), "y": -x}
        for name, result in results.items():
            tf.identity(result, name)

    report = tvm_tf("verify", write_graph(build), "--outputs", "none,nans,noise,y", "--json").json
    assert "error" not in report, report
    assert [output["proves_nothing"] for output in report["outputs"]] == ["empty", "all NaN", "random", None]
    assert report["match"] and "'none' is empty, 'nans' is all NaN" in report["warnings"][0]
