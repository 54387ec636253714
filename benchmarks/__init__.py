"""tvm_tf_frontend beside its peers. Run `python -m benchmarks --help`."""

import os
import sys

os.environ.update(
    TF_CPP_MIN_LOG_LEVEL="3",
    KERAS_BACKEND="tensorflow",
    CUDA_VISIBLE_DEVICES="",
    OPENBLAS_NUM_THREADS="1",
    ORT_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    NNCF_CI="1",  # NNCF reports no usage when this is set
)
# A bare `import openvino` imports its converter, which reports usage as it is imported.
sys.modules["openvino.tools.ovc"] = None
