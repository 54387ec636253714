"""Timing the VM's calls of kernels."""

import weakref
from collections import Counter, defaultdict
from collections.abc import Sequence
from time import perf_counter
from typing import Any

import tvm_ffi

from ..engine import KernelRun
from ..interface import Signature
from . import libraries
from .session import Executable, Session

_BOOKKEEPING = ("vm.builtin.", "ffi.", "get_params", "shape_func")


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


def _session_without_graphs(program: Executable, signature: Signature) -> Session:
    """A CUDA graph would hide its kernels, so this session calls the function that the graph was made from.

    A VM looks its builtins up once, when it is made. GPU models take turns, so no other is made meanwhile.
    """
    name = "vm.builtin.cuda_graph.run_or_capture"
    replay = libraries.function(name)

    def call(_: Any, function: Any, arguments: Sequence[Any], *key: Any) -> Any:
        return owner.vm["invoke_closure"](function, *arguments)

    tvm_ffi.register_global_func(name, call, override=True)
    try:
        session = Session(program, signature)
    finally:
        tvm_ffi.register_global_func(name, replay, override=True)
    owner = weakref.proxy(session)  # a cycle through the VM would never be collected
    return session


def time_kernels(
    program: Executable,
    signature: Signature,
    values: Sequence[Any],
    state: Sequence[Any],
    repeat: int,
    stream: int,
) -> list[KernelRun]:
    session = _session_without_graphs(program, signature) if program.on_gpu else Session(program, signature)
    session.call(values, state, stream)
    runs = [_Stopwatch(program) for _ in range(repeat)]
    for stopwatch in runs:
        session.vm["set_instrument"](stopwatch)
        session.call(values, state, stream)
    return [{name: (calls, run.seconds[name]) for name, calls in run.calls.items()} for run in runs]
