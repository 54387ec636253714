"""Reads a MetaGraphDef: the heart of a SavedModel, and the `.meta` file of a TF1 checkpoint."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tensorflow.core.protobuf import meta_graph_pb2

from ...errors import LoadError
from ...graph.edit import constant
from ..proto.decode import parse_ref
from ..values import decode_shape, decode_tensor
from .checkpoint import Checkpoint
from .folder import Folder
from .object_graph import add_function_signatures, signature_parts
from .parts import SPARSE, Leaf, part_names, saved_suffixes, with_part_names
from .program import Program, Signature

_INIT_SIGNATURE = "__saved_model_init_op"
_INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op")


def read_meta_graph(
    meta: Any, format: str, checkpoint: Path | None = None, folder: Folder | None = None
) -> Program:
    """`folder` is where the model lies. Only a SavedModel has assets and says what runs on loading."""
    saved_model = format == "SavedModel" and folder is not None
    assets = _assets(meta, folder) if saved_model and folder else {}
    keys = [key for key in sorted(meta.signature_def) if not key.startswith("__saved_model_")]
    signatures = {key: _signature(meta, meta.signature_def[key]) for key in keys}
    if saved_model and folder and not signatures and meta.HasField("object_graph_def"):
        signatures = add_function_signatures(meta, Checkpoint(str(checkpoint)))
        if not signatures:
            raise LoadError(
                f"The SavedModel in '{folder.path}' has no signature and no traced tf.function, so it holds "
                "no computation. Save it with `signatures=`, or call its functions before saving."
            )
    return Program(
        meta.graph_def,
        format,
        signatures=signatures,
        replacements={name: constant(name, os.fsencode(path), "string") for name, path in assets.items()},
        checkpoint=None if checkpoint is None else str(checkpoint),
        saver=meta.saver_def if meta.saver_def.restore_op_name else None,
        init_ops=_init_ops(meta) if saved_model else None,
        folder=folder,
        assets=tuple(dict.fromkeys(assets.values())),
    )


def _signature(meta: Any, proto: Any) -> Signature:
    inputs, outputs = dict(_tensors(proto.inputs)), dict(_tensors(proto.outputs))
    flat = Signature(
        inputs={key: info.name for key, info in inputs.items()},
        outputs={key: info.name for key, info in outputs.items()},
        shapes={key: decode_shape(i.tensor_shape) for key, i in inputs.items() if i.HasField("tensor_shape")},
        defaults={key: decode_tensor(value) for key, value in proto.defaults.items()},
    )
    input_parts = _part_names(proto.inputs) or signature_parts(meta, flat)
    return with_part_names(flat, input_parts, _part_names(proto.outputs))


def _part_names(infos: Mapping[str, Any]) -> dict[str, str]:
    names: dict[str, str] = {}
    for key, info in infos.items():
        suffixes = SPARSE if info.HasField("coo_sparse") else saved_suffixes(info.composite_tensor.type_spec)
        names |= part_names([*dict(_tensors({key: info}))], [Leaf(key, suffixes)])
    return names


def _tensors(infos: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """A signature's tensors by key. A sparse or ragged one is several, each under a key of its own."""
    for key in sorted(infos, key=natural_order):
        info = infos[key]
        if info.HasField("coo_sparse"):
            for part in ("indices", "values", "dense_shape"):
                name = getattr(info.coo_sparse, f"{part}_tensor_name")
                yield f"{key}/{part}", meta_graph_pb2.TensorInfo(name=name)
        elif info.HasField("composite_tensor"):
            yield from ((f"{key}/{i}", part) for i, part in enumerate(info.composite_tensor.components))
        else:
            yield key, info


def natural_order(text: str) -> list[Any]:
    """Sorts `output_2` before `output_10`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", text))]


def _init_ops(meta: Any) -> tuple[str, ...]:
    if _INIT_SIGNATURE in meta.signature_def:
        return tuple(info.name for info in meta.signature_def[_INIT_SIGNATURE].outputs.values())
    for key in _INIT_COLLECTIONS:
        if key in meta.collection_def:
            return tuple(meta.collection_def[key].node_list.value)
    return ()


def _assets(meta: Any, folder: Folder) -> dict[str, Path]:
    """The file that each asset's node names."""
    assets = list(meta.asset_file_def)
    if not assets and "saved_model_assets" in meta.collection_def:
        packed = meta.collection_def["saved_model_assets"].any_list.value
        assets = [meta_graph_pb2.AssetFileDef.FromString(item.value) for item in packed]
    paths = {}
    for asset in assets:
        path = Path(os.path.abspath(folder.path / "assets" / asset.filename))
        if not path.is_relative_to(folder.path / "assets"):
            raise LoadError(f"The asset '{asset.filename}' lies outside the model's `assets` folder.")
        folder.require_asset(path)
        paths[parse_ref(asset.tensor_info.name).node] = path
    return paths
