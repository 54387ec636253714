"""The pipeline."""

from dataclasses import dataclass
from typing import Any

import tvm
from tvm import relax

from .options import Options


@dataclass(frozen=True)
class Compiled:
    executable: relax.VMExecutable
    # Kernel name -> {"nodes": the names of the bindings that it computes, "flops": int or None}.
    kernels: dict[str, dict[str, Any]]


def compile_module(mod: tvm.IRModule, target: tvm.target.Target, options: Options) -> Compiled:
    return Compiled(relax.build(mod, target), {})
