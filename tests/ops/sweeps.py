"""Differential tests of one model, compiled once with unknown dims, on many operands."""

import numpy as np
import pytest
import tensorflow as tf

import tvm_tf_frontend as ttf
from tvm_tf_frontend.tf import oracle

from .harness import Fixed, assert_same, case


def compiled(build, *operands):
    """A function of arrays like these operands that gives our outputs, and one that gives TensorFlow's."""
    example = case("", build, *operands)
    with tf.Graph().as_default() as graph:
        pairs = zip(example.arrays, example.shapes(unknown=True), strict=True)
        inputs = [tf.compat.v1.placeholder(array.dtype, shape) for array, shape in pairs]
        outputs = [tf.identity(x) for x in tf.nest.flatten(build(*inputs))]
    names, results = [x.name for x in inputs], [x.name for x in outputs]
    model = ttf.compile(graph.as_graph_def(), inputs=names, outputs=results)

    def ours(*arrays):
        found = model.run(dict(zip(names, arrays, strict=True)))
        return [found[name] for name in results]

    theirs = tf.compat.v1.Session(graph=graph, config=oracle.config()).make_callable(outputs, inputs)
    return ours, lambda *arrays: [np.asarray(x) for x in theirs(*arrays)]


def sweep(build, samples, tolerance=None):
    """On each tuple of operands, give what TensorFlow gives or raise where it does. Most must be valid."""
    samples, answered = list(samples), 0
    ours, theirs = compiled(build, *samples[0])
    for sample in samples:
        arrays = [np.asarray(x.value if isinstance(x, Fixed) else x) for x in sample]
        try:
            expected = theirs(*arrays)
        except tf.errors.OpError:
            with pytest.raises(ttf.RunError, match="node '"):
                ours(*arrays)
        else:
            assert_same(ours(*arrays), expected, tolerance)
            answered += 1
    assert answered > len(samples) / 3


def random_indices(rng, shape):
    """Of a sparse tensor, in order. It may have no entries, or all."""
    return np.argwhere(rng.random(shape) < rng.choice([0, 0.3, 0.6, 1], p=[0.1, 0.4, 0.4, 0.1]))


def spoiled(rng, array, low=-2, high=7):
    """Mostly the integers as they are, and now and then with one of them changed."""
    array = array.copy()
    if array.size and rng.random() < 0.15:
        array.flat[rng.integers(array.size)] = rng.integers(low, high)
    return array
