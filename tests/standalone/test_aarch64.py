"""Code for AArch64, run through the C API under qemu-user. That says nothing of its speed."""

import shutil
from importlib import import_module
from pathlib import Path

import keras
import numpy as np
import pytest
import tvm

import tvm_tf_frontend as ttf
from tvm_tf_frontend.compiler import resolve_target
from tvm_tf_frontend.compiler.cpu.machine import Cpu

from ..ops import harness
from ..quantise import integer_cases
from ..quantise import support as quantise
from ..test_applications import make_informative
from .support import HERE, build, drive, run, save, traced

COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
pytestmark = pytest.mark.skipif(
    not (shutil.which(COMPILER) and shutil.which(EMULATOR)), reason=f"needs {COMPILER} and {EMULATOR}"
)
FAMILIES = [
    path.stem for path in sorted(HERE.parent.glob("ops/test_*.py")) if "\ntest_op = " in path.read_text()
]


@pytest.fixture(scope="module")
def on_arm(tmp_path_factory):
    """Compiles a model, and gives its outputs for each call's inputs."""
    folder = tmp_path_factory.mktemp("aarch64")
    root = Path(run(COMPILER, "-print-file-name=libc.so.6").decode().strip()).resolve().parents[1]
    linked = save(ttf.compile(traced(lambda x: -x, x=([], "float32")), "aarch64"), folder / "linked.so")
    driver = build("driver.c", folder / "driver", linked, compiler=[COMPILER])

    def call(source, calls, cpu="cortex-a53", **options):
        """The default is Armv8.0, so that any later instruction is a fault."""
        make = ttf.build if isinstance(source, tvm.IRModule) else ttf.compile
        model = make(source, "aarch64", arch=None if cpu == "cortex-a53" else cpu, **options)
        path = save(model, folder / "model.so")
        emulator = [EMULATOR, "-L", root, "-cpu", cpu]
        answers = drive(driver, calls, len(model.outputs), path=path, emulator=emulator)
        assert [answer for answer in answers if isinstance(answer, tuple)] == []
        return answers

    return call


@pytest.fixture
def check_cases(on_arm, monkeypatch):
    def run_compiled(graph_def, feeds, outputs, engine):
        return on_arm(graph_def, [feeds.values()], inputs=list(feeds), outputs=outputs)[0]

    def check(cases, unknown):
        for case, outcome in zip(cases, harness.run_cases(cases, "aarch64", unknown), strict=True):
            try:
                case.check(*outcome) if case.check else harness.assert_same(*outcome, case.tolerance)
            except AssertionError as error:
                yield f"{case.op} {case.label} {[(x.dtype.name, x.shape) for x in case.arrays]}: {error}"

    monkeypatch.setattr(harness, "run_compiled", run_compiled)
    return check


def cases_of(family):
    cases = import_module(f"..ops.{family}", __package__).test_op.cases
    return [case for case in cases if not case.raises]


@pytest.mark.parametrize("unknown", [False, True], ids=["known", "unknown"])
def test_a_case_of_each_table(check_cases, unknown):
    sample = [cases[len(cases) // 2] for cases in map(cases_of, FAMILIES[unknown::2])]
    assert len(sample) > 10
    assert list(check_cases(sample, unknown)) == []


@pytest.mark.slow
@pytest.mark.parametrize("unknown", [False, True], ids=["known", "unknown"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_quarter_of_a_table(check_cases, family, unknown):
    sample = cases_of(family)[2 * unknown :: 4]
    batches = [sample[start : start + harness.BATCH] for start in range(0, len(sample), harness.BATCH)]
    assert [failure for batch in batches for failure in check_cases(batch, unknown)] == []


def convolutional():
    """With MobileNetV2's inverted residual block."""
    layers, image = keras.layers, keras.Input([24, 24, 3], batch_size=2)
    x = layers.ReLU(6)(layers.BatchNormalization()(layers.Conv2D(16, 3, 2, "same")(image)))
    wide = layers.DepthwiseConv2D(3, padding="same", activation="relu6")(layers.Conv2D(48, 1)(x))
    x = layers.MaxPool2D()(layers.Conv2D(32, 3, padding="same")(x + layers.Conv2D(16, 1)(wide)))
    return keras.Model(image, layers.Dense(10)(layers.GlobalAveragePooling2D()(x))), (2, 24, 24, 3)


def recurrent():
    steps = keras.Input([None, 12])
    return keras.Model(steps, keras.layers.Dense(5)(keras.layers.LSTM(24, return_sequences=True)(steps))), (
        3,
        9,
        12,
    )


def transformer():
    layers, tokens = keras.layers, keras.Input([40, 64], batch_size=2)
    x = layers.LayerNormalization()(tokens + layers.MultiHeadAttention(4, 16)(tokens, tokens))
    x = layers.LayerNormalization()(x + layers.Dense(64)(layers.Dense(256, "gelu")(x)))
    return keras.Model(tokens, x), (2, 40, 64)


def mobilenet_v2():
    options = {"weights": None, "classes": 10, "classifier_activation": None}
    return keras.applications.MobileNetV2((35, 35, 3), **options), (8, 35, 35, 3)


@pytest.mark.parametrize(
    "make", [convolutional, recurrent, transformer, pytest.param(mobilenet_v2, marks=pytest.mark.slow)]
)
def test_a_whole_model(on_arm, make):
    keras.utils.set_random_seed(0)
    (model, shape), rng = make(), np.random.default_rng(0)
    x = rng.normal(size=shape).astype("float32")
    make_informative(model, x, rng)
    expected = model(x, training=False).numpy()
    tolerance = 1e-4 * np.abs(expected).max()
    assert np.abs(expected[0] - expected[1]).max() > 30 * tolerance, "the output hardly depends on the input"
    np.testing.assert_allclose(on_arm(model, [[x]])[0][0], expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize(("cpu", "dot"), [("cortex-a53", "portable"), ("cortex-a76", "ARM dot product")])
def test_exact_integer_sums(on_arm, cpu, dot):
    assert Cpu.of(resolve_target("aarch64", cpu)).dot().name == dot
    [results] = on_arm(integer_cases.all_in_one(), [integer_cases.INPUTS], cpu)
    assert integer_cases.wrong_ones(results) == []


@pytest.mark.parametrize(("option", "least"), [("int8", 30), ("int4", 14), ("float16", 60)])
def test_a_quantised_network(on_arm, option, least):
    image = quantise.normal(1, 16, 16, 3)
    calibrated = {"precision": "int8", "calibration": quantise.samples(*image.shape)}
    options = calibrated if option == "int8" else {"weights": option}
    [[result]] = on_arm(quantise.traced(quantise.network, image), [[image]], "cortex-a76", **options)
    assert least < quantise.snr(result, quantise.network(image)) < 100
