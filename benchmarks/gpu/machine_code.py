"""What the main loops of products and convolutions hold, read from their machine code. It needs no GPU."""

import os
import re
import shutil
import subprocess
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import tvm_tf_frontend as ttf

from ..measure import Settings, print_table, progress

ARCH, PRECISIONS = "sm_90", ("float32", "tf32", "float16")
# A GPU divides integers through a reciprocal, or calls a routine that does.
_DIVIDES = re.compile(r"MUFU\.RCP|CALL")
_SPILLS = re.compile(r"LDL|STL")
_MULTIPLIES = re.compile(r"HMMA|FFMA")


class Instruction(NamedTuple):
    address: int
    opcode: str
    operands: str


def _cases() -> dict[str, tuple[Callable[[Any], Any], list[int | None]]]:
    import tensorflow as tf

    def weights(*shape: int) -> np.ndarray:
        return np.random.default_rng(0).standard_normal(shape, np.float32)

    def product(x: Any) -> Any:
        return tf.nn.relu(x @ weights(x.shape[-1], 2048))

    def convolution(x: Any) -> Any:
        return tf.nn.relu(tf.nn.conv2d(x, weights(3, 3, 128, 128), 1, "SAME"))

    return {
        "product, 2048 rows": (product, [2048, 1024]),
        "product, 128 rows": (product, [128, 768]),
        "product, unknown rows": (product, [None, 1024]),
        "3x3 convolution, batch 64": (convolution, [64, 28, 28, 128]),
        "3x3 convolution, batch 1": (convolution, [1, 28, 28, 128]),
        "3x3 convolution, unknown size": (convolution, [None, None, None, 128]),
    }


def report(settings: Settings) -> None:
    header = ["kernel", "precision", "instructions", "multiplying", "share"]
    rows = (row for precision in PRECISIONS for row in _rows(precision, settings.scratch / "gpu.so"))
    print_table(
        f"Main loops on {ARCH}", [*header, "16-byte loads", "narrower loads", "divisions", "spills"], rows
    )


def _rows(precision: str, library: Path) -> Iterator[list[str]]:
    import tensorflow as tf

    for name, (function, shape) in _cases().items():
        progress(f"{name} in {precision}")
        traced = tf.function(function, input_signature=[tf.TensorSpec(shape)], autograph=False)
        ttf.compile(traced, "cuda", arch=ARCH, precision=precision).save(library)
        (kernel,) = (
            code for label, code in kernels(library).items() if re.match("cuda_(matmul|conv)", label)
        )
        opcodes = [instruction.opcode for instruction in main_loop(kernel)]
        wanted = "FFMA" if precision == "float32" else "HMMA"
        multiplying = sum(opcode.startswith(wanted) for opcode in opcodes)
        loads = [".128" in opcode for opcode in opcodes if re.match(r"(LDG|LDGSTS|LD)\b", opcode)]
        counts = (
            sum(loads),
            loads.count(False),
            sum(bool(_DIVIDES.match(opcode)) for opcode in opcodes),
            sum(bool(_SPILLS.match(instruction.opcode)) for instruction in kernel),
        )
        share = f"{multiplying / len(opcodes):.2f}"
        yield [name, precision, str(len(opcodes)), str(multiplying), share, *map(str, counts)]


def kernels(library: Path) -> dict[str, list[Instruction]]:
    wheels = find_spec("nvidia")
    folders = [f"{folder}/cu13/bin" for folder in (wheels and wheels.submodule_search_locations) or ()]
    path = os.pathsep.join([os.environ["PATH"], *folders])
    if not (tool := shutil.which("cuobjdump", path=path)):
        raise SystemExit("This section needs cuobjdump and nvdisasm, which the `bench` extra has.")
    command, environment = [tool, "--dump-sass", str(library)], os.environ | {"PATH": path}
    text = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout
    line = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+\s+)?([A-Z][\w.]*)([^;]*);")
    return {
        part.split()[0]: [Instruction(int(at, 16), *rest) for at, *rest in line.findall(part)]
        for part in text.split("Function : ")[1:]
    }


def main_loop(kernel: list[Instruction]) -> list[Instruction]:
    """The shortest loop that multiplies."""
    jumps = (
        (int(target, 16), x.address)
        for x in kernel
        if x.opcode.startswith("BRA")
        for target in re.findall(r"0x([0-9a-f]+)\s*$", x.operands)
    )
    loops = ([x for x in kernel if first <= x.address <= last] for first, last in jumps)
    return min((loop for loop in loops if any(_MULTIPLIES.match(x.opcode) for x in loop)), key=len)
