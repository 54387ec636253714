"""The arithmetic of tensors' values, in which integers wrap and floats are never simplified.

| op | args | meaning |
|---|---|---|
| const, load | -, indices | `data` is the value; the slot of the tensor among the node's inputs |
| cast, reinterpret | x | to `dtype` |
| add sub mul div mod floordiv floormod min max, eq ne lt le, and or xor not shl shr | | as in TIR |
| fma | a, b, c | a * b + c, rounded once or twice |
| call | ... | the C function named by `data`, without its type suffix |
| select, guard | c, a, b | select may compute both; guard computes only the one chosen |
| nonnegative, all | index; conditions | conditions on indices, in normal form |
| reduce | body, *axes | `data` is sum, prod, max, min, all or any; max and min keep NaN |

No arithmetic is done in float16 or bfloat16: operands are widened and the result is rounded.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ...symbolic import algebra as ix
from ...symbolic.algebra import Expr, Index, children, intern, walk
from ...symbolic.dtypes import HALVES, is_float

COMPARISONS = ("eq", "ne", "lt", "le")
DIVISIONS = ("div", "mod", "floordiv", "floormod")


def const(value: Any, dtype: str) -> Expr:
    if is_float(dtype):
        return intern("const", (), dtype, float(value))
    return intern("const", (), dtype, bool(value) if dtype == "bool" else int(value))


TRUE, FALSE = const(True, "bool"), const(False, "bool")


def as_value(index: Index) -> Expr:
    return const(index, "int64") if isinstance(index, int) else index


def as_index(value: Index) -> Index:
    """An int64 value as an index. Its own arithmetic may wrap, so the algebra does not look into it."""
    return int(value.data) if isinstance(value, Expr) and value.op == "const" else value


def load(slot: Any, indices: Iterable[Index], dtype: str) -> Expr:
    return intern("load", tuple(indices), dtype, slot)


def cast(value: Index, dtype: str) -> Expr:
    value = as_value(value)
    if value.dtype == dtype:
        return value
    if "float32" not in (value.dtype, dtype) and (value.dtype in HALVES or dtype in HALVES):
        value = cast(value, "float32")
    return intern("cast", (value,), dtype)


def reinterpret(value: Expr, dtype: str) -> Expr:
    return value if value.dtype == dtype else intern("reinterpret", (value,), dtype)


def apply(op: str, *operands: Any, name: str | None = None) -> Expr:
    """An arithmetic op. Python numbers take the type of the other operands."""
    dtype = next(x.dtype for x in operands if isinstance(x, Expr))
    args = tuple(x if isinstance(x, Expr) else const(x, dtype) for x in operands)
    gives_bool = op in COMPARISONS or name == "isnan"
    if dtype in HALVES:
        wide = apply(op, *(cast(x, "float32") for x in args), name=name)
        return wide if gives_bool else cast(wide, dtype)
    if dtype == "bool" and op not in ("and", "or", "xor", "not"):
        return cast(apply(op, *(cast(x, "uint8") for x in args), name=name), "bool")
    if op == "and" and dtype == "bool":
        return all_of(args)
    return intern(op, args, "bool" if gives_bool else dtype, name)


def call(name: str, *operands: Any) -> Expr:
    return apply("call", *operands, name=name)


def sigmoid(x: Expr) -> Expr:
    return apply("div", 1, apply("add", call("exp", apply("mul", x, -1)), 1))


def select(condition: Expr, a: Index, b: Index, op: str = "select") -> Expr:
    a, b = as_value(a), as_value(b)
    if condition.op == "const":
        return a if condition.data else b
    return a if a is b else intern(op, (condition, a, b), a.dtype)


def guard(condition: Expr, a: Index, b: Index) -> Expr:
    return select(condition, a, b, "guard")


def nonnegative(index: Index) -> Expr:
    if ix.surely_nonnegative(index):
        return TRUE
    return FALSE if ix.surely_nonnegative(-1 - index) else intern("nonnegative", (index,), "bool")


def lt(a: Index, b: Index) -> Expr:
    return nonnegative(b - 1 - a)


def equal(a: Index, b: Index) -> Expr:
    return all_of([nonnegative(a - b), nonnegative(b - a)])


def inside(indices: Sequence[Index], shape: Sequence[Index]) -> Expr:
    return all_of(c for i, size in zip(indices, shape, strict=True) for c in (nonnegative(i), lt(i, size)))


def all_of(conditions: Iterable[Expr]) -> Expr:
    parts = {part for c in conditions for part in (c.args if c.op == "all" else [c])} - {TRUE}
    if FALSE in parts or len(parts) < 2:
        return FALSE if FALSE in parts else next(iter(parts), TRUE)
    return intern("all", tuple(ix.ordered(parts)), "bool")


def reduce(kind: str, body: Expr, axes: Sequence[Expr]) -> Expr:
    if body.dtype in HALVES:
        return cast(reduce(kind, cast(body, "float32"), axes), body.dtype)
    if any(ix.extent(axis) == 0 for axis in axes):
        return identity(kind, body.dtype)
    body = substitute(body, {axis: 0 for axis in axes if ix.extent(axis) == 1})
    axes = [axis for axis in axes if ix.extent(axis) != 1]
    return intern("reduce", (body, *axes), body.dtype, kind) if axes else body


def identity(kind: str, dtype: str) -> Expr:
    if kind in ("sum", "prod", "all", "any"):
        return const(kind in ("prod", "all"), dtype)
    if dtype == "bool":
        return const(kind == "min", dtype)
    if is_float(dtype):
        return const(math.inf if kind == "min" else -math.inf, dtype)
    return const(np.iinfo(dtype).max if kind == "min" else np.iinfo(dtype).min, dtype)


def combine(kind: str, a: Expr, b: Expr) -> Expr:
    """One step of a reduction."""
    if kind in ("max", "min") and is_float(a.dtype):
        # TIR's max and min give their second operand if either is NaN.
        return select(call("isnan", a), a, apply(kind, a, b))
    return apply({"sum": "add", "prod": "mul", "all": "and", "any": "or"}.get(kind, kind), a, b)


def loads(*roots: Index) -> list[Expr]:
    return [value for value in walk(*roots) if value.op == "load"]


def rebuild(value: Expr, args: Sequence[Any]) -> Index:
    """The same op on other operands, simplified."""
    if value.op == "polynomial" or value.op in ix.OPERATIONS:
        return ix.rebuild(value, [*map(as_index, args)])
    match value.op:
        case "nonnegative":
            return nonnegative(as_index(args[0]))
        case "load":
            return load(value.data, map(as_index, args), value.dtype)
        case "all":
            return all_of(args)
        case "select" | "guard":
            return select(args[0], args[1], args[2], value.op)
    return intern(value.op, tuple(map(as_value, args)), value.dtype, value.data)


def substitutions(roots: Sequence[Index], mapping: Mapping[Expr, Index]) -> dict[Any, Any]:
    """What each subexpression becomes when those in `mapping` are all replaced at once."""
    done: dict[Any, Any] = dict(mapping)
    for value in walk(*roots, into=lambda value: () if value in mapping else children(value)):
        if value not in mapping and value.op != "axis":
            args = tuple(map(done.get, value.args, value.args))
            if args != value.args:
                done[value] = rebuild(value, args)
    return done


def substitute(root: Index, mapping: Mapping[Expr, Index]) -> Any:
    return substitutions([root], mapping).get(root, root) if mapping else root


def replace_loads(root: Expr, change: Callable[[Expr], Expr]) -> Expr:
    done: dict[Any, Any] = {}
    for value in walk(root):
        args = tuple(done.get(arg, arg) for arg in children(value))
        new = value if args == children(value) else rebuild(value, args)
        done[value] = change(as_value(new)) if value.op == "load" else new
    return as_value(done[root])


def cost(root: Expr) -> int:
    """Roughly how many instructions one element takes, addressing aside."""
    count = 0
    for value in walk(root, into=lambda value: () if value.op == "load" else children(value)):
        if value.op == "reduce":
            count += 4 * ix.estimate(ix.product(map(ix.extent, value.args[1:])))
        elif value.op == "call":
            count += 1 if value.data in ("isnan", "fabs", "floor", "ceil", "trunc", "nearbyint") else 16
        elif value.op not in ("const", "load", "axis", "size", "symbol"):
            count += 8 if value.op in DIVISIONS else 1
    return count
