"""What a `Model` asks of the code that runs it: a library's own C runtime, or TVM's VM."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from .interface import Signature

# Kernel name -> its calls and their seconds, in one run of the model.
KernelRun = dict[str, tuple[int, float]]


class Runner(Protocol):
    def __call__(self, values: Sequence[Any], timeout: float | None = None) -> list[Any]:
        """The outputs for the inputs, both in order. It may be called from several threads at once."""


class Engine(Protocol):
    def runner(self, signature: Signature) -> Runner: ...

    def time_kernels(self, signature: Signature, values: Sequence[Any], repeat: int) -> list[KernelRun]:
        """The state stays as it is."""

    def get_state(self) -> dict[str, np.ndarray]: ...

    def set_state(self, arrays: Mapping[str, np.ndarray]) -> None:
        """They have been checked, and are contiguous."""

    def reset_state(self) -> None: ...
