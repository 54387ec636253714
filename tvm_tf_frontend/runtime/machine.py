"""What a compiled model needs of a machine, and whether this one has it."""

import ctypes
import platform
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from ..errors import LoadError

# LLVM never uses this unasked, so a model needs it only if it has a kernel that was written for it.
AMX = "amx-int8"
# The extensions that code may use: LLVM's name for each, and Linux's.
_X86_FLAGS = {
    **{name: name for name in ("ssse3", "popcnt", "avx", "avx2", "fma", "fma4", "xop", "f16c", "bmi2")},
    **{name: name for name in ("movbe", "gfni", "sse4a", "tbm")},
    **{f"avx512{name}": f"avx512{name}" for name in ("f", "cd", "vl", "bw", "dq", "ifma", "vbmi")},
    **{
        f"avx512{name}": f"avx512_{name}" for name in ("vbmi2", "vnni", "bitalg", "vpopcntdq", "bf16", "fp16")
    },
    "sse3": "pni",
    "sse4.1": "sse4_1",
    "sse4.2": "sse4_2",
    "bmi": "bmi1",
    "lzcnt": "abm",
    "avxvnni": "avx_vnni",
    "prfchw": "3dnowprefetch",
    AMX: "amx_int8",
}
_ARM_FLAGS = {
    **{name: name for name in ("sve", "sve2", "sve2p1", "i8mm", "bf16", "sha3", "mops", "cssc", "faminmax")},
    "neon": "asimd",
    "fptoint": "frint",
    "fullfp16": "asimdhp",
    "fp16fml": "asimdfhm",
    "dotprod": "asimddp",
    "rdm": "asimdrdm",
    "complxnum": "fcma",
    "lse": "atomics",
}
_FLAGS = _X86_FLAGS | _ARM_FLAGS
# LLVM may use these unasked too, but Linux has no name for them. So nothing can check that they are there.
UNLISTED = frozenset(
    {"avxifma", "avxneconvert", "avxvnniint8", "avxvnniint16", "avx10.1", "avx10.2", "movrs", "prefetchi"}
    | {"cmpccxadd", "egpr", "push2pop2", "ppx", "ndd", "ccmp", "nf", "cf", "zu"}
)
_ARCHITECTURES = {"arm64": "aarch64", "amd64": "x86_64"}
_CUDA_13 = 13000
_CUDA_NOT_STARTED = 3
FORKED = "CUDA cannot be used in a process that was forked after it had started. Spawn the process instead."
ONLY_GPU_0 = "It was compiled by a release that uses only GPU 0. Compile it again."


@dataclass(frozen=True)
class Machine:
    architecture: str
    features: tuple[str, ...]
    device: str  # "cpu" or "cuda"

    @classmethod
    def needed_by(cls, triple: str, llvm_features: Iterable[str], device: str) -> "Machine":
        features = tuple(sorted(set(llvm_features) & (_FLAGS.keys() | UNLISTED) - {AMX}))
        return cls(_architecture(triple.split("-")[0]), features, device)

    def why_not_here(self, is_native: bool = False) -> str | None:
        if self.architecture != this_architecture():
            return f"it is compiled for {self.architecture}, and this machine is {this_architecture()}"
        if missing := lacking(self.features):
            return (
                f"it uses instructions that this CPU lacks ({', '.join(missing)}). "
                "Compile it here, or for a portable target such as 'x86-64-v2'"
            )
        reason = why_no_gpu(is_native) if self.device == "cuda" else None
        return reason and f"it is compiled for CUDA, and {reason}"


def _architecture(name: str) -> str:
    return _ARCHITECTURES.get(name.lower(), name.lower())


def this_architecture() -> str:
    return _architecture(platform.machine())


@cache
def cpu_flags() -> frozenset[str]:
    """Empty where the system does not say."""
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return frozenset()
    listed = (line.partition(":")[2] for line in lines if line.startswith(("flags", "Features")))
    return frozenset(next(listed, "").split())


def lacking(llvm_features: Iterable[str]) -> list[str]:
    """Those of the features that this CPU is known not to have."""
    flags = cpu_flags()
    return sorted(name for name in llvm_features if flags and name in _FLAGS and _FLAGS[name] not in flags)


def x86_features() -> set[str]:
    """LLVM's names for the x86 extensions that this CPU is known to have."""
    return {name for name, flag in _X86_FLAGS.items() if flag in cpu_flags()}


def why_no_gpu(is_native: bool = False) -> str | None:
    """A native library needs only the driver. For any other this loads TVM's CUDA runtime, if TVM is here."""
    if (reason := _why_no_driver()) or is_native or not find_spec("tvm"):
        return reason
    try:
        import_module(".vm.libraries", __package__).open_cuda()
    except LoadError as error:
        return str(error)
    return None


def _why_no_driver() -> str | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "there is no GPU here, or NVIDIA's driver is not installed"
    count, version = ctypes.c_int(), ctypes.c_int()
    if (code := driver.cuInit(0)) == _CUDA_NOT_STARTED:
        return "NVIDIA's driver cannot start, as in a process that was forked after CUDA had started"
    if code or driver.cuDeviceGetCount(ctypes.byref(count)) or not count.value:
        return "NVIDIA's driver finds no GPU here"
    if driver.cuDriverGetVersion(ctypes.byref(version)) or version.value < _CUDA_13:
        return f"NVIDIA's driver is for CUDA {version.value // 1000}, and CUDA 13 is needed"
    return None
