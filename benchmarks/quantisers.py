"""The peers' post-training quantisation. Each function writes a workload's int8 model to `path`."""

import logging
from pathlib import Path

import numpy as np

from .engines import Files, tflite_converter
from .workloads import Feeds


def openvino(
    files: Files,
    path: Path,
    samples: list[Feeds] | None,
    through_onnx: bool = False,
    is_transformer: bool = False,
    seven_bits: bool = False,
) -> None:
    """Without samples only the weights are compressed. Where the CPU can, OpenVINO quantises as it runs."""
    import nncf
    import openvino

    nncf.set_log_level(logging.ERROR)
    model = openvino.Core().read_model(files.onnx() if through_onnx else files.frozen())
    if samples is None:
        model = nncf.compress_weights(model, mode=nncf.CompressWeightsMode.INT8_ASYM)
    else:
        overflow_fix = nncf.OverflowFix.ENABLE if seven_bits else None
        model = nncf.quantize(
            model,
            nncf.Dataset([_by_tensor(sample) for sample in samples]),
            subset_size=len(samples),
            model_type=nncf.ModelType.TRANSFORMER if is_transformer else None,
            advanced_parameters=nncf.AdvancedQuantizationParameters(overflow_fix=overflow_fix),
        )
    openvino.save_model(model, path, compress_to_fp16=False)


def onnxruntime(
    files: Files,
    path: Path,
    samples: list[Feeds] | None,
    is_transformer: bool = False,
    seven_bits: bool = False,
) -> None:
    from onnxruntime import disable_telemetry_events, quantization

    class Reader(quantization.CalibrationDataReader):
        remaining = map(_by_tensor, samples or ())

        def get_next(self) -> Feeds | None:
            return next(self.remaining, None)

    disable_telemetry_events()
    prepared = path.with_name("prepared.onnx")
    # Its symbolic shape inference is for transformers, and gives up on some of them.
    try:
        quantization.quant_pre_process(files.onnx(), prepared, auto_merge=True)
    except Exception:
        quantization.quant_pre_process(files.onnx(), prepared, skip_symbolic_shape=True)
    options = {"per_channel": True, "reduce_range": seven_bits, "weight_type": quantization.QuantType.QInt8}
    if samples is None:
        quantization.quantize_dynamic(prepared, path, **options)
    else:
        # Eight bits cannot hold both a transformer's mask and its scores.
        ops = ["MatMul", "Gemm"] if is_transformer else None
        unsigned = quantization.QuantType.QUInt8  # what its x86 kernels take
        quantization.quantize_static(
            prepared, path, Reader(), op_types_to_quantize=ops, activation_type=unsigned, **options
        )
    prepared.unlink()


def litert(files: Files, path: Path, samples: list[Feeds] | None) -> None:
    """Weights are per channel by default. Inputs, outputs and ops with no int8 kernel stay float32."""
    import tensorflow as tf

    converter = tflite_converter(files.workload)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if samples is not None:
        converter.representative_dataset = lambda: ([*sample.values()] for sample in samples)
    path.write_bytes(converter.convert())


def _by_tensor(sample: Feeds) -> dict[str, np.ndarray]:
    return {f"{name}:0": value for name, value in sample.items()}
