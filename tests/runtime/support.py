"""Small Relax modules, so that the runtime is tested without the converter."""

import subprocess
import sys
import textwrap
from contextlib import contextmanager
from unittest import mock

import numpy as np
from tvm import relax, tirx

import tvm_tf_frontend as ttf
from tvm_tf_frontend.compiler import link
from tvm_tf_frontend.runtime.interface import ATTRIBUTE, Interface, TensorSpec

PARTS = {"complex64": "float32", "complex128": "float64"}


def constant(array):
    array = np.asarray(array)
    return relax.const(array, array.dtype.name)


def module(body, inputs, outputs, state=None):
    """`body(bb, *inputs, *state)` returns the outputs, then the new state. `state` holds first values."""
    state = state or {}
    kept = tuple(TensorSpec(name, value.dtype.name, value.shape) for name, value in state.items())
    named = {}

    def dim(size):
        return size if isinstance(size, int) else named.setdefault(size or object(), tirx.Var("n", "int64"))

    def variable(spec):
        shape = [dim(size) for size in spec.shape] + [2] * (spec.dtype in PARTS)
        return relax.Var(spec.name, relax.TensorType(shape, PARTS.get(spec.dtype, spec.dtype)))

    bb = relax.BlockBuilder()
    params = [variable(spec) for spec in (*inputs, *kept)]
    with bb.function("main", params, pure=False):
        results = body(bb, *params)
        bb.emit_func_output(results[0] if len(results) == 1 else relax.Tuple(results))
    if state:
        with bb.function("initial_state", []):
            bb.emit_func_output(relax.Tuple([constant(value) for value in state.values()]))
    return bb.get().with_attr(ATTRIBUTE, Interface(tuple(inputs), tuple(outputs), kept).to_json())


def vector(name, size=None, dtype="float32"):
    return TensorSpec(name, dtype, (size,))


def identity(dtype, shape):
    specs = [TensorSpec(name, dtype, shape) for name in "xy"]
    return ttf.build(module(lambda bb, x: [x], specs[:1], specs[1:]))


def adder(addend, **options):
    """y = x + addend."""
    addend = np.asarray(addend, np.float32)
    specs = [TensorSpec(name, "float32", addend.shape) for name in "xy"]
    mod = module(lambda bb, x: [bb.emit(relax.op.add(x, constant(addend)))], specs[:1], specs[1:])
    return ttf.build(mod, **options)


@contextmanager
def on_the_vm():
    """What is built meanwhile is built as on a machine with no C compiler."""
    with mock.patch.object(link, "c_compiler", lambda architecture: None):
        yield


def python(script, *arguments, **options):
    """Run a script in a process of its own and return what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == 0, done.stderr
    assert not done.stderr, done.stderr
    return done.stdout.strip()
