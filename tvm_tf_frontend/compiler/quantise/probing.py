"""Running a model that reports its tensors: to calibrate it, or to see what each narrow layer costs."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ...errors import RunError, UsageError
from ...runtime import threads
from ...runtime.library import Library
from ...runtime.model import Function
from ...runtime.native.engine import NativeEngine
from .ranges import Range

Samples = Iterable[Mapping[str, Any]]
_EXAMPLE = "an iterable of inputs by name, as in [{'x': first}, {'x': second}]"


class _Listener:
    """Stands in for a model's clusters. Those with negative numbers are reports."""

    def __init__(self, clusters: Any, listen: Callable[..., None]) -> None:
        self._clusters, self._listen = clusters, listen

    def input_dtypes(self, number: int) -> Iterable[str]:
        return itertools.repeat("float32") if number < 0 else self._clusters.input_dtypes(number)

    def run(self, number: int, values: Sequence[Any]) -> list[Any]:
        if number >= 0:
            return self._clusters.run(number, values)
        if values[0].size:
            with np.errstate(all="ignore"):
                self._listen(~number, *values)
        return []


def _runner(library: Library, listen: Callable[..., None]) -> Callable[[Mapping[str, Any]], None]:
    """A sample goes to each signature that has all its inputs, or else to the first, to be refused."""
    engine = NativeEngine(library, threads.resolve(None), None)
    engine.clusters = _Listener(engine.clusters, listen)
    functions = [
        Function(signature, library, engine) for signature in library.manifest.interface.all_signatures()
    ]

    def run(feeds: Mapping[str, Any]) -> None:
        for function in [f for f in functions if _takes(f, set(feeds))] or functions[:1]:
            function.run(feeds)

    return run


def _takes(function: Function, names: set[str]) -> bool:
    given = [bool(names & {spec.name, *spec.aliases}) for spec in function.inputs]
    is_complete = all(is_given or spec.default for is_given, spec in zip(given, function.inputs, strict=True))
    return is_complete and sum(given) == len(names)


def checked(samples: Any) -> Iterator[Mapping[str, Any]]:
    """Reads the first sample at once, so that a plain mistake does not wait for a compilation."""
    if isinstance(samples, Mapping | str | bytes | np.ndarray) or not isinstance(samples, Iterable):
        raise UsageError(f"calibration must be {_EXAMPLE}, not a {type(samples).__name__}.")
    each = itertools.starmap(_checked_sample, enumerate(samples))
    if (first := next(each, None)) is None:
        raise UsageError(f"calibration is empty. It must be {_EXAMPLE}.")
    return itertools.chain([first], each)


def _checked_sample(number: int, sample: Any) -> Mapping[str, Any]:
    if not isinstance(sample, Mapping):
        raise UsageError(f"calibration must be {_EXAMPLE}, but sample {number} is a {type(sample).__name__}.")
    for name, value in sample.items():
        array = np.asarray(value) if hasattr(value, "__array__") else np.array(value, object)
        if np.any(array != array):
            raise UsageError(f"Calibration sample {number} has NaN in {name!r}.")
    return sample


def calibrate(library: Library, tensors: Sequence[Sequence[str]], samples: Samples) -> dict[int, Range]:
    """The range of each of a `RangeProbe`'s tensors that the samples reach. One sample is held at a time."""
    ranges: dict[int, Range] = {}

    def listen(number: int, values: np.ndarray) -> None:
        if number not in ranges:
            ranges[number] = Range(values)
        ranges[number].add(values)
        if not ranges[number].is_finite:
            where = repr(tensors[number][-1]) if tensors[number] else "an input"
            raise UsageError(f"It gives NaN or infinity at {where}, which no range can hold.")

    run = _runner(library, listen)
    for number, sample in enumerate(samples):
        try:
            run(sample)
        except (UsageError, RunError) as error:
            raise UsageError(f"Calibration sample {number} cannot be used. {error}") from error
    if tensors and not ranges:
        raise UsageError("The calibration samples reach no layer: they are empty, or take other branches.")
    return ranges


def layer_errors(library: Library, samples: Samples) -> dict[int, float]:
    """The signal-to-noise ratio in decibels of each of an `ErrorProbe`'s layers that the samples reach."""
    powers: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(2))

    def listen(number: int, exact: np.ndarray, narrow: np.ndarray) -> None:
        powers[number] += [np.square(x, dtype="float64").sum() for x in (exact, narrow - exact)]

    run = _runner(library, listen)
    for sample in samples:
        run(sample)
    return {number: decibels(*pair) for number, pair in powers.items()}


def decibels(signal: float, noise: float) -> float:
    return math.inf if noise == 0 else -math.inf if signal == 0 else 10 * math.log10(signal / noise)
