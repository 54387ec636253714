"""From anything that holds a TensorFlow model to a prepared graph."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import UnsupportedError, UsageError
from ...graph.edit import by_name, no_op, redirect
from ...graph.ir import Graph, Node, Ref
from ...graph.order import prune
from ...graph.prepare import prepare
from ...runtime.text import suggest
from ..proto.decode import Nodes
from .boundary import Boundary, UnknownName, choose_boundary
from .cut import cut
from .files import read_path
from .initial import STATEFUL, InitialValues, resource_key
from .live import read_object
from .program import NO_SIGNATURE, Ambiguous, Program, Signature
from .ranks import InferredRank, example_ranks, infer_ranks, unknown_ranks, with_ranks
from .sinks import default_outputs
from .variables import VariableNames

DEFAULT_SIGNATURE = "serving_default"

_log = logging.getLogger("tvm_tf_frontend")


@dataclass(frozen=True, eq=False)
class Source:
    """A prepared graph, and the names by which its user knows its inputs and outputs."""

    graph: Graph
    input_names: tuple[str, ...]
    input_aliases: tuple[tuple[str, ...], ...]
    output_names: tuple[str, ...]
    # Files that string constants of the graph name.
    assets: tuple[Path, ...] = ()
    # The inputs and outputs as tensors of the GraphDef that was read. None if some lie in functions.
    boundary: Boundary | None = None
    # The signature's name if it is one, and the values of the inputs that may be left out.
    signature: str | None = None
    defaults: Mapping[str, np.ndarray] = field(default_factory=dict)
    # The name of each variable, by that of its node.
    variables: Mapping[str, str] = field(default_factory=dict)
    # The ranks that the model does not declare, by the input's name.
    inferred_ranks: Mapping[str, InferredRank] = field(default_factory=dict)
    # TensorFlow's own name for each part of a ragged or sparse tensor, by ours.
    flat_inputs: Mapping[str, str] = field(default_factory=dict)
    flat_outputs: Mapping[str, str] = field(default_factory=dict)
    # The further signatures that were asked for.
    others: tuple["Source", ...] = ()

    def flat_names(self) -> tuple[list[str], list[str]]:
        """The inputs' and the outputs'."""
        inputs = [self.flat_inputs.get(name, name) for name in self.input_names]
        return inputs, [self.flat_outputs.get(name, name) for name in self.output_names]


@dataclass(frozen=True)
class _Request:
    """The part of a program that the user asked for. None leaves the choice to the signature or the graph."""

    signature: Signature | None
    inputs: Sequence[str] | None
    outputs: Sequence[str] | None
    shape: Mapping[str, Any]

    def boundary(self, nodes: Mapping[str, Node], sinks: Callable[[], list[Ref]]) -> Boundary:
        return choose_boundary(nodes, self.signature, self.inputs, self.outputs, self.shape, sinks)


def read(
    source: Any,
    *,
    tags: str | Iterable[str] | None = None,
    shape: Mapping[str, Any] | None = None,
    signature: str | None = None,
    allow_lambda: bool = False,
) -> Program:
    """Open a model. `load` takes the result as a source.

    `shape` and `signature` matter only for what has yet to be traced.
    """
    if isinstance(source, Program):
        return source
    if isinstance(source, str | os.PathLike):
        return read_path(Path(source), tags, shape or {}, allow_lambda)
    return read_object(source, shape or {}, signature)


def load(
    source: Any,
    *,
    inputs: str | Sequence[str] | None = None,
    outputs: str | Sequence[str] | None = None,
    shape: Mapping[str, Any] | None = None,
    signature: str | Sequence[str] | None = None,
    tags: str | Iterable[str] | None = None,
    allow_lambda: bool = False,
    allow_unknown_rank: bool = False,
) -> Source:
    """Read a model, cut it to its inputs and outputs, give its variables their values, and prepare it.

    What has been loaded already is returned as it is.
    """
    if isinstance(source, Source):
        return source
    inputs, outputs = _names("inputs", inputs), _names("outputs", outputs)
    if outputs == []:
        raise UsageError("`outputs` is empty. Name at least one tensor, or leave the option out.")
    if not isinstance(shape, Mapping | None):
        raise UsageError(f"`shape` must map input names to dims, as in {{'x': [1, None, 3]}}, not {shape!r}.")
    shape = {_name("shape", key): dims for key, dims in (shape or {}).items()}
    names = _signature_names(signature)
    programs: list[Program] = []
    if len(names) > 1 and (inputs, outputs) != (None, None):
        raise UsageError("`inputs` and `outputs` cut one signature, so they cannot be used with several.")
    for name in names:
        # A file holds all its signatures. An object's are traced one by one.
        is_read = programs and programs[0].function is None
        programs.append(
            read(
                programs[0] if is_read else source,
                tags=tags,
                shape=shape,
                signature=name,
                allow_lambda=allow_lambda,
            )
        )
    chosen = [
        _choose_signature(program, name, outputs) for program, name in zip(programs, names, strict=True)
    ]
    variables = VariableNames()
    first, *others = (
        _load(program, _Request(each, inputs, outputs, own_shape), variables)
        for program, each, own_shape in zip(programs, chosen, _shapes_of(chosen, shape), strict=True)
    )
    if not allow_unknown_rank:
        require_ranks(replace(first, others=tuple(others)))
    return replace(first, others=tuple(others))


def _load(program: Program, request: _Request, variables: VariableNames) -> Source:
    try:
        loaded = _cut_program(program, request)
    except UnknownName:
        if not program.graph_def.library.function:
            raise
        loaded = _cut_inlined(program, request)
    name = next((key for key, each in program.signatures.items() if each is request.signature), None)
    signature = request.signature or NO_SIGNATURE
    declared = signature.defaults
    spellings = zip(loaded.input_names, loaded.input_aliases, strict=True)
    defaults = {
        own: declared[key] for own, aliases in spellings for key in (*aliases, own) if key in declared
    }
    return replace(
        _with_inferred_ranks(replace(loaded, defaults={**loaded.defaults, **defaults})),
        signature=name,
        variables=variables.of(loaded.graph, program),
        flat_inputs=signature.flat_inputs,
        flat_outputs=signature.flat_outputs,
    )


def _with_inferred_ranks(source: Source) -> Source:
    names = dict(zip(source.graph.inputs, source.input_names, strict=True))
    default_ranks = {node: source.defaults[x].ndim for node, x in names.items() if x in source.defaults}
    found = infer_ranks(source.graph, default_ranks)
    inferred = {name: found[node] for node, name in names.items() if node in found}
    for name, (rank, cause) in inferred.items():
        _log.info("Input %r is taken to have rank %d, from %s. `shape` overrides that.", name, rank, cause)
    return replace(source, graph=with_ranks(source.graph, found), inferred_ranks=inferred)


def _signature_names(signature: Any) -> Sequence[str | None]:
    if isinstance(signature, str | None):
        return [signature]
    is_list = isinstance(signature, Sequence) and all(isinstance(name, str) for name in signature)
    if not is_list or not signature or len(set(signature)) < len(signature):
        raise UsageError(f"`signature` takes a name, or a list of distinct names, not {signature!r}.")
    return signature


def _shapes_of(signatures: Sequence[Any], shape: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Of several signatures, each gets the shapes of the inputs that it has."""
    if len(signatures) == 1:
        return [shape]
    known = [
        {*each.feeds, *(name.removesuffix(":0") for name in each.inputs.values())} for each in signatures
    ]
    parts = [{key: dims for key, dims in shape.items() if key.removesuffix(":0") in own} for own in known]
    if unknown := [key for key in shape if not any(key in part for part in parts)]:
        raise UsageError(f"`shape` names '{unknown[0]}', which is an input of none of the signatures.")
    return [*parts]


