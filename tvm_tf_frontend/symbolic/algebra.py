"""The one algebra of dims and indices: integers that are known only at run time, and never wrap.

An index is a Python int or an `Expr`, and arithmetic works alike on both. It is a polynomial in normal form,
whose atoms are symbols, loop axes, the `OPERATIONS` below, and values that a kernel computes. `x % d` is
`x - d * (x // d)`, so the two halves of a reshape cancel by themselves.

Expressions are interned, so `==` says whether two are *provably* equal; `equal` is the run-time question.
A comparison gives a bool where bounds decide it, and else a *flag*: an index that is 0 or 1.

A tensor's integer, which wraps, is no index. It is an `Expr` of another op, such as "add", and to the algebra
an atom. overflow.py has what lies between the two.
"""

from __future__ import annotations

import itertools
import math
import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import reduce
from typing import Any

_interned: weakref.WeakValueDictionary[Hashable, Expr] = weakref.WeakValueDictionary()
_serials = itertools.count()
_NO_AXES: frozenset[Expr] = frozenset()


def _operator(function: Callable[[Any, Any], Index]) -> Callable[[Expr, Any], Any]:
    """Takes any kind of integer for the other operand, and leaves all else to that operand."""

    def method(self: Expr, other: Any) -> Any:
        if type(other) is Expr or type(other) is int:
            return function(self, other)
        return function(self, int(other)) if hasattr(other, "__index__") else NotImplemented

    return method


class Expr:
    """`op(*args)`. Make one with the functions here, or with `intern`."""

    __slots__ = ("__weakref__", "args", "axes", "bounds", "data", "dtype", "interval", "op", "order")
    __array_ufunc__ = None  # so that a NumPy integer on the left defers to us

    def __init__(self, op: str, args: tuple[Any, ...], dtype: str, data: Any) -> None:
        self.op, self.args, self.dtype, self.data = op, args, dtype, data
        self.order = _order(self)
        self.bounds: Bounds | None = None
        self.interval: Interval | None = None
        # The axes that the value depends on.
        self.axes: frozenset[Expr]
        if op == "axis":
            self.axes = frozenset([self])
        elif op == "reduce":
            self.axes = axes_in(args[0]).difference(args[1:])
        else:
            self.axes = _NO_AXES
            for arg in args:
                if isinstance(arg, Expr) and not arg.axes <= self.axes:
                    self.axes = self.axes | arg.axes if self.axes else arg.axes

    def __repr__(self) -> str:
        return show(self, lambda atom: str(atom.data))

    def __bool__(self) -> bool:
        raise TypeError(f"{self} is known only at run time: use dims.select, dims.proves or b.require")

    def __neg__(self) -> Index:
        return _multiply(self, -1)

    __add__ = __radd__ = _operator(lambda a, b: _add(a, b, 1))
    __mul__ = __rmul__ = _operator(lambda a, b: _multiply(a, b))
    __sub__ = _operator(lambda a, b: _add(a, b, -1))
    __rsub__ = _operator(lambda a, b: _add(b, a, -1))
    __floordiv__ = _operator(lambda a, b: floordiv(a, b))
    __rfloordiv__ = _operator(lambda a, b: floordiv(b, a))
    __mod__ = _operator(lambda a, b: a - b * floordiv(a, b))
    __rmod__ = _operator(lambda a, b: b - a * floordiv(b, a))
    __lt__ = _operator(lambda a, b: is_negative(a - b))
    __gt__ = _operator(lambda a, b: is_negative(b - a))
    __le__ = _operator(lambda a, b: is_negative(a - b - 1))
    __ge__ = _operator(lambda a, b: is_negative(b - a - 1))
    __and__ = __rand__ = _operator(lambda a, b: minimum(a, b))
    __or__ = __ror__ = _operator(lambda a, b: maximum(a, b))


Index = int | Expr
Shape = tuple[Index, ...]
Term = tuple[tuple[Expr, ...], int]  # a product of atoms, and its coefficient
Terms = dict[tuple[Expr, ...], int]
Bounds = tuple[Index | None, Index | None]
Interval = tuple[float, float]

