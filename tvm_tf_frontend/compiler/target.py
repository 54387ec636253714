"""From what a user calls a machine to a TVM target."""

from collections.abc import Iterable, Mapping
from typing import Any

import tvm
from tvm.target import Target, codegen

from ..errors import UsageError
from ..runtime.machine import UNLISTED, lacking, why_no_gpu, x86_features

_X86 = {"kind": "llvm", "mtriple": "x86_64-linux-gnu"}
_NAMED_CPUS: dict[str, dict[str, Any]] = {
    **{level: {**_X86, "mcpu": level} for level in ("x86-64", "x86-64-v2", "x86-64-v3", "x86-64-v4")},
    "aarch64": {"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mattr": ["+neon"]},
}


def resolve_target(target: str | Mapping[str, Any] | Target, arch: str | None = None) -> Target:
    """ "llvm" is this CPU. `arch` is an LLVM CPU name for a CPU, and "sm_90" or the like for "cuda"."""
    resolved = _resolve(target, arch)
    return _checkable(resolved) if resolved.kind.name == "llvm" else resolved


def takes_arch(target: str | Mapping[str, Any] | Target, arch: str | None) -> bool:
    """Other targets say for themselves what they are for."""
    if not isinstance(target, str):
        return False
    if target == "aarch64":
        return arch in codegen.llvm_get_cpu_archlist(Target(_NAMED_CPUS[target]))
    return target in ("llvm", "cpu", "cuda")


def _resolve(target: str | Mapping[str, Any] | Target, arch: str | None) -> Target:
    if isinstance(target, Target):
        return target
    try:
        if target in ("llvm", "cpu"):
            return _named_cpu(arch) if arch else _this_cpu()
        if target == "cuda":
            # The host only launches kernels, so any CPU of this family will do.
            return Target({"kind": "cuda", "arch": arch or _gpu_arch()}, host="llvm")
        if target == "aarch64" and takes_arch(target, arch):
            return Target({**_NAMED_CPUS["aarch64"], "mcpu": arch})
        if isinstance(target, str):
            return _named_cpu(target) if target in _NAMED_CPUS else Target(target)
        return Target(dict(target))
    except UsageError:
        raise
    except (ValueError, TypeError, RuntimeError) as error:
        raise UsageError(
            f"{target!r} is not a target ({str(error).splitlines()[0]}). Use 'llvm' for this CPU, 'cuda', "
            f"one of {', '.join(map(repr, _NAMED_CPUS))}, "
            "or a dict such as {'kind': 'llvm', 'mcpu': 'znver3'}."
        ) from error


def _this_cpu() -> Target:
    """The name tunes the code. A virtual machine may have more features than the name implies, or fewer."""
    named = Target({"kind": "llvm", "mcpu": codegen.llvm_get_system_cpu()})
    widened = _switched(named, "+", x86_features() - _features(named))
    # LLVM drops with a feature all that build on it, so what is lacking comes last.
    return _switched(widened, "-", lacking(_features(widened)))


def _checkable(target: Target) -> Target:
    """Without the features that loading could not check, unless `mattr` names one of them."""
    asked = {item[1:] for item in map(str, target.attrs.get("mattr", ())) if item.startswith("+")}
    return target if asked & UNLISTED else _switched(target, "-", _features(target) & UNLISTED)


def _features(target: Target) -> set[str]:
    return set(map(str, codegen.llvm_get_cpu_features(target)))


def _switched(target: Target, sign: str, features: Iterable[str]) -> Target:
    changes = [sign + name for name in sorted(features)]
    if not changes:
        return target
    return Target({**target.export(), "mattr": [*target.attrs.get("mattr", ()), *changes]})


def _named_cpu(name: str) -> Target:
    if name in _NAMED_CPUS:
        return Target(_NAMED_CPUS[name])
    if name not in codegen.llvm_get_cpu_archlist(Target("llvm")):
        raise UsageError(f"LLVM knows no CPU called {name!r}. `llc -mcpu=help` lists those that it does.")
    return Target({"kind": "llvm", "mcpu": name})


def _gpu_arch() -> str:
    if reason := why_no_gpu():
        raise UsageError(f"Name the GPU to compile for, such as arch='sm_90': {reason}.")
    return "sm_" + tvm.cuda(0).compute_version.replace(".", "")
