import pytest
import tensorflow as tf

import tvm_tf_frontend as ttf


class Shop(tf.Module):
    @tf.function(input_signature=[tf.TensorSpec([None, 2], name="x")])
    def scale(self, x):
        return {"y": 2 * x}

    @tf.function(
        input_signature=[tf.TensorSpec([None], tf.string, "word"), tf.TensorSpec([None], tf.int32, "k")]
    )
    def label(self, word, k):
        return {"price": tf.gather([1.5, 2.5], k), "same": tf.identity(word), "same_bytes": word + ""}

    @tf.function(input_signature=[tf.TensorSpec([], tf.int64, "steps")])
    def spin(self, steps):
        return {
            "z": tf.while_loop(lambda i, _: i < steps, lambda i, z: (i + 1, tf.cos(z)), [steps * 0, 0.0])[1]
        }


@pytest.fixture(scope="session")
def libraries(tmp_path_factory):
    """shop.so has three signatures, of which the first doubles. triple.so has one."""
    folder = tmp_path_factory.mktemp("served")
    ttf.compile(Shop(), signature=["scale", "label", "spin"]).save(folder / "shop.so")
    triple = tf.function(lambda x: {"y": 3 * x}, input_signature=[tf.TensorSpec([None, 2], name="x")])
    ttf.compile(triple).save(folder / "triple.so")
    return folder