# Expressions


def intern(op: str, args: tuple[Any, ...], dtype: str = "int64", data: Any = None) -> Expr:
    # repr tells 0.0 from -0.0, and makes NaN equal to itself.
    key = (op, args, dtype, repr(data) if op == "const" else data)
    found = _interned.get(key)
    return _interned.setdefault(key, Expr(op, args, dtype, data)) if found is None else found


def _order(value: Expr) -> tuple[int, int, int]:
    """Where an expression sorts. So that code is the same each time, this must not depend on earlier work.

    One of constants and named axes alone may be left from an earlier compilation, so its content places it.
    Any other holds something of this compilation's own, and its age does.
    """
    data, age = value.data, next(_serials)
    for operand in value.args:
        if isinstance(operand, Expr) and operand.order[0]:
            return 1, 0, age
    if isinstance(data, Expr) and not data.order[0]:
        data = data.order[1]
    is_fresh = value.op == "axis" and isinstance(data, int)
    if is_fresh or not isinstance(data, str | float | int | tuple | None):
        return 1, 0, age
    operands = [x.order[:2] if isinstance(x, Expr) else (0, x) for x in value.args]
    if value.op == "axis":
        return 0, (_checksum(value.data[0]) + value.data[1] << 64) + operands[0][1], age
    if value.op == "polynomial":
        data = tuple((*(atom.order[1] for atom in atoms), c) for atoms, c in value.data)
    return 0, _checksum(f"{value.op} {value.dtype} {data} {operands}"), age


def _checksum(text: str) -> int:
    return zlib.crc32(text.encode())  # a str's own hash differs between runs


def ordered(values: Iterable[Expr]) -> list[Expr]:
    return sorted(values, key=lambda value: value.order)


def children(value: Expr) -> Sequence[Any]:
    return () if value.op == "axis" else value.args


def walk(*roots: Any, into: Callable[[Expr], Sequence[Any]] = children) -> list[Expr]:
    """Every subexpression once, operands first."""
    order: list[Expr] = []
    seen: set[Expr] = set()
    path: list[Expr] = []
    unvisited = [iter(roots)]
    while unvisited:
        for value in unvisited[-1]:
            if isinstance(value, Expr) and value not in seen:
                seen.add(value)
                if operands := into(value):
                    path.append(value)
                    unvisited.append(iter(operands))
                    break
                order.append(value)
        else:
            unvisited.pop()
            if path:
                order.append(path.pop())
    return order


def rebuild(value: Expr, args: Sequence[Index]) -> Index:
    """The same polynomial or operation on other operands, simplified."""
    if value.op != "polynomial":
        return OPERATIONS[value.op](*args)
    atom = dict(zip(value.args, args, strict=True))
    return _combination((product([atom[a] for a in atoms]), coefficient) for atoms, coefficient in value.data)


def show(value: Any, leaf: Callable[[Expr], str], named: Mapping[Expr, str] | None = None) -> str:
    """As text. `leaf` spells each symbol, axis and constant, and the `named` stand for themselves."""
    if not isinstance(value, Expr):
        return str(value)
    if named and value in named:
        return named[value]
    if value.op == "polynomial":
        products = ([*([c] * (c != 1 or not atoms)), *atoms] for atoms, c in value.data)
        return " + ".join("*".join(show(x, leaf, named) for x in xs) for xs in products).replace("+ -", "- ")
    if not children(value):
        return leaf(value)
    label = value.op.removeprefix("index_") + ("" if value.data is None else f"[{value.data}]")
    return f"{label}({', '.join(show(arg, leaf, named) for arg in value.args)})"


# Atoms


def symbol(source: Hashable, *, is_size: bool) -> Expr:
    """An integer known only at run time. A size is never negative."""
    return intern("size" if is_size else "symbol", (), data=source)


def symbols_in(*values: Any) -> list[Expr]:
    return [value for value in walk(*values) if value.op in ("size", "symbol")]


def axis(name: tuple[str, int] | int, size: Index) -> Expr:
    """A variable that runs from 0 to `size`."""
    return intern("axis", (size,), data=name)


