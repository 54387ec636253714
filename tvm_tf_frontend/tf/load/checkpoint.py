"""Reads variables from a checkpoint's files."""

import functools
import glob
import os
import re
import shutil
import tempfile
import weakref
from typing import Any

import numpy as np
import tensorflow as tf

from ...errors import LoadError
from ..values import as_array, require_fit

# TensorFlow's reader passes on whatever its C++ half raises.
_READ_ERRORS = (tf.errors.OpError, RuntimeError, ValueError, IndexError)
# A V1 checkpoint is a table, or several with this after the prefix.
_V1_SHARDS, _TABLE_END = "-?????-of-?????", bytes.fromhex("57fb808b247547db")


class Checkpoint:
    """Opens the files on first use, so that a model with no variables needs none."""

    def __init__(self, prefix: str):
        self._prefix = prefix

    def __contains__(self, key: str) -> bool:
        return key in self._shapes

    def read(self, key: str, slices: str = "") -> np.ndarray:
        """One tensor, or the part of it that a saver's "shape and slices" text selects."""
        if key not in self:
            raise LoadError(
                f"The checkpoint '{self._prefix}' does not hold '{key}', which the graph restores. "
                "They come from different models; export both again."
            )
        require_fit(self._shapes[key], self._dtypes[key].name)
        try:
            value = as_array(self._reader.get_tensor(key))
        except _READ_ERRORS as error:
            raise LoadError(f"Cannot read '{key}' from the checkpoint: {self._diagnose(error)}") from None
        return value[_parse_slices(slices)].copy() if slices else value

    @functools.cached_property
    def literal_prefix(self) -> str:
        """A prefix for the same files that TensorFlow cannot take for a pattern or a URL."""
        prefix = os.path.abspath(self._prefix)
        shards = _v1_shards(prefix)
        pattern = _V1_SHARDS if shards else ""
        if prefix.isprintable() and not re.search(r"[*?[\\]", prefix):
            return prefix + pattern
        links = tempfile.mkdtemp()
        weakref.finalize(self, shutil.rmtree, links, ignore_errors=True)
        for path in (*glob.glob(glob.escape(prefix)), *glob.glob(glob.escape(prefix) + ".*"), *shards):
            os.symlink(path, f"{links}/checkpoint{path.removeprefix(prefix)}")
        return f"{links}/checkpoint{pattern}"

    @functools.cached_property
    def _reader(self) -> Any:
        if not (exists(self._prefix) or os.path.isfile(self._prefix)):
            raise LoadError(
                f"The model has variables, but '{self._prefix}.index' is missing. Copy the whole model, "
                "with its .index and .data-* files."
            )
        try:
            return tf.compat.v1.train.NewCheckpointReader(self.literal_prefix)
        except _READ_ERRORS as error:
            raise LoadError(f"Cannot open the checkpoint: {self._diagnose(error, '.index')}") from None

    @functools.cached_property
    def _shapes(self) -> dict[str, list[int]]:
        return self._reader.get_variable_to_shape_map()

    @functools.cached_property
    def _dtypes(self) -> dict[str, Any]:
        return self._reader.get_variable_to_dtype_map()

    def _diagnose(self, error: Exception, suffix: str = ".data-*") -> str:
        shards = sorted(glob.glob(glob.escape(self._prefix) + ".data-*-of-*"))
        for path in glob.glob(glob.escape(self._prefix) + suffix):
            with open(path, "rb") as file:
                if is_lfs_pointer(file.read(64)):
                    return f"'{path}' is a Git LFS pointer, not the data. Run `git lfs pull`."
        if not shards:
            return f"its variable shards, '{self._prefix}.data-*', are missing. Copy the whole model."
        total = shards[0].rpartition("-of-")[2]
        if total.isdigit() and len(shards) < int(total):
            expected = (f"{self._prefix}.data-{index:05}-of-{total}" for index in range(int(total)))
            missing = next(path for path in expected if path not in shards)
            return f"the variable shard '{missing}' is missing. Copy the whole model."
        reason = str(getattr(error, "message", error)).strip().splitlines()
        return f"'{self._prefix}{suffix}' is truncated or damaged ({''.join(reason[:1])}). Copy it again."


def prefix_of(path: str) -> str:
    """From the name of one of a checkpoint's files."""
    return re.sub(r"(\.index|\.data-\d+-of-\d+|-[\d?]{5}-of-\d{5})$", "", path)


def exists(prefix: str) -> bool:
    return os.path.isfile(f"{prefix}.index") or _is_table(prefix) or bool(_v1_shards(prefix))


def _v1_shards(prefix: str) -> list[str]:
    found = [] if os.path.isfile(f"{prefix}.index") else glob.glob(glob.escape(prefix) + _V1_SHARDS)
    return [path for path in found if _is_table(path)]


def _is_table(path: str) -> bool:
    if not os.path.isfile(path) or os.path.getsize(path) < len(_TABLE_END):
        return False
    with open(path, "rb") as file:
        file.seek(-len(_TABLE_END), os.SEEK_END)
        return file.read() == _TABLE_END


def is_lfs_pointer(head: bytes) -> bool:
    return head.startswith(b"version https://git-lfs")


def _parse_slices(text: str) -> tuple[slice, ...]:
    """ "10 4 0,5:-" is the first five rows of a 10 by 4 tensor."""
    parts = [part.partition(",") for part in text.split()[-1].split(":")]
    return tuple(
        slice(int(start), int(start) + int(size)) if size else slice(None) for start, _, size in parts
    )
