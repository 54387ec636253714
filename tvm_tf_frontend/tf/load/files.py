"""Finds the model that a path means, and tells its format by its content."""

import contextlib
import io
import json
import os
import re
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf import message, text_format
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from ...errors import LoadError, UsageError
from ...runtime.text import suggest
from . import checkpoint
from .folder import Folder
from .meta_graph import natural_order, read_meta_graph
from .program import Ambiguous, Program

GraphDef, MetaGraphDef = tf.compat.v1.GraphDef, tf.compat.v1.MetaGraphDef

_SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
_KERAS_PARTS = ("config.json", "model.weights.h5", "model.weights.npz", "model.weights.json")
_HDF5 = b"\x89HDF\r\n\x1a\n"
_HEAD_BYTES = 512
_MAX_PROTO_BYTES = 2**31
_USE_THE_SOURCE = "Pass the TensorFlow model that it was converted from."
_UNPACK = "Unpack it, and pass the model inside."
# Files that are often mistaken for a model, by how they begin.
_FOREIGN = {
    rb"....TFL3": f"a TFLite model, which cannot be read. {_USE_THE_SOURCE}",
    rb"\x08[\x01-\x20](\x12[\x00-\x40][ -~]*[\x1a\x22\x28\x32\x3a]|\x3a)": (
        f"an ONNX model, which cannot be read. {_USE_THE_SOURCE}"
    ),
    rb"\x7fELF": "a compiled library. Open it with `tvm_tf_frontend.load` or `tvm-tf run`.",
    rb"\x1f\x8b|\xfd7zXZ|BZh|.{257}ustar": f"an archive. {_UNPACK}",
    rb"\x80[\x02-\x05]": "a Python pickle, which is never opened. Save the model with TensorFlow or Keras.",
    rb"\x93NUMPY": "a NumPy array, not a model.",
    rb"\s*<(?i:!doctype|html|\?xml)": "a web page, probably from a failed download. Download it again.",
    rb"\s*\{": "JSON, not a model. Pass a SavedModel, a GraphDef, or a .keras or .h5 file.",
}
_TEXT_FIELDS = {
    GraphDef: ("node", "library", "versions", "version", "debug_info"),
    SavedModel: ("saved_model_schema_version", "meta_graphs"),
    MetaGraphDef: ("meta_info_def", "graph_def"),
}

Tags = str | Iterable[str] | None


def read_path(path: Path, tags: Tags, shape: Mapping[str, Any], allow_lambda: bool) -> Program:
    try:
        path, prefix = _locate(path.expanduser())
        if keras_format := _keras_format(path):
            from .keras_file import read_keras_file

            return read_keras_file(path, keras_format, shape, allow_lambda)
        proto = _parse(path)
    except OSError as error:
        raise LoadError(f"Cannot read '{error.filename or path}': {error.strerror or error}.") from None
    folder = Folder(Path(os.path.abspath(path)))
    if isinstance(proto, SavedModel):
        meta = _choose_meta_graph(proto, tags)
        program = read_meta_graph(meta, "SavedModel", folder.path / "variables" / "variables", folder)
        return replace(program, tag_sets=tuple(",".join(_tags(item)) for item in proto.meta_graphs))
    if isinstance(proto, MetaGraphDef):
        return read_meta_graph(proto, "checkpoint", prefix or _weights_for(path), folder)
    return Program(proto, folder=folder)


def _locate(path: Path) -> tuple[Path, Path | None]:
    """The file that holds the graph, and the checkpoint's prefix if the path chooses one."""
    if path.is_dir():
        return _locate_in(path)
    if path.name == "checkpoint" and _recorded_prefix(path.parent):
        return _locate_in(path.parent)
    if path.name in _KERAS_PARTS and _is_unpacked_keras(path.parent):
        return path.parent, None
    prefix = Path(checkpoint.prefix_of(str(path)))
    # A frozen graph may share its name with the checkpoint beside it.
    is_other_file = prefix == path and path.exists() and Path(f"{path}.index").exists()
    if not is_other_file and checkpoint.exists(str(prefix)):
        return _meta_for(prefix), prefix
    if path.exists():
        return path, None
    if Path(f"{path}.meta").is_file():
        return Path(f"{path}.meta"), None
    siblings = os.listdir(path.parent) if path.parent.is_dir() else []
    raise LoadError(f"'{path}' does not exist.{suggest(path.name, siblings)}")


