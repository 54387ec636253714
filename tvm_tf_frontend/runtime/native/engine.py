"""A model that has been opened through its C API."""

import ctypes
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from importlib import import_module
from typing import Any

import numpy as np

from ...errors import LoadError
from ..arrays import numpy_dtype
from ..engine import KernelRun, Runner
from ..interface import Signature
from ..library import Library
from ..machine import ONLY_GPU_0
from . import abi, dlpack
from .session import Session

# The first library that is opened lends its threads to all the rest, and so stays loaded.
_lenders: dict[str, tuple[abi.Code, int]] = {}


class NativeEngine:
    def __init__(self, library: Library, threads: int, memory_limit: int | None, device: int = 0) -> None:
        interface = library.manifest.interface
        self.code, self.model = abi.Code(library.code), ctypes.c_void_p()
        self._library, self._threads, self._state = library, threads, interface.state
        self.device = device
        on_gpu = library.manifest.machine.device != "cpu"
        self._session: type[Session] = import_module(".gpu", __package__).GpuSession if on_gpu else Session
        # Importing it would add a twentieth to the start of every process.
        self.clusters = interface.host and import_module("..clusters", __package__).Clusters(interface.host)
        # TensorFlow changes its tables and variables in place, so those calls take turns.
        self._is_mutable = bool(interface.host and interface.host["mutable"])
        self._turn = threading.RLock() if self._is_mutable else nullcontext()
        functions = self.code.functions
        if "pool" not in _lenders:
            _lenders.setdefault("pool", (self.code, functions.ttf_lend_pool()))
        options = abi.Options(
            threads=min(threads, 2**20),
            memory_limit=min(memory_limit or 0, 2**62),
            pool=_lenders["pool"][1],
            manifest=library.manifest_text(),
            weights=(ctypes.c_void_p * len(library.weights))(*(x.ctypes.data for x in library.weights)),
        )
        if not device:
            self.code.check(functions.ttf_open_with(ctypes.byref(self.model), ctypes.byref(options)))
        elif hasattr(functions, "ttf_open_on"):
            self.code.check(functions.ttf_open_on(ctypes.byref(self.model), ctypes.byref(options), device))
        else:
            raise LoadError(ONLY_GPU_0)
        # At exit, a daemon thread may still be in a call.
        weakref.finalize(self, _close, self.code, self.model, options, library.weights).atexit = False

    def runner(self, signature: Signature) -> Runner:
        idle = [self._session(self, signature)]

        def run(values: Sequence[Any], timeout: float | None = None) -> list[Any]:
            try:
                session = idle.pop()
            except IndexError:
                session = self._session(self, signature)
            try:
                return session.call_within(timeout, values) if timeout else session.call(values)
            finally:
                idle.append(session)

        return self._in_turn(run) if self._is_mutable else run

    def _in_turn(self, run: Callable[..., list[Any]]) -> Runner:
        def run_in_turn(values: Sequence[Any], timeout: float | None = None) -> list[Any]:
            with self._turn:
                return run(values, timeout)

        return run_in_turn

    def time_kernels(self, signature: Signature, values: Sequence[Any], repeat: int) -> list[KernelRun]:
        engine = self
        if self.clusters:  # These runs get tables and variables of their own.
            engine = NativeEngine(self._library, self._threads, None, self.device)
            engine.set_state(self.get_state())
        session, names = self._session(engine, signature), list(self._library.manifest.kernels)
        counters = np.zeros((repeat + 1, len(names) + 1, 2), np.int64)
        for run in counters:
            session.request.profile = run.ctypes.data_as(ctypes.POINTER(ctypes.c_int64))
            session.call(values)
        return [
            {name: (calls, time / 1e9) for name, (calls, time) in zip(names, run, strict=False) if calls}
            for run in counters[1:].tolist()
        ]

    def get_state(self) -> dict[str, np.ndarray]:
        state = {}
        for spec in self._state:
            result = ctypes.c_void_p()
            self._call("ttf_get_state", _encoded(spec.name), ctypes.byref(result))
            state[spec.name] = dlpack.Output(result.value or 0, self.code).array(numpy_dtype(spec.dtype))
        return state

    def set_state(self, arrays: Mapping[str, np.ndarray]) -> None:
        for name, array in arrays.items():
            value = dlpack.describable(array)
            self._call("ttf_set_state", _encoded(name), ctypes.byref(dlpack.describe(value)))

    def reset_state(self) -> None:
        with self._turn:
            self._call("ttf_reset_state")
            if self._is_mutable:
                self.clusters.reset()

    def _call(self, function: str, *arguments: Any) -> None:
        self.code.check(self.code.functions[function](self.model, *arguments))


def _encoded(name: str) -> bytes:
    return name.encode(errors="surrogatepass")


def _close(code: abi.Code, model: ctypes.c_void_p, *needed_until_now: Any) -> None:
    code.functions.ttf_close(model)
