"""Trained classifiers from Hugging Face, with inputs of the kind that they were trained on."""

from collections.abc import Callable
from importlib import resources
from itertools import product
from typing import Any

import numpy as np

from .workloads import Calibrated, Feeds, Workload

RESNET = "microsoft/resnet-50"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
IMAGE_SIZE = 224
TEXT_LENGTH = 32

# These come with scikit-image. No photograph is in both sets.
CALIBRATION_PHOTOS = ("astronaut.png", "rocket.jpg", "ihc.png", "coins.png")
EVALUATION_PHOTOS = (
    "chelsea.png",
    "coffee.png",
    "motorcycle_left.png",
    "camera.png",
    "clock_motion.png",
    "hubble_deep_field.jpg",
    "brick.png",
    "retina.jpg",
)

# The reviews are model-written, and have no labels: TensorFlow's answer is the truth. Each opinion is
# said of each subject. Some are lukewarm or mixed, so that not every logit is far from the boundary.
CALIBRATION_SUBJECTS = ("this comedy", "the director's second feature")
CALIBRATION_OPINIONS = (
    "{} is a delight.",
    "{} wastes a fine cast on a script with nothing to say.",
    "i laughed, i cried, and i would gladly sit through {} again tomorrow.",
    "avoid {}.",
    "{} has its moments, though there are not many of them.",
    "for all its rough edges, and there are plenty, {} ends up winning you over with its warmth.",
    "{} opens on friday.",
    "what a loud, clumsy and tiresome thing {} turned out to be!",
)
EVALUATION_SUBJECTS = ("the film", "this sequel", "her new thriller", "the three-hour documentary")
EVALUATION_OPINIONS = (
    "{} is wonderful.",
    "{} is a dreary mess.",
    "{} is sharp, funny and beautifully acted from start to finish.",
    "i kept checking my watch all through {}.",
    "nobody should miss {}, the best surprise of the year.",
    "{} mistakes noise for excitement and length for depth.",
    "{} is not bad at all.",
    "{} is not as clever as it thinks it is.",
    "{} starts slowly, but the last act rewards your patience.",
    "the photography is lovely, yet {} left me cold.",
    "{} is about what you would expect.",
    "{} is neither a triumph nor a disaster.",
    "you could do worse than {} on a rainy afternoon.",
    "{} is silly, predictable and sort of fun.",
    "{} follows two brothers who return to the town where they grew up.",
    "i wanted to love {}, and for twenty minutes or so i almost did.",
)


def resnet() -> Calibrated:
    from transformers import TFResNetForImageClassification

    network = TFResNetForImageClassification.from_pretrained(RESNET, use_safetensors=True)
    return _classifier(network, _images(CALIBRATION_PHOTOS, 4), _images(EVALUATION_PHOTOS, 8))


def distilbert() -> Calibrated:
    from transformers import TFDistilBertForSequenceClassification

    network = TFDistilBertForSequenceClassification.from_pretrained(DISTILBERT, use_safetensors=True)
    calibration = _reviews(CALIBRATION_OPINIONS, CALIBRATION_SUBJECTS)
    return _classifier(network, calibration, _reviews(EVALUATION_OPINIONS, EVALUATION_SUBJECTS))


def _classifier(network: Any, calibration: list[Feeds], evaluation: list[Feeds]) -> Calibrated:
    """Its one output is the logits of a batch of one."""
    import tensorflow as tf

    feeds = {name: value.copy() for name, value in evaluation[0].items()}
    signature = [tf.TensorSpec(value.shape, value.dtype, name) for name, value in feeds.items()]

    def forward(*inputs: Any) -> list[Any]:
        return [network(dict(zip(feeds, inputs, strict=True)), training=False).logits]

    function = tf.function(forward, input_signature=signature, autograph=False)
    return Calibrated(Workload(function, feeds), calibration, evaluation)


def _images(photos: tuple[str, ...], crops: int) -> list[Feeds]:
    """Square crops of each photograph, every other one flipped, normalised as ImageNet's are."""
    from PIL import Image

    rng, samples = np.random.default_rng(0), []
    for name, index in product(photos, range(crops)):
        with (resources.files("skimage") / "data" / name).open("rb") as file:
            photo = Image.open(file).convert("RGB")
        side = int(min(photo.size) * rng.uniform(0.6, 1))
        left, top = (int(rng.integers(extent - side + 1)) for extent in photo.size)
        crop = photo.resize((IMAGE_SIZE,) * 2, Image.Resampling.BICUBIC, (left, top, left + side, top + side))
        pixels = np.asarray(crop)[:, :: -1 if index % 2 else 1] / 255
        pixels = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        samples.append({"pixel_values": np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32)})
    return samples


def _reviews(opinions: tuple[str, ...], subjects: tuple[str, ...]) -> list[Feeds]:
    from transformers import AutoTokenizer

    tokenizer, samples = AutoTokenizer.from_pretrained(DISTILBERT), []
    for opinion, subject in product(opinions, subjects):
        encoded = tokenizer(
            opinion.format(subject), padding="max_length", max_length=TEXT_LENGTH, truncation=True
        )
        samples.append(
            {name: np.array([encoded[name]], np.int32) for name in ("input_ids", "attention_mask")}
        )
    return samples


CLASSIFIERS: dict[str, Callable[[], Calibrated]] = {"resnet50-trained": resnet, "distilbert": distilbert}
