"""A compiled model, as its user sees it."""

import os
import threading
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ..errors import LoadError, RunError, UsageError
from . import host
from . import threads as thread_pool
from .feeds import Inputs, describe
from .interface import TensorSpec
from .library import Library, Manifest
from .profile import Profile, profile
from .text import printable
from .vm import libraries, tensors
from .vm.session import Executable, Session

# All models share it: while one captures a CUDA graph, CUDA refuses the allocations and copies of others.
_GPU_TURN = threading.RLock()


class Model:
    """Made by `build`, `compile` and `load`. It may be called from several threads at once, and pickled."""

    def __init__(self, library: Library, threads: int | None = None) -> None:
        interface = library.manifest.interface
        self._library = library
        self._threads_asked = threads
        self._threads = thread_pool.resolve(threads)
        self._inputs = Inputs(interface.inputs)
        self._input_names = tuple(spec.name for spec in interface.inputs)
        self._output_names = tuple(spec.name for spec in interface.outputs)
        self._state: Sequence[Any] | None = None if interface.state else ()
        # State makes calls depend on each other, and a GPU has one stream and little room for more sessions.
        self._takes_turns = bool(interface.state) or library.manifest.machine.device != "cpu"
        self._takes_turns |= bool(interface.host and interface.host["mutable"])
        self._turn = threading.RLock() if library.manifest.machine.device == "cpu" else _GPU_TURN
        with self._turn:
            self._idle = [] if why_not_here(library.manifest) else [self._first_session()]

    @property
    def manifest(self) -> Manifest:
        return self._library.manifest

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self.manifest.interface.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self.manifest.interface.outputs

    @property
    def clusters(self) -> list[list[dict[str, str]]]:
        """What runs in TensorFlow: for each cluster its nodes, each with a `name`, `op` and `reason`."""
        return host.report(self.manifest.interface.host)

    @property
    def threads(self) -> int:
        return self._threads

    def run(self, feeds: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """The outputs by name, in order, for the inputs by name."""
        if type(feeds) is dict and tuple(feeds) == self._input_names:
            values = [*feeds.values()]
        else:
            values = self._inputs.in_order((), {} if feeds is None else feeds)
        outputs = self._call(values)
        if len(outputs) == 1:  # A third of the time that `zip` takes, which the smallest models notice.
            return {self._output_names[0]: outputs[0]}
        return dict(zip(self._output_names, outputs, strict=True))

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        """The one output, or a tuple of them, for the inputs by position or name."""
        complete = not named and len(positional) == len(self._input_names)
        outputs = self._call(positional if complete else self._inputs.in_order(positional, named))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def reset_state(self) -> None:
        """Give the variables that the graph writes their first values again."""
        with self._turn:
            self._state = None if self.manifest.interface.state else ()
            if self._idle and self._program.host and self.manifest.interface.host["mutable"]:
                self._program.host.reset()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file that `load` reads. It holds the first values of the state, not today's."""
        self._library.write(path)

    def profile(self, feeds: Mapping[str, Any] | None = None, repeat: int = 10) -> Profile:
        """Each kernel's median time over `repeat` runs. The state stays as it is."""
        if repeat < 1:
            raise UsageError(f"repeat must be at least 1, not {repeat}.")
        values = self._inputs.in_order((), {} if feeds is None else feeds)
        with self._turn:
            state = Session(self._program).initial_state() if self._state is None else self._state
            # TensorFlow changes its tables and variables in place, so these runs get their own.
            program = Executable(self._library, self._threads) if self._program.host else self._program
            return profile(program, self.manifest.kernels, values, state, repeat)

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{printable(spec.name)}: {describe(spec)}" for spec in specs)
            for specs in (self.inputs, self.outputs)
        )
        return f"<Model ({inputs}) -> ({outputs}) on {self.manifest.machine.device}>"

    def __reduce__(self) -> tuple[Any, ...]:
        state = [tensors.to_numpy(value) for value in self._state or ()]
        return Model, (self._library, self._threads_asked), state or None

    def __setstate__(self, state: Sequence[np.ndarray]) -> None:
        self._state = [tensors.from_numpy(array, self._program.device) for array in state]

    @cached_property
    def _program(self) -> Executable:
        if reason := why_not_here(self.manifest):
            raise RunError(f"This model can be saved, but not run here: {reason}.")
        return Executable(self._library, self._threads)

    def _first_session(self) -> Session:
        """Whether another TVM can run the code is its own to say: it checks the bytecode and the builtins."""
        try:
            return Session(self._program)
        except (LoadError, RuntimeError, ValueError, TypeError) as error:
            theirs, ours = self.manifest.tvm_version, libraries.tvm_version()
            if theirs == ours or isinstance(error, RunError):
                raise
            cause = str(error).strip().partition("\n")[0]
            raise LoadError(
                f"The model was compiled with TVM {theirs}, and this is TVM {ours}, which cannot load it. "
                f"Compile it again, or install that version. TVM says: {cause}"
            ) from error

    def _call(self, values: Sequence[Any]) -> list[Any]:
        if self._takes_turns:
            return self._call_in_turn(values)
        try:
            session = self._idle.pop()
        except IndexError:
            session = Session(self._program)
        try:
            return session.call(values)[0]
        finally:
            self._idle.append(session)

    def _call_in_turn(self, values: Sequence[Any]) -> list[Any]:
        with self._turn:
            session = self._idle[0] if self._idle else Session(self._program)
            state = session.initial_state() if self._state is None else self._state
            outputs, self._state = session.call(values, state)
            return outputs


def load(path: str | os.PathLike[str], *, threads: int | None = None) -> Model:
    """Load what `Model.save` wrote. It is native code, so load only files that you trust."""
    library = Library.read(path)
    if reason := why_not_here(library.manifest):
        raise LoadError(f"{os.fspath(path)} cannot run here: {reason}.")
    return Model(library, threads)


def why_not_here(manifest: Manifest) -> str | None:
    return manifest.machine.why_not_here() or host.why_not_here(manifest.interface.host)
