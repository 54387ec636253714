"""Inputs that are made up. Where there is a graph, they follow from how it uses each."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ..graph import dropout
from ..graph.functional import origin
from ..graph.ir import Graph, Node, Ref
from ..graph.uses import Use, uses
from ..runtime.feeds import default_of
from ..runtime.interface import TensorSpec

if TYPE_CHECKING:
    from ..tf.load import Source

# For the dims that a model leaves open.
SIZES = (32, 64, 128, 256, 512, 1024, 4096, 16384)
_MOST_ELEMENTS = 1 << 22
_WORDS_IN_A_TEXT, _UNKNOWN_WORDS = 12, 0.1
_WEIGHTED = frozenset({"Conv2D", "Conv3D", "DepthwiseConv2dNative", "MatMul", "BatchMatMulV2"})
_KEEPS_LAST_AXIS = frozenset(
    {"Identity", "IdentityN", "Cast", "Add", "AddV2", "Sub", "Mul", "RealDiv", "ResizeBilinear"}
)

Feeds = dict[str, np.ndarray]


@dataclass(frozen=True)
class _Role:
    """What a graph tells of one input."""

    # The value that turns dropout off.
    off: int | None = None
    # The size of the last axis, from the weights that it meets.
    width: int | None = None
    # For a string: what decodes it, the words that the model knows, and whether it is split into words.
    decoder: Use | None = None
    vocabulary: Sequence[bytes] = ()
    is_text: bool = False


def candidates(specs: Sequence[TensorSpec], seed: int, source: "Source | None" = None) -> Iterator[Feeds]:
    """Ever larger inputs. The first axis is a batch of 1, and then as large as the others."""
    nodes = source.graph.inputs if source else [""] * len(specs)
    roles = [_role(source.graph, *pair) if source else _Role() for pair in zip(nodes, specs, strict=True)]
    has_images = any(role.decoder and "Example" not in role.decoder.node.op for role in roles)
    tried: set[Any] = set()
    for size, is_batch in itertools.product(SIZES, (True, False)):
        shapes = _shapes(specs, roles, 1 if is_batch else size, size)
        key = shapes, has_images and size
        is_small = sum(map(np.prod, shapes)) <= _MOST_ELEMENTS and not (has_images and size > 1024)
        if key not in tried and (is_small or not tried):
            tried.add(key)
            random = np.random.default_rng(seed)
            yield {
                spec.name: _input(spec, role, shape, size, random)
                for spec, role, shape in zip(specs, roles, shapes, strict=True)
            }


def _shapes(specs: Sequence[TensorSpec], roles: Sequence[_Role], first: int, others: int) -> tuple[Any, ...]:
    named: dict[str, int] = {}

    def size(spec: TensorSpec, role: _Role, axis: int) -> int:
        dim, is_last = spec.shape[axis], axis == len(spec.shape) - 1
        chosen = first if axis == 0 else role.width if is_last and role.width else others
        return named.setdefault(dim, chosen) if isinstance(dim, str) else chosen if dim is None else dim

    pairs = zip(specs, roles, strict=True)
    return tuple(tuple(size(spec, role, axis) for axis in range(len(spec.shape))) for spec, role in pairs)


def _input(spec: TensorSpec, role: _Role, shape: Sequence[int], size: int, random: Any) -> np.ndarray:
    if role.off is not None:
        return np.full(shape, role.off, spec.dtype)
    if spec.default and not shape:
        return default_of(spec)
    if role.decoder:
        from ..tf.encoded import encode_for

        return _strings(shape, partial(encode_for, role.decoder, partial(_values, role, random), size))
    return _values(role, random, spec.dtype, shape)


def _values(role: _Role, random: Any, dtype: str, shape: Sequence[int]) -> np.ndarray:
    """Values that few models refuse: a scalar is often a rate, a count or a flag, and an integer an index."""
    if dtype == "string":
        count = _WORDS_IN_A_TEXT if role.is_text else 1
        return _strings(shape, lambda: b" ".join(_word(role.vocabulary, random) for _ in range(count)))
    kind = np.dtype(dtype).kind
    if kind == "b" and not shape:
        return np.array(False)
    if kind in "biu":
        values = random.integers(0 if shape else 1, 256 if dtype == "uint8" else 2, shape)
    else:
        values = random.uniform(-1 if shape else 0.5, 1, shape)
    return np.asarray(values + 1j * random.uniform(-1, 1, shape) if kind == "c" else values).astype(dtype)


def _strings(shape: Sequence[int], make: Any) -> np.ndarray:
    count = int(np.prod(shape))
    return np.fromiter((make() for _ in range(count)), object, count).reshape(shape)


def _word(vocabulary: Sequence[bytes], random: Any) -> bytes:
    """Where the model has no words, a numeral: it may be parsed, as well as hashed."""
    if len(vocabulary) and random.random() >= _UNKNOWN_WORDS:
        return vocabulary[random.integers(len(vocabulary))]
    return b"%d" % random.integers(100)


def _role(graph: Graph, name: str, spec: TensorSpec) -> _Role:
    if spec.dtype != "string":
        found = uses(graph, Ref(name), lambda use: use.node.op in _KEEPS_LAST_AXIS)
        off = None if any(dim != 1 for dim in spec.shape) else dropout.off_value(graph, name)
        return _Role(off, next(filter(None, map(_width, found)), None))
    from ..tf.encoded import is_decoder

    readers = list(uses(graph, Ref(name), lambda use: "string" in (use.node.dtypes or ())))
    tables = [_source(use, 0) for use in readers if use.node.op.startswith("LookupTableFind")]
    return _Role(
        decoder=next(filter(is_decoder, readers), None),
        # Within a loop or a branch, a table is known only as an argument.
        vocabulary=_keys(tables) or _keys(list(graph.walk()) if tables else ()) or _compared(readers),
        is_text=any(use.node.op.startswith("StringSplit") for use in readers),
    )


def _source(use: Use, position: int) -> Node:
    return use.graph.nodes[origin(use.graph.nodes, use.node.inputs[position]).node]


def _keys(tables: Sequence[Node]) -> list[bytes]:
    keys = (node.attrs["_keys"] for node in tables if "_keys" in node.attrs)
    return [word for array in keys if array.dtype == object for word in array.flat]


def _compared(readers: Sequence[Use]) -> list[bytes]:
    others = (_source(use, 1 - use.position) for use in readers if use.node.op in ("Equal", "NotEqual"))
    constants = (node.attrs["value"] for node in others if node.op == "Const")
    return [word for array in constants if array.dtype == object for word in array.flat]


def _width(use: Use) -> int | None:
    attrs = use.node.attrs
    is_last = attrs.get("data_format", "C").endswith("C") and not attrs.get("transpose_a", attrs.get("adj_x"))
    if use.node.op not in _WEIGHTED or use.position or not is_last:
        return None
    weights = _source(use, 1)
    if weights.op == "ReadVariableOp":
        weights = use.graph.nodes[weights.inputs[0].node]
    shape = np.shape(weights.attrs.get("value", weights.attrs.get("_value")))
    return shape[-1 if attrs.get("transpose_b", attrs.get("adj_y")) else -2] if len(shape) > 1 else None
