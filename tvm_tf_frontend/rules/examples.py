"""Parsing tf.Example. One kernel finds each wanted feature in each example, and others read its values.

TensorFlow has a parser of its own, which takes less than protocol buffers allow in some places and more in
others. So does this one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..emit import Builder, Tensor, dims, faults, kernel, maths
from ..emit.rows import Rows, Sink, collect
from ..emit.spans import Spans
from ..emit.text import END, Text
from ..graph.ir import Shape
from ..runtime.text import printable
from ..tf.values import decode_text, encode_text
from .lib import hashing, ragged
from .lib.cursor import Cursor
from .registry import rule

_LIMITS = "only constant keys; an error does not say which example it is in"
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
# The field of a Feature that holds a list of each dtype.
_LISTS = {"string": 1, "float32": 2, "int64": 3}


@dataclass(frozen=True)
class _Wanted:
    dense_keys: Sequence[bytes]
    dense_shapes: Sequence[Shape]
    defaults: Sequence[Tensor]
    sparse_keys: Sequence[bytes]
    sparse_types: Sequence[str]
    ragged_keys: Sequence[bytes] = ()
    ragged_types: Sequence[str] = ()
    split_types: Sequence[str] = ()


@rule("ParseExample", strings=True, limits=_LIMITS)
def parse(
    b: Builder,
    examples: Spans,
    names: Tensor,
    sparse_keys: list[Tensor],
    dense_keys: list[Tensor],
    defaults: list[Tensor],
    *,
    sparse_types: Sequence[str],
    dense_shapes: Sequence[Shape],
) -> list[Tensor]:
    b.require_rank(examples, 1, what="serialized")
    _check_names(b, examples, names)
    wanted = _Wanted(_keys(b, *dense_keys), dense_shapes, defaults, _keys(b, *sparse_keys), sparse_types)
    return _parse(b, examples, wanted)


@rule("ParseExampleV2", strings=True, limits=_LIMITS)
def parse_v2(
    b: Builder,
    examples: Spans,
    names: Tensor,
    sparse_keys: Tensor,
    dense_keys: Tensor,
    ragged_keys: Tensor,
    defaults: list[Tensor],
    *,
    sparse_types: Sequence[str],
    ragged_value_types: Sequence[str],
    ragged_split_types: Sequence[str],
    dense_shapes: Sequence[Shape],
) -> list[Tensor]:
    b.require_rank(examples, 0, 1, what="serialized")
    _check_names(b, examples, names)
    dense, sparse = (_keys(b, dense_keys), dense_shapes, defaults), (_keys(b, sparse_keys), sparse_types)
    return _parse(
        b, examples, _Wanted(*dense, *sparse, _keys(b, ragged_keys), ragged_value_types, ragged_split_types)
    )


@rule("ParseSingleExample", strings=True)
def parse_single(
    b: Builder,
    example: Spans,
    defaults: list[Tensor],
    *,
    sparse_keys: Sequence[str],
    dense_keys: Sequence[str],
    sparse_types: Sequence[str],
    dense_shapes: Sequence[Shape],
) -> list[Tensor]:
    b.require_rank(example, 0, what="serialized")
    dense, sparse = ([*map(encode_text, keys)] for keys in (dense_keys, sparse_keys))
    return _parse(b, example, _Wanted(dense, dense_shapes, defaults, sparse, sparse_types))


def _keys(b: Builder, *operands: Tensor) -> list[bytes]:
    return [key for x in operands for key in b.static(x, "the keys").flat]


def _check_names(b: Builder, examples: Tensor, names: Tensor) -> None:
    pairs = map(dims.equal, examples.shape, names.shape)
    fits = dims.all_of([examples.rank == names.rank, *pairs])
    b.require(dims.any_of([dims.equal(names.size, 0), fits]), "names must have the shape of serialized")


def _parse(b: Builder, examples: Spans, wanted: _Wanted) -> list[Tensor]:
    groups = (wanted.dense_keys, wanted.sparse_keys, wanted.ragged_keys)
    types = ([x.dtype for x in wanted.defaults], wanted.sparse_types, wanted.ragged_types)
    b.require([*map(len, groups)] == [*map(len, types)], "there must be one key for each feature")
    keys = [key for group in groups for key in group]
    b.require(len(set(keys)) == len(keys), "a key is listed twice")
    is_batch = examples.rank == 1
    found = _find(
        b, b.reshape(examples, [examples.size]), keys, len(wanted.dense_keys) if is_batch else len(keys)
    )
    columns = {key: b.row(found, position, 1) for position, key in enumerate(keys)}
    dense, sparse, ragged_features = (
        [_Feature.read(b, key, columns[key], dtype) for key, dtype in zip(*pair, strict=True)]
        for pair in zip(groups, types, strict=True)
    )
    tensors = [
        x.dense(b, shape, default)
        for x, shape, default in zip(dense, wanted.dense_shapes, wanted.defaults, strict=True)
    ]
    triples = [ragged.as_sparse(b, x.rows, x.values) for x in sparse]
    splits = [
        b.cast(x.rows.splits, dtype) for x, dtype in zip(ragged_features, wanted.split_types, strict=True)
    ]
    if not is_batch:
        tensors = [b.reshape(x, x.shape[1:]) for x in tensors]
        triples = [
            [b.slice_axis(at, 1, 1, 1), values, b.slice(shape, [1], [1])] for at, values, shape in triples
        ]
        splits = [b.constant([], x.dtype) for x in splits]
    parts = (triple[k] for k in range(3) for triple in triples)
    return [*parts, *tensors, *(x.values for x in ragged_features), *splits]


def _tag(field: int, wire_type: int = _DELIMITED) -> int:
    return field << 3 | wire_type


def _find(b: Builder, examples: Any, keys: Sequence[bytes], sticky: int) -> Tensor:
    """[example, key]: the last Feature of that key. For the first `sticky` keys, an empty one is ignored."""
    table = np.array(keys, object)
    names, slots = b.constant(table), b.constant(hashing.probing_table(table))
    checks = faults.Faults()

    def read_features(features: Cursor, row: Any) -> None:
        with features.repeat():
            features.require(features.number(1) == _tag(1))
            key, feature = _read_entry(features.inner(features.length()), examples.heap)
            position = hashing.probe(names, slots, [key])
            with kernel.when(position >= 0):
                kind = feature[0]
                is_known = (kind == END) | (kind == _tag(1)) | (kind == _tag(2)) | (kind == _tag(3))
                features.require(is_known, "a feature holds an unsupported kind of list")
                with kernel.when((feature.length > 0) | (position >= sticky)):
                    found[row, position] = feature.span

    with b.kernel("find_features", examples.shape) as k:
        found, codes = k.output([examples.size, len(keys)], "int64"), k.output(examples.shape, "int64")
        with kernel.loop(len(keys)) as position:
            found[*k.index, position] = 0
        example = Cursor(examples[k.index], checks.begin(), "an input cannot be parsed as an Example")
        with example.repeat():
            with kernel.when(example.peek() == _tag(1)):
                example.take(1)
                read_features(example.inner(example.length()), *k.index)
            with kernel.otherwise():
                _skip_field(example)
        codes[k.index] = checks.code
    checks.report_any(b, codes.tensor)
    return examples.at(found.tensor)


def _read_entry(entry: Cursor, heap: Tensor) -> tuple[Text, Text]:
    key, feature = kernel.Local(0), kernel.Local(0)
    with kernel.loop(2):
        tag = entry.length()
        entry.require((tag == _tag(1)) | (tag == _tag(2)))
        span = kernel.kept(entry.take(entry.length()).span)
        key.value = maths.where(tag == _tag(1), span, key.value)
        feature.value = maths.where(tag == _tag(1), feature.value, span)
    entry.require(entry.remaining == 0)
    return Text.of(heap, key.value), Text.of(heap, feature.value)


def _skip_field(message: Cursor) -> None:
    wire_type = kernel.kept(message.length() & 7)
    with kernel.when((wire_type == _VARINT) | (wire_type == _DELIMITED)):
        size = message.length()
        message.up_to(maths.where((wire_type == _DELIMITED) & (size < 2**31), size, 0))
    with kernel.otherwise():
        message.require((wire_type == _FIXED64) | (wire_type == _FIXED32))
        message.take(maths.where(wire_type == _FIXED64, 8, 4))


@dataclass(frozen=True)
class _Feature:
    name: str
    # For each example its Feature, which is empty if it has none.
    messages: Tensor
    rows: Rows
    values: Tensor

    @classmethod
    def read(cls, b: Builder, key: bytes, messages: Any, dtype: str) -> "_Feature":
        name = f"feature '{printable(decode_text(key))}'"

        def row(i: Any, sink: Sink) -> None:
            feature = Cursor(messages[i], sink.faults, f"{name} cannot be parsed")
            with kernel.when(feature.remaining > 0):
                feature.require(feature.number(1) == _tag(_LISTS[dtype]), f"{name} must be a list of {dtype}")
                _read_list(feature.inner(feature.length()), dtype, sink)

        rows = collect(b, messages.size, ["int64" if dtype == "string" else dtype], row)
        return cls(
            name, messages, rows, messages.at(rows.columns[0]) if dtype == "string" else rows.columns[0]
        )

    def dense(self, b: Builder, shape: Any, default: Tensor) -> Tensor:
        b.require(shape.dims is not None and None not in shape.dims[1:], f"{self.name} needs a known shape")
        is_padded = shape.dims[:1] == (None,)
        inner, splits = shape.dims[is_padded:], self.rows.splits
        stride = dims.product(inner)

        def require(holds: Any, problem: str) -> None:
            each = b.compute(
                self.messages.shape, "bool", lambda i: holds(self.messages[i], splits[i + 1] - splits[i])
            )
            b.require_all(each, f"{self.name} {problem}")

        if is_padded:
            b.require(
                dims.equal(default.size, 1), f"the default of {self.name} must be one element, to pad with"
            )
            require(lambda _, count: count % stride == 0, f"must have a multiple of {stride} values")
            inner = (self.rows.widest // max(stride, 1), *inner)
        else:
            fits = dims.all_of([default.rank == len(inner), *map(dims.equal, default.shape, inner)])
            b.require(
                dims.any_of([dims.equal(default.size, 0), fits]),
                f"{self.name} has a default of another shape",
            )
            require(lambda text, count: (text.length == 0) | (count == stride), f"must have {stride} values")
            if not dims.proves(default.size > 0):
                require(lambda text, _: (text.length > 0) | (default.size > 0), "is required, but missing")
        table = ragged.to_dense(
            b, self.values, b.reshape(default, [default.size]), splits, dims.product(inner)
        )
        return b.reshape(table, [self.messages.size, *inner])


def _read_list(values: Cursor, dtype: str, sink: Sink) -> None:
    def add(source: Cursor) -> None:
        if dtype == "float32":
            sink.add(maths.reinterpret(source.number(4).astype("uint32"), "float32"))
        else:
            sink.add(source.take(source.length()).span if dtype == "string" else source.varint())

    # Numbers may be packed. Then only the first field counts.
    with kernel.when((values.peek() == _tag(1)) & (dtype != "string")):
        values.take(1)
        size = values.length()
        if dtype == "float32":
            values.require((size := kernel.kept(size & -4)) <= values.remaining)
        packed = values.inner(size)
        with packed.repeat():
            add(packed)
    with kernel.otherwise(), values.repeat():
        wire_type = {"string": _DELIMITED, "float32": _FIXED32, "int64": _VARINT}[dtype]
        values.require(values.number(1) == _tag(1, wire_type))
        add(values)
