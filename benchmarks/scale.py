"""How time and memory grow with the graph, the trips of a loop, the number of calls and the weights."""

import statistics
import sys
from pathlib import Path
from typing import Any

import numpy as np

import tvm_tf_frontend as ttf

from .measure import Settings, figure, in_new_process, interleaved, megabytes, print_table, progress, timed

Rows = list[list[str]]


def report(settings: Settings) -> None:
    progress("compiling chains")
    rows = in_new_process(_chains)
    progress("running loops")
    in_new_process(_save_models, settings.scratch)
    for name, how in (("long_loop", "as one kernel"), ("branching_loop", "with a branch, in the VM")):
        rows += in_new_process(_long_loop, settings.scratch / f"{name}.so", how)
    for measure in (_list_loop, _growing_loop, _many_calls):
        rows += in_new_process(measure, settings.scratch)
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


def _save_models(folder: Path) -> None:
    import tensorflow as tf

    def repeat(trips: Any, step: Any, first: Any, shape: Any = None) -> Any:
        shapes = shape and (tf.TensorShape([]), shape)
        return tf.while_loop(lambda i, _: i < trips, lambda i, x: (i + 1, step(i, x)), (0, first), shapes)[1]

    def long_loop(trips: Any) -> Any:
        return repeat(trips, lambda _, x: x + 1, tf.zeros([8], tf.float64))

    def branching_loop(trips: Any) -> Any:
        def step(i: Any, x: Any) -> Any:
            return tf.cond(i % 2 == 0, lambda: x + 3, lambda: x - 1)

        return repeat(trips, step, tf.zeros([8], tf.float64))

    def list_loop(trips: Any) -> Any:
        def write(i: Any, items: Any) -> Any:
            return items.write(i, tf.fill([64], i))

        return repeat(trips, write, tf.TensorArray(tf.int32, trips, element_shape=[64])).stack()

    def growing_loop(trips: Any) -> Any:
        def append(i: Any, rows: Any) -> Any:
            return tf.concat([rows, tf.fill([1, 1024], i)], 0)

        return repeat(trips, append, tf.zeros([0, 1024], tf.int32), tf.TensorShape([None, 1024]))

    def many_calls(x: Any) -> Any:
        return tf.nn.softmax(tf.nn.relu(x @ tf.ones([16, 32])) @ tf.ones([32, 8]))

    for function in (long_loop, branching_loop, list_loop, growing_loop, many_calls):
        spec = tf.TensorSpec([None, 16]) if function is many_calls else tf.TensorSpec([], tf.int32)
        traced = tf.function(function, input_signature=[spec], autograph=False)
        ttf.compile(traced).save(folder / f"{function.__name__}.so")


def _long_loop(path: Path, how: str) -> Rows:
    model, trips = ttf.load(path), 10_000_000
    model(1000)
    before = megabytes()
    result, seconds = timed(model, trips)
    assert (result == trips).all() and "tensorflow" not in sys.modules
    figures = f"{figure(seconds / trips * 1e6)} µs a trip, peak memory +{megabytes() - before:.1f} MB"
    return [[f"10 million trips {how}, without TensorFlow", figures]]


def _list_loop(folder: Path) -> Rows:
    model = ttf.load(folder / "list_loop.so")
    assert (model(100)[:, 0] == np.arange(100)).all()
    short, long = interleaved({"short": lambda: model(1000), "long": lambda: model(10_000)}, 7).values()
    return [
        ["A loop that writes a list, 1,000 trips", f"{figure(short * 1e3)} ms"],
        ["The same, 10,000 trips", f"{figure(long * 1e3)} ms, {long / short:.1f} times as long"],
    ]


def _growing_loop(folder: Path) -> Rows:
    model = ttf.load(folder / "growing_loop.so")
    before = megabytes()
    size = model(1000).nbytes / 1e6
    return [[f"A loop whose value grows to {size:.1f} MB", f"peak memory +{megabytes() - before:.1f} MB"]]


def _many_calls(folder: Path) -> Rows:
    model, x = ttf.load(folder / "many_calls.so"), np.ones((2000, 16), np.float32)
    resident = []
    for calls in (1000, 100_000):
        for rows in np.random.default_rng(calls).integers(0, len(x), calls):
            model(x[:rows])
        resident.append(megabytes("VmRSS"))
    return [["100,000 calls with 2,000 shapes", f"memory +{resident[1] - resident[0]:.1f} MB"]]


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
