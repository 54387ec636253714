"""The models and their inputs. TensorFlow is imported late, to keep it out of the memory figures."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from . import tasks
from .recipes import Workload, from_keras, normal

Feeds = dict[str, np.ndarray]


@dataclass(frozen=True)
class Calibrated:
    """A workload with inputs to quantise it by, and other inputs to judge the result by."""

    workload: Workload
    calibration: list[Feeds]
    evaluation: list[Feeds]


def application(name: str, batch: int = 1, unknown: int = 0, size: int = 224) -> Workload:
    def build(keras: Any) -> Any:
        return getattr(keras.applications, name)(weights=None, classifier_activation=None)

    # EfficientNet takes pixel values and scales them itself.
    scale = 255 if name.startswith("Efficient") else 1
    return from_keras(build, {"image": scale * normal(batch, size, size, 3)}, unknown)


def encoder(masked: bool = False, unknown: int = 0) -> Workload:
    width, heads, vocabulary = 768, 12, 8000

    def build(keras: Any) -> Any:
        layers = keras.layers
        tokens = keras.Input([None], dtype="int32")
        mask = keras.ops.expand_dims(keras.ops.not_equal(tokens, 0), 1)
        x = layers.Embedding(vocabulary, width)(tokens)
        for _ in range(4):
            attention = layers.MultiHeadAttention(heads, width // heads)
            x = layers.LayerNormalization()(x + attention(x, x, attention_mask=mask if masked else None))
            hidden = layers.Dense(4 * width, activation="gelu")(x)
            x = layers.LayerNormalization()(x + layers.Dense(width)(hidden))
        return keras.Model(tokens, x)

    tokens = np.random.default_rng(0).integers(1, vocabulary, (1, 128), np.int32)
    if masked:
        tokens[:, 100:] = 0
    return from_keras(build, {"tokens": tokens}, unknown)


def lstm() -> Workload:
    def build(keras: Any) -> Any:
        layers = [keras.layers.LSTM(256, return_sequences=True), keras.layers.LSTM(256)]
        return keras.Sequential([keras.Input([100, 128]), *layers])

    return from_keras(build, {"steps": normal(1, 100, 128)})


def mlp() -> Workload:
    def build(keras: Any) -> Any:
        hidden = [keras.layers.Dense(128, activation="relu") for _ in range(2)]
        return keras.Sequential([keras.Input([64]), *hidden, keras.layers.Dense(10)])

    return from_keras(build, {"features": normal(1, 64)})


def large_mlp() -> Workload:
    def build(keras: Any) -> Any:
        hidden = [keras.layers.Dense(4096, activation="relu") for _ in range(2)]
        return keras.Sequential([keras.Input([2048]), *hidden, keras.layers.Dense(128)])

    return from_keras(build, {"features": normal(1, 2048)})


def calibrated(workload: Workload, count: int = 8) -> Calibrated:
    """A Keras workload, with inputs drawn like its feed to calibrate on. The feed itself is held out."""
    feeds, seeds = workload.feeds, range(1, count + 1)
    samples = [{name: _draw_like(value, seed) for name, value in feeds.items()} for seed in seeds]
    return Calibrated(workload, samples, [feeds])


def _draw_like(value: np.ndarray, seed: int) -> np.ndarray:
    """Normal floats of the same spread, or tokens of the same range with the same padding."""
    if value.dtype.kind == "f":
        return value.std() * normal(*value.shape, seed=seed)
    tokens = np.random.default_rng(seed).integers(1, value.max(), value.shape, value.dtype, endpoint=True)
    return np.where(value == 0, value, tokens)


def _recorded(folder: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """A case's description, and the inputs of its first run."""
    case = json.loads((folder / "case.json").read_text())
    values = np.load(folder / "values.npz")
    return case, {name: values[f"run0_in{index}"] for index, name in enumerate(case["inputs"])}


def _frozen(folder: Path, case: dict[str, Any], feeds: dict[str, np.ndarray], shapes: Any) -> Workload:
    from tensorflow.core.framework.graph_pb2 import GraphDef

    graph = GraphDef.FromString((folder / case.get("source", "graph.pb")).read_bytes())
    outputs = [name if ":" in name else f"{name}:0" for name in case["outputs"]]
    return Workload(graph, feeds, outputs, dict(zip(feeds, shapes, strict=True)))


