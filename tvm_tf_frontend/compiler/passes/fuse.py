"""Deciding what each kernel computes, in one pass over the graph from its end.

A map is either the root of a kernel, or is inlined into the kernels that read it: a view always, and anything
else if that repeats no work. Then each root that reads every result of an anchor once becomes its epilogue.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import count

from ...symbolic import algebra as ix
from ...symbolic.algebra import Expr, Index, Shape
from ..ir import graph, nests, scalar
from ..ir.graph import Anchor, Concat, Effect, Graph, Map, Node, Overwrite, Reshape, UpdateSlice

# LLVM takes more than linear time over one long kernel.
_MOST_MAPS = 96
# Each view may make indices more intricate, and each branch nests the code.
_DEEPEST = 6
# A row must be this long for work that is done once a row, and so on one lane, not to matter.
_SHORTEST_ROW = 16


def result(dtype: str) -> Expr:
    """In an epilogue, the anchor's own result."""
    return ix.intern("result", (), dtype)


@dataclass(frozen=True, eq=False)
class FusedKernel:
    """For each element of `domain`, `output[address + offset] = body`. Loads have flat addresses.

    With an anchor, the domain is the anchor's shape, and its inputs come first.
    """

    anchor: Anchor | None
    domain: Shape
    body: Expr
    address: Index
    offset: Index
    inputs: tuple[Node, ...]
    output: Node
    names: tuple[str, ...]
    # The body's loads before they were flattened: of nodes, with an index for each axis.
    reads: tuple[Expr, ...] = ()

    @property
    def is_copy(self) -> bool:
        """Whether each element has the same address in its output as in its one input."""
        return not self.anchor and self.body.op == "load" and self.body.args == (self.address + self.offset,)


@dataclass(eq=False)
class _Root:
    output: Node
    domain: Shape
    address: Index
    names: list[str]
    body: Expr = scalar.TRUE
    # Load -> what the inlined node gives there.
    inlined: dict[Expr, Expr] = field(default_factory=dict)
    reads: list[Expr] = field(default_factory=list)
    maps: int = 0
    axis_names: Iterator[int] = field(default_factory=count)


@dataclass(frozen=True)
class _Use:
    root: _Root
    load: Expr
    nest: tuple[Expr, ...]  # the loops around it, outermost first
    guards: tuple[tuple[Expr, int], ...]  # the branches that it is in
    views: int = 0  # that it reads through


def fuse(nodes: Graph) -> list[FusedKernel | Effect]:
    """The kernels and effects, in an order in which they can run."""
    uses: dict[Node, dict[_Use, None]] = defaultdict(dict)
    stored: set[Node] = set()
    roots: dict[Node, list[_Root]] = {}
    for node in reversed(nodes):
        if isinstance(node, Reshape):
            _pass_through(node, uses, stored)
        elif isinstance(node, Map) and node not in stored and _inlines(node, list(uses[node])):
            for use in uses.pop(node):
                use.root.inlined[use.load] = _instantiate(node, use, uses)
        elif isinstance(node, Map | Concat | Overwrite | UpdateSlice):
            roots[node] = [_start(node, part, address, uses) for part, address in _parts(node)]
        else:
            stored.update(node.inputs)

    kernels: dict[Node, list[FusedKernel | Effect]] = {}
    for node in nodes:
        if isinstance(node, Effect):
            kernels[node] = [node]
        elif isinstance(node, Anchor):
            address = nests.flatten(nests.positions(node.shape), node.shape)
            kernels[node] = [_kernel(node, _Root(node, node.shape, address, [], result(node.dtype)))]
        elif node in roots:
            kernels[node] = []
            for root in roots[node]:
                root.body = _expand(root)
                anchor = _absorb(root, uses, stored)
                kernels[node].append(_kernel(anchor, root))
                if anchor:
                    del kernels[anchor]
    return [kernel for group in kernels.values() for kernel in group]


