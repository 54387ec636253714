"""Clocks, gauges of memory and noise, and tables."""

import multiprocessing
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

TURN_SECONDS = 0.15
Key = TypeVar("Key")


@dataclass(frozen=True)
class Settings:
    workloads: Sequence[str]
    engines: Sequence[str]
    threads: Sequence[int]
    rounds: int
    cases: Path | None
    cache: Path
    scratch: Path
    against: str = "HEAD"


def timed(function: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    result = function(*arguments, **options)
    return result, time.perf_counter() - start


def interleaved(calls: Mapping[Key, Callable[[], Any]], rounds: int) -> dict[Key, float]:
    """The median seconds of each call. They take turns, so that a noisy moment is shared by all."""
    samples: dict[Key, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            _wait_until_idle()
            samples[name].append(_turn(call))
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def _turn(call: Callable[[], Any]) -> float:
    """The median call. The first, with cold caches and sleeping workers, counts only when alone."""
    clock, seconds = time.perf_counter, []
    end = clock() + TURN_SECONDS
    while (start := clock()) < end or (len(seconds) == 1 and seconds[0] < 2 * TURN_SECONDS):
        call()
        seconds.append(clock() - start)
    return statistics.median(seconds[1:] or seconds)


def _wait_until_idle() -> None:
    """An engine's workers spin for a while after a call, on the cores that the next engine needs."""
    for _ in range(50):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.001:
            return


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def megabytes(field: str = "VmHWM") -> float:
    """This process's peak resident memory, or with "VmRSS" its present one."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def decibels(results: Iterable[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """The signal-to-noise ratio of the worst output."""
    ratios = []
    for result, truth in zip(results, expected, strict=True):
        if result.shape != truth.shape:
            raise ValueError(f"an output has shape {result.shape}, not {truth.shape}")
        noise = np.linalg.norm(np.subtract(result, truth, dtype=np.float64))
        ratios.append(20 * np.log10(np.linalg.norm(truth) / noise) if noise else np.inf)
    return float(np.min(ratios))


def progress(text: str) -> None:
    print(f"[{time.strftime('%X')}] {text}", file=sys.stderr, flush=True)


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:240]}"


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = [f"| {' | '.join(row)} |" for row in (header, ["---", *["---:"] * (len(header) - 1)], *rows)]
    print(f"\n### {title}\n", *lines, sep="\n", flush=True)
