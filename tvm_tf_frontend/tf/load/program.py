"""What every kind of source is read into, before its inputs and outputs are chosen."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import UsageError
from ...graph.ir import Node, Shape
from .folder import Folder


class Ambiguous(UsageError):
    """The model offers several graphs or functions, and the user must choose."""


@dataclass(frozen=True)
class Signature:
    """A model's own idea of its interface. Keys are the public names, values name tensors."""

    inputs: Mapping[str, str]
    outputs: Mapping[str, str]
    # What it declares for its inputs, by key.
    shapes: Mapping[str, Shape] = field(default_factory=dict)
    # Nodes that run on every call.
    effects: tuple[str, ...] = ()
    # The values of inputs that a caller leaves out, by key.
    defaults: Mapping[str, np.ndarray] = field(default_factory=dict)
    # TensorFlow's own name for each part of a ragged or sparse tensor, by its key.
    flat_inputs: Mapping[str, str] = field(default_factory=dict)
    flat_outputs: Mapping[str, str] = field(default_factory=dict)

    @property
    def feeds(self) -> dict[str, str]:
        """The inputs, by their flat names too."""
        return {**self.inputs, **{flat: self.inputs[key] for key, flat in self.flat_inputs.items()}}

    @property
    def fetches(self) -> dict[str, str]:
        """The outputs, by their flat names too."""
        return {**self.outputs, **{flat: self.outputs[key] for key, flat in self.flat_outputs.items()}}


NO_SIGNATURE = Signature({}, {})


@dataclass(frozen=True, eq=False)
class Program:
    """A GraphDef, and whatever its source knows besides."""

    graph_def: Any
    format: str = "GraphDef"
    signatures: Mapping[str, Signature] = field(default_factory=dict)
    tag_sets: tuple[str, ...] = ()
    # Nodes that stand in for those of the same name: captured values, and the paths of assets.
    replacements: Mapping[str, Node] = field(default_factory=dict)
    # The prefix of the files that hold the variables, and the SaverDef that says which is which.
    checkpoint: str | None = None
    saver: Any = None
    # Nodes that run once on loading. None if the source does not say: initialisers are then looked for.
    init_ops: tuple[str, ...] | None = None
    # Where the model lies, if it came from a file.
    folder: Folder | None = None
    assets: tuple[Path, ...] = ()
    # The concrete function that the GraphDef was taken from.
    function: Any = None
    # For each variable that the function captures, by its node: its identity in this process, and its name.
    captured_variables: Mapping[str, tuple[int, str]] = field(default_factory=dict)
