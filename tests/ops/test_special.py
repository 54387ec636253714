import numpy as np
import pytest
import tensorflow as tf

from .harness import TOLERANCE, case, floats, raw, seed, table
from .numeric import EXTREMES

seed(__name__)

BESSEL = [f"Bessel{name}" for name in ("I0", "I1", "I0e", "I1e", "J0", "J1", "Y0", "Y1")]
BESSEL_K = ["BesselK0", "BesselK0e", "BesselK1", "BesselK1e"]
INTEGRALS = ["Dawsn", "Expint", "FresnelCos", "FresnelSin", "Spence"]
# Both sides of each change of method, and far out.
ARGUMENTS = np.concatenate(
    [np.geomspace(1e-30, 1e30, 241), np.arange(0.03125, 95, 0.0625), [2, 2.5, 40, 36975]]
)
PROBABILITIES = np.array([0, 1, 0.5, 1e-300, 1e-20, 1e-3, 0.2, 0.26, 0.9, 0.9999, -0.3, -1, 1.5, np.nan])
PARAMETERS = np.array([-1, 0, 0.01, 0.5, 1, 2, 7.5, 150, np.nan])

# From the middle to both ends of float32's range.
TAILS = np.float32([*np.geomspace(1e-37, 0.5, 500), *(1 - np.geomspace(6e-8, 0.5, 500)), 0, 1, 1.5, np.nan])


def beside_float64(op, x):
    """A tighter bound than a comparison with TensorFlow's float32 kernel would allow."""
    function = getattr(tf.raw_ops, op)
    return case(
        op,
        lambda x: function(x=x),
        x,
        label="float32",
        reference=lambda x: tf.cast(function(x=tf.cast(x, tf.float64)), tf.float32),
        tolerance=6e-7,
    )


def relatively_same(ours, theirs):
    """Also where a function decays. Only values near underflow are exempt."""
    ((got,), (want,)) = ours, theirs
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    np.testing.assert_allclose(got, want, rtol=TOLERANCE[want.dtype.name], atol=np.finfo(want.dtype).tiny)


CASES = [
    *(raw(op, x=EXTREMES) for op in ("BesselK0", "BesselK1e", *INTEGRALS)),
    beside_float64("Erfinv", np.concatenate([TAILS, -TAILS])),
    beside_float64("Ndtri", TAILS),
    raw("Digamma", x=EXTREMES),
    raw("Digamma", x=floats(30, low=-20, high=20, dtype="float64")),
    *(raw(op, x=PROBABILITIES) for op in ("Erfinv", "Ndtri")),
    *(raw(op, a=PARAMETERS[:, None], x=np.append(PARAMETERS, np.inf)) for op in ("Igamma", "Igammac")),
    raw(
        "Zeta",
        x=np.array([[0.5], [1], [1.1], [2], [3], [30], [400]]),
        q=np.array([-2, -1.5, 0, 0.3, 1, 50, 1e5]),
    ),
    raw(
        "Betainc",
        **dict(zip("abx", np.meshgrid(PARAMETERS, PARAMETERS, [-1, 0, 0.1, 0.5, 0.99, 1]), strict=True)),
    ),
    raw("Betainc", a=floats(1, low=1), b=floats(3, low=1), x=floats(3, low=0, high=1), raises=True),
    *(raw(f"Bessel{name}", x=np.array([np.inf, -np.inf, 1])) for name in ("J0", "Y1")),
    *(raw(op, a=np.array([[np.inf]]), x=np.append(PARAMETERS, np.inf)) for op in ("Igamma", "Igammac")),
    raw("Polygamma", a=np.array([[0.0], [1]]), x=np.array([0, -0.0, 1]), label="zero"),
]

SWEEP = [
    *(
        raw(
            op,
            x=np.concatenate([ARGUMENTS, -ARGUMENTS, EXTREMES]).astype(dtype),
            label=dtype,
            check=relatively_same,
        )
        for op in BESSEL_K + INTEGRALS
        for dtype in ("float32", "float64")
    ),
    *(raw(op, x=np.float16([0, -1, 1e-3, 0.5, 2, 7, np.inf, np.nan]), label="float16") for op in BESSEL_K),
    *(raw(op, x=floats(20, low=0, high=1)) for op in ("Erfinv", "Ndtri")),
    raw("Polygamma", a=np.array([[0], [1], [2], [5], [1.5], [-1]]), x=np.array([-2.5, 0.1, 1, 30])),
    raw("Betainc", a=np.float32(2), b=floats(3, low=1), x=floats(3, low=0, high=1), label="scalar"),
    *(raw(op, x=np.array([0, 1e-5, 0.5, -3, 8, 19.9, 20, -35, 300, np.nan])) for op in BESSEL),
]

test_op = table(CASES)
test_sweep = pytest.mark.slow(table(SWEEP))
