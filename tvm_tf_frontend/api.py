"""The steps from a TensorFlow model to a compiled one.

TensorFlow takes seconds to import, and `build` has no need of it, so the functions that do import it late.
"""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import tvm

from . import compiler
from .compiler import entry
from .compiler.quantise import probing
from .compiler.target import takes_arch
from .errors import OptionWarning, UsageError
from .runtime import threads as thread_pool
from .runtime.machine import why_no_gpu
from .runtime.model import Model, check_device

Shapes = Mapping[str, Sequence[int | str | None]]
TargetLike: TypeAlias = str | Mapping[str, Any] | tvm.target.Target


def from_tensorflow(
    graph: Any,
    layout: str | None = "NHWC",
    shape: Shapes | None = None,
    outputs: Sequence[str] | None = None,
    convert_config: Mapping[str, Any] | None = None,
    *,
    inputs: Sequence[str] | None = None,
    signature: str | Sequence[str] | None = None,
    tags: Sequence[str] | str | None = None,
    keep_params_in_input: bool = False,
    fallback: bool = False,
    host_ops: Iterable[str] = (),
    rules: Mapping[str, Any] | None = None,
    allow_lambda: bool = False,
) -> tuple[tvm.IRModule, dict[str, Any]]:
    """Convert a TensorFlow model to a Relax module, and the weights that its `main` takes.

    graph: a GraphDef, Graph, tf.function, tf.Module or Keras model, or the path of a saved one.
    shape: input name -> dims. A dim is an int, None (unknown), or a name (equal names are equal).
    inputs, outputs: tensor names, in order. The graph is cut at both.
    signature, tags: which part of a SavedModel to take. Several signatures share weights and state.
    keep_params_in_input: make the weights parameters of `main` rather than constants.
    fallback: run in TensorFlow whatever cannot be compiled. The model then needs TensorFlow.
    host_ops: op types to run in TensorFlow in any case.
    rules: op name -> a rule of your own.
    allow_lambda: let a Keras file run the Python code of its Lambda layers. It also lifts the other
        refusals of Keras files in docs/models.md, such as that of a Keras 2 file that names a vocabulary's
        path, unregistered Python code or an uncommon TensorFlow function.
    layout, convert_config: taken for the sake of code written for Relay. They change nothing.
    """
    from .convert import convert
    from .tf.load import load

    if layout not in (None, "NHWC", "NCHW", "NDHWC", "NCDHW"):
        raise UsageError(
            f"layout must be 'NHWC' or 'NCHW', not {layout!r}. Pass the other options by keyword."
        )
    source = load(
        graph,
        inputs=inputs,
        outputs=outputs,
        shape=shape,
        signature=signature,
        tags=tags,
        allow_lambda=allow_lambda,
    )
    conversion = convert(
        source, keep_params_in_input=keep_params_in_input, rules=rules, fallback=fallback, host_ops=host_ops
    )
    return conversion.module, conversion.params


def build(
    mod: tvm.IRModule,
    target: TargetLike = "llvm",
    params: Mapping[str, Any] | None = None,
    *,
    arch: str | None = None,
    threads: int | None = None,
    device: int = 0,
    winograd: bool = True,
    precision: str = "float32",
    fast_math: bool = False,
    tune: bool = False,
    calibration: Iterable[Mapping[str, Any]] | None = None,
    weights: str | None = None,
    keep_float: str | Iterable[str] = (),
) -> Model:
    """Compile a Relax module with the tuned kernels.

    target: "llvm" (this CPU), a CPU level such as "x86-64-v3", "aarch64", "cuda", a dict or a Target.
    params: weights to bind as constants. Those of `main` that are left out are fed like inputs.
    arch: an LLVM CPU name, or for CUDA one such as "sm_90".
    threads: how many to run on. By default, every core that the process may use.
    device: the number of the GPU to run on, whose `arch` is then the default.
    winograd: allow the faster, slightly less accurate algorithm for 3x3 convolutions.
    precision: "int8" has a CPU multiply in integers. "float16" and "tf32" let a GPU use its tensor cores,
        and on a CPU "float16" means `weights="float16"`.
    fast_math: allow a GPU to approximate functions.
    tune: give each of a GPU's products a few tile shapes, of which its first call picks the fastest.
    calibration: for "int8", samples of the inputs by name. Without any, scales are found at run time.
    weights: store them as "int8", "int4" or "float16", and compute in float32.
    keep_float: the nodes, or scopes such as a layer's name, that `precision` and `weights` leave alone.
    """
    choices = compiler.Options(winograd, precision, fast_math, weights, keep_float, tune)  # type: ignore[arg-type]
    return _Request(target, arch, threads, device, choices, calibration).build(mod, params)


def compile(
    graph: Any,
    target: TargetLike = "llvm",
    *,
    arch: str | None = None,
    threads: int | None = None,
    device: int = 0,
    winograd: bool = True,
    precision: str = "float32",
    fast_math: bool = False,
    tune: bool = False,
    calibration: Iterable[Mapping[str, Any]] | None = None,
    weights: str | None = None,
    keep_float: str | Iterable[str] = (),
    **options: Any,
) -> Model:
    """`from_tensorflow`, then `build`. It takes the options of both."""
    # A mistake in these should not wait for the conversion.
    choices = compiler.Options(winograd, precision, fast_math, weights, keep_float, tune)  # type: ignore[arg-type]
    request = _Request(target, arch, threads, device, choices, calibration)
    compiler.prepare(request.target)
    return request.build(*from_tensorflow(graph, **options))


def supported_ops() -> set[str]:
    """The ops that need no TensorFlow at run time."""
    from . import rules

    return rules.supported_ops()


def _arch_of(device: int) -> str:
    if not tvm.cuda(device).exist:
        raise UsageError(f"There is no GPU {device} here. To compile for one elsewhere, name its arch.")
    return "sm_" + tvm.cuda(device).compute_version.replace(".", "")


class _Request:
    """The options of `build`, checked."""

    def __init__(
        self,
        target: TargetLike,
        arch: str | None,
        threads: int | None,
        device: int,
        choices: compiler.Options,
        calibration: probing.Samples | None,
    ) -> None:
        check_device(device, is_for_gpu=True)
        if device and target == "cuda" and not arch and not why_no_gpu():
            arch = _arch_of(device)
        self.target, self.threads, self.device = compiler.resolve_target(target, arch), threads, device
        if (kind := self.target.kind.name) not in ("llvm", "cuda"):
            raise UsageError(
                f"build compiles for 'llvm' and 'cuda', not {kind!r}. "
                "For other targets, pass the module from from_tensorflow to tvm.compile."
            )
        self.options, idle = choices.for_target(kind, is_calibrated=calibration is not None)
        thread_pool.resolve(threads)
        check_device(device, kind == "cuda")
        is_calibrated = calibration is not None and self.options.precision == "int8"
        self.calibration = probing.checked(calibration) if is_calibrated else None
        where = "a CPU" if kind == "llvm" else "a GPU"
        for option in idle:
            warnings.warn(f"{option} does nothing on {where}.", OptionWarning, 3)
        if arch and not takes_arch(target, arch):
            warnings.warn(f"arch={arch!r} does nothing for this target.", OptionWarning, 3)

    def build(self, mod: tvm.IRModule, params: Mapping[str, Any] | None) -> Model:
        mod, interface = entry.bind(mod, params or {})
        library = compiler.compile_module(mod, interface, self.target, self.options, self.calibration)
        return Model(library, self.threads, device=self.device)
