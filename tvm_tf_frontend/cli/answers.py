"""TensorFlow's answer, and whether agreeing with it would prove anything."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ..errors import RunError
from ..graph.dropout import is_random
from ..graph.ir import Graph
from .made_up import Feeds

if TYPE_CHECKING:
    from ..tf.reference import Runner

EMPTY, ALL_NAN, RANDOM = "empty", "all NaN", "random"
# Seconds, after which no larger inputs are tried.
_PATIENCE = 10
# A label of two classes comes out the same so many times with a chance of 1 in 256.
_REPEATS = 8


@dataclass(frozen=True)
class Answer:
    feeds: Feeds
    outputs: list[np.ndarray]
    # For each output, why it proves nothing, or None.
    vacuities: list[str | None]


def ask(oracle: "Runner", feeds: Feeds, graph: Graph) -> Answer:
    values = list(feeds.values())
    outputs = oracle(values)
    draws = any(map(is_random, graph.nodes.values()))
    repeats = [oracle(values) for _ in range(_REPEATS * draws)]
    return Answer(feeds, outputs, [_vacuity(*versions) for versions in zip(outputs, *repeats, strict=True)])


def first_telling(oracles: Iterable["Runner"], candidates: Iterable[Feeds], graph: Graph) -> Answer:
    """For the first inputs that TensorFlow takes, and that leave no output empty. Or else for the best."""
    answers, errors, deadline = [], [], time.monotonic() + _PATIENCE
    for feeds, oracle in zip(candidates, oracles, strict=False):
        try:
            answers.append(ask(oracle, feeds, graph))
        except RunError as error:
            errors.append(error)
        if (answers and EMPTY not in answers[-1].vacuities) or time.monotonic() > deadline:
            break
    if not answers:
        raise RunError(f"{errors[0]}\nThe inputs were made up. Pass real ones with --data IN.npz.")
    return max(answers, key=lambda answer: answer.vacuities.count(None))


def _vacuity(output: np.ndarray, *repeats: np.ndarray) -> str | None:
    is_inexact = output.dtype.kind not in "biuO"
    if not all(np.array_equal(output, other, equal_nan=is_inexact) for other in repeats):
        return RANDOM
    if not output.size:
        return EMPTY
    return ALL_NAN if is_inexact and np.isnan(output).all() else None
