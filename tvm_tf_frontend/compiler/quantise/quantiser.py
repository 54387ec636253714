"""The pass that makes a model narrow as its options ask, or that has it report its tensors for that."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ...symbolic import algebra as ix
from ..ir import control, graph
from ..ir.graph import Concat, Conv, Effect, Graph, Input, Node, Product
from ..options import Options
from ..passes.fuse import FusedKernel, fuse
from ..passes.patterns import Readers
from ..passes.rewrite import channel_step
from . import grids, products, rough, weights
from .grids import Dequantise
from .ranges import Range

# A smaller tensor stays in the cache as float32.
_SMALLEST_STORED = 1 << 12


class Quantiser:
    """One for each compilation. It numbers tensors as it meets them, which is the same every time."""

    name = "quantise"

    def __init__(self, options: Options, ranges: Mapping[int, Range] | None = None) -> None:
        self.options, self.ranges = options, ranges
        # The bindings of each numbered tensor.
        self.tensors: list[tuple[str, ...]] = []
        # Those of each layer that has been made narrow, and of each that calibration did not reach.
        self.narrowed: list[tuple[str, ...]] = []
        self.uncalibrated: list[tuple[str, ...]] = []

    def run(self, nodes: Graph, hits: Counter[str]) -> Graph:
        layers = self._integer_layers(nodes)
        stored = [] if self.ranges is None else self._stored(nodes, layers)
        known = self._known_ranges(layers, stored)
        operands = {layer: known.get(layer.inputs[0]) for layer in layers}
        image_grids = {x: known[x].grid for x in stored if x in known}
        rounded = rough.only_rounded(nodes, image_grids, operands) if layers else ()

        def narrow(node: Node, readers: Readers) -> Node | None:
            better = self._layer(node, operands)
            if better:
                self.narrowed.append(node.names)
                hits["layer"] += 1
            elif node in rounded and not self._is_kept(node):
                better = rough.roughened(node)
            better = better or grids.sink(node, readers) or node
            return grids.round_trip(better, grid) if (grid := image_grids.get(node)) else better

        return graph.rewrite(nodes, narrow)

    def warnings(self) -> Iterator[str]:
        if self.options.storage and not self.narrowed:
            yield "Nothing was made narrow: the model has no sizeable float32 weights that may be rounded."
        if names := [names[0] for names in self.uncalibrated if names]:
            others = f" and {len(names) - 1} more" if len(names) > 1 else ""
            yield (
                f"Calibration gave no range for {names[0]!r}{others}, "
                "whose input was never reached or was always 0. Its scale is found at run time."
            )

    def _layer(self, node: Node, operands: Mapping[Node, Range | None]) -> Node | None:
        """A product or a lookup, made narrow. `operands` has the products that may be of integers."""
        if self._is_kept(node) or (storage := self.options.storage) is None:
            return None
        if not isinstance(node, Product):
            return weights.with_narrow_tables(node, storage)
        if node in operands:
            x, seen = node.inputs[0], operands[node]
            x = grids.round_trip(x, seen.grid) if seen and seen.grid else x
            if isinstance(x, Dequantise) and grids.is_narrow(x):
                return products.with_static_scales(node, x, seen.mean if seen else None)
            if self.ranges is not None:
                self.uncalibrated.append(node.names)
            if not products.is_depthwise(node):
                return products.with_dynamic_scales(node)
        return replace(node, storage=storage) if weights.can_round(node.inputs[1], storage) else None

    def _is_kept(self, node: Node) -> bool:
        return any(is_under(name, scope) for scope in self.options.keep_float for name in node.names)

    def _integer_layers(self, nodes: Graph) -> list[Node]:
        if self.options.precision != "int8":
            return []
        return [node for node in nodes if products.is_quantisable(node) and not self._is_kept(node)]

    def _known_ranges(self, layers: Sequence[Node], stored: Sequence[Node]) -> dict[Node, Range]:
        ranges = self.ranges or {}
        return {x: ranges[k] for x, k in self._numbered(layers, stored).items() if k in ranges}

    def _numbered(self, layers: Sequence[Node], stored: Sequence[Node]) -> dict[Node, int]:
        """The tensors that need a range."""
        tensors = dict.fromkeys([*(layer.inputs[0] for layer in layers), *stored])
        first = len(self.tensors)
        self.tensors += [x.names for x in tensors]
        return {x: first + k for k, x in enumerate(tensors)}

    def _stored(self, nodes: Graph, layers: Sequence[Node]) -> list[Node]:
        """The images that convolutions would write to memory on the way to another layer of integers."""
        convolutions = {layer for layer in layers if isinstance(layer, Conv)}
        if not convolutions:
            return []
        readers: dict[Node, list[Node]] = {node: [] for node in nodes}
        upstream: set[Node] = set()
        for node in reversed(nodes):
            for source in node.inputs:
                readers[source].append(node)
            if node in upstream or node in layers:
                upstream.update(node.inputs)

        def with_bias(x: Node) -> Node:
            return (
                readers[x][0]
                if isinstance(x, Conv) and len(readers[x]) == 1 and channel_step(readers[x][0])
                else x
            )

        def stays_wide(x: Node) -> bool:
            return any(isinstance(y, Effect) or self._is_kept(y) for y in (x, *readers[x]))

        kernels = (x for x in fuse(nodes) if isinstance(x, FusedKernel) and x.anchor in convolutions)
        images = dict.fromkeys(with_bias(kernel.output) for kernel in kernels)
        return [x for x in images if x in upstream and _is_image(x) and not stays_wide(x)]


def _is_image(x: Node) -> bool:
    is_large = ix.estimate(x.size) >= _SMALLEST_STORED or isinstance(x, Concat)
    return x.dtype == "float32" and bool(x.shape) and isinstance(x.shape[-1], int) and is_large


def is_under(name: str, scope: str) -> bool:
    """Whether `scope` is a node's name, or some neighbouring parts of it, such as a layer's name."""
    return f"/{scope.strip('/')}/" in f"/{name}/"


class RangeProbe(Quantiser):
    """Leaves the model as it is, but has it report each tensor that needs a range."""

    def run(self, nodes: Graph, hits: Counter[str]) -> Graph:
        layers = self._integer_layers(nodes)
        numbers = self._numbered(layers, self._stored(nodes, layers))
        return _reporting(nodes, {x: (number, [x]) for x, number in numbers.items()})


class ErrorProbe(Quantiser):
    """Leaves the model as it is, but has it report each layer's result beside what the narrow layer gives."""

    def run(self, nodes: Graph, hits: Counter[str]) -> Graph:
        layers, reports = self._integer_layers(nodes), {}
        known = self._known_ranges(layers, self._stored(nodes, layers))
        operands = {layer: known.get(layer.inputs[0]) for layer in layers}
        for node in nodes:
            if narrow := self._layer(node, operands):
                reports[node] = len(self.narrowed), [graph.cast(x, "float32") for x in (node, narrow)]
                self.narrowed.append(node.names)
        return _reporting(nodes, reports)


def _reporting(nodes: Graph, reports: Mapping[Node, tuple[int, Sequence[Node]]]) -> Graph:
    """After some nodes, tensors go to Python as they would to a cluster, whose number is `~number`."""
    result: dict[Node, None] = {}

    def record(effect: Effect) -> Node:
        effect.results = (Input((), control.OBJECT, (), object()),)
        graph.append(result, effect, ())
        return effect.results[0]

    for node in nodes:
        graph.append(result, node, ())
        if node in reports:
            number, tensors = reports[node]
            boxes = tuple(record(control.Box((), "", (x,), x.shape)) for x in tensors)
            arguments = record(control.Box((), "", boxes, ()))
            record(control.Call((), "", (arguments,), control.RUN_CLUSTER, (~number, None)))
    return list(result)
