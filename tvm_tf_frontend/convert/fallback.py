"""Conversion with some nodes left to TensorFlow, and the ways out that are offered without it."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..emit import Builder, Tensor
from ..emit.kinds import field, kind_for, kind_of
from ..emit.values import Opaque, Resource, Value
from ..errors import GraphError, UnsupportedError, UsageError
from ..graph import clusters
from ..graph.clusters import Cluster
from ..graph.cuts import find_cut, outputs_without
from ..graph.functional import SPELLINGS
from ..graph.ir import Node
from ..graph.placement import Policy
from ..rules import supported_ops
from ..runtime import host as _registers_run_cluster  # noqa: F401 - so that the module loads in any VM
from ..runtime import needs
from ..runtime.interface import ATTRIBUTE, RUN_CLUSTER, Interface
from ..runtime.text import suggest
from ..symbolic import dtypes
from ..tf import ops
from ..tf.host import pack
from ..tf.load import Source
from ..tf.resources import FORMER_OP, use_resources
from ..tir.writer import int64
from . import module
from .dispatch import infer, input_dtypes
from .module import Conversion
from .unsupported import STABLEHLO, unsupported_nodes

_log = logging.getLogger("tvm_tf_frontend")

_VARIABLES = ("Variable", "VariableV2", "VarHandleOp")
_COMPILED = dtypes.COMPILED | dtypes.QUANTISED
# Each refusal costs a conversion. After this many of like nodes, the rest of them go to the host untried.
_PATIENCE = 3
# A variable might be TensorFlow's in one signature, and compiled in another.
_ONE_SIGNATURE = "works on one signature at a time. Compile each by itself."


def convert(
    source: Source,
    *,
    keep_params_in_input: bool = False,
    rules: Mapping[str, Callable[..., Any]] | None = None,
    fallback: bool = False,
    host_ops: Iterable[str] = (),
) -> Conversion:
    """With `fallback`, what cannot be compiled runs in TensorFlow. So do the op types in `host_ops`."""
    chooser = _Chooser(supported_ops() | set(rules or ()), fallback, _op_names(host_ops), source.assets)
    if source.others and chooser.named:
        raise UsageError(f"`host_ops` {_ONE_SIGNATURE}")
    if source.others and fallback:
        try:
            return convert(source, keep_params_in_input=keep_params_in_input, rules=rules)
        except UnsupportedError as error:
            raise UnsupportedError(f"{error}\n`fallback` {_ONE_SIGNATURE}") from error.__cause__
    graph = use_resources(source.graph) if fallback or chooser.named else None
    while True:
        calls = _Calls()
        table: dict[str, Any] = {**(rules or {}), clusters.CALL: calls.convert, clusters.HANDLE: _handle}
        split = replace(source, graph=clusters.partition(graph, chooser.policy())) if graph else source
        try:
            conversion = module.convert(split, keep_params_in_input=keep_params_in_input, rules=table)
            break
        except UnsupportedError as error:
            if not (fallback and chooser.learn(error)):
                raise _with_ways_out(error, source, chooser) from error.__cause__
        except GraphError as error:
            error.args = (f"{error}{_other_outputs(error, source)}",)
            raise
    if not calls.clusters:
        return conversion
    spec = pack(calls.clusters, source.assets)
    _log.info(summary(needs.report(spec)))
    interface = replace(Interface.from_json(str(conversion.module.attrs[ATTRIBUTE])), host=spec)
    return replace(conversion, module=conversion.module.with_attr(ATTRIBUTE, interface.to_json()))


def summary(report: list[list[dict[str, str]]]) -> str:
    lines = [
        f"{sum(map(len, report))} node(s) run in TensorFlow, in {len(report)} cluster(s); the rest in TVM."
    ]
    for number, nodes in enumerate(report, 1):
        counts = Counter(node["op"] for node in nodes)
        listed = ", ".join(op if count == 1 else f"{op} x{count}" for op, count in counts.items())
        lines.append(f"  {number}. from '{nodes[0]['name']}': {listed}")
    return "\n".join(lines)


def _op_names(host_ops: Iterable[str]) -> set[str]:
    names = [host_ops] if isinstance(host_ops, str) else list(host_ops or ())
    for name in names:
        if not isinstance(name, str) or ops.op_def(name) is None:
            hint = suggest(str(name), sorted(supported_ops()))
            raise UsageError(f"`host_ops` takes op types, and TensorFlow has none called {name!r}.{hint}")
    return {SPELLINGS.get(name, name) for name in names}


class _Chooser:
    """Which nodes go to the host. Whether a rule takes a node shows only when it is tried."""

    def __init__(
        self, supported: Collection[str], fallback: bool, named: set[str], assets: Iterable[Path]
    ) -> None:
        self._assets = {*map(os.fsencode, assets)}
        self.supported, self.fallback, self.named = supported, fallback, named
        self._refused: dict[str, str] = {}
        self._refusals: Counter[Any] = Counter()

    def policy(self) -> Policy:
        return Policy(_COMPILED, self._folds, self._reason)

    def learn(self, error: UnsupportedError) -> bool:
        """Note a refusal, and say whether another attempt can do better."""
        node = error.node
        if node is None or node.name in self._refused or ops.op_def(node.op) is None:
            return False
        self._refused[node.name] = (
            str(error).partition("): ")[2].partition("; `fallback")[0] or "it has no rule"
        )
        self._refusals[_likeness(node)] += 1
        return True

    def _folds(self, node: Node) -> bool:
        return ops.may_fold(node) and node.name not in self._refused

    def _reason(self, node: Node) -> str:
        if not self.named.isdisjoint([node.op, node.attrs.get(FORMER_OP)]):
            return "it is named in host_ops"
        value = np.asarray(node.attrs.get("_value"))
        if node.attrs.get("dtype") == "string" and not value.ndim and value.item() in self._assets:
            return "it holds the path of an asset, which moves with the model"
        if not self.fallback or ops.op_def(node.op) is None:
            return ""
        if node.op not in self.supported:
            return "it has no rule"
        if node.name in self._refused:
            return self._refused[node.name]
        return "others like it were refused" if self._refusals[_likeness(node)] >= _PATIENCE else ""


def _likeness(node: Node) -> Any:
    plain = {name: value for name, value in node.attrs.items() if not name.startswith("_")}
    if any(isinstance(value, np.ndarray) for value in plain.values()) or next(node.subgraphs(), None):
        return node.name
    return node.op, repr(sorted(plain.items()))


class _Calls:
    """The rule for a cluster, and the clusters that it has been applied to, with their inputs' dtypes."""

    def __init__(self) -> None:
        self.clusters: dict[Cluster, list[str]] = {}

    def convert(self, b: Builder, *operands: Value, cluster: Cluster) -> list[Value]:
        values = [value for value in operands if isinstance(value, Tensor | Opaque)]
        if len(values) < len(operands):
            raise UnsupportedError("a list or a handle cannot pass from compiled code to TensorFlow")
        self.clusters[cluster] = input_dtypes(cluster.graph, values)
        number = list(self.clusters).index(cluster)
        arguments = [kind_of(value).box(b, value) for value in values]
        b.forbid_speculation()
        returned = b.call_packed(RUN_CLUSTER, int64(number), *arguments)
        inferred = infer(cluster.graph, values)
        return [_result(b, field(b, returned, port), tensor) for port, tensor in enumerate(inferred)]


