"""From a GraphDef to TVM, step by step: first with stock TVM, then with the tuned kernels."""

import numpy as np
import tensorflow as tf
import tvm
from tvm import relax

import tvm_tf_frontend as ttf

rng = np.random.default_rng(0)
image = rng.standard_normal((1, 28, 28, 3), np.float32)

# 1. A frozen graph. One on disk is read with `tf.compat.v1.GraphDef.FromString`, or passed by its path.
with tf.Graph().as_default() as graph:
    x = tf.compat.v1.placeholder(tf.float32, [None, 28, 28, 3], name="image")
    features = tf.nn.relu(tf.nn.conv2d(x, rng.standard_normal((3, 3, 3, 8), np.float32), 1, "SAME"))
    logits = tf.reduce_mean(features, [1, 2]) @ rng.standard_normal((8, 10), np.float32)
    tf.nn.softmax(logits, name="scores")
graph_def = graph.as_graph_def()

with tf.compat.v1.Session(graph=graph) as session:
    expected = session.run("scores:0", {"image:0": image})

# 2. Convert it to Relax. `shape` fixes the batch that the graph leaves open.
mod, params = ttf.from_tensorflow(graph_def, shape={"image": image.shape}, outputs=["scores"])
print(mod["main"].script())

# 3. It is an ordinary IRModule, so any TVM pipeline and target takes it.
vm = relax.VirtualMachine(tvm.compile(mod, "llvm"), tvm.cpu())
scores = vm["main"](tvm.runtime.tensor(image)).numpy()
np.testing.assert_allclose(scores, expected, rtol=1e-4, atol=1e-6)

# 4. Stock TVM neither fuses nor schedules its CPU kernels. `build` does.
model = ttf.build(mod, target="llvm", params=params)
np.testing.assert_allclose(model.run({"image": image})["scores"], expected, rtol=1e-4, atol=1e-6)
print(model.profile({"image": image}))

# 5. The weights were constants so far. To handle them yourself, keep them as parameters of `main`.
mod, params = ttf.from_tensorflow(graph_def, shape={"image": image.shape}, keep_params_in_input=True)
print({name: value.shape for name, value in params.items()})
np.testing.assert_allclose(ttf.build(mod, params=params)(image), expected, rtol=1e-4, atol=1e-6)