def fresh_axis(size: Index) -> Expr:
    return axis(next(_serials), size)


def extent(of: Expr) -> Index:
    return of.args[0]


def axes_in(value: Index) -> frozenset[Expr]:
    return value.axes if isinstance(value, Expr) else _NO_AXES


# Polynomials


def terms(value: Index) -> Terms:
    return dict(_term_list(value))


def _term_list(value: Index) -> tuple[Term, ...]:
    if not isinstance(value, Expr):
        return (((), int(value)),) if value else ()
    return value.data if value.op == "polynomial" else (((value,), 1),)


def polynomial(given: Terms) -> Index:
    """Its constant comes last, where it can become the displacement of an address."""
    kept = [term for term in given.items() if term[1]]
    if len(kept) > 1:
        kept.sort(key=lambda term: [atom.order for atom in term[0]] or [(2, 0)])
    return _from_ordered(tuple(kept))


def _from_ordered(kept: tuple[Term, ...]) -> Index:
    if not kept:
        return 0
    if len(kept) == 1:
        atoms, coefficient = kept[0]
        if not atoms:
            return coefficient
        if len(atoms) == 1 and coefficient == 1:
            return atoms[0]
    every_atom = tuple({atom: None for atoms, _ in kept for atom in atoms})
    return intern("polynomial", every_atom, "int64", kept)


def total(values: Iterable[Index]) -> Index:
    return _combination((value, 1) for value in values)


def _combination(parts: Iterable[tuple[Index, int]]) -> Index:
    """The sum of each index times its factor."""
    result: Terms = {}
    for value, factor in parts:
        for atoms, coefficient in _term_list(value):
            result[atoms] = result.get(atoms, 0) + factor * coefficient
    return polynomial(result)


def _add(a: Index, b: Index, sign: int) -> Index:
    if type(b) is int and isinstance(a, Expr):
        return _shifted(a, sign * b) if b else a
    return _combination([(a, 1), (b, sign)])


def _shifted(value: Expr, amount: int) -> Index:
    """Most sums are of this kind, which leaves the terms in their order."""
    kept, constant = _split_constant(value)
    return _from_ordered((*kept, ((), constant + amount)) if constant + amount else kept)


def constant_term(value: Index) -> int:
    return _split_constant(value)[1]


def _split_constant(value: Index) -> tuple[tuple[Term, ...], int]:
    found = _term_list(value)
    return (found[:-1], found[-1][1]) if found and not found[-1][0] else (found, 0)


# With the type that it has for indices.
product: Callable[[Iterable[Index]], Index] = math.prod


def _multiply(a: Index, b: Index) -> Index:
    if type(b) is int:
        return a if b == 1 else b and _from_ordered(tuple([(atoms, c * b) for atoms, c in _term_list(a)]))
    result: Terms = {}
    for (left, c), (right, d) in itertools.product(_term_list(a), _term_list(b)):
        atoms = tuple(ordered(left + right)) if left and right else left or right
        result[atoms] = result.get(atoms, 0) + c * d
    return polynomial(result)


def stride(value: Index, along: Expr) -> Index | None:
    """What one step along an axis adds to an index, or None if that varies."""
    step: Terms = {}
    for atoms, coefficient in terms(value).items():
        moving = [atom for atom in atoms if along in atom.axes]
        if moving == [along]:
            step[tuple(atom for atom in atoms if atom is not along)] = coefficient
        elif moving:
            return None
    return polynomial(step)


def estimate(value: Index, unknown: int = 64) -> int:
    """A size for heuristics to go by, with a guess for every symbol."""
    if not isinstance(value, Expr):
        return value
    return max(1, sum(c * unknown ** len(atoms) for atoms, c in terms(value).items()))


# Division


