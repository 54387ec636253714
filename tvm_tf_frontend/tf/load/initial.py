"""The values that variables and tables start with.

TensorFlow gets them by running the model's restore and init ops, which could do anything. We only
read those ops: we note which write to what, and work out a written value when it is needed.
"""

import functools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context

from ...errors import GraphError, LoadError, UnsupportedError
from ...graph.edit import no_op
from ...graph.effects import has_effect
from ...graph.inline import CALLS
from ...graph.ir import Graph, Node, Ref
from ...graph.order import ancestors, sort, validate
from ...graph.tables import MUTABLE_TABLES, STATIC_TABLES
from ..ops import evaluate
from ..proto.decode import Nodes, parse_ref
from ..values import as_array, as_tensor, error_text, memory_size
from .checkpoint import Checkpoint
from .program import Program

VARIABLES = frozenset({"VarHandleOp", "VariableV2", "Variable"})
# What a model may change, and several nodes may stand for.
STATEFUL = VARIABLES | MUTABLE_TABLES
_FROM_FILE = frozenset({"InitializeTableFromTextFile", "InitializeTableFromTextFileV2"})
TABLE_INITIALISERS = _FROM_FILE | {
    "InitializeTable",
    "InitializeTableV2",
    "LookupTableImport",
    "LookupTableImportV2",
}
_ASSIGNS = frozenset({"Assign", "AssignVariableOp"})
_UPDATES = {
    "AssignAdd": np.add,
    "AssignAddVariableOp": np.add,
    "AssignSub": np.subtract,
    "AssignSubVariableOp": np.subtract,
}
_RESTORES = frozenset({"RestoreV2", "Restore", "RestoreSlice"})
_COPIES = frozenset({"Identity", "RefIdentity", "IdentityN", "ReadVariableOp", "Snapshot"})
_IS_INITIALISED = frozenset({"IsVariableInitialized", "VarIsInitializedOp"})
# The shared name with which TensorFlow asks for a resource that is not shared.
_ANONYMOUS = "cd2c89b7-88b7-44c8-ad83-06c2a9158347"

# An attribute by which a variable that no saver restores names its value in the checkpoint.
CHECKPOINT_KEY = "_checkpoint_key"

ResourceKey = tuple[bool, str, str, str]


def resource_key(node: Node, function: str = "") -> ResourceKey:
    """Equal for the nodes that stand for one variable or one table. `function` is where the node is."""
    shared = node.attrs.get("shared_name", "").replace(_ANONYMOUS, "")
    owner = "" if shared or node.attrs.get("use_node_name_sharing") else function
    return node.op in VARIABLES, node.attrs.get("container", ""), owner, shared or node.name


def variable_initialisers(protos: Mapping[str, Any]) -> list[str]:
    """The assignments that `tf.Variable` made, and those that an `init` op groups."""
    inits = (p for name, p in protos.items() if p.op == "NoOp" and re.search(r"(^|/)init(_\w+)?$", name))
    grouped = {text.removeprefix("^") for proto in inits for text in proto.input}
    return [
        name
        for name, proto in protos.items()
        if proto.op in _ASSIGNS
        and proto.input
        and (name in grouped or name == f"{parse_ref(proto.input[0]).node}/Assign")
    ]


@dataclass(eq=False)
class _Scope:
    """The top level, or one call of a function."""

    nodes: Mapping[str, Node]
    function: str = ""
    arguments: Mapping[str, "_Tensor"] = field(default_factory=dict)
    callees: dict[str, "_Scope"] = field(default_factory=dict)

    def enter(self, call: Node, body: Graph, operands: Iterable[Ref]) -> "_Scope":
        if call.name not in self.callees:
            arguments = dict(zip(body.inputs, (_Tensor(self, ref) for ref in operands), strict=False))
            self.callees[call.name] = _Scope(body.nodes, body.name, arguments)
        return self.callees[call.name]


class _Tensor(NamedTuple):
    scope: _Scope
    ref: Ref

    @property
    def node(self) -> Node:
        if self.ref.node not in self.scope.nodes:
            raise GraphError(f"An initialiser reads '{self.ref.node}', which is not in the graph.")
        return self.scope.nodes[self.ref.node]

    @property
    def resource(self) -> "_Resource":
        return _Resource(self.node, self.scope.function)

    def operand(self, index: int) -> "_Tensor":
        return _Tensor(self.scope, self.node.inputs[index])