def _names(option: str, names: Any) -> list[str] | None:
    if names is None:
        return None
    several = isinstance(names, Sequence | Mapping) and not isinstance(names, str)
    return [_name(option, name) for name in (names if several else [names])]


def _name(option: str, name: Any) -> str:
    text = getattr(name, "name", name)  # A symbolic tensor stands for its name.
    if not isinstance(text, str):
        raise UsageError(f"`{option}` takes the names of tensors, not {name!r}.")
    return text


def _choose_signature(program: Program, name: str | None, outputs: Sequence[str] | None) -> Signature | None:
    signatures = program.signatures
    listed = ", ".join(f"'{key}'" for key in signatures)
    if name is not None:
        if name not in signatures:
            known = f"It has {listed}.{suggest(name, list(signatures))}" if signatures else "It has none."
            raise UsageError(f"The model has no signature '{name}'. {known}")
        return signatures[name]
    if DEFAULT_SIGNATURE in signatures or len(signatures) <= 1:
        return signatures.get(DEFAULT_SIGNATURE) or next(iter(signatures.values()), None)
    if outputs is not None:
        having = [item for item in signatures.values() if item.fetches.keys() & set(outputs)]
        if len(having) <= 1:
            return next(iter(having), None)
    raise Ambiguous(f"The model has several signatures: {listed}. Choose with `signature=` (--signature).")


