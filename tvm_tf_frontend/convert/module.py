"""The module around a converted graph: its functions, their state and its interface."""

import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tvm
from tvm import relax

from ..dialect import FUNCTION_NAME, node_name
from ..emit import Builder, Dim, Tensor
from ..emit.kinds import kind_of
from ..emit.tensors import to_tvm
from ..emit.values import Opaque, Value, Variable
from ..errors import UnsupportedError, UsageError
from ..graph.ir import Node
from ..rules import RULES, Rule
from ..runtime import strings
from ..runtime.feeds import as_default
from ..runtime.interface import ATTRIBUTE, Interface, Signature, TensorSpec
from ..symbolic import dtypes
from ..tf.load import Source
from .casts import forgetting_shapes, typed_as
from .invariants import Loop
from .unsupported import NoRule, unsupported_error
from .walker import Walker

_KEEP_SHAPE = "the variable must keep its declared shape"


@dataclass(frozen=True)
class Conversion:
    module: tvm.IRModule
    params: dict[str, tvm.runtime.Tensor]
    loops: tuple[Loop, ...]


@dataclass(frozen=True)
class _Function:
    """A signature that has been walked."""

    source: Source
    b: Builder
    inputs: Sequence[Tensor]
    outputs: Sequence[Any]
    loops: tuple[Loop, ...]

    def names(self, nodes: Iterable[str]) -> set[str]:
        """Those of these variables in all signatures."""
        return {self.source.variables.get(node, node) for node in nodes}

    def variables(self, candidates: Iterable[Any]) -> dict[str, Variable]:
        found = (x for x in candidates if isinstance(x, Variable))
        return {self.source.variables.get(x.name, x.name): x for x in found}


def convert(
    source: Source,
    *,
    keep_params_in_input: bool = False,
    rules: Mapping[str, Callable[..., Any]] | None = None,
) -> Conversion:
    if keep_params_in_input and source.others:
        raise UsageError("keep_params_in_input takes one signature, not several.")
    table, sources = {**RULES, **_user_rules(rules or {})}, (source, *source.others)
    assigned: set[str] = set()
    # A variable is a constant until a write to it turns up. Then the graphs are converted anew.
    while True:
        blocks = relax.BlockBuilder()
        functions = [_walk(each, table, blocks, keep_params_in_input, assigned) for each in sources]
        written = {name for f in functions for name in f.names(f.b.assigned)}
        if not any(written & f.names(f.b.assumed_fixed) for f in functions):
            break
        assigned |= written
    state, first = _state(functions), functions[0]
    signatures = [_finish(f, f"main_{k}" if k else "main", state) for k, f in enumerate(functions)]
    if state:
        initial = relax.Tuple([_constant(variable.initial) for variable in state.values()])
        _add_public(first.b, "initial_state", [], relax.SeqExpr([], initial), {})
    tidy = [relax.transform.CanonicalizeBindings(), relax.transform.DeadCodeElimination()]
    module = _publish(tvm.transform.Sequential(tidy)(blocks.get()))
    for name, function in module.functions_items():
        if isinstance(function, relax.Function):
            module[name] = _after_tidying(function)
    interface = Interface(
        inputs=signatures[0].inputs,
        outputs=signatures[0].outputs,
        state=tuple(TensorSpec(name, x.dtype, x.kept_shape) for name, x in state.items()),
        weights=tuple(first.b.weights),
        signatures=tuple(signatures) if source.signature else (),
    )
    params = {name: to_tvm(array) for name, (_, array) in first.b.weights.items()}
    loops = tuple(loop for f in functions for loop in f.loops)
    return Conversion(module.with_attr(ATTRIBUTE, interface.to_json()), params, loops)


def _walk(
    source: Source,
    table: Mapping[str, Rule],
    blocks: relax.BlockBuilder,
    keep_weights: bool,
    assigned: set[str],
) -> _Function:
    nodes = {node for node, name in source.variables.items() if name in assigned}
    b = Builder(keep_weights=keep_weights, assigned=nodes | (assigned - {*source.variables.values()}))
    b.module = blocks
    named: dict[str, Dim] = {}
    inputs = [
        _input(b, source.graph.nodes[node], name, named)
        for node, name in zip(source.graph.inputs, source.input_names, strict=True)
    ]
    walker = Walker(b, table)
    try:
        outputs = walker.run(source.graph, inputs)
    except NoRule as missing:
        raise unsupported_error(source.graph, table, missing.node) from None
    return _Function(source, b, inputs, outputs, walker.invariants.loops())


def _state(functions: Sequence[_Function]) -> dict[str, Variable]:
    """The variables that outlive a call: those that are read before they are written."""
    return {name: variable for f in functions for name, variable in f.variables(f.b.persistent).items()}


def _constant(array: Any) -> relax.Expr:
    if array.dtype == object:
        return relax.Tuple([*map(_constant, strings.pack(array))])
    return relax.const(to_tvm(array))


def _user_rules(rules: Mapping[str, Callable[..., Any]]) -> dict[str, Rule]:
    for op, function in rules.items():
        if not callable(function):
            raise UsageError(
                f"rules['{op}'] must be a function (b, *operands, **attributes), not {function!r}"
            )
    return {op: Rule(function, any_value=True) for op, function in rules.items()}


