"""Packs clusters, with their tables, variables and assets, into the plain data that `runtime.host` runs."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..errors import LoadError
from ..graph.clusters import Cluster
from ..graph.edit import Names, by_name, constant, dtype_of, typed
from ..graph.effects import has_effect
from ..graph.ir import DType, Graph, Node, Ref, Shape
from ..graph.placement import is_lasting_handle
from ..runtime.clusters import pack_bytes
from .proto.encode import encode, with_legal_names
from .resources import self_initialising


def pack(clusters: Mapping[Cluster, Sequence[str]], assets: Sequence[Path]) -> dict[str, Any]:
    """`clusters` has each with the dtypes of its inputs, in the order in which the module numbers them."""
    handles = {
        node.attrs["_source"]: node
        for cluster in clusters
        for node in cluster.graph.nodes.values()
        if is_lasting_handle(node)
    }
    files = {os.fsencode(path): path.name for path in assets}
    packed = [_cluster(cluster, dtypes, list(handles), files) for cluster, dtypes in clusters.items()]
    resources = _function(_resources(handles.values()), files)
    used = {name for function in (*packed, resources) for name in function["assets"].values()}
    return {
        "clusters": packed,
        "resources": resources,
        "mutable": any(_writes_resource(cluster.graph) for cluster in clusters),
        "assets": {path.name: _read(path) for path in assets if path.name in used},
    }


def _cluster(
    cluster: Cluster, dtypes: Sequence[str], resources: list[str], files: Mapping[bytes, str]
) -> dict[str, Any]:
    graph = with_legal_names(cluster.graph)
    handles = [node for node in graph.nodes.values() if is_lasting_handle(node)]
    fed = dict(zip(graph.inputs, dtypes, strict=True)) | {node.name: "resource" for node in handles}
    nodes = dict(graph.nodes) | by_name(_placeholder(name, dtype) for name, dtype in fed.items())
    return {
        **_function(replace(graph, nodes=nodes, inputs=tuple(fed)), files),
        "resources": [resources.index(node.attrs["_source"]) for node in handles],
        "nodes": [
            {"name": name, "op": cluster.graph.nodes[name].op, "reason": reason}
            for name, reason in cluster.reasons.items()
        ],
    }


def _resources(handles: Iterable[Node]) -> Graph:
    """A graph that makes the variables and tables, fills them, and returns their handles."""
    nodes = [replace(node, name=f"resource_{index}") for index, node in enumerate(handles)]
    nodes = [replace(node, attrs={**node.attrs, "shared_name": node.name}) for node in nodes]
    return self_initialising(Graph(by_name(nodes), outputs=tuple(Ref(node.name) for node in nodes)))


def _writes_resource(graph: Graph) -> bool:
    return any(
        has_effect(node) and any(dtype_of(graph.nodes, ref) == "resource" for ref in node.inputs)
        for node in graph.nodes.values()
    )


def _function(graph: Graph, files: Mapping[bytes, str]) -> dict[str, Any]:
    """The graph, with what to feed and fetch, and which of its constants are the paths of assets."""
    values = {name: node.attrs["value"] for name, node in graph.nodes.items() if node.op == "Const"}
    paths = {name: files[x.item()] for name, x in values.items() if x.shape == () and x.item() in files}
    blanks = by_name(constant(name, b"", "string") for name in paths)
    # A last fetch, which is there only to make the effects run.
    done = replace(constant(Names(graph.nodes).fresh("done"), True, "bool"), controls=graph.effects)
    graph = replace(graph, nodes={**graph.nodes, **blanks, done.name: done})
    return {
        "graph": pack_bytes(encode(graph).SerializeToString(deterministic=True)),
        "feeds": [[f"{name}:0", dtype_of(graph.nodes, Ref(name))] for name in graph.inputs],
        "fetches": [f"{ref.node}:{ref.port}" for ref in (*graph.outputs, Ref(done.name))],
        "assets": paths,
    }


def _placeholder(name: str, dtype: str) -> Node:
    return replace(typed(name, "Placeholder", dtype), attrs={"dtype": DType(dtype), "shape": Shape(None)})


def _read(path: Path) -> str:
    try:
        return pack_bytes(path.read_bytes())
    except OSError as error:
        raise LoadError(
            f"The asset '{path}' cannot be read ({error.strerror}). Copy the model whole."
        ) from None
