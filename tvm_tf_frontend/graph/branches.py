"""Rewrites TF1 conditionals (Switch and Merge) to If and Case nodes.

Nodes whose paths start with the same test share an If where they can. Where they cannot, as when a
gradient reads the inside of the conditional that it differentiates, values cross from the earlier
If to the later in Optionals, as they do in TF2.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import islice

from .batches import batch
from .edit import by_name, dtype_of, redirect, scope_of, typed, unique
from .functional import structured
from .guards import FORKS, Guarded, Path, Test, guard
from .ir import Graph, Node, Ref
from .order import MERGES, dependencies, sort

Finish = Callable[[Graph], Graph]


def lift_branches(graph: Graph, finish: Finish) -> Graph:
    """Replace the conditionals of a graph that has no TF1 loops. `finish` prepares each branch."""
    if not any(
        node.op in FORKS or node.op in MERGES or node.op == "ControlTrigger" for node in graph.nodes.values()
    ):
        return graph
    return _Level(*guard(graph), finish).nest()


class _Level:
    """Turns the first test of every path into Ifs, and leaves the other tests to their branches."""

    def __init__(self, guarded: Guarded, shell: Graph, finish: Finish) -> None:
        self.guarded, self.shell, self.finish = guarded, shell, finish
        self.tests = {name: test for name in guarded.nodes if (test := next(guarded.tests(name), None))}
        self.effects = set(shell.effects)
        self.optionals: dict[Ref, Ref] = {}
        self.owners: dict[str, _Conditional] = {}

    def nest(self) -> Graph:
        conditionals = [_Conditional(self, members[::-1]) for members in batch(self._readers(), self.tests)]
        self.owners = {name: owner for owner in conditionals for name in owner.members}
        for name, node in self.guarded.nodes.items():
            # What is waited for from outside its If has to run in it.
            owner = self.owners.get(name)
            self.effects.update(other for other in node.controls if self.owners.get(other) is not owner)
        # Last first: a later If adds results to the earlier ones.
        built = {owner.place(): owner.build() for owner in conditionals}
        ports = {Ref(name): Ref(c.name, port) for c in conditionals for port, name in enumerate(c.results())}
        aliases: dict[Ref, Ref] = {}
        nodes = []
        for name, node in self.guarded.nodes.items():
            if node.inputs and node.inputs[0] in ports:
                aliases[Ref(name)] = ports[node.inputs[0]]  # The copy of a choice has done its work.
            elif name in built or name not in self.owners:
                nodes.append(built.get(name, node))
        nodes = [replace(node, controls=unique(map(self._outer_name, node.controls))) for node in nodes]
        effects = unique(self._outer_name(name) for name in self.guarded.nodes if name in self.effects)
        outputs = tuple(aliases.get(ref, ref) for ref in self.shell.outputs)
        nested = by_name(redirect(node, aliases) for node in nodes)
        return sort(replace(self.shell, nodes=nested, outputs=outputs, effects=effects))

    def _readers(self) -> dict[str, list[str]]:
        """The graph backwards, so that a node joins the last If that it can: the one that needs it."""
        readers: dict[str, list[str]] = {name: [] for name in reversed(self.guarded.nodes)}
        for name, node in self.guarded.nodes.items():
            for source in unique(
                [*dependencies(node), *(test.ref.node for test in self.guarded.tests(name))]
            ):
                readers[source].append(name)
        return readers

    def _outer_name(self, name: str) -> str:
        return self.owners[name].name if name in self.owners else name

    def optional(self, ref: Ref) -> Ref:
        """Make the If that computes `ref` return it."""
        if ref not in self.optionals:
            count = len(self.guarded.nodes)
            self.optionals[ref] = self.guarded.optional(ref, self.guarded.paths[ref.node])
            added = list(islice(reversed(self.guarded.nodes), len(self.guarded.nodes) - count))
            owner = self.owners[ref.node]
            for name in reversed(added[1:]):
                self.owners[name] = owner
                owner.members.append(name)
        return self.optionals[ref]


class _Conditional:
    """One If or Case."""

    def __init__(self, level: _Level, members: list[str]) -> None:
        self.level, self.members = level, members
        self.test = level.tests[members[0]]
        self.name = level.guarded.names.fresh(scope_of(members) or "cond")
        self.arguments: dict[Ref, Node] = {}
        self.controls: list[str] = []

    def results(self) -> list[str]:
        return [name for name in self.members if not self.level.guarded.paths[name]]

    def place(self) -> str:
        """The member whose position in the graph the If takes."""
        return next(iter(self.results()), self.members[-1])

    def build(self) -> Node:
        guarded = self.level.guarded
        branches = [_Branch(self, way) for way in range(self.test.ways)]
        for name in self.members:
            if path := guarded.paths[name]:
                branches[path[0][1]].take(name)
        results = [guarded.nodes[name] for name in self.results()]
        outputs = [tuple(branch.read(node.inputs[branch.way]) for node in results) for branch in branches]
        graphs = [branch.close(refs) for branch, refs in zip(branches, outputs, strict=True)]
        return structured(self.name, self.test.op, [self.test.ref, *self.arguments], graphs, self.controls)

    def argument(self, ref: Ref) -> Ref:
        if ref not in self.arguments:
            guarded = self.level.guarded
            name = guarded.names.fresh(f"{self.name}/{ref.node.rpartition('/')[2]}")
            self.arguments[ref] = typed(name, "_Arg", dtype_of(guarded.nodes, ref))
        return Ref(self.arguments[ref].name)


class _Branch:
    """One way of a conditional: its nodes, with what they read from outside made local."""

    def __init__(self, owner: _Conditional, way: int) -> None:
        self.owner, self.way = owner, way
        self.outer = owner.level.guarded
        self.inner = Guarded(self.outer.names)
        self.locals: dict[Ref, Ref] = {}

    def take(self, name: str) -> None:
        node, owners = self.outer.nodes[name], self.owner.level.owners
        self.owner.controls += (other for other in node.controls if owners.get(other) is not self.owner)
        controls = tuple(other for other in node.controls if other in self.inner.nodes)
        node = replace(node, inputs=tuple(map(self.read, node.inputs)), controls=controls)
        test = self.outer.choices.get(name)
        self.inner.add(node, self._path(self.outer.paths[name]), test and self._test(test))

    def read(self, ref: Ref) -> Ref:
        if ref.node in self.inner.nodes:
            return ref
        if ref not in self.locals:
            self.locals[ref] = self._import(ref)
        return self.locals[ref]

    def _import(self, ref: Ref) -> Ref:
        node, path = self.outer.nodes[ref.node], self.outer.paths[ref.node]
        if not path:
            return self.owner.argument(ref)
        if node.op == "Const":
            return self.inner.add_new(replace(node, controls=()), ())
        optional = self.owner.argument(self.owner.level.optional(ref))
        return self.inner.add_new(self.outer.unwrap(ref, optional), self._path(path))

    def _test(self, test: Test) -> Test:
        return test._replace(ref=self.read(test.ref))

    def _path(self, path: Path) -> Path:
        return tuple((self._test(test), way) for test, way in path if test != self.owner.test)

    def close(self, outputs: tuple[Ref, ...]) -> Graph:
        level, arguments = self.owner.level, by_name(self.owner.arguments.values())
        self.inner.nodes = arguments | self.inner.nodes
        self.inner.paths |= dict.fromkeys(arguments, ())
        effects = tuple(name for name in self.inner.nodes if name in level.effects)
        shell = Graph({}, tuple(arguments), outputs, effects)
        return level.finish(_Level(self.inner, shell, level.finish).nest())
