"""Opens .keras and .h5 files."""

import json
import re
import shutil
import tempfile
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py
import keras

from ..errors import Error, LoadError
from .keras2 import CUSTOM_OBJECTS, upgrade
from .keras_model import read_keras_model, require_tensorflow_backend
from .program import Program
from .values import error_text


def read_keras_file(path: Path, extension: str, shape: Mapping[str, Any], allow_lambda: bool) -> Program:
    require_tensorflow_backend()
    try:
        config, version = _read_config(path, extension)
        if extension == ".keras" and version.startswith("2"):
            raise LoadError(
                f"'{path}' is a .keras file from Keras {version}, which Keras 3 reads wrongly or not at all. "
                "Load it with the tf_keras package, and save it as .h5 or as a SavedModel."
            )
        if not allow_lambda:
            _refuse_code(path, config)
        with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
            # Keras goes by the extension, and takes some paths for URLs.
            stand_in = Path(scratch, f"model{extension}")
            upgraded = upgrade(config, version) if extension == ".h5" else config
            if upgraded == config:
                stand_in.symlink_to(path.resolve())
            else:
                shutil.copyfile(path, stand_in)
                with h5py.File(stand_in, "r+") as file:
                    file.attrs["model_config"] = json.dumps(upgraded)
            with keras.saving.custom_object_scope(CUSTOM_OBJECTS):
                model = keras.saving.load_model(stand_in, compile=False, safe_mode=not allow_lambda)
    except Error:
        raise
    except Exception as error:
        raise LoadError(f"Keras cannot load '{path}': {_explain(error)}") from error
    return read_keras_model(model, shape, "Keras file")


def _read_config(path: Path, extension: str) -> tuple[Any, str]:
    """The model's description, and the version of Keras that wrote it."""
    if extension == ".keras":
        root: Any = path if path.is_dir() else zipfile.Path(path)
        metadata = json.loads((root / "metadata.json").read_bytes())
        return json.loads((root / "config.json").read_bytes()), metadata.get("keras_version", "")
    try:
        with h5py.File(path, "r") as file:
            config, version = file.attrs.get("model_config"), file.attrs.get("keras_version", "")
    except OSError:
        raise LoadError(f"'{path}' is a truncated or damaged HDF5 file. Copy or download it again.") from None
    if config is None:
        raise LoadError(
            f"'{path}' holds at most weights, and no model. Build the model in Python, call its "
            "load_weights, and pass the model."
        )
    return json.loads(config), version.decode() if isinstance(version, bytes) else str(version)


def _refuse_code(path: Path, config: Any) -> None:
    """Keras's safe mode has had gaps, so we look for ourselves before it sees the file."""
    for item in _objects(config):
        settings = item["config"] if isinstance(item.get("config"), dict) else {}
        holds_bytecode = item["class_name"] == "__lambda__" or (
            item["class_name"] == "Lambda"
            and isinstance(settings.get("function"), list | dict)
            and _is_bytecode(settings["function"])
        )
        if holds_bytecode or item["class_name"] in ("TFSMLayer", "TorchModuleWrapper"):
            raise LoadError(
                f"'{path}' has a {item['class_name'].strip('_')} layer, '{settings.get('name', '?')}', which "
                "runs code from the file when it is loaded. If you trust the file, pass `allow_lambda=True` "
                "(--allow-lambda)."
            )


def _is_bytecode(function: Any) -> bool:
    """As opposed to the name of a function that is registered with Keras."""
    return isinstance(function, list) or function.get("class_name") != "function"


def _objects(config: Any) -> Iterator[dict[str, Any]]:
    pending = [config]
    while pending:
        item = pending.pop()
        if isinstance(item, dict) and "class_name" in item:
            yield item
        if isinstance(item, dict | list):
            pending += item.values() if isinstance(item, dict) else item


def _explain(error: BaseException) -> str:
    pattern = r"(?:Could not locate (?:class|function)|Unknown \w+(?: function)?:) '?([\w>.]+)"
    if unknown := re.search(pattern, str(error)):
        return (
            f"it uses '{unknown[1].rstrip('.')}', which is not part of Keras 3. Load it in Python with "
            "`custom_objects` and pass the model, or export it as a SavedModel."
        )
    return error_text(error)
