"""Where tensors lie: constants in the weights, most of fixed size in the arena, and the rest in blocks."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from ...runtime import arrays
from ..calls import Launch, Step
from ..ir import control, graph
from ..ir.control import Region
from ..ir.graph import Constant, Input, Node

Steps = Mapping[Region, Sequence[Step]]
# A larger tensor is allocated only once it is reached, since it may be in a branch that is never taken.
LARGEST_IN_ARENA = 1 << 28
_SAMPLES = 1021


def memory_of(node: Node) -> Hashable:
    """The same for all nodes that share their elements."""
    node = graph.storage(node)
    return node.var if isinstance(node, Input) else node


def touched(step: Step) -> list[Hashable]:
    written = [step.output] if isinstance(step, Launch) else step.results
    return [*map(memory_of, [*step.inputs, *written])]


def escaping(region: Region, steps: Steps) -> set[Hashable]:
    """What may be referred to after its last use in its own region, and so must be counted."""
    found: set[Hashable] = set()
    for step in steps[region]:
        kept: Sequence[Node] = ()
        if isinstance(step, control.Yield | control.Box):
            kept = step.inputs
        elif isinstance(step, control.OpaqueKernel) and step.in_place:
            kept = step.inputs[-1:]
        elif isinstance(step, control.Compound):
            for inner in step.regions:
                found |= escaping(inner, steps)
            parameters = [x for inner in step.regions for x in inner.parameters]
            carried = len(step.results) if isinstance(step, control.While) else 0
            pairs = enumerate(zip(step.inputs, parameters, strict=True))
            kept = [outer for position, (outer, x) in pairs if position < carried or x.var in found]
        found.update(map(memory_of, kept))
    return found


def _rounded(size: int) -> int:
    return -(-max(size, 1) // arrays.ALIGNMENT) * arrays.ALIGNMENT


class Arena:
    """Plans offsets while the code is written in order, so a region reuses what is free around it."""

    def __init__(self) -> None:
        self.size = 0
        # Start -> end.
        self._taken: dict[int, int] = {}

    def allocate(self, size: int) -> int:
        """The start of the smallest gap that fits, or else of all that is free."""
        size, starts = _rounded(size), sorted(self._taken)
        ends = [0, *map(self._taken.__getitem__, starts)]
        gaps = [(start - end, end) for end, start in zip(ends, starts, strict=False) if start - end >= size]
        start = min(gaps)[1] if gaps else ends[-1]
        self._taken[start] = start + size
        self.size = max(self.size, start + size)
        return start

    def free(self, start: int) -> None:
        del self._taken[start]


class Weights:
    """A program's constants, as vectors of bytes. The first holds all the small ones."""

    def __init__(self) -> None:
        self._large: list[np.ndarray] = []
        self._small = bytearray()
        self._places: dict[Constant, tuple[int, int]] = {}
        # The large weights, by their size and a sample of their bytes.
        self._alike: dict[tuple[int, bytes], list[int]] = defaultdict(list)

    def place(self, constant: Constant) -> tuple[int, int]:
        """Its weight, and its offset in that."""
        if constant not in self._places:
            self._places[constant] = self._place(constant.value())
        return self._places[constant]

    def add(self, array: np.ndarray) -> int:
        """As a weight of its own."""
        self._large.append(arrays.as_bytes(arrays.aligned(array)))
        return len(self._large)

    def all(self) -> list[np.ndarray]:
        return [arrays.aligned_copy(np.frombuffer(bytes(self._small or 1), np.uint8)), *self._large]

    def _place(self, array: np.ndarray) -> tuple[int, int]:
        if array.nbytes < arrays.LARGE:
            start = len(self._small)
            self._small += array.tobytes().ljust(_rounded(array.nbytes), b"\0")
            return 0, start
        # Equal weights are stored once, be they views of one constant or constants of several signatures.
        data = arrays.as_bytes(arrays.aligned(array))
        alike = self._alike[data.size, data[:: data.size // _SAMPLES].tobytes()]
        same = next((weight for weight in alike if np.array_equal(self._large[weight - 1], data)), None)
        if same is None:
            alike.append(same := self.add(data))
        return same, 0
