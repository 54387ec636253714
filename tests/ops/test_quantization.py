import numpy as np
import pytest

from .harness import floats, raw, seed, table

seed(__name__)

# Many of these lie half way between two levels.
X = np.concatenate([np.arange(-96, 96, dtype="float32") / 32, floats(48, low=-4, high=4)]).reshape(20, 4, 3)
RANGE = {"min": np.float32(-1.3), "max": np.float32(2.1)}
RANGES = {"min": np.float32([-1, 0, 0.5]), "max": np.float32([0.875, 0, 2])}


def round_trip(version, low=-2.0, high=1.75, x=X, **options):
    ends = {"input_min": np.asarray(low, x.dtype), "input_max": np.asarray(high, x.dtype)}
    return raw(f"QuantizeAndDequantize{version}", input=x, **ends, **options)


CASES = [
    raw("FakeQuantWithMinMaxArgs", inputs=X, min=-1.0, max=1.0, num_bits=4),
    raw("FakeQuantWithMinMaxVars", inputs=X, **RANGE),
    round_trip("V2", num_bits=4, range_given=True),
]

SWEEP = [
    raw("FakeQuantWithMinMaxArgs", inputs=X),
    raw("FakeQuantWithMinMaxArgs", inputs=X, min=-3.0, max=-0.5, num_bits=5, narrow_range=True),
    raw("FakeQuantWithMinMaxVarsPerChannel", inputs=X, **RANGES, num_bits=4),
    raw("FakeQuantWithMinMaxVarsPerChannel", inputs=floats(2, 4), **RANGES, raises=True),
    raw("FakeQuantWithMinMaxArgsGradient", gradients=floats(*X.shape), inputs=X, min=-1.0, max=2.0),
    raw("FakeQuantWithMinMaxVarsGradient", gradients=floats(*X.shape), inputs=X, **RANGE),
    raw("FakeQuantWithMinMaxVarsPerChannelGradient", gradients=floats(*X.shape), inputs=X, **RANGES),
    round_trip("V2"),
    round_trip("V2", num_bits=4, range_given=True, round_mode="HALF_UP"),
    round_trip("V2", x=np.zeros(3, "float32"), label="zeros"),
    round_trip("V2", 1, 0, range_given=True, raises=True),
    round_trip("V3", num_bits=np.int32(5), signed_input=False),
    round_trip("V3", [0] * 4, [0] * 4, num_bits=np.int32(3), range_given=False, axis=1),
    round_trip("V3", RANGES["min"], RANGES["max"], num_bits=8, narrow_range=True, axis=2),
    round_trip("V4", x=floats(9, dtype="float64")),
    raw("FakeQuantWithMinMaxVars", inputs=X, min=np.float32(1), max=np.float32(0.5), label="crossed"),
    round_trip("V3", -2, -1, num_bits=np.int32(5), signed_input=False, label="crossed"),
]

test_op = table(CASES)
test_sweep = pytest.mark.slow(table(SWEEP))
