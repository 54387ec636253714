"""Plain `tvm.compile` for CUDA, and the Relax VM, under the emulator.

TVM hands its source to nvcc, as it would for a GPU. What runs is the same source, compiled by g++.
"""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

import tvm_tf_frontend as ttf
from tvm_tf_frontend.compiler.cuda import toolkit
from tvm_tf_frontend.runtime.interface import ATTRIBUTE, Interface, as_results
from tvm_tf_frontend.runtime.vm import tensors

from .. import emulator

_CALLBACK = "tvm_callback_cuda_compile"
_KERNEL = re.compile(
    r'^extern "C" __global__ void (?:__launch_bounds__\((\d+)\) )?(\w+)\(([^\n]*)\) \{\n(.*?)^\}',
    re.MULTILINE | re.DOTALL,
)


def load(module):
    """A VM on the GPU. Unpooled, each of its allocations has the size that was asked for."""
    nvcc = Path(toolkit.find().nvcc)
    # TVM's other mode, NVRTC, needs a further package.
    settings = {"TVM_CUDA_COMPILE_MODE": "nvcc", "PATH": f"{nvcc.parent}{os.pathsep}{os.environ['PATH']}"}
    with mock.patch.dict(os.environ, settings), _compiling_twice():
        built = tvm.compile(module, tvm.target.Target({"kind": "cuda", "arch": "sm_90"}, host="llvm"))
        return relax.VirtualMachine(built, tvm.cuda(), memory_cfg="naive")


def run(graph_def, feeds, outputs, **options):
    """The outputs, as arrays. `feeds` has an array for each input's name."""
    module, _ = ttf.from_tensorflow(graph_def, inputs=list(feeds), outputs=outputs, **options)
    interface, vm = Interface.from_json(str(module.attrs[ATTRIBUTE])), load(module)
    arguments = [tensors.from_numpy(np.asarray(array), tvm.cuda()) for array in feeds.values()]
    returned = vm["main"](*arguments, *(vm["initial_state"]() if interface.state else ()))
    results = as_results(returned, tvm_ffi.Array, len(outputs) + len(interface.state))
    return [tensors.to_numpy(x, spec.dtype) for x, spec in zip(results, interface.outputs, strict=False)]


@contextmanager
def _compiling_twice():
    """With a real GPU, this changes nothing."""
    compile_with_nvcc = tvm_ffi.get_global_func(_CALLBACK)

    def compile_twice(source):
        with ThreadPoolExecutor(1) as pool:
            kernels = pool.submit(_build_kernels, str(source))
            code = bytes(compile_with_nvcc(source))
        error = emulator.runtime().emulator_add(code, len(code), kernels.result().encode())
        assert error is None, error
        return code

    if emulator.is_loaded():
        tvm_ffi.register_global_func(_CALLBACK, compile_twice, override=True)
    try:
        yield
    finally:
        tvm_ffi.register_global_func(_CALLBACK, compile_with_nvcc, override=True)


def _build_kernels(source):
    text = "#include <stock.h>\n" + "".join(_emulated(*found) for found in _KERNEL.findall(source))
    flags = ["-nostdinc++", "-nostartfiles", "-fno-gnu-unique", "-fno-strict-aliasing", "-ffp-contract=off"]
    # TensorFlow's integers wrap, and so do a GPU's.
    flags += ["-fwrapv", "-w", "-march=native"]
    return emulator._build(f"stock{next(emulator._serials)}.so", *flags, "-xc++", "-", source=text)


def _emulated(most_threads, name, parameters, body):
    """The kernel with checked pointers, and the real sizes of its grid and block as its first parameters."""
    parameters = re.sub(r"(\w[\w ]*)\* (?:__restrict__ )?", r"Pointer<\1> ", parameters)
    body = re.sub(r"__shared__ (alignas\(\d+\))", r"\1 __shared__", body)
    waits = "true" if re.search("__sync|__shfl", body) else "false"
    whole_warps = -(-int(most_threads or 1024) // 32) * 32
    return (
        f"namespace ttf {{\n__global__ void {name}(Extents grid_size, Extents block_size, {parameters}) {{\n"
        f"stock::run<{waits}>(block_size, [&] {{\n{body}}});\n}}\n}}\nEMULATED({name}, {whole_warps})\n"
    )
