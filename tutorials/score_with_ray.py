"""Score a data set on many machines with Ray Data. It needs the `ray` extra.

Each actor loads the library once, and never imports TensorFlow. Here Ray runs on this machine alone. For a
cluster, drop the arguments of `ray.init`, and put the library and the data where every node can read them.
"""

import os
import tempfile
from pathlib import Path

import numpy as np

import tvm_tf_frontend as ttf


class Scorer:
    def __init__(self, library):
        # Ray gives an actor one core.
        self.model = ttf.load(library, threads=1)

    def __call__(self, batch):
        return {"id": batch["id"], "scores": self.model(batch["features"])}


def compile_network(library):
    import keras

    layers = [keras.layers.Dense(64, "relu"), keras.layers.Dense(3, "softmax")]
    network = keras.Sequential([keras.Input([16]), *layers])
    # In a cluster of mixed CPUs, name a level that all have: target="x86-64-v3".
    ttf.compile(network).save(library)
    return network


if __name__ == "__main__":
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On Linux too, this keeps Ray on loopback.
    import ray

    features = np.random.default_rng(0).standard_normal((10_000, 16), np.float32)
    with tempfile.TemporaryDirectory() as folder, ray.init("local", num_cpus=3, include_dashboard=False):
        library = Path(folder, "model.so")
        network = compile_network(library)
        rows = ray.data.from_items(
            [{"id": k, "features": row} for k, row in enumerate(features)], override_num_blocks=8
        )
        scored = rows.map_batches(
            Scorer, fn_constructor_args=[library], batch_size=512, compute=ray.data.ActorPoolStrategy(size=2)
        )
        result = scored.take_batch(len(features))

    # The batches come back in any order.
    np.testing.assert_allclose(result["scores"][result["id"].argsort()], network(features), atol=1e-5)
    print(f"Two actors scored {len(result['id']):,} rows, and gave TensorFlow's answers.")
