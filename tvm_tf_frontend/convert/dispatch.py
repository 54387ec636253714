"""Converting one ordinary node: fold it, or call its rule."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..emit import Builder, Tensor
from ..emit.spans import Spans
from ..emit.values import Opaque, Value
from ..errors import GraphError, UnsupportedError
from ..graph.edit import dtype_of
from ..graph.ir import DType, Graph, Node, Ref
from ..rules import RULES, Rule
from ..rules.registry import Matmul
from ..symbolic import dtypes
from ..tf import ops
from ..tf.proto.encode import tensor_shape
from ..tf.proto.shapes import Inference, checks_ranks
from . import elements
from .unsupported import NoRule

# Attributes that choose among ways to get the same result.
HINTS = frozenset(
    {
        "use_cudnn_on_gpu",
        "use_locking",
        "grad_a",
        "grad_b",
        "grad_x",
        "grad_y",
        "debug_name",
        "container",
        "shared_name",
    }
)


def convert_node(
    b: Builder, node: Node, operands: Sequence[Value], rule: Rule | None, matmul: Matmul
) -> list[Value]:
    is_ours = rule is RULES.get(node.op)
    if is_ours and (folded := _fold(b, node, operands, rule)) is not None:
        return folded
    if rule is None:
        raise NoRule(node)
    if is_ours and node.op not in ("Identity", "IdentityN", "Assert"):
        _refuse_host_values(operands)
    if not rule.any_value:
        _require_tensors(operands, may_be_spans=rule.strings or node.op in elements.OPS)
    keywords = _keywords(node, rule)
    if is_ours and "matmul" in rule.keywords:
        keywords["matmul"] = matmul

    def apply(operands: Sequence[Value]) -> list[Value]:
        arguments = [operands[group] for group in ops.input_groups(node)]
        return b.specialise(lambda: _as_list(rule.convert(b, *arguments, **keywords)))

    if is_ours and elements.needs_stand_ins(node, operands):
        results = elements.through_stand_ins(b, node, operands, apply)
    else:
        results = apply(operands)
    _check_results(node, results)
    return results


def why_invalid(node: Node, operands: Sequence[Value]) -> str | None:
    """Why TensorFlow would refuse these operands, as far as its registry and shape function tell."""
    if ops.lacks_kernel(node):
        listed = ", ".join(dict.fromkeys(x for x in node.attrs.values() if isinstance(x, DType)))
        return f"TensorFlow has no CPU kernel for it on {listed}"
    tensors = [x for x in operands if isinstance(x, Tensor)]
    if len(tensors) < len(operands) or next(node.subgraphs(), None) or not checks_ranks(node.op):
        return None
    declared = ops.arg_dtypes(ops.input_args(node.op), node.attrs) if ops.op_def(node.op) else ()
    arguments = [
        Node(f"{node.name}/{position}", "_Arg", dtypes=declared[position : position + 1] or None)
        for position in range(len(tensors))
    ]
    alone = replace(node, inputs=tuple(Ref(argument.name) for argument in arguments), controls=())
    names = tuple(argument.name for argument in arguments)
    try:
        infer(Graph({x.name: x for x in (*arguments, alone)}, names), tensors, strict=True)
    except GraphError as error:
        return "it " + str(error).partition(f"({node.op}) ")[2]
    return None


def input_dtypes(graph: Graph, operands: Sequence[Tensor | Opaque]) -> list[str]:
    """The operands' dtypes as TensorFlow knows them. Only the graph says which integers are quantised."""
    declared = (dtype_of(graph.nodes, Ref(name)) or "" for name in graph.inputs)
    return [
        dtype if dtypes.plain(dtype) == value.dtype else value.dtype
        for dtype, value in zip(declared, operands, strict=True)
    ]


def infer(graph: Graph, operands: Sequence[Tensor | Opaque], *, strict: bool = False) -> list[Any]:
    """TensorFlow's own idea of a graph's outputs."""
    inference = Inference()
    arguments = [
        inference.known(value.constant, dtype)
        if isinstance(value, Tensor) and value.constant is not None
        else inference.unknown(dtype, None if value.shape is None else tensor_shape(value.shape))
        for value, dtype in zip(operands, input_dtypes(graph, operands), strict=True)
    ]
    return inference.run(graph, arguments, strict=strict)


def _fold(b: Builder, node: Node, operands: Sequence[Any], rule: Rule | None) -> list[Value] | None:
    if rule and (not operands or rule is RULES["Identity"]):
        return None  # folding would only copy
    if not all(isinstance(x, Tensor) and x.constant is not None for x in operands):
        return None
    arrays = ops.evaluate(node, [x.constant for x in operands])
    if arrays is None:
        return None
    pairs = zip(node.dtypes or (), arrays, strict=True)
    return [
        b.constant(array) if dtype == "string" else Tensor(dtypes.plain(dtype), array.shape, array)
        for dtype, array in pairs
    ]


def _refuse_host_values(operands: Sequence[Value]) -> None:
    for operand in operands:
        if isinstance(operand, Opaque):
            what = "a tensor of unknown rank" if operand.dtype in dtypes.COMPILED else f"a {operand.dtype}"
            raise UnsupportedError(f"it reads {what} that TensorFlow made")


def _require_tensors(operands: Sequence[Value], *, may_be_spans: bool) -> None:
    for operand in operands:
        if may_be_spans and isinstance(operand, Spans):
            continue
        if not isinstance(operand, Tensor) or operand.dtype not in dtypes.NUMERIC:
            what = getattr(operand, "dtype", "resource") if not hasattr(operand, "length") else "variant"
            raise UnsupportedError(
                f"it cannot be compiled for dtype {what}; `fallback=True` runs it in TensorFlow"
            )


def _keywords(node: Node, rule: Rule) -> dict[str, Any]:
    """The attributes that the rule declares. Any other that would change the result is refused."""
    if rule.takes_any_keyword:
        return {name: _plain(value) for name, value in node.attrs.items() if not name.startswith("_")}
    for name, default in ops.attr_defaults(node.op).items():
        ignored = name not in rule.keywords and name not in HINTS and name not in ops.derived_attrs(node.op)
        if ignored and not isinstance(default, DType) and node.attrs.get(name, default) != default:
            raise UnsupportedError(f"attribute {name}={node.attrs[name]!r} is not supported")
    return {name: _plain(node.attrs[name]) for name in rule.keywords if name in node.attrs}


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    return dtypes.plain(value) if isinstance(value, DType) else value


def _as_list(results: Any) -> list[Value]:
    return list(results) if isinstance(results, list | tuple) else [results]


def _check_results(node: Node, results: Sequence[Value]) -> None:
    if node.dtypes is None:
        return
    wanted = [*map(dtypes.plain, node.dtypes)]
    given = [
        value.dtype if isinstance(value, Tensor) else dtype
        for value, dtype in zip(results, wanted, strict=False)
    ]
    if len(results) != len(wanted) or given != wanted:
        raise UnsupportedError(f"its rule returned {list(results)}, where the op gives {wanted}")
