"""The ways to run a workload. Each gives a call from NumPy arrays to a list of NumPy arrays."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

import tvm_tf_frontend as ttf
from tvm_tf_frontend.runtime.library import Library

from . import recipes, tasks, trained, workloads
from .measure import Settings, in_new_process
from .workloads import Workload

Call = Callable[[], Any]


def cached_stem(name: str, settings: Settings) -> Path:
    """How the paths of a workload's conversions begin. Its weights are seeded, so its source names it."""
    recipe = b"".join(Path(module.__file__).read_bytes() for module in (recipes, workloads, tasks, trained))
    versions = "".join(metadata.version(package) for package in ("tensorflow", "keras"))
    return settings.cache / f"{name}-{hashlib.sha256(recipe + versions.encode()).hexdigest()[:12]}"


class Files:
    """A workload in the forms that the engines read, each made when it is first asked for."""

    def __init__(self, name: str, workload: Workload, settings: Settings) -> None:
        self.name, self.workload, self.settings = name, workload, settings
        self._cached = cached_stem(name, settings)
        self._library = settings.scratch / f"{name}.so"

    def library(self, variant: str = "", **options: Any) -> Path:
        """`variant` names the build that `options` ask for."""
        path = self._library.with_suffix(f".{variant}.so") if variant else self._library
        if not path.exists():
            compile_workload(self.workload, **options).save(path)
        return path

    def weights(self) -> Sequence[np.ndarray]:
        return Library.read(self.library()).weights

    def tflite(self) -> Path:
        """Converted in another process, since the converter aborts on some graphs."""
        path = self._cached.with_suffix(".tflite")
        return path if path.exists() else in_new_process(_convert_to_tflite, self.name, self.settings)

    def onnx(self) -> Path:
        return self.convert(".onnx", _to_onnx)

    def frozen(self) -> Path:
        return self.convert(".pb", _to_frozen)

    def convert(self, suffix: str, convert: Callable[[Workload], Any]) -> Path:
        path = self._cached.with_suffix(suffix)
        if not path.exists():
            partial = path.with_suffix(".partial")
            converted = convert(self.workload)
            partial.write_bytes(converted if isinstance(converted, bytes) else converted.SerializeToString())
            partial.replace(path)
        return path


def compile_workload(workload: Workload, threads: int | None = None, **options: Any) -> ttf.Model:
    if workload.is_graph:
        options |= {"inputs": [*workload.feeds], "shape": workload.shapes, "outputs": workload.outputs}
    return ttf.compile(workload.model, threads=threads, **options)


def _cut_graph(workload: Workload) -> Any:
    """The GraphDef with placeholders of the workload's shapes, and nothing that its outputs do not need."""
    import tensorflow as tf

    graph = tf.compat.v1.GraphDef()
    graph.CopyFrom(workload.model)
    for node in graph.node:
        if node.name in workload.feeds:
            with tf.Graph().as_default():
                dtype, shape = workload.feeds[node.name].dtype, workload.shapes[node.name]
                node.CopyFrom(tf.compat.v1.placeholder(dtype, shape, node.name).op.node_def)
    return tf.compat.v1.graph_util.extract_sub_graph(graph, [name.split(":")[0] for name in workload.outputs])


def _to_frozen(workload: Workload) -> Any:
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    if workload.is_graph:
        return _cut_graph(workload)
    concrete = workload.model.get_concrete_function()
    return convert_variables_to_constants_v2(concrete, lower_control_flow=False).graph.as_graph_def()


def tflite_converter(workload: Workload) -> Any:
    import tensorflow as tf
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    if workload.is_graph:
        imported = tf.compat.v1.wrap_function(lambda: tf.import_graph_def(_cut_graph(workload), name=""), [])
        concrete = imported.prune([f"{name}:0" for name in workload.feeds], workload.outputs)
    else:
        concrete = workload.model.get_concrete_function()
    return tf.lite.TFLiteConverter.from_concrete_functions([convert_variables_to_constants_v2(concrete)])


def _convert_to_tflite(name: str, settings: Settings) -> Path:
    files = Files(name, workloads.make(name, settings.cases), settings)
    try:
        return files.convert(".tflite", lambda workload: tflite_converter(workload).convert())
    except Exception as error:
        # Not all of TensorFlow's exceptions can be pickled.
        raise RuntimeError(str(error)) from None


def _to_onnx(workload: Workload) -> Any:
    import tf2onnx

    logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)
    _teach_erfc()
    inputs = [f"{name}:0" for name in workload.feeds]
    outputs = workload.outputs or [tensor.name for tensor in workload.model.get_concrete_function().outputs]
    frozen = _to_frozen(workload)
    return tf2onnx.convert.from_graph_def(frozen, input_names=inputs, output_names=outputs, opset=17)[0]


@cache
def _teach_erfc() -> None:
    """Keras writes GELU with Erfc, which tf2onnx lacks. Without this ONNX Runtime could not compete."""
    from tf2onnx.handler import tf_op

    @tf_op("Erfc")
    class Erfc:
        @classmethod
        def version_9(cls, graph: Any, node: Any, **_: Any) -> None:
            one = graph.make_const(f"{node.name}/one", np.array(1, np.float32))
            erf = graph.make_node("Erf", node.input)
            node.type = "Sub"
            graph.replace_inputs(node, [one.output[0], erf.output[0]])


def run_library(path: Path, values: Sequence[np.ndarray], threads: int) -> Call:
    return run_model(ttf.load(path, threads=threads), values)