def _handle(b: Builder) -> Resource:
    return Resource(b.node_name)


def _result(b: Builder, var: Any, inferred: Any) -> Value:
    """A result of unknown rank stays opaque, which sends its readers to the host as well."""
    dtype = dtypes.plain(inferred.dtype.base_dtype.name)
    shape = None if inferred.shape.rank is None else tuple(inferred.shape.as_list())
    if dtype not in dtypes.COMPILED or shape is None:
        return Opaque(dtype, var, shape)
    return kind_for(dtype, shape).unbox(b, var)


def suggest_cut(source: Source, refused: Iterable[Node]) -> dict[str, list[str]]:
    """The `inputs` and `outputs` options that would leave these nodes out. Empty if there are none."""
    graph, refused = source.graph, set(refused)
    # A module of StableHLO is the model itself, with its weights inside.
    cut = None if any(node.op == STABLEHLO for node in refused) else find_cut(graph, refused, _COMPILED)
    if cut is None:
        return {}
    names = dict(zip(graph.inputs, source.input_names, strict=True))
    options = {"inputs": [names.get(ref.node, str(ref)) for ref in cut.inputs]}
    if len(cut.kept) < len(graph.outputs):
        options["outputs"] = [*(source.output_names[index] for index in cut.kept), *map(str, cut.outputs)]
    return {option: listed for option, listed in options.items() if listed}


def _with_ways_out(error: UnsupportedError, source: Source, chooser: _Chooser) -> UnsupportedError:
    if error.node is None or source.others:
        return error
    lines = [str(error)]
    if not chooser.fallback and ops.op_def(error.node.op) is not None and "fallback=True" not in lines[0]:
        lines.append("`fallback=True` (--fallback) runs what cannot be compiled in TensorFlow.")
    if cut := suggest_cut(source, [error.node, *unsupported_nodes(source.graph, chooser.supported)]):
        options = " and ".join(f"`{option}={names}`" for option, names in cut.items())
        lines.append(f"Or cut that part off, with {options}.")
    return UnsupportedError("\n".join(lines))


def _other_outputs(error: GraphError, source: Source) -> str:
    """A graph that names no outputs often has leftovers of training, which TensorFlow cannot run either."""
    graph = source.graph
    if error.node is None or error.node.name not in graph.nodes or source.signature is not None:
        return ""
    unset = (n.name for n in graph.nodes.values() if n.op in _VARIABLES and "_value" not in n.attrs)
    names = [source.output_names[k] for k in outputs_without(graph, {error.node.name, *unset})]
    if not names:
        return ""
    return (
        f"\nThese outputs do not need it: {', '.join(map(repr, names))}. Name those that you want, as in "
        f"`outputs={names[:1]}` (--outputs)."
    )
