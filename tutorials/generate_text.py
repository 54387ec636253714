"""Generating text from one saved file: the loop, the cache and the sampling are all compiled.

The decoder is tiny, and learns one sentence here. A Hugging Face model goes the same way:

    generate = tf.function(lambda ids: network.generate(ids, max_new_tokens=32), input_signature=[...])
"""

import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

import tvm_tf_frontend as ttf

TEXT = np.frombuffer(b"the loop is in the library, and so is the cache.", np.uint8).astype(np.int32)
WIDTH = 32
rng = np.random.default_rng(0)
shapes = [(128, WIDTH), (len(TEXT), WIDTH), (WIDTH, 3 * WIDTH)]
embedding, positions, projection = (tf.Variable(rng.standard_normal(x, np.float32) / 4) for x in shapes)


def decode(new, keys, values):
    """The logits that follow each new byte, and the cache with those bytes in it."""
    seen, count = tf.shape(keys)[0], tf.shape(new)[0]
    x = tf.gather(embedding, new) + positions[seen : seen + count]
    query, key, value = tf.split(x @ projection, 3, 1)
    keys, values = tf.concat([keys, key], 0), tf.concat([values, value], 0)
    is_earlier = tf.range(seen + count) <= seen + tf.range(count)[:, None]
    x += tf.nn.softmax(tf.where(is_earlier, tf.matmul(query, keys, transpose_b=True), -1e9)) @ values
    return tf.matmul(x, embedding, transpose_b=True), keys, values


EMPTY = tf.zeros([0, WIDTH])


@tf.function
def learn():
    with tf.GradientTape() as tape:
        logits = decode(TEXT[:-1], EMPTY, EMPTY)[0]
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(TEXT[1:], logits))
    weights = [embedding, positions, projection]
    for weight, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
        weight.assign_sub(0.3 * tf.convert_to_tensor(gradient))


for _ in range(600):
    learn()


@tf.function(input_signature=[tf.TensorSpec([None], tf.int32, "prompt"), tf.TensorSpec([], tf.int32, "seed")])
def generate(prompt, seed):
    def step(text, keys, values):
        logits, keys, values = decode(text[tf.shape(keys)[0] :], keys, values)
        chosen = tf.random.stateless_categorical(2 * logits[-1:], 1, [seed, tf.size(text)], tf.int32)
        return tf.concat([text, chosen[0]], 0), keys, values

    growing = (tf.TensorShape([None]), tf.TensorShape([None, WIDTH]), tf.TensorShape([None, WIDTH]))
    return tf.while_loop(lambda text, *_: tf.size(text) < len(TEXT), step, (prompt, EMPTY, EMPTY), growing)[0]


with tempfile.TemporaryDirectory() as folder:
    # For a large model, weights="int8" makes the file a quarter of the size, and each token faster.
    ttf.compile(generate).save(Path(folder, "writer.so"))
    model = ttf.load(Path(folder, "writer.so"))

text = model(prompt=TEXT[:8], seed=1)
print(text.astype(np.uint8).tobytes().decode())
np.testing.assert_array_equal(text, generate(TEXT[:8], 1))
