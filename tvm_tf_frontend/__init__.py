"""Compile TensorFlow models with TVM.

    model = tvm_tf_frontend.compile("saved_model/")
    model.save("model.so")
    tvm_tf_frontend.load("model.so").run({"x": array})

Names are imported on first use, so that loading and running a model never imports TensorFlow.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import (
    BuildError,
    Error,
    GraphError,
    GraphWarning,
    LoadError,
    OptionWarning,
    RunError,
    UnsupportedError,
    UsageError,
)

if TYPE_CHECKING:
    from .api import build, compile, from_tensorflow, supported_ops
    from .runtime.model import Model, load
    from .tf.export import export_graph
    from .tf.proto.shapes import infer_shapes

__version__ = "0.1.0"

__all__ = [
    "BuildError",
    "Error",
    "GraphError",
    "GraphWarning",
    "LoadError",
    "Model",
    "OptionWarning",
    "RunError",
    "UnsupportedError",
    "UsageError",
    "build",
    "compile",
    "export_graph",
    "from_tensorflow",
    "infer_shapes",
    "load",
    "supported_ops",
]

_HOMES = {
    "Model": ".runtime.model",
    "load": ".runtime.model",
    "export_graph": ".tf.export",
    "infer_shapes": ".tf.proto.shapes",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(_HOMES.get(name, ".api"), __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
