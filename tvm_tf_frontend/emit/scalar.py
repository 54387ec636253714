"""One number inside a kernel, with TensorFlow's arithmetic.

TIR's own operators lose NaN, trap on division and fold floats unsoundly; these do not. Python
numbers and dims mix in freely. Nothing here is lazy: both sides of a `where` are computed.
"""

import operator
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm_ffi
from tvm import tirx

from ..symbolic import algebra as ix
from ..symbolic import dtypes, overflow
from . import dims
from .dims import Dim, Sym

# The Kernel being written.
active_kernel: ContextVar[Any] = ContextVar("active_kernel")

# TVM's passes walk an expression as a tree, so one that is reused must not grow without bound.
_LARGEST_EXPRESSION = 24
# TVM's passes fold integer literals late, and raise where the result should wrap. These are folded here.
_FOLDS: dict[Any, Callable[..., Any]] = {
    tirx.Add: np.add,
    tirx.Sub: np.subtract,
    tirx.Mul: np.multiply,
    tirx.Div: lambda a, b: (a - np.fmod(a, b)) // b,
    tirx.FloorDiv: np.floor_divide,
    tirx.FloorMod: np.mod,
    tirx.Min: np.minimum,
    tirx.Max: np.maximum,
    tirx.LT: np.less,
    tirx.LE: np.less_equal,
    tirx.EQ: np.equal,
    tirx.shift_left: np.left_shift,
    tirx.shift_right: np.right_shift,
    tirx.bitwise_and: np.bitwise_and,
    tirx.bitwise_or: np.bitwise_or,
    tirx.bitwise_xor: np.bitwise_xor,
    tirx.bitwise_not: np.invert,
}


