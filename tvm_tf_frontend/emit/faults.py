"""Checks inside a kernel. It cannot raise, so it gives the code of the first that failed."""

from collections.abc import Callable
from typing import Any

from . import dims, maths
from .dims import Dim
from .kernel import Local
from .values import Tensor


class Faults:
    def __init__(self) -> None:
        self._codes: dict[str, int] = {}

    def begin(self) -> "Faults":
        """Call this at the start of an element."""
        self._first = Local(0)
        return self

    @property
    def code(self) -> Any:
        """0 while all is well."""
        return self._first.value

    def require(self, condition: Any, message: str) -> None:
        """The kernel goes on, so what follows must be safe either way."""
        code = self._codes.setdefault(message, len(self._codes) + 1)
        self._first.value = maths.where((self.code > 0) | condition, self.code, code)

    def report(self, b: Any, code: Dim) -> None:
        for message, own in self._codes.items():
            b.require(dims.negate(dims.equal(code, own)), message)

    def report_any(self, b: Any, codes: Tensor) -> None:
        """From an int64 vector."""
        worst = b.map(lambda code: maths.maximum(code, 0), b.reduce("max", codes, keep_dims=True))
        self.report(b, b.sizes(worst)[0])


def checked(b: Any, count: Dim, dtype: str, element: Callable[[Any, Faults], Any], width: int = 0) -> Tensor:
    """The vector of `element(i, faults)`. With a `width`, the matrix whose rows it lists."""
    faults = Faults()
    with b.kernel(b.node_op, [count]) as k:
        out, codes = k.output([count, width] if width else [count], dtype), k.output([count], "int64")
        result = element(k.index[0], faults.begin())
        for position, value in enumerate(result if width else [result]):
            out[(*k.index, position) if width else k.index] = value
        codes[k.index] = faults.code
    faults.report_any(b, codes.tensor)
    return out.tensor