def _locate_in(folder: Path) -> tuple[Path, Path | None]:
    for name in _SAVED_MODEL_FILES:
        if (folder / name).is_file():
            return folder / name, None
    if _is_unpacked_keras(folder):
        return folder, None
    entries = sorted(folder.iterdir(), key=lambda entry: natural_order(entry.name))
    models = [entry for entry in entries if any((entry / name).is_file() for name in _SAVED_MODEL_FILES)]
    if versions := [entry for entry in models if entry.name.isascii() and entry.name.isdigit()]:
        return _locate_in(versions[-1])
    prefixes = _prefixes_in(folder)
    metas = [entry for entry in entries if entry.suffix == ".meta"]
    if metas and not prefixes:
        return metas[-1], None
    files = [entry for entry in entries if entry.suffix in (".pb", ".pbtxt", ".keras", ".h5", ".hdf5")]
    if prefixes and (metas or not (models or files)):
        recorded = folder / (_recorded_prefix(folder) or "")
        latest = recorded if recorded in prefixes else prefixes[-1]
        return _meta_for(latest), latest
    if candidates := [*models, *files]:
        listed = ", ".join(f"'{entry}'" for entry in candidates[:8])
        raise LoadError(f"'{folder}' is not a model itself. Pass one of those in it: {listed}.")
    raise LoadError(f"'{folder}' holds no model: it has no saved_model.pb, and no checkpoint's .meta file.")


def _is_unpacked_keras(folder: Path) -> bool:
    config, *weights = ((folder / name).is_file() for name in _KERAS_PARTS)
    return config and any(weights)


def _prefixes_in(folder: Path) -> list[Path]:
    """Those of its checkpoints, the highest step last."""
    prefixes = {checkpoint.prefix_of(str(entry)) for entry in folder.iterdir()}
    return [Path(prefix) for prefix in sorted(prefixes, key=natural_order) if checkpoint.exists(prefix)]


def _recorded_prefix(folder: Path) -> str | None:
    """The name of the latest checkpoint. The folder recorded with it is often another machine's."""
    state = tf.compat.v1.train.generate_checkpoint_state_proto("", "none")
    try:
        text_format.Merge(_decode((folder / "checkpoint").read_bytes(), "replace"), state)
    except (OSError, ValueError, text_format.ParseError):
        return None
    return checkpoint.prefix_of(re.split(r"[/\\]", state.model_checkpoint_path)[-1])


def _meta_for(prefix: Path) -> Path:
    """The graph of a checkpoint. Training often writes it at one step, and only weights at the others."""
    if Path(f"{prefix}.meta").is_file():
        return Path(f"{prefix}.meta")
    family = _without_step(prefix.name)
    relatives = [path for path in prefix.parent.glob("*.meta") if _without_step(path.stem) == family]
    if not relatives:
        raise LoadError(
            f"The checkpoint '{prefix}' holds weights but no graph, as it has no .meta file. Restore it "
            "into the model in Python, and pass that model or save it as a SavedModel."
        )
    return max(relatives, key=lambda path: natural_order(path.name))


def _weights_for(meta: Path) -> Path:
    """The checkpoint of the same name. For `model.meta`, the last `model-<step>` will do."""
    own = meta.with_suffix("")
    if checkpoint.exists(str(own)):
        return own
    steps = [prefix for prefix in _prefixes_in(meta.parent) if _without_step(prefix.name) == own.name]
    return steps[-1] if steps else own


def _without_step(name: str) -> str:
    return re.sub(r"-\d+$", "", name)


def _keras_format(path: Path) -> str | None:
    """The extension by which Keras knows the file, if it is one of Keras's."""
    if path.is_dir():
        return ".keras"
    with path.open("rb") as file:
        head = file.read(len(_HDF5))
    if head == _HDF5:
        return ".h5"
    if not head.startswith(b"PK\x03\x04"):
        return None
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except zipfile.BadZipFile:
        raise LoadError(f"'{path}' is a truncated or damaged zip file. Copy or download it again.") from None
    if "config.json" not in names:
        raise LoadError(f"'{path}' is a zip archive, but not a Keras model. {_UNPACK}")
    return ".keras"


