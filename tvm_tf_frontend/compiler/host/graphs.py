"""Which launches a GPU can replay as one graph: those whose arguments are the same on every call."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

from ..calls import Launch, Step
from ..ir import graph
from ..ir.control import OpaqueKernel
from ..ir.graph import Constant, Input, Node
from .memory import memory_of

# Fewer kernels are launched about as fast one by one.
_FEWEST_KERNELS = 4


def runs(
    steps: Sequence[Step], settled: Iterable[Hashable], fits_arena: Callable[[Node], bool]
) -> Iterator[tuple[list[Step], bool]]:
    """The steps in runs, each with whether it is a graph. `settled` is what has a fixed address so far."""
    fixed = set(settled)

    def is_fixed(node: Node) -> bool:
        is_placed = isinstance(memory_of(node), Constant) or memory_of(node) in fixed
        return is_placed and all(isinstance(size, int) for size in node.shape)

    def repeats(step: Step) -> bool:
        if isinstance(step, Launch):
            written, numbers = [step.output], [*step.scalars]
            # A launch may update what is already somewhere.
            new = [] if isinstance(graph.storage(step.output), Input) else [graph.storage(step.output)]
        elif isinstance(step, OpaqueKernel) and not step.in_place and not step.symbols:
            written, numbers = [*step.results], [x for x in step.operands if x is not None]
            new = written
        else:
            return False
        fixed.update(memory_of(node) for node in new if fits_arena(node))
        return all(map(is_fixed, [*step.inputs, *written])) and all(isinstance(x, int) for x in numbers)

    for is_repeated, group in itertools.groupby(steps, repeats):
        run = [*group]
        yield run, is_repeated and len(run) >= _FEWEST_KERNELS