def _parts(node: Map | Concat | Overwrite | UpdateSlice) -> Iterator[tuple[Map, Index]]:
    if isinstance(node, Map):
        yield node, nests.flatten(nests.positions(node.shape), node.shape)
    elif isinstance(node, UpdateSlice):
        yield _placed(node, node.inputs[1], node.offsets, (1,) * len(node.shape))
    else:
        steps = node.steps if isinstance(node, Concat) else (1,) * len(node.shape)
        for part, offsets in zip(node.inputs, node.offsets, strict=True):
            yield _placed(node, part, offsets, steps)


def _placed(whole: Node, part: Node, offsets: Shape, steps: Shape) -> tuple[Map, Index]:
    at = nests.positions(part.shape)
    places = [i * step + offset for i, step, offset in zip(at, steps, offsets, strict=True)]
    copy = Map(part.shape, part.dtype, (part,), scalar.load(0, at, part.dtype), names=whole.names)
    return copy, nests.flatten(places, whole.shape)


def _start(output: Node, node: Map, address: Index, uses: dict[Node, dict[_Use, None]]) -> _Root:
    root, at = _Root(output, node.shape, address, []), nests.positions(node.shape)
    root.body = _instantiate(
        node, _Use(root, scalar.load(node, at, node.dtype), tuple(nests.axes_among(at)), ()), uses
    )
    return root


def _pass_through(node: Reshape, uses: dict[Node, dict[_Use, None]], stored: set[Node]) -> None:
    (source,) = node.inputs
    if node in stored:
        stored.add(source)
    for use in uses.pop(node, {}):
        load = scalar.load(source, nests.reindex(use.load.args, node.shape, source.shape), node.dtype)
        use.root.inlined[use.load] = load
        uses[source][replace(use, load=load)] = None


def _inlines(node: Map, uses: list[_Use]) -> bool:
    if any(use.root.maps >= _MOST_MAPS or max(use.views, len(use.guards)) >= _DEEPEST for use in uses):
        return False
    if _is_free(node.body):
        return True
    if len({(use.root, use.load, use.guards) for use in uses}) != 1:
        return False
    if any(value.op == "reduce" for value in ix.walk(node.body)):
        return all(_reduces_once(node, use) for use in uses)
    return not any(_repeats(node, use) for use in uses)


@lru_cache(maxsize=4096)
def _is_free(body: Expr) -> bool:
    while body.op in ("cast", "reinterpret"):
        body = body.args[0]
    return body.op == "const" or (body.op == "load" and len(scalar.loads(body)) == 1)


def _evaluated_in(use: _Use) -> tuple[Expr, ...]:
    """The loops that are left around a value once it is hoisted out of those it does not depend on."""
    depth = max((k + 1 for k, axis in enumerate(use.nest) if axis in use.load.axes), default=0)
    row = ix.product(map(ix.extent, use.nest[depth:]))
    return use.nest[:depth] if ix.estimate(row) >= _SHORTEST_ROW else use.nest


def _repeats(node: Map, use: _Use) -> bool:
    evaluations = ix.product(map(ix.extent, _evaluated_in(use)))
    if isinstance(evaluations, int) and isinstance(node.size, int):
        return evaluations > 1.3 * node.size
    return ix.estimate(evaluations) > 1.3 * ix.estimate(node.size) or len(scalar.loads(use.load)) > 1


def _reduces_once(node: Map, use: _Use) -> bool:
    """Whether the reader visits each element just once, and leaves the kernel rows to share among threads."""
    nest, axes = _evaluated_in(use), nests.axes_among(use.load.args)
    plain = all(index.op == "axis" for index in axes) and len(set(axes)) == len(axes)
    return plain and set(axes) == set(nest) and not use.guards and (bool(nest) or not use.nest)


def _instantiate(node: Map, use: _Use, uses: dict[Node, dict[_Use, None]]) -> Expr:
    """The node's body at the place where it is read. Records what that reads in turn."""
    root = use.root
    root.maps += not _is_free(node.body)
    root.names.extend(node.names)
    mapping = nests.at(node.shape, use.load.args)
    for value in ix.walk(node.body):
        for axis in value.args[1:] if value.op == "reduce" else ():
            mapping[axis] = ix.axis(("inner", next(root.axis_names)), ix.extent(axis))
    body = scalar.replace_loads(
        node.body, lambda load: scalar.load(node.inputs[load.data], load.args, load.dtype)
    )
    done = scalar.substitutions([body], mapping)
    nest = use.nest if _is_free(node.body) else _evaluated_in(use)
    views = use.views + graph.is_view(node)
    for load, inner, guards in _reads(body):
        branches = tuple((done.get(c, c), side) for c, side in guards if done.get(c, c).op != "const")
        around = nest + tuple(done[axis] for axis in inner)
        uses[load.data][_Use(root, done.get(load, load), around, use.guards + branches, views)] = None
    return scalar.as_value(done.get(body, body))


