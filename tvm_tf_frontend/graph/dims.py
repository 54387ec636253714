"""Shapes as users write them."""

import operator
import re
from collections.abc import Mapping
from typing import Any

from ..errors import UsageError
from .ir import Shape


def parse_shape(name: str, dims: Any) -> Shape:
    """From a sequence or a TensorShape."""
    try:
        if isinstance(dims, str | bytes | Mapping):
            raise TypeError
        return Shape(tuple(map(_parse_dim, dims)))
    except (TypeError, ValueError):
        raise UsageError(
            f"The shape of '{name}' must be a list of dims, not {dims!r}. A dim is an int, None or -1 "
            "for an unknown size, or a name that equal unknown sizes share."
        ) from None


def _parse_dim(dim: Any) -> int | str | None:
    """A size, None for an unknown one, or a name. Each may be given as text."""
    dim = getattr(dim, "value", dim)  # TF1's Dimension
    if dim in (None, "?", "None"):
        return None
    if isinstance(dim, str) and dim and not re.fullmatch(r"-?[0-9]+", dim):
        return dim
    size = int(dim) if isinstance(dim, str) else operator.index(dim)
    if isinstance(dim, bool) or not -1 <= size < 2**63:
        raise ValueError
    return None if size == -1 else size
