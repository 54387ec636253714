"""Time by kernel."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .engine import KernelRun
from .text import printable


@dataclass(frozen=True)
class KernelTime:
    name: str
    nodes: tuple[str, ...]  # the TensorFlow nodes that it computes
    calls: int  # in one run of the model
    seconds: float  # of all those calls
    gflops: float | None  # GFLOP/s, where the work does not depend on unknown dims


class Profile(tuple[KernelTime, ...]):
    """The kernels of one run, the costliest first. It prints as a table."""

    def __str__(self) -> str:
        total = sum(kernel.seconds for kernel in self) or 1.0
        lines = [f"{'ms':>9} {'share':>6} {'calls':>6} {'GFLOP/s':>8}  kernel: nodes"]
        for kernel in self:
            rate = f"{kernel.gflops:.1f}" if kernel.gflops else ""
            lines.append(
                f"{kernel.seconds * 1e3:9.3f} {kernel.seconds / total:6.1%} {kernel.calls:6} {rate:>8}  "
                f"{kernel.name}: {brief(kernel.nodes)}"
            )
        return "\n".join(map(printable, lines))


def brief(nodes: Sequence[str]) -> str:
    """The first few, without the scopes that TensorFlow's calls add."""
    names = (re.sub(r"(?<![^/])(Stateful)?PartitionedCall(_\d+)*/", "", name) for name in nodes[:3])
    return ", ".join(names) + (", ..." if len(nodes) > 3 else "")


def summarise(runs: Sequence[KernelRun], kernels: Mapping[str, Mapping[str, Any]]) -> Profile:
    times = []
    for name, (calls, _) in runs[0].items():
        seconds = float(np.median([run.get(name, (0, 0.0))[1] for run in runs]))
        known = kernels.get(name, {})
        gflops = known["flops"] * calls / seconds / 1e9 if known.get("flops") and seconds else None
        times.append(KernelTime(name, tuple(known.get("nodes", ())), calls, seconds, gflops))
    return Profile(sorted(times, key=lambda kernel: -kernel.seconds))
