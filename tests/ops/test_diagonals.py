import numpy as np
import pytest

from .harness import bools, fixed, floats, ints, raw, seed, table

seed(__name__)
f32, i32, i64 = np.float32, np.int32, np.int64
FREE = {"num_rows": -1, "num_cols": -1}

CASES = [
    raw("Diag", diagonal=floats(2, 3, dtype="complex64")),
    raw("DiagPart", input=ints(2, 3, 2, 3)),
    raw("MatrixDiag", diagonal=bools(2, 3)),
    raw("MatrixDiagV2", diagonal=fixed(floats(2, 3, 4)), k=[-1, 1], **FREE, padding_value=f32(9)),
    raw("MatrixDiagV3", diagonal=floats(3), k=i32(-2), num_rows=i32(-1), num_cols=i32(6), padding_value=7.0),
    raw("MatrixDiagPart", input=floats(2, 3, 4)),
    raw("MatrixDiagPartV2", input=floats(3, 4), k=i32(-1), padding_value=0.0),
    *(
        raw(
            "MatrixDiagPartV3",
            input=ints(2, 3, 4),
            k=[-2, 3],
            padding_value=i32(99),
            align=align,
            label=align,
        )
        for align in ("LEFT_RIGHT", "RIGHT_LEFT", "RIGHT_RIGHT")
    ),
    raw("MatrixDiagPartV3", input=ints(3, 4), k=i32(4), padding_value=0, raises=True),
    raw("MatrixSetDiag", input=floats(2, 3, 4), diagonal=floats(2, 3)),
    raw("MatrixSetDiagV2", input=floats(4, 3), diagonal=floats(2), k=i32([-2])),
    raw("MatrixSetDiagV3", input=fixed(ints(2, 4, 3)), diagonal=fixed(ints(2, 4, 3)), k=[-2, 1]),
    raw("MatrixBandPart", input=f32([[1, np.nan], [3, 4]]), num_lower=-1, num_upper=0),
]

MORE = [
    raw("DiagPart", input=ints(2, 3), raises=True),
    raw("MatrixDiagV3", diagonal=ints(4, 3), k=fixed([-1, 2]), num_rows=3, num_cols=4, padding_value=9),
    raw("MatrixDiagV3", diagonal=fixed(ints(2, 3)), k=[1, 2], **FREE, padding_value=9, align="LEFT_RIGHT"),
    raw("MatrixDiagV3", diagonal=ints(3), k=0, num_rows=i32(4), num_cols=4, padding_value=0, raises=True),
    raw("MatrixDiagPart", input=floats(0, 4), label="empty"),
    raw("MatrixSetDiag", input=floats(3, 4), diagonal=floats(4), raises=True),
    raw("MatrixBandPart", input=ints(2, 4, 5), num_lower=i64(1), num_upper=i64(2)),
    raw("MatrixBandPart", input=ints(2, 2), num_lower=i32(3), num_upper=0, raises=True),
]

test_op = table(CASES)
test_more = pytest.mark.slow(table(MORE))