def _input(b: Builder, node: Node, name: str, named: dict[str, Dim]) -> Tensor:
    dtype, shape = dtypes.plain(node.attrs["dtype"]), node.attrs["shape"].dims
    if dtype not in dtypes.COMPILED:
        raise UnsupportedError(
            f"input '{name}' has dtype {dtype}, which cannot be compiled; cut after it with `inputs=`"
        )
    for size in shape:
        if isinstance(size, str) and size not in named:
            named[size] = b.new_symbol(size)
    return b.argument(name, [named.get(size, size) for size in shape], dtype)


def _finish(f: _Function, name: str, state: Mapping[str, Variable]) -> Signature:
    """Every function takes and returns all of the state."""
    b, source, own = f.b, f.source, f.variables(f.b.resources.values())
    results = [_result(b, *pair) for pair in zip(f.outputs, source.output_names, strict=True)]
    fed = [b.parameters[value] for value in f.inputs]
    for key, like in state.items():
        variable = own.get(key) or replace(like)
        with b.converting(variable.name, "Variable"):
            before = b.persistent.get(variable) or b.argument(variable.name, like.kept_shape, like.dtype)
            after = b.with_shape(b.scope.state.get(variable, before), like.kept_shape, _KEEP_SHAPE)
            fed.append(b.parameters[before])
            results.append(kind_of(after).box(b, after))
    weights = [tensor.var for tensor, _ in b.weights.values()]
    body = b.sequence(b.root, results[0] if len(results) == 1 else relax.Tuple(results))
    _add_public(b, name, [*fed, *weights], body, {"num_input": len(fed)} if weights else {})
    outputs = tuple(map(_spec, source.output_names, source.flat_names()[1], f.outputs))
    return Signature(source.signature or name, name, _input_specs(source), outputs)


def _publish(module: tvm.IRModule) -> tvm.IRModule:
    """Give the builder's functions their names, now that those of abandoned attempts are gone.

    They become public, because FuseTIR inlines private ones: that deletes a loop's step, and undoes
    what the others are there for, which is to keep the memory planner from crashing.
    """
    functions = [(var, f) for var, f in module.functions_items() if FUNCTION_NAME in f.attrs]
    taken = {var.name_hint for var, f in module.functions_items() if FUNCTION_NAME not in f.attrs}
    for var, function in functions:
        # TVM prints a function's name as it is, so it keeps only what TensorFlow allows in a node's.
        wanted = re.sub(r"[^\w./>-]", "_", str(function.attrs[FUNCTION_NAME]), flags=re.ASCII)
        names = itertools.chain([wanted], (f"{wanted}_{number}" for number in itertools.count(1)))
        name = next(name for name in names if name not in taken)
        taken.add(name)
        module[var] = function.with_attr("global_symbol", name)
    return relax.transform.NormalizeGlobalVar()(module) if functions else module


def _after_tidying(function: relax.Function) -> relax.Function:
    """Add what tidying would remove.

    Parameters get TensorFlow's names back, and the body uses aliases, whose names will do in CUDA source.
    """
    body = forgetting_shapes(function.body)
    named = {x: relax.Var(node_name(x.name), x.ty) for x in function.params if node_name(x.name) != x.name}
    if named:
        aliases = relax.BindingBlock([relax.VarBinding(*pair) for pair in named.items()])
        body = typed_as(relax.SeqExpr([aliases, *body.blocks], body.body), body)
    if body.same_as(function.body):
        return function
    parameters = [named.get(x, x) for x in function.params]
    return relax.Function(parameters, body, function.ret_ty, function.is_pure, function.attrs)


def _result(b: Builder, value: Value, name: str) -> relax.Expr:
    if isinstance(value, Opaque):
        return b.use(value.var)
    if not isinstance(value, Tensor) or value.dtype not in dtypes.COMPILED:
        what = f"has dtype {value.dtype}" if isinstance(value, Tensor) else "is a list or a handle"
        raise UnsupportedError(
            f"output '{name}' {what}, which cannot be compiled; choose others with `outputs=`"
        )
    with b.converting(name, "output"):
        return kind_of(value).box(b, value)


def _add_public(
    b: Builder, name: str, parameters: list[Any], body: relax.SeqExpr, attributes: dict[str, Any]
) -> None:
    b.module.begin_scope(parameters)
    body = b.module.normalize(body)
    b.module.end_scope()
    is_pure = not relax.analysis.contains_impure_call(body)
    function = relax.Function(parameters, body, is_pure=is_pure)
    b.add_function(function.with_attr({"global_symbol": name, **attributes}), name)


def _input_specs(source: Source) -> tuple[TensorSpec, ...]:
    placeholders = [source.graph.nodes[name].attrs for name in source.graph.inputs]
    defaults = {name: as_default(array) for name, array in source.defaults.items()}
    return tuple(
        TensorSpec(
            name, dtypes.plain(attrs["dtype"]), attrs["shape"].dims, tuple(aliases), defaults.get(name)
        )
        for name, attrs, aliases in zip(source.input_names, placeholders, source.input_aliases, strict=True)
    )


def _spec(name: str, flat_name: str, value: Tensor | Opaque) -> TensorSpec:
    shape = tuple(size if isinstance(size, int) else None for size in value.shape or ())
    return TensorSpec(name, value.dtype, shape, () if flat_name == name else (flat_name,))
