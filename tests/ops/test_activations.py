import numpy as np
import pytest

from .harness import floats, ints, raw, seed, table

seed(__name__)

ACTIVATIONS = ("Relu", "Relu6", "LeakyRelu", "Elu", "Selu", "Softplus", "Softsign")
WIDE = np.float32([np.nan, np.inf, -np.inf, 0, 6, 1e-20, -1e-20, 100, -100, *np.linspace(-8, 8, 23)])
MASKED = np.float32([[0, -np.inf, 1], [-np.inf] * 3, [np.nan, 0, 1], [1e4, -1e4, 1e4]])


def gradient(op, gradients, x, **options):
    operand = {"outputs" if op in ("EluGrad", "SeluGrad") else "features": x}
    return raw(op, gradients=gradients, **operand, **options)


CASES = [
    *(raw(op, features=WIDE) for op in ACTIVATIONS),
    raw("Relu", features=ints(2, 3, dtype="int8")),
    *(gradient(f"{op}Grad", floats(32), WIDE) for op in ACTIVATIONS),
    gradient("ReluGrad", floats(3), floats(1), raises=True),
    *(
        raw(op, logits=x)
        for op in ("Softmax", "LogSoftmax")
        for x in (floats(5), floats(2, 3, 4), MASKED, floats(2, 0), floats(2, 3, dtype="float16"))
    ),
    raw("SoftmaxCrossEntropyWithLogits", features=floats(3, 4), labels=floats(3, 4, low=0)),
    raw("SparseSoftmaxCrossEntropyWithLogits", features=floats(3, 4), labels=np.int64([3, 0, 1])),
    raw("SparseSoftmaxCrossEntropyWithLogits", features=floats(2, 4), labels=np.int32([4, 0]), raises=True),
]

SWEEP = [
    *(raw(op, features=floats(2, 3, dtype="float64"), label="float64") for op in ACTIVATIONS),
    *(raw(op, features=floats(5, dtype="float16"), label="half") for op in ("Relu", "Selu", "Softplus")),
    raw("Relu6", features=ints(7, dtype="int64")),
    raw("LeakyRelu", features=floats(), alpha=1.5),
    gradient("ReluGrad", WIDE, floats(32)),
    raw("SoftmaxCrossEntropyWithLogits", features=floats(3, 1), labels=floats(1, 4, low=0)),
    raw("SparseSoftmaxCrossEntropyWithLogits", features=floats(0, 4), labels=ints(0)),
]

test_op = table(CASES)
test_sweep = pytest.mark.slow(table(SWEEP))