def _parse(path: Path) -> Any:
    """The GraphDef, SavedModel or MetaGraphDef in a file, binary or text."""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
        if not _decode(head, "replace").strip() and len(head) < _HEAD_BYTES:
            raise LoadError(f"'{path}' is empty. Copy or export the model again.")
        if checkpoint.is_lfs_pointer(head):
            raise LoadError(f"'{path}' is a Git LFS pointer, not the model. Run `git lfs pull`.")
        too_large = os.fstat(file.fileno()).st_size >= _MAX_PROTO_BYTES
        data = b"" if too_large else head + file.read()
    if (proto := _parse_text(path, data)) is not None or (proto := _parse_binary(data)) is not None:
        return proto
    # A SavedModel starts as an ONNX model does, with a version number, so a cut one must not pass for it.
    if path.name not in _SAVED_MODEL_FILES or not head.startswith(b"\x08\x01"):
        for pattern, description in _FOREIGN.items():
            if re.match(pattern, head, re.DOTALL):
                raise LoadError(f"'{path}' is {description}")
    if too_large:
        raise LoadError(f"'{path}' is not a model: no GraphDef can be larger than 2 GiB.")
    if head.startswith((b"\x0a", b"\x08\x01\x12")):
        raise LoadError(f"'{path}' is a truncated or damaged TensorFlow model. Copy or download it again.")
    raise LoadError(
        f"'{path}' is not a GraphDef, a SavedModel, a checkpoint's .meta file or a Keras model, "
        "or it is damaged."
    )


def _parse_binary(data: bytes) -> Any:
    # Protocol buffers do not say what they are, and one may parse as another that is nearly empty.
    for kind in (SavedModel, MetaGraphDef, GraphDef):
        with contextlib.suppress(message.DecodeError, UnicodeDecodeError):
            if kind is SavedModel and not data.startswith((b"\x08", b"\x12")):
                continue
            proto = kind.FromString(data)
            if _has_nodes(proto):
                return proto
    return None


def _has_nodes(proto: Any) -> bool:
    if isinstance(proto, SavedModel):
        return any(map(_has_nodes, proto.meta_graphs))
    nodes = proto.graph_def.node if isinstance(proto, MetaGraphDef) else proto.node
    return bool(nodes) and bool(nodes[0].name) and nodes[0].op.isprintable() and bool(nodes[0].op)


def _decode(data: bytes, errors: str = "strict") -> str:
    """Text protos start with ASCII, as JSON does, so JSON's rule tells UTF-8, 16 and 32 without a guess."""
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors).read()


def _parse_text(path: Path, data: bytes) -> Any:
    first = re.match(r"(?:\s|#[^\n]*\n)*(\w+)\s*[:{<]", _decode(data[:65536], "ignore"))
    kinds = [kind for kind, fields in _TEXT_FIELDS.items() if first and first[1] in fields]
    if not kinds:
        return None
    try:
        proto = text_format.Merge(_decode(data), kinds[0](), allow_unknown_field=True)
    except UnicodeDecodeError as error:
        raise LoadError(f"'{path}' is not UTF-8 text (at byte {error.start}). Save it as UTF-8.") from None
    except (text_format.ParseError, RecursionError) as error:
        raise LoadError(
            f"'{path}' is a truncated or malformed text {kinds[0].__name__}: {error!s:.200}"
        ) from None
    if not _has_nodes(proto):
        raise LoadError(f"'{path}' is a text {kinds[0].__name__} with no nodes. Export the model again.")
    return proto


def _tags(meta: Any) -> list[str]:
    return sorted(meta.meta_info_def.tags)


def _choose_meta_graph(saved_model: Any, tags: Tags) -> Any:
    metas = list(saved_model.meta_graphs)
    tag_sets = list(map(_tags, metas))
    if tags is None and len(metas) == 1:
        return metas[0]
    wanted = ["serve"] if tags is None else tags.split(",") if isinstance(tags, str) else tags
    wanted = sorted({tag.strip() for tag in wanted})
    if wanted in tag_sets:
        return metas[tag_sets.index(wanted)]
    listed = "; ".join(",".join(tag_set) for tag_set in tag_sets)
    if tags is None:
        raise Ambiguous(f"The model has several tag sets: {listed}. Choose with `tags=` (--tags).")
    raise UsageError(f"The model has no graph tagged {','.join(wanted)}. Its tag sets are: {listed}.")
