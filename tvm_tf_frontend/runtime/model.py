"""A compiled model, as its user sees it."""

import numbers
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from importlib import import_module
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import LoadError, RunError, UsageError
from . import feeds, needs
from . import threads as thread_pool
from .engine import Engine
from .feeds import Inputs, describe
from .interface import Signature, TensorSpec
from .library import Library, Manifest
from .native.engine import NativeEngine
from .text import printable

if TYPE_CHECKING:
    from .profile import Profile


class _Results(dict[str, Any]):
    """Outputs by name. They can also be looked up by their aliases, which are not among the keys."""

    aliases: Mapping[Any, str] = MappingProxyType({})

    def __missing__(self, alias: str) -> Any:
        return self[self.aliases[alias]]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(self.aliases.get(name, name))

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(self.aliases.get(name, name), default)

    def pop(self, name: str, *default: Any) -> Any:
        return super().pop(self.aliases.get(name, name), *default)


class Function:
    """One signature of a model."""

    def __init__(self, signature: Signature, library: Library, engine: Engine | str) -> None:
        """In place of an engine, a clause may say why this machine has none."""
        self._signature, self._library, self._engine_or_reason = signature, library, engine
        self._inputs = Inputs(signature.inputs)
        self._input_names = tuple(spec.name for spec in signature.inputs)
        self._only_input: Any = self._input_names[0] if len(self._input_names) == 1 else object()
        self._output_names = tuple(spec.name for spec in signature.outputs)
        self._output_aliases = {
            alias: spec.name
            for spec in signature.outputs
            for alias in spec.aliases
            if alias not in self._output_names
        }
        if not isinstance(engine, str):
            self._run = engine.runner(signature)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._signature.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._signature.outputs

    def run(self, feeds: Mapping[str, Any] | None = None, *, timeout: float | None = None) -> dict[str, Any]:
        """The outputs by name, in order, for the inputs by name. Past `timeout` seconds, a RunError."""
        name = self._only_input
        # The smallest models notice each tenth of a microsecond here.
        if type(feeds) is dict and name in feeds and len(feeds) == 1:
            values = [feeds[name]]
        elif type(feeds) is dict and tuple(feeds) == self._input_names:
            values = [*feeds.values()]
        else:
            values = self._inputs.in_order((), {} if feeds is None else feeds)
        outputs = self._run(values) if timeout is None else self._run(values, _positive("timeout", timeout))
        if self._output_aliases:
            results = _Results(zip(self._output_names, outputs, strict=True))
            results.aliases = self._output_aliases
            return results
        if len(outputs) == 1:
            return {self._output_names[0]: outputs[0]}
        return dict(zip(self._output_names, outputs, strict=True))

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        """The one output, or a tuple of them, for the inputs by position or name."""
        complete = not named and len(positional) == len(self._input_names)
        outputs = self._run(positional if complete else self._inputs.in_order(positional, named))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def profile(self, feeds: Mapping[str, Any] | None = None, repeat: int = 10) -> "Profile":
        """Each kernel's median time over `repeat` runs. The state stays as it is."""
        from .profile import summarise

        if repeat < 1:
            raise UsageError(f"repeat must be at least 1, not {repeat}.")
        values = self._inputs.in_order((), {} if feeds is None else feeds)
        runs = self._engine.time_kernels(self._signature, values, repeat)
        return summarise(runs, self._library.manifest.kernels)

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{printable(spec.name)}: {describe(spec)}" for spec in specs)
            for specs in (self.inputs, self.outputs)
        )
        return f"<{type(self).__name__} ({inputs}) -> ({outputs}) on {self._library.manifest.machine.device}>"

    @property
    def _engine(self) -> Engine:
        if isinstance(self._engine_or_reason, str):
            raise RunError(f"This model can be saved, but not run here: {self._engine_or_reason}.")
        return self._engine_or_reason

    @property
    def _runs_here(self) -> bool:
        return not isinstance(self._engine_or_reason, str)

    @cached_property
    def _run(self) -> Any:
        return self._engine.runner(self._signature)