def floordiv(value: Index, divisor: Index) -> Index:
    """Division that rounds down. By zero it gives some value."""
    if not isinstance(divisor, Expr):
        if divisor == 0 or not isinstance(value, Expr):
            return value // divisor if divisor else 0
        if divisor < 0:
            return floordiv(-value, -divisor)
    if value in (0, divisor):
        return int(value != 0)
    if not _is_size(divisor):
        return _atom("index_div", value, divisor)
    whole, rest = _divide_terms(value, divisor)
    if _lies_below(rest, divisor):
        return whole
    for factor in _common_factors(rest, divisor):
        coarse, fine = _divide_terms(rest, factor)
        if _lies_below(fine, factor):
            return whole + floordiv(coarse, _divide_terms(divisor, factor)[0])
    for inner in (atoms[0] for atoms, c in terms(rest).items() if c == 1 and len(atoms) == 1):
        if inner.op == "index_div" and _is_size(inner.args[1]):
            numerator, denominator = inner.args
            # Divisors of an index multiply to no more than a tensor's size. Those of a dim might overflow.
            if inner.axes or not isinstance(denominator * divisor, Expr):
                return whole + floordiv(numerator + (rest - inner) * denominator, denominator * divisor)
    return whole + _atom("index_div", rest, divisor)


def ceil_div(value: Index, divisor: Index) -> Any:
    return (value + divisor - 1) // divisor


def exact_quotient(value: Index, divisor: Index) -> Index | None:
    if not _is_size(divisor):
        return None
    whole, rest = _divide_terms(value, divisor)
    return whole if rest == 0 else None


def _lies_below(value: Index, limit: Index) -> bool:
    return value == 0 or (surely_nonnegative(value) and surely_nonnegative(limit - 1 - value))


def _is_size(value: Index) -> bool:
    """Whether it is one product that is positive wherever something is divided by it."""
    found = list(terms(value).items())
    return (
        len(found) == 1 and found[0][1] > 0 and all(not a.axes and interval(a)[0] >= 0 for a in found[0][0])
    )


def _divide_terms(value: Index, divisor: Index) -> tuple[Index, Index]:
    """The terms that are multiples of the divisor, divided by it; and the others."""
    ((factors, scale),) = terms(divisor).items()
    whole: Terms = {}
    rest: Terms = {}
    for atoms, coefficient in terms(value).items():
        if not atoms and not factors:
            whole[()], rest[()] = divmod(coefficient, scale)
        elif coefficient % scale or (factors and Counter(factors) - Counter(atoms)):
            rest[atoms] = coefficient
        else:
            left = tuple((Counter(atoms) - Counter(factors)).elements()) if factors else atoms
            whole[left] = coefficient // scale
    return polynomial(whole), polynomial(rest)


def _common_factors(value: Index, divisor: Index) -> list[Index]:
    ((factors, scale),) = terms(divisor).items()
    weights = {atoms: coefficient for atoms, coefficient in terms(value).items() if atoms}
    found = [
        polynomial({tuple((Counter(factors) & Counter(atoms)).elements()): math.gcd(scale, coefficient)})
        if factors
        else math.gcd(scale, coefficient)
        for atoms, coefficient in weights.items()
    ]
    found.append(math.gcd(scale, *weights.values()))
    return sorted((factor for factor in dict.fromkeys(found) if factor != 1), key=estimate, reverse=True)


# Comparisons and choices


def minimum(a: Index, b: Index) -> Index:
    if surely_nonnegative(b - a):
        return a
    return b if surely_nonnegative(a - b) else _commutative("index_min", a, b)


def maximum(a: Index, b: Index) -> Index:
    if surely_nonnegative(a - b):
        return a
    return b if surely_nonnegative(b - a) else _commutative("index_max", a, b)


def is_negative(value: Index) -> Index:
    if surely_nonnegative(value):
        return False
    return surely_nonnegative(-1 - value) or _atom("is_negative", value)


def equal(a: Index, b: Index) -> Index:
    low, high = interval(difference := a - b)
    if not isinstance(difference, Expr) or low > 0 or high < 0:
        return bool(difference == 0)
    return _atom("is_zero", difference if next(iter(terms(difference).values())) > 0 else -difference)


def select(flag: Index, a: Index, b: Index) -> Index:
    if not isinstance(flag, Expr):
        return a if flag else b
    return a if a == b else _atom("index_select", flag, a, b)