class Scalar:
    __array_ufunc__ = None  # so that a NumPy number on the left defers to us
    __hash__ = object.__hash__

    def __init__(self, expr: tirx.Expr, *operands: "Scalar", known: Dim | None = None) -> None:
        self.dtype = str(expr.ty.dtype)
        self.size: int = 1 + sum(operand.size for operand in operands)
        # The value, where the converter has it. This is how shape arithmetic comes to emit nothing.
        self.known = known if self.dtype in dtypes.SYMBOLIC else None
        self.expr = expr
        if self.size > _LARGEST_EXPRESSION:
            self.expr, self.size = active_kernel.get().let(expr), 1

    @property
    def is_float(self) -> bool:
        return self.dtype in dtypes.FLOATS

    @property
    def literal(self) -> float | None:
        return self.expr.value if isinstance(self.expr, tirx.IntImm | tirx.FloatImm) else None

    def astype(self, dtype: str) -> Any:
        """Converted as by TensorFlow's Cast, but a half stays in float32: see `maths.round_to`."""
        dtype = dtypes.working(dtype)
        if dtype == self.dtype:
            return self
        if dtype in dtypes.COMPLEX:
            return Complex(self.astype(dtypes.real(dtype)), scalar(0, dtypes.real(dtype)))
        if dtype == "bool":
            return self != 0
        if self.literal is not None:  # TVM folds this too, and refuses to wrap
            with np.errstate(all="ignore"):
                return scalar(np.asarray(self.literal, self.dtype).astype(dtype).item(), dtype)
        if self.is_float and dtype in dtypes.INTEGERS and dtype not in ("int32", "int64", "uint64"):
            # Out of range, LLVM may do anything; TensorFlow's kernels wrap.
            return self.astype("int64" if dtype == "uint32" else "int32").astype(dtype)
        known = _wrapped(self.known, dtype) if (self.dtype, dtype) == ("int64", "int32") else self.known
        return Scalar(tirx.Cast(dtype, self.expr), self, known=known)

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value has no truth yet: use maths.where or kernel.when")

    def __add__(self, other: Any) -> Any:
        return _binary(_add, self, other)

    def __sub__(self, other: Any) -> Any:
        return _binary(_subtract, self, other)

    def __rsub__(self, other: Any) -> Any:
        return _binary(_subtract, other, self)

    def __mul__(self, other: Any) -> Any:
        return _binary(_multiply, self, other)

    def __truediv__(self, other: Any) -> Any:
        return _binary(_divide, self, other)

    def __rtruediv__(self, other: Any) -> Any:
        return _binary(_divide, other, self)

    def __floordiv__(self, other: Any) -> Any:
        return _binary(_floor_divide, self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return _binary(_floor_divide, other, self)

    def __mod__(self, other: Any) -> Any:
        return _binary(_floor_modulo, self, other)

    def __rmod__(self, other: Any) -> Any:
        return _binary(_floor_modulo, other, self)

    def __lshift__(self, other: Any) -> Any:
        return _binary(_primitive(tirx.shift_left), self, other)

    def __rlshift__(self, other: Any) -> Any:
        return _binary(_primitive(tirx.shift_left), other, self)

    def __rshift__(self, other: Any) -> Any:
        return _binary(_primitive(tirx.shift_right), self, other)

    def __and__(self, other: Any) -> Any:
        return _binary(_and, self, other)

    def __or__(self, other: Any) -> Any:
        return _binary(_or, self, other)

    def __xor__(self, other: Any) -> Any:
        return _binary(_xor, self, other)

    __radd__, __rmul__, __rand__, __ror__, __rxor__ = __add__, __mul__, __and__, __or__, __xor__

    def __lt__(self, other: Any) -> Any:
        return _binary(_less, self, other)

    def __gt__(self, other: Any) -> Any:
        return _binary(_less, other, self)

    def __le__(self, other: Any) -> Any:
        return _binary(_less_equal, self, other)

    def __ge__(self, other: Any) -> Any:
        return _binary(_less_equal, other, self)

    def __eq__(self, other: Any) -> Any:
        return _binary(_equal, self, other)

    def __ne__(self, other: Any) -> Any:
        return ~(self == other)

    def __neg__(self) -> "Scalar":
        return self * -1 if self.is_float else 0 - self

    def __invert__(self) -> "Scalar":
        if self.dtype != "bool":
            return _primitive(tirx.bitwise_not)(self)
        # Not `tirx.Not`: TVM rewrites not(a < b) to b <= a, which is wrong for NaN.
        negated = tirx.EQ(tirx.Cast("int32", self.expr), tirx.IntImm("int32", 0))
        return Scalar(negated, self, known=None if self.known is None else dims.negate(self.known))


@dataclass(frozen=True, eq=False)
class Complex:
    real: Scalar
    imag: Scalar
    __array_ufunc__ = None

    @property
    def dtype(self) -> str:
        return dtypes.complex_of(self.real.dtype)

    def astype(self, dtype: str) -> Any:
        if dtype in dtypes.COMPLEX:
            return Complex(self.real.astype(dtypes.real(dtype)), self.imag.astype(dtypes.real(dtype)))
        return self.real.astype(dtype)

    def conjugate(self) -> "Complex":
        return Complex(self.real, -self.imag)

    def __neg__(self) -> "Complex":
        return Complex(-self.real, -self.imag)

    def __add__(self, other: Any) -> "Complex":
        other = scalar(other, self.dtype)
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Any) -> "Complex":
        return self + -scalar(other, self.dtype)

    def __rsub__(self, other: Any) -> "Complex":
        return -self + other

    def __mul__(self, other: Any) -> "Complex":
        if not isinstance(other, Complex | complex):
            return Complex(self.real * other, self.imag * other)
        z = scalar(other, self.dtype)
        return Complex(self.real * z.real - self.imag * z.imag, self.real * z.imag + self.imag * z.real)

    def __truediv__(self, other: Any) -> "Complex":
        if not isinstance(other, Complex | complex):
            return Complex(self.real / other, self.imag / other)
        z = scalar(other, self.dtype)
        scale = maximum(absolute(z.real), absolute(z.imag))  # keeps the squares in range
        unit = z / scale
        return self * unit.conjugate() / (unit.real * z.real + unit.imag * z.imag)

    def __rtruediv__(self, other: Any) -> "Complex":
        return scalar(other, self.dtype) / self

    def __eq__(self, other: Any) -> Any:
        other = scalar(other, self.dtype)
        return (self.real == other.real) & (self.imag == other.imag)

    def __ne__(self, other: Any) -> Any:
        return ~(self == other)

    __radd__, __rmul__ = __add__, __mul__


