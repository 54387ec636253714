"""A Relax function, with all the functions that it calls, as one region of the IR."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tvm
from tvm import relax, tirx

from ... import dialect
from ...errors import CHECK_CLOSE, CHECK_OPEN
from ...runtime.interface import RUN_CLUSTER
from ...symbolic.algebra import Index
from ..ir import control, dims, graph
from ..ir.control import Region
from ..ir.graph import Constant, Effect, Input, Node
from . import legalize, values
from .lift import Shared, is_typed, op_name
from .objects import Caster, NeedsTheVm
from .values import ANY, Closure, Layout, Value, flatten

# A builtin of the dialect -> the C runtime's function, and the layout of what that gives.
_LIST_CALLS: dict[str, tuple[str, Layout]] = {
    dialect.LIST_NEW: ("list_new", ANY),
    dialect.LIST_HAS: ("list_has", tvm.ir.PrimType("int64")),
    dialect.LIST_GET: ("list_get", ANY),
    dialect.LIST_SET: ("list_set", tvm.ir.TupleType([])),
    dialect.LIST_ERASE: ("list_erase", tvm.ir.TupleType([])),
}


class Importer(Caster):
    def __init__(self, shared: Shared, outer: "Importer | None" = None) -> None:
        super().__init__(shared)
        self.outer = outer
        self.callers: tuple[relax.Function, ...] = outer.callers if outer else ()
        if outer:
            self.defined, self.trusts = set(outer.defined), outer.trusts
        # Node outside -> the parameter that stands for it.
        self.captured: dict[Node, Input] = {}
        self.fails = False

    # Bindings

    def sequence(self, sequence: relax.SeqExpr) -> Value:
        bindings = [binding for block in sequence.blocks for binding in block.bindings]
        # A branch that only calls a function needs no region for both.
        if len(bindings) == 1 and bindings[0].var.same_as(sequence.body) and not self.nodes:
            call = bindings[0].value
            if (function := self._function(call)) is not None and dialect.COMPOSITE not in function.attrs:
                return self.inline(function, [*map(self.value, call.args)])
        for binding in bindings:
            self._bind(binding)
        return self.value(sequence.body)

    def inline(self, function: relax.Function, arguments: Sequence[Value]) -> Value:
        if any(map(function.same_as, self.callers)):
            raise NeedsTheVm("a function calls itself")
        self.callers += (function,)
        self.defined, self.trusts = set(), dialect.FUNCTION_NAME in function.attrs
        for var, argument in zip(function.params, arguments, strict=True):
            self.values[var] = self.conform(argument, var.ty, var.name)
        return self.sequence(function.body)

    def _bind(self, binding: Any) -> None:
        var, source = binding.var, binding.value
        name = dialect.node_name(var.name)
        node = None if isinstance(binding, relax.MatchCast) else self._value(binding)
        value: Value = self.conform(self._effect(source, var), var.ty, name) if node is None else node
        if isinstance(value, Node):
            graph.append(self.nodes, value, (name,))
        if isinstance(var.ty, tvm.ir.PrimType):
            self.match([var], [value], name, checks=False)
        if node is not None and self.is_pinned(source):
            self.add(Effect((), "", (node,)))
        self.values[var] = value

    def _effect(self, source: Any, var: relax.Var) -> Value:
        if isinstance(source, relax.If):
            return self._if(source)
        if isinstance(source, relax.TupleGetItem):
            return self.field(self.value(source.tuple_value), source.index)
        if not isinstance(source, tvm.ir.Call):
            return self.value(source)
        if isinstance(source.op, relax.ExternFunc):
            return self._builtin(str(source.op.global_symbol), source.args, var)
        if (function := self._function(source)) is not None:
            return self._call(function, [*map(self.value, source.args)])
        if isinstance(source.op, tvm.ir.GlobalVar):
            return self._opaque_kernel(source.op, source.args, var)
        match op_name(source):
            case "relax.null_value":
                return None
            case "relax.make_closure":
                return Closure(self.shared.mod[source.args[0]], self.value(source.args[1]))
            case "relax.call_tir" | "relax.call_tir_inplace" as name if len(source.args) == 2:
                return self._opaque_kernel(source.args[0], source.args[1].fields, var, "inplace" in name)
            case "relax.shape_of" if isinstance(source.args[0].ty, relax.TensorType):
                return list(self.value(source.args[0]).shape)
        if op_name(source) and (lowered := legalize.legalize_call(self.shared.mod, source)):
            for binding in lowered.blocks[0].bindings:
                self._bind(binding)
            return self.value(lowered.body)
        raise NeedsTheVm(f"it has a call of {op_name(source) or source.op}")

    def _builtin(self, name: str, arguments: Sequence[Any], var: relax.Var) -> Value:
        if name == dialect.ASSERT and dialect.is_check(arguments):
            (flag,) = self.conform(self.value(arguments[0]), relax.ShapeType(ndim=1))
            self.fails |= flag == 0
            message = str(arguments[-1].value).removeprefix(CHECK_OPEN).removesuffix(CHECK_CLOSE)
            return self.add(control.Assert((), "", (), flag, message))
        operands = [*map(self.value, arguments)]
        match name:
            case dialect.FIELD if isinstance(operands[1], int):
                return self.field(*operands)
            case dialect.HIDE:
                return operands[0]
            case dialect.READ_INTS if getattr(var.ty, "ndim", -1) >= 0:
                return self.read(operands[0], var.ty.ndim)
            case dialect.READ_FLAG:
                return self.number(operands[0])
            case dialect.MAKE_SHAPE:
                return [*map(self.number, operands)]
            case dialect.VIEW:
                return graph.reshape(operands[0], [*map(dims.size, operands[1])])
        if name == RUN_CLUSTER:
            given = [operands[0], self.box(tuple(operands[1:]))]
            return self._call_runtime(control.RUN_CLUSTER, given, ANY, (dialect.node_name(var.name),))
        if name not in _LIST_CALLS or not all(isinstance(position, Index) for position in operands[1:2]):
            raise NeedsTheVm(f"it calls the packed function {name}")
        function, gives = _LIST_CALLS[name]
        return self._call_runtime(function, [*operands[:2], *map(self.box, operands[2:])], gives)

    def _function(self, call: Any) -> relax.Function | None:
        is_global = isinstance(call, tvm.ir.Call) and isinstance(call.op, tvm.ir.GlobalVar)
        function = self.shared.mod[call.op] if is_global else None
        return function if isinstance(function, relax.Function) else None

    def _opaque_kernel(
        self, callee: tvm.ir.GlobalVar, arguments: Sequence[Any], var: relax.Var, in_place: bool = False
    ) -> Value:
        function, given = self.shared.mod[callee], [*map(self.value, arguments)]
        types = var.ty.fields if isinstance(var.ty, tvm.ir.TupleType) else [var.ty]
        returns_number = isinstance(var.ty, tvm.ir.PrimType)
        if not all(isinstance(x, Node | Index) for x in given) or not (
            returns_number or all(map(is_typed, types))
        ):
            raise NeedsTheVm(f"the kernel {callee.name_hint} takes a shape, or has a result of unknown shape")
        if not isinstance(function, tirx.PrimFunc) or _calls_out(function):
            raise NeedsTheVm(f"the kernel {callee.name_hint} calls a packed function or another kernel")
        if in_place and (
            dialect.composite_of(function) is None or not isinstance(graph.storage(given[-1]), Input)
        ):
            raise NeedsTheVm(f"the kernel {callee.name_hint} changes a tensor that others may read")
        results = (
            () if returns_number else tuple(Input(self._shape(t), str(t.dtype), (), object()) for t in types)
        )
        symbols = tuple(values.new_symbols(returns_number))
        inputs, operands = _operands(given)
        kernel = control.OpaqueKernel((), "", inputs, callee.name_hint, function, operands, in_place)
        self.add(replace(kernel, results=results, symbols=symbols, names=(dialect.node_name(var.name),)))
        return results if isinstance(var.ty, tvm.ir.TupleType) else (*results, *symbols)[0]

    # Control flow

    def _call(self, function: relax.Function, arguments: Sequence[Value]) -> Value:
        if function.attrs.get(dialect.COMPOSITE) == dialect.WHILE:
            return self.loop(*arguments)
        inner = Importer(self.shared, self)
        result = inner.inline(function, inner.capture(tuple(arguments)))
        self.fails |= inner.fails
        layout = values.layout_of(result)
        region = inner.close(result, layout)
        return self._compound(control.Block((), "", inner.captures(region), (region,)), layout)

    def _if(self, source: relax.If) -> Value:
        condition = self.number(self.value(source.cond))
        arms = [Importer(self.shared, self), Importer(self.shared, self)]
        results = [arms[0].sequence(source.true_branch), arms[1].sequence(source.false_branch)]
        live = [values.layout_of(result) for arm, result in zip(arms, results, strict=True) if not arm.fails]
        layout = values.join(live[0], live[-1]) if live else ANY
        then, otherwise = (arm.close(result, layout) for arm, result in zip(arms, results, strict=True))
        inputs = (*arms[0].captures(then), *arms[1].captures(otherwise))
        return self._compound(control.If((), "", inputs, (then, otherwise), condition), layout)

    def loop(self, state: Value, step: Closure) -> Value:
        if not isinstance(step, Closure) or dialect.LOOP_STATE not in step.function.attrs:
            raise NeedsTheVm("a loop's body does not give the type of its state")
        layout = step.function.attrs[dialect.LOOP_STATE]
        given = tuple(self.field(state, position) for position in range(1, len(layout.fields) + 1))
        initial, start = flatten(self.cast(given, layout))
        inner, carried = Importer(self.shared, self), values.fresh(layout)
        going, *after = inner.inline(step.function, [(None, *carried), *inner.capture(step.captured)])
        parameters, symbols = flatten(carried)
        body = inner.close((inner.number(going), *after), _with_flag(layout), parameters)
        inputs, iteration = (*initial, *inner.captures(body)), values.new_symbols(1)[0]
        loop = control.While((), "", inputs, (replace(body, symbols=symbols),), start, iteration)
        return 0, *self._compound(loop, layout)

    def _compound(self, compound: control.Compound, layout: Layout) -> Value:
        result = values.fresh(layout)
        compound.results, compound.symbols = flatten(result)
        self.add(compound)
        return result

    def close(self, result: Value, layout: Layout, parameters: Sequence[Input] = ()) -> Region:
        """The region, whose parameters are these and then what it has captured."""
        nodes, numbers = ((), ()) if self.fails else flatten(self.cast(result, layout))
        self.add(control.Yield((), "", nodes, numbers))
        kept = graph.prune(list(self.nodes))
        used = {node.var for node in kept if isinstance(node, Input)}
        return Region((*parameters, *(x for x in self.captured.values() if x.var in used)), kept)

    def captures(self, region: Region) -> tuple[Node, ...]:
        return tuple(outer for outer, inner in self.captured.items() if inner in region.parameters)

    def capture(self, value: Value) -> Value:
        def parameter(node: Node) -> Node:
            if isinstance(node, Constant):
                return node
            return self.captured.setdefault(node, Input(node.shape, node.dtype, (), object()))

        return values.map_nodes(parameter, value)

    # Values

    def value(self, source: Any) -> Value:
        if isinstance(source.ty, tvm.ir.PrimType):
            return dims.from_tir(source)
        if isinstance(source, relax.Tuple):
            return tuple(map(self.value, source.fields))
        if isinstance(source, relax.ShapeExpr):
            return [*map(dims.from_tir, source.values)]
        if isinstance(source, tvm.ir.GenericConst) and is_typed(source.ty):
            return self.shared.constant(source)
        if not isinstance(source, tvm.ir.Var):
            raise NeedsTheVm(f"it has an operand of type {source.ty}")
        if source not in self.values:
            assert self.outer is not None
            self.values[source] = self.capture(self.outer.value(source))
        return self.values[source]

    def _variable(self, var: relax.Var) -> Node:
        return self.value(var)

    def _call_runtime(
        self, name: str, arguments: Sequence[Node | Index], gives: Layout, names: Any = ()
    ) -> Value:
        (inputs, operands), result = _operands(arguments), values.fresh(gives)
        results, symbols = flatten(result)
        self.add(control.Call((), "", inputs, name, operands, results=results, symbols=symbols, names=names))
        return result


def _calls_out(kernel: tirx.PrimFunc) -> bool:
    if dialect.composite_of(kernel) is not None:
        return False
    is_packed = any(
        "call_packed" in name or "call_cpacked" in name for name in legalize.operators_in([kernel])
    )
    return is_packed or bool(legalize.mentioned([kernel], tvm.ir.GlobalVar))


def _operands(arguments: Sequence[Node | Index]) -> tuple[tuple[Node, ...], control.Operands]:
    inputs = tuple(x for x in arguments if isinstance(x, Node))
    return inputs, tuple(None if isinstance(x, Node) else x for x in arguments)


def _with_flag(layout: Layout) -> Layout:
    return tvm.ir.TupleType([tvm.ir.PrimType("int64"), *layout.fields])