class Model(Function):
    """Made by `build`, `compile` and `load`. It may be called from several threads at once, and pickled.

    To call it is to call its first signature.
    """

    def __init__(
        self, library: Library, threads: int | None = None, memory_limit: int | None = None, device: int = 0
    ) -> None:
        check_device(device, library.manifest.machine.device != "cpu")
        self._settings = threads, memory_limit, device
        self._threads = thread_pool.resolve(threads)
        limit = None if memory_limit is None else -int(-_positive("memory_limit", memory_limit) // 1)
        engine = why_not_here(library.manifest) or _open(library, self._threads, limit, device)
        super().__init__(library.manifest.interface.all_signatures()[0], library, engine)

    @property
    def manifest(self) -> Manifest:
        return self._library.manifest

    @cached_property
    def signatures(self) -> Mapping[str, Function]:
        """By name. They share the weights and the state."""
        every = self.manifest.interface.all_signatures()
        return MappingProxyType({s.name: Function(s, self._library, self._engine_or_reason) for s in every})

    @property
    def clusters(self) -> list[list[dict[str, str]]]:
        """What runs in TensorFlow: for each cluster its nodes, each with a `name`, `op` and `reason`."""
        return needs.report(self.manifest.interface.host)

    @property
    def threads(self) -> int:
        return self._threads

    def get_state(self) -> dict[str, np.ndarray]:
        """A copy of each variable that the graph writes, by name."""
        return self._engine.get_state()

    def set_state(self, arrays: Mapping[str, Any]) -> None:
        """Give some of those variables new values. If one is refused, none is changed."""
        self._engine.set_state(feeds.checked_state(self.manifest.interface.state, arrays))

    def reset_state(self) -> None:
        """Give the variables that the graph writes their first values again."""
        if self._runs_here:
            self._engine.reset_state()

    def save(self, path: str | os.PathLike[str], *, state: bool = False) -> None:
        """Write one file that `load` reads. It starts from the first state, or with `state` from today's."""
        (self._library.starting_from(self.get_state()) if state else self._library).write(path)

    def __reduce__(self) -> tuple[Any, ...]:
        state = list(self.get_state().values()) if self._runs_here else None
        return Model, (self._library, *self._settings), state or None

    def __setstate__(self, state: Sequence[np.ndarray]) -> None:
        names = (spec.name for spec in self.manifest.interface.state)
        self.set_state(dict(zip(names, state, strict=True)))


def load(
    path: str | os.PathLike[str],
    *,
    threads: int | None = None,
    memory_limit: int | None = None,
    device: int = 0,
) -> Model:
    """Load what `Model.save` wrote. It is native code, so load only files that you trust.

    memory_limit: the most bytes of tensors that one call may hold. Past that, it ends with a RunError.
    device: the number of the GPU that runs a model for CUDA.
    """
    model = Model(Library.read(path), threads, memory_limit, device)
    if not model._runs_here:
        raise LoadError(f"{os.fspath(path)} cannot run here: {model._engine_or_reason}.")
    return model


def why_not_here(manifest: Manifest) -> str | None:
    return manifest.machine.why_not_here(manifest.is_native) or needs.why_not_here(manifest.interface.host)


def check_device(device: Any, is_for_gpu: bool) -> None:
    if isinstance(device, bool) or not isinstance(device, int) or not 0 <= device < 2**31:
        raise UsageError(f"device must be the number of a GPU, such as 0, not {device!r}.")
    if device and not is_for_gpu:
        raise UsageError(f"device={device} chooses a GPU, and the model is for a CPU.")


def _open(library: Library, threads: int, memory_limit: int | None, device: int) -> Engine | str:
    if not library.manifest.is_native:
        return import_module(".vm.engine", __package__).VmEngine(library, threads, memory_limit, device)
    try:
        return NativeEngine(library, threads, memory_limit, device)
    except LoadError as error:
        text = str(error).removesuffix(".")
        return text if text[:2].isupper() else text[0].lower() + text[1:]


def _positive(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) < float("inf"):
        raise UsageError(f"{name} must be a positive number or None, not {value!r}.")
    return float(value)
