"""Chooses a model's inputs and outputs from the user's options, the signature and the graph."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...errors import UsageError
from ...graph.dims import parse_shape
from ...graph.ir import Node, Ref, Shape
from ...runtime.text import suggest
from ..proto.decode import PLACEHOLDERS, parse_ref
from .program import NO_SIGNATURE, Signature

# Ops that hand over the next batch of an input pipeline. What they return is an input of ours.
FEEDERS = re.compile(r"IteratorGetNext(Sync)?|QueueDequeue(Many|UpTo)?(V2)?")


class UnknownName(UsageError):
    """No tensor has this name."""


@dataclass(frozen=True)
class Input:
    name: str
    tensor: Ref
    aliases: tuple[str, ...]
    # The user's shape, and the signature's.
    given: Shape | None
    declared: Shape | None


@dataclass(frozen=True)
class Boundary:
    inputs: tuple[Input, ...]
    output_names: tuple[str, ...]
    outputs: tuple[Ref, ...]
    effects: tuple[str, ...]
    # The nodes between the inputs and the outputs.
    needed: set[str]


def choose_boundary(
    nodes: Mapping[str, Node],
    signature: Signature | None,
    inputs: Sequence[str] | None,
    outputs: Sequence[str] | None,
    shape: Mapping[str, Any],
    default_outputs: Callable[[], Iterable[Ref]],
) -> Boundary:
    signature = signature or NO_SIGNATURE
    if outputs is None:
        outputs = list(signature.outputs) or [str(ref) for ref in default_outputs()]
    fetches = signature.fetches
    fetched = tuple(find_tensor(nodes, name, fetches, "outputs") for name in outputs)
    given = _given_shapes(nodes, shape, signature)
    named = _signature_inputs(nodes, signature) if inputs is None else _named_inputs(nodes, inputs, signature)
    if inputs is None:
        named |= {ref: str(ref) for ref in given if ref not in named}
    for file, pixels in _images_for_files(nodes, given).items():
        given[pixels], named[pixels] = given.pop(file), named.pop(file, str(file))

    # A part cut out of a function does not run the rest for its effects.
    is_cut = any(not _is_source(nodes[ref.node]) for ref in named.keys() - _tensors_of(signature.inputs))
    whole = _tensors_of(signature.outputs).issuperset(fetched) and not is_cut
    effects = signature.effects if whole and _tensors_of(signature.inputs).issuperset(named) else ()
    needed, used = _trace(nodes, named, fetched, effects)
    unnamed = _in_graph_order(nodes, used - named.keys())
    if inputs is None:
        keyed = [ref for ref, name in named.items() if name in signature.inputs]
        keyed = [ref for ref in keyed if whole or ref in used or ref in given]
        rest = _in_graph_order(nodes, {*unnamed, *(given.keys() & named.keys())} - set(keyed))
        named = {ref: named.get(ref, str(ref)) for ref in (*keyed, *rest)}
    elif unnamed:
        raise UsageError(
            f"The outputs need {_listed(map(str, unnamed))}, which `inputs=` (--inputs) leaves out. "
            "Add what is missing, or name outputs that do not need it."
        )
    for ref in given.keys() - named.keys():
        raise UsageError(
            f"A shape is given for '{ref}' ({nodes[ref.node].op}), which is not an input; the inputs are "
            f"{_listed(named.values()) or 'none'}. To cut the graph there, name it in `inputs=` (--inputs)."
        )
    return Boundary(_inputs(named, given, signature), tuple(outputs), fetched, effects, needed)


def find_tensor(nodes: Mapping[str, Node], name: str, keys: Mapping[str, str], option: str) -> Ref:
    """The tensor that a signature's key or a tensor's own name stands for."""
    text = keys.get(name) or keys.get(name.removesuffix(":0")) or name
    ref = parse_ref(text)
    if ref.node not in nodes and text in nodes:
        ref = Ref(text)
    if ref.node not in nodes:
        raise UnknownName(
            f"`{option}` names '{name}', but the model has no such tensor."
            f"{suggest(ref.node, [*keys, *nodes])} `tvm-tf inspect` lists the inputs and outputs."
        )
    node = nodes[ref.node]
    if node.dtypes is not None and ref.port >= len(node.dtypes):
        raise UnknownName(
            f"`{option}` names '{name}', but node '{node.name}' ({node.op}) has "
            f"{len(node.dtypes) or 'no'} output{'' if len(node.dtypes) == 1 else 's'}."
        )
    return ref


def _given_shapes(
    nodes: Mapping[str, Node], shape: Mapping[str, Any], signature: Signature
) -> dict[Ref, Shape]:
    given: dict[Ref, Shape] = {}
    feeds = signature.feeds
    for name, dims in shape.items():
        ref, parsed = find_tensor(nodes, name, feeds, "shape"), parse_shape(name, dims)
        if given.setdefault(ref, parsed) != parsed:
            raise UsageError(f"`shape` gives two different shapes for '{ref}'. Keep one.")
    return given


def _images_for_files(nodes: Mapping[str, Node], given: Mapping[Ref, Shape]) -> dict[Ref, Ref]:
    """Relay's frontend skipped DecodeJpeg, so code written for it gives an image's shape to the file."""
    files = {ref for ref, shape in given.items() if len(shape.dims or ()) == 3}
    files = {ref for ref in files if (nodes[ref.node].dtypes or ())[ref.port : ref.port + 1] == ("string",)}
    decoders = (node for node in (nodes.values() if files else ()) if node.op == "DecodeJpeg")
    return {node.inputs[0]: Ref(node.name) for node in decoders if node.inputs[0] in files}


def _signature_inputs(nodes: Mapping[str, Node], signature: Signature) -> dict[Ref, str]:
    """A tensor that has several keys goes by the first."""
    named: dict[Ref, str] = {}
    for key in signature.inputs:
        named.setdefault(find_tensor(nodes, key, signature.inputs, "inputs"), key)
    return named


def _named_inputs(nodes: Mapping[str, Node], names: Iterable[str], signature: Signature) -> dict[Ref, str]:
    named: dict[Ref, str] = {}
    feeds = signature.feeds
    for name in names:
        ref = find_tensor(nodes, name, feeds, "inputs")
        if ref in named and not (name != named[ref] and {name, named[ref]} <= feeds.keys()):
            raise UsageError(f"The inputs '{named[ref]}' and '{name}' are the same tensor. Name it once.")
        named.setdefault(ref, name)
    return named


def _inputs(named: Mapping[Ref, str], given: Mapping[Ref, Shape], signature: Signature) -> tuple[Input, ...]:
    taken = {parse_ref(name) for name in named.values()}
    flat_names = set(signature.flat_inputs.values())
    inputs = []
    for ref, name in named.items():
        key, *others = [key for key, tensor in signature.inputs.items() if parse_ref(tensor) == ref] or [""]
        # A flat name wins over a tensor's, as a key does.
        spellings = [
            "" if str(ref) in flat_names else str(ref),
            key,
            *others,
            signature.flat_inputs.get(key, ""),
        ]
        aliases = tuple(dict.fromkeys(text for text in spellings if text and parse_ref(text) not in taken))
        inputs.append(Input(name, ref, aliases, given.get(ref), signature.shapes.get(key)))
    return tuple(inputs)


def _trace(
    nodes: Mapping[str, Node], fed: Iterable[Ref], outputs: Iterable[Ref], effects: Iterable[str]
) -> tuple[set[str], set[Ref]]:
    """The nodes that must run, and the tensors that must be fed for that."""
    fed = set(fed)
    fed_nodes = {ref.node for ref in fed}
    needed: set[str] = set()
    used: set[Ref] = set()
    pending: list[Ref | str] = [*outputs, *effects]
    while pending:
        item = pending.pop()
        name = item.node if isinstance(item, Ref) else item
        if item in fed:
            used.add(Ref(*item))
        elif name in needed or name not in nodes or item in fed_nodes:
            continue  # A dangling edge is reported when the graph is validated.
        elif nodes[name].op in PLACEHOLDERS or FEEDERS.fullmatch(nodes[name].op):
            used.update([item] if isinstance(item, Ref) else [])
        else:
            needed.add(name)
            pending += [*nodes[name].inputs, *nodes[name].controls]
    return needed, used


def _is_source(node: Node) -> bool:
    return node.op in PLACEHOLDERS or node.op == "PlaceholderWithDefault" or bool(FEEDERS.fullmatch(node.op))


def _tensors_of(keyed: Mapping[str, str]) -> set[Ref]:
    return set(map(parse_ref, keyed.values()))


def _in_graph_order(nodes: Mapping[str, Node], refs: Iterable[Ref]) -> list[Ref]:
    position = {name: index for index, name in enumerate(nodes)}
    return sorted(refs, key=lambda ref: (position[ref.node], ref.port))


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"'{name}'" for name in names)
