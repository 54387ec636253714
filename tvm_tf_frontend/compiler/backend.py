"""What the compiler asks of a target."""

from collections.abc import Sequence
from typing import Protocol

import tvm
from tvm import tirx

from ..symbolic.algebra import Index
from .calls import Launch
from .ir.control import OpaqueKernel
from .ir.graph import Effect, Graph
from .passes.fuse import FusedKernel
from .passes.patterns import Stage


class Backend(Protocol):
    def passes(self) -> Sequence[Stage]:
        """Its own, which follow those that all targets share."""

    def kernels(self, nodes: Graph, iteration: Index) -> Sequence[FusedKernel | Effect]:
        """A graph's kernels and effects, in order. In a loop, `iteration` counts the runs of the body."""

    def launches(self, kernel: FusedKernel) -> Sequence[Launch]:
        """Generate a kernel's code, and give its calls. The first does the bulk of the work."""


class NativeBackend(Backend, Protocol):
    # DLPack's number for where its tensors lie.
    device: int

    def opaque(self, kernel: OpaqueKernel) -> str:
        """Take a kernel that has loops of its own, and give the name of its packed function.

        If it needs temporaries, `kernels` has added them to its results, so that host code allocates them.
        """

    def objects(self, host: dict[tvm.ir.GlobalVar, tirx.PrimFunc]) -> Sequence[bytes]:
        """The object files of the host code and of all the kernels."""
