"""An IRModule in, a VM executable out. Nothing here knows of TensorFlow."""

from .options import Options
from .target import resolve_target
from .vm.pipeline import Compiled, compile_module

__all__ = ["Compiled", "Options", "compile_module", "resolve_target"]
