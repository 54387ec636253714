"""Control flow, and the other effects that host code carries out.

A region is closed: tensors and objects enter as its parameters, and leave through its `Yield`. Integers need
not, since a symbol is visible wherever its definition has run. An effect's results are new `Input`s and
symbols.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ...symbolic.algebra import Expr, Index
from .graph import Effect, Graph, Input

# The dtype of a value that the compiled code only passes on: a list, a record, a string tensor.
OBJECT = "object"
# The `Call` that runs nodes in TensorFlow. It takes a cluster's number and a tuple, and gives a tuple.
RUN_CLUSTER = "run_cluster"

# A call's arguments in order: a number, or None for the next of the effect's inputs.
Operands = tuple[Index | None, ...]


@dataclass(eq=False)
class Region:
    parameters: tuple[Input, ...]
    nodes: Graph
    # The integers that it takes.
    symbols: tuple[Expr, ...] = ()


@dataclass(eq=False, repr=False)
class Yield(Effect):
    """A region's last node. Its inputs and `values` become the results of the region's owner."""

    values: tuple[Index, ...]


@dataclass(eq=False, repr=False)
class Compound(Effect):
    """An effect that owns regions. Its inputs are the parameters of each in turn."""

    regions: tuple[Region, ...]


@dataclass(eq=False, repr=False)
class Block(Compound):
    """Runs its one region. Nothing is merged or fused across it, so each has buffers of its own to update."""


@dataclass(eq=False, repr=False)
class If(Compound):
    condition: Index


@dataclass(eq=False, repr=False)
class While(Compound):
    """Runs its body, and again for as long as the first of the values that the body yields is true.

    What else the body yields becomes its first parameters and its symbols, which begin as the first inputs
    and as `start`, and end as the results.
    """

    start: tuple[Index, ...]
    # Counts the iterations from 0.
    iteration: Expr


@dataclass(eq=False, repr=False)
class Assert(Effect):
    condition: Index
    message: str


@dataclass(eq=False, repr=False)
class Define(Effect):
    """Gives its symbols these values."""

    values: tuple[Index, ...]


@dataclass(eq=False, repr=False)
class Read(Effect):
    """Gives its symbols the first elements of a tensor."""


@dataclass(eq=False, repr=False)
class Box(Effect):
    """A record of numbers and of its inputs: a tensor with its dims, or the boxed fields of a tuple."""

    values: tuple[Index, ...]


@dataclass(eq=False, repr=False)
class Unbox(Effect):
    """Gives its symbols a record's numbers, and any result what the record has at `position`."""

    position: int


@dataclass(eq=False, repr=False)
class Call(Effect):
    """A function of the C runtime, on objects and numbers."""

    function: str
    operands: Operands


@dataclass(eq=False, repr=False)
class OpaqueKernel(Effect):
    """A PrimFunc that is no map, on tensors and numbers. It writes its results, or returns its symbol."""

    name: str
    function: Any
    operands: Operands
    # Whether its one result is its last input, changed.
    in_place: bool = False


def regions_in(region: Region, iteration: Index = 0) -> Iterator[tuple[Region, Index]]:
    """The region and all inside it, each with the iteration of the innermost loop around it."""
    yield region, iteration
    for node in region.nodes:
        for inner in node.regions if isinstance(node, Compound) else ():
            yield from regions_in(inner, node.iteration if isinstance(node, While) else iteration)
