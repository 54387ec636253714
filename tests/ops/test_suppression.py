import numpy as np
import pytest

from .harness import fixed, floats, ints, raw, seed, table

seed(__name__)


def boxes(*shape):
    """With their corners in any order, and many overlaps."""
    return floats(*shape, 4, low=-0.1, high=1.1)


def overflowed(*shape):
    corners = boxes(*shape)
    corners.flat[::7], corners.flat[3::11], corners.flat[5::13] = np.inf, -np.inf, np.nan
    return corners


def suppress(version, count=40, limit=10, scores=None, **options):
    thresholds = {"iou_threshold": np.float32(0.3), "score_threshold": np.float32(-0.5)}
    if version in ("", "V2"):
        thresholds = {"iou_threshold": np.float32(0.3) if version else 0.3}
    operands = {"boxes": boxes(count), "scores": floats(count) if scores is None else scores}
    return raw(
        f"NonMaxSuppression{version}", max_output_size=np.int32(limit), **operands | thresholds | options
    )


def combined(classes_with_boxes, per_class, total, count=12, **options):
    operands = {"boxes": boxes(2, count, classes_with_boxes), "scores": floats(2, count, 3, low=0, high=1)}
    limits = {"max_output_size_per_class": per_class, "max_total_size": total}
    thresholds = {"iou_threshold": 0.2, "score_threshold": np.float32(0.4)}
    return raw("CombinedNonMaxSuppression", **operands | limits | thresholds | options)


CASES = [
    suppress("V2", limit=100, scores=ints(40, low=0, high=3, dtype="float32"), label="ties"),
    suppress("V3", iou_threshold=np.float32(1.5), raises=True),
    suppress("V5", limit=30, soft_nms_sigma=np.float32(0.5)),
    combined(1, 3, 7),
    suppress("V3", boxes=overflowed(40), limit=40, label="overflowed"),
    combined(1, 12, 30, scores=floats(2, 12, 3, low=-3), score_threshold=-np.inf, label="logits"),
]

SWEEP = [
    suppress(""),
    suppress("V3", count=300, limit=300),
    suppress("V3", count=0),
    suppress("V3", count=3, scores=np.float32([np.nan, 1, -np.inf]), label="nan"),
    suppress("V3", boxes=boxes(40).astype("float16"), scores=floats(40, dtype="float16"), label="half"),
    suppress("V3", scores=floats(39), raises=True),
    suppress("V4", limit=50, pad_to_max_output_size=True),
    suppress("V4", limit=0),
    suppress("V5", limit=30, soft_nms_sigma=np.float32(0), pad_to_max_output_size=True),
    raw(
        "NonMaxSuppressionWithOverlaps",
        overlaps=floats(9, 9, low=0, high=1),
        scores=floats(9),
        max_output_size=5,
        overlap_threshold=0.7,
        score_threshold=-1.0,
    ),
    combined(3, fixed(20), fixed(40), clip_boxes=False),
    suppress("V5", boxes=overflowed(40), limit=40, soft_nms_sigma=np.float32(0.5), label="overflowed"),
    combined(1, 9, 20, boxes=overflowed(2, 12, 1), label="overflowed"),
    combined(1, 2, 9, pad_per_class=True),
    combined(1, 2, 4, count=0, label="no-boxes"),
    combined(2, 2, 4, raises=True),
    raw(
        "NonMaxSuppressionWithOverlaps",
        overlaps=np.float32([[1, 0, 0, 0], [-np.inf, 1, 0, 0], [np.nan, 0, 1, 0], [0, 0, 0, 1]]),
        scores=np.float32([4, 3, 2, 1]),
        max_output_size=4,
        overlap_threshold=0.7,
        score_threshold=-1.0,
        label="not-finite",
    ),
]

test_op = table(CASES)
test_sweep = pytest.mark.slow(table(SWEEP))
