"""An op that has no rule: write one, leave the op to TensorFlow, or cut it off."""

import numpy as np
import tensorflow as tf

import tvm_tf_frontend as ttf
from tvm_tf_frontend.emit import maths

# 1. A graph with a custom op. Its library need not be loaded, or even exist here.
with tf.Graph().as_default() as graph:
    tf.compat.v1.placeholder(tf.float32, [None], name="x")
graph_def = graph.as_graph_def()
graph_def.node.add(name="y", op="CappedExp", input=["x"]).attr["cap"].f = 2.0

try:
    ttf.compile(graph_def)
except ttf.UnsupportedError as error:
    print(error)


# 2. A rule gets a builder, the op's inputs, and its attributes as keywords. `map` makes an elementwise
#    kernel, which is fused and vectorised like the built-in ones, for any shape.
def capped_exp(b, x, *, cap):
    return b.map(lambda value: maths.minimum(maths.exp(value), cap), x)


x = np.linspace(-2, 2, 9, dtype=np.float32)
model = ttf.compile(graph_def, rules={"CappedExp": capped_exp})
np.testing.assert_allclose(model(x), np.minimum(np.exp(x), 2), rtol=1e-6)


# 3. Some ops, such as decoding an image, only TensorFlow can run. `fallback` leaves them to it, in as few
#    clusters as it can, and compiles the rest. Such a model needs TensorFlow wherever it runs.
@tf.function(input_signature=[tf.TensorSpec([], tf.string, name="file")])
def brightness(file):
    return tf.reduce_mean(tf.cast(tf.io.decode_png(file, channels=3, name="pixels"), tf.float32))


pixels = np.arange(48, dtype=np.uint8).reshape(4, 4, 3)
file = tf.io.encode_png(pixels).numpy()
model = ttf.compile(brightness, fallback=True)
print("In TensorFlow:", model.clusters)
np.testing.assert_allclose(model(file), brightness(file), rtol=1e-5)

# 4. Or cut the graph after them and do their work yourself. That model needs no TensorFlow.
model = ttf.compile(brightness, inputs=["pixels"])
np.testing.assert_allclose(model(pixels), brightness(file), rtol=1e-5)
