"""Says under which conditions each node of a TF1 graph runs, and so does away with Switch and Merge.

A Switch adds a test to the path of whatever reads it, other nodes join the paths of their inputs,
and a Merge becomes choices among its inputs by the tests on which their paths differ.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..errors import GraphError, UnsupportedError
from .edit import Names, constant, dtype_of, no_op, typed, unique
from .ir import DType, Graph, Node, Ref, Shape
from .limits import check_nesting
from .order import MERGES, SWITCHES
from .refs import is_ref

FORKS = SWITCHES | {"_SwitchN"}


class Test(NamedTuple):
    """A tensor that picks one of several ways: a predicate for an "If", an index for a "Case"."""

    ref: Ref
    op: str = "If"
    ways: int = 2


# The way that each test must take for a node to run. A test comes after those that it needs itself.
Path = tuple[tuple[Test, int], ...]


class Guarded:
    """Nodes in execution order, each with its path. A *choice* has one input for each way of a test."""

    def __init__(self, names: Names) -> None:
        self.names = names
        self.nodes: dict[str, Node] = {}
        self.paths: dict[str, Path] = {}
        self.choices: dict[str, Test] = {}

    def add(self, node: Node, path: Path, test: Test | None = None) -> Ref:
        check_nesting(len(path), node.name)
        self.nodes[node.name], self.paths[node.name] = node, path
        if test:
            self.choices[node.name] = test
        return Ref(node.name)

    def add_new(self, node: Node, path: Path) -> Ref:
        return self.add(replace(node, name=self.names.fresh(node.name)), path)

    def tests(self, name: str) -> Iterator[Test]:
        yield from (test for test, _ in self.paths[name])
        if name in self.choices:
            yield self.choices[name]

    def choose(self, name: str, test: Test, inputs: Sequence[Ref], path: Path) -> Ref:
        dtype = dtype_of(self.nodes, inputs[0])
        choice = self.add(typed(self.names.fresh(f"{name}/choice"), "_Choice", dtype, inputs), path, test)
        # The choice is part of its If. This copy is not, which keeps its readers out of that If.
        return self.add_new(typed(f"{name}/chosen", "Identity", dtype, [choice]), path)

    def surface(self, value: Node, path: Path, otherwise: Node, common: Path = ()) -> Ref:
        """A tensor on the path `common`: `value` where the rest of `path` is taken, or else `otherwise`."""
        path = join([common, path]) or ()
        ref = self.add_new(value, path)
        for depth in reversed(range(len(common), len(path))):
            above, (test, taken) = path[:depth], path[depth]
            inputs = [
                ref if way == taken else self.add_new(otherwise, (*above, (test, way)))
                for way in range(test.ways)
            ]
            ref = self.choose(value.name, test, inputs, above)
        return ref

    def optional(self, ref: Ref, path: Path, common: Path = ()) -> Ref:
        """An Optional that holds `ref` where `path` is taken. `unwrap` gets the value back."""
        attrs = {"Toutput_types": (self._dtype(ref),)}
        some = Node(f"{ref.node}/some", "OptionalFromValue", (ref,), attrs, dtypes=("variant",))
        return self.surface(some, path, Node(f"{ref.node}/none", "OptionalNone", dtypes=("variant",)), common)

    def unwrap(self, ref: Ref, optional: Ref, controls: tuple[str, ...] = ()) -> Node:
        dtype = self._dtype(ref)
        attrs = {"output_types": (dtype,), "output_shapes": (Shape(None),)}
        return Node(f"{ref.node}/value", "OptionalGetValue", (optional,), attrs, controls, (str(dtype),))

    def _dtype(self, ref: Ref) -> DType:
        if dtype := dtype_of(self.nodes, ref):
            return DType(dtype)
        raise UnsupportedError(
            f"Node '{ref.node}' ({self.nodes[ref.node].op}) is read outside its branch, and its type is "
            "unknown because the op is not registered. Load its library with tf.load_op_library first."
        )


def join(paths: Iterable[Path | None]) -> Path | None:
    """The path on which all of `paths` are taken, or None if there is none."""
    ways: dict[Test, int] = {}
    for path in paths:
        if path is None or any(ways.setdefault(test, way) != way for test, way in path):
            return None
    return tuple(ways.items())


def guard(graph: Graph) -> tuple[Guarded, Graph]:
    """The graph's nodes with their paths, and its inputs, outputs and effects in terms of them."""
    walk = _Walk(graph)
    for node in graph.nodes.values():
        walk.visit(node)
    outputs = tuple(walk.fetch(ref) for ref in graph.outputs)
    effects = walk.controls(graph.effects, graph.outputs)
    return walk.out, replace(graph, nodes={}, outputs=outputs, effects=effects)


