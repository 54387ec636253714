"""A model that runs on the VM."""

import os
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tvm_ffi

from ...errors import LoadError, RunError, UsageError
from ..engine import KernelRun, Runner
from ..interface import Signature
from ..library import NEEDS_NATIVE, Library
from ..machine import ONLY_GPU_0
from ..native import streams
from . import gpu, libraries, profile, tensors
from .session import Executable, Session

_engines: "weakref.WeakSet[VmEngine]" = weakref.WeakSet()


class VmEngine:
    _gpu: tvm_ffi.Device | None = None

    def __init__(self, library: Library, threads: int, memory_limit: int | None, device: int) -> None:
        if memory_limit:
            raise UsageError(f"memory_limit {NEEDS_NATIVE}.")
        interface, on_gpu = library.manifest.interface, library.manifest.machine.device != "cpu"
        self._library, self._threads, self._specs = library, threads, interface.state
        self._is_mutable = bool(interface.host and interface.host["mutable"])
        self._state: Sequence[Any] | None = None if interface.state else ()
        # State makes calls depend on each other, and a GPU has one stream and little room for more sessions.
        self._takes_turns = bool(interface.state) or on_gpu or self._is_mutable
        self._device = device
        self.turn: Any = threading.RLock()
        if on_gpu:
            gpu.check_device(device)
            # Such code captures a stream, and then launches on GPU 0's.
            if device and b"vm.builtin.cuda_graph" in library.code:
                raise LoadError(ONLY_GPU_0)
            self._gpu = tvm_ffi.device("cuda", device)
            self.turn = gpu.Turn(self._gpu)
        _engines.add(self)
        self._first = interface.all_signatures()[0]
        self._idle: dict[str, list[Session]] = {
            signature.name: [] for signature in interface.all_signatures()
        }
        with self.turn:
            self._open()

    def __del__(self) -> None:
        """TVM frees a GPU's memory at once, on any thread, and ends the process if it cannot."""
        if self._gpu is None or sys.is_finalizing():
            return
        with gpu.chosen(self._gpu):
            for sessions in self._idle.values():
                sessions.clear()
            vars(self).clear()

    def _callers_stream(self, values: Sequence[Any]) -> int:
        return 0 if self._gpu is None else streams.of_caller(values, self._device)

    def _open(self) -> None:
        """Whether another TVM can run the code is its own to say: it checks the bytecode and the builtins."""
        try:
            self._program = Executable(self._library, self._threads, self._device)
            self._idle[self._first.name].append(Session(self._program, self._first))
        except (LoadError, RuntimeError, ValueError, TypeError) as error:
            theirs, ours = self._library.manifest.tvm_version, libraries.tvm_version()
            if theirs == ours or isinstance(error, RunError):
                raise
            cause = str(error).strip().partition("\n")[0]
            raise LoadError(
                f"The model was compiled with TVM {theirs}, and this is TVM {ours}, which cannot load it. "
                f"Compile it again, or install that version. TVM says: {cause}"
            ) from error

    def runner(self, signature: Signature) -> Runner:
        idle = self._idle[signature.name]

        def run(values: Sequence[Any], timeout: float | None = None) -> list[Any]:
            if timeout:
                raise UsageError(f"timeout {NEEDS_NATIVE}.")
            if self._takes_turns:
                return run_in_turn(values)
            try:
                session = idle.pop()
            except IndexError:
                session = Session(self._program, signature)
            try:
                return session.call(values)[0]
            finally:
                idle.append(session)

        def run_in_turn(values: Sequence[Any]) -> list[Any]:
            stream = self._callers_stream(values)
            with self.turn:
                session = idle.pop() if idle else Session(self._program, signature)
                try:
                    outputs, self._state = session.call(values, self._present_state(session), stream)
                finally:
                    idle.append(session)
                return outputs

        return run

    def time_kernels(self, signature: Signature, values: Sequence[Any], repeat: int) -> list[KernelRun]:
        stream = self._callers_stream(values)
        with self.turn:
            # TensorFlow changes its tables and variables in place, so these runs get their own.
            program = (
                Executable(self._library, self._threads, self._device)
                if self._program.host
                else self._program
            )
            return profile.time_kernels(program, signature, values, self._present_state(), repeat, stream)

    def get_state(self) -> dict[str, np.ndarray]:
        with self.turn:
            pairs = zip(self._specs, self._present_state(), strict=True)
            return {spec.name: tensors.to_numpy(value, spec.dtype) for spec, value in pairs}

    def set_state(self, arrays: Mapping[str, np.ndarray]) -> None:
        with self.turn:
            self._state = [
                tensors.from_numpy(arrays[spec.name], self._program.device) if spec.name in arrays else value
                for spec, value in zip(self._specs, self._present_state(), strict=True)
            ]

    def reset_state(self) -> None:
        with self.turn:
            self._state = None if self._specs else ()
            if self._program.host and self._is_mutable:
                self._program.host.reset()

    def _present_state(self, session: Session | None = None) -> Sequence[Any]:
        if self._state is not None:
            return self._state
        return (session or Session(self._program, self._first)).initial_state()


def _after_fork() -> None:
    """The thread that held a turn is not in the child."""
    for engine in _engines:
        if engine._gpu is None:
            engine.turn = threading.RLock()
        else:
            gpu.keep_for_ever(engine)


os.register_at_fork(after_in_child=_after_fork)