def basic_pitch(folder: Path) -> Workload:
    """Frozen, since `tf.saved_model.load` cannot restore the Keras 2 optimiser that was saved with it."""
    import tensorflow as tf
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    case, recorded = _recorded(folder)
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        meta = tf.compat.v1.saved_model.load(session, ["serve"], str(folder / case["source"]))
        signature = meta.signature_def["serving_default"]
        feeds = {signature.inputs[name].name.removesuffix(":0"): value for name, value in recorded.items()}
        outputs = [signature.outputs[name].name for name in case["outputs"]]
        nodes = sorted({name.split(":")[0] for name in outputs})
        graph = tf.compat.v1.graph_util.convert_variables_to_constants(session, session.graph_def, nodes)
    # The second freezing inlines the function calls, which the peers' converters do not enter.
    imported = tf.compat.v1.wrap_function(lambda: tf.import_graph_def(graph, name=""), [])
    flat = convert_variables_to_constants_v2(imported.prune([f"{name}:0" for name in feeds], outputs))
    shapes = {name: [*value.shape] for name, value in feeds.items()}
    return Workload(flat.graph.as_graph_def(), feeds, [tensor.name for tensor in flat.outputs], shapes)


def fsrcnn(folder: Path) -> Workload:
    case, feeds = _recorded(folder)
    tiled = {name: np.tile(image, (1, 6, 6, 1)) for name, image in feeds.items()}
    return _frozen(folder, case, tiled, [[1, None, None, 1]])


def mtcnn(folder: Path) -> Workload:
    case, feeds = _recorded(folder)
    return _frozen(folder, case, feeds, [[None, None, 3], [], [], [3]])


def gnn_gradient(folder: Path, nodes: int = 10_000, edges: int = 100_000, width: int = 128) -> Workload:
    case, _ = _recorded(folder)
    sources = np.random.default_rng(0).integers(-1, nodes, edges, np.int32)
    values = [normal(nodes, width), sources, np.zeros((), np.float32), np.ones((1, 1), np.float32)]
    # Three types of edge. Each has a slice of the edges, their scales, a weight matrix and activations.
    bounds = [0, edges // 2, edges * 8 // 10, edges]
    for start, end in pairwise(bounds):
        values += [*np.array([[start, 0], [end - start, width]], np.int32), normal(end - start, 1)]
        values += [normal(width, width, seed=start), normal(end - start, width)]
    return _frozen(folder, case, dict(zip(case["inputs"], values, strict=True)), case["shapes"])


WORKLOADS: dict[str, Callable[..., Workload]] = {
    "resnet50": partial(application, "ResNet50"),
    "resnet50-batch8": partial(application, "ResNet50", batch=8),
    "mobilenetv2": partial(application, "MobileNetV2"),
    "efficientnetb0": partial(application, "EfficientNetB0"),
    "densenet121": partial(application, "DenseNet121"),
    "inceptionv3": partial(application, "InceptionV3", size=299),
    "encoder": encoder,
    "encoder-masked": partial(encoder, masked=True, unknown=2),
    "encoder-long": tasks.long_encoder,
    "decoder": tasks.decoder,
    "lstm": lstm,
    "mlp": mlp,
    "mlp-large": large_mlp,
    "unet": tasks.unet,
    "recommender": tasks.recommender,
    "audio": tasks.audio,
    "detector": tasks.detector,
    "training": tasks.training,
    "basic-pitch": basic_pitch,
    "fsrcnn": fsrcnn,
    "mtcnn": mtcnn,
    "gnn-gradient": gnn_gradient,
}
# The workloads that run only when they are named.
ON_REQUEST = ("densenet121", "inceptionv3", "mlp-large")
# The workloads that are read from a folder, and that folder's name.
FROM_CASES = {
    "basic-pitch": "basic_pitch",
    "fsrcnn": "fsrcnn_frozen",
    "mtcnn": "mtcnn",
    "gnn-gradient": "select_gnn_gradient_cluster",
}


def make(name: str, cases: Path | None) -> Workload:
    if name not in FROM_CASES:
        return WORKLOADS[name]()
    found = sorted(cases.glob(f"**/{FROM_CASES[name]}/case.json")) if cases else []
    if not found:
        raise SystemExit(f"There is no {FROM_CASES[name]}/case.json below {cases}.")
    return WORKLOADS[name](found[0].parent)
