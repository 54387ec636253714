"""An IRModule in, a VM executable out. Nothing here knows of TensorFlow."""

from .options import Options
from .pipeline import Compiled, compile_module
from .target import resolve_target

__all__ = ["Compiled", "Options", "compile_module", "resolve_target"]
