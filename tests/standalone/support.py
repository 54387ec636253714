"""The models that these tests share, and building and running C programs."""

import io
import os
import struct
import subprocess
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import tensorflow as tf

import tvm_tf_frontend as ttf
from tvm_tf_frontend.compiler import link
from tvm_tf_frontend.runtime.arrays import numpy_dtype

HERE = Path(__file__).parent
WARNINGS = ("-Wall", "-Wextra", "-Werror")
FOR_EVER = 2**31 - 1
WIDTH, TOTALS = 512, 1 << 16
# By DLPack's codes.
TYPE_NAMES = ["int", "uint", "float", "object", "bfloat", "complex", "bool"]


def traced(function, **specs):
    """`specs` are (shape, dtype) by name."""
    signature = [tf.TensorSpec(*spec, name=name) for name, spec in specs.items()]
    return tf.function(function, input_signature=signature, autograph=False)


@cache
def recurrent():
    """A loop that fills a list, with 1 MiB of weights."""
    weights = np.random.default_rng(0).normal(0, 0.04, [WIDTH, WIDTH]).astype("float32")

    def function(x, scale, steps):
        def step(i, h, history):
            h = tf.tanh(h @ weights)
            return i + 1, h, history.write(i, h)

        history = tf.TensorArray(tf.float32, 0, dynamic_size=True, element_shape=[None, WIDTH])
        _, last, history = tf.while_loop(lambda i, *_: i < steps, step, (0, x * scale[:, None], history))
        return last, history.stack()

    return traced(function, x=([None, WIDTH], "float32"), scale=([None], "float32"), steps=([], "int32"))


def counter(folder):
    """Adds 1 to each total `steps` times, and returns one of them. They start as 0, 1, 2..."""
    total, calls = tf.Variable(tf.range(float(TOTALS)), name="total"), tf.Variable(0, name="calls")

    def function(steps, index):
        calls.assign_add(1)
        _, new = tf.while_loop(lambda i, _: i < steps, lambda i, x: (i + 1, x + 1), (0, total.read_value()))
        total.assign(new)
        return tf.gather(new, index, name="pick")

    module = tf.Module()
    module.total, module.calls = total, calls
    tf.saved_model.save(module, folder, traced(function, steps=([], "int32"), index=([], "int32")))
    return folder


@contextmanager
def unopened(compiler=None):
    """Compile without loading. A sanitizer would end a process that did not start with it."""
    environment = mock.patch.dict(os.environ, {"CC": compiler} if compiler else {})
    with environment, mock.patch("tvm_tf_frontend.runtime.model.why_not_here", lambda _: "it is only saved"):
        yield


def save_models(folder, compiler=None):
    """recurrent.so and counter.so. `compiler` compiles their runtime."""
    with unopened(compiler):
        shape = {"x": ["rows", WIDTH], "scale": ["rows"]}
        save(ttf.compile(recurrent(), shape=shape), folder / "recurrent.so")
        save(ttf.compile(counter(folder / "counter"), inputs=["steps", "index"]), folder / "counter.so")
    return folder


def save(model, path):
    assert model.manifest.is_native
    model.save(path)
    return path


def run(*command, **options):
    """What it printed. It must succeed, and say nothing on standard error."""
    done = subprocess.run([*map(str, command)], capture_output=True, timeout=300, **options)
    assert not done.returncode and not done.stderr, (done.returncode, done.stderr.decode(errors="replace"))
    return done.stdout


def build(source, program, *libraries, compiler=("cc",)):
    """The program finds its libraries in the folder that it is run in."""
    folders = [f"-L{path.parent}" for path in libraries]
    linked = ["-Wl,--no-as-needed,-rpath,.", *folders, *(f"-l:{path.name}" for path in libraries)]
    flags = ["-g", *WARNINGS, "-Wno-missing-field-initializers", f"-I{link.RUNTIME}"]
    run(*compiler, *flags, HERE / source, "-o", program, *linked, "-pthread", "-ldl")
    return program


def drive(driver, calls, output_count, *, path=None, threads=2, callers=1, emulator=(), **options):
    """For each call's inputs, driver.c's outputs or else its (status, message)."""
    given = b"".join(_numbers(len(inputs)) + b"".join(map(_encoded, inputs)) for inputs in calls)
    command = [*emulator, driver, threads, callers, output_count, *filter(None, [path])]
    answers = io.BytesIO(run(*command, input=given, **{"cwd": driver.parent} | options))
    return [_answer(answers, output_count) for _ in calls]


def _numbers(*numbers):
    return struct.pack(f"<{len(numbers)}q", *numbers)


def _encoded(value):
    if value is None:
        return _numbers(0, 0, 0)
    array = np.asarray(value)
    code = TYPE_NAMES.index(array.dtype.name.rstrip("0123456789"))
    if array.dtype == object:
        return _numbers(code, 128, array.ndim, *array.shape) + b"".join(
            _numbers(len(x)) + x for x in array.flat
        )
    return _numbers(code, 8 * array.itemsize, array.ndim, *array.shape) + array.tobytes()


def _read_numbers(stream, count):
    return struct.unpack(f"<{count}q", stream.read(8 * count))


def _answer(stream, output_count):
    if status := _read_numbers(stream, 1)[0]:
        return status, stream.read(*_read_numbers(stream, 1)).decode()
    return [_decoded(stream) for _ in range(output_count)]


def _decoded(stream):
    code, bits, rank = _read_numbers(stream, 3)
    if (name := TYPE_NAMES[code]) == "object":
        array = np.empty(_read_numbers(stream, rank), object)
        for position in np.ndindex(array.shape):
            array[position] = stream.read(*_read_numbers(stream, 1))
        return array
    array = np.empty(_read_numbers(stream, rank), numpy_dtype(name if name == "bool" else f"{name}{bits}"))
    return np.frombuffer(stream.read(array.nbytes), array.dtype).reshape(array.shape)