class _Resource(NamedTuple):
    node: Node
    function: str

    @property
    def key(self) -> ResourceKey:
        return resource_key(self.node, self.function)


class _Write(NamedTuple):
    time: int
    target: _Resource
    # The node that writes, as its first output.
    at: _Tensor
    # Whether the source says that it runs, rather than we having found it.
    certain: bool


class InitialValues:
    def __init__(self, program: Program):
        self._program = program
        self._checkpoint = Checkpoint(program.checkpoint) if program.checkpoint else None
        self._variables: dict[tuple[ResourceKey, int], np.ndarray | None] = {}
        self._tables: dict[ResourceKey, dict[str, np.ndarray]] = {}

    def attach(self, node: Node, function: str) -> Node:
        """Give a variable or table its value, and retire an initialiser whose work that does."""
        if not function and node.name in self._program.replacements:
            return self._program.replacements[node.name]
        if node.op in VARIABLES:
            value = self._variable(_Resource(node, function), len(self._writes))
            return node if value is None else replace(node, attrs={**node.attrs, "_value": value})
        if node.op in STATIC_TABLES or node.op in MUTABLE_TABLES:
            return replace(node, attrs={**node.attrs, **self._table(_Resource(node, function))})
        if node.op in TABLE_INITIALISERS:
            own = [w for w in self._writes if (w.at.scope.function, w.at.ref.node) == (function, node.name)]
            if own and all(w.target.node.op in STATIC_TABLES and self._table(w.target) for w in own):
                return no_op(node.name, node.controls)
        return node

    @functools.cached_property
    def _writes(self) -> list[_Write]:
        """Everything that loading writes, in order."""
        program = self._program
        nodes = Nodes(
            program.graph_def,
            lambda node, function: node if function else program.replacements.get(node.name, node),
        )
        top = _Scope(nodes)
        guessed = variable_initialisers(nodes.protos) if program.init_ops is None else []
        restores = [program.saver.restore_op_name] if program.checkpoint and program.saver else []
        found = [(at, False) for name in guessed for at in _effects(top, [name])]
        for name in table_initialisers(nodes):
            found += [(at, False) for at in _effects(top, [name]) if _fills_static_table(at)]
        for root in [*restores, *(program.init_ops or ())]:
            found += [(at, True) for at in _effects(top, _in_order(nodes, parse_ref(root).node))]
        targets = ((_origin(at.operand(0)).resource, at, certain) for at, certain in found if at.node.inputs)
        return [_Write(time, *write) for time, write in enumerate(targets)]

    @functools.cached_property
    def _histories(self) -> dict[ResourceKey, list[_Write]]:
        histories: dict[ResourceKey, list[_Write]] = {}
        for write in self._writes:
            histories.setdefault(write.target.key, []).append(write)
        return histories

    def _variable(self, variable: _Resource, time: int) -> np.ndarray | None:
        """The variable's value after the writes before `time`."""
        history = [write for write in self._histories.get(variable.key, ()) if write.time < time]
        key = variable.key, len(history)
        if key not in self._variables:
            self._variables[key] = self._replay(variable, history)
        return self._variables[key]

    def _replay(self, variable: _Resource, history: list[_Write]) -> np.ndarray | None:
        node = variable.node
        if self._checkpoint and CHECKPOINT_KEY in node.attrs:
            return self._checkpoint.read(node.attrs[CHECKPOINT_KEY])
        if not any(write.certain for write in history):
            # No saver says where the value is, but a checkpoint's keys are usually the variables' names.
            if self._checkpoint and self._program.init_ops is None and node.name in self._checkpoint:
                return self._checkpoint.read(node.name)
            return self._evaluate(history[0].at.operand(1), history[0]) if history else None
        last = history[-1]
        op = last.at.node.op
        value = self._evaluate(last.at.operand(1), last) if op in _ASSIGNS or op in _UPDATES else None
        if op in _UPDATES and value is not None:
            before = self._variable(variable, last.time)
            value = None if before is None else np.asarray(_UPDATES[op](before, value))
        if value is None:
            raise _not_constant("Variable", node, last)
        return value

    def _table(self, table: _Resource) -> dict[str, np.ndarray]:
        """The attributes that hold the table's entries; none if nothing constant fills it."""
        key = table.key
        if key not in self._tables:
            history = self._histories.get(key)
            self._tables[key] = self._entries(table.node, history[-1]) if history else {}
        return self._tables[key]

    def _entries(self, table: Node, write: _Write) -> dict[str, np.ndarray]:
        filler = write.at.node
        operands = [self._evaluate(write.at.operand(i), write) for i in range(1, len(filler.inputs))]
        known = [operand for operand in operands if operand is not None]
        if filler.op not in TABLE_INITIALISERS or len(known) < len(operands):
            if write.certain:
                raise _not_constant("Table", table, write)
            return {}
        if filler.op in _FROM_FILE:
            known = [np.array(os.fsencode(self._asset(filler, os.fsdecode(known[0].item()))), object)]
        keys, values = _fill_table(table, filler, known) if table.op in STATIC_TABLES else known
        return {"_keys": keys, "_values": values}

    def _asset(self, reader: Node, recorded: str) -> Path:
        """The file that a table is filled from. A model on disk may read only from its own folder."""
        folder, path = self._program.folder, Path(os.path.abspath(recorded))
        if folder is None:
            candidates, where = [path], "does not exist"
        else:
            root = folder.path
            places = [path, root / recorded, root / "assets" / path.name, root / path.name]
            candidates = list(filter(folder.holds, places))
            where = f"is not in the model's folder, '{root}', or is a link out of it. Copy the file there"
        for candidate in candidates:
            if candidate.is_file():
                return candidate
        raise LoadError(f"Node '{reader.name}' ({reader.op}) fills a table from '{recorded}', which {where}.")

    def _evaluate(self, wanted: _Tensor, write: _Write) -> np.ndarray | None:
        """The value that a write sees in a tensor. None if it is not the same on every load."""
        values: dict[_Tensor, np.ndarray] = {}
        wanted = _origin(wanted)
        pending, opened = [wanted], set()
        while pending:
            tensor = pending[-1]
            node = tensor.node
            # A restore op's first operand is the checkpoint's path, which we know better.
            first = 1 if node.op in _RESTORES else 0
            operands = [_origin(tensor.operand(i)) for i in range(first, len(node.inputs))]
            if missing := [operand for operand in operands if operand not in values]:
                if tensor in opened:
                    return None  # A loop.
                opened.add(tensor)
                pending += missing
                continue
            value = values.get(tensor)
            if value is None:
                value = self._compute(tensor, [values[operand] for operand in operands], write)
            if value is None:
                return None
            values[pending.pop()] = value
        return values[wanted]

    def _compute(self, tensor: _Tensor, operands: list[np.ndarray], write: _Write) -> np.ndarray | None:
        node, port = tensor.node, tensor.ref.port
        if node.op in VARIABLES:
            return self._variable(tensor.resource, write.time)
        if node.op in _RESTORES:
            if not (write.certain and self._checkpoint):
                return None
            return self._checkpoint.read(*(texts.ravel()[port].decode() for texts in operands))
        results = evaluate(node, operands, elements=memory_size() // 16)
        return None if results is None else results[port]


def _not_constant(kind: str, target: Node, write: _Write) -> UnsupportedError:
    node = write.at.node
    return UnsupportedError(
        f"{kind} '{target.name}' is set on loading by node '{node.name}' ({node.op}), to a value that is "
        "neither constant nor in the checkpoint. Save the model with that value, or cut the graph after "
        "it with `inputs=` (--inputs)."
    )


def _in_order(nodes: Nodes, root: str) -> list[str]:
    """A node and all that it needs, in an order in which they can run."""
    needed = ancestors(nodes, [root])
    graph = Graph({name: nodes[name] for name in nodes if name in needed}, effects=(root,))
    validate(graph)
    return list(sort(graph).nodes)


def _effects(scope: _Scope, names: Iterable[str]) -> Iterator[_Tensor]:
    """Those of the nodes that change something, and of the nodes in the functions that they call."""
    for name in names:
        node = scope.nodes[name]
        if node.op in CALLS:
            body = node.attrs["f"]
            yield from _effects(scope.enter(node, body, node.inputs), sort(body).nodes)
        elif has_effect(node) and node.op not in _RESTORES:
            yield _Tensor(scope, Ref(name))


def _fills_static_table(at: _Tensor) -> bool:
    return at.node.op in TABLE_INITIALISERS and _origin(at.operand(0)).node.op in STATIC_TABLES


def table_initialisers(nodes: Nodes) -> list[str]:
    """The top-level nodes that fill a table, themselves or through calls."""

    def fills(proto: Any) -> bool:
        called = proto.attr["f"].func.name if proto.op in CALLS and "f" in proto.attr else proto.op
        return called in filling

    filling = set(TABLE_INITIALISERS)
    while fresh := {
        name for name, body in nodes.library.items() if name not in filling and any(map(fills, body.node_def))
    }:
        filling |= fresh
    return [name for name, proto in nodes.protos.items() if fills(proto)]


def _origin(tensor: _Tensor) -> _Tensor:
    """Follow a tensor back through copies and calls to the node that makes it."""
    seen = set()
    while tensor not in seen:
        seen.add(tensor)
        scope, node, port = tensor.scope, tensor.node, tensor.ref.port
        if node.name in scope.arguments:
            tensor = scope.arguments[node.name]
        elif node.op in _COPIES:
            tensor = tensor.operand(port)
        elif node.op in CALLS:
            body = node.attrs["f"]
            tensor = _Tensor(scope.enter(node, body, node.inputs), body.outputs[port])
        else:
            tensor = _if_uninitialised(tensor) or tensor
    return tensor


def _if_uninitialised(tensor: _Tensor) -> _Tensor | None:
    """One variable's initialiser reads another as `v if v is initialised else v's initial value`."""
    node = tensor.node
    if node.op in ("If", "StatelessIf") and _origin(tensor.operand(0)).node.op in _IS_INITIALISED:
        body = node.attrs["else_branch"]
        return _Tensor(tensor.scope.enter(node, body, node.inputs[1:]), body.outputs[tensor.ref.port])
    for branch in map(tensor.operand, range(len(node.inputs) if node.op == "Merge" else 0)):
        is_false_side = branch.node.op == "Switch" and branch.ref.port == 0
        if is_false_side and _origin(branch.operand(1)).node.op in _IS_INITIALISED:
            return branch.operand(0)
    return None


def _fill_table(table: Node, filler: Node, operands: list[np.ndarray]) -> list[np.ndarray]:
    """Fill a scratch table, so that files are parsed and repeated keys judged as TensorFlow does it."""
    key_dtype, value_dtype = str(table.attrs["key_dtype"]), str(table.attrs["value_dtype"])
    try:
        with context.eager_mode(), tf.device("/CPU:0"):
            handle = tf.raw_ops.AnonymousHashTable(key_dtype=key_dtype, value_dtype=value_dtype)
            if filler.op in _FROM_FILE:
                names = ("key_index", "value_index", "vocab_size", "delimiter", "offset")
                options = {name: filler.attrs[name] for name in names}
                tf.raw_ops.InitializeTableFromTextFileV2(
                    table_handle=handle, filename=operands[0].item(), **options
                )
            else:
                keys, values = as_tensor(operands[0], key_dtype), as_tensor(operands[1], value_dtype)
                tf.raw_ops.LookupTableImportV2(table_handle=handle, keys=keys, values=values)
            entries = tf.raw_ops.LookupTableExportV2(
                table_handle=handle, Tkeys=key_dtype, Tvalues=value_dtype
            )
    except (tf.errors.OpError, TypeError) as error:
        reason = error_text(error)
        raise GraphError(f"Node '{filler.name}' ({filler.op}) cannot fill its table: {reason}") from None
    return in_order(*map(as_array, entries))


def in_order(keys: np.ndarray, values: np.ndarray) -> list[np.ndarray]:
    """A table's entries, whose order changes from run to run, sorted by key."""
    order = np.argsort(keys)
    return [keys[order], values[order]]