def _commutative(op: str, a: Index, b: Index) -> Index:
    """Operands with axes keep their order, by which a schedule says whose bounds are the useful ones."""
    if not axes_in(a) | axes_in(b):
        a, b = sorted((a, b), key=lambda x: x.order if isinstance(x, Expr) else (2, 0))
    return _atom(op, a, b)


def _atom(op: str, *args: Index) -> Index:
    atom = intern(op, tuple(x if isinstance(x, Expr) else int(x) for x in args))
    low, high = interval(atom)
    return int(low) if low == high else atom


OPERATIONS: dict[str, Callable[..., Index]] = {
    "index_div": floordiv,
    "index_min": minimum,
    "index_max": maximum,
    "index_select": select,
    "is_negative": is_negative,
    "is_zero": lambda value: equal(value, 0),
}

# Ranges


def surely_nonnegative(value: Index) -> bool:
    low = bounds(value)[0]
    return low is not None and interval(low)[0] >= 0


def is_flag(value: Index) -> bool:
    return interval(value) == (0, 1)


def interval(value: Index) -> Interval:
    """Numbers between which an index lies, whatever its symbols are."""
    if not isinstance(value, Expr):
        return value, value
    if value.interval is None:
        value.interval = interval_from(value, interval)
    return value.interval


def interval_from(value: Expr, of_operand: Callable[[Index], Interval]) -> Interval:
    if value.op == "polynomial":
        parts = [reduce(_interval_product, map(of_operand, atoms), (c, c)) for atoms, c in value.data]
        return sum(low for low, _ in parts), sum(high for _, high in parts)
    if value.op == "size":
        return 0, math.inf
    if value.op in ("is_negative", "is_zero", "product_below") or (
        value.op == "cast" and value.args[0].dtype == "bool"
    ):
        return 0, 1
    if value.op == "wrap":
        return -(2**31), 2**31 - 1
    if value.op not in OPERATIONS:
        return -math.inf, math.inf
    (low, high), (other_low, other_high) = map(of_operand, value.args[-2:])
    match value.op:
        case "index_min":
            return min(low, other_low), min(high, other_high)
        case "index_max":
            return max(low, other_low), max(high, other_high)
        case "index_select":
            return min(low, other_low), max(high, other_high)
    if other_low == other_high:
        return low if math.isinf(low) else low // other_low, high if math.isinf(high) else high // other_low
    size = max(-low, high)
    return 0 if low >= 0 and other_low >= 0 else -size, size


def _interval_product(a: Interval, b: Interval) -> Interval:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def bounds(value: Index) -> Bounds:
    """The least and greatest value over the ranges of its axes, in terms of symbols; None where unknown."""
    if not isinstance(value, Expr) or not value.axes:
        return value, value
    if value.bounds is None:
        value.bounds = _find_bounds(value)
    return value.bounds


def _find_bounds(value: Expr) -> Bounds:
    if value.op == "axis":
        return 0, bounds(extent(value) - 1)[1]
    if value.op == "polynomial":
        lows, highs = zip(*(_term_bounds(atoms, c) for atoms, c in value.data), strict=True)
        return None if None in lows else total(lows), None if None in highs else total(highs)
    if value.op not in ("index_div", "index_min", "index_max"):
        return None, None
    (low, high), (other_low, other_high) = map(bounds, value.args)
    if value.op == "index_min":
        return 0 if all(map(surely_nonnegative, value.args)) else None, _either(other_high, high)
    if value.op == "index_max":
        return _either(other_low, low), None
    divisor = value.args[1]
    if not _is_size(divisor):
        return None, None
    return None if low is None else low // divisor, None if high is None else high // divisor


def _either(a: Index | None, b: Index | None) -> Index | None:
    return b if a is None or isinstance(b, int) else a


def _term_bounds(atoms: tuple[Expr, ...], coefficient: int) -> Bounds:
    if len(atoms) > 1 and any(atom.axes for atom in atoms) and not all(map(surely_nonnegative, atoms)):
        return None, None
    ends = [[bounds(atom)[end] for atom in atoms] for end in (0, 1)]
    low, high = (None if None in end else product(end) * coefficient for end in ends)  # type: ignore[arg-type]
    return (low, high) if coefficient > 0 else (high, low)
