"""An IRModule in, a library out. Nothing here knows of TensorFlow."""

from .options import Options
from .pipeline import compile_module, layer_errors, prepare
from .target import resolve_target

__all__ = ["Options", "compile_module", "layer_errors", "prepare", "resolve_target"]