def scalar(value: Any, dtype: str | None = None) -> Any:
    """A number, dim, Scalar or Complex as a Scalar or Complex, of `dtype` if that is given."""
    if isinstance(value, Sym):
        wide = Scalar(active_kernel.get().dim(value), known=value)
        # Whoever gives a dim as an int32 vouches that it fits.
        value = Scalar(tirx.Cast(dtype, wide.expr), wide, known=value) if dtype == "int32" else wide
    if isinstance(value, Scalar | Complex):
        return value.astype(dtype or value.dtype)
    dtype = dtypes.working(dtype or _dtype_of_number(value))
    if dtype in dtypes.COMPLEX:
        value = complex(value)
        return Complex(scalar(value.real, dtypes.real(dtype)), scalar(value.imag, dtypes.real(dtype)))
    if dtype in dtypes.FLOATS:
        with np.errstate(over="ignore"):
            return Scalar(tirx.FloatImm(dtype, float(dtypes.to_numpy(dtype).type(value))))
    value = bool(value) if dtype == "bool" else int(value)
    return Scalar(tirx.const(value, dtype), known=value)


def promote(*values: Any) -> list[Any]:
    """The values in one dtype. Python numbers and dims follow the others, unless of a higher kind."""
    typed = [value.dtype for value in values if isinstance(value, Scalar | Complex)]
    loose = [_dtype_of_number(value) for value in values if not isinstance(value, Scalar | Complex)]
    if any(isinstance(value, Sym) for value in values):
        typed.append("int64")
    dtype = max(typed or loose, key=lambda name: (_kind(name), dtypes.bits(name)))
    dtype = max([dtype, *loose], key=_kind)
    if dtype == "complex64" and "float64" in typed:
        dtype = "complex128"
    return [scalar(value, dtype) for value in values]


def stored(x: Scalar, dtype: str) -> tirx.Expr:
    """`x` as memory holds it. A half that was only widened keeps its bits, those of a NaN too."""
    if dtype not in dtypes.HALVES:
        return x.expr
    was_widened = isinstance(x.expr, tirx.Cast) and str(x.expr.value.ty.dtype) == dtype
    return x.expr.value if was_widened else tirx.Cast(dtype, x.expr)


def truth(condition: Any) -> Scalar:
    return scalar(condition, "bool")


def where(condition: Any, a: Any, b: Any) -> Any:
    condition = truth(condition)
    a, b = promote(a, b)
    if isinstance(a, Complex):
        return Complex(where(condition, a.real, b.real), where(condition, a.imag, b.imag))
    if condition.known is not None and not isinstance(condition.known, Sym):
        return a if condition.known else b
    return _primitive(tirx.Select, dims.select)(condition, a, b)


def is_nan(x: Scalar) -> Scalar:
    return Scalar(tirx.isnan(x.expr), x) if x.is_float else scalar(False)


def absolute(x: Scalar) -> Scalar:
    return Scalar(tirx.abs(x.expr), x) if x.is_float else where(x < 0, -x, x)


def maximum(a: Any, b: Any) -> Any:
    """NaN if either is."""
    return _extreme(a, b, operator.lt, _primitive(tirx.Max, dims.maximum), _or)


def minimum(a: Any, b: Any) -> Any:
    """NaN if either is."""
    return _extreme(a, b, operator.gt, _primitive(tirx.Min, dims.minimum), _and)


def truncating_divide(a: Any, b: Any) -> Scalar:
    """The quotient of integers, toward zero. Like `//`, it gives some value for a zero divisor."""
    a, b = promote(a, b)
    if all(x.known is not None and dims.proves(x.known >= 0) for x in (a, b)):
        return a // b  # the same, and stays known
    return _integer_divide(_primitive(tirx.Div), a, b)


def call(name: str, *operands: Any) -> Scalar:
    """A function of C's maths library, which CUDA has too, by its name for doubles."""
    values = promote(*operands)
    dtype = values[0].dtype
    symbol = name + "f" if dtype == "float32" else name
    return Scalar(tirx.call_pure_extern(dtype, symbol, *(value.expr for value in values)), *values)