def _cut_program(program: Program, request: _Request) -> Source:
    nodes = Nodes(program.graph_def, InitialValues(program).attach)
    boundary = request.boundary(nodes, lambda: default_outputs(nodes))
    graph = _merge_variables(prepare(cut(nodes, boundary, program.graph_def)))
    defaults = {item.name: _placeholder_default(nodes, item.tensor) for item in boundary.inputs}
    return replace(
        _source(graph, boundary, program), defaults={k: v for k, v in defaults.items() if v is not None}
    )


def _placeholder_default(nodes: Mapping[str, Node], tensor: Ref) -> np.ndarray | None:
    node = nodes[tensor.node]
    source = nodes.get(node.inputs[0].node) if node.op == "PlaceholderWithDefault" else None
    return source.attrs["value"] if source and source.op == "Const" else None


def _cut_inlined(program: Program, request: _Request) -> Source:
    """Cut at tensors inside functions, which have names only once the calls are inlined."""
    try:
        whole = _cut_program(program, replace(request, inputs=None, shape={}))
    except UnknownName:
        whole = _cut_program(program, replace(request, inputs=None, outputs=None, shape={}))
    graph, outer = whole.graph, request.signature or NO_SIGNATURE
    inlined = Signature(
        inputs=dict(zip(whole.input_names, graph.inputs, strict=True)),
        outputs=dict(zip(whole.output_names, map(str, graph.outputs), strict=True)),
        effects=graph.effects,
        flat_inputs={key: flat for key, flat in outer.flat_inputs.items() if key in whole.input_names},
        flat_outputs={key: flat for key, flat in outer.flat_outputs.items() if key in whole.output_names},
    )
    boundary = replace(request, signature=inlined).boundary(graph.nodes, list)
    return replace(_source(cut(graph.nodes, boundary), boundary, program), boundary=None)


def _source(graph: Graph, boundary: Boundary, program: Program) -> Source:
    names = tuple(item.name for item in boundary.inputs)
    aliases = tuple(item.aliases for item in boundary.inputs)
    return Source(graph, names, aliases, boundary.output_names, program.assets, boundary)


def _merge_variables(graph: Graph) -> Graph:
    """Leave one node for each variable or mutable table, where several have the same shared name."""
    first: dict[Any, Node] = {}
    aliases: dict[Ref, Ref] = {}
    for node in graph.nodes.values():
        if node.op in STATEFUL and first.setdefault(resource_key(node), node) is not node:
            aliases[Ref(node.name)] = Ref(first[resource_key(node)].name)
    if aliases:
        nodes = (
            no_op(node.name, node.controls) if Ref(node.name) in aliases else redirect(node, aliases)
            for node in graph.nodes.values()
        )
        outputs = tuple(aliases.get(ref, ref) for ref in graph.outputs)
        graph = prune(replace(graph, nodes=by_name(nodes), outputs=outputs))
    for node in graph.walk():
        if node.op in STATEFUL and first.setdefault(resource_key(node), node) is not node and graph.effects:
            raise UnsupportedError(
                f"Node '{node.name}' ({node.op}), inside a loop or branch, shares its variable with node "
                f"'{first[resource_key(node)].name}' by name. Create the variable once, outside."
            )
    return graph


def require_ranks(source: Source) -> None:
    for other in source.others:
        require_ranks(other)
    if not unknown_ranks(source.graph):
        return
    names = dict(zip(source.graph.inputs, source.input_names, strict=True))
    ranks = {names[node]: rank for node, rank in example_ranks(source.graph).items()}
    flags = " ".join(f"--shape '{name}:[{','.join('?' * rank)}]'" for name, rank in ranks.items())
    shape = {name: [None] * rank for name, rank in ranks.items()}
    raise UsageError(
        f"The model does not say what rank {', '.join(map(repr, ranks))} "
        f"{'has' if len(ranks) == 1 else 'have'}, and its nodes allow several. Give the shape, as in "
        f"{flags} or shape={shape}, with ? or None for a size that varies and [] for a scalar."
    )
