"""Building small Relax modules, and running them through the compiler."""

import itertools
from functools import cache

import numpy as np
import pytest
from tvm import relax, tirx
from tvm.target import codegen

import tvm_tf_frontend as ttf
from tvm_tf_frontend import compiler

# What each instruction set needs of this machine, to be run here.
INSTRUCTION_SETS = {"x86-64": "sse2", "x86-64-v3": "avx2", "x86-64-v4": "avx512vl", "aarch64": "neon"}


@cache
def runs_here(target):
    features = codegen.llvm_get_cpu_features(compiler.resolve_target("llvm"))
    return target == "llvm" or INSTRUCTION_SETS[target] in features


def module(function, arrays, unknown=()):
    """`function(emit, *parameters)` as a module. `unknown` names, for each array, the axes left open."""
    symbols = {}
    parameters = []
    for array, names in itertools.zip_longest(arrays, unknown, fillvalue=()):
        dims = itertools.zip_longest(array.shape, names)
        shape = [symbols.setdefault(name, tirx.Var(name, "int64")) if name else size for size, name in dims]
        parameters.append(relax.Var("x", relax.TensorType(shape, str(array.dtype))))
    builder = relax.BlockBuilder()
    with builder.function("main", parameters):
        builder.emit_func_output(builder.emit(function(builder.emit, *parameters)))
    return builder.get()


def build(function, arrays, unknown=(), target="llvm", **options):
    mod = module(function, arrays, unknown)
    return ttf.build(mod, target, **options)


def load(model):
    def call(*arrays):
        result = model(*arrays)
        return list(result) if isinstance(result, tuple) else result

    return call


def run(function, arrays, unknown=(), target="llvm", **options):
    model = build(function, arrays, unknown, target, **options)
    if not runs_here(target):
        assert model.manifest.kernels
        pytest.skip(f"compiled for {target}, which this machine cannot run")
    return load(model)(*arrays)


def kinds(model):
    return sorted(name.rpartition("_")[0] for name in model.manifest.kernels)


def const(array):
    return relax.const(array, str(array.dtype))


def random(rng, shape, dtype="float32"):
    shape = tuple(map(int, shape))
    return (rng.standard_normal(shape) if "float" in dtype else rng.integers(-9, 10, shape)).astype(dtype)


def assert_close(actual, expected, tolerance=2e-6):
    """To within a fraction of the largest element."""
    assert actual.shape == expected.shape
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)


def convolve(x, w, strides, dilations, padding, groups=1):
    """In float64, with channels last."""
    x = np.pad(x.astype("float64"), [(0, 0), *padding, (0, 0)])
    window = w.shape[:-2]
    sizes = [
        (n - (k - 1) * d - 1) // s + 1
        for n, k, s, d in zip(x.shape[1:], window, strides, dilations, strict=False)
    ]
    result = np.zeros((len(x), *sizes, groups, w.shape[-1] // groups))
    for tap in np.ndindex(*window):
        cuts = [
            slice(t * d, t * d + (n - 1) * s + 1, s)
            for t, d, n, s in zip(tap, dilations, sizes, strides, strict=True)
        ]
        patch = x[:, *cuts].reshape(len(x), *sizes, groups, w.shape[-2])
        result += np.einsum("...gc,cgo->...go", patch, w[tap].reshape(w.shape[-2], groups, -1), optimize=True)
    return result.reshape(len(x), *sizes, w.shape[-1])


def conv(x, w, strides, dilations, padding, groups=1):
    letters = "DHW"[-len(strides) :]
    op = getattr(relax.op.nn, f"conv{len(strides)}d")
    widths = [before for before, _ in padding] + [after for _, after in padding]
    return op(
        x, w, strides, widths, dilations, groups, data_layout=f"N{letters}C", kernel_layout=f"{letters}IO"
    )