def _kind(dtype: str) -> int:
    return next(
        n
        for n, kind in enumerate([{"bool"}, dtypes.INTEGERS, dtypes.FLOATS, dtypes.COMPLEX])
        if dtype in kind
    )


def _dtype_of_number(value: Any) -> str:
    if isinstance(value, bool | np.bool_):
        return "bool"
    if isinstance(value, int | np.integer | Sym):
        return "int64"
    return "complex64" if isinstance(value, complex | np.complexfloating) else "float32"


def _wrapped(exact: Dim | None, dtype: str) -> Dim | None:
    """What an integer of `dtype` holds of an exact result, if that is worth knowing.

    Arithmetic on sizes is, since it may become a shape. A hash is left to the kernels.
    """
    if exact is None or dtype not in ("int32", "int64"):
        return None
    if not isinstance(exact, Sym):
        return overflow.wrap(exact) if dtype == "int32" else (exact + 2**63) % 2**64 - 2**63
    if dtype == "int64":
        return exact if _is_modest(exact, 2**16, 2) else None
    exact = overflow.congruent(exact)
    of_sizes = all(symbol.is_size for symbol in dims.symbols([exact]))
    is_worth_it = _is_modest(exact, 2**16, 2) if of_sizes else _is_modest(exact, 1, 1)
    return overflow.wrap(exact) if is_worth_it or max(map(abs, ix.interval(exact))) < 2**31 else None


def _is_modest(dim: Dim, largest_coefficient: int, highest_power: int) -> bool:
    return not isinstance(dim, Sym) or all(
        abs(coefficient) <= (largest_coefficient if atoms else 2**30)
        and all(atoms.count(atom) <= highest_power for atom in atoms)
        for atoms, coefficient in ix.terms(dim).items()
    )


def _binary(function: Callable[[Scalar, Scalar], Scalar], a: Any, b: Any) -> Any:
    if isinstance(a, Complex) or isinstance(b, Complex):
        return NotImplemented
    return function(*promote(a, b))


def _primitive(
    make: Callable[..., tirx.Expr], on_dims: Callable[..., Dim | None] | None = None
) -> Callable[..., Scalar]:
    def apply(*operands: Scalar) -> Scalar:
        if make in _FOLDS and all(x.literal is not None and x.dtype in dtypes.INTEGERS for x in operands):
            folded = _FOLDS[make](*(np.array([x.literal], x.dtype) for x in operands))
            return scalar(folded.item(), str(folded.dtype))
        values = [operand.known for operand in operands]
        known = on_dims(*values) if on_dims and all(value is not None for value in values) else None
        result = Scalar(make(*(operand.expr for operand in operands)), *operands, known=known)
        return scalar(result.known, result.dtype) if isinstance(result.known, int) else result

    return apply


def _wrapping(make: Callable[..., tirx.Expr], exact: Callable[..., Dim], a: Scalar, b: Scalar) -> Scalar:
    return _primitive(make, lambda *known: _wrapped(exact(*known), a.dtype))(a, b)


def _add(a: Scalar, b: Scalar) -> Scalar:
    if not a.is_float and 0 in (a.literal, b.literal):
        return b if a.literal == 0 else a
    return _wrapping(tirx.Add, operator.add, a, b)


def _subtract(a: Scalar, b: Scalar) -> Scalar:
    if b.literal == 0:
        return a
    if a.is_float and tvm_ffi.structural_equal(a.expr, b.expr):
        return absolute(a) * 0  # TVM would make it 0, also for infinity and NaN
    return _wrapping(tirx.Sub, operator.sub, a, b)


def _multiply(a: Scalar, b: Scalar) -> Scalar:
    if a.literal is not None:
        a, b = b, a
    if b.literal == 1:
        return a
    if not a.is_float and b.literal == 0:
        return b
    if b.literal == 0:  # TVM would make it 0, also for infinity and NaN
        return where(absolute(a) < np.inf, Scalar(tirx.copysign(b.expr, a.expr), a), np.nan)
    return _wrapping(tirx.Mul, operator.mul, a, b)


