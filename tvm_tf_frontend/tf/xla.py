"""The attributes of XLA's ops, some of which are serialised messages."""

from typing import Any

from google.protobuf.message import DecodeError
from tensorflow.compiler.xla import xla_data_pb2

from ..errors import GraphError
from .values import encode_text


def parse(message: str, attribute: str) -> Any:
    """`message` names a type in xla_data.proto."""
    try:
        return getattr(xla_data_pb2, message).FromString(encode_text(attribute))
    except DecodeError as error:
        raise GraphError(f"an attribute is not a serialised {message}") from error
