import numpy as np
import pytest

from .harness import floats, ints, raw, seed, table
from .numeric import EXTREMES, kernel_dtypes, values

seed(__name__)

TRANSCENDENTAL = (
    *(
        "Sqrt",
        "Rsqrt",
        "Exp",
        "Expm1",
        "Log",
        "Log1p",
        "Sigmoid",
        "Sin",
        "Cos",
        "Tan",
        "Asin",
        "Acos",
        "Atan",
    ),
    *("Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
)
FUNCTIONS = (
    *("Abs", "Neg", "Sign", "Floor", "Ceil", "Round", "Rint", "Reciprocal", "Inv", "Square", "Erf", "Erfc"),
    *("Lgamma", "IsNan", "IsInf", "IsFinite", *TRANSCENDENTAL),
)
GRADIENTS = ("TanhGrad", "SigmoidGrad", "SqrtGrad", "RsqrtGrad", "ReciprocalGrad", "InvGrad")
WIDE_RANGE = np.concatenate([EXTREMES, np.float32([1.5, 2.5, -0.5, 80, -80]), floats(16)])
TINY = np.float32([1e-4, -1e-6, 1e-12, 1e-30])
# On the branch cuts, the sign of a zero picks the side.
ON_AXES = np.complex64(
    [complex(*z) for x in (-2, -0.5, 0.5, 2) for o in (0.0, -0.0) for z in ((x, o), (o, x))]
)


def relatively_close(ours, theirs):
    np.testing.assert_allclose(ours[0], theirs[0], rtol=1e-5)


CASES = [
    *(raw(op, x=WIDE_RANGE) for op in FUNCTIONS),
    *(
        raw(op, x=TINY, label="tiny", check=relatively_close)
        for op in ("Tanh", "Expm1", "Log1p", "Erf", "Asinh")
    ),
    *(
        raw(op, x=floats(8, dtype="complex64"), label="complex")
        for op in ("Exp", "Sqrt", "Tanh", "Acos", "Sign")
    ),
    *(
        raw(op, x=np.int32([-(2**31), -3, 0, 7]), label="int32")
        for op in ("Abs", "Neg", "Sign", "Square", "Round")
    ),
    *(
        raw(op, x=floats(100) * np.float32(10) ** ints(100, low=0, high=38).astype("float32"), label="vast")
        for op in ("Sin", "Cos")
    ),
    raw("Exp", x=floats(2, 3, dtype="float16"), label="float16"),
    raw("Log", x=floats(0, 3), label="empty"),
    raw("Tanh", x=floats(dtype="float64"), label="scalar"),
    raw("Abs", x=ints(5, dtype="int8"), label="int8"),
    *(raw(op, input=floats(2, 3, dtype="complex64")) for op in ("Real", "Imag", "Angle", "Conj")),
    raw(
        "ComplexAbs",
        x=np.complex64([3 + 4j, 1e30 + 1e30j, 0, 1e-30j, complex(np.nan, -np.inf), complex(1, np.nan)]),
    ),
    *(raw(op, y=np.float32([0, 0, np.inf, 0.3, -2]), dy=np.float32([0, 1, 0, 2, 3])) for op in GRADIENTS),
    raw("RsqrtGrad", y=floats(4, dtype="complex64"), dy=floats(4, dtype="complex64"), label="complex"),
    raw("TanhGrad", y=floats(3), dy=floats(1), raises=True),
]

SWEEP = [
    *(raw(op, x=values(dtype, 3, 5), label=dtype) for op in FUNCTIONS for dtype in kernel_dtypes(op)),
    *(
        raw(op, y=values(dtype, 5), dy=values(dtype, 5), label=dtype)
        for op in GRADIENTS
        for dtype in kernel_dtypes(op)
    ),
    *(raw(op, x=ON_AXES, label="cuts") for op in TRANSCENDENTAL),
]

test_op = table(CASES)
test_sweep = pytest.mark.slow(table(SWEEP))