def _divide(a: Scalar, b: Scalar) -> Scalar:
    if not a.is_float:
        raise TypeError("`/` is for floats: cast first, or use `//`")
    if b.literal == 0:  # TVM refuses a literal zero
        return a * float(np.copysign(np.inf, b.expr.value))
    if a.literal == 0:  # and would fold this to 0, also for 0 / 0
        return where(absolute(b) > 0, Scalar(tirx.copysign(a.expr, b.expr), b), np.nan)
    return _primitive(tirx.Div)(a, b)


def _integer_divide(divide: Callable[[Scalar, Scalar], Scalar], a: Scalar, b: Scalar) -> Scalar:
    """Division that cannot trap: the CPU does on a zero divisor, and on INT_MIN / -1."""
    if b.literal is not None and b.literal not in (0, -1):
        return a if b.literal == 1 else divide(a, b)
    if b.dtype.startswith("u") or (b.known is not None and dims.proves(b.known >= 0)):
        return divide(a, maximum(b, 1))
    return where(b == -1, -a, divide(a, where((b == 0) | (b == -1), 1, b)))


def _floor_divide(a: Scalar, b: Scalar) -> Scalar:
    if a.is_float:
        quotient = a / b
        return Scalar(tirx.floor(quotient.expr), quotient)
    if a.dtype.startswith("u"):
        return truncating_divide(a, b)
    if a.known is not None and b.known is not None and b.known != 0:
        exact = a.known // b.known
        # Only the lowest integer over -1 overflows.
        if (known := exact if ix.interval(b.known)[0] >= 0 else _wrapped(exact, a.dtype)) is not None:
            return scalar(known, a.dtype)
    return _integer_divide(_primitive(tirx.FloorDiv), a, b)


def _floor_modulo(a: Scalar, b: Scalar) -> Scalar:
    if a.is_float:
        rest = call("fmod", a, b)
        return where((rest != 0) & ((rest < 0) ^ (b < 0)), rest + b, rest)
    if b.literal is not None and b.literal > 0 and not a.dtype.startswith("u"):
        return _primitive(tirx.FloorMod, operator.mod)(a, b)
    return a - a // b * b


def _comparison(make: Callable[..., tirx.Expr], on_dims: Callable[..., Dim]) -> Callable[..., Scalar]:
    def compare(a: Scalar, b: Scalar) -> Scalar:
        if a.dtype == "bool":  # TVM cannot compile a comparison of bools
            a, b = a.astype("int32"), b.astype("int32")
        return _primitive(make, on_dims)(a, b)

    return compare


_less = _comparison(tirx.LT, operator.lt)
_less_equal = _comparison(tirx.LE, operator.le)


def _equal(a: Scalar, b: Scalar) -> Scalar:
    if a.is_float and tvm_ffi.structural_equal(a.expr, b.expr):
        return ~is_nan(a)  # TVM would make it true
    return _comparison(tirx.EQ, dims.equal)(a, b)


def _and(a: Scalar, b: Scalar) -> Scalar:
    return (_primitive(tirx.And, dims.minimum) if a.dtype == "bool" else _primitive(tirx.bitwise_and))(a, b)


def _or(a: Scalar, b: Scalar) -> Scalar:
    return (_primitive(tirx.Or, dims.maximum) if a.dtype == "bool" else _primitive(tirx.bitwise_or))(a, b)


def _xor(a: Scalar, b: Scalar) -> Scalar:
    return a != b if a.dtype == "bool" else _primitive(tirx.bitwise_xor)(a, b)


def _extreme(
    a: Any, b: Any, loses: Callable[..., Any], on_ints: Callable[..., Scalar], on_bools: Callable[..., Scalar]
) -> Scalar:
    a, b = promote(a, b)
    if not a.is_float:
        return on_bools(a, b) if a.dtype == "bool" else on_ints(a, b)
    if a.literal is not None:
        a, b = b, a
    if b.literal is not None and not np.isnan(b.literal):
        return where(loses(a, b), b, a)  # one instruction on most CPUs
    return where(loses(a, b) | is_nan(b), b, a)