def run_model(model: ttf.Model, values: Sequence[np.ndarray]) -> Call:
    feeds = {spec.name: value for spec, value in zip(model.inputs, values, strict=True)}
    return lambda: model.run(feeds).values()


def run_onnx(path: Path, values: Sequence[np.ndarray], threads: int) -> Call:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads, options.log_severity_level = threads, 1, 4
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    feeds = {spec.name: value for spec, value in zip(session.get_inputs(), values, strict=True)}
    outputs = [spec.name for spec in session.get_outputs()]
    return lambda: session.run(outputs, feeds)


def ours(files: Files, threads: int) -> Call:
    return run_library(files.library(), [*files.workload.feeds.values()], threads)


def onnxruntime(files: Files, threads: int) -> Call:
    return run_onnx(files.onnx(), [*files.workload.feeds.values()], threads)


def litert(files: Files, threads: int) -> Call:
    """In float32, with XNNPACK, its default delegate. Another process tries it first, in case it crashes."""
    arguments = (files.tflite(), [*files.workload.feeds.values()], threads)
    in_new_process(_try_litert, *arguments)
    return run_litert(*arguments)


def _try_litert(path: Path, values: Sequence[np.ndarray], threads: int) -> None:
    run_litert(path, values, threads)()


def run_litert(path: Path, values: Sequence[np.ndarray], threads: int) -> Call:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path), num_threads=threads)
    inputs = [detail["index"] for detail in interpreter.get_input_details()]
    outputs = [detail["index"] for detail in interpreter.get_output_details()]
    feeds = [*zip(inputs, values, strict=True)]
    for index, value in feeds:
        interpreter.resize_tensor_input(index, value.shape)
    interpreter.allocate_tensors()

    def call() -> list[np.ndarray]:
        for index, value in feeds:
            interpreter.set_tensor(index, value)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return call


def tensorflow(files: Files, threads: int) -> Call:
    """TensorFlow's threads are set once for the whole process."""
    import tensorflow as tf

    workload = files.workload
    if not workload.is_graph:
        return _run_function(workload.model, workload)
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(_cut_graph(workload), name="")
    config = tf.compat.v1.ConfigProto(intra_op_parallelism_threads=threads, inter_op_parallelism_threads=1)
    session = tf.compat.v1.Session(graph=graph, config=config)
    run = session.make_callable(workload.outputs, [f"{name}:0" for name in workload.feeds])
    return lambda: run(*workload.feeds.values())


def xla(files: Files, threads: int) -> Call:
    import tensorflow as tf

    def imported(*inputs: Any) -> Any:
        input_map = dict(zip(workload.feeds, inputs, strict=True))
        return tf.import_graph_def(_cut_graph(workload), input_map, workload.outputs)

    workload = files.workload
    forward = imported if workload.is_graph else workload.model.python_function
    return _run_function(tf.function(forward, jit_compile=True, autograph=False), workload)


def _run_function(function: Any, workload: Workload) -> Call:
    import tensorflow as tf

    values = [*workload.feeds.values()]
    concrete = function.get_concrete_function(*(tf.TensorSpec(value.shape, value.dtype) for value in values))
    return lambda: [result.numpy() for result in concrete(*map(tf.constant, values))]


def openvino(files: Files, threads: int) -> Call:
    """Through its own TensorFlow reader, or failing that through ONNX."""
    try:
        return run_openvino(files.frozen(), files.workload, threads)
    except Exception as error:
        with suppress(Exception):
            return run_openvino(files.onnx(), files.workload, threads)
        raise error


def run_openvino(path: Path, workload: Workload, threads: int) -> Call:
    import openvino

    config = {
        "INFERENCE_NUM_THREADS": threads,
        "NUM_STREAMS": 1,
        "INFERENCE_PRECISION_HINT": "f32",
        "ENABLE_CPU_PINNING": False,
    }
    core = openvino.Core()
    compiled = core.compile_model(core.read_model(path), "CPU", config)
    ports = {name.removesuffix(":0"): port for port in compiled.inputs for name in port.get_names()}
    feeds = {ports[name]: value for name, value in workload.feeds.items()}
    # Its reader orders the outputs of a GraphDef as it finds them, and those of a function by name.
    outputs = [compiled.output(name) for name in workload.outputs] or compiled.outputs
    request = compiled.create_infer_request()

    def call() -> list[np.ndarray]:
        results = request.infer(feeds, share_inputs=True)
        return [results[output] for output in outputs]

    call()
    return call


def onnx_tvm(files: Files, threads: int) -> Call:
    """The detour: tf2onnx, TVM's ONNX importer, and plain `tvm.compile`, whose kernels use one thread."""
    import onnx
    import tvm
    from tvm.relax.frontend.onnx import from_onnx

    model, values = onnx.load(files.onnx()), [*files.workload.feeds.values()]
    shapes = {spec.name: [*value.shape] for spec, value in zip(model.graph.input, values, strict=True)}
    target = {"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu()}
    executable = tvm.compile(from_onnx(model, shapes), tvm.target.Target(target))
    main = tvm.relax.VirtualMachine(executable, tvm.cpu())["main"]

    def call() -> list[np.ndarray]:
        results = main(*map(tvm.runtime.tensor, values))
        return [result.numpy() for result in ([results] if hasattr(results, "numpy") else results)]

    return call


ENGINES: dict[str, Callable[[Files, int], Call]] = {
    "ours": ours,
    "tensorflow": tensorflow,
    "xla": xla,
    "onnxruntime": onnxruntime,
    "openvino": openvino,
    "litert": litert,
    "onnx-tvm": onnx_tvm,
}
DEFAULT_ENGINES = [name for name in ENGINES if name != "onnx-tvm"]
