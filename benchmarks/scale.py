"""How time and memory grow with the graph, the number of calls and the weights."""

import statistics
from pathlib import Path
from typing import Any

import numpy as np

import tvm_tf_frontend as ttf

from . import engines, tasks
from .measure import Settings, figure, in_new_process, megabytes, print_table, progress, timed

Rows = list[list[str]]


def report(settings: Settings) -> None:
    progress("compiling chains")
    rows = in_new_process(_chains)
    in_new_process(_save_model, settings.scratch)
    rows += in_new_process(_many_calls, settings.scratch)
    in_new_process(_save_long_encoder, settings.scratch)
    short, long = (in_new_process(_call_memory, settings.scratch, length) for length in (2048, 16_384))
    rows.append(
        ["encoder-long at 2,048 and at 16,384 tokens", f"peak memory +{short:.0f} and +{long:.0f} MB"]
    )
    print_table("Scale", ["what", "figure"], rows)


def _chain(nodes: int) -> Any:
    """One path of elementwise ops, half of them with a constant of their own, and a matmul now and then."""
    import tensorflow as tf

    rng = np.random.default_rng(0)
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [4, 16], "x")
        while graph.version < nodes:
            x = tf.tanh(x * rng.uniform(0.5, 1.5) + rng.random(16, np.float32))
            x = tf.nn.relu(x @ rng.standard_normal((16, 16), np.float32)) - x
    return graph.as_graph_def()


def _chains() -> Rows:
    ttf.compile(_chain(10))  # The first one pays for the imports.
    # The machine's speed drifts, so the short compile is repeated on both sides of the long one.
    seconds = [timed(ttf.compile, _chain(nodes))[1] for nodes in (1000, 1000, 10_000, 1000, 1000)]
    large = seconds.pop(2)
    small = statistics.mean(seconds)
    return [
        ["Compile 1,000 nodes", f"{figure(small)} s"],
        ["Compile 10,000 nodes", f"{figure(large)} s, {large / small:.1f} times as long"],
        ["Convert 100,000 nodes", f"{figure(timed(ttf.from_tensorflow, _chain(100_000))[1])} s"],
    ]


def _save_model(folder: Path) -> None:
    import tensorflow as tf

    @tf.function(input_signature=[tf.TensorSpec([None, 16])], autograph=False)
    def many_calls(x: Any) -> Any:
        return tf.nn.softmax(tf.nn.relu(x @ tf.ones([16, 32])) @ tf.ones([32, 8]))

    ttf.compile(many_calls).save(folder / "many_calls.so")


def _many_calls(folder: Path) -> Rows:
    model, x = ttf.load(folder / "many_calls.so"), np.ones((2000, 16), np.float32)
    resident = []
    for calls in (1000, 100_000):
        for rows in np.random.default_rng(calls).integers(0, len(x), calls):
            model(x[:rows])
        resident.append(megabytes("VmRSS"))
    return [["100,000 calls with 2,000 shapes", f"memory +{resident[1] - resident[0]:.1f} MB"]]


def _save_long_encoder(folder: Path) -> None:
    engines.compile_workload(tasks.long_encoder(unknown=2)).save(folder / "long.so")


def _call_memory(folder: Path, length: int) -> float:
    model = ttf.load(folder / "long.so")
    model(np.ones((1, 1), np.int32))
    before = megabytes()
    model(np.ones((1, length), np.int32))
    return megabytes() - before


def large_weights(settings: Settings, layers: int = 10, width: int = 7936) -> None:
    source, library = settings.scratch / "large", settings.scratch / "large.so"
    size = layers * width * width * 4 / 1e6
    progress("writing the SavedModel")
    expected = in_new_process(_save_large, source, layers, width)
    steps = {
        "Compile, run and save": in_new_process(_compile_large, source, library, expected),
        "Load and run": in_new_process(_load_large, library, expected),
    }
    rows = (
        [step, figure(seconds), figure(peak), f"{peak / size:.2f}"] for step, (seconds, peak) in steps.items()
    )
    print_table(
        f"A SavedModel with {figure(size)} MB of weights", ["step", "s", "peak MB", "peak / weights"], rows
    )


def _save_large(folder: Path, layers: int, width: int) -> np.ndarray:
    import tensorflow as tf

    def forward(x: Any) -> Any:
        for weight in module.weights:
            x = tf.tanh(x @ weight)
        return x

    module = tf.Module()
    module.weights = [
        tf.Variable(tf.random.uniform([width, width], -1, 1) * (3 / width) ** 0.5) for _ in range(layers)
    ]
    module.forward = tf.function(forward, input_signature=[tf.TensorSpec([1, width])], autograph=False)
    tf.saved_model.save(module, str(folder), module.forward)
    return module.forward(tf.ones([1, width])).numpy()


def _compile_large(source: Path, library: Path, expected: np.ndarray) -> tuple[float, float]:
    def work() -> None:
        model = ttf.compile(source)
        np.testing.assert_allclose(model(np.ones_like(expected)), expected, atol=1e-4)
        model.save(library)

    return timed(work)[1], megabytes()


def _load_large(library: Path, expected: np.ndarray) -> tuple[float, float]:
    result, seconds = timed(lambda: ttf.load(library)(np.ones_like(expected)))
    np.testing.assert_allclose(result, expected, atol=1e-4)
    return seconds, megabytes()
