"""An IRModule in, a library out. Nothing here knows of TensorFlow."""

from .options import Options
from .pipeline import compile_module, prepare
from .target import resolve_target

__all__ = ["Options", "compile_module", "prepare", "resolve_target"]
