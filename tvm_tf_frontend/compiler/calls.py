"""The steps of a region once it is fused: calls of kernels, and effects."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ..symbolic.algebra import Index
from .ir import graph
from .ir.control import Region
from .ir.graph import Effect, Node
from .ir.printer import Printer, remark


@dataclass(frozen=True)
class Launch:
    """A call of a generated function. It takes its tensors as flat memory, whatever their shapes."""

    name: str | None  # None only allocates the output, which is empty
    inputs: Sequence[Node]
    output: Node
    scalars: Sequence[Index]
    # Of a C function that takes addresses and int64s. Without one, `name` is a packed function.
    symbol: str | None = None
    # The bindings that it computes, and about how many cycles that takes.
    nodes: Sequence[str] = ()
    work: Index = 0
    # Whether there is nothing to do if the output takes over the memory of the input.
    is_copy: bool = False


Step = Launch | Effect


def text(whole: Region, steps: Mapping[Region, Sequence[Step]]) -> str:
    """A region once it is fused: its effects, and the calls of its kernels."""

    class StepPrinter(Printer):
        def contents(self, region: Region) -> Iterator[str]:
            for step in steps[region]:
                yield from self.node(step) if isinstance(step, Effect) else [self.launch(step)]

        def launch(self, launch: Launch) -> str:
            arguments = [
                *(self.name(graph.storage(x)) for x in launch.inputs),
                *map(self.index, launch.scalars),
            ]
            call = f"{launch.name or 'empty'}({', '.join(arguments)})"
            return f"{self.declaration(graph.storage(launch.output))} = {call}{remark(launch.nodes)}"

    return StepPrinter().text(whole)
