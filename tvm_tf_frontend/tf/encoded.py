"""Bytes that a decoding op accepts, for made-up inputs."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ..graph.functional import origin
from ..graph.uses import Use
from .values import encode_text

# Makes up values of a dtype and a shape.
Values = Callable[[str, Sequence[int]], np.ndarray]

_IMAGE_DECODERS = ("DecodeJpeg", "DecodePng", "DecodeImage", "DecodeAndCropJpeg", "ExtractJpegShape")
_PARSERS = ("ParseExample", "ParseExampleV2", "ParseSingleExample")
_LISTS = {"float32": "float_list", "int64": "int64_list", "string": "bytes_list"}
_SAMPLE_RATE, _LIST_LENGTH = 16000, 2


def is_decoder(use: Use) -> bool:
    return use.position == 0 and use.node.op in (*_IMAGE_DECODERS, *_PARSERS, "DecodeWav")


def encode_for(use: Use, values: Values, size: int) -> bytes:
    """An image of `size` pixels a side, a second of sound, or a tf.Example."""
    if use.node.op in _PARSERS:
        features = {
            key: {_LISTS[dtype]: {"value": values(dtype, [length]).tolist()}}
            for key, dtype, length in _features(use)
        }
        return tf.train.Example(features={"feature": features}).SerializeToString()
    if use.node.op == "DecodeWav":
        channels = max(use.node.attrs["desired_channels"], 1)
        return tf.audio.encode_wav(values("float32", [_SAMPLE_RATE, channels]), _SAMPLE_RATE).numpy()
    encode = tf.io.encode_png if use.node.op == "DecodePng" else tf.io.encode_jpeg
    return encode(values("uint8", [size, size, 3])).numpy()


def _features(use: Use) -> list[tuple[str, str, int]]:
    """The key, dtype and length of each. Keys that are computed are not found."""
    attrs, nodes = use.node.attrs, use.graph.nodes
    dtypes = [*attrs["sparse_types"], *attrs["Tdense"], *attrs.get("ragged_value_types", ())]
    lengths = [
        *[_LIST_LENGTH] * len(attrs["sparse_types"]),
        *(int(np.prod([dim or _LIST_LENGTH for dim in shape.dims])) for shape in attrs["dense_shapes"]),
        *[_LIST_LENGTH] * len(attrs.get("ragged_value_types", ())),
    ]
    keys: list[Any]
    if use.node.op == "ParseSingleExample":
        keys = [*map(encode_text, (*attrs["sparse_keys"], *attrs["dense_keys"]))]
    else:
        operands = use.node.inputs[2 : 5 if use.node.op == "ParseExampleV2" else 2 + len(dtypes)]
        keys = [
            key for x in operands for key in np.ravel(nodes[origin(nodes, x).node].attrs.get("value", ()))
        ]
    return list(zip((key.decode(errors="replace") for key in keys), dtypes, lengths, strict=False))
