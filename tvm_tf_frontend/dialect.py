"""How a converted module says what Relax has no operator for. The converter and the compiler share it.

What one builtin of the VM can do is a call of that builtin, named here. What takes more is a call of a
*composite* function: its body is the version for plain TVM, and our compiler reads its name and skips the
body.
"""

import re
from dataclasses import asdict, dataclass, fields
from typing import Any

# Attributes of functions

# The name that a function should have. It marks one that only the module itself calls, such as a loop's body.
FUNCTION_NAME = "ttf.name"
COMPOSITE = "ttf.composite"
# On a loop's body, the type of its state: a tuple of tensors and shapes of known rank, objects, and such
# tuples. The body maps `(going, *state)` and its invariants to the next `(going, *state)`.
LOOP_STATE = "ttf.state"
# On a kernel whose uint64 arithmetic is written in 128 bits: see tir/words.py.
WIDE_WORDS = "ttf.wide_words"
# On a kernel with float64 literals that are written as their bits: see tir/literals.py.
LITERALS_AS_BITS = "ttf.literals_as_bits"
# On a kernel that reads or writes a tensor which changes. Plain TVM is told to fuse none of the converter's
# kernels, and our compiler fuses all but these.
PINNED = "ttf.pinned"

# Names of bindings


def binding_name(node: str) -> str:
    """TVM copies an operand's name into CUDA source, and mends only its ".", "-" and ":".

    So `rnn/while` is `rnn::while`, and any other character that C would refuse is its code between colons.
    """
    return re.sub(r"^\d|[^\w.-]", lambda c: "::" if c[0] == "/" else f":{ord(c[0]):x}:", node, flags=re.ASCII)


def node_name(binding: str) -> str:
    """The inverse of `binding_name`."""
    return re.sub(r":([0-9a-f]{0,5}):", lambda code: chr(int(code[1], 16)) if code[1] else "/", binding)


# Composites

# `while((None, *state), closure of a body)` runs the body at least once, and gives the first result that says
# stop.
WHILE = "while"


@dataclass(frozen=True)
class Composite:
    """One of the converter's kernels. A subclass says what it computes, so a backend need not read it."""


@dataclass(frozen=True)
class Reduce(Composite):
    """The reduced axes stay, as 1. Of no elements the result is the identity, and max and min keep NaN."""

    kind: str  # sum, prod, max, min, all or any
    axes: tuple[int, ...]


@dataclass(frozen=True)
class Product(Composite):
    """Relax's `matmul` of two operands of rank 2 or more. Halves give float32."""


@dataclass(frozen=True)
class Softmax(Composite):
    """Along the last axis."""

    logarithm: bool


@dataclass(frozen=True)
class Scan(Composite):
    """Running totals. With `exclusive`, a total leaves out its own element."""

    kind: str  # sum, prod, max, min or logsumexp
    axis: int
    exclusive: bool
    reverse: bool


@dataclass(frozen=True)
class Sort(Composite):
    """Stable. From keys [rows, n], never halves, to positions [rows, n] and scratch space [rows, 2, n]."""

    descending: bool


@dataclass(frozen=True)
class Scatter(Composite):
    """From a base [R, W], rows [N] of int32 or int64, and updates [N, W], to a result [R, W].

    Updates apply in order, and a row out of range is skipped. Adding bools is `or`, and min and max keep NaN.
    """

    kind: str  # update, add, mul, min or max


@dataclass(frozen=True)
class Overwrite(Composite):
    """One operand, but for a box that lies within it and holds the other."""


@dataclass(frozen=True)
class FakeQuantise(Composite):
    """Its one operand of the result's shape, as `step` times the nearest integer from `first` to `last`.

    Only the body says how ties and NaN go.
    """

    step: float
    first: int
    last: int


_KERNELS = {
    kind.__name__.lower(): kind
    for kind in (Composite, Reduce, Product, Softmax, Scan, Sort, Scatter, Overwrite, FakeQuantise)
}


def attributes(composite: Composite) -> dict[str, Any]:
    """For the PrimFunc that is its body."""
    own = {f"ttf.{name}": value for name, value in asdict(composite).items()}
    return {COMPOSITE: type(composite).__name__.lower(), **own}


def composite_of(kernel: Any) -> Composite | None:
    """What a PrimFunc is. None if it is not the converter's."""
    if (kind := _KERNELS.get(kernel.attrs.get(COMPOSITE))) is None:
        return None
    return kind(*(_typed(kernel.attrs[f"ttf.{field.name}"], field.type) for field in fields(kind)))


def _typed(value: Any, kind: Any) -> Any:
    return kind(value) if kind in (str, int, float, bool) else tuple(map(int, value))


# Builtins

# `(shape of one flag, None, 1, 0, 1, message)` raises unless the flag is 1. Relax's `assert_op` needs Python.
ASSERT = "vm.builtin.match_shape"


def is_check(arguments: Any) -> bool:
    """Whether a call of ASSERT has that form, among the others that the builtin takes."""
    return [getattr(x, "value", None) for x in arguments[2:-1]] == [1, 0, 1]


# `(tuple, position)`, for a tuple whose type Relax does not know.
FIELD = "vm.builtin.tuple_getitem"
# `(shape)` is the same shape, with dims into which TVM cannot look.
HIDE = "vm.builtin.copy"
# `(int64 vector)` is its elements as a shape.
READ_INTS = "vm.builtin.tensor_to_shape"
# `(scalar tensor or number)` is its truth.
READ_FLAG = "vm.builtin.read_if_cond"
# `(*numbers)` is a shape of them.
MAKE_SHAPE = "ffi.Shape"
# `(tensor, shape)` is a view. Unlike in Relax's `reshape`, a 0 means 0.
VIEW = "vm.builtin.reshape"

# A list is a dictionary from position to element: `()` is a new one, `(list, position)` is whether an
# element is there, is that element, or removes it, and `(list, position, element)` stores one.
LIST_NEW = "ffi.Dict"
LIST_HAS, LIST_GET, LIST_ERASE = "ffi.DictCount", "ffi.DictGetItem", "ffi.DictErase"
LIST_SET = "ffi.DictSetItem"
