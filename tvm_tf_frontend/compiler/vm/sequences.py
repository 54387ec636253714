"""A sequence of Relax bindings as a graph, for the VM to run. What has no node stays a binding."""

from collections.abc import Callable
from typing import Any

import tvm
from tvm import relax

from ... import dialect
from ..importer.lift import IN_PLACE, Lifter, Shared, is_typed
from ..ir import dims, graph
from ..ir.graph import AssumeShape, Binding, Constant, Graph, Input, Node


class SequenceLifter(Lifter):
    """Lifts one SeqExpr. `nested` compiles each one inside it, such as a branch of an If."""

    def __init__(
        self, shared: Shared, nested: Callable[[Any, "SequenceLifter"], Any], outer: "SequenceLifter | None"
    ) -> None:
        super().__init__(shared)
        self.nested = nested
        self.constants: dict[Any, Node] = dict(outer.constants) if outer else {}

    def lift(self, sequence: relax.SeqExpr) -> Graph:
        """The graph's last node is an opaque one without a binding, which reads the sequence's result."""
        bindings = [binding for block in sequence.blocks for binding in block.bindings]
        # Where tensors change, none may be read later than it was. The converter pins those reads itself.
        changers = (self._callee(binding.value, IN_PLACE) for binding in bindings)
        mutates = any(
            function is not None and dialect.composite_of(function) is None for function in changers
        )
        for binding in bindings:
            node = self._match(binding) if isinstance(binding, relax.MatchCast) else self._value(binding)
            if node is None:
                self._keep(binding)
                continue
            graph.append(self.nodes, node, (dialect.node_name(binding.var.name),))
            self.values[binding.var] = node
            if isinstance(node, Constant):
                self.constants[binding.var] = node
            if mutates or self.is_pinned(binding.value):
                self._opaque(None, binding.var)
        self._opaque(None, sequence.body)
        return graph.prune(list(self.nodes))

    def _keep(self, binding: Any) -> None:
        value = binding.value
        if isinstance(value, relax.If):
            branches = (self.nested(branch, self) for branch in (value.true_branch, value.false_branch))
            value = relax.If(value.cond, *branches)
            relax.expr._update_type(value, binding.value.ty)
            is_match = isinstance(binding, relax.MatchCast)
            binding = (
                relax.MatchCast(binding.var, value, binding.ty)
                if is_match
                else relax.VarBinding(binding.var, value)
            )
        self._opaque(binding, value)

    def _opaque(self, binding: Any, reader: Any) -> None:
        variables = tuple(var for var in relax.analysis.free_vars(reader) if var in self.values)
        inputs = tuple(self.values[var] for var in variables)
        graph.append(self.nodes, Binding((), "", inputs, binding, variables), ())

    def _match(self, binding: relax.MatchCast) -> Node | None:
        """Check only the shape, so that the tensor need not be computed before the check."""
        source, ty = self.values.get(binding.value), binding.ty
        if source is None or isinstance(source, Input) or not isinstance(ty, relax.TensorType):
            return None
        if (len(source.shape), source.dtype, None) != (ty.ndim, str(ty.dtype), ty.vdevice):
            return None
        if ty.shape is None:
            return source
        if not is_typed(ty) or 0 in (shape := self._shape(ty)):
            return None
        if all(map(dims.same, source.shape, shape)):
            return graph.reshape(source, shape)
        actual, wanted = (
            relax.ShapeExpr([*map(dims.to_tir, source.shape)]),
            relax.ShapeType(list(ty.shape.values)),
        )
        # A copy hides the dims, or TVM would take a match of `n // 2 * 2` with `n` for a definition of n.
        hidden = relax.ShapeType(ndim=len(shape))
        named = relax.Var("shape", hidden)
        copy = tvm.ir.Call(relax.ExternFunc(dialect.HIDE), [actual], ty_args=[hidden], ret_ty=hidden)
        self._opaque(relax.VarBinding(named, copy), named)
        self._opaque(relax.MatchCast(relax.Var("shape", wanted), named, wanted), named)
        return AssumeShape(shape, source.dtype, (source,))

    def _variable(self, var: relax.Var) -> Node:
        if var not in self.values:
            given = Input(self._shape(var.ty), str(var.ty.dtype), (), var)
            self.values[var] = self.constants.get(var, given)
        return self.values[var]
