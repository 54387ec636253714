"""An IRModule in, a VM executable out. Nothing here knows of TensorFlow."""

from .build import Compiled, compile_module
from .options import Options
from .target import resolve_target

__all__ = ["Compiled", "Options", "compile_module", "resolve_target"]
