"""Compile once for any size: unknown and named dims, Select, sizes that depend on data, and errors."""

import numpy as np
import tensorflow as tf

import tvm_tf_frontend as ttf

rng = np.random.default_rng(0)


@tf.function(input_signature=[tf.TensorSpec([None, None], name="x"), tf.TensorSpec([None], tf.bool, "keep")])
def clean(x, keep):
    # Select's vector picks rows, where SelectV2's broadcasts along the last axis, as NumPy's does.
    rows = tf.raw_ops.Select(condition=keep, x=x, y=tf.zeros_like(x))
    # What is not selected never reaches the result: the NaNs of this logarithm do not.
    logs = tf.where(x > 0, tf.math.log(x), 0.0)
    # The size of this one depends on the data.
    kept = tf.boolean_mask(x, keep)
    return {"rows": rows, "logs": logs, "kept": kept}


# 1. None is any size. A string is too, and dims with the same name must be equal.
model = ttf.compile(clean, shape={"x": ["batch", None], "keep": ["batch"]})
print(model)

for batch, width in [(3, 3), (100, 7), (0, 5)]:
    x, keep = rng.standard_normal((batch, width), np.float32), rng.random(batch) < 0.5
    results = model.run({"x": x, "keep": keep})
    for name, expected in clean(x, keep).items():
        np.testing.assert_allclose(results[name], expected, rtol=1e-5, atol=1e-6)
    print({name: result.shape for name, result in results.items()})

# 2. Inputs that do not fit the signature are refused before anything runs.
try:
    model(np.ones((3, 2), np.float32), [True, False])
except ttf.UsageError as error:
    print("UsageError:", error)


# 3. Broadcasting is decided at run time. Where TensorFlow raises, so does the model, naming the node.
@tf.function(input_signature=[tf.TensorSpec([None]), tf.TensorSpec([None])])
def add(a, b):
    return tf.add(a, b, name="total")


model = ttf.compile(add)
try:
    model([1, 2, 3], [1, 2])
except ttf.RunError as error:
    print("RunError:", error)
np.testing.assert_array_equal(model([1, 2, 3], [10]), [11, 12, 13])

# 4. `infer_shapes` annotates a GraphDef with what can be known before running it.
graph_def = ttf.infer_shapes(add.get_concrete_function().graph.as_graph_def(), shape={"a": [8], "b": [1]})
for node in graph_def.node:
    print(node.name, [tf.TensorShape(shape) for shape in node.attr["_output_shapes"].list.shape])
