"""Ragged and sparse inputs and outputs."""

import pickle

import numpy as np
import pytest
import tensorflow as tf

import tvm_tf_frontend as ttf
from tvm_tf_frontend.tf.load import load

from .support import run, shapes, v1

IDS = tf.ragged.constant([[1, 2], [], [3]])
DEEP = tf.ragged.constant([[[1.0], [2, 3]], [[]]])
WEIGHTS = tf.sparse.from_dense([[0, 1.5, 0], [2, 0, 0]])
SPECS = [tf.RaggedTensorSpec([None, None], tf.int32), tf.SparseTensorSpec([None, 3]), tf.TensorSpec([])]

INPUTS = {
    "ids.values": ("ids", IDS.values),
    "ids.row_splits": ("ids_1", IDS.row_splits),
    "w.indices": ("w", WEIGHTS.indices),
    "w.values": ("w_1", WEIGHTS.values),
    "w.dense_shape": ("w_2", WEIGHTS.dense_shape),
    "x": ("x", tf.constant(2.0)),
}
FEEDS = {name: value.numpy() for name, (_, value) in INPUTS.items()}
FLAT_FEEDS = {flat: value.numpy() for flat, value in INPUTS.values()}
OUTPUTS = ("r.values", "r.row_splits", "s.indices", "s.values", "s.dense_shape", "t")
FLAT_OUTPUTS = {
    "live": ("r/RaggedTensor/0", "r/RaggedTensor/1", *(f"s/SparseTensor/{i}" for i in range(3)), "t"),
    "signed": ("r/0", "r/1", "s/indices", "s/values", "s/dense_shape", "t"),
    "unsigned": tuple(f"output_{i}" for i in range(6)),
}


def serve(ids, w, x):
    return {"r": ids.with_values(ids.values + 1), "s": w.with_values(w.values * x), "t": -x}


def flatten(structure):
    return [x.numpy() for x in tf.nest.flatten(structure, expand_composites=True)]


EXPECTED = flatten(serve(IDS, WEIGHTS, INPUTS["x"][1]))


@pytest.fixture(scope="module", params=FLAT_OUTPUTS)
def saved(request, tmp_path_factory):
    module = tf.Module()
    module.serve = source = tf.function(serve, input_signature=SPECS, autograph=False)
    if request.param != "live":
        source = tmp_path_factory.mktemp("parts")
        tf.saved_model.save(module, str(source), module.serve if request.param == "signed" else {})
    return source, FLAT_OUTPUTS[request.param]


def test_parts_have_names_and_flat_names(saved):
    source, flat_outputs = saved
    model = ttf.compile(source)
    assert [spec.name for spec in model.inputs] == list(INPUTS)
    np.testing.assert_equal(model(*FEEDS.values()), tuple(EXPECTED))
    for feeds in FEEDS, FLAT_FEEDS:
        results = pickle.loads(pickle.dumps(model.run(feeds)))
        np.testing.assert_equal([*results.items()], [*zip(OUTPUTS, EXPECTED, strict=True)])
        np.testing.assert_equal([results[name] for name in flat_outputs], EXPECTED)
    first = flat_outputs[0]
    assert first in results and results.get(first) is results.pop(first) and first not in results
    with pytest.raises(KeyError):
        results["r"]


def test_options_take_both_names(saved):
    source, flat_outputs = saved
    for feeds, output in (FLAT_FEEDS, flat_outputs[0]), (FEEDS, "r.values"):
        inputs, splits = [*feeds][::-1], [*feeds][1]
        part = load(source, inputs=inputs, outputs=[output], shape={splits: [4]})
        assert ([*shapes(part)], shapes(part)[splits], part.output_names) == (inputs, (4,), (output,))
        np.testing.assert_array_equal(run(part, *map(feeds.get, inputs)), EXPECTED[0])
    assert {*FLAT_FEEDS, *flat_outputs} <= {node.name for node in ttf.export_graph(source).node}


def test_nested_splits_lists_and_keywords():
    @tf.function(autograph=False)
    def function(pair, scale, *, z, a):
        return z, pair[1].values.row_splits * scale, pair[1], a

    arguments = [IDS.values, DEEP], 2
    source = load(function.get_concrete_function(*arguments, z=IDS.values, a=IDS))
    fed = {"pair": IDS.values, "z": IDS.values, "a.values": IDS.values, "a.row_splits": IDS.row_splits}
    fed |= {"pair_1.values.values": DEEP.values.values, "pair_1.values.row_splits": DEEP.values.row_splits}
    fed |= {"pair_1.row_splits": DEEP.row_splits}
    results = run(source, *(fed[name] for name in source.input_names))
    np.testing.assert_equal(results, flatten(function(*arguments, z=IDS.values, a=IDS)))
    assert source.output_names[1:4] == ("output_1", "output_2.values.values", "output_2.row_splits")


def test_a_name_that_is_taken_leaves_the_flat_ones():
    function = tf.function(lambda: {"r": IDS, "r.values": IDS.values}, input_signature=[], autograph=False)
    assert load(function).output_names == ("r/RaggedTensor/0", "r/RaggedTensor/1", "r.values")


def test_a_tf1_signature(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        w = v1.sparse_placeholder(tf.float32, [None, 3])
        v1.saved_model.simple_save(session, str(tmp_path / "m"), {"w": w}, {"y": tf.sparse.to_dense(w)})
    source = load(tmp_path / "m", shape={"w/values": [2]})
    assert source.input_names == ("w.indices", "w.values", "w.dense_shape")
    assert "w/indices" in source.input_aliases[0]
    np.testing.assert_array_equal(run(source, *flatten(WEIGHTS)), tf.sparse.to_dense(WEIGHTS))
