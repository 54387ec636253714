"""Working memory for kernels that keep data structures."""

from collections.abc import Sequence
from typing import Any

from ...emit.dims import Dim
from ...emit.kernel import Kernel


class Scratch:
    """Inside a kernel: an array that each index of the domain has to itself. It starts uninitialised."""

    def __init__(self, k: Kernel, shape: Sequence[Dim], dtype: str) -> None:
        self._storage, self._index = k.output([*k.domain, *shape], dtype), k.index

    def __getitem__(self, indices: Any) -> Any:
        return self._storage[self._position(indices)]

    def __setitem__(self, indices: Any, value: Any) -> None:
        self._storage[self._position(indices)] = value

    def _position(self, indices: Any) -> tuple[Any, ...]:
        return (*self._index, *(indices if isinstance(indices, tuple) else (indices,)))