class _Arm(NamedTuple):
    """An input of a Merge that can be alive."""

    position: int
    ref: Ref
    path: Path


_Tree = _Arm | tuple[Test, list["_Tree"]]


class _Walk:
    def __init__(self, graph: Graph) -> None:
        self.source = graph.nodes
        self.out = Guarded(Names(graph.nodes))
        # A tensor or a node with no path never runs.
        self.ports: dict[Ref, Path | None] = {}
        self.runs: dict[str, Path] = {}
        self.aliases: dict[Ref, Ref] = {}
        # What the readers of a Switch have to wait for, now that it is gone.
        self.waits: dict[str, tuple[str, ...]] = {}
        self.read = {*graph.outputs, *(ref for node in graph.nodes.values() for ref in node.inputs)}

    def path(self, ref: Ref) -> Path | None:
        return self.ports[ref] if ref in self.ports else self.runs.get(ref.node)

    def value(self, ref: Ref) -> Ref:
        return self.aliases.get(ref, ref)

    def controls(self, names: Iterable[str], inputs: Iterable[Ref]) -> tuple[str, ...]:
        found = [name for ref in inputs for name in self.waits.get(ref.node, ())]
        for name in names:
            if name in self.waits:
                found += [*self.waits[name], self.value(self.source[name].inputs[0]).node]
            elif name in self.runs:
                found.append(name)
        return unique(found)

    def visit(self, node: Node) -> None:
        if node.op in MERGES:
            return self._merge(node)
        controls = self.controls(node.controls, node.inputs)
        if node.op == "ControlTrigger":
            return self._keep(no_op(node.name, controls), ())
        path = join([*map(self.path, node.inputs), *map(self.runs.get, node.controls)])
        if path is None:
            return None
        if node.op in FORKS:
            return self._fork(node, path, controls)
        return self._keep(replace(node, inputs=tuple(map(self.value, node.inputs)), controls=controls), path)

    def _keep(self, node: Node, path: Path) -> None:
        self.runs[node.name] = path
        self.out.add(node, path)

    def _fork(self, node: Node, path: Path, controls: tuple[str, ...]) -> None:
        # Copies of one predicate are one test.
        ref = self.value(node.inputs[1])
        while (copy := self.out.nodes[ref.node]).op == "Identity" and not is_ref(
            self.out.nodes, copy.inputs[0]
        ):
            ref, controls = copy.inputs[0], controls + copy.controls
        test = Test(ref, "Case", node.attrs["num_outs"]) if node.op == "_SwitchN" else Test(ref)
        known = self._known_way(test)
        self.runs[node.name], self.waits[node.name] = path, unique(controls)
        for way in range(test.ways):
            taken = join([path, ((test, way),)]) if known is None else path if way == known else None
            self.ports[Ref(node.name, way)] = taken
            self.aliases[Ref(node.name, way)] = self.value(node.inputs[0])

    def _known_way(self, test: Test) -> int | None:
        source = self.out.nodes[test.ref.node]
        if source.op != "Const" or source.attrs["value"].size != 1:
            return None
        way = int(source.attrs["value"].item())
        return way if 0 <= way < test.ways else test.ways - 1

    def _merge(self, node: Node) -> None:
        arms: dict[tuple[Ref, Path], _Arm] = {}
        for position, ref in enumerate(node.inputs):
            if (path := self.path(ref)) is not None:
                arms.setdefault((self.value(ref), path), _Arm(position, self.value(ref), path))
        if not arms:
            return
        first, *others = arms.values()
        path = tuple(step for step in first.path if all(step in arm.path for arm in others))
        if (tree := _decision_tree([first, *others], path)) is None:
            tree, path = self._decide_at_run_time(node, [first, *others], path)
        value = self._choose(node.name, tree, path, lambda arm, _: arm.ref)
        controls = self.controls(node.controls, node.inputs)
        self._keep(
            typed(node.name, "Identity", dtype_of(self.source, Ref(node.name)), [value], controls), path
        )
        if Ref(node.name, 1) in self.read:

            def position_of(arm: _Arm, where: Path) -> Ref:
                return self.out.add_new(constant(f"{node.name}/value_index", arm.position, "int32"), where)

            self.aliases[Ref(node.name, 1)] = self._choose(node.name, tree, path, position_of)

    def _choose(self, name: str, tree: _Tree, path: Path, leaf: Callable[[_Arm, Path], Ref]) -> Ref:
        if isinstance(tree, _Arm):
            return leaf(tree, path)
        test, subtrees = tree
        inputs = [self._choose(name, sub, (*path, (test, way)), leaf) for way, sub in enumerate(subtrees)]
        return self.out.choose(name, test, inputs, path)

    def _decide_at_run_time(self, node: Node, arms: list[_Arm], common: Path) -> tuple[_Tree, Path]:
        """For inputs that no tree of tests tells apart: count those alive, and pick by their index."""

        def total(label: str, weights: Iterable[int]) -> Ref:
            name = f"{node.name}/{label}"
            terms = tuple(
                self.out.surface(
                    constant(name, weight, "int32"), arm.path, constant(name, 0, "int32"), common
                )
                for arm, weight in zip(arms, weights, strict=True)
            )
            attrs = {"T": DType("int32"), "N": len(terms)}
            return self.out.add_new(Node(name, "AddN", terms, attrs, dtypes=("int32",)), common)

        def count_is(op: str) -> Ref:
            one = self.out.add_new(constant(f"{node.name}/one", 1, "int32"), common)
            compare = Node(f"{node.name}/{op}", op, (count, one), {"T": DType("int32")}, dtypes=("bool",))
            return self.out.add_new(compare, common)

        count = total("alive", [1] * len(arms))
        message = f"Merge '{node.name}' has several live inputs, so TensorFlow's answer depends on timing."
        checked = self._assert(node.name, count_is("LessEqual"), message, common)
        path = (*common, (Test(count_is("GreaterEqual")), 1))
        test = Test(total("index", range(len(arms))), "Case", len(arms))
        leaves: list[_Tree] = []
        for way, arm in enumerate(arms):
            unwrapped = self.out.unwrap(arm.ref, self.out.optional(arm.ref, arm.path, common), (checked,))
            leaves.append(arm._replace(ref=self.out.add_new(unwrapped, (*path, (test, way)))))
        return (test, leaves), path

    def _assert(self, name: str, condition: Ref, message: str, path: Path) -> str:
        text = self.out.add_new(constant(f"{name}/message", message.encode(), "string"), path)
        attrs = {"T": (DType("string"),), "summarize": 3}
        check = Node(f"{name}/Assert", "Assert", (condition, text), attrs, dtypes=(), stateful=True)
        return self.out.add_new(check, path).node

    def fetch(self, ref: Ref) -> Ref:
        """An output. As in TensorFlow, it is an error if its branch is not taken."""
        path, value = self.path(ref), self.value(ref)
        if path is None:
            raise GraphError(f"Output '{ref}' is in a branch that is never taken. Name another output.")
        if not path:
            return value
        name = f"{ref.node}/alive"
        alive = self.out.surface(constant(name, True, "bool"), path, constant(name, False, "bool"))
        checked = self._assert(ref.node, alive, f"Output '{ref}' is in a branch that was not taken.", ())
        return self.out.add_new(self.out.unwrap(value, self.out.optional(value, path), (checked,)), ())


def _decision_tree(arms: list[_Arm], path: Path) -> _Tree | None:
    """Tests that lead from `path` to exactly one arm whichever way they go, if there are such."""
    if not arms:
        return None
    ways = [{test: way for test, way in arm.path if (test, way) not in path} for arm in arms]
    if len(arms) == 1 and not ways[0]:
        return arms[0]
    test = next((test for test in ways[0] if all(test in other for other in ways)), None)
    if test is None:
        return None
    subtrees = []
    for way in range(test.ways):
        taken = [arm for arm, own in zip(arms, ways, strict=True) if own[test] == way]
        if (subtree := _decision_tree(taken, (*path, (test, way)))) is None:
            return None
        subtrees.append(subtree)
    return test, subtrees