def _reads(body: Expr) -> list[tuple[Expr, tuple[Expr, ...], tuple[tuple[Expr, int], ...]]]:
    """Each load, with the reductions' axes and the branches that it is in."""
    stack: list[tuple[Expr, tuple[Expr, ...], tuple[tuple[Expr, int], ...]]] = [(body, (), ())]
    seen = dict.fromkeys(stack)
    while stack:
        value, inner, guards = stack.pop()
        for place, arg in enumerate(ix.children(value)):
            deeper = inner + value.args[1:] if value.op == "reduce" else inner
            branches = (*guards, (value.args[0], place)) if value.op == "guard" and place else guards
            # Below a few branches the exact ones no longer matter, and there could be very many.
            entry = (arg, deeper, branches[:4])
            if isinstance(arg, Expr) and entry not in seen:
                seen[entry] = None
                stack.append(entry)
    return [entry for entry in seen if entry[0].op == "load"]


def _expand(root: _Root) -> Expr:
    """The root's body with all that is inlined put in, and flat addresses."""

    def operands(value: Expr) -> tuple[Index, ...]:
        return (root.inlined[value],) if value in root.inlined else tuple(ix.children(value))

    done: dict[Index, Index] = {}
    for value in ix.walk(root.body, into=operands):
        args = tuple(done.get(arg, arg) for arg in operands(value))
        if value in root.inlined:
            done[value] = args[0]
        elif value.op == "load":
            root.reads.append(scalar.load(value.data, map(scalar.as_index, args), value.dtype))
            address = nests.flatten(root.reads[-1].args, value.data.shape)
            done[value] = scalar.load(value.data, [address], value.dtype)
        elif args != operands(value):
            done[value] = scalar.rebuild(value, args)
    return scalar.as_value(done.get(root.body, root.body))


def _absorb(root: _Root, uses: dict[Node, dict[_Use, None]], stored: set[Node]) -> Anchor | None:
    """Make the root the epilogue of an anchor that only it reads, if there is one."""
    if any(value.op == "reduce" for value in ix.walk(root.body)):
        return None
    reads = scalar.loads(root.body)
    for load in reversed(reads):
        anchor = load.data
        if not isinstance(anchor, Anchor) or anchor in stored or sum(x.data is anchor for x in reads) > 1:
            continue
        if any(use.root is not root for use in uses[anchor]):
            continue
        body = scalar.substitute(root.body, {load: result(anchor.dtype)})
        axes = nests.axes_among(nests.positions(root.domain))
        axes, (source, body, address) = nests.split(axes, [load.args[0], body, root.address])
        position = nests.flatten(nests.positions(anchor.shape), anchor.shape)
        if (mapping := nests.invert(source, axes, position, anchor.size)) is not None:
            body, address = (
                scalar.as_value(scalar.substitute(body, mapping)),
                scalar.substitute(address, mapping),
            )
            if anchor.accepts(body, address):
                root.domain, root.body, root.address = anchor.shape, body, address
                return anchor
    return None


def _kernel(anchor: Anchor | None, root: _Root) -> FusedKernel:
    body, inputs = graph.number_loads(root.body, [graph.storage(x) for x in anchor.inputs] if anchor else ())
    offset = scalar.substitute(root.address, dict.fromkeys(ix.axes_in(root.address), 0))
    names = tuple(dict.fromkeys([*(anchor.names if anchor else ()), *reversed(root.names)]))
    return FusedKernel(
        anchor,
        root.domain,
        body,
        root.address - offset,
        offset,
        inputs,
        root.output,
        names,
        tuple(root.reads),
    )
