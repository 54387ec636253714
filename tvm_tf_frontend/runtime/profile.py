"""Time by kernel."""

import weakref
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from time import perf_counter
from typing import Any

import tvm_ffi

from .text import printable
from .vm import libraries
from .vm.session import Executable, Session

_BOOKKEEPING = ("vm.builtin.", "ffi.", "get_params", "shape_func")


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
            nodes = ", ".join(kernel.nodes[:3]) + (", ..." if len(kernel.nodes) > 3 else "")
            lines.append(
                f"{kernel.seconds * 1e3:9.3f} {kernel.seconds / total:6.1%} {kernel.calls:6} {rate:>8}  "
                f"{kernel.name}: {nodes}"
            )
        return "\n".join(map(printable, lines))


class _Stopwatch:
    """The VM's instrument: it is called before and after each instruction."""

    def __init__(self, program: Executable) -> None:
        self._program = program
        self._start = 0.0
        self.seconds: dict[str, float] = defaultdict(float)
        self.calls: Counter[str] = Counter()

    def __call__(self, callee: Any, name: str, before: bool, *_: Any) -> None:
        now = perf_counter()
        # A callee that is no Function is a Relax function, whose kernels are timed in their turn.
        if not isinstance(callee, tvm_ffi.Function) or name.startswith(_BOOKKEEPING):
            return
        if self._program.on_gpu:
            libraries.synchronize(self._program.device)
            now = perf_counter()
        if before:
            self._start = perf_counter()
        else:
            self.seconds[str(name)] += now - self._start
            self.calls[str(name)] += 1


def _session_without_graphs(program: Executable) -> Session:
    """A CUDA graph would hide its kernels, so this session calls the function that the graph was made from.

    A VM looks its builtins up once, when it is made. GPU models take turns, so no other is made meanwhile.
    """
    name = "vm.builtin.cuda_graph.run_or_capture"
    replay = libraries.function(name)

    def call(_: Any, function: Any, arguments: Sequence[Any], *key: Any) -> Any:
        return owner.vm["invoke_closure"](function, *arguments)

    tvm_ffi.register_global_func(name, call, override=True)
    try:
        session = Session(program)
    finally:
        tvm_ffi.register_global_func(name, replay, override=True)
    owner = weakref.proxy(session)  # a cycle through the VM would never be collected
    return session


def profile(
    program: Executable,
    kernels: Mapping[str, Mapping[str, Any]],
    values: Sequence[Any],
    state: Sequence[Any],
    repeat: int,
) -> Profile:
    session = _session_without_graphs(program) if program.on_gpu else Session(program)
    session.call(values, state)
    runs = [_Stopwatch(program) for _ in range(repeat)]
    for stopwatch in runs:
        session.vm["set_instrument"](stopwatch)
        session.call(values, state)
    times = []
    for name, calls in runs[0].calls.items():
        seconds = median(run.seconds[name] for run in runs)
        known = kernels.get(name, {})
        gflops = known["flops"] * calls / seconds / 1e9 if known.get("flops") and seconds else None
        times.append(KernelTime(name, tuple(known.get("nodes", ())), calls, seconds, gflops))
    return Profile(sorted(times, key=lambda kernel: -kernel.seconds))
