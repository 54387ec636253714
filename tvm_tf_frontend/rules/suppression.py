"""Non-maximum suppression."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..emit import Builder, Dim, Tensor, dims, exact, kernel, maths, sorting
from ..emit.kernel import Kernel, Local
from .registry import rule

# Inside a kernel: how alike two candidates of a problem are, as `similarity(problem, i, j)`.
Similarity = Callable[[Sequence[Any], Any, Any], Any]
# The score and class of a slot for which a class had no pick. TensorFlow ranks it with the picks, and so
# gives it in place of one whose score is lower.
_UNFILLED = -1


@dataclass(frozen=True)
class Selection:
    """For each problem, the first `counts` of `indices` and `scores` are its picks, and the rest zeros."""

    indices: Tensor
    scores: Tensor
    counts: Tensor


@rule("NonMaxSuppression")
def suppress_v1(b: Builder, boxes: Tensor, scores: Tensor, limit: Tensor, *, iou_threshold: float) -> Tensor:
    return suppress_v2(b, boxes, scores, limit, b.constant(iou_threshold, "float32"))


@rule("NonMaxSuppressionV2")
def suppress_v2(b: Builder, boxes: Tensor, scores: Tensor, limit: Tensor, threshold: Tensor) -> Tensor:
    return suppress_v3(b, boxes, scores, limit, threshold, b.constant(np.finfo("float32").min))


@rule("NonMaxSuppressionV3")
def suppress_v3(
    b: Builder, boxes: Tensor, scores: Tensor, limit: Tensor, threshold: Tensor, floor: Tensor
) -> Tensor:
    return suppress_v4(b, boxes, scores, limit, threshold, floor, pad_to_max_output_size=False)[0]


@rule("NonMaxSuppressionV4")
def suppress_v4(
    b: Builder,
    boxes: Tensor,
    scores: Tensor,
    limit: Tensor,
    threshold: Tensor,
    floor: Tensor,
    *,
    pad_to_max_output_size: bool,
) -> list[Tensor]:
    hard = b.constant(0, scores.dtype)
    indices, _, count = suppress_v5(
        b, boxes, scores, limit, threshold, floor, hard, pad_to_max_output_size=pad_to_max_output_size
    )
    return [indices, count]


@rule("NonMaxSuppressionV5")
def suppress_v5(
    b: Builder,
    boxes: Tensor,
    scores: Tensor,
    limit: Tensor,
    threshold: Tensor,
    floor: Tensor,
    sigma: Tensor,
    *,
    pad_to_max_output_size: bool,
) -> list[Tensor]:
    boxes = b.with_shape(boxes, [None, 4], "boxes must have four columns")
    _require_fraction(b, threshold)
    _require_scalar(b, sigma, lambda value: value >= 0, "soft_nms_sigma must not be negative")

    def similarity(_: Sequence[Any], i: Any, j: Any) -> Any:
        return _intersection_over_union(*([boxes[box, side] for side in range(4)] for box in (i, j)))

    scores = b.with_shape(scores, boxes.shape[:1], "there must be a score for each box")
    return _suppress_one(b, similarity, scores, limit, threshold, floor, sigma, pad_to_max_output_size)


@rule("NonMaxSuppressionWithOverlaps")
def suppress_with_overlaps(
    b: Builder, overlaps: Tensor, scores: Tensor, limit: Tensor, threshold: Tensor, floor: Tensor
) -> Tensor:
    b.require_rank(scores, 1, what="the scores")
    overlaps = b.with_shape(
        overlaps, scores.shape * 2, "overlaps must have a row and a column for each score"
    )
    hard = b.constant(0, "float32")
    return _suppress_one(b, lambda _, i, j: overlaps[i, j], scores, limit, threshold, floor, hard, False)[0]


def _suppress_one(
    b: Builder,
    similarity: Similarity,
    scores: Tensor,
    limit: Tensor,
    threshold: Tensor,
    floor: Tensor,
    sigma: Tensor,
    padded: bool,
) -> list[Tensor]:
    most = b.integer(limit)
    b.require(most >= 0, "max_output_size must not be negative")
    picked = _select(
        b, similarity, scores, most if padded else dims.minimum(most, scores.size), threshold, floor, sigma
    )
    results = [picked.indices, picked.scores]
    if not padded:
        (count,) = b.sizes(b.reshape(picked.counts, [1]))
        results = [b.slice_axis(result, 0, 0, count) for result in results]
    return [*results, b.cast(picked.counts, "int32")]


@rule(
    "CombinedNonMaxSuppression",
    limits="equal scores, whose order TensorFlow leaves open, go by class and box",
)
def combined(
    b: Builder,
    boxes: Tensor,
    scores: Tensor,
    class_limit: Tensor,
    total_limit: Tensor,
    threshold: Tensor,
    floor: Tensor,
    *,
    pad_per_class: bool,
    clip_boxes: bool,
) -> list[Tensor]:
    b.require_rank(scores, 3, what="the scores")
    batch, count, classes = scores.shape
    boxes = b.with_shape(boxes, [batch, count, None, 4], "the boxes must match the scores")
    shared = dims.equal(boxes.shape[2], 1)
    b.require(
        dims.any_of([shared, dims.equal(boxes.shape[2], classes)]),
        "boxes must be for all classes or for each",
    )
    _require_fraction(b, threshold)
    per_class, total = b.integer(class_limit), b.integer(total_limit)
    b.require(dims.all_of([per_class > 0, total > 0]), "the limits on the output's size must be positive")
    total = b.size(dims.minimum(total, per_class * classes) if pad_per_class else total)
    per_class = b.size(dims.minimum(per_class, count))

    def corner(n: Any, label: Any, box: Any, side: Any) -> Any:
        return boxes[n, box, maths.where(shared, 0, label), side]

    def similarity(problem: Sequence[Any], i: Any, j: Any) -> Any:
        n, label = problem
        alike = _intersection_over_union(
            *([corner(n, label, box, side) for side in range(4)] for box in (i, j))
        )
        return maths.where(maths.is_nan(alike), 0, alike)  # which in this op leaves the score alone

    by_class = b.transpose(scores, [0, 2, 1])
    picked = _select(b, similarity, by_class, per_class, threshold, floor, b.constant(0, "float32"))
    order, valid = _best_of_all_classes(b, picked, total)

    with b.kernel("detections", [batch, total]) as k:
        n, rank = k.index
        outputs = [k.output([batch, total, *more], "float32") for more in ([4], [], [])]
        corners, best_scores, labels = outputs
        best_scores[n, rank] = labels[n, rank] = 0
        for side in range(4):
            corners[n, rank, side] = 0
        with kernel.when(rank < valid[n]):
            label, slot = maths.unravel(order[n, rank], [classes, per_class])
            best_scores[n, rank] = labels[n, rank] = _UNFILLED
            with kernel.when(slot < picked.counts[n, label]):
                best_scores[n, rank], labels[n, rank] = picked.scores[n, label, slot], label
                with kernel.loop(4) as side:
                    value = corner(n, label, picked.indices[n, label, slot], side)
                    corners[n, rank, side] = maths.clamp(value, 0, 1) if clip_boxes else value
    return [*(output.tensor for output in outputs), valid]


def _best_of_all_classes(b: Builder, picked: Selection, total: Dim) -> tuple[Tensor, Tensor]:
    """For each image, the flat positions of its best slots, and how many of those to give."""
    batch, classes, slots = picked.scores.shape

    def score(n: Any, flat: Any) -> Any:
        label, slot = maths.unravel(flat, [classes, slots])
        return maths.where(slot < picked.counts[n, label], picked.scores[n, label, slot], _UNFILLED)

    scores = b.compute([batch, classes * slots], "float32", score, name="picked_scores")
    order = sorting.argsort(b, scores, descending=True, count=b.size(dims.minimum(total, classes * slots)))
    return order, b.map(lambda n: maths.minimum(n, total), b.reduce("sum", picked.counts, [1]), dtype="int32")


def _require_fraction(b: Builder, threshold: Tensor) -> None:
    _require_scalar(
        b, threshold, lambda value: (value >= 0) & (value <= 1), "iou_threshold must be in [0, 1]"
    )


def _require_scalar(b: Builder, x: Tensor, holds: Callable[[Any], Any], message: str) -> None:
    if x.constant is not None:
        b.require(bool(holds(x.constant).all()), message)
    else:
        b.require_all(b.map(holds, x, dtype="bool"), message)


def _intersection_over_union(first: Sequence[Any], second: Sequence[Any]) -> Any:
    """Of boxes given by any two opposite corners."""

    def between(low: Any, high: Any) -> tuple[Any, Any]:
        return kernel.kept(low), kernel.kept(high)

    def extents(box: Sequence[Any]) -> list[tuple[Any, Any]]:
        return [between(exact.lesser(box[k], box[k + 2]), exact.greater(box[k], box[k + 2])) for k in (0, 1)]

    def area(sides: Sequence[tuple[Any, Any]]) -> Any:
        return kernel.kept(exact.product(*(exact.greater(high - low, 0) for low, high in sides)))

    p, q = extents(first), extents(second)
    common = area(
        [between(exact.greater(u[0], v[0]), exact.lesser(u[1], v[1])) for u, v in zip(p, q, strict=True)]
    )
    p_area, q_area = area(p), area(q)
    return kernel.kept(maths.where((p_area <= 0) | (q_area <= 0), 0, common / (p_area + q_area - common)))


def _select(
    b: Builder,
    similarity: Similarity,
    scores: Tensor,
    limit: Dim,
    threshold: Tensor,
    floor: Tensor,
    sigma: Tensor,
) -> Selection:
    """Solve one problem for each position of the leading axes of `scores`.

    The best candidate is weighed against the picks that it has not yet met. If that leaves its score
    as it was, it is picked; if it lowers it, it queues again; and it goes once it is suppressed.
    """
    *problems, count = scores.shape
    dtype = scores.dtype
    threshold, floor, sigma = (
        b.cast(b.with_shape(x, [], "expected a scalar"), dtype) for x in (threshold, floor, sigma)
    )
    always_hard = sigma.constant is not None and sigma.constant == 0
    with b.kernel("non_max_suppression", problems) as k:
        at = k.index
        picks, picked_scores = k.output([*problems, limit], "int32"), k.output([*problems, limit], dtype)
        counts, met = k.output(problems, "int64"), k.output(scores.shape, "int64")
        queue, taken = _Queue(k, count, dtype), Local(0)
        with kernel.loop(limit) as slot:
            picks[(*at, slot)] = picked_scores[(*at, slot)] = 0
        with kernel.loop(count) as i, kernel.when(scores[(*at, i)] > floor[()]):
            met[(*at, i)] = 0
            queue.append(i, scores[(*at, i)])
        queue.arrange()
        soft = maths.scalar(False) if always_hard else sigma[()] > 0
        with kernel.repeat_while(lambda: (taken.value < limit) & (queue.length.value > 0)):
            best, before = queue.entry(0)
            score, alive, rival, last_met = Local(before), Local(1), Local(taken.value), met[(*at, best)]
            with kernel.repeat_while(lambda: (alive.value > 0) & (rival.value > last_met)):
                rival.value -= 1
                alike = maths.round_to(similarity(at, best, picks[(*at, rival.value)].astype("int64")), dtype)
                if not always_hard:
                    decay = maths.round_to(maths.exp(-0.5 / sigma[()] * alike * alike), dtype)
                    score.value = maths.round_to(score.value * maths.where(soft, decay, 1), dtype)
                # In TensorFlow a similarity that is NaN, as of boxes that overflowed, zeroes the score,
                # and one of -inf makes it NaN.
                score.value = maths.where(maths.is_nan(alike), score.value * 0, score.value)
                score.value = maths.where(alike == -np.inf, np.nan, score.value)
                alive.value = (soft | ~(alike > threshold[()])) & (score.value > floor[()])
            met[(*at, best)] = taken.value
            unchanged = score.value == before
            with kernel.when((alive.value > 0) & unchanged):
                picks[(*at, taken.value)], picked_scores[(*at, taken.value)] = best, before
                taken.value += 1
            queue.revise_first(score.value, stays=(alive.value > 0) & ~unchanged)
        counts[at] = taken.value
    return Selection(picks.tensor, picked_scores.tensor, counts.tensor)


class _Queue:
    """Inside a kernel: a binary heap of (index, score), highest score and then lowest index first."""

    def __init__(self, k: Kernel, capacity: Dim, dtype: str) -> None:
        self._at = k.index
        self._indices, self._scores = (k.output([*k.domain, capacity], each) for each in ("int64", dtype))
        self.length = Local(0)

    def entry(self, place: Any) -> tuple[Any, Any]:
        return self._indices[(*self._at, place)], self._scores[(*self._at, place)]

    def append(self, index: Any, score: Any) -> None:
        """Out of order, until `arrange`."""
        self._set(self.length.value, (index, score))
        self.length.value += 1

    def arrange(self) -> None:
        parents = self.length.value // 2
        with kernel.loop(parents) as i:
            self._sink(parents - 1 - i)

    def revise_first(self, score: Any, *, stays: Any) -> None:
        with kernel.when(stays):
            self._scores[(*self._at, 0)] = score
        with kernel.otherwise():
            self.length.value -= 1
            self._set(0, self.entry(self.length.value))
        self._sink(0)

    def _set(self, place: Any, entry: tuple[Any, Any]) -> None:
        self._indices[(*self._at, place)], self._scores[(*self._at, place)] = entry

    def _sink(self, start: Any) -> None:
        def precedes(p: tuple[Any, Any], q: tuple[Any, Any]) -> Any:
            return (p[1] > q[1]) | ((p[1] == q[1]) & (p[0] < q[0]))

        place, length = Local(start, "int64"), self.length.value
        with kernel.repeat_while(lambda: 2 * place.value + 1 < length):
            here = place.value
            left, right = 2 * here + 1, maths.minimum(2 * here + 2, length - 1)
            child = kernel.kept(maths.where(precedes(self.entry(right), self.entry(left)), right, left))
            upper, lower = self.entry(here), self.entry(child)
            place.value = length
            with kernel.when(precedes(lower, upper)):
                self._set(child, upper)
                self._set(here, lower)
                place.value = child
